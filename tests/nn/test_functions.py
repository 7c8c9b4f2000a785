"""Activations, softmax and norms: one table drives values, gradients, half types and names."""

import numpy as np
import pytest
from scipy import special

import accy
from accy import nn
from accy.base.errors import CheckError, ShapeError


def gelu(x):
    return x * special.ndtr(x)


def standardized(x, axis=-1, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


ROW = (5, 19)
# The function, its meaning in NumPy, and the shapes of its operands.
TABLE = {
    "relu": (nn.relu, lambda x: np.maximum(x, 0), [ROW]),
    "sigmoid": (nn.sigmoid, special.expit, [ROW]),
    "log_sigmoid": (nn.log_sigmoid, special.log_expit, [ROW]),
    "softplus": (nn.softplus, lambda x: np.logaddexp(x, 0), [ROW]),
    "silu": (nn.silu, lambda x: x * special.expit(x), [ROW]),
    "gelu": (nn.gelu, gelu, [ROW]),
    "gelu_tanh": (
        lambda x: nn.gelu(x, approximate=True),
        lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        [ROW],
    ),
    "geglu": (nn.geglu, lambda gate, value: gelu(gate) * value, [ROW, ROW]),
    "reglu": (nn.reglu, lambda gate, value: np.maximum(gate, 0) * value, [ROW, (19,)]),
    "swiglu": (nn.swiglu, lambda gate, value: gate * special.expit(gate) * value, [ROW, ROW]),
    "softmax": (nn.softmax, lambda x: special.softmax(x, -1), [ROW]),
    "softmax_two_axes": (lambda x: nn.softmax(x, (0, 2)), lambda x: special.softmax(x, (0, 2)), [(3, 4, 5)]),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: special.log_softmax(x, 0), [ROW]),
    "logsumexp": (nn.logsumexp, lambda x: special.logsumexp(x, -1), [ROW]),
    "rms_norm": (
        nn.rms_norm,
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
        [ROW, (19,)],
    ),
    "layer_norm": (nn.layer_norm, lambda x, w, b: standardized(x) * w + b, [ROW, (19,), (19,)]),
    "layer_norm_first_axis": (
        lambda x, w: nn.layer_norm(x, w, axis=0, eps=0.1),
        lambda x, w: standardized(x, 0, 0.1) * w[:, None],
        [(5, 5), (5,)],
    ),
    "batch_norm": (
        lambda x, w, b: nn.batch_norm(x, w, b)[0],
        lambda x, w, b: standardized(x, (0, 2)) * w[:, None] + b[:, None],
        [(4, 3, 6), (3,), (3,)],
    ),
}


@pytest.mark.parametrize("name", TABLE)
def test_value_and_gradient(name, matches):
    function, meaning, shapes = TABLE[name]
    matches(function, meaning, *shapes)


@pytest.mark.parametrize("name", TABLE)
def test_half_inputs_are_rounded_once(name):
    function, meaning, shapes = TABLE[name]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(accy.bfloat16) for shape in shapes]
    result = function(*(accy.asarray(x, device="reference") for x in arrays))
    assert result.dtype == accy.bfloat16
    expected = meaning(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(np.asarray(result).astype(float), expected, rtol=2**-8, atol=1e-6)


def test_extremes(device):
    x = accy.asarray([[-np.inf, -np.inf], [1000, 1000], [-np.inf, 0], [np.inf, 0]], device=device)
    np.testing.assert_allclose(nn.logsumexp(x), [-np.inf, 1000 + np.log(2), 0, np.inf], rtol=1e-6)
    np.testing.assert_array_equal(nn.softmax(x)[:3], [[np.nan, np.nan], [0.5, 0.5], [0, 1]])
    x = accy.asarray([-200, 200, np.nan], device=device)
    np.testing.assert_array_equal(nn.softplus(x), [0, 200, np.nan])
    np.testing.assert_array_equal(nn.relu(x), [0, 200, np.nan])


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(device):
    x = np.float32([1e4, 1e4 + 1, 1e4 + 2])
    np.testing.assert_allclose(
        nn.layer_norm(accy.asarray(x, device=device)), standardized(x.astype(float)), atol=1e-6
    )


def test_corners_and_empty_rows():
    zero = accy.asarray(0.0, device="reference")
    assert [float(accy.grad(f)(zero)) for f in (nn.relu, nn.softplus, nn.gelu)] == [0, 0.5, 0.5]
    empty = accy.zeros((2, 0), device="reference")
    assert nn.softmax(empty).shape == nn.layer_norm(empty).shape == (2, 0)
    assert nn.logsumexp(empty).tolist() == [-np.inf, -np.inf]


def test_second_derivatives_pass_through_the_custom_rules():
    x = accy.asarray(np.random.default_rng(0).normal(size=5), device="reference")
    pairs = [
        (nn.softmax, lambda x: accy.exp(x) / accy.exp(x).sum()),
        (nn.layer_norm, lambda x: (x - x.mean()) / accy.sqrt(x.var() + 1e-5)),
    ]
    for pair in pairs:
        np.testing.assert_allclose(*(accy.hessian(f)(x) for f in pair), atol=1e-12)


def test_named_axes():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4, 3)), rng.normal(size=4)
    with accy.default_device("reference"):
        named = accy.asarray(x).named("embed", "batch")
        normed = nn.layer_norm(named, accy.asarray(w).named("embed"), axis="embed")
        np.testing.assert_allclose(normed.unnamed("batch", "embed"), standardized(x.T) * w)
        np.testing.assert_allclose(nn.logsumexp(named, "embed").unnamed("batch"), special.logsumexp(x, 0))
        assert nn.gelu(named).names == ("embed", "batch")
        with pytest.raises(ShapeError, match="by name"):
            nn.softmax(named)


def test_a_weight_of_the_wrong_length_names_both_types():
    with pytest.raises(ShapeError, match=r"float32\[2, 3\] and float32\[2\]"):
        nn.rms_norm(np.ones((2, 3), np.float32), np.ones(2, np.float32))


def test_batch_norm_statistics():
    x = np.random.default_rng(0).normal(2, 3, (6, 3, 5))
    running = np.array([1.0, 2, 3]), np.array([4.0, 5, 6])
    with accy.default_device("reference"):
        y, moved = nn.batch_norm(x, statistics=running, training=True)
        fixed, same = nn.batch_norm(x, statistics=running)
    np.testing.assert_allclose(y, standardized(x, (0, 2)))
    np.testing.assert_allclose(
        moved, 0.9 * np.array(running) + 0.1 * np.array([x.mean((0, 2)), x.var((0, 2), ddof=1)])
    )
    np.testing.assert_allclose(fixed, (x - running[0][:, None]) / np.sqrt(running[1][:, None] + 1e-5))
    np.testing.assert_array_equal(same, running)


def test_dropout(device):
    key, x = accy.random.key(0, device=device), accy.ones(10_000, device=device)
    y = np.asarray(nn.dropout(key, x, 0.75))
    assert set(y) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.06)
    assert set(nn.dropout(key, x, 0.0).tolist()) == {1}
    assert set(nn.dropout(key, x, 1.0).tolist()) == {0}
    for dtype in (np.float16, np.float64):
        assert set(nn.dropout(key, np.ones(99, dtype), 0.1).tolist()) == {0, float(dtype(1 / 0.9))}
    with pytest.raises(CheckError, match="rate"):
        np.asarray(nn.dropout(key, x, 1.5))
