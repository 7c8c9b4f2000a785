"""Updates of scalars on a GPU, to a table that shared memory holds only a slice at a time.

Atomics on global memory are several times slower than streaming it. So one kernel sorts each tile of the
updates by slice, and in a second a block gathers the runs for one slice and applies them in shared memory. A
slice gets as many blocks as its share of the updates calls for. A tile that is already in order needs neither
step: its atomics go to neighbouring elements, and so share their sectors.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS, power_of_two
from accy.library.accumulate.gpu import InPlace, Own, Strip
from accy.library.accumulate.updates import Updates
from accy.library.family import Source
from accy.library.pieces import call, int32
from accy.tensor import build
from accy.tensor.node import Node, Type

# With fewer updates, two more kernels take longer than they save. Counts are half the bytes to move.
_LEAST_UPDATES, _LEAST_COUNTED = 1 << 23, 1 << 21
# A multiprocessor holds this many blocks that apply updates, each with a slice of these bytes.
_APPLIERS, _SLICE_BYTES = 2, 1 << 16
# A sorting thread loads so many strips of so many consecutive updates.
_STRIPS, _STRIP = 4, 4
# The sorting threads that a multiprocessor has registers for.
_SORTERS = 1280
# The start and the stop of a run share a word.
_HALF = 16
# A tile counts as in order if so many keys from across it ascend, by no more than so many rows an update.
_SAMPLES, _SPARSEST = 5, 4


@dataclass(frozen=True)
class Slices:
    threads: int
    """Of a block that sorts: at least one for each slice."""

    @property
    def tile(self) -> int:
        return self.threads * _STRIPS * _STRIP


def _size(dtype: DType) -> int:
    return _SLICE_BYTES // max(4, dtype.itemsize)


def _slices(updates: Updates, dtype: DType) -> Extent:
    """What is dropped goes to one more element."""
    return updates.rows // _size(dtype) + 1


def schedules(updates: Updates, dtype: DType, target: Target) -> Iterator[Slices]:
    """A small block waits less at its barriers, but with many slices its runs would be short."""
    least = max(_LEAST_COUNTED if updates.uniform else _LEAST_UPDATES, 2 * estimate(updates.rows))
    many = estimate(updates.count) >= least and extents.at_most(updates.count, 2**31 - 1)
    if many and updates.width == updates.batches == 1 and target.shared_bytes > _APPLIERS * _SLICE_BYTES:
        slices = _slices(updates, dtype)
        sizes = (256, 512, 1024) if dtype.itemsize <= 4 else (256, 512)
        roomy = [n for n in sizes if extents.at_most(slices, n)]
        yield from map(Slices, [n for n in roomy if 4 * estimate(slices) <= n or n > 256])


def accumulated(table: Node, sources: Sequence[Node], updates: Updates, schedule: Slices) -> Node:
    tiles, slices = ceil_div(updates.count, schedule.tile), _slices(updates, table.dtype)
    totals = build.full((slices,), 0, dtypes.int32)
    results = [
        Type(dtypes.uint16, (tiles, schedule.tile)),
        Type(table.dtype, (1, 1) if updates.uniform else (tiles, schedule.tile)),
        Type(dtypes.int32, (tiles, slices)),
        totals.type,
        table.type,
    ]
    plan = updates, schedule
    *found, table = call(_sort_by_slice, plan, results, totals, table, *sources, buffers=5, updated=2)
    return call(_apply_slices, updates, [table.type], table, *found, buffers=1, updated=1)[0]


@k.inline
def _sort_by_slice(
    plan: tuple[Updates, Slices],
    places: k.Buffer,
    amounts: k.Buffer,
    runs: k.Buffer,
    totals: k.Buffer,
    table: k.Buffer,
    *sources: Source,
) -> None:
    """Gives each update's place in its slice, and its amount; each tile's runs; and each slice's count."""
    (updates, schedule), (tiles, slices), size = plan, runs.extents, _size(amounts.dtype)
    tile, threads = k.blocks(tiles), schedule.threads
    t, counters = k.threads(threads), k.shared(threads + 1, dtypes.int32)
    k.keep_resident(_SORTERS // threads)
    strips = [
        Strip(updates, _STRIP, (tile * _STRIPS + n) * threads + t, *sources) for n in k.unrolled(_STRIPS)
    ]
    if updates.uniform:  # Memory is then idle enough to fetch the keys of a block that will soon start.
        for i in k.below((tile + k.target().cores) * schedule.tile + t * _STRIPS * _STRIP, updates.count):
            sources[1].prefetch(i)
    elif _is_in_order(updates, tile * schedule.tile, schedule.tile, *sources[1:]):
        receiver = InPlace(updates.combine, table.reshape(table.size))
        for at, amount in itertools.chain(*strips):
            receiver.give(at, amount)
        receiver.release()
        if t < k.lift(slices):
            runs[tile, t] = 0
        return
    counters[t] = 0
    k.barrier()

    # A slice has several counters, so that the threads of a subgroup seldom meet at one.
    copies = min(SUBGROUP, threads // power_of_two(extents.bounds(slices)[1]))
    held = [update for strip in strips for update in strip]
    own = [(at >> size.bit_length() - 1) * copies + int32(t % copies) for at, _ in held]
    ranks = [counters.atomic("add", counter, 1) for counter in own]
    k.barrier()
    counters[t], counters[threads] = k.block_scan(counters[t])
    k.barrier()
    if t < k.lift(slices):
        start, stop = counters[t * copies], counters[(t + 1) * copies]
        runs[tile, t] = start << _HALF | stop
        totals.atomic("add", t, stop - start)

    results = [places] if updates.uniform else [places, amounts]
    staged = [k.shared(schedule.tile, x.dtype) for x in results]
    for counter, rank, (at, amount) in zip(own, ranks, held, strict=True):
        place = k.lift(k.index(counters[counter] + rank))
        for array, value in zip(staged, (at & size - 1, amount), strict=False):
            array[place] = value
    k.barrier()
    for result, array in zip(results, staged, strict=True):
        lanes = k.target().lanes(array.dtype.itemsize)
        for first in k.unrolled(0, schedule.tile, threads * lanes):
            result[tile, first + t * lanes] = array.vector(first + t * lanes, lanes)
    if updates.uniform and (tile == 0) & (t == 0):
        amounts[0, 0] = sources[0][0, 0]


def _is_in_order(updates: Updates, first: Scalar, length: int, *where: Source) -> Value:
    """A guess that only speed depends on. Equal keys fail it, as their atomics would queue up."""
    places = (first + n * (length - 1) // (_SAMPLES - 1) for n in range(_SAMPLES))
    rows = [updates.row(k.minimum(at, k.lift(updates.count) - 1), *where) for at in places]
    holds = rows[-1] - rows[0] <= _SPARSEST * length
    for before, after in itertools.pairwise(rows):
        holds &= before < after
    return holds


@k.inline
def _apply_slices(
    updates: Updates, table: k.Buffer, places: Source, amounts: Source, runs: Source, totals: Source
) -> None:
    (tiles, slices), size, strip = runs.extents, _size(table.dtype), 8 if updates.uniform else 4
    shares = extents.maximum(extents.minimum(_APPLIERS * k.target().cores, updates.count // size), 1)
    block, t = k.blocks(slices + shares), k.threads(MOST_THREADS)
    k.keep_resident(_APPLIERS)
    task = _task(block, totals, ceil_div(updates.count, shares))
    if task[2] == 0:
        return
    number, turn, turns = (k.assume(task[n], 0, k.lift(slices + shares)) for n in k.unrolled(3))
    own = Own(updates.combine, table.dtype, size, 1)

    # The block takes every so many tiles. A thread fetches each one's run, and all share out their strips.
    found, firsts = k.shared(MOST_THREADS, dtypes.int32), k.shared(MOST_THREADS, dtypes.int32)
    for base in range(turn, k.lift(tiles), turns * MOST_THREADS):
        run = runs[base + t * turns, number] if base + t * turns < k.lift(tiles) else int32(0)
        start, stop = _ends(run)
        needed = k.where(start < stop, _whole(stop + strip - 1, strip) - _whole(start, strip), 0)
        firsts[t], strips = k.block_scan(needed)
        found[t] = run
        k.barrier()
        for item in range(t, k.assume(strips, 0, 2**30), MOST_THREADS):
            owner = _last_up_to(firsts, int32(item))
            tile, (start, stop) = base + owner * turns, _ends(found[owner])
            in_tile = _whole(start, strip) + item - firsts[owner]
            first = k.assume(in_tile, 0, places.extents[1] // strip - 1) * strip
            ats = k.vector_of(lambda n: places[tile, first + n], places.dtype, strip)
            values = k.vector_of(
                lambda n: amounts[(0, 0) if updates.uniform else (tile, first + n)], table.dtype, strip
            )
            for n in k.unrolled(strip):
                if (start <= int32(first + n)) & (int32(first + n) < stop):
                    own.give(int32(ats[n]), values[n])
    first, count = k.piece(number, size, updates.rows)
    own.join(k.Buffer(table.memory, (k.index(count),), table.offset + k.index(first)))


@k.inline
def _task(block: Scalar, totals: Source, quota: Extent) -> k.Buffer:
    """A block's slice, which of that slice's blocks it is, and how many those are: 0 if it has no slice."""
    t, task = k.threads(MOST_THREADS), k.shared(3, dtypes.int32)
    total = totals[t] if t < k.lift(totals.extents[0]) else int32(0)
    wanted = k.where(total > 0, max(k.quotient(total, int32(quota)), 1), 0)
    before, needed = k.block_scan(wanted)
    if (before <= block) & (block < before + wanted) | (block >= needed) & (t == 0):
        task[0], task[1], task[2] = t, block - before, k.where(block < needed, wanted, 0)
    k.barrier()
    return task


def _ends(run: Value) -> tuple[Value, Value]:
    return run >> _HALF, run & (1 << _HALF) - 1


def _whole(count: Value, strip: int) -> Value:
    return count >> strip.bit_length() - 1


def _last_up_to(ascending: k.Buffer, limit: Value) -> Scalar:
    """A bisection with no branch."""
    found = int32(0)
    for bit in reversed(range(MOST_THREADS.bit_length() - 1)):
        found = k.where(ascending[found + (1 << bit)] <= limit, found + (1 << bit), found)
    return k.assume(found, 0, MOST_THREADS - 1)
