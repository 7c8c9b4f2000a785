"""The portable GPU product, for any dtype, by ordinary multiply-adds.

A block brings panels of both operands through shared memory, and each thread keeps a small patch of sums in
registers, so that one load from shared memory feeds many multiply-adds. When tiles are small, several
*slices* of the block's threads share out each step along k, and their sums are added on the way out.
"""

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.library.family import Sink
from accy.library.matmul.gpu_tiles import Factor, Panel, Tiling, panels, pipeline, write_out

# Threads that run in step sit in a rectangle this size, in which each load serves a whole row or column.
_TEAM = (4, 8)


@dataclass(frozen=True)
class ScalarTiling(Tiling):
    patch: tuple[int, int]
    slices: int = 1
    by_step: bool = False
    """Whether operands that run along k are transposed on the way in: slower copies, faster arithmetic."""

    @property
    def grid(self) -> tuple[int, int]:
        """How many threads of one slice lie down and across the tile."""
        return self.rows // self.patch[0], self.columns // self.patch[1]

    def fits(self, dtype: DType, target: Target) -> bool:
        panels = self.stages * (self.rows + self.columns) * (self.depth + 4)
        itemsize, staged = summed_in(dtype).itemsize, self.slices * self.rows * (self.columns + 4)
        return max(panels, staged) * itemsize <= target.shared_bytes


def summed_in(dtype: DType) -> DType:
    return dtypes.int32 if dtype in dtypes.INTEGERS and dtype.itemsize < 4 else dtypes.widened(dtype)


def product(tiling: ScalarTiling, m: Extent, n: Extent, out: Sink, a: Factor, b: Factor) -> None:
    """The factors may have been padded to whole tiles, beyond the result's `m` by `n`."""
    dtype = summed_in(a.source.dtype)
    width, (tall, wide), (down, across) = k.target().lanes(dtype.itemsize), tiling.patch, tiling.grid
    corner = tiling.corner(k.blocks(tiling.count(a.batch, a.length, b.length)), a, b)
    threads = tiling.slices * down * across
    thread = k.threads(threads)
    slice_, team_y, team_x, y, x = k.threads(tiling.slices, down // _TEAM[0], across // _TEAM[1], *_TEAM)

    staged_shape = tiling.slices, tiling.rows, tiling.columns + width
    left, right, room = panels(tiling, a, b, corner, dtype, math.prod(staged_shape), tiling.by_step)
    rows = _places(left, team_y * _TEAM[0] + y, down, tall, width)
    columns = _places(right, team_x * _TEAM[1] + x, across, wide, width)
    sums = k.local((tall, wide), dtype)
    for i in range(tall):
        sums[i, 0] = k.filled(0, dtype, wide)

    for stage in pipeline(tiling, left, right, thread, threads):
        for start in range(0, tiling.depth, width * tiling.slices):
            along_k = start + width * slice_
            from_a = _read(left, stage, rows, along_k, width)
            from_b = _read(right, stage, columns, along_k, width)
            for column_of_a, row_of_b in zip(from_a, map(k.pack, from_b), strict=True):
                for i in range(tall):
                    sums[i, 0] = k.fma(column_of_a[i], row_of_b, sums.vector((i, 0), wide))

    staged = k.Buffer(room.memory, staged_shape)
    k.barrier()
    run = 1 if right.k_major else width
    for i, row in enumerate(rows):
        for j in range(0, wide, run):
            staged[slice_, row, columns[j]] = sums.vector((i, j), run)
    k.barrier()
    write_out(out, m, n, corner, staged, tiling.columns, thread, threads)


def _places(panel: Panel, position: k.Scalar, threads: int, count: int, width: int) -> list[k.Scalar]:
    """A thread's rows or columns. They interleave with its neighbours', so that loads use every bank."""
    run = 1 if panel.k_major else width
    return [(i // run * threads + position) * run + i % run for i in range(count)]


def _read(
    panel: Panel, stage: k.Scalar, places: list[k.Scalar], along_k: k.Scalar, width: int
) -> list[list[k.Value]]:
    """The elements at `places` for each of `width` steps of k, by the widest loads."""
    if panel.k_major:
        runs = [panel.stages.vector((stage, place, along_k), width) for place in places]
        return [[run[step] for run in runs] for step in range(width)]
    by_step = (
        [panel.stages.vector((stage, along_k + step, place), width) for place in places[::width]]
        for step in range(width)
    )
    return [[run[lane] for run in runs for lane in range(width)] for runs in by_step]
