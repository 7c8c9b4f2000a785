import numpy as np
import pytest

import accy
from accy.library.ragged import cpu, gpu

rng = np.random.default_rng(0)

LENGTHS = {
    "even": np.full(700, 9),
    "one": np.array([9000]),
    "empty": np.array([0] * 5000 + [3] + [0] * 5000),
    "skewed": rng.permutation([*rng.zipf(1.7, 600) % 300, 9000, 4095, 4096, 1791, 1792, 0, 0]),
}


@pytest.mark.parametrize(
    ("lengths", "row", "dtype"),
    [
        *((name, (), np.float32) for name in LENGTHS),
        ("skewed", (), np.int8),
        ("skewed", (3,), np.float64),
        ("even", (84,), np.float32),
    ],
)
def test_segments_of_any_length_are_reduced(lengths, row, dtype, kernels):
    offsets = np.cumsum([5, *LENGTHS[lengths]])
    x = rng.integers(-50, 50, (offsets[-1] + 7, *row)).astype(dtype)
    least = -np.inf if x.dtype.kind == "f" else -128
    both = accy.jit(lambda x, at: (accy.segment_sum(x, offsets=at) + 1, accy.segment_max(x, offsets=at)))
    sums, greatest = both(accy.asarray(x, device=kernels), offsets)
    segments = np.split(x, offsets)[1:-1]
    np.testing.assert_array_equal(sums, np.array([part.sum(0) + 1 for part in segments]).astype(dtype))
    np.testing.assert_array_equal(greatest, [part.max(0, initial=least) for part in segments])


@pytest.mark.parametrize("row", [(), (132,)])
def test_the_tiles_for_large_arrays(row, kernels, monkeypatch):
    monkeypatch.setattr(gpu, "_RESIDENT", 1)
    monkeypatch.setattr(cpu, "_CACHED", 0)
    offsets = np.cumsum([3, *LENGTHS["skewed"][: 60 if row else None], 1500])
    x = rng.integers(-50, 50, (offsets[-1] + 1, *row)).astype(np.int32)
    sums = accy.jit(lambda x, at: accy.segment_sum(x, offsets=at))(accy.asarray(x, device=kernels), offsets)
    np.testing.assert_array_equal(sums, np.diff(x.cumsum(0)[offsets - 1], axis=0))


@pytest.mark.parametrize("row", [(), (2,)])
def test_offsets_in_no_order_raise_and_touch_nothing_else(row):
    with pytest.raises((ValueError, IndexError), match="offset"):
        accy.segment_sum(accy.ones((9000, *row)), offsets=rng.integers(-(10**5), 10**5, 5000)).tolist()
