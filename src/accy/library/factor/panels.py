"""Cholesky and LU factorisations with a CPU core for each matrix, whose columns it keeps in a tile.

Both are Crout's method: a step finishes one column from those before it, with lanes down the rows.
The inner loop is then a dot product, which stores nothing.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import Scalar, Value, collectives
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library import pieces, staging
from accy.library.factor.query import LARGEST_WHOLE, Elimination, Factor
from accy.library.family import Sink, Source
from accy.tensor.node import Node, Type


def _widths(rows: int, itemsize: int, target: Target) -> list[int]:
    """The rows that a core works on at once. Several vectors hide the latency of a dot product."""
    lanes = target.lanes(itemsize)
    return [lanes * n for n in ((4, 2) if rows > 8 * lanes else (2, 1) if rows > lanes else (1,))]


def cholesky_schedules(query: Factor, target: Target) -> Iterator[int]:
    if query.function == "cholesky" and isinstance(query.order, int) and query.order <= LARGEST_WHOLE:
        yield from _widths(query.order, dtypes.widened(query.dtype).itemsize, target)


def lu_schedules(query: Elimination, target: Target) -> Iterator[int]:
    if isinstance(query.rows, int) and isinstance(query.columns, int):
        yield from _widths(query.rows, query.dtype.itemsize, target)


def _fits(query: Any, width: int, target: Target) -> bool:
    tile, upper = _tile_shape(query.rows, query.columns, width, query.dtype, target), query.columns**2
    return (math.prod(tile) + upper + query.rows) * query.dtype.itemsize <= 0.9 * target.shared_bytes


def cholesky(query: Factor, width: int, target: Target, a: Node) -> list[Node]:
    return pieces.call(_cholesky, width, query.results, a)


def lu(query: Elimination, width: int, target: Target, *operands: Node) -> list[Node]:
    """A panel that is too tall for a core's scratch space gets its tile from ordinary memory."""
    if _fits(query, width, target):
        return pieces.call(_lu, width, query.results, *operands)
    shape = _tile_shape(query.rows, query.columns, width, query.dtype, target)
    scratch = Type(query.dtype, (query.batch, *shape)), Type(dtypes.int32, (query.batch, query.rows))
    return pieces.call(_tall_lu, width, [*query.results, *scratch], *operands, buffers=2)[:-2]


def _tile_shape(rows: Any, columns: Any, width: int, dtype: dtypes.DType, target: Target) -> tuple[int, int]:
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
def _cholesky(width: int, out: Sink, a: Source) -> None:
    (batch, n, _), dtype = a.extents, dtypes.widened(a.dtype)
    assert isinstance(n, int)
    item, tile = k.blocks(batch), k.shared(_tile_shape(n, n, width, dtype, k.target()), dtype)
    _clear_below(tile, n, width)
    staging.load(tile, lambda i, j: k.where(j <= i, a[item, i, j], 0), n, n)
    definite = k.convert(True, dtypes.bool_)
    for j in range(n):
        for i in _down(j, n, width):
            tile[j, i] = _less_products(tile[j, i], j, lambda p: (tile[p, i], tile[p, j]))
        root = k.sqrt(tile[j, j])
        definite &= root > 0
        for i in _down(j, n, width):
            tile[j, i] = k.where(i > j, tile[j, i] / root, k.where(i == j, root, 0))

    def give(i: Scalar, j: Scalar, x: Value) -> None:
        out[item, i, j] = k.where(definite, x, math.nan)

    staging.store(tile, give, n, n)


def _lu(width: int, new_order: Sink, sign: Sink, out: Sink, a: Source, order: Source, start: Source) -> None:
    batch, rows, columns = a.extents
    tile = k.shared(_tile_shape(rows, columns, width, a.dtype, k.target()), a.dtype)
    places = k.shared(rows, dtypes.int32)  # type: ignore[arg-type]
    _eliminate(width, k.blocks(batch), tile, places, new_order, sign, out, a, order, start)


def _tall_lu(
    width: int, new_order: Sink, sign: Sink, out: Sink, tiles: k.Buffer, places: k.Buffer, *sources: Source
) -> None:
    item = k.blocks(tiles.extents[0])
    _eliminate(
        width, item, pieces.part(tiles, item), pieces.part(places, item), new_order, sign, out, *sources
    )


@k.inline
def _eliminate(width: int, item: Scalar, tile: k.Buffer, places: k.Buffer, *arrays: Any) -> None:
    """L grows in the tile, whose rows are swapped. U has a tile of its own, for lanes along its rows."""
    new_order, sign, out, a, order, start = arrays
    _, rows, columns = a.extents
    across = min(width, power_of_two(columns))
    upper = k.shared((columns, columns + -columns % across), a.dtype)
    first = k.assume(min(max(start[item], 0), rows - columns), 0, rows - columns)
    swaps = k.convert(1, a.dtype)

    def place(i: Scalar) -> Scalar:
        return k.assume(places[i], 0, rows - 1)

    for i in k.together(rows):
        places[i] = min(max(order[item, i], 0), rows - 1)
    _clear_below(tile, rows, width)
    staging.load(tile, lambda i, j: a[item, place(i), j], rows, columns)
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

    def give(i: Scalar, j: Scalar, lower: Value) -> None:
        step = i - first
        found = k.where(j < step, lower, upper[min(max(step, 0), columns - 1), j])
        out[item, place(i), j] = k.where(step < 0, 0, found)

    staging.store(tile, give, rows, columns)
    for i in k.together(rows):
        new_order[item, i] = places[i]
    sign[item] = swaps


@k.inline
def _largest(column: k.Buffer, start: Scalar, stop: int, width: int) -> Scalar:
    """Where the greatest magnitude is. Its row replaces its lowest bits, so one maximum finds both."""
    lanes, mask = width, power_of_two(stop) - 1
    best = k.local(lanes, dtypes.int64)
    best[0] = k.pack([k.convert(0, dtypes.int64)] * lanes)
    for i in _down(start, stop, width):
        key = abs(column[i]).astype(dtypes.float64).bitcast(dtypes.int64) & ~mask | mask - i
        best[i % lanes] = max(best[i % lanes], k.where((i >= start) & (i < stop), key, 0))
    collectives.fold(best, "maximum", lanes)
    found = mask - (best[0] & mask)
    return k.assume(found, 0, stop - 1)
