"""The base of everything that gives a Program a meaning."""

from collections.abc import Sequence
from typing import Any

from accy.base import location
from accy.tensor import build, primitives
from accy.tensor.node import Node
from accy.tensor.program import Program, record


class Interpreter:
    """Runs Programs over values of its own choosing.

    A subclass defines a method for each primitive that it cares about, named after it and called as
    `method(node, *operands, **node.params)`. An op with several results returns a sequence of them.
    Every other op goes to `default`.
    """

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(program.parameters, arguments, strict=True))
        for node in program.nodes:
            token = location.inherited.set(node.location)
            try:
                values[node] = self.evaluate(node, *[values[x] for x in node.operands])
            finally:
                location.inherited.reset(token)
        return [values[node] for node in program.results]

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op == "projection":
            return operands[0][node.params["index"]]
        method = getattr(self, node.op, None)
        return method(node, *operands, **node.params) if method else self.default(node, *operands)

    def default(self, node: Node, *operands: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no rule for {node.op}, used at {node.location}")


def rebuild(node: Node, *operands: Node, **changes: Any) -> Any:
    """The same op on other operands: a node, or a list of them if it has several results."""
    copy = primitives.apply(node.op, *operands, **{**node.params, **changes})
    return build.results(copy) if isinstance(copy.types, tuple) else copy


class Copier(Interpreter):
    """Builds each op again, as it is."""

    def default(self, node: Node, *operands: Any) -> Any:
        return rebuild(node, *operands)


def inline(program: Program, arguments: Sequence[Node]) -> list[Node]:
    """Calls `program` on nodes."""
    return Copier().run(program, arguments)


class Rewriter(Interpreter):
    """From Program to Program: ops without a method are built again, and their bodies are rewritten too."""

    def rewrite(self, program: Program) -> Program:
        return record(lambda *parameters: self.run(program, parameters), program.parameter_types)

    def default(self, node: Node, *operands: Any) -> Any:
        bodies = {
            key: self.rewrite(value) for key, value in node.params.items() if isinstance(value, Program)
        }
        return rebuild(node, *operands, **bodies)
