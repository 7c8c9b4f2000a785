"""Gathers and scatters of whole rows, to which those on any axes reduce.

The fuser builds their kernels, but for large scatters whose indices may repeat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.kernel.hardware import Target
from accy.library import accumulate
from accy.library.accumulate import Schedule
from accy.library.accumulate.updates import Updates, is_uniform
from accy.library.family import Descriptor, Family, Problem, Query, combines
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

# With fewer elements to update, the fuser's one plain kernel is the quickest. A CPU takes scalars one by one.
_MANY_UPDATES, _MANY_SCALARS = 1 << 14, 1 << 11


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
    contended: bool = field(default=True, kw_only=True, repr=False, compare=False)
    """Whether indices may repeat, in a table that is stored as it is posed."""
    uniform: bool = field(default=False, kw_only=True, repr=False, compare=False)
    """Whether the updates are known to be all the same."""
    batches: Extent = field(default=1, kw_only=True, repr=False, compare=False)
    """The updates fall into so many equal parts, each of which keeps to its own part of the table."""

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


def row_numbers(indices: Sequence[Node], lengths: Shape, clamp: bool = False) -> Node:
    """The row-major position of each index. One that is out of range gives -1, unless it is clamped."""
    row = build.full(indices[0].shape, 0, dtypes.int64)
    wide = [build.convert(x, dtypes.int64) for x in indices]
    for index, length in zip(wide, lengths, strict=True):
        row = row * length + (clamped(index, length) if clamp else index)
    for index, length in () if clamp else zip(wide, lengths, strict=True):
        row = build.where((index >= 0) & (index < length), row, -1)
    return row


def _as_table(x: Node, row: Node, axes: Axes) -> tuple[Node, Shape]:
    """`x` with `axes` in front, and the query's lengths."""
    others = p.other_axes(x.ndim, axes)
    lengths = extents.size(p.lengths(x, axes)), extents.size(p.lengths(x, others)), row.type.size
    return build.transpose(x, axes + others), lengths


def _pose_gather(node: Node, x: Node, *indices: Node, axes: Axes) -> Problem:
    row = row_numbers(indices, p.lengths(x, axes), clamp=True)
    table, lengths = _as_table(x, row, axes)
    return Problem(Gather(x.dtype, *lengths), [table, row])


def _counts_rows(index: Node) -> bool:
    """Whether each element is its own position on the first axis, as an index from `vmap` or `arange` is."""
    match index.op, index.operands:
        case "iota", _:
            return bool(index.params["axis"] == 0)
        case "broadcast", (x,):
            return index.params["axes"][:1] == (0,) and x.shape[0] == index.shape[0] and _counts_rows(x)
        case ("reshape", (x,)) | ("check", (x, _)):
            return x.shape[:1] == index.shape[:1] and _counts_rows(x)
        case "select", (negative, _, x) if negative.op == "less" and negative.operands[0] is x:
            zero = negative.operands[1]
            return _is_zero(zero) and _counts_rows(x)
    return False


def _is_zero(x: Node) -> bool:
    return (
        _is_zero(x.operands[0]) if x.op == "broadcast" else x.op == "constant" and not x.params["value"].any()
    )


def _pose_scatter(
    node: Node, x: Node, updates: Node, *indices: Node, axes: Axes, combine: str | None, unique: bool
) -> Problem:
    row = row_numbers(indices, p.lengths(x, axes))
    table, (rows, width, count) = _as_table(x, row, axes)
    order = axes + p.other_axes(x.ndim, axes)
    known: dict[str, Any] = {
        "contended": not unique and order == tuple(range(x.ndim)),
        "uniform": is_uniform(updates),
        "batches": indices[0].shape[0] if _counts_rows(indices[0]) else 1,
    }
    return Problem(
        ScatterAdd(x.dtype, rows, width, count, **known)
        if combine == "add"
        else Scatter(x.dtype, rows, width, count, combine, **known),
        [table, row, updates],
        lambda y: [build.transpose(build.reshape(y, table.shape), [order.index(a) for a in range(x.ndim)])],
    )


def _updates(query: Scatter | ScatterAdd) -> Updates:
    combine = query.combine if isinstance(query, Scatter) else "add"
    return Updates(
        combine, query.rows, query.width, query.count, lambda row: row, query.uniform, query.batches
    )


def _schedules(query: Scatter | ScatterAdd, target: Target) -> Iterator[Schedule]:
    updates = _updates(query)
    least = _MANY_UPDATES if target.gpu or query.width != 1 else _MANY_SCALARS
    many = extents.estimate(query.count * query.width) >= least
    if query.contended and many:
        yield from accumulate.schedules(updates, query.dtype, target)


def _expand(
    query: Scatter | ScatterAdd, schedule: Schedule, target: Target, table: Node, rows: Node, amounts: Node
) -> list[Node]:
    return [accumulate.accumulated(table, amounts, [rows], _updates(query), schedule, target)]


def _family(name: str, example: Scatter | ScatterAdd) -> Family:
    def pose(node: Node, *operands: Node, **params: Any) -> Problem | None:
        problem = _pose_scatter(node, *operands, **params)
        return problem if type(problem.query) is type(example) else None

    target = f"tabled_{name.replace('-', '_')}"
    descriptor = Descriptor(target, 2, dtypes.NUMBERS, _schedules, _expand, example=example)
    return Family(name, type(example), {"scatter": pose}, [descriptor])


GATHER = Family("gather", Gather, {"gather": _pose_gather})
SCATTER = _family("scatter", Scatter(dtypes.float32, 256, 1, 2**22, "maximum"))
SCATTER_ADD = _family("scatter-add", ScatterAdd(dtypes.float32, 256, 1, 2**22))
