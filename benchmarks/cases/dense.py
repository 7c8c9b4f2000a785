"""Single dense operations: elementwise work, rows and products."""

import math

import numpy as np

from benchmarks.case import case

ROWS = {"small": (64, 256), "large": (4096, 4096), "large_on_gpu": (16384, 4096)}
PRODUCT = {"small": (128, 128, 128), "large": (2048, 2048, 2048), "large_on_gpu": (8192, 8192, 8192)}
EPS = 1e-5


@case(small=(2**14,), large=(2**24,), large_on_gpu=(2**26,))
def elementwise_chain(lib, length):
    xp, prange = lib.xp, lib.prange

    def loop(x, y):
        out = np.empty_like(x)
        for i in prange(len(x)):
            out[i] = np.tanh(x[i] * y[i] + np.float32(1)) * np.exp(-x[i] * x[i]) + np.float32(0.5) * y[i]
        return out

    return lib.work(
        lib.normal(length),
        lib.normal(length),
        generic=lambda x, y: xp.tanh(x * y + 1) * xp.exp(-x * x) + 0.5 * y,
        numba=loop,
    )


@case(**ROWS)
def softmax(lib, rows, columns):
    return lib.work(
        lib.normal(rows, columns),
        generic=lambda x: lib.nn.softmax(x, axis=-1),
        numpy=lambda x: lib.special.softmax(x, axis=-1),
        torch=lambda x: x.softmax(-1),
    )


@case(**ROWS)
def softmax_by_hand(lib, rows, columns):
    xp = lib.xp
    largest = xp.amax if lib.family == "torch" else xp.max

    def generic(x):
        weights = xp.exp(x - largest(x, axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    return lib.work(lib.normal(rows, columns), generic=generic)


def normalize(xp, x, weight, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + EPS) * weight + bias


@case(**ROWS)
def layer_norm(lib, rows, columns):
    return lib.work(
        lib.normal(rows, columns),
        lib.normal(columns),
        lib.normal(columns),
        accy=lambda x, weight, bias: lib.nn.layer_norm(x, weight, bias),
        numpy=lambda x, weight, bias: normalize(lib.xp, x, weight, bias),
        torch=lambda x, weight, bias: lib.functional.layer_norm(x, (columns,), weight, bias),
        jax=lambda x, weight, bias: lib.nn.standardize(x, epsilon=EPS) * weight + bias,
    )


@case(**ROWS)
def layer_norm_by_hand(lib, rows, columns):
    prange = lib.prange

    def loops(x, weight, bias):
        out = np.empty_like(x)
        for i in prange(len(x)):
            total = squares = np.float32(0)
            for j in range(columns):
                total += x[i, j]
            mean = total / np.float32(columns)
            for j in range(columns):
                squares += (x[i, j] - mean) ** 2
            scale = np.float32(1 / math.sqrt(squares / columns + EPS))
            for j in range(columns):
                out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
        return out

    arrays = lib.normal(rows, columns), lib.normal(columns), lib.normal(columns)
    return lib.work(*arrays, generic=lambda *arrays: normalize(lib.xp, *arrays), numba=loops)


@case("product_bfloat16", dtype="bfloat16", **PRODUCT | {"large": (1024, 1024, 1024)})
@case(**PRODUCT)
def product(lib, m, k, n):
    if lib.family == "numpy" and lib.dtype.name == "bfloat16" and not lib.exact:
        return None
    return lib.work(lib.normal(m, k), lib.normal(k, n), generic=lambda a, b: a @ b, flops=2 * m * k * n)


@case(**PRODUCT | {"large": (2048, 768, 3072), "large_on_gpu": (8192, 2048, 8192)})
def product_bias_gelu(lib, m, k, n):
    def numpy(x, w, bias):
        y = x @ w + bias
        return 0.5 * y * (1 + lib.special.erf(y * math.sqrt(0.5)))

    return lib.work(
        lib.normal(m, k),
        lib.normal(k, n, scale=k**-0.5),
        lib.normal(n),
        generic=lambda x, w, bias: lib.nn.gelu(x @ w + bias, approximate=False),
        numpy=numpy,
        torch=lambda x, w, bias: lib.functional.gelu(lib.xp.addmm(bias, x, w)),
        flops=2 * m * k * n,
    )
