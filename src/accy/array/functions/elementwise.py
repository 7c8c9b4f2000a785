"""Functions of each element on its own, with broadcasting and promotion."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from accy.array.context import as_dtype
from accy.array.core import Array, node_of, weak, wrap
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import broadcast_shape, converted, inexact, result_type, stretched, widened
from accy.base import dtypes
from accy.base.dtypes import FLOATS, INTEGERS, DType
from accy.base.elementwise import ELEMENTWISE, evaluate
from accy.base.errors import DTypeError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

Function = Callable[..., Array]

elementwise = operation(names="aligned")

_KEEP_INTEGERS = ("floor", "ceil", "trunc", "round")


def combiner(op: str, dtype: DType) -> str:
    """The row of the elementwise table that does `op` on `dtype`. Bools add by "or" and multiply by "and"."""
    return {"add": "maximum", "multiply": "minimum"}.get(op, op) if dtype == dtypes.bool_ else op


def compute(op: str, *operands: Array, dtype: DType | None = None) -> Node:
    """A row of the elementwise table on traced operands. Integers become floats where only those will do."""
    dtype = dtype or result_type(*operands)
    if dtype not in FLOATS and (op in _KEEP_INTEGERS or (op == "abs" and dtype == dtypes.bool_)):
        return node_of(operands[0])
    row = combiner(op, dtype)
    if ELEMENTWISE[row].dtypes == FLOATS:
        dtype = inexact(dtype)
    if dtype not in ELEMENTWISE[row].dtypes:
        raise DTypeError(f"{op} is not defined for {dtype}, the common type of {listed(operands)}")
    shape = broadcast_shape(op, *operands)
    return p.apply(row, *(stretched(x, shape, dtype) for x in operands))


def on_python_scalars(op: str, *operands: Array) -> Array:
    """An operator on traced Python scalars, which works in 64 bits and gives another, as Python's does."""
    dtype = dtypes.float64 if op == "divide" or result_type(*operands) in FLOATS else dtypes.int64
    exponent = build.scalar_value(operands[-1]._data) if op == "pow" else None
    return weak(
        compute(op, *operands, dtype=dtypes.float64 if exponent is not None and exponent < 0 else dtype)
    )


def _published(function: Function, name: str, summary: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return elementwise(function)


def _unary(op: str, summary: str) -> Function:
    def function(x: Array, /) -> Array:
        return wrap(compute(op, x))

    return _published(function, op, summary)


def _binary(op: str, summary: str) -> Function:
    def function(x1: Array, x2: Array, /) -> Array:
        return wrap(compute(op, x1, x2))

    return _published(function, op, summary)


negative = _unary("negative", "-x.")
abs = _unary("abs", "|x|. Its gradient at 0 is 0.")
bitwise_invert = _unary("invert", "~x.")
floor = _unary("floor", "The greatest whole number that is at most x.")
ceil = _unary("ceil", "The least whole number that is at least x.")
trunc = _unary("trunc", "x rounded towards zero.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
exp = _unary("exp", "e ** x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tan = _unary("tan", "The tangent of x radians.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "1 - erf(x), accurate for large x.")
erfinv = _unary("erfinv", "The inverse of erf.")
lgamma = _unary("lgamma", "log |Γ(x)|.")
digamma = _unary("digamma", "The derivative of lgamma.")

add = _binary("add", "x1 + x2.")
subtract = _binary("subtract", "x1 - x2.")
multiply = _binary("multiply", "x1 * x2.")
divide = _binary("divide", "x1 / x2. Integers give the default float.")
remainder = _binary("remainder", "x1 % x2, which has the sign of x2. An integer modulo 0 gives 0.")
maximum = _binary("maximum", "The greater operand, or NaN if either is.")
minimum = _binary("minimum", "The lesser operand, or NaN if either is.")
copysign = _binary("copysign", "The magnitude of x1 with the sign of x2.")
atan2 = _binary("atan2", "The angle of the point (x2, x1).")
hypot = _binary("hypot", "sqrt(x1**2 + x2**2), without overflow on the way.")
nextafter = _binary("nextafter", "The float next to x1 in the direction of x2.")
bitwise_and = _binary("bitwise_and", "x1 & x2.")
bitwise_or = _binary("bitwise_or", "x1 | x2.")
bitwise_xor = _binary("bitwise_xor", "x1 ^ x2.")
bitwise_left_shift = _binary("left_shift", "x1 << x2. A shift past the width gives 0.")
bitwise_right_shift = _binary("right_shift", "x1 >> x2. A shift past the width gives 0, or -1 if x1 < 0.")


@elementwise
def floor_divide(x1: Array, x2: Array, /) -> Array:
    """x1 // x2. An integer divided by 0 gives 0. With an infinity it is floor(x1 / x2), unlike NumPy's."""
    quotient = wrap(compute("floor_divide", x1, x2))
    if quotient.dtype not in FLOATS:
        return quotient
    x1, x2 = converted(x1, quotient.dtype), converted(x2, quotient.dtype)
    return where(isinf(x1) | isinf(x2), floor(x1 / x2), quotient)


# Powers

_general_power = _binary("pow", "x1 ** x2.")

# These are quicker than the general power, so even an eager call has code for each.
_SIMPLE_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)


def pow(x1: Any, x2: Any, /) -> Array:
    """x1 ** x2. A negative power of an integer is 0, unless the base is 1 or -1."""
    if type(x2) in (int, float) and x2 in _SIMPLE_EXPONENTS:
        return _simple_power(x1, x2)
    return _general_power(x1, x2)


@elementwise
def _simple_power(x: Array, exponent: float) -> Array:
    dtype = result_type(x, exponent)
    if exponent in (-2, -0.5) or (exponent == -1 and dtype not in FLOATS):
        return _general_power(x, exponent)
    base = converted(converted(x, dtype), dtypes.widened(dtype))
    if exponent == 0.5:  # Unlike sqrt, pow gives +0 for -0 and +inf for -inf.
        result = where(base == -math.inf, math.inf, sqrt(base + 0.0))
    elif exponent in (-1, 0):
        result = 1 / base if exponent else wrap(build.full_like(node_of(base), 1))
    else:
        result = math.prod([base] * (int(exponent) - 1), start=base)
    return converted(result, dtype)


def square(x: Any, /) -> Array:
    """x * x."""
    return _simple_power(x, 2)


def reciprocal(x: Any, /) -> Array:
    """1 / x."""
    return _simple_power(x, -1.0)


# Comparisons


def _compare(op: str, a: Array, b: Array) -> Node:
    """Compares values, even where neither operand's dtype holds the other's."""
    for narrow, wide, order in ((a, b, 1), (b, a, -1)):
        if narrow.dtype not in INTEGERS or narrow._form.weak:
            continue
        if wide._form.weak and wide.dtype in FLOATS:
            return compute(op, a, b, dtype=dtypes.float64)
        if wide._form.weak or (narrow.dtype == dtypes.uint64 and wide.dtype in dtypes.SIGNED):
            return _compare_beyond_range(op, narrow, wide, order)
    in_python = a._form.weak and b._form.weak and result_type(a, b) in FLOATS
    return compute(op, a, b, dtype=dtypes.float64 if in_python else None)


def _compare_beyond_range(op: str, narrow: Array, wide: Array, order: int) -> Node:
    """Where `wide` lies outside the range of `narrow`, all of that range compares with it as its end does."""
    low, high = dtypes.limits(narrow.dtype)
    if wide._form.weak and wide._data.op == "constant":
        value = int(wide._data.params["value"])
        nearest = min(max(value, low), high)
        if nearest == value:
            return compute(op, *(narrow, wide)[::order])
        return build.full(
            narrow._form.shape, evaluate(op, *(0, 1 if value > high else -1)[::order]), dtypes.bool_
        )
    wide = converted(wide, dtypes.int64)
    clipped = clip(wide, low, min(high, 2**63 - 1))
    inside = compute(op, *(narrow, converted(clipped, narrow.dtype))[::order])
    return node_of(
        where(
            wrap(compute("equal", clipped, wide)), wrap(inside), wrap(compute(op, *(clipped, wide)[::order]))
        )
    )


def _comparison(name: str, op: str, swapped: bool, symbol: str) -> Function:
    def function(x1: Array, x2: Array, /) -> Array:
        broadcast_shape(name, x1, x2)
        return wrap(_compare(op, x2, x1) if swapped else _compare(op, x1, x2))

    return _published(function, name, f"x1 {symbol} x2.")


equal = _comparison("equal", "equal", False, "==")
not_equal = _comparison("not_equal", "not_equal", False, "!=")
less = _comparison("less", "less", False, "<")
less_equal = _comparison("less_equal", "less_equal", False, "<=")
greater = _comparison("greater", "less", True, ">")
greater_equal = _comparison("greater_equal", "less_equal", True, ">=")


def _logical(kind: str) -> Function:
    def function(x1: Array, x2: Array, /) -> Array:
        broadcast_shape(f"logical_{kind}", x1, x2)
        return wrap(compute(f"bitwise_{kind}", x1, x2, dtype=dtypes.bool_))

    return _published(function, f"logical_{kind}", f"x1 {kind} x2, where whatever is not zero is true.")


logical_and, logical_or, logical_xor = map(_logical, ("and", "or", "xor"))


@elementwise
def logical_not(x: Array, /) -> Array:
    """Whether x is zero."""
    return ~converted(x, dtypes.bool_)


@elementwise
def isnan(x: Array, /) -> Array:
    """Whether x is NaN."""
    return x != x


@elementwise
def isinf(x: Array, /) -> Array:
    """Whether x is infinite."""
    return abs(x) == math.inf if x.dtype in FLOATS else x != x


@elementwise
def isfinite(x: Array, /) -> Array:
    """Whether x is neither infinite nor NaN."""
    return abs(x) < math.inf if x.dtype in FLOATS else x == x


@elementwise
def signbit(x: Array, /) -> Array:
    """Whether the sign bit is set, as it is for -0.0."""
    return (bitcast(x, f"i{x.itemsize}") if x.dtype in FLOATS else x) < 0


@elementwise
def isclose(
    a: Array, b: Array, rtol: Array | float = 1e-5, atol: Array | float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether |a - b| <= atol + rtol * |b|."""
    dtype = dtypes.widened(result_type(a, b)) if result_type(a, b) in FLOATS else dtypes.float64
    a, b = converted(a, dtype), converted(b, dtype)
    close = (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(b))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


# Choosing and converting


@elementwise
def where(condition: Array, x1: Array, x2: Array, /) -> Array:
    """x1 where `condition` holds, and x2 elsewhere."""
    shape, dtype = broadcast_shape("where", condition, x1, x2), result_type(x1, x2)
    chooser = stretched(condition, shape, dtypes.bool_)
    return wrap(p.select(chooser, stretched(x1, shape, dtype), stretched(x2, shape, dtype)))


@elementwise
def clip(
    x: Array,
    /,
    min: Array | int | None = None,
    max: Array | int | None = None,
    *,
    a_min: Array | None = None,
    a_max: Array | None = None,
) -> Array:
    """x limited to [min, max], which NumPy also calls `a_min` and `a_max`. NaN stays NaN."""
    min, max = a_min if min is None else min, a_max if max is None else max
    x = x if min is None else maximum(x, min)
    return positive(x) if max is None else minimum(x, max)


@elementwise
def convert(x: Array, dtype: DType) -> Array:
    """x as `dtype`. Floats saturate on their way to integers, and NaN gives 0."""
    return converted(x, as_dtype(dtype))


@elementwise
def bitcast(x: Array, dtype: DType) -> Array:
    """The bits of each element, read as another dtype of the same width."""
    return wrap(p.bitcast(node_of(x), dtype=as_dtype(dtype)))


@elementwise
def nan_to_num(x: Array, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """Replaces NaN and the infinities: by default, with 0 and the greatest finite magnitudes."""
    if x.dtype not in FLOATS:
        return x
    largest = float(np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype)))
    x = where(x == math.inf, largest if posinf is None else posinf, where(isnan(x), nan, x))
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


# The rest, in terms of the above


@elementwise
def positive(x: Array, /) -> Array:
    """+x, which for real numbers is also the real part and the conjugate."""
    return wrap(node_of(x))


@elementwise
def sign(x: Array, /) -> Array:
    """-1, 0 or 1, or NaN for NaN."""
    signs = converted(x > 0, x.dtype) - converted(x < 0, x.dtype)
    return where(isnan(x), x, signs) if x.dtype in FLOATS else signs


@elementwise
def round(x: Array, /, decimals: int = 0) -> Array:
    """x rounded to `decimals` places. Halves go to the even neighbour."""
    if not isinstance(decimals, int | np.integer) or builtins.abs(decimals) > 308:
        raise DTypeError(f"round needs a whole number of decimals between -308 and 308, but got {decimals!r}")
    if decimals == 0 or (decimals > 0 and x.dtype not in FLOATS):
        return wrap(compute("round", x))
    wide = widened(x) if x.dtype in FLOATS else converted(x, dtypes.float64)
    scale = 10.0 ** builtins.abs(decimals)
    rounded = round(wide * scale) / scale if decimals > 0 else round(wide / scale) * scale
    return converted(where(isfinite(rounded), rounded, wide) if decimals > 0 else rounded, x.dtype)


def _floats(function: str, *operands: Array) -> tuple[DType, list[Array]]:
    """The float type of a result, and the operands in the type to work in."""
    broadcast_shape(function, *operands)
    dtype = inexact(result_type(*operands))
    return dtype, [widened(converted(x, dtype)) for x in operands]


@elementwise
def logaddexp(x1: Array, x2: Array, /) -> Array:
    """log(exp(x1) + exp(x2)), without overflow."""
    dtype, (a, b) = _floats("logaddexp", x1, x2)
    high, low = where(a > b, a, b), where(a > b, b, a)  # Unlike maximum, right to every order at a tie.
    return converted(high + log1p(exp(where((a == b) & isinf(a), 0, low - high))), dtype)


@elementwise
def xlogy(x: Array, y: Array, /) -> Array:
    """x * log(y), and 0 where x is 0, unless y is NaN."""
    dtype, (x, y) = _floats("xlogy", x, y)
    return converted(x * log(where((x == 0) & ((y <= 0) | isinf(y)), 1, y)), dtype)


@elementwise
def fmod(x1: Array, x2: Array, /) -> Array:
    """The remainder that has the sign of x1, as in C."""
    if result_type(x1, x2) in FLOATS:
        return copysign(abs(x1) % abs(x2), x1)
    rest = x1 % x2
    return where((rest != 0) & ((x1 < 0) != (x2 < 0)), rest - x2, rest)


@elementwise
def fmax(x1: Array, x2: Array, /) -> Array:
    """The greater operand, or the one that is not NaN."""
    return where(isnan(x1), x2, where(isnan(x2), x1, maximum(x1, x2)))


@elementwise
def fmin(x1: Array, x2: Array, /) -> Array:
    """The lesser operand, or the one that is not NaN."""
    return where(isnan(x1), x2, where(isnan(x2), x1, minimum(x1, x2)))


@elementwise
def heaviside(x1: Array, x2: Array, /) -> Array:
    """0 where x1 < 0, 1 where x1 > 0, and x2 where x1 is 0."""
    dtype, (x, at_zero) = _floats("heaviside", x1, x2)
    return converted(where(x == 0, at_zero, maximum(sign(x), 0)), dtype)


@elementwise
def cbrt(x: Array, /) -> Array:
    """The cube root."""
    size = abs(widened(x))
    root = exp(log(size) * (1 / 3))
    refined = root + (size / root**2 - root) * (1 / 3)  # A step of Newton's, which is NaN at 0 and infinity.
    return converted(copysign(where(isnan(refined), size, refined), x), inexact(x.dtype))


@elementwise
def sinc(x: Array, /) -> Array:
    """sin(πx) / (πx), and 1 at 0."""
    angle = widened(x) * math.pi
    safe = where(angle == 0, 1, angle)
    return converted(where(angle == 0, 1 - angle**2 / 6, sin(safe) / safe), inexact(x.dtype))


@elementwise
def exp2(x: Array, /) -> Array:
    """2 ** x."""
    return _general_power(2.0, x)


def deg2rad(x: Any, /) -> Array:
    """Degrees as radians."""
    return multiply(x, math.pi / 180)


def rad2deg(x: Any, /) -> Array:
    """Radians as degrees."""
    return multiply(x, 180 / math.pi)
