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


def test_mistakes():
    with pytest.raises(DTypeError, match="floats or uint8"):
        image.resize(np.ones((4, 4), int), 2)
    with pytest.raises(ShapeError, match="positive"):
        image.resize(np.ones((4, 4)), (2, 0))
    with pytest.raises(ValueError, match="sigma"):
        image.gaussian_blur(np.ones((4, 4)), -1)
