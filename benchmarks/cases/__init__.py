"""The cases. A module is a group: importing it registers its cases."""

from benchmarks.case import CASES
from benchmarks.cases import attention, decoding, dense, dynamic, eager, kernels, limits, training

__all__ = [
    "CASES",
    "USUAL_GROUPS",
    "attention",
    "decoding",
    "dense",
    "dynamic",
    "eager",
    "kernels",
    "limits",
    "training",
]

USUAL_GROUPS = ["dense", "attention", "training", "decoding"]
