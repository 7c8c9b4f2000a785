"""Loops whose iterations a whole block shares: as threads on a GPU, and as SIMD lanes on a CPU.

Such a loop builds its body once as a *probe*, which is thrown away, and chooses from that whatever the
Schedule leaves open.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.base.extents import Extent, Shape, ceil_div, estimate
from accy.kernel import buffers, control, ir
from accy.kernel.buffers import Buffer
from accy.kernel.builder import Slot, current, error, target
from accy.kernel.control import Loop, below, lanes, loop, serial, strips, when
from accy.kernel.ir import Address, For, Op, Statement, While
from accy.kernel.schedules import power_of_two, schedule, team
from accy.kernel.values import Scalar, Value, assume, index, lift

Point = tuple[Scalar, ...]

# A GPU thread's share of a loop is written out up to this many points. It has four loads in flight beyond.
_WRITTEN_OUT, _IN_FLIGHT = 32, 4
# A body of so few operations mostly moves data.
_LIGHT = 24
# What a loop of unknown length is taken to run for.
_ASSUMED_STEPS = 32


@dataclass(frozen=True, eq=False)
class Span(Loop):
    """Up to `size` indices from `start`, short of `limit`. Looping over it is `together(span)`."""

    start: Scalar
    size: Extent
    limit: Extent
    unit: int
    """Runs of this many indices are likely to be aligned in memory."""

    independent = True

    @property
    def length(self) -> Extent:
        return extents.minimum(self.size, self.limit - index(self.start))

    @property
    def stop(self) -> Scalar:
        return self.start + lift(self.length)

    def __iter__(self) -> Iterator[Any]:
        return iter(together(self))


def span_of(axis: Span | Scalar) -> Span:
    if isinstance(axis, Span):
        return axis
    length = extents.maximum(index(axis), 0)
    return Span(0, length, length, extents.multiple(length))


def plain(point: Point) -> Any:
    return point[0] if len(point) == 1 else point


def within(i: Scalar, length: Extent) -> Scalar:
    """An index that a loop here keeps below `length`, in a form that spares it every bounds check."""
    with current().within(notes_needs=False):
        return assume(i, 0, length - 1)


# What a body is like


class Body(NamedTuple):
    cost: int
    itemsize: int
    """Of the widest elements that it streams."""
    loops: bool
    scalar: bool
    """Whether it has vectors or lanes of its own, so that it cannot run as lanes."""
    atomic: bool
    transposes: bool
    """Whether it runs along the last axis but one in some buffer."""
    writes: bool


def _in_turn(spans: Sequence[Span]) -> Iterator[Point]:
    if not spans:
        yield ()
        return
    for offset in serial(spans[0].size):
        for _ in when(spans[0].start + offset < lift(spans[0].limit)):
            yield from ((spans[0].start + offset, *rest) for rest in _in_turn(spans[1:]))


def probe(spans: Sequence[Span]) -> Generator[Any, None, Body]:
    builder = current()
    counters = [builder.symbol(0, span.size - 1) for span in spans]
    with builder.collecting() as statements, builder.within(slot=Slot(0, 1)):
        yield plain(tuple(span.start + lift(counter) for span, counter in zip(spans, counters, strict=True)))
    everything = list(ir.walk(statements))
    ops = [op for op in everything if isinstance(op, Op)]
    _require_independent(ops)
    accesses = [(op, x) for op in ops for x in op.operands[:1] if isinstance(x, Address)]
    outside = [(op, x) for op, x in accesses if x.memory.space != "private"]
    strides = {x: [extents.stride(x.offset, counter) for counter in counters] for _, x in outside}
    streamed = [x for x, steps in strides.items() if 1 in steps]
    across = [x for x, steps in strides.items() if steps[-2:-1] == [1] and steps[-1] not in (0, 1)]
    return Body(
        operations(statements),
        max((x.memory.dtype.itemsize for x in streamed), default=4),
        loops=any(isinstance(x, For | While) for x in everything),
        scalar=any(map(ir.has_lanes, everything)),
        atomic=any(op.name == "atomic" for op in ops),
        transposes=any(x.memory.space == "global" or not target().gpu for x in across),
        writes=any(op.name != "load" for op, _ in outside),
    )


def _require_independent(ops: Sequence[Op]) -> None:
    own = current().accumulators.union(ir.declared(ops))
    for op in ops:
        if ir.is_collective(op):
            raise KernelError(f"a loop whose iterations are shared out cannot hold a {op.name}", op.location)
        match op:
            case Op("store", _, (Address(memory), *_)) if memory.space == "private" and memory not in own:
                raise KernelError(control.SHARED_VARIABLE, op.location)


def operations(statements: Sequence[Statement]) -> int:
    """About how many operations they take."""

    def repeats(statement: Statement) -> int:
        if isinstance(statement, For):
            return max(1, estimate(statement.count))
        return _ASSUMED_STEPS if isinstance(statement, While) else 1

    return sum(1 + repeats(x) * sum(map(operations, ir.blocks_of(x))) for x in statements)


# Sharing a loop out within a block


def _over_lanes(spans: Sequence[Span], body: Body) -> Iterator[Point]:
    """On a CPU. A body that transposes runs as square patches, which the vectorizer turns in registers."""
    chosen, register = schedule(), target().lanes(body.itemsize)
    width = chosen.lanes or register * (2 if body.cost <= _LIGHT and not body.transposes else 1)
    width = min(width * (chosen.unrolled or 1), 64, power_of_two(extents.bounds(spans[-1].size)[1]))
    width = 1 if body.scalar or (body.atomic and body.cost <= _LIGHT and not chosen.lanes) else width

    def place(span: Span, offset: Scalar) -> Scalar:
        return span.start + within(offset, span.length)

    def sweep(outer: Point, first: Extent) -> Iterator[Point]:
        count = spans[-1].length - first
        for offset, lane in strips(count, width) if width > 1 else _scalars(count, body):
            with current().within(slot=Slot(lane, width)):
                yield *outer, place(spans[-1], lift(first) + offset)

    if not (body.transposes and body.cost <= _LIGHT and width > 1):
        for outer in _serially(spans[:-1]):
            yield from sweep(outer, 0)
        return
    side, (down, across) = min(width, 16), spans[-2:]
    height, length = down.length // side * side, across.length // side * side
    for outer in _serially(spans[:-2]):
        for row in serial(down.length // side):
            for column in serial(across.length // side):
                for lane in lanes(side * side):
                    i, j = place(down, side * row + lane // side), place(across, side * column + lane % side)
                    with current().within(slot=Slot(lane, side * side)):
                        yield *outer, i, j
        for top, bottom, left in ((0, height, length), (height, down.length, 0)):
            for row in serial(top, bottom) if left != across.length else ():
                yield from sweep((*outer, place(down, row)), left)


def _scalars(count: Extent, body: Body) -> Iterator[tuple[Scalar, int]]:
    """`range(count)` with no lanes, several to a pass if the loop itself would be much of the work."""
    unrolled = schedule().unrolled or (_IN_FLIGHT if body.cost <= _LIGHT else 1)
    for round_ in serial(count // unrolled):
        yield from ((round_ * unrolled + step, 0) for step in range(unrolled))
    for step in serial(count % unrolled):
        yield lift(count // unrolled * unrolled) + step, 0


def _serially(spans: Sequence[Span]) -> Iterator[Point]:
    return _in_turn([dataclasses.replace(span, size=span.length) for span in spans])


def thread_width(unit: int, body: Body) -> int:
    """A GPU thread's lanes. The simulator gives neighbours to different threads, to see their races."""
    if body.scalar:
        return 1
    streams = not (body.loops or body.transposes or "fail" in target().features)
    return schedule().lanes or (math.gcd(unit, target().lanes(body.itemsize)) if streams else 1)


def over_threads(spans: Sequence[Span], body: Body) -> Iterator[Point]:
    """Neighbouring threads take neighbouring vectors. A tile that is whole gets a copy with no guards."""
    width = thread_width(spans[-1].unit, body) if target().gpu else 1
    while width > 1 and width * team()[1] > estimate(extents.size([span.size for span in spans])):
        width //= 2

    def sweep(whole: Shape, count: Extent, first: Extent, width: int, guarded: bool) -> Iterator[Point]:
        lengths = (*whole[:-1], count)
        for item in _own_items(extents.size(lengths), width, body):
            *outer, vector = map(lift, extents.unflatten(index(item), lengths))
            for lane in lanes(width):
                offsets = map(within, (*outer, lift(first) + width * vector + lane), whole)
                point = tuple(span.start + offset for span, offset in zip(spans, offsets, strict=True))
                inside = _all(
                    [i < lift(span.limit) for i, span in zip(point[1:], spans[1:], strict=True) if guarded]
                )
                for _ in when(inside):
                    with current().within(slot=Slot(lane, width)):
                        yield point

    def sweeps(lengths: Shape, guarded: bool) -> Iterator[Point]:
        vectors, left = lengths[-1] // width, lengths[-1] % width
        yield from sweep(lengths, vectors, 0, width, guarded)
        yield from sweep(lengths, left, vectors * width, 1, guarded)

    sizes = tuple(span.size for span in spans)
    whole = _all([span.start + lift(span.size) <= lift(span.limit) for span in spans])
    for _ in when(whole):
        yield from sweeps(sizes, False)
    for _ in when(whole == 0):
        yield from sweeps((spans[0].length, *sizes[1:]), True)


def _all(conditions: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.and_, conditions, True)


def _own_items(count: Extent, width: int, body: Body) -> Iterator[Scalar]:
    """This thread's share of `range(count)`."""
    (thread, threads), unrolled = team(), schedule().unrolled
    steps = extents.bounds(ceil_div(count, threads))[1]
    if steps <= (unrolled or (1 if body.loops else _WRITTEN_OUT // width)):
        for step in range(steps):
            yield from below(step * threads + thread, count)
        return
    unrolled = unrolled or (1 if body.loops else _IN_FLIGHT)
    rounds = count // (threads * unrolled)
    for round_ in serial(rounds):
        for step in range(unrolled):
            yield (round_ * unrolled + step) * threads + thread
    for step in range(unrolled):
        yield from below((lift(rounds) * unrolled + step) * threads + thread, count)


def shared_out(spans: Sequence[Span], body: Body) -> Iterator[Point]:
    if current().outline is not None:
        with current().within(slot=Slot(0, 1)):
            yield from _in_turn(spans)
    else:
        yield from (over_threads if target().gpu or team()[1] > 1 else _over_lanes)(spans, body)


@functools.partial(loop, independent=True)
def together(*axes: Span | Scalar) -> Iterator[Any]:
    """Independent iterations over Spans or lengths, which the block shares out. All see the writes after."""
    builder, spans = current(), list(map(span_of, axes))
    if not spans:
        raise error("a loop needs at least one axis")
    if builder.slot is not None:  # A loop around this one has used the threads and lanes.
        yield from map(plain, _serially(spans))
        return
    body = yield from probe(spans)
    with builder.teamwork():
        _fence(body.writes)
        yield from map(plain, shared_out(spans, body))
        _fence(body.writes)


def _fence(needed: bool) -> None:
    if needed and team()[1] > 1:
        buffers.barrier()


# Shared memory for a block's loops


def zeros(shape: int | tuple[int, ...], dtype: DType) -> Buffer:
    """A shared array that the block has filled with zeros."""
    array = buffers.shared(shape, dtype)
    for i in together(array.memory.size):
        array.reshape(array.memory.size)[i] = 0
    return array


@dataclass(frozen=True)
class _Staged:
    copy: Buffer
    spans: Sequence[Span]

    def inner(self, at: Any) -> Point:
        at = at if isinstance(at, tuple) else (at,)
        if len(at) != len(self.spans):
            raise error(f"a tile of {len(self.spans)} axes cannot take {len(at)} indices")
        return tuple(i - span.start for i, span in zip(at, self.spans, strict=True))

    def __getitem__(self, at: Any) -> Value:
        return self.copy[self.inner(at)]


def staged(x: Buffer, *spans: Span) -> Buffer | _Staged:
    """The tile of an input that the spans mark, read as `x` is, in any order, and fast.

    A GPU copies it to shared memory if it fits, in rows of odd length, which spread a column over the banks.
    """
    if x.memory.writable or not all(isinstance(span, Span) for span in spans):
        raise error("k.staged takes an input, and a Span for each of its axes")
    *outer, last = (extents.bounds(span.size)[1] for span in spans)
    if not target().gpu or 2 * math.prod(outer) * last * x.dtype.itemsize > target().shared_bytes:
        return x
    tile = _Staged(buffers.shared((*outer, last | bool(outer)), x.dtype), spans)
    for at in together(*spans):
        tile.copy[tile.inner(at)] = x[at]
    return tile
