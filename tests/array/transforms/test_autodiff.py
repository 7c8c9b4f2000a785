import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy
from accy import compiler

X = np.float32([0.5, -1.0, 2.0])
W = np.float32([[1, 2, 3], [-1, 0.5, 0]])


def test_gradients_of_pytrees_with_aux():
    def loss(parameters, x, label):
        y = accy.tanh(parameters["w"] @ x + parameters["b"])
        return accy.sum(y * y), {"y": y, "label": label}

    (value, aux), (by_parameters, by_x) = accy.value_and_grad(loss, (0, 1), has_aux=True)(
        {"w": W, "b": 0.5}, X, "hi"
    )
    y = np.tanh(W @ X + 0.5)
    slope = 2 * y * (1 - y * y)
    assert_allclose(value, y @ y, rtol=1e-6)
    assert aux["label"] == "hi"
    assert_allclose(aux["y"], y, rtol=1e-6)
    assert_allclose(by_parameters["w"], np.outer(slope, X), atol=1e-5)
    assert_allclose(by_parameters["b"], slope.sum(), atol=1e-5)
    assert_allclose(by_x, slope @ W, atol=1e-5)
    assert by_parameters["b"].dtype == accy.float32


def test_any_order():
    f = accy.sin
    for order in range(1, 5):
        f = accy.grad(f)
        assert_allclose(f(0.3), math.sin(0.3 + order * math.pi / 2), rtol=1e-6)


def test_nested_derivatives_keep_their_perturbations_apart():
    assert accy.grad(lambda x: x * accy.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert accy.jvp(lambda x: x * accy.jvp(lambda y: x * y, (x,), (1.0,))[1], (3.0,), (1.0,))[1] == 6


def test_jvp_vjp_and_linearize():
    def f(x, n):
        return accy.exp(x) * n, n + 1

    (y, m), (tangent, still) = accy.jvp(f, (X, 2), (X, 0))
    assert_allclose(y, 2 * np.exp(X), rtol=1e-6)
    assert_allclose(tangent, 2 * np.exp(X) * X, rtol=1e-6)
    assert (m, still) == (3, 0)
    assert_allclose(accy.linearize(f, X, 2)[1](X, 0)[0], tangent, rtol=1e-6)
    assert_allclose(accy.vjp(f, X, 2)[1]((X, 0))[0], tangent, rtol=1e-6)


def test_a_pullback_passes_through_jit():
    _, pullback = accy.jit(lambda x: accy.vjp(accy.sin, x))(X)
    assert_allclose(accy.jit(lambda f, x: f(x))(pullback, X)[0], np.cos(X) * X, rtol=1e-6)


@pytest.mark.parametrize("jacobian", [accy.jacfwd, accy.jacrev])
def test_jacobians(jacobian):
    found = jacobian(lambda w, x: {"y": w @ x, "s": accy.sum(x * x)}, argnums=(0, 1))(W, X)
    assert_allclose(found["y"][0], np.einsum("ij,k->ijk", np.eye(2), X))
    assert_allclose(found["y"][1], W)
    assert_allclose(found["s"][0], np.zeros((2, 3)))
    assert_allclose(found["s"][1], 2 * X)


def test_hessian_with_names():
    found = accy.hessian(lambda x: accy.sum(x**3))(accy.asarray(X).named("i"))
    assert_allclose(found.unnamed("i", "i'"), np.diag(6 * X))


def test_a_gradient_has_its_primals_names():
    w = accy.asarray(W).named("row", "column")
    other = accy.asarray(W.T).named("column", "row")
    gradient = accy.grad(lambda w: accy.sum(other * w))(w)
    assert gradient.names == w.names
    assert_allclose(gradient.unnamed("row", "column"), W)
    assert_allclose(accy.vjp(lambda w: w * 2, w)[1](other)[0].unnamed("row", "column"), 2 * W)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (accy.max, [1, 3, 3], [0, 0.5, 0.5]),
        (lambda x: accy.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (accy.abs, [-2, 0, 3], [-1, 0, 1]),
        (accy.linalg.vector_norm, [0, 0], [0, 0]),
        (lambda x: accy.hypot(x, 0), [0, -2], [0, -1]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: x ** accy.stop_gradient(x), [0, 2], [0, 4]),
        (lambda x: 0.0**x, [1, 2], [0, 0]),
        (lambda x: accy.logaddexp(x, 0), [0], [0.5]),
        (accy.prod, [2, 0, 3], [0, 6, 0]),
        (accy.prod, [0, 0, 3], [0, 0, 0]),
        (accy.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (lambda x: accy.sqrt(accy.maximum(x, 0)), [-1, 4], [0, 0.25]),
        (lambda x: accy.zeros(2).at[np.array([1, 1, 0])].set(x), [1, 2, 3], [0, 1, 1]),
        (lambda x: x[np.array([2, 2, 0])], [1, 2, 3], [1, 0, 2]),
        (lambda x: x[x > 1], [3, 1, 2], [1, 0, 1]),
        (accy.exp, [], []),
    ],
)
def test_corners(f, x, expected):
    assert_array_equal(accy.grad(lambda x: accy.sum(f(x)))(np.float32(x)), expected)


def test_python_branches_on_values_outside_jit():
    def f(x):
        while x < 10:
            x = x * x
        return x if accy.argmax(accy.stack([x, 20.0])).item() == 0 else -x

    assert accy.grad(f)(2.0) == -32
    assert accy.grad(accy.grad(f))(3.0) == 108
    for traced in (accy.jit(accy.grad(f)), lambda x: accy.vmap(accy.grad(f))(accy.full(2, x))):
        with pytest.raises(TypeError, match="static_argnums"):
            traced(2.0)
    with pytest.raises(TypeError, match="traced"):
        accy.grad(lambda x: x * math.sin(x))(1.0)


def test_eager_calls_share_their_code(monkeypatch):
    compiled, original = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda *a, **k: compiled.append(a) or original(*a, **k))
    for step in range(6):
        data = X + step
        gradient = accy.grad(lambda w, data=data, step=step: accy.sum(w * data) * step)(X)
        assert_allclose(gradient, data * step)
    assert len(compiled) <= 2


def test_dynamic_lengths():
    f = accy.jit(accy.grad(lambda x: accy.mean(x[1:] * x[:-1]) + accy.prod(x)), dynamic=True)
    for n in range(3, 8):
        x = np.arange(1, n + 1, dtype=np.float32)
        assert_allclose(f(x), (np.r_[x[1:], 0] + np.r_[0, x[:-1]]) / (n - 1) + x.prod() / x, rtol=1e-6)
    assert f.cache_info().misses == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accy.grad(accy.sin)(X), r"one scalar, but got float32\[3\]"),
        (lambda: accy.grad(accy.sin)(1), "with respect to floats"),
        (lambda: accy.grad(accy.argmax)(X), "returns floats"),
        (lambda: accy.grad(accy.sum, argnums=1)(X), "argnums=1"),
        (lambda: accy.grad(accy.sum, has_aux=True)(X), "needs a pair"),
        (lambda: accy.grad(accy.sum)("x"), "an array or a number"),
        (lambda: accy.jvp(accy.sin, X, X), "tuples"),
        (lambda: accy.jvp(accy.sin, (X,), (W,)), r"must be float32\[3\], but got float32\[2, 3\]"),
        (lambda: accy.vjp(accy.sin, X)[1]([X]), "structure"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        call()
    assert __file__ in str(caught.value)


def test_a_recurrent_network_matches_jax():
    jax = pytest.importorskip("jax")

    def loss(xp, scan):
        def f(w, xs):
            def step(h, x):
                gate, new = xp.split(w @ xp.concatenate([h, x]), 2)
                h = h + xp.tanh(new) * xp.exp(-gate * gate)
                return h, xp.max(h)

            return xp.sum(scan(step, xp.zeros(4), xs)[1] ** 2)

        return f

    rng = np.random.default_rng(0)
    w, xs = (rng.normal(size=shape).astype(np.float32) / 3 for shape in [(8, 7), (2, 5, 3)])
    ours = accy.vmap(accy.hessian(loss(accy, accy.scan)), (None, 0))(w, xs)
    with jax.default_matmul_precision("highest"):
        theirs = jax.vmap(jax.hessian(loss(jax.numpy, jax.lax.scan)), (None, 0))(w, xs)
    assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("shape", [(1500, 3), (70_001, 1)], ids=str)
def test_the_gradient_of_a_long_running_product(shape):
    rng = np.random.default_rng(0)
    x, weights = np.exp(rng.normal(0, 0.01, shape)), rng.random(shape)
    x[-100] = 0
    after = np.zeros((len(x) + 1, shape[1]))
    for i, factor in reversed([*enumerate(np.roll(x, -1, 0))]):
        after[i] = weights[i] + factor * after[i + 1]
    expected = after[:-1] * np.cumulative_prod(x[:-1], axis=0, include_initial=True)
    gradient = accy.grad(lambda x: (accy.cumulative_prod(x, axis=0) * weights.astype("f")).sum())
    np.testing.assert_allclose(accy.jit(gradient)(x.astype("f")), expected, rtol=1e-3)
