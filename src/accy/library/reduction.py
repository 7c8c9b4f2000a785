"""Reductions over neighbouring axes. The fuser builds their kernels."""

from dataclasses import dataclass

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, combines
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes


@dataclass(frozen=True)
class Reduction(Query):
    """Combines along the middle axis of an array of shape `(outer, length, inner)`."""

    combine: str
    dtype: DType
    outer: Extent
    length: Extent
    inner: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.outer, self.length, self.inner)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.outer, self.inner)),)

    @property
    def is_valid(self) -> bool:
        return combines(self.combine, self.dtype)


def _pose(node: Node, x: Node, *, combine: str, axes: Axes) -> Problem | None:
    first, end = axes[0], axes[-1] + 1
    if len(axes) != end - first:
        return None
    lengths = map(extents.size, (x.shape[:first], x.shape[first:end], x.shape[end:]))
    return Problem(Reduction(combine, x.dtype, *lengths), [x])


FAMILY = Family("reduction", Reduction, {"reduce": _pose})
