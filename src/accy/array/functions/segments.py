"""Combining elements by group: segment reductions, bin counts and histograms."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from accy.array import named
from accy.array.context import is_tracing
from accy.array.core import Array, form_of, node_of, wrap
from accy.array.defining import checked
from accy.array.functions import elementwise, manipulation, reductions, selection
from accy.array.functions.creation import asarray, full
from accy.array.functions.elementwise import where
from accy.array.functions.subscripts import in_range
from accy.array.lengths import Size, index_dtype
from accy.array.operation import operation
from accy.array.promotion import converted, inexact
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.elementwise import identity
from accy.base.errors import DTypeError, ShapeError, TracingError
from accy.tensor import primitives as p


def _grouped(data: Array, ids: Array, count: Size, combine: str) -> Array:
    """Combines the rows of `data` by their ids. Rows whose id is out of range are dropped."""
    data = converted(data, dtypes.int64) if data.dtype == dtypes.bool_ and combine == "add" else data
    empty = full((count, *data.shape[ids.ndim :]), identity(combine, data.dtype), data.dtype)
    return wrap(
        p.scatter(node_of(empty), node_of(data), node_of(ids), axes=(0,), combine=combine, unique=False)
    )


def _integers(x: Array, what: str) -> Array:
    if x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{what} must be integers, but got {x._form}")
    return converted(x, dtypes.int32 if x.dtype == dtypes.int32 else dtypes.int64)


@operation(names="own")
def _by_ids(data: Array, ids: Array, count: Size, combine: str) -> Array:
    if data.names or ids.names:
        return manipulation.axis_first(data, ids, lambda data, ids: _by_ids(data, ids, count, combine))
    if data.shape[: ids.ndim] != ids.shape:
        raise ShapeError(f"segments need an id for each row, but got {named.listed([data, ids])}")
    ids = in_range(
        _integers(ids, "segment ids"), count, "a segment id is negative, or not below the number of segments"
    )
    return composite(
        "segment_reduce", lambda data, ids: _grouped(data, ids, count, combine), data, ids, combine=combine
    )


@operation
def _by_offsets(data: Array, offsets: Array, combine: str) -> Array:
    if not data.ndim or offsets.ndim != 1 or offsets.size < 1:
        raise ShapeError(
            f"segments need rows and a vector of offsets, but got {named.listed([data, offsets])}"
        )
    offsets = in_range(_integers(offsets, "offsets"), data.shape[0] + 1, "an offset lies outside the data")
    offsets = checked(offsets, reductions.diff(offsets, prepend=0) >= 0, "offsets must not decrease")
    return between_offsets(data, offsets, combine)


def between_offsets(data: Array, offsets: Array, combine: str) -> Array:
    """Combines the rows between offsets that are known to ascend. Call it while tracing."""

    def definition(data: Array, offsets: Array) -> Array:
        return _grouped(data, manipulation.runs(offsets, data.shape[0]) - 1, offsets.size - 1, combine)

    return composite("ragged_reduce", definition, data, offsets, combine=combine)


def _segments(combine: str, data: Any, ids: Any, num_segments: Size | None, offsets: Any) -> Array:
    if offsets is not None and ids is None and num_segments is None:
        return _by_offsets(data, offsets, combine)
    if offsets is None and ids is not None and num_segments is not None:
        return _by_ids(data, ids, num_segments, combine)
    raise DTypeError("segments are given either by `ids` and `num_segments`, or by `offsets` alone")


def segment_sum(
    data: Any, ids: Any = None, *, num_segments: Size | None = None, offsets: Any = None
) -> Array:
    """The sum of the rows of `data` that have each id, or of the rows `offsets[i]:offsets[i + 1]`.

    Named ids have one axis, which in the result runs over the segments.
    """
    return _segments("add", data, ids, num_segments, offsets)


def segment_max(
    data: Any, ids: Any = None, *, num_segments: Size | None = None, offsets: Any = None
) -> Array:
    """Like `segment_sum`, but the greatest element. An empty segment gives the dtype's least value."""
    return _segments("maximum", data, ids, num_segments, offsets)


def segment_min(
    data: Any, ids: Any = None, *, num_segments: Size | None = None, offsets: Any = None
) -> Array:
    """Like `segment_sum`, but the least element. An empty segment gives the dtype's greatest value."""
    return _segments("minimum", data, ids, num_segments, offsets)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0, *, length: Size | None = None) -> Array:
    """How often each of 0, 1, ... occurs in the vector `x`, or the sum of its weights.

    Inside `jit`, give the result's `length`.
    """
    if length is None:
        if is_tracing():
            raise TracingError(
                "the length of bincount depends on the data; in a traced function, pass `length=`"
            )
        x = x if isinstance(x, Array) else asarray(x)
        if (length := int(_bins_for(x))) < 0:
            raise ShapeError(f"bincount needs values of at least 0, but got {reductions.min(x)}")
        length = max(length, minlength)
    return _bincount(x, weights, length)


@operation(names="own")
def _bins_for(x: Array) -> Array:
    """One more than the greatest element, or -1 if any is negative."""
    if not x.size:
        return full((), 0)
    return where(reductions.min(x) < 0, -1, converted(reductions.max(x), dtypes.int64) + 1)


@operation(names="aligned")
def _bincount(x: Array, weights: Array | None, length: Size) -> Array:
    if x.ndim != 1:
        raise ShapeError(f"bincount needs a vector, but got {x._form}")
    ids = converted(x, dtypes.int32) if x.dtype == dtypes.bool_ or not x.size else x
    if weights is None:
        return converted(_by_ids(_ones_to_count(x), ids, length, "add"), dtypes.int64)
    return _by_ids(converted(weights, inexact(weights.dtype)), ids, length, "add")


def _ones_to_count(x: Array) -> Array:
    """Narrow counts make smaller tables, and quicker atomics."""
    return full(x.shape, 1, index_dtype(x.size))


def histogram(x: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> tuple[Array, Array]:
    """NumPy's `(counts, edges)`. `bins` is a number of equal bins over `range`, or their ascending edges."""
    if type(bins) is not int and np.ndim(bins):
        return _histogram(x, bins if isinstance(bins, Array) else np.asarray(bins), weights, False)
    if isinstance(bins, str) or operator.index(bins) < 1:
        raise ShapeError(f"a histogram needs edges, or a number of bins above 0, but got {bins!r}")
    if range is None:
        return _histogram(x, _edges_of_data(x, bins), weights, True)
    at_hand = isinstance(x, Array) and not is_tracing()
    form, device = (x._form, x.device) if at_hand else (form_of(x), None)
    return _histogram(x, _even_edges(form.dtype, device, int(bins), *map(_number, range)), weights, True)


@functools.lru_cache(maxsize=64, typed=True)
def _even_edges(dtype: DType, device: str | None, bins: int, *span: Any) -> Array | np.ndarray:
    """For data of `dtype`. They are kept on its `device`, if that is known, which saves a copy a call."""
    try:
        edges = np.histogram_bin_edges(np.empty(0, _edge_dtype(dtype)), bins, span)
    except ValueError as error:
        raise ShapeError(f"a histogram cannot have {bins} bins over {span}: {error}") from None
    return asarray(edges, device=device) if device else edges


def _number(x: Any) -> Any:
    return np.asarray(x)[()] if isinstance(x, (Array, np.ndarray)) else x


def _edge_dtype(dtype: DType) -> DType:
    return dtypes.widened(dtype) if dtype in dtypes.FLOATS else dtypes.float64


@operation(names="own")
def _edges_of_data(x: Array, bins: Size) -> Array:
    """The arithmetic of NumPy's `linspace`, step for step, between the extremes of `x`."""
    x = converted(x, _edge_dtype(x.dtype))
    low, high = (reductions.min(x), reductions.max(x)) if x.size else (full((), v, x.dtype) for v in (0, 1))
    margin = where(low == high, converted(0.5, x.dtype), 0)
    low, high = low - margin, high + margin
    width = checked(
        (high - low) / bins,
        elementwise.isfinite(high - low),
        "a histogram's data must be finite, or its range given",
    )
    index = manipulation.count_to(bins + 1)
    rounded = elementwise.maximum(converted(index, x.dtype) * width, 0)  # The maximum rules out an FMA.
    return where(index == bins, high, rounded + low)


@operation(names="own")
def _histogram(x: Array, edges: Array, weights: Array | None, even: bool) -> tuple[Array, Array]:
    if weights is not None and (x.names or weights.names):
        x, weights = named.in_one_order([x, weights])
    if edges.ndim != 1 or edges.size < 2 or (weights is not None and weights.shape != x.shape):
        given = named.listed(array for array in (x, edges, weights) if array is not None)
        raise ShapeError(
            f"a histogram needs a vector of edges and a weight for each element, but got {given}"
        )
    edges, bins = named.with_names(edges, None), edges.size - 1
    if not even:
        edges = checked(
            edges, reductions.diff(edges, prepend=edges[:1]) >= 0, "a histogram's edges must ascend"
        )
    dtype = np.promote_types(_edge_dtype(x.dtype), _edge_dtype(edges.dtype))

    def definition(x: Array, edges: Array, weights: Array) -> Array:
        def edge(index: Array) -> Array:
            return manipulation.along(edges, 0, index)

        if even:  # Arithmetic finds the bin or its neighbour, and the edges settle which.
            guess = converted((x - edges[0]) / (edges[-1] - edges[0]) * bins, dtypes.int32)
            guess = elementwise.clip(guess, 0, bins - 1)
            index = guess - (x < edge(guess)) + (x >= edge(guess + 1))
        else:
            index = selection.searchsorted(edges, x, "right") - 1
        inside = (x >= edges[0]) & (x <= edges[-1])
        return _grouped(weights, where(inside, elementwise.minimum(index, bins - 1), -1), bins, "add")

    values = manipulation.ravel(converted(x, dtype))
    amounts = _ones_to_count(values) if weights is None else manipulation.ravel(wrap(node_of(weights)))
    counts = composite("histogram", definition, values, converted(edges, dtype), amounts, even=even)
    edges = elementwise.copysign(edges, edges) if even else edges  # A copy, as later calls share them.
    return converted(counts, dtypes.int64) if weights is None else counts, edges
