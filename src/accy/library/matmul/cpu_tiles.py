"""What the CPU kernels that multiply share: a tile of sums in registers, and the packing of operands."""

from collections.abc import Callable, Iterator
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import CACHE_LINE, Target
from accy.kernel.schedules import even
from accy.kernel.transposing import transposed
from accy.library.family import Source, strides

# Rows of an operand that are packed side by side: enough to fill cache lines, few enough to stream.
_PACKED_ROWS = 8

# Enough steps of a tile to outweigh starting a loop.
_RUN = 32

MOST_AHEAD = 4
"""Cache lines of one array that are asked for at once."""

LAUNCH = 8192
"""Starting other cores, in multiply-adds of one vector."""

# Lengths that may be anything are cut as if they were this.
_PLANNED = 512

# Cores are never equally quick, so the last is still at work for this much of a block when the rest are done.
_STRAGGLING = 0.125


class Tile:
    """Sums in `rows` by `vectors` registers. Each vector that is loaded meets every row."""

    def __init__(self, rows: int, vectors: int, lanes: int, dtype: DType) -> None:
        self.rows, self.lanes, self.columns = rows, lanes, range(0, vectors * lanes, lanes)
        self.sums = k.local((rows, vectors * lanes), dtype)
        self.places = [(i, j) for i in range(rows) for j in self.columns]

    def __getitem__(self, place: tuple[int, int]) -> k.Value:
        return self.sums.vector(place, self.lanes)

    def clear(self) -> None:
        zeros = k.filled(0, self.sums.dtype, self.lanes)
        for place in self.places:
            self.sums[place] = zeros

    def load(self, buffer: k.Buffer, row: Scalar, column: Scalar, resumes: Scalar = True) -> None:
        """Starts from a part of a matrix if it `resumes`, and otherwise from zeros."""

        def resume() -> None:
            for i, j in self.places:
                self.sums[i, j] = buffer.vector((row + i, column + j), self.lanes)

        k.branch(resumes, resume, self.clear)

    def store(self, buffer: k.Buffer, row: Scalar, column: Scalar) -> None:
        for i, j in self.places:
            buffer[row + i, column + j] = self[i, j]

    def add(self, left: Callable[[int], Scalar], right: Callable[[int], Scalar], fma: Any = k.fma) -> None:
        """One step of the product: adds `left(i) * right(j)` to the register at each row and column."""
        vectors = {j: right(j) for j in self.columns}
        for i in range(self.rows):
            factor = left(i)
            for j, vector in vectors.items():
                self.sums[i, j] = fma(factor, vector, self[i, j])


@k.loop
def steps(count: Scalar) -> Iterator[Scalar]:
    """`range(count)` as two loops. LLVM gives its registers to the deepest loop, which must be a tile's."""
    for start in k.serial(0, count, _RUN):
        yield from k.serial(start, start + k.minimum(_RUN, count - start))


def line_length(dtype: DType) -> int:
    """The packed elements in a cache line. Prefetches come between runs of so many steps."""
    return CACHE_LINE // max(4, dtypes.widened(dtype).itemsize)


def tile_shapes(registers: int) -> list[tuple[int, int]]:
    """The rows and vectors of the tiles that keep the FMA units busy and fit so many registers."""
    if registers < 16:  # WebAssembly has no FMA, and its engines keep some registers for themselves.
        return [(2, 4), (4, 2), (8, 1)]
    return [(6, 4), (8, 3), (12, 2), (8, 2), (16, 1)] if registers > 16 else [(6, 2), (4, 3), (8, 1)]


def tile_time(shape: tuple[int, int], m: int, vectors: int) -> float:
    """One step over `m` rows of so many vectors, in multiply-adds. Edges, loads and latency all count."""
    rows, across = shape
    count = ceil_div(m, rows) * ceil_div(vectors, across)
    return count * (max(rows * across, rows + across, 8) + 0.15 * (rows + across) + 0.3)


def in_parallel(blocks: int, each: float, target: Target) -> float:
    """When the slowest core is done with blocks that take `each`."""
    shared = min(blocks, target.cores) > 1
    return (ceil_div(blocks, target.cores) + _STRAGGLING * (1 - 1 / target.cores)) * each + LAUNCH * shared


def best_shape(m: Extent, vectors: int, shapes: list[tuple[int, int]]) -> tuple[int, int]:
    fitted = ((min(rows, extents.bounds(m)[1]), across) for rows, across in shapes)
    return min(fitted, key=lambda shape: tile_time(shape, estimate(m), vectors))


def fills_lanes(length: Extent, lanes: int) -> bool:
    """Whether it uses three quarters of the lanes of the vectors that it takes."""
    return 4 * estimate(length) >= 3 * lanes * estimate(ceil_div(length, lanes))


def evened(most: int, length: Extent) -> int:
    """The least size that cuts the typical `length` into as few pieces as `most` does."""
    return estimate(even(estimate(length), 1, 1, most))


def planned(length: Extent) -> int:
    """The length for which to count pieces. It is a short one: too few do less harm than too many."""
    return max(1, min(estimate(length), max(extents.bounds(length)[0], _PLANNED)))


def pieces(total: Extent, size: Extent) -> Scalar:
    """How many pieces of `size` make `total`. Nothing is one empty piece."""
    return 1 if extents.at_most(total, size) else k.lift(extents.maximum(ceil_div(total, size), 1))


def stored(x: Source, corner: tuple[Scalar, ...], ndim: int) -> k.Buffer:
    """The last axes of a dense operand, moved so that they start at `corner`."""
    address = x.address(corner)
    assert address is not None
    return k.Buffer(address.memory, x.extents[-ndim:], address.offset)


def is_row_major(x: Source) -> bool:
    _, down, across = strides(x)
    return down != 1 or across == 1


@k.inline
def pack_across(panels: k.Buffer, width: int, element: Any, length: Scalar, columns: Scalar) -> None:
    """Fills `panels[j // width, step, j % width]` with `element(step, j)`, whose neighbours lie along `j`."""
    # LLVM takes a vector apart at a branch, such as a prologue's, unless its lanes are a power of two.
    whole, lanes = columns // width, width if width % 8 else width & -width

    def across() -> Iterator[Scalar]:
        return (start + lane for start in k.unrolled(0, width, lanes) for lane in k.lanes(lanes))

    for first in range(0, length, _PACKED_ROWS):
        for panel in range(whole):
            for step in range(first, min(first + _PACKED_ROWS, length)):
                for j in across():
                    panels[panel, step, j] = element(step, panel * width + j)
    for panel in range(whole, (columns + width - 1) // width):
        for step in range(length):
            for j in across():
                panels[panel, step, j] = (
                    element(step, panel * width + j) if panel * width + j < columns else 0
                )


@k.inline
def pack_transposing(
    panels: k.Buffer,
    width: int,
    element: Any,
    length: Scalar,
    columns: Scalar,
    lanes: int,
    prefetch: Any = None,
) -> None:
    """The same where neighbours lie along `step`, by transposing squares in registers."""
    square = k.local((lanes, lanes), panels.dtype)
    for column in range(0, (columns + width - 1) // width * width, lanes):
        for first in range(0, length, lanes):
            for j in range(lanes):
                if prefetch:
                    prefetch(first, column + lanes + j)
                for step in k.lanes(lanes, min(lanes, length - first)):
                    square[j, step] = element(first + step, min(column + j, columns - 1))
            rows = [square.vector((j, 0), lanes) for j in k.unrolled(lanes)]
            for step, vector in enumerate(transposed(rows)):
                panels[column // width, first + step, column % width] = vector
