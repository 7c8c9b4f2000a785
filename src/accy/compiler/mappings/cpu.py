"""Mappings for a CPU, where a block is one core's loop over vectors."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.compiler.domain import Axis, Domain
from accy.compiler.indexing import SHORT_RUN
from accy.compiler.mappings.protocol import SEGMENT_STEPS, Point, joined, peeled
from accy.kernel import Scalar
from accy.kernel.collectives import fold
from accy.kernel.hardware import STREAMS, UNCACHEABLE_BYTES, Target
from accy.kernel.schedules import BLOCK_WORK, block_share, power_of_two
from accy.kernel.transposing import lane_sums

# The rows of a tile that is reduced: enough to stream, with their accumulators in the first-level cache.
_TILE_ROWS = 4096

# The processor takes a while to notice each new piece of a tile, so they are fetched so many terms ahead.
_TERMS_AHEAD = 2

# The side of a tile when one array is read down its columns.
_SQUARE = 32

# Work up to these costs leaves room for four vectors at once, or for two.
_LIGHT, _MODERATE = 40, 120
_MOST_LANES = 64

# With few registers, work of such a cost gains more from further chains than it loses by spilling them. That
# takes longer to compile and to finish a run, so it needs so many elements, in runs so long.
_CHAINED, _CHAINED_ELEMENTS, _CHAINED_RUN = range(21, 600), 2**17, 256

# Beside a run this long, the masked end of even the widest vector is slight.
_LONG_RUN = 1024

# Rows up to this length are stacked, in tiles of about so many elements: enough to hide each step's latency.
_STACKED, _STACK_ELEMENTS = 256, 1024

# A row that is swept only once has less to wait for, and gains only up to this length.
_STACKED_ONCE = 64

# Rows are read side by side if the work is this light, and the runs and the whole have so many bytes.
_STREAMED_COST, _STREAMED_RUN, _STREAMED_BYTES = 16, 3072, 2**23

# Fetching a row ahead pays from this length on.
_PREFETCHED_BYTES = 512


def _width(axis: Axis, domain: Domain, target: Target) -> int:
    """Lanes for one step: several registers' worth, to hide latency, if the work leaves registers free."""
    registers = 2 if domain.cost <= _MODERATE else 1
    if domain.cost <= _LIGHT and target.vector_registers > 16:
        registers = 4
    elif target.vector_registers <= 16 and domain.cost in _CHAINED:
        is_large = estimate(domain.rows.size * domain.terms.size) >= _CHAINED_ELEMENTS
        registers *= 2 if is_large and estimate(axis.inner) >= _CHAINED_RUN else 1
    lanes = target.lanes(domain.itemsize)
    if isinstance(axis.inner, int) or estimate(axis.inner) >= 4 * registers * lanes:
        lanes *= registers
    if domain.period > 1:
        lanes = max(lanes, domain.period * target.lanes(4))
    # Converting halves lengthens each chain of operations, so more chains are needed to hide its latency.
    converts = domain.itemsize == 2 and domain.terms.size == 1 and estimate(axis.inner) >= _LONG_RUN
    return min(lanes, _MOST_LANES * (2 if converts else 1), power_of_two(extents.bounds(axis.inner)[1]))


def _for_lanes(axis: Axis, domain: Domain, target: Target) -> Axis:
    """Runs that would leave most lanes idle are ignored: it is cheaper to gather."""
    return axis.whole() if 4 * estimate(axis.inner) <= target.lanes(domain.itemsize) else axis


def _block_elements(domain: Domain) -> int:
    """However slight the work on an element, moving it counts as a few operations."""
    return BLOCK_WORK // max(4, domain.cost)


def _per_block(elements: Extent, domain: Domain) -> Extent:
    """How many pieces of work, each of so many elements, make a block."""
    return extents.maximum(_block_elements(domain) // extents.maximum(elements, 1), 1)


class Across:
    """Each lane has a row of its own. This is also the mapping for work with nothing to reduce."""

    unrolled = False
    ahead = staged_rows = stacked = 0
    threads = 1

    def __init__(self, domain: Domain, target: Target) -> None:
        self.axis, self.terms = _for_lanes(domain.rows, domain, target), domain.terms.size
        self.width = _width(self.axis, domain, target)
        if isinstance(run := domain.rows.inner, int) and 0 < run <= SHORT_RUN and domain.rows.outer != 1:
            # With a whole number of short runs in each step, their accesses are fixed permutations.
            self.axis, self.width = domain.lines, run * min(16, target.lanes(domain.itemsize))
        self.segmented = not extents.at_most(self.terms, 2 * SEGMENT_STEPS)
        if self.terms != 1:
            self.span = self._reducing_span(domain, target)
            self.ahead = _TERMS_AHEAD * (self.span * domain.itemsize >= _PREFETCHED_BYTES)
        elif domain.transposed and self.axis == domain.rows:
            self.width = min(self.width, _SQUARE)
            self.span = _SQUARE
        else:
            self.span = power_of_two(_block_elements(domain) // self.width) * self.width
            if self.axis.outer == 1:
                self.span = block_share(self.span, self.axis.inner, target.cores, self.width)
        self.height = _per_block(extents.minimum(self.span, self.axis.inner) * self.terms, domain)
        if extents.at_most(self.axis.inner, self.span):
            self.height = block_share(self.height, self.axis.outer, target.cores)
        whole_vectors = -(-extents.bounds(self.axis.inner)[1] // self.width) * self.width
        self.own_rows = self.slots = min(self.span, whole_vectors)

    def _reducing_span(self, domain: Domain, target: Target) -> int:
        """As wide as streams well, yet with a tile for each core if there is the work for it."""
        outer, inner = map(estimate, self.axis)
        busy = min(target.cores, outer * inner * estimate(self.terms) * domain.cost // BLOCK_WORK)
        tiles = max(-(-inner // _TILE_ROWS), 1)
        if 0 < outer * tiles < 4 * busy:
            tiles = -(-outer * tiles // busy) * busy // outer or 1
        return max(1, -(-inner // (tiles * self.width))) * self.width

    def tiles(self) -> Iterator[Any]:
        outer, inner = self.axis
        down, across = k.blocks(ceil_div(outer, self.height), ceil_div(inner, self.span))
        top, height = k.piece(down, self.height, outer)
        for run in k.serial(height):
            yield top + run, *k.piece(across, self.span, inner)

    def rows(self, tile: Any) -> Iterator[Point]:
        run, start, length = tile
        for own in k.vectorized(length, self.width):
            yield Point(joined(run, start + own, self.axis), own, slot=own)

    def is_leader(self) -> Scalar:
        return True

    def segments(self, tile: Any) -> Iterator[Any]:
        size = SEGMENT_STEPS if self.segmented else self.terms
        for number in k.serial(ceil_div(self.terms, size) if self.segmented else 1):
            yield k.piece(number, size, self.terms)

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        for step in k.serial(segment[1]):
            term = k.assume(segment[0] + step, 0, self.terms - 1)
            for point in self.rows(tile):
                yield point._replace(term=term)

    def each_slot(self) -> Iterator[Scalar]:
        return iter(k.vectorized(self.slots, self.width))

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        """Each slot is a whole row's already."""

    def cells(self, dtype: DType) -> k.Buffer | None:
        return None


class Stacked:
    """The lanes share a short row, and a tile has as many rows as there are lanes.

    So the rows' totals are found together, what is computed from them fills a vector, and no row waits for
    the latency of its own steps.
    """

    segmented = unrolled = False
    ahead = staged_rows = 0
    threads = 1

    def __init__(self, domain: Domain, target: Target) -> None:
        self.count, self.length = domain.rows.size, domain.terms.size
        longest = extents.bounds(self.length)[1]
        self.slots = min(target.lanes(max(4, domain.itemsize)), power_of_two(longest))
        self.pitch = -(-longest // self.slots) * self.slots
        self.stacked = self.own_rows = max(self.slots, power_of_two(_STACK_ELEMENTS // self.pitch))
        self.height = block_share(_per_block(self.length, domain), self.count, target.cores, self.stacked)

    @staticmethod
    def suits(domain: Domain, target: Target) -> bool:
        is_plain = domain.terms.outer == 1 and not domain.band and domain.period == 1
        is_short = extents.bounds(domain.terms.size)[1] <= (_STACKED if domain.revisits else _STACKED_ONCE)
        return is_plain and is_short and estimate(domain.rows.size) >= target.lanes(4)

    def tiles(self) -> Iterator[Any]:
        top, height = k.piece(k.blocks(ceil_div(self.count, self.height)), self.height, self.count)
        for number in k.serial(ceil_div(k.index(height), self.stacked)):
            first = top + number * self.stacked
            yield first, k.minimum(k.lift(self.count) - first, self.stacked)

    def rows(self, tile: Any) -> Iterator[Point]:
        for first in k.serial(0, tile[1], self.slots):
            for lane in k.lanes(self.slots, k.minimum(tile[1] - first, self.slots)):
                yield Point(k.assume(tile[0] + first + lane, 0, self.count - 1), first + lane)

    def is_leader(self) -> Scalar:
        return True

    def segments(self, tile: Any) -> Iterator[Any]:
        return iter(k.serial(tile[1]))

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        row = k.assume(tile[0] + segment, 0, self.count - 1)
        for step, lane in k.strips(self.length, self.slots):
            term = k.assume(step, 0, self.length - 1)
            yield Point(row, segment, term, lane, segment * self.pitch + term)

    def each_slot(self) -> Iterator[Scalar]:
        return iter(k.lanes(self.slots))

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        for stack in accumulators:
            for first in k.serial(0, self.stacked, self.slots):
                vectors = [stack.vector((first + n) * self.slots, self.slots) for n in range(self.slots)]
                stack[first] = lane_sums(vectors, combine)

    def cells(self, dtype: DType) -> k.Buffer | None:
        return k.shared(self.stacked * self.pitch, dtype)


class Along:
    """The lanes share a row, which stays in the core's cache from one sweep to the next."""

    own_rows = threads = 1
    unrolled = False
    staged_rows = stacked = 0

    def __init__(self, domain: Domain, target: Target, step: int = 0) -> None:
        self.count, self.axis = domain.rows.size, _for_lanes(domain.terms, domain, target)
        self.step = self.slots = step or _width(self.axis, domain, target)
        self.height = domain.band or block_share(_per_block(self.axis.size, domain), self.count, target.cores)
        steps = self.axis.outer * ceil_div(self.axis.inner, self.slots)
        self.segmented = not extents.at_most(steps, 2 * SEGMENT_STEPS)
        self.cache_bytes = target.shared_bytes // 4
        row_bytes = estimate(self.axis.size) * domain.itemsize
        outgrows_caches = row_bytes * estimate(self.count) // (4 * target.cores) > self.cache_bytes
        misaligned = self.axis.outer == 1 and extents.multiple(self.axis.inner) % target.lanes(
            domain.itemsize
        )
        streams = not domain.only_reduces and row_bytes * estimate(self.count) >= UNCACHEABLE_BYTES
        self.peels = (
            misaligned and streams and domain.streams and extents.at_most(_MOST_LANES, self.axis.inner)
        )
        self.ahead = int(outgrows_caches and _PREFETCHED_BYTES <= row_bytes <= self.cache_bytes)

    def first_row(self) -> Scalar:
        return k.assume(k.blocks(ceil_div(self.count, self.height)) * k.lift(self.height), 0, self.count - 1)

    def tiles(self) -> Iterator[Any]:
        top, height = k.piece(k.blocks(ceil_div(self.count, self.height)), self.height, self.count)
        for row in k.serial(height):
            yield k.assume(top + row, 0, self.count - 1)

    def rows(self, tile: Any) -> Iterator[Point]:
        yield Point(tile, 0)

    def is_leader(self) -> Scalar:
        return True

    def segments(self, tile: Any) -> Iterator[Any]:
        """Several short runs, or a piece of a long one."""
        outer, inner = self.axis
        if not self.segmented:
            yield (0, k.lift(outer)), (0, k.lift(inner))
            return
        span = SEGMENT_STEPS * self.step
        runs = extents.maximum(SEGMENT_STEPS // ceil_div(inner, self.step), 1)
        for down in k.serial(ceil_div(outer, runs)):
            for across in k.serial(ceil_div(inner, span)):
                yield k.piece(down, runs, outer), k.piece(across, span, inner)

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        (top, height), (start, length) = segment
        if self.peels:
            head, term_at = peeled(tile, self.axis.inner, self.slots)
            for _ in k.when(start == 0):
                for lane in k.lanes(self.slots, k.lift(head)):
                    yield Point(tile, 0, k.assume(lane, 0, self.axis.inner - 1), lane, lane)
            count = k.maximum(k.minimum(length, k.lift(self.axis.inner - head) - start), 0)
            for step, lane in k.strips(count, self.slots):
                yield Point(tile, 0, term := term_at(start + step), lane, term)
            return
        for run in k.serial(height):
            for step, lane in k.strips(length, self.step):
                term = joined(top + run, start + step, self.axis)
                yield Point(tile, 0, term, lane, term)

    def each_slot(self) -> Iterator[Scalar]:
        return iter(k.lanes(self.slots))

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        for slots in accumulators:
            fold(slots, combine, self.slots)

    def cells(self, dtype: DType) -> k.Buffer | None:
        longest = extents.bounds(self.axis.size)[1]
        return k.shared(longest, dtype) if longest * dtype.itemsize <= self.cache_bytes else None


class Abreast(Along):
    """Several rows are swept at once, each in a register: memory comes faster in many streams than in one."""

    def __init__(self, domain: Domain, target: Target) -> None:
        super().__init__(domain, target, target.lanes(max(4, domain.itemsize)))
        self.own_rows, self.ahead = min(STREAMS // power_of_two(max(1, domain.streams)), self.step), 0
        self.slots = self.own_rows * self.step
        self.height = ceil_div(self.height, self.own_rows) * self.own_rows

    @staticmethod
    def suits(domain: Domain, target: Target) -> bool:
        is_plain = domain.only_reduces and not domain.revisits and not domain.band and domain.period == 1
        is_light = domain.cost <= _STREAMED_COST and domain.itemsize > 1 and 2 * domain.streams <= STREAMS
        rows, run = estimate(domain.rows.size), estimate(domain.terms.inner) * domain.itemsize
        is_large = rows * run * estimate(domain.terms.outer) >= _STREAMED_BYTES
        return (
            is_plain and is_light and is_large and run >= _STREAMED_RUN and rows >= 4 * STREAMS * target.cores
        )

    def tiles(self) -> Iterator[Any]:
        top, height = k.piece(k.blocks(ceil_div(self.count, self.height)), self.height, self.count)
        for number in k.serial(ceil_div(k.index(height), self.own_rows)):
            yield k.assume(top + number * self.own_rows, 0, self.count - 1)

    def rows(self, tile: Any) -> Iterator[Point]:
        for own in k.lanes(self.own_rows, k.minimum(k.lift(self.count) - tile, self.own_rows)):
            yield Point(k.assume(tile + own, 0, self.count - 1), own)

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        """Rows past the end repeat the last one."""
        rows = [
            k.assume(k.minimum(tile + own, k.lift(self.count) - 1), 0, self.count - 1)
            for own in range(self.own_rows)
        ]
        for point in super().sweep(tile, segment):
            for own, row in enumerate(rows):
                yield Point(row, own, point.term, own * self.step + point.slot)

    def each_slot(self) -> Iterator[Scalar]:
        return (first + lane for lane in k.lanes(self.step) for first in range(0, self.slots, self.step))

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        for slots in accumulators:
            slots[0] = lane_sums(
                [slots.vector(first, self.step) for first in range(0, self.slots, self.step)], combine
            )


class Interleaved(Along):
    """The lanes run along memory, through the terms of a few channels in turn. Each lane stays with one.

    A step is several vectors, each with its own slots: LLVM would carry one of an odd length as scalars.
    """

    def __init__(self, domain: Domain, target: Target) -> None:
        self.own_rows = channels = domain.channels
        rows, terms = Axis(1, domain.rows.size // channels), Axis(1, domain.terms.size * channels)
        super().__init__(dataclasses.replace(domain, rows=rows, terms=terms), target)
        self.width = self.slots if self.slots % channels == 0 else target.lanes(4)
        self.step = self.slots = math.lcm(channels, self.width)
        self.ahead = 0

    def rows(self, tile: Any) -> Iterator[Point]:
        return (Point(tile * self.own_rows + channel, channel) for channel in k.lanes(self.own_rows))

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        def point(step: Scalar, slot: Scalar) -> Point:
            at = k.assume(start + step * self.slots + slot, 0, self.axis.inner - 1)
            term, channel = divmod(at, self.own_rows)
            return Point(tile * self.own_rows + channel, channel, term, slot, at)

        start, length = segment[1]
        whole, left = divmod(k.lift(k.index(length)), self.slots)
        for step in k.serial(whole):
            yield from (point(step, slot) for slot in self.each_slot())
        for first in range(0, extents.bounds(k.index(left))[1], self.width):
            active = k.minimum(k.maximum(left - first, 0), self.width)
            yield from (point(whole, first + lane) for lane in k.lanes(self.width, active))

    def each_slot(self) -> Iterator[Scalar]:
        return (first + lane for first in range(0, self.slots, self.width) for lane in k.lanes(self.width))

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        """Channels go in groups of a power of two. Each lane has one vector in which it holds each group."""
        channels, group = self.own_rows, math.gcd(self.own_rows, self.width)
        for slots in accumulators:
            sorted_out = {first: k.local(self.width, slots.dtype) for first in range(0, channels, group)}
            for first, own in sorted_out.items():
                for lane in k.lanes(self.width):
                    value = slots[lane]
                    for slot in (start + lane for start in range(self.width, self.slots, self.width)):
                        value = k.where(slot % channels // group * group == first, slots[slot], value)
                    own[lane] = value
            for first, own in sorted_out.items():
                fold(own, combine, self.width, group)
                for lane in k.lanes(group):
                    slots[first + lane] = own[lane]
