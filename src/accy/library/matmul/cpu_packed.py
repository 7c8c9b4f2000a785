"""A matrix product for CPUs: packed operands and a tile of sums in registers, after Goto and van de Geijn.

A block of the result belongs to one core, which walks k a *slice* at a time. It packs its part of `b` into
*panels* that stay in the second-level cache, and a *strip* of `a` that stays in the first. Strip times panel
is one register tile: every vector loaded from `b` meets several rows, so the FMA units never wait.
Packing is also where layouts, half types and prologues are dealt with, once for each element.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.schedules import power_of_two
from accy.library.family import Sink, Source
from accy.library.matmul import cpu_pairs
from accy.library.matmul.cpu_pairs import Watch
from accy.library.matmul.cpu_tiles import (
    MOST_AHEAD,
    is_row_major,
    pack_across,
    pack_transposing,
    pieces,
    stored,
)
from accy.library.pieces import vectors

# An `a` that is stored by columns is packed in bands of rows, a few steps of k at a time.
_BAND_ROWS, _STAGED_STEPS = 192, 8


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
    line: int
    """The `line_length` of its dtype."""
    paired: bool
    """Whether each step along k takes two elements in one word."""
    packed: Extent | None = None
    """If `b` comes as panels, how many columns they hold."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def largest(self) -> list[int]:
        """The most that the height, the width and the depth can be."""
        return [extents.bounds(length)[1] for length in (self.height, self.width, self.depth)]


@dataclass(frozen=True)
class _Slice:
    """`rows` by `length` elements of `a` from `(top, first)` on, and `length` by `columns` of `b`."""

    item: Scalar
    top: Scalar
    rows: Scalar
    left: Scalar
    columns: Scalar
    first: Scalar
    length: Scalar


@k.inline
def product(tiles: Tiles, out: Sink, a: Source, b: Source) -> None:
    dtype, lanes, ready = dtypes.widened(a.dtype), tiles.lanes, tiles.packed is not None
    if tiles.paired:
        a = cpu_pairs.Pairs(a, 2, cpu_pairs.at_once(k.target()))
        b = b if ready else cpu_pairs.Pairs(b, 1, a.unit)
    (batch, m, depth), n = a.extents, tiles.packed or b.extents[2]
    (height, width, deepest), slices = tiles.largest, pieces(depth, tiles.depth)
    matrices = tiles.paired and cpu_pairs.at_once(k.target()) > 1

    room = k.shared((0 if ready else width // tiles.columns, deepest, tiles.columns), dtypes.widened(a.dtype))
    # Rows are padded so that they do not fall into the same cache sets.
    sums = k.shared((tiles.rows if k.index(slices) == 1 else height, width + lanes), dtype)
    strip = _Strip(tiles, a) if matrices or is_row_major(a) else _Band(tiles, a)

    item, down, across = k.blocks(batch, ceil_div(m, tiles.height), ceil_div(n, tiles.width))
    (top, rows), (left, columns) = k.piece(down, tiles.height, m), k.piece(across, tiles.width, n)
    watch = Watch(lanes) if tiles.paired else None
    for number in range(slices):
        part = _Slice(item, top, rows, left, columns, *k.piece(number, tiles.depth, depth))
        panels, count = room, ceil_div(columns, tiles.columns)
        if ready:
            panels = stored(b, (item, left // tiles.columns, part.first, 0), 3)
        else:
            _pack_panels(panels, b, part, lanes)
        if watch:
            watch.search(panels, count, part.length * tiles.columns)

        for row in range(0, rows, tiles.rows):
            held = 0 if k.index(slices) == 1 else row
            strip.pack(part, row, watch)
            ahead = _Ahead(tiles, part, number, slices, row)

            def multiply(fma: Any) -> None:
                for panel in range(count):
                    tile = cpu_pairs.tile_for(fma, tiles.rows, tiles.vectors, lanes, dtype)
                    tile.load(sums, held, panel * tiles.columns, resumes=number > 0)
                    for start in range(0, part.length, tiles.line):
                        if isinstance(strip, _Strip):
                            ahead.of_strip(a, panel, start)
                        ahead.of_slice(b, panel, start)
                        ahead.of_results(out, sums, panel, start)
                        if isinstance(tile, cpu_pairs.MatrixTile):
                            ahead.of_panel(b, panel, start, lanes)
                            fma(strip.cells, (0, start), panels, (panel, start, 0))
                            continue
                        for step in range(start, start + min(tiles.line, part.length - start)):
                            ahead.of_panel(b, panel, step, 1)
                            tile.add(
                                lambda i: strip.element(row, i, step),
                                lambda j: panels.vector((panel, step, j), lanes),
                                fma,
                            )
                    tile.store(sums, held, panel * tiles.columns)

            cpu_pairs.with_fma(watch, multiply)
            if number == slices - 1:
                for i in range(min(tiles.rows, rows - row)):
                    for j in k.vectorized(columns, min(tiles.columns, 2 * lanes)):
                        out[item, top + row + i, left + j] = sums[held + i, j]


def _pack_panels(panels: k.Buffer, b: Source, part: _Slice, lanes: int) -> None:
    width = extents.bounds(panels.extents[2])[1]

    def place(step: Scalar, j: Scalar) -> tuple[Scalar, ...]:
        return part.item, part.first + step, part.left + j

    if is_row_major(b):
        pack_across(panels, width, lambda *at: b[place(*at)], part.length, part.columns)
    else:
        element, ahead = lambda *at: b[place(*at)], lambda *at: b.prefetch(place(*at))
        pack_transposing(panels, width, element, part.length, part.columns, lanes, ahead)


class _Strip:
    """The rows of `a` for one register tile. Those past the edge repeat the last one, and are not stored."""

    def __init__(self, tiles: Tiles, a: Source) -> None:
        self.a, self.tall, self.lanes, self.deepest = a, tiles.rows, tiles.lanes, tiles.largest[2]
        self.cells = k.shared((self.tall, self.deepest + self.lanes), dtypes.widened(a.dtype))

    @k.inline
    def pack(self, part: _Slice, row: Scalar, watch: Watch | None) -> None:
        count = min(self.tall, part.rows - row)

        def element(i: Scalar, step: Scalar) -> k.Value:
            return self.a[part.item, part.top + row + i, part.first + step]

        if not is_row_major(self.a):
            panel = self.cells.reshape(1, *self.cells.shape)
            pack_transposing(panel, self.deepest, element, count, part.length, self.lanes)
            if watch:
                watch.search(self.cells, self.tall, part.length)
            return
        for i in range(self.tall):
            source = min(i, count - 1)
            for first, used in vectors(part.length, self.lanes):
                run = k.vector_of(
                    lambda lane: element(source, first + lane), self.cells.dtype, self.lanes, used
                )
                self.cells[i, first] = run
                if watch:  # Reading back the end of a row would wait for its store.
                    watch.see(run)

    def element(self, row: Scalar, i: int, step: Scalar) -> k.Value:
        return self.cells[i, step]


class _Band:
    """For an `a` that is stored by columns: whole vectors are read, and dealt out to many narrow strips."""

    def __init__(self, tiles: Tiles, a: Source) -> None:
        self.a, self.tall, (height, _, deepest) = a, tiles.rows, tiles.largest
        self.height = min(height, _BAND_ROWS // self.tall * self.tall)
        shape = self.height // self.tall, deepest + 2, power_of_two(self.tall)
        self.cells = k.shared(shape, dtypes.widened(a.dtype))

    @k.inline
    def pack(self, part: _Slice, row: Scalar, watch: Watch | None) -> None:
        if row % self.height == 0:
            self._deal(part, part.top + row, min(self.height, part.rows - row))
        if watch:
            watch.search(self.cells, 1, part.length * self.cells.shape[2], row % self.height // self.tall)

    def element(self, row: Scalar, i: int, step: Scalar) -> k.Value:
        return self.cells[row % self.height // self.tall, step, i]

    @k.inline
    def _deal(self, part: _Slice, top: Scalar, rows: Scalar) -> None:
        tall, padded, dtype = self.tall, self.cells.shape[2], self.cells.dtype
        lanes = k.target().lanes(max(4, dtype.itemsize))
        staged = k.shared((_STAGED_STEPS, self.height + tall + padded), dtype)
        for start in range(0, part.length, _STAGED_STEPS):
            first, steps = part.first + start, min(_STAGED_STEPS, part.length - start)
            for step in range(steps):
                staged[step, rows] = k.filled(0, dtype, tall + padded)
                for i in range(0, rows, lanes):
                    self.a.prefetch((part.item, top + i, first + step + _STAGED_STEPS))
                for i in k.vectorized(rows, lanes):
                    staged[step, i] = self.a[part.item, top + i, first + step]
            for strip in range(ceil_div(rows, tall)):
                for step in range(steps):
                    self.cells[strip, start + step, 0] = staged.vector((step, strip * tall), padded)


@dataclass(frozen=True)
class _Ahead:
    """Prefetches what follows the strip at `row` of slice `number`, in equal shares for every few steps."""

    tiles: Tiles
    part: _Slice
    number: Scalar
    slices: Scalar
    row: Scalar

    def _lines(self, spread: Extent) -> int:
        """How many to ask for at a time, of something that one register tile in `spread` elements needs."""
        return ceil_div(self.tiles.rows * self.tiles.columns, estimate(spread))

    @property
    def _next_slice(self) -> tuple[Scalar, Scalar]:
        """Its corner in `b`. After the last slice comes the first of the block beside this one."""
        beside, below = divmod(self.number + 1, self.slices)
        return below * k.lift(self.tiles.depth), self.part.left + beside * k.lift(self.tiles.width)

    def of_strip(self, a: Source, panel: Scalar, step: Scalar) -> None:
        """All of it, however few the panels: rows that are left out stall the packing."""
        part, count = self.part, self._lines(self.tiles.width)
        for i in range(count):
            a.prefetch(
                (part.item, part.top + self.row + self.tiles.rows + panel * count + i, part.first + step)
            )

    def of_slice(self, b: Source, panel: Scalar, step: Scalar) -> None:
        """For a `b` that is yet to be packed, in the order in which it is stored."""
        tiles, (_, width, depth), (first, left) = self.tiles, self.tiles.largest, self._next_slice
        count = min(MOST_AHEAD if tiles.packed is None else 0, self._lines(tiles.height))
        tile = self.row // tiles.rows * ceil_div(self.part.columns, tiles.columns) + panel
        turn = tile * ceil_div(depth, tiles.line) + step // tiles.line
        for line in range(count):
            position = (turn * count + line) * tiles.line
            i, j = divmod(position, width) if is_row_major(b) else divmod(position, depth)[::-1]
            for _ in k.when(position < depth * width):
                b.prefetch((self.part.item, first + i, left + j))

    def of_panel(self, b: Source, panel: Scalar, step: Scalar, steps: int) -> None:
        """For a `b` that comes packed: the same panel of the next slice."""
        tiles, pace, (first, left) = self.tiles, self._lines(self.tiles.height), self._next_slice
        for j in range(0, 0 if tiles.packed is None else pace * steps, tiles.line):
            position = (self.row // tiles.rows * self.part.length + step) * pace + j
            b.prefetch((self.part.item, left // tiles.columns + panel, first, position))

    def of_results(self, out: Sink, sums: k.Buffer, panel: Scalar, step: Scalar) -> None:
        """Where this register tile will go, and the sums so far of the one below it."""
        tiles, part = self.tiles, self.part
        across = ceil_div(tiles.columns, tiles.line)
        count = min(tiles.rows * across, self._lines(tiles.depth))
        for line in range(count):
            i, within = divmod(step // tiles.line * count + line, across)
            j = panel * tiles.columns + within * tiles.line
            for _ in k.when(self.number == self.slices - 1):
                out.prefetch((part.item, part.top + self.row + i, part.left + j))
            if k.index(self.slices) != 1:
                sums.prefetch((self.row + tiles.rows + i, j))
