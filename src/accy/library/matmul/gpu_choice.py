"""The tilings of a matrix product that a GPU can run, with their measured speeds, ranked for a query."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.kernel.matrix import TILE_BYTES
from accy.library.matmul.gpu_scalar import ScalarTiling
from accy.library.matmul.gpu_swizzled import SwizzledTiling
from accy.library.matmul.gpu_tiles import Tiling
from accy.library.matmul.gpu_times import Estimate
from accy.library.matmul.gpu_warp import WarpTiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import BatchedProduct


@dataclass(frozen=True)
class Candidate:
    tiling: ScalarTiling | WarpTiling | SwizzledTiling | WarpgroupTiling
    speed: float
    """Multiply-adds a nanosecond on one multiprocessor."""
    overhead: float
    """Nanoseconds for each tile besides."""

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
# With no asynchronous copies only many blocks at once hide the loads: so small tiles, of two stages.
PORTABLE = (
    Candidate(ScalarTiling(64, 64, 16, 2, patch=(8, 4), by_step=True), 160, 480),
    *(
        replace(x, tiling=replace(x.tiling, stages=2))
        for x in SCALAR
        if min(x.tiling.rows, x.tiling.columns) < 64
    ),
)
WARP = {  # By the size of an element.
    2: (
        Candidate(WarpTiling(128, 128, 32, 4, warps=(2, 2)), 1400, 2000),
        Candidate(WarpTiling(128, 32, 32, 4, warps=(4, 1)), 650, 200),
        Candidate(WarpTiling(64, 64, 32, 4, warps=(2, 2)), 720, 270),
        Candidate(WarpTiling(32, 32, 64, 4, warps=(2, 2)), 370, 120),
    ),
    4: (
        Candidate(WarpTiling(128, 128, 16, 4, warps=(2, 2)), 530, 1200),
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
    Candidate(WarpTiling(64, 16, 32, 4, warps=(4, 1), doubles=True), 170, 150),
    Candidate(WarpTiling(16, 64, 32, 4, warps=(1, 4), doubles=True), 170, 150),
)
SWIZZLED = (
    Candidate(SwizzledTiling(128, 128, 64, 3), 2350, 1500),
    Candidate(SwizzledTiling(64, 128, 64, 3), 2300, 500),
    Candidate(SwizzledTiling(128, 64, 64, 3), 1700, 600),
    Candidate(SwizzledTiling(64, 64, 64, 4), 1300, 300),
)

# For each height of a warpgroup tile, the most columns of sums that the registers hold.
_WIDEST = {64: 256, 128: 256, 192: 192}
# Wider sums take too much shared memory to turn round.
_WIDEST_FLIPPED = 224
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
# The shared memory for the rings, and for the halves that wait for their epilogue.
_RING_BYTES, _STAGES = 216 * 1024, range(4, 13)


def _by_copy_engine(rows: int, columns: int, dtype: DType, **fields: Any) -> WarpgroupTiling:
    stages = (_RING_BYTES - 2 * rows * columns) // ((rows + columns) * TILE_BYTES)
    stages = min(max(stages, _STAGES[0]), _STAGES[-1])
    return WarpgroupTiling(rows, columns, TILE_BYTES // dtype.itemsize, stages, **fields)


def _in_doubles(dtype: DType) -> Iterator[Candidate]:
    """Here and below, times are measured ones, fitted by lines in the area of the tile."""
    for (rows, columns), warps in _DOUBLES.items():
        area, tiling = rows * columns, _by_copy_engine(rows, columns, dtype, doubles=warps)
        yield Candidate(tiling, speed=area / (area / 253 + 3.8), overhead=100 + area / 14)


def _by_warpgroups(dtype: DType) -> Iterator[Candidate]:
    flips = (False, True) if dtype in dtypes.HALVES else (False,)
    for (rows, widest), blocks, flipped in itertools.product(_WIDEST.items(), _CLUSTERS, flips):
        for columns in range(32, min(widest, _WIDEST_FLIPPED if flipped else widest) + 1, 16):
            tiling = _by_copy_engine(rows, columns, dtype, blocks=blocks, flipped=flipped)
            area = rows * columns
            step = max(rows * max(columns, 64) / 52.5 + 22, 100)
            yield Candidate(tiling, speed=area * tiling.depth / step, overhead=area / (26 if flipped else 36))


@functools.cache
def candidates(dtype: DType, tf32: bool, target: Target, mappable: bool) -> tuple[Candidate, ...]:
    found: tuple[Candidate, ...] = SCALAR if "copy_async" in target.features else PORTABLE
    narrow = dtype in dtypes.HALVES or (dtype == dtypes.float32 and tf32)
    doubles = not narrow and dtype in dtypes.FLOATS and "fast_float64" in target.features
    if "warp_product" in target.features and (narrow or dtype == dtypes.float64):
        found = WARP[dtype.itemsize]
    if doubles and dtype == dtypes.float32:
        found = WARP_DOUBLES + tuple(x for x in SCALAR if x.tiling.rows < 32)
    if "warpgroup_product" in target.features and dtype in dtypes.HALVES:
        found += SWIZZLED
    if "copy_tile" in target.features and mappable and (narrow or doubles):
        found += tuple(_in_doubles(dtype) if doubles else _by_warpgroups(dtype))
    return tuple(fitted for candidate in found for fitted in candidate.fitted(dtype, target))


def ranked(query: BatchedProduct, target: Target) -> Iterator[Tiling]:
    """The likeliest first."""
    return (replace(x, parts=parts) for _, parts, x in _timed(query, target, query.transposed, query.steady))


@functools.lru_cache(maxsize=256)
def _timed(query: BatchedProduct, target: Target, *hints: object) -> list[tuple[float, int, Tiling]]:
    """Queries that differ only in their `hints` are equal."""
    first, second = query.transposed
    transpose = replace(query, m=query.n, n=query.m, transposed=(not second, not first))
    estimates = Estimate(query, target.cores), Estimate(transpose, target.cores, splits=False)
    timed: list[tuple[float, int, Tiling]] = []
    mappable = query.steady and extents.at_most(1, query.k)
    for candidate in candidates(query.dtype, query.tf32, target, mappable):
        flipped = isinstance(tiling := candidate.tiling, WarpgroupTiling) and tiling.flipped
        if not flipped or query.result_dtype == query.dtype:  # Wider sums have no room to turn round in.
            times = estimates[flipped].times(tiling, candidate.speed, candidate.overhead)
            timed += ((time, parts, tiling) for time, parts in times)
    return sorted(timed, key=lambda x: x[0])
