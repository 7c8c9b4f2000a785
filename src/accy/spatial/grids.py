"""Points on a regular grid: the cells that hold them, and the values between its nodes."""

from __future__ import annotations

import math

import accy
from accy import Array
from accy.array.core import traced
from accy.array.defining import checked, float_op
from accy.array.lengths import Size
from accy.array.named import listed
from accy.array.operation import Sizes, operation
from accy.array.promotion import converted
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import ShapeError


def require_points(name: str, points: Array, batched: bool = True) -> tuple[Size, int]:
    """How many points there are, and in how many dimensions."""
    if points.ndim < 2 or (points.ndim > 2 and not batched) or not 1 <= points.shape[-1] <= 3:
        raise ShapeError(f"{name} needs points of shape (n, d), with d up to 3, but got {points._form}")
    return points.shape[-2], int(points.shape[-1])


def per_axis(x: Array, rank: int, dtype: DType, name: str, positive: bool = True) -> Array:
    if x.shape not in ((), (rank,)):
        raise ShapeError(f"`{name}` is one number, or one for each of {rank} axes, but got {x._form}")
    x = accy.broadcast_to(converted(x, dtype), (rank,))
    return checked(x, (x > 0) & (x < math.inf), f"`{name}` must be positive and finite") if positive else x


def wrapped(points: Array, sides: Array) -> Array:
    """The images of the points between 0 and `sides`. Rounding may leave one on the far face."""
    wide, spans = (converted(x, dtypes.float64) for x in (points, sides))
    inside = converted(wide - accy.floor(wide / spans) * spans, points.dtype)
    return accy.where(inside < 0, 0, accy.where(inside > sides, sides, inside))


@operation
def cell_ids(
    points: Array, cell_size: Array, shape: Sizes, *, origin: Array | float = 0.0, box: Array | None = None
) -> Array:
    """The row-major number of each point's cell, in a grid of `shape` cells whose corner is `origin`.

    A point outside the grid goes to the nearest cell, once `box` has wrapped it. The lengths are one number,
    or one for each axis.
    """
    _, rank = require_points("cell_ids", points)
    lengths = shape if isinstance(shape, tuple | list) else ()
    if len(lengths) != rank or not all(n > 0 and not isinstance(n, float) for n in lengths):
        raise ShapeError(
            f"a grid for {points._form} needs a shape of {rank} positive lengths, but got {shape}"
        )
    dtype = dtypes.widened(points.dtype) if points.dtype in dtypes.FLOATS else dtypes.float64
    points = converted(points, dtype) - per_axis(traced(origin), rank, dtype, "origin", positive=False)
    points = points if box is None else wrapped(points, per_axis(box, rank, dtype, "box"))
    cells = converted(points / per_axis(cell_size, rank, dtype, "cell_size"), dtypes.int64)
    ids = accy.zeros(points.shape[:-1], dtypes.int64)
    for axis, length in enumerate(shape):
        ids = ids * length + accy.clip(cells[..., axis], 0, length - 1)
    return ids


@operation
def cell_counts(
    points: Array, cell_size: Array, shape: Sizes, *, origin: Array | float = 0.0, box: Array | None = None
) -> Array:
    """How many points each cell of `cell_ids` holds, as an array of `shape`."""
    ids = cell_ids(points, cell_size, shape, origin=origin, box=box)
    return accy.bincount(ids.ravel(), length=math.prod(shape)).reshape(shape)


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
