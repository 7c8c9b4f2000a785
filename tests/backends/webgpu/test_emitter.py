"""What WGSL lacks or leaves open, on this adapter and on poorer ones."""

import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.webgpu.emitter import emit
from accy.base import dtypes, extents
from accy.base.errors import DTypeError, KernelError

rng = np.random.default_rng(0)
SHORT = [dtypes.bool_, dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.float16, dtypes.bfloat16]


def test_no_name_reaches_the_text(webgpu):
    hostile = "*/ } fn stolen() {"
    with k.Builder(hostile, webgpu.target) as builder:
        length = extents.symbol(hostile)
        k.parameter(dtypes.int64, (length,), writable=True, name=hostile)[0] = k.lift(length)
    text = emit(builder.kernel(), webgpu.adapter)
    assert "words[1][0]" in text and "stolen" not in text


@k.define
def reversed_by_threads(out: k.Out, x: k.In):
    t, board = k.threads(x.shape[0]), k.shared(x.shape[0], x.dtype)
    board[t] = x[t]
    k.barrier()
    out[t] = board[x.shape[0] - 1 - t]


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_threads_share_a_word(dtype):
    x = rng.integers(-3, 4, 203).astype(dtype)
    np.testing.assert_array_equal(accy.launch(reversed_by_threads, x, x), x[::-1])


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.int16, dtypes.float32, dtypes.float64], ids=str)
def test_atomics_leave_the_rest_of_a_word(dtype):
    @k.define
    def lowest(out: k.Out, x: k.In):
        for i in k.parallel(x.shape[0]):
            out.atomic("minimum", i % 7, x[i])

    x = rng.integers(-120, 9, (30, 7)).astype(dtype)
    np.testing.assert_array_equal(accy.launch(lowest, x[0], x.ravel()), x.min(0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["round", "trunc", "floor", "ceil"])
def test_whole_numbers_keep_ties_and_signs(name, dtype):
    sizes = np.array([0, 0.3, 0.5, 1.5, 2.5, 3e9 + 0.5, 2**51 + 0.5, 2**52 + 1, np.inf], dtype)
    x = np.concatenate([sizes, -sizes])
    assert np.asarray(getattr(accy, name)(accy.asarray(x))).tobytes() == getattr(np, name)(x).tobytes()


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_halves_round_to_nearest_even(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([every, every[:-1] / 2 + every[1:] / 2, every * np.float32(1.0007)])
        x = x[~(abs(x) < 2.0**-126)]
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(accy.asarray(x).astype(dtype).astype("float32"), expected)


def test_the_driver_does_not_rewrite_floats():
    def careless(x):
        rounding = (x + 1e7) - 1e7, (x * 1e30) * 1e-30, (x + 2) - (x + 2), (x + 2) / (x + 2)
        return *rounding, x * 0, x - x, x / x, x + 0.0, x != x, accy.maximum(x, 1), accy.where(x < 2, 2, x)

    x = np.float32([1.3, np.inf, np.nan, -0.0, -2, 1e20, 3e38])
    with np.errstate(all="ignore"), accy.default_device("reference"):
        expected = careless(accy.asarray(x))
    for found, wanted in zip(accy.jit(careless)(accy.asarray(x)), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
        numbers = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(wanted)[numbers])


def test_a_rounding_survives_a_variable():
    @k.define
    def rounded(out: k.Out, x: k.In):
        for i in k.parallel(x.shape[0]):
            held = k.local(1, x.dtype)
            held[0] = x[i] + 2.0**23
            out[i] = held[0] + -(2.0**23)

    x = np.float32([1.3, 7.8])
    np.testing.assert_array_equal(accy.launch(rounded, x, x), [1, 8])


def test_exact_quotients_and_roots_are_exact():
    n = np.arange(1, 4096, dtype=np.float32)
    for found in accy.jit(lambda square, n: (square / n, accy.sqrt(square)))(accy.asarray(n * n), n):
        np.testing.assert_array_equal(found, n)


def test_an_adapter_without_float64(webgpu, pretend):
    pretend(features=webgpu.adapter.features - {"shader-f64"})
    x = np.concatenate([rng.normal(size=99) * 10.0 ** rng.integers(-30, 45, 99), [0, 1e-60, np.inf, np.nan]])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(accy.jit(lambda x: x.astype("float32"))(x), x.astype(np.float32))
    assert accy.jit(lambda x, scale: x * scale)(accy.ones(()), 0.1) == np.float32(0.1)
    with pytest.raises(DTypeError, match="cannot compute in float64"):
        accy.jit(lambda x: x + x)(x)


def test_an_adapter_without_optional_atomics(webgpu, pretend):
    pretend(features=frozenset({"shader-int64"}))
    at = rng.integers(5, size=300)
    np.testing.assert_array_equal(accy.jit(lambda at: accy.zeros(5).at[at].add(1.0))(at), np.bincount(at))
    with pytest.raises(DTypeError, match="no atomics for int64"):
        accy.jit(lambda at: accy.zeros(5, "int64").at[at].add(at))(at)


@pytest.mark.parametrize("allowed", [True, False])
def test_parts_of_vectors_are_stored_only_where_that_is_safe(webgpu, pretend, allowed):
    pretend(stores_components=allowed)
    with k.Builder("tail", webgpu.target) as builder:
        x = k.parameter(dtypes.float32, (9,), writable=True)
        x[0] = x.vector(4, 4)
        x[8] = 1.0
    assert bool(re.search("read_write> .*vec4", emit(builder.kernel(), webgpu.adapter))) == allowed


@pytest.mark.parametrize(
    ("limit", "what"), [({"threads": 128}, "203 threads"), ({"shared_bytes": 512}, "816 bytes")]
)
def test_a_kernel_that_is_too_large(pretend, limit, what):
    x = accy.ones(203)
    pretend(**limit)
    with pytest.raises(KernelError, match=f"reversed_by_threads needs {what}"):
        accy.jit(lambda x: accy.launch(reversed_by_threads, x, x))(x)


@k.define
def uneven_subgroups(out: k.Out, x: k.In):
    t = k.threads(96)
    total = x[t]
    for _ in range(t // 32):
        total += k.shuffle(total, t + 1)
    while k.subgroup_reduce(total, "maximum") < 500:
        total *= 2
        out.atomic("add", (1, t), 1)
    out[0, t] = total


def test_shuffles_in_loops_that_subgroups_leave_apart():
    x = rng.integers(1, 9, (3, 32)).astype(np.int32)
    totals, doublings = x.copy(), np.zeros_like(x)
    for group, total in enumerate(totals):
        for _ in range(group):
            total += np.roll(total, -1)
        while total.max() < 500:
            total *= 2
            doublings[group] += 1
    found = accy.launch(uneven_subgroups, accy.spec("int32", (2, 96)), x.ravel())
    np.testing.assert_array_equal(found, [totals.ravel(), doublings.ravel()])
