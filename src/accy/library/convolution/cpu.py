"""Convolution and pooling on a CPU, straight from a slab of the input and with the channels first.

A convolution is a product of the filters with the slab's planes, on the matrix product's register tiles:
lanes run along the places, and each weight is broadcast from where it lies. Only the input is copied.
"""

import functools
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
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution, Pool
from accy.library.convolution.slab import Box
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import cpu_pairs
from accy.library.matmul.cpu_tiles import Tile, even, pieces, tile_shapes, tile_time
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.windows import Window

# In multiply-adds of one vector: fetching one from beyond the core's cache, and starting a block or a core.
_FETCH, _BLOCK, _LAUNCH = 6, 200, 8192

# A row of the window is written out if it is no longer than this.
_SHORT_ROW = 7

# Register tiles for groups with few filters.
_FLAT_TILES = [(2, 5), (1, 8)]

_POOLED_VECTORS = 4


@dataclass(frozen=True)
class Slabs:
    share: int = 3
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
    """A block makes a box of results for so many filters, from so many channels at a time."""
    paired: bool
    """Whether two channels count as one, in words of bfloat16."""

    def __str__(self) -> str:
        return (
            f"({self.box}, tile={self.rows}x{self.vectors}, filters={self.filters}, channels={self.channels})"
        )


def schedules(query: Convolution | Pool, target: Target) -> Iterator[Slabs]:
    for schedule in (Slabs(), Slabs(6), Slabs(2)):
        if _best_blocks(_as_convolution(query), target, schedule):
            yield schedule


def _as_convolution(query: Convolution | Pool) -> Convolution:
    """With the last axes as one, where the window does not move along them."""
    if isinstance(query, Pool):
        query = Convolution(query.dtype, query.batch, 1, 1, query.lengths, query.windows, query.channels)
    while query.windows[-2:] == (Window(1),) * 2:
        lengths = (*query.lengths[:-2], query.lengths[-2] * query.lengths[-1])
        query = replace(query, lengths=lengths, windows=query.windows[:-1])
    return query


def expand(query: Convolution | Pool, schedule: Slabs, target: Target, x: Node, *w: Node) -> list[Node]:
    flat = _as_convolution(query)
    blocks = _best_blocks(flat, target, schedule)
    assert blocks is not None
    batch, channels, *places = flat.results[0].shape
    results = (Type(flat.dtype, (batch, channels, extents.size(places))),)
    copies = blocks.box.planes / math.prod(window.stride for window in flat.windows)
    if isinstance(query, Pool):
        x = build.reshape(x, flat.operands[0].shape)
        instance = Instance("pool", _pool, (query.function, blocks.box), results, (copies,))
    else:
        x = build.reshape(x, (batch, flat.groups, flat.channels, *flat.lengths))
        w = (build.reshape(w[0], (flat.groups, flat.filters, flat.channels * flat.taps)),)
        cuts, boxes = (
            estimate(ceil_div(flat.filters, blocks.filters)),
            estimate(extents.size(blocks.box.counts)),
        )
        instance = Instance("convolution", _convolve, blocks, results, (copies * cuts, boxes))
    return build.results(p.custom_call(x, *w, instance=instance))


@functools.lru_cache(maxsize=256)
def _best_blocks(query: Convolution, target: Target, schedule: Slabs) -> Blocks | None:
    """Those with which the slowest core is done soonest. None if one channel's window overflows the slab."""
    itemsize = dtypes.widened(query.dtype).itemsize
    lanes, room = target.lanes(max(4, itemsize)), target.shared_bytes // schedule.share // itemsize
    paired = cpu_pairs.applies(query.dtype, target) and estimate(query.channels) > 1
    steps = ceil_div(query.channels, 2) if paired else query.channels
    groups, channels, filters = (max(1, estimate(n)) for n in (query.groups, steps, query.filters))
    shapes = [(min(rows, filters), across) for rows, across in tile_shapes(target.vector_registers)]
    shapes += _FLAT_TILES

    def candidates(box: Box) -> Iterator[tuple[float, Blocks]]:
        if not (deepest := min(channels, room // (box.planes * box.plane))):
            return
        vectors, (filling, writing) = estimate(box.vectors()), box.times
        rows, across = min(shapes, key=lambda shape: _step_time(shape, filters, vectors))
        slices = -(-channels // deepest)
        tallest = max(rows, room // box.plane) if slices > 1 or steps != channels else filters + rows
        for cuts in (-(-filters // (tallest // rows * rows)) * n for n in (1, 2, 3, 4, 8, 16)):
            own = min(filters, -(-filters // (cuts * rows)) * rows)
            count = groups * estimate(extents.size(box.counts)) * -(-filters // own)
            by_channel = query.taps * _step_time((rows, across), own, vectors) + filling + _FETCH * vectors
            by_filter = writing + _FETCH * (slices * vectors + channels * query.taps / lanes)
            time = -(-count // target.cores) * (channels * by_channel + own * by_filter + _BLOCK)
            sizes = even(query.filters, cuts, rows, tallest), even(steps, slices, 1, deepest)
            yield time + _LAUNCH * (count > 1), Blocks(query, box, rows, min(across, vectors), *sizes, paired)

    boxes = slabs.boxes(query.batch, query.lengths, query.windows, lanes)
    return min((x for box in boxes for x in candidates(box)), key=lambda x: x[0], default=(0, None))[1]


def _step_time(shape: tuple[int, int], filters: int, vectors: int) -> float:
    """Whole tiles, and a narrower one for the vectors that are left."""
    whole, left = divmod(vectors, shape[1])
    narrower = tile_time((shape[0], left), filters, left) if left else 0
    return tile_time(shape, filters, whole * shape[1]) + narrower


@k.inline
def _convolve(blocks: Blocks, out: Sink, x: Source, w: Source) -> None:
    query, box, lanes = blocks.query, blocks.box, blocks.box.lanes
    if blocks.paired:
        x, w = cpu_pairs.Pairs(x, axis=2), cpu_pairs.Pairs(w, axis=2, unit=query.taps)
    taps, dtype, packed = query.taps, dtypes.widened(query.dtype), dtypes.widened(x.dtype)
    apart, slices = box.planes * box.plane, pieces(x.extents[2], blocks.channels)
    tallest, deepest = extents.bounds(blocks.filters)[1], extents.bounds(blocks.channels)[1]
    widest, direct = extents.bounds(box.vectors())[1], w.dtype == dtype and w.address((0, 0, 0)) is not None
    narrow, rows_ahead = widest % blocks.vectors, -(-blocks.rows // max(1, widest // blocks.vectors))

    slab = k.shared(deepest * apart + (blocks.vectors + 1) * lanes, packed)
    held_rows = blocks.rows if k.index(slices) == 1 else tallest
    sums = k.shared((held_rows, (widest + blocks.vectors | 1) * lanes), dtype)
    strip = k.shared((blocks.rows, 0 if direct else deepest * taps + lanes), packed)

    group, *numbers, cut = k.blocks(query.groups, *box.counts, ceil_div(query.filters, blocks.filters))
    (corner, sizes), (top, filters) = box.placed(numbers), k.piece(cut, blocks.filters, query.filters)
    vectors, first_out = k.lift(box.vectors(sizes)), group * k.lift(query.filters) + top
    watch = cpu_pairs.Watch(lanes) if blocks.paired else None
    for number in range(slices):
        first, channels = k.piece(number, blocks.channels, x.extents[2])
        for c in range(channels):

            def store(offset: Scalar, vector: k.Value) -> None:
                slab[c * apart + offset] = vector
                if watch:
                    watch.see(vector)

            slabs.fill(box, corner, x, (group, first + c), k.convert(0, packed), store)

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

            def look_ahead(panel: Scalar, turn: Scalar) -> None:
                """Asks for a few cache lines of the next filters, and of this tile's destination."""
                following = top + row + blocks.rows + panel * rows_ahead
                for i in k.unrolled(rows_ahead):
                    w.prefetch((group, following + i, first * taps + turn * lanes))
                j = (panel * blocks.vectors + min(turn, blocks.vectors - 1)) * lanes
                for i in k.unrolled(blocks.rows):
                    out.prefetch((corner[0], first_out + row + i, box.position(corner) + j))

            def multiply(panel: Scalar, across: int, fma: Any) -> None:
                tile, left = Tile(blocks.rows, across, lanes, dtype), panel * blocks.vectors * lanes

                def add(c: Scalar, tap: Scalar) -> None:
                    tile.add(
                        lambda i: weight(i, c * taps + tap) if direct else strip[i, c * taps + tap],
                        lambda j: slab.vector(c * apart + box.offset(tap) + left + j, lanes),
                        fma,
                    )

                tile.load(sums, held, left, resumes=number > 0)
                if deepest < lanes // 2:
                    for c in range(channels):
                        for tap in _taps(query.windows):
                            add(c, tap)
                else:
                    for start in range(0, channels, lanes):
                        for tap in range(taps):
                            look_ahead(panel, start // lanes * taps + tap)
                            for c in range(start, start + min(lanes, channels - start)):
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
