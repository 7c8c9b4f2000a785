"""The GPU mapping for work whose neighbours in memory are different rows, or that reduces nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.extents import ceil_div, estimate
from accy.compiler.domain import Domain
from accy.compiler.mappings.gpu.team import (
    LOADS_IN_FLIGHT,
    THREADS,
    Team,
    aligned_width,
    blocks_for,
    held_elements,
    widest,
)
from accy.compiler.mappings.protocol import Point, joined
from accy.kernel import Scalar
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS, power_of_two

# A cluster takes longer to start than a block, which pays once it spares each thread so many steps.
_CLUSTER_STEPS = 16

_SECTOR_BYTES = 32

# Each of a thread's columns is exchanged by itself, so it has at most this many if they are reduced twice.
_EXCHANGED_COLUMNS = 4

# A last axis up to this long, such as a pixel's channels, is not worth a square tile.
_NARROW = 8

# A strip of columns that is held in registers has so many, which fill a cache line or half of one. A
# misaligned one is wider, since its stores fill only a part of the sector at each end.
_STRIP, _MISALIGNED_STRIP = 32, 128

# A block with a square tile takes so many elements of each run, at most `_SQUARE_THREADS` threads at a time.
_SQUARE, _SQUARE_THREADS = 32, 8

# A thread that draws random numbers spreads the schedule of its key over so many vectors, if that still
# leaves so many waves of blocks.
_TURNS, _WAVES = 8, 4

# Blocks cannot start as fast as memory would serve threads with fewer bytes than this, as in a fill.
_LEAST_BYTES = 32

# A load that skips elements is done lane by lane, each time over all the cache lines of a subgroup's vectors.
# With so many of them the cache is slower than memory, and a thread takes only a word's worth of rows.
_MANY_SKIPPING, _WORD_BYTES = 4, 4


class Across(Team):
    """A thread has a vector of rows, and shares their terms with the threads below it in a 2-D block."""

    def __init__(self, domain: Domain, target: Target) -> None:
        self.axis, terms = domain.rows, domain.terms.size
        width = widest(domain, target)
        narrow = domain.transposed and extents.at_most(self.axis.inner, _NARROW)
        if terms != 1 or narrow:
            width = aligned_width(self.axis.inner, domain, target)
            width = min(width, _EXCHANGED_COLUMNS) if domain.revisits else width
        elif estimate(self.axis.size) <= 2 * target.cores * THREADS:  # Too little to fill the card anyway.
            width = 1
        elif domain.skipping >= _MANY_SKIPPING and not domain.transposed:
            width = math.gcd(max(1, _WORD_BYTES // domain.itemsize), extents.multiple(self.axis.inner))
        elif aligned_width(self.axis.inner, domain, target) < width and not domain.transposed:
            self.axis = self.axis.whole()  # The large arrays stay aligned, and the small ones are gathered.
        self.vectors = ceil_div(self.axis.inner, width)
        self.square = domain.transposed and terms == 1 and not narrow
        vectors, longest = max(1, estimate(self.axis.outer * self.vectors)), extents.bounds(terms)[1]
        shape = vectors, longest, width * domain.itemsize, target
        holding = domain.revisits and self._holding(*shape, width, held_elements(domain))
        members, self.columns, blocks = holding or self._streaming(*shape)
        super().__init__(domain, members * self.columns, blocks, members, self.columns, terms, width)
        self.own_rows = self.slots = width
        turns = _TURNS if domain.period > 1 else round(_LEAST_BYTES / max(1, width * domain.moved))
        turns = min(turns, vectors // (_WAVES * target.cores * MOST_THREADS))
        self.turns = power_of_two(turns + 1) // 2 if turns and terms == 1 and not self.square else 1

    @staticmethod
    def _holding(
        vectors: int, terms: int, size: int, target: Target, width: int, held: int
    ) -> tuple[int, int, int] | None:
        """The members, columns and blocks of a team that has a strip in its registers, if there is one."""
        members = power_of_two(-(-terms * width // held))
        columns = max(_MISALIGNED_STRIP if width == 1 else _STRIP // width, THREADS // members)
        columns = min(columns, target.cluster * MOST_THREADS // members)
        if members == 1 or columns * size < 2 * _SECTOR_BYTES or vectors * members < target.cores * THREADS:
            return None
        return members, columns, min(members, blocks_for(members * columns, target))

    @staticmethod
    def _streaming(vectors: int, terms: int, size: int, target: Target) -> tuple[int, int, int]:
        """Fewer columns give more blocks, and more members give shorter sweeps, until the card is full."""
        to_fill_the_card = power_of_two(-(-target.cores * MOST_THREADS // vectors))
        members = min(to_fill_the_card, power_of_two(-(-terms // LOADS_IN_FLIGHT)))
        for blocks in (2**n for n in range(target.cluster.bit_length())):
            columns = max(SUBGROUP, THREADS // members)
            while (
                members > 1
                and members * columns > target.subgroup
                and columns * size > _SECTOR_BYTES
                and vectors * blocks < columns * target.cores
            ):
                columns //= 2
            fitting = min(members, blocks * 2 * THREADS // columns)
            if fitting == members or terms <= fitting * _CLUSTER_STEPS:
                break
        return fitting, columns, blocks_for(fitting * columns, target, 2 * THREADS)

    def tiles(self) -> Iterator[Any]:
        outer = self.axis.outer
        if self.square:
            columns = _SQUARE // self.width
            down, across = k.blocks(ceil_div(outer, THREADS // columns), ceil_div(self.vectors, columns))
            # A subgroup takes a few whole sectors of both arrays.
            high, row, column = k.threads(
                columns // _SQUARE_THREADS or 1, THREADS // columns, min(columns, _SQUARE_THREADS)
            )
            yield down * (THREADS // columns) + row, across * columns + high * _SQUARE_THREADS + column
        else:
            first = self.grid(ceil_div(outer * self.vectors, self.turns * self.columns)) * self.turns
            for turn in k.serial(self.turns):
                number = (first + turn) * self.columns + k.threads(self.threads) % self.columns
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
                for term, step in self.own_items(segment, self.items):
                    for lane in k.lanes(self.width):
                        row = joined(run, vector * self.width + lane, self.axis)
                        yield Point(row, lane, term, lane, step * self.width + lane)

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None:
        self.exchange(accumulators, combine, self.width)
