"""Points in space."""

from __future__ import annotations

import accy
from accy import Array
from accy.array.defining import float_op
from accy.array.named import listed
from accy.array.operation import operation
from accy.base import dtypes
from accy.base.errors import ShapeError


@operation
def sample_grid(grid: Array, points: Array) -> Array:
    """`grid` interpolated linearly at `points`, of shape (..., d), in index coordinates clamped to the grid.

    The first d axes of `grid` are space. Any others are channels, and come last in the result.
    """
    if not points.ndim or not 0 < points.shape[-1] <= grid.ndim or 0 in grid.shape[: points.shape[-1]]:
        raise ShapeError(
            f"sample_grid needs points of shape (..., d) and a grid with d axes or more, none of them empty, "
            f"but got {listed([grid, points])}"
        )

    def definition(grid: Array, points: Array) -> Array:
        coordinates = accy.unstack(points, axis=-1)
        channels = (None,) * (grid.ndim - len(coordinates))

        def blend(corner: tuple[Array, ...]) -> Array:
            """Interpolates along the axes that `corner` has no index for yet."""
            if len(corner) == len(coordinates):
                return grid.at[corner].get(mode="clip")
            x, last = coordinates[len(corner)], grid.shape[len(corner)] - 1
            x = accy.where(x < 0, 0, accy.where(x > last, last, x))
            low = accy.maximum(accy.minimum(x.astype(dtypes.int64), last - 1), 0)
            fraction = (x - low)[(..., *channels)]
            return blend((*corner, low)) * (1 - fraction) + blend((*corner, low + 1)) * fraction

        return blend(())

    return float_op("sample_grid", definition, grid, points)
