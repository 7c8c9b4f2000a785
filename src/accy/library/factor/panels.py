"""Cholesky and LU factorisations with a CPU core for each matrix, whose columns it keeps in a tile.

Both are Crout's method: a step finishes one column from those before it, with lanes down the rows.
The inner loop is then a dot product, which stores nothing.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.base.extents import estimate
from accy.kernel import Scalar, Value, collectives
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library import pieces, staging
from accy.library.factor.query import Elimination, Factor
from accy.library.family import Sink, Source
from accy.tensor.node import Node

LARGEST_CHOLESKY = 88
"""Beyond this order, products between tiles are faster."""


def widths(rows: int, itemsize: int, target: Target) -> list[int]:
    """The rows that a core works on at once. Several vectors hide the latency of a dot product."""
    lanes = target.lanes(itemsize)
    return [lanes * n for n in ((4, 2) if rows > 8 * lanes else (2, 1) if rows > lanes else (1,))]


def cholesky_schedules(query: Factor, target: Target) -> Iterator[int]:
    if query.function == "cholesky" and isinstance(query.order, int) and query.order <= LARGEST_CHOLESKY:
        yield from widths(query.order, dtypes.widened(query.dtype).itemsize, target)


def lu_schedules(query: Elimination, target: Target) -> Iterator[int]:
    if isinstance(query.rows, int) and isinstance(query.columns, int):
        yield from (n for n in widths(query.rows, query.dtype.itemsize, target) if fits(query, n, target))


def fits(query: Elimination, width: int, target: Target) -> bool:
    """Whether a core's scratch space holds the panel."""
    rows, columns = estimate(query.rows), estimate(query.columns)
    tile = tile_shape(rows, columns, width, query.dtype, target)
    return (math.prod(tile) + columns**2 + rows) * query.dtype.itemsize <= 0.9 * target.shared_bytes


def cholesky(query: Factor, width: int, target: Target, a: Node) -> list[Node]:
    return pieces.call(_cholesky, width, query.results, a)


def lu(query: Elimination, width: int, target: Target, *operands: Node) -> list[Node]:
    return pieces.call(_lu, width, query.results, *operands)


def tile_shape(rows: int, columns: int, width: int, dtype: dtypes.DType, target: Target) -> tuple[int, int]:
    return staging.tile_shape(rows + -rows % width, columns, dtype, target)


@k.loop
def _down(start: Scalar, stop: int, width: int) -> Iterator[Scalar]:
    """The rows `start:stop`. Both ends are rounded out to whole vectors of junk."""
    for vector in k.serial(start // width, -(-stop // width)):
        for lane in k.lanes(width):
            yield vector * width + lane


@k.inline
def _clear_below(tile: k.Buffer, rows: int, width: int) -> None:
    """Junk has to be numbers: a subnormal left over in memory would be slow."""
    side = k.target().lanes(tile.dtype.itemsize)
    for top in k.unrolled(-(-rows // side) * side, -(-rows // width) * width, side):
        for j in k.serial(tile.extents[0]):
            tile[j, top] = k.pack([k.convert(0, tile.dtype)] * side)


@k.inline
def _less_products(total: Value, count: Scalar, factors: Callable[[Scalar], tuple[Value, Value]]) -> Value:
    for earlier in range(count):
        a, b = factors(earlier)
        total = k.fma(-a, b, total)
    return total


@k.inline
def factorise(tile: k.Buffer, n: int, width: int) -> Value:
    """Leaves the Cholesky factor on and below the diagonal, and gives whether there is one."""
    definite = k.convert(True, dtypes.bool_)
    for j in range(n):
        for i in _down(j, n, width):
            tile[j, i] = _less_products(tile[j, i], j, lambda p: (tile[p, i], tile[p, j]))
        root = k.sqrt(tile[j, j])
        definite &= root > 0
        for i in _down(j, n, width):
            tile[j, i] = k.where(i > j, tile[j, i] / root, k.where(i == j, root, 0))
    return definite


@k.inline
def _cholesky(width: int, out: Sink, a: Source) -> None:
    (batch, n, _), dtype = a.extents, dtypes.widened(a.dtype)
    assert isinstance(n, int)
    item, tile = k.blocks(batch), k.shared(tile_shape(n, n, width, dtype, k.target()), dtype)
    _clear_below(tile, n, width)
    staging.load(tile, lambda i, j: k.where(j <= i, a[item, i, j], 0), n, n)
    definite = factorise(tile, n, width)

    def give(i: Scalar, j: Scalar, x: Value) -> None:
        out[item, i, j] = k.where(definite, x, math.nan)

    staging.store(tile, give, n, n)


@k.inline
def _lu(width: int, new_order: Sink, sign: Sink, out: Sink, a: Source, order: Source, start: Source) -> None:
    item, (rows, columns) = k.blocks(a.extents[0]), map(estimate, a.extents[1:])
    tile = k.shared(tile_shape(rows, columns, width, a.dtype, k.target()), a.dtype)
    places = k.shared(rows, dtypes.int32)
    first = k.assume(min(max(start[item], 0), rows - columns), 0, rows - columns)

    def give(at: tuple[Scalar, Scalar], x: Scalar) -> None:
        out[item, *at] = x

    for i in k.together(rows):
        places[i] = min(max(order[item, i], 0), rows - 1)
    for i in range(first):
        for j in k.vectorized(columns, width):
            give((k.assume(places[i], 0, rows - 1), j), 0)
    sign[item] = eliminate(width, tile, places, first, columns, lambda at: a[item, *at], give)
    for i in k.together(rows):
        new_order[item, i] = places[i]


@k.inline
def eliminate(
    width: int, tile: k.Buffer, places: k.Buffer, first: Scalar, columns: int, element: Any, give: Any
) -> Value:
    """Factorises the rows of a panel from `first` on in the order `places`, and gives the sign of its swaps.

    It reads `element((row, column))`, and calls `give((row, column), x)` with L and U.
    L grows in the tile, whose rows are swapped. U has a tile of its own, for lanes along its rows.
    """
    rows, across = estimate(places.extents[0]), min(width, power_of_two(columns))
    upper, swaps = k.shared((columns, columns + -columns % across), tile.dtype), k.convert(1, tile.dtype)

    def place(i: Scalar) -> Scalar:
        return k.assume(places[i], 0, rows - 1)

    _clear_below(tile, rows, width)
    staging.load(tile, lambda i, j: element((place(i), j)), rows, columns, first // width * width)
    for step in range(columns):
        top = first + step
        for i in _down(top, rows, width):
            tile[step, i] = _less_products(tile[step, i], step, lambda p: (tile[p, i], upper[p, step]))
        chosen = _largest(pieces.part(tile, step), top, rows, width)
        swaps = k.where(chosen == top, swaps, -swaps)
        for j in range(columns):
            upper[step, j] = pivot_row = tile[j, chosen]
            tile[j, chosen] = tile[j, top]
            tile[j, top] = pivot_row
        places[top], places[chosen] = places[chosen], places[top]
        pivot = upper[step, step]
        for j in _down(step + 1, columns, across):
            row = _less_products(upper[step, j], step, lambda p: (tile[p, top], upper[p, j]))
            upper[step, j] = k.where((j > step) & (j < columns), row, k.where(j == step, pivot, 0))
        for i in _down(top + 1, rows, width):
            tile[step, i] = k.where((i > top) & (i < rows), tile[step, i] / k.where(pivot == 0, 1, pivot), 0)

    def finish(i: Scalar, j: Scalar, lower: Value) -> None:
        if i >= first:
            give((place(i), j), k.where(j < i - first, lower, upper[min(max(i - first, 0), columns - 1), j]))

    staging.store(tile, finish, rows, columns, first // width * width)
    return swaps


@k.inline
def _largest(column: k.Buffer, start: Scalar, stop: int, width: int) -> Scalar:
    """Where the greatest magnitude is. Its row replaces its lowest bits, so one maximum finds both."""
    best, mask = k.local(width, dtypes.int64), power_of_two(stop) - 1
    best[0] = k.pack([k.convert(0, dtypes.int64)] * width)
    for i in _down(start, stop, width):
        key = abs(column[i]).astype(dtypes.float64).bitcast(dtypes.int64) & ~mask | mask - i
        best[i % width] = max(best[i % width], k.where((i >= start) & (i < stop), key, 0))
    collectives.fold(best, "maximum", width)
    found = mask - (best[0] & mask)
    return k.assume(found, 0, stop - 1)
