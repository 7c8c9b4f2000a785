"""Numbers of about twice a float's precision, held as the unevaluated sum of two floats."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from accy import kernel as k
from accy.kernel import Scalar, Value
from accy.kernel.maths.floats import bits, divided, format_of, fused, like, pieces


@dataclass(frozen=True)
class Pair:
    """`high + low`, where `low` is much the smaller."""

    high: Value
    low: Value

    def __add__(self, smaller: Pair) -> Pair:
        total = exact_sum(self.high, smaller.high)
        return Pair(total.high, total.low + (self.low + smaller.low))

    def __mul__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            product = exact_product(self.high, other)
            return Pair(product.high, k.fma(self.low, other, product.low))
        product = self * other.high
        return Pair(product.high, k.fma(self.high, other.low, product.low))

    def __truediv__(self, divisor: Pair) -> Pair:
        inverse = divided(like(divisor.high, 1), divisor.high)
        guess = self.high * inverse
        back = divisor * guess
        return Pair(guess, (self.high - back.high - back.low + self.low) * inverse)

    def rounded(self) -> Value:
        return self.high + self.low


def constant(x: Value, number: Fraction) -> Pair:
    """`number` in the dtype of `x`."""
    precision = format_of(x.dtype).fraction + 1
    high, low = pieces(number, precision, precision)
    return Pair(like(x, high), like(x, low))


def exact_sum(larger: Scalar, smaller: Scalar) -> Pair:
    """Exact if `larger` is 0 or has the greater exponent, or the same."""
    total = larger + smaller
    return Pair(total, larger - total + smaller)


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    if fused():
        return Pair(product, k.fma(a, b, -product))
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return Pair(product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats that sum to `x`, so short that products of such floats are exact."""
    unit = 1 << (format_of(x.dtype).fraction + 2) // 2
    high = ((bits(x) + unit // 2) & -unit).bitcast(x.dtype)
    return high, x - high
