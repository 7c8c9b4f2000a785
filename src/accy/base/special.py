"""Reference values of the special functions that NumPy lacks, one Python float at a time."""

import math
import statistics

# B(2n) / 2n for n = 1, 2, ...: the asymptotic series of digamma, good to float64 from 10 upwards.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def erfinv(x: float) -> float:
    if not abs(x) < 1:
        return math.copysign(math.inf, x) if abs(x) == 1 else math.nan
    y = -statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    # One Newton step restores the digits that 1 - |x| lost.
    error = math.erf(y) - abs(x) if abs(x) < 0.5 else (1 - abs(x)) - math.erfc(y)
    return math.copysign(y - error * math.sqrt(math.pi) / 2 * math.exp(y * y), x)


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def digamma(x: float) -> float:
    if x == 0:
        return math.copysign(math.inf, -x)
    if x < 0:
        if math.isinf(x) or x == math.floor(x):
            return math.nan
        return digamma(1 - x) - math.pi / math.tan(math.pi * (x - round(x)))
    terms = []
    while x < 10:
        terms.append(-1 / x)
        x += 1
    terms += [-c * (1 / x) ** (2 * n) for n, c in enumerate(_DIGAMMA_SERIES, 1)]
    return math.fsum([math.log(x), -0.5 / x, *terms])
