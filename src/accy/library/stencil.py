"""Cross-correlation with a small array of weights.

A thread makes a run of results down a column, so that one load serves a row of weights for each. Where
borders are a small part of the work, it reads the array itself. Otherwise its block first copies a tile and
its margin into its own memory: only that copy knows about the mode, so the sums need no guard and no gather.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two, team
from accy.library.family import Descriptor, Family, Instance, Problem, Query, Sink, Source
from accy.library.windows import GPU_THREADS, WRITTEN_OUT, accumulate, clamped, nothing, pitch, spread
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

MODES = ("zero", "edge", "wrap", "valid")

# Up to so many weights, a GPU writes them all out. With few in a plane too, its cache serves their elements.
_FEW_WEIGHTS, _FEW_IN_A_PLANE = 27, 9
# On a CPU, a column at the border costs about as much as copying this many.
_BORDER_COST = 48
# The elements that a GPU thread copies at once.
_VECTOR = 4
# In three dimensions, a GPU thread makes a run of so many rows in so many planes.
_DEEP_RUN, _DEEP_PLANES = 8, 4


@dataclass(frozen=True)
class Stencil(Query):
    """`accy.stencil` on `batch` arrays of the shape `lengths`, with weights of the shape `taps`."""

    dtype: DType
    batch: Extent
    lengths: Shape
    taps: Shape
    mode: str = "zero"

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.batch, *self.lengths)), Type(self.dtype, self.taps)

    @property
    def results(self) -> tuple[Type, ...]:
        valid = (
            extents.maximum(length - n + 1, 0) for length, n in zip(self.lengths, self.taps, strict=True)
        )
        return (Type(self.dtype, (self.batch, *(valid if self.mode == "valid" else self.lengths))),)

    @property
    def is_valid(self) -> bool:
        return 1 <= len(self.taps) == len(self.lengths) <= 3 and self.mode in MODES


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    run: int
    """The results, one below another, that a thread makes together."""
    lanes: int
    staged: bool
    planes: int = 1
    """So many runs, one behind another, share their loads too."""


def _pose(node: Node, x: Node, weights: Node, *, mode: str, batched: Any = (), **_: Any) -> Problem | None:
    if any(flags[1] for flags in batched):
        return None
    first = x.ndim - weights.ndim
    query = Stencil(x.dtype, extents.size(x.shape[:first]), x.shape[first:], weights.shape, mode)
    return Problem(query, [x, weights])


def _in_three_dimensions(query: Stencil) -> Stencil:
    """The same with three lengths. A batch of lines becomes a plane, with one weight from line to line."""
    if len(query.taps) == 1:
        return Stencil(query.dtype, 1, (1, query.batch, *query.lengths), (1, 1, *query.taps), query.mode)
    lengths, taps = (1, *query.lengths)[-3:], (1, *query.taps)[-3:]
    return Stencil(query.dtype, query.batch, lengths, taps, query.mode)


def _tiles(query: Stencil, target: Target) -> Iterator[Tile]:
    if not all(isinstance(n, int) for n in query.taps):
        return
    query, itemsize = _in_three_dimensions(query), dtypes.widened(query.dtype).itemsize
    (planes, down, across), (*_, height, width) = map(estimate, query.taps), query.results[0].shape
    tallest, widest = power_of_two(extents.bounds(height)[1]), extents.bounds(width)[1]
    if target.gpu:
        lanes, direct = 1, planes * down * across <= _FEW_WEIGHTS and down * across <= _FEW_IN_A_PLANE
        shapes = [(16, 128, 8), (32, 128, 16), (32, 64, 8), (8, 32, 1)][planes == 1 or not direct :]
        if tallest == 1:
            lanes, direct, shapes = 4, False, [(1, 4 * GPU_THREADS, 1)]
    else:
        lanes = min(target.lanes(itemsize), 16) * (1 + (target.vector_registers > 16)) * (1 + (tallest < 8))
        direct = estimate(width) >= _BORDER_COST * (across - 1) and down <= WRITTEN_OUT
        shapes = [(16, 2048, 8), (8, 1024, 4), (32, 256, 8)]
    if target.gpu and direct and planes > 1 and min(tallest, estimate(query.lengths[0])) >= 16:
        columns = min(128, power_of_two(widest))
        yield Tile(_DEEP_RUN * GPU_THREADS // columns, columns, _DEEP_RUN, lanes, False, _DEEP_PLANES)
    for staged, (rows, columns, run) in itertools.product((not direct, direct), shapes):
        # What a short array lacks in rows, or a narrow one in columns, a tile makes up for the other way.
        area = rows * columns
        columns = min(area // min(rows, tallest), power_of_two(widest))
        rows = min(area // columns if target.gpu else max(rows, area // columns // 4), tallest)
        nbytes = planes * (rows + down + 6) * pitch(columns + across + 2 * _VECTOR) * itemsize
        if not staged or nbytes <= target.shared_bytes // 2:
            yield Tile(rows, columns, min(run, rows), lanes, staged)


def _expand(query: Stencil, tile: Tile, target: Target, x: Node, weights: Node) -> list[Node]:
    query = _in_three_dimensions(query)
    planes, down, across = map(estimate, query.taps)
    reads = planes * (1 + (down - 1) / tile.rows if tile.staged else across * (1 + (down - 1) / tile.run))
    body = functools.partial(_correlate, query)
    instance = Instance("stencil", body, tile, query.results, (reads, math.inf))
    operands = map(build.reshape, (x, build.widen(weights)), (type_.shape for type_ in query.operands))
    return build.results(p.custom_call(*operands, instance=instance))


_EXAMPLE = Stencil(dtypes.float32, 1, (2048, 2048), (3, 3))
_TILED = Descriptor("tiled_stencil", 2, dtypes.NUMBERS, _tiles, _expand, example=_EXAMPLE)
FAMILY = Family("stencil", Stencil, {"stencil": _pose}, [_TILED])

Element = Callable[[Scalar, Scalar, Scalar], Scalar]
"""From a plane, a row and a column, counted from the first that a tile needs, to the element there."""


def _correlate(query: Stencil, tile: Tile, out: Sink, x: Source, weights: Source) -> None:
    batch, depth, height, width = query.results[0].shape
    grid = ceil_div(depth, tile.planes), ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    image, slab, band, strip = k.blocks(batch, *grid)
    k.threads(GPU_THREADS if k.target().gpu else 1)
    front, top, left = slab * tile.planes, band * tile.rows, strip * tile.columns
    rows, columns = k.minimum(k.lift(height) - top, tile.rows), k.minimum(k.lift(width) - left, tile.columns)
    padded = _Padded(query, x, image, front, top, left)

    def fill(first: Scalar, count: Scalar, lanes: int, element: Element) -> None:
        for group, column in spread(ceil_div(k.index(rows), tile.run), count, lanes):
            at = group * tile.run, first + column
            runs = [_sums(weights, element, behind, *at, tile.run) for behind in range(tile.planes)]
            for behind, offset in itertools.product(range(tile.planes), range(tile.run)):
                for plane in k.below(front + behind, k.lift(depth)):
                    for row in k.below(top + at[0] + offset, k.lift(height)):
                        out[image, plane, row, left + at[1]] = runs[behind][offset]

    if tile.staged:
        fill(0, columns, tile.lanes, _staged(padded, tile, rows, columns))
    else:
        for part in padded.parts(columns, padded.taps[2], tile.lanes):
            fill(*part)


@k.inline
def _sums(
    weights: Source, element: Element, behind: int, row: Scalar, column: Scalar, run: int
) -> list[Scalar]:
    """The results from `row` down. `accumulate` slides down the weights, unless they are a single row."""
    planes, down, across = map(estimate, weights.extents)
    sums = [nothing(weights.dtype)] * run

    def along_a_row(offset: int) -> Scalar:
        def tap(_: int, j: Scalar) -> tuple[Scalar, Scalar]:
            return weights[0, 0, j], column + j

        return accumulate(sums[:1], across, tap, lambda j: element(0, row + offset, j))[0]

    def down_a_column(sums: list[Scalar], plane: Scalar, j: Scalar) -> list[Scalar]:
        def tap(offset: int, i: Scalar) -> tuple[Scalar, Scalar]:
            return weights[plane, i, j], row + offset + i

        return accumulate(sums, down, tap, lambda i: element(behind + plane, i, column + j))

    if planes == down == 1:
        return [along_a_row(offset) for offset in k.unrolled(run)]
    written_out = k.target().gpu and planes * down * across <= _FEW_WEIGHTS
    for line in k.unrolled(planes * across) if written_out else range(planes * across):
        sums = down_a_column(sums, line // across, line % across)
    return sums


class _Padded:
    """One of the arrays, as the mode extends it, seen from the first element that a tile needs."""

    def __init__(self, query: Stencil, x: Source, image: Scalar, *corner: Scalar) -> None:
        self.query, self.x, self.image, self.dtype = query, x, image, dtypes.widened(query.dtype)
        self.taps = [estimate(n) for n in query.taps]
        self.corner = [i - n // 2 * (query.mode != "valid") for i, n in zip(corner, self.taps, strict=True)]

    def parts(self, count: Scalar, width: int, lanes: int) -> Iterator[tuple[Scalar, Scalar, int, Element]]:
        """Ranges of `count` windows that are `width` columns wide: the first, how many, lanes, and elements.

        A CPU's vectors take those that lie within the array, which leaves the few at its borders to one lane.
        """
        if k.target().gpu or self.taps[2] == 1 or self.query.mode == "valid":
            yield 0, count, lanes, self.element
            return
        first = k.minimum(k.maximum(-self.corner[2], 0), count)
        stop = k.maximum(k.minimum(k.lift(self.query.lengths[2]) - self.corner[2] - width + 1, count), first)
        yield first, stop - first, lanes, functools.partial(self.element, inside=True)
        for side in k.serial(2):
            start, length = side * stop, first + side * (count - stop - first)
            for _ in k.when(length > 0):
                yield start, length, 1, self.element

    def element(self, *at: Scalar, inside: bool = False) -> Scalar:
        """`inside` promises that the column is one of the array's own."""
        index, exists = [], True
        for axis, (i, length) in enumerate(zip(at, self.query.lengths, strict=True)):
            i += self.corner[axis]
            if axis == 2 and (inside or self.taps[axis] == 1 or self.query.mode == "valid"):
                index.append(i)
                continue
            index.append(i % k.lift(length) if self.query.mode == "wrap" else clamped(i, length))
            if self.query.mode == "zero" and self.taps[axis] > 1:
                exists &= (i >= 0) & (i < k.lift(length))
        return k.where(exists, k.convert(self.x[self.image, *index], self.dtype), 0)


@k.inline
def _staged(padded: _Padded, tile: Tile, rows: Scalar, columns: Scalar) -> Element:
    (planes, down, across), gpu = padded.taps, k.target().gpu
    run = min(tile.run, 8) if gpu else 1  # A GPU thread needs several loads in flight.
    groups = ceil_div(k.index(-(-rows // tile.run) * tile.run + down - 1), run)
    skipped = -(across // 2) % _VECTOR * (gpu and padded.query.mode != "valid")
    size = planes, tile.rows + down - 1, -(-(skipped + tile.columns + across - 1) // _VECTOR) * _VECTOR
    copy = k.shared((planes, extents.bounds(groups)[1] * run, pitch(size[2])), padded.dtype)
    corner, lengths = (*padded.corner[:2], padded.corner[2] - skipped), padded.query.lengths
    inside = gpu and all(estimate(n) > 4 * m or m == 1 for n, m in zip(lengths[1:], size[1:], strict=True))
    for i, m, n in zip(corner, size, lengths, strict=True) if inside else ():
        inside &= (i >= 0) & (i + m <= k.lift(n))
    if inside:
        _copy_interior(padded, copy, corner, size)
    else:
        for first, count, lanes, element in padded.parts(columns + across - 1, 1, tile.lanes):
            for plane in k.serial(planes):
                for group, column in spread(groups, count, lanes, repeatable=True):
                    values = [element(plane, group * run + i, first + column) for i in k.unrolled(run)]
                    for i, value in enumerate(values):
                        copy[plane, group * run + i, skipped + first + column] = value
    k.barrier()
    return lambda plane, row, column: copy[plane, row, skipped + column]


def _along_row(x: Source, row: tuple[Scalar, ...], left: Scalar, lane: Scalar) -> Scalar:
    return x[*row, left + lane]


def _copy_interior(padded: _Padded, copy: k.Buffer, corner: Sequence[Scalar], size: Sequence[int]) -> None:
    """Away from the borders, a GPU thread copies vectors, and asks for them all before it stores one."""
    (thread, threads), count, found = team(), math.prod(size) // _VECTOR, []
    for number in (thread + first for first in range(0, count, threads)):
        line, vector = divmod(k.minimum(number, count - 1), size[2] // _VECTOR)
        at = *divmod(line, size[1]), vector * _VECTOR
        plane, row, left = (i + j for i, j in zip(corner, at, strict=True))
        element = functools.partial(_along_row, padded.x, (padded.image, plane, row), left)
        found.append((number, at, k.vector_of(element, padded.dtype, _VECTOR)))
    for number, at, values in found:
        for _ in k.when(number < count):
            copy[at] = values
