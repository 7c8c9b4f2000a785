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
from accy.library.family import Sink, strides
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Corner, Factor, Tiling

_CONSUMER_ROWS = 64
_GATE_AND_MAP_BYTES = 512
# Three warpgroups start with 168 registers a thread, which is too few for the consumers' sums and epilogue.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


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
    """Whether the copy engine can read the factor: its rows are dense, aligned and steadily spaced."""
    if factor.run(factor.inner_axis) != k.target().lanes(2):
        return False
    lengths = factor.source.extents
    # The engine counts in 32 bits. A longer axis, beside 64 elements on the others, fits on no Hopper card.
    least = math.prod(max(1, extents.bounds(length)[0]) for length in lengths)
    if any(high >= 2**31 and least < 64 * max(1, low) for low, high in map(extents.bounds, lengths)):
        return False
    if not extents.at_most(1, factor.depth):
        return False
    steps = strides(factor.source)
    if steps[factor.inner_axis] != 1 or any(step is None or not extents.at_most(0, step) for step in steps):
        return False
    return steps[3 - factor.inner_axis] != 0


class _Ring:
    """One factor's stages in shared memory, and how the copy engine fills them."""

    def __init__(self, factor: Factor, length: int, stages: int) -> None:
        self.factor = factor
        self.tiles, self.rows = (1, length) if factor.k_major else (length // TILE_WIDTH, TILE_WIDTH)
        self.stages = k.shared((stages, length, TILE_WIDTH), factor.source.dtype)

    def address(self, stage: k.Scalar, free: k.Scalar = 0) -> Address:
        return self.stages.address((stage, free, 0))

    def map(self) -> matrix.TileMap:
        factor, source = self.factor, self.factor.source
        start, steps = source.address((0, 0, 0)), strides(source)
        matrix_stride, row_stride = steps[0], steps[3 - factor.inner_axis]
        assert start is not None and matrix_stride is not None and row_stride is not None
        self.repeats = matrix_stride == 0
        shape = 1 if self.repeats else factor.batch, *factor.stored(factor.length, factor.depth)
        return matrix.map_tiles(start, shape, (matrix_stride, row_stride), self.rows)

    def fill(
        self,
        tiles: matrix.TileMap,
        stage: k.Scalar,
        gate: Address,
        batch: k.Scalar,
        first: k.Scalar,
        along_k: k.Scalar,
    ) -> None:
        for free in range(0, self.tiles * self.rows, self.rows):
            corner = 0 if self.repeats else batch, *self.factor.stored(first + free, along_k)
            matrix.copy_tile(self.address(stage, free), gate, tiles, corner)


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
            matrix.keep_registers(_CONSUMER_REGISTERS, more=True)
        consume(k.assume(thread, 0, consumers - 1))
