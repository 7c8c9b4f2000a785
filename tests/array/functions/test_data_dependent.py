"""Functions whose result's shape, or whose bin edges, depend on the data."""

import numpy as np
import pytest

import accy

RNG = np.random.default_rng(0)
SAMPLES = [RNG.integers(-3, 4, (5, 9)), np.float32([2, np.nan, -0.0, 0, np.nan, 2]), np.zeros((0, 2))]


@pytest.mark.parametrize("x", SAMPLES, ids=["integers", "floats", "empty"])
@pytest.mark.parametrize("name", ["nonzero", "unique_all"])
def test_like_numpy(name, x, device):
    for found, expected in zip(
        getattr(accy, name)(accy.asarray(x, device=device)), getattr(np, name)(x), strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        *SAMPLES,
        RNG.integers(-128, 128, 20_000).astype(np.int8),
        RNG.integers(2**63 - 50, 2**63 + 50, (100, 200), np.uint64),
        RNG.integers(-(2**62), 2**62, 50).repeat(400),
    ],
    ids=["integers", "floats", "empty", "narrow", "narrow and high", "wide"],
)
@pytest.mark.parametrize("asked", [(), (False, False, True), (True, True)])
def test_unique(x, asked, device):
    found, expected = (
        accy.unique(accy.asarray(x, device=device), *asked),
        np.unique(x, *asked, equal_nan=False),
    )
    for ours, theirs in zip(accy.tree.leaves(found), accy.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("length", [0, 2, 16, 256, 1000])
def test_searches_in_tables_that_end_in_nan(length, device):
    table = np.sort(np.random.default_rng(length).integers(0, 50, length).astype(np.float32))
    table[-1:], values = np.nan, np.float32([*np.arange(-1, 52, 0.5), np.nan])

    def searches(xp, table, values):
        return xp.searchsorted(table, values), xp.searchsorted(table, values, "right"), xp.isin(values, table)

    found = accy.jit(lambda *arrays: searches(accy, *arrays))(accy.asarray(table, device=device), values)
    np.testing.assert_array_equal(found, searches(np, table, values))


@pytest.mark.parametrize("name", ["tril_indices", "triu_indices"])
def test_triangles_of_indices(name, device):
    shapes = [
        (0, 0, 3),
        (3, 0, 0),
        (5, -2, 3),
        (5, 2, 9),
        (5, 9, 4),
        (5, -7, None),
        (4, 10**12, 3),
        (700, -7, 600),
    ]
    with accy.default_device(device):
        for shape in shapes if device in ("reference", "cpu") else shapes[-1:]:
            np.testing.assert_array_equal(getattr(accy, name)(*shape), getattr(np, name)(*shape))


def test_masks_pick_rows(device):
    x = SAMPLES[0]
    array = accy.asarray(x, device=device)
    np.testing.assert_array_equal(array[array > 0], x[x > 0])
    np.testing.assert_array_equal(array[array[:, 0] > 0], x[x[:, 0] > 0])
    np.testing.assert_array_equal(accy.unique(array), np.unique(x))


def test_compact_cuts_to_size_but_counts_everything(device):
    x = accy.arange(9, device=device)
    values, count = accy.compact(x, x > 2, size=2)
    assert (values.tolist(), count.item()) == ([3, 4], 6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(("bins", "span"), [(30, (0, 0.9)), (49, None), ([0, 0.1, 0.1, 0.7], None)])
def test_histograms_match_exactly_at_the_edges(dtype, bins, span, device):
    x = np.round(np.random.default_rng(0).uniform(-0.3, 3.1, 500), 2).astype(dtype)
    edges = np.histogram_bin_edges(x, bins, span).astype(dtype)
    x = np.concat([x, edges, *(np.nextafter(edges[1:-1], end).astype(dtype) for end in (-9, 9))])
    found = accy.jit(lambda x: accy.histogram(x, bins, span))(accy.asarray(x, device=device))
    for ours, theirs in zip(found, np.histogram(x, bins, span), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("x", [np.float32([]), np.float32([5, 5])])
def test_histograms_of_no_range(x):
    for ours, theirs in zip(accy.histogram(x, 3), np.histogram(x, 3), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_bincount(device):
    x = abs(SAMPLES[0]).ravel()
    np.testing.assert_array_equal(
        accy.bincount(accy.asarray(x, device=device), minlength=6), np.bincount(x, minlength=6)
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: accy.bincount([1, -1]), "at least 0"),
        (lambda: accy.histogram([1.0, np.nan]), "finite"),
        (lambda: accy.histogram([1.0], 3, (2, 1)), "cannot have"),
        (lambda: accy.histogram([1.0], [0, 2, 1]), "ascend"),
        (lambda: accy.segment_sum(np.ones(4), offsets=[0, 3, 2]), "must not decrease"),
        (lambda: accy.repeat(np.ones(2), [1, -1]), "negative"),
    ],
)
def test_bad_data(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("arange", (7,), {}),
        ("arange", (9, -4, -3), {}),
        ("arange", (3, 1), {}),
        ("arange", (0, 1, 0.15), {"dtype": float}),
        ("arange", (2**64 - 3, 2**64), {"dtype": "uint64"}),
        ("linspace", (-1, 0.3, 7), {"dtype": float}),
        ("linspace", (0, 1, 4), {"dtype": float, "endpoint": False}),
        ("linspace", (2, 3, 1), {"dtype": float}),
        ("eye", (3, 5), {"k": -1, "dtype": int}),
        ("full", ((2, 0, 3), True), {}),
    ],
)
def test_creation(name, arguments, options, device):
    with accy.default_dtype(accy.float64):
        found = getattr(accy, name)(*arguments, **options, device=device)
    np.testing.assert_allclose(found, getattr(np, name)(*arguments, **options), atol=1e-15, strict=True)
    assert found.device.name == device
