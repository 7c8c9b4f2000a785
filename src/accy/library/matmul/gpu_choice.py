"""Ranks the GPU tilings of a matrix product by an estimate of each one's time.

The times are in nanoseconds, fitted on Hopper. Only their ratios matter, so they serve other cards too.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.kernel.matrix import TILE_BYTES
from accy.library.matmul.gpu_scalar import ScalarTiling
from accy.library.matmul.gpu_swizzled import SwizzledTiling
from accy.library.matmul.gpu_tiles import Tiling
from accy.library.matmul.gpu_warp import WarpTiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import BatchedProduct


@dataclass(frozen=True)
class Candidate:
    tiling: ScalarTiling | WarpTiling | SwizzledTiling | WarpgroupTiling
    speed: float
    """Multiply-adds a nanosecond on one multiprocessor."""
    overhead: float
    """The time of each tile besides."""

    def fitted(self, dtype: DType, target: Target) -> Iterator["Candidate"]:
        """Itself, with as many of its stages as shared memory holds; nothing if that is less than two."""
        for stages in range(self.tiling.stages, 1, -1):
            if (tiling := replace(self.tiling, stages=stages)).fits(dtype, target):
                yield replace(self, tiling=tiling)
                return


SCALAR = (
    Candidate(ScalarTiling(64, 128, 16, 3, patch=(8, 8), by_step=True), 175, 800),
    Candidate(ScalarTiling(128, 64, 16, 3, patch=(8, 8), by_step=True), 172, 800),
    Candidate(ScalarTiling(64, 64, 16, 4, patch=(8, 8), slices=2, by_step=True), 158, 480),
    Candidate(ScalarTiling(128, 32, 16, 4, patch=(8, 4), by_step=True), 140, 400),
    Candidate(ScalarTiling(32, 32, 32, 4, patch=(8, 4), slices=4), 135, 230),
    Candidate(ScalarTiling(16, 128, 32, 3, patch=(4, 8), slices=2), 125, 300),
    Candidate(ScalarTiling(16, 32, 64, 4, patch=(4, 4), slices=4), 108, 80),
    Candidate(ScalarTiling(32, 32, 16, 2, patch=(4, 4)), 60, 200),  # It fits any shared memory.
)
WARP = {  # By the size of an element.
    2: (
        Candidate(WarpTiling(128, 128, 32, 4, warps=(2, 2)), 1400, 2000),
        Candidate(WarpTiling(128, 32, 32, 4, warps=(4, 1)), 650, 200),
        Candidate(WarpTiling(64, 64, 32, 4, warps=(2, 2)), 720, 270),
        Candidate(WarpTiling(32, 32, 64, 4, warps=(2, 2)), 370, 120),
    ),
    4: (
        Candidate(WarpTiling(128, 128, 16, 4, warps=(2, 2)), 530, 2000),
        Candidate(WarpTiling(64, 64, 32, 4, warps=(2, 2)), 360, 300),
        Candidate(WarpTiling(32, 32, 32, 4, warps=(2, 2)), 200, 120),
    ),
    8: (
        Candidate(WarpTiling(128, 64, 16, 3, warps=(2, 2)), 200, 1500),
        Candidate(WarpTiling(32, 32, 32, 4, warps=(2, 2)), 140, 200),
    ),
}
WARP_DOUBLES = (
    Candidate(WarpTiling(64, 64, 32, 3, warps=(2, 2), doubles=True), 215, 400),
    Candidate(WarpTiling(64, 32, 32, 3, warps=(2, 2), doubles=True), 202, 200),
    Candidate(WarpTiling(32, 32, 32, 4, warps=(2, 2), doubles=True), 188, 150),
)
SWIZZLED = (
    Candidate(SwizzledTiling(128, 128, 64, 3), 2350, 1500),
    Candidate(SwizzledTiling(64, 128, 64, 3), 2300, 500),
    Candidate(SwizzledTiling(128, 64, 64, 3), 1700, 600),
    Candidate(SwizzledTiling(64, 64, 64, 4), 1300, 300),
)

# For each height of a warpgroup tile, the most columns of sums that the registers hold.
_WIDEST = {64: 256, 128: 256, 192: 192}
_CLUSTERS = (1, 1), (2, 1), (1, 2)
# The tiles in float64, and their warps.
_DOUBLES = {
    (128, 128): (4, 2),
    (128, 96): (4, 2),
    (96, 128): (2, 4),
    (96, 96): (6, 2),
    (128, 64): (4, 2),
    (64, 128): (2, 4),
    (64, 96): (4, 2),
    (64, 64): (4, 2),
    (128, 32): (8, 1),
    (32, 128): (2, 4),
    (64, 32): (4, 2),
    (32, 64): (2, 4),
}
# Rings beyond this size gain nothing, and crowd out the sums that wait for their epilogue.
_RING_BYTES, _STAGES = 170 * 1024, range(4, 9)

# A kernel that only streams: its latency, and the bytes that it moves in a nanosecond.
_KERNEL_LATENCY, _STREAM_SPEED = 1500, 2500
# A block that uses the copy engine takes this long to start, and one in a cluster this much longer.
_MAPPING_LATENCY, _CLUSTER_LATENCY = 400, 300
# The copy engine's time for a row of a tile: at best, and if all multiprocessors fetch different ones.
_ROW_TIME, _CROWDED_ROW_TIME = 1.0, 1.7
# How much longer it takes for rows that straddle cache lines, and without a cluster to keep blocks in step.
_STRADDLING, _OUT_OF_STEP = 1.55, 1.12
# How much slower threads are with rows that are not aligned, by the size of an element.
_UNALIGNED = {2: 2.5, 4: 1.15, 8: 1.15}
# The parts of k are as many as fill the card so many times, and no shorter than this.
_SPLIT_WAVES, _LEAST_DEPTH = (1, 2, 3, 4, 6), 64


def _by_copy_engine(dtype: DType, doubles: bool) -> Iterator[Candidate]:
    depth = TILE_BYTES // dtype.itemsize

    def tiling(rows: int, columns: int, **fields: tuple[int, int]) -> WarpgroupTiling:
        stages = min(max(_RING_BYTES // ((rows + columns) * TILE_BYTES), _STAGES[0]), _STAGES[-1])
        return WarpgroupTiling(rows, columns, depth, stages, **fields)

    for (rows, columns), warps in _DOUBLES.items() if doubles else ():
        area = rows * columns
        yield Candidate(tiling(rows, columns, doubles=warps), area / (area / 250 + 3), 150 + area / 12)
    for (rows, widest), blocks in () if doubles else itertools.product(_WIDEST.items(), _CLUSTERS):
        for columns in range(32, widest + 1, 16):
            step = max(rows * max(columns, 64) / 52.5 + 12, 110)
            yield Candidate(
                tiling(rows, columns, blocks=blocks), rows * columns * depth / step, rows * columns / 26
            )


@functools.cache
def candidates(dtype: DType, tf32: bool, target: Target, mappable: bool) -> tuple[Candidate, ...]:
    found: tuple[Candidate, ...] = SCALAR
    narrow = dtype in dtypes.HALVES or (dtype == dtypes.float32 and tf32)
    doubles = not narrow and dtype in dtypes.FLOATS and "fast_float64" in target.features
    if "warp_product" in target.features and (narrow or dtype == dtypes.float64):
        found = WARP[dtype.itemsize]
    if doubles and dtype == dtypes.float32:
        found = WARP_DOUBLES + tuple(x for x in SCALAR if x.tiling.rows < 32)
    if "warpgroup_product" in target.features and dtype in dtypes.HALVES:
        found += SWIZZLED
    if "copy_tile" in target.features and mappable and (narrow or doubles):
        found += tuple(_by_copy_engine(dtype, doubles))
    return tuple(fitted for candidate in found for fitted in candidate.fitted(dtype, target))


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


class _Estimate:
    def __init__(self, query: BatchedProduct, cores: int) -> None:
        self.dtype, self.cores, self.operands = query.dtype, cores, list(stored(query))
        self.lengths = [max(1, extents.estimate(e)) for e in (query.batch, query.m, query.n, query.k)]

    def times(self, candidate: Candidate) -> Iterator[tuple[float, int]]:
        """The time with each likely number of parts of k."""
        tiling, cores, (batch, m, n, k) = candidate.tiling, self.cores, self.lengths
        down, across = tiling.blocks if isinstance(tiling, WarpgroupTiling) else (1, 1)
        tiles = (
            batch
            * math.ceil(m / (tiling.rows * down))
            * math.ceil(n / (tiling.columns * across))
            * down
            * across
        )
        step = tiling.rows * tiling.columns * tiling.depth / candidate.speed
        for parts in {1} | {max(1, min(waves * cores // tiles, k // _LEAST_DEPTH)) for waves in _SPLIT_WAVES}:
            steps, waves = math.ceil(k / (parts * tiling.depth)), parts * tiles / cores
            if isinstance(tiling, WarpgroupTiling):
                start, fetch = self.copy_engine(tiling, min(1, waves))
                total = (
                    start
                    + math.ceil(waves) * (steps * max(step, fetch) + candidate.overhead)
                    + candidate.overhead / 2
                )
            else:
                slower = (
                    _UNALIGNED.get(self.dtype.itemsize, 1)
                    if min(x.alignment for x in self.operands) < 16
                    else 1
                )
                # Blocks that do not stay go wherever there is room, so some multiprocessor gets one more.
                total = (1 if waves <= 1 else waves + 1) * (steps * step * slower + candidate.overhead)
            partial_sums = parts * batch * m * n * dtypes.widened(self.dtype).itemsize
            yield total + (parts > 1) * (_KERNEL_LATENCY + partial_sums / _STREAM_SPEED), parts

    def copy_engine(self, tiling: WarpgroupTiling, busy: float) -> tuple[float, float]:
        """The time before a kernel gets going, and that of fetching a stage, if `busy` of the card does."""
        alone = tiling.blocks == (1, 1)
        start, own, crowded = _MAPPING_LATENCY + _CLUSTER_LATENCY * (not alone), 0.0, 0.0
        sharers = (
            (1, 2) if alone else tiling.blocks[::-1]
        )  # Neighbours ask for the same `b` at about one time.
        for x, length, blocks in zip(self.operands, (tiling.rows, tiling.columns), sharers, strict=True):
            if x.must_be_copied(tiling, self.dtype):
                start += _KERNEL_LATENCY + 2 * x.bytes // _STREAM_SPEED
                x = Stored(x.k_major or not tiling.transposes(self.dtype), TILE_BYTES, x.bytes)
            excess = 0 if x.k_major else -length % tiling.depth
            rows = (length + excess) * (_STRADDLING if excess or x.alignment < TILE_BYTES else 1)
            own, crowded = own + rows, crowded + rows / blocks
        return start, max(
            own * _ROW_TIME, crowded * busy * _CROWDED_ROW_TIME * (_OUT_OF_STEP if alone else 1)
        )


def ranked(query: BatchedProduct, target: Target, mappable: bool = True) -> Iterator[Tiling]:
    """The likeliest first. Some kernels need operands that are `mappable` for the copy engine."""
    estimate = _Estimate(query, target.cores)
    timed = (
        (time, parts, candidate.tiling)
        for candidate in candidates(query.dtype, query.tf32, target, mappable)
        for time, parts in estimate.times(candidate)
    )
    return (replace(tiling, parts=parts) for _, parts, tiling in sorted(timed, key=lambda x: x[0]))
