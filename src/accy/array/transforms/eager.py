"""Transforms called outside `jit`. Each call is traced anew, and code is shared between calls that match."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from accy.array import context, pytree, tracing
from accy.array.context import Trace, as_device, current, is_tracing
from accy.array.core import common_device, to_numpy
from accy.array.transforms.trees import Statics
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, record
from accy.tensor.reference import Reference
from accy.transforms.dependence import upstream
from accy.transforms.lifting import Reopener
from accy.transforms.rules import Rule, is_library_op

F = TypeVar("F", bound=Callable[..., Any])

CAPACITY = 256
"""How many differently built Programs keep their compiled code."""


class Peeker:
    """Works out in NumPy the traced values that Python asks for, as in `if x > 0` under `grad`."""

    def __init__(self) -> None:
        self.aliases: dict[Node, Node] = {}
        """The outer value of each parameter that has just one: those of loops and of `vmap` have many."""
        self.values: dict[Node, Any] = {}

    def __call__(self, target: Node, discrete: bool = True) -> np.ndarray | None:
        """A value that is not `discrete` is given only if it has no derivative to lose."""
        if not discrete and any(node in self.aliases for node in upstream([target], {})):
            return None
        for node in upstream([target], self.values):
            if node.op != "parameter":
                value = Reference().evaluate(node, *(self.values[x] for x in node.operands))
            elif "array" in node.params:
                value = to_numpy(node.params["array"])
            elif node not in self.aliases or (value := self(self.aliases[node])) is None:
                return None
            self.values[node] = value
        return self.values[target]


def staged(function: F) -> F:
    """Lets `function` assume that it is being traced: outside a trace, each call is traced and then run."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return function(*args, **kwargs)
        device = common_device(pytree.leaves((args, kwargs))) or current().device
        statics = []

        def arrays() -> Any:
            rest, found = Statics.split(function(*args, **kwargs))
            statics.append(rest)
            return found

        with context.changed(trace=Trace(device, peek=Peeker())):
            recorded = tracing.trace(arrays)
        constants: dict[Node, int] = {}
        program, values = _family(_structure(recorded.program, constants)).member(recorded.program, constants)
        device = as_device(device or common_device(recorded.captured[:1]))
        return statics[0].join(
            recorded.unflatten(tracing.apply(program, [*recorded.captured, *values], device))
        )

    return call  # type: ignore[return-value]


class _Opener(Reopener):
    """Puts other values in the place of some constants, and drops the rules, which keep arrays alive."""

    def __init__(self, values: dict[Node, Node]) -> None:
        self.values = values

    @staticmethod
    def opened(program: Program, constants: Sequence[Node] = ()) -> Program:
        """`program`, with a further parameter for each of `constants`."""
        count = len(program.parameters)

        def run(*nodes: Node) -> list[Node]:
            return _Opener(dict(zip(constants, nodes[count:], strict=True))).run(program, nodes[:count])

        return record(run, [x.type for x in (*program.parameters, *constants)])

    def constant(self, node: Node, **_: Any) -> Node:
        return self.values.get(node) or rebuild(node)

    def composite(self, node: Node, *operands: Node, definition: Program, **attributes: Any) -> list[Node]:
        if not is_library_op(node):
            return self.run(definition, operands)
        kept = {key: value for key, value in attributes.items() if not isinstance(value, Rule)}
        return build.results(p.composite(*operands, definition=self.opened(definition), **kept))


class _Family:
    """Programs that differ only in their constants. Those that have ever differed become arguments."""

    def __init__(self) -> None:
        self.state: tuple[Program, list[bytes | None]] | None = None

    def member(self, program: Program, constants: Collection[Node]) -> tuple[Program, list[np.ndarray]]:
        data = {node for node in program.nodes if node.op == "constant" and node.ndim}  # Likely to differ.
        contents = [None if node in data else node.params["value"].tobytes() for node in constants]
        state = self.state
        if state:
            contents = [new if new == old else None for new, old in zip(contents, state[1], strict=True)]
        varying = [node for node, content in zip(constants, contents, strict=True) if content is None]
        if not state or contents != state[1]:
            state = self.state = _Opener.opened(program, varying), contents
        return state[0], [node.params["value"] for node in varying]


@functools.lru_cache(CAPACITY)
def _family(structure: Hashable) -> _Family:
    return _Family()


def _structure(program: Program, constants: dict[Node, int] | None) -> Hashable:
    """Equal for Programs that run alike, and name the same lines in their errors.

    Constants count only by their number in `constants`, which this fills in; but for those in library ops.
    """
    numbers = {node: position for position, node in enumerate((*program.parameters, *program.nodes))}

    def params(node: Node) -> Hashable:
        if node.op == "constant" and constants is not None:
            return constants.setdefault(node, len(constants))
        return _frozen(tuple(node.params.items()), None if is_library_op(node) else constants)

    nodes = [(x.op, x.types, x.location, params(x), *map(numbers.get, x.operands)) for x in program.nodes]
    return program.parameter_types, tuple(nodes), tuple(map(numbers.get, program.results))


def _frozen(param: Any, constants: dict[Node, int] | None) -> Hashable:
    if isinstance(param, tuple):
        return tuple(_frozen(item, constants) for item in param)
    if isinstance(param, Program):
        return _structure(param, constants)
    return param.tobytes() if isinstance(param, np.ndarray) else None if isinstance(param, Rule) else param
