"""Gives each group its Kernel, and the allocations to launch it on. Equal groups are lowered once."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Extent, estimate
from accy.compiler.fuse import Group
from accy.compiler.lower import lower
from accy.compiler.memory import Allocation, Place
from accy.compiler.simplify import frozen
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel
from accy.tensor.node import Node

# Writing a maths function out takes some milliseconds, and calling it makes it half as slow again. So many
# are written out in one kernel: on small arrays, and on those of _LARGE elements or more.
_MOST_MATHS, _LARGE = (24, 128), 2**14


def nodes_of(group: Group) -> tuple[list[Node], list[Node]]:
    """What a group computes and what it reads, in an order that depends on its structure alone."""
    own = {node for stage in group.stages for node in (stage.node, *stage.inlined)}
    seen, pending = {}, [stage.node for stage in group.stages]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = node in own
            pending += node.operands if node in own else ()
    inputs = set(group.inputs)
    seen |= dict.fromkeys(group.inputs, False)  # What a kernel updates may be behind a reshape.
    return [node for node, computed in seen.items() if computed], [x for x in seen if x in inputs]


class Kernels:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._built: dict[Hashable, Kernel] = {}

    def get(
        self,
        group: Group,
        places: Mapping[Node, Place],
        flags: Mapping[Node, Allocation],
        contracted: Container[Node],
    ) -> tuple[Kernel, list[Allocation]]:
        """An allocation that is both read and written is passed once, so a kernel's buffers never overlap."""
        nodes, inputs = nodes_of(group)
        values = [*group.outputs, *inputs]
        allocations = list(dict.fromkeys(places[x].allocation for x in values))
        layout = [(allocations.index(places[x].allocation), places[x].offset) for x in values]
        sizes = tuple(allocation.nbytes for allocation in allocations)
        key = (_structure(group, nodes, values, contracted), tuple(layout), sizes)
        if key not in self._built:
            with k.Builder(_name(group), self.target) as builder:
                builder.calls_maths = "call" in self.target.features and _is_full_of_maths(nodes)
                buffers = _parameters(values, len(group.outputs), layout, sizes)
                own_flags = {
                    node: k.parameter(dtypes.int32, (), writable=True, name="flag") for node in flags
                }
                lower(group, buffers, own_flags, contracted)
            self._built[key] = builder.kernel()
        return self._built[key], [*allocations, *flags.values()]


def _parameters(
    values: list[Node], outputs: int, layout: list[tuple[int, Extent]], sizes: tuple[Extent, ...]
) -> dict[Node, k.Buffer]:
    parameters: list[k.Buffer] = []
    for position, (x, (number, _)) in enumerate(zip(values, layout, strict=True)):
        if number == len(parameters):
            writable, length = position < outputs, sizes[number] // x.dtype.itemsize
            parameters.append(k.parameter(x.dtype, (length,), writable, "out" if writable else "in"))
    return {
        x: k.Buffer(parameters[number].memory, x.shape, offset)
        for x, (number, offset) in zip(values, layout, strict=True)
    }


def _structure(group: Group, nodes: list[Node], values: list[Node], contracted: Container[Node]) -> Hashable:
    """What the kernel's code depends on, with nodes numbered in place of named."""
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        return numbers.setdefault(node, len(numbers))

    def described(node: Node) -> tuple[Any, ...]:
        operands = tuple((number(x), x.types, x.params.get("index")) for x in node.operands)
        return number(node), node.op, frozen(node.params), node.types, operands, node in contracted

    buffers = tuple((number(x), x.type, x.params.get("index")) for x in values)
    stages = tuple(number(stage.node) for stage in group.stages)
    return buffers, len(group.outputs), stages, tuple(map(described, nodes))


def _is_full_of_maths(nodes: list[Node]) -> bool:
    sizes = [estimate(x.type.size) for x in nodes if x.op in ELEMENTWISE and not ELEMENTWISE[x.op].native]
    return len(sizes) > _MOST_MATHS[max(sizes, default=0) >= _LARGE]


def _name(group: Group) -> str:
    if call := group.call:
        return str(call.params["instance"].target)
    ops = {stage.node.op for stage in group.stages if stage.reduces or stage.node.op == "scatter"}
    return min(ops, default="map")
