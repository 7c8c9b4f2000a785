"""Summaries of data: weighted means, quantiles, covariances, and reductions that leave out NaN."""

from __future__ import annotations

import math
from typing import Any

from accy.array import named
from accy.array.core import Array
from accy.array.defining import checked
from accy.array.functions import manipulation, reductions, selection
from accy.array.functions.arranging import atleast_2d
from accy.array.functions.elementwise import ceil, clip, floor, isnan, maximum, sqrt, where
from accy.array.functions.products import diagonal
from accy.array.operation import Axes, Axis, operation
from accy.array.promotion import converted, inexact, one_axis, result_type, widened
from accy.base import dtypes
from accy.base.errors import ShapeError


@operation
def ptp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The greatest element over `axis` less the least."""
    return x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims)


@operation
def average(x: Array, /, axis: Axes = None, weights: Array | None = None, *, keepdims: bool = False) -> Array:
    """The mean over `axis`. `weights` broadcast to `x`, or are a vector along that one axis."""
    if weights is None:
        return reductions.mean(x, axis, keepdims=keepdims)
    dtype = inexact(result_type(x, weights))
    if weights.ndim == 1 and x.ndim > 1:
        weights = manipulation.laid_along(weights, x, one_axis(x, axis))
    weights = manipulation.broadcast_to(converted(weights, dtypes.widened(dtype)), x.shape)
    return converted((x * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims), dtype)


@operation(names="own")
def quantile(x: Array, q: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The values below which the shares `q` of the elements lie, interpolated linearly. NaN if there is one.

    The axes of `q` come first.
    """
    if x.names or q.names:
        lengths = named.lengths_by_name([q, x])
        chosen = [axis] if isinstance(axis, str) else x.names or () if axis is None else axis
        plain = named.with_names(x, None), named.with_names(q, None)
        result = quantile(*plain, [named.position(x, name) for name in chosen], keepdims=keepdims)
        return named.with_names(result, [name for name in lengths if keepdims or name not in chosen])
    ordered, at = selection.sorted_over(x, axis, keepdims)
    ordered, q = manipulation.moveaxis(ordered, at, 0), converted(q, dtypes.float64)
    count, *kept = ordered.shape
    if count == 0:
        raise ShapeError(f"{x._form} has no quantile along an empty axis")
    q = checked(q, (q >= 0) & (q <= 1), "a quantile must lie in [0, 1], and a percentile in [0, 100]")
    place = q * (count - 1)
    low, high = (widened(ordered.take(side(place).astype(int), 0, mode="clip")) for side in (floor, ceil))
    share = converted(place - floor(place), low.dtype)[(..., *[None] * len(kept))]
    result = where(low == high, low, low + (high - low) * share)
    return converted(where(isnan(ordered[-1]), math.nan, result), inexact(x.dtype))


@operation(names="own")
def percentile(x: Array, q: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`quantile`, with `q` in percent."""
    return quantile(x, q.astype(dtypes.float64) / 100, axis, keepdims=keepdims)


@operation
def cov(
    x: Array, y: Array | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    """The covariances of the rows of `x` and `y`, or of their columns unless `rowvar`."""
    given = [part for part in (x, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        raise ShapeError(f"cov needs vectors or matrices, but got {named.listed(given)}")
    rows = manipulation.concat([atleast_2d(part if rowvar else part.T) for part in given])
    centred = widened(rows) - widened(rows).mean(1, keepdims=True)
    freedom = maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return converted(centred @ centred.T / freedom, inexact(rows.dtype)).squeeze()


@operation
def corrcoef(x: Array, y: Array | None = None, rowvar: bool = True) -> Array:
    """Pearson's correlation coefficients, laid out as `cov` does."""
    covariances = atleast_2d(cov(x, y, rowvar))
    deviations = sqrt(diagonal(covariances))
    return clip(covariances / deviations[:, None] / deviations, -1, 1).squeeze()


@operation
def nansum(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """`sum`, without the NaNs."""
    return reductions.sum(x, axis, dtype, keepdims=keepdims, where=~isnan(x))


@operation
def nanmean(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """`mean`, without the NaNs."""
    return reductions.mean(x, axis, dtype, keepdims=keepdims, where=~isnan(x))


@operation
def nanvar(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """`var`, without the NaNs."""
    wide = widened(x)
    deviations = where(isnan(x), 0, wide - nanmean(wide, axis, keepdims=True))
    freedom = reductions.count_nonzero(~isnan(x), axis, keepdims=keepdims) - ddof
    total = reductions.sum(deviations * deviations, axis, keepdims=keepdims)
    return converted(where(freedom > 0, total / freedom, math.nan), inexact(x.dtype))


@operation
def nanstd(x: Array, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """`std`, without the NaNs."""
    return converted(sqrt(nanvar(widened(x), axis, ddof=ddof, keepdims=keepdims)), inexact(x.dtype))


def _extreme_number(x: Array, extreme: Any, blank: float, axis: Axis, keepdims: bool) -> Array:
    if x.dtype not in dtypes.FLOATS:
        return extreme(x, axis, keepdims=keepdims)
    found = extreme(where(isnan(x), blank, x), axis, keepdims=keepdims)
    return where(isnan(x).all(axis, keepdims=keepdims), math.nan, found)


@operation
def nanmax(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`max`, without the NaNs, unless there is nothing else."""
    return _extreme_number(x, reductions.max, -math.inf, axis, keepdims)


@operation
def nanmin(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`min`, without the NaNs, unless there is nothing else."""
    return _extreme_number(x, reductions.min, math.inf, axis, keepdims)
