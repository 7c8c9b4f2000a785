import numpy as np
import pytest

import accy
from accy.base import dtypes, extents
from accy.tensor import primitives as p


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def scan(combine, axis):
    return lambda x: p.cumulative(x, combine=combine, axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((0,), 0),
        ((1,), 0),
        ((37,), 0),
        ((140_001,), 0),
        ((3, 0), 0),
        ((50, 5), 1),
        ((333, 32), 1),
        ((70, 11, 3), 1),
        ((2, 1201, 45), 1),
        ((2100, 20), 0),
        ((9, 2000), 1),
        ((300, 1100), 0),
        ((2, 700, 3), 1),
    ],
)
def test_sums_of_any_shape(compile_op, shape, axis):
    x = numbers(shape, dtypes.float32)
    np.testing.assert_array_equal(compile_op(scan("add", axis), x.dtype, shape)(x), x.cumsum(axis))


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [
        ("add", "i1"),
        ("multiply", "u8"),
        ("maximum", "?"),
        ("minimum", "i2"),
        ("maximum", "f8"),
        ("add", "f2"),
    ],
)
def test_every_way_to_combine(compile_op, combine, dtype):
    x = numbers((2, 333), int)
    x = (2 * x + 1 if combine == "multiply" else x * np.arange(333) > 200 if dtype == "?" else x * 30).astype(
        dtype
    )
    if dtype == "f8":
        x[1, 100] = np.nan
    expected = getattr(np, combine).accumulate(x, 1, dtypes.widened(x.dtype)).astype(dtype)
    np.testing.assert_array_equal(compile_op(scan(combine, 1), x.dtype, x.shape)(x), expected)


@pytest.mark.parametrize(("combine", "dtype"), [("add", "f8"), ("maximum", "i2")])
def test_a_few_long_rows(compile_op, combine, dtype):
    x = (numbers((2, 130_001), int).cumsum(1)).astype(dtype)
    expected = getattr(np, combine).accumulate(x, 1)
    np.testing.assert_array_equal(compile_op(scan(combine, 1), x.dtype, x.shape)(x), expected)


def test_long_sums_repeat_bit_for_bit(card):
    x = np.random.default_rng(0).normal(size=2**23 + 5).astype("f")
    on_card = accy.asarray(x, device=card)
    first, *others = (np.asarray(accy.cumsum(on_card)) for _ in range(5))
    np.testing.assert_allclose(first, x.cumsum(dtype=float), atol=1e-2)
    assert all(np.array_equal(first, other) for other in others)


def test_the_sign_of_zero_is_kept(compile_op):
    x = np.full(200, -0.0)
    assert np.signbit(compile_op(scan("add", 0), x.dtype, x.shape)(x)).all()


@pytest.mark.parametrize(("hint", "axis"), [(4, 0), (4, 1), (10**6, 0), (10**6, 1)])
def test_symbolic_lengths_far_from_their_hints(compile_op, hint, axis):
    shape = [extents.symbol("m", hint=2), extents.symbol("m", hint=2)]
    shape[axis] = extents.symbol("n", hint=hint)
    function = compile_op(lambda x: scan("add", axis)(x + 1) * 2, dtypes.int32, tuple(shape))
    for length, lines in ((0, 2), (1, 1), (70, 0), (130, 21), (40_000 if hint > 4 else 300, 2)):
        x = numbers((lines, length) if axis else (length, lines), dtypes.int32)
        np.testing.assert_array_equal(function(x), (x + 1).cumsum(axis) * 2)


def test_a_length_that_is_a_product_of_symbols(compiled):
    function = compiled(lambda x: accy.cumsum(x), accy.spec(accy.int64, ("a", "b", "c")))
    x = np.random.default_rng(0).integers(-9, 9, (9, 31, 70))
    np.testing.assert_array_equal(function(x)[0], np.cumsum(x))
