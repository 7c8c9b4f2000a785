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

    def fits(self, dtype: DType, target: Target) -> bool:
        panels = self.stages * (self.rows + self.columns) * (self.depth + 8) * dtype.itemsize
        (down, across), result = self.warps, dtypes.widened(dtype)
        staging = math.prod(gpu_tiles.staging_shape(down * across, self.columns // across, result))
        return panels + staging * result.itemsize <= target.shared_bytes


def product(tiling: WarpTiling, result: DType, out: Sink, a: Factor, b: Factor) -> None:
    corner = tiling.corner(k.blocks(tiling.count(a.batch, a.length, b.length)), a, b)
    warps = tiling.warps[0] * tiling.warps[1]
    thread = k.threads(warps * WARP)
    warp_y, warp_x, lane = k.threads(*tiling.warps, WARP)
    tall, wide = tiling.rows // tiling.warps[0], tiling.columns // tiling.warps[1]
    top, side = warp_y * tall, warp_x * wide

    left, right, _ = gpu_tiles.panels(tiling, a, b, corner, a.source.dtype)
    sums = k.local((tall // FRAGMENT_ROWS, wide // FRAGMENT_COLUMNS, 4), dtypes.widened(a.source.dtype))
    places = list(itertools.product(*map(range, sums.shape[:2])))
    for i, j in places:
        sums[i, j, 0] = k.pack([k.convert(0, sums.dtype)] * 4)

    gpu_tiles.prefetch_epilogue(out, tiling, corner, result, thread, warps * WARP)
    for stage in gpu_tiles.pipeline(tiling, left, right, thread, warps * WARP):
        for along_k in range(0, tiling.depth, matrix.product_depth(a.source.dtype)):
            from_a = [_fragments(left, stage, top + i, along_k, lane, False) for i in range(0, tall, 16)]
            pairs = [_fragments(right, stage, side + j, along_k, lane, True) for j in range(0, wide, 16)]
            from_b = [half for pair in pairs for half in _halves(pair)]
            for i, j in places:
                sums[i, j, 0] = matrix.warp_product(from_a[i], from_b[j], sums.vector((i, j, 0), 4))

    staging = k.shared(gpu_tiles.staging_shape(warps, wide, result), result)
    gpu_tiles.write_fragments(out, a.length, b.length, corner.moved(top, side), sums, staging, thread)


def _fragments(
    panel: Panel, stage: k.Scalar, free: k.Scalar, along_k: int, lane: k.Scalar, k_first: bool
) -> k.Value:
    """The four fragments of 16 rows of `a`, or columns of `b`, for one product's steps of k."""

    def corner(fragment: k.Scalar) -> tuple[k.Scalar, k.Scalar]:
        down, across = divmod(fragment, 2) if k_first else divmod(fragment, 2)[::-1]
        return free + 8 * down, along_k + matrix.product_depth(panel.dtype) // 2 * across

    if panel.dtype not in dtypes.HALVES:
        places = (panel.at(stage, i + lane // 4, j + lane % 4) for i, j in map(corner, range(4)))
        return k.pack([panel.stages[place] for place in places])
    outer, inner = panel.factor.stored(*corner(lane // 8))
    row = panel.stages.address((stage, outer + lane % 8, inner))
    return matrix.load_fragments(row, transposed=not panel.factor.k_major)


def _halves(x: k.Value) -> list[k.Value]:
    half = x.lanes // 2
    return [k.permute(x, x, range(start, start + half)) for start in (0, half)]
