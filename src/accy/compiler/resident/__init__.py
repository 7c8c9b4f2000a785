"""Runs a whole loop inside one kernel, with its carry in registers.

That is possible when the long axes of the carry are a *batch*: when each place on them depends on that place
alone. A lane or thread then takes one place, and everything along the short axes is written out as scalars.
No analysis proves it. The kernel is simply built, and gives up when it needs an element from another place.
"""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents, location
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import ceil_div, estimate
from accy.compiler import indexing
from accy.compiler.elements import within
from accy.compiler.resident.batch import Batch, Coupled
from accy.compiler.resident.place import Output, Place
from accy.compiler.simplify import POINTWISE
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Instance
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import nodes_inside, subprograms

# Axes up to each of these lengths in turn are tried as short ones.
_SHORT = (8, 32, 64)

# The most scalar operations in a step. Without a batch they run one at a time, and kernels soon do better.
_MOST_WORK, _MOST_SERIAL_WORK = 6000, 600
_MOST_CARRIED = 160

# A CPU takes seconds to compile more maths functions than this in a step. It needs so many steps, over all
# the places, to repay that.
_MOST_MATHS, _MANY_STEPS = 100, 2**17

# A block is one to four subgroups on a GPU. On a CPU, this many vectors hide the latency of an operation.
_FEWEST_THREADS, _MOST_THREADS = 32, 128
_MOST_VECTORS = 4

# A gather takes as long to compile as dozens of operations, so an operand may need only so many.
_MOST_GATHERED = 64

# Addresses that are a multiple of this apart share a set of the nearest cache.
_WAY_BYTES = 4096

# What a while_loop is taken to run for, when weighing whether its operands are worth storing.
_ASSUMED_STEPS = 64


def resident(node: Node, target: Target, returned: Container[int] = ()) -> list[Node] | None:
    """The results of a scan or while_loop from one kernel, if that can be done.

    Those at the positions `returned` leave the Program, and so are stored in their own order of axes.
    """
    assert isinstance(node.types, tuple)
    carried = node.types[: node.params.get("carries", len(node.types))]
    checks = tuple(inner for inner in nodes_inside(node) if inner.op == "check")
    for short in _SHORT:
        batch = Batch.of((x.shape for x in carried), short)
        work = sum(map(batch.work, subprograms(node)))
        held = sum(batch.held(x.shape) for x in carried)
        fits = work <= (_MOST_WORK if batch.shape else _MOST_SERIAL_WORK) and held <= _MOST_CARRIED
        if fits and (target.gpu or _repays_its_maths(node, batch)):
            words = sum(batch.held(x.shape) * max(1, x.dtype.itemsize // 4) for x in carried)
            loop = _Loop(node, batch, _width(batch, words, target), checks, returned)
            if loop.is_possible(target):
                return loop.results(target)
    return None


def _repays_its_maths(loop: Node, batch: Batch) -> bool:
    maths = (x for x in nodes_inside(loop) if x.op in ELEMENTWISE and not ELEMENTWISE[x.op].native)
    steps = extents.size(batch.shape) * loop.params.get("length", _ASSUMED_STEPS)
    return sum(batch.held(x.shape) for x in maths) <= _MOST_MATHS or estimate(steps) >= _MANY_STEPS


def _width(batch: Batch, words: int, target: Target) -> int:
    """Places for each block. A step is a chain of dependent operations, so a core runs several vectors."""
    count, lanes = extents.size(batch.shape), target.lanes(4)
    if target.gpu:
        for_two_blocks_a_core = power_of_two(estimate(count) // (2 * target.cores))
        return min(max(_FEWEST_THREADS, for_two_blocks_a_core), _MOST_THREADS) if batch.shape else 1
    in_half_the_registers = target.vector_registers // (2 * max(words, 1))
    for_each_core = estimate(count) // (lanes * target.cores)
    vectors = max(1, min(_MOST_VECTORS, in_half_the_registers, for_each_core))
    return min(lanes * (1 << vectors.bit_length() - 1), power_of_two(extents.bounds(count)[1]))


def _collides(x: Node) -> bool:
    """Whether it is a transpose whose lanes would all read through one set of a CPU's nearest cache."""
    if x.op != "transpose" or x.params["axes"][0] == 0:
        return False
    pitch = extents.size(x.operands[0].shape[x.params["axes"][0] :]) * x.dtype.itemsize
    return extents.multiple(pitch) % _WAY_BYTES == 0


@dataclass(frozen=True)
class _Loop:
    node: Node
    batch: Batch
    width: int
    checks: tuple[Node, ...]
    returned: Container[int]

    def __repr__(self) -> str:
        return f"({self.node.op} over {self.batch.shape}, {self.width} at a time)"

    @functools.cached_property
    def orders(self) -> list[tuple[int, ...]]:
        """The order in which each result's axes are stored. A stack has the batch last, for whole vectors."""
        assert isinstance(self.node.types, tuple)
        carries = self.node.params.get("carries", len(self.node.types))
        orders = [tuple(range(len(x.shape))) for x in self.node.types]
        for position, y in enumerate(self.node.params["body"].results[carries:], carries):
            long = [axis + 1 for axis in self.batch.long_axes(y.shape) if position not in self.returned]
            orders[position] = (*p.other_axes(y.ndim + 1, long), *long)
        return orders

    @property
    def types(self) -> tuple[Type, ...]:
        """The results, and then for each check whether it failed at each place."""
        assert isinstance(self.node.types, tuple)
        stored = (
            Type(x.dtype, tuple(x.shape[a] for a in order))
            for x, order in zip(self.node.types, self.orders, strict=True)
        )
        return *stored, *[Type(dtypes.bool_, self.batch.shape)] * len(self.checks)

    @functools.cached_property
    def own(self) -> set[int]:
        """The positions of the operands of which each place needs only its own element, and at every step."""
        node, programs = self.node, list(subprograms(self.node))
        shared = {x for body in programs for y in body.nodes if y.op not in POINTWISE for x in y.operands}
        return {
            at
            for at, x in enumerate(node.operands)
            if at >= self.first_fixed and x.shape == self.batch.shape
            if not any(body.parameters[at] in shared for body in programs)
        }

    @property
    def first_fixed(self) -> int:
        """The position of the first operand that is the same at every step."""
        return self.node.params.get("carries", len(self.orders)) + self.node.params.get("mapped", 0)

    def is_possible(self, target: Target) -> bool:
        try:
            with k.Builder("trial", target):
                sinks = [k.parameter(x.dtype, x.shape, writable=True) for x in self.types]
                _kernel(self, *sinks, *(k.parameter(x.dtype, x.shape) for x in self.node.operands))
        except Coupled:
            return False
        return True

    def for_lanes(self, x: Node) -> Node:
        """An operand, copied into a layout that suits a CPU's lanes if gathering it would be slow."""
        long = self.batch.long_axes(x.shape)
        if (
            not long
            or not self.batch.holds(x.shape)
            or self.batch.held(x.shape[long[-1] :]) <= _MOST_GATHERED
        ):
            return p.materialize(x) if _collides(x) else x
        order = (*p.other_axes(x.ndim, long), *long)
        return build.transpose(p.materialize(build.transpose(x, order)), [*map(order.index, range(x.ndim))])

    def results(self, target: Target) -> list[Node]:
        node, steps = self.node, estimate(self.node.params.get("length", _ASSUMED_STEPS))
        places = estimate(extents.size(self.batch.shape))

        def times_read(position: int, x: Node) -> int:
            is_shared = not self.batch.long_axes(x.shape[-len(self.batch.shape) :])
            is_read_once = position < self.first_fixed or position in self.own
            return (1 if is_read_once else steps) * (places if is_shared else 1)

        reads = tuple(times_read(position, x) for position, x in enumerate(node.operands))
        instance = Instance("loop", _kernel, self, self.types, reads)
        operands = node.operands if target.gpu else map(self.for_lanes, node.operands)
        stored = build.results(p.custom_call(*operands, instance=instance))
        results = [
            build.transpose(x, [order.index(a) for a in range(x.ndim)])
            for x, order in zip(stored, self.orders, strict=False)
        ]
        for check, failed in zip(self.checks, stored[len(results) :], strict=True):
            holds = ~build.reduce(failed, "maximum", range(failed.ndim))
            with location.inheriting(check.location):
                results = [p.check(x, build.broadcast(holds, x.shape), **check.params) for x in results]
        return results


def _kernel(loop: _Loop, *hooks: Any) -> None:
    batch, count = loop.batch, extents.size(loop.batch.shape)
    sinks, sources = hooks[: len(loop.types)], hooks[len(loop.types) :]
    first = k.blocks(ceil_div(count, loop.width)) * loop.width
    if k.target().gpu:
        positions: Any = k.below(first + k.threads(loop.width), count)
    else:
        active = k.minimum(loop.width, k.lift(count) - first)
        positions = (first + lane for lane in k.lanes(loop.width, active))
    for position in positions:
        (position,) = within([position], (count,))
        place = Place(batch, indexing.unflatten(position, batch.shape), loop.checks)
        outputs = [
            Output(sink, order, k.lift(position) == 0, batch)
            for sink, order in zip(sinks, loop.orders, strict=False)
        ]
        operands = [place.own(x) if at in loop.own else x for at, x in enumerate(sources)]
        carry = place.run(loop.node, operands, outputs)
        for held, output in zip(carry, outputs, strict=False):
            for index in batch.indices(held.type.shape, place.index):
                output.put(index, held[index], held.type.shape)
        for flag, sink in zip(place.flags.values(), sinks[len(outputs) :], strict=True):
            sink[place.index] = flag[()]
