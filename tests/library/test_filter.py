import numpy as np
import pytest

import accy


def padded(x, mask, size, fill):
    found = np.full((size, *x.shape[1:]), fill, x.dtype)
    kept = x[mask][:size]
    found[: len(kept)] = kept
    return found, np.int64(mask.sum())


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "density"),
    [
        ((1,), "float32", 3, 1),
        ((77,), "bool", 77, 0.5),
        ((5000,), "float16", 100, 0.5),
        ((70_001,), "float32", 70_001, 0.5),
        ((70_000,), "int64", 80_000, 0.001),
        ((70_000,), "uint8", 65_000, 1),
        ((300, 3), "float64", 200, 0.4),
    ],
)
def test_any_size_and_density(agrees, shape, dtype, size, density):
    rng = np.random.default_rng(0)
    x, mask = (
        rng.integers(0, 3 if dtype == "bool" else 200, shape).astype(dtype),
        rng.random(shape[0]) < density,
    )
    agrees(
        lambda x, mask: accy.compact(x, mask, size=size, fill_value=1), [x, mask], *padded(x, mask, size, 1)
    )


def test_symbolic_lengths_and_neighbouring_work(compiled):
    function = compiled(lambda x: accy.compact(x * 2, x % 3 == 0)[0] + 1, accy.spec(accy.int32, ("n",)))
    for length in (0, 1, 16, 9000):
        x = np.arange(length, dtype=np.int32)
        np.testing.assert_array_equal(function(x)[0], padded(x * 2, x % 3 == 0, length, 0)[0] + 1)


def test_inside_vmap_and_scan(agrees):
    x = np.random.default_rng(0).normal(size=(3, 50))
    expected = np.stack([padded(row, row > 0, 50, 0)[0] for row in x])

    def positives(row):
        return accy.compact(row, row > 0)[0]

    def both(x):
        return accy.vmap(positives)(x), accy.scan(lambda _, row: (None, positives(row)), None, x)[1]

    agrees(both, [x], expected, expected)


def test_gradient(matches):
    matches(lambda x: accy.compact(x, x > 0)[0], lambda x: padded(x, x > 0, 40, 0)[0], (40,))
