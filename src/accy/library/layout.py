"""Transposes. To the fuser they are index arithmetic, and it tiles those that have to move data."""

from dataclasses import dataclass

from accy.base.dtypes import DType
from accy.base.extents import Shape
from accy.library.family import Family, Problem, Query
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes


@dataclass(frozen=True)
class Layout(Query):
    """A copy of an array of `shape`, with its axes in the order `axes`."""

    dtype: DType
    shape: Shape
    axes: Axes

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, self.shape),)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, tuple(self.shape[axis] for axis in self.axes)),)

    @property
    def is_valid(self) -> bool:
        return sorted(self.axes) == list(range(len(self.shape)))


def _pose(node: Node, x: Node, *, axes: Axes) -> Problem:
    return Problem(Layout(x.dtype, x.shape, axes), [x])


FAMILY = Family("layout", Layout, {"transpose": _pose})
