"""sin, cos and tan, by way of x = n π/2 + r with |r| <= π/4; and their inverses."""

import functools
import math
from fractions import Fraction

from accy import kernel as k
from accy.kernel import Value
from accy.kernel.maths import pairs, tables
from accy.kernel.maths.floats import bits, format_of, fused, like, odd_polynomial, pieces, polynomial, rarely
from accy.kernel.maths.pairs import Pair


@functools.cache
def _pi() -> Fraction:
    """To more bits than the largest float64 needs, by Machin's formula."""
    one = 1 << 1400

    def arccot(n: int) -> int:
        return sum((-1) ** i * (one // n ** (2 * i + 1) // (2 * i + 1)) for i in range(310))

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


def _reduced(x: Value) -> tuple[Value, Value]:
    """`(n, r)` for x >= 0; only the last two bits of `n` are right. π/2 is taken off piece by piece."""
    form = format_of(x.dtype)
    precision = form.fraction + 1
    reach = 2 * precision // 3 if fused() else precision // 3
    precisions = [precision] * 3 if fused() else [precision - reach] * 3 + [precision]
    shifted = k.fma(x, 2 / math.pi, form.shifter)
    n, r = shifted - form.shifter, x
    for piece in pieces(_pi() / 2, *precisions):
        r = k.fma(n, -piece, r)
    n, r = rarely(x > 2.0**reach, lambda: _reduced_huge(x), bits(shifted), r)
    return n, r


def _reduced_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: the fraction of x/2π, from the three words of 1/2π that bear on it."""
    form = format_of(x.dtype)
    width, raw = form.width, x.bitcast(form.unsigned)
    mantissa = raw & (1 << form.fraction) - 1 | 1 << form.fraction

    # x = mantissa 2ᵉ, and the first e bits of 1/2π only add whole turns. A word of zeros allows e < 0.
    skipped = (raw >> form.fraction) - (form.bias + form.fraction - width)
    count = (form.bias - form.fraction) // width + 5
    digits = int(2 ** (width * (count - 1)) / (2 * _pi()))
    words = [like(raw, digits >> width * i & (1 << width) - 1) for i in reversed(range(count))]
    for bit in reversed(range((count - 4).bit_length())):
        jump = 1 << bit
        taken, kept = skipped & jump * width != 0, words[: jump + 3]
        words = [k.where(taken, far, near) for far, near in zip(words[jump:], kept, strict=False)]
        words += kept[len(words) :]
    shift = skipped & width - 1
    first, second, third = (words[i] << shift | words[i + 1] >> width - shift for i in range(3))

    carried = k.multiply_high(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + k.multiply_high(mantissa, second) + (low < carried) + (low >> width - 1)
    n = high + (1 << width - 3) >> width - 2
    high, low = (high - (n << width - 2)).bitcast(form.signed), low.bitcast(form.signed)
    leading = high.astype(x.dtype)
    rest = k.fma(low.astype(x.dtype), 2.0**-width, (high - leading.astype(form.signed)).astype(x.dtype))
    r = (Pair(leading, rest) * pairs.constant(x, 2 * _pi() / 2**width)).rounded()
    return n.bitcast(form.signed), k.where(x == math.inf, math.nan, r)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    square = r * r
    return odd_polynomial(r, square, tables.SIN), k.fma(square, polynomial(square, tables.COS), 1)


def _sine(n: Value, r: Value) -> Value:
    """sin(n π/2 + r)."""
    sine, cosine = _sine_and_cosine(r)
    return _flipped(k.where(n & 1 == 0, sine, cosine), n << format_of(r.dtype).width - 2)


def _tangent(n: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    even = n & 1 == 0
    return k.where(even, sine, -cosine) / k.where(even, cosine, sine)


def _flipped(x: Value, sign: Value) -> Value:
    """`x`, negated where the integer `sign` is negative."""
    return (bits(x) ^ sign & -(1 << format_of(x.dtype).width - 1)).bitcast(x.dtype)


def sin(x: Value) -> Value:
    return _flipped(_sine(*_reduced(abs(x))), bits(x))


def cos(x: Value) -> Value:
    n, r = _reduced(abs(x))
    return _sine(n + 1, r)


def tan(x: Value) -> Value:
    return _flipped(_tangent(*_reduced(abs(x))), bits(x))


def _reduced_half_turns(x: Value) -> tuple[Value, Value]:
    shifter, fraction = format_of(x.dtype).shifter, x - k.round(x)
    shifted = k.fma(fraction, 2, shifter)
    return bits(shifted), k.fma(shifted - shifter, -0.5, fraction) * math.pi


def abs_sin_pi(x: Value) -> Value:
    """|sin(πx)|."""
    return abs(_sine(*_reduced_half_turns(x)))


def cot_pi(x: Value) -> Value:
    n, r = _reduced_half_turns(x)
    return -_tangent(n + 1, r)


def _taken_from(quarter_turns: int, angle: Value) -> Value:
    whole = pairs.constant(angle, quarter_turns * _pi() / 2)
    return whole.high - (angle - whole.low)


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| is small; and then asin|x|, or else acos|x|, which is 2 asin √((1 - |x|)/2)."""
    a = abs(x)
    small = a <= 0.5
    square = k.where(small, a * a, k.fma(a, -0.5, 0.5))
    return small, odd_polynomial(k.where(small, a, 2 * k.sqrt(square)), square, tables.ASIN)


def asin(x: Value) -> Value:
    small, angle = _arcsine(x)
    return k.copysign(k.where(small, angle, _taken_from(1, angle)), x)


def acos(x: Value) -> Value:
    small, angle = _arcsine(x)
    return k.where(small, _taken_from(1, k.copysign(angle, x)), k.where(x < 0, _taken_from(2, angle), angle))


def _arctangent(steep: Value, slope: Value) -> Value:
    angle = odd_polynomial(slope, slope * slope, tables.ATAN)
    return k.where(steep, _taken_from(1, angle), angle)


def atan(x: Value) -> Value:
    a = abs(x)
    return k.copysign(_arctangent(a > 1, k.where(a > 1, 1 / a, a)), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = k.where(steep, run, rise) / k.where(steep, rise, run)
    slope = k.where(rise == run, (rise != 0).astype(x.dtype), slope)  # 0/0 and ∞/∞ have angles too.
    angle = _arctangent(steep, slope)
    return k.copysign(k.where(bits(x) < 0, _taken_from(2, angle), angle), y)
