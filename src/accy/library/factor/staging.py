"""Copies between a row-major matrix and a tile that holds its columns, so that lanes can run down them."""

import math
from collections.abc import Callable, Iterator

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.library import pieces
from accy.library.matmul.cpu_tiles import transposed


def tile_shape(rows: int, columns: int, dtype: DType, target: Target) -> tuple[int, int]:
    """Columns lie an odd number of a GPU's banks apart, or of a CPU's vectors, and so do not collide."""
    side = 1 if target.gpu else target.lanes(dtype.itemsize)
    return -(-columns // side) * side, (-(-rows // side) | (rows > 2 * side)) * side


@k.inline
def load(tile: k.Buffer, element: Callable[..., Scalar], rows: Scalar, columns: int) -> None:
    """Sets `tile[j, i]` to `element(i, j)`. On a CPU the last row is repeated to fill a vector."""
    if k.target().gpu:
        for i, j in _by_threads(rows, columns):
            tile[j, i] = element(i, j)
        return
    side = k.target().lanes(tile.dtype.itemsize)
    for top in range(0, rows, side):
        for left, count in pieces.vectors(columns, side):
            square = [
                k.vector_of(lambda j: element(min(top + i, rows - 1), left + j), tile.dtype, side, count)
                for i in k.unrolled(side)
            ]
            for j, column in enumerate(transposed(square)[:count]):
                tile[left + j, top] = column


@k.inline
def store(tile: k.Buffer, give: Callable[..., None], rows: Scalar, columns: int) -> None:
    """Calls `give(i, j, tile[j, i])`."""
    if k.target().gpu:
        for i, j in _by_threads(rows, columns):
            give(i, j, tile[j, i])
        return
    side = k.target().lanes(tile.dtype.itemsize)
    for top in range(0, rows, side):
        for left, count in pieces.vectors(columns, side):
            square = k.local((side, side), tile.dtype)
            vectors = [tile.vector((left + min(j, count - 1), top), side) for j in k.unrolled(side)]
            for i, row in enumerate(transposed(vectors)):
                square[i, 0] = row
            for i in range(min(side, rows - top)):
                for j in k.lanes(side, count):
                    give(top + i, left + j, square[i, j])


@k.loop
def _by_threads(rows: Scalar, columns: int) -> Iterator[tuple[Scalar, Scalar]]:
    count = k.index(rows) * columns
    for position in k.together(k.Span(0, extents.bounds(count)[1], count, math.gcd(columns, 4))):
        yield divmod(position, columns)
