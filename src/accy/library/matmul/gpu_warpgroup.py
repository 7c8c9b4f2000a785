"""The product on Hopper, whose copy engine fetches whole tiles and whose tensor cores read them in place.

One block stays on each multiprocessor and takes tile after tile. Its warpgroups have roles. In the
*producer*, a thread for each factor has the copy engine fill a ring of stages; each *consumer* multiplies 64
rows of every stage. Two gates a stage tell each side when it is the other's no longer, and nobody waits at a
barrier. Finished sums are parked, and their epilogue is done a portion at a time while the tensor cores work
on the next tile.

That is for half types and TF32. For float64 the consumers' warps load fragments instead. So they do for
float32, widened on the way: the tensor cores keep nearer to their peak than ordinary multiply-adds can.
"""

import math
from dataclasses import dataclass, replace

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel import matrix
from accy.kernel.hardware import Target
from accy.kernel.ir import Address
from accy.kernel.matrix import TILE_BYTES, WARP, WARPGROUP
from accy.library.family import Sink
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_maps import Mapped, is_mappable
from accy.library.matmul.gpu_swizzled import SwizzledPanel
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Corner, Factor, Portion, Tiling
from accy.library.matmul.gpu_warp import Patch

# The rows that one warpgroup multiplies, and the shared memory besides stages and strips.
_CONSUMER_ROWS, _GATE_AND_MAP_BYTES = 64, 512
# The producer keeps only this many of the block's registers, and leaves the rest for sums and epilogues.
_PRODUCER_REGISTERS, _BLOCK_REGISTERS = 24, 2**16
# So many of those may hold the sums of the tile before.
_PARKED_REGISTERS = 32


@dataclass(frozen=True)
class WarpgroupTiling(Tiling):
    blocks: tuple[int, int] = (1, 1)
    """A cluster of so many blocks, down and across, shares out the fetching of what they have in common."""
    doubles: tuple[int, int] | None = None
    """If given, so many warps down and across multiply in float64, from fragments that they load."""
    flipped: bool = False
    """Whether its rows lie along n and its columns, which can be cut more finely, along m."""

    @property
    def warps(self) -> tuple[int, int]:
        return self.doubles or (self.rows // FRAGMENT_ROWS, 1)

    @property
    def joint(self) -> Tiling:
        """The tiles of the blocks that work together, as one."""
        return replace(self, rows=self.rows * self.blocks[0], columns=self.columns * self.blocks[1])

    def staging(self, result: DType, target: Target) -> tuple[int, int, int] | None:
        """The largest strips of sums that have room beside the stages."""
        rings = self.stages * (self.rows + self.columns) * TILE_BYTES
        tall, wide = self.rows // self.warps[0], self.columns // self.warps[1]
        strips = [(tall, wide), (tall // 2, wide), (8, wide), (8, wide // 2)]
        if self.flipped:
            strips = [(wide // count, tall) for count in (1, 2, 4) if wide % (count * FRAGMENT_COLUMNS) == 0]
        for rows, columns in strips:
            shape = math.prod(self.warps), rows, columns + FRAGMENT_COLUMNS
            if rings + math.prod(shape) * result.itemsize + _GATE_AND_MAP_BYTES <= target.shared_bytes:
                return shape
        return None

    def fits(self, dtype: DType, target: Target) -> bool:
        return self.staging(dtype if self.flipped else dtypes.widened(dtype), target) is not None

    def transposes(self, dtype: DType) -> bool:
        """Whether it takes operands that do not run along k. Those come in whole squares."""
        return bool(self.doubles) or dtype in dtypes.HALVES

    def can_read(self, factor: Factor, length: int) -> bool:
        in_order = factor.k_major or (self.transposes(factor.source.dtype) and length % self.depth == 0)
        return in_order and is_mappable(factor.source, 3 - factor.inner_axis, factor.inner_axis)


class _Ring(SwizzledPanel):
    """One factor's stages in shared memory, and how the copy engine fills them for a cluster's `sharers`."""

    def __init__(self, factor: Factor, length: int, tiling: WarpgroupTiling, sharers: range) -> None:
        super().__init__(factor, length, tiling, factor.source.dtype)
        self.sharers, self.rows = sharers, length if factor.k_major else tiling.depth
        self.tiles = self.shape[1] // self.rows
        if factor.k_major and not tiling.doubles:  # Rows that no tile has may hold anything.
            longest = extents.bounds(factor.length)[1]
            self.rows = min(self.rows, longest + -longest % (8 * len(sharers)))
        self.share = self.rows // len(sharers)
        self.tf32 = self.dtype == dtypes.float32 and not tiling.doubles
        self.stages = k.shared(self.shape, self.dtype)

    def address(self, stage: k.Scalar, free: k.Scalar = 0) -> Address:
        return self.stages.address((stage, free, 0))

    def within(self, first: k.Scalar) -> tuple[k.Scalar, k.Scalar]:
        """Where a tile starts, and where its own part does. The copy engine is slow to make up zeros for rows
        beyond the edge, so the last tile overlaps the one before."""
        unit, length = 8 if self.k_major else self.depth, self.factor.length
        if extents.at_most(k.index(first) + self.length, length):
            return first, 0
        last = extents.maximum(extents.ceil_div(length, unit) - self.length // unit, 0)
        return k.minimum(first // unit, k.lift(last)) * unit, first

    def map(self, warp: int) -> Mapped:
        source, inner = self.factor.source, self.factor.inner_axis
        return Mapped(source, 3 - inner, inner, self.share, tf32=self.tf32, warp=warp)

    def fetch(self, tiles: Mapped, stage: k.Scalar, gate: Address, block: k.Scalar, *at: k.Scalar) -> None:
        """Starts to copy one block's share of the rows of each tile."""
        batch, first, along_k = at
        top = block // self.sharers.step % len(self.sharers) * self.share
        down, onward = self.factor.stored(top, 0)
        for free in range(0, self.tiles * self.rows, self.rows):
            corner = self.factor.at(batch, first + free + down, along_k + onward)
            tiles.copy(self.address(stage, free + top), gate, corner, self.sharers)


def _rings(tiling: WarpgroupTiling, a: Factor, b: Factor) -> tuple[_Ring, _Ring]:
    down, across = tiling.blocks
    side_by_side, one_above_another = range(across), range(0, down * across, across)
    return _Ring(a, tiling.rows, tiling, side_by_side), _Ring(b, tiling.columns, tiling, one_above_another)


class _Cursor:
    """A thread's place in the rings. Counting round is quicker than dividing, and each step waits for it."""

    def __init__(self, stages: int) -> None:
        self.stages, self.cells = stages, k.local(2, dtypes.int32)
        self.cells[0] = self.cells[1] = 0

    def advance(self) -> tuple[k.Scalar, k.Scalar]:
        """Gives the parity of the lap and the stage, and moves on."""
        lap, stage = self.cells[0], self.cells[1]
        last = stage == self.stages - 1
        self.cells[0], self.cells[1] = k.where(last, lap ^ 1, lap), k.where(last, 0, stage + 1)
        return k.assume(lap, 0, 1), k.assume(stage, 0, self.stages - 1)

    def ago(self, steps: int) -> k.Scalar:
        stage = self.cells[1] - steps
        return k.assume(k.where(stage < 0, stage + self.stages, stage), 0, self.stages - 1)


class _Parking:
    """Where a warp's last strips wait: one in shared memory, and if there is room, one more in registers."""

    def __init__(self, strips: gpu_tiles.Strips, sums: k.Buffer, steps: k.Scalar, threads: int) -> None:
        registers = strips.rows * strips.columns * strips.own.dtype.itemsize // (4 * WARP)
        spare = sums.dtype == dtypes.float32 and threads <= 2 * WARPGROUP and registers <= _PARKED_REGISTERS
        self.strips, self.sums = strips, sums
        self.held = min(strips.count, 2) if spare and extents.at_most(2, k.index(steps)) else 1
        self.steps, self.copy = steps // self.held, k.local(sums.shape, strips.own.dtype)

    def take(self, corner: Corner, last: k.Scalar) -> None:
        """Writes what cannot wait."""
        strips, first = self.strips, self.strips.count - self.held
        for strip in k.serial(strips.count):
            for _ in k.when((strip <= first) | last):
                strips.fill(strip, self.sums)
            for _ in k.when((strip < first) | last):
                strips.write(strip, corner)
        for at, *_ in strips.pairs(first + 1) if self.held > 1 else ():
            self.copy[at] = self.sums.vector(at, 2)

    def write_some(self, step: k.Scalar, corner: Corner) -> None:
        """Each strip has an equal share of the steps."""
        strips, first = self.strips, self.strips.count - self.held
        second = self.held > 1 and step >= self.steps
        for _ in k.when(self.held > 1 and step == self.steps):
            strips.fill(first + 1, self.copy)
        later = k.assume(k.where(second, 1, 0), 0, self.held - 1)
        number = k.assume(step - later * self.steps, 0, self.steps)
        strips.write(first + later, corner, Portion(number, k.index(self.steps)))


@k.inline
def product(tiling: WarpgroupTiling, result: DType, out: Sink, a: Factor, b: Factor) -> None:
    stages, steps, together = tiling.stages, k.lift(tiling.steps(a.depth)), math.prod(tiling.blocks)
    count, teams = k.lift(tiling.joint.count(a.batch, a.length, b.length)), k.target().cores // together
    team, member = k.blocks(k.minimum(count, teams), together)
    turns = (count - team + teams - 1) // teams
    consumers = math.prod(tiling.warps) * WARP
    groups = consumers // WARPGROUP
    thread = k.threads(consumers + WARPGROUP)
    left, right = _rings(tiling, a, b)
    full, empty = k.shared(stages, dtypes.uint64), k.shared(stages, dtypes.uint64)
    shape = tiling.staging(result, k.target())
    assert shape is not None
    staging = k.shared(shape, result)

    def corner_of(turn: k.Scalar) -> Corner:
        down, across = divmod(member, tiling.blocks[1])
        corner = tiling.joint.corner(k.assume(turn * teams + team, 0, count - 1), a, b)
        corner = corner.moved(down * tiling.rows, across * tiling.columns)
        (row, top), (column, side) = left.within(corner.row), right.within(corner.column)
        return Corner(corner.batch, row, column, (top, side))

    def produce(ring: _Ring, tiles: Mapped) -> None:
        if thread % WARP == 0:
            cursor = _Cursor(stages)
            for turn in range(turns):
                corner = corner_of(turn)
                first = corner.row if ring is left else corner.column
                batch, start = tiling.start(corner, ring.factor)
                for step in range(steps):
                    lap, stage = cursor.advance()
                    matrix.await_phase(empty.address(stage), lap - 1)
                    along_k = start + step * tiling.depth
                    ring.fetch(tiles, stage, full.address(stage), member, batch, first, along_k)
            for _ in range(stages if together > 1 else 0):  # Gates must outlast the others' arrivals.
                lap, stage = cursor.advance()
                matrix.await_phase(empty.address(stage), lap - 1)

    def release(stage: k.Scalar) -> None:
        if thread % WARP < together:
            matrix.arrive(empty.address(stage), thread % WARP if together > 1 else None)

    def multiply(patch: Patch, group: k.Scalar, cursor: _Cursor, step: k.Scalar) -> None:
        """Adds a stage to the sums. A warpgroup only starts to, and is done with the stage before."""
        lap, stage = cursor.advance()
        matrix.await_phase(full.address(stage), lap)
        if tiling.doubles:
            patch.add(left, right, stage)
            matrix.subgroup_barrier()
            release(stage)
        else:
            tiles = left.address(stage, group * _CONSUMER_ROWS), right.address(stage)
            matrix.warpgroup_product(patch.sums, *tiles, step > 0, (a.k_major, b.k_major))
            matrix.await_products(patch.sums, pending=1)
            if step > 0:
                release(cursor.ago(2))

    def consume(thread: k.Scalar) -> None:
        # After a shuffle the assembler knows that a warp agrees on this, and keeps addresses in one copy.
        group = k.assume(k.shuffle(k.convert(thread // WARPGROUP, dtypes.int32), 0), 0, groups - 1)
        patch = Patch(tiling, tiling.warps, dtypes.float64 if tiling.doubles else left.dtype, thread)
        kind = gpu_tiles.FlippedStrips if tiling.flipped else gpu_tiles.Strips
        strips = kind(out, a.length, b.length, patch.sums.shape, staging, thread)
        upright = replace(tiling, rows=tiling.columns, columns=tiling.rows) if tiling.flipped else tiling
        cursor, parking = _Cursor(stages), _Parking(strips, patch.sums, steps, consumers)
        for turn in range(turns):
            corner, before = corner_of(turn), corner_of(k.maximum(turn - 1, 0))
            gpu_tiles.prefetch_epilogue(out, upright, strips.in_result(corner), result, thread, consumers)
            if tiling.doubles:
                patch.clear()
            for step in range(steps):
                multiply(patch, group, cursor, step)
                if turn > 0:
                    parking.write_some(step, before.moved(patch.top, patch.side))
            if not tiling.doubles:
                matrix.await_products(patch.sums, pending=0)
                release(cursor.ago(1))
            parking.take(corner.moved(patch.top, patch.side), last=turn == turns - 1)

    if thread == 0:
        for stage in k.unrolled(stages):
            matrix.open_gate(full.address(stage), arrivals=left.tiles + right.tiles)
            matrix.open_gate(empty.address(stage), arrivals=together * consumers // WARP)
    left_tiles, right_tiles = left.map(consumers // WARP), right.map(consumers // WARP + 1)
    matrix.cluster_barrier(together) if together > 1 else k.barrier()
    matrix.await_kernels()
    if thread >= consumers:
        if consumers > WARPGROUP:
            matrix.keep_registers(_PRODUCER_REGISTERS, more=False)
        if thread < consumers + WARP:
            produce(left, left_tiles)
        elif thread < consumers + 2 * WARP:
            produce(right, right_tiles)
    else:
        if consumers > WARPGROUP:
            each = _BLOCK_REGISTERS // (consumers + WARPGROUP) // 8 * 8
            spare = (each - _PRODUCER_REGISTERS) * WARPGROUP // consumers
            matrix.keep_registers(each + spare // 8 * 8, more=True)
        consume(k.assume(thread, 0, consumers - 1))
