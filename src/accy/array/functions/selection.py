"""Sorting, searching and filtering. Those whose result's shape depends on the data only run eagerly."""

from __future__ import annotations

import math
from typing import Any

from accy.array import lengths, named
from accy.array.core import Array, form_of, node_of, wrap
from accy.array.defining import checked
from accy.array.functions import elementwise, manipulation, reductions
from accy.array.functions.creation import full, positions
from accy.array.lengths import Size, extent_of
from accy.array.operation import Axes, Axis, Sizes, operation
from accy.array.promotion import as_shape, converted, many_axes, one_axis, result_type
from accy.array.tracing import composite
from accy.base import dtypes, extents
from accy.base.errors import DTypeError, ShapeError, TracingError
from accy.tensor import primitives as p

# A search first finds which of so many parts of the table a value is in. That needs no gathers, as every
# value is compared with the same entries.
_PARTS = 16


def rows_at(x: Array, indices: Array, axis: int) -> Array:
    """`take_along_axis` for indices that are in range and of the full shape. Call it while tracing."""
    grid = [indices if other == axis else positions(indices.shape, other) for other in range(x.ndim)]
    return wrap(p.gather(node_of(x), *map(node_of, grid), axes=tuple(range(x.ndim))))


@operation
def argsort(x: Array, /, axis: Axis | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort `x` along `axis`. It is always stable, and NaN is the greatest value."""
    x, at = (manipulation.ravel(x), 0) if axis is None else (x, one_axis(x, axis))
    return wrap(p.argsort(node_of(x), axis=at, descending=bool(descending)))


@operation
def sort(x: Array, /, axis: Axis | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """`x` sorted along `axis`. It is always stable, and NaN is the greatest value."""
    x, at = (manipulation.ravel(x), 0) if axis is None else (x, one_axis(x, axis))

    def definition(x: Array) -> Array:
        return rows_at(x, argsort(x, at, descending=descending), at)

    return composite("sort", definition, x, axis=at, descending=bool(descending))


@operation
def top_k(x: Array, k: Size, *, axis: Axis = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest, or smallest, elements along `axis` in order, and their positions."""
    at = one_axis(x, axis)
    if k < 0 or (lengths.is_known(x.shape[at]) and k > x.shape[at]):
        raise ShapeError(f"top_k cannot take {k} elements from axis {axis} of {x._form}")

    def definition(x: Array) -> tuple[Array, Array]:
        indices = manipulation.window(argsort(x, at, descending=largest), at, 0, k)
        return rows_at(x, indices, at), indices

    return composite("top_k", definition, x, axis=at, largest=bool(largest))


@operation(names="own")
def searchsorted(x1: Array, x2: Array, /, side: str = "left", sorter: Array | None = None) -> Array:
    """Where each element of `x2` would go in the sorted vector `x1`: "left" or "right" of ties."""
    if x1.ndim != 1 or side not in ("left", "right"):
        raise ShapeError(
            f"searchsorted needs a vector and 'left' or 'right', but got {x1._form} and {side!r}"
        )
    dtype, table = result_type(x1, x2), named.with_names(x1, None)
    if x2._form.weak and x2.dtype in dtypes.FLOATS and x1.dtype not in dtypes.FLOATS:
        dtype = dtypes.float64  # As in a comparison, the integers are not rounded to the default float.
    table = table if sorter is None else table[named.with_names(sorter, None)]

    def definition(table: Array, values: Array) -> Array:
        (length,) = table.shape
        longest = extents.bounds(extent_of(length))[1]

        def passes(count: Array) -> Array:
            """Whether a value goes after so many entries. Beyond the table, its last entry repeats."""
            entry = wrap(p.gather(node_of(table), node_of(count - 1), axes=(0,)))
            if side == "left":
                return ~(entry >= values) & (entry == entry)
            return (entry <= values) | elementwise.isnan(values)

        found = full(values.shape, 0, lengths.index_dtype(2 * length + _PARTS))
        part = converted(length // _PARTS + 1, found.dtype)
        for number in range(1, min(_PARTS, longest + 1)):
            found = elementwise.where(passes(part * number), part * number, found)
        for bit in reversed(range((longest // _PARTS).bit_length())):
            found = elementwise.where(passes(found + 2**bit), found + 2**bit, found)
        return elementwise.minimum(converted(found, dtypes.int64), length)

    found = composite("searchsorted", definition, converted(table, dtype), converted(x2, dtype), side=side)
    return named.with_names(found, x2.names)


@operation(names="own")
def compact(
    x: Array, mask: Array, *, size: Size | None = None, fill_value: Array | int = 0
) -> tuple[Array, Array]:
    """`x[mask]` padded with `fill_value`, or cut, to the length `size`; and how often the mask is true.

    The mask covers the leading axes of `x`, and `size` is by default its size. A named mask has one axis.
    """
    if mask.dtype != dtypes.bool_:
        raise DTypeError(f"compact needs a bool mask, but got {mask._form}")
    if x.names or mask.names:
        values = manipulation.axis_first(
            x, mask, lambda x, mask: compact(x, mask, size=size, fill_value=fill_value)[0]
        )
        return values, reductions.sum(mask)
    if x.shape[: mask.ndim] != mask.shape:
        raise ShapeError(f"compact needs a mask for the leading axes, but got {named.listed([x, mask])}")
    room = mask.size if size is None else size

    def definition(rows: Array, mask: Array, fill: Array) -> tuple[Array, Array]:
        places = reductions.cumulative_sum(mask, dtype=lengths.index_dtype(mask.size)) - 1
        empty = node_of(full((room, *rows.shape[1:]), fill))
        index = node_of(elementwise.where(mask, places, -1))
        values = p.scatter(empty, node_of(rows), index, axes=(0,), combine=None, unique=True)
        return wrap(values), reductions.sum(mask)

    rows = manipulation.reshape(x, (mask.size, *x.shape[mask.ndim :]))
    return composite("compact", definition, rows, manipulation.ravel(mask), converted(fill_value, x.dtype))


def true_count(x: Any, function: str) -> int:
    """How many elements of `x` are not zero, for a function whose result has that length."""
    return length_from(reductions.count_nonzero(x), x, function)


def length_from(count: Array, x: Any, function: str) -> int:
    """A count among the elements of `x`, as the length of a function's result."""
    try:
        return int(count)
    except TracingError:
        raise TracingError(
            f"the shape of {function} depends on the elements of {form_of(x)}, which a traced function does "
            "not know; use accy.compact, which pads its result to a fixed size"
        ) from None


def nonzero(x: Any, /) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero."""
    return _nonzero(x, true_count(x, "nonzero"))


@operation
def _nonzero(x: Array, count: Size) -> tuple[Array, ...]:
    if not x.ndim:
        raise ShapeError(f"nonzero needs at least one axis, but got {x._form}")
    flat, _ = compact(
        manipulation.count_to(x.size), manipulation.ravel(converted(x, dtypes.bool_)), size=count
    )
    return _coordinates(flat, x.shape)


@operation(names="own")
def unravel_index(indices: Array, shape: Sizes) -> tuple[Array, ...]:
    """For each axis of `shape`, the coordinates of the elements at the row-major positions `indices`."""
    if indices.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"unravel_index needs integers, but got {indices._form}")
    flat, shape = indices.astype(dtypes.int64), as_shape(shape)
    inside = (flat >= 0) & (flat < math.prod(shape))
    flat = checked(flat, inside, "a position to unravel lies outside the shape", bounds=True)
    return _coordinates(flat, shape)


def _coordinates(flat: Array, shape: tuple[Size, ...]) -> tuple[Array, ...]:
    rest, coordinates = flat, []
    for length in reversed(shape[1:]):
        rest, coordinate = rest // length, rest % length
        coordinates.append(coordinate)
    return (rest, *reversed(coordinates))[: len(shape)]


def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where `condition` holds and `x2` elsewhere; with neither, `nonzero(condition)`."""
    if (x1 is None) != (x2 is None):
        raise DTypeError("where needs both x1 and x2, or neither")
    return nonzero(condition) if x1 is None else elementwise.where(condition, x1, x2)


@operation
def median(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element over `axis`, or the mean of the middle two. NaN if there is one."""
    ordered, at = sorted_over(x, axis, keepdims)
    length = ordered.shape[at]
    if length == 0:
        return reductions.mean(ordered, at)
    middle = reductions.mean(manipulation.window(ordered, at, (length - 1) // 2, 2 - length % 2), at)
    last = manipulation.window(ordered, at, length - 1, 1).squeeze(at)
    return elementwise.where(elementwise.isnan(last), math.nan, middle)


def sorted_over(x: Array, axis: Axes, keepdims: bool) -> tuple[Array, int]:
    """`x` with these axes made one and sorted, and its position among the axes of a reduction's result."""
    axes = sorted(many_axes(x, axis))
    at = axes[0] if axes else 0
    kept = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    together = manipulation.moveaxis(x, axes, range(at, at + len(axes)))
    return sort(together.reshape((*kept[:at], math.prod(x.shape[a] for a in axes), *kept[at:])), at), at
