"""The product of half types on Hopper, for operands that the copy engine cannot read.

Such are the windows of a convolution, and rows of odd lengths. The threads fetch these themselves, into
the swizzled tiles that the tensor cores read. Blocks are small, so that one multiplies while another fetches.
"""

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.kernel import matrix
from accy.kernel.hardware import Target
from accy.kernel.matrix import TILE_WIDTH, WARP, WARPGROUP
from accy.library.family import Sink
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Factor, Panel, Tiling

# A row of a tile is swizzled in so many pieces of 16 bytes.
_PIECES = 8

# Up to this area a tile of float64 waits for shared memory. A larger one is better off with plainer loads.
_BOUND_BY_LOADS = 64 * 96


@dataclass(frozen=True)
class SwizzledTiling(Tiling):
    def fits(self, dtype: DType, target: Target) -> bool:
        staging = math.prod(gpu_tiles.staging_shape(self.rows // FRAGMENT_ROWS, self.columns, dtypes.float32))
        panels = self.stages * (self.rows + self.columns) * self.depth
        return panels * dtype.itemsize + 4 * staging <= target.shared_bytes


class SwizzledPanel(Panel):
    def __init__(
        self, factor: Factor, length: int, tiling: Tiling, dtype: DType, by_step: bool = False
    ) -> None:
        self.factor, self.length, self.depth, self.dtype = factor, length, tiling.depth, dtype
        self.k_major, self.shape = factor.k_major, (tiling.stages, length, tiling.depth)
        self.size = math.prod(self.shape)
        self.reorders = dtype == dtypes.float64 and tiling.rows * tiling.columns <= _BOUND_BY_LOADS

    def at(self, stage: k.Scalar, free: k.Scalar, along_k: k.Scalar) -> tuple[k.Scalar, ...]:
        (square, across), width = divmod(free, self.depth), self.depth // _PIECES
        row, column = (free, along_k) if self.k_major else (square * self.depth + along_k, across)
        piece = k.convert(column // width, dtypes.int32) ^ k.convert(row % _PIECES, dtypes.int32)
        return stage, row, k.assume(piece, 0, _PIECES - 1) * width + column % width

    def step(self, product: int, half: int, quarter: k.Scalar) -> k.Scalar:
        """Any order will do. In this one, loads of float64 use all the banks whichever way a factor lies."""
        if not self.reorders:
            return super().step(product, half, quarter)
        return (product + quarter) % 2 * 8 + 2 * quarter + half

    def publish(self) -> None:
        matrix.publish_tiles()


def product(tiling: SwizzledTiling, result: DType, out: Sink, a: Factor, b: Factor) -> None:
    corner = tiling.corner(k.blocks(tiling.count(a.batch, a.length, b.length)), a, b)
    warps, dtype = tiling.rows // FRAGMENT_ROWS, a.source.dtype
    thread, shape = k.threads(warps * WARP), gpu_tiles.staging_shape(warps, tiling.columns, result)
    left, right, room = gpu_tiles.panels(tiling, a, b, corner, dtype, math.prod(shape), kind=SwizzledPanel)
    sums = k.local((1, tiling.columns // FRAGMENT_COLUMNS, 4), dtypes.float32)
    for j in range(sums.shape[1]):
        sums[0, j, 0] = k.filled(0, sums.dtype, 4)

    gpu_tiles.prefetch_epilogue(out, tiling, corner, result, thread, warps * WARP)
    for stage in gpu_tiles.pipeline(tiling, left, right, thread, warps * WARP):
        own = left.stages.address((stage, thread // WARPGROUP * TILE_WIDTH, 0))
        matrix.warpgroup_product(sums, own, right.stages.address((stage, 0, 0)), True, (a.k_major, b.k_major))
        matrix.await_products(sums, pending=0)

    k.barrier()
    staging = k.Buffer(room.memory, shape) if result == dtype else k.shared(shape, result)
    own_corner = corner.moved(thread // WARP * FRAGMENT_ROWS, 0)
    gpu_tiles.write_fragments(out, a.length, b.length, own_corner, sums, staging, thread)
