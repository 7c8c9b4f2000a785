"""The threads that share out a row's terms, and how much each of them takes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div
from accy.compiler.domain import Domain
from accy.compiler.mappings.protocol import SEGMENT_STEPS
from accy.kernel import Scalar
from accy.kernel.collectives import cluster_exchange, exchange
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS

# The usual block. Several fit a multiprocessor, so that one loads while another waits at a barrier.
THREADS = 256

# A thread's sweep is written out, and its values kept in registers, up to this many elements. Of a long row
# it holds fewer, which leaves registers for `MOST_THREADS` threads on each multiprocessor.
_REGISTER_ELEMENTS, _HELD = 40, 32

# In a longer sweep a thread has so many loads in flight, or more if it takes more to make so many bytes.
LOADS_IN_FLIGHT, _BYTES_IN_FLIGHT = 4, 32

# Terms that cost no more than this, and come from the cache again and again, are taken so many at a time.
# Those of a sliding window then share their loads with the thread's other rows.
_LIGHT, _CACHED_TERMS = 8, 32


def blocks_for(threads: int, target: Target, each: int = THREADS) -> int:
    return min(target.cluster, max(1, threads // each))


def widest(domain: Domain, target: Target) -> int:
    """A byte takes a whole register too, so a vector has no more of them than of halves."""
    return target.lanes(max(2, domain.itemsize))


def aligned_width(length: Extent, domain: Domain, target: Target) -> int:
    return math.gcd(widest(domain, target), extents.multiple(length))


def held_elements(domain: Domain) -> int:
    """More than one array to hold, or wide elements, take twice the registers."""
    return _HELD // (2 if domain.streams > 2 or domain.itemsize > 4 else 1)


class Team:
    """The `members` threads, `stride` apart in their block, that share out the same rows' terms.

    A team that is too large for one block is spread over a cluster of `blocks`.
    """

    ahead = staged_rows = stacked = 0

    def __init__(
        self, domain: Domain, threads: int, blocks: int, members: int, stride: int, items: Extent, width: int
    ) -> None:
        self.threads, self.blocks, self.members, self.stride = threads // blocks, blocks, members, stride
        self.items, self.width = items, width
        self.steps = ceil_div(items, members)
        self.unrolled = self.held <= _REGISTER_ELEMENTS
        self.in_flight = max(LOADS_IN_FLIGHT, _BYTES_IN_FLIGHT // (width * domain.itemsize))
        if members == 1 and domain.rereads >= _CACHED_TERMS and domain.cost <= _LIGHT:
            self.in_flight = _CACHED_TERMS
        self.segmented = not extents.at_most(self.steps, 2 * SEGMENT_STEPS)

    def grid(self, count: Extent) -> Scalar:
        """States that there are `count` teams' worth of blocks, and gives the number of this one's."""
        if self.blocks > 1:  # While one block waits for its cluster, another should be loading.
            k.keep_resident(MOST_THREADS // self.threads)
        number, self.rank = k.blocks(count, self.blocks)
        return number

    @property
    def member(self) -> Scalar:
        own = self.members // self.blocks
        return k.threads(self.threads) // self.stride % own + (self.rank * own if self.blocks > 1 else 0)

    def is_leader(self) -> Scalar:
        return self.member == 0

    def segments(self, tile: Any) -> Iterator[Any]:
        return iter(
            k.serial(extents.maximum(ceil_div(self.steps, SEGMENT_STEPS), 1) if self.segmented else 1)
        )

    def own_items(self, segment: Scalar, items: Extent) -> Iterator[tuple[Scalar, Scalar]]:
        """The thread's share of `range(items)` within a segment, each with the number of its step."""
        if self.unrolled:
            for step in range(extents.bounds(self.steps)[1]):
                yield from ((item, step) for item in k.below(step * self.members + self.member, items))
            return
        first = segment * SEGMENT_STEPS * self.members + self.member
        left = k.lift(ceil_div(items - k.index(first), self.members))
        own = k.minimum(left, SEGMENT_STEPS) if self.segmented else left
        done, left = 0, k.maximum(own, 0)
        for count in dict.fromkeys((self.in_flight, LOADS_IN_FLIGHT, 1)):
            rounds, left = divmod(left, count)
            for round_ in k.serial(rounds):
                for step in range(count):
                    yield k.assume(first + (done + round_ * count + step) * self.members, 0, items - 1), 0
            done += rounds * count

    @property
    def held(self) -> int:
        return extents.bounds(self.steps)[1] * self.width

    def cells(self, dtype: DType) -> k.Buffer | None:
        """The last is for an element from either end of a misaligned row."""
        return k.local(self.held + 1, dtype) if self.unrolled else None

    def each_slot(self) -> Iterator[Scalar]:
        return iter(k.lanes(self.width))

    def exchange(self, accumulators: Sequence[k.Buffer], combine: str, slots: int) -> None:
        """Leaves the team's totals in every member."""
        places = [(buffer, slot) for buffer in accumulators for slot in range(slots)]
        totals = [buffer[slot] for buffer, slot in places]
        totals = exchange(totals, combine, self.members // self.blocks, self.stride)
        if self.blocks > 1:
            totals = cluster_exchange(totals, combine, self.blocks, self.stride)
        for (buffer, slot), total in zip(places, totals, strict=True):
            buffer[slot] = total
