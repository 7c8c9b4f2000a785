from unittest import mock

import numpy as np
import pytest

import accy
from accy.compiler import pairs

RNG = np.random.default_rng(0)


def forces(x, y):
    def energy(x, y):
        return (1 / (1 + ((x[:, None] - y) ** 2).sum(-1))).sum()

    return accy.value_and_grad(energy, (0, 1))(x, y)


def two_steps(x, y):
    for _ in range(2):
        apart = x[:, None] - (y - x.mean(0))
        x = x + (apart / (1 + (apart * apart).sum(-1, keepdims=True))).mean(1)
    return x


def nearest_both_ways(x, y):
    squares = ((x[:, None] - y) ** 2).sum(-1)
    return squares.min(0), squares.min(1), squares.max(1)


def batched(x, y):
    return accy.vmap(lambda scale: forces(scale * x, y))(accy.arange(3).astype(x.dtype))


FUNCTIONS = [forces, two_steps, nearest_both_ways, batched]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results(compiled, function):
    arrays = RNG.normal(size=(37, 3)), RNG.normal(size=(600 if function is forces else 45, 3))
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, *arrays), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("function", "passes"), list(zip(FUNCTIONS, [1, 2, 1, 1], strict=True)))
def test_pairs_are_never_stored(planned, function, passes):
    plan, kernels = planned(function, (8000, 3), (9000, 3))
    assert [kernel.name for kernel in kernels].count("pairs") == passes
    assert plan.arena_bytes < 8000 * 9000 // 2


def test_distances_to_a_table_of_centres(compiled):
    def squares(x, centres):
        return ((x[:, None] - centres) ** 2).sum(-1)

    arrays = RNG.normal(size=(50, 9)), RNG.normal(size=(20, 9))
    np.testing.assert_allclose(compiled(squares, *arrays), squares(*arrays))


def apart(x):
    return x[:, None] - x


def within_one_cloud(x):
    def energy(x):
        others = accy.arange(len(x))[:, None] != accy.arange(len(x))
        return accy.where(others, 1 / accy.where(others, (apart(x) ** 2).sum(-1), 1), 0).sum()

    return accy.value_and_grad(energy)(x)


def farthest(x):
    return abs(apart(x)).max(0)


def odd_maximum(x):
    return apart(x).max(1)


def weighted(x):
    return (apart(x) * x[:, :1]).sum(1)


def by_mass(x):
    squares = (apart(x) ** 2).sum(-1)
    return (apart(x) * accy.where(squares > 0.5, x[:, 0] / (1 + squares), 0)[..., None]).sum(0)


def shifted(x):
    return accy.tanh(apart(x) + x).sum(1)


def signs_of_zeros(x):
    return accy.copysign(1, apart(accy.round(x))).sum(1)


MIRRORED = {
    within_one_cloud: True,
    farthest: True,
    odd_maximum: False,
    weighted: True,
    by_mass: True,
    shifted: False,
    signs_of_zeros: False,
}


@pytest.mark.parametrize("count", [33, 120, 139])
@pytest.mark.parametrize("function", MIRRORED)
def test_half_of_the_pairs_serve_only_where_that_is_exact(compiled, monkeypatch, function, count):
    triangle = mock.Mock(wraps=pairs.kernels.triangle)
    monkeypatch.setattr(pairs.kernels, "triangle", triangle)
    monkeypatch.setattr(pairs, "_LEAST_TRIANGLE", 0)
    x = RNG.normal(size=(count, 2))
    expected = accy.jit(function)(accy.asarray(x, device="reference"))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, x), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-10)
    assert triangle.called == MIRRORED[function]


def test_long_columns_are_summed_in_segments(compiled):
    x, y = RNG.normal(size=(200, 2)), RNG.normal(size=(9000, 2))
    np.testing.assert_allclose(
        compiled(lambda x, y: abs(x[:, None] - y).sum(1), x, y), abs(x[:, None] - y).sum(1)
    )


def test_a_huge_cloud_stores_no_partial_sums(planned):
    assert planned(within_one_cloud, (10**6, 3))[0].arena_bytes < 20 * 4 * 10**6


def smoothed(x, y, values):
    return accy.exp(-((x[:, None] - y) ** 2).sum(-1)) @ values


def thin_then_reduced(x, w):
    return accy.tanh(x @ w).sum(1), (x @ (w + 1)).argmin(1)


def thin_then_scattered(x, w):
    return accy.zeros((5, w.shape[1]), x.dtype).at[accy.arange(len(x)) % 5].add(x @ w)


PRODUCTS = {
    smoothed: lambda n: [(n // 100, 3), (n // 200, 3), (n // 200, 2)],
    thin_then_reduced: lambda n: [(n, 9), (9, 20)],
    thin_then_scattered: lambda n: [(n, 9), (9, 20)],
}


@pytest.mark.parametrize("function", PRODUCTS)
def test_a_thin_product_stores_no_large_array(planned, function):
    assert planned(function, *PRODUCTS[function](10**6))[0].arena_bytes < 10**7


@pytest.mark.parametrize("function", PRODUCTS)
def test_products_that_become_sums(compiled, monkeypatch, function):
    monkeypatch.setattr("accy.compiler.sweeps.is_cached", lambda *_: False)
    arrays = [RNG.normal(size=shape) for shape in PRODUCTS[function](10**4 if function is smoothed else 50)]
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, *arrays), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-12)


def test_distances_to_centres_are_not_stored(planned):
    plan, _ = planned(lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), (10**5, 16), (64, 16))
    assert plan.arena_bytes < 10**6
