"""The factorisations and solves in ordinary operations. Call these while tracing.

A matrix of middling order is swept a column at a time, as one op that a kernel stands in for. A larger one is
cut into such blocks, with products between them. A loop's shapes cannot shrink, so the blocks are taken in a
few stages: each is one loop, and leaves a smaller matrix to the next. A CPU has kernels for the whole of a
large Cholesky or LU factorisation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from accy.array.core import Array, node_of, wrap
from accy.array.functions import elementwise
from accy.array.functions.creation import full, tril, zeros_like
from accy.array.functions.elementwise import where
from accy.array.functions.manipulation import along, broadcast_to, concat, count_to, moveaxis
from accy.array.functions.products import diagonal
from accy.array.functions.selection import argsort, rows_at
from accy.array.lengths import Size, extent_of
from accy.array.tracing import composite
from accy.array.transforms.control import scan
from accy.base import extents
from accy.library.factor.query import LONGEST_COLUMN, largest_in_registers
from accy.tensor import primitives as p

_BLOCK = 64
_PANEL = 32
"""Pivoting makes a panel of LU as tall as the matrix, and the work of one core, so it is narrower."""
_PANEL_BYTES = 96 * 1024
"""A larger panel may not fit the shared memory of a GPU. Where no kernel takes it, it is cut in halves."""
_SHORTEST_STAGE = 256
"""A stage takes a third of the matrix, or this many columns: a shorter one is not worth compiling."""


class LU(NamedTuple):
    packed: Array
    """U, and below the diagonal L, whose own diagonal is ones."""
    order: Array
    """`L @ U` is the rows of the matrix in this order."""
    sign: Array
    """The determinant of that permutation."""


def _is_whole(a: Array) -> bool:
    return not isinstance(rows := a.shape[-2], int) or rows <= largest_in_registers(a.dtype)


def _stage(a: Array, block: int) -> int:
    """How many blocks the first stage takes. The last block is left whole, whatever its size."""
    n = a.shape[-1]
    columns = max(n // 3, _SHORTEST_STAGE) if n > 2 * _SHORTEST_STAGE else n
    return min(columns // block, -(-(n - largest_in_registers(a.dtype)) // block))


def _pick(x: Array, k: Array, axis: int) -> Array:
    return wrap(p.gather(node_of(x), node_of(k), axes=(x.ndim + axis,)))


def _block(x: Array, number: Array, size: int, axis: int) -> Array:
    """Clamping the number once spares a kernel that for each element."""
    number = elementwise.minimum(elementwise.maximum(number, 0), x.shape[axis] // size - 1)
    return along(x, x.ndim + axis, number * size + count_to(size))


def _rows(x: Array, order: Array) -> Array:
    return rows_at(x, broadcast_to(order[..., None], (*order.shape, x.shape[-1])), x.ndim - 2)


def _joined(blocks: Array) -> Array:
    """Blocks of rows that a loop has stacked, as one matrix."""
    count, *batch, rows, columns = blocks.shape
    return moveaxis(blocks, 0, -3).reshape((*batch, count * rows, columns))


def _loop(step: Callable[..., Any], state: Any, count: Size, reverse: bool = False) -> tuple[Any, Any]:
    return scan(step, state, count_to(count), reverse=reverse)


def _unless(failed: Array, matrices: Array) -> Array:
    """NaN for each matrix that has a failed step."""
    return where(failed.any(-1)[..., None, None], math.nan, matrices)


def diagonals(a: Array) -> Array:
    return diagonal(a, 0, -2, -1)


# Cholesky


def cholesky(a: Array) -> Array:
    if _is_whole(a):
        return composite("cholesky", _cholesky_by_columns, a)
    lower = _cholesky_by_blocks(a)
    return _unless(~(diagonals(lower) > 0), tril(lower))


def _cholesky_by_columns(a: Array) -> Array:
    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        column = where(count_to(a.shape[-1]) >= k, _pick(rest, k, -1), 0)
        column = column / elementwise.sqrt(_pick(column, k, -1))[..., None]
        return rest - column[..., :, None] * column[..., None, :], column

    lower = moveaxis(_loop(step, a, a.shape[-1])[1], 0, -1)
    return _unless(~(diagonals(lower) > 0), lower)


def _whitened(a: Array, b: Array) -> Array:
    return composite("whiten", lambda a, b: substitute(cholesky(a), b, lower=True), a, b)


def _cholesky_by_blocks(a: Array, *above: Array) -> Array:
    """Leaves junk above the diagonal. A stage builds its columns transposed, as blocks of rows.

    Only then does it subtract the products of the rows `above`, so the other triangle costs next to nothing.
    """
    n = a.shape[-1]
    done = n if _is_whole(a) else _stage(a, _BLOCK) * _BLOCK
    rows = a[..., :done].mT
    for earlier in above:
        rows = rows - earlier[..., :done].mT @ earlier
    if done == n:
        return cholesky(rows.mT)

    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        rows = _block(rest, k, _BLOCK, -2)
        rows = _whitened(_block(rows, k, _BLOCK, -1).mT, rows)
        rows = where(count_to(n) >= k * _BLOCK + count_to(_BLOCK)[:, None], rows, 0)
        return rest - rows[..., :done].mT @ rows, rows

    upper = _joined(_loop(step, rows, done // _BLOCK)[1])
    rest = _cholesky_by_blocks(a[..., done:, done:], concat([x[..., done:] for x in (*above, upper)], -2))
    return concat([upper.mT, concat([zeros_like(upper[..., done:]), rest], -2)], -1)


# Triangular systems


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    options = {"lower": lower, "unit_diagonal": unit_diagonal}

    def definition(a: Array, b: Array) -> Array:
        x = (_substitute_by_columns if _is_whole(a) else _substitute_by_blocks)(a, b, **options)
        return x if unit_diagonal else _unless(diagonals(a) == 0, x)

    return composite("solve_triangular", definition, a, b, **options)


def _substitute_by_columns(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    n = a.shape[-1]

    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        column = _pick(a, k, -1)
        row = _pick(rest, k, -2) if unit_diagonal else _pick(rest, k, -2) / _pick(column, k, -1)[..., None]
        column = where(count_to(n) > k if lower else count_to(n) < k, column, 0)
        return rest - column[..., :, None] * row[..., None, :], row

    return moveaxis(_loop(step, b, n, reverse=not lower)[1], 0, -2)


def _substitute_by_blocks(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The loop updates the finished rows too, with junk. Cutting a large triangle in halves spares that."""
    n, columns = b.shape[-2:]
    halves = n > LONGEST_COLUMN or (
        n > 2 * _SHORTEST_STAGE and extents.estimate(extent_of(columns)) >= _BLOCK
    )
    if halves or n % _BLOCK:
        middle = -(-n // (2 * _BLOCK)) * _BLOCK if halves else n // _BLOCK * _BLOCK
        first, second = [slice(middle), slice(middle, n)][:: 1 if lower else -1]
        part = _substitute_by_blocks if n - middle > LONGEST_COLUMN else substitute
        x = part(a[..., first, first], b[..., first, :], lower, unit_diagonal)
        rest = b[..., second, :] - a[..., second, first] @ x
        y = part(a[..., second, second], rest, lower, unit_diagonal)
        return concat([x, y] if lower else [y, x], -2)

    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        columns = _block(a, k, _BLOCK, -1)
        x = substitute(_block(columns, k, _BLOCK, -2), _block(rest, k, _BLOCK, -2), lower, unit_diagonal)
        return rest - columns @ x, x

    return _joined(_loop(step, b, n // _BLOCK, reverse=not lower)[1])


# LU


def lu(a: Array) -> LU:
    """Gaussian elimination with partial pivoting."""
    return LU(*composite("lu", lambda a: tuple(_lu_by_stages(a)), a))


def _lu_by_stages(a: Array) -> LU:
    """Within a stage, rows stay where they are."""
    batch, n = a.shape[:-2], a.shape[-1]
    order, sign = broadcast_to(count_to(n), (*batch, n)), full(batch, 1, a.dtype)
    if isinstance(n, int) and n == 0:
        return LU(a, order, sign)
    if _is_whole(a):
        order, sign, packed = _eliminate(a, order, full(batch, 0))
        return LU(_rows(packed, order), order, sign)
    done = _stage(a, _PANEL) * _PANEL

    def step(state: tuple[Array, Array], k: Array) -> tuple[Any, Any]:
        rest, order = state
        start = broadcast_to(k * _PANEL, batch)
        order, sign, panel = _eliminate(_block(rest, k, _PANEL, -1), order, start)
        pivots = _block(order, k, _PANEL, -1)
        rows = substitute(_rows(panel, pivots), _rows(rest, pivots), lower=True, unit_diagonal=True)
        return (rest - panel @ rows, order), (panel, rows, sign)

    (rest, order), (panels, rows, signs) = _loop(step, (a, order), done // _PANEL)
    inner = _lu_by_stages(_rows(rest[..., done:], order[..., done:]))
    order = concat([order[..., :done], rows_at(order[..., done:], inner.order, len(batch))], -1)
    left, top = _rows(_joined(panels.mT).mT, order), _joined(rows)
    block = count_to(done) // _PANEL
    corner = where(block <= block[:, None], left[..., :done, :], top[..., :done])
    packed = concat(
        [concat([corner, top[..., done:]], -1), concat([left[..., done:, :], inner.packed], -1)], -2
    )
    return LU(packed, order, signs.prod(0) * inner.sign)


def _eliminate(panel: Array, order: Array, start: Array) -> tuple[Array, Array, Array]:
    """The op that `accy.library.factor.Elimination` describes."""
    rows, columns = panel.shape[-2:]
    tall = not _is_whole(panel) and columns > 1 and rows * columns * panel.itemsize > _PANEL_BYTES
    return composite(
        "eliminate", _eliminate_by_halves if tall else _eliminate_by_columns, panel, order, start
    )


def _eliminate_by_halves(panel: Array, order: Array, start: Array) -> tuple[Array, Array, Array]:
    half = panel.shape[-1] // 2
    order, sign, left = _eliminate(panel[..., :half], order, start)
    pivots = rows_at(order, start[..., None] + count_to(half), start.ndim)
    upper = substitute(_rows(left, pivots), _rows(panel[..., half:], pivots), lower=True, unit_diagonal=True)
    order, second_sign, right = _eliminate(panel[..., half:] - left @ upper, order, start + half)
    chosen = count_to(panel.shape[-2])[:, None] == pivots[..., None, :]
    right = where(chosen.any(-1, keepdims=True), _rows(upper, chosen.argmax(-1)), right)
    return order, sign * second_sign, concat([left, right], -1)


def _eliminate_by_columns(panel: Array, order: Array, start: Array) -> tuple[Array, Array, Array]:
    i, j = (count_to(length) for length in panel.shape[-2:])

    def step(state: tuple[Array, Array], k: Array) -> tuple[Any, Array]:
        (rest, order), top = state, (start + k)[..., None]
        chosen = where(i >= top, abs(_pick(rest, k, -1)), -1).argmax(-1, keepdims=True)
        swap = where(i == top, chosen, where(i == chosen, top, i))
        row, rest = _rows(rest, chosen), _rows(rest, swap)
        pivot, below = _pick(row, k, -1), (i > top)[..., None]
        factors = (_pick(rest, k, -1) / where(pivot == 0, 1, pivot))[..., None]
        rest = where(below & (j >= k), where(j == k, factors, rest - factors * row), rest)
        return (rest, rows_at(order, swap, order.ndim - 1)), (chosen != top)[..., 0]

    (rest, order), swapped = _loop(step, (_rows(panel, order), order), panel.shape[-1])
    rest = where((i >= start[..., None])[..., None], rest, 0)
    return order, (1 - 2 * (swapped.sum(0) & 1)).astype(panel.dtype), _rows(rest, argsort(order))


def solve(a: Array, b: Array) -> Array:
    packed, order, _ = lu(a)
    return substitute(
        packed, substitute(packed, _rows(b, order), lower=True, unit_diagonal=True), lower=False
    )
