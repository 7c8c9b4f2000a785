import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import accy
from accy import nn
from accy.base.errors import ShapeError


def windows(x, size, stride=1, padding=0, dilation=1, fill=0):
    """(batch, channels, *places, elements of the window)."""
    rank = x.ndim - 2
    size, stride, padding, dilation = (np.broadcast_to(n, rank) for n in (size, stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=fill)
    view = sliding_window_view(x, (size - 1) * dilation + 1, axis=tuple(range(2, x.ndim)))
    view = view[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    return view.reshape(*view.shape[: x.ndim], -1)


def convolve(x, w, groups=1, **options):
    pairs = zip(np.split(windows(x, w.shape[2:], **options), groups, 1), np.split(w, groups), strict=True)
    return np.concatenate(
        [np.einsum("bc...k,ock->bo...", a, b.reshape(*b.shape[:2], -1)) for a, b in pairs], 1
    )


CONVOLUTIONS = [
    ((2, 3, 11), (4, 3, 3), {"stride": 2, "dilation": 2}),
    ((2, 4, 7, 9), (6, 2, 3, 2), {"stride": (2, 1), "padding": (1, 2), "groups": 2}),
    ((1, 2, 4, 5, 3), (2, 1, 2, 3, 1), {"padding": 1, "groups": 2}),
]


@pytest.mark.parametrize(("image", "weights", "options"), CONVOLUTIONS)
def test_conv(matches, image, weights, options):
    matches(lambda x, w: nn.conv(x, w, **options), lambda x, w: convolve(x, w, **options), image, weights)


def test_max_pool(matches):
    matches(
        lambda x: nn.max_pool(x, 3, 2, 1), lambda x: windows(x, 3, 2, 1, fill=-np.inf).max(-1), (2, 3, 7, 8)
    )


def test_avg_pool(matches):
    matches(
        lambda x: nn.avg_pool(x, (2, 3), padding=1),
        lambda x: windows(x, (2, 3), (2, 3), 1).mean(-1),
        (2, 3, 7, 8),
    )


def test_the_defaults_are_pytorchs():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in ((2, 3, 7, 8), (4, 3, 3, 5), 4)]
    x, w, bias = map(torch.tensor, arrays)
    with accy.default_device("reference"):
        np.testing.assert_allclose(
            nn.conv(*arrays, padding="same"), functional.conv2d(x, w, bias, padding="same")
        )
        np.testing.assert_allclose(
            nn.max_pool(arrays[0], 2, dilation=2), functional.max_pool2d(x, 2, dilation=2)
        )
        np.testing.assert_allclose(
            nn.avg_pool(arrays[0], 3, padding=1), functional.avg_pool2d(x, 3, padding=1)
        )


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ((4, 2, 3), {}, r"float64\[1, 3, 5\] and float64\[4, 2, 3\]"),
        ((4, 3, 6), {}, "larger than"),
        ((4, 3, 3), {"stride": 0}, "stride must be"),
        ((4, 3, 3), {"padding": "full"}, "padding must be"),
        ((4, 3, 3), {"padding": "same", "stride": 2}, "stride of 1"),
    ],
)
def test_mistakes(weights, options, message):
    with pytest.raises(ShapeError, match=message):
        nn.conv(np.ones((1, 3, 5)), np.ones(weights), **options)
