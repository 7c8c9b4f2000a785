import numpy as np
import pytest
from scipy import special

import accy
from accy import nn
from accy.base.errors import DTypeError, ShapeError

VISIBLE = np.random.default_rng(0).random((5, 5)) < 0.6
np.fill_diagonal(VISIBLE, True)


def attend(q, k, v, visible=True, bias=0, scale=None):
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias
    return special.softmax(np.where(visible, scores, -np.inf), -1) @ v


def test_causal_with_a_mask(matches):
    matches(
        lambda q, k, v: nn.attention(q, k, v, mask=VISIBLE, causal=True),
        lambda q, k, v: attend(q, k, v, np.tril(VISIBLE)),
        *[(2, 3, 5, 8)] * 3,
    )


def test_grouped_heads_with_an_offset_for_each_batch(matches):
    offsets = np.array([4, 1])
    visible = np.arange(7) <= offsets[:, None, None, None] + np.arange(3)[:, None]
    matches(
        lambda q, k, v: nn.attention(q, k, v, causal=True, query_offset=offsets),
        lambda q, k, v: attend(q, k, v, visible),
        (2, 6, 3, 8),
        (2, 2, 7, 8),
        (2, 2, 7, 4),
    )


def test_plain_matrices_with_a_float_mask_and_a_scale(matches):
    matches(
        lambda q, k, v, bias: nn.attention(q, k, v, mask=bias, scale=0.3),
        lambda q, k, v, bias: attend(q, k, v, bias=bias, scale=0.3),
        (3, 8),
        (7, 8),
        (7, 4),
        (3, 7),
    )


def test_a_query_that_sees_nothing(device):
    x = accy.asarray(np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32), device=device)
    mask = np.array([[False, False], [False, True]])
    y, backward = accy.vjp(lambda x: nn.attention(x, x, x, mask=mask), x)
    np.testing.assert_array_equal(y, np.asarray(x) * [[0], [1]])
    np.testing.assert_allclose(backward(accy.ones_like(y))[0], np.ones((2, 4)) * [[0], [1]], atol=1e-6)


def test_half_scores_do_not_overflow(device):
    x = accy.full((3, 16), 200, dtype=accy.float16, device=device)
    np.testing.assert_allclose(nn.attention(x, x, x), x, rtol=1e-3)


def test_named_axes():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 5, 8))
    with accy.default_device("reference"):
        result = nn.attention(
            accy.asarray(q.T).named("size", "time", "head"),
            accy.asarray(k).named("head", "key", "size"),
            accy.asarray(v[..., :3]).named("head", "key", "value"),
            mask=accy.asarray(VISIBLE.T).named("key", "time"),
            query_axis="time",
            dim_axis="size",
        )
    np.testing.assert_allclose(result.unnamed("head", "time", "value"), attend(q, k, v[..., :3], VISIBLE))


@pytest.mark.parametrize(
    ("keys", "options", "error", "message"),
    [
        ((4, 5, 7), {}, ShapeError, r"float64\[4, 3, 8\] and float64\[4, 5, 7\]"),
        ((3, 5, 8), {}, ShapeError, "multiple of the key heads"),
        ((4, 5, 8), {"causal": True}, ShapeError, "needs query_offset"),
        ((4, 5, 8), {"query_offset": 2}, ValueError, "causal=True"),
        ((4, 5, 8), {"mask": np.ones((5, 3), bool)}, ShapeError, "must broadcast"),
        ((4, 5, 8), {"mask": np.ones((3, 5), int)}, DTypeError, "True is visible"),
    ],
)
def test_mistakes(keys, options, error, message):
    with pytest.raises(error, match=message):
        nn.attention(np.ones((4, 3, 8)), np.ones(keys), np.ones(keys), **options)


def arrays_on(device, *shapes):
    rng = np.random.default_rng(0)
    return [accy.asarray(rng.normal(size=shape), device=device) for shape in shapes]


def test_a_large_mask_on_a_whole_row_leaves_its_weights_even(matches):
    bias = np.where(np.arange(40)[:, None] % 3 == 0, -1e30, np.zeros((40, 40))).astype(np.float32)

    def values_only(v):
        x = accy.ones((2, 40, 8))
        return nn.attention(x, x, v, mask=bias)

    matches(values_only, lambda v: v.mean(1, keepdims=True) + 0 * v, (2, 40, 8))


def test_the_scale_has_a_gradient(matches):
    matches(
        lambda q, k, scale: nn.attention(q, k, k, scale=scale),
        lambda q, k, scale: attend(q, k, k, scale=scale),
        (2, 20, 8),
        (1, 30, 8),
        (),
        tolerance=1e-4,  # One number, in which a thousand float32 terms of either sign cancel.
    )


def test_forward_mode_and_second_derivatives(device):
    x, direction = arrays_on(device, (2, 24, 8), (2, 24, 8))

    def attended(x):
        return nn.attention(x, x * 2, accy.sin(x), causal=True)

    for function in (attended, accy.grad(lambda x: accy.sum(attended(x) ** 2))):
        jitted = accy.jit(function)
        slope = (jitted(x + 1e-6 * direction) - jitted(x - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(accy.jvp(function, [x], [direction])[1], slope, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(accy.vjp(function, x)[1](direction)[0], slope, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mapped", [(0, None, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_mapped_gradients(device, mapped):
    arrays = arrays_on(device, *[(3, 2, 24, 8)[axis is None :] for axis in mapped])
    gradients = accy.jit(accy.grad(lambda *xs: accy.sum(nn.attention(*xs, causal=True) ** 2), (0, 1, 2)))
    last = gradients(*(x if axis is None else x[2] for x, axis in zip(arrays, mapped, strict=True)))
    for found, expected in zip(accy.vmap(gradients, mapped)(*arrays), last, strict=True):
        np.testing.assert_allclose(found[2], expected, atol=1e-12)


def test_a_named_offset_for_each_head():
    q, k = np.random.default_rng(0).normal(size=(2, 2, 5, 8))
    offsets, keys = np.array([0, 2]), accy.asarray(k).named("head", "key", "dim")
    queries, named = accy.asarray(q).named("head", "query", "dim"), accy.asarray(offsets).named("head")
    result = nn.attention(queries, keys, keys, causal=True, query_offset=named)
    visible = np.arange(5) <= offsets[:, None, None] + np.arange(5)[:, None]
    np.testing.assert_allclose(result.unnamed("head", "query", "dim"), attend(q, k, k, visible))


@pytest.mark.parametrize(
    "shapes", [((2, 20, 4), (2, 0, 4)), ((0, 20, 4), (2, 30, 4)), ((2, 0, 4), (1, 30, 4))], ids=str
)
def test_empty_axes(device, shapes):
    q, k = arrays_on(device, *shapes)
    y, backward = accy.vjp(lambda q, k: nn.attention(q, k, k), q, k)
    for found, like in zip((y, *backward(accy.ones_like(y))), (q, q, k), strict=True):
        np.testing.assert_array_equal(found, np.zeros(like.shape), strict=True)
