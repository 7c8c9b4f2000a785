"""Division that rounds down, and the other functions that need no polynomial."""

import math

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import Scalar, Value
from accy.kernel.maths.floats import any_lane, bits, format_of, fused, known, like, rarely


def floor_divide(a: Value, b: Value) -> Value:
    if a.dtype in dtypes.INTEGERS:
        return _integer_divmod(a, b)[0]
    if not fused():
        return _long_floor_divide(a, b)
    quotient = a / b
    whole = k.round(quotient)  # The answer or one more, as the sign of the exact rest shows.
    usual = k.where(_overshot(k.fma(-whole, b, a), b), whole - 1, whole)
    is_short = (abs(quotient) < 2.0 ** (format_of(a.dtype).fraction - 2)) & (abs(b) < math.inf)
    return rarely(~is_short, lambda: (_long_floor_divide(a, b),), usual)[0]


def _long_floor_divide(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    nearly = (a - rest) / b
    nearly = k.where(_overshot(rest, b), nearly - 1, nearly)
    whole = k.floor(nearly)
    whole = k.where(nearly - whole > 0.5, whole + 1, whole)
    return k.where(b == 0, a / b, k.copysign(whole, a / b))


def remainder(a: Value, b: Value) -> Value:
    if a.dtype in dtypes.INTEGERS:
        return _integer_divmod(a, b)[1]
    rest = _truncated_remainder(a, b)
    return k.copysign(k.where(_overshot(rest, b), rest + b, rest), b)


def _overshot(rest: Value, divisor: Value) -> Scalar:
    """Whether a quotient that was rounded towards 0 lies above the true one."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _integer_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    divisor = known(b)
    if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1, a & divisor - 1
    if divisor is not None:  # LLVM multiplies in place of dividing by a constant.
        return _exact_divmod(a, b)
    if a.dtype.itemsize < 8:
        return _exact_divmod(a, b) if k.target().gpu else _divmod_in_floats(a, b)
    if k.target().gpu:
        narrow = _exact_divmod(a.astype(dtypes.int32), b.astype(dtypes.int32))
        digits, usual = 31, tuple(x.astype(a.dtype) for x in narrow)
    else:
        digits, usual = format_of(dtypes.float64).fraction - 1, _divmod_in_floats(a, b)
    is_long = (abs(a) | abs(b)).bitcast(dtypes.uint64) >= 2**digits
    quotient, rest = rarely(is_long, lambda: _exact_divmod(a, b), *usual)
    return quotient, rest


def _divmod_in_floats(a: Value, b: Value) -> tuple[Value, Value]:
    """A CPU divides integers lane by lane, but floats a vector at a time.

    With operands shorter than the float's fraction, rounding never carries a quotient to a whole number.
    """
    dtype = dtypes.float32 if a.dtype.itemsize <= 2 else dtypes.float64
    form = format_of(dtype)
    zero = bits(k.convert(form.shifter, dtype))
    top, bottom = ((x.astype(form.signed) + zero).bitcast(dtype) - form.shifter for x in (a, b))
    quotient = (bits(k.floor(top / bottom) + form.shifter) - zero).astype(a.dtype)
    return k.where(b == 0, 0, quotient), k.where(b == 0, 0, a - quotient * b)


def _exact_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    quotient = k.quotient(a, b)
    rest = k.where(b == 0, 0, a - quotient * b)
    if a.dtype in dtypes.UNSIGNED:
        return quotient, rest
    overshot = _overshot(rest, b)
    return k.where(overshot, quotient - 1, quotient), k.where(overshot, rest + b, rest)


def _binade(x: Value) -> Value:
    """The power of two at or below |x|; 0 for a subnormal."""
    return (bits(x) & format_of(x.dtype).exponent_mask).bitcast(x.dtype)


@k.inline
def _truncated_remainder(a: Value, b: Value) -> Value:
    """C's fmod, by long division in which every step is exact. Most quotients take one step."""
    form, divisor = format_of(a.dtype), abs(b)
    normal = k.where(divisor < form.least_normal, divisor * 2.0**form.fraction, divisor)
    stride = normal / _binade(normal)
    rest = k.where((abs(a) < math.inf) & (divisor > 0), abs(a), math.nan)
    while any_lane(rest >= divisor):
        step = k.maximum(divisor, stride * (_binade(rest) * 2.0 ** (3 - form.fraction)))
        digit = k.trunc(rest / step) if fused() else _binade(rest / step)
        less = k.fma(-digit, step, rest)
        rest = k.where(rest >= divisor, k.where(less < 0, less + step, less), rest)
    return k.copysign(rest, a)


def rsqrt(x: Value) -> Value:
    return 1 / k.sqrt(x)


def hypot(x: Value, y: Value) -> Value:
    """Very large and very small operands are scaled by a power of two, so that their squares fit."""
    bias, a, b = format_of(x.dtype).bias, abs(x), abs(y)
    limit, factor, larger = 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4), k.where(a > b, a, b)
    scale = k.where(larger > limit, 1 / factor, k.where(larger < 1 / limit, factor, like(x, 1)))
    u, v = a * scale, b * scale
    return k.where((a == math.inf) | (b == math.inf), math.inf, k.sqrt(k.fma(u, u, v * v)) / scale)


def nextafter(x: Value, y: Value) -> Value:
    """This alone also takes the half types, whose neighbours are their own."""
    form = format_of(x.dtype)
    stepped = k.where((x < y) == (x > 0), bits(x) + 1, bits(x) - 1)
    least = bits(y) & -(1 << form.width - 1) | 1
    result = k.where(x == y, y, k.where(x == 0, least, stepped).bitcast(x.dtype))
    return k.where((x != x) | (y != y), math.nan, result)
