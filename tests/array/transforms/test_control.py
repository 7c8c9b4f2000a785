import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy
from accy import compiler

X = np.arange(1, 8, dtype=np.float32)


@pytest.mark.parametrize("unroll", [1, 3, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse, unroll):
    total, sums = accy.scan(
        lambda c, x: (c + x["x"], [c + x["x"]]), 0, {"x": X}, reverse=reverse, unroll=unroll
    )
    assert (total, total.dtype) == (28, accy.float32)
    assert_array_equal(sums[0], np.cumsum(X[::-1])[::-1] if reverse else np.cumsum(X))


def test_an_empty_scan():
    final, ys = accy.scan(lambda c, _: (c + 1, c), X, length=0)
    assert_array_equal(final, X)
    assert ys.shape == (0, 7)


def test_a_python_scalar_carry_loses_no_precision():
    final, _ = accy.scan(lambda c, x: (c + x, None), 0.1, np.zeros(2))
    assert (final.dtype, final.item()) == (accy.float64, 0.1)
    assert accy.fori_loop(0, 3, lambda i, c: c + accy.ones((), accy.bfloat16), 0.0).dtype == accy.bfloat16


def test_scan_by_name_with_a_carry_in_another_order():
    a = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    xs = accy.asarray(a).named("row", "time", "column")
    init = accy.zeros({"column": 3, "row": 2})
    final, ys = accy.scan(lambda c, x: (x + c, x + c), init, xs, axis="time")
    assert final.names == init.names
    assert_array_equal(final.unnamed("row", "column"), a.sum(1))
    assert_array_equal(ys.unnamed("row", "time", "column"), a.cumsum(1))


def test_a_scan_of_dynamic_length_and_its_gradient():
    f = accy.jit(
        accy.grad(lambda xs: accy.scan(lambda c, x: (c * x, None), 1.0, xs, unroll=2)[0]), dynamic=True
    )
    for n in range(3, 8):
        assert_allclose(f(X[:n]), X[:n].prod() / X[:n])
    assert f.cache_info().misses == 2


def test_fori_loop():
    def power(x, n):
        return accy.fori_loop(1, n, lambda i, y: y * x + i, 1.0)

    assert power(2.0, 4) == accy.jit(power)(2.0, 4) == 19
    assert power(2.0, -3) == 1
    assert accy.grad(power)(2.0, 4) == 18
    assert accy.jit(lambda n: accy.jvp(lambda x: power(x, n), (2.0,), (1.0,))[1])(4) == 18


def grow(x, max_steps=None):
    return accy.while_loop(lambda y: y < 10, lambda y: y * x, x, max_steps=max_steps)


def test_while_loop_and_its_derivatives():
    assert grow(2.0) == 16
    assert accy.jacfwd(grow)(2.0) == accy.grad(grow)(2.0, 3) == 32
    assert_array_equal(accy.vmap(accy.grad(lambda x: grow(x, 5)))(np.float32([2, 3, 11])), [32, 27, 1])
    with pytest.raises(TypeError, match="max_steps"):
        accy.grad(grow)(2.0)
    for f in (grow, accy.grad(grow)):
        with pytest.raises(ValueError, match="max_steps=2"):
            f(2.0, 2).item()


def test_a_loop_that_carries_no_derivative_needs_no_bound():
    assert accy.grad(lambda x: x * grow(accy.stop_gradient(x)))(2.0) == 16


def test_cond_runs_one_branch():
    def f(x, i):
        return accy.cond(i < 7, lambda x: x[i] ** 2, lambda x: 0, x)

    assert (f(X, 2), accy.jit(f)(X, 9)) == (9, 0)
    assert_array_equal(accy.jit(accy.grad(f))(X, 2), [0, 0, 6, 0, 0, 0, 0])
    assert_array_equal(accy.jit(accy.grad(f))(X, 9), np.zeros(7))


def test_switch():
    def f(i):
        return accy.switch(i, [accy.negative, accy.square, lambda x: x + 1], 3.0)

    assert_array_equal(accy.vmap(f)(np.array([2, 0, 1])), [4, -3, 9])
    with pytest.raises(IndexError, match="3 branches"):
        f(3).item()
    with pytest.raises(IndexError, match="out of range"):
        accy.switch(1, [accy.negative], 3.0).item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accy.scan(lambda c, x: c + x, 0.0, X), "pair"),
        (lambda: accy.scan(lambda c, x: (c, x), 0.0), "length="),
        (lambda: accy.scan(lambda c, x: (c, x), 0.0, X, length=3), r"float32\[7\] and length=3"),
        (lambda: accy.scan(lambda c, x: (c, x), 0.0, length=-1), "not below 0"),
        (lambda: accy.scan(lambda c, x: (c + X, x), X[0], X), r"must be float32\[\], but got float32\[7\]"),
        (lambda: accy.scan(lambda c, x: (c + x, x), np.int32(0), X), r"int32\[\] and also float32\[\]"),
        (lambda: accy.scan(lambda c, x: ({"a": X}, x), {"a": 0.0}, X), r"scan at \['a'\] must be"),
        (lambda: accy.fori_loop(accy.uint8(0), 300, lambda i, x: x, X), "300 does not fit uint8"),
        (lambda: accy.while_loop(True, abs, 0), "needs a function"),
        (lambda: accy.scan(lambda c, x: ([c], x), 0.0, X), "structure"),
        (lambda: accy.cond(X > 0, lambda: 1, lambda: 2), "must be a scalar"),
        (lambda: accy.cond(True, lambda: X, lambda: X[1:]), r"float32\[7\], but got float32\[6\]"),
        (lambda: accy.while_loop(lambda x: x > 0, lambda x: x - 1, X), "must be a scalar"),
        (lambda: accy.fori_loop(0, 2.5, lambda i, x: x, X), "integers"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        call()
    assert __file__ in str(caught.value)


@pytest.mark.parametrize(
    "twice",
    [
        lambda f: accy.scan(lambda x, _: (f(x), None), X, length=2)[0],
        lambda f: accy.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, X))[1],
        lambda f: accy.cond(X[0] < 99, lambda: accy.fori_loop(0, 2, lambda _, x: f(x), X), lambda: X),
        lambda f: accy.jvp(accy.checkpoint(lambda x: f(f(x))), (X,), (X,))[0],
    ],
)
def test_new_values_in_an_eager_body_cost_no_compile(twice, monkeypatch):
    compiled, original = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda *a, **k: compiled.append(a) or original(*a, **k))
    for rate in (0.5, 1.5, 2.5, 0.0, 1.0):
        shift = X * np.float32(rate)
        found = twice(lambda x, rate=rate, shift=shift: x * rate + shift)
        assert_allclose(found, (X * rate + shift) * rate + shift, rtol=1e-6)
    assert len(compiled) <= 2
