"""Finds the kernel of the catalog, if any, that stands in for a node."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from accy.base.extents import Extent, Shape
from accy.base.records import MALFORMED
from accy.kernel.hardware import Target
from accy.library import catalog, custom, registry
from accy.library.catalog import Choice
from accy.library.family import Descriptor, Family, Problem, Query, result_types
from accy.library.registry import Registration
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record, subprograms
from accy.transforms.batching import batch


@dataclass(frozen=True)
class Claim:
    node: Node
    pose: Callable[..., Problem | None]
    choice: Choice
    by_example: bool
    """Whether the kernel does the op as it was before `vmap`, and so has to be mapped too."""

    def expansion(self, target: Target) -> Program:
        """What stands in for the node."""
        if not self.by_example:
            return self._expanded(self.node, target)
        node, *levels = _examples(self.node)
        program = self._expanded(node, target)
        for mapped in levels:
            flags = mapped.params["batched"][0]
            size = mapped.operands[flags.index(True)].shape[0]
            program = batch(program, size, flags, mapped.params["batched_results"][0])
        return program

    def _expanded(self, node: Node, target: Target) -> Program:
        def expand(*operands: Node) -> list[Node]:
            problem = self.pose(node, *operands, **node.params)
            assert problem is not None
            results = problem.finish(*self.choice.expand(target, problem.operands))
            return catalog.reshaped(results, result_types(node))

        return record(expand, [x.type for x in node.operands])


def claim(
    node: Node,
    target: Target,
    without: Collection[Descriptor] = (),
    built_in: bool = True,
    constant: bool = False,
) -> Claim | None:
    """A registered kernel comes before those of the families. A launch is claimed by the kernel it names.

    `constant` says that the last operand does not change from call to call, or from step to step.
    """
    if node.op == "custom_call":
        return _launch(node, target) if isinstance(node.params["instance"], custom.UserCall) else None
    for entry, problem in _posed_for_users(node):
        if entry.descriptor not in without and entry.conditions(problem.query) == []:
            for choice in catalog.choices(problem.query, [entry.descriptor], target):
                return Claim(node, entry.family.ops[_name(node)], choice, by_example=True)
    for family, problem in _posed_for_families(node) if built_in else ():
        descriptors = [*(family.for_constants if constant else ()), *family.descriptors]
        for choice in catalog.choices(problem.query, descriptors, target):
            return Claim(node, family.ops[_name(node)], choice, by_example=False)
    return None


def _posed_for_families(node: Node) -> Iterator[tuple[Family, Problem]]:
    for family in _families_with_kernels().get(_name(node), ()):
        pose = family.ops[_name(node)]
        if "batched" in node.params and "batched" not in inspect.signature(pose).parameters:
            continue
        if problem := pose(node, *node.operands, **node.params):
            yield family, problem


def is_well_posed(node: Node) -> bool:
    """Whether a composite from a file has the attributes and types that the families of its name expect."""

    def held(arrays: Sequence[Type]) -> list[Any]:
        return [(x.dtype, x.size) for x in arrays]

    try:
        return all(
            query.is_valid and held([x.type for x in operands]) == held(query.operands)
            for _, (query, operands, _) in _posed_for_families(node)
        )
    except MALFORMED:
        return False


@dataclass(frozen=True)
class Launch(Query):
    """A call of a user's kernel, as a query, so that it is tuned like any other."""

    dtypes: str
    constants: str
    lengths: Shape
    node: Node = field(repr=False)

    @property
    def operands(self) -> tuple[Type, ...]:
        return tuple(x.type for x in self.node.operands)


def _launch(node: Node, target: Target) -> Claim:
    call, types = node.params["instance"], [*result_types(node), *(x.type for x in node.operands)]
    query = Launch(
        " ".join(str(x.dtype) for x in types),
        " ".join(getattr(value, "__qualname__", repr(value)) for value in call.constants),
        tuple(n for x in types for n in x.shape),
        node,
    )

    def expand(query: Launch, schedule: Any, target: Target, *operands: Node) -> list[Node]:
        return custom.expand(target, node, *operands, schedule=schedule)

    descriptor = Descriptor(
        call.target, call.version, (), lambda *_: call.definition.schedules(target), expand
    )
    choice = catalog.tuned(query, descriptor, target)
    assert choice is not None
    return Claim(node, lambda _, *operands, **__: Problem(query, operands), choice, by_example=False)


def may_be_registered(node: Node) -> bool:
    """Whether a user's kernel serves `node`, on some device and for some values of its symbols."""
    return any(entry.conditions(problem.query) is not None for entry, problem in _posed_for_users(node))


def static_conditions(program: Program) -> Iterator[list[Extent]]:
    """Lists of extents. If all in one list are 0, a user's kernel applies, but only to fixed lengths."""
    for node in program.nodes if registry.registered else ():
        for entry, problem in _posed_for_users(node):
            conditions = entry.conditions(problem.query)
            if conditions or (conditions is not None and entry.needs_lengths(problem.query)):
                yield conditions
        for inner in subprograms(node):
            yield from static_conditions(inner)


def _name(node: Node) -> str:
    return node.params["name"] if node.op == "composite" else node.op


@functools.cache
def _families_with_kernels() -> dict[str, list[Family]]:
    families: dict[str, list[Family]] = {}
    for family in catalog.FAMILIES:
        for name in family.ops if family.descriptors else ():
            families.setdefault(name, []).append(family)
    return families


def _posed_for_users(node: Node) -> Iterator[tuple[Registration, Problem]]:
    for entry in registry.registered:
        if pose := entry.family.ops.get(_name(node)):
            example = _examples(node)[0]
            if problem := pose(example, *example.operands, **example.params):
                yield entry, problem


def _examples(node: Node) -> list[Node]:
    """The types and attributes that `node` had before any `vmap`, and then after each."""
    if not node.params.get("batched"):
        return [node]

    def one(types: Sequence[Type], flags: Sequence[bool]) -> tuple[Type, ...]:
        return tuple(Type(x.dtype, x.shape[flag:]) for x, flag in zip(types, flags, strict=True))

    (operands, *inner), (results, *inner_results) = node.params["batched"], node.params["batched_results"]
    parameters = tuple(Node("parameter", (), {}, x) for x in one([x.type for x in node.operands], operands))
    params = {**node.params, "batched": tuple(inner), "batched_results": tuple(inner_results)}
    return [*_examples(Node(node.op, parameters, params, one(result_types(node), results))), node]
