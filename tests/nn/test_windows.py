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
    ((3, 19, 9, 11), (13, 19, 3, 3), {"padding": 1}),
    ((2, 3, 23, 37), (9, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((2, 24, 5, 6), (40, 24, 1, 1), {}),
    ((2, 9, 7, 6), (5, 9, 1, 1), {"stride": 2, "padding": 1}),
    ((2, 8, 12, 35), (8, 1, 3, 5), {"padding": (2, 1), "dilation": (2, 1), "groups": 8}),
    ((1, 2, 20, 31), (3, 2, 5, 5), {"stride": 5}),
    ((1, 2, 3001), (2, 2, 9), {"stride": 3, "padding": 10, "dilation": 6}),
    ((2, 3, 17, 29), (5, 3, 8, 9), {"stride": (8, 9)}),
    ((3, 2, 200), (1, 2, 64), {"stride": 64}),
]


@pytest.mark.parametrize(("image", "weights", "options"), CONVOLUTIONS)
def test_conv(matches, image, weights, options):
    matches(lambda x, w: nn.conv(x, w, **options), lambda x, w: convolve(x, w, **options), image, weights)


@pytest.mark.parametrize("dtype", [accy.float16, accy.bfloat16, accy.float64], ids=str)
def test_conv_sums_many_channels_before_it_rounds(device, dtype):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (2, 1400, 6, 7)), rng.integers(-2, 3, (21, 1400, 3, 3))
    found = accy.jit(lambda x, w: nn.conv(x, w, padding=1))(*(accy.asarray(y, dtype, device) for y in (x, w)))
    np.testing.assert_array_equal(np.asarray(found), convolve(x, w, padding=1).astype(dtype))


def test_an_infinity_reaches_only_the_windows_that_hold_it(device):
    x = np.zeros((2, 3, 6, 6), "f")
    x[0, 1, 2, 5] = np.inf
    found = nn.conv(accy.asarray(x, device=device), np.ones((4, 3, 3, 3), "f"), padding=1)
    np.testing.assert_array_equal(found, convolve(x, np.ones((4, 3, 3, 3)), padding=1))


def test_one_compilation_serves_pictures_of_every_size(device):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(5, 4, 3, 3))
    layers = accy.jit(lambda x: nn.max_pool(nn.conv(x, w, padding=1), 3, 2), dynamic=True)
    for batch, height, width in [(2, 9, 10), (3, 20, 13), (5, 6, 301), (7, 70, 5)]:
        x = rng.normal(size=(batch, 4, height, width))
        expected = windows(convolve(x, w, padding=1), 3, 2).max(-1)
        np.testing.assert_allclose(layers(accy.asarray(x, device=device)), expected, atol=1e-12)
    assert layers.cache_info().misses == 2


@pytest.mark.parametrize("dtype", [accy.float32, accy.bfloat16], ids=str)
def test_patches_of_pictures_of_any_size(device, dtype):
    rng = np.random.default_rng(0)
    w = rng.integers(-2, 3, (20, 3, 8, 8))
    for shape in [(2, 3, 32, 48), (3, 3, 21, 43), (1, 3, 8, 8), (0, 3, 16, 16)]:
        x = rng.integers(-2, 3, shape)
        found = nn.conv(*(accy.asarray(y, dtype, device) for y in (x, w)), stride=8)
        patches = sliding_window_view(x, (8, 8), axis=(2, 3))[:, :, ::8, ::8]
        expected = np.einsum("bcijkl,ockl->boij", patches, w)
        np.testing.assert_array_equal(np.asarray(found), expected.astype(dtype))


@pytest.mark.parametrize(("dtype", "dynamic"), [(accy.float32, True), (accy.bfloat16, False)], ids=str)
@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": (0, 2), "dilation": 2}], ids=str)
def test_the_filters_gradient_sums_all_images_before_it_rounds(device, dtype, dynamic, options):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 4, (3, 5, 21, 24)), np.zeros((7, 5, 3, 2))
    change = rng.integers(-1, 4, convolve(x, w, **options).shape)

    def gradient(x, w, change):
        return accy.vjp(lambda w: nn.conv(x, w, **options), w)[1](change)[0]

    found = accy.jit(gradient, dynamic=dynamic)(*(accy.asarray(y, dtype, device) for y in (x, w, change)))
    expected = np.einsum("bcijk,boij->ock", windows(x, w.shape[2:], **options), change)
    np.testing.assert_array_equal(np.asarray(found), expected.reshape(w.shape).astype(dtype))


def test_conv_under_other_transforms(device):
    rng = np.random.default_rng(0)
    xs, w = rng.normal(size=(2, 1, 3, 9)), rng.normal(size=(4, 3, 3))

    def transformed(xs, w):
        def curved(w):
            return accy.sum(nn.conv(xs[0], w) ** 2) / 2

        tangent = accy.jvp(lambda x: nn.conv(x, w), (xs[0],), (xs[1],))[1]
        twice = accy.grad(lambda v: accy.sum(accy.grad(curved)(v) * w))(w)
        return accy.vmap(nn.conv, in_axes=(0, None))(xs, w), tangent, accy.sum(twice * w)

    mapped, tangent, curvature = accy.jit(transformed)(accy.asarray(xs, device=device), w)
    np.testing.assert_allclose(mapped[:, 0], convolve(xs[:, 0], w))
    np.testing.assert_allclose(tangent, convolve(xs[1], w))
    np.testing.assert_allclose(curvature, np.sum(convolve(xs[0], w) ** 2))


@pytest.mark.parametrize("dtype", [accy.float32, accy.int16], ids=str)
@pytest.mark.parametrize("size", [2, 9])
def test_max_pool_pads_with_the_least_value_and_passes_on_nan(device, dtype, size):
    x = np.random.default_rng(0).integers(-99, 0, (2, 3, 19, 40)).astype(dtype)
    x[1, 2, 7, 7] = np.nan if dtype == accy.float32 else -1
    found = nn.max_pool(accy.asarray(x, device=device), size, padding=1)
    np.testing.assert_array_equal(found, windows(x, size, size, 1, fill=-100).max(-1))


def test_max_pool(matches):
    matches(
        lambda x: nn.max_pool(x, 3, 2, 1), lambda x: windows(x, 3, 2, 1, fill=-np.inf).max(-1), (2, 3, 7, 8)
    )


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (3, 3), (30, 4)])
def test_max_pool_shares_the_gradient_among_ties(device, size, stride):
    x = np.random.default_rng(0).integers(0, 3, (2, 3, 41)).astype("f")
    patches, expected = windows(x, size, stride, 1, fill=-np.inf), np.zeros((2, 3, 43))
    wins = patches == patches.max(-1, keepdims=True)
    for place, tap in np.ndindex(wins.shape[2:]):
        expected[..., stride * place + tap] += wins[..., place, tap] / wins[..., place, :].sum(-1)
    found = accy.grad(lambda x: accy.sum(nn.max_pool(x, size, stride, 1)))(accy.asarray(x, device=device))
    np.testing.assert_allclose(found, expected[..., 1:-1], rtol=1e-6)


@pytest.mark.parametrize("size", [(7, 5), (2, 5)])
def test_pools_as_wide_as_the_picture(matches, size):
    matches(
        lambda x: nn.avg_pool(x, size) + nn.max_pool(x, size),
        lambda x: windows(x, size, size).mean(-1) + windows(x, size, size).max(-1),
        (2, 3, 7, 5),
    )


def test_avg_pool(matches):
    matches(
        lambda x: nn.avg_pool(x, (2, 3), padding=1),
        lambda x: windows(x, (2, 3), (2, 3), 1).mean(-1),
        (2, 3, 7, 8),
    )


@pytest.mark.parametrize(
    ("image", "size", "stride", "padding"),
    [
        ((2, 3, 13, 14), (6, 5), 1, 2),
        ((1, 2, 203), 30, 7, 4),
        ((1, 2, 9, 8, 7), (4, 3, 3), 2, 1),
        ((1, 17, 12, 13), 6, (2, 1), 0),
    ],
)
def test_overlapping_pools(matches, image, size, stride, padding):
    sliding = size, stride, padding
    matches(
        lambda x: nn.avg_pool(x, *sliding) + nn.max_pool(x, *sliding),
        lambda x: windows(x, *sliding).mean(-1) + windows(x, *sliding, fill=-np.inf).max(-1),
        image,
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


@pytest.mark.parametrize("small", [0, 1], ids=["input", "weight"])
def test_bfloat16_keeps_subnormals(small):
    x, w = np.zeros((1, 5, 6, 20)), np.zeros((3, 5, 3, 3))
    x[0, 4, 5, 19], w[2, 4, 1, 1] = 2.0 ** np.roll([-130, 100], small)
    found = nn.conv(x.astype(accy.bfloat16), w.astype(accy.bfloat16), padding=1)
    np.testing.assert_array_equal(np.asarray(found).astype(float), convolve(x, w, padding=1))
