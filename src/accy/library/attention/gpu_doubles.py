"""The engine for float32 on cards whose float64 tensor cores outrun their ordinary multiply-adds.

A product is the same in whichever order its terms or its columns are taken. They are taken so that a thread's
operands are neighbours in shared memory, and its weights are those that it has just computed.
"""

import itertools

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import Scalar, matrix
from accy.library.attention.gpu_engine import Engine, Patch, pairs_patch
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, cleared

# The floats in one load from shared memory.
_RUN = 4


class Doubles(Engine):
    partners, unit = 4, 32
    longest_for_both = 64

    def _run(self, ring: k.Buffer, stage: Scalar, row: Scalar, d: Scalar) -> k.Value:
        return ring.vector((stage, row, d), _RUN).astype(dtypes.float64)

    def _sums(self, columns: int) -> k.Buffer:
        return cleared(
            (self.tiling.warp_rows // FRAGMENT_ROWS, columns // FRAGMENT_COLUMNS, 4), dtypes.float64
        )

    def zeros(self, which: int) -> Patch:
        """Each four fragments interleave their columns, which leaves a thread eight in a row."""
        offsets = [first + j for first in range(0, self.dims[which], self.unit) for j in range(8)]

        def cell(i: int, j: int) -> tuple[int, ...]:
            return i // 2, j // 8 * _RUN + j % _RUN, i % 2 * 2 + j % 8 // _RUN

        return Patch(self._sums(self.dims[which]), self.partner * 8, offsets, cell)

    def dots(self, which: int) -> Patch:
        sums = self._sums(self.tiling.columns)
        down, across, _ = sums.shape
        for d in (d + half for d in k.serial(0, self.dims[which], self.unit) for half in (0, _RUN)):
            left = [self._run(self.own[which], 0, row, d + 8 * self.partner) for row in self.rows]
            for j in range(across):
                right = self._run(self.rings[which], self.stage, 8 * j + self.lane // 4, d + 8 * self.partner)
                for n, i in itertools.product((0, 2), range(down)):
                    a = [row[n + term] for term in range(2) for row in left[2 * i : 2 * i + 2]]
                    _multiply(sums, i, j, a, [right[n], right[n + 1]])
        rounded = k.local(sums.shape, dtypes.float32)
        for i, j in itertools.product(range(down), range(across)):
            rounded[i, j, 0] = sums.vector((i, j, 0), 4).astype(dtypes.float32)
        return pairs_patch(rounded, self.partner)

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        down, across, _ = weights.cells.shape
        for j in range(across):
            left = [weights.cells.vector((i, j, 0), 4).astype(dtypes.float64) for i in range(down)]
            for d in range(0, self.dims[which], self.unit):
                rows = (8 * j + 2 * self.partner + term for term in range(2))
                right = [
                    self._run(self.rings[which], self.stage, row, d + self.lane // 4 * _RUN) for row in rows
                ]
                for (i, a), n in itertools.product(enumerate(left), range(_RUN)):
                    _multiply(sums.cells, i, d // 8 + n, [a[0], a[2], a[1], a[3]], [run[n] for run in right])


def _multiply(sums: k.Buffer, i: int, j: int, a: list[k.Value], b: list[k.Value]) -> None:
    sums[i, j, 0] = matrix.warp_product(k.pack(a), k.pack(b), sums.vector((i, j, 0), 4))
