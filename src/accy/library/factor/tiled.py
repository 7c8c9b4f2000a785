"""Cholesky's factorisation of a large matrix on a CPU, in square tiles that each hold their columns.

A step finishes one column of tiles, with a core for each: it subtracts the products of the tiles to its left,
solves with the factor above it, and takes its own square off the diagonal tile of its row. The topmost then
factorises that, ready for the next step, while the others are still at work. Tiles are already packed for
products, no product is wasted on the other triangle, and a row of them stays with one core.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library import pieces, staging
from accy.library.factor.panels import LARGEST_CHOLESKY, factorise
from accy.library.factor.query import Factor
from accy.library.family import Sink, Source
from accy.library.matmul.cpu_tiles import Tile
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.transforms import control

# Small tiles make work for many cores. A product takes two runs of them, which fill the first cache.
_SIDE, _RUN = 32, 4
# The vectors across a tile of registers.
_VECTORS = 2


def schedules(query: Factor, target: Target) -> Iterator[int]:
    if query.function == "cholesky" and isinstance(query.order, int) and query.order > LARGEST_CHOLESKY:
        yield _SIDE


def expand(query: Factor, side: int, target: Target, a: Node) -> list[Node]:
    count = -(-extents.estimate(query.order) // side)
    lower = Type(dtypes.widened(query.dtype), (query.batch, count * (count + 1) // 2, side, side))

    def step(carry: Sequence[Node], column: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        return pieces.call(_cholesky_step, count, [lower], *carry, *column, buffers=1, updated=1), []

    start = pieces.call(_into_tiles, count, [lower], a, buffers=1)
    done, _ = control.scan(step, start, [p.constant(value=np.arange(count - 1))], count - 1)
    return pieces.call(_from_tiles, (count, query.order), query.results, *done)


def _number(row: Scalar, column: Scalar) -> Scalar:
    return row * (row + 1) // 2 + column


@k.loop
def dealt(batch: extents.Extent, count: int) -> Iterator[tuple[Scalar, Scalar]]:
    """A block's matrix, and one of its `count` parts. Those differ in work, so cores take them in turn."""
    cores = min(k.target().cores, count)
    item, core, turn = k.blocks(batch, cores, -(-count // cores))
    yield from ((item, row) for row in k.below(turn * cores + core, count))


@k.inline
def _into_tiles(count: int, tiles: k.Buffer, a: Source) -> None:
    """Pads the matrix with the identity, and factorises the first tile."""
    n, side = k.lift(a.extents[1]), extents.estimate(tiles.extents[2])
    for item, row in dealt(a.extents[0], count):
        for column in range(row + 1):

            def element(down: Scalar, across: Scalar) -> Value:
                i, j = row * side + down, column * side + across
                stored = (j <= i) & (i < n)
                return a[item, i, j].astype(tiles.dtype) if stored else k.convert(i == j, tiles.dtype)

            tile = pieces.part(tiles, item, _number(row, column))
            if (column < row) & ((row + 1) * side <= n):
                staging.load(tile, lambda i, j: a[item, row * side + i, column * side + j], side, side)
            else:
                staging.load(tile, element, side, side)
        if row == 0:
            _factorise(pieces.part(tiles, item, 0))


@k.inline
def _cholesky_step(count: int, tiles: k.Buffer, step: Source) -> None:
    column = k.assume(step[()], 0, count - 2)
    for item, row in dealt(tiles.extents[0], count):

        def tile(i: Scalar, j: Scalar) -> k.Buffer:
            return pieces.part(tiles, item, _number(i, j))

        if row > column:
            for earlier in range(0, column, _RUN):
                run = min(column - earlier, _RUN)
                _subtract_product(tile(row, column), tile(row, earlier), tile(column, earlier), run)
            _solve(tile(row, column), tile(column, column))
            _subtract_product(tile(row, row), tile(row, column), tile(row, column))
            if row == column + 1:
                _factorise(tile(row, row))


@k.inline
def _from_tiles(plan: tuple[int, int], out: Sink, tiles: Source) -> None:
    """A failure has left NaN in all the rows after it."""
    (count, n), (number, side) = plan, map(extents.estimate, tiles.extents[1:3])
    held, lanes = k.shared((side, side), tiles.dtype), k.target().lanes(tiles.dtype.itemsize)
    for item, row in dealt(tiles.extents[0], count):
        last, (top, height) = tiles[item, number - 1, side - 1, side - 1], k.piece(row, side, n)
        zero = k.where(last > 0, k.convert(0, tiles.dtype), math.nan)
        for column in range(row + 1):

            def give(i: Scalar, across: Scalar, x: Value) -> None:
                for j in k.below(column * side + across, n):
                    out[item, top + i, j] = k.where((j <= top + i) & (last > 0), x, zero)

            for j in range(side):
                for i in k.vectorized(side, lanes):
                    held[j, i] = tiles[item, _number(row, column), j, i]
            staging.store(held, give, height, side)
        for i in range(top, top + height):
            for j in k.vectorized(max(n - top - side, 0), lanes):
                out[item, i, top + side + j] = zero


@k.inline
def _factorise(tile: k.Buffer) -> None:
    side = extents.estimate(tile.extents[0])
    if not factorise(tile, side, _VECTORS * k.target().lanes(tile.dtype.itemsize)):
        tile[side - 1, side - 1] = math.nan


def register_tile(dtype: dtypes.DType) -> Tile:
    """It takes half of the registers, and its sides divide those of the tiles in memory."""
    return Tile(
        8 if k.target().vector_registers > 16 else 4, _VECTORS, k.target().lanes(dtype.itemsize), dtype
    )


@k.loop
def _registers(tile: k.Buffer) -> Iterator[tuple[Tile, Scalar, Scalar]]:
    """Each part of `tile` in turn, with its first column and row. It is stored again afterwards."""
    side, sums = tile.extents[0], register_tile(tile.dtype)
    for top in k.serial(0, side, _VECTORS * sums.lanes):
        for left in k.serial(0, side, sums.rows):
            sums.load(tile, left, top)
            yield sums, left, top
            sums.store(tile, left, top)


def _take_off(sums: Tile, a: k.Buffer, top: Scalar, b: k.Buffer, left: Scalar, step: Scalar) -> None:
    sums.add(lambda j: b[step, left + j], lambda i: -a.vector((step, top + i), sums.lanes))


@k.inline
def _subtract_product(tile: k.Buffer, a: k.Buffer, b: k.Buffer, run: Scalar = 1) -> None:
    """`tile -= a @ b.T`, for the runs of tiles that begin with `a` and `b`. The next runs are fetched."""
    side = tile.extents[0]
    a, b = a.reshape(run * side, side), b.reshape(run * side, side)
    for sums, left, top in _registers(tile):
        for step in range(run * side):
            a.prefetch((run * side + step, left))
            b.prefetch((run * side + step, left))
            _take_off(sums, a, top, b, left, step)


@k.inline
def _solve(tile: k.Buffer, factor: k.Buffer) -> None:
    """`tile @= inverse(factor).T`."""
    for sums, left, top in _registers(tile):
        for step in range(left):
            _take_off(sums, tile, top, factor, left, step)
        for j, i in sums.places:
            sums.sums[j, i] = x = sums[j, i] / factor[left + j, left + j]
            for later in k.unrolled(j + 1, sums.rows):
                sums.sums[later, i] = k.fma(-factor[left + j, left + later], x, sums[later, i])
