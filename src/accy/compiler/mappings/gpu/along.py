"""The GPU mappings for rows whose terms are neighbours in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.extents import ceil_div, estimate
from accy.compiler.domain import Axis, Domain
from accy.compiler.mappings.gpu.team import (
    LOADS_IN_FLIGHT,
    THREADS,
    Team,
    aligned_width,
    blocks_for,
    held_elements,
    widest,
)
from accy.compiler.mappings.protocol import Point, joined, peeled
from accy.kernel import Scalar
from accy.kernel.buffers import SUBGROUP
from accy.kernel.collectives import fold
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS, power_of_two

# A thread's vectors of an ordinary row: enough to cover memory's latency, and few enough for many threads.
_ROW_STEPS = 5

# Teams smaller than this share a block, which is quick to start and to end.
_LEAST_THREADS = 128

# A team's loads should cover a cache line, which is so many vectors, if its row has two or more.
_LINE = 8

# Rows that do not fill whole vectors are peeled from this length on. Shorter ones are staged.
_PEELED = 256

# While a cluster waits it loads nothing. So it prefetches the row that starts once each multiprocessor has
# started so many more threads.
_AHEAD = 256

# With so many columns of a band, their operands and totals fill the registers of a thread, of which a
# multiprocessor has so many.
_BAND_COLUMNS, _BAND_THREADS = 16, 512


def along(domain: Domain, target: Target) -> Along:
    terms, width = domain.terms, aligned_width(domain.terms.inner, domain, target)
    if domain.band:
        return Bands(domain, target, width)
    # With three vectors to a row, or five, each store would fill only half of a sector.
    few_odd = terms.size in (3 * width, 5 * width, 7 * width)
    if domain.streams and terms.outer == 1 and (width < widest(domain, target) or few_odd):
        if estimate(terms.size) >= _PEELED:
            return Peeled(domain, target, widest(domain, target))
        staged_bytes = _LEAST_THREADS * held_elements(domain) * domain.itemsize * domain.streams
        fits = extents.bounds(terms.size)[1] <= _PEELED and staged_bytes < target.shared_bytes
        if fits and not _is_latency_bound(domain, target, width):
            return Staged(domain, target, 1)
    return Along(domain, target, width)


def _is_latency_bound(domain: Domain, target: Target, width: int) -> bool:
    """Whether the card could have all the loads in flight at once."""
    return (
        estimate(domain.rows.size * domain.terms.size) < LOADS_IN_FLIGHT * target.cores * MOST_THREADS * width
    )


class Along(Team):
    """Neighbouring threads share a row, and hold it in their registers from one sweep to the next."""

    own_rows = turns = 1

    def __init__(self, domain: Domain, target: Target, width: int) -> None:
        self.count, self.axis, self.slots = domain.rows.size, domain.terms, width
        self.vectors = Axis(self.axis.outer, self.axis.inner // width)
        members, streams = (
            self.team(domain, target),
            not (domain.band or _is_latency_bound(domain, target, width)),
        )
        blocks = blocks_for(members, target, THREADS if streams else MOST_THREADS)
        if streams and blocks > 1 and domain.revisits:  # A cluster can have any number of blocks.
            each = members // blocks
            blocks = min(blocks, -(-estimate(self.vectors.size) * width // (each * held_elements(domain))))
            members = each * blocks
        self.ahead = _AHEAD * target.cores // members if streams and blocks > 1 else 0
        rows = power_of_two(extents.bounds(self.count)[1])
        self.height = max(1, min(_LEAST_THREADS // members, max(SUBGROUP // members, rows)))
        super().__init__(domain, members * self.height, blocks, members, 1, self.vectors.size, width)

    def team(self, domain: Domain, target: Target) -> int:
        """How many threads share a row. Few rows are spread thin, since each step adds its latency."""
        vectors, width = estimate(self.vectors.size), self.slots
        steps = (
            1 if _is_latency_bound(domain, target, width) else _ROW_STEPS * max(1, target.lanes(4) // width)
        )
        is_whole = width * domain.itemsize >= target.vector_bytes
        covering = min(_LINE, vectors // 2) if is_whole else min(SUBGROUP, vectors)
        members = power_of_two(max(-(-vectors // steps), covering))
        if members <= THREADS:
            return members
        # A long row gets more threads only to fill the card, or to be held.
        filling = power_of_two(target.cores * MOST_THREADS // max(1, estimate(self.count)))
        filling = min(filling, members, max(MOST_THREADS, power_of_two(vectors // _ROW_STEPS)))
        holding = power_of_two(-(-vectors * width // held_elements(domain))) if domain.revisits else 0
        return min(max(THREADS, filling, holding), target.cluster * MOST_THREADS)

    @property
    def place(self) -> tuple[Scalar, Scalar]:
        """The block's first row, and the number of the thread's team in the block."""
        rows = self.height * self.turns
        return self.grid(ceil_div(self.count, rows)) * rows, k.threads(self.threads) // self.members

    def tiles(self) -> Iterator[Any]:
        top, team = self.place
        return (top + turn * self.height + team for turn in k.serial(self.turns))

    def rows(self, tile: Any) -> Iterator[Point]:
        return (Point(row, 0) for row in k.below(tile, self.count))

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        for row in k.below(tile, self.count):
            for item, step in self.own_items(segment, self.items):
                run, vector = map(k.lift, extents.unflatten(k.index(item), self.vectors))
                for lane in k.lanes(self.width):
                    term = joined(run, vector * self.width + lane, self.axis)
                    yield Point(row, 0, term, lane, step * self.width + lane)

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        for slots in accumulators:
            fold(slots, combine, self.width)
        self.exchange(accumulators, combine, 1)


class Peeled(Along):
    """A row starts anywhere, but its vectors lie where memory is aligned. Its ends go element by element."""

    def team(self, domain: Domain, target: Target) -> int:
        return max(super().team(domain, target), 2 * self.slots)

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]:
        length, width = self.axis.inner, self.width
        for row in k.below(tile, self.count):
            head, term_at = peeled(row, length, width)
            vectors = extents.maximum(length - head, 0) // width
            for item, step in self.own_items(segment, vectors):
                for lane in k.lanes(width):
                    yield Point(row, 0, term_at(item * width + lane), lane, step * width + lane)
            for _ in k.when(segment == 0):
                for end in k.below(self.member, length - width * vectors):
                    term = k.where(end < k.lift(head), end, end + k.lift(width * vectors))
                    yield Point(row, 0, k.assume(k.index(term), 0, length - 1), 0, self.held)


class Staged(Along):
    """A block copies its short rows to shared memory in whole vectors, and its teams take them in turn."""

    def __init__(self, domain: Domain, target: Target, width: int) -> None:
        self.longest = extents.bounds(domain.terms.size)[1]
        self.turns = max(1, held_elements(domain) // self.longest)
        super().__init__(domain, target, width)
        self.staged_rows = self.height * self.turns

    def team(self, domain: Domain, target: Target) -> int:
        return power_of_two(-(-self.longest // held_elements(domain)))


class Bands(Along):
    """A team takes the rows of a band in turn, each while the next is on its way."""

    def __init__(self, domain: Domain, target: Target, width: int) -> None:
        self.turns = domain.band
        super().__init__(domain, target, width)
        self.ahead = 1

    def team(self, domain: Domain, target: Target) -> int:
        return power_of_two(-(-extents.bounds(self.axis.size)[1] // _BAND_COLUMNS))

    def first_row(self) -> Scalar:
        k.keep_resident(max(1, _BAND_THREADS // self.threads))
        top, team = self.place
        return top + team * self.turns

    def tiles(self) -> Iterator[Any]:
        return (self.first_row() + turn for turn in k.serial(self.turns))
