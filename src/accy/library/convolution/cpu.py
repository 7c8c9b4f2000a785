"""Convolution and pooling on a CPU, straight from a slab of the input and with the channels first.

A convolution is a product of the filters with the slab's planes, on the matrix product's register tiles:
lanes run along the places, and each weight is broadcast from where it lies. Only the input is copied.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.control import Loop
from accy.kernel.hardware import Target
from accy.kernel.schedules import even
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution, Pool
from accy.library.convolution.slab import Box
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import cpu_pairs
from accy.library.matmul.cpu_tiles import in_parallel, line_length, pieces, tile_shapes, tile_time
from accy.library.windows import pitch
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.windows import Window

# In multiply-adds of one vector: fetching one from beyond the core's cache, transposing one among others,
# and starting a block.
FETCH, TURN, BLOCK = 6, 10, 200

# Filling a slab with pairs takes this much longer: each vector is two narrow loads, masked at the edges.
_PAIRING = 1.5

# A row of the window is written out if it is no longer than this.
_SHORT_ROW = 7

# Register tiles for groups with few filters. They load so much that they wait for the second-level cache.
_FLAT_TILES, _FEW_FILTERS = [(2, 5), (1, 8)], 8

_POOLED_VECTORS = 4


@dataclass(frozen=True)
class Slabs:
    share: int = 2
    """A slab takes at most one part in so many of the core's cache."""


@dataclass(frozen=True)
class Blocks:
    query: Convolution
    box: Box
    rows: int
    vectors: int
    """The register tile."""
    filters: Extent
    channels: Extent
    """A block takes so many filters, and so many channels at a time."""
    paired: bool = False
    """Whether two steps of the sums count as one, in words of bfloat16."""

    @property
    def line(self) -> int:
        return line_length(self.query.dtype)

    @property
    def columns(self) -> int:
        return self.vectors * self.box.lanes

    def __str__(self) -> str:
        return (
            f"({self.box}, tile={self.rows}x{self.vectors}, filters={self.filters}, channels={self.channels})"
        )


def schedules(query: Convolution | Pool, target: Target) -> Iterator[Slabs]:
    for schedule in (Slabs(), Slabs(3), Slabs(6)):
        if _best(flattened(query), target, schedule)[1]:
            yield schedule


def time(query: Convolution, target: Target) -> float:
    return _best(flattened(query), target, Slabs())[0]


def is_paired(query: Convolution, target: Target) -> bool:
    if cpu_pairs.has_matrices(query.dtype, target):
        # Those take whole tiles, of which a quarter should be used.
        return min(estimate(query.channels), estimate(query.filters)) >= cpu_pairs.at_once(target)
    return cpu_pairs.applies(query.dtype, target) and estimate(query.channels) > 1


def flattened(query: Convolution | Pool) -> Convolution:
    """With the last axes as one, where the window does not move along them."""
    if isinstance(query, Pool):
        query = Convolution(query.dtype, query.batch, 1, 1, query.lengths, query.windows, query.channels)
    while query.windows[-2:] == (Window(1),) * 2:
        lengths = (*query.lengths[:-2], query.lengths[-2] * query.lengths[-1])
        query = replace(query, lengths=lengths, windows=query.windows[:-1])
    return query


def flat_results(query: Convolution) -> tuple[Type, ...]:
    batch, channels, *places = query.results[0].shape
    return (Type(query.dtype, (batch, channels, extents.size(places))),)


def call(query: Convolution, instance: Instance, x: Node, w: Node, *more: Node) -> list[Node]:
    """Runs a kernel that takes the groups as an axis, and each filter as a row."""
    x = build.reshape(x, (query.batch, query.groups, query.channels, *query.lengths))
    w = build.reshape(w, (query.groups, query.filters, query.channels * query.taps))
    return build.results(p.custom_call(x, w, *more, instance=instance))


def expand(query: Convolution | Pool, schedule: Slabs, target: Target, x: Node, *w: Node) -> list[Node]:
    flat = flattened(query)
    _, blocks = _best(flat, target, schedule)
    assert blocks is not None
    box, results = blocks.box, flat_results(flat)
    if isinstance(query, Pool):
        instance = Instance("pool", _pool, (query.function, box), results, (box.copies,))
        return build.results(p.custom_call(build.reshape(x, flat.operands[0].shape), instance=instance))
    reads = box.copies * estimate(ceil_div(flat.filters, blocks.filters)), estimate(extents.size(box.counts))
    return call(flat, Instance("convolution", _convolve, blocks, results, reads), x, *w)


@functools.lru_cache(maxsize=256)
def _best(query: Convolution, target: Target, schedule: Slabs) -> tuple[float, Blocks | None]:
    """The least time, and the blocks that take it. None if one channel's window overflows the slab."""
    itemsize = dtypes.widened(query.dtype).itemsize
    lanes, room = target.lanes(max(4, itemsize)), target.shared_bytes // schedule.share // itemsize
    paired, matrices = is_paired(query, target), cpu_pairs.has_matrices(query.dtype, target)
    steps = cpu_pairs.words(query.channels, target) if paired else query.channels
    unit, speed = (cpu_pairs.at_once(target), cpu_pairs.MATRIX_SPEED) if paired and matrices else (1, 1)
    groups, channels, filters = map(estimate, (query.groups, steps, query.filters))
    shapes = [(min(rows, filters), across) for rows, across in tile_shapes(target.vector_registers)]
    shapes = [cpu_pairs.MATRIX_SHAPE] if unit > 1 else shapes + _FLAT_TILES * (filters < _FEW_FILTERS)

    def candidates(box: Box) -> Iterator[tuple[float, Blocks]]:
        deepest = min(channels, room // (box.planes * box.plane)) // unit * unit
        if not deepest or (unit > 1 and box.planes != query.taps):  # A matrix has evenly spaced rows.
            return
        vectors, (filling, writing) = estimate(box.vectors()), box.times
        filling *= _PAIRING if paired else 1
        rows, across = min(shapes, key=lambda shape: _step_time(shape, filters, vectors))
        slices = ceil_div(channels, deepest)
        tallest = max(rows, room // box.plane) if slices > 1 or steps != channels else filters + rows
        for cuts in (ceil_div(filters, tallest // rows * rows) * n for n in (1, 2, 3, 4, 8, 16)):
            own = min(filters, ceil_div(filters, cuts * rows) * rows)
            count = groups * estimate(extents.size(box.counts)) * ceil_div(filters, own)
            by_channel = (
                query.taps * _step_time((rows, across), own, vectors) / speed + filling + FETCH * vectors
            )
            by_filter = writing + FETCH * (slices * vectors + channels * query.taps / lanes)
            time = in_parallel(count, channels * by_channel + own * by_filter + BLOCK, target)
            sizes = even(query.filters, cuts, rows, tallest), even(steps, 1, unit, deepest)
            yield time, Blocks(query, box, rows, across if unit > 1 else min(across, vectors), *sizes, paired)

    boxes = slabs.boxes(query.batch, query.lengths, query.windows, lanes)
    return min((x for box in boxes for x in candidates(box)), key=lambda x: x[0], default=(math.inf, None))


def _step_time(shape: tuple[int, int], filters: int, vectors: int) -> float:
    """Whole tiles, and a narrower one for the vectors that are left."""
    whole, left = divmod(vectors, shape[1])
    narrower = tile_time((shape[0], left), filters, left) if left else 0
    return tile_time(shape, filters, whole * shape[1]) + narrower


def fill(
    slab: k.Buffer,
    box: Box,
    corner: Sequence[Scalar],
    x: Source,
    first: Sequence[Scalar],
    channels: Scalar,
    watch: cpu_pairs.Watch | None = None,
) -> None:
    """With the planes of so many channels of a group, one after another."""
    for c in k.serial(channels):

        def store(offset: Scalar, vector: k.Value, c: Scalar = c) -> None:
            slab[c * box.planes * box.plane + offset] = vector
            if watch:
                watch.see(vector)

        slabs.fill(box, corner, x, (first[0], first[1] + c), k.convert(0, slab.dtype), store)


@k.inline
def _convolve(blocks: Blocks, out: Sink, x: Source, w: Source) -> None:
    query, box, lanes = blocks.query, blocks.box, blocks.box.lanes
    if blocks.paired:
        unit = cpu_pairs.at_once(k.target())
        x, w = cpu_pairs.Pairs(x, 2, unit), cpu_pairs.Pairs(w, 2, unit * query.taps)
    taps, dtype, packed = query.taps, dtypes.widened(query.dtype), dtypes.widened(x.dtype)
    apart, slices = box.planes * box.plane, pieces(x.extents[2], blocks.channels)
    tallest, deepest = extents.bounds(blocks.filters)[1], extents.bounds(blocks.channels)[1]
    widest, direct = extents.bounds(box.vectors())[1], w.dtype == dtype and w.address((0, 0, 0)) is not None
    narrow = 0 if (blocks.rows, blocks.vectors) == cpu_pairs.MATRIX_SHAPE else widest % blocks.vectors

    slab = k.shared(deepest * apart + (blocks.vectors + 1) * lanes, packed)
    held_rows = blocks.rows if k.index(slices) == 1 else tallest
    sums = k.shared((held_rows, pitch((widest + blocks.vectors) * lanes, lanes)), dtype)
    strip = k.shared((blocks.rows, 0 if direct else deepest * taps + lanes), packed)

    group, *numbers, cut = k.blocks(query.groups, *box.counts, ceil_div(query.filters, blocks.filters))
    (corner, sizes), (top, filters) = box.placed(numbers), k.piece(cut, blocks.filters, query.filters)
    vectors, first_out = k.lift(box.vectors(sizes)), group * k.lift(query.filters) + top
    watch = cpu_pairs.Watch(lanes) if blocks.paired else None
    for number in range(slices):
        first, channels = k.piece(number, blocks.channels, x.extents[2])
        fill(slab, box, corner, x, (group, first), channels, watch)
        ahead = _Ahead(blocks, x, w, out, group, numbers, number, slices)

        for row in range(0, filters, blocks.rows):
            count, held = min(blocks.rows, filters - row), 0 if k.index(slices) == 1 else row

            def weight(i: Scalar, step: Scalar) -> k.Value:
                """Rows past the edge repeat the last one, and are not stored."""
                return w[group, top + row + min(i, count - 1), first * taps + step]

            for i in range(0 if direct else blocks.rows):
                for step in k.vectorized(channels * taps, lanes):
                    strip[i, step] = weight(i, step)
            if watch:
                watch.search(strip, blocks.rows, channels * taps)

            def multiply(panel: Scalar, across: int, fma: Any) -> None:
                tile = cpu_pairs.tile_for(fma, blocks.rows, across, lanes, dtype)
                left = panel * blocks.columns

                def add(c: Scalar, tap: Scalar) -> None:
                    tile.add(
                        lambda i: weight(i, c * taps + tap) if direct else strip[i, c * taps + tap],
                        lambda j: slab.vector(c * apart + box.offset(tap) + left + j, lanes),
                        fma,
                    )

                tile.load(sums, held, left, resumes=number > 0)
                if isinstance(tile, cpu_pairs.MatrixTile):
                    for step in range(0, channels * taps, lanes):
                        fma(strip, (0, step), slab.reshape(deepest * taps, box.plane), (step, left))
                elif deepest < lanes // 2:
                    for c in range(channels):
                        for tap in _taps(query.windows):
                            add(c, tap)
                else:
                    for start in range(0, channels, blocks.line):
                        for tap in range(taps):
                            ahead.fetch(
                                top + row, row // blocks.rows, panel, start // blocks.line * taps + tap
                            )
                            for c in range(start, start + min(blocks.line, channels - start)):
                                add(c, tap)
                tile.store(sums, held, left)

            def multiply_row(fma: Any) -> None:
                whole = (vectors + blocks.vectors - 1 - narrow) // blocks.vectors
                for panel in range(whole):
                    multiply(panel, blocks.vectors, fma)
                if narrow and vectors > whole * blocks.vectors:
                    multiply(whole, narrow, fma)

            cpu_pairs.with_fma(watch, multiply_row)
            if number == slices - 1:
                for i in range(count):
                    for image, position, j in slabs.results(box, corner, sizes):
                        out[image, first_out + row + i, position] = sums[held + i, j]


@dataclass(frozen=True)
class _Ahead:
    """Prefetches what follows slice `number` of the channels, for the box with these `numbers`."""

    blocks: Blocks
    x: Source
    w: Source
    out: Sink
    group: Scalar
    numbers: Sequence[Scalar]
    number: Scalar
    slices: Scalar

    def fetch(self, top: Scalar, strip: Scalar, panel: Scalar, turn: Scalar) -> None:
        """Asks for a few cache lines at each `turn` of a register tile, whose filters start at `top`."""
        self._next_filters(top, panel, turn)
        if self.blocks.query.is_pointwise:  # Others do enough with their input not to wait for it.
            self._next_slab(strip, panel, turn)
        self._results(top, panel, turn)

    def _next_filters(self, top: Scalar, panel: Scalar, turn: Scalar) -> None:
        blocks, box = self.blocks, self.blocks.box
        count = ceil_div(blocks.rows, max(1, extents.bounds(box.vectors())[1] // blocks.vectors))
        first, _ = k.piece(self.number, blocks.channels, self.x.extents[2])
        for i in range(count):
            following = top + blocks.rows + panel * count + i
            self.w.prefetch((self.group, following, first * blocks.query.taps + turn * blocks.line))

    def _next_slab(self, strip: Scalar, panel: Scalar, turn: Scalar) -> None:
        """That of the next slice, or else of the next box. Each strip asks for some channels."""
        blocks, box, line = self.blocks, self.blocks.box, self.blocks.line
        count = min(2, ceil_div(line * blocks.rows, estimate(blocks.filters)))
        later, next_slice = divmod(self.number + 1, self.slices)
        next_image, next_box = divmod(self.numbers[-1] + later, k.lift(box.counts[-1]))
        corner, sizes = box.placed(self.numbers)
        image, start = corner[0] + next_image * sizes[0], next_box * k.lift(box.sides[-1].size)
        for _ in k.when(strip * count < line):
            first = next_slice * k.lift(blocks.channels) + turn * line + strip * count
            for c, j in itertools.product(range(count), range(0, blocks.columns, line)):
                self.x.prefetch((image, self.group, first + c, start + panel * blocks.columns + j))

    def _results(self, top: Scalar, panel: Scalar, turn: Scalar) -> None:
        blocks, box = self.blocks, self.blocks.box
        corner, _ = box.placed(self.numbers)
        j = panel * blocks.columns + k.minimum(turn, (blocks.columns - 1) // blocks.line) * blocks.line
        first = self.group * k.lift(blocks.query.filters) + top
        for i in range(blocks.rows):
            self.out.prefetch((corner[0], first + i, box.position(corner) + j))


def _taps(windows: Sequence[Window]) -> Loop:
    """Every element of the window, with short rows written out."""
    last = windows[-1].size

    @k.loop
    def taps() -> Iterator[Scalar]:
        for row in k.serial(extents.size([window.size for window in windows[:-1]])):
            for tap in (k.unrolled if last <= _SHORT_ROW else k.serial)(last):
                yield row * last + tap

    return taps()


@k.inline
def _pool(schedule: tuple[str, Box], out: Sink, x: Source) -> None:
    (function, box), dtype = schedule, dtypes.widened(x.dtype)
    windows, combine = [side.window for side in box.sides], "maximum" if function == "max_pool" else "add"
    wide = _POOLED_VECTORS * box.lanes
    slab, totals = k.shared(box.planes * box.plane + wide, dtype), k.shared(box.plane + wide, dtype)
    channel, *numbers = k.blocks(x.extents[1], *box.counts)
    corner, sizes = box.placed(numbers)
    neutral = k.convert(identity(combine, dtype), dtype)
    slabs.fill(box, corner, x, (channel,), neutral, slab.__setitem__)
    for left in range(0, k.lift(box.vectors(sizes)) * box.lanes, wide):
        total = k.pack([neutral] * wide)
        for tap in _taps(windows):
            total = k.apply(combine, total, slab.vector(box.offset(tap) + left, wide))
        totals[left] = total / math.prod(window.size for window in windows) if combine == "add" else total
    for image, position, j in slabs.results(box, corner, sizes):
        out[image, channel, position] = totals[j]
