import numpy as np
import pytest

import accy
from accy.base import dtypes


def kernels(function, *arrays):
    return [row.name for row in accy.explain(function, *arrays).kernels]


def rotated(xp, q, m, shared):
    """Outer products, a concatenation, a diagonal and a shared matrix, for each place."""
    r = q[..., :, None] * q[..., None, :] + m.swapaxes(-1, -2)
    r = xp.concatenate([r @ shared, xp.tanh(r @ r)], axis=-1)
    return r, xp.diagonal(r, 0, -2, -1), (r * r).sum(axis=(-2, -1))


@pytest.mark.parametrize("batch", [(256,), (301,), (17, 19), (2, 260)], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_small_arrays_share_one_kernel(batch, dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in ((*batch, 3), (*batch, 3, 3), (3, 2))]
    function = accy.jit(lambda *arrays: rotated(accy, *arrays))
    assert kernels(function, *arrays).count("places") == 1
    for got, expected in zip(function(*arrays), rotated(np, *(x.astype(float) for x in arrays)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", dtypes.bfloat16, "i8"], ids=str)
def test_rows_are_joined_bit_for_bit(dtype):
    dtype = np.dtype(dtype)
    bits = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=(333, 5 * dtype.itemsize))
    x = bits.astype("u1").view(dtype)
    function = accy.jit(lambda x: accy.concat([x[:, 2:], x[:, :2], x], axis=1))
    assert kernels(function, x) == ["places"]
    assert np.asarray(function(x)).tobytes() == np.concatenate([x[:, 2:], x[:, :2], x], 1).tobytes()


def test_work_across_the_batch_parts_regions():
    def function(xp, m):
        square = m @ m + m
        centred = square - square.mean(axis=0) + square[::-1]
        return centred @ square + centred.swapaxes(1, 2)

    compiled = accy.jit(lambda m: function(accy, m), dynamic=True)
    for count in (400, 1, 19):
        m = np.random.default_rng(0).normal(size=(count, 3, 3))
        np.testing.assert_allclose(compiled(m), function(np, m), rtol=1e-9, atol=1e-9)
    assert "places" in kernels(lambda m: function(accy, m), np.ones((400, 3, 3)))


def test_outer_products_that_are_only_summed_are_not_stored():
    x = np.ones((5000, 12), "f")
    assert "places" not in kernels(lambda x: (x[:, :, None] * x[:, None]).sum(axis=0), x)


def test_a_scatter_along_the_batch_is_left_out():
    x = np.random.default_rng(0).normal(size=(2, 9, 700)).astype("f")

    def step(x):
        turned = x.swapaxes(0, 1) * 2
        return accy.tanh(x.at[:, :, np.arange(9)].add(turned[:, :, :9].swapaxes(0, 1).sum(-1, keepdims=True)))

    expected = x.copy()
    expected[:, :, :9] += 2 * x[:, :, :9].sum(-1, keepdims=True)
    np.testing.assert_allclose(accy.jit(step)(x), np.tanh(expected), atol=1e-5)


def test_short_rows_are_normalised_in_one_pass():
    def reflected(xp, x, y):
        normal = y / xp.sqrt((y * y).sum(1, keepdims=True))
        return x - 2 * (x * normal).sum(1, keepdims=True) * normal

    x, y = np.random.default_rng(0).normal(size=(2, 1001, 3))
    function = accy.jit(lambda x, y: reflected(accy, x, y))
    assert kernels(function, x, y) == ["places"]
    np.testing.assert_allclose(function(x, y), reflected(np, x, y), atol=1e-12)


def test_long_axes_of_equal_length_are_told_apart():
    def function(xp, scale, m):
        product = xp.einsum("ji,ijab,ijbc->ijac", scale, m, m[..., :2])
        return xp.concatenate([product, xp.einsum("ji,ijab->ijab", scale, m)], axis=-1)

    scale, m = (np.random.default_rng(0).normal(size=shape) for shape in ((17, 17), (17, 17, 3, 3)))
    found = accy.jit(lambda *arrays: function(accy, *arrays))(scale, m)
    np.testing.assert_allclose(found, function(np, scale, m), atol=1e-12)
