"""The search for each point's neighbours, among points that `accy.spatial` has sorted into buckets.

The buckets around a point lie at fixed steps from its own. Points that follow each other therefore have
nearly the same candidates, and a core tests each candidate against a whole vector of them: no gather, no
sum across lanes. A GPU thread runs the same code with a vector of one.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library import pieces, staging
from accy.library.family import Descriptor, Family, Problem, Query, Sink, Source, with_every_batch_axis
from accy.library.pieces import int32, lanes_total
from accy.tensor.node import Node, Type

_THREADS = 128
# The vectors of points in a CPU block: some microseconds of work.
_CPU_VECTORS = 16
# A list is sorted by insertion, in a thread's own memory.
_LONGEST_LIST = 4096
# The candidates that one word marks, the neighbours that wait to be sorted in, and how many go in one pass.
_WORD, _QUEUE, _BATCH = 32, 64, 8
# It stands for no neighbour, and sorts after any.
_LAST = 2**31 - 1
# About how often a search reads a point, and an index or the start of a bucket.
_POINT_READS, _INDEX_READS = 100, 20


@dataclass(frozen=True)
class Neighbors(Query):
    """Counts the neighbours of points in `rank` dimensions, or lists up to `listed` of them.

    The operands are, in the order of their buckets, the points, their indices, their buckets, and a bit for
    each face of the box that they touch. Then come where each bucket starts; the ascending steps to the
    middle of each run of three buckets around a point, and the faces that it must touch to need that run; the
    squared radius; and the box. The result is in the order of the indices. A list that overflows is all -1.
    """

    dtype: DType
    batch: Extent
    points: Extent
    rank: int
    buckets: int
    """A power of two."""
    runs: int
    periodic: bool = False
    listed: int | None = None

    @property
    def operands(self) -> tuple[Type, ...]:
        integers = [self.points] * 3 + [self.buckets + 1] + [self.runs] * 2
        return (
            Type(self.dtype, (self.batch, self.points, self.rank)),
            *(Type(dtypes.int32, (self.batch, length)) for length in integers),
            Type(self.dtype, (self.batch,)),
            Type(self.dtype, (self.batch, self.rank)),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(dtypes.int32, (self.batch, self.points, self.listed or 1)),)


def _pose(
    node: Node, *operands: Node, periodic: bool, listed: int | None, batched: Sequence[Any] = (), **_: Any
) -> Problem:
    points, _, _, _, starts, steps, *_ = stretched = with_every_batch_axis(operands, batched)  # type: ignore[assignment]
    *batch, count, rank = points.shape
    sizes: Any = extents.size(batch), count, rank, starts.shape[-1] - 1, steps.shape[-1], periodic, listed
    return Problem(Neighbors(points.dtype, *sizes), stretched)


def _schedules(query: Neighbors, target: Target) -> Iterator[int]:
    """The points that search together."""
    if (query.listed or 0) <= _LONGEST_LIST:
        lanes = target.lanes(4)
        yield from [1] if target.gpu else [max(lanes, 8), 2 * max(lanes, 8)]


def _expand(query: Neighbors, lanes: int, target: Target, *operands: Node) -> list[Node]:
    reads = (_POINT_READS, _INDEX_READS, 1, 1, _INDEX_READS, *[extents.estimate(query.points)] * 4)
    body = _list if query.listed else _count
    return pieces.call(body, (query, lanes), query.results, *operands, reads=reads)


_EXAMPLE = Neighbors(dtypes.float32, 1, 2**20, 3, 2**19, 9)
_FLOATS = dtypes.FLOATS - dtypes.HALVES
NEIGHBORS = Family(
    "neighbors",
    Neighbors,
    {"neighbor_search": _pose},
    [Descriptor("bucket_search", 1, _FLOATS, _schedules, _expand, example=_EXAMPLE)],
)


class _Group:
    """The points from `first` on, one in each lane. Lanes past the end repeat the last."""

    def __init__(
        self, query: Neighbors, lanes: int, item: Scalar, first: Scalar, sources: Sequence[Source]
    ) -> None:
        self.query, self.lanes, self.item, self.first = query, lanes, item, first
        self.points, self.indices, buckets, faces, self.starts, self.steps, self.needs, reach, box = sources
        self.count = k.piece(first // lanes, lanes, query.points)[1] if lanes > 1 else 1
        self.centres = [self.own(self.points, axis) for axis in range(query.rank)]
        self.reach, self.box = reach[item], [box[item, axis] for axis in range(query.rank)]
        self.numbers, own = self.own(self.indices), self.own(buckets)
        self.lowest, self.highest = own[0], own[-1]
        self.faces = lanes_total(self.own(faces), "bitwise_or") if query.periodic else 0

    def own(self, source: Source, *rest: int) -> Value:
        last = source[self.item, self.first + self.count - 1, *rest]
        return k.vector_of(
            lambda lane: source[self.item, self.first + lane, *rest], last.dtype, self.lanes, self.count, last
        )

    def is_near(self, other: Sequence[Value], wraps: bool = False) -> Value:
        offsets = [x - y for x, y in zip(self.centres, other, strict=True)]
        if wraps:
            sizes = zip(map(abs, offsets), self.box, strict=True)
            offsets = [k.where(side - size < size, side - size, size) for size, side in sizes]
        first, *rest = offsets
        return functools.reduce(lambda total, d: k.fma(d, d, total), rest, first * first) <= self.reach

    @k.inline
    def tally(self, total: Value, base: int, start: Scalar, stop: Scalar) -> Value:
        """Appends a digit for each candidate, 1 where it is near. Base 1 counts, and base 2 marks."""
        one = min(self.starts[self.item, self.query.buckets], 1)  # LLVM adds this under a mask, but not a 1.

        def swept(total: Value, wraps: bool) -> Value:
            for candidate in range(start, stop):
                other = [self.points[self.item, candidate, axis] for axis in k.unrolled(self.query.rank)]
                total = k.where(self.is_near(other, wraps), total * base + one, total * base)
            return total

        if self.query.periodic and (k.target().gpu or self.faces != 0):  # Threads would part at this branch.
            return swept(total, wraps=True)
        return swept(total, wraps=False)

    @k.inline
    def search(self, state: Any, visit: Any) -> Any:
        """Runs `state = visit(state, start, stop)` for ranges of candidates, of which none comes twice.

        The runs ascend, around a circle of buckets, so it is enough never to go back nor past a full turn.
        """
        query, item, turn = self.query, self.item, self.query.buckets
        done = self.lowest + self.steps[item, 0] - 1
        end = done + turn
        for run in range(query.runs):
            if not query.periodic or self.needs[item, run] & ~self.faces == 0:
                step = self.steps[item, run]
                done, wanted = max(done, self.lowest + step - 1), min(self.highest + step + 2, end)
                while done < wanted:
                    bucket = done & turn - 1
                    count = min(wanted - done, turn - bucket)
                    edges = (
                        k.assume(self.starts[item, at], 0, query.points) for at in (bucket, bucket + count)
                    )
                    state, done = visit(state, *edges), done + count
        return state

    def indices_at(self, places: Value, wanted: Value) -> Value:
        """The index of a candidate for each lane, or _LAST where it is not `wanted` or is the lane's own."""
        held = k.local(self.lanes, dtypes.int32)
        held[0] = k.where(wanted, places, 0)
        for lane in k.lanes(self.lanes):
            held[lane] = self.indices[self.item, held[lane]]
        found = held.vector(0, self.lanes)
        return k.where(wanted & (found != self.numbers), found, _LAST)

    def index(self, lane: Scalar) -> Scalar:
        return k.assume(self.indices[self.item, self.first + lane], 0, self.query.points - 1)


@k.loop
def _groups(query: Neighbors, lanes: int, out: Sink, sources: Sequence[Source]) -> Iterator[_Group]:
    each = _THREADS if k.target().gpu else _CPU_VECTORS
    vectors = extents.ceil_div(query.points, lanes)
    item, block = k.blocks(query.batch, extents.ceil_div(vectors, each))
    for own in [k.threads(each)] if k.target().gpu else k.serial(each):
        for vector in k.below(block * each + own, vectors):
            group = _Group(query, lanes, item, vector * lanes, sources)
            for lane in () if k.target().gpu else k.serial(group.count):  # Its results lie anywhere.
                for slot in k.serial(0, min(query.listed or 1, _QUEUE), 16):
                    out.prefetch((item, group.index(lane), slot))
            yield group


@k.inline
def _count(schedule: tuple[Neighbors, int], out: Sink, *sources: Source) -> None:
    for group in _groups(*schedule, out, sources):
        totals, itself = k.local(group.lanes, dtypes.int32), int32(group.is_near(group.centres))
        totals[0] = group.search(-itself, lambda total, *edges: group.tally(total, 1, *edges))
        for lane in range(group.count):
            out[group.item, group.index(lane), 0] = totals[lane]


@k.inline
def _list(schedule: tuple[Neighbors, int], out: Sink, *sources: Source) -> None:
    """Each lane marks its neighbours in a word of bits, from which all then take one at a time.

    Those wait in a queue, with _LAST from the lanes that had none left, and are sorted in a few at a time.
    """
    (query, lanes), target = schedule, k.target()
    length: Any = query.listed
    memory, nothing = k.local if target.gpu else k.shared, k.pack([int32(0)] * lanes)
    shape = (length, 1) if target.gpu else staging.tile_shape(lanes, length, dtypes.int32, target)
    lists, queue = memory(shape, dtypes.int32), memory((_QUEUE + _WORD + _BATCH, lanes), dtypes.int32)

    def visit(group: _Group, state: tuple[Value, ...], start: Scalar, stop: Scalar) -> tuple[Value, ...]:
        totals, waiting, filled = state
        for top in range(start, stop, _WORD):
            end = min(top + _WORD, stop)
            marks = group.tally(nothing, 2, top, end)
            for _ in range(lanes_total(k.count_ones(marks), "maximum")):
                rest = marks & marks - 1
                found = group.indices_at(int32(end) - 1 - k.count_ones(marks - rest - 1), marks != 0)
                queue[waiting, 0], marks = found, rest
                totals, waiting = k.where(found != _LAST, totals + 1, totals), waiting + 1
            if waiting > _QUEUE:
                waiting, filled = int32(0), _sort_in(lists, filled, queue, waiting, totals, length)
        return totals, waiting, filled

    for group in _groups(query, lanes, out, sources):
        totals, waiting, filled = group.search((nothing, int32(0), int32(0)), functools.partial(visit, group))
        filled = _sort_in(lists, filled, queue, waiting, totals, length)
        for slot in range(length):
            found = lists.vector((slot, 0), lanes) if slot < filled else nothing
            lists[slot, 0] = k.where(totals > length, -1, k.where(int32(slot) < totals, found, group.numbers))
        give = functools.partial(_give, out, group)
        if target.gpu:
            for slot in k.vectorized(length, math.gcd(length, 4)):
                give(0, slot, lists[slot, 0])
        else:
            staging.store(lists, give, group.count, length)


def _give(out: Sink, group: _Group, lane: Scalar, slot: Scalar, found: Value) -> None:
    out[group.item, group.index(lane), slot] = found


@k.inline
def _sort_in(
    lists: k.Buffer, filled: Value, queue: k.Buffer, waiting: Value, totals: Value, length: int
) -> Value:
    """Moves the queue into each lane's ascending list, and gives how many slots are then in use."""
    lanes, last = totals.lanes, k.pack([int32(_LAST)] * totals.lanes)
    longest: Scalar = k.minimum(lanes_total(totals, "maximum"), length)
    for extra in k.unrolled(_BATCH):
        queue[waiting + extra, 0] = last
    for slot in range(filled, longest):
        lists[slot, 0] = last
    for first in range(0, waiting, _BATCH):
        carried = [queue.vector((first + i, 0), lanes) for i in k.unrolled(_BATCH)]
        for slot in range(min(filled + first + _BATCH, longest)):
            least, greater = lists.vector((slot, 0), lanes), []
            for x in carried:
                greater.append(max(least, x))
                least = min(least, x)
            lists[slot, 0], carried = least, greater
    return k.maximum(filled, longest)
