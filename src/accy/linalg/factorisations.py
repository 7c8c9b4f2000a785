"""Factorisations and solves. Each eliminates one column a step, in a loop whose shapes never change.

A matrix that is singular, or not positive definite, gives NaN in its own result and leaves the others alone.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from accy.array.core import Array, node_of, wrap
from accy.array.defining import float_op
from accy.array.functions import elementwise
from accy.array.functions.creation import eye, full
from accy.array.functions.elementwise import where
from accy.array.functions.manipulation import broadcast_to, concat, count_to, moveaxis
from accy.array.functions.products import diagonal
from accy.array.functions.selection import rows_at
from accy.array.lengths import Size
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import common_shape, converted, inexact, widened
from accy.array.tracing import composite
from accy.array.transforms.control import scan
from accy.base.errors import ShapeError
from accy.tensor import primitives as p

_MOST_UNROLLED = 4
"""Up to this many steps are written out, so that a tiny factorisation fuses into one kernel."""


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _order(function: str, a: Array) -> Size:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{function} needs square matrices, but got {a._form}")
    return a.shape[-1]


def _pick(x: Array, k: Array, axis: int) -> Array:
    return wrap(p.gather(node_of(x), node_of(k), axes=(x.ndim + axis,)))


def _sweep(step: Callable[..., Any], state: Any, count: Size, reverse: bool = False) -> Any:
    """What `step(state, k)` gives beside the next state, stacked for every k below `count`."""
    unroll = max(count, 1) if isinstance(count, int) and count <= _MOST_UNROLLED else 1
    return scan(step, state, count_to(count), reverse=reverse, unroll=unroll)[1]


def _unless(failed: Array, matrices: Array) -> Array:
    """NaN for each matrix that has a failed step."""
    return where(failed.any(-1)[..., None, None], math.nan, matrices)


@operation
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` with `L @ L.mT == x`, or its transpose. Only that triangle of `x` is read."""
    n = _order("cholesky", x)

    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        column = where(count_to(n) >= k, _pick(rest, k, -1), 0)
        column = column / elementwise.sqrt(_pick(column, k, -1))[..., None]
        return rest - column[..., :, None] * column[..., None, :], column

    def definition(a: Array) -> Array:
        lower = moveaxis(_sweep(step, a, n), 0, -1)
        return _unless(~(diagonal(lower, 0, -2, -1) > 0), lower)

    return float_op("cholesky", definition, x.mT).mT if upper else float_op("cholesky", definition, x)


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    n = a.shape[-1]

    def step(rest: Array, k: Array) -> tuple[Array, Array]:
        column = _pick(a, k, -1)
        row = _pick(rest, k, -2) if unit_diagonal else _pick(rest, k, -2) / _pick(column, k, -1)[..., None]
        column = where(count_to(n) > k if lower else count_to(n) < k, column, 0)
        return rest - column[..., :, None] * row[..., None, :], row

    x = moveaxis(_sweep(step, b, n, reverse=not lower), 0, -2)
    return x if unit_diagonal else _unless(diagonal(a, 0, -2, -1) == 0, x)


def _solver(
    name: str, definition: Callable[[Array, Array], Array], a: Array, b: Array, **attributes: Any
) -> Array:
    """A composite over `a` and columns `b` with the same batch axes. A vector `b` is one column."""
    n, columns = _order(name, a), b[:, None] if b.ndim == 1 else b
    batch = common_shape([a.shape[:-2], columns.shape[:-2]])
    if batch is None or not b.ndim or columns.shape[-2] != n:
        raise ShapeError(
            f"{name} needs n×n matrices, and a vector or matrices of n rows, but got {listed([a, b])}"
        )
    operands = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, columns))
    x = float_op(name, definition, *operands, **attributes)
    return x[..., 0] if b.ndim == 1 else x


@operation
def solve_triangular(a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False) -> Array:
    """The `x` with `a @ x == b`, reading only the lower or the upper triangle of `a`."""
    options = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    return _solver("solve_triangular", lambda a, b: _substitute(a, b, **options), a, b, **options)


@operation
def cho_solve(lower: Array, b: Array) -> Array:
    """The `x` with `a @ x == b`, given `lower = cholesky(a)`."""
    return _solver("cho_solve", lambda a, b: _substitute(a.mT, _substitute(a, b, True), False), lower, b)


def _eliminate(a: Array) -> tuple[Array, Array]:
    """Gaussian elimination with partial pivoting: the pivot rows in order, and the permutation's sign.

    Rows stay where they are, and a mask says which have not yet been a pivot.
    """
    n = a.shape[-2]

    def step(state: tuple[Array, Array], k: Array) -> tuple[Any, Any]:
        rest, free = state
        column = _pick(rest, k, -1)
        chosen = where(free, abs(column), -1).argmax(-1, keepdims=True)
        row = rows_at(rest, broadcast_to(chosen[..., None], (*chosen.shape, rest.shape[-1])), rest.ndim - 2)
        pivot = _pick(row, k, -1)
        free = free & (count_to(n) != chosen)
        factors = where(free, column, 0) / where(pivot == 0, 1, pivot)
        passed = (free & (count_to(n) < chosen)).sum(-1)
        return (rest - factors[..., None] * row, free), (row[..., 0, :], passed)

    if isinstance(n, int) and n == 0:
        return a, full(a.shape[:-2], 1, a.dtype)
    rows, passed = _sweep(step, (a, full(a.shape[:-1], True)), n)
    return moveaxis(rows, 0, -2), converted(1 - 2 * (passed.sum(0) & 1), a.dtype)


@operation
def solve(x1: Array, x2: Array, /) -> Array:
    """The `x` with `x1 @ x == x2`, by elimination with partial pivoting."""

    def definition(a: Array, b: Array) -> Array:
        rows, _ = _eliminate(concat([a, b], -1))
        return _substitute(rows[..., : a.shape[-1]], rows[..., a.shape[-1] :], lower=False)

    return _solver("solve", definition, x1, x2)


@operation
def inv(x: Array, /) -> Array:
    """The inverse of each matrix."""
    return solve(x, eye(_order("inv", x), dtype=inexact(x.dtype)))


def _pivots(function: str, x: Array) -> tuple[Array, Array]:
    _order(function, x)

    def definition(a: Array) -> tuple[Array, Array]:
        rows, sign = _eliminate(a)
        return diagonal(rows, 0, -2, -1), sign

    return composite("pivots", definition, widened(x))


@operation
def det(x: Array, /) -> Array:
    """The determinant of each matrix."""
    pivots, sign = _pivots("det", x)
    return converted(sign * pivots.prod(-1), inexact(x.dtype))


@operation
def slogdet(x: Array, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its magnitude: 0 and -inf for a singular matrix."""
    pivots, sign = _pivots("slogdet", x)
    parts = sign * elementwise.sign(pivots).prod(-1), elementwise.log(abs(pivots)).sum(-1)
    return SlogdetResult(*(converted(part, inexact(x.dtype)) for part in parts))


@operation
def matrix_power(x: Array, n: int, /) -> Array:
    """Each matrix to the integer power `n`, by repeated squaring."""
    order, n = _order("matrix_power", x), operator.index(n)
    if n <= 0:
        return matrix_power(inv(x), -n) if n else broadcast_to(eye(order, dtype=x.dtype), x.shape)
    if n == 1:
        return x
    even = matrix_power(x @ x, n // 2)
    return even @ x if n % 2 else even
