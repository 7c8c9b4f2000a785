"""Turns a group of stages into a Kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import Extent
from accy.compiler import indexing, mappings
from accy.compiler.domain import analyse, levels
from accy.compiler.elements import Elements, Prologue, all_hold, coordinates, within
from accy.compiler.fuse import Group, Space, producer
from accy.compiler.indexing import Range
from accy.compiler.mappings.protocol import Banded, Point
from accy.compiler.stages import Stage
from accy.compiler.totals import Accumulator, accumulate, chooser, combined
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.schedules import BLOCK_WORK
from accy.library.family import Unused
from accy.tensor import primitives as p
from accy.tensor.node import Node

# An update by itself takes about as long as so many operations on each lane of a vector.
_UPDATE_COST = 64


def lower(
    group: Group,
    buffers: Mapping[Node, k.Buffer],
    flags: Mapping[Node, k.Buffer],
    contracted: Container[Node],
) -> None:
    """Builds the body of the current kernel. `buffers` has one for each of the group's inputs and outputs."""
    outputs = {x: buffers[x].reshape(x.type.size) for x in group.outputs}
    elements = Elements({x: buffers[x] for x in group.inputs}, flags, contracted)
    if call := group.call:
        _lower_call(call, group, elements, buffers, outputs)
    elif group.space is None:
        _lower_scatter(group.stages[0], elements, buffers[group.stages[0].node], k.target())
    else:
        _Sweeps(group, group.space, elements, outputs).build()


def _evaluate(stages: Sequence[Stage], position: Extent, elements: Elements) -> dict[Node, Scalar]:
    """Computes each stage's element at a position, and leaves it at hand for the stages after it."""
    found = {}
    for stage in stages:
        value = found[stage.node] = elements.compute(stage.node, indexing.unflatten(position, stage.domain))
        elements.at_hand[stage.node] = lambda value=value: value  # type: ignore[misc]
    return found


def _store(values: Mapping[Node, Scalar], position: Extent, outputs: Mapping[Node, k.Buffer]) -> None:
    """Comes after every load of an element, since an output may have taken over the buffer of an input."""
    for node, value in values.items():
        if node in outputs:
            outputs[node][position] = value


# Families


@dataclass(frozen=True)
class _Epilogue:
    """The Sink for a family's result, which computes the stages that follow from each element."""

    result: Node
    stages: Sequence[Stage]
    elements: Elements
    outputs: Mapping[Node, k.Buffer]

    def __setitem__(self, at: Any, value: Scalar) -> None:
        position = indexing.flatten(within(coordinates(at), self.result.shape), self.result.shape)
        value = k.convert(value, self.result.dtype)
        self.elements.at_hand[self.result] = lambda: value
        _store({self.result: value} | _evaluate(self.stages, position, self.elements), position, self.outputs)

    @property
    def cost(self) -> int:
        return sum(stage.cost for stage in self.stages)

    @property
    def streams(self) -> list[k.Buffer]:
        streamed = (read.node for stage in self.stages for read in stage.reads if stage.is_aligned(read))
        return [self.elements.buffers[x] for x in dict.fromkeys(streamed) if x in self.elements.buffers]

    def prefetch(self, at: Any) -> None:
        """Only a CPU fetches the cache lines that it is about to overwrite."""
        position = indexing.flatten(tuple(map(k.index, at)), self.result.shape)
        for buffer in (*self.streams, *(() if k.target().gpu else self.outputs.values())):
            buffer.reshape(self.result.type.size).prefetch(position)


def _lower_call(
    call: Node,
    group: Group,
    elements: Elements,
    buffers: Mapping[Node, k.Buffer],
    outputs: Mapping[Node, k.Buffer],
) -> None:
    instance, stages = call.params["instance"], [stage for stage in group.stages if stage.node is not call]
    sinks: list[Any] = [Unused()] * len(instance.results)
    for result in [*group.outputs, *(x for stage in stages for x, _ in stage.reads)]:
        if producer(result) is call:
            position = result.params["index"]
            if stages and position == 0:
                sinks[position] = _Epilogue(result, stages, elements, outputs)
            else:
                sinks[position] = buffers[result]
    inputs = Elements(elements.buffers, elements.flags, elements.contracted)
    sources = [Prologue(inputs, x) for x in call.operands[instance.updated :]]
    instance.body(instance.schedule, *sinks, *sources)


# Scatters


def _lower_scatter(stage: Stage, elements: Elements, out: k.Buffer, target: Target) -> None:
    """`out` starts as the operand. Updates that may collide are atomic on a GPU, and in order on a CPU."""
    node, (_, updates, *indices) = stage.node, stage.node.operands
    axes, combine, rank = node.params["axes"], node.params["combine"], indices[0].ndim
    collides = not node.params["unique"]
    space = Space.of(stage.domain, range(rank) if collides and not target.gpu else ())
    domain = dataclasses.replace(analyse(space, [stage], []), along=False, transposed=False, channels=0)
    if collides and target.gpu:
        row, lanes = extents.size(stage.domain[rank:]), target.lanes(node.dtype.itemsize)
        has_instruction = "add_vectors" in target.features and (combine, node.dtype) == (
            "add",
            dtypes.float32,
        )
        in_vectors = (
            has_instruction and axes == tuple(range(len(axes))) and extents.multiple(row) % lanes == 0
        )
        domain = dataclasses.replace(domain, itemsize=target.vector_bytes // (lanes if in_vectors else 1))
    mapping = mappings.choose(domain, target)

    def update(point: Point) -> None:
        index = indexing.unflatten(space.position(k.index(point.row), k.index(point.term)), stage.domain)
        wanted, lengths = [k.index(elements.get(x, index[:rank])) for x in indices], p.lengths(node, axes)
        value = elements.get(updates, index)
        for _ in k.when(all_hold(list(map(Range, wanted, lengths)))):
            at = indexing.merged(axes, within(wanted, lengths), index[rank:])
            if collides and target.gpu:
                out.atomic(combine, at, value)
            else:
                out[at] = k.apply(combine, out[at], value) if combine else value

    if collides and not target.gpu and node.ndim - 1 in axes and space.rows != 1:
        _row_by_row(space, update)
        return
    for tile in mapping.tiles():
        for segment in mapping.segments(tile):
            for point in mapping.sweep(tile, segment) if any(space.reduced) else mapping.rows(tile):
                update(point)


def _row_by_row(space: Space, update: Callable[[Point], None]) -> None:
    """Updates along the last axis go one by one, as lanes would each be in a row, and a cache line, apart."""
    height = extents.maximum(BLOCK_WORK // _UPDATE_COST // extents.maximum(space.terms, 1), 1)
    top, count = k.piece(k.blocks(extents.ceil_div(space.rows, height)), height, space.rows)
    for row in k.serial(count):
        for term in k.serial(space.terms):
            update(Point(k.assume(top + row, 0, space.rows - 1), 0, term))


# Elementwise work and reductions


class _Sweeps:
    """A row is worked on in levels. Each computes the narrow stages that it can, then sweeps the row for the
    reductions and wide outputs that those allow; the next level has the reductions' results."""

    def __init__(
        self, group: Group, space: Space, elements: Elements, outputs: Mapping[Node, k.Buffer]
    ) -> None:
        self.stages, self.space, self.elements, self.outputs = group.stages, space, elements, outputs
        self.mapping = mappings.choose(analyse(space, group.stages, group.outputs), k.target())
        self.down_columns = space.reduced[-1:] == (False,)
        self.row_values: dict[Node, k.Buffer] = {}
        self.cells: dict[Node, k.Buffer] = {}
        """The wide values that are kept from one sweep for a later one."""
        self.tallies: dict[Node, Any] = {}
        self.quiet: list[Stage] | None = None
        """The goals of the first sweep that finds its row in cache."""
        self.levels = levels(group.stages)
        self.wide = {stage.node: stage for stage in self.stages if space.is_wide(stage) and not stage.reduces}

    def build(self) -> None:
        goals = [self.goals(level) for level in range(max(self.levels.values()) + 1)]
        picks = [self.picks(goals[: level + 1]) for level in range(len(goals))]
        goals = [[x for x in wanted if x not in picked] for wanted, picked in zip(goals, picks, strict=True)]
        self.quiet = next((wanted for wanted in goals[1:] if wanted), None)
        with contextlib.ExitStack() as around:
            if self.mapping.staged_rows:
                around.enter_context(self.staging(self.mapping.staged_rows))
            for stage in filter(self.space.tallies, self.stages):
                around.enter_context(self.tallying(stage))
            for tile in self.mapping.tiles():
                for level in range(len(goals)):
                    self.narrow(tile, level)
                    for stage in picks[level]:
                        self.pick(tile, stage)
                    if goals[level]:
                        self.sweep(tile, goals[level], [x for later in goals[level + 1 :] for x in later])

    def picks(self, goals: Sequence[Sequence[Stage]]) -> list[Stage]:
        """The last level's sums that need only look up one term, before anything can overwrite it."""
        if not extents.at_most(1, self.space.terms) or any(not x.reduces for wanted in goals for x in wanted):
            return []
        found = [stage for stage in goals[-1] if not self.space.tallies(stage) and chooser(stage)]
        return found if len(found) < len(goals[-1]) else []  # A team must still meet before it stores.

    def pick(self, tile: Any, stage: Stage) -> None:
        elements, label = self.elements, chooser(stage)
        assert label is not None
        total = k.local(self.mapping.own_rows, dtypes.widened(stage.node.dtype))
        for point in self.mapping.rows(tile):
            self.recall(point, cells=False)
            start = indexing.unflatten(self.space.position(k.index(point.row), 0), stage.domain)
            term = extents.minimum(
                extents.maximum(k.index(elements.get(label, start)), 0), self.space.terms - 1
            )
            position = self.space.position(
                k.index(point.row), k.index(k.assume(term, 0, self.space.terms - 1))
            )
            _evaluate(self.needed([stage], ())[:-1], position, elements)
            total[point.own_row] = 0
            accumulate(stage, total, point.own_row, position, elements)
        self.row_values[stage.node] = total
        if k.target().gpu and any(x.memory.writable for x in elements.buffers.values()):
            k.barrier()

    @contextlib.contextmanager
    def tallying(self, stage: Stage) -> Iterator[None]:
        """Keeps a total in each of the band's columns, and stores them after its last row."""
        mapping, node = self.mapping, stage.node
        assert isinstance(mapping, Banded)
        totals = self.tallies[node] = mapping.cells(dtypes.widened(node.dtype))
        assert totals is not None

        def columns() -> Iterator[Point]:
            row = mapping.first_row()
            return (point for segment in mapping.segments(row) for point in mapping.sweep(row, segment))

        for point in columns():
            totals[point.cell] = identity(node.params["combine"], totals.dtype)
        yield
        for point in columns():
            band = point.row // self.space.band
            self.outputs[node][band * k.lift(self.space.terms) + point.term] = totals[point.cell]

    @contextlib.contextmanager
    def staging(self, rows: int) -> Iterator[None]:
        """Puts copies of the block's rows in the place of the streamed arrays. They move in whole vectors."""
        size, total = rows * self.space.terms, extents.size(self.space.shape)
        start = k.blocks(extents.ceil_div(self.space.rows, rows)) * size
        span = k.Span(start, size, total, extents.multiple(size))
        k.threads(self.mapping.threads)

        def copy_of(array: k.Buffer) -> k.Buffer:
            room = k.shared(extents.bounds(size)[1], array.dtype)
            return k.Buffer(room.memory, array.extents, -k.index(start))

        inputs = {x: self.elements.buffers[x] for x in self.streamed_inputs(self.stages)}
        outputs = {x: self.outputs[x] for x in self.wide if x in self.outputs}
        copies = {x: copy_of(array) for x, array in (inputs | outputs).items()}
        self.elements.buffers = {**self.elements.buffers, **{x: copies[x] for x in inputs}}
        self.outputs = {**self.outputs, **{x: copies[x] for x in outputs}}
        for at in k.together(span) if inputs else ():
            for x, array in inputs.items():
                copies[x].reshape(total)[at] = array.reshape(total)[at]
        yield
        for at in k.together(span) if outputs else ():
            for x, array in outputs.items():
                array[at] = copies[x][at]

    def goals(self, level: int) -> list[Stage]:
        return [
            stage
            for stage in self.stages
            if self.levels[stage.node] == level + stage.reduces
            and (stage.reduces or (stage.node in self.wide and stage.node in self.outputs))
        ]

    def needed(self, goals: Sequence[Stage], known: Container[Node]) -> list[Stage]:
        """The goals, and the wide stages that they are computed from, short of the `known` ones."""
        wanted = {stage.node for stage in goals}
        for stage in reversed(self.stages):
            if stage.node in wanted:
                wanted.update(x for x, _ in stage.reads if x in self.wide and x not in known)
        return [stage for stage in self.stages if stage.node in wanted]

    def recall(self, point: Point, cells: bool = True) -> None:
        """Puts at hand what earlier levels kept. Each is loaded only if it is asked for."""

        def row_value(node: Node) -> Scalar:
            return k.convert(self.row_values[node][point.own_row], node.dtype)

        def cell(node: Node) -> Scalar:
            return self.cells[node][point.cell]

        self.elements.at_hand = {node: functools.partial(row_value, node) for node in self.row_values}
        self.elements.at_hand |= {node: functools.partial(cell, node) for node in self.cells if cells}

    def narrow(self, tile: Any, level: int) -> None:
        wide = self.wide.keys() | self.tallies.keys()
        here = [x for x in self.stages if self.levels[x.node] == level and x.node not in wide]
        stages = [stage for stage in here if not stage.reduces]
        later = {x for stage in self.stages if stage not in stages for x, _ in stage.reads}
        nodes = (stage.node for stage in stages)
        kept = {x: k.local(self.mapping.own_rows, x.dtype) for x in nodes if x in later}
        reduced = [stage.node for stage in here if stage.reduces and stage.node in self.outputs]
        for point in self.mapping.rows(tile) if stages or reduced else ():
            self.recall(point)
            values = {node: self.elements.get(node, ()) for node in reduced}
            values |= _evaluate(stages, k.index(point.row), self.elements)
            for node, buffer in kept.items():
                buffer[point.own_row] = values[node]
            for _ in k.when(self.mapping.is_leader()):
                _store(values, k.index(point.row), self.outputs)
        self.row_values |= kept

    def sweep(self, tile: Any, goals: Sequence[Stage], later_goals: Sequence[Stage]) -> None:
        mapping, elements, stages = self.mapping, self.elements, self.needed(goals, self.cells)
        wide = [stage for stage in stages if not stage.reduces]
        stored = [stage.node for stage in goals if not stage.reduces]
        computed = {stage.node for stage in wide}
        again = {x for stage in self.needed(later_goals, computed | set(self.cells)) for x, _ in stage.reads}
        inputs = [x for x in self.streamed_inputs(stages) if x not in self.cells] if mapping.unrolled else []
        self.fetch(tile, inputs)
        kept = {x.node: cells for x in wide if x.node in again and (cells := mapping.cells(x.node.dtype))}
        sums = [Accumulator(x, mapping) for x in stages if x.reduces and x.node not in self.tallies]

        for segment in mapping.segments(tile):
            for point in mapping.sweep(tile, segment):
                self.recall(point)
                position = self.space.position(k.index(point.row), k.index(point.term))
                values = _evaluate(wide, position, elements)
                for accumulator in sums:
                    accumulate(accumulator.stage, accumulator.slots, point.slot, position, elements)
                for stage in (stage for stage in goals if stage.node in self.tallies):
                    accumulate(stage, self.tallies[stage.node], point.cell, position, elements)
                for x, buffer in kept.items():
                    buffer[point.cell] = values[x]
                _store({x: values[x] for x in stored}, position, self.outputs)
                if mapping.ahead and not k.target().gpu and (goals is self.quiet or self.down_columns):
                    self.prefetch(position, stored)
            for accumulator in sums:
                accumulator.end_segment(segment)
        self.cells |= kept
        self.row_values |= combined(sums, mapping)

    def fetch(self, tile: Any, inputs: Sequence[Node]) -> None:
        """Loads the thread's whole share first, so that no load waits behind the guard of an earlier step."""
        cells = {x: cells for x in inputs if (cells := self.mapping.cells(x.dtype))}
        for point in self.mapping.sweep(tile, 0) if cells else ():
            position = self.space.position(k.index(point.row), k.index(point.term))
            for x, buffer in cells.items():
                buffer[point.cell] = self.elements.get(x, indexing.unflatten(position, x.shape))
                if self.mapping.ahead:
                    self.prefetch_input(x, position)
        self.cells |= cells

    def prefetch_input(self, x: Node, position: Extent) -> None:
        distance = self.mapping.ahead * (self.space.shape[-1] if self.down_columns else self.space.terms)
        self.elements.buffers[x].reshape(x.type.size).prefetch(position + distance)

    def prefetch(self, position: Extent, stored: Container[Node]) -> None:
        """A row's second sweep finds it in cache, so memory is free to fetch what comes next."""
        for x in self.streamed_inputs(self.stages):
            self.prefetch_input(x, position)
        for x in (x for x in self.wide if x in self.outputs and not self.down_columns):
            self.outputs[x].prefetch(position + self.space.terms * (x in stored))

    def streamed_inputs(self, stages: Sequence[Stage]) -> list[Node]:
        """The inputs of these stages that the whole group reads only element for element."""
        irregular = {
            read.node
            for stage in self.stages
            for read in stage.reads
            if not (self.space.is_wide(stage) and self.space.follows(stage, read))
        }
        read = (x for stage in stages for x, _ in stage.reads)
        return list(dict.fromkeys(x for x in read if x in self.elements.buffers and x not in irregular))
