import numpy as np
import pytest

import accy
from accy.base import dtypes


def keys(shape, dtype="float32"):
    """Many ties, and every value that orders awkwardly."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    awkward = [*dtypes.limits(dtype), 0]
    if dtype in dtypes.FLOATS:
        awkward += [np.nan, -np.nan, -0.0, 1e-40]
    usual = (rng.normal(size=300) * 10 ** rng.uniform(0, 4, 300)).astype(int).astype(dtype)
    return rng.choice(np.concatenate([usual, np.array(awkward * 3, dtype)]), shape)


def ordered(x, axis=-1, descending=False):
    """The stably sorted values, and their positions."""
    ranks = np.unique(x.astype(dtypes.widened(x.dtype)), return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descending else ranks, axis, stable=True)
    return np.take_along_axis(x, order, axis), order


def sorts(axis=-1, descending=False):
    return lambda x: (accy.sort(x, axis, descending=descending), accy.argsort(x, axis, descending=descending))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((0, 70), 1), ((1,), 0), ((100, 3), 1), ((3, 200, 2), 1), ((2, 9001), 1), ((33_001,), 0)],
)
def test_any_shape(agrees, shape, axis):
    x = keys(shape)
    agrees(sorts(axis), [x], *ordered(x, axis))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "uint64", "bfloat16", "float64"])
def test_descending_is_stable_in_every_dtype(agrees, dtype):
    x = keys(50, dtype)
    agrees(sorts(descending=True), [x], *ordered(x, descending=True))


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("shape", "descending"), [((37, 13), False), ((2, 7, 35), True)])
def test_short_rows_side_by_side(dtype, shape, descending):
    x = keys(shape, dtype)
    free = accy.spec(x.dtype, ("m", shape[1], "n")[: x.ndim])
    found = accy.trace(sorts(1, descending), free if dtype == "float32" else x).compile()(x)
    assert [np.asarray(y).tobytes() for y in found] == [y.tobytes() for y in ordered(x, 1, descending)]


@pytest.mark.parametrize(
    ("dtype", "length"), [("int64", 5200), ("float64", 900), ("float16", 2**15), ("uint8", (2, 5000))]
)
def test_long_rows_of_other_widths(agrees, dtype, length):
    x = keys(length, dtype)
    agrees(sorts(descending=True), [x], *ordered(x, descending=True))


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16"])
def test_more_elements_than_values(dtype):
    x = keys((2, 140_000), dtype)
    for descending in (False, True):
        found = np.asarray(accy.sort(x, descending=descending))
        assert found.tobytes() == ordered(x, descending=descending)[0].tobytes()


def test_every_dtype_at_every_length(agrees, thorough):
    if not thorough:
        pytest.skip("needs --thorough")
    for number, dtype in enumerate(sorted(dtypes.ALL, key=str)):
        for length in (2, 17, 129, 4097, 70_001):
            x, descending = keys((2, length), dtype), (number + length) % 2 == 0
            agrees(sorts(-1, descending), [x], *ordered(x, -1, descending))


def test_symbolic_lengths_and_neighbouring_work(compiled):
    function = compiled(lambda x: (accy.sort(-x), accy.argsort(x) + 1), accy.spec(accy.float32, ("m", "n")))
    for shape in ((2, 0), (0, 9), (7, 1), (2, 129), (1, 5000)):
        x = keys(shape)
        x[x == np.float32(1e-40)] = 1e-30  # WebGPU may negate a subnormal to 0.
        values, order = function(x)
        np.testing.assert_array_equal(values, np.sort(-x))
        np.testing.assert_array_equal(order, np.argsort(x, stable=True) + 1)


def test_a_length_that_is_a_product_of_symbols(compiled):
    """Its bound is far beyond 64 bits, and must not become a constant in a kernel."""
    function = compiled(lambda x: accy.argsort(x.ravel()), accy.spec(accy.float32, ("a", "b", "c")))
    for shape in ((2, 3, 4), (9, 31, 70)):
        x = np.random.default_rng(0).random(shape, "f")
        np.testing.assert_array_equal(function(x)[0], np.argsort(x.ravel(), stable=True))


@pytest.mark.parametrize(
    ("shape", "count", "dtype", "largest"),
    [
        ((5, 1000), 3, "float32", True),
        ((2, 1024), 1, "int64", False),
        ((1, 90_001), 50, "float16", False),
        ((3, 701), 350, "float64", True),
        ((2, 1003), 40, "uint32", False),
    ],
)
def test_top_k(agrees, shape, count, dtype, largest):
    x = keys(shape, dtype)
    x[0, :-2] = dtypes.limits(x.dtype)[not largest]  # Nearly all of this row ties for the last place.
    expected = (found[:, :count] for found in ordered(x, descending=largest))
    agrees(lambda x: accy.top_k(x, count, largest=largest), [x], *expected)


def test_a_large_part_of_long_rows():
    x = keys((8, 140_001))
    for ours, theirs in zip(accy.top_k(x, 9000), ordered(x, descending=True), strict=True):
        np.testing.assert_array_equal(ours, theirs[:, :9000])


def test_top_k_eagerly_at_many_lengths(device):
    for length, count in ((4096, 9), (5001, 100), (4200, 127), (200, 0)):
        x = keys((2, length))
        found = accy.top_k(accy.asarray(x, device=device), count)
        for ours, theirs in zip(found, ordered(x, descending=True), strict=True):
            np.testing.assert_array_equal(ours, theirs[:, :count])


def test_inside_vmap_and_scan(agrees):
    x = keys((3, 300, 2))
    values, order = ordered(x, 1, descending=True)

    def step(_, x):
        return None, accy.vmap(lambda x: (accy.sort(x, descending=True), accy.top_k(x, 2)[1]), 1, 1)(x)

    agrees(lambda x: accy.scan(step, None, x)[1], [x], values, order[:, :2])


def test_gradients(matches):
    matches(
        lambda x: accy.sort(x)[:, :5] + accy.top_k(x, 5)[0],
        lambda x: np.sort(x)[:, :5] - np.sort(-x)[:, :5],
        (2, 200),
    )
