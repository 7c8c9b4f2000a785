import numpy as np
import pytest

import accy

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
