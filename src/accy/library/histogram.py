"""Histograms."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class Histogram(Query):
    """From values, `bins + 1` ascending edges and a weight for each value, the total weight in each bin.

    The last bin includes its right edge. `even` says that the edges are equally far apart, but for rounding.
    """

    dtype: DType
    count: Extent
    bins: Extent
    weight_dtype: DType = dtypes.int64
    even: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        return (
            Type(self.dtype, (self.count,)),
            Type(self.dtype, (self.bins + 1,)),
            Type(self.weight_dtype, (self.count,)),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.weight_dtype, (self.bins,)),)


def _pose(node: Node, x: Node, edges: Node, weights: Node, *, even: bool, **_: Any) -> Problem:
    return Problem(
        Histogram(x.dtype, x.shape[0], edges.shape[0] - 1, weights.dtype, even), [x, edges, weights]
    )


FAMILY = Family("histogram", Histogram, {"histogram": _pose})
