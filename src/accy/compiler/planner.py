"""Puts a Program's groups in order as the steps of a Plan, and decides where each stored value lives.

A value is written over another only when that one is the program's to change and is never read again: this
is how scatters, loop carries and donated arguments come to be updated in place.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, Step, While
from accy.base import extents
from accy.base.errors import AccyError, BoundsError, CheckError
from accy.base.location import Location
from accy.compiler.fuse import Group, fuse, plain_buffers, producer
from accy.compiler.launches import Kernels, nodes_of
from accy.compiler.memory import Allocation, Place, share_arena
from accy.compiler.stages import contractible, underlying
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record


def make_plan(
    program: Program, symbols: tuple[extents.Expr, ...], target: Target, donated: Collection[int]
) -> Plan:
    planner = _Planner(target)
    arguments = [
        Place(Allocation(x.type.nbytes, slot=Slot("argument", n))) for n, x in enumerate(program.parameters)
    ]
    region = _Region(planner, program, arguments, [arguments[position] for position in donated])
    results = region.run(reuse_for_results=True)
    outputs: list[Allocation] = []
    for position, (place, x) in enumerate(zip(results, program.results, strict=True)):
        if place.allocation.slot and place.allocation.slot.kind == "constant":
            place = results[position] = planner.copy(x.type, place)
        if place.allocation.slot is None:
            place.allocation.slot = Slot("output", len(outputs))
            outputs.append(place.allocation)
    arena_bytes = share_arena(
        [allocation for allocation in planner.allocations if allocation.slot is None], target
    )
    return Plan(
        symbols,
        len(arguments),
        tuple(allocation.nbytes for allocation in outputs),
        tuple(planner.constants),
        tuple(planner.errors),
        arena_bytes,
        _with_slots(tuple(planner.steps)),
        _with_slots(tuple(place.allocation for place in results)),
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


def _with_copies(program: Program, given: dict[Node, Place], destinations: Sequence[Place]) -> Program:
    """Makes a node of each copy that the results will need, so that it can share a kernel with other work."""
    results, copies, placed = list(program.results), [], set(given)
    for n, x in enumerate(map(underlying, program.results)):
        if x in placed and given.get(x) != destinations[n]:
            results[n] = p.slice(x, start=(0,) * x.ndim, shape=x.shape, step=(1,) * x.ndim)
            copies.append(results[n])
        placed.add(x)
    return Program(program.parameters, (*program.nodes, *copies), tuple(results))


def _origin(arm: Program, position: int) -> int:
    """The position of the parameter that a result is, but for scatters into it; or else -1."""
    x = underlying(arm.results[position])
    while x.op == "scatter":
        x = underlying(x.operands[0])
    return arm.parameters.index(x) if x.op == "parameter" else -1


class _Planner:
    """What all the regions of one plan share."""

    def __init__(self, target: Target) -> None:
        self.target, self.kernels = target, Kernels(target)
        self.steps: list[Any] = []
        self.allocations: list[Allocation] = []
        self.constants: list[np.ndarray] = []
        self.errors: list[Callable[[], AccyError]] = []
        self.clock = self.loops = 0

    def allocate(self, type_: Type) -> Place:
        self.allocations.append(Allocation(type_.nbytes, self.clock, self.clock))
        return Place(self.allocations[-1])

    def constant(self, value: np.ndarray) -> Place:
        self.constants.append(value)
        return Place(Allocation(value.nbytes, slot=Slot("constant", len(self.constants) - 1)))

    def flag(self, message: str, location: Location | None, bounds: bool = True) -> Allocation:
        self.errors.append(functools.partial(BoundsError if bounds else CheckError, message, location))
        return Allocation(4, slot=Slot("flag", len(self.errors) - 1))

    def add(self, step: Any, used: Sequence[Allocation]) -> None:
        self.steps.append(step)
        for allocation in used:
            allocation.last = self.clock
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
        kernel, allocations = self.kernels.get(
            group, places, {node: numbered[node] for node in checks}, contracted
        )
        if kernel.blocks != 0:
            locations = tuple(dict.fromkeys(node.location for node in nodes))
            self.add(Launch(kernel, tuple(allocations), locations), allocations)  # type: ignore[arg-type]

    def copy(self, type_: Type, source: Place, destination: Place | None = None) -> Place:
        destination = destination or self.allocate(type_)
        program = record(
            lambda x: [build.slice_axis(x, 0, 0, type_.size)], [Type(type_.dtype, (type_.size,))]
        )
        if type_.size != 0:
            (group,) = fuse(program, self.target)
            self.launch(group, {program.parameters[0]: source, program.results[0]: destination})
        return destination

    def run_into(
        self,
        program: Program,
        arguments: Sequence[Place],
        owned: Sequence[Place],
        destinations: Sequence[Place],
    ) -> None:
        """Runs a body, and leaves its results at `destinations`, which may be where its arguments were."""
        program = _with_copies(program, dict(zip(program.parameters, arguments, strict=True)), destinations)
        results = _Region(self, program, arguments, owned, destinations).run()
        moves = [
            move
            for move in zip(program.result_types, results, destinations, strict=True)
            if move[1] != move[2]
        ]
        overwritten = {destination.allocation for _, _, destination in moves}
        sources = [self.copy(type_, at) if at.allocation in overwritten else at for type_, at, _ in moves]
        for (type_, _, destination), source in zip(moves, sources, strict=True):
            self.copy(type_, source, destination)


class _Region:
    """One Program: the whole, or the body of a loop or branch."""

    def __init__(
        self,
        planner: _Planner,
        program: Program,
        arguments: Sequence[Place],
        owned: Sequence[Place],
        destinations: Sequence[Place] = (),
    ) -> None:
        self.planner, self.program = planner, program
        self.groups = fuse(program, planner.target)
        self.results = list(map(underlying, program.results))
        self.destinations = dict(zip(self.results, destinations, strict=False))
        self.owned = {place.allocation for place in owned}
        self.last_read: dict[Node, float] = {
            x: turn for turn, group in enumerate(self.groups) for x in group.inputs
        }
        self.last_read |= dict.fromkeys(self.results, math.inf)
        self.needed_until: dict[Allocation, float] = {}
        self.places: dict[Node, Place] = {}
        self.turn = 0
        for x, place in zip(program.parameters, arguments, strict=True):
            self.put(x, place)

        self.contracted = contractible(program) - {
            stage.node for group in self.groups for stage in group.stages
        }

    def put(self, value: Node, place: Place) -> None:
        self.places[value] = place
        self.needed_until[place.allocation] = max(
            self.needed_until.get(place.allocation, -1), self.last_read.get(value, -1)
        )

    def place(self, value: Node) -> Place:
        value = underlying(value)
        if value not in self.places:
            self.put(value, self.planner.constant(value.params["value"]))
        return self.places[value]

    def fresh(self, type_: Type) -> Place:
        place = self.planner.allocate(type_)
        self.owned.add(place.allocation)
        return place

    def run(self, reuse_for_results: bool = False) -> list[Place]:
        for turn, group in enumerate(self.groups):
            self.turn, node = turn, group.stages[0].node
            for x in group.inputs:
                self.place(x)
            if group.space is None and not group.call:
                results = getattr(self, node.op)(group, node, **node.params)
                for x in group.outputs:
                    self.put(x, results[x.params.get("index", 0)])
                continue
            updated = self.updated_places(group)
            for x in group.outputs:
                place = updated.get(x) or self.existing_place(x, group, reuse_for_results)
                self.put(x, place or self.fresh(x.type))
            self.planner.launch(group, self.places, self.contracted)
        return [self.place(x) for x in self.results]

    # Working in place

    def is_spent(self, place: Place) -> bool:
        """Whether nothing after the current group needs what is there."""
        return self.needed_until.get(place.allocation, -1) <= self.turn

    def existing_place(self, value: Node, group: Group, reuse_for_results: bool) -> Place | None:
        candidates = [self.destinations[value]] if value in self.destinations else []
        if reuse_for_results and self.last_read.get(value) == math.inf:
            donated = (x for x in group.inputs if x.op == "parameter" and x.type == value.type)
            candidates += [self.places[x] for x in donated if self.places[x].allocation in self.owned]
        return next(
            (
                place
                for place in candidates
                if self.is_spent(place) and self.can_overwrite(place, value, group)
            ),
            None,
        )

    def can_overwrite(self, place: Place, value: Node, group: Group) -> bool:
        """Whether the group reads each element there only just before it writes that element."""
        reads = [
            (stage, read)
            for stage in group.stages
            for read in stage.reads
            if read.node in self.places and self.places[read.node].allocation is place.allocation
        ]
        single_sweep = not any(stage.reduces for stage in group.stages)
        return all(
            single_sweep and stage.is_aligned(read) and read.node.dtype == value.dtype
            for stage, read in reads
        )

    def may_change(self, place: Place, others: Sequence[Place]) -> bool:
        shared = any(other.allocation is place.allocation for other in others)
        return place.allocation in self.owned and self.is_spent(place) and not shared

    def changeable(self, value: Node, others: Sequence[Node]) -> Place:
        """The value, at a place that the current group may change while it reads `others`."""
        place = self.place(value)
        if self.may_change(place, list(map(self.place, others))):
            return place
        return self.planner.copy(value.type, place, self.fresh(value.type))

    def updated_places(self, group: Group) -> dict[Node, Place]:
        """Where those results of a family's kernel are that start as its operands."""
        call, places = group.call, {}
        if call is None or not (count := call.params["instance"].updated):
            return {}
        for x, position in zip(call.operands, plain_buffers(call)[-count:], strict=False):
            others = [read.node for stage in group.stages for read in stage.reads if read.node in self.places]
            others.remove(underlying(x))
            places[position] = self.changeable(x, others)
        results = (x for x in group.outputs if producer(x) is call)
        return {x: places[x.params["index"]] for x in results if x.params["index"] in places}

    def scatter(self, group: Group, node: Node, **_: Any) -> list[Place]:
        (stage,) = group.stages
        place = self.changeable(node.operands[0], [x for x, _ in stage.reads[1:]])
        places = self.places | {node: place}
        self.planner.launch(
            dataclasses.replace(group, stages=[dataclasses.replace(stage, reads=stage.reads[1:])]),
            places,
            self.contracted,
        )
        return [place]

    # Control flow

    def carried(self, operands: Sequence[Node], count: int) -> list[Place]:
        return [
            self.changeable(x, [*operands[:n], *operands[n + 1 :]]) for n, x in enumerate(operands[:count])
        ]

    def add(self, step: Any, *places: Place) -> None:
        self.planner.add(step, [place.allocation for place in places])

    def scan(
        self,
        group: Group,
        node: Node,
        *,
        body: Program,
        length: extents.Extent,
        carries: int,
        mapped: int,
        reverse: bool,
    ) -> list[Place]:
        planner, carried = self.planner, self.carried(node.operands, carries)
        stacks = [self.fresh(Type(y.dtype, (length, *y.shape))) for y in body.results[carries:]]
        given = [self.place(x) for x in node.operands[carries:]]
        counter = extents.symbol(f"%step{planner.loops}", 0, length - 1)
        step = length - 1 - counter if reverse else counter

        def sliced(places: Sequence[Place], nodes: Sequence[Node]) -> list[Place]:
            return [
                Place(at.allocation, at.offset + step * x.type.size)
                for at, x in zip(places, nodes, strict=False)
            ]

        arguments = [*carried, *sliced(given[:mapped], body.parameters[carries:]), *given[mapped:]]
        destinations = [*carried, *sliced(stacks, body.results[carries:])]
        if length != 0:
            planner.loops += 1
            steps = planner.nested(lambda: planner.run_into(body, arguments, carried, destinations))
            planner.loops -= 1
            self.add(Repeat(counter, length, steps), *arguments, *destinations)
        return [*carried, *stacks]

    def while_loop(self, group: Group, node: Node, *, test: Program, body: Program) -> list[Place]:
        planner, carried = self.planner, self.carried(node.operands, len(body.results))
        arguments = [*carried, *map(self.place, node.operands[len(carried) :])]
        holds = self.fresh(test.result_types[0])
        testing = planner.nested(lambda: planner.run_into(test, arguments, [], [holds]))
        steps = planner.nested(lambda: planner.run_into(body, arguments, carried, carried))
        self.add(While(testing, holds.allocation, steps), holds, *arguments)  # type: ignore[arg-type]
        return carried

    def whole(self, value: Node) -> Place:
        """The value at the start of an allocation, where a step that is not a kernel can find it."""
        place = self.place(value)
        return place if place.offset == 0 else self.planner.copy(value.type, place)

    def cond(self, group: Group, node: Node, *, if_true: Program, if_false: Program) -> list[Place]:
        planner, holds, arguments = (
            self.planner,
            self.whole(node.operands[0]),
            list(map(self.place, node.operands[1:])),
        )
        free = {
            position: place
            for position, place in enumerate(arguments)
            if self.may_change(place, [*arguments[:position], *arguments[position + 1 :], holds])
        }
        results = []
        for n, type_ in enumerate(if_true.result_types):
            origins = [at for arm in (if_true, if_false) if (at := _origin(arm, n)) in free]
            results.append(free.pop(origins[0]) if origins else self.fresh(type_))
        arms = [
            planner.nested(functools.partial(planner.run_into, arm, arguments, results, results))
            for arm in (if_true, if_false)
        ]
        self.add(Branch(holds.allocation, *arms), holds, *arguments, *results)  # type: ignore[arg-type]
        return results

    def run_kernel(
        self,
        group: Group,
        node: Node,
        *,
        kernel: Kernel,
        results: Sequence[Type],
        cleared: Sequence[bool],
        failures: Any,
    ) -> list[Place]:
        planner, operands, count = self.planner, node.operands, len(node.operands) - sum(cleared)
        zeros = (
            self.changeable(x, [*operands[:n], *operands[n + 1 :]])
            for n, x in enumerate(operands)
            if n >= count
        )
        outputs = [next(zeros) if clear else self.fresh(x) for x, clear in zip(results, cleared, strict=True)]
        outputs = [
            at if at.offset == 0 else planner.copy(x, at) for x, at in zip(results, outputs, strict=True)
        ]
        inputs = list(map(self.whole, operands[:count]))
        written = iter([*(place.allocation for place in outputs), *(planner.flag(*x) for x in failures)])
        read = (place.allocation for place in inputs)
        buffers: Any = tuple(next(written if memory.writable else read) for memory in kernel.buffers)
        if kernel.blocks != 0:
            self.add(Launch(kernel, buffers, (node.location,)), *inputs, *outputs)
        return outputs

    def print(self, group: Group, node: Node, *, text: str) -> list[Place]:
        places, types = list(map(self.whole, node.operands)), tuple(x.type for x in node.operands)
        buffers: Any = tuple(place.allocation for place in places)
        self.add(HostCall(lambda *arrays: print(text.format(*arrays)), buffers, types), *places)
        return []
