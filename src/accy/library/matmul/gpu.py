"""Chooses the GPU kernel and tile size for a matrix product, by an estimate of each one's time."""

import functools
import math
from dataclasses import dataclass, replace

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import gpu_scalar, gpu_tiles, gpu_warp, gpu_warpgroup
from accy.library.matmul.gpu_scalar import ScalarTiling
from accy.library.matmul.gpu_warp import WarpTiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import MatrixProduct


@dataclass(frozen=True)
class Candidate:
    """A tiling, with its times on an H100. Only their ratios matter, so they serve other cards too."""

    tiling: ScalarTiling | WarpTiling | WarpgroupTiling
    speed: float
    """Multiply-adds a nanosecond on one multiprocessor."""
    latency: float
    """Nanoseconds before the first tile and after the last."""

    def time(self, query: MatrixProduct, target: Target) -> float:
        tiling, (batch, m, n, k) = (
            self.tiling,
            map(extents.estimate, (query.batch, query.m, query.n, query.k)),
        )
        waves = math.ceil(extents.estimate(tiling.count(batch, m, n)) / target.cores)
        depth = math.ceil(k / tiling.depth) * tiling.depth
        return self.latency + waves * tiling.rows * tiling.columns * depth / self.speed


SCALAR = (
    Candidate(ScalarTiling(128, 128, 16, 3, patch=(8, 8), by_step=True), 170, 4000),
    Candidate(ScalarTiling(64, 64, 32, 3, patch=(8, 8), slices=4), 150, 2500),
    Candidate(ScalarTiling(32, 32, 32, 4, patch=(4, 4), slices=4), 90, 1500),
)
WARP = (
    Candidate(WarpTiling(128, 128, 32, 4, warps=(2, 2)), 1400, 3500),
    Candidate(WarpTiling(64, 64, 32, 4, warps=(2, 2)), 900, 2000),
    Candidate(WarpTiling(32, 32, 64, 4, warps=(2, 2)), 400, 1500),
)
WARPGROUP = (
    Candidate(WarpgroupTiling(128, 256, 64, 4), 2700, 6000),
    Candidate(WarpgroupTiling(64, 256, 64, 5, teams=2), 2400, 5000),
    Candidate(WarpgroupTiling(64, 128, 64, 8), 1700, 4500),
)

# The kernel that adds up the parts of a split product: its latency in nanoseconds, and sums a nanosecond.
_SUM_LATENCY, _SUM_SPEED = 1500, 300
_MOST_SPLITS, _LEAST_DEPTH = 128, 64


def instance(query: MatrixProduct, target: Target) -> Instance:
    tiling = _best(query, target).tiling
    name = "gpu_scalar_product" if isinstance(tiling, ScalarTiling) else "gpu_tensor_product"
    # An operand that is computed cannot be copied asynchronously, which would stall every step.
    reads = math.inf, math.inf
    if "copy_async" not in target.features:
        m, n = extents.estimate(query.m), extents.estimate(query.n)
        reads = math.ceil(n / tiling.columns), math.ceil(m / tiling.rows)
    return Instance(name, functools.partial(_body, query, target), tiling, (query.result,), reads)


def splits(query: MatrixProduct, target: Target) -> int:
    """Into how many parts k is best cut, when there are too few tiles to keep the card busy."""
    batch, m, n, k = map(extents.estimate, (query.batch, query.m, query.n, query.k))

    def time(parts: int) -> float:
        part = replace(query, batch=batch * parts, k=math.ceil(k / parts))
        summing = _SUM_LATENCY + parts * batch * m * n / _SUM_SPEED if parts > 1 else 0
        return _best(part, target).time(part, target) + summing

    choices = (2**power for power in range(_MOST_SPLITS.bit_length()))
    return min((parts for parts in choices if parts == 1 or k >= parts * _LEAST_DEPTH), key=time)


def _best(query: MatrixProduct, target: Target, mappable: bool = True) -> Candidate:
    candidates: tuple[Candidate, ...] = SCALAR
    if "warp_product" in target.features and _suits_tensor_cores(query.dtype, query.tf32):
        hopper = mappable and "warpgroup_product" in target.features and query.dtype in dtypes.HALVES
        candidates = WARP + WARPGROUP if hopper else WARP
    fitting = (c for c in candidates if c.tiling.fits(query.dtype, target))
    return min(fitting, key=lambda candidate: candidate.time(query, target))


def _suits_tensor_cores(dtype: DType, tf32: bool) -> bool:
    return dtype in dtypes.FLOATS and (tf32 or dtype != dtypes.float32)


def _body(
    query: MatrixProduct, target: Target, tiling: gpu_tiles.Tiling, out: Sink, a: Source, b: Source
) -> None:
    """Only now is it known how the operands lie, and so whether the copy engine can read them."""
    first, second = gpu_tiles.factors(a, b)
    if isinstance(tiling, WarpgroupTiling) and not (
        gpu_warpgroup.can_map(first) and gpu_warpgroup.can_map(second)
    ):
        tiling = _best(query, target, mappable=False).tiling
    match tiling:
        case ScalarTiling():
            gpu_scalar.product(tiling, out, first, second)
        case WarpTiling():
            gpu_warp.product(tiling, query.result_dtype, out, first, second)
        case WarpgroupTiling():
            gpu_warpgroup.product(tiling, query.result_dtype, out, first, second)
