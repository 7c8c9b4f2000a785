"""NumPy's shorthands for joining, turning and picking out parts of arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.array.core import Array, holds_arrays, to_host
from accy.array.functions import creation, elementwise, selection
from accy.array.functions.manipulation import (
    concat,
    count_to,
    flip,
    moveaxis,
    positional,
    ravel,
    split,
    stack,
    swapaxes,
    two_axes,
)
from accy.array.lengths import Size, greater, index_dtype, lesser
from accy.array.operation import Axes, Axis, Sizes, operation
from accy.array.promotion import as_shape, converted, one_axis
from accy.array.transforms.vmap import vmap
from accy.base import dtypes
from accy.base.errors import ShapeError


@operation
def atleast_1d(x: Array, /) -> Array:
    """`x`, with a scalar as a vector."""
    return x[(None,) * (1 - x.ndim)]


@operation
def atleast_2d(x: Array, /) -> Array:
    """`x`, with a scalar or a vector as one row."""
    return x[(None,) * (2 - x.ndim)]


def append(x: Any, values: Any, axis: Axis | None = None) -> Array:
    """`x` followed by `values`. With no axis both are flattened."""
    return concat([x, values], axis)


@operation
def column_stack(arrays: Sequence[Array], /) -> Array:
    """The arrays side by side. A vector counts as a column."""
    return concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in arrays], 1)


@operation
def dstack(arrays: Sequence[Array], /) -> Array:
    """The arrays one behind the other, along the third axis."""
    return concat([x if x.ndim > 2 else atleast_2d(x)[..., None] for x in arrays], 2)


@operation
def array_split(x: Array, /, indices_or_sections: Any, axis: Axis = 0) -> list[Array]:
    """Like `split`, but where the parts cannot be equal the first ones are one longer."""
    if not isinstance(indices_or_sections, int | np.integer) or indices_or_sections < 1:
        return split(x, indices_or_sections, axis)
    length, longer = divmod(x.shape[one_axis(x, axis)], indices_or_sections)
    cuts = itertools.accumulate(length + (part < longer) for part in range(indices_or_sections - 1))
    return split(x, list(cuts), axis)


def fliplr(x: Any, /) -> Array:
    """`x` with its columns in reverse order."""
    return flip(x, 1)


def flipud(x: Any, /) -> Array:
    """`x` with its rows in reverse order."""
    return flip(x, 0)


@positional
def rot90(x: Array, /, k: int = 1, axes: Axes = (0, 1)) -> Array:
    """`x` turned by `k` right angles, from the first of `axes` towards the second."""
    first, second = two_axes(x, axes)
    for _ in range(k % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


@operation(names="aligned")
def select(condlist: Sequence[Array], choicelist: Sequence[Array], default: Array | int = 0) -> Any:
    """For each element, the choice of the first condition that holds, or else `default`."""
    if len(condlist) != len(choicelist):
        raise ShapeError(
            f"select needs a choice for each of {len(condlist)} conditions, but got {len(choicelist)}"
        )
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = elementwise.where(condition, choice, default)
    return default


def apply_along_axis(function: Callable[..., Any], axis: int, x: Any, *args: Any, **kwargs: Any) -> Array:
    """`function` of each vector along `axis`, by `vmap`. The axes of its result take that axis's place."""
    x = creation.asarray(x)
    at, mapped = one_axis(x, axis), lambda row: function(row, *args, **kwargs)
    for _ in range(x.ndim - 1):
        mapped = vmap(mapped)
    result = mapped(moveaxis(x, at, -1))
    new = range(result.ndim - x.ndim + 1)
    return moveaxis(result, [x.ndim - 1 + n for n in new], [at + n for n in new])


# Indices


@operation
def indices(dimensions: Sizes, dtype: Any = int) -> Array:
    """For each axis of a grid, every element's index along it."""
    shape = as_shape(dimensions)
    return stack([creation.positions(shape, axis) for axis in range(len(shape))]).astype(dtype)


def _as_positions(x: Any) -> Any:
    if not isinstance(x, Array):
        x = creation.asarray(x) if holds_arrays(x) else to_host(x)
    return flatnonzero(x) if x.dtype == dtypes.bool_ else x


def ix_(*vectors: Any) -> tuple[Array, ...]:
    """An index that picks every combination of the positions in the vectors, or where masks hold."""
    return tuple(creation.meshgrid(*map(_as_positions, vectors), indexing="ij", sparse=True))


@operation
def tri(N: Size, M: Size | None = None, k: Size = 0, dtype: Any = None) -> Array:
    """A matrix with ones on and below diagonal `k`, and zeros above."""
    return creation.tril(creation.ones((N, N if M is None else M), dtype), k)


def diag_indices(n: Size, ndim: int = 2) -> tuple[Array, ...]:
    """The index of the main diagonal."""
    return (creation.arange(n),) * ndim


def _lower_triangle(n: Size, k: Size, m: Size, order: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Empty rows come first, then rows that grow by one from `least` elements, then full ones."""
    top, least = greater(-k, 0), greater(k, 0) + 1
    growing = greater(lesser(n - top, m - least + 1), 0)
    sloped = growing * (2 * least + growing - 1) // 2
    count = sloped + greater(n - top - growing, 0) * m
    place = order(count_to(count)).astype(index_dtype(4 * (count + least + top + m)))

    def start(row: Array) -> Array:
        return row * (2 * least + row - 1) >> 1

    # The root of start(row) = place, in a form that does not cancel. Rounding may leave it one off.
    twice, slope = (2 * place).astype("float32"), converted(least - 0.5, dtypes.float32)
    row = (twice / (elementwise.sqrt(twice + slope * slope) + slope)).astype(place.dtype)
    row = row - (start(row) > place) + (start(row + 1) <= place)
    further, column = divmod(place - sloped, m)
    return (
        elementwise.where(place < sloped, row, growing + further).astype(int) + top,
        elementwise.where(place < sloped, place - start(row), column).astype(int),
    )


@operation
def tril_indices(n: Size, k: Size = 0, m: Size | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and below diagonal `k`."""
    return _lower_triangle(n, k, n if m is None else m, lambda places: places)


@operation
def triu_indices(n: Size, k: Size = 0, m: Size | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and above diagonal `k`."""
    m = n if m is None else m
    rows, columns = _lower_triangle(n, m - n - k, m, flip)  # The matrix turned by a half turn.
    return n - 1 - rows, m - 1 - columns


def argwhere(x: Any, /) -> Array:
    """A row of coordinates for each element that is not zero."""
    return stack(selection.nonzero(x), 1)


def flatnonzero(x: Any, /) -> Array:
    """The row-major positions of the elements that are not zero."""
    return selection.nonzero(ravel(x))[0]
