"""The stable order along any axis, by a merge sort of integer keys that carry their positions.

Short runs are sorted by counting, for each key, the keys that go before it. Each later pass merges pairs of
runs. A bisection finds how many keys of either run precede any place in the result, so a merge splits into as
many independent pieces as the device can use.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library.family import Descriptor, Family, Instance, Problem, Query, Sink, Source
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import record

# Counting costs a comparison per key for each key of its run; beyond this, another merge is cheaper.
_LONGEST_RUN = 64
_THREADS = 256


@dataclass(frozen=True)
class Sort(Query):
    """The positions that sort each row stably. NaN is the greatest value, and the two zeros tie."""

    dtype: DType
    rows: Extent
    length: Extent
    descending: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(dtypes.int64, (self.rows, self.length)),)


@dataclass(frozen=True)
class Counting:
    run: int
    descending: bool


@dataclass(frozen=True)
class Merging:
    span: int
    """How many places of the result one thread fills."""
    streams: int
    """In how many pieces at once. One merge is a chain of dependent loads, which leaves a CPU core idle."""


def _pose(node: Node, x: Node, *, axis: int, descending: bool) -> Problem:
    moved = build.move_axis(x, axis, x.ndim - 1)
    return Problem(
        Sort(x.dtype, extents.size(moved.shape[:-1]), x.shape[axis], descending),
        [moved],
        lambda order: [build.move_axis(build.reshape(order, moved.shape), x.ndim - 1, axis)],
    )


def _schedules(query: Sort, target: Target) -> Iterator[Merging]:
    yield Merging(8, 1) if target.gpu else Merging(4096, 4)
    if not extents.at_most(query.length, _LONGEST_RUN):
        yield from [Merging(4, 1), Merging(16, 1)] if target.gpu else [Merging(4096, 2), Merging(16384, 8)]


def _expand(query: Sort, schedule: Merging, target: Target, x: Node) -> list[Node]:
    position = dtypes.int32 if extents.at_most(query.length, 2**28) else dtypes.int64
    types = (Type(_key_dtype(x.dtype), x.shape), Type(position, x.shape))
    run = _run_length(query.length)
    counting = Instance("sort_runs", _sort_runs, Counting(run, query.descending), types, (1,))
    keys, order = build.results(p.custom_call(x, instance=counting))
    if not extents.at_most(query.length, run):
        merging = Instance("merge_runs", _merge_runs, schedule, types, (math.inf, math.inf, 1))
        order = _merged(merging, keys, order, run)
    return [build.convert(order, dtypes.int64)]


_MERGE = Descriptor("merge_sort", 1, dtypes.ALL, _schedules, _expand, example=Sort(dtypes.float32, 1, 2**22))
FAMILY = Family("sort", Sort, {"argsort": _pose}, [_MERGE])


def _run_length(length: Extent) -> int:
    """One run if that is sure to hold the line, or else the length that leaves an even number of merges."""
    if extents.at_most(length, _LONGEST_RUN):
        return 1 << max(0, extents.bounds(length)[1] - 1).bit_length()
    merges = (max(0, extents.estimate(length) - 1) // _LONGEST_RUN).bit_length()
    return _LONGEST_RUN >> merges % 2


def _merged(merging: Instance, keys: Node, order: Node, run: int) -> Node:
    """Each turn of the loop merges twice, there and back, so that nothing is copied."""

    def twice(keys: Node, order: Node, run: Node) -> list[Node]:
        for length in (run, run * 2):
            keys, order = build.results(p.custom_call(keys, order, length, instance=merging))
        return [keys, order, run * 4]

    carries = [keys, order, build.full((), run, order.dtype)]
    types = [x.type for x in carries]
    unfinished = record(lambda keys, order, run: [run < keys.shape[1]], types)
    return build.results(p.while_loop(*carries, test=unfinished, body=record(twice, types)))[1]


def _key_dtype(dtype: DType) -> DType:
    return dtypes.int64 if dtype.itemsize == 8 else dtypes.int32


def _key(x: Value) -> Value:
    """A signed integer that orders as `x` does, with NaN last and the two zeros equal."""
    signed = _key_dtype(x.dtype)
    least, greatest = dtypes.limits(signed)
    if x.dtype not in dtypes.FLOATS:
        return x.astype(signed) ^ least if x.dtype in (dtypes.uint32, dtypes.uint64) else x.astype(signed)
    x = x.astype(dtypes.widened(x.dtype))
    magnitude = abs(x).bitcast(signed)
    return k.where(x != x, greatest, k.where(x < 0, -magnitude, magnitude))


@k.inline
def _sort_runs(schedule: Counting, keys: Sink, order: Sink, x: Source) -> None:
    (rows, length), run = map(k.lift, x.extents), schedule.run
    runs, together = (length + run - 1) // run, _THREADS // run
    block, (slot, i) = k.blocks((rows * runs + together - 1) // together), k.threads(together, run)
    number = block * together + slot
    row, first = number // runs, number % runs * run
    present = row < rows and first + i < length
    tile = k.shared((together, run), _key_dtype(x.dtype))
    if present:
        key = _key(x[row, first + i])
        tile[slot, i] = ~key if schedule.descending else key
    k.barrier()
    if present:
        key, rank = tile[slot, i], k.convert(0, tile.dtype)
        for j in range(min(run, length - first)):
            other, earlier = tile[slot, j], k.convert(j, dtypes.int32) < k.convert(i, dtypes.int32)
            rank = k.where((other < key) | (other == key) & earlier, rank + 1, rank)
        keys[row, first + rank], order[row, first + rank] = key, first + i


@k.loop
def _threads_over(*shape: Scalar) -> Iterator[tuple[Scalar, ...]]:
    """Like `k.parallel`, but a CPU gives each point a block, and no SIMD lane."""
    yield from k.parallel(*shape) if k.target().gpu else [k.blocks(*shape)]


@k.inline
def _merge_runs(
    schedule: Merging, new_keys: Sink, new_order: Sink, keys: Source, order: Source, run: Source
) -> None:
    (rows, length), span, width = map(k.lift, keys.extents), schedule.span, run[()]

    def integer(index: Scalar) -> Value:
        return k.convert(index, width.dtype)

    for row, part in _threads_over(rows, (length + span - 1) // span):
        start, end = integer(part * span), integer(min(length, (part + 1) * span))
        while start < end:
            first = start & -2 * width
            middle, last = min(first + width, integer(length)), min(first + 2 * width, integer(length))
            stop = min(end, last)
            each = (stop - start + schedule.streams - 1) // schedule.streams
            places = [start + stream * each for stream in k.unrolled(schedule.streams)]
            lefts = [_left_at(keys, row, first, middle, last, min(place, stop)) for place in places]
            for step in range(each):
                advanced = []
                for place, left in zip(places, lefts, strict=True):
                    place += integer(step)
                    if place < stop:
                        right = middle + place - left
                        a, b = keys[row, left], keys[row, min(right, last - 1)]
                        from_left = (right >= last) | (left < middle) & (a <= b)
                        new_keys[row, place] = k.where(from_left, a, b)
                        new_order[row, place] = order[row, k.where(from_left, left, right)]
                        left += from_left
                    advanced.append(left)
                lefts = advanced
            start = stop


@k.inline
def _left_at(keys: Source, row: Scalar, first: Value, middle: Value, last: Value, place: Value) -> Value:
    """How far a merge of `first:middle` with `middle:last` is into the left run when it comes to `place`."""
    low, high = max(first, place - (last - middle)), min(middle, place)
    while low < high:
        probe = (low + high) >> 1
        taken = keys[row, probe] <= keys[row, middle + place - probe - 1]
        low, high = k.where(taken, probe + 1, low), k.where(taken, high, probe)
    return low
