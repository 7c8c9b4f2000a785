"""The product on tensor cores, for half types, TF32 and float64, on any card that has them.

A block brings panels of both operands through shared memory. Each warp keeps a patch of the tile as
fragments in registers; for every few steps of k it loads its rows of `a` and columns of `b` once, and
multiplies each with each. Fragments are transposed as they are loaded, so operands may lie either way.
"""

import itertools
import math
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.kernel import matrix
from accy.kernel.hardware import Target
from accy.kernel.matrix import WARP
from accy.library.family import Sink
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Factor, Panel, Tiling


@dataclass(frozen=True)
class WarpTiling(Tiling):
    warps: tuple[int, int]
    doubles: bool = False
    """Whether float32 is multiplied and summed as float64, instead of being rounded to TF32."""

    def fits(self, dtype: DType, target: Target) -> bool:
        panels = self.stages * (self.rows + self.columns) * (self.depth + 8) * dtype.itemsize
        (down, across), result = self.warps, dtypes.widened(dtype)
        staging = math.prod(gpu_tiles.staging_shape(down * across, self.columns // across, result))
        return panels + staging * result.itemsize <= target.shared_bytes


def product(tiling: WarpTiling, result: DType, out: Sink, a: Factor, b: Factor) -> None:
    corner = tiling.corner(k.blocks(tiling.count(a.batch, a.length, b.length)), a, b)
    warps = tiling.warps[0] * tiling.warps[1]
    thread = k.threads(warps * WARP)
    left, right, _ = gpu_tiles.panels(tiling, a, b, corner, a.source.dtype)
    patch = Patch(tiling, tiling.warps, dtypes.float64 if tiling.doubles else a.source.dtype, thread)
    patch.clear()
    gpu_tiles.prefetch_epilogue(out, tiling, corner, result, thread, warps * WARP)
    for stage in gpu_tiles.pipeline(tiling, left, right, thread, warps * WARP):
        patch.add(left, right, stage)

    staging = k.shared(gpu_tiles.staging_shape(warps, tiling.columns // tiling.warps[1], result), result)
    own = corner.moved(patch.top, patch.side)
    gpu_tiles.write_fragments(out, a.length, b.length, own, patch.sums, staging, thread)


class Patch:
    """One warp's share of a tile's sums, whose terms are multiplied as `dtype`."""

    def __init__(self, tiling: Tiling, warps: tuple[int, int], dtype: DType, thread: k.Scalar) -> None:
        tall, wide = tiling.rows // warps[0], tiling.columns // warps[1]
        warp, self.lane = divmod(thread, WARP)
        self.top, self.side = warp // warps[1] * tall, warp % warps[1] * wide
        self.depth, self.dtype = tiling.depth, dtype
        self.sums = k.local((tall // FRAGMENT_ROWS, wide // FRAGMENT_COLUMNS, 4), dtypes.widened(dtype))

    def clear(self) -> None:
        for i, j in itertools.product(*map(range, self.sums.shape[:2])):
            self.sums[i, j, 0] = k.filled(0, self.sums.dtype, 4)

    def add(self, left: Panel, right: Panel, stage: k.Scalar) -> None:
        sums, (down, across, _) = self.sums, self.sums.shape
        for along_k in range(0, self.depth, matrix.product_depth(self.dtype)):
            from_a = [
                _fragments(left, stage, self.top + 16 * i, along_k, self.lane, False) for i in range(down)
            ]
            pairs = [
                _fragments(right, stage, self.side + 8 * j, along_k, self.lane, True)
                for j in range(0, across, 2)
            ]
            from_a = [x.astype(self.dtype) for x in from_a]
            from_b = [half for pair in pairs for half in _halves(pair.astype(self.dtype))]
            for i, j in itertools.product(range(down), range(across)):
                sums[i, j, 0] = matrix.warp_product(from_a[i], from_b[j], sums.vector((i, j, 0), 4))


def _fragments(
    panel: Panel, stage: k.Scalar, free: k.Scalar, along_k: int, lane: k.Scalar, k_first: bool
) -> k.Value:
    """The four fragments of 16 rows of `a`, or columns of `b`, for one product's steps of k."""

    def corner(fragment: k.Scalar) -> tuple[k.Scalar, k.Scalar]:
        down, half = divmod(fragment, 2) if k_first else divmod(fragment, 2)[::-1]
        return free + 8 * down, half

    if panel.dtype not in dtypes.HALVES:
        places = (
            (i + lane // 4, panel.step(along_k // 8, half, lane % 4)) for i, half in map(corner, range(4))
        )
        return k.pack([panel.stages[panel.at(stage, *place)] for place in places])
    first, half = corner(lane // 8)
    outer, inner = panel.factor.stored(first, along_k + 8 * half)
    row = panel.stages.address((stage, outer + lane % 8, inner))
    return matrix.load_fragments(row, transposed=not panel.factor.k_major)


def _halves(x: k.Value) -> list[k.Value]:
    half = x.lanes // 2
    return [k.permute(x, x, range(start, start + half)) for start in (0, half)]
