import numpy as np
import pytest
import scipy.special

import accy
from accy.compiler import splitting


@pytest.fixture(autouse=True)
def _small_caches(monkeypatch):
    """Small arrays get the kernels of large ones."""
    for name in ("_UNCACHED_ON_GPU", "_UNCACHED_ON_CPU", "_MOST_HELD", "_HELD_BY_BLOCK", "_HELD_BY_CORE"):
        monkeypatch.setattr(splitting, name, 2**9)


@pytest.mark.parametrize(("shape", "axis"), [((5, 9001), 1), ((701, 20), 0), ((301, 5, 33), (0, 2))], ids=str)
def test_parts_need_not_wait_for_the_whole(compiled, shape, axis):
    x = np.random.default_rng(0).normal(1000, 3, shape).astype("f")
    found = compiled(lambda x: (accy.nn.softmax(x, axis), x.var(axis)), x)
    np.testing.assert_allclose(found[0], scipy.special.softmax(x.astype(float), axis), rtol=3e-6)
    np.testing.assert_allclose(found[1], x.astype(float).var(axis), rtol=3e-6)


def test_parts_keep_infinities_and_nans(compiled):
    def totals(xp, x):
        return xp.exp(x - x.max(1, keepdims=True)).sum(1), x.var(1)

    x = np.zeros((5, 9001), "f")
    x[0, :5000], x[1], x[2, 77], x[3, 4000], x[4, -1] = -np.inf, -np.inf, np.inf, np.nan, 200
    *found, logarithm = compiled(lambda x: (*totals(accy, x), accy.nn.logsumexp(x)), x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, totals(np, x), rtol=1e-5)
    np.testing.assert_allclose(logarithm, [np.log(4001), -np.inf, np.inf, np.nan, 200], rtol=1e-6)


def passes(kernels, size):
    return sum(memory.size == size for kernel in kernels for memory in kernel.buffers)


@pytest.mark.parametrize("function", [accy.nn.logsumexp, accy.var])
def test_a_long_row_is_read_once(planned, function):
    assert passes(planned(function, (2**20,))[1], 2**20) == 1


def norm_gradients(x, weight, bias, cotangent):
    return accy.vjp(accy.nn.layer_norm, x, weight, bias)[1](cotangent)


@pytest.mark.parametrize("shape", [(4096, 256), (4099, 301)], ids=str)
def test_columns_are_totalled_with_the_rows(planned, shape):
    _, kernels = planned(norm_gradients, shape, shape[1:], shape[1:], shape)
    assert passes(kernels, shape[0] * shape[1]) == 3


@pytest.mark.parametrize(
    ("shape", "dtype"), [((64, 256), "f4"), ((3, 37, 99), "f4"), ((203, 72), "i2")], ids=str
)
def test_totals_of_bands(compiled, shape, dtype):
    def function(x):
        gaps, leading = x.max(-1, keepdims=True) - x, tuple(range(x.ndim - 1))
        return gaps, (gaps * x).sum(leading), x.min(leading)

    x = np.random.default_rng(0).integers(-20, 20, shape).astype(dtype)
    for got, expected in zip(compiled(function, x), function(x), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_odd_rows_are_reduced_first(compiled):
    x = np.random.default_rng(0).integers(-99, 99, (5, 9, 301)).astype("f")
    np.testing.assert_array_equal(compiled(lambda x: x.sum((0, 2)), x), x.sum((0, 2)))


@pytest.mark.parametrize("sides", [(3, 3), (20, 2), (2, 11)], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_small_outer_products_are_summed_by_lines(sides, dynamic):
    def moments(x, y):
        outer = x[..., :, None] * y[..., None, :]
        return x.swapaxes(1, 2) @ y, outer.sum(1), (2 * x[..., :, None] - y[..., None, :]).max((0, 1))

    x, y = (np.random.default_rng(n).normal(size=(2, 1037, n)) for n in sides)
    for got, expected in zip(accy.jit(moments, dynamic=dynamic)(x, y), moments(x, y), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-10)


def test_the_rest_of_a_split_does_not_get_the_terms_stored():
    report = accy.explain(lambda x: (x * x).sum((0, 2)), accy.spec(accy.float32, (6, 3, 55556)))
    assert report.memory["intermediates"] < 10_000


SEAMED = {
    "broadcast": lambda xp, x: (x * x[..., :1, :]).sum((1, 2), keepdims=True),
    "slices": lambda xp, x: xp.max(x[..., 1:] - x[..., :-1]),
    "transpose": lambda xp, x: (x.mT * x.mT).sum(),
    "pad": lambda xp, x: xp.var(xp.pad(x, 1)),
    "filled pad": lambda xp, x: xp.pad(x, [(0, 0), (1, 2), (0, 0)], constant_values=1).sum(),
    "channels": lambda xp, x: (x[:, 1:] ** 2).sum((0, 1)),
    "ravel": lambda xp, x: xp.min((x - x[..., :1]).reshape(-1)),
    "gather": lambda xp, x: x[0][xp.arange(x.shape[1]) // 2].sum(),
    "flip": lambda xp, x: (x * xp.flip(x, -1)).sum(),
}


@pytest.mark.parametrize(
    "shape", [(1, 301, 299), (1, 70001, 11), (2, 30011, 3), (1, 2, 70001), (301, 99, 3)], ids=str
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_runs_between_seams(shape, dynamic):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype("d")
    got = accy.jit(lambda x: [f(accy, x) for f in SEAMED.values()], dynamic=dynamic)(x)
    for ours, f in zip(got, SEAMED.values(), strict=True):
        np.testing.assert_allclose(ours, f(np, x), rtol=1e-12, strict=True)


@pytest.mark.parametrize("shape", [(10**6, 11), (3000, 3000, 3), (3000, 3000, 20)], ids=str)
def test_totals_of_runs_take_little_memory(shape):
    def function(x, y):
        return accy.abs(x - y).sum()

    x, y = (accy.spec(accy.float32, s) for s in ((shape[0], *[1] * (len(shape) - 1)), shape[1:]))
    assert accy.explain(function, x, y).memory["intermediates"] < np.prod(shape[:-1])
