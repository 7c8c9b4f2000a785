"""The cases. A module is a group: importing it registers its cases."""

from benchmarks.case import CASES
from benchmarks.cases import (
    attention,
    convolution,
    decoding,
    dense,
    dynamic,
    eager,
    kernels,
    limits,
    parallel,
    products,
    training,
)

__all__ = [
    "CASES",
    "USUAL_GROUPS",
    "attention",
    "convolution",
    "decoding",
    "dense",
    "dynamic",
    "eager",
    "kernels",
    "limits",
    "parallel",
    "products",
    "training",
]

USUAL_GROUPS = ["dense", "products", "convolution", "attention", "parallel", "training", "decoding"]
