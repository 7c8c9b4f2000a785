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
    (2, 3, 211, 1000),
    (1, 21, 1003, 900),
    (1, 301, 7, 530),
    (1, 4, 5, 70016),
    (5000, 3, 3, 3),
    (1, 1, 700, 300),
    (7, 13, 6, 11),
    (1, 9001, 2, 4),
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


@pytest.mark.parametrize(("m", "k", "n"), [(2, 2, 2), (3, 3, 3), (4, 4, 4), (2, 3, 2), (5, 2, 3)])
def test_stacks_of_matrices_that_fit_a_vector(m, k, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, shape).astype("f") for shape in ((4099, m, k), (4099, n, k)))
    np.testing.assert_array_equal(accy.jit(lambda a, b: a @ b.mT)(a, b), a @ b.mT)
    np.testing.assert_array_equal(accy.matmul(a, b.mT.copy()), a @ b.mT)


def test_one_kernel_serves_every_size():
    rng, product = np.random.default_rng(0), accy.jit(lambda a, b: a.T @ b, dynamic=True)
    for m, n, k in [(8, 9, 10), (11, 12, 13), (1300, 70, 5), (2, 600, 900), (30, 40, 0)]:
        a, b = rng.normal(size=(k, m)), rng.normal(size=(k, n))
        np.testing.assert_allclose(product(a, b), a.T @ b, atol=1e-11)
    assert product.cache_info().misses <= 3


@pytest.mark.parametrize("dtype", [accy.float32, accy.float64], ids=str)
def test_few_rows_of_any_number(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in [(9, 1001, 300), (31, 777, 129), (100, 130, 1003)]:
        a, b = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)
        np.testing.assert_allclose(accy.matmul(a, b), a.astype(float) @ b, atol=4e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("m", "k", "n"), [(40, 701, 50), (3, 70, 37), (3, 3, 3)])
def test_an_infinity_stays_in_its_row(m, k, n):
    a, b = np.ones((m, k), accy.bfloat16), np.ones((n, k), accy.bfloat16)
    a[0, -1] = np.inf
    found = np.asarray(accy.jit(lambda a, b: a @ b.T)(a, b)).astype(float)
    assert np.isposinf(found[0]).all() and np.isfinite(found[1:]).all()


@pytest.mark.parametrize(("left", "right"), [(-130, 100), (100, -130), (-66, -66), (-56, -56)])
@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16_keeps_subnormal_operands_and_sums(left, right, transposed):
    a, b = np.zeros((50, 1501)), np.zeros((1501, 70))
    a[47, [5, 1500]], b[[5, 1500], 69] = 2.0**left, 2.0**right
    product = accy.jit(lambda a, b: (a.T if transposed else a) @ b)
    found = product((a.T if transposed else a).astype(accy.bfloat16), b.astype(accy.bfloat16))
    np.testing.assert_array_equal(np.asarray(found).astype(float), a @ b)


@pytest.mark.parametrize("subscripts", ["ij,abjk->abik", "ji,abjk->iabk"])
def test_one_matrix_times_a_stack(subscripts):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(20, 20)), rng.normal(size=(2, 3, 20, 35))
    np.testing.assert_allclose(accy.einsum(subscripts, a, b), np.einsum(subscripts, a, b), atol=1e-12)


@pytest.mark.parametrize(("m", "k", "n"), [(5, 30011, 7), (140, 3001, 130)])
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("compiled", ["cpu"], indirect=True)
def test_a_long_sum_of_odd_length_is_shared_among_cores(compiled, m, k, n, eager):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype("f") for shape in ((k, m), (k, n)))
    found = accy.einsum("ki,kj->ij", a, b) if eager else compiled(lambda a, b: a.T @ b, a, b)(a, b)[0]
    np.testing.assert_array_equal(found, a.T @ b)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 20, 7), (6, 3, 30), (20, 21, 22)])
def test_stacks_with_the_batch_last(m, k, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, shape).astype("f") for shape in ((m, k, 37), (k, n, 37)))
    np.testing.assert_array_equal(accy.einsum("ikc,kjc->ijc", a, b), np.einsum("ikc,kjc->ijc", a, b))
