"""Each kernel of the convolution families, against sums over windows in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import accy
from accy import nn
from accy.library import convolution
from accy.library.convolution import cpu, gpu_direct, gpu_winograd, plain


def expected(x, w, change, stride=1, padding=0, dilation=1, groups=1):
    """The result, and the gradients of the input and the filters."""
    x, w, change = (y.astype(float) for y in (x, w, change))
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    reach, of_input = (np.array(w.shape[2:]) - 1) * dilation + 1, np.zeros_like(padded)

    def windows(images):
        grouped = images.reshape(len(x), groups, -1, *images.shape[2:])
        view = sliding_window_view(grouped, reach, axis=(3, 4), writeable=True)
        return view[..., ::stride, ::stride, ::dilation, ::dilation]

    filters = w.reshape(groups, -1, *w.shape[1:])
    changes = change.reshape(len(x), groups, -1, *change.shape[2:])
    with np.errstate(invalid="ignore"):
        for i, j in np.ndindex(w.shape[2:]):
            windows(of_input)[..., i, j] += np.einsum("bgoyx,goc->bgcyx", changes, filters[..., i, j])
        return (
            np.einsum("bgcyxij,gocij->bgoyx", windows(padded), filters).reshape(change.shape),
            of_input[..., padding : padding + x.shape[2], padding : padding + x.shape[3]],
            np.einsum("bgcyxij,bgoyx->gocij", windows(padded), changes).reshape(w.shape),
        )


def with_gradients(**options):
    def function(x, w, change):
        y, backward = accy.vjp(lambda x, w: nn.conv(x, w, **options), x, w)
        return y, *backward(change)

    return function


def operands(draw, image, weights, options):
    result = accy.jit(lambda x, w: nn.conv(x, w, **options))
    with accy.default_device("reference"):
        shape = result(np.zeros((1, *image[1:]), "f"), np.zeros(weights, "f")).shape
    return [draw(size).astype("f") for size in (image, weights, (image[0], *shape[1:]))]


def small_integers(size):
    return np.random.default_rng(size).integers(-3, 4, size)


@pytest.fixture
def winograd(monkeypatch):
    """Makes it seem the quickest at any size."""
    monkeypatch.setattr(cpu, "time", lambda *_: np.inf)
    monkeypatch.setattr(gpu_winograd, "_LATENCY", np.inf)


@pytest.mark.parametrize(
    ("image", "filters", "padding", "channels_last"),
    [((2, 11, 7, 9), 67, 1, False), ((1, 5, 4, 70), 8, 0, True)],
)
def test_winograd(winograd, monkeypatch, compiled, image, filters, padding, channels_last):
    monkeypatch.setattr(convolution, "_follows_a_layer", lambda _: channels_last)
    arrays = operands(small_integers, image, (filters, image[1], 3, 3), {"padding": padding})
    found = compiled(with_gradients(padding=padding), *arrays)(*arrays)
    for ours, theirs in zip(found, expected(*arrays, padding=padding), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("options", [{"dilation": 3, "padding": 3}, {"dilation": 2, "groups": 2}])
def test_dilated_winograd(winograd, options):
    arrays = operands(small_integers, (2, 6, 11, 16), (10, 6 // options.get("groups", 1), 3, 3), options)
    function = accy.jit(with_gradients(**options))
    assert "winograd" in str(accy.explain(function, *arrays))
    for ours, theirs in zip(function(*arrays), expected(*arrays, **options), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_winograd_keeps_infinities_and_does_not_overflow(winograd, device):
    function = accy.jit(with_gradients(padding=1))
    for operand, value in [(0, np.inf), (1, -np.inf), (2, np.inf), (0, np.nan), (0, 3e38)]:
        arrays = [abs(y) / 64 for y in operands(small_integers, (2, 5, 7, 9), (6, 5, 3, 3), {"padding": 1})]
        arrays[operand][1, 2, -2:, -1] = value
        wanted = expected(*arrays, padding=1)
        found = function(*(accy.asarray(y, device=device) for y in arrays))
        for at in {0, 2} if operand == 1 else {0, 1, 2}:  # The input's gradient multiplies padding too.
            np.testing.assert_array_equal(np.isfinite(found[at]), np.isfinite(wanted[at]))
            np.testing.assert_allclose(found[at], wanted[at], rtol=1e-5, atol=1e31 if value == 3e38 else 0)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_winograd_is_as_accurate_as_a_plain_sum(winograd, device):
    arrays = operands(
        np.random.default_rng(0).standard_normal, (4, 96, 12, 12), (96, 96, 3, 3), {"padding": 1}
    )
    found = accy.jit(with_gradients(padding=1))(*(accy.asarray(y, device=device) for y in arrays))
    for ours, theirs in zip(found, expected(*arrays, padding=1), strict=True):
        in_turn = 2.0**-24 * (9 * 96) ** 0.5 / 3  # What adding so many random terms one by one loses.
        assert np.linalg.norm(ours - theirs) < in_turn * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("image", "weights", "options"),
    [
        ((3, 3, 19, 14), (21, 3, 5, 4), {"stride": 2, "padding": 2}),
        ((2, 6, 11, 20), (6, 1, 3, 3), {"stride": 3, "padding": 1, "dilation": 2, "groups": 6}),
        ((3, 10, 6, 7), (10, 5, 2, 3), {"padding": 3, "groups": 2}),
        ((2, 2, 61, 19), (2, 1, 5, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        ((2, 12, 8, 6), (10, 12, 3, 2), {"stride": 2, "padding": 1}),
        ((2, 12, 4, 6), (40, 12, 1, 1), {}),
    ],
)
def test_gradients(monkeypatch, compiled, image, weights, options):
    monkeypatch.setattr(plain, "_FEWEST_PLACES", 1)
    arrays = operands(small_integers, image, weights, options)
    found = compiled(with_gradients(**options), *arrays)(*arrays)
    for ours, theirs in zip(found, expected(*arrays, **options), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("image", "weights", "options"),
    [
        ((2, 3, 19, 24), (3, 1, 11, 9), {"padding": 4, "groups": 3}),
        ((1, 2, 23, 40), (3, 2, 9, 10), {"padding": 1, "dilation": 2}),
    ],
)
@pytest.mark.parametrize("compiled", ["simulator", "cuda", "webgpu"], indirect=True)
def test_a_gpu_takes_a_large_window_by_columns(monkeypatch, compiled, image, weights, options):
    monkeypatch.setattr(gpu_direct, "_FEWEST_RESULTS", 0)
    test_gradients(monkeypatch, compiled, image, weights, options)


@pytest.mark.parametrize(
    ("image", "window", "options"),
    [
        ((2, 29, 7, 7), (7, 7), {"padding": 3}),
        ((1, 16, 33, 75), (3, 4), {"padding": 5, "dilation": 2}),
        ((1, 15, 31, 70), (5, 3), {"padding": 1, "stride": 2}),
    ],
)
@pytest.mark.parametrize("compiled", ["cpu", "plain cpu"], indirect=True)
def test_depthwise_with_channels_in_the_lanes(compiled, image, window, options):
    options = options | {"groups": image[1]}
    x, w, change = operands(small_integers, image, (image[1], 1, *window), options)
    sides = accy.spec(accy.float32, (*image[:2], "height", "width")), w
    for examples in ((x, w), sides):
        (found,) = compiled(lambda x, w: nn.conv(x, w, **options), *examples)(x, w)
        np.testing.assert_array_equal(found, expected(x, w, change, **options)[0])


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (5, 3, 0), (9, 9, 4)])
@pytest.mark.parametrize("channels", [3, 29])
def test_pooling(size, stride, padding, channels):
    x = small_integers((2, channels, 31, 70)) - 4.0
    x[1, -1, 9, 9] = np.nan
    for pool, reduce, filler in ((nn.max_pool, np.max, -np.inf), (nn.avg_pool, np.mean, 0)):
        padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=filler)
        windows = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
        found = accy.jit(pool, static_argnums=(1, 2, 3))(x.astype("f"), size, stride, padding)
        np.testing.assert_allclose(found, reduce(windows, (4, 5)), rtol=1e-6)


@pytest.mark.parametrize("filters", [3, 20])
def test_an_infinity_reaches_only_the_weights_that_meet_it(filters):
    arrays = [abs(y) + 1 for y in operands(small_integers, (2, 2, 9, 21), (filters, 2, 3, 4), {})]
    arrays[0][0, 1, 4, -1] = arrays[0][1, 0, 0, 0] = np.inf
    np.testing.assert_array_equal(accy.jit(with_gradients())(*arrays)[2], expected(*arrays)[2])


@pytest.mark.parametrize("dtype", [accy.float32, accy.bfloat16, accy.float64], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_one_compilation_serves_every_size(winograd, device, dtype):
    function = accy.jit(with_gradients(padding=1), dynamic=True)
    for image, filters in [
        ((2, 17, 5, 6), 19),
        ((3, 18, 9, 7), 20),
        ((5, 40, 4, 83), 70),
        ((7, 3, 31, 4), 2),
    ]:
        arrays = operands(small_integers, image, (filters, image[1], 3, 3), {"padding": 1})
        found = function(*(accy.asarray(y, dtype, device) for y in arrays))
        for ours, theirs in zip(found, expected(*arrays, padding=1), strict=True):
            np.testing.assert_array_equal(np.asarray(ours), theirs.astype(dtype))


@pytest.mark.parametrize("times", [1, 2])
def test_a_length_whose_hints_cancel(times):
    """Both lengths are taken to be about the same, which makes the batch seem empty or negative."""
    function = accy.jit(
        lambda x, w, change, y: with_gradients()(x[times * len(y) :], w, change[times * len(y) :]),
        dynamic=True,
    )
    for batch, skipped in [(9, 2), (12, 3)]:
        x, w, change = operands(small_integers, (batch, 2, 5, 5), (3, 2, 3, 3), {})
        arrays = x[times * skipped :], w, change[times * skipped :]
        found = function(x, w, change, np.zeros(skipped))
        for ours, theirs in zip(found, expected(*arrays), strict=True):
            np.testing.assert_array_equal(ours, theirs)
