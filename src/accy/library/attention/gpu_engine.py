"""What the GPU's attention kernels ask of the hardware, and the two engines that run on any card.

Each kernel is a *sweep*: a block holds some rows of one or two matrices, while tiles of two others stream by.
It multiplies its rows by one tile's transpose, works on that in registers, and multiplies it by a tile.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel import Scalar, matrix
from accy.kernel.matrix import WARP
from accy.library.family import Sink, Source
from accy.library.matmul import gpu_tiles
from accy.library.matmul.gpu_tiles import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Corner, Factor, cleared

Place = Callable[..., tuple[Scalar, ...]]
"""From a row of a matrix, and any column, to their index in an array."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    """That a block holds."""
    columns: int
    """Of its product with one tile."""
    stages: int
    warp_rows: int = FRAGMENT_ROWS


@dataclass(frozen=True)
class Span:
    """The rows of a matrix from `first` on. Those from `stop` on must not matter."""

    at: Place
    first: Scalar
    stop: Scalar
    repeated: Scalar = 0
    """How many of the first rows are to be ignored."""


@dataclass(frozen=True)
class Sweep:
    held: Span
    steps: Scalar
    tile: Callable[[Scalar], Span]
    concerns: Callable[[Span, Scalar, Scalar], Scalar]
    """Whether a tile means anything to the held rows from a first to a last."""
    about: Any
    """What else the kernel wants to know."""


@dataclass(frozen=True)
class Patch:
    """A thread's share of a matrix of sums: its engine's `rows`, and the columns `start + offsets[j]`."""

    cells: k.Buffer
    start: Scalar
    offsets: Sequence[int]
    cell: Callable[[int, int], tuple[int, ...]]

    @property
    def columns(self) -> range:
        return range(len(self.offsets))

    def __getitem__(self, at: tuple[int, int]) -> k.Value:
        return self.cells[self.cell(*at)]

    def __setitem__(self, at: tuple[int, int], value: Scalar) -> None:
        self.cells[self.cell(*at)] = value


def rounded_up(length: extents.Extent, unit: int) -> int:
    return unit * math.ceil(extents.bounds(length)[1] / unit)


class Engine:
    """Brings tiles through shared memory, with every thread copying a few bytes of each."""

    partners: int
    """How many threads of a warp share a row."""
    apart = 1
    """And the distance between them."""
    unit: int
    """Heads are padded with zeros to a multiple of this."""
    longest_for_both = 128
    """For longer heads, the cotangents of the keys and of the values need a sweep each."""
    whole_tiles = False
    """Whether it reads past a Span's `stop`, up to the end of the array, and needs a step in every sweep."""

    def __init__(
        self, tiling: Tiling, held: Sequence[Source], streamed: Sequence[Source], notes: Sequence[Source] = ()
    ) -> None:
        """Each of the `notes` has one number for each streamed row."""
        self.tiling, self.held, self.streamed, self.notes = tiling, held, streamed, notes
        self.threads, self.dtype = tiling.rows // tiling.warp_rows * WARP, self.stored_as(held[0].dtype)
        self.dims = [rounded_up(x.extents[-1], self.unit) for x in streamed]

    @staticmethod
    def stored_as(dtype: DType) -> DType:
        return dtype

    @classmethod
    def shared_bytes(cls, tiling: Tiling, dtype: DType, held: Sequence[int], streamed: Sequence[int]) -> int:
        """For heads of these sizes."""
        own, passing = (sum(rounded_up(n, cls.unit) + 8 for n in dims) for dims in (held, streamed))
        return (tiling.rows * own + tiling.stages * tiling.columns * passing) * cls.stored_as(dtype).itemsize

    def seat(self, thread: Scalar) -> None:
        """Gives a thread its `rows`, which are among those from its warp's `corner` on."""
        self.thread, self.lane, self.corner = thread, thread % WARP, thread // WARP * self.tiling.warp_rows
        down = range(0, self.tiling.warp_rows, WARP // self.partners)
        high, low = divmod(self.lane, self.partners * self.apart)
        self.partner = low // self.apart
        self.rows = [self.corner + high * self.apart + low % self.apart + i for i in down]

    def run(self, count: Scalar, describe: Callable[[Scalar], Sweep], body: Callable[[Sweep], None]) -> None:
        """Calls `body` for each of `count` sweeps, which are started roughly in order."""
        tiling, padding = self.tiling, k.target().lanes(self.dtype.itemsize)
        self.seat(k.threads(self.threads))
        self.own = [k.shared((1, tiling.rows, n + padding), self.dtype) for n in self.dims[: len(self.held)]]
        self.rings = [k.shared((tiling.stages, tiling.columns, n + padding), self.dtype) for n in self.dims]
        body(describe(k.blocks(count)))

    @k.loop
    def steps(self, sweep: Sweep) -> Iterator[Span]:
        """Gives each tile once it has come, while the next ones are on their way."""
        stages, asynchronous = self.tiling.stages, "copy_async" in k.target().features

        def fetch(step: Scalar) -> None:
            for _ in k.when(step < sweep.steps):
                for ring, source in zip(self.rings, self.streamed, strict=True):
                    self._copy(ring, step % stages, source, sweep.tile(step))
            if asynchronous:
                matrix.commit_copies()

        for _ in k.when(sweep.steps > 0):
            for own, source in zip(self.own, self.held, strict=True):
                self._copy(own, 0, source, sweep.held)
        for step in k.serial(stages - 1):
            fetch(step)
        for step in k.serial(sweep.steps):
            if asynchronous:
                matrix.await_copies(pending=stages - 2)
            k.barrier()  # This step's stage is full, and everyone has finished with the one before.
            fetch(step + stages - 1)
            self.stage = step % stages
            yield sweep.tile(step)

    def _copy(self, ring: k.Buffer, stage: Scalar, source: Source, span: Span) -> None:
        widest, dim = k.target().lanes(self.dtype.itemsize), k.lift(source.extents[-1])
        run = Factor(source, k_axis=3).run(3) if source.dtype == self.dtype else 0
        asynchronous = "copy_async" in k.target().features and run * self.dtype.itemsize >= 4
        width = run if asynchronous else math.gcd(dim, widest)
        shape = ring.shape[1], ring.shape[2] - widest
        for i, d in gpu_tiles.shared_out(self.thread, self.threads, *shape, width, rolled=width < widest):
            present = (span.first + i < span.stop) & (d < dim)
            if asynchronous:
                address = source.address(span.at(span.first + i, d))
                assert address is not None
                matrix.copy_async(ring.address((stage, i, d)), address, width, present)
                continue
            # Reading at the edge instead of branching lets all the loads be in flight together.
            row = k.minimum(span.first + i, span.stop - 1)
            start = k.minimum(d // width, dim // width - 1) * width
            for lane in k.lanes(width):
                ring[stage, i, d + lane] = k.where(present, source[span.at(row, start + lane)], 0)

    def note(self, which: int, tile: Span, column: Scalar) -> k.Value:
        return self.notes[which][tile.at(k.minimum(tile.first + column, tile.stop - 1))]

    def zeros(self, which: int) -> Patch:
        """Sums as wide as a streamed matrix."""
        raise NotImplementedError

    def dots(self, which: int) -> Patch:
        """Starts the product of the held rows of one matrix and the transpose of its streamed partner."""
        raise NotImplementedError

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        """Starts to add the product of `weights` and a streamed tile."""
        raise NotImplementedError

    def finish(self, patch: Patch, spent: Sequence[int] = ()) -> None:
        """Waits for the products up to that into `patch`. The `spent` tiles will not be used again."""

    def write(self, sink: Sink, dtype: DType, dim: int, sums: Patch, span: Span) -> None:
        """Straight from the registers, in runs as long as a thread has."""
        width = math.gcd(dim, next(n for n in (4, 2) if n - 1 in sums.offsets))
        for i, own in enumerate(self.rows):
            for row in k.below(span.first + own, span.stop):
                for j in sums.columns[::width]:
                    elements = k.local(width, dtypes.float32)
                    elements[0] = k.pack([k.convert(sums[i, j + n], dtypes.float32) for n in range(width)])
                    for run in k.below((sums.start + sums.offsets[j]) // width, dim // width):
                        for lane in k.lanes(width):
                            sink[span.at(row, run * width + lane)] = elements[lane]

    def across(self, value: k.Value, combine: Callable[[k.Value, k.Value], k.Value]) -> k.Value:
        """A value combined over the threads that share its row."""
        return across(value, combine, self.lane, self.partners, self.apart)


def across(
    value: k.Value, combine: Callable[..., k.Value], lane: Scalar, threads: int, apart: int = 1
) -> k.Value:
    while threads := threads // 2:
        value = combine(value, k.shuffle(value, k.convert(lane, dtypes.int32) ^ threads * apart))
    return value


def pairs_patch(cells: k.Buffer, partner: Scalar) -> Patch:
    """Sums as tensor cores leave them: a thread has two columns of every eight."""
    offsets = [FRAGMENT_COLUMNS * fragment + j for fragment in range(cells.shape[1]) for j in range(2)]
    return Patch(cells, partner * 2, offsets, lambda i, j: (i // 2, j // 2, i % 2 * 2 + j % 2))


class Scalars(Engine):
    """Ordinary multiply-adds in float32. A warp's threads sit in four rows of eight, so that each load serves
    a row or a column of them. Weights change hands through shared memory."""

    partners, apart, unit = 8, 2, 32
    _RUN = 4

    @staticmethod
    def stored_as(dtype: DType) -> DType:
        return dtypes.float32

    @classmethod
    def shared_bytes(cls, tiling: Tiling, dtype: DType, held: Sequence[int], streamed: Sequence[int]) -> int:
        return super().shared_bytes(tiling, dtype, held, streamed) + 4 * tiling.rows * (tiling.columns + 8)

    def seat(self, thread: Scalar) -> None:
        super().seat(thread)
        self.board = k.shared((self.tiling.rows, self.tiling.columns + self.partners), self.dtype)

    def _patch(self, columns: int, run: int) -> Patch:
        offsets = [first + j for first in range(0, columns, run * self.partners) for j in range(run)]
        cells = cleared((len(self.rows), len(offsets)), dtypes.float32)
        return Patch(cells, self.partner * run, offsets, lambda *at: at)

    def zeros(self, which: int) -> Patch:
        return self._patch(self.dims[which], self._RUN)

    def dots(self, which: int) -> Patch:
        dots, run = self._patch(self.tiling.columns, 1), self._RUN
        for d in _partly_unrolled(rounded_up(self.held[which].extents[-1], 4 * run), run):
            left = [self.own[which].vector((0, row, d), run) for row in self.rows]
            right = [self.rings[which].vector((self.stage, dots.start + j, d), run) for j in dots.offsets]
            for lane, i, j in itertools.product(range(run), range(len(left)), dots.columns):
                dots[i, j] = k.fma(left[i][lane], right[j][lane], dots[i, j])
        return dots

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        run = self._RUN
        k.barrier()
        for (i, row), j in itertools.product(enumerate(self.rows), weights.columns):
            self.board[row, weights.start + weights.offsets[j]] = weights[i, j]
        k.barrier()
        for first in _partly_unrolled(self.tiling.columns, run):
            left = [self.board.vector((row, first), run) for row in self.rows]
            for lane, j in itertools.product(range(run), sums.columns[::run]):
                right = self.rings[which].vector(
                    (self.stage, first + lane, sums.start + sums.offsets[j]), run
                )
                for i, factors in enumerate(left):
                    sums[i, j] = k.fma(factors[lane], right, sums.cells.vector((i, j), run))


@k.loop
def _partly_unrolled(length: int, step: int) -> Iterator[Scalar]:
    """Four steps at a time let loads run ahead, and keep the code within the instruction cache."""
    for first in k.serial(0, length, 4 * step):
        yield from (first + i for i in range(0, 4 * step, step))


class Fragments(Engine):
    """Tensor cores, a warp at a time. The sums of one product are laid out as the next needs its operand."""

    partners, unit = 4, 16

    @classmethod
    def shared_bytes(cls, tiling: Tiling, dtype: DType, held: Sequence[int], streamed: Sequence[int]) -> int:
        return super().shared_bytes(tiling, dtype, held, streamed) + cls.staging_bytes(tiling, streamed)

    @classmethod
    def staging_bytes(cls, tiling: Tiling, dims: Sequence[int]) -> int:
        return tiling.rows // tiling.warp_rows * 8 * (rounded_up(max(dims), cls.unit) + 8) * 2

    def _patch(self, columns: int, zeroed: bool = True) -> Patch:
        shape = self.tiling.warp_rows // FRAGMENT_ROWS, columns // FRAGMENT_COLUMNS, 4
        return pairs_patch((cleared if zeroed else k.local)(shape, dtypes.float32), self.partner)

    def zeros(self, which: int) -> Patch:
        return self._patch(self.dims[which])

    def _square(
        self, ring: k.Buffer, stage: Scalar, row: Scalar, d: int, down_first: bool, transposed: bool = False
    ) -> k.Value:
        down, right = divmod(self.lane // 8, 2)[:: -1 if down_first else 1]
        return matrix.load_fragments(
            ring.address((stage, row + 8 * down + self.lane % 8, d + 8 * right)), transposed
        )

    def _multiply(self, sums: Patch, left: Sequence[k.Value], square: k.Value, column: int) -> None:
        for (i, a), half in itertools.product(enumerate(left), range(2)):
            b, at = k.permute(square, square, range(4 * half, 4 * half + 4)), (i, column // 8 + half, 0)
            sums.cells[at] = matrix.warp_product(a, b, sums.cells.vector(at, 4))

    def dots(self, which: int) -> Patch:
        dots, tops = self._patch(self.tiling.columns), range(0, self.tiling.warp_rows, FRAGMENT_ROWS)
        for d in range(0, self.dims[which], 16):
            left = [self._square(self.own[which], 0, self.corner + top, d, down_first=True) for top in tops]
            for j in range(0, self.tiling.columns, 16):
                self._multiply(
                    dots, left, self._square(self.rings[which], self.stage, j, d, down_first=False), j
                )
        return dots

    def operand(self, weights: Patch, down: int, column: int, columns: int) -> k.Value:
        """Sixteen rows of weights, rounded for the tensor cores."""
        return weights.cells.vector((down, column // FRAGMENT_COLUMNS, 0), columns // 2).astype(self.dtype)

    def accumulate(self, sums: Patch, weights: Patch, which: int) -> None:
        for j in range(0, self.tiling.columns, 16):
            left = [self.operand(weights, i, j, 16) for i in range(weights.cells.shape[0])]
            for d in range(0, self.dims[which], 16):
                self._multiply(
                    sums, left, self._square(self.rings[which], self.stage, j, d, True, transposed=True), d
                )

    def write(self, sink: Sink, dtype: DType, dim: int, sums: Patch, span: Span) -> None:
        """Halves change hands in shared memory first, since two of them are too short a run."""
        if dtype not in dtypes.HALVES:
            super().write(sink, dtype, dim, sums, span)
            return
        warps, columns = self.threads // WARP, sums.cells.shape[1] * FRAGMENT_COLUMNS
        if not hasattr(self, "staging"):
            self.staging = k.shared(self.staging_bytes(self.tiling, self.dims) // dtype.itemsize, dtype)
        own = self.staging.shape[0] // warps * (self.thread // WARP)
        staging = k.Buffer(self.staging.memory, (1, 8, columns + FRAGMENT_COLUMNS), k.index(own))
        rows, corner = _Rows(sink, span.at), Corner(0, span.first + self.corner, 0)
        gpu_tiles.write_fragments(rows, k.index(span.stop), dim, corner, sums.cells, staging, self.lane)


@dataclass(frozen=True)
class _Rows:
    """One matrix of a Sink, as the batch of one that a product writes."""

    sink: Sink
    at: Place

    def __setitem__(self, at: Any, value: Scalar) -> None:
        self.sink[self.at(*at[1:])] = value

    def prefetch(self, at: Any) -> None:
        self.sink.prefetch(self.at(*at[1:]))
