"""What the GPU products share: which tile is whose, the pipeline that brings operands in, and the way out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import matrix
from accy.kernel.matrix import WARP
from accy.library.family import Epilogue, Sink, Source

# Blocks that run together cover about a square with this side, and so share operands in the L2 cache.
_BAND = 2048

# A line of the L2 cache, and the runs of a tile whose epilogues start together.
_LINE_BYTES, _LOADS_IN_FLIGHT = 128, 4


@dataclass(frozen=True)
class Tiling:
    """A block sums a `rows` by `columns` tile in steps of `depth` along k, `stages` of them at a time."""

    rows: int
    columns: int
    depth: int
    stages: int
    parts: int = field(default=1, kw_only=True)
    """Where there are too few tiles, k is cut into parts. Each matrix of the result is then so many."""

    def count(self, batch: Extent, m: Extent, n: Extent) -> Extent:
        return batch * self.parts * extents.ceil_div(m, self.rows) * extents.ceil_div(n, self.columns)

    def steps(self, depth: Extent) -> Extent:
        return extents.ceil_div(depth, self.parts * self.depth)

    def start(self, corner: Corner, factor: Factor) -> tuple[k.Scalar, k.Scalar]:
        """Which matrix of a factor a tile's sums come from, and where along k they start."""
        batch, part = divmod(corner.batch, self.parts)
        return batch, part * k.lift(self.steps(factor.depth)) * self.depth

    def corner(self, number: k.Scalar, a: Factor, b: Factor) -> Corner:
        """Tiles are numbered across one band after another, so that neighbours share their longer side.

        The L2 cache answers once for neighbouring blocks that ask for the same thing at about one time.
        """
        order = slice(None, None, 1 if self.rows <= self.columns else -1)
        sides = [(a.length, self.rows), (b.length, self.columns)][order]
        first, second = (k.lift(extents.ceil_div(*side)) for side in sides)
        batch, within = divmod(number, first * second)
        widest = _BAND // min(self.rows, self.columns)
        band, place = divmod(within, widest * second)
        j, i = divmod(place, k.minimum(widest, first - band * widest))
        row, column = [k.assume(band * widest + i, 0, first - 1), k.assume(j, 0, second - 1)][order]
        return Corner(k.assume(batch, 0, a.batch * self.parts - 1), row * self.rows, column * self.columns)


@dataclass(frozen=True)
class Corner:
    batch: k.Scalar
    row: k.Scalar
    column: k.Scalar
    least: tuple[k.Scalar, k.Scalar] = (0, 0)
    """If the tile overlaps others, the first row and column that are its own."""

    def moved(self, rows: k.Scalar, columns: k.Scalar) -> Corner:
        return Corner(self.batch, self.row + rows, self.column + columns, self.least)

    def owns(self, m: Extent, n: Extent, row: k.Scalar, column: k.Scalar) -> k.Scalar:
        row, column = self.row + row, self.column + column
        return (row >= self.least[0]) & (row < k.lift(m)) & (column >= self.least[1]) & (column < k.lift(n))


@dataclass(frozen=True)
class Factor:
    """`a` or `b`, with its free axis (m or n) and k in whichever order they are stored."""

    source: Source
    k_axis: int

    @property
    def batch(self) -> Extent:
        return self.source.extents[0]

    @property
    def length(self) -> Extent:
        return self.source.extents[3 - self.k_axis]

    @property
    def depth(self) -> Extent:
        return self.source.extents[self.k_axis]

    @cached_property
    def inner_axis(self) -> int:
        """The axis along which neighbours are stored together."""
        return max((2, 1), key=lambda axis: (self.run(axis), self._adjacent(axis, 2) is not None))

    @property
    def k_major(self) -> bool:
        return self.inner_axis == self.k_axis

    def stored(self, free: Any, along_k: Any) -> tuple[Any, Any]:
        """The two in storage order, the outer first. Given them in that order, it swaps them back."""
        return (free, along_k) if self.k_major else (along_k, free)

    def at(self, batch: Any, free: Any, along_k: Any) -> tuple[Any, ...]:
        return (batch, free, along_k) if self.k_axis == 2 else (batch, along_k, free)

    def run(self, axis: int) -> int:
        """How many elements along `axis` make up one aligned access; 0 if they have no addresses."""
        width = k.target().lanes(self.source.dtype.itemsize)
        while width:
            start = self._adjacent(axis, width)
            if (
                start is not None
                and extents.multiple(start) % width == self.source.extents[axis] % width == 0
            ):
                break
            width //= 2
        return width

    def _adjacent(self, axis: int, width: int) -> Extent | None:
        """Where any run of `width` elements along `axis` starts, if they are stored side by side."""
        lane = extents.symbol("%lane", 0, width - 1)
        index: list[Extent] = [
            extents.symbol(f"%axis{i}", 0, n - 1) for i, n in enumerate(self.source.extents)
        ]
        index[axis] = width * extents.symbol("%run", 0, self.source.extents[axis] // width - 1) + lane
        address = self.source.address(tuple(index))
        if address is None or (width > 1 and extents.stride(address.offset, lane) != 1):
            return None
        return extents.substitute(address.offset, {lane: 0})


def factors(a: Source, b: Source) -> tuple[Factor, Factor]:
    return Factor(a, k_axis=2), Factor(b, k_axis=1)


@dataclass(frozen=True)
class Portion:
    """One of `count` portions of some work."""

    number: k.Scalar
    count: Extent

    @k.loop
    def of(self, total: int) -> Iterator[k.Scalar]:
        size = extents.ceil_div(total, self.count)
        for i in k.serial(k.lift(size)):
            yield from k.below(self.number * k.lift(size) + i, total)


WHOLE = Portion(0, 1)


@k.loop
def shared_out(
    thread: k.Scalar,
    threads: int,
    rows: int,
    columns: int,
    width: int,
    rolled: bool = False,
    portion: Portion = WHOLE,
) -> Iterator[Any]:
    """The corners of one thread's share of a tile's runs of `width`. Neighbours take neighbouring runs."""
    runs = rows * columns // width
    turns = math.ceil(runs / threads)
    for turn in portion.of(turns) if rolled else k.unrolled(turns):
        for run in k.below(turn * threads + thread, runs):
            row, column = divmod(run, columns // width)
            yield row, column * width


class Panel:
    """The strip of a factor that one block multiplies, passing through a ring of stages in shared memory.

    A stage keeps the factor's own order, unless it is to be `by_step`: a row for each step along k. Rows are
    padded, which spreads a column over the banks.
    """

    def __init__(self, factor: Factor, length: int, tiling: Tiling, dtype: DType, by_step: bool) -> None:
        self.factor, self.length, self.depth, self.dtype = factor, length, tiling.depth, dtype
        self.k_major = factor.k_major and not by_step
        steps = tiling.steps(factor.depth)
        stages, outer, inner = self.at(min(tiling.stages, extents.bounds(steps)[1]), length, tiling.depth)
        self.shape = stages, outer, inner + (4 if dtype.itemsize >= (4 if factor.k_major else 8) else 8)
        self.size = math.prod(self.shape)

    def place(self, room: k.Buffer, offset: int, first: k.Scalar, batch: k.Scalar, start: k.Scalar) -> None:
        self.stages = k.Buffer(room.memory, self.shape, offset)
        self.first, self.batch, self.start = first, batch, start

    def at(self, stage: k.Scalar, free: k.Scalar, along_k: k.Scalar) -> tuple[k.Scalar, ...]:
        return (stage, free, along_k) if self.k_major else (stage, along_k, free)

    def step(self, product: int, half: int, quarter: k.Scalar) -> k.Scalar:
        """Which step of k in a stage a thread takes, for one half of a warp's product that is 8 deep."""
        return 8 * product + 4 * half + quarter

    def publish(self) -> None:
        """What a thread must do once its copies have arrived, besides meeting the others at a barrier."""

    def fill(self, step: k.Scalar, stage: k.Scalar, thread: k.Scalar, threads: int) -> None:
        """Starts to copy one step's elements, and zeros for those beyond the edges."""
        factor, source = self.factor, self.factor.source
        width = self._width() if self.k_major == factor.k_major else 1
        as_it_is = factor.run(factor.inner_axis) and source.dtype == self.dtype
        for i, j in self._runs(thread, threads, width):
            if as_it_is and width * self.dtype.itemsize >= 4:
                free, along_k, present = self._origin(step, i, j)
                address = source.address(factor.at(self.batch, free, along_k))
                assert address is not None
                matrix.copy_async(self.stages.address(self.at(stage, i, j)), address, width, present)
            else:
                for lane, element in self._read(step, i, j, width):
                    self._put(stage, i, j, lane, element)

    def carry(self, step: k.Scalar, thread: k.Scalar, threads: int) -> Callable[[], None]:
        """Loads one step's elements into registers. What it gives puts them in one of two stages."""
        width = self._width()
        held = k.local((math.ceil(self.length * self.depth / (width * threads)), width), self.dtype)
        for turn, (i, j) in enumerate(self._runs(thread, threads, width)):
            for lane, element in self._read(step, i, j, width):
                held[turn, lane] = element

        def put() -> None:
            for turn, (i, j) in enumerate(self._runs(thread, threads, width)):
                for lane in k.lanes(width):
                    self._put(step % 2, i, j, lane, held[turn, lane])

        return put

    def _width(self) -> int:
        factor, widest = self.factor, k.target().lanes(self.dtype.itemsize)
        length = factor.source.extents[factor.inner_axis]
        return min(factor.run(factor.inner_axis) or math.gcd(extents.multiple(length), widest), widest)

    def _runs(self, thread: k.Scalar, threads: int, width: int) -> Iterator[tuple[k.Scalar, k.Scalar]]:
        stored = self.factor.stored
        return (stored(*at) for at in shared_out(thread, threads, *stored(self.length, self.depth), width))

    def _origin(self, step: k.Scalar, i: k.Scalar, j: k.Scalar) -> tuple[k.Scalar, k.Scalar, k.Scalar]:
        """Where a run is in the factor, and whether that is inside it."""
        free, along_k = self.first + i, self.start + step * self.depth + j
        return free, along_k, (free < k.lift(self.factor.length)) & (along_k < k.lift(self.factor.depth))

    def _read(
        self, step: k.Scalar, i: k.Scalar, j: k.Scalar, width: int
    ) -> Iterator[tuple[k.Scalar, k.Scalar]]:
        """Reading at the edge instead of branching lets all the loads be in flight together."""
        factor, (free, along_k, present) = self.factor, self._origin(step, i, j)
        free_width, k_width = factor.stored(1, width)
        free, along_k = _clamped(free, factor.length, free_width), _clamped(along_k, factor.depth, k_width)
        for lane in k.lanes(width):
            di, dj = factor.stored(0, lane)
            yield lane, k.where(present, factor.source[factor.at(self.batch, free + di, along_k + dj)], 0)

    def _put(self, stage: k.Scalar, i: k.Scalar, j: k.Scalar, lane: k.Scalar, element: k.Scalar) -> None:
        di, dj = self.factor.stored(0, lane)
        self.stages[self.at(stage, i + di, j + dj)] = element


def _clamped(start: k.Scalar, length: Extent, width: int) -> k.Scalar:
    """The start of a run of `width`, or of the last run if that is beyond `length`."""
    return k.minimum(start // width, k.lift(length // width - 1)) * width


def panels(
    tiling: Tiling,
    a: Factor,
    b: Factor,
    corner: Corner,
    dtype: DType,
    least: int = 0,
    by_step: bool = False,
    kind: type[Panel] = Panel,
) -> tuple[Panel, Panel, k.Buffer]:
    """A block's two panels, and the shared memory that holds them, of at `least` so many elements."""
    left = kind(a, tiling.rows, tiling, dtype, by_step)
    right = kind(b, tiling.columns, tiling, dtype, by_step)
    room = k.shared(max(left.size + right.size, least), dtype)
    left.place(room, 0, corner.row, *tiling.start(corner, a))
    right.place(room, left.size, corner.column, *tiling.start(corner, b))
    return left, right, room


@k.loop
def pipeline(tiling: Tiling, left: Panel, right: Panel, thread: k.Scalar, threads: int) -> Iterator[k.Scalar]:
    """The steps along k. Gives the stage that holds each, while the later stages are on their way."""
    steps, ahead = k.lift(tiling.steps(left.factor.depth)), tiling.stages - 1
    if "copy_async" not in k.target().features:
        yield from _through_registers(steps, (left, right), thread, threads)
        return

    def fetch(wanted: k.Scalar) -> None:
        for step in k.below(wanted, steps):
            for panel in (left, right):
                panel.fill(step, step % tiling.stages, thread, threads)
        matrix.commit_copies()

    for step in k.serial(ahead):
        fetch(step)
    for step in k.serial(steps):
        matrix.await_copies(pending=ahead - 1)
        left.publish()
        k.barrier()  # This step's stage is full, and everyone has finished with the one before.
        fetch(step + ahead)
        yield step % tiling.stages


def _through_registers(
    steps: k.Scalar, both: Sequence[Panel], thread: k.Scalar, threads: int
) -> Iterator[k.Scalar]:
    """The last step loads for nothing: behind a test, a compiler would put off the loads until the stores."""
    for _ in k.when(steps > 0):
        for panel in both:
            panel.carry(0, thread, threads)()
    for step in k.serial(steps):
        k.barrier()
        puts = [panel.carry(step + 1, thread, threads) for panel in both if panel.shape[0] > 1]
        yield step % 2
        for put in puts:
            put()


def write_out(
    out: Sink,
    m: Extent,
    n: Extent,
    corner: Corner,
    staged: k.Buffer,
    columns: int,
    thread: k.Scalar,
    threads: int,
    portion: Portion = WHOLE,
) -> None:
    """Gives `out` the sum of the layers of `staged`, in wide runs along n."""
    layers, rows, _ = staged.shape
    width = math.gcd(extents.multiple(n), k.target().lanes(staged.dtype.itemsize))
    waits = streams(out) or width < k.target().lanes(staged.dtype.itemsize)
    together = math.gcd(_LOADS_IN_FLIGHT, rows, max(1, rows * columns // (threads * width))) if waits else 1

    def write(row: k.Scalar, column: k.Scalar) -> None:
        for lane in k.lanes(width):
            first, *rest = (staged[layer, row, column + lane] for layer in range(layers))
            out[corner.batch, corner.row + row, (corner.column + column) // width * width + lane] = sum(
                rest, first
            )

    def whole() -> None:
        """With no test between them, the loads of several runs can all start before the first store."""
        part = rows // together
        for row, column in shared_out(thread, threads, part, columns, width, True, portion):
            for turn in range(together):
                write(row + turn * part, column)

    def ragged() -> None:
        for row, column in shared_out(thread, threads, rows, columns, width, True, portion):
            for _ in k.when(corner.owns(m, n, row, column)):
                write(row, column)

    inside = together > 1 and corner.owns(m, n, 0, 0) & corner.owns(m, n, rows - 1, columns - 1)
    k.branch(inside, whole, ragged)


def streams(out: Sink) -> bool:
    return isinstance(out, Epilogue) and bool(out.streams)


def prefetch_epilogue(
    out: Sink, tiling: Tiling, corner: Corner, dtype: DType, thread: k.Scalar, threads: int
) -> None:
    """Has what a tile's epilogue will read brought to the L2 cache while the tile is summed."""
    width = min(_LINE_BYTES // dtype.itemsize, tiling.columns)
    for row, column in (
        shared_out(thread, threads, tiling.rows, tiling.columns, width) if streams(out) else ()
    ):
        out.prefetch((corner.batch, corner.row + row, corner.column + column))


def cleared(shape: tuple[int, ...], dtype: DType) -> k.Buffer:
    """A thread's own sums, at zero."""
    cells = k.local(shape, dtype)
    for at in itertools.product(*map(range, shape)):
        cells[at] = 0
    return cells


FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8

# Sums leave in strips of 8 rows, at most this long. Shorter rows, far apart, crowd into few L2 banks.
_STRIP_ROWS, _STRIP_BYTES = 8, 512


def staging_shape(warps: int, columns: int, dtype: DType) -> tuple[int, int, int]:
    """A padded strip for each of the warps, which have `columns` of sums."""
    strips = math.ceil(columns * dtype.itemsize / _STRIP_BYTES)
    return warps, _STRIP_ROWS, columns // strips + FRAGMENT_COLUMNS


class Strips:
    """The way out for a warp's `sums[down, across, 4]`: a strip at a time, turned into rows in `staging`."""

    order = slice(None)
    """From the order of the tile's axes to that of the result's."""

    def __init__(
        self, out: Sink, m: Extent, n: Extent, shape: Sequence[int], staging: k.Buffer, thread: k.Scalar
    ) -> None:
        warp, self.lane = divmod(thread, WARP)
        self.out = out
        self.m, self.n = [m, n][self.order]
        self.own = k.Buffer(staging.memory, (1, *staging.extents[1:]), staging.address((warp, 0, 0)).offset)
        self.width = staging.shape[2] - FRAGMENT_COLUMNS
        self.rows, self.columns = [staging.shape[1], self.width][self.order]
        self.across = shape[1] * FRAGMENT_COLUMNS // self.columns
        self.count = shape[0] * FRAGMENT_ROWS // self.rows * self.across

    def place(self, strip: k.Scalar) -> tuple[k.Scalar, k.Scalar]:
        return strip // self.across * self.rows, strip % self.across * self.columns

    def in_result(self, corner: Corner) -> Corner:
        (row, column), (top, side) = [corner.row, corner.column][self.order], [*corner.least][self.order]
        return Corner(corner.batch, row, column, (top, side))

    def pairs(self, strip: int) -> Iterator[tuple[tuple[int, int, int], k.Scalar, k.Scalar]]:
        """Where each of a thread's pairs of a strip is among its sums, and its row and column there."""
        top, side = self.place(strip)
        for i, j in itertools.product(range(0, self.rows, 8), range(0, self.columns, FRAGMENT_COLUMNS)):
            down, row = divmod(top + i, FRAGMENT_ROWS)
            at = down, (side + j) // FRAGMENT_COLUMNS, row // 4
            yield at, i + self.lane // 4, j + 2 * (self.lane % 4)

    def stage(self, pair: k.Value, row: k.Scalar, column: k.Scalar) -> None:
        self.own[0, row, column] = pair

    def fill(self, strip: k.Scalar, sums: k.Buffer) -> None:
        matrix.subgroup_barrier()
        for number in range(self.count):
            for _ in k.when(strip == number):  # Registers can be named only at compile time.
                for at, row, column in self.pairs(number):
                    self.stage(sums.vector(at, 2), row, column)
        matrix.subgroup_barrier()

    def write(self, strip: k.Scalar, corner: Corner, portion: Portion = WHOLE) -> None:
        start = self.in_result(corner.moved(*self.place(strip)))
        write_out(self.out, self.m, self.n, start, self.own, self.width, self.lane, WARP, portion)


class FlippedStrips(Strips):
    """For the sums of the transposed product."""

    order = slice(None, None, -1)

    def stage(self, pair: k.Value, row: k.Scalar, column: k.Scalar) -> None:
        pair = pair.astype(self.own.dtype)
        self.own[0, column, row], self.own[0, column + 1, row] = pair[0], pair[1]


def write_fragments(
    out: Sink, m: Extent, n: Extent, corner: Corner, sums: k.Buffer, staging: k.Buffer, thread: k.Scalar
) -> None:
    strips = Strips(out, m, n, sums.shape, staging, thread)
    for strip in k.serial(strips.count):
        strips.fill(strip, sums)
        strips.write(strip, corner)
