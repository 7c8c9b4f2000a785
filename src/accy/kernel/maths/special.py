"""The error function and the gamma function, with their relatives."""

import math
from fractions import Fraction

from accy import kernel as k
from accy.base.dtypes import float32, float64
from accy.kernel import Value
from accy.kernel.maths import pairs, tables
from accy.kernel.maths.exponential import exp_of_pair, reach
from accy.kernel.maths.floats import at_least, at_most, divided, fused, like, polynomial, rarely
from accy.kernel.maths.logarithm import log, rough_log
from accy.kernel.maths.pairs import exact_product, exact_sum
from accy.kernel.maths.trigonometry import abs_sin_pi, cot_pi

_ERF_IS_ONE = {float32: 4.0, float64: 6.0}
# In float32, few of a GPU's subgroups have a uniform value so far out.
_ERFINV_TAIL = {float32: 8, float64: 5}
_DIGAMMA_ROOT = Fraction("1.461632144968362341262659542325721328468")
# From here on the gamma functions use their expansions at infinity, and below it their recurrences.
_LGAMMA_TAIL, _DIGAMMA_TAIL = 8, {float32: 3, float64: 8}


def erf(x: Value) -> Value:
    """The fourth root of erfc is smooth enough for one polynomial. Held as its distance from 1, it is
    squared twice without cancellation near 0, and the result cannot pass 1."""
    a = at_most(abs(x), _ERF_IS_ONE[x.dtype])
    gap = k.fma(a, polynomial(a, tables.ERF), a)
    for factor in (-1 / 8, -1 / 4):
        gap = k.fma(gap * factor, gap, gap)
    return k.copysign(gap, x)


def erfc(x: Value) -> Value:
    a = at_most(abs(x), math.sqrt(reach(x.dtype)))
    power, gaussian = exp_of_pair(exact_product(a, -a))
    t = divided(2 * a, a + 3, refined=True)
    scaled = gaussian * exact_sum(1, t * polynomial(t - 1, tables.ERFC))
    tail = power.times((scaled / exact_sum(k.maximum(2 * a, 1), at_most(2 * a, 1))).rounded())
    return k.where(x < 0, 2 - tail, tail)


def erfinv(x: Value) -> Value:
    gap = k.fma(-x, x, 1) if fused() else (1 - x) * (1 + x)
    centred = -rough_log(gap, 3)

    def tail() -> tuple[Value]:
        beyond = k.where(gap == 0, like(x, math.inf), math.nan)
        return (k.where(gap > 0, polynomial(k.sqrt(centred + 3) - 3.5, tables.ERFINV_TAIL), beyond),)

    (ratio,) = rarely(gap < math.exp(-_ERFINV_TAIL[x.dtype]), tail, polynomial(centred, tables.ERFINV))
    return x * ratio


def lgamma(x: Value) -> Value:
    def left() -> tuple[Value]:
        """A difference that cancels, so float32 takes the float64 result."""
        a = abs(x).astype(float64)
        right = usual if x.dtype == float64 else _positive_lgamma(a)
        result = k.where(a == k.round(a), math.inf, -log(a * abs_sin_pi(a) / math.pi) - right)
        return (result.astype(x.dtype),)

    usual = _positive_lgamma(abs(x))
    return rarely(x < -(2.0**-60), left, usual)[0]


def _positive_lgamma(a: Value) -> Value:
    nearest = k.where(a < 1.25, k.round(a), at_least(k.round(a), 2))  # Near 1.5, a step up would cancel.
    t, large = a - nearest, nearest >= _LGAMMA_TAIL

    # gamma(a) is gamma(2 + t) times `steps` above 2, and divided by it below.
    steps = k.where(nearest == 0, k.fma(a, a, a), k.where(nearest == 1, a, 1))
    for step in range(2, _LGAMMA_TAIL - 1):
        steps = k.where(nearest > step, steps * (t + step), steps)
    logarithm, inverse = log(k.where(large, a, steps)), _inverse_of_large(a)
    near = k.fma(t, polynomial(t, tables.LGAMMA), k.where(nearest < 2, -logarithm, logarithm))
    far = k.fma(inverse, polynomial(inverse * inverse, tables.LGAMMA_TAIL), math.log(2 * math.pi) / 2 - 0.5)
    return k.where(large, k.fma(a - 0.5, logarithm - 1, far), near)


def _inverse_of_large(a: Value) -> Value:
    """1 / a for the small terms of an expansion, which are lost altogether once `a` is huge."""
    return divided(like(a, 1), at_most(a, 2.0**64))


def digamma(x: Value) -> Value:
    def left() -> tuple[Value]:
        """As in `lgamma`."""
        wide = x.astype(float64)
        right = usual if x.dtype == float64 else _positive_digamma(1 - wide)
        return (k.where(x == k.floor(x), math.nan, (right - math.pi * cot_pi(wide)).astype(x.dtype)),)

    usual = _positive_digamma(k.where(x < 0, 1 - x, x))
    return rarely(x < 0, left, usual)[0]


def _positive_digamma(a: Value) -> Value:
    whole = k.floor(a)
    t, inverse = a - whole, _inverse_of_large(a)

    # digamma(a) is digamma(1 + t) plus 1/(1 + t) + ... + 1/(a - 1), which are summed as one fraction.
    above, below = k.where(whole == 0, like(a, -1), 0), k.where(whole == 0, a, 1)
    for step in range(1, _DIGAMMA_TAIL[a.dtype] - 1):
        above = k.where(whole > step, k.fma(above, t + step, below), above)
        below = k.where(whole > step, below * (t + step), below)
    root = pairs.constant(a, _DIGAMMA_ROOT - 1)
    near = k.fma(t - root.high - root.low, polynomial(t - 0.5, tables.DIGAMMA), above / below)
    far = k.fma(inverse, k.fma(inverse, polynomial(inverse * inverse, tables.DIGAMMA_TAIL), -0.5), log(a))
    return k.where(a < _DIGAMMA_TAIL[a.dtype], near, far)
