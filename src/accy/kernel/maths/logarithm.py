"""log and its relatives: x = 2ⁿ m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""

import math
from fractions import Fraction

import numpy as np

from accy import kernel as k
from accy.kernel import Value
from accy.kernel.maths import pairs, tables
from accy.kernel.maths.exponential import LN2, exp
from accy.kernel.maths.floats import (
    at_least,
    bits,
    divided,
    format_of,
    has_instruction,
    like,
    pieces,
    polynomial,
    rarely,
)
from accy.kernel.maths.pairs import Pair, exact_sum
from accy.kernel.values import emit

_LOG10_2 = Fraction("0.3010299956639811952137388947244930267682")


def _split_normal(x: Value) -> tuple[Value, Value]:
    form = format_of(x.dtype)
    least = int(x.dtype.type(math.sqrt(0.5)).view(form.signed))
    above = bits(x) - least
    n = (above >> form.fraction).astype(np.dtype(np.int32)).astype(x.dtype)
    return n, ((above & (1 << form.fraction) - 1) + least).bitcast(x.dtype)


def _split(x: Value) -> tuple[Value, Value]:
    """`(n, m)` with x = 2ⁿ m and √½ <= m < √2. Where log(x) is not finite, `n` is that logarithm."""
    form = format_of(x.dtype)

    def unusual() -> tuple[Value, Value]:
        n, m = _split_normal(x * 2.0**form.fraction)
        n = k.where(x < form.least_normal, n - form.fraction, x)
        return k.where(x > 0, n, k.where(x == 0, like(x, -math.inf), math.nan)), m

    least = 1 << form.fraction
    outside = x.bitcast(form.unsigned) - least >= form.exponent_mask - least
    n, m = rarely(outside, unusual, *_split_normal(x))
    return n, m


def _log1p_near_zero(f: Value) -> Value:
    """As 2s = f - s f, the exact f leads the sum, and the rounding of s hardly shows."""
    s = divided(f, f + 2)
    square = s * s
    return k.fma(s, k.fma(square, polynomial(square, tables.LOG), -f), f)


def log(x: Value) -> Value:
    n, m = _split(x)
    return k.fma(n, math.log(2), _log1p_near_zero(m - 1))


def rough_log(x: Value, offset: float) -> Value:
    """log(x) + offset for a positive, normal x. It has no division, but its error is only small beside 1."""
    if has_instruction("rough_log2", x):
        return k.fma(emit("rough_log2", x.dtype, x), math.log(2), offset)
    n, m = _split_normal(x)
    return k.fma(m - 1, polynomial(m - 1, tables.LOG1P), k.fma(n, math.log(2), offset))


def log2(x: Value) -> Value:
    n, m = _split(x)
    return k.fma(_log1p_near_zero(m - 1), 1 / math.log(2), n)


def log10(x: Value) -> Value:
    """The leading product is exact, so that powers of ten give whole numbers."""
    n, m = _split(x)
    high, low = pieces(_LOG10_2, 11, 53)  # With 11 bits both parts are positive, as an infinite n needs.
    return k.fma(n, high, k.fma(_log1p_near_zero(m - 1), math.log10(math.e), n * low))


def log_as_pair(x: Value) -> Pair:
    """log(x) with a dozen bits to spare. Where that is not finite, only the high part means anything."""
    n, m = _split(x)
    s = Pair(m - 1, like(x, 0)) / exact_sum(1, m)
    square = s * s
    series = pairs.constant(x, Fraction(1, 3))
    series = exact_sum(series.high, k.fma(square.high, polynomial(square.high, tables.LOG_PAIR), series.low))
    half = s + s * square * series
    return pairs.constant(x, LN2) * n + Pair(2 * half.high, 2 * half.low)


def log1p(x: Value) -> Value:
    """log(1 + x) as rounded, and the first-order term of what the rounding lost."""
    u = 1 + x
    lost = divided(x - (u - 1), u)
    return k.copysign(log(u) + k.where(lost == lost, lost, 0), x)


def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + e), with e = exp(-|x|). The logarithm's operand is in [1, 2], so needs no split."""
    e = exp(-abs(x))
    halved = e > math.sqrt(2) - 1
    rest = _log1p_near_zero(k.where(halved, k.fma(e, 0.5, -0.5), e))
    return at_least(x, 0) + k.where(halved, rest + math.log(2), rest)


def _inverse_hyperbolic(a: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2a. For a huge `a`, `excess` may have overflowed."""
    huge = a > 2.0**60
    return log1p(k.where(huge, a, excess)) + k.where(huge, like(a, math.log(2)), 0)


def asinh(x: Value) -> Value:
    a = abs(x)
    ratio = divided(a, 1 + k.sqrt(k.fma(a, a, 1)), refined=True)
    return k.copysign(_inverse_hyperbolic(a, k.fma(a, ratio, a)), x)


def acosh(x: Value) -> Value:
    t = k.where(x < 1, math.nan, x - 1)
    return _inverse_hyperbolic(x, t + k.sqrt(k.fma(t, t, 2 * t)))


def atanh(x: Value) -> Value:
    a = abs(x)
    beyond = k.where(a == 1, like(x, math.inf), math.nan)
    return k.copysign(0.5 * log1p(k.where(a < 1, divided(2 * a, 1 - a, refined=True), beyond)), x)
