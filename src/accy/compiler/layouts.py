"""Has a family's kernel write a result in the order of axes into which the program would transpose it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accy.kernel import Scalar
from accy.library.family import Instance
from accy.tensor import build
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, nested


def choose_layouts(program: Program) -> Program:
    """The result is transposed back, so that the two transposes cancel and other readers see no change."""
    orders = _orders(program)
    return _Reorderer(orders).rewrite(program) if orders else program


def _writes_rows(node: Node) -> bool:
    return isinstance(instance := node.params.get("instance"), Instance) and instance.writes_rows


def _orders(program: Program) -> dict[tuple[Node, int], Axes]:
    orders: dict[tuple[Node, int], Axes] = {}
    for node in (node for inner in nested(program) for node in inner.nodes):
        if node.op == "transpose" and node.params["axes"][-1] == node.ndim - 1:
            (result,) = node.operands
            call = result.operands[0] if result.op == "projection" else result
            if _writes_rows(call):
                orders[call, result.params["index"]] = node.params["axes"]
    return orders


class _Reorderer(Rewriter):
    def __init__(self, orders: dict[tuple[Node, int], Axes]) -> None:
        self.orders = orders

    def custom_call(self, node: Node, *operands: Node, instance: Instance, **_: Any) -> list[Node]:
        if not _writes_rows(node):
            return rebuild(node, *operands)
        types = instance.results
        orders = tuple(self.orders.get((node, at), tuple(range(len(x.shape)))) for at, x in enumerate(types))
        stored = tuple(Type(x.dtype, _permuted(x.shape, axes)) for x, axes in zip(types, orders, strict=True))
        instance = replace(instance, body=_Reordered(instance.body, orders), results=stored)
        pairs = zip(rebuild(node, *operands, instance=instance), orders, strict=True)
        return [build.transpose(x, sorted(range(x.ndim), key=axes.__getitem__)) for x, axes in pairs]


def _permuted(items: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


@dataclass(frozen=True)
class _Reordered:
    body: Callable[..., None]
    orders: tuple[Axes, ...]

    def __call__(self, schedule: Any, *hooks: Any) -> None:
        sinks = list(map(_TransposingSink, hooks, self.orders))
        self.body(schedule, *sinks, *hooks[len(sinks) :])


@dataclass(frozen=True)
class _TransposingSink:
    sink: Any
    axes: Axes

    def __setitem__(self, at: Any, value: Scalar) -> None:
        self.sink[_permuted(at, self.axes)] = value

    def __getitem__(self, at: Any) -> Scalar:
        return self.sink[_permuted(at, self.axes)]

    def prefetch(self, at: Any) -> None:
        self.sink.prefetch(_permuted(at, self.axes))
