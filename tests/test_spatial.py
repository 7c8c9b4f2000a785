import numpy as np
import pytest
from scipy import ndimage

import accy
from accy import spatial
from accy.base.errors import ShapeError


def interpolated(grid, points):
    return ndimage.map_coordinates(grid, points.T, order=1, mode="nearest")


@pytest.mark.parametrize("shape", [(4, 6), (3, 1, 5)])
def test_sample_grid(matches, shape):
    matches(
        lambda grid, points: spatial.sample_grid(grid, 2 * points + 2),
        lambda grid, points: interpolated(grid, 2 * points + 2),
        shape,
        (23, len(shape)),
    )


def test_channels_corners_and_nan():
    grid = accy.asarray(np.arange(12.0).reshape(2, 3, 2), device="reference")
    points = np.array([[0, 0], [1, 2], [0.5, 1], [np.inf, -np.inf], [np.nan, 0]])
    np.testing.assert_array_equal(
        spatial.sample_grid(grid, points), [[0, 1], [10, 11], [5, 6], [6, 7], [np.nan] * 2]
    )


def test_too_many_coordinates():
    with pytest.raises(ShapeError, match=r"float64\[4, 4\] and float64\[5, 3\]"):
        spatial.sample_grid(np.ones((4, 4)), np.ones((5, 3)))
