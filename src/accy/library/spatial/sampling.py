"""Interpolation in a grid. The fuser needs no help with it."""

from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.library.family import Family, Problem, Query, result_types
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class Spatial(Query):
    """`sample_grid`: a grid of `lengths` with `channels` values in each cell, interpolated at `points`."""

    dtype: DType
    lengths: Shape
    channels: Extent
    points: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        grid = Type(self.dtype, (*self.lengths, self.channels))
        return grid, Type(self.dtype, (self.points, len(self.lengths)))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.points, self.channels)),)

    @property
    def is_valid(self) -> bool:
        return bool(self.lengths)


def _pose(node: Node, grid: Node, points: Node, **_: Any) -> Problem | None:
    *many, rank = points.shape
    if not isinstance(rank, int) or not grid.dtype == points.dtype == result_types(node)[0].dtype:
        return None
    query = Spatial(grid.dtype, grid.shape[:rank], extents.size(grid.shape[rank:]), extents.size(many))
    return Problem(query, [grid, points])


FAMILY = Family("spatial", Spatial, {"sample_grid": _pose})
