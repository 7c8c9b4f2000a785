"""The product of half types on Hopper, whose tensor cores read shared memory themselves.

One block stays on each multiprocessor and takes tile after tile. Its warpgroups have roles. In the
*producer*, one thread has the copy engine fill a ring of stages; each *consumer* multiplies 64 rows of
every stage. Two gates a stage tell each side when it is the other's no longer. Nobody waits at a barrier,
so the next tile's operands arrive while this one's sums are being written. If the consumers form two
*teams*, these take the tiles in turn, and one's epilogue hides behind the other's multiplying.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel import matrix
from accy.kernel.hardware import Target
from accy.kernel.ir import Address
from accy.kernel.matrix import TILE_WIDTH, WARP, WARPGROUP
from accy.library.family import Sink
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_maps import Mapped, is_mappable
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Corner, Factor, Tiling

_CONSUMER_ROWS = 64
_GATE_AND_MAP_BYTES = 512
# The producer keeps only this many of the block's registers, and leaves the rest for sums and epilogues.
_PRODUCER_REGISTERS, _BLOCK_REGISTERS = 40, 2**16


@dataclass(frozen=True)
class WarpgroupTiling(Tiling):
    teams: int = 1

    def fits(self, dtype: DType, target: Target) -> bool:
        warps = self.teams * self.rows // FRAGMENT_ROWS
        staging = max(
            math.prod(gpu_tiles.staging_shape(warps, self.columns, result)) * result.itemsize
            for result in (dtype, dtypes.float32)
        )
        rings = self.stages * (self.rows + self.columns) * self.depth * dtype.itemsize
        return rings + staging + _GATE_AND_MAP_BYTES <= target.shared_bytes


def can_map(factor: Factor) -> bool:
    return extents.at_most(1, factor.depth) and is_mappable(
        factor.source, 3 - factor.inner_axis, factor.inner_axis
    )


class _Ring:
    """One factor's stages in shared memory, and how the copy engine fills them."""

    def __init__(self, factor: Factor, length: int, stages: int) -> None:
        self.factor = factor
        self.tiles, self.rows = (1, length) if factor.k_major else (length // TILE_WIDTH, TILE_WIDTH)
        self.stages = k.shared((stages, length, TILE_WIDTH), factor.source.dtype)

    def address(self, stage: k.Scalar, free: k.Scalar = 0) -> Address:
        return self.stages.address((stage, free, 0))

    def map(self) -> Mapped:
        return Mapped(self.factor.source, 3 - self.factor.inner_axis, self.factor.inner_axis, self.rows)

    def fill(
        self,
        tiles: Mapped,
        stage: k.Scalar,
        gate: Address,
        batch: k.Scalar,
        first: k.Scalar,
        along_k: k.Scalar,
    ) -> None:
        for free in range(0, self.tiles * self.rows, self.rows):
            tiles.copy(self.address(stage, free), gate, self.factor.at(batch, first + free, along_k))


@k.loop
def _own_tiles(tiling: Tiling, a: Factor, b: Factor) -> Iterator[tuple[k.Scalar, Corner]]:
    """This block's tiles, numbered from 0."""
    count, cores = k.lift(tiling.count(a.batch, a.length, b.length)), k.target().cores
    block = k.blocks(k.minimum(count, cores))
    for turn in k.serial((count - block + cores - 1) // cores):
        yield turn, tiling.corner(k.assume(turn * cores + block, 0, count - 1), a, b)


@k.inline
def product(tiling: WarpgroupTiling, result: DType, out: Sink, a: Factor, b: Factor) -> None:
    stages, teams, steps = tiling.stages, tiling.teams, k.lift(extents.ceil_div(a.depth, TILE_WIDTH))
    team_threads = tiling.rows // _CONSUMER_ROWS * WARPGROUP
    consumers = teams * team_threads
    thread = k.threads(consumers + WARPGROUP)
    left, right = _Ring(a, tiling.rows, stages), _Ring(b, tiling.columns, stages)
    full, empty, go = (k.shared(count, dtypes.uint64) for count in (stages, stages, teams))
    staging = k.shared(gpu_tiles.staging_shape(consumers // WARP, tiling.columns, result), result)

    def produce() -> None:
        left_tiles, right_tiles = left.map(), right.map()
        if thread % WARP == 0:
            for turn, corner in _own_tiles(tiling, a, b):
                for step in range(steps):
                    lap, stage = divmod(turn * steps + step, stages)
                    matrix.await_phase(empty.address(stage), lap - 1)
                    gate, along_k = full.address(stage), step * TILE_WIDTH
                    left.fill(left_tiles, stage, gate, corner.batch, corner.row, along_k)
                    right.fill(right_tiles, stage, gate, corner.batch, corner.column, along_k)

    def warp_arrives(gates: k.Buffer, number: k.Scalar) -> None:
        if thread % WARP == 0:
            matrix.arrive(gates.address(number % gates.shape[0]))

    def multiply(sums: k.Buffer, turn: k.Scalar, top: k.Scalar) -> None:
        if teams > 1:
            matrix.await_phase(go.address(turn % teams), (turn - 1) // teams)
        for step in range(steps):
            lap, stage = divmod(turn * steps + step, stages)
            matrix.await_phase(full.address(stage), lap)
            tiles = left.address(stage, top), right.address(stage)
            matrix.warpgroup_product(sums, *tiles, step > 0, (a.k_major, b.k_major))
            matrix.await_products(sums, pending=1)
            if step > 0:
                warp_arrives(empty, turn * steps + step - 1)
        if teams > 1:
            warp_arrives(go, turn + 1)
        matrix.await_products(sums, pending=0)
        warp_arrives(empty, turn * steps + steps - 1)

    def consume(thread: k.Scalar) -> None:
        team, member = divmod(thread, team_threads)
        for turn, corner in _own_tiles(tiling, a, b):
            if turn % teams == team:
                sums = k.local((1, tiling.columns // FRAGMENT_COLUMNS, 4), dtypes.float32)
                gpu_tiles.prefetch_epilogue(out, tiling, corner, result, member, team_threads)
                multiply(sums, turn, member // WARPGROUP * _CONSUMER_ROWS)
                own = corner.moved(member // WARP * FRAGMENT_ROWS, 0)
                gpu_tiles.write_fragments(out, a.length, b.length, own, sums, staging, thread)

    if thread == 0:
        for stage in k.unrolled(stages):
            matrix.open_gate(full.address(stage), arrivals=left.tiles + right.tiles)
            matrix.open_gate(empty.address(stage), arrivals=team_threads // WARP)
        for team in k.unrolled(teams):
            matrix.open_gate(go.address(team), arrivals=team_threads // WARP)
    k.barrier()
    if thread >= consumers:
        if consumers > WARPGROUP:
            matrix.keep_registers(_PRODUCER_REGISTERS, more=False)
        if thread < consumers + WARP:
            produce()
    else:
        if consumers > WARPGROUP:
            each = _BLOCK_REGISTERS // (consumers + WARPGROUP) // 8 * 8
            spare = (each - _PRODUCER_REGISTERS) * WARPGROUP // consumers
            matrix.keep_registers(each + spare // 8 * 8, more=True)
        consume(k.assume(thread, 0, consumers - 1))
