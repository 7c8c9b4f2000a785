import numpy as np
import pytest
import scipy.linalg

import accy
from accy import linalg
from accy.library.factor import gpu, panels, small
from accy.linalg import blocked

rng = np.random.default_rng(0)


def general(*batch, n):
    """Well conditioned, but only if its rows are swapped."""
    a = rng.normal(size=(*batch, n, n)) + 3 * n**0.5 * np.eye(n)
    return np.take_along_axis(a, rng.random((*batch, n, 1)).argsort(-2), -2) / (3 * n**0.5)


def definite(*batch, n):
    a = general(*batch, n=n)
    return a @ a.mT


def spoiled(lower):
    """With NaN in the triangle that must not be read."""
    return np.where(np.tri(lower.shape[-1]), lower, np.nan)


def problem(function, batch, n, columns):
    """A function, its operands and its result."""
    a, s, b = general(*batch, n=n), definite(*batch, n=n), rng.normal(size=(*batch, n, columns))
    lower = np.linalg.cholesky(s)
    unit = np.tril(lower, -1) + np.eye(n)
    return {
        "cholesky": lambda: (linalg.cholesky, [spoiled(s)], lower),
        "cho_solve": lambda: (linalg.cho_solve, [spoiled(lower), b], np.linalg.solve(s, b)),
        "upper": lambda: (linalg.solve_triangular, [spoiled(lower).mT, b], np.linalg.solve(lower.mT, b)),
        "unit": lambda: (
            lambda a, b: linalg.solve_triangular(a, b, lower=True, unit_diagonal=True),
            [spoiled(lower), b],
            np.linalg.solve(unit, b),
        ),
        "solve": lambda: (linalg.solve, [a, b], np.linalg.solve(a, b)),
        "inv": lambda: (linalg.inv, [a], np.linalg.inv(a)),
        "det": lambda: (linalg.det, [a], np.linalg.det(a)),
        "slogdet": lambda: (lambda a: accy.stack(linalg.slogdet(a)), [a], np.stack(np.linalg.slogdet(a))),
    }[function]()


def check(function, batch, n, columns, device, dtype=np.float32):
    op, operands, expected = problem(function, batch, n, columns)
    found = accy.jit(lambda *x: 2 * op(*x))(*(accy.asarray(x, dtype, device) for x in operands))
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(
        found, 2 * expected, atol=200 * np.finfo(dtype).eps * max(1, abs(expected).max())
    )


FUNCTIONS = ["cholesky", "cho_solve", "upper", "unit", "solve", "inv", "det", "slogdet"]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_small_matrices(function, kernels):
    check(function, (131,), 3, 2, kernels)
    check(function, (2, 19), 11, 1, kernels)


@pytest.mark.parametrize("function", ["cholesky", "inv"])
def test_padded_rows_in_lanes(function, monkeypatch):
    monkeypatch.setattr(small, "_FEW_ELEMENTS", 10**4)
    check(function, (19,), 32, 1, "cpu")


@pytest.mark.parametrize("function", ["cholesky", "upper", "unit", "solve", "det"])
def test_a_block_for_each_matrix(function, kernels):
    check(function, (2,), 37, 19, kernels, np.float64 if function in ("unit", "det") else np.float32)


@pytest.mark.parametrize("function", ["cholesky", "cho_solve", "solve", "inv", "det"])
def test_a_gpu_thread_with_several_rows(function, kernels, monkeypatch):
    monkeypatch.setattr(gpu, "_members", lambda *_: 4)
    check(function, (13,), 10, 2, kernels)


@pytest.mark.parametrize("function", ["cholesky", "unit"])
def test_the_kernels_of_a_large_matrix(function, kernels):
    check(function, (), 135, 2, kernels)


def test_equal_rows_cancel_exactly_and_tiny_pivots_divide(kernels):
    a = rng.normal(size=(64, 3, 3)).astype(np.float32)
    equal, tiny = a[:, [0, 1, 0]], np.float32([[[2e-39, 1], [1e-39, 3e30]]])
    np.testing.assert_array_equal(linalg.det(accy.asarray(equal, device=kernels)), 0)
    if kernels != "webgpu":  # It may take a subnormal for 0.
        np.testing.assert_allclose(linalg.det(accy.asarray(tiny, device=kernels)), 6e-9, rtol=1e-5)


@pytest.mark.parametrize("function", ["cho_solve", "upper"])
def test_one_long_right_hand_side(function, device):
    check(function, (2,), 133, 1, device)


@pytest.mark.parametrize("function", ["cholesky", "solve"])
def test_large_matrices_are_cut_into_blocks(function, device):
    check(function, (), 203, 3, device)


def test_a_tall_panel_is_cut_in_halves_where_no_kernel_takes_it(monkeypatch):
    monkeypatch.setattr(blocked, "_PANEL_BYTES", 8000)
    check("solve", (2,), 150, 1, "reference")


def test_a_tall_panel_need_not_fit_the_scratch_space_of_a_core(monkeypatch):
    monkeypatch.setattr(panels, "fits", lambda *_: False)
    check("det", (2,), 140, 1, "cpu")


@pytest.mark.parametrize("function", ["cholesky", "slogdet"])
@pytest.mark.parametrize("compiled", ["plain cpu"], indirect=True)
def test_large_matrices_on_many_cores_with_narrow_vectors(function, compiled):
    op, operands, expected = problem(function, (2,), 290, 1)
    np.testing.assert_allclose(*compiled(op, *operands)(*operands), expected, atol=1e-11)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_many_sizes(function, device, thorough):
    if not thorough:
        pytest.skip("needs --thorough")
    for batch, n, columns in [
        (1, 1, 1),
        (900, 4, 1),
        (77, 8, 8),
        (40, 32, 3),
        (3, 128, 70),
        (2, 600, 130),
        (1, 1300, 2),
    ]:
        for dtype in (np.float32, np.float64):
            check(function, (batch,), n, columns, device, dtype)


@pytest.mark.parametrize(("batch", "n"), [(20, 3), (2, 20), (2, 140)])
def test_a_bad_matrix_gives_nan_in_its_own_result_alone(batch, n, device):
    a = definite(batch, n=n).astype(np.float32)
    a[1, n // 2] = a[1, :, n // 2] = 0
    b = np.ones(n, np.float32)

    @accy.jit
    def results(a):
        return linalg.slogdet(a), linalg.cholesky(a), linalg.solve(a, b), linalg.solve_triangular(a, b)

    (sign, logarithm), *solutions = results(accy.asarray(a, device=device))
    assert (float(sign[1]), float(logarithm[1])) == (0, -np.inf)
    for x in map(np.asarray, solutions):
        assert np.isnan(x[1]).all() and np.isfinite(np.delete(x, 1, 0)).all()


def test_vmap_of_either_operand(device):
    a, b = general(3, n=20).astype(np.float32), rng.normal(size=(3, 20, 1)).astype(np.float32)

    @accy.jit
    def solved(a, b):
        return accy.vmap(lambda a: accy.vmap(lambda b: linalg.solve(a, b))(b))(a), linalg.solve(a[0], b)

    every, shared = solved(accy.asarray(a, device=device), b)
    np.testing.assert_allclose(every, np.linalg.solve(a[:, None], b), atol=1e-4)
    np.testing.assert_allclose(shared, np.linalg.solve(a[0], b), atol=1e-4)


def triangular(a, b, **options):
    return scipy.linalg.solve_triangular(a + 4 * np.eye(3), b, **options)


SHIFT = 4 * np.eye(3, dtype=np.float32)
GRADIENTS = {
    "cholesky": (lambda a: linalg.cholesky(a + 3 * SHIFT), lambda a: np.linalg.cholesky(a + 3 * SHIFT)),
    "cho_solve": (
        lambda a, b: linalg.cho_solve(a + SHIFT, b),
        lambda a, b: scipy.linalg.cho_solve((a + SHIFT, True), b),
    ),
    "unit": (
        lambda a, b: linalg.solve_triangular(a, b, unit_diagonal=True),
        lambda a, b: triangular(a, b, unit_diagonal=True),
    ),
    "solve": (lambda a, b: linalg.solve(a + SHIFT, b), lambda a, b: np.linalg.solve(a + SHIFT, b)),
    "inv": (lambda a: linalg.inv(a + SHIFT), lambda a: np.linalg.inv(a + SHIFT)),
    "slogdet": (lambda a: linalg.slogdet(a)[1], lambda a: np.linalg.slogdet(a)[1]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name, matches):
    function, meaning = GRADIENTS[name]
    matches(function, meaning, *[(3, 3), (3, 2)][: function.__code__.co_argcount])


@pytest.mark.parametrize("function", ["cholesky", "solve"])
def test_forward_mode_through_the_blocks(function):
    op, (a, *rest), _ = problem(function, (), 130, 2)
    step = 1e-6 * rng.normal(size=a.shape)
    with accy.default_device("reference"):
        _, change = accy.jvp(lambda a: op(a, *rest), (a,), (step,))
        np.testing.assert_allclose(change, (op(a + step, *rest) - op(a - step, *rest)) / 2, atol=1e-11)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    np.testing.assert_allclose(accy.grad(linalg.det)(np.float32([[1, 2], [2, 4]])), [[4, -2], [-2, 1]])
