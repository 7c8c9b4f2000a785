"""Reductions of the rows between offsets, in equal shares whatever the segments' lengths.

Picture each segment's rows followed by a marker, all on one path, and cut that path into chunks. A chunk
finishes the segments that begin in it. What it holds of an earlier segment, its *spill*, is reduced by a
kernel of its own beforehand, so every row is read once and no block waits for another.

With a gather and a product as its prologue, this is a sparse matrix product.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import identity
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library import pieces
from accy.library.family import Sink, Source
from accy.library.matmul.cpu_tiles import lane_sums
from accy.tensor.node import Node, Type

# A GPU thread sums an odd number of neighbours in shared memory, which keeps threads on different banks.
_THREADS, _ITEMS = 256, 7
# A chunk of single terms stays in a core's first cache.
_CPU_CHUNK = 8192
# The rows of a matrix that one GPU thread runs through.
_GPU_WIDE_CHUNK = 64
# The registers across which a core sums the rows of a matrix.
_CPU_VECTORS = 4
# Segments of one length, up to this, are written out. So many are tested for that at once.
_LONGEST_UNROLLED, _GROUP = 32, 16


@dataclass(frozen=True)
class Path:
    combine: str
    dtype: DType
    """Of the totals."""
    rows: Extent
    segments: Extent
    chunk: int

    @property
    def chunks(self) -> Extent:
        return extents.ceil_div(self.rows + self.segments, self.chunk)

    @property
    def typical(self) -> int:
        return round(extents.estimate(self.rows) / max(extents.estimate(self.segments), 1))

    def nothing(self) -> Value:
        return k.convert(identity(self.combine, self.dtype), self.dtype)

    def join(self, total: Scalar, term: Scalar) -> Value:
        return k.apply(self.combine, total, k.convert(term, self.dtype))

    def row(self, offset: Scalar) -> Scalar:
        """Clamping keeps every access in range, even if the offsets are in no order."""
        return k.minimum(k.maximum(k.lift(k.index(offset)), 0), k.lift(self.rows))

    def edge(self, chunk: Scalar, segment: Scalar) -> Scalar:
        """The row at which `segment` would come to the start of `chunk`."""
        return self.row(chunk * self.chunk - segment)


def schedules(query: Any, target: Target) -> Iterator[int]:
    """The length of a chunk."""
    if not query.ragged:
        return
    if target.gpu:
        yield from [_THREADS * _ITEMS] if query.width == 1 else [_GPU_WIDE_CHUNK, 16, 256]
        return
    rows, width = map(extents.estimate, (query.rows, query.width))
    elements = min(max(power_of_two(rows * width // (4 * target.cores)), _CPU_CHUNK // 4), _CPU_CHUNK)
    usual = elements if query.width == 1 else max(4 * elements // power_of_two(max(width, 8)), 64)
    yield from (usual, usual // 2, usual * 2)


def expand(query: Any, chunk: int, target: Target, terms: Node, offsets: Node) -> list[Node]:
    path = Path(query.combine, dtypes.widened(query.dtype), query.rows, query.segments, chunk)
    (firsts,) = pieces.call(_first_segments, path, [Type(dtypes.int64, (path.chunks + 1,))], offsets)
    narrow: Any = (_gpu_spills, _gpu_segments) if target.gpu else (_cpu_spills, _cpu_segments)
    spill, finish = narrow if query.width == 1 else (_wide_spills, _wide_segments)
    operands, spilt = (terms, offsets, firsts), Type(path.dtype, (path.chunks, query.width))
    (spills,) = pieces.call(spill, path, [spilt], *operands, reads=(0, 0, 1))
    return pieces.call(finish, path, query.results, *operands, spills)


@k.inline
def _first_segments(path: Path, firsts: Sink, offsets: Source) -> None:
    """The first segment that begins in each chunk, or later."""
    for chunk in k.parallel(path.chunks + 1):
        start = chunk * path.chunk
        firsts[chunk] = pieces.bisect(0, path.segments, lambda s: path.row(offsets[s]) + s < start)


class _Chunk:
    """A chunk of the path, in which the segments `first:end` begin."""

    def __init__(
        self, path: Path, number: Scalar, terms: Source, offsets: Source, firsts: Source, spills: Any = None
    ) -> None:
        self.path, self.number, self.terms, self.offsets, self.spills = path, number, terms, offsets, spills
        self.first, self.end = (k.assume(firsts[number + n], 0, path.segments) for n in (0, 1))

    def start(self, segment: Scalar) -> Scalar:
        return self.path.row(self.offsets[segment])

    def spill(self) -> tuple[Scalar, Scalar]:
        """Its rows that belong to the segment before `first`."""
        edges = (self.path.edge(self.number + n, self.first - 1) for n in (0, 1))
        start, stop = (k.minimum(edge, self.start(self.first)) for edge in edges)
        return start, k.where(self.first > 0, stop, start)

    def own_rows(self) -> tuple[Scalar, Scalar]:
        """The first of its other rows, and how many they are."""
        path, start = self.path, self.start(self.first)
        stop = k.minimum(self.start(self.end), path.edge(self.number + 1, self.end - 1))
        return k.assume(start, 0, path.rows), k.minimum(k.maximum(stop - start, 0), path.chunk)

    @k.inline
    def with_spills(self, total: Value, segment: Scalar, column: Scalar = 0) -> Value:
        """Adds what later chunks hold of a segment."""
        path, last = self.path, self.start(segment + 1) + segment - 1
        for later in range(self.number + 1, min(last // path.chunk + 1, k.lift(path.chunks))):
            total = path.join(total, self.spills[later, column])
        return total

    def total(self, segment: Scalar, column: Scalar = 0) -> Value:
        stop = k.minimum(self.start(segment + 1), self.path.edge(self.number + 1, segment))
        return self.with_spills(
            _total(self.path, self.terms, self.start(segment), stop, column), segment, column
        )


# Rows of many columns, which go across the lanes or threads


@k.loop
def _workers(path: Path, width: Extent) -> Iterator[tuple[Scalar, Any]]:
    """Each chunk, with a loop over the columns that this core or thread takes."""
    target = k.target()
    if not target.gpu:
        lanes = min(_CPU_VECTORS * target.lanes(4), power_of_two(extents.bounds(width)[1]))
        yield k.blocks(path.chunks), k.vectorized(width, lanes)
        return
    lanes = math.gcd(extents.multiple(width), target.lanes(path.dtype.itemsize))
    count = path.chunks * (width // lanes)
    for worker in k.below(
        k.blocks(extents.ceil_div(count, _THREADS)) * _THREADS + k.threads(_THREADS), count
    ):
        chunk, vector = divmod(worker, k.lift(width // lanes))
        yield chunk, k.chunk(vector, width, lanes)


@k.inline
def _total(path: Path, terms: Source, start: Scalar, stop: Scalar, column: Scalar, step: int = 1) -> Value:
    total = path.nothing()
    for row in range(start, stop, step):
        total = path.join(total, terms[row, column])
    return total


@k.inline
def _wide_spills(path: Path, spills: Sink, terms: Source, *sources: Source) -> None:
    for number, columns in _workers(path, terms.extents[1]):
        start, stop = _Chunk(path, number, terms, *sources).spill()
        for column in columns:
            spills[number, column] = _total(path, terms, start, stop, column)


@k.inline
def _wide_segments(path: Path, out: Sink, terms: Source, *sources: Source) -> None:
    for number, columns in _workers(path, terms.extents[1]):
        chunk = _Chunk(path, number, terms, *sources)
        for segment in range(chunk.first, chunk.end):
            for column in columns:
                out[segment, column] = chunk.total(segment, column)


# Single terms. A chunk first computes them all into a tile, with no branch to hold up its loads.


def _in_tile(offset: Value, base: Scalar, count: Scalar) -> Value:
    base, count = (k.convert(x, dtypes.int64) for x in (base, count))
    return k.minimum(k.maximum(offset - base, 0), count).astype(dtypes.int32)


@k.inline
def _cpu_spills(path: Path, spills: Sink, terms: Source, *sources: Source) -> None:
    lanes = k.target().lanes(4)
    for (number,) in pieces.cpu_rows(path.chunks, path.chunk // 4):
        (start, stop), totals = _Chunk(path, number, terms, *sources).spill(), k.local(lanes, path.dtype)
        totals[0] = k.pack([path.nothing()] * lanes)
        for i, lane in k.strips(max(stop - start, 0), lanes):
            totals[lane] = path.join(totals[lane], terms[start + i, 0])
        spills[number, 0] = lane_sums([totals.vector(0, lanes)], path.combine)[0]


@k.inline
def _cpu_segments(path: Path, out: Sink, *sources: Source) -> None:
    chunk = _Chunk(path, k.blocks(path.chunks), *sources)
    regular = isinstance(path.rows + path.segments, int) and 0 < path.typical <= _LONGEST_UNROLLED
    if regular and (_are_typical(chunk, chunk.first) or _are_typical(chunk, (chunk.first + chunk.end) // 2)):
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
                own = [chunk.terms[base + i * length + j, 0].astype(path.dtype) for j in k.unrolled(length)]
                out[group + i, 0] = functools.reduce(path.join, own)
        else:
            for segment in range(group, group + members):
                out[segment, 0] = chunk.total(segment)


@k.inline
def _through_tile(chunk: _Chunk, out: Sink) -> None:
    """Each segment is summed into a vector, and then as many vectors as there are lanes into one."""
    path, offsets, (base, count) = chunk.path, chunk.offsets, chunk.own_rows()
    lanes = k.target().lanes(max(4, path.dtype.itemsize))
    # As many vectors as hold most segments are read whatever its length: a branch on that would be a guess.
    reach = lanes * min(3 * path.typical // (2 * lanes) + 1, _CPU_VECTORS)
    tile, lane_ids = k.shared(path.chunk + reach, path.dtype), k.pack([*map(_int32, k.unrolled(lanes))])
    for i in k.vectorized(count, lanes):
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
            starts[lane] = _in_tile(offsets[group + lane], base, count)
            lengths[lane] = _in_tile(offsets[group + lane + 1], base, count) - starts[lane]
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
            sums[0, members - 1] = chunk.with_spills(sums[0, members - 1], chunk.end - 1)
        for lane in k.lanes(lanes, members):
            out[group + lane, 0] = sums[0, lane]


def _int32(x: Scalar) -> Value:
    return k.convert(x, dtypes.int32)


@k.inline
def _gpu_spills(path: Path, spills: Sink, terms: Source, *sources: Source) -> None:
    threads = _THREADS // 4
    number, thread = k.blocks(path.chunks), k.threads(threads)
    start, stop = _Chunk(path, number, terms, *sources).spill()
    total = k.block_reduce(_total(path, terms, start + thread, stop, 0, threads), path.combine)
    if thread == 0:
        spills[number, 0] = total


@k.inline
def _gpu_segments(path: Path, out: Sink, terms: Source, offsets: Source, *sources: Source) -> None:
    """A thread takes each segment. It steps over whole runs of terms, whose totals are found first."""
    chunk, thread = _Chunk(path, k.blocks(path.chunks), terms, offsets, *sources), k.threads(_THREADS)
    base, count = chunk.own_rows()
    tile, runs = k.shared((path.chunk, 1), path.dtype), k.shared((_THREADS, 1), path.dtype)
    if count > 0:  # Reading the last term again spares a branch between the loads.
        for i in k.unrolled(0, path.chunk, _THREADS):
            tile[i + thread, 0] = terms[base + min(i + thread, count - 1), 0]
    k.barrier()
    if count > 0:
        runs[thread, 0] = functools.reduce(
            path.join, [tile[thread * _ITEMS + i, 0] for i in k.unrolled(_ITEMS)]
        )
    k.barrier()
    for segment in range(chunk.first + thread, chunk.end, _THREADS):
        start, stop = (k.assume(_in_tile(offsets[segment + n], base, count), 0, path.chunk) for n in (0, 1))
        low = (start + _ITEMS - 1) // _ITEMS
        high = max(stop // _ITEMS, low)
        total = _total(path, tile, start, min(low * _ITEMS, stop), 0)
        total = path.join(total, _total(path, runs, low, high, 0))
        total = path.join(total, _total(path, tile, high * _ITEMS, stop, 0))
        out[segment, 0] = chunk.with_spills(total, segment) if segment == chunk.end - 1 else total
