"""pow: repeated squaring for integers and small known exponents, and otherwise exp(y log|x|) in pairs."""

import math

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import Value
from accy.kernel.maths.exponential import exp2, exp_of_pair, reach
from accy.kernel.maths.floats import any_lane, known, like, rarely
from accy.kernel.maths.logarithm import log_as_pair

# The powers that repeated multiplication gives to within 4 ulp.
_MULTIPLIED = range(-2, 5)


def pow(x: Value, y: Value) -> Value:
    exponent = known(y)
    if x.dtype in dtypes.INTEGERS:
        return _integer_pow(x, y) if exponent is None or exponent < 0 else _multiplied(x, exponent)
    if exponent in _MULTIPLIED:
        return _multiplied(x if exponent >= 0 else 1 / x, abs(int(exponent)))
    if exponent in (0.5, -0.5):
        root = k.where(x == -math.inf, math.inf, abs(k.sqrt(x)))
        return root if exponent > 0 else 1 / root
    return exp2(y) if known(x) == 2 else _float_pow(x, y)


def _multiplied(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else like(x, 1) if x.lanes == 1 else k.pack([like(x, 1)] * x.lanes)
    even = _multiplied(x * x, exponent // 2)
    return even * x if exponent % 2 else even


@k.inline
def _integer_pow(x: Value, y: Value) -> Value:
    result = k.where((y >= 0) | (abs(x) == 1), k.where(y & 1 != 0, x, 1), 0)
    left = k.maximum(y, 0) >> 1
    while any_lane(left != 0):
        x = x * x
        result, left = k.where(left & 1 != 0, result * x, result), left >> 1
    return result


def _float_pow(x: Value, y: Value) -> Value:
    a = abs(x)
    exponent = log_as_pair(a) * y
    power, mantissa = exp_of_pair(exponent)
    usual = power.times(mantissa.rounded())

    def unusual() -> tuple[Value]:
        extreme = k.where((a > 1) == (y > 0), like(x, math.inf), 0)
        result = k.where(a == 1, 1, k.where(in_reach, usual, extreme))
        whole = k.trunc(y) == y
        result = k.where(whole & (k.trunc(0.5 * y) != 0.5 * y), k.copysign(result, x), result)
        undefined = (x != x) | (y != y) | (x < 0) & (a < math.inf) & ~whole
        return (k.where((x == 1) | (y == 0), 1, k.where(undefined, math.nan, result)),)

    in_reach = abs(exponent.high) < reach(x.dtype)
    return rarely(~(in_reach & (x > 0) & (x != 1)), unusual, usual)[0]
