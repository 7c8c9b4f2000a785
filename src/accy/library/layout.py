"""Transposes that have to move data, in square tiles so that both arrays are used along their rows.

A tile is read along the operand's last axis and written along the result's. In between it is turned: in
shared memory on a GPU, and in registers on a CPU. Any other transpose is index arithmetic to the fuser.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Shape, ceil_div, estimate
from accy.kernel import Scalar, Span
from accy.kernel.hardware import CACHE_LINE, Target
from accy.kernel.schedules import power_of_two
from accy.kernel.transposing import transposed
from accy.library.family import Descriptor, Family, Instance, Problem, Query, Sink, Source
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

# With so few elements, or on a CPU with an axis this short, the fuser's own permuted loads do as well.
_SHORTEST = 8
_FEWEST = 4096

# A GPU's tile takes the whole of a shorter axis than this, and makes up for it along the other.
_NARROW = 32

# A GPU block turns a part of one matrix, so a stack of smaller ones than this would leave its threads idle.
_SMALLEST_MATRIX = 1024

# A GPU's memory is slow to write part of a sector, as tiles would where the result's rows are misaligned.
# From this length on, each such row's piece of a tile is shifted back to where its sector starts. A tile
# takes shorter ones whole.
_SECTOR_BYTES, _SHIFTED = 32, 400

# A GPU block's threads, and how many blocks' tiles a multiprocessor must have room for.
_THREADS, _RESIDENT = 256, 4

# On a CPU, an array in the caches is written in long runs, so that cores share few lines, or else in the
# least of these squares. From this size on it comes from memory, where reading needs long runs too.
_LONGEST_RUN, _SIDES, _CACHED_BYTES = 1024, (64, 128, 256), 2**24

# The result is prefetched so many rows ahead.
_AHEAD = 4


@dataclass(frozen=True)
class Layout(Query):
    """A copy of an array of `shape`, with its axes in the order `axes`."""

    dtype: DType
    shape: Shape
    axes: Axes

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, self.shape),)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, tuple(self.shape[axis] for axis in self.axes)),)

    @property
    def is_valid(self) -> bool:
        return sorted(self.axes) == list(range(len(self.shape)))


def _pose(node: Node, x: Node, *, axes: Axes) -> Problem:
    return Problem(Layout(x.dtype, x.shape, axes), [x])


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    """Of the operand."""


def _merged(query: Layout) -> Layout:
    """The same with no axes of length 1, and with neighbours that stay neighbours as one axis."""
    kept = [axis for axis, length in enumerate(query.shape) if length != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in query.axes if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    shape = tuple(extents.size([query.shape[axis] for axis in run]) for run in sorted(runs))
    return Layout(query.dtype, shape, tuple(map(sorted(runs).index, runs)))


def _tiles(query: Layout, target: Target) -> Iterator[Tile]:
    shape, axes = (query := _merged(query)).shape, query.axes
    if len(axes) < 2 or axes[-1] == len(axes) - 1 or estimate(extents.size(shape)) < _FEWEST:
        return
    rows, columns = estimate(shape[axes[-1]]), estimate(shape[-1])
    yield from (_gpu_tiles if target.gpu else _cpu_tiles)(query, target, rows, columns)


def _square(side: int, rows: int, columns: int) -> Tile:
    """Or as much of it as the array needs."""
    return Tile(*(min(side, max(16, power_of_two(length))) for length in (rows, columns)))


def _cpu_tiles(query: Layout, target: Target, rows: int, columns: int) -> Iterator[Tile]:
    if min(rows, columns) < _SHORTEST:
        return
    cached = estimate(query.results[0].nbytes) < _CACHED_BYTES
    if cached and min(rows, columns) > _SIDES[0]:
        yield Tile(min(_LONGEST_RUN, power_of_two(rows)), max(16, CACHE_LINE // query.dtype.itemsize))
    yield from (_square(side, rows, columns) for side in (_SIDES if cached else reversed(_SIDES)))


def _gpu_tiles(query: Layout, target: Target, rows: int, columns: int) -> Iterator[Tile]:
    def fits(tile: Tile) -> bool:
        return _RESIDENT * tile.rows * tile.columns * query.dtype.itemsize <= target.shared_bytes

    if rows * columns < _SMALLEST_MATRIX:
        return
    if min(rows, columns) < _NARROW:
        long = min(_FEWEST, target.shared_bytes // 32) // power_of_two(min(rows, columns))
        yield Tile(*(n if n < _NARROW else long for n in (rows, columns)))
        return
    misaligned = isinstance(query.shape[query.axes[-1]], int) and rows % _SHORTEST
    if misaligned and rows < _SHIFTED and fits(Tile(rows, _NARROW)):
        yield Tile(rows, _NARROW)
    yield from (_square(side, rows, columns) for side in (64, 32, 16) if fits(Tile(side, side)))


def _expand(query: Layout, tile: Tile, target: Target, x: Node) -> list[Node]:
    merged = _merged(query)
    body = _through_shared_memory if target.gpu else _through_registers
    instance = Instance("transpose", body, (tile, merged.axes), merged.results, (1,))
    return build.results(p.custom_call(build.reshape(x, merged.shape), instance=instance))


class _Corner:
    """The block's tile, in whose own rows `i` and columns `j` the operand and the result are indexed."""

    def __init__(self, tile: Tile, axes: Axes, shape: Shape, overhang: int = 0) -> None:
        self.axes, self.shape, self.down = axes, shape, axes[-1]
        sizes = [
            {self.down: tile.rows, len(axes) - 1: tile.columns}.get(axis, 1) for axis in range(len(axes))
        ]
        reach = shape[self.down] + overhang * extents.minimum(shape[self.down], 1)
        counts = list(map(ceil_div, build.replaced(shape, self.down, reach), sizes))
        # On a GPU, blocks that share the sectors at their rows' ends should run at about the same time.
        # On a CPU they should run on the same core.
        inner = [len(axes) - 1, self.down]
        if k.target().gpu:
            inner = sorted((self.down, len(axes) - 1), key=lambda axis: -estimate(counts[axis]))
        order = [*p.other_axes(len(axes), inner), *inner]
        numbers = dict(zip(order, k.blocks(*(counts[axis] for axis in order)), strict=True))
        self.start = [numbers[axis] * size for axis, size in enumerate(sizes)]
        self.rows, self.columns = (
            Span(self.start[a], sizes[a], shape[a], extents.multiple(shape[a])) for a in (self.down, -1)
        )

    def source(self, i: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        return build.replaced([*self.start[:-1], self.columns.start + j], self.down, self.rows.start + i)

    def result(self, i: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        return tuple(self.source(i, j)[axis] for axis in self.axes)

    def aligned(self, i: Scalar, j: Scalar, unit: int) -> Scalar:
        """`i`, moved back by as much as column `j`'s row of the result starts past a multiple of `unit`."""
        first = [k.index(n) for n in self.result(-self.rows.start, j)]
        start = extents.flatten(first, [self.shape[axis] for axis in self.axes])
        return i + k.lift(start // unit * unit - start)


@k.inline
def _through_shared_memory(schedule: tuple[Tile, Axes], out: Sink, x: Source) -> None:
    (tile, axes), itemsize = schedule, x.dtype.itemsize
    length, sector = x.extents[axes[-1]], _SECTOR_BYTES // itemsize
    margin = sector if extents.multiple(length) % sector and estimate(length) >= _SHIFTED else 0
    at = _Corner(tile, axes, x.extents, max(0, margin - 1))
    top, left = at.rows.start, at.columns.start
    k.threads(_THREADS)
    # Rows of an odd number of words spread a column over the banks.
    turned = k.shared(
        (tile.columns, margin + tile.rows + max(1, 4 // itemsize) * (1 - tile.rows % 2)), x.dtype
    )
    # Narrow elements are read as vectors even where those are misaligned. Rows past the ends are not used.
    in_vectors = itemsize <= 2 and tile.columns % _SHORTEST == 0
    columns = dataclasses.replace(at.columns, unit=_SHORTEST) if in_vectors else at.columns
    for i, j in k.together(margin + tile.rows, columns):
        turned[j - left, i] = x[at.source(min(max(top + i - margin, 0), k.lift(length) - 1) - top, j - left)]

    def write(i: Scalar, j: Scalar) -> None:
        out[at.result(i, j)] = turned[j, margin + i]

    if not margin:
        for j, i in k.together(at.columns, at.rows):
            write(i - top, j - left)
    elif top > 0 and top + tile.rows <= k.lift(length):
        for j, i in k.together(at.columns, Span(0, tile.rows, tile.rows, margin)):
            write(at.aligned(i, j - left, margin), j - left)
    else:
        for j, i in k.together(at.columns, Span(0, tile.rows, tile.rows, 1)):
            if 0 <= top + at.aligned(i, j - left, margin) < k.lift(length):
                write(at.aligned(i, j - left, margin), j - left)


@k.inline
def _through_registers(schedule: tuple[Tile, Axes], out: Sink, x: Source) -> None:
    tile, at = schedule[0], _Corner(*schedule, x.extents)
    lanes = min(16, k.target().lanes(x.dtype.itemsize))
    height, width = k.lift(at.rows.length), k.lift(at.columns.length)
    turned = k.shared((tile.columns, tile.rows + lanes), x.dtype)

    def row(i: Scalar, left: Scalar) -> k.Value:
        x.prefetch(at.source(i + lanes, left))
        i, count = min(i, height - 1), min(lanes, width - left)
        return k.vector_of(lambda lane: x[at.source(i, left + lane)], x.dtype, lanes, count)

    for top in range(0, height, lanes):
        for left in range(0, width, lanes):
            for j, column in enumerate(transposed([row(top + i, left) for i in k.unrolled(lanes)])):
                turned[left + j, top] = column
    for j in range(width):
        for i in k.vectorized(height, lanes):
            out.prefetch(at.result(i, j + _AHEAD))
            out[at.result(i, j)] = turned[j, i]


_EXAMPLE = Layout(dtypes.float32, (1024, 1024), (1, 0))
FAMILY = Family(
    "layout",
    Layout,
    {"transpose": _pose},
    [Descriptor("transpose", 1, dtypes.ALL, _tiles, _expand, example=_EXAMPLE)],
)
