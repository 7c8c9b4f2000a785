"""The kernels of docs/kernel-tutorial.md, beside hand-written parallel Numba and Triton."""

import importlib

import numpy as np

from benchmarks import tutorial
from benchmarks.case import case

PEERS = {"libraries": ("accy", "numba"), "libraries_on_gpu": ("accy", "triton")}
VECTOR = {"small": (2**14,), "large": (2**24,), "large_on_gpu": (2**27,), **PEERS}
MATRIX = {"small": (128, 256), "large": (4096, 4096), "large_on_gpu": (16384, 4096), **PEERS}
BINS = 256
SIDE = 32


def written(lib, name):
    """The function of this name, if the library is accy or Triton."""
    if lib.family == "triton":
        return getattr(importlib.import_module("benchmarks.triton_kernels"), name)
    return tutorial.kernels()[name] if lib.family == "accy" else None


def output(lib, *shape):
    """Numba is given its result's array, so that it is not timed on page faults. The others pool memory."""
    return [np.zeros(shape, lib.dtype)] if lib.family == "numba" else []


@case(**VECTOR)
def kernel_axpy(lib, length):
    prange, own = lib.prange, written(lib, "axpy")

    def loop(x, y, out):
        for i in prange(len(x)):
            out[i] = np.float32(2.5) * x[i] + y[i]
        return out

    x, y = lib.normal(length), lib.normal(length)
    ways = {"generic": lambda x, y: own(2.5, x, y), "numpy": lambda x, y: 2.5 * x + y, "numba": loop}
    return lib.work(x, y, *output(lib, length), **ways)


@case(**MATRIX)
def kernel_transpose(lib, rows, columns):
    prange = lib.prange

    def loop(x, out):  # Unsigned indices need no test for wraparound.
        m, n = x.shape
        for strip in prange((n + SIDE - 1) // SIDE):
            for top in range(0, m, SIDE):
                for j in range(strip * SIDE, min(strip * SIDE + SIDE, n)):
                    for i in range(top, min(top + SIDE, m)):
                        out[np.uint64(j), np.uint64(i)] = x[np.uint64(i), np.uint64(j)]
        return out

    return lib.work(
        lib.normal(rows, columns),
        *output(lib, columns, rows),
        generic=written(lib, "transpose"),
        numpy=lambda x: x.T,
        numba=loop,
    )


@case(**MATRIX)
def kernel_softmax(lib, rows, columns):
    prange = lib.prange

    def loop(x, out):
        for i in prange(x.shape[0]):
            peak, total = x[i, 0], np.float32(0)
            for j in range(x.shape[1]):
                peak = max(peak, x[i, j])
            for j in range(x.shape[1]):
                out[i, j] = np.exp(x[i, j] - peak)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] *= np.float32(1) / total
        return out

    return lib.work(
        lib.normal(rows, columns),
        *output(lib, rows, columns),
        generic=written(lib, "softmax"),
        numpy=lambda x: lib.special.softmax(x, axis=-1),
        numba=loop,
    )


@case(**VECTOR)
def kernel_histogram(lib, length):
    prange, own = lib.prange, written(lib, "histogram")
    parts = lib.numba.get_num_threads() if lib.family == "numba" else 1

    def loop(x):
        counts = np.empty((parts, BINS), np.int32)  # np.zeros would be a parallel region of its own.
        for part in prange(parts):
            row = counts[part]
            row[:] = 0
            for value in x[len(x) * part // parts : len(x) * (part + 1) // parts]:
                row[np.uint32(value)] += 1
        for part in range(1, parts):
            for value in range(BINS):
                counts[0, value] += counts[part, value]
        return counts[0]

    return lib.work(
        lib.array(lib.rng.integers(BINS, size=length, dtype=np.int32)),
        generic=lambda x: own(x, BINS),
        numpy=lambda x: lib.xp.bincount(x, minlength=BINS),
        numba=loop,
    )
