"""Chooses the GPU kernel and tile size for a matrix product, by an estimate of each one's time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.library.family import Epilogue, Instance, Sink, Source
from accy.library.matmul import gpu_scalar, gpu_swizzled, gpu_tiles, gpu_warp, gpu_warpgroup
from accy.library.matmul.gpu_scalar import ScalarTiling
from accy.library.matmul.gpu_swizzled import SwizzledTiling
from accy.library.matmul.gpu_warp import WarpTiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node


@dataclass(frozen=True)
class Candidate:
    """A tiling, with times fitted on Hopper. Only their ratios matter, so they serve other cards too."""

    tiling: ScalarTiling | WarpTiling | SwizzledTiling | WarpgroupTiling
    speed: float
    """Multiply-adds a nanosecond on one multiprocessor."""
    overhead: float
    """Nanoseconds for each tile besides."""

    def time(self, query: BatchedProduct, target: Target) -> float:
        tiling = self.tiling
        batch, m, n, k = map(extents.estimate, (query.batch, query.m, query.n, query.k))
        waves = extents.estimate(tiling.count(batch, m, n)) / target.cores
        # Blocks that are not persistent go wherever there is room, so some multiprocessor gets one more.
        waves = math.ceil(waves) if isinstance(tiling, WarpgroupTiling) or waves <= 1 else waves + 1
        work = tiling.rows * tiling.columns * math.ceil(k / tiling.depth) * tiling.depth
        start = _MAPPING_LATENCY if isinstance(tiling, WarpgroupTiling) else 0
        return start + waves * (work / self.speed + self.overhead)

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
SWIZZLED = (
    Candidate(SwizzledTiling(128, 128, 64, 3), 2350, 1500),
    Candidate(SwizzledTiling(64, 128, 64, 3), 2300, 500),
    Candidate(SwizzledTiling(128, 64, 64, 3), 1700, 600),
    Candidate(SwizzledTiling(64, 64, 64, 4), 1300, 300),
)
WARPGROUP = (
    Candidate(WarpgroupTiling(128, 256, 64, 4), 3140, 3600),
    Candidate(WarpgroupTiling(128, 192, 64, 5), 3010, 1600),
    Candidate(WarpgroupTiling(128, 128, 64, 6), 2870, 1000),
    Candidate(WarpgroupTiling(128, 128, 64, 4, teams=2), 2800, 1000),
    Candidate(WarpgroupTiling(64, 128, 64, 8, teams=2), 2300, 470),
    Candidate(WarpgroupTiling(64, 64, 64, 8, teams=2), 1670, 190),
)

# The nanoseconds that a block takes to describe its operands to the copy engine.
_MAPPING_LATENCY = 1000
# A kernel that only streams: its latency in nanoseconds, and the elements that it moves in one.
_KERNEL_LATENCY, _STREAM_SPEED = 1500, 500
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_LEAST_DEPTH, _ENOUGH_WAVES = 64, 8

# In operations for each element, and in steps of k.
_LIGHT_EPILOGUE, _SHORT_PRODUCT = 16, 512

# How often each element of an operand must be used to repay copying it into a better layout first.
_REUSE_TO_TRANSPOSE, _REUSE_TO_ALIGN = 3000, 512

PART_UNIT = 16
"""The parts of a split k are multiples of this, so that each starts on a wide access."""


@functools.cache
def instance(query: BatchedProduct, target: Target, tiling: gpu_tiles.Tiling | None = None) -> Instance:
    tiling = tiling or _best(query, target).tiling
    name = "gpu_scalar_product" if isinstance(tiling, ScalarTiling) else "gpu_tensor_product"
    # An operand that is computed cannot be copied asynchronously, which would stall every step.
    reads = math.inf, math.inf
    if "copy_async" not in target.features:
        m, n = extents.estimate(query.m), extents.estimate(query.n)
        reads = math.ceil(n / tiling.columns), math.ceil(m / tiling.rows)
    return Instance(name, functools.partial(_body, query, target), tiling, (query.result,), reads)


def splits(query: BatchedProduct, target: Target) -> int:
    """Into how many parts k is best cut, when there are too few tiles to keep the card busy."""
    batch, m, n, k = map(extents.estimate, (query.batch, query.m, query.n, query.k))

    def time(parts: int) -> float:
        part = replace(query, batch=batch * parts, k=math.ceil(k / parts))
        total = _best(part, target).time(part, target)
        if parts > 1:
            total += _KERNEL_LATENCY + parts * batch * m * n / _STREAM_SPEED
        if query.k % (parts * PART_UNIT) != 0 and parts > 1:  # The operands are padded, which copies them.
            total += _KERNEL_LATENCY + 2 * batch * k * (m + n) / _STREAM_SPEED
        return total

    few = extents.estimate(_best(query, target).tiling.count(batch, m, n)) < _ENOUGH_WAVES * target.cores
    return min((parts for parts in _SPLITS if parts == 1 or (few and k >= parts * _LEAST_DEPTH)), key=time)


def rearranged(
    query: BatchedProduct, target: Target, tiling: gpu_tiles.Tiling, a: Node, b: Node
) -> list[Node]:
    """The operands, with those that are used often enough stored as suits the kernel."""
    found = []
    for x, k_axis, other, by_columns in zip(
        (a, b), (2, 1), (query.n, query.m), query.transposed, strict=True
    ):
        reuse = extents.estimate(other) if query.batch == 1 else 0
        if isinstance(tiling, ScalarTiling) and tiling.by_step and reuse >= _REUSE_TO_TRANSPOSE:
            x = build.move_axis(p.materialize(build.move_axis(x, k_axis, 1)), 1, k_axis)
        elif isinstance(tiling, WarpgroupTiling) and reuse >= _REUSE_TO_ALIGN:
            x = _aligned(x, 1 if by_columns else 2, target.lanes(x.dtype.itemsize))
        found.append(x)
    return found


def _aligned(x: Node, axis: int, unit: int) -> Node:
    """With room after each run along `axis`, so that the next starts at a multiple of `unit`."""
    if (length := x.shape[axis]) % unit == 0:
        return x
    roomy = build.pad_axis(build.move_axis(x, axis, 2), 2, 0, unit * extents.ceil_div(length, unit))
    return build.move_axis(build.slice_axis(p.materialize(roomy), 2, 0, length), 2, axis)


def tilings(query: BatchedProduct, target: Target) -> Iterator[gpu_tiles.Tiling]:
    return (candidate.tiling for candidate in _ranked(query, target))


def _best(query: BatchedProduct, target: Target, mappable: bool = True) -> Candidate:
    return _ranked(query, target, mappable)[0]


def _ranked(query: BatchedProduct, target: Target, mappable: bool = True) -> list[Candidate]:
    dtype = query.dtype
    candidates: tuple[Candidate, ...] = SCALAR
    if "warp_product" in target.features and _suits_tensor_cores(dtype, query.tf32):
        candidates = WARP[dtype.itemsize]
    if "warpgroup_product" in target.features and dtype in dtypes.HALVES:
        candidates += WARPGROUP if mappable else SWIZZLED
    fitting = (fitted for candidate in candidates for fitted in candidate.fitted(dtype, target))
    return sorted(fitting, key=lambda candidate: candidate.time(query, target))


def _suits_tensor_cores(dtype: DType, tf32: bool) -> bool:
    return dtype in dtypes.FLOATS and (tf32 or dtype != dtypes.float32)


def _for_epilogue(query: BatchedProduct, target: Target, out: Epilogue) -> gpu_tiles.Tiling:
    """A second team hides a costly epilogue, and in a short product one that waits for memory."""
    best = _best(query, target).tiling
    in_teams = (x for x in tilings(query, target) if isinstance(x, WarpgroupTiling) and x.teams > 1)
    if out.cost > _LIGHT_EPILOGUE:
        return next(in_teams, best)
    if out.streams and extents.estimate(query.k) <= _SHORT_PRODUCT:
        return next((x for x in in_teams if x.rows == 64), best)  # These have the registers for many loads.
    return best


def _body(
    query: BatchedProduct, target: Target, tiling: gpu_tiles.Tiling, out: Sink, a: Source, b: Source
) -> None:
    """Only now is it known how the operands lie, and what becomes of the result."""
    first, second = gpu_tiles.factors(a, b)
    if isinstance(tiling, WarpgroupTiling) and not all(map(gpu_warpgroup.can_map, (first, second))):
        tiling = _best(query, target, mappable=False).tiling
    elif isinstance(tiling, WarpgroupTiling) and isinstance(out, Epilogue):
        tiling = _for_epilogue(query, target, out) if tiling == _best(query, target).tiling else tiling
    match tiling:
        case ScalarTiling():
            gpu_scalar.product(tiling, out, first, second)
        case WarpTiling():
            gpu_warp.product(tiling, query.result_dtype, out, first, second)
        case SwizzledTiling():
            gpu_swizzled.product(tiling, query.result_dtype, out, first, second)
        case WarpgroupTiling():
            gpu_warpgroup.product(tiling, query.result_dtype, out, first, second)
