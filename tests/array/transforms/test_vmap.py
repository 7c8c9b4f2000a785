import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_axes():
    def f(x, rest, *, scale):
        return {"sum": x * scale + rest["y"], "shared": rest["z"]}

    mapped = accy.vmap(f, (1, {"y": -1, "z": None}), {"sum": 1, "shared": None})
    found = mapped(A, {"y": A[0], "z": A}, scale=A[1])
    assert_array_equal(found["sum"], A * A[1] + A[0])
    assert_array_equal(found["shared"], A)
    assert_array_equal(accy.vmap(lambda: 1.5, axis_size=2)(), [1.5, 1.5])
    assert accy.vmap(accy.sum)(np.zeros((0, 3), np.float32)).shape == (0,)


def test_names():
    x, w = accy.asarray(A).named("embed", "batch"), accy.asarray([1.0, 10.0]).named("embed")
    found = accy.vmap(lambda x, w: (accy.contract(x, w, "embed"), x * w), in_axes="batch")(x, w)
    assert_array_equal(found[0].unnamed("batch"), [30, 41, 52])
    assert_array_equal(found[1].unnamed("embed", "batch"), A * [[1], [10]])


def test_gradients_per_example():
    gradients = accy.jit(accy.vmap(accy.grad(lambda w, x: (w @ x) ** 2), (None, 0)))(A[0], A)
    assert_allclose(gradients, 2 * (A @ A[0])[:, None] * A)


def test_idle_lanes_raise_nothing():
    table = accy.asarray([10.0, 20.0, 30.0])

    def lookup(i, limit):
        return accy.cond(i < limit, lambda: table[i], lambda: -1.0)

    mapped = accy.vmap(lookup, (0, None))
    assert_array_equal(mapped(np.array([7, 1, 9, 2]), 3), [-1, 20, -1, 30])
    assert_array_equal(mapped(np.array([7, 8, 9, 9]), 3), [-1] * 4)
    with pytest.raises(IndexError):
        np.asarray(mapped(np.array([7, 1, 9, 2]), 8))

    def total(start):
        return accy.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]]), (start, 0.0))[1]

    assert_array_equal(accy.vmap(total)(np.array([0, 2, 5])), [60, 30, 0])


@pytest.mark.parametrize("scale", [accy.multiply, lambda w, y: accy.stack([w, w]) @ accy.stack([y, y]) / 2])
def test_idle_lanes_add_no_gradient(scale):
    def f(w, x):
        return accy.cond(x > 0, lambda: scale(w, accy.sqrt(x)), lambda: x)

    by_w, by_x = accy.grad(lambda w, x: accy.vmap(f, (None, 0))(w, x).sum(), (0, 1))(
        3.0, np.float32([-1, 4, 0])
    )
    assert by_w == 2
    assert_array_equal(by_x, [1, 0.75, 1])


def test_an_idle_lane_does_not_run_an_endless_loop():
    def f(n):
        return accy.cond(n >= 0, lambda: accy.while_loop(lambda k: k != 0, lambda k: k - 1, n), lambda: n)

    assert_array_equal(accy.vmap(accy.vmap(f))(np.array([[3, -1], [-2, -3]])), [[0, -1], [-2, -3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accy.vmap(accy.add)(A, A.T), r"one length.*\[2, 3\]"),
        (lambda: accy.vmap(accy.add, (0,))(A, A), "does not match"),
        (lambda: accy.vmap(accy.sin, 2)(A), "cannot map over axis 2"),
        (lambda: accy.vmap(accy.sin, None)(A), "axis_size"),
        (lambda: accy.vmap(accy.sin, 0, None)(A), "differs along"),
        (lambda: accy.vmap(accy.sin, "batch")(A), "no argument with an axis called 'batch'"),
        (lambda: accy.vmap(accy.sin)(accy.asarray(A).named("a", "b")), "by name"),
        (lambda: accy.vmap(lambda x: accy.ones(2), "a")(accy.ones(3).named("a")), "all its axes or none"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
