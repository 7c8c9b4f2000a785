"""The cases. A module is a group: importing it registers its cases."""

from benchmarks.case import CASES
from benchmarks.cases import dense, limits

__all__ = ["CASES", "USUAL_GROUPS", "dense", "limits"]

USUAL_GROUPS = ["dense"]
