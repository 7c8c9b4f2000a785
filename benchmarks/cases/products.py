"""Products of the shapes that are not large on every side."""

import functools
import math

import numpy as np

from benchmarks.case import case
from benchmarks.cases import dense

# On a GPU every peer hands a plain product to cuBLAS, so two stand for them all.
plain = functools.partial(case, libraries_on_gpu=("accy", "torch", "jax"))


@plain("skinny_product", small=(2, 256, 256), large=(16, 4096, 4096), large_on_gpu=(16, 8192, 8192))
@plain("tall_product", small=(1000, 16, 8), large=(200_000, 64, 32), large_on_gpu=(2**21, 64, 32))
@plain(
    "tall_product_bfloat16",
    dtype="bfloat16",
    small=(1000, 16, 8),
    large=(200_000, 64, 32),
    large_on_gpu=(2**21, 64, 32),
)
@plain(
    "ragged_product_bfloat16",
    dtype="bfloat16",
    small=(37, 53, 41),
    large=(1000, 1784, 1320),
    large_on_gpu=(3000, 2000, 5000),
)
@plain("deep_product", small=(8, 2000, 8), large=(48, 200_000, 48), large_on_gpu=(64, 2**20, 64))
@plain("product_float64", dtype="float64", small=(96,) * 3, large=(1536,) * 3, large_on_gpu=(4096,) * 3)
@plain(small=(37, 53, 41), large=(1001, 1777, 1313), large_on_gpu=(4099, 3001, 5003))
def ragged_product(lib, m, k, n):
    return dense.product(lib, m, k, n)


@case(dtype="bfloat16", small=(128,) * 3, large=(2048, 768, 3072), large_on_gpu=(8192, 2048, 8192))
def product_bias_gelu_bfloat16(lib, m, k, n):
    return dense.product_bias_gelu(lib, m, k, n) if lib.family != "numpy" or lib.exact else None


@plain(small=(2, 256, 256), large=(16, 4096, 4096), large_on_gpu=(16, 8192, 8192))
def skinny_product_transposed(lib, m, k, n):
    return lib.work(lib.normal(m, k), lib.normal(n, k), generic=lambda x, w: x @ w.T, flops=2 * m * k * n)


@case(small=(128, 128), large=(4096, 4096), large_on_gpu=(16384, 8192))
def matrix_vector(lib, m, k):
    return lib.work(lib.normal(m, k), lib.normal(k), generic=lambda a, x: a @ x)


@case("small_products", small=(100, 16), large=(20_000, 16), large_on_gpu=(2**18, 16))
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


def _as_stored(lib, layout, m, k, n, batch=()):
    """A product whose operands are stored plainly (n) or transposed (t)."""
    if lib.family == "numpy" and lib.dtype.name == "bfloat16" and not lib.exact:
        return None
    a = lib.normal(*batch, *((m, k) if layout[0] == "n" else (k, m)))
    b = lib.normal(*batch, *((k, n) if layout[1] == "n" else (n, k)))

    def product(*operands):
        a, b = (x.mT if flag == "t" else x for x, flag in zip(operands, layout, strict=True))
        return a @ b

    return lib.work(a, b, generic=product, flops=2 * math.prod(batch) * m * k * n)


LAYER = {"small": (128, 96, 384), "large": (2048, 768, 3072), "large_on_gpu": (8192, 768, 3072)}


@plain("product_transposed_bfloat16", dtype="bfloat16", **LAYER)
@plain(**LAYER)
def product_transposed(lib, tokens, inputs, outputs):
    return _as_stored(lib, "nt", tokens, inputs, outputs)


@plain("weight_gradient_bfloat16", dtype="bfloat16", **LAYER)
@plain(**LAYER)
def weight_gradient(lib, tokens, inputs, outputs):
    return _as_stored(lib, "tn", inputs, tokens, outputs)


@plain(small=(4, 32, 16, 32), large=(24, 512, 64, 512), large_on_gpu=(96, 1024, 64, 1024))
def batched_product(lib, batch, m, k, n):
    return _as_stored(lib, "nn", m, k, n, (batch,))


@plain(small=(128,) * 3, large=(1024,) * 3, large_on_gpu=(8192,) * 3, tolerance=4e-3)
def product_tf32(lib, m, k, n):
    """It counts no FLOPs, which would be taken for the peak of float32."""

    def accy(a, b):
        with lib.xp.precision("tf32"):
            return a @ b

    if lib.family == "numpy" and not lib.exact:
        return None
    if lib.family == "torch":
        lib.xp.backends.cuda.matmul.allow_tf32 = True
    return lib.work(
        lib.normal(m, k),
        lib.normal(k, n),
        generic=lambda a, b: a @ b,
        accy=accy,
        jax=lambda a, b: lib.xp.matmul(a, b, precision="tensorfloat32"),
    )


@case(small=(128, 128), large=(4096, 4096), large_on_gpu=(16384, 8192))
def outer_product(lib, m, n):
    return lib.work(lib.normal(m), lib.normal(n), generic=lambda x, y: lib.xp.outer(x, y))


@case(small=(4096,), large=(2**24,), large_on_gpu=(2**27,), tolerance=1e-3)
def dot_product(lib, n):
    return lib.work(lib.normal(n), lib.normal(n), generic=lambda x, y: x @ y)
