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
from accy.library import pieces
from accy.library.family import Sink, Source
from accy.library.matmul.cpu_tiles import lane_sums
from accy.library.ragged.path import Chunk, Cut, Path

# A chunk of single terms stays in a core's first cache.
_CHUNK = 8192
# The registers across which a core sums the rows of a matrix.
_VECTORS = 4
# The terms by which a prefetch leads.
_AHEAD = 256
# Segments of one length, up to this, are written out. So many are tested for that at once.
_LONGEST_UNROLLED, _GROUP = 32, 16


@dataclass(frozen=True)
class Share:
    chunk: int


def schedules(query: Any, target: Target) -> Iterator[Share]:
    rows, width = map(extents.estimate, (query.rows, query.width))
    elements = min(max(power_of_two(rows * width // (3 * target.cores)), _CHUNK // 4), _CHUNK)
    usual = elements if query.width == 1 else max(4 * elements // power_of_two(max(width, 8)), 64)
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

    def with_spills(self, total: Value, column: Scalar = 0) -> Value:
        return self.path.joined(total, lambda later: self.spills[later, column], *self.later)

    @k.inline
    def total(self, segment: Scalar, column: Scalar = 0) -> Value:
        path, (start, stop) = self.path, (self.path.start(self.offsets, segment + n) for n in (0, 1))
        total = path.joined(path.nothing(), lambda row: self.terms[row, column], start, min(stop, self.stop))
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
    base = offsets[first]
    ends = k.vector_of(lambda i: _int32(offsets[first + i + 1]) - _int32(base), dtypes.int32, _GROUP)
    wanted = k.pack([_int32(path.typical * (i + 1)) for i in k.unrolled(_GROUP)])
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
                    chunk.terms.prefetch((base + i * length + j + _AHEAD, 0))
                own = [chunk.terms[base + i * length + j, 0].astype(path.dtype) for j in k.unrolled(length)]
                out[group + i, 0] = functools.reduce(path.join, own)
        else:
            for segment in range(group, group + members):
                out[segment, 0] = chunk.total(segment)


@k.inline
def _through_tile(chunk: _Chunk, out: Sink) -> None:
    """Each segment is summed into a vector, and then as many vectors as there are lanes into one."""
    path, offsets, base, count = chunk.path, chunk.offsets, chunk.start, chunk.count
    lanes = k.target().lanes(max(4, path.dtype.itemsize))
    # As many vectors as hold most segments are read whatever its length: a branch on that would be a guess.
    reach = lanes * min(3 * path.typical // (2 * lanes) + 1, _VECTORS)
    tile, lane_ids = k.shared(path.chunk + reach, path.dtype), k.pack([*map(_int32, k.unrolled(lanes))])
    for i in k.vectorized(count, lanes):
        chunk.terms.prefetch((base + i + _AHEAD, 0))
        tile[i] = chunk.terms[base + i, 0]

    def head(start: Value, length: Value) -> Value:
        parts = (
            k.where(lane_ids + at < length, tile.vector(k.index(start) + at, lanes), path.nothing())
            for at in k.unrolled(0, reach, lanes)
        )
        return functools.reduce(path.join, parts)

    for group in range(chunk.first, chunk.end, lanes):
        members = min(chunk.end - group, lanes)
        starts, lengths = k.local(lanes, dtypes.int32), k.local(lanes, dtypes.int32)
        sums = k.local((lanes, lanes), path.dtype)
        starts[0] = lengths[0] = lane_ids * 0
        for lane in k.lanes(lanes, members):
            starts[lane] = chunk.place(offsets[group + lane], base)
            lengths[lane] = chunk.place(offsets[group + lane + 1], base) - starts[lane]
        for member in k.unrolled(lanes):
            sums[member, 0] = head(starts[member], lengths[member])
        longer = k.lane_bits(lengths.vector(0, lanes) > reach)
        while longer != 0:
            own = 63 - k.leading_zeros(longer)
            longer ^= k.convert(1, longer.dtype) << own
            total = sums.vector((own, 0), lanes)
            for done in range(reach, lengths[own], reach):
                total = path.join(total, head(starts[own] + done, lengths[own] - _int32(done)))
            sums[own, 0] = total
        sums[0, 0] = lane_sums([sums.vector((lane, 0), lanes) for lane in k.unrolled(lanes)], path.combine)
        if group + members == chunk.end:
            sums[0, members - 1] = chunk.with_spills(sums[0, members - 1])
        for lane in k.lanes(lanes, members):
            out[group + lane, 0] = sums[0, lane]


def _int32(x: Scalar) -> Value:
    return k.convert(x, dtypes.int32)
