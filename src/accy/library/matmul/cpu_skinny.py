"""A product on a CPU of a few rows with a large matrix, which sets the time by being read from memory.

The large operand is never packed. It goes from memory to the registers in the order in which it is stored,
once, with the next lines asked for ahead, and meets all of the few rows while it is in the nearest cache.
A product with few columns is the same problem, transposed.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, Shape, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import CACHE_LINE, Target
from accy.kernel.ir import Address
from accy.kernel.schedules import even
from accy.kernel.transposing import lane_sums
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import cpu_pairs, cpu_tiles
from accy.library.matmul.cpu_tiles import Tile, best_shape, evened, pieces, tile_shapes
from accy.library.matmul.query import BatchedProduct

# Packing pays once an element meets more rows than this, for an operand in memory and for one in the cache.
# It pays sooner where it brings a faster instruction, or needs only a strip at a time.
_MOST_ROWS, _MOST_CACHED_ROWS = 128, 32
_MOST_PAIRED_ROWS, _MOST_COLUMNS = 16, 24

# And where k is less than this many times the few rows, since writing the result then sets the time.
_LEAST_DEPTH = 12

# Multiply-adds for each core that is worth starting, with an element from memory counted as this many.
_CORE_WORK, _FETCH = 2**18, 8

# Narrower strips of a matrix that is stored by rows do not stream well, so k is split instead.
_LEAST_STRIP_BYTES, _LEAST_PART = 2048, 256

# With more rows than one register tile has, pieces this long are read again from the nearest cache.
_ONE_TILE, _REREAD_BYTES = 4, 3072

# The most columns or steps along k that a block takes at a time, and how far ahead it asks for `b`.
_LONGEST, _PANELS_AHEAD = 8192, 2


@dataclass(frozen=True)
class Streaming:
    streams: int
    """The rows of the large operand that are read side by side."""


@dataclass(frozen=True)
class Strips:
    flipped: bool
    """Whether it is the columns that are few."""
    streams: int
    width: Extent
    depth: Extent
    """A block makes `width` columns of the result, and packs `depth` of the few rows at a time."""


def _lengths(query: BatchedProduct) -> tuple[Extent, Extent]:
    """The few and the many."""
    return (query.n, query.m) if _is_flipped(query) else (query.m, query.n)


def _is_flipped(query: BatchedProduct) -> bool:
    return extents.bounds(query.n)[1] < extents.bounds(query.m)[1]


def streams_better(query: BatchedProduct, target: Target) -> bool:
    """Whether it is a vector times the columns of a large matrix, which a reduction would read in strips."""
    by_rows = not query.transposed[1] if query.m == 1 else query.n == 1 and query.transposed[0]
    many = estimate(_lengths(query)[1])
    large = many * query.dtype.itemsize >= _LEAST_STRIP_BYTES and estimate(query.k) >= _LEAST_PART
    return not target.gpu and by_rows and large and any(tilings(query, target))


def tilings(query: BatchedProduct, target: Target) -> Iterator[Streaming]:
    few, many = _lengths(query)
    cached = estimate(many * query.k) * query.dtype.itemsize <= target.cores * target.shared_bytes
    most = _MOST_CACHED_ROWS if cached else _MOST_ROWS
    if cpu_pairs.applies(query.dtype, target):
        most = _MOST_PAIRED_ROWS // 2 if cached else _MOST_PAIRED_ROWS
    most = min(most, _MOST_COLUMNS) if _is_flipped(query) else most
    if query.dtype not in dtypes.FLOATS or not extents.at_most(few, _MOST_ROWS) or estimate(few) > most:
        return
    if estimate(query.k) >= _LEAST_DEPTH * min(estimate(few), _MOST_CACHED_ROWS):
        yield from map(Streaming, (8, 16, 32) if estimate(few) <= _ONE_TILE else (32, 16, 64))


def _busy(query: BatchedProduct, target: Target) -> int:
    """How many blocks each matrix of the batch should be, to share the work evenly among the cores."""
    batch, few, many, depth = map(estimate, (query.batch, *_lengths(query), query.k))
    cores = max(1, min(target.cores, batch * (few + _FETCH) * many * depth // _CORE_WORK))
    return cores // math.gcd(cores, batch) if batch < 4 * cores else 1


def splits(query: BatchedProduct, target: Target) -> int:
    strips = max(1, estimate(_lengths(query)[1]) * query.dtype.itemsize // _LEAST_STRIP_BYTES)
    return max(1, min(_busy(query, target) // strips, estimate(query.k) // _LEAST_PART))


def instance(query: BatchedProduct, target: Target, streaming: Streaming) -> Instance:
    (few, many), itemsize = _lengths(query), dtypes.widened(query.dtype).itemsize
    lanes, busy = target.lanes(itemsize), _busy(query, target)
    # The few rows and their sums each get a quarter of the cache.
    longest = min(_LONGEST, target.shared_bytes // 4 // (extents.bounds(few)[1] * itemsize))
    # Narrower strips waste registers, but that is better than idle cores.
    unit = next(n * lanes for n in (4, 2, 1) if n == 1 or n * lanes * busy <= estimate(many))
    width = even(many, busy, unit, longest)
    deepest = longest if extents.at_most(few, _ONE_TILE) else min(longest, _REREAD_BYTES // itemsize)
    depth = even(query.k, 1, lanes, deepest)
    reads, flipped = (estimate(ceil_div(many, width)), 2), _is_flipped(query)
    strips = Strips(flipped, streaming.streams, width, depth)
    return Instance("skinny_product", _product, strips, (query.result,), reads[::-1] if flipped else reads)


@dataclass(frozen=True)
class _Transposed:
    matrices: Source

    @property
    def dtype(self) -> dtypes.DType:
        return self.matrices.dtype

    @property
    def extents(self) -> Shape:
        return _swapped(self.matrices.extents)

    def __getitem__(self, at: Any) -> k.Value:
        return self.matrices[_swapped(at)]

    def address(self, at: Any) -> Address | None:
        return self.matrices.address(_swapped(at))

    def prefetch(self, at: Any) -> None:
        self.matrices.prefetch(_swapped(at))


def _swapped(at: Any) -> tuple[Any, ...]:
    return at[0], at[2], at[1]


@k.inline
def _product(strips: Strips, out: Sink, a: Source, b: Source) -> None:
    a, b = (_Transposed(b), _Transposed(a)) if strips.flipped else (a, b)
    (batch, m, depth), n, dtype = a.extents, b.extents[2], dtypes.widened(a.dtype)
    lanes, by_rows = k.target().lanes(dtype.itemsize), cpu_tiles.is_row_major(b)
    tallest, widest, deepest = (extents.bounds(x)[1] for x in (m, strips.width, strips.depth))
    usual = estimate(m)
    shapes = [(min(rows, 8), vectors) for rows, vectors in tile_shapes(k.target().vector_registers)]
    if by_rows:  # Every turn takes about as many of the few rows.
        shapes = [(evened(rows, m), vectors) for rows, vectors in shapes]
        rows, vectors = best_shape(m, ceil_div(estimate(extents.minimum(n, strips.width)), lanes), shapes)
    else:  # The tile lies the other way: its rows are columns of `b`.
        vectors, rows = best_shape(strips.width, usual, shapes)
    padded, passes = ceil_div(tallest, rows) * rows, k.lift(ceil_div(m, rows))
    turned, zeros = usual > _ONE_TILE and not cpu_tiles.is_row_major(a), k.filled(0, dtype, lanes)
    few = k.shared((padded + turned * lanes, deepest + lanes), dtype)
    sums = k.shared((padded, widest + 5 * lanes), dtype)  # The widest register tile may overrun a row.

    item, across = k.blocks(batch, ceil_div(n, strips.width))
    left, columns = k.piece(across, strips.width, n)
    for number in range(pieces(depth, strips.depth)):
        first, length = k.piece(number, strips.depth, depth)
        from_a = lambda i, step: a[item, i, first + step]  # noqa: E731
        if turned:
            cpu_tiles.pack_transposing(few.reshape(1, *few.shape), deepest, from_a, k.lift(m), length, lanes)
        for i in range(0 if turned else k.lift(m)):
            for step in k.vectorized(length, lanes):
                few[i, step] = from_a(i, step)
        for i in range(passes * rows):  # Each row ends in zeros, and those past the edge hold nothing else.
            for step in range(0, 0 if i < k.lift(m) else length, lanes):
                few[i, step] = zeros
            few[i, length] = zeros
        part = _Part(b, item, first, left, length, columns)
        multiply = functools.partial(_add_rows, strips.streams) if by_rows else _add_dots
        multiply((rows, vectors, lanes), sums, few, passes, part, number > 0)

    if strips.flipped:
        for j in range(columns):
            for i in k.vectorized(m, lanes):
                out[item, left + j, i] = sums[i, j]
    else:
        for i in range(k.lift(m)):
            for j in k.vectorized(columns, 2 * lanes):
                out[item, i, left + j] = sums[i, j]


@dataclass(frozen=True)
class _Part:
    """`length` by `columns` elements of the large operand."""

    source: Source
    item: Scalar
    first: Scalar
    left: Scalar
    length: Scalar
    columns: Scalar

    def __getitem__(self, at: tuple[Scalar, Scalar]) -> k.Value:
        return self.source[self.item, self.first + at[0], self.left + at[1]]

    def prefetch(self, step: Scalar, j: Scalar) -> None:
        self.source.prefetch((self.item, self.first + step, self.left + j))


@k.inline
def _add_rows(
    streams: int,
    shape: tuple[int, ...],
    sums: k.Buffer,
    few: k.Buffer,
    passes: Scalar,
    b: _Part,
    resumes: Scalar,
) -> None:
    """For `b` stored by rows: a few at a time are scaled and added to the sums, panel by panel.

    If the few rows take several turns, later ones read a copy: rows of `b` may all share one cache set.
    """
    rows, vectors, lanes = shape
    wide, line = vectors * lanes, CACHE_LINE // b.source.dtype.itemsize
    ahead = ceil_div(wide, line * estimate(k.index(passes)))
    stash = k.shared((streams, wide), sums.dtype)

    def panel(first: Scalar, left: Scalar, count: Scalar) -> None:
        steps = min(streams, b.length - first)
        later, beside = divmod(left + _PANELS_AHEAD * wide, max(b.columns + wide - 1, wide) // wide * wide)

        def fetched(step: Scalar, j: int) -> k.Value:
            element = lambda lane: b[first + step, left + j + lane]  # noqa: E731
            vector = k.vector_of(element, sums.dtype, lanes, min(count - j, lanes))
            if k.index(passes) != 1:
                stash[step, j] = vector
            return vector

        def multiply(turn: Scalar, vector: Any) -> None:
            tile = Tile(rows, vectors, lanes, sums.dtype)
            tile.load(sums, turn * rows, left, resumes | (first > 0))
            for step in range(steps):
                for j in k.unrolled(ahead):
                    b.prefetch(first + later * streams + step, beside + (turn * ahead + j) * line)
                tile.add(lambda i: few[turn * rows + i, first + step], lambda j: vector(step, j))
            tile.store(sums, turn * rows, left)

        multiply(0, fetched)
        for turn in range(1, passes):
            multiply(turn, lambda step, j: stash.vector((step, j), lanes))

    for first in range(0, max(b.length, 1), streams):
        for whole in range(b.columns // wide):
            panel(first, whole * wide, wide)
        if b.columns % wide > 0:
            panel(first, b.columns // wide * wide, b.columns % wide)


@k.inline
def _add_dots(
    shape: tuple[int, ...], sums: k.Buffer, few: k.Buffer, passes: Scalar, b: _Part, resumes: Scalar
) -> None:
    """For `b` stored by columns: lanes run along k, and are added up at the end."""
    rows, together, lanes = shape
    ahead = ceil_div(together, estimate(k.index(passes)))

    for left in range(0, b.columns, together):
        for turn in range(passes):
            tile = Tile(together, rows, lanes, sums.dtype)
            tile.clear()

            def add(first: Scalar, count: Scalar) -> None:
                tile.add(
                    lambda j: k.vector_of(
                        lambda lane: b[first + lane, min(left + j, b.columns - 1)], sums.dtype, lanes, count
                    ),
                    lambda i: few.vector((turn * rows + i // lanes, first), lanes),
                )

            for whole in range(b.length // lanes):
                for j in k.unrolled(ahead):
                    b.prefetch(whole * lanes, left + together + turn * ahead + j)
                add(whole * lanes, lanes)
            if b.length % lanes > 0:
                add(b.length // lanes * lanes, b.length % lanes)
            for i in k.unrolled(rows):
                for j in k.unrolled(0, together, lanes):
                    place, count = (turn * rows + i, left + j), min(lanes, together - j)
                    dots = lane_sums([tile[j + lane, i * lanes] for lane in k.unrolled(count)])
                    dots = k.permute(dots, dots, k.unrolled(count))
                    sums[place] = dots + sums.vector(place, count) if resumes else dots
