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
from accy.library.matmul.cpu_tiles import Tile, even, piece, pieces, tile_shapes, tile_time
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.windows import Window

# In multiply-adds of one vector: fetching one from beyond the core's cache, and starting another core.
_FETCH, _LAUNCH = 6, 8192

# A row of the window is written out if it is no longer than this.
_SHORT_ROW = 7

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
    x, result = (
        build.reshape(x, flat.operands[0].shape),
        Type(flat.dtype, (batch, channels, extents.size(places))),
    )
    copies = blocks.box.planes / extents.size([window.stride for window in flat.windows])  # type: ignore[operator]
    if isinstance(query, Pool):
        instance = Instance("pool", _pool, (query.function, blocks.box), (result,), (copies,))
    else:
        w = (build.reshape(w[0], (flat.groups, flat.filters, flat.channels * flat.taps)),)
        reads = (
            copies * estimate(ceil_div(flat.filters, blocks.filters)),
            estimate(extents.size(blocks.box.counts)),
        )
        instance = Instance("convolution", _convolve, blocks, (result,), reads)
    return build.results(p.custom_call(x, *w, instance=instance))


@functools.lru_cache(maxsize=256)
def _best_blocks(query: Convolution, target: Target, schedule: Slabs) -> Blocks | None:
    """Those with which the slowest core is done soonest. None if one channel's window overflows the slab."""
    itemsize = dtypes.widened(query.dtype).itemsize
    lanes, room = target.lanes(max(4, itemsize)), target.shared_bytes // schedule.share // itemsize
    groups, channels, filters = (max(1, estimate(n)) for n in (query.groups, query.channels, query.filters))
    shapes = [
        *tile_shapes(target.vector_registers),
        (4, 4 if target.vector_registers > 16 else 3),
        (2, 4),
        (1, 8),
    ]
    found: list[tuple[Any, ...]] = []
    for box in slabs.boxes(query.batch, query.lengths, query.windows, lanes):
        if not (most := min(channels, room // (box.planes * box.plane))):
            continue
        vectors, count = estimate(box.vectors()), groups * estimate(extents.size(box.counts))
        rows, across = min(shapes, key=lambda shape: _step_time(shape, filters, vectors))
        slices, (filling, writing) = -(-channels // most), box.times
        tallest = max(rows, room // box.plane) if slices > 1 else filters + rows
        for cuts in {-(-filters // (tallest // rows * rows)) * n for n in (1, 2, 3, 4, 8, 16)}:
            own = min(filters, -(-filters // (cuts * rows)) * rows)
            blocks = count * -(-filters // own)
            each = channels * (
                query.taps * _step_time((rows, across), own, vectors) + filling + _FETCH * vectors
            )
            each += own * (writing + 4 * slices * vectors + _FETCH * channels * query.taps / lanes) + 200
            time = -(-blocks // target.cores) * each + (_LAUNCH if blocks > 1 else 0)
            found.append((time, len(found), box, rows, min(across, vectors), cuts, tallest, slices, most))
    if not found:
        return None
    _, _, box, rows, across, cuts, tallest, slices, most = min(found)
    return Blocks(
        query,
        box,
        rows,
        across,
        even(query.filters, cuts, rows, tallest),
        even(query.channels, slices, 1, most),
    )


def _step_time(shape: tuple[int, int], filters: int, vectors: int) -> float:
    """Whole tiles, and a narrower one for the vectors that are left."""
    whole, left = divmod(vectors, shape[1])
    return tile_time(shape, filters, whole * shape[1]) + (
        tile_time((shape[0], left), filters, left) if left else 0
    )


@k.inline
def _convolve(blocks: Blocks, out: Sink, x: Source, w: Source) -> None:
    query, box = blocks.query, blocks.box
    taps, dtype = query.taps, dtypes.widened(query.dtype)
    lanes, apart, slices = box.lanes, box.planes * box.plane, pieces(query.channels, blocks.channels)
    tallest, deepest, widest = (
        extents.bounds(n)[1] for n in (blocks.filters, blocks.channels, box.vectors())
    )
    narrow, direct = widest % blocks.vectors, w.dtype == dtype and w.address((0, 0, 0)) is not None
    rows_ahead = -(-blocks.rows // max(1, estimate(box.vectors()) // blocks.vectors))

    slab = k.shared(deepest * apart + (blocks.vectors + 1) * lanes, dtype)
    sums = k.shared(
        (blocks.rows if k.index(slices) == 1 else tallest, (widest + blocks.vectors | 1) * lanes), dtype
    )
    strip = k.shared((blocks.rows, 0 if direct else deepest * taps + lanes), dtype)

    group, *numbers, cut = k.blocks(query.groups, *box.counts, ceil_div(query.filters, blocks.filters))
    (corner, sizes), (top, filters) = box.placed(numbers), piece(cut, blocks.filters, query.filters)
    vectors, first_out = k.lift(box.vectors(sizes)), group * k.lift(query.filters) + top
    for number in range(slices):
        first, channels = piece(number, blocks.channels, query.channels)
        for c in range(channels):
            channel = group * k.lift(query.channels) + first + c
            slabs.fill(box, slab, c * apart, corner, lambda image, *place: x[image, channel, *place], 0)

        for row in range(0, filters, blocks.rows):
            count, held = min(blocks.rows, filters - row), 0 if k.index(slices) == 1 else row

            def weight(i: Scalar, step: Scalar) -> k.Value:
                """Rows past the edge repeat the last one, and are not stored."""
                return w[group, top + row + min(i, count - 1), first * taps + step]

            for i in range(0 if direct else blocks.rows):
                for step in k.vectorized(channels * taps, lanes):
                    strip[i, step] = weight(i, step)

            def look_ahead(panel: Scalar, turn: Scalar) -> None:
                """Asks for a few cache lines of the next filters, and of this tile's destination."""
                for i in k.unrolled(rows_ahead):
                    w.prefetch(
                        (group, top + row + blocks.rows + panel * rows_ahead + i, first * taps + turn * lanes)
                    )
                for i in k.unrolled(blocks.rows):
                    j = (panel * blocks.vectors + min(turn, blocks.vectors - 1)) * lanes
                    out.prefetch((corner[0], first_out + row + i, box.position(corner) + j))

            def multiply(panel: Scalar, across: int) -> None:
                tile, left = Tile(blocks.rows, across, lanes, dtype), panel * blocks.vectors * lanes

                def add(c: Scalar, tap: Scalar) -> None:
                    tile.add(
                        lambda i: weight(i, c * taps + tap) if direct else strip[i, c * taps + tap],
                        lambda j: slab.vector(c * apart + box.offset(tap) + left + j, lanes),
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

            whole = (vectors + blocks.vectors - 1 - narrow) // blocks.vectors
            for panel in range(whole):
                multiply(panel, blocks.vectors)
            if narrow and vectors > whole * blocks.vectors:
                multiply(whole, narrow)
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
    slabs.fill(
        box, slab, 0, corner, lambda image, *place: x[image, channel, *place], identity(combine, dtype)
    )
    for left in range(0, k.lift(box.vectors(sizes)) * box.lanes, wide):
        total = k.pack([k.convert(identity(combine, dtype), dtype)] * wide)
        for tap in _taps(windows):
            total = k.apply(combine, total, slab.vector(box.offset(tap) + left, wide))
        totals[left] = total / math.prod(window.size for window in windows) if combine == "add" else total
    for image, position, j in slabs.results(box, corner, sizes):
        out[image, channel, position] = totals[j]
