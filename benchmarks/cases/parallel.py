"""Data-parallel operations: prefix sums, sorts, filters, histograms and scatters."""

import numpy as np

from benchmarks.case import case

VECTOR = {"small": (2**12,), "large": (2**22,), "large_on_gpu": (2**26,)}
ROWS = {"small": (32, 100), "large": (4096, 1000), "large_on_gpu": (2**16, 1000)}
SPAN = (-4.0, 4.0)

# Numba's loops cut their input into this many parts, which its threads share.
PARTS = 16


@case(**VECTOR)
def prefix_sum(lib, length):
    prange = lib.prange

    def loops(x):
        out, totals = np.empty_like(x), np.zeros(PARTS + 1, x.dtype)
        for part in prange(PARTS):
            for i in range(part * length // PARTS, (part + 1) * length // PARTS):
                totals[part + 1] += x[i]
        totals = np.cumsum(totals)
        for part in prange(PARTS):
            total = totals[part]
            for i in range(part * length // PARTS, (part + 1) * length // PARTS):
                total += x[i]
                out[i] = total
        return out

    whole_numbers = lib.array(
        lib.rng.integers(-3, 4, length).astype(float)
    )  # Their sums are exact in any order.
    return lib.work(whole_numbers, generic=lambda x: lib.xp.cumsum(x, 0), numba=loops)


@case("sort_rows", **ROWS)
@case(**VECTOR)
def sort(lib, *shape):
    return lib.work(lib.normal(*shape), generic=lambda x: lib.xp.sort(x), torch=lambda x: x.sort().values)


@case("argsort_rows", **ROWS)
@case(**VECTOR)
def argsort(lib, *shape):
    """With no ties, peers can take their quickest sort, stable or not."""
    distinct = lib.rng.permutation(np.prod(shape)).astype(np.int32).reshape(shape)
    return lib.work(lib.array(distinct), generic=lambda x: lib.xp.argsort(x))


@case("top_k_rows", small=(8, 1000, 4), large=(128, 50257, 50), large_on_gpu=(1024, 50257, 50))
@case(small=(1, 2**12, 10), large=(1, 2**22, 100), large_on_gpu=(1, 2**26, 100))
def top_k(lib, rows, length, count):
    xp = lib.xp
    return lib.work(
        lib.normal(rows, length),
        accy=lambda x: xp.top_k(x, count)[0],
        numpy=lambda x: xp.sort(xp.partition(x, length - count)[:, -count:])[:, ::-1].copy(),
        torch=lambda x: x.topk(count).values,
        jax=lambda x: lib.jax.lax.top_k(x, count)[0],
    )


@case(**VECTOR)
def filter_positive(lib, length):
    """accy and JAX compile for fixed shapes, and so are told how many elements pass."""
    xp, prange, x = lib.xp, lib.prange, lib.normal(length)
    kept = int((x > 0).sum())

    def loops(x):
        ends = np.zeros(PARTS + 1, np.int64)
        for part in prange(PARTS):
            count = 0
            for i in range(part * length // PARTS, (part + 1) * length // PARTS):
                count += x[i] > 0
            ends[part + 1] = count
        ends = np.cumsum(ends)
        out = np.empty(ends[-1], x.dtype)
        for part in prange(PARTS):
            i, place = part * length // PARTS, ends[part]
            while place < ends[part + 1]:
                out[place] = x[i]
                i, place = i + 1, place + (x[i] > 0)
        return out

    return lib.work(
        x,
        generic=lambda x: x[x > 0],
        accy=lambda x: xp.compact(x, x > 0, size=kept)[0],
        jax=lambda x: xp.compress(x > 0, x, size=kept),
        numba=loops,
    )


@case("histogram_wide", small=(2**12, 2**12), large=(2**22, 2**18), large_on_gpu=(2**26, 2**18))
@case(small=(2**12, 16), large=(2**22, 256), large_on_gpu=(2**26, 256))
def histogram(lib, length, bins):
    """Values lie mid-bin, since only NumPy and accy take care over the edges."""
    xp, prange, (low, high) = lib.xp, lib.prange, SPAN
    scale = bins / (high - low)

    def loops(x):
        counts = np.zeros((PARTS, bins), np.int64)
        for part in prange(PARTS):
            for i in range(part * length // PARTS, (part + 1) * length // PARTS):
                if low <= x[i] <= high:
                    counts[part, min(int((x[i] - low) * scale), bins - 1)] += 1
        return counts.sum(axis=0)

    places = np.floor((lib.rng.standard_normal(length) - low) * scale) + lib.rng.uniform(0.1, 0.9, length)
    return lib.work(
        lib.array(low + places / scale),
        generic=lambda x: xp.histogram(x, bins, SPAN)[0],
        torch=lambda x: x.histc(bins, *SPAN),
        numba=loops,
    )


def scatter_add(lib, ids, rows, *row):
    xp, prange, count = lib.xp, lib.prange, len(ids)
    parts = max(1, min(PARTS, count // (4 * rows)))

    def numpy(ids, updates):
        table = xp.zeros((rows, *row), updates.dtype)
        xp.add.at(table, ids, updates)
        return table

    def loops(ids, updates):
        tables = np.zeros((parts, rows, updates.size // count), updates.dtype)
        flat = updates.reshape(count, -1)
        for part in prange(parts):
            for i in range(part * count // parts, (part + 1) * count // parts):
                for j in range(width):
                    tables[part, ids[i], j] += flat[i, j]
        return (tables[0] if parts == 1 else tables.sum(axis=0)).reshape(shape)

    width, shape = int(np.prod(row)), (rows, *row)
    return lib.work(
        lib.array(ids),
        lib.array(lib.rng.integers(-3, 4, (count, *row)).astype(float)),
        accy=lambda ids, updates: xp.segment_sum(updates, ids, num_segments=rows),
        numpy=numpy,
        torch=lambda ids, updates: updates.new_zeros(shape).index_add_(0, ids, updates),
        jax=lambda ids, updates: lib.jax.ops.segment_sum(updates, ids, rows),
        numba=loops,
    )


@case("segment_sum_rows", small=(256, 32, 16), large=(2**16, 4096, 64), large_on_gpu=(2**20, 2**16, 64))
@case("segment_sum_wide", small=(2**12, 2**12), large=(2**22, 2**21), large_on_gpu=(2**26, 2**22))
@case(small=(2**12, 64), large=(2**22, 1000), large_on_gpu=(2**26, 1000))
def segment_sum(lib, count, rows, *row):
    return scatter_add(lib, lib.rng.integers(rows, size=count), rows, *row)


@case(small=(2**12, 2**10), large=(2**22, 2**16), large_on_gpu=(2**24, 2**16))
def segment_sum_equal_ids(lib, count, rows):
    return scatter_add(lib, np.full(count, rows // 2), rows)
