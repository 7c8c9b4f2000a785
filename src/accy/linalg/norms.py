"""Norms, traces and the cross product."""

from __future__ import annotations

import math
from typing import Any

from accy.array.core import Array
from accy.array.functions import products
from accy.array.functions.elementwise import sqrt, where
from accy.array.functions.manipulation import stack, two_axes, unstack
from accy.array.named import listed
from accy.array.operation import Axes, Axis, operation
from accy.array.promotion import converted, inexact, many_axes, one_axis, widened
from accy.base.errors import ShapeError


@operation
def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """The `ord`-norm over `axis`. Its gradient at 0 is 0."""
    wide = widened(x)
    if ord == 0:
        norms = (wide != 0).sum(axis, keepdims=keepdims)
    elif ord == math.inf and any(isinstance(n, int) and n == 0 for n in x.shape):
        norms = wide.sum(axis, keepdims=keepdims)
    elif math.isinf(ord):
        norms = (abs(wide).max if ord > 0 else abs(wide).min)(axis, keepdims=keepdims)
    elif ord == 1:
        norms = abs(wide).sum(axis, keepdims=keepdims)
    else:
        total = (wide * wide if ord == 2 else abs(wide) ** ord).sum(axis, keepdims=keepdims)
        zero = (total == 0) & (ord > 0)
        safe = where(zero, 1, total)  # The root's derivative at 0 is infinite.
        norms = where(zero, 0, sqrt(safe) if ord == 2 else safe ** (1 / ord))
    return converted(norms, inexact(x.dtype))


@operation
def matrix_norm(
    x: Array, /, *, keepdims: bool = False, ord: float | str = "fro", axis: Axes = (-2, -1)
) -> Array:
    """The Frobenius norm, or the greatest (1, inf) or least (-1, -inf) sum over a column or a row."""
    rows, columns = two_axes(x, axis)
    if ord == "fro":
        return vector_norm(x, axis=axis, keepdims=keepdims)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ShapeError(f"the matrix norms are 'fro', ±1 and ±inf; the others need an SVD, but got {ord!r}")
    sums = abs(widened(x)).sum(rows if abs(ord) == 1 else columns, keepdims=True)
    extreme = vector_norm(sums, axis=axis, keepdims=keepdims, ord=math.copysign(math.inf, ord))
    return converted(extreme, inexact(x.dtype))


@operation
def norm(x: Array, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """NumPy's `norm`: of vectors along one axis or matrices over two; by default, of all the elements."""
    axes = many_axes(x, axis)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"the norm {ord!r} does not apply to the axes {axes} of {x._form}")
    return matrix_norm(x, keepdims=keepdims, ord=ord, axis=axes)


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix."""
    return products.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal of each matrix."""
    return products.trace_sum(x, offset, -2, -1, dtype)


@operation
def cross(x1: Array, x2: Array, /, *, axis: Axis = -1) -> Array:
    """The cross products of 3-vectors along `axis`."""
    if any(x.shape[one_axis(x, axis)] != 3 for x in (x1, x2)):
        raise ShapeError(f"cross needs the length 3 on axis {axis}, but got {listed([x1, x2])}")
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
