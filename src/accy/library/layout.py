"""Transposes that have to move data, in square tiles so that both arrays are used along their rows.

A tile is read along the operand's last axis and written along the result's. In between it is turned: in
shared memory on a GPU, and in registers on a CPU. Any other transpose is index arithmetic to the fuser.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Shape, ceil_div, estimate
from accy.kernel import Scalar, Span
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Descriptor, Family, Instance, Problem, Query, Sink, Source
from accy.library.matmul.cpu_tiles import pack_transposing
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

# With so few elements, or on a CPU with an axis this short, the fuser's own permuted loads do as well.
_SHORTEST = 8
_FEWEST = 4096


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
    if min(rows, columns) < _SHORTEST:
        long = 4096 // power_of_two(min(rows, columns))
        yield from [Tile(*(n if n < _SHORTEST else long for n in (rows, columns)))] if target.gpu else []
        return
    for side in (64, 32) if target.gpu else (256, 128, 64):
        yield Tile(*(min(side, max(16, power_of_two(length))) for length in (rows, columns)))


def _expand(query: Layout, tile: Tile, target: Target, x: Node) -> list[Node]:
    merged = _merged(query)
    instance = Instance("transpose", _transpose, (tile, merged.axes), merged.results, (1,))
    return build.results(p.custom_call(build.reshape(x, merged.shape), instance=instance))


@k.inline
def _transpose(schedule: tuple[Tile, Axes], out: Sink, x: Source) -> None:
    (tile, axes), shape = schedule, x.extents
    down, across = axes[-1], len(axes) - 1
    sizes = [{down: tile.rows, across: tile.columns}.get(axis, 1) for axis in k.unrolled(len(axes))]
    corner = [n * size for n, size in zip(k.blocks(*map(ceil_div, shape, sizes)), sizes, strict=True)]
    rows, columns = (Span(corner[a], sizes[a], shape[a], extents.multiple(shape[a])) for a in (down, across))

    def source(i: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        return build.replaced(build.replaced(corner, down, rows.start + i), across, columns.start + j)

    def result(i: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        return tuple(source(i, j)[axis] for axis in axes)

    if k.target().gpu:
        k.threads(256)
        # Rows of an odd number of words spread a column over the banks.
        turned = k.shared(
            (tile.columns, tile.rows + max(1, 4 // x.dtype.itemsize) * (1 - tile.rows % 2)), x.dtype
        )
        for i, j in k.together(rows, columns):
            turned[j - columns.start, i - rows.start] = x[source(i - rows.start, j - columns.start)]
        for j, i in k.together(columns, rows):
            out[result(i - rows.start, j - columns.start)] = turned[j - columns.start, i - rows.start]
        return

    def read(j: Scalar, i: Scalar) -> Scalar:
        x.prefetch(source(i + lanes, j))
        return x[source(i, j)]

    lanes = min(16, k.target().lanes(x.dtype.itemsize))
    height, width = k.lift(rows.length), k.lift(columns.length)
    strip = k.shared((1, tile.columns, tile.rows + lanes), x.dtype)
    pack_transposing(strip, tile.rows, read, width, height, lanes)
    for j in range(width):
        for i in k.vectorized(height, lanes):
            out.prefetch(result(i, j + 4))
            out[result(i, j)] = strip[0, j, i]


_EXAMPLE = Layout(dtypes.float32, (1024, 1024), (1, 0))
FAMILY = Family(
    "layout",
    Layout,
    {"transpose": _pose},
    [Descriptor("transpose", 1, dtypes.ALL, _tiles, _expand, example=_EXAMPLE)],
)
