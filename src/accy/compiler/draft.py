"""A Plan while it is being written: its steps, constants and checks, and when each allocation is in use."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from accy.backends.plan import Launch, Plan, Slot, Step
from accy.base import extents
from accy.base.errors import AccyError, BoundsError, CheckError
from accy.base.location import Location
from accy.compiler.fuse import Group, fuse
from accy.compiler.joining import join_loops
from accy.compiler.launches import Kernels, nodes_of
from accy.compiler.memory import Allocation, Place, lodge_in_outputs, share_arena
from accy.kernel.hardware import Target
from accy.tensor import build
from accy.tensor.node import Node, Type
from accy.tensor.program import record


class Draft:
    """Its `clock` counts the steps so far, and `loops` the scans that are open."""

    def __init__(self, target: Target) -> None:
        self.target, self.kernels = target, Kernels(target)
        self.steps: list[Any] = []
        self.allocations: list[Allocation] = []
        self.constants: list[np.ndarray] = []
        self.errors: list[Callable[[], AccyError]] = []
        self.flags: list[Allocation] = []
        self.clock = self.loops = 0

    def allocate(self, type_: Type) -> Place:
        self.allocations.append(Allocation(type_.nbytes, self.clock, self.clock))
        return Place(self.allocations[-1])

    def constant(self, value: np.ndarray) -> Place:
        self.constants.append(value)
        return Place(Allocation(value.nbytes, slot=Slot("constant", len(self.constants) - 1)))

    def flag(self, message: str, location: Location | None, bounds: bool = True) -> Allocation:
        self.errors.append(functools.partial(BoundsError if bounds else CheckError, message, location))
        self.flags.append(Allocation(4, slot=Slot("flag", len(self.flags))))
        return self.flags[-1]

    def add(self, step: Any, used: Sequence[Allocation]) -> None:
        self.steps.append(step)
        own = 1 << self.clock
        written: Sequence[Any] = used
        after = own - 1  # A GPU starts a loop or a branch after all that came before.
        if isinstance(step, Launch):
            after = functools.reduce(operator.or_, (x.ready for x in used), 0)
            written = [
                x for x, memory in zip(step.buffers, step.kernel.buffers, strict=True) if memory.writable
            ]
        for x in written:
            x.after, x.ready = x.after if x.users else after, after | own
        for x in used:
            x.last, x.users = self.clock, x.users | own
        self.clock += 1

    def nested(self, build: Callable[[], object]) -> tuple[Step, ...]:
        outer, self.steps = self.steps, []
        build()
        inner, self.steps = self.steps, outer
        return tuple(inner)

    def launch(self, group: Group, places: dict[Node, Place], contracted: Collection[Node] = ()) -> None:
        if group.outputs and all(x.type.size == 0 for x in group.outputs):
            return
        nodes, _ = nodes_of(group)
        checks = [node for node in nodes if node.op == "check"]
        numbered = {
            node: self.flag(node.params["message"], node.location, node.params["bounds"])
            for node in sorted(checks, key=lambda node: node.serial)
        }
        flags = {node: numbered[node] for node in checks}
        kernel, allocations = self.kernels.get(group, places, flags, contracted)
        if kernel.blocks != 0:
            locations = tuple(dict.fromkeys(node.location for node in nodes))
            self.add(Launch(kernel, tuple(allocations), locations), allocations)  # type: ignore[arg-type]

    def copy(self, type_: Type, source: Place, destination: Place | None = None) -> Place:
        destination = destination or self.allocate(type_)
        flat = Type(type_.dtype, (type_.size,))
        program = record(lambda x: [build.slice_axis(x, 0, 0, type_.size)], [flat])
        if type_.size != 0:
            (group,) = fuse(program, self.target)
            self.launch(group, {program.parameters[0]: source, program.results[0]: destination})
        return destination

    def plan(
        self, symbols: tuple[extents.Expr, ...], arguments: int, results: Sequence[tuple[Type, Place]]
    ) -> Plan:
        """Gives each allocation its slot: an output if it holds a result, or else a part of the arena."""
        outputs: list[Allocation] = []
        returned: list[Allocation] = []
        for type_, place in results:
            if place.allocation.slot and place.allocation.slot.kind == "constant":
                place = self.copy(type_, place)
            if place.allocation.slot is None:
                place.allocation.slot = Slot("output", len(outputs))
                outputs.append(place.allocation)
            returned.append(place.allocation)
        steps = join_loops(self.steps, returned, self.flags, self.target)
        lodge_in_outputs([x for x in self.allocations if x.slot is None], outputs, self.target)
        arena_bytes = share_arena([x for x in self.allocations if x.slot is None], self.target)
        return Plan(
            symbols,
            arguments,
            tuple(allocation.nbytes for allocation in outputs),
            tuple(self.constants),
            tuple(self.errors),
            arena_bytes,
            _with_slots(steps),
            _with_slots(tuple(returned)),
        )


def _with_slots(item: Any) -> Any:
    """Steps are first written with Allocations where their Slots will be."""
    if isinstance(item, Allocation):
        return item.slot
    if type(item) is tuple:
        return tuple(map(_with_slots, item))
    if isinstance(item, Step):
        return dataclasses.replace(item, **{name: _with_slots(value) for name, value in vars(item).items()})
    return item
