"""Inputs at which the obvious formula goes wrong."""

import numpy as np
import pytest

import accy

TIMES = 1_700_000_000 + np.array([0, 1, 2, 6])
CUBE = np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)

CORNERS = {
    "a float among large integers": lambda xp: xp.searchsorted(TIMES, 1_700_000_001.5),
    "interpolation between large integers": lambda xp: xp.interp(TIMES[1:] - 2, TIMES, CUBE[0, 0, :4]),
    "interpolation beside NaN": lambda xp: xp.interp(
        [0, 1, 2.5, 3.5], np.arange(5), [1, np.nan, 3, *[np.inf] * 2]
    ),
    "a slope across NaN": lambda xp: xp.gradient(np.float32([1, np.nan, 3])),
    "unsigned coordinates that descend": lambda xp: xp.gradient(CUBE[0, 0, :4], np.uint8([5, 3, 2, 0])),
    "masks in ix_": lambda xp: xp.asarray(CUBE)[xp.ix_([True, False, True], [3, 1])],
    "a median over two axes": lambda xp: xp.median(CUBE, (2, 0), keepdims=True),
    "narrow positions": lambda xp: xp.stack(xp.unravel_index(np.uint8([3, 255]), (2, 300))),
    "an empty list of indices": lambda xp: xp.take(CUBE, [], 1),
}


@pytest.mark.parametrize("name", CORNERS)
def test_like_numpy(name):
    with accy.default_device("reference"):
        found, expected = CORNERS[name](accy), CORNERS[name](np)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_deviation_whose_square_overflows_its_dtype():
    assert accy.nanstd(np.float16([300, np.nan, -300])).item() == 300


@pytest.mark.parametrize("position", [-1, 30])
def test_unravelling_a_position_outside_the_shape_raises(position):
    with pytest.raises(IndexError, match="outside the shape"):
        accy.unravel_index(np.array([0, position]), (5, 6))


def test_a_plane_needs_two_axes():
    with pytest.raises(accy.AccyError, match="two axes"):
        accy.rot90(CUBE, 1, (0, 1, 2))


@pytest.mark.parametrize("shape", [(3, 5000), (700, 9)])
def test_repeated_updates_along_the_last_axis(shape, device):
    rng = np.random.default_rng(0)
    x, columns = rng.integers(9, size=shape), rng.integers(shape[1], size=shape[1])
    found = accy.asarray(x, device=device).at[:, columns].add(x)
    np.add.at(x, (slice(None), columns), x.copy())
    np.testing.assert_array_equal(found, x)
