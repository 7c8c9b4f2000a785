"""Attention on a CPU, forward and backward, as small products in a core's own cache.

A *panel* of queries lies across the lanes of a few registers, and the scores have a row for each key. So the
softmax never looks across lanes, and keys need no transposing. Keys and values are copied a tile at a time,
which deals with layouts, half types and prologues, and each tile then serves several panels. A tile
that a bool mask hides is skipped, unless it is the first, which starts the sums.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.base.extents import ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.schedules import BLOCK_WORK
from accy.library import pieces
from accy.library.attention import softmax
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.attention.softmax import Operands, Rows, Sight
from accy.library.family import Sink
from accy.library.matmul import cpu_tiles

# The rows of every register tile divide this, so that none reaches from one tile of keys into the next.
_UNIT = 48

# A panel wastes half its width of keys at the causal edge, so it is narrower for lengths up to this.
_SHORT = 256

# What a panel costs besides its registers, in registers of width.
_PANEL_OVERHEAD = 0.25


@dataclass(frozen=True)
class Panels:
    vectors: int
    """A panel is this many registers wide."""
    keys: int
    """In a tile."""
    held: int = field(repr=False)
    """The panels that a block holds while the keys go by; in the backward pass, the tiles of keys."""
    parts: int = field(repr=False)
    """The keys are split among this many blocks."""

    def reads(self, query: Attention) -> tuple[float, ...]:
        """How often each element of `q`, `k` and `v` is read, roughly."""
        if isinstance(query, AttentionGradient):
            return estimate(ceil_div(query.keys, self.held * self.keys)), 1, 1
        blocks = estimate(ceil_div(query.group * query.queries, 16 * self.vectors * self.held))
        return self.parts, blocks, blocks


def even_parts(items: int, blocks: int) -> int:
    """Into how many parts to cut each of some items, so that `blocks` cores get about equal shares."""
    return min(blocks // math.gcd(blocks, items), ceil_div(4 * blocks, items))


def schedules(query: Attention, target: Target) -> Iterator[Panels]:
    items, rows = estimate(query.batch * query.key_heads), estimate(query.group * query.queries)
    keys, dims = estimate(query.keys), estimate(query.dim + query.value_dim)
    lanes = target.lanes(query.per_query.dtype.itemsize)
    room = target.shared_bytes // (4 * dims * query.per_query.dtype.itemsize)  # For so many rows of a block.
    blocks = min(target.cores, max(1, items * rows * keys * dims // (2 * BLOCK_WORK)))
    widest = 4 if target.vector_registers > 16 and not (query.causal and keys <= _SHORT) else 2
    widths = [n for n in (4, 2, 1) if n <= widest]
    widths.sort(key=lambda n: ceil_div(rows, n * lanes) * (n + _PANEL_OVERHEAD))
    for vectors, tile in itertools.product(widths, (2 * _UNIT, 4 * _UNIT)):
        panels, tiles = ceil_div(rows, vectors * lanes), ceil_div(keys, tile)
        if isinstance(query, AttentionGradient):
            parts = min(tiles, even_parts(items, blocks))
            held = min(room // tile, tiles if parts == 1 else ceil_div(tiles, 2 * parts))
        else:
            parts = min(tiles, max(1, blocks // (items * panels)))
            held = min(room // (vectors * lanes), panels, items * panels // (4 * blocks))
        yield Panels(vectors, tile, max(1, held), parts)


def _shape(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    registers = k.target().vector_registers
    shapes = cpu_tiles.tile_shapes(registers) + [(4, 4), (4, 5), (8, 1)] * (registers > 16)
    vectors = ceil_div(columns, lanes)
    return cpu_tiles.best_shape(rows, vectors, [shape for shape in shapes if shape[1] <= vectors])


@dataclass(frozen=True)
class Matrix:
    """Scratch space that register tiles of one `shape` cover. It has room for the last ones to overrun."""

    cells: k.Buffer
    columns: int
    shape: tuple[int, int]

    @classmethod
    def stack(
        cls, count: int, rows: int, columns: int, x: Operands, usual: int = 0
    ) -> Callable[[Scalar], "Matrix"]:
        """Makes so many, and gives them by number. Its tiles suit `usual` rows, if not all are used."""
        lanes = k.target().lanes(x.dtype.itemsize)
        tall, wide = shape = _shape(usual or rows, columns, lanes)
        padded: Any = (
            ceil_div(rows, max(tall, lanes)) * max(tall, lanes) + tall,
            ceil_div(columns, wide * lanes) * wide * lanes,
        )
        room = k.shared((count, *padded), x.dtype)
        return lambda n: cls(k.Buffer(room.memory, padded, room.address((n, 0, 0)).offset), columns, shape)

    @classmethod
    def make(cls, rows: int, columns: int, x: Operands, usual: int = 0) -> "Matrix":
        return cls.stack(1, rows, columns, x, usual)(0)

    @property
    def lanes(self) -> int:
        return k.target().lanes(self.cells.dtype.itemsize)

    def __getitem__(self, at: Any) -> k.Value:
        return self.cells[at]

    def __setitem__(self, at: Any, value: Scalar) -> None:
        self.cells[at] = value

    def below(self, row: Scalar) -> "Matrix":
        cells = k.Buffer(self.cells.memory, self.cells.extents, self.cells.address((row, 0)).offset)
        return Matrix(cells, self.columns, self.shape)

    def vector(self, row: Scalar, column: Scalar) -> k.Value:
        return self.cells.vector((row, column), self.lanes)

    @k.loop
    def places(self, rows: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
        width = self.lanes * (2 if self.columns % (2 * self.lanes) == 0 else 1)
        return ((i, j) for i in k.serial(rows) for j in k.vectorized(self.columns, width))

    def fill(self, rows: Scalar, element: Callable[[Scalar, Scalar], Scalar]) -> None:
        for i, j in self.places(rows):
            self[i, j] = element(i, j)

    def fill_transposing(
        self, rows: Scalar, columns: Scalar, element: Callable[[Scalar, Scalar], Scalar]
    ) -> None:
        """The same, for elements whose neighbours lie down the columns. The last column is repeated."""
        panel = self.cells.reshape(1, *self.cells.extents)
        cpu_tiles.pack_transposing(panel, self.columns, element, rows, columns, self.lanes)

    def multiply(self, rows: Scalar, depth: Scalar, left: Any, right: Any, adds: Scalar = False) -> None:
        """Sets some `rows` to, or `adds` to them, the sum of `left(i, step) * right(step, j)`."""
        tall, wide = self.shape
        for column in k.serial(0, self.columns, wide * self.lanes):
            for row in k.serial(0, rows, tall):
                tile = cpu_tiles.Tile(tall, wide, self.lanes, self.cells.dtype)
                tile.load(self.cells, row, column, adds)
                for step in k.serial(depth):
                    tile.add(lambda i: left(row + i, step), lambda j: right(step, column + j))
                tile.store(self.cells, row, column)


class _Scores:
    """The scores of a tile of keys, one in each row, for a panel of queries."""

    def __init__(self, panels: Panels, x: Operands, rows: Rows, sight: Sight) -> None:
        self.x, self.rows, self.sight = x, rows, sight
        self.width = panels.vectors * k.target().lanes(x.dtype.itemsize)
        self.usual = (
            max(self.width, 16) if x.query.causal and estimate(x.query.keys) <= _SHORT else panels.keys
        )
        self.table, self.mask = (Matrix.make(panels.keys, self.width, x, self.usual) for _ in range(2))

    def height(self, top: Scalar) -> Scalar:
        """How many queries the panel that starts at `top` has."""
        return k.minimum(self.width, self.rows.count - top)

    def seen(self, top: Scalar) -> Scalar:
        return self.sight.stop(self.rows.position(top + self.height(top) - 1))

    @k.inline
    def survey(self, first: Scalar, count: Scalar, top: Scalar) -> tuple[Scalar, Scalar]:
        """Whether the mask may let some of a tile's scores through, and whether it may change some."""
        x, query, lanes = self.x, self.x.query, k.target().vector_bytes
        if query.mask_dtype != dtypes.bool_ or query.hidden != -math.inf or query.strict:
            return True, x.mask is not None
        shown, height = k.convert(0, dtypes.int64), self.height(top)
        for i in range(height):
            for j, present in pieces.vectors(count, lanes):

                def flag(lane: Scalar) -> k.Value:
                    return x.mask[self.rows.at(top + i, first + j + lane)]

                shown += pieces.how_many(k.vector_of(flag, dtypes.bool_, lanes, present, False))
        return shown > 0, shown < height * count

    @k.inline
    def compute(
        self, keys: Matrix, queries: Matrix, first: Scalar, count: Scalar, top: Scalar, masks: Scalar
    ) -> None:
        x, rows, table = self.x, self.rows, self.table
        table.multiply(count, x.dim, lambda j, d: keys[j, d], queries.vector)
        if masks:
            self.mask.fill_transposing(
                count, self.height(top), lambda j, i: x.mask[rows.at(top + i, first + j)]
            )
            table.fill(count, lambda j, i: x.masked(table[j, i], self.mask[j, i]))
        if x.query.causal:
            for j in range(max(self.sight.stop(rows.position(top)) - first, 0), count):
                blind = k.assume(self.sight.first(first + j) * rows.group - top, 0, self.width)
                for i in k.lanes(self.width):
                    table[j, i] = k.where(i < blind, -math.inf, table[j, i])


@k.inline
def forward(panels: Panels, x: Operands, out: Sink, tops: Sink, totals: Sink) -> None:
    query, width = x.query, panels.vectors * k.target().lanes(x.dtype.itemsize)
    blocks = k.lift(ceil_div(query.group * query.queries, panels.held * width))
    item, key_head, number, part = k.blocks(query.batch, query.key_heads, blocks, panels.parts)
    rows, sight = Rows(query, item, key_head), Sight(x, item)
    scores = _Scores(panels, x, rows, sight)
    queries = Matrix.stack(panels.held, x.dim, width, x)
    sums = Matrix.stack(panels.held, width, x.value_dim, x)
    keys = Matrix.make(panels.keys + 16, x.dim, x)
    values = Matrix.make(panels.keys, x.value_dim, x, width)
    top, total, shrink = (k.shared((panels.held, width), x.dtype) for _ in k.unrolled(3))

    corner = (blocks - 1 - number) * panels.held * width  # The last queries have most to do, so go first.
    held = min(panels.held, (rows.count - corner + width - 1) // width)
    for panel in range(held):
        row = corner + panel * width
        queries(panel).fill_transposing(
            x.dim, scores.height(row), lambda d, i: x.q[rows.at(row + i, d)].astype(x.dtype) * x.scale
        )
        for i in k.lanes(width):
            top[panel, i], total[panel, i] = -math.inf, 0

    start, stop = softmax.share(part, panels.parts, scores.seen(corner + (held - 1) * width), _UNIT)
    for first in range(start, stop, panels.keys):
        length = min(panels.keys, stop - first)
        keys.fill(length, lambda j, d: x.k[rows.key(first + j, d)])
        values.fill(length, lambda j, d: x.v[rows.key(first + j, d)])
        for panel in range(held):
            row, table, own = corner + panel * width, scores.table, sums(panel)
            count = k.assume(max(min(length, scores.seen(row) - first), 0), 0, panels.keys)
            shows, masks = scores.survey(first, count, row)
            if count > 0 and (shows or first == start):
                scores.compute(keys, queries(panel), first, count, row, masks)
                for i in k.lanes(width):
                    greatest, added = k.convert(-math.inf, x.dtype), k.convert(0, x.dtype)
                    for j in range(count):
                        greatest = softmax.greater(table[j, i], greatest)
                    top[panel, i], shrink[panel, i] = softmax.raised(top[panel, i], greatest, k.exp)
                    shift = softmax.shift(top[panel, i])
                    for j in range(count):
                        table[j, i] = weight = k.exp(table[j, i] - shift)
                        added += weight
                    total[panel, i] = k.fma(total[panel, i], shrink[panel, i], added)
                if first > start:
                    own.fill(scores.height(row), lambda i, d: own[i, d] * shrink[panel, i])
                own.multiply(
                    scores.height(row), count, lambda i, j: table[j, i], values.vector, first > start
                )

    before = part * k.lift(query.batch)
    for panel in range(held):
        row, own = corner + panel * width, sums(panel)
        if min(stop, scores.seen(row)) <= start:
            own.fill(width, lambda i, d: 0)
        for i in k.lanes(width):
            shrink[panel, i] = softmax.reciprocal(total[panel, i], query.strict)
        for i, d in own.places(scores.height(row)):
            out[rows.at(row + i, d, before=before)] = own[i, d] * shrink[panel, i]
        for i in range(scores.height(row)):
            at = rows.at(row + i, before=before)
            tops[at], totals[at] = top[panel, i], total[panel, i]


@k.inline
def backward(panels: Panels, x: Operands, of_k: Sink, of_v: Sink, of_q: k.Buffer) -> None:
    """A block holds a chunk of keys and their cotangents while all the queries go by, then its next chunk.

    It adds up the queries' cotangents in a copy of its own, so no two blocks write one element.
    """
    query, chunk = x.query, panels.held * panels.keys
    turns = k.lift(ceil_div(query.keys, chunk * panels.parts))
    item, key_head, part = k.blocks(query.batch, query.key_heads, panels.parts)
    rows, sight = Rows(query, item, key_head), Sight(x, item)
    scores = _Scores(panels, x, rows, sight)
    width = scores.width
    weights = scores.table
    slopes = Matrix.make(panels.keys, scores.width, x, scores.usual)
    keys, key_sums, values, value_sums = (
        Matrix.make(chunk, dim, x, scores.usual) for dim in [x.dim] * 2 + [x.value_dim] * 2
    )
    queries, cotangents = (Matrix.make(width, dim, x, scores.usual) for dim in (x.dim, x.value_dim))
    query_lanes, cotangent_lanes = (Matrix.make(dim, width, x) for dim in (x.dim, x.value_dim))
    query_sums = Matrix.make(width, x.dim, x)
    shift, total, mean = (k.shared(width, x.dtype) for _ in k.unrolled(3))

    def take_panel(row: Scalar, height: Scalar) -> None:
        queries.fill(height, lambda i, d: x.q[rows.at(row + i, d)].astype(x.dtype) * x.scale)
        cotangents.fill(height, lambda i, d: x.cotangent[rows.at(row + i, d)])
        query_lanes.fill_transposing(x.dim, height, lambda d, i: queries[i, d])
        cotangent_lanes.fill_transposing(x.value_dim, height, lambda d, i: cotangents[i, d])
        for i in k.lanes(width, height):
            at = rows.at(row + i)
            shift[i], total[i], mean[i] = softmax.shift(x.tops[at]), x.totals[at], x.means[at]

    def add_tile(base: Scalar, first: Scalar, count: Scalar, row: Scalar, masks: Scalar) -> None:
        own_keys, own_values, height = keys.below(first), values.below(first), scores.height(row)
        scores.compute(own_keys, query_lanes, base + first, count, row, masks)
        slopes.multiply(count, x.value_dim, lambda j, d: own_values[j, d], cotangent_lanes.vector)
        for i in k.lanes(width):
            own_shift, own_mean, factor = shift[i], mean[i], softmax.reciprocal(total[i], query.strict)
            for j in range(count):
                weights[j, i] = weight = k.exp(weights[j, i] - own_shift) * factor
                slopes[j, i] = x.slope(weight, slopes[j, i], own_mean, lambda: scores.mask[j, i])
        for sums, table, factors in ((value_sums, weights, cotangents), (key_sums, slopes, queries)):
            table.below(count).fill(-count % sums.shape[0], lambda j, i: 0)
            sums.below(first).multiply(count, height, lambda j, i: table[j, i], factors.vector, True)
        query_sums.multiply(height, count, lambda i, j: slopes[j, i], own_keys.vector, first > 0)

    for turn in range(max(turns, 1)):
        base = softmax.turn_of(part, turn, panels.parts) * chunk
        length, visible = (max(min(chunk, stop - base), 0) for stop in (sight.keys, sight.limit))
        keys.fill(visible, lambda j, d: x.k[rows.key(base + j, d)])
        values.fill(visible, lambda j, d: x.v[rows.key(base + j, d)])
        for sums in (key_sums, value_sums):
            sums.fill(length, lambda j, d: 0)
        for row in range(0, rows.count, width):
            height, seen = scores.height(row), min(visible, scores.seen(row) - base)
            if seen > 0:
                take_panel(row, height)
                for first in range(0, seen, panels.keys):
                    count = k.assume(min(panels.keys, seen - first), 1, panels.keys)
                    shows, masks = scores.survey(base + first, count, row)
                    if shows or first == 0:
                        add_tile(base, first, count, row, masks)
            elif turn == 0:
                query_sums.fill(height, lambda i, d: 0)
            if seen > 0 or turn == 0:
                for i, d in query_sums.places(height):
                    at = rows.at(row + i, d, before=part * k.lift(query.batch))
                    of_q[at] = k.fma(query_sums[i, d], x.scale, of_q[at] if turn > 0 else 0)
        for sink, sums in ((of_k, key_sums), (of_v, value_sums)):
            for j, d in sums.places(length):
                sink[rows.key(base + j, d)] = sums[j, d]
