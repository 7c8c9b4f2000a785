import numpy as np
import pytest
from scipy import ndimage

import accy
from accy import image
from accy.base.errors import DTypeError, ShapeError


def zoomed(x, shape):
    return ndimage.zoom(x, np.divide(shape, x.shape), order=1, mode="nearest", grid_mode=True)


def test_resize(matches):
    matches(lambda x: image.resize(x, (4, 21)), lambda x: zoomed(x, (2, 4, 21)), (2, 9, 13))


def test_blur(matches):
    matches(
        lambda x: image.gaussian_blur(x, (1.5, 0.6), axes=(0, 1)),
        lambda x: ndimage.gaussian_filter(x, (1.5, 0.6, 0), mode="nearest"),
        (5, 13, 3),
    )


def test_antialiasing_keeps_what_falls_between_samples():
    stripes = accy.asarray(np.tile([1.0, 0, 0, 0], 8), device="reference")
    assert not np.any(np.asarray(image.resize(stripes, 8, axes=0)))
    np.testing.assert_allclose(image.resize(stripes, 8, axes=0, antialias=True)[1:-1], 0.25)


@pytest.mark.parametrize("size", [(3, 5), (7, 30), (1, 1)])
def test_antialiasing_is_pytorchs(size):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(1, 2, 11, 17))
    expected = torch.nn.functional.interpolate(torch.tensor(x), size, mode="bilinear", antialias=True)
    np.testing.assert_allclose(
        image.resize(accy.asarray(x, device="reference"), size, antialias=True), expected
    )


def test_uint8_rounds_to_nearest(device):
    x = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
    result = image.resize(accy.asarray(x, device=device), (14, 6), axes=(0, 1))
    assert result.dtype == accy.uint8
    np.testing.assert_allclose(result, zoomed(x.astype(float), (14, 6, 3)), atol=0.501)


@pytest.mark.parametrize(
    ("shape", "sigma"),
    [
        ((21, 700, 3), (0.5, 0.8, 0)),
        ((2, 19, 1700), (0, 1, 3)),
        ((40, 9, 2), (7, 2, 0)),
        ((6, 9, 11), (1, 0.5, 0.7)),
        ((9, 5, 12), (1, 0, 1)),
        ((270, 100, 3), (1, 0.5, 0)),
        ((300,), (9,)),
    ],
)
def test_blur_across_tiles_and_on_any_axes(device, shape, sigma):
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    axes = tuple(map(int, np.flatnonzero(sigma)))
    blur = accy.jit(lambda x: 255 - image.gaussian_blur(~x, [sigma[axis] for axis in axes], axes=axes))
    expected = ndimage.gaussian_filter(x.astype(float), sigma, mode="nearest")
    np.testing.assert_allclose(blur(accy.asarray(x, device=device)), expected, atol=0.501)


@pytest.mark.parametrize(
    ("shape", "new"),
    [
        ((20, 610, 3), (35, 700, 3)),
        ((2, 45, 1900), (2, 17, 333)),
        ((5, 4, 70), (9, 7, 70)),
        ((40, 90, 3), (9, 11, 3)),
        ((6, 9000, 1), (5, 5001, 1)),
        ((3, 3000, 3), (4, 4100, 3)),
        ((9, 15, 1), (3, 5, 1)),
        ((4, 5, 6), (7, 3, 9)),
    ],
)
def test_resize_across_tiles_and_on_any_axes(device, shape, new):
    x = np.random.default_rng(0).random(shape, np.float32)
    axes = tuple(map(int, np.flatnonzero(np.not_equal(shape, new))))
    found = image.resize(accy.asarray(x, device=device), [new[axis] for axis in axes], axes=axes)
    np.testing.assert_allclose(found, zoomed(x, new), atol=1e-6)


def test_antialiasing_with_many_taps(device):
    x = np.random.default_rng(0).random((2, 130, 400))
    found, expected = (
        accy.vmap(lambda x: image.resize(x, (9, 30), antialias=True))(accy.asarray(x, device=where))
        for where in (device, "reference")
    )
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: image.gaussian_blur(x, (2, 0.6), axes=(0, 1)),
        lambda x: image.resize(x, (11, 4), axes=(0, 1), antialias=True),
    ],
)
def test_a_gradient_is_the_transposed_filter(function):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 13, 3))
    cotangent = rng.normal(size=(y := function(x)).shape)
    gradient = accy.jit(accy.grad(lambda x: (function(x) * cotangent).sum()))(np.zeros_like(x))
    np.testing.assert_allclose(np.vdot(gradient, x), np.vdot(cotangent, y))


def test_mistakes():
    with pytest.raises(DTypeError, match="floats or uint8"):
        image.resize(np.ones((4, 4), int), 2)
    with pytest.raises(ShapeError, match="positive"):
        image.resize(np.ones((4, 4)), (2, 0))
    with pytest.raises(ValueError, match="sigma"):
        image.gaussian_blur(np.ones((4, 4)), -1)
