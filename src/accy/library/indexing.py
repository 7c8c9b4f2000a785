"""Gathers and scatters of whole rows, to which those on any axes reduce. The fuser builds their kernels."""

from dataclasses import dataclass

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.library.family import Family, Problem, Query, combines
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes


@dataclass(frozen=True)
class Gather(Query):
    """The rows of a table at `count` indices, all of which are in range."""

    dtype: DType
    rows: Extent
    width: Extent
    count: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.rows, self.width)), Type(dtypes.int64, (self.count,))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.count, self.width)),)


@dataclass(frozen=True)
class _Update(Query):
    dtype: DType
    rows: Extent
    width: Extent
    count: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return *self.results, Type(dtypes.int64, (self.count,)), Type(self.dtype, (self.count, self.width))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.width)),)


@dataclass(frozen=True)
class ScatterAdd(_Update):
    """From a table, indices and a row for each, the table with those added. Index -1 drops its row."""


@dataclass(frozen=True)
class Scatter(_Update):
    """Like ScatterAdd, with another way to `combine`. With None, the last row for each index replaces it."""

    combine: str | None = None

    @property
    def is_valid(self) -> bool:
        return self.combine is None or combines(self.combine, self.dtype)


def clamped(index: Node, length: Extent) -> Node:
    index = build.convert(index, dtypes.int64)
    return build.elementwise("maximum", build.elementwise("minimum", index, length - 1), 0)


def _as_table(x: Node, indices: tuple[Node, ...], axes: Axes) -> tuple[Node, Node, Shape]:
    """`x` with `axes` in front, the number of the row at each index, and the query's lengths."""
    others, row = p.other_axes(x.ndim, axes), build.full(indices[0].shape, 0, dtypes.int64)
    for index, axis in zip(indices, axes, strict=True):
        row = row * x.shape[axis] + clamped(index, x.shape[axis])
    lengths = extents.size(p.lengths(x, axes)), extents.size(p.lengths(x, others)), row.type.size
    return build.transpose(x, axes + others), row, lengths


def _pose_gather(node: Node, x: Node, *indices: Node, axes: Axes) -> Problem:
    table, row, lengths = _as_table(x, indices, axes)
    return Problem(Gather(x.dtype, *lengths), [table, row])


def _pose_scatter(
    node: Node, x: Node, updates: Node, *indices: Node, axes: Axes, combine: str | None, unique: bool
) -> Problem:
    table, row, (rows, width, count) = _as_table(x, indices, axes)
    for index, axis in zip(indices, axes, strict=True):
        index = build.convert(index, dtypes.int64)
        row = build.where((index >= 0) & (index < x.shape[axis]), row, -1)
    order = axes + p.other_axes(x.ndim, axes)
    return Problem(
        ScatterAdd(x.dtype, rows, width, count)
        if combine == "add"
        else Scatter(x.dtype, rows, width, count, combine),
        [table, row, updates],
        lambda y: [build.transpose(build.reshape(y, table.shape), [order.index(a) for a in range(x.ndim)])],
    )


GATHER = Family("gather", Gather, {"gather": _pose_gather})
SCATTER = Family("scatter", Scatter, {"scatter": _pose_scatter})
SCATTER_ADD = Family("scatter-add", ScatterAdd, {"scatter": _pose_scatter})
