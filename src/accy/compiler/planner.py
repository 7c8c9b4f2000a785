"""Puts a Program's groups in order as the steps of a Plan, and decides where each stored value lives.

A value is written over another only when that one is the program's to change and is never read again: this
is how scatters, loop carries and donated arguments come to be updated in place.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, While
from accy.base import extents, world
from accy.compiler.draft import Draft
from accy.compiler.fuse import Group, fuse, plain_buffers, producer
from accy.compiler.memory import Allocation, Place
from accy.compiler.stages import contractible, underlying
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program


def make_plan(
    program: Program, symbols: tuple[extents.Expr, ...], target: Target, donated: Collection[int]
) -> Plan:
    draft = Draft(target)
    arguments = [
        Place(Allocation(x.type.nbytes, slot=Slot("argument", n))) for n, x in enumerate(program.parameters)
    ]
    region = _Region(draft, program, arguments, [arguments[position] for position in donated])
    results = region.run(reuse_for_results=True)
    return draft.plan(symbols, len(arguments), list(zip(program.result_types, results, strict=True)))


def _with_copies(program: Program, given: dict[Node, Place], destinations: Sequence[Place]) -> Program:
    """Makes a node of each copy that the results will need, so that it can share a kernel with other work."""
    results, copies, placed = list(program.results), [], set(given)
    for n, x in enumerate(map(underlying, program.results)):
        if x in placed and given.get(x) != destinations[n]:
            results[n] = p.slice(x, start=(0,) * x.ndim, shape=x.shape, step=(1,) * x.ndim)
            copies.append(results[n])
        placed.add(x)
    return Program(program.parameters, (*program.nodes, *copies), tuple(results))


def _others(items: Sequence[Any], position: int) -> list[Any]:
    return [*items[:position], *items[position + 1 :]]


def _before_scatters(x: Node) -> Node:
    x = underlying(x)
    while x.op == "scatter":
        x = underlying(x.operands[0])
    return x


def _origin(arm: Program, position: int) -> int:
    """The position of the parameter that a result is, but for scatters into it; or else -1."""
    x = _before_scatters(arm.results[position])
    return arm.parameters.index(x) if x.op == "parameter" else -1


def _is_written_after(value: Node, readers: Collection[Node], group: Group) -> bool:
    """Whether no sweep needs the `readers` after the one that writes a value, as that waits for no less."""
    reductions = {stage.node for stage in group.stages if stage.reduces}
    if not reductions or group.space is None:
        return True
    waits: dict[Node, set[Node]] = {}
    needing = set(readers)
    for stage in group.stages:
        read = {x for x, _ in stage.reads}
        waits[stage.node] = (read & reductions).union(*(waits.get(x, ()) for x in read))
        needing.update([stage.node] if read & (needing - reductions) else [])
    is_wide = any(stage.node is value and group.space.is_wide(stage) for stage in group.stages)
    return is_wide and value not in reductions and all(waits[x] <= waits[value] for x in needing)


def _updates_last(groups: Sequence[Group], owned: Collection[Node]) -> list[Group]:
    """A group that only makes results waits for the other readers of what it could overwrite."""
    last_read = {x: turn for turn, group in enumerate(groups) for x in group.inputs}

    def rank(turn: int) -> tuple[int, bool]:
        group = groups[turn]
        types = () if group.after else [x.type for x in group.outputs]
        latest = max((last_read[x] for x in group.inputs if x in owned and x.type in types), default=turn)
        return latest, latest > turn

    return [groups[turn] for turn in sorted(range(len(groups)), key=rank)]


def _run_into(
    draft: Draft,
    program: Program,
    arguments: Sequence[Place],
    owned: Sequence[Place],
    destinations: Sequence[Place],
) -> None:
    """Runs a body, and leaves its results at `destinations`, which may be where its arguments were."""
    program = _with_copies(program, dict(zip(program.parameters, arguments, strict=True)), destinations)
    results = _Region(draft, program, arguments, owned, destinations).run()
    routes = zip(program.result_types, results, destinations, strict=True)
    moves = [(type_, at, destination) for type_, at, destination in routes if at != destination]
    overwritten = {destination.allocation for _, _, destination in moves}
    sources = [draft.copy(type_, at) if at.allocation in overwritten else at for type_, at, _ in moves]
    for (type_, _, destination), source in zip(moves, sources, strict=True):
        draft.copy(type_, source, destination)


class _Region:
    """One Program: the whole, or the body of a loop or branch."""

    def __init__(
        self,
        draft: Draft,
        program: Program,
        arguments: Sequence[Place],
        owned: Sequence[Place],
        destinations: Sequence[Place] = (),
    ) -> None:
        self.draft = draft
        self.owned = {place.allocation for place in owned}
        given = zip(program.parameters, arguments, strict=True)
        changeable = {x for x, place in given if place.allocation in self.owned}
        self.groups = _updates_last(fuse(program, draft.target), changeable)
        self.results = list(map(underlying, program.results))
        wanted = dict(zip(self.results, destinations, strict=False))
        early = {_before_scatters(x): place for x, place in wanted.items() if place.allocation in self.owned}
        self.destinations = early | wanted
        self.last_read: dict[Node, float] = {
            x: turn for turn, group in enumerate(self.groups) for x in group.inputs
        }
        self.last_read |= dict.fromkeys(self.results, math.inf)
        self.needed_until: dict[Allocation, float] = {}
        self.places: dict[Node, Place] = {}
        self.turn = 0
        for x, place in zip(program.parameters, arguments, strict=True):
            self.put(x, place)
        staged = {stage.node for group in self.groups for stage in group.stages}
        self.contracted = contractible(program) - staged

    def put(self, value: Node, place: Place) -> None:
        self.places[value] = place
        so_far = self.needed_until.get(place.allocation, -1)
        self.needed_until[place.allocation] = max(so_far, self.last_read.get(value, -1))

    def place(self, value: Node) -> Place:
        value = underlying(value)
        if value not in self.places:
            self.put(value, self.draft.constant(value.params["value"]))
        return self.places[value]

    def fresh(self, type_: Type) -> Place:
        place = self.draft.allocate(type_)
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
            self.draft.launch(group, self.places, self.contracted)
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
        usable = (at for at in candidates if self.is_spent(at) and self.can_overwrite(at, value, group))
        return next(usable, None)

    def can_overwrite(self, place: Place, value: Node, group: Group) -> bool:
        """Whether the group reads each element there only just before it writes that element."""
        reads = [
            (stage, read)
            for stage in group.stages
            for read in stage.reads
            if read.node in self.places and self.places[read.node].allocation is place.allocation
        ]
        aligned = all(stage.is_aligned(read) and read.node.dtype == value.dtype for stage, read in reads)
        return not reads or (aligned and _is_written_after(value, [x.node for x, _ in reads], group))

    def may_change(self, place: Place, others: Sequence[Place]) -> bool:
        shared = any(other.allocation is place.allocation for other in others)
        return place.allocation in self.owned and self.is_spent(place) and not shared

    def changeable(self, value: Node, others: Sequence[Node]) -> Place:
        """The value, at a place that the current group may change while it reads `others`."""
        place = self.place(value)
        if self.may_change(place, list(map(self.place, others))):
            return place
        return self.draft.copy(value.type, place, self.fresh(value.type))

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
        updating = dataclasses.replace(group, stages=[dataclasses.replace(stage, reads=stage.reads[1:])])
        self.draft.launch(updating, self.places | {node: place}, self.contracted)
        return [place]

    # Control flow

    def carried(self, operands: Sequence[Node], count: int) -> list[Place]:
        return [self.changeable(operands[n], _others(operands, n)) for n in range(count)]

    def add(self, step: Any, *places: Place) -> None:
        self.draft.add(step, [place.allocation for place in places])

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
        draft, carried = self.draft, self.carried(node.operands, carries)
        stacks = [self.fresh(Type(y.dtype, (length, *y.shape))) for y in body.results[carries:]]
        given = [self.place(x) for x in node.operands[carries:]]
        counter = extents.symbol(f"%step{draft.loops}", 0, length - 1)
        step = length - 1 - counter if reverse else counter

        def sliced(places: Sequence[Place], nodes: Sequence[Node]) -> list[Place]:
            return [
                Place(at.allocation, at.offset + step * x.type.size)
                for at, x in zip(places, nodes, strict=False)
            ]

        arguments = [*carried, *sliced(given[:mapped], body.parameters[carries:]), *given[mapped:]]
        destinations = [*carried, *sliced(stacks, body.results[carries:])]
        if length != 0:
            draft.loops += 1
            steps = draft.nested(lambda: _run_into(draft, body, arguments, carried, destinations))
            draft.loops -= 1
            self.add(Repeat(counter, length, steps), *arguments, *destinations)
        return [*carried, *stacks]

    def while_loop(self, group: Group, node: Node, *, test: Program, body: Program) -> list[Place]:
        draft, carried = self.draft, self.carried(node.operands, len(body.results))
        arguments = [*carried, *map(self.place, node.operands[len(carried) :])]
        holds = self.fresh(test.result_types[0])
        testing = draft.nested(lambda: _run_into(draft, test, arguments, [], [holds]))
        steps = draft.nested(lambda: _run_into(draft, body, arguments, carried, carried))
        self.add(While(testing, holds.allocation, steps), holds, *arguments)  # type: ignore[arg-type]
        return carried

    def whole(self, value: Node) -> Place:
        """The value at the start of an allocation, where a step that is not a kernel can find it."""
        place = self.place(value)
        return place if place.offset == 0 else self.draft.copy(value.type, place)

    def cond(self, group: Group, node: Node, *, if_true: Program, if_false: Program) -> list[Place]:
        draft, holds = self.draft, self.whole(node.operands[0])
        arguments = list(map(self.place, node.operands[1:]))
        free = {
            position: place
            for position, place in enumerate(arguments)
            if self.may_change(place, [*_others(arguments, position), holds])
        }
        results = []
        for n, type_ in enumerate(if_true.result_types):
            origins = [at for arm in (if_true, if_false) if (at := _origin(arm, n)) in free]
            results.append(free.pop(origins[0]) if origins else self.fresh(type_))
        arms = [
            draft.nested(functools.partial(_run_into, draft, arm, arguments, results, results))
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
        draft, operands, count = self.draft, node.operands, len(node.operands) - sum(cleared)
        zeros = (self.changeable(operands[n], _others(operands, n)) for n in range(count, len(operands)))
        outputs = [next(zeros) if clear else self.fresh(x) for x, clear in zip(results, cleared, strict=True)]
        outputs = [
            at if at.offset == 0 else draft.copy(x, at) for x, at in zip(results, outputs, strict=True)
        ]
        inputs = list(map(self.whole, operands[:count]))
        written = iter([*(place.allocation for place in outputs), *(draft.flag(*x) for x in failures)])
        read = (place.allocation for place in inputs)
        buffers: Any = tuple(next(written if memory.writable else read) for memory in kernel.buffers)
        if kernel.blocks != 0:
            self.add(Launch(kernel, buffers, (node.location,)), *inputs, *outputs)
        return outputs

    def collective(self, group: Group, node: Node, **params: Any) -> list[Place]:
        (x,) = node.operands
        place = self.changeable(x, [])
        place = place if place.offset == 0 else self.draft.copy(x.type, place)
        buffers: Any = (place.allocation,)
        self.add(
            HostCall(functools.partial(world.exchange, **params), buffers, (x.type,), updates=True), place
        )
        return [place]

    def print(self, group: Group, node: Node, *, text: str) -> list[Place]:
        places, types = list(map(self.whole, node.operands)), tuple(x.type for x in node.operands)
        buffers: Any = tuple(place.allocation for place in places)
        self.add(HostCall(lambda *arrays: print(text.format(*arrays)), buffers, types), *places)
        return []
