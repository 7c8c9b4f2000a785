"""Ragged reductions on a CPU: across the lanes if rows have many columns, and otherwise along them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.kernel.transposing import lane_sums
from accy.library import pieces
from accy.library.family import Sink, Source
from accy.library.pieces import int32
from accy.library.ragged.path import Chunk, Cut, Path

# The single terms in a chunk: enough to outweigh finding it, and few enough to share out a small array.
_CHUNK, _LEAST_CHUNK = 16384, 2048
# The registers across which a core sums a segment, or the rows of a matrix.
_VECTORS = 4
# A prefetch leads by so many terms, and by at least so many rows.
_AHEAD, _ROWS_AHEAD = 512, 8
# So many terms stay in a cache, where a prefetch only costs time.
_CACHED = 2**20
# Segments of one length, up to this, are written out. So many are tested for that at once.
_LONGEST_UNROLLED, _GROUP = 32, 16


@dataclass(frozen=True)
class Share:
    chunk: int


def schedules(query: Any, target: Target) -> Iterator[Share]:
    rows, width = map(extents.estimate, (query.rows, query.width))
    elements = min(max(power_of_two(rows * width // (3 * target.cores)), _LEAST_CHUNK), _CHUNK)
    usual = elements if query.width == 1 else max(2 * elements // power_of_two(max(width, 8)), 64)
    yield from map(Share, (usual, usual // 2, usual * 2))


def _columns(width: Extent) -> Any:
    return k.vectorized(width, min(_VECTORS * k.target().lanes(4), power_of_two(extents.bounds(width)[1])))


@k.inline
def ragged_spills(
    schedule: tuple[Path, Share], cuts: Sink, spills: Sink, terms: Source, offsets: Source
) -> None:
    path, width, lanes = schedule[0], terms.extents[1], k.target().lanes(4)
    for (number,) in pieces.cpu_rows(path.chunks + 1, path.chunk * width // 4):
        before = functools.partial(path.begins_before, offsets, number)
        cut = Cut(path, number, offsets, pieces.bisect(0, path.segments, before))
        cut.note(cuts)
        if width == 1:
            (start, stop), totals = cut.spill, k.local(lanes, path.dtype)
            totals[0] = path.nothing(lanes)
            for i, lane in k.strips(max(stop - start, 0), lanes):
                totals[lane] = path.join(totals[lane], terms[start + i, 0])
            spills[number, 0] = lane_sums([totals.vector(0, lanes)], path.combine)[0]
        else:
            for column in _columns(width):
                spills[number, column] = path.joined(
                    path.nothing(), lambda row: terms[row, column], *cut.spill
                )


class _Chunk(Chunk):
    def __init__(self, path: Path, terms: Source, offsets: Source, cuts: Source, spills: Source) -> None:
        super().__init__(path, k.blocks(path.chunks), cuts)
        self.terms, self.offsets, self.spills = terms, offsets, spills

    def prefetch(self, row: Scalar, column: Scalar = 0) -> None:
        rows, width = map(extents.estimate, self.terms.extents)
        if rows * width > _CACHED:
            self.terms.prefetch((row + max(_AHEAD // width, _ROWS_AHEAD), column))

    def term(self, row: Scalar, column: Scalar) -> Value:
        self.prefetch(row, column)
        return self.terms[row, column]

    def with_spills(self, total: Value, column: Scalar = 0) -> Value:
        return self.path.joined(total, lambda later: self.spills[later, column], *self.later)

    @k.inline
    def total(self, segment: Scalar, column: Scalar = 0) -> Value:
        path, (start, stop) = self.path, (self.path.start(self.offsets, segment + n) for n in (0, 1))
        total = path.joined(path.nothing(), lambda row: self.term(row, column), start, min(stop, self.stop))
        return self.with_spills(total, column) if segment == self.end - 1 else total


@k.inline
def ragged_totals(schedule: tuple[Path, Share], out: Sink, *sources: Source) -> None:
    path, width, chunk = schedule[0], sources[0].extents[1], _Chunk(schedule[0], *sources)
    regular = isinstance(path.rows + path.segments, int) and 0 < path.typical <= _LONGEST_UNROLLED
    if width != 1:
        for segment in range(chunk.first, chunk.end):
            for column in _columns(width):
                out[segment, column] = chunk.total(segment, column)
    elif regular and (
        _are_typical(chunk, chunk.first) or _are_typical(chunk, (chunk.first + chunk.end) // 2)
    ):
        _one_by_one(chunk, out)
    else:
        _through_tile(chunk, out)


@k.inline
def _are_typical(chunk: _Chunk, first: Scalar) -> Scalar:
    """Whether a group of segments all have the typical length, as most do in a mesh or a stencil."""
    path, offsets = chunk.path, chunk.offsets
    if first + _GROUP > path.segments:
        return False
    base, wanted = offsets[first], (pieces.lane_numbers(_GROUP) + 1) * path.typical
    ends = k.vector_of(lambda i: int32(offsets[first + i + 1]) - int32(base), dtypes.int32, _GROUP)
    return (k.lane_bits(ends != wanted) == 0) & (base >= 0) & (base <= path.rows - _GROUP * path.typical)


@k.inline
def _one_by_one(chunk: _Chunk, out: Sink) -> None:
    """With no branch to guess, scalar code is the fastest."""
    path, length = chunk.path, chunk.path.typical
    for group in range(chunk.first, chunk.end, _GROUP):
        members = min(chunk.end - group, _GROUP)
        if _are_typical(chunk, group):
            base = k.lift(k.index(chunk.offsets[group]))
            for i in range(members):
                for j in k.unrolled(0, length, 16):
                    chunk.prefetch(base + i * length + j)
                own = [chunk.terms[base + i * length + j, 0].astype(path.dtype) for j in k.unrolled(length)]
                out[group + i, 0] = functools.reduce(path.join, own)
        else:
            for segment in range(group, group + members):
                out[segment, 0] = chunk.total(segment)


@k.inline
def _through_tile(chunk: _Chunk, out: Sink) -> None:
    """Takes as many segments at a time as there are lanes, from a tile that is filled just ahead of them.

    So the wait for later terms overlaps the work on these.
    """
    path, lanes = chunk.path, k.target().lanes(max(4, chunk.path.dtype.itemsize))
    tile, (whole, rest) = k.shared(path.chunk + _VECTORS * lanes, path.dtype), divmod(chunk.count, lanes)

    def fill(vector: Scalar, count: Scalar = lanes) -> None:
        for lane in k.lanes(lanes, count):
            tile[vector * lanes + lane] = chunk.term(chunk.start + vector * lanes + lane, 0)

    def place(segment: Scalar) -> Value:
        return chunk.place(chunk.offsets[segment], chunk.start)

    fill(whole, rest)
    filled = 0
    for group in range(chunk.first, chunk.end, lanes):
        members, needed = min(chunk.end - group, lanes), place(min(group + 2 * lanes, chunk.end))
        while filled < whole and filled * lanes < needed:
            fill(k.assume(filled, 0, whole - 1))
            filled += 1
        starts = k.vector_of(lambda lane: place(group + lane), dtypes.int32, lanes, members)
        stops = k.vector_of(lambda lane: place(group + lane + 1), dtypes.int32, lanes, members)
        totals = k.local(lanes, path.dtype)
        totals[0] = _totals(path, tile, starts, stops - starts)
        if group + members == chunk.end:
            totals[members - 1] = chunk.with_spills(totals[members - 1])
        for lane in k.lanes(lanes, members):
            out[group + lane, 0] = totals[lane]


@k.inline
def _totals(path: Path, tile: k.Buffer, starts: Value, lengths: Value) -> Value:
    """Of a range of `tile` for each lane. Each is summed into a vector, and then all of those into one."""
    lanes = starts.lanes
    # As many vectors as hold most segments are read whatever its length: a branch on that would be a guess.
    reach = lanes * min(3 * path.typical // (2 * lanes) + 1, _VECTORS)
    ranges, sums = k.local((2, lanes), dtypes.int32), k.local((lanes, lanes), path.dtype)
    ranges[0, 0], ranges[1, 0] = starts, lengths

    def part(lane: Scalar, done: Scalar) -> Value:
        start, left = k.lift(k.index(ranges[0, lane])) + done, ranges[1, lane] - int32(done)
        terms = (
            k.where(pieces.lane_numbers(lanes) + at < left, tile.vector(start + at, lanes), path.nothing())
            for at in k.unrolled(0, reach, lanes)
        )
        return functools.reduce(path.join, terms)

    for lane in k.unrolled(lanes):
        sums[lane, 0] = part(lane, 0)
    longer = k.lane_bits(lengths > reach)
    while longer != 0:
        own, longer = pieces.lowest_bit(longer), longer & longer - 1
        total = sums.vector((own, 0), lanes)
        sums[own, 0] = path.joined(total, functools.partial(part, own), reach, ranges[1, own], reach)
    return lane_sums([sums.vector((lane, 0), lanes) for lane in k.unrolled(lanes)], path.combine)
