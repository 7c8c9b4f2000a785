"""Data-parallel operations: prefix sums, sorts, filters, histograms and scatters."""

import numpy as np

from benchmarks.case import case

VECTOR = {"small": (2**12,), "large": (2**22,), "large_on_gpu": (2**26,)}
ROWS = {"small": (32, 100), "large": (4096, 1000), "large_on_gpu": (2**16, 1000)}
SPAN = (-4.0, 4.0)

# Numba's loops cut their input into this many parts, which its threads share.
PARTS = 16


def whole_numbers(lib, *shape):
    """Floats whose sums are exact in any order."""
    return lib.array(lib.rng.integers(-3, 4, shape).astype(float))


def tables_for(count, rows):
    """How many of Numba's parts it pays to give a table of their own."""
    return max(1, min(PARTS, count // (4 * rows)))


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

    return lib.work(whole_numbers(lib, length), generic=lambda x: lib.xp.cumsum(x, 0), numba=loops)


@case("prefix_sum_short_rows", small=(256, 17), large=(2**18, 17), large_on_gpu=(2**21, 17))
@case(**ROWS)
def prefix_sum_rows(lib, rows, length):
    prange = lib.prange

    def loops(x):
        out = np.empty_like(x)
        for row in prange(rows):
            total = x.dtype.type(0)
            for i in range(length):
                total += x[row, i]
                out[row, i] = total
        return out

    return lib.work(whole_numbers(lib, rows, length), generic=lambda x: lib.xp.cumsum(x, 1), numba=loops)


@case(small=(32, 100), large=(1024, 4096), large_on_gpu=(8192, 8192))
def prefix_sum_columns(lib, length, columns):
    prange, parts = lib.prange, max(1, min(PARTS, columns // 256))

    def loops(x):
        out = np.empty_like(x)
        for part in prange(parts):
            first, stop = part * columns // parts, (part + 1) * columns // parts
            out[0, first:stop] = x[0, first:stop]
            for i in range(1, length):
                above, row, totals = out[i - 1, first:stop], x[i, first:stop], out[i, first:stop]
                for j in range(stop - first):
                    totals[j] = above[j] + row[j]
        return out

    return lib.work(whole_numbers(lib, length, columns), generic=lambda x: lib.xp.cumsum(x, 0), numba=loops)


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
    scale, parts = bins / (high - low), tables_for(length, bins)

    def loops(x):
        counts = np.zeros((parts, bins), np.int64)
        for part in prange(parts):
            for i in range(part * length // parts, (part + 1) * length // parts):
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


@case(small=(2**12, 64), large=(2**22, 1000), large_on_gpu=(2**26, 1000))
def bincount(lib, count, bins):
    xp, prange, parts = lib.xp, lib.prange, tables_for(count, bins)

    def loops(ids):
        counts = np.zeros((parts, bins), np.int64)
        for part in prange(parts):
            for i in range(part * count // parts, (part + 1) * count // parts):
                counts[part, ids[i]] += 1
        return counts.sum(axis=0)

    return lib.work(
        lib.integers(bins, count),
        generic=lambda ids: xp.bincount(ids, minlength=bins),
        accy=lambda ids: xp.bincount(ids, length=bins),
        jax=lambda ids: xp.bincount(ids, length=bins),
        numba=loops,
    )


def sums_by_id(lib, ids, rows, *row):
    xp, prange, count = lib.xp, lib.prange, len(ids)
    parts = tables_for(count, rows)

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
        whole_numbers(lib, count, *row),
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
    return sums_by_id(lib, lib.rng.integers(rows, size=count), rows, *row)


@case(small=(2**12, 2**10), large=(2**22, 2**16), large_on_gpu=(2**24, 2**16))
def segment_sum_equal_ids(lib, count, rows):
    return sums_by_id(lib, np.full(count, rows // 2), rows)


@case(small=(2**12, 2**10), large=(2**22, 2**18), large_on_gpu=(2**24, 2**20))
def segment_sum_power_law(lib, count, rows):
    return sums_by_id(lib, lib.rng.permutation(rows)[lib.rng.zipf(1.2, count) % rows], rows)


TABLE = {"small": (256, 512, 16), "large": (2**16, 2**15, 64), "large_on_gpu": (2**20, 2**18, 64)}


@case(**TABLE)
def scatter_add(lib, count, rows, width):
    """The table is not the caller's to change, so each library gives a new one."""

    def numpy(table, ids, updates):
        table = table.copy()
        lib.xp.add.at(table, ids, updates)
        return table

    def loops(table, ids, updates):
        table = table.copy()
        for i in range(count):
            for j in range(width):
                table[ids[i], j] += updates[i, j]
        return table

    return lib.work(
        whole_numbers(lib, rows, width),
        lib.integers(rows, count),
        whole_numbers(lib, count, width),
        generic=lambda table, ids, updates: table.at[ids].add(updates),
        numpy=numpy,
        torch=lambda table, ids, updates: table.index_add(0, ids, updates),
        numba=loops,
    )


@case(**VECTOR)
def scatter(lib, length):
    """Only accy says which update wins at a repeated index, so none repeats."""
    prange, unique = lib.prange, {"unique_indices": True}

    def numpy(ids, x):
        out = lib.xp.zeros_like(x)
        out[ids] = x
        return out

    def loops(ids, x):
        out = np.zeros_like(x)
        for i in prange(length):
            out[ids[i]] = x[i]
        return out

    return lib.work(
        lib.array(lib.rng.permutation(length)),
        lib.normal(length),
        generic=lambda ids, x: lib.xp.zeros_like(x).at[ids].set(x, **unique),
        numpy=numpy,
        torch=lambda ids, x: lib.xp.zeros_like(x).scatter_(0, ids, x),
        numba=loops,
    )


@case("gather_rows", **TABLE)
@case(small=(2**12, 2**10), large=(2**22, 2**20), large_on_gpu=(2**26, 2**22))
def gather(lib, count, rows, *row):
    prange, width, shape = lib.prange, int(np.prod(row)), (count, *row)

    def loops(table, ids):
        out, flat = np.empty((count, width), table.dtype), table.reshape(rows, width)
        for i in prange(count):
            for j in range(width):
                out[i, j] = flat[ids[i], j]
        return out.reshape(shape)

    return lib.work(
        lib.normal(rows, *row),
        lib.integers(rows, count),
        generic=lambda table, ids: table[ids],
        numpy=lambda table, ids: table.take(ids, 0),
        torch=lambda table, ids: table.index_select(0, ids),
        numba=loops,
    )
