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


def test_cells_hold_the_points_that_numpy_puts_there(device):
    points = np.random.default_rng(0).uniform(-3, 9, (200, 3)).astype(np.float32)
    given = accy.asarray(points, device=device)
    cells = np.clip((points + 1) // [2, 1, 4], 0, [2, 3, 1]).astype(int)
    ids = spatial.cell_ids(given, [2, 1, 4], (3, 4, 2), origin=-1)
    np.testing.assert_array_equal(ids, np.ravel_multi_index(cells.T, (3, 4, 2)))
    expected, _ = np.histogramdd(points[:, :2] % 4, (8, 8), [(0, 4)] * 2)
    np.testing.assert_array_equal(spatial.cell_counts(given[:, :2], 0.5, (8, 8), box=4), expected)


def test_a_gradient_flows_through_the_points_that_a_list_picks(device):
    def energy(points):
        indices, _ = spatial.neighbors(points, 1.5, 2)
        return ((points[:, None] - points[indices]) ** 2).sum() / 4

    gradient = accy.jit(accy.grad(energy))(accy.asarray([[0.0, 0], [1, 0], [5, 5]], device=device))
    assert gradient.tolist() == [[-1, 0], [1, 0], [0, 0]]


def test_no_points_have_no_neighbours():
    indices, counts = spatial.neighbors(np.zeros((0, 3), np.float32), 1.0, 4)
    assert (indices.shape, counts.shape) == ((0, 4), (0,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spatial.neighbors(x, 1.0, 3)[0], "max_count=3"),
        (lambda x: spatial.neighbors(x, 1.0, 0)[1], "max_count=0"),
        (lambda x: spatial.neighbor_count(x, -1.0), "radius of at least 0"),
        (lambda x: spatial.neighbor_count(x, 1.0, box=0.0), "positive"),
        (lambda x: spatial.neighbor_count(x, 1.0, box=[1.0, 2.0, 3.0]), "each of 2 axes"),
        (lambda x: spatial.neighbor_count(x.T, 1.0), "d up to 3"),
        (lambda x: spatial.cell_ids(x, 1.0, (4,)), "2 positive lengths"),
        (lambda x: spatial.cell_ids(x, 1.0, (2.5, 2)), "2 positive lengths"),
    ],
)
def test_bad_searches_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(accy.zeros((5, 2))).tolist()


@pytest.mark.parametrize("unit", [2.0**-100, 2.0**100])
def test_a_radius_whose_square_is_out_of_range(unit, device):
    points = np.random.default_rng(0).random((50, 2), np.float32)
    expected = (np.linalg.norm(points[:, None] - points, axis=-1) <= 0.25).sum(1) - 1
    scaled = accy.asarray(points * unit, device=device)
    np.testing.assert_array_equal(spatial.neighbor_count(scaled, 0.25 * unit), expected)
