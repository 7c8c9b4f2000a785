"""Reductions of the rows that belong to each segment."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, result_types
from accy.library.indexing import clamped
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class Segmented(Query):
    """Combines the rows of a matrix by an id for each, or if `ragged`, between `segments + 1` offsets."""

    combine: str
    dtype: DType
    rows: Extent
    width: Extent
    segments: Extent
    ragged: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        count = self.segments + 1 if self.ragged else self.rows
        return Type(self.dtype, (self.rows, self.width)), Type(dtypes.int64, (count,))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.segments, self.width)),)

    @property
    def is_valid(self) -> bool:
        return self.combine in ("add", "maximum", "minimum")


def _pose(node: Node, data: Node, index: Node, *, name: str, combine: str, **_: Any) -> Problem:
    (segments, *row), ragged = result_types(node)[0].shape, name == "ragged_reduce"
    rows = data.shape[0] if ragged else index.type.size
    query = Segmented(combine, data.dtype, rows, extents.size(row), segments, ragged)
    return Problem(query, [data, clamped(index, rows + 1 if ragged else segments)])


FAMILY = Family("segmented", Segmented, {"segment_reduce": _pose, "ragged_reduce": _pose})
