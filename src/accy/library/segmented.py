"""Reductions of the rows that belong to each segment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library import ragged
from accy.library.family import Descriptor, Family, Problem, Query, result_types
from accy.library.indexing import clamped
from accy.tensor import build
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


def _pose(node: Node, data: Node, index: Node, *, combine: str, **_: Any) -> Problem:
    segments, *row = result_types(node)[0].shape
    query = Segmented(combine, data.dtype, index.type.size, extents.size(row), segments)
    return Problem(query, [data, clamped(index, segments)])


def _pose_ragged(
    node: Node, data: Node, offsets: Node, *, combine: str, batched: Sequence[Any] = (), **_: Any
) -> Problem | None:
    """Arrays of data that share their offsets are further columns."""
    if offsets.ndim > 1:
        return None
    data, segments = build.move_axis(data, len(batched), 0), offsets.shape[0] - 1
    rows, *row = data.shape
    return Problem(
        Segmented(combine, data.dtype, rows, extents.size(row), segments, ragged=True),
        [data, build.convert(offsets, dtypes.int64)],
        lambda totals: [build.move_axis(build.reshape(totals, (segments, *row)), 0, len(batched))],
    )


_EXAMPLE = Segmented("add", dtypes.float32, 2**22, 1, 2**18, ragged=True)
_MERGE_PATH = Descriptor("merge_path", 2, dtypes.NUMBERS, ragged.schedules, ragged.expand, example=_EXAMPLE)
FAMILY = Family(
    "segmented", Segmented, {"segment_reduce": _pose, "ragged_reduce": _pose_ragged}, [_MERGE_PATH]
)
