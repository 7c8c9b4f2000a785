"""The WebGPU backend, with accy's own backend for the same hardware as its peer."""

import dataclasses

from benchmarks.case import CASES
from benchmarks.cases import dense, rows

ORIGINALS = (
    dense.elementwise_chain,
    dense.softmax,
    dense.layer_norm,
    dense.product,
    rows.axpy,
    rows.residual_rms_norm,
    rows.bias_gelu_bfloat16,
    rows.sum_columns,
    rows.transpose,
)


def register(original):
    def make(lib, *lengths):
        return original(lib, *lengths)

    CASES[f"webgpu_{original.__name__}"] = dataclasses.replace(
        CASES[original.__name__], make=make, libraries=("accy.webgpu", "accy"), libraries_on_gpu=None
    )


for original in ORIGINALS:
    register(original)
