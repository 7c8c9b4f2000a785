"""Cross-correlation with a small array of weights."""

from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.library.family import Family, Problem, Query
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class Stencil(Query):
    """`accy.stencil` on `batch` arrays of the shape `lengths`, with weights of the shape `taps`."""

    dtype: DType
    batch: Extent
    lengths: Shape
    taps: Shape
    mode: str = "zero"

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.batch, *self.lengths)), Type(self.dtype, self.taps)

    @property
    def results(self) -> tuple[Type, ...]:
        valid = (
            extents.maximum(length - n + 1, 0) for length, n in zip(self.lengths, self.taps, strict=True)
        )
        return (Type(self.dtype, (self.batch, *(valid if self.mode == "valid" else self.lengths))),)

    @property
    def is_valid(self) -> bool:
        return 1 <= len(self.taps) == len(self.lengths) <= 3 and self.mode in (
            "zero",
            "edge",
            "wrap",
            "valid",
        )


def _pose(node: Node, x: Node, weights: Node, *, mode: str, **_: Any) -> Problem:
    first = x.ndim - weights.ndim
    return Problem(
        Stencil(x.dtype, extents.size(x.shape[:first]), x.shape[first:], weights.shape, mode), [x, weights]
    )


FAMILY = Family("stencil", Stencil, {"stencil": _pose})
