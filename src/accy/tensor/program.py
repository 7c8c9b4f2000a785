"""A Program, and how one is recorded from a Python function over nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accy.base import extents
from accy.base.errors import TracingError
from accy.base.extents import Expr
from accy.tensor.node import Node, Type, next_serial

_ordered: ContextVar[list[Node] | None] = ContextVar("ordered_nodes", default=None)


@dataclass(frozen=True, eq=False)
class Program:
    """A closed function. `nodes` holds every op but the parameters, in an order of evaluation."""

    parameters: tuple[Node, ...]
    nodes: tuple[Node, ...]
    results: tuple[Node, ...]

    @property
    def parameter_types(self) -> tuple[Type, ...]:
        return tuple(node.type for node in self.parameters)

    @property
    def result_types(self) -> tuple[Type, ...]:
        return tuple(node.type for node in self.results)

    @cached_property
    def symbols(self) -> tuple[Expr, ...]:
        """The symbols that a caller must give values for, sorted by name."""
        found = [length for node in self.parameters for length in node.shape]
        for node in self.nodes:
            for param in node.params.values():
                for item in param if isinstance(param, tuple) else (param,):
                    found += item.symbols if isinstance(item, Program) else [item] * isinstance(item, Expr)
        return tuple(extents.symbols(*found))

    @cached_property
    def ordered(self) -> bool:
        """Whether running it has an effect besides its results."""
        return any(map(is_ordered, self.nodes))

    @cached_property
    def uses(self) -> Counter[Node]:
        """How often each value is an operand or a result."""
        return Counter([*self.results, *(x for node in self.nodes for x in node.operands)])

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}))


def subprograms(node: Node) -> Iterator[Program]:
    for param in node.params.values():
        yield from (
            item for item in (param if isinstance(param, tuple) else (param,)) if isinstance(item, Program)
        )


def nested(program: Program) -> Iterator[Program]:
    """It, and the Programs inside it at any depth."""
    yield program
    for node in program.nodes:
        for inner in subprograms(node):
            yield from nested(inner)


def has_bodies(program: Program) -> bool:
    return any(any(subprograms(node)) for node in program.nodes)


def nodes_inside(node: Node) -> Iterator[Node]:
    """Those of its Programs, at any depth and in order."""
    for program in subprograms(node):
        for inner in program.nodes:
            yield inner
            yield from nodes_inside(inner)


def is_ordered(node: Node) -> bool:
    """Whether the node has an effect, so that it must never be merged, dropped or reordered."""
    return isinstance(node.types, tuple) and (
        node.op in ("print", "collective") or any(p.ordered for p in subprograms(node))
    )


def keep_in_order(node: Node) -> None:
    """Makes an ordered node part of the Program being recorded, whether or not a result uses it."""
    if (nodes := _ordered.get()) is not None:
        nodes.append(node)


def record_open(function: Callable[..., Sequence[Node]], types: Iterable[Type]) -> tuple[Program, list[Node]]:
    """Records `function`, which may also use nodes made before this call.

    Those are returned, and become extra parameters after the function's own. Small constants, and views of
    them, are copied in instead. Nodes that no result needs are left out.
    """
    start = next_serial()
    parameters = [Node("parameter", (), {}, type_) for type_ in types]
    ordered: list[Node] = []
    token = _ordered.set(ordered)
    try:
        results = tuple(function(*parameters))
    finally:
        _ordered.reset(token)

    seen = set(parameters)
    nodes, captured = [], []
    pending = [*results, *ordered]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.serial < start and not _is_literal(node):
            captured.append(node)
        elif node.op == "parameter":
            raise TracingError(
                f"a traced {node.type} was used after the function that it was traced in had returned; "
                "return it from that function instead of storing it",
                node.location,
            )
        else:
            nodes.append(node)
            pending += node.operands
    nodes.sort(key=lambda node: node.serial)
    captured.sort(key=lambda node: node.serial)
    if captured:
        copies = {node: Node("parameter", (), {}, node.type) for node in captured}
        parameters += copies.values()
        for node in nodes:
            copy = Node(node.op, tuple(copies.get(x, x) for x in node.operands), node.params, node.types)
            copy.location = node.location
            copies[node] = copy
        nodes = [copies[node] for node in nodes]
        results = tuple(copies.get(node, node) for node in results)
    return Program(tuple(parameters), tuple(nodes), results), captured


def record(function: Callable[..., Sequence[Node]], types: Iterable[Type]) -> Program:
    """Records a function that uses nothing but its parameters."""
    program, captured = record_open(function, types)
    assert not captured, f"the function uses {captured[0]} from outside"
    return program


def _is_literal(node: Node) -> bool:
    if node.op == "broadcast":
        return _is_literal(node.operands[0])
    return node.op in ("iota", "extent") or (node.op == "constant" and node.ndim == 0)


def _lines(program: Program, names: dict[Node, str]) -> Iterator[str]:
    def name(node: Node) -> str:
        return names.setdefault(node, f"%{len(names)}")

    def shown(value: object) -> str:
        if isinstance(value, np.ndarray):
            return str(value.tolist()) if value.size <= 8 else "[...]"
        return repr(value) if isinstance(value, str) else str(value)

    yield f"program({', '.join(f'{name(node)}: {node.type}' for node in program.parameters)}):"
    for node in program.nodes:
        inner = list(subprograms(node))
        params = [
            f"{key}={shown(value)}"
            for key, value in node.params.items()
            if not isinstance(value[0] if isinstance(value, tuple) and value else value, Program)
        ]
        types = f"({', '.join(map(str, node.types))})" if isinstance(node.types, tuple) else node.types
        yield f"  {name(node)}: {types} = {node.op}({', '.join([*map(name, node.operands), *params])})"
        for body in inner:
            yield from (f"    {line}" for line in _lines(body, names))
    yield f"  return {', '.join(map(name, program.results))}"
