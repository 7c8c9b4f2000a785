"""Scatters, bin counts and histograms that are large enough for kernels of their own."""

import numpy as np
import pytest

import accy
from accy.library import overwriting
from accy.library.accumulate import sliced

UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}


def skewed(rows, count):
    """A third are equal, a third sorted, and a few out of range."""
    ids = np.random.default_rng(0).integers(0, rows + 1, count)
    ids[: count // 3] = rows // 2
    ids[-count // 3 :].sort()
    return ids


@pytest.mark.parametrize(
    ("method", "dtype", "table", "count"),
    [
        ("add", "float32", (2,), 70_001),
        ("add", "float16", (3000,), 40_000),
        ("add", "int64", (50_000,), 40_003),
        ("max", "float64", (9000,), 40_000),
        ("min", "int8", (10, 3), 11_001),
        ("add", "float32", (2000, 37), 1001),
        ("set", "int32", (100,), 40_000),
        ("set", "float32", (5000, 2), 300),
    ],
)
def test_scatters(agrees, method, dtype, table, count):
    rng, ids = np.random.default_rng(1), skewed(table[0], count)
    x, updates = (rng.integers(-9, 10, shape).astype(dtype) for shape in (table, (count, *table[1:])))
    expected, inside = x.astype(float), ids < len(x)
    if method == "set":
        expected[ids[inside]] = updates[inside]
    else:
        UFUNCS[method].at(expected, ids[inside], updates[inside])

    def scatter(x, ids, updates):
        return getattr(x.at[ids], method)(updates, mode="drop"), x + 1

    agrees(scatter, [x, ids, updates], expected.astype(dtype), x + 1)


@pytest.mark.parametrize(("method", "dtype"), [("add", "float32"), ("min", "int64"), ("max", "int8")])
def test_a_table_of_several_slices(agrees, monkeypatch, method, dtype):
    monkeypatch.setattr(sliced, "_LEAST_UPDATES", 0)
    test_scatters(agrees, method, dtype, (49_152,), 100_003)


def test_ids_that_are_nearly_in_order(agrees, monkeypatch):
    monkeypatch.setattr(sliced, "_LEAST_UPDATES", 0)
    rng = np.random.default_rng(0)
    x, ids = rng.integers(9, size=49_999, dtype="i"), np.sort(rng.integers(0, 50_000, 100_003))
    ids[5::97] = rng.integers(0, 60_000, len(ids[5::97]))
    expected = np.pad(x, (0, 10_001))
    np.add.at(expected, ids, x[ids[::-1] // 2])
    agrees(lambda x, ids: x.at[ids].add(x[ids[::-1] // 2], mode="drop"), [x, ids], expected[: len(x)])


def test_counts_in_several_slices(agrees, monkeypatch):
    monkeypatch.setattr(sliced, "_LEAST_COUNTED", 0)
    ids = skewed(50_000, 100_003)
    agrees(lambda ids: accy.bincount(ids, length=50_001), [ids], np.bincount(ids, minlength=50_001))


@pytest.mark.parametrize("backwards", [False, True])
def test_each_row_has_updates_of_its_own(agrees, backwards):
    rows, ids = np.arange(37)[:: -1 if backwards else 1, None], skewed(299, 37 * 500).reshape(37, -1)
    expected = np.zeros((37, 300), "f")
    np.add.at(expected, (rows, ids), ids % 5)

    def scatter(ids):
        rows = 36 - accy.arange(37) if backwards else accy.arange(37)
        return accy.zeros((37, 300)).at[rows[:, None], ids].add((ids % 5).astype("f"))

    agrees(scatter, [ids], expected)


def test_few_updates_overwrite_a_large_table_in_order(agrees, monkeypatch):
    monkeypatch.setattr(overwriting, "_MANY_ROWS", 0)
    test_scatters(agrees, "set", "float32", (5000, 2), 300)
    x, (rows, columns) = np.zeros((2, 90, 7), int), np.random.default_rng(0).integers(0, 5, (2, 6, 5))
    expected, updates = x.copy(), np.arange(60).reshape(2, 6, 5)
    expected[:, rows, columns] = updates
    agrees(lambda x, i, j, y: x.at[:, i, j].set(y), [x, rows, columns, updates], expected)


def test_a_table_that_feeds_its_own_updates_in_a_loop(agrees):
    ids, x = skewed(29_999, 30_000), np.arange(30_000) % 7
    expected = x.copy()
    for _ in range(2):
        np.add.at(expected, ids, expected.copy())
    agrees(lambda x, ids: accy.fori_loop(0, 2, lambda _, x: x.at[ids].add(x), x), [x, ids], expected)


def test_bincount_inside_vmap(agrees):
    ids = skewed(9, 30_000).reshape(3, -1)
    expected = np.stack([np.bincount(row, minlength=10) for row in ids])
    agrees(accy.vmap(lambda row: accy.bincount(row, length=10)), [ids], expected)


def test_a_bad_id_raises(compiled):
    ids = skewed(10, 30_000)
    with pytest.raises(IndexError, match="segment id"):
        compiled(lambda ids: accy.bincount(ids, length=10), ids)(ids)


@pytest.mark.parametrize(
    ("dtype", "bins", "span"),
    [
        ("float32", 2, (0, 1)),
        ("float32", 300, (1000.1, 1000.7)),
        ("float64", 999, None),
        ("float32", 50_000, (-3, 7)),
        ("float32", 9000, (1000.1, 1000.9)),
    ],
)
def test_histograms_match_exactly_at_the_edges(request, agrees, dtype, bins, span):
    low, high = span or (-2, 0.3)
    x = (low + (high - low) * np.random.default_rng(0).uniform(-0.1, 1.1, 33_001)).astype(dtype)
    edges = np.histogram_bin_edges(x, bins, span)
    x = np.concat([x, edges, *(np.nextafter(edges[1:-1], end) for end in (-np.inf, np.inf))])
    x = x[(x == 0) | (abs(x) >= np.finfo(dtype).tiny)] if "webgpu" in request.node.name else x
    x = np.concat([x, np.array([np.nan, np.inf, -np.inf] if span else [], dtype)])
    agrees(lambda x: accy.histogram(x, bins, span)[0], [x], np.histogram(x, bins, span)[0])


def test_histograms_of_millions_of_bins(device):
    x, span = np.random.default_rng(0).uniform(-1.2, 1.2, 20_000).astype("f"), (-0.9, 1.1)
    found = accy.histogram(accy.asarray(x, device=device), 9_000_001, span)[0]
    np.testing.assert_array_equal(found, np.histogram(x, np.histogram_bin_edges(x, 9_000_001, span))[0])


def test_edges_are_not_shared_between_calls():
    first, second = (np.asarray(accy.histogram(accy.ones(3), 4, (0, 2))[1]) for _ in range(2))
    assert not np.shares_memory(first, second)


def test_histograms_of_symbolic_lengths(compiled):
    spec = accy.spec(accy.float32, ("n",))
    function = compiled(lambda x, weights: accy.histogram(x * 2, 5, (0, 1), weights)[0], spec, spec)
    for length in (0, 1, 40_000):
        x, weights = np.linspace(0, 1, length, dtype="f"), np.arange(length, dtype="f") % 4
        np.testing.assert_array_equal(
            function(x, weights)[0], np.histogram(x * 2, 5, (0, 1), weights=weights)[0]
        )
