import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy

X = np.float32([0.5, -1.0, 2.0])


@accy.custom_jvp
def doubling(x):
    """Equals exp, but claims a derivative of twice its value."""
    return accy.exp(x)


doubling.defjvps(lambda t, y, x: 2 * y * t)


@functools.partial(accy.custom_vjp, nondiff_argnums=(0,))
def clipped(limit, x):
    return x


clipped.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (accy.clip(g, -limit, limit),))


@accy.custom_vjp
def product(w, x, name=None):
    return w * x


product.defvjp(
    lambda w, x, name: (product(w, x), (w, x, "kept")), lambda r, g: (10 * g * r[1], g * r[0], None)
)


def test_a_jvp_rule_holds_to_any_order_and_within_other_transforms():
    assert_allclose(doubling(X), np.exp(X), rtol=1e-6)
    assert accy.grad(accy.grad(accy.grad(doubling)))(0.0) == 8
    assert_allclose(accy.grad(lambda x: accy.vmap(doubling)(x).sum())(X), 2 * np.exp(X), rtol=1e-6)
    in_scan = accy.grad(lambda x: accy.scan(lambda c, x: (c + doubling(x), None), 0.0, x)[0])
    assert_allclose(accy.jit(in_scan)(X), 2 * np.exp(X), rtol=1e-6)


def test_a_vjp_rule_need_not_be_linear():
    def f(x, limit):
        return accy.sum(clipped(limit, x) * X)

    assert_array_equal(accy.grad(f)(X, 0.75), [0.5, -0.75, 0.75])
    assert_array_equal(accy.jit(accy.grad(f))(X, 0.75), [0.5, -0.75, 0.75])
    assert_array_equal(accy.grad(lambda x: accy.vmap(f, (None, 0))(x, abs(X)).sum())(X), [1.5, -2.5, 3.5])
    with pytest.raises(TypeError, match="not linear"):
        accy.jacfwd(f)(X, 0.75)


def test_a_linear_vjp_rule_works_in_both_modes():
    assert accy.grad(product)(2.0, x=3.0) == accy.jacfwd(product)(2.0, 3.0) == 30
    assert accy.hessian(lambda w: product(w, w))(2.0) == 11
    by_w, by_x = accy.grad(lambda w, x: accy.vmap(product, (None, 0))(w, x).sum(), (0, 1))(2.0, X)
    assert by_w == 15
    assert_array_equal(by_x, [2, 2, 2])


def test_a_rule_can_take_derivatives_of_loops():
    def inner(x):
        return accy.fori_loop(0, 3, lambda i, y: y * x, 1.0)

    forward, backward = accy.custom_jvp(inner), accy.custom_vjp(inner)
    forward.defjvp(lambda primals, tangents: accy.jvp(inner, primals, tangents))
    backward.defvjp(lambda x: accy.vjp(inner, x), lambda pullback, g: pullback(g))
    for f in (forward, backward):
        assert (accy.grad(f)(2.0), accy.jacfwd(f)(2.0), accy.hessian(f)(3.0)) == (12, 12, 18)


def test_closures():
    concrete = accy.asarray(5.0)

    def f(x, scale):
        g = accy.custom_vjp(lambda x: x * scale)
        g.defvjp(lambda x: (x * scale, None), lambda _, ct: (ct * scale * concrete,))
        return g(x)

    assert accy.jit(accy.grad(f))(1.0, 3.0) == 15
    with pytest.raises(TypeError, match="pass that value as an argument"):
        accy.grad(f, 1)(1.0, 3.0)


def test_a_rule_is_needed_only_for_derivatives():
    f = accy.custom_jvp(lambda x: x + 1)
    assert accy.jit(f)(1.0) == 2
    with pytest.raises(TypeError, match="defjvp"):
        accy.grad(f)(1.0)
    f.defjvp(lambda primals, tangents: (f(*primals), X))
    with pytest.raises(ValueError, match=r"jvp rule.*float32\[3\]"):
        accy.grad(f)(1.0)


def test_stop_gradient():
    assert accy.grad(lambda x: x * accy.stop_gradient({"x": x})["x"])(3.0) == 3


def test_checkpoint_keeps_only_its_arguments():
    def layer(x, _):
        return accy.sin(accy.sin(accy.sin(x))), None

    def loss(layer):
        return lambda x: accy.scan(layer, x, length=11)[0].sum()

    plain, frugal = (accy.trace(accy.grad(loss(f)), X) for f in (layer, accy.checkpoint(layer)))
    assert_allclose(frugal(X), plain(X), rtol=1e-5)
    assert [str(program).count("float32[11, 3] = projection") for program in (plain, frugal)] == [3, 1]
    assert_allclose(accy.hessian(loss(accy.checkpoint(layer)))(X), accy.hessian(loss(layer))(X), atol=1e-6)


@pytest.mark.parametrize("name", ["attention", "sort", "cholesky", "checkpoint", "stop_gradient"])
def test_a_function_may_have_the_name_of_a_library_op(name):
    def double(x):
        return 2 * x

    double.__name__ = name
    f, x = accy.custom_vjp(double), accy.ones((3, 3))
    f.defvjp(lambda x: (f(x), None), lambda _, cotangent: (5 * cotangent,))
    value, gradient = accy.jit(accy.value_and_grad(lambda x: f(x).sum()))(x)
    assert (value, gradient.tolist()) == (18, [[5] * 3] * 3)
