"""How long a GPU takes for a matrix product with a given tiling.

Times are in nanoseconds, fitted on Hopper. Only their ratios matter, so they serve other cards too. A step
along k lasts for the slower of multiplying and fetching, and the whole no less than streaming the arrays.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.matrix import TILE_BYTES
from accy.library.matmul.gpu_tiles import Tiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import BatchedProduct

# A kernel that only streams: its latency, the bytes that it moves in a nanosecond, and those that L2 holds.
_KERNEL_LATENCY, _STREAM_SPEED, _CACHED_BYTES = 1350, 2700, 24 * 2**20
# A block that uses the copy engine takes this long to start, and one in a cluster this much longer.
_MAPPING_LATENCY, _CLUSTER_LATENCY = 400, 240
# Nothing hides the last tile's epilogue, which then takes so many times its overhead besides.
_LAST_EPILOGUE = 1.5
# After so many waves of tiles, power is the limit, so that idle multiprocessors are not wholly a loss.
_MANY_WAVES = 8
# What each step adds where threads do the fetching, and meet at a barrier.
_STEP_LATENCY = 100
# How much slower they are with rows that are not aligned, by the size of an element.
_UNALIGNED = {2: 2.5, 4: 1.15, 8: 1.15}
# The time of fetching a cache line: at best, and if all multiprocessors fetch different ones.
_LINE_TIME, _CROWDED_LINE_TIME = 1.31, 1.67
# The share of the second for lines that a cluster fetches once; that neighbours ask for at about one time;
# and the same if they come in fours.
_IN_CLUSTERS, _AMONG_NEIGHBOURS, _AMONG_FOURS = 0.58, 0.93, 0.68
# How much longer rows take if they straddle two lines. Outside a cluster, a busy card suffers that twice.
_STRADDLING = 1.27
# The parts of k are as many as fill the card so many times, and no shorter than this.
_SPLIT_WAVES, _LEAST_DEPTH = (1, 2, 3, 4, 6), 64
# The bytes of their sums that are stored, read back and added in a nanosecond.
_ADDING_SPEED = 2300


class Stored(NamedTuple):
    """How an operand seems to lie in memory."""

    k_major: bool
    alignment: int
    """In bytes, of each row."""
    bytes: int

    def must_be_copied(self, tiling: WarpgroupTiling, dtype: DType) -> bool:
        return self.alignment % 16 != 0 or not (self.k_major or tiling.transposes(dtype))


def stored(query: BatchedProduct) -> Iterator[Stored]:
    k_major = not query.transposed[0], query.transposed[1]
    for x, free, flag in zip(query.operands, (query.m, query.n), k_major, strict=True):
        row = extents.multiple(query.k if flag else free) * x.dtype.itemsize
        yield Stored(flag, math.gcd(row, TILE_BYTES), extents.estimate(x.nbytes))


class Estimate:
    def __init__(self, query: BatchedProduct, cores: int, splits: bool = True) -> None:
        self.dtype, self.cores, self.splits, self.operands = query.dtype, cores, splits, list(stored(query))
        self.lengths = [extents.estimate(e) for e in (query.batch, query.m, query.n, query.k)]
        moved = sum(x.bytes for x in self.operands) + extents.estimate(query.result.nbytes)
        self.streaming = moved / _STREAM_SPEED if moved > _CACHED_BYTES else 0
        aligned = all(x.alignment >= 16 for x in self.operands)
        self.slowing = 1 if aligned else _UNALIGNED.get(query.dtype.itemsize, 1)

    def times(self, tiling: Tiling, speed: float, overhead: float) -> Iterator[tuple[float, int]]:
        """The time with each likely number of parts of k."""
        cores, (batch, m, n, k) = self.cores, self.lengths
        blocks = tiling.blocks if isinstance(tiling, WarpgroupTiling) else (1, 1)
        down = blocks[0] * math.ceil(m / (tiling.rows * blocks[0]))
        across = blocks[1] * math.ceil(n / (tiling.columns * blocks[1]))
        tiles, step = batch * down * across, tiling.rows * tiling.columns * tiling.depth / speed
        copying, at_best, crowded = self.fetching(tiling, blocks, down, across)
        if copying == math.inf:
            return
        most = k // _LEAST_DEPTH if self.splits else 1
        for parts in {1} | {max(1, min(fills * cores // tiles, most)) for fills in _SPLIT_WAVES}:
            steps, waves = math.ceil(k / (parts * tiling.depth)), parts * tiles / cores
            fetch = max(at_best, crowded * min(1, waves))
            if isinstance(tiling, WarpgroupTiling):
                waves = math.ceil(waves) if waves < _MANY_WAVES else (waves + math.ceil(waves)) / 2
                total = waves * (steps * max(step, fetch) + overhead) + _LAST_EPILOGUE * overhead
                total += _MAPPING_LATENCY + _CLUSTER_LATENCY * (blocks != (1, 1))
            else:
                waves = 1 if waves <= 1 else waves + 0.5  # These go wherever there is room, and so unevenly.
                total = waves * (steps * max(step * self.slowing, fetch) + overhead)
                total += steps * _STEP_LATENCY * self.slowing
            sums = parts * batch * m * n * dtypes.widened(self.dtype).itemsize
            adding = _KERNEL_LATENCY + sums / _ADDING_SPEED if parts > 1 else 0
            yield copying + (total**4 + self.streaming**4) ** (1 / 4) + adding, parts

    def fetching(self, tiling: Tiling, blocks: tuple[int, int], down: int, across: int) -> tuple[float, ...]:
        """The time of copying operands first; and of fetching a stage, at best and on a busy card."""
        copying = at_best = crowded = 0.0
        neighbours = (1, down) if tiling.rows <= tiling.columns else (across, 1)
        sides = zip(self.operands, (tiling.rows, tiling.columns), blocks[::-1], neighbours, strict=True)
        for x, length, cluster, near in sides:
            if isinstance(tiling, WarpgroupTiling):
                if x.must_be_copied(tiling, self.dtype):
                    copying += _KERNEL_LATENCY + 2 * x.bytes / _STREAM_SPEED
                    x = Stored(x.k_major or not tiling.transposes(self.dtype), TILE_BYTES, x.bytes)
                if not x.k_major and length % tiling.depth:
                    return math.inf, 0, 0
            lines = length * tiling.depth * self.dtype.itemsize / TILE_BYTES
            straddles = x.alignment < TILE_BYTES
            if cluster > 1:
                share = _IN_CLUSTERS * (_STRADDLING if straddles else 1)
            elif near > 1 and blocks == (1, 1) and not straddles:
                share = _AMONG_NEIGHBOURS if near % 4 else _AMONG_FOURS
            else:
                share = _STRADDLING**2 if straddles else 1
            at_best += lines * _LINE_TIME * (_STRADDLING if straddles and cluster == 1 else 1)
            crowded += lines * _CROWDED_LINE_TIME * share
        return copying, at_best, crowded
