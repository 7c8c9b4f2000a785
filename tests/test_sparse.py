import numpy as np
import pytest
import scipy.sparse

import accy
from accy import sparse

every_format = pytest.mark.parametrize("format", ["csr", "coo", "ell", "sell"])
rng = np.random.default_rng(0)


def scrambled(rows, columns, entries):
    """With rows that are empty or long, and columns that repeat and come in no order."""
    lengths = np.bincount((rows * rng.random(entries) ** 3).astype(int), minlength=rows)
    arrays = rng.normal(size=entries).astype(np.float32), rng.integers(max(columns, 1), size=entries)
    return scipy.sparse.csr_array((*arrays, np.cumsum([0, *rng.permutation(lengths)])), (rows, columns))


def close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@every_format
def test_products_and_conversions_match_scipy(format, device):
    m = scrambled(70, 23, 150)
    a = sparse.from_scipy(m, format=format, device=device)
    x, y, z = (rng.normal(size=shape).astype(np.float32) for shape in [23, (23, 5), 70])
    assert (type(a).__name__, a.shape, a.dtype, a.device) == (format.upper(), m.shape, m.dtype, device)
    close(a @ x, m @ x)
    close(a.to_scipy().toarray(), m.toarray())
    found = accy.jit(lambda a: (accy.tanh(a @ (2 * y)), z @ a, a.to_dense()))(a)
    for part, expected in zip(found, (np.tanh(m @ (2 * y)), z @ m, m.toarray()), strict=True):
        close(part, expected)


@every_format
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)])
def test_a_matrix_with_no_entries_gives_zeros(format, shape):
    a = sparse.from_scipy(scipy.sparse.csr_array(shape, dtype=np.float32), format=format)
    close(a @ np.ones(shape[1], np.float32), np.zeros(shape[0]))
    assert a.to_scipy().shape == shape


@every_format
def test_gradients_reach_the_values_and_the_dense_operand(format, matches, device):
    a = sparse.from_scipy(scrambled(9, 6, 20), format=format, device=device)
    host = a.to_device("reference")
    matches(
        lambda data, x: a.with_data(data) @ x,
        lambda data, x: host.with_data(data).to_scipy() @ x,
        a.data.shape,
        6,
    )


@every_format
def test_a_matrix_works_under_scan_and_vmap(format, device):
    m = scrambled(12, 12, 30)
    a, xs = sparse.from_scipy(m, format=format, device=device), rng.normal(size=(3, 12)).astype(np.float32)

    @accy.jit
    def both(a, xs):
        powers = accy.vmap(lambda x: accy.scan(lambda x, _: (a @ x, None), x, length=2)[0])(xs)
        return powers, accy.vmap(lambda a, x: a @ x)(accy.tree.map(lambda x: accy.stack([x] * 3), a), xs)

    powers, each = both(a, xs)
    close(powers, (m @ (m @ xs.T)).T)
    close(each, (m @ xs.T).T)


def test_one_long_row_does_not_pad_a_whole_slice():
    m = scipy.sparse.eye_array(160, format="lil")
    assert sparse.from_scipy(m, format="sell").data.shape == (10, 16)
    m[7] = 1
    assert sparse.from_scipy(m, format="sell").data.size <= 1.05 * m.nnz


@pytest.mark.parametrize("format", ["ell", "sell"])
def test_padding_ignores_infinities(format):
    a = sparse.from_scipy(scipy.sparse.csr_array(np.float32([[1, 2], [0, 3]])), format=format)
    assert (a @ np.float32([np.inf, 1])).tolist() == [np.inf, 3]
    assert (a.T @ np.float32([1, np.inf])).tolist() == [1, np.inf]


@pytest.mark.parametrize("dtypes", [(np.int32, np.int32), (np.int8, np.float64), (np.float16, np.float16)])
def test_dtypes_promote_as_in_a_dense_product(dtypes):
    a = sparse.CSR(np.array([1, 2, 3], dtypes[0]), np.uint8([1, 0, 1]), [0, 1, 3], (2, 2))
    found = a @ np.array([4, 5], dtypes[1])
    assert (found.dtype, found.tolist()) == (dtypes[1], [5, 23])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: sparse.CSR([1.0], [2], [0, 1], (1, 2)), IndexError, "column index"),
        (lambda: sparse.CSR([1.0], [-1], [0, 1], (1, 2)), IndexError, "column index"),
        (lambda: sparse.CSR([1.0], [2**32], [0, 1], (1, 2)), IndexError, "column index"),
        (lambda: sparse.CSR([1.0], [0], [0, 2, 1], (2, 2)), ValueError, "must ascend"),
        (lambda: sparse.CSR([1.0], [0], [0, 0, 0], (2, 2)), ValueError, "must ascend"),
        (lambda: sparse.CSR([1.0], [0], [0, 1], (2, 2)), ValueError, "3 offsets"),
        (lambda: sparse.CSR([1.0], [0.0], [0, 1], (1, 2)), TypeError, "integers"),
        (lambda: sparse.COO([1.0], [3], [0], (3, 3)), IndexError, "row index"),
        (lambda: sparse.COO([1.0], [0, 0], [0], (3, 3)), ValueError, "shape"),
        (lambda: sparse.COO([1.0], [0], [0], 3), ValueError, "two lengths"),
        (lambda: sparse.ELL([[1.0]], [[-2]], (1, 1)), IndexError, "column index"),
        (lambda: sparse.SELL([[1.0, 1]], [[0, 0]], [0, 1], [1, 1], (2, 1)), ValueError, "same place"),
        (lambda: sparse.COO([1.0], [0], [0], (3, 3)) @ np.ones(4), ValueError, "3 columns"),
        (lambda: sparse.from_scipy(np.eye(2)), TypeError, "SciPy"),
        (lambda: sparse.from_scipy(scipy.sparse.eye(2), format="csc"), ValueError, "format"),
    ],
)
def test_malformed_matrices_raise_when_they_are_built(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_matrix_built_under_jit_raises_when_it_is_used():
    product = accy.jit(lambda indices: sparse.CSR([1.0, 2.0], indices, [0, 2], (1, 2)) @ accy.ones(2))
    assert product(np.array([1, 0])).tolist() == [3]
    with pytest.raises(IndexError, match="column index"):
        product(np.array([1, 2])).tolist()


def test_a_matrix_can_be_saved(tmp_path):
    m = scrambled(5, 4, 9)
    accy.tree.save(tmp_path / "a", sparse.from_scipy(m, format="sell"))
    close(accy.tree.load(tmp_path / "a").to_dense(), m.toarray())


@pytest.mark.parametrize("format", ["csr", "coo", "ell", "sell"])
def test_a_matrix_of_bools_reaches_the_neighbours_in_a_graph(format):
    edges, frontier = np.random.default_rng(0).random((40, 40)) < 0.1, np.arange(40) % 5 == 0
    a = sparse.from_scipy(scipy.sparse.csr_array(edges), format=format)
    np.testing.assert_array_equal(a @ frontier, edges @ frontier, strict=True)
    np.testing.assert_array_equal(a.to_dense(), edges, strict=True)
    with pytest.raises(ValueError, match=r"40 rows .* columns, but got the shape \(2, 3\)"):
        np.ones((2, 3)) @ a
