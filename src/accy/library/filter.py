"""The stable filter behind `compact` and boolean indexing."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, result_types
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class Filter(Query):
    """From a matrix, a mask of its rows and a scalar to pad with: `size` kept rows, and how many pass."""

    dtype: DType
    rows: Extent
    width: Extent
    size: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return (
            Type(self.dtype, (self.rows, self.width)),
            Type(dtypes.bool_, (self.rows,)),
            Type(self.dtype, ()),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.size, self.width)), Type(dtypes.int64, ())


def _pose(node: Node, x: Node, mask: Node, fill: Node, **_: Any) -> Problem | None:
    query = Filter(x.dtype, x.shape[0], extents.size(x.shape[1:]), result_types(node)[0].shape[0])
    return None if fill.ndim else Problem(query, [x, mask, fill])


FAMILY = Family("filter", Filter, {"compact": _pose})
