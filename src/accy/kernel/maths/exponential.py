"""exp and its relatives: x = n ln(2) + r, a polynomial in r, and n added to the exponent."""

import math
from dataclasses import dataclass
from fractions import Fraction

from accy import kernel as k
from accy.base.dtypes import DType
from accy.kernel import Value
from accy.kernel.maths import tables
from accy.kernel.maths.floats import (
    at_least,
    at_most,
    bits,
    divided,
    format_of,
    has_instruction,
    pieces,
    polynomial,
)
from accy.kernel.maths.pairs import Pair, exact_sum
from accy.kernel.values import emit

LN2 = Fraction("0.6931471805599453094172321214581765680755")


@dataclass(frozen=True)
class Power:
    """2ⁿ for an integer `n`. The low bits of `shifted` hold `n + offset`."""

    n: Value
    shifted: Value
    offset: int

    @classmethod
    def nearest(cls, x: Value, offset: int) -> "Power":
        """The power of two that is nearest to exp(x)."""
        shifter = format_of(x.dtype).shifter + offset
        shifted = k.fma(x, 1 / math.log(2), shifter)
        return cls(shifted - shifter, shifted, offset)

    def exponent_field(self) -> Value:
        """The float whose exponent field is `n + offset`."""
        return (bits(self.shifted) << format_of(self.n.dtype).fraction).bitcast(self.n.dtype)

    def times(self, x: Value, extra: int = 0) -> Value:
        """x 2ⁿ⁺ᵉˣᵗʳᵃ, rounded once. Two factors reach powers that one float cannot hold."""
        if "scale" in k.target().features:
            return emit("scale", x.dtype, x, self.n + extra if extra else self.n)
        form = format_of(x.dtype)
        missing = 2 * form.bias + extra - self.offset
        both = bits(self.shifted) + missing if missing else bits(self.shifted)
        first = (both << form.fraction - 1) & form.exponent_mask
        return x * first.bitcast(x.dtype) * ((both << form.fraction) - first).bitcast(x.dtype)


def reach(dtype: DType) -> float:
    """Beyond this, exp(x) is infinite and exp(-x) is 0, with room to spare."""
    form = format_of(dtype)
    return (form.bias + form.fraction + 3) * math.log(2)


def _saturation(dtype: DType) -> float:
    """Beyond this, exp(-x) is lost beside 1."""
    return (format_of(dtype).fraction + 4) * math.log(2)


def _ln2(dtype: DType) -> tuple[float, ...]:
    """In two parts, the first so short that its product with any exponent is exact."""
    form = format_of(dtype)
    return pieces(LN2, form.fraction - form.bias.bit_length(), form.fraction + 1)


def _reduced(x: Value, offset: int | None = None) -> tuple[Power, Value]:
    power = Power.nearest(x, 2 * format_of(x.dtype).bias if offset is None else offset)
    high, low = _ln2(x.dtype)
    return power, k.fma(power.n, -low, k.fma(power.n, -high, x))


def _small_exp(r: Value) -> Value:
    return k.fma(polynomial(r, tables.EXP), r, 1)


def _small_expm1(r: Value) -> Value:
    return k.fma(polynomial(r, tables.EXPM1), r * r, r)


def _hardware_exp(x: Value, extra: int = 0) -> Value:
    """2ᵉˣᵗʳᵃ exp(x). Only n is clamped: what that leaves over goes to the instruction, which saturates."""
    form, (high, low) = format_of(x.dtype), pieces(1 / LN2, 24, 24)
    shifter = form.shifter + form.bias + extra
    shifted = at_least(k.fma(x, high, shifter), form.shifter + 1)
    shifted = shifted if extra else at_most(shifted, form.shifter + 2 * form.bias)
    power = Power(shifted - shifter, shifted, form.bias + extra)
    return emit("exp2", x.dtype, k.fma(x, low, k.fma(x, high, -power.n))) * power.exponent_field()


def exp(x: Value) -> Value:
    if has_instruction("exp2", x):
        return _hardware_exp(x)
    power, r = _reduced(at_most(at_least(x, -reach(x.dtype)), reach(x.dtype)))
    return power.times(_small_exp(r))


def exp2(x: Value) -> Value:
    form, longest = format_of(x.dtype), reach(x.dtype) / math.log(2)
    x = at_most(at_least(x, -longest), longest)
    shifter = form.shifter + 2 * form.bias
    shifted = x + shifter
    power = Power(shifted - shifter, shifted, 2 * form.bias)
    return power.times(_small_exp((x - power.n) * math.log(2)))


def exp_of_pair(x: Pair) -> tuple[Power, Pair]:
    """Two factors of exp(x), good to a fraction of an ulp. `x` must be within `reach`."""
    dtype = x.high.dtype
    power, (high, low) = Power.nearest(x.high, 2 * format_of(dtype).bias), _ln2(dtype)
    r = exact_sum(k.fma(power.n, -high, x.high), k.fma(power.n, -low, x.low))
    head = exact_sum(1, r.high)
    tail = k.fma(polynomial(r.high, tables.EXPM1), r.high * r.high, k.fma(r.low, head.high, head.low))
    return power, exact_sum(head.high, tail)


def _scaled_expm1(x: Value, extra: int) -> Value:
    """2ᵉˣᵗʳᵃ expm1(x), as 2ⁿ⁺ᵉˣᵗʳᵃ (expm1(r) + 1 - 2⁻ⁿ), which overflows no sooner than it must."""
    form = format_of(x.dtype)
    power, r = _reduced(at_most(at_least(x, -_saturation(x.dtype)), reach(x.dtype)))
    inverse = bits(form.shifter + form.bias - at_most(power.n, form.bias - 1)) << form.fraction
    return power.times(_small_expm1(r) + (1 - inverse.bitcast(x.dtype)), extra)


def expm1(x: Value) -> Value:
    return k.copysign(_scaled_expm1(x, 0), x)


def sinh(x: Value) -> Value:
    half = _scaled_expm1(abs(x), -1)
    bounded = at_most(half, 2.0**60)
    result = k.copysign(k.fma(bounded / (bounded + 0.5), 0.5, half), x)
    return k.where(abs(x) < 2.0**-30, x, result)  # Halving a subnormal would lose its last bit.


def cosh(x: Value) -> Value:
    power, r = _reduced(at_most(abs(x), reach(x.dtype)))
    half = power.times(1 + _small_expm1(r), -1)
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    """e / (e + 2) with e = expm1(2|x|). The quotient damps errors in e, so ln(2) needs only one part."""
    doubled = at_most(2 * abs(x), _saturation(x.dtype))
    power = Power.nearest(doubled, format_of(x.dtype).bias)
    scale = power.exponent_field()
    e = k.fma(_small_expm1(k.fma(power.n, -math.log(2), doubled)), scale, scale - 1)
    return k.copysign(divided(e, e + 2, refined=True), x)


def sigmoid(x: Value) -> Value:
    """Built on exp(-|x|), which cannot overflow. That is held 2⁶⁴ times too large, so it stays normal."""
    if has_instruction("exp2", x):
        e = _hardware_exp(-abs(x), 64)
    else:
        power, r = _reduced(at_least(-abs(x), -reach(x.dtype)), format_of(x.dtype).bias + 64)
        e = _small_exp(r) * power.exponent_field()
    return divided(k.where(x < 0, e, 2.0**64), 2.0**64 + e)
