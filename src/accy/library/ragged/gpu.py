"""Ragged reductions on a GPU.

Each thread loads a run of rows, with no branch between the loads, and leaves them and their total in shared
memory. Threads then take a segment each, and step over whole runs. Very wide rows skip shared memory.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div
from accy.kernel import Scalar, Value, collectives
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Sink, Source
from accy.library.pieces import position_dtype
from accy.library.ragged.path import Chunk, Cut, Path

# A block takes a cache line of each row, and single terms are read as vectors of four.
_LINE, _ALIGNED = 128, 4
# The rows that a thread totals as it loads them.
_RUN = 8
# From so many columns, a subgroup has enough to do with a segment. It takes so many runs of a chunk.
_WIDE, _WIDE_RUNS = 128, 8
_THREADS, _SPILL_THREADS = 256, 128
# The threads that a multiprocessor keeps at once, which is what hides the wait for memory.
_RESIDENT = 1024


@dataclass(frozen=True)
class Tile:
    workers: int
    """The threads down the rows. Each of them is `across` threads wide, which have `lanes` columns each."""
    across: int
    lanes: int
    runs: int
    """Of each worker."""
    staged: bool = True
    """Whether rows go through shared memory. If not, each worker reads whole segments."""

    @property
    def is_narrow(self) -> bool:
        return self.across == self.lanes == 1

    @property
    def chunk(self) -> int:
        return self.workers * self.runs * _RUN - _ALIGNED * self.is_narrow

    def strips(self, width: Extent) -> Extent:
        return ceil_div(width, self.across * self.lanes)


def schedules(query: Any, target: Target) -> Iterator[Tile]:
    itemsize, (rows, width) = max(query.dtype.itemsize, 4), map(extents.estimate, (query.rows, query.width))
    lanes = math.gcd(extents.multiple(query.width), target.lanes(itemsize))
    across = min(power_of_two(width) // lanes, SUBGROUP)
    waves = rows * width // (_RUN * _RESIDENT * target.cores * lanes)
    if width >= _WIDE and waves >= _WIDE_RUNS:
        yield Tile(128 // across, across, lanes, _WIDE_RUNS, staged=False)
    across, runs = min(across, _LINE // itemsize // lanes), 2 if lanes == 1 and waves >= 2 else 1
    for threads, each in ((_THREADS, runs), (128, runs), (128, 2 * runs)):
        if threads * (each * (_RUN + 1) + 2) * lanes * itemsize <= target.shared_bytes:
            yield Tile(threads // across, across, lanes, each)


class _Columns:
    """A thread's columns. One that lies beyond the last reads that, and writes nothing."""

    def __init__(self, path: Path, tile: Tile, width: Extent, strip: Scalar, member: Scalar) -> None:
        self.path, self.lanes, vector = path, tile.lanes, strip * tile.across + member
        self.exist = vector < k.lift(width // tile.lanes)
        self.first = k.minimum(vector, k.lift(width // tile.lanes - 1)) * tile.lanes

    def of(self, x: Source, row: Scalar) -> Value:
        return k.vector_of(lambda lane: x[row, self.first + lane], self.path.dtype, self.lanes)

    @k.inline
    def total(self, terms: Source, start: Scalar, stop: Scalar, step: int = 1) -> Value:
        """Of a range of rows. Reading the last one again spares a branch between the loads."""
        total, together = self.path.nothing(self.lanes), _RUN * (1 + (self.lanes == 1))
        for first in range(start, stop, step * together):
            rows = [first + step * i for i in k.unrolled(together)]
            for row, term in zip(rows, [self.of(terms, min(row, stop - 1)) for row in rows], strict=True):
                total = k.where(row < stop, self.path.join(total, term), total)
        return total

    @k.inline
    def give(self, out: Sink, row: Scalar, totals: Value) -> None:
        held = k.local(self.lanes, totals.dtype)
        held[0] = totals
        if self.exist:
            for lane in k.lanes(self.lanes):
                out[row, self.first + lane] = held[lane]


@k.inline
def _first_segment(path: Path, offsets: Source, number: Scalar) -> Scalar:
    """A subgroup's search, in which each thread tests the end of one of 32 parts."""
    low, span = k.convert(0, dtypes.int64), k.convert(k.lift(path.segments), dtypes.int64)
    while span > 0:
        span = span >> 5
        probe = k.lift(k.index(low + (span + 1) * (k.lane() + 1) - 1))
        within = k.assume(min(probe, k.lift(path.segments)), 0, path.segments)
        before = path.begins_before(offsets, number, within) & (probe < k.lift(path.segments))
        low += (span + 1) * k.count_ones(k.ballot(before)).astype(dtypes.int64)
    return k.assume(min(low, k.lift(path.segments)), 0, path.segments)


@k.inline
def ragged_spills(
    schedule: tuple[Path, Tile], cuts: Sink, spills: Sink, terms: Source, offsets: Source
) -> None:
    """Finds where a chunk starts, and sums a strip of its spill, with as many subgroups as can be spared."""
    (path, tile), width = schedule, terms.extents[1]
    count = (path.chunks + 1) * tile.strips(width)
    spare = power_of_two(_RESIDENT * k.target().cores // extents.estimate(count))
    threads = min(max(spare, SUBGROUP), _SPILL_THREADS)
    jobs, workers = _SPILL_THREADS // threads, threads // tile.across
    own, worker, member = k.threads(jobs, workers, tile.across)
    job = k.blocks(ceil_div(count, jobs)) * jobs + own
    number, strip = divmod(min(job, k.lift(count - 1)), k.lift(tile.strips(width)))
    cut = Cut(path, number, offsets, _first_segment(path, offsets, number))
    columns, (start, stop) = _Columns(path, tile, width, strip, member), cut.spill
    total = columns.total(terms, start + worker, stop, workers)
    parts = [total[lane] for lane in k.unrolled(tile.lanes)]
    parts = collectives.exchange(parts, path.combine, workers, tile.across)
    if worker == 0 and job < k.lift(count):
        columns.give(spills, number, k.pack(parts))
        if strip == 0 and member == 0:
            cut.note(cuts)


@k.inline
def ragged_totals(
    schedule: tuple[Path, Tile], out: Sink, terms: Source, offsets: Source, cuts: Source, spills: Source
) -> None:
    (path, tile), width = schedule, terms.extents[1]
    # If a prologue looks rows up, the blocks that run together share a few columns, which may fit the cache.
    few = max(2 * _LINE // (tile.across * tile.lanes * path.dtype.itemsize), 1)
    beside = tile.strips(width) if terms.address((0, 0)) else extents.minimum(tile.strips(width), few)
    group, number, strip = k.blocks(ceil_div(tile.strips(width), beside), path.chunks, beside)
    worker, member = k.threads(tile.workers, tile.across)
    chunk = Chunk(path, number, cuts)
    columns = _Columns(path, tile, width, group * k.lift(beside) + strip, member)
    parts, left = k.shared((tile.workers, tile.across * tile.lanes), path.dtype), member * tile.lanes

    def edges(segment: Scalar) -> list[Value]:
        segment = min(segment, k.lift(path.segments) - 1)
        return [offsets[segment + n].astype(position_dtype(path.rows)) for n in k.unrolled(2)]

    def direct(*ends: Value) -> Value:
        return columns.total(terms, *(min(max(path.row(offset), chunk.start), chunk.stop) for offset in ends))

    # Whatever can be asked for at once is, so that a block waits for memory as few times as it can.
    (later, stop), spill = chunk.later, functools.partial(columns.of, spills)
    part, coming = spill(min(later + worker, k.lift(path.chunks))), edges(chunk.first + worker)
    between = _staged(tile, chunk, columns, terms, worker, left) if tile.staged else direct
    if later + worker < stop:
        parts[worker, left] = path.joined(part, spill, later + worker + tile.workers, stop, tile.workers)
    k.barrier()
    for segment in range(chunk.first + worker, chunk.end, tile.workers):
        own, coming = coming, edges(segment + tile.workers)
        total, count = between(*own), min(stop - later, tile.workers)
        if segment == chunk.end - 1:
            total = path.joined(total, lambda i: parts.vector((i, left), tile.lanes), count)
        columns.give(out, segment, total)


@k.inline
def _staged(
    tile: Tile, chunk: Chunk, columns: _Columns, terms: Source, worker: Scalar, left: Scalar
) -> Callable[..., Value]:
    """Copies the chunk to shared memory. Gives what totals its rows between two offsets, after a barrier."""
    path, runs = chunk.path, tile.workers * tile.runs
    base = chunk.start // _ALIGNED * _ALIGNED if tile.is_narrow else chunk.start
    # A column has a run's rows and then their total. The rows of a run lie in different banks.
    held = k.shared((_RUN + 1, runs + max(4 // tile.across, 1), tile.across * tile.lanes), path.dtype)

    def hold(run: Scalar, rows: list[Value]) -> None:
        for row, x in enumerate([*rows, functools.reduce(path.join, rows)]):
            held[row, run, left] = x

    def with_rows(total: Value, run: Scalar, start: Scalar, stop: Scalar) -> Value:
        for row in k.unrolled(_RUN):
            if k.convert(row - start, dtypes.uint32) < k.convert(max(stop - start, 0), dtypes.uint32):
                total = path.join(total, held.vector((row, run, left), tile.lanes))
        return total

    def between(*ends: Value) -> Value:
        start, end = (k.assume(chunk.place(offset, base), 0, runs * _RUN) for offset in ends)
        low, high = start // _RUN, end // _RUN
        total = with_rows(path.nothing(tile.lanes), low, start % _RUN, end - low * _RUN)
        total = path.joined(total, lambda run: held.vector((_RUN, run, left), tile.lanes), low + 1, high)
        return with_rows(total, high, 0, k.where(high > low, end % _RUN, 0))

    if terms.extents[1] == 1 and chunk.count > 0 and base + runs * _RUN <= k.lift(path.rows):
        own, last = [worker + n for n in k.unrolled(0, runs, tile.workers)], (chunk.stop - base - 1) // _RUN
        starts = [base + min(run, max(last, 0)) * _RUN for run in own]
        vectors = [k.vector_of(lambda lane: terms[first + lane, 0], path.dtype, _RUN) for first in starts]
        for run, vector in zip(own, vectors, strict=True):
            hold(run, [vector[lane] for lane in k.unrolled(_RUN)])
    else:
        for run in range(worker, min((chunk.stop - base + _RUN - 1) // _RUN, runs), tile.workers):
            rows = [min(base + run * _RUN + i, k.lift(path.rows) - 1) for i in k.unrolled(_RUN)]
            hold(run, [columns.of(terms, row) for row in rows])
    return between
