"""Sparse products, factorisations and neighbour searches."""

import importlib
import math

import numpy as np

from benchmarks.case import Work, case

# Sparse products


def sparse_matrix(lib, rows, per_row, pattern):
    """Scattered columns in rows of like or of power-law lengths, or else a band. In SciPy's CSR."""
    from scipy import sparse

    rng, entries = lib.rng, rows * per_row
    if pattern == "banded":
        row = np.arange(entries) // per_row
        column = (row + np.resize(rng.choice(rows, per_row, replace=False), entries)) % rows
    else:
        skew = 4 if pattern == "power_law" else 1
        row = rng.permutation(rows)[(rows * rng.random(entries) ** skew).astype(np.int64)]
        column = rng.integers(rows, size=entries)
    places = row.astype(np.int32), column.astype(np.int32)
    matrix = sparse.csr_array((rng.standard_normal(entries, np.float32), places), (rows, rows))
    matrix.data /= np.sqrt(np.repeat(*[np.diff(matrix.indptr)] * 2), dtype=np.float32)
    return matrix


def sparse_product(lib, matrix, format, *width):
    """The peers have no ELL or SELL, and use CSR there."""
    x, prange = lib.normal(matrix.shape[1], *width), lib.prange
    reads, coo = 8 * matrix.nnz + x.nbytes, matrix.tocoo()
    if lib.family == "accy":
        a, product = (
            lib.xp.sparse.from_scipy(matrix, format=format, device=lib.device),
            lib.jit(lambda a, x: a @ x),
        )
        return Work(lambda: product(a, x), reads)
    data, indices, indptr = map(lib.array, (matrix.data, matrix.indices, matrix.indptr))

    def vector_loop(data, indices, indptr, x):
        out = np.empty_like(x)
        for i in prange(len(out)):
            total = np.float32(0)
            for j in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                total += data[j] * x[np.uint32(indices[j])]
            out[i] = total
        return out

    def matrix_loop(data, indices, indptr, x):
        out = np.zeros_like(x)
        for i in prange(len(out)):
            for j in range(indptr[i], indptr[i + 1]):
                value, row, total = data[j], x[indices[j]], out[i]
                for column in range(len(row)):
                    total[column] += value * row[column]
        return out

    if lib.family == "numba":
        loop = matrix_loop if width else vector_loop
        return None if format == "coo" else lib.work(data, indices, indptr, x, numba=loop)
    if lib.family == "numpy":
        sparse = importlib.import_module("scipy.sparse" if lib.device == "cpu" else "cupyx.scipy.sparse")
        a = sparse.csr_matrix((data, indices, indptr), matrix.shape)
        a = a.tocoo() if format == "coo" else a
    elif lib.family == "torch":
        a = lib.xp.sparse_csr_tensor(indptr, indices, data, matrix.shape)
        a = a.to_sparse_coo() if format == "coo" else a
    else:
        sparse, places = importlib.import_module("jax.experimental.sparse"), np.stack([coo.row, coo.col], 1)
        a = sparse.BCSR((data, indices, indptr), shape=matrix.shape)
        a = sparse.BCOO((data, lib.array(places)), shape=matrix.shape) if format == "coo" else a
    product = lib.jit(lambda a, x: a @ x)
    return Work(lambda: product(a, x), reads)


# torch.compile has no sparse tensors, and passes factorisations to the same library calls.
PEERS = {
    "libraries": ("accy", "numpy", "torch", "jax", "numba"),
    "libraries_on_gpu": ("accy", "numpy", "torch"),  # JAX calls the same CUDA libraries, and no faster.
}
SPARSE = {"small": (2000, 8), "large": (500_000, 16), "large_on_gpu": (2_000_000, 16), **PEERS}


def register_product(format, pattern):
    @case(f"{format}_{pattern}", **SPARSE)
    def times_vector(lib, rows, per_row):
        return sparse_product(lib, sparse_matrix(lib, rows, per_row, pattern), format)


for names in (
    "csr scattered",
    "csr banded",
    "csr power_law",
    "coo power_law",
    "ell banded",
    "sell power_law",
):
    register_product(*names.split())


@case(small=(2000, 8, 16), large=(100_000, 16, 64), large_on_gpu=(500_000, 16, 128), **PEERS)
def csr_times_matrix(lib, rows, per_row, width):
    return sparse_product(lib, sparse_matrix(lib, rows, per_row, "power_law"), "csr", width)


@case(**SPARSE | {"libraries_on_gpu": ("accy", "numpy", "torch", "jax")})
def segment_sum_by_offsets(lib, segments, each):
    lengths, prange, xp = lib.rng.poisson(each - 1, segments) + 1, lib.prange, lib.xp
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    x, at = lib.normal(int(offsets[-1])), lib.array(offsets)

    def loop(x, offsets):
        out = np.empty(segments, x.dtype)
        for i in prange(segments):
            total = np.float32(0)
            for j in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
                total += x[j]
            out[i] = total
        return out

    if lib.family == "jax":
        ids = lib.array(np.repeat(np.arange(segments, dtype=np.int32), lengths))
        return lib.work(x, ids, jax=lambda x, ids: lib.jax.ops.segment_sum(x, ids, segments, True))
    return lib.work(
        x,
        at,
        accy=lambda x, at: xp.segment_sum(x, offsets=at),
        torch=lambda x, at: xp.segment_reduce(x, "sum", offsets=at, unsafe=True),
        numba=loop,
        numpy=lambda x, at: xp.add.reduceat(x, at[:-1]),
    )


# Factorisations

BATCH = {"small": (1000, 3), "large": (100_000, 8), "large_on_gpu": (1_000_000, 8), **PEERS}
MIDDLING = {"small": (100, 12), "large": (5000, 32), "large_on_gpu": (30_000, 32), **PEERS}
ONE = {"small": (1, 100), "large": (1, 1024), "large_on_gpu": (1, 2048), **PEERS}


def general(lib, batch, n):
    """Well conditioned, with rows out of order, and determinants near 1."""
    a = lib.rng.standard_normal((batch, n, n), np.float32) / (4 * math.sqrt(n)) + np.eye(n, dtype=np.float32)
    return np.take_along_axis(a, lib.rng.random((batch, n, 1)).argsort(1), 1)


@case("large_cholesky", **ONE)
@case("middling_cholesky", **MIDDLING)
@case(**BATCH)
def cholesky(lib, batch, n):
    a, prange, xp = general(lib, batch, n), lib.prange, lib.xp

    def loops(a):
        out = np.zeros_like(a)
        for item in prange(batch):
            for j in range(n):
                for i in range(j, n):
                    total = a[item, i, j]
                    for earlier in range(j):
                        total -= out[item, i, earlier] * out[item, j, earlier]
                    out[item, i, j] = np.sqrt(total) if i == j else total / out[item, j, j]
        return out

    return lib.work(
        lib.array(a @ a.mT),
        generic=lambda a: xp.linalg.cholesky(a),
        torch=lambda a: xp.linalg.cholesky_ex(a)[0],
        jax=lambda a: xp.linalg.cholesky(a, symmetrize_input=False),
        numba=loops,
    )


@case("large_solve", **ONE)
@case("middling_solve", **MIDDLING)
@case(**BATCH)
def solve(lib, batch, n):
    prange, xp = lib.prange, lib.xp

    def loops(matrices, sides):
        out = np.empty_like(sides)
        for item in prange(batch):
            a, x = np.empty((n, n + 1), out.dtype), out[item]  # Numba hoists this out of the loop.
            for i in range(n):
                for j in range(n):
                    a[i, j] = matrices[item, i, j]
                a[i, n] = sides[item, i, 0]
            for step in range(n):
                chosen = step
                for i in range(step + 1, n):
                    chosen = i if abs(a[i, step]) > abs(a[chosen, step]) else chosen
                for j in range(step, n + 1):
                    a[step, j], a[chosen, j] = a[chosen, j], a[step, j]
                for i in range(step + 1, n):
                    factor = a[i, step] / a[step, step]
                    for j in range(step + 1, n + 1):
                        a[i, j] -= factor * a[step, j]
            for i in range(n - 1, -1, -1):
                total = a[i, n]
                for j in range(i + 1, n):
                    total -= a[i, j] * x[j, 0]
                x[i, 0] = total / a[i, i]
        return out

    return lib.work(
        lib.array(general(lib, batch, n)),
        lib.normal(batch, n, 1),
        generic=lambda a, b: xp.linalg.solve(a, b),
        torch=lambda a, b: xp.linalg.solve_ex(a, b)[0],
        numba=loops,
    )


@case("large_inverse", **ONE)
@case(**BATCH)
def inverse(lib, batch, n):
    linalg = lib.xp.linalg
    return lib.work(
        lib.array(general(lib, batch, n)), generic=linalg.inv, torch=lambda a: linalg.inv_ex(a)[0]
    )


@case(**BATCH)
def determinant(lib, batch, n):
    return lib.work(lib.array(general(lib, batch, n)), generic=lib.xp.linalg.det)


@case("large_triangular_solve", **ONE)
@case(**BATCH)
def triangular_solve(lib, batch, n):
    a = general(lib, batch, n)
    module = {
        "numpy": "scipy.linalg" if lib.device == "cpu" else "cupyx.scipy.linalg",
        "jax": "jax.scipy.linalg",
    }
    linalg = importlib.import_module(module[lib.family]) if lib.family in module else lib.xp.linalg
    return lib.work(
        lib.array(np.linalg.cholesky(a @ a.mT)),
        lib.normal(batch, n, 1),
        generic=lambda a, b: linalg.solve_triangular(a, b, lower=True),
        torch=lambda a, b: linalg.solve_triangular(a, b, upper=False),
    )


# Neighbours. PyTorch and JAX have no search but brute force.

NEIGHBOURS, MOST = 20, 48
SEARCH = {
    "small": (2000,),
    "large": (1_000_000,),
    "large_on_gpu": (4_000_000,),
    "libraries": ("accy", "numpy", "numba"),
    "libraries_on_gpu": ("accy",),  # CuPy's tree takes memory for every pair. SciPy still gives the answer.
}


def scattered_points(lib, count):
    """With NEIGHBOURS within a radius of 1. They lie on a lattice, so no rounding decides who is near."""
    side = math.ceil((count * 4 / 3 * math.pi / NEIGHBOURS) ** (1 / 3) * 256)
    return lib.array(lib.rng.integers(side, size=(count, 3)) / 256), side / 256


def tree_of(lib, points, **options):
    return importlib.import_module("scipy.spatial").KDTree(
        lib.download(points), balanced_tree=False, **options
    )


def cell_list(lib, most):
    """Numba's search: a dense grid over the points, which a counting sort orders by cell."""
    prange = lib.prange

    def search(points):
        count, side = len(points), int(points.max()) + 3
        cells, starts = np.empty(count, np.int32), np.zeros(side**3 + 1, np.int32)
        for i in prange(count):
            cells[i] = ((int(points[i, 2]) + 1) * side + int(points[i, 1]) + 1) * side + int(points[i, 0]) + 1
        for i in range(count):
            starts[cells[i]] += 1
        starts, order = np.cumsum(starts), np.empty(count, np.int32)
        for i in range(count):
            starts[cells[i]] -= 1
            order[starts[cells[i]]] = i
        x, y, z = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
        for i in prange(count):
            x[i], y[i], z[i] = points[order[i], 0], points[order[i], 1], points[order[i], 2]
        counts, lists = np.empty(count, np.int32), np.empty((count, most), np.int32)
        for i in prange(count):
            own, total = order[i], 0
            for run in range(9):
                middle = cells[own] + ((run // 3 - 1) * side + run % 3 - 1) * side
                for j in range(np.uint64(starts[middle - 1]), np.uint64(starts[middle + 2])):
                    near = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2 <= 1
                    if most:
                        lists[own, min(total, most - 1)] = order[j]
                        near &= order[j] != own
                    total += near
            counts[own] = total if most else total - 1
            for slot in range(1, most and total):
                found, place = lists[own, slot], slot
                while place and lists[own, place - 1] > found:
                    lists[own, place] = lists[own, place - 1]
                    place -= 1
                lists[own, place] = found
            for slot in range(total, most):
                lists[own, slot] = own
        return lists, counts

    return lib.jit(search)


def counted(lib, points, box):
    if lib.family == "numba":
        search = cell_list(lib, 0)
        return None if box else Work(lambda: search(points)[1])

    def by_tree(points):
        tree = tree_of(lib, points, boxsize=box)
        return tree.query_ball_point(tree.data, 1.0, return_length=True, workers=-1) - 1

    return lib.work(
        points, accy=lambda points: lib.xp.spatial.neighbor_count(points, 1.0, box=box), numpy=by_tree
    )


@case(**SEARCH)
def neighbor_count(lib, count):
    return counted(lib, scattered_points(lib, count)[0], None)


@case(**SEARCH)
def periodic_neighbor_count(lib, count):
    return counted(lib, *scattered_points(lib, count))


@case(**SEARCH | {"large": (300_000,)})
def neighbor_lists(lib, count):
    (points, _), xp = scattered_points(lib, count), lib.xp
    if lib.family == "numba":
        search = cell_list(lib, MOST)
        return Work(lambda: search(points))

    def by_tree(points):
        tree, own = tree_of(lib, points), np.arange(count)[:, None]
        _, found = tree.query(tree.data, MOST + 1, distance_upper_bound=1 + 1e-6, workers=-1)
        found = np.sort(np.where(found == own, count, found))[:, :MOST]
        return np.where(found < count, found, own), (found < count).sum(1)

    return lib.work(points, accy=lambda points: xp.spatial.neighbors(points, 1.0, MOST), numpy=by_tree)
