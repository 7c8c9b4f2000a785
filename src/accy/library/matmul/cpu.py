"""A matrix product for CPUs: packed operands and a tile of sums in registers, after Goto and van de Geijn.

A block of the result belongs to one core, which walks k a slice at a time. It packs its part of `b` into
panels that stay in the second-level cache, and a strip of `a` that stays in the first. Strip times panel
is one register tile: every vector loaded from `b` meets several rows, so the FMA units never wait.
Packing is also where layouts, half types and prologues are dealt with, once for each element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import cpu_pairs, cpu_skinny
from accy.library.matmul.cpu_tiles import (
    LAUNCH,
    MOST_AHEAD,
    best_shape,
    even,
    in_parallel,
    is_row_major,
    pack_across,
    pack_transposing,
    pieces,
    planned,
    stored,
    tile_shapes,
)
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

_SLICE_BYTES = 1280
"""Of one row of a strip. Longer slices save trips through the partial sums; shorter ones keep it in cache."""

_MOST_ROWS = 1056

# A constant `b` is worth a packed copy if it fills panels, and if packing would take 3% of a block's time.
_LEAST_SIDE, _PACKING_SHOWS = 64, 384

# With so few rows, `cpu_skinny` is as quick, and spreads better over many cores.
_STREAMED_ROWS = 8

# Its k is never split, so it is packed only where that seems at most this many times slower.
_UNSPLIT = 1.4

# In multiply-adds of one vector: packing one, which comes from beyond the core's cache, and adding an element
# of a part of a split product to the others.
_PACKING, _JOINING = 12, 8

# And what it costs for two cores to write to one row: each prefetches the other's cache lines away.
_SHARED_ROW = 600

# An `a` that is stored by columns is packed in bands of rows, a few steps of k at a time.
_BAND_ROWS, _STAGED_STEPS = 192, 8


@dataclass(frozen=True)
class Blocking:
    """What tuning may vary. The rest of the Tiles follows from this and the lengths."""

    registers: tuple[int, int] | None = None
    """The rows and vectors of the register tile; by default, those that waste the least."""
    slice_bytes: int = _SLICE_BYTES
    most_rows: int = _MOST_ROWS
    share: int = 2
    """A slice of `b` takes at most one part in so many of the core's cache."""


@dataclass(frozen=True)
class Tiles:
    rows: int
    vectors: int
    lanes: int
    """The register tile is `rows` by `vectors` registers of `lanes` each."""
    height: Extent
    width: Extent
    depth: Extent
    """A block is `height` by `width`, and takes `depth` of k at a time."""
    paired: bool
    """Whether each step along k takes two elements in one word."""
    packed: Extent | None = None
    """If `b` comes as panels, how many columns they hold."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tilings(query: BatchedProduct, target: Target) -> Iterator[Blocking]:
    yield Blocking()
    distinct = {_best_tiles(query, target, Blocking())[0]}
    for blocking in (
        *(Blocking(registers=shape) for shape in tile_shapes(target.vector_registers)),
        *(Blocking(slice_bytes=size) for size in (_SLICE_BYTES // 2, _SLICE_BYTES * 2)),
        Blocking(most_rows=_MOST_ROWS // 4),
    ):
        if (tiles := _best_tiles(query, target, blocking)[0]) not in distinct:
            distinct.add(tiles)
            yield blocking


def instance(query: BatchedProduct, target: Target, blocking: Blocking) -> Instance:
    tiles, _ = _best_tiles(query, target, blocking)
    reads = (estimate(ceil_div(query.n, tiles.width)), estimate(ceil_div(query.m, tiles.height)))
    return Instance("matmul", _product, tiles, (query.result,), reads)


def if_worth_packing(query: BatchedProduct, target: Target) -> Iterator[Blocking]:
    """For a `b` that is packed once. Its panels do not depend on `m`, so that all lengths share one copy."""
    m, tiles = estimate(query.m), _best_tiles(replace(query, m=_MOST_ROWS), target, Blocking())[0]
    is_plain = query.dtype == dtypes.widened(query.dtype) and not any(cpu_skinny.tilings(query, target))
    if (
        not (is_plain or tiles.paired)
        or m <= _STREAMED_ROWS
        or min(estimate(query.n), estimate(query.k)) < _LEAST_SIDE
    ):
        return
    usual, time = _best_tiles(query, target, Blocking())
    if estimate(usual.height) <= _PACKING_SHOWS and time < _UNSPLIT * _time(
        query, target, splits(query, target)
    ):
        rows = tiles.rows if cpu_pairs.has_matrices(query.dtype, target) else -(-m // -(-m // tiles.rows))
        yield Blocking((rows, tiles.vectors), share=4)  # The next slice is fetched into the cache too.


def prepacked(query: BatchedProduct, blocking: Blocking, target: Target, a: Node, b: Node) -> list[Node]:
    plain = instance(query, target, blocking)
    tiles = replace(plain.schedule, packed=query.n)
    b = cpu_pairs.paired(b, 1, cpu_pairs.at_once(target)) if tiles.paired else b
    count = ceil_div(query.n, tiles.columns)
    b = build.reshape(build.pad_axis(b, 2, 0, count * tiles.columns), (*b.shape[:2], count, tiles.columns))
    panels = p.materialize(build.transpose(b, (0, 2, 1, 3)))
    return build.results(
        p.custom_call(a, panels, instance=replace(plain, schedule=tiles, reads=(plain.reads[0], math.inf)))
    )


def splits(query: BatchedProduct, target: Target) -> int:
    most = min(target.cores, estimate(query.k) // _LEAST_SIDE)
    return min((2**n for n in range(max(1, most.bit_length()))), key=functools.partial(_time, query, target))


def _time(query: BatchedProduct, target: Target, parts: int) -> float:
    part = replace(query, batch=query.batch * parts, k=query.k // parts)
    joining = LAUNCH + _JOINING * estimate(part.result.size) / target.cores if parts > 1 else 0
    return _best_tiles(part, target, Blocking())[1] + joining


@functools.lru_cache(maxsize=256)
def _best_tiles(query: BatchedProduct, target: Target, blocking: Blocking) -> tuple[Tiles, float]:
    """The tiles with which the slowest core is done soonest, and how long that takes."""
    itemsize = dtypes.widened(query.dtype).itemsize
    matrices = cpu_pairs.has_matrices(query.dtype, target)
    paired = cpu_pairs.applies(query.dtype, target)
    steps = cpu_pairs.words(query.k, target) if paired else query.k
    batch, m, n, depth = max(1, estimate(query.batch)), planned(query.m), planned(query.n), estimate(steps)
    lanes = min(target.lanes(max(itemsize, 4)), max(2, 1 << (extents.bounds(query.n)[1] - 1).bit_length()))
    lanes = target.lanes(4) if paired else lanes
    shapes = [blocking.registers] if blocking.registers else tile_shapes(target.vector_registers)
    rows, vectors = cpu_pairs.MATRIX_SHAPE if matrices else best_shape(query.m, -(-n // lanes), shapes)
    speed = cpu_pairs.MATRIX_SPEED if matrices else 1
    columns, deepest = vectors * lanes, blocking.slice_bytes // max(itemsize, 4)
    slice_ = even(steps, 1, lanes, deepest)
    tallest = blocking.most_rows // rows * rows
    in_the_cache = target.shared_bytes // blocking.share // (extents.bounds(slice_)[1] * itemsize)
    widest = min(1024, in_the_cache) // columns * columns

    def time(cuts: tuple[int, int]) -> float:
        height = estimate(even(m, cuts[0], rows, tallest))
        width = estimate(even(n, cuts[1], columns, widest))
        blocks = batch * -(-m // height) * -(-n // width)
        each = depth * (height * width / speed + _PACKING * (height + width)) / lanes
        each += _SHARED_ROW * height if width < n and batch * -(-m // height) % target.cores else 0
        return in_parallel(blocks, each, target)

    def likely_cuts() -> Iterator[tuple[int, int]]:
        """For each number of cuts down, those across with which the blocks just fill some waves of cores."""
        fewest_down, fewest_across = -(-m // tallest), -(-n // widest)
        for down in range(fewest_down, min(fewest_down + target.cores, -(-m // rows)) + 1):
            waves = -(-batch * down * fewest_across // target.cores)
            yield down, fewest_across
            yield from ((down, (waves + more) * target.cores // (batch * down)) for more in range(3))

    down, across = min(likely_cuts(), key=time)
    height, width = even(query.m, down, rows, tallest), even(query.n, across, columns, widest)
    return Tiles(rows, vectors, lanes, height, width, slice_, paired), time((down, across))


@k.inline
def _product(tiles: Tiles, out: Sink, a: Source, b: Source) -> None:
    dtype, lanes, ready = dtypes.widened(a.dtype), tiles.lanes, tiles.packed is not None
    if tiles.paired:
        a = cpu_pairs.Pairs(a, 2, cpu_pairs.at_once(k.target()))
        b = b if ready else cpu_pairs.Pairs(b, 1, a.unit)
    (batch, m, depth), n, packed = a.extents, tiles.packed or b.extents[2], dtypes.widened(a.dtype)
    height, width, deepest = (extents.bounds(x)[1] for x in (tiles.height, tiles.width, tiles.depth))
    matrices = tiles.paired and cpu_pairs.at_once(k.target()) > 1
    slices, by_rows = pieces(depth, tiles.depth), matrices or is_row_major(a)
    band = min(height, _BAND_ROWS // tiles.rows * tiles.rows)
    rows_ahead = min(MOST_AHEAD, -(-tiles.rows * tiles.columns // estimate(tiles.width)))
    next_ahead = min(0 if ready else MOST_AHEAD, -(-tiles.rows * tiles.columns // estimate(tiles.height)))
    pace = -(-tiles.rows * tiles.columns // estimate(tiles.height))
    lines_ahead = min(tiles.rows * tiles.vectors, -(-tiles.rows * tiles.columns // estimate(tiles.depth)))

    # Rows are padded so that they do not fall into the same cache sets.
    room = k.shared((0 if ready else width // tiles.columns, deepest, tiles.columns), packed)
    sums = k.shared((tiles.rows if k.index(slices) == 1 else height, width + lanes), dtype)
    if by_rows:
        strip = k.shared((tiles.rows, deepest + lanes), packed)
    else:
        strips = k.shared((band // tiles.rows, deepest + 2, 1 << (tiles.rows - 1).bit_length()), packed)

    item, down, across = k.blocks(batch, ceil_div(m, tiles.height), ceil_div(n, tiles.width))
    (top, rows), (left, columns) = k.piece(down, tiles.height, m), k.piece(across, tiles.width, n)
    watch = cpu_pairs.Watch(lanes) if tiles.paired else None
    for number in range(slices):
        first, length = k.piece(number, tiles.depth, depth)
        beside, below = divmod(number + 1, slices)
        following = item, below * k.lift(tiles.depth), left + beside * k.lift(tiles.width)
        count_across = (columns - 1) // tiles.columns + 1
        from_b = lambda step, j: b[item, first + step, left + j]  # noqa: E731
        panels = room
        if ready:
            panels = stored(b, (item, left // tiles.columns, first, 0), 3)
        elif is_row_major(b):
            pack_across(panels, tiles.columns, from_b, length, columns)
        else:
            ahead = lambda step, j: b.prefetch((item, first + step, left + j))  # noqa: E731
            pack_transposing(panels, tiles.columns, from_b, length, columns, lanes, ahead)
        if watch:
            watch.search(panels, count_across, length * tiles.columns)

        for row in range(0, rows, tiles.rows):
            count, held = min(tiles.rows, rows - row), 0 if k.index(slices) == 1 else row
            if by_rows and not is_row_major(a):
                from_a = lambda i, step: a[item, top + row + i, first + step]  # noqa: E731
                pack_transposing(strip.reshape(1, *strip.shape), deepest, from_a, count, length, lanes)
            elif by_rows:
                for i in range(tiles.rows):  # Rows past the edge repeat the last one, and are not stored.
                    for step in k.vectorized(length, lanes):
                        strip[i, step] = a[item, top + row + min(i, count - 1), first + step]
            elif row % band == 0:
                _pack_strips(strips, tiles.rows, a, (item, top + row, first), min(band, rows - row), length)
            if watch and by_rows:
                watch.search(strip, tiles.rows, length)
            elif watch:
                watch.search(strips, 1, length * strips.shape[2], row % band // tiles.rows)

            def look_ahead(panel: Scalar, step: Scalar) -> None:
                """Asks for a few cache lines of the next strip, the next panels and the destination."""
                for i in k.unrolled(rows_ahead if by_rows else 0):
                    a.prefetch((item, top + row + tiles.rows + panel * rows_ahead + i, first + step))
                turn = (row // tiles.rows * count_across + panel) * (deepest // lanes) + step // lanes
                for line in k.unrolled(next_ahead):
                    _prefetch_slice(b, following, (deepest, width), (turn * next_ahead + line) * lanes)
                for line in k.unrolled(lines_ahead):
                    i, vector = divmod(step // lanes * lines_ahead + line, tiles.vectors)
                    j = panel * tiles.columns + vector * lanes
                    if number == slices - 1:
                        out.prefetch((item, top + row + i, left + j))
                    if k.index(slices) != 1:
                        sums.prefetch((held + tiles.rows + i, j))

            def fetch_next(panel: Scalar, step: Scalar, steps: int) -> None:
                """Each step of each strip asks for an equal share of the same panel of the next slice."""
                for j in k.unrolled(0, pace * steps if ready else 0, lanes):
                    share = (row // tiles.rows * length + step) * pace + j
                    b.prefetch((item, following[2] // tiles.columns + panel, following[1], share))

            def multiply(fma: Any) -> None:
                for panel in range(count_across):
                    tile = cpu_pairs.tile_for(fma, tiles.rows, tiles.vectors, lanes, dtype)
                    tile.load(sums, held, panel * tiles.columns, resumes=number > 0)
                    for start in range(0, length, lanes):
                        look_ahead(panel, start)
                        if isinstance(tile, cpu_pairs.MatrixTile):
                            fetch_next(panel, start, lanes)
                            fma(strip, (0, start), panels, (panel, start, 0))
                            continue
                        for step in range(start, start + min(lanes, length - start)):
                            fetch_next(panel, step, 1)
                            tile.add(
                                lambda i: (
                                    strip[i, step] if by_rows else strips[row % band // tiles.rows, step, i]
                                ),
                                lambda j: panels.vector((panel, step, j), lanes),
                                fma,
                            )
                    tile.store(sums, held, panel * tiles.columns)

            cpu_pairs.with_fma(watch, multiply)
            if number == slices - 1:
                for i in range(count):
                    for j in k.vectorized(columns, min(tiles.columns, 2 * lanes)):
                        out[item, top + row + i, left + j] = sums[held + i, j]


@k.inline
def _prefetch_slice(b: Source, corner: Any, shape: tuple[int, int], number: Scalar) -> None:
    """Asks for an element by its `number` in the order in which they are stored, if there are so many."""
    step, j = divmod(number, shape[1]) if is_row_major(b) else divmod(number, shape[0])[::-1]
    if number < shape[0] * shape[1]:
        b.prefetch((corner[0], corner[1] + step, corner[2] + j))


@k.inline
def _pack_strips(strips: k.Buffer, tall: int, a: Source, corner: Any, rows: Scalar, length: Scalar) -> None:
    """Reads whole vectors down the columns of `a`, and then deals them out to the narrow strips."""
    (count, _, padded), (item, top, first) = strips.shape, corner
    lanes = k.target().lanes(max(4, strips.dtype.itemsize))
    staged = k.shared((_STAGED_STEPS, (count + 1) * tall + padded), strips.dtype)
    for start in range(0, length, _STAGED_STEPS):
        steps = min(_STAGED_STEPS, length - start)
        for step in range(steps):
            staged[step, rows] = k.pack([k.convert(0, strips.dtype)] * (tall + padded))
            for i in range(0, rows, lanes):
                a.prefetch((item, top + i, first + start + step + _STAGED_STEPS))
            for i in k.vectorized(rows, lanes):
                staged[step, i] = a[item, top + i, first + start + step]
        for strip in range((rows + tall - 1) // tall):
            for step in range(steps):
                strips[strip, start + step, 0] = staged.vector((step, strip * tall), padded)
