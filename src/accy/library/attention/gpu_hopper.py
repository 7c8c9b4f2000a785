"""The engine for Hopper, whose tensor cores read tiles from shared memory and weights from registers.

One block stays on each multiprocessor and takes sweep after sweep. For each matrix, a thread has the copy
engine fill a ring of tiles, and each warpgroup holds 64 rows. Gates say whose a stage is and nobody waits at
a barrier, so one warpgroup's exponentials hide behind another's products (Shah and others, FlashAttention-3).
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.kernel import Scalar, matrix
from accy.kernel.ir import Address
from accy.kernel.matrix import TILE_WIDTH, WARP, WARPGROUP
from accy.library.attention.gpu_engine import Fragments, Patch, Span, Sweep, Tiling, rounded_up
from accy.library.attention.softmax import turn_of
from accy.library.family import Source
from accy.library.matmul.gpu_maps import Mapped
from accy.library.matmul.gpu_tiles import FRAGMENT_ROWS

# The rows that one warpgroup holds.
_GROUP_ROWS = 64

# Shared memory besides the tiles: in all, and for two pages of three notes on each streamed row.
_GATE_AND_MAP_BYTES, _NOTE_BYTES = 1024, 2 * 3 * 4

# Of the block's registers, each thread that only starts copies keeps this many.
_REGISTERS, _PRODUCER_REGISTERS = 64 * 1024, 24


class _Ring:
    """The stages through which one matrix passes. Its tiles are numbered over all of a block's sweeps."""

    def __init__(self, source: Source, rows: int, stages: int, warps: int) -> None:
        self.source, self.rows, self.stages, self.warps = source, rows, stages, warps
        self.strips = range(0, rounded_up(source.extents[-1], TILE_WIDTH), TILE_WIDTH)
        self.tiles = k.shared((stages, len(self.strips), rows, TILE_WIDTH), source.dtype)
        self.full, self.empty = (k.shared(stages, dtypes.uint64) for _ in range(2))

    def open(self) -> None:
        for stage in range(self.stages):
            matrix.open_gate(self.full.address(stage), arrivals=len(self.strips))
            matrix.open_gate(self.empty.address(stage), arrivals=self.warps)

    def fill(self, mapped: Mapped, number: Scalar, span: Span) -> None:
        lap, stage = divmod(number, self.stages)
        matrix.await_phase(self.empty.address(stage), lap - 1)
        for d in self.strips:
            mapped.copy(self.address(number, 0, d), self.full.address(stage), span.at(span.first, d))

    def wait(self, number: Scalar) -> None:
        matrix.await_phase(self.full.address(number % self.stages), number // self.stages)

    def address(self, number: Scalar, row: Scalar = 0, d: int = 0) -> Address:
        return self.tiles.address((number % self.stages, d // TILE_WIDTH, row, 0))

    def release(self, number: Scalar, lane: Scalar) -> None:
        for _ in k.when(lane == 0):
            matrix.arrive(self.empty.address(number % self.stages))


class Warpgroups(Fragments):
    whole_tiles = True

    @classmethod
    def shared_bytes(cls, tiling: Tiling, dtype: DType, held: Sequence[int], streamed: Sequence[int]) -> int:
        own, passing = (sum(rounded_up(n, TILE_WIDTH) for n in dims) for dims in (held, streamed))
        tiles = (tiling.rows * own + tiling.stages * tiling.columns * passing) * dtype.itemsize
        notes = tiling.rows // FRAGMENT_ROWS * tiling.columns * _NOTE_BYTES * (cls is Warpgroups)
        return tiles + notes + cls.staging_bytes(tiling, streamed) + _GATE_AND_MAP_BYTES

    def run(self, count: Scalar, describe: Callable[[Scalar], Sweep], body: Callable[[Sweep], None]) -> None:
        tiling, warps, cores = self.tiling, self.threads // WARP, k.target().cores
        block, thread = k.blocks(k.minimum(count, cores)), k.threads(self.threads + WARPGROUP)
        # Where there is room, the next sweep's rows arrive before this one ends.
        dims = self.dims[: len(self.held)]
        spare = k.target().shared_bytes - self.shared_bytes(tiling, self.dtype, dims * 2, self.dims)
        self.holding = [_Ring(x, tiling.rows, 1 + (spare >= 0), warps) for x in self.held]
        self.passing = [_Ring(x, tiling.columns, tiling.stages, warps) for x in self.streamed]
        self.pages = k.shared((warps, 2, len(self.notes), tiling.columns), dtypes.float32)

        @k.loop
        def sweeps() -> Iterator[Sweep]:
            passed = k.local(1, dtypes.int32)
            passed[0], whole = 0, count // cores
            for self.turn in k.serial(
                whole + k.assume(k.where(turn_of(block, whole, cores) < count, 1, 0), 0, 1)
            ):
                sweep = describe(k.assume(turn_of(block, self.turn, cores), 0, count - 1))
                self.passed = k.assume(passed[0], 0, 2**30)
                yield sweep
                passed[0] = (self.passed + sweep.steps) % (2 * tiling.stages)

        def produce() -> None:
            self._keep_registers(more=False)
            for warp, (ring, mapped) in enumerate(maps.items(), warps):
                for sweep in (sweep for _ in k.when(thread == warp * WARP) for sweep in sweeps()):
                    if ring in self.holding:
                        ring.fill(mapped, self.turn, sweep.held)
                    for step in k.serial(sweep.steps) if ring in self.passing else ():
                        ring.fill(mapped, self.passed + step, sweep.tile(step))

        def consume() -> None:
            self._keep_registers(more=True)
            # After a shuffle the assembler knows that a warp agrees on this, and keeps addresses in one copy.
            self.group = k.assume(
                k.shuffle(k.convert(thread // WARPGROUP, dtypes.int32), 0), 0, warps // 4 - 1
            )
            self.seat(k.assume(thread, 0, self.threads - 1))
            for sweep in sweeps():
                body(sweep)

        rings = self.holding + self.passing
        for _ in k.when(thread == 0):
            for ring in rings:
                ring.open()
        maps = {ring: Mapped(ring.source, 2, 3, ring.rows, warp=n) for n, ring in enumerate(rings, warps)}
        k.barrier()
        matrix.await_kernels()
        k.branch(thread >= self.threads, produce, consume)

    def _keep_registers(self, more: bool) -> None:
        if self.threads > WARPGROUP:
            at_first = _REGISTERS // (self.threads + WARPGROUP) // 8 * 8
            each = (at_first + (at_first - _PRODUCER_REGISTERS) * WARPGROUP // self.threads) // 8 * 8
            least = at_first - (each - at_first) * self.threads // WARPGROUP
            matrix.keep_registers(each if more else least, more)

    @k.loop
    def steps(self, sweep: Sweep) -> Iterator[Span]:
        for ring in self.holding:
            ring.wait(self.turn)
        yield from self._steps(sweep)
        for ring in self.holding:
            ring.release(self.turn, self.lane)

    def _steps(self, sweep: Sweep) -> Iterator[Span]:
        self._fetch_notes(sweep, 0)
        for step in k.serial(sweep.steps):
            # The next notes are asked for once the tensor cores have been given their work.
            self.page, self.meanwhile = step % 2, functools.partial(self._fetch_notes, sweep, step + 1)
            concerned = self._concerned(sweep, step)
            for _ in k.when(concerned):
                yield self._begin(sweep, step)
            for _ in k.when(k.logical_not(concerned)):
                self.meanwhile()
                self._skip(step)

    def _fetch_notes(self, sweep: Sweep, step: Scalar) -> None:
        """Waits for those of the step before. Each warp has its own copy, so that it waits for no other."""
        if not self.notes:
            return
        matrix.await_copies(pending=0)
        matrix.subgroup_barrier()
        for _ in k.when(step < sweep.steps):
            tile = sweep.tile(step)
            for (n, source), first in itertools.product(
                enumerate(self.notes), range(0, self.tiling.columns, WARP)
            ):
                address = source.address(tile.at(k.minimum(tile.first + first + self.lane, tile.stop - 1)))
                assert address is not None
                to = self.pages.address((self.thread // WARP, step % 2, n, first + self.lane))
                matrix.copy_async(to, address, 1)
        matrix.commit_copies()

    def note(self, which: int, tile: Span, column: Scalar) -> k.Value:
        return self.pages[self.thread // WARP, self.page, which, column]

    def _concerned(self, sweep: Sweep, step: Scalar) -> Scalar:
        first = sweep.held.first + self.group * _GROUP_ROWS
        return sweep.concerns(sweep.tile(step), first, first + _GROUP_ROWS - 1)

    def _begin(self, sweep: Sweep, step: Scalar, lags: Sequence[int | None] = (0, 0)) -> Span:
        """Waits for each ring's tile, which is that of so many steps ago, if any."""
        self.numbers = [self.passed + step - (lag or 0) for lag in lags]
        self.started: list[Patch] = []
        for ring, number, lag in zip(self.passing, self.numbers, lags, strict=True):
            if lag is not None:
                ring.wait(number)
        return sweep.tile(step)

    def _skip(self, step: Scalar) -> None:
        for ring in self.passing:
            ring.wait(self.passed + step)
            ring.release(self.passed + step, self.lane)

    def dots(self, which: int) -> Patch:
        dots, dim = self._patch(self.tiling.columns, zeroed=False), self.dims[which]
        for d in range(0, dim, TILE_WIDTH):
            own = self.holding[which].address(self.turn, self.group * _GROUP_ROWS, d)
            tile = self.passing[which].address(self.numbers[which], 0, d)
            matrix.warpgroup_product(dots.cells, own, tile, d > 0, (True, True), min(TILE_WIDTH, dim - d))
            self.started.append(dots)
        if self.notes and which == len(self.held) - 1:
            self.meanwhile()
        return dots

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        self._add(sums, self.operand(weights, 0, 0, self.tiling.columns), which)

    def _add(self, sums: Patch, weights: k.Value, which: int) -> None:
        matrix.warpgroup_accumulate(sums.cells, weights, self.passing[which].address(self.numbers[which]))
        self.started.append(sums)

    def finish(self, patch: Patch, spent: Sequence[int] = ()) -> None:
        if any(later := [x is patch for x in self.started[::-1]]):
            if patch is not self.started[0]:
                # This gate is open, but the assembler cannot move the wait above it, and so above other work.
                self.holding[0].wait(self.turn)
            matrix.await_products(patch.cells, pending=later.index(True))
            for which in spent:
                self.passing[which].release(self.numbers[which], self.lane)


class LaggingWarpgroups(Warpgroups):
    """For the forward sweep. Its product with the values is put off until the next step's scores have been
    started, and so runs while those are turned into weights."""

    sums: Any

    def _steps(self, sweep: Sweep) -> Iterator[Span]:
        self.waiting = k.local(self.tiling.columns // 2, self.dtype)
        self.sums = None
        last = range(1, self.tiling.stages)  # So many steps may be left to the other warpgroups.
        idle = sum(k.where(self._concerned(sweep, k.maximum(sweep.steps - n, 0)), 0, 1) for n in last)
        own = k.maximum(sweep.steps - k.assume(idle, 0, len(last)), 1)
        yield self._begin(sweep, 0, lags=(0, None))
        for step in k.serial(1, own):
            yield self._begin(sweep, step, lags=(0, 1))
        self._begin(sweep, own - 1, lags=(None, 0))
        self._catch_up()
        self.finish(self.sums, spent=[1])
        for step in k.serial(own, sweep.steps):
            self._skip(step)

    def _catch_up(self) -> None:
        self._add(self.sums, self.waiting.vector(0, self.waiting.shape[0]), 1)

    def dots(self, which: int) -> Patch:
        dots = super().dots(which)
        if self.sums is not None:
            self._catch_up()
        return dots

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        self.sums, self.waiting[0] = sums, self.operand(weights, 0, 0, self.tiling.columns)
