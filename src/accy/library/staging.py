"""Copies between a row-major matrix and a tile of its columns, so that a CPU's lanes can run down them."""

from collections.abc import Callable

from accy import kernel as k
from accy.base.dtypes import DType
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.transposing import transposed
from accy.library import pieces


def tile_shape(rows: int, columns: int, dtype: DType, target: Target) -> tuple[int, int]:
    """Columns lie an odd number of vectors apart, and so do not collide in the cache."""
    side = target.lanes(dtype.itemsize)
    return -(-columns // side) * side, (-(-rows // side) | (rows > 2 * side)) * side


@k.inline
def load(
    tile: k.Buffer, element: Callable[..., Scalar], rows: Scalar, columns: int, start: Scalar = 0
) -> None:
    """Sets `tile[j, i]` to `element(i, j)`, from the row `start` on. Copies of the last fill a vector."""
    side = k.target().lanes(tile.dtype.itemsize)
    for top in range(start, rows, side):
        for left, count in pieces.vectors(columns, side):
            square = [
                k.vector_of(lambda j: element(min(top + i, rows - 1), left + j), tile.dtype, side, count)
                for i in k.unrolled(side)
            ]
            for j, column in enumerate(transposed(square)[:count]):
                tile[left + j, top] = column


@k.inline
def store(tile: k.Buffer, give: Callable[..., None], rows: Scalar, columns: int, start: Scalar = 0) -> None:
    """Calls `give(i, j, tile[j, i])`, from the row `start` on."""
    side = k.target().lanes(tile.dtype.itemsize)
    for top in range(start, rows, side):
        for left, count in pieces.vectors(columns, side):
            square = k.local((side, side), tile.dtype)
            vectors = [tile.vector((left + min(j, count - 1), top), side) for j in k.unrolled(side)]
            for i, row in enumerate(transposed(vectors)):
                square[i, 0] = row
            for i in range(min(side, rows - top)):
                for j in k.lanes(side, count):
                    give(top + i, left + j, square[i, j])
