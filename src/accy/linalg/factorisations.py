"""Factorisations and solves, and their derivatives. `blocked` has the algorithms.

A matrix that is singular, or not positive definite, gives NaN in its own result and leaves the others alone.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from accy.array import lengths, pytree
from accy.array.core import Array
from accy.array.defining import float_op
from accy.array.functions import elementwise
from accy.array.functions.creation import eye, tril, triu
from accy.array.functions.manipulation import broadcast_to, moveaxis
from accy.array.lengths import Size
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import common_shape, converted, inexact, result_type, widened
from accy.array.tracing import composite
from accy.array.transforms.custom import custom_vjp
from accy.base.errors import ShapeError
from accy.library.factor.query import LARGEST_WHOLE
from accy.library.factor.small import LARGEST_REPEATED
from accy.linalg import blocked


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _fixed(length: Size) -> Size:
    """Asks for code for just this length, which picks the algorithm. One from a `spec` stays symbolic."""
    return int(length) if lengths.is_known(length) else length


def _order(function: str, a: Array) -> Size:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{function} needs square matrices, but got {a._form}")
    return _fixed(a.shape[-1])


def _with_gradient(function: Callable[..., Any], backward: Callable[..., Any], *operands: Array) -> Any:
    """`function(*operands)`, whose cotangents are `backward(cotangent, result, *operands)`."""
    dtype, op = inexact(result_type(*operands)), custom_vjp(function)

    def forward(*operands: Array) -> tuple[Any, Any]:
        result = op(*operands)
        return result, (result, *operands)

    op.defvjp(forward, lambda saved, cotangent: backward(cotangent, *saved))
    return op(*(converted(x, dtype) for x in operands))


@operation
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` with `L @ L.mT == x`, or its transpose. Only that triangle of `x` is read."""
    n = _order("cholesky", x)

    def halved(a: Array) -> Array:
        return tril(a) * (1 - eye(n, dtype=a.dtype) / 2)

    def backward(cotangent: Array, lower: Array, _: Array) -> tuple[Array]:
        once = solve_triangular(lower.mT, halved(lower.mT @ tril(cotangent)))
        twice = solve_triangular(lower.mT, once.mT)
        return (halved(twice + twice.mT),)

    factor = _with_gradient(
        lambda a: float_op("cholesky", blocked.cholesky, a), backward, x.mT if upper else x
    )
    return factor.mT if upper else factor


def _solver(
    name: str,
    definition: Callable[[Array, Array], Array],
    backward: Callable[..., tuple[Array, Array]],
    a: Array,
    b: Array,
    **attributes: Any,
) -> Array:
    """A composite over `a` and columns `b` with the same batch axes. A vector `b` is one column."""
    n, columns = _order(name, a), b[:, None] if b.ndim == 1 else b
    batch = common_shape([a.shape[:-2], columns.shape[:-2]])
    if batch is None or not b.ndim or columns.shape[-2] != n:
        raise ShapeError(
            f"{name} needs n×n matrices, and a vector or matrices of n rows, but got {listed([a, b])}"
        )
    if a.ndim == 2 and batch and isinstance(n, int) and n > LARGEST_REPEATED:
        beside = moveaxis(b, -2, 0)
        x = _solver(name, definition, backward, a, beside.reshape(n, beside.size // n), **attributes)
        return moveaxis(x.reshape(beside.shape), 0, -2)
    if lengths.is_known(columns.shape[-1]) and columns.shape[-1] <= LARGEST_WHOLE:
        _fixed(columns.shape[-1])
    operands = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, columns))
    x = _with_gradient(lambda a, b: float_op(name, definition, a, b, **attributes), backward, *operands)
    return x[..., 0] if b.ndim == 1 else x


@operation
def solve_triangular(a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False) -> Array:
    """The `x` with `a @ x == b`, reading only the lower or the upper triangle of `a`."""
    options: dict[str, Any] = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}

    def backward(cotangent: Array, x: Array, a: Array, _: Array) -> tuple[Array, Array]:
        y = solve_triangular(a.mT, cotangent, lower=not lower, unit_diagonal=unit_diagonal)
        whole, skipped = -(y @ x.mT), int(unit_diagonal)
        return tril(whole, -skipped) if lower else triu(whole, skipped), y

    definition = functools.partial(blocked.substitute, **options)
    return _solver("solve_triangular", definition, backward, a, b, **options)


@operation
def cho_solve(lower: Array, b: Array) -> Array:
    """The `x` with `a @ x == b`, given `lower = cholesky(a)`."""

    def definition(a: Array, b: Array) -> Array:
        return blocked.substitute(a.mT, blocked.substitute(a, b, lower=True), lower=False)

    def backward(cotangent: Array, x: Array, a: Array, _: Array) -> tuple[Array, Array]:
        y, triangle = cho_solve(a, cotangent), tril(a)
        return -tril(y @ (x.mT @ triangle) + x @ (y.mT @ triangle)), y

    return _solver("cho_solve", definition, backward, lower, b)


@operation
def solve(x1: Array, x2: Array, /) -> Array:
    """The `x` with `x1 @ x == x2`, by elimination with partial pivoting."""

    def backward(cotangent: Array, x: Array, a: Array, _: Array) -> tuple[Array, Array]:
        y = solve(a.mT, cotangent)
        return -(y @ x.mT), y

    return _solver("solve", blocked.solve, backward, x1, x2)


@operation
def inv(x: Array, /) -> Array:
    """The inverse of each matrix."""
    n = _order("inv", x)

    def definition(a: Array) -> Array:
        return blocked.solve(a, broadcast_to(eye(n, dtype=a.dtype), a.shape))

    def backward(cotangent: Array, inverse: Array, _: Array) -> tuple[Array]:
        return (-(inverse.mT @ cotangent @ inverse.mT),)

    return _with_gradient(lambda a: float_op("inv", definition, a), backward, x)


@operation
def det(x: Array, /) -> Array:
    """The determinant of each matrix. Its derivative is that of the elimination, and needs no inverse."""
    _order("det", x)

    def definition(a: Array) -> Array:
        packed, _, sign = blocked.lu(a)
        return sign * blocked.diagonals(packed).prod(-1)

    return float_op("det", definition, x)


@operation
def slogdet(x: Array, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its magnitude: 0 and -inf for a singular matrix."""
    _order("slogdet", x)

    def definition(a: Array) -> tuple[Array, Array]:
        packed, _, sign = blocked.lu(widened(a))
        pivots = blocked.diagonals(packed)
        parts = sign * elementwise.sign(pivots).prod(-1), elementwise.log(abs(pivots)).sum(-1)
        return pytree.map(lambda part: converted(part, a.dtype), parts)

    def backward(cotangents: tuple[Array, Array], _: Any, a: Array) -> tuple[Array]:
        return (cotangents[1][..., None, None] * inv(a).mT,)

    return SlogdetResult(*_with_gradient(lambda a: composite("slogdet", definition, a), backward, x))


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
