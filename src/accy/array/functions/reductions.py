"""Reductions and running totals along axes."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

from accy.array import lengths
from accy.array.context import as_dtype
from accy.array.core import Array, node_of, wrap
from accy.array.functions import elementwise, manipulation
from accy.array.functions.creation import full, positions
from accy.array.lengths import Size
from accy.array.operation import Axes, Axis, operation
from accy.array.promotion import converted, inexact, many_axes, one_axis, result_type, widened
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import identity
from accy.base.errors import ShapeError
from accy.tensor import build
from accy.tensor import primitives as p

# A row up to this long is still in cache, or in registers, for a second sweep. A longer one goes by pieces.
_CACHED_ROW, _PIECE = 2**15, 2**10


def _reduce(x: Array, combine: str, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Array:
    axes, node = many_axes(x, axis), node_of(x, dtype)
    node = build.reduce(node, elementwise.combiner(combine, node.dtype), axes)
    kept = [1 if a in axes else n for a, n in enumerate(x._form.shape)]
    return wrap(build.reshape(node, kept) if keepdims else node)


def _total_type(x: Array, dtype: Any) -> DType:
    """The type that `x` is summed in. Bools and integers widen to 64 bits."""
    if dtype is not None or x.dtype in dtypes.FLOATS:
        return x.dtype if dtype is None else as_dtype(dtype)
    return dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64


def _count(x: Array, axis: Axes) -> Size:
    return math.prod(x.shape[a] for a in many_axes(x, axis))


def _masked(x: Array, where: Array | None, blank: Any) -> Array:
    if where is None:
        return x
    return elementwise.where(manipulation.broadcast_to(where, x.shape), x, converted(blank, x.dtype))


@operation
def sum(
    x: Array,
    /,
    axis: Axes = None,
    dtype: DType | None = None,
    *,
    keepdims: bool = False,
    where: Array | None = None,
) -> Array:
    """The sum over `axis` of the elements `where` a mask holds, as accurate as blocked pairwise sums."""
    terms, total = _masked(x, where, 0), _total_type(x, dtype)
    if x.dtype == dtypes.bool_ and total == dtypes.int64:  # A count takes narrower lanes if it fits them.
        return converted(_reduce(terms, "add", axis, keepdims, lengths.index_dtype(terms.size)), total)
    return _reduce(terms, "add", axis, keepdims, total)


@operation
def prod(x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False) -> Array:
    """The product over `axis`."""
    return _reduce(x, "multiply", axis, keepdims, _total_type(x, dtype))


def _extreme(
    x: Array,
    combine: str,
    axis: Axes,
    keepdims: bool,
    initial: Array | None = None,
    where: Array | None = None,
) -> Array:
    if initial is not None:
        found = _reduce(_masked(x, where, initial), combine, axis, keepdims)
        return wrap(elementwise.compute(combine, found, converted(initial, x.dtype)))
    if where is not None or builtins.any(x.shape[a] < 1 for a in many_axes(x, axis)):
        raise ShapeError(
            f"{x._form} has no {combine} along an empty axis, or under a mask, without `initial`"
        )
    return _reduce(x, combine, axis, keepdims)


def _extreme_function(name: str, combine: str, adjective: str) -> Callable[..., Array]:
    def function(
        x: Array,
        /,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        initial: Array | None = None,
        where: Array | None = None,
    ) -> Array:
        return _extreme(x, combine, axis, keepdims, initial, where)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"The {adjective} element over `axis`, or NaN if there is one. Ties share the gradient."
    )
    return operation(function)


max = _extreme_function("max", "maximum", "greatest")
min = _extreme_function("min", "minimum", "least")


@operation
def any(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether any element over `axis` is not zero."""
    return _reduce(x, "maximum", axis, keepdims, dtypes.bool_)


@operation
def all(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether no element over `axis` is zero."""
    return _reduce(x, "minimum", axis, keepdims, dtypes.bool_)


@operation
def count_nonzero(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements over `axis` are not zero."""
    return sum(converted(x, dtypes.bool_), many_axes(x, axis), keepdims=keepdims)


@operation
def mean(
    x: Array,
    /,
    axis: Axes = None,
    dtype: DType | None = None,
    *,
    keepdims: bool = False,
    where: Array | None = None,
) -> Array:
    """The average over `axis`, of the elements `where` a mask holds."""
    dtype = inexact(x.dtype) if dtype is None else as_dtype(dtype)
    total = sum(x, axis, dtypes.widened(inexact(dtype)), keepdims=keepdims, where=where)
    if where is None:
        return converted(total / _count(x, axis), dtype)
    return converted(
        total / count_nonzero(manipulation.broadcast_to(where, x.shape), axis, keepdims=keepdims), dtype
    )


def _variance(x: Array, axis: Axes, correction: float, keepdims: bool) -> Array:
    x = widened(x) if x.dtype in dtypes.FLOATS else converted(x, dtypes.float64)
    deviations = x - mean(x, axis, keepdims=True)
    freedom = elementwise.maximum(converted(_count(x, axis) - correction, x.dtype), 0)
    return sum(deviations * deviations, axis, keepdims=keepdims) / freedom


@operation
def var(
    x: Array, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Array:
    """The variance over `axis`, with `count - correction` as the divisor. `ddof` is NumPy's name for that."""
    return converted(_variance(x, axis, correction or ddof, keepdims), inexact(x.dtype))


@operation
def std(
    x: Array, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    return converted(elementwise.sqrt(_variance(x, axis, correction or ddof, keepdims)), inexact(x.dtype))


def _first_extreme_in_one_pass(x: Array, combine: str, axis: int, keepdims: bool) -> Array:
    """The least of integers whose high half ranks an element, and whose low half is its position."""
    if x.dtype in dtypes.FLOATS:
        size = wrap(p.bitcast(node_of(abs(converted(x, dtypes.float32))), dtype=dtypes.int32))
        first = x > 0 if combine == "maximum" else x < 0
        rank = elementwise.where(elementwise.isnan(x), -(2**31), elementwise.where(first, -size, size))
    else:
        rank = converted(x, dtypes.int64) - (2**31 if x.dtype == dtypes.uint32 else 0)
        rank = ~rank if combine == "maximum" else rank
    keys = converted(rank, dtypes.int64) << 32 | positions(x.shape, axis)
    return _reduce(keys, "minimum", axis, keepdims) & (2**32 - 1)


def _first_extreme_by_pieces(x: Array, combine: str, keepdims: bool) -> Array:
    """Finds the extreme of each piece of the last axis, and searches only the first piece that is best."""
    *outer, length = x.shape
    last, count = length - _PIECE, length // _PIECE
    pieces = manipulation.reshape(x[..., : count * _PIECE], (*outer, count, _PIECE))
    extremes = [_reduce(pieces, combine, -1, False), _reduce(x[..., last:], combine, -1, True)]
    start = elementwise.minimum(
        _first_extreme(manipulation.concat(extremes, -1), combine, -1, True) * _PIECE, last
    )
    places = start + positions((*outer, _PIECE), x.ndim - 1)
    rows = [node_of(positions(places.shape, axis)) for axis in range(x.ndim - 1)]
    piece = wrap(p.gather(node_of(x), *rows, node_of(places), axes=tuple(range(x.ndim))))
    found = start + _first_extreme(piece, combine, -1, True)
    return found if keepdims else manipulation.reshape(found, outer)


def _first_extreme(x: Array, combine: str, axis: Axis | None, keepdims: bool) -> Array:
    if axis is None:
        first = _first_extreme(manipulation.ravel(x), combine, 0, False)
        return manipulation.reshape(first, (1,) * x.ndim * keepdims)
    at = one_axis(x, axis)
    length = lengths.extent_of(x.shape[at])
    is_last, looks_long = at == x.ndim - 1, extents.estimate(length) > _CACHED_ROW
    if is_last and looks_long and lengths.is_known(x.shape[at]) and x.shape[at] > _CACHED_ROW:
        return _first_extreme_by_pieces(x, combine, keepdims)
    leaves_cache = looks_long or not is_last
    if leaves_cache and x.itemsize <= 4 and extents.at_most(1, length) and extents.at_most(length, 2**32):
        return _first_extreme_in_one_pass(x, combine, at, keepdims)
    found = (x == _extreme(x, combine, at, keepdims=True)) | elementwise.isnan(x)
    dtype = lengths.index_dtype(x.shape[at])
    candidates = elementwise.where(
        found, converted(positions(x.shape, at), dtype), identity("minimum", dtype)
    )
    return converted(_reduce(candidates, "minimum", at, keepdims), dtypes.int64)


@operation
def argmax(x: Array, /, axis: Axis | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first greatest element along `axis`, or of the first NaN."""
    return _first_extreme(x, "maximum", axis, keepdims)


@operation
def argmin(x: Array, /, axis: Axis | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first least element along `axis`, or of the first NaN."""
    return _first_extreme(x, "minimum", axis, keepdims)


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere."""
    return all(elementwise.isclose(a, b, rtol, atol, equal_nan))


@operation(names="aligned")
def array_equal(a: Array, b: Array) -> Array:
    """Whether the shapes and all the elements are equal."""
    return all(a == b) if a.shape == b.shape else full((), False)


# Running totals


def _cumulative(x: Array, combine: str, axis: Axis | None, include_initial: bool) -> Array:
    if axis is None and x.ndim > 1:
        raise ShapeError(f"a running total of {x._form} needs an axis")
    x, at = (manipulation.ravel(x), 0) if axis is None else (x, one_axis(x, axis))
    totals = p.cumulative(node_of(x), combine=elementwise.combiner(combine, x.dtype), axis=at)
    if include_initial:
        totals = build.pad_axis(totals, at, 1, totals.shape[at] + 1, identity(combine, x.dtype))
    return wrap(totals)


@operation
def cumulative_sum(
    x: Array, /, axis: Axis | None = None, dtype: DType | None = None, *, include_initial: bool = False
) -> Array:
    """The running sum along `axis`, led by a 0 if `include_initial`."""
    return _cumulative(converted(x, _total_type(x, dtype)), "add", axis, include_initial)


@operation
def cumulative_prod(
    x: Array, /, axis: Axis | None = None, dtype: DType | None = None, *, include_initial: bool = False
) -> Array:
    """The running product along `axis`, led by a 1 if `include_initial`."""
    return _cumulative(converted(x, _total_type(x, dtype)), "multiply", axis, include_initial)


@operation
def cumulative_max(x: Array, /, axis: Axis | None = None, *, include_initial: bool = False) -> Array:
    """The running maximum along `axis`, led by the dtype's least value if `include_initial`."""
    return _cumulative(x, "maximum", axis, include_initial)


@operation
def cumulative_min(x: Array, /, axis: Axis | None = None, *, include_initial: bool = False) -> Array:
    """The running minimum along `axis`, led by the dtype's greatest value if `include_initial`."""
    return _cumulative(x, "minimum", axis, include_initial)


@operation
def cumsum(x: Array, /, axis: Axis | None = None, dtype: DType | None = None) -> Array:
    """NumPy's `cumulative_sum`, which with no axis flattens `x`."""
    return cumulative_sum(manipulation.ravel(x) if axis is None else x, axis, dtype)


@operation
def cumprod(x: Array, /, axis: Axis | None = None, dtype: DType | None = None) -> Array:
    """NumPy's `cumulative_prod`, which with no axis flattens `x`."""
    return cumulative_prod(manipulation.ravel(x) if axis is None else x, axis, dtype)


@operation(names="own")
def diff(
    x: Array, /, n: int = 1, axis: Axis = -1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    """The differences between neighbours along `axis`, taken `n` times."""
    if n < 0:
        raise ShapeError(f"diff needs an order of at least 0, but got {n}")

    def part(array: Array, *ends: int | None) -> Array:
        return array[{axis: slice(*ends)}] if x.names else manipulation.cut(array, one_axis(x, axis), *ends)

    def filled(edge: Array) -> Array:
        if edge.ndim:
            return edge
        shape = (
            dict(zip(x.names, x.shape, strict=True)) | {axis: 1}
            if x.names
            else build.replaced(x.shape, one_axis(x, axis), 1)
        )
        return full(shape, edge, result_type(x, edge))

    pieces = [filled(piece) for piece in (prepend, x, append) if piece is not None]
    result = manipulation.concat(pieces, axis) if n else x
    for _ in range(n):
        later, earlier = part(result, 1, None), part(result, None, -1)
        result = later != earlier if result.dtype == dtypes.bool_ else later - earlier
    return result
