"""Mappings for a GPU, where neighbouring threads take neighbouring 16-byte vectors."""

import math
from collections.abc import Iterator
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.compiler.domain import Axis, Domain
from accy.compiler.mappings.protocol import SEGMENT_STEPS, Point, joined
from accy.kernel import Scalar
from accy.kernel.collectives import exchange, fold
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS, power_of_two

_THREADS = 256

# A thread's sweep is written out, and its values kept in registers, up to this many elements.
_REGISTER_ELEMENTS = 32

# Loads that a thread has in flight during a longer sweep.
_UNROLL = 4

_SECTOR_BYTES = 32

# Up to this length, rows that do not fill whole sectors are better given to one thread each.
_SHORT_ROW = 48
_STAGED_BYTES = 40 * 1024

# Shared memory that is set aside for a team to exchange its totals.
_EXCHANGE_BYTES = 24 * 1024


def _aligned_width(length: Extent, domain: Domain, target: Target) -> int:
    return math.gcd(min(target.lanes(domain.itemsize), 8), extents.multiple(length))


class _Team:
    """The `members` threads, `stride` apart in their block, that share out the same rows' terms."""

    prefetches = False
    staged_rows = 0

    def __init__(
        self, target: Target, threads: int, members: int, stride: int, items: Extent, width: int
    ) -> None:
        self.target, self.threads, self.members, self.stride = target, threads, members, stride
        self.items, self.width = items, width
        self.steps = ceil_div(items, members)
        self.unrolled = extents.at_most(self.steps * width, _REGISTER_ELEMENTS if members > 1 else _SHORT_ROW)
        self.segmented = not extents.at_most(self.steps, 2 * SEGMENT_STEPS)

    @property
    def member(self) -> Scalar:
        return k.threads(self.threads) // self.stride % self.members

    def is_leader(self) -> Scalar:
        return self.member == 0

    def segments(self) -> Iterator[Any]:
        return iter(k.serial(ceil_div(self.steps, SEGMENT_STEPS) if self.segmented else 1))

    def own_items(self, segment: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        """The thread's share of `range(items)` within a segment, each with the number of its step."""
        if self.unrolled:
            for step in range(extents.bounds(self.steps)[1]):
                yield from ((item, step) for item in k.below(step * self.members + self.member, self.items))
            return
        first = segment * SEGMENT_STEPS * self.members + self.member
        left = k.lift(ceil_div(self.items - k.index(first), self.members))
        own = k.minimum(left, SEGMENT_STEPS) if self.segmented else left
        rounds, rest = divmod(k.maximum(own, 0), _UNROLL)
        for round_ in k.serial(rounds):
            for step in range(_UNROLL):
                yield k.assume(first + (round_ * _UNROLL + step) * self.members, 0, self.items - 1), 0
        for step in k.serial(rest):
            yield k.assume(first + (rounds * _UNROLL + step) * self.members, 0, self.items - 1), 0

    def cells(self, dtype: DType) -> k.Buffer | None:
        return k.local(extents.bounds(self.steps)[1] * self.width, dtype) if self.unrolled else None

    def each_slot(self) -> Iterator[Scalar]:
        return iter(k.lanes(self.width))

    def exchange(self, accumulators: k.Buffer, combine: str, slots: int) -> k.Buffer:
        """Leaves the team's totals in every member."""
        totals = exchange([accumulators[slot] for slot in range(slots)], combine, self.members, self.stride)
        for slot, total in enumerate(totals):
            accumulators[slot] = total
        return accumulators


class Across(_Team):
    """A thread has a vector of rows, and shares their terms with the threads below it in a 2-D block."""

    def __init__(self, domain: Domain, target: Target) -> None:
        self.axis, terms = domain.rows, domain.terms.size
        width = min(target.lanes(domain.itemsize), 8)
        narrow = domain.transposed and extents.at_most(self.axis.inner, 8)  # Such as a pixel's channels.
        if terms != 1 or narrow:
            width = _aligned_width(self.axis.inner, domain, target)
        elif estimate(self.axis.size) <= 2 * target.cores * _THREADS:  # Too little to fill the card anyway.
            width = 1
        elif _aligned_width(self.axis.inner, domain, target) < width and not domain.transposed:
            self.axis = self.axis.whole()  # The large arrays stay aligned, and the small ones are gathered.
        self.vectors = ceil_div(self.axis.inner, width)
        self.square = domain.transposed and terms == 1 and not narrow
        members, self.columns = self._team(domain, target, terms, width)
        super().__init__(target, members * self.columns, members, self.columns, terms, width)
        self.own_rows = self.slots = width

    def _team(self, domain: Domain, target: Target, terms: Extent, width: int) -> tuple[int, int]:
        """Fewer columns give more blocks, and more members give shorter sweeps, until the card is full."""
        vectors, longest = estimate(self.axis.outer * self.vectors), extents.bounds(terms)[1]
        to_fill_the_card = power_of_two(-(-target.cores * MOST_THREADS // max(1, vectors)))
        members = min(to_fill_the_card, power_of_two(-(-longest // _UNROLL)))
        columns = max(32, _THREADS // members)
        while (
            members > 1
            and members * columns > target.subgroup
            and columns * width * domain.itemsize > _SECTOR_BYTES
            and vectors < columns * target.cores
        ):
            columns //= 2
        return min(members, 2 * _THREADS // columns), columns

    def tiles(self) -> Iterator[Any]:
        outer = self.axis.outer
        if self.square:
            columns = 32 // self.width
            down, across = k.blocks(ceil_div(outer, _THREADS // columns), ceil_div(self.vectors, columns))
            # A subgroup takes a few whole sectors of both arrays.
            high, row, column = k.threads(columns // 8 or 1, _THREADS // columns, min(columns, 8))
            yield down * (_THREADS // columns) + row, across * columns + high * 8 + column
        else:
            first = k.blocks(ceil_div(outer * self.vectors, self.columns)) * self.columns
            number = first + k.threads(self.threads) % self.columns
            yield (0, number) if outer == 1 else divmod(number, k.lift(self.vectors))

    def _lanes(self, tile: Any) -> Iterator[tuple[Scalar, Scalar]]:
        for run in k.below(tile[0], self.axis.outer):
            for inner in k.chunk(tile[1], self.axis.inner, self.width):
                yield joined(run, inner, self.axis), inner % self.width

    def rows(self, tile: Any) -> Iterator[Point]:
        return (Point(row, lane) for row, lane in self._lanes(tile))

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        for run in k.below(tile[0], self.axis.outer):
            for vector in k.below(tile[1], self.vectors):
                for term, step in self.own_items(segment):
                    for lane in k.lanes(self.width):
                        row = joined(run, vector * self.width + lane, self.axis)
                        yield Point(row, lane, term, lane, step * self.width + lane)

    def combine(self, accumulators: k.Buffer, combine: str) -> k.Buffer:
        return self.exchange(accumulators, combine, self.width)


class Along(_Team):
    """Neighbouring threads share a row, and hold it in their registers from one sweep to the next."""

    own_rows = 1

    def __init__(self, domain: Domain, target: Target) -> None:
        self.count, self.axis = domain.rows.size, domain.terms
        self.slots = width = _aligned_width(self.axis.inner, domain, target)
        vectors = self.axis.outer * (self.axis.inner // width)
        few_rows = estimate(self.count) * estimate(vectors) < 4 * target.cores * MOST_THREADS
        steps = 1 if few_rows else max(_UNROLL, 16 // width) * 5 // 4
        members = power_of_two(-(-estimate(vectors) // steps))
        # Together, the members should at least cover a sector, or a cache line if the row has several.
        is_whole = width * domain.itemsize >= 16
        least = min(8, estimate(vectors) // 2) if is_whole else min(32, estimate(vectors))
        members = min(MOST_THREADS, max(members, power_of_two(least)))
        row_bytes = estimate(self.axis.size) * domain.itemsize
        short = isinstance(self.axis.size, int) and self.axis.size <= _SHORT_ROW and row_bytes % _SECTOR_BYTES
        if short and not few_rows and 0 < 64 * row_bytes * domain.streams <= _STAGED_BYTES:
            members, self.staged_rows = 1, 128 if 128 * row_bytes * domain.streams <= _STAGED_BYTES else 64
        rows = power_of_two(extents.bounds(self.count)[1])
        self.height = self.staged_rows or max(1, min(_THREADS // 2 // members, max(32 // members, rows)))
        self.spare_bytes = target.shared_bytes - _EXCHANGE_BYTES if members == MOST_THREADS else 0
        super().__init__(target, members * self.height, members, 1, vectors, width)

    def cells(self, dtype: DType) -> k.Buffer | None:
        """A row too long for the registers may still fit shared memory."""
        longest = extents.bounds(self.axis.size)[1]
        if self.unrolled or longest * dtype.itemsize > self.spare_bytes:
            return super().cells(dtype)
        self.spare_bytes -= longest * dtype.itemsize
        return k.shared(longest, dtype)

    def tiles(self) -> Iterator[Any]:
        top = k.blocks(ceil_div(self.count, self.height)) * self.height
        yield top + k.threads(self.threads) // self.members

    def rows(self, tile: Any) -> Iterator[Point]:
        return (Point(row, 0) for row in k.below(tile, self.count))

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        run_vectors = Axis(self.axis.outer, self.axis.inner // self.width)
        for row in k.below(tile, self.count):
            for item, step in self.own_items(segment):
                run, vector = map(k.lift, extents.unflatten(k.index(item), run_vectors))
                for lane in k.lanes(self.width):
                    term = joined(run, vector * self.width + lane, self.axis)
                    yield Point(row, 0, term, lane, step * self.width + lane if self.unrolled else term)

    def combine(self, accumulators: k.Buffer, combine: str) -> k.Buffer:
        fold(accumulators, combine, self.width)
        return self.exchange(accumulators, combine, 1)
