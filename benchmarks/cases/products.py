"""Products of the shapes that are not large on every side."""

import numpy as np

from benchmarks.case import case
from benchmarks.cases import dense


@case("skinny_product", small=(2, 256, 256), large=(16, 4096, 4096), large_on_gpu=(16, 8192, 8192))
@case("tall_product", small=(1000, 16, 8), large=(200_000, 64, 32), large_on_gpu=(2**21, 64, 32))
@case("deep_product", small=(8, 2000, 8), large=(48, 200_000, 48), large_on_gpu=(64, 2**20, 64))
@case("product_float64", dtype="float64", small=(96,) * 3, large=(1536,) * 3, large_on_gpu=(4096,) * 3)
@case(small=(37, 53, 41), large=(1001, 1777, 1313), large_on_gpu=(4099, 3001, 5003))
def ragged_product(lib, m, k, n):
    return dense.product(lib, m, k, n)


@case(dtype="bfloat16", small=(128,) * 3, large=(2048, 768, 3072), large_on_gpu=(8192, 2048, 8192))
def product_bias_gelu_bfloat16(lib, m, k, n):
    return dense.product_bias_gelu(lib, m, k, n) if lib.family != "numpy" or lib.exact else None


@case(small=(2, 256, 256), large=(16, 4096, 4096), large_on_gpu=(16, 8192, 8192))
def skinny_product_transposed(lib, m, k, n):
    return lib.work(lib.normal(m, k), lib.normal(n, k), generic=lambda x, w: x @ w.T, flops=2 * m * k * n)


@case(small=(128, 128), large=(4096, 4096), large_on_gpu=(16384, 8192))
def matrix_vector(lib, m, k):
    return lib.work(lib.normal(m, k), lib.normal(k), generic=lambda a, x: a @ x)


@case(small=(1000, 3), large=(200_000, 4), large_on_gpu=(2**22, 4))
def tiny_products(lib, batch, side):
    prange = lib.prange

    def loops(a, b):
        out = np.empty_like(a)
        for item in prange(len(a)):
            for i in range(side):
                for j in range(side):
                    total = np.float32(0)
                    for step in range(side):
                        total += a[item, i, step] * b[item, step, j]
                    out[item, i, j] = total
        return out

    arrays = lib.normal(batch, side, side), lib.normal(batch, side, side)
    return lib.work(*arrays, generic=lambda a, b: a @ b, numba=loops)
