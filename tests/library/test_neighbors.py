import numpy as np
import pytest

import accy
from accy import spatial

rng = np.random.default_rng(0)


def on_a_lattice(count, rank, side):
    """Multiples of 1/8, whose distances are exact: some are just the radius, and some are 0."""
    return (rng.integers(-4 * side, 4 * side, (count, rank)) / 8).astype(np.float32)


def adjacency(points, radius, box=None):
    with np.errstate(invalid="ignore"):
        offsets = points[:, None].astype(float) - points
    if box is not None:
        offsets -= np.round(offsets / box) * box
    return ((offsets**2).sum(-1) <= radius**2) & ~np.eye(len(points), dtype=bool)


def check(points, radius, box, device):
    near = adjacency(points, radius, box)
    most = max(int(near.sum(1).max()), 1)

    @accy.jit
    def both(points, radius, box):
        return spatial.neighbor_count(points, radius, box=box), *spatial.neighbors(
            points, radius, most, box=box
        )

    counts, indices, listed = both(accy.asarray(points, device=device), radius, box)
    np.testing.assert_array_equal(counts, near.sum(1))
    np.testing.assert_array_equal(listed, near.sum(1))
    padded = [[*np.flatnonzero(row), *[own] * (most - row.sum())] for own, row in enumerate(near)]
    np.testing.assert_array_equal(indices, padded)


CASES = {
    "open": (on_a_lattice(150, 3, 4), 1.0, None),
    "periodic": (on_a_lattice(150, 3, 12), 1.25, np.float32([6, 4, 9])),
    "large box": (on_a_lattice(90, 2, 5), 1.0, np.float32([300, 40])),
    "small box": (on_a_lattice(45, 2, 5).astype(float), 1.0, np.array([1.5, 2.5])),
    "far apart": (
        np.float32(
            [*on_a_lattice(40, 2, 3), *on_a_lattice(40, 2, 3) + 2**19, [1e30, 0], [1e30, 0.5], [np.nan, 0]]
        ),
        0.75,
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_brute_force(name, kernels):
    check(*CASES[name], kernels)


@pytest.mark.parametrize("name", CASES)
def test_the_definition_matches_brute_force(name):
    check(*CASES[name], "reference")


def test_many_sizes(device, thorough):
    if not thorough:
        pytest.skip("needs --thorough")
    for count, rank, side in [(1, 3, 1), (17, 1, 4), (2000, 2, 30), (3001, 3, 9), (500, 3, 1)]:
        for radius, box in [(0, None), (np.inf, None), (1.0, None), (0.875, float(side)), (2.0, 3.0)]:
            check(on_a_lattice(count, rank, side), radius, box, device)


def test_vmap_over_the_points_and_the_radius(device):
    points, radii = np.stack([on_a_lattice(50, 2, 4) for _ in range(2)]), np.float32([0.5, 1])
    found = accy.jit(accy.vmap(spatial.neighbor_count))(accy.asarray(points, device=device), radii)
    np.testing.assert_array_equal(
        found, [adjacency(*pair).sum(1) for pair in zip(points, radii, strict=True)]
    )
