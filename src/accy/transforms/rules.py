"""The composites that change how derivatives are taken.

A composite is differentiated through its definition unless it has one of these attributes, each a `Rule`.
Only float operands and results have tangents and cotangents.

- `jvp`: one Program, from the operands and their tangents to the results and theirs.
- `vjp`: two Programs. The first takes the operands to the results and some residuals; the second takes those
  residuals and the results' cotangents to the operands' cotangents.

With a rule, the attribute `closed` counts the last operands, whose derivatives the rule does not know.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from accy.base import location
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program, record

keeps_whole: list[Callable[[Node], object]] = []
"""Tests for the composites whose results must still come from the op itself once it is differentiated."""


class Rule:
    """Programs that are recorded when first needed, since a rule usually calls the op that it is for."""

    def __init__(self, make: Callable[[], Sequence[Program]], built_in: bool = True) -> None:
        self._make, self.built_in = make, built_in
        """Whether it is accy's own, and so only a quicker way to the derivative of its op's definition."""

    def changed(self, change: Callable[["Rule"], Sequence[Program]]) -> "Rule":
        return Rule(lambda: change(self), self.built_in)

    @cached_property
    def programs(self) -> Sequence[Program]:
        with location.inheriting(None):
            programs = self._make()
        del self._make
        return programs

    def __repr__(self) -> str:
        return "<rule>"


def has_rule(node: Node) -> bool:
    return "jvp" in node.params or "vjp" in node.params


def is_composite(node: Node, name: str) -> bool:
    return node.op == "composite" and node.params["name"] == name


def is_library_op(node: Node) -> bool:
    """Whether it is a composite other than those that only say how to differentiate a function."""
    return node.op == "composite" and node.params["name"] != "checkpoint" and "closed" not in node.params


def stop_gradient(x: Node) -> Node:
    """`x`, with a derivative of zero."""
    identity = record(lambda x: [x], [x.type])
    return build.results(p.composite(x, name="stop_gradient", definition=identity))[0]


def checkpoint(program: Program, operands: Sequence[Node]) -> list[Node]:
    """Calls `program`. Reverse mode keeps only its operands, and runs it again in the backward pass."""
    return build.results(p.composite(*operands, name="checkpoint", definition=program))
