"""The cases. A module is a group: importing it registers its cases."""

from benchmarks.case import CASES
from benchmarks.cases import (
    attention,
    convolution,
    decoding,
    dense,
    draws,
    dynamic,
    eager,
    images,
    kernels,
    limits,
    more_programs,
    parallel,
    products,
    programs,
    science,
    training,
)

__all__ = [
    "CASES",
    "USUAL_GROUPS",
    "attention",
    "convolution",
    "decoding",
    "dense",
    "draws",
    "dynamic",
    "eager",
    "images",
    "kernels",
    "limits",
    "more_programs",
    "parallel",
    "products",
    "programs",
    "science",
    "training",
]

USUAL_GROUPS = [
    "dense",
    "products",
    "convolution",
    "attention",
    "parallel",
    "draws",
    "images",
    "science",
    "training",
    "decoding",
    "programs",
    "more_programs",
]
