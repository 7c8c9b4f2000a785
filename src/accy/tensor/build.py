"""Conveniences for building nodes, used by derivative rules, definitions and compiler rewrites.

They lift Python scalars, stretch 0-d operands and skip ops that would do nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Expr, Extent, Shape
from accy.tensor import primitives as p
from accy.tensor.node import Node


def full(shape: Shape, value: Any, dtype: DType) -> Node:
    """An array filled with a Python scalar or a symbolic extent."""
    if isinstance(value, Expr):
        return broadcast(convert(p.extent(value=value), dtype), shape)
    with np.errstate(over="ignore"):
        return broadcast(p.constant(value=np.asarray(value, dtype)), shape)


def full_like(x: Node, value: Any) -> Node:
    return full(x.shape, value, x.dtype)


def _aligned(operands: Sequence[Any], shape: Shape = ()) -> list[Node]:
    nodes = [x for x in operands if isinstance(x, Node)]
    shape = max([shape, *(x.shape for x in nodes)], key=len)
    return [
        (x if x.ndim else broadcast(x, shape)) if isinstance(x, Node) else full(shape, x, nodes[0].dtype)
        for x in operands
    ]


def elementwise(op: str, *operands: Any) -> Node:
    return p.apply(op, *_aligned(operands))


def where(condition: Node, if_true: Any, if_false: Any) -> Node:
    if_true, if_false = _aligned((if_true, if_false), condition.shape)
    return p.select(broadcast(condition, if_true.shape), if_true, if_false)


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else p.convert(x, dtype=dtype)


def widen(x: Node) -> Node:
    return convert(x, dtypes.widened(x.dtype))


def broadcast(x: Node, shape: Sequence[Extent], axes: Sequence[int] | None = None) -> Node:
    """`x` stretched to `shape`. Its axes become the ascending `axes`: by default, the last ones."""
    if x.shape == tuple(shape):
        return x
    axes = range(len(shape) - x.ndim, len(shape)) if axes is None else axes
    return p.broadcast(x, shape=tuple(shape), axes=tuple(axes))


def reshape(x: Node, shape: Sequence[Extent]) -> Node:
    return x if x.shape == tuple(shape) else p.reshape(x, shape=tuple(shape))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == list(range(x.ndim)) else p.transpose(x, axes=tuple(axes))


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(p.other_axes(x.ndim, (source,)))
    axes.insert(destination, source)
    return transpose(x, axes)


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def slice_axis(x: Node, axis: int, start: Extent, length: Extent) -> Node:
    shape = replaced(x.shape, axis, length)
    return p.slice(x, start=replaced((0,) * x.ndim, axis, start), shape=shape, step=(1,) * x.ndim)


def pad_axis(x: Node, axis: int, start: Extent, length: Extent, value: Any = 0) -> Node:
    """`x` placed at `start` on an axis that is now `length` long."""
    starts, shape = replaced((0,) * x.ndim, axis, start), replaced(x.shape, axis, length)
    return p.pad(x, full((), value, x.dtype), start=starts, shape=shape, step=(1,) * x.ndim)


def reduce(x: Node, combine: str, axes: Sequence[int]) -> Node:
    return p.reduce(x, combine=combine, axes=tuple(sorted(axes))) if axes else x


def results(node: Node) -> list[Node]:
    """The projections of an op with several results."""
    assert isinstance(node.types, tuple)
    return [p.projection(node, index=index) for index in range(len(node.types))]


def scalar_value(node: Node) -> np.ndarray | None:
    """The 0-d constant that `node` repeats in every element, if it is one."""
    while node.op in p.VIEWS:
        node = node.operands[0]
    return node.params["value"] if node.op == "constant" and node.ndim == 0 else None
