"""Distributions. Each computes in at least float32, and `shape` may be a dict that names the axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes

import accy
from accy import Array
from accy.array.context import as_dtype
from accy.array.defining import checked
from accy.array.lengths import Size
from accy.array.named import lengths_by_name, listed, position, with_names
from accy.array.operation import Axis, Sizes, operation
from accy.array.promotion import as_shape, broadcast_shape, inexact, one_axis
from accy.base import dtypes
from accy.base.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from accy.base.errors import DTypeError, ShapeError
from accy.base.scramblers import halves, joined
from accy.random.keys import bits, laid_out, words, words_at

FARTHEST_TAIL = 7.0
"""In standard deviations. Beyond it, float64 has too few values of the normal distribution function."""

_NEXT_TRY = 2**44
"""How far apart in a key's stream the tries of one draw lie: further than any array is long."""


def _floats(name: str, dtype: Any) -> tuple[DType, DType]:
    """The dtype that the user asked for, and the one to compute in."""
    dtype = as_dtype(float if dtype is None else dtype)
    if dtype not in dtypes.FLOATS:
        raise DTypeError(f"random.{name} gives floats, not {dtype}")
    return dtype, dtypes.widened(dtype)


def _shape_for(shape: Sizes, *parameters: Array) -> Sizes:
    """`shape`, which the parameters must broadcast to, or if that is None their own."""
    named = any(x.names for x in parameters)
    if shape is None:
        return lengths_by_name(parameters) if named else broadcast_shape("random", *parameters)
    example = accy.zeros(shape)
    whole = _shape_for(None, example, *parameters)
    if whole != (shape if isinstance(shape, dict) else as_shape(shape)):
        raise ShapeError(f"the parameters {listed(parameters)} do not fit the shape {shape}")
    return shape


def _raw(key: Array, shape: Sizes, dtype: DType) -> Array:
    """Random bits, as many for each element as the float `dtype` has."""
    return bits(key, shape, uint64 if dtype == float64 else uint32)


def _digits(raw: Array, count: int) -> Array:
    """Whole numbers of `count` bits, as floats that hold them exactly."""
    signed, dtype = (int64, float64) if raw.dtype == uint64 else (int32, float32)
    return (raw >> (8 * raw.dtype.itemsize - count)).astype(signed).astype(dtype)


def _open_fraction(raw: Array, low: int = 0) -> Array:
    """Uniform on (low, 1) and symmetric about its middle, so that logarithms and quantiles are finite."""
    digits = ml_dtypes.finfo(float64 if raw.dtype == uint64 else float32).nmant
    step = (1 - low) * 2.0**-digits
    return _digits(raw, digits) * step + (low + step / 2)


def _normal(raw: Array) -> Array:
    return math.sqrt(2) * accy.erfinv(_open_fraction(raw, low=-1))


def _exponential(raw: Array) -> Array:
    return -accy.log(_open_fraction(raw))


@operation(names="own")
def uniform(
    key: Array, shape: Sizes = (), dtype: Any = None, minval: Array | None = None, maxval: Array | None = None
) -> Array:
    """Uniform on [minval, maxval), by default [0, 1)."""
    dtype, wide = _floats("uniform", dtype)
    digits = ml_dtypes.finfo(dtype).nmant + 1
    fraction = _digits(_raw(key, shape, wide), digits) * 2.0**-digits
    if minval is None and maxval is None:
        return fraction.astype(dtype)
    low, high = (
        accy.asarray(x, dtype=dtype)
        for x in (0 if minval is None else minval, 1 if maxval is None else maxval)
    )
    _shape_for(shape, low, high)
    draws = (fraction * (high.astype(wide) - low) + low).astype(dtype)
    return accy.where(draws == high, low, draws)  # Rounding may reach the upper end.


@operation(names="own")
def normal(key: Array, shape: Sizes = (), dtype: Any = None) -> Array:
    """Normal, with mean 0 and variance 1."""
    dtype, wide = _floats("normal", dtype)
    return _normal(_raw(key, shape, wide)).astype(dtype)


@operation(names="own")
def truncated_normal(key: Array, lower: Array, upper: Array, shape: Sizes = None, dtype: Any = None) -> Array:
    """The standard normal, limited to [lower, upper], which must come within 7 of 0."""
    dtype, _ = _floats("truncated_normal", dtype)
    lower, upper = lower.astype(float64), upper.astype(float64)
    fraction = _open_fraction(_raw(key, _shape_for(shape, lower, upper), float64))
    low, high = (accy.erf(x * math.sqrt(0.5)) for x in (lower, upper))
    holds = (lower <= upper) & (lower < FARTHEST_TAIL) & (upper > -FARTHEST_TAIL)
    message = f"truncated_normal needs lower <= upper, and some of that range within {FARTHEST_TAIL:g} of 0"
    width = checked(high - low, holds, message)
    edge = math.nextafter(1, 0)
    draws = math.sqrt(2) * accy.erfinv(accy.clip(fraction * width + low, -edge, edge))
    return accy.minimum(accy.maximum(draws, lower), upper).astype(dtype)


@operation(names="own")
def exponential(key: Array, shape: Sizes = (), dtype: Any = None) -> Array:
    """Exponential, with mean 1."""
    dtype, wide = _floats("exponential", dtype)
    return _exponential(_raw(key, shape, wide)).astype(dtype)


@operation(names="own")
def gamma(key: Array, a: Array, shape: Sizes = None, dtype: Any = None) -> Array:
    """Gamma of scale 1 and shape `a`, by rejection from cubed normals. NaN unless 0 < a < inf."""
    dtype, wide = _floats("gamma", dtype)
    a, shape = a.astype(wide), _shape_for(shape, a)
    places, a = accy.broadcast_arrays(laid_out(shape, accy.arange).astype(uint64), a)
    draws = accy.vmap(functools.partial(_gamma, key))(*(with_names(x, None).ravel() for x in (places, a)))
    return with_names(draws.reshape(places.shape), places.names).astype(dtype)


def _gamma(key: Array, place: Array, a: Array) -> Array:
    """One draw. Each tries as often as it needs, so that they all stay in the registers of one kernel."""
    d = accy.where(a < 1, a + 1, a) - 1 / 3

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        raw = words_at(key, state[0], 3 * a.dtype.itemsize // 4)
        first, second, third = map(joined, raw[::2], raw[1::2]) if a.dtype == float64 else raw
        x = _normal(first)
        step = x * accy.rsqrt(9 * d)
        growth = step * (3 + step * (3 + step))  # (1 + step)³ - 1, which keeps its digits when `a` is large.
        accepted = _exponential(second) > -0.5 * x * x - d * (3 * accy.log1p(step) - growth)
        draw = (1 + growth) * d * accy.where(a < 1, accy.exp(-_exponential(third) / a), 1)
        return state[0] + _NEXT_TRY, accy.where(accepted, draw, -1)

    start = accy.where((a > 0) & (a < math.inf), accy.full_like(a, -1), math.nan)
    return accy.while_loop(lambda state: state[1] < 0, attempt, (place, start))[1]


@operation(names="own")
def bernoulli(key: Array, p: Array | float = 0.5, shape: Sizes = None) -> Array:
    """True with probability `p`."""
    p = accy.asarray(p)
    return uniform(key, _shape_for(shape, p), dtypes.widened(inexact(p.dtype))) < p


@operation(names="own")
def categorical(key: Array, logits: Array, axis: Axis = -1, shape: Sizes = None) -> Array:
    """An index along `axis`, drawn with the probabilities softmax(logits). `shape` may add leading axes."""
    rows = _shape_for(shape, accy.sum(logits, axis=axis))
    if logits.names:
        whole = {**rows, axis: lengths_by_name([logits])[axis]}
    else:
        logits, axis = accy.moveaxis(logits, axis, -1), -1
        whole = (*as_shape(rows), logits.shape[-1])  # type: ignore[assignment]
    noise = exponential(key, whole, dtypes.widened(inexact(logits.dtype)))
    return accy.argmax(-accy.log(noise) + logits, axis=axis)


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of the product of two uint64s."""
    a_low, a_high, b_low, b_high = (word.astype(uint64) for word in (*halves(a), *halves(b)))
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)


@operation(names="own")
def randint(key: Array, shape: Sizes, minval: Array, maxval: Array, dtype: Any = int64) -> Array:
    """Uniform on the integers in [minval, maxval).

    The range is multiplied by a random fraction of 128 bits, so the bias is less than 2 ** -64.
    """
    dtype = as_dtype(dtype)
    if not {dtype, minval.dtype, maxval.dtype} <= dtypes.INTEGERS:
        raise DTypeError(f"random.randint needs integers, but got {listed([minval, maxval])} for {dtype}")
    _shape_for(shape, minval, maxval)
    least, greatest = dtypes.limits(dtype)
    low, high = (x.astype(uint64 if dtype == uint64 else int64) for x in (minval, maxval))
    holds = (low < high) & (low >= least) & (high - 1 <= greatest)
    span = checked((high - low).astype(uint64), holds, f"randint needs minval < maxval, within {dtype}")
    upper, lower = (laid_out(shape, lambda n, at=at: joined(*words(key, n, 4)[at : at + 2])) for at in (0, 2))  # type: ignore[misc]
    below = _high_product(lower, span)
    offset = _high_product(upper, span) + (upper * span + below < below)
    return (offset + low.astype(uint64)).astype(dtype)


@operation(names="own")
def _order(key: Array, length: Size) -> Array:
    return accy.argsort(bits(key, length, uint64))


def permutation(key: Array, x: Any, axis: Axis = 0) -> Array:
    """`x` shuffled along `axis`, or if `x` is an integer, `arange(x)` shuffled."""
    if hasattr(x, "__index__") and not getattr(x, "ndim", 0):
        return _order(key, x)
    return _shuffled(key, x, axis)


@operation(names="own")
def _shuffled(key: Array, x: Array, axis: Axis) -> Array:
    if x.names:
        return x[{axis: _order(key, x.shape[position(x, axis)]).named(axis)}]
    return accy.take(x, _order(key, x.shape[one_axis(x, axis)]), axis=axis)
