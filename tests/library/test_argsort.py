import numpy as np
import pytest

from accy.base import dtypes, extents
from accy.tensor import primitives as p


def keys(shape, dtype):
    """Many ties, and every value that orders awkwardly."""
    rng = np.random.default_rng(0)
    awkward = [*dtypes.limits(dtype), 0]
    if dtype in dtypes.FLOATS:
        awkward += [np.nan, -np.nan, -0.0, 1e-40]
    usual = rng.integers(-40, 40, 60).astype(dtype)
    return rng.choice(np.concatenate([usual, np.array(awkward * 3, dtype)]), shape)


def order(axis, descending=False):
    return lambda x: p.argsort(x, axis=axis, descending=descending)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((0,), 0),
        ((1,), 0),
        ((65,), 0),
        ((9001,), 0),
        ((0, 70), 1),
        ((100, 3), 1),
        ((5, 64), 1),
        ((3, 200, 2), 1),
    ],
)
def test_any_shape(compile_op, shape, axis):
    x = keys(shape, dtypes.float32)
    np.testing.assert_array_equal(compile_op(order(axis), x.dtype, shape)(x), x.argsort(axis, stable=True))


@pytest.mark.parametrize("name", ["bool", "int8", "uint32", "int64", "uint64", "bfloat16", "float64"])
def test_descending_is_stable_in_every_dtype(compile_op, name):
    x = keys(150, np.dtype(name))
    ranks = np.unique(x.astype(dtypes.widened(x.dtype)), return_inverse=True)[1]
    found = compile_op(order(0, descending=True), x.dtype, x.shape)(x)
    np.testing.assert_array_equal(found, np.argsort(-ranks, stable=True))


def test_symbolic_lengths_far_from_their_hints(compile_op):
    shape = (extents.symbol("m", hint=1), extents.symbol("n", hint=5))
    function = compile_op(lambda x: order(1)(-x) + 1, dtypes.float32, shape)
    for lengths in ((2, 0), (0, 9), (7, 1), (3, 64), (2, 129), (1, 5000)):
        x = keys(lengths, dtypes.float32)
        np.testing.assert_array_equal(function(x), np.argsort(-x, stable=True) + 1)
