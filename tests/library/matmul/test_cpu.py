import numpy as np
import pytest

import accy

SHAPES = [
    (1, 2, 2, 5),
    (1, 7, 17, 33),
    (3, 64, 32, 64),
    (1, 67, 90, 700),
    (1, 1100, 530, 40),
    (1, 32, 32, 4096),
]


@pytest.mark.parametrize(("batch", "m", "n", "k"), SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_shapes_and_layouts(batch, m, n, k, transposed):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.normal(size=shape).astype("f") for shape in ((batch, m, k), (batch, k, n), n))
    if transposed:
        found = accy.jit(lambda a, b, bias: a.mT @ b.mT + bias)(a.mT, b.mT, bias)
    else:
        found = accy.jit(lambda a, b, bias: a @ b + bias)(a, b, bias)
    np.testing.assert_allclose(found, a.astype(float) @ b + bias, atol=2e-5 * k**0.5)


@pytest.mark.parametrize("dtype", [accy.int8, accy.int64, accy.float16, accy.bfloat16, accy.float64], ids=str)
def test_dtypes(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (19, 400)), rng.integers(-4, 5, (35, 400))
    found = accy.jit(lambda a, b: a @ b.T)(a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(np.asarray(found), (a @ b.T).astype(dtype))


def test_one_kernel_serves_every_size():
    rng, product = np.random.default_rng(0), accy.jit(lambda a, b: a.T @ b, dynamic=True)
    for m, n, k in [(8, 9, 10), (11, 12, 13), (1300, 70, 5), (2, 600, 900), (30, 40, 0)]:
        a, b = rng.normal(size=(k, m)), rng.normal(size=(k, n))
        np.testing.assert_allclose(product(a, b), a.T @ b, atol=1e-11)
    assert product.cache_info().misses <= 3
