"""The families, and the choice of a kernel for a query or for a node."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy.kernel.hardware import Target
from accy.library import argsort, cumulative, matmul
from accy.library.family import Descriptor, Family, Problem, Query
from accy.tensor import build
from accy.tensor.node import Node, Type

FAMILIES: tuple[Family, ...] = (
    matmul.FAMILY,
    cumulative.FAMILY,
    argsort.FAMILY,
)


@dataclass(frozen=True)
class Choice:
    """The answer to a query."""

    query: Query
    descriptor: Descriptor
    schedule: Any

    def expand(self, target: Target, operands: Sequence[Node]) -> list[Node]:
        operands = _reshaped(operands, self.query.operands)
        return list(self.descriptor.expand(self.query, self.schedule, target, *operands))


def choose(query: Query, target: Target) -> Choice | None:
    if any(0 in x.shape for x in (*query.operands, *query.results)):
        return None
    descriptors = (d for family in FAMILIES if family.query is type(query) for d in family.descriptors)
    for descriptor in descriptors:
        if query.dtype in descriptor.dtypes and ("gpu" if target.gpu else "cpu") in descriptor.devices:
            for schedule in descriptor.schedules(query, target):
                return Choice(query, descriptor, schedule)
    return None


def name_of(node: Node) -> str:
    return node.params["name"] if node.op == "composite" else node.op


@functools.cache
def _posers() -> dict[str, list[Callable[..., Problem | None]]]:
    """The ways to pose each op, for the families that have kernels."""
    posers: dict[str, list[Callable[..., Problem | None]]] = {}
    for family in FAMILIES:
        for name, pose in family.ops.items() if family.descriptors else ():
            posers.setdefault(name, []).append(pose)
    return posers


def _answers(node: Node, operands: Sequence[Node], target: Target) -> Iterator[tuple[Problem, Choice]]:
    for pose in _posers().get(name_of(node), ()):
        if "batched" not in node.params or "batched" in inspect.signature(pose).parameters:
            problem = pose(node, *operands, **node.params)
            if problem and (choice := choose(problem.query, target)):
                yield problem, choice


def claims(node: Node, target: Target) -> bool:
    """Whether a kernel of the catalog stands in for `node`."""
    return name_of(node) in _posers() and any(_answers(node, node.operands, target))


def expand(node: Node, operands: Sequence[Node], target: Target) -> list[Node]:
    """What stands in for a claimed node, on other operands of the same types."""
    problem, choice = next(_answers(node, operands, target))
    results = problem.finish(*choice.expand(target, problem.operands))
    return _reshaped(results, node.types if isinstance(node.types, tuple) else [node.types])


def _reshaped(nodes: Sequence[Node], types: Sequence[Type]) -> list[Node]:
    return [build.reshape(x, type_.shape) for x, type_ in zip(nodes, types, strict=True)]
