"""Fits the polynomials of accy.kernel.maths, and prints them as its tables.py. It needs mpmath.

    python scripts/fit_polynomials.py > src/accy/kernel/maths/tables.py

Each is the minimax fit, found by Remez's exchange on a grid, under the weight that turns the polynomial's
error into the relative error of the function built on it.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 90
GRID_POINTS = 400
Function = Callable[[Any], Any]

HEADER = '''"""Minimax polynomials, highest power first, as printed by scripts/fit_polynomials.py.

Each comment says what P stands for, and on which interval. The figure beside a dtype is the relative error
that P leaves in that function, with its coefficients rounded, in units of the dtype's rounding error.
"""

from accy.base.dtypes import DType, float32, float64

Table = dict[DType, tuple[float, ...]]

# fmt: off'''


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Function
    weight: Function
    intervals: dict[str, tuple[Any, Any, int]]
    """For each dtype, the two ends and the degree."""


def both(low: Any, high: Any, single: int, double: int) -> dict[str, tuple[Any, Any, int]]:
    return {"float32": (low, high, single), "float64": (low, high, double)}


def odd(name: str, meaning: str, f: Function, high: Any, single: int, double: int) -> Fit:
    """f(r) = r + r³ P(r²) for |r| <= high."""
    return Fit(
        name,
        meaning,
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / f(mp.sqrt(z)),
        both(0, high**2, single, double),
    )


def erfc_term(t: Any) -> Any:
    a = 3 * (1 + t) / (1 - t)
    return (mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a) - 1) / (1 + t)


def erfinv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling(z: Any) -> Any:
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


REDUCED = mp.log(2) / 2 * 1.001
OCTANT = mp.pi / 4 * 1.02
LOG_RATIO = (3 - mp.sqrt(8)) * 1.001
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)

FITS = [
    Fit("EXP", "exp(r) = 1 + r P(r) for |r| <= ln(2)/2",
        lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r) + 0.02, both(-REDUCED, REDUCED, 4, 10)),
    Fit("EXPM1", "expm1(r) = r + r² P(r) for |r| <= ln(2)/2",
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r * r / mp.expm1(r)) + 0.02,
        both(-REDUCED, REDUCED, 4, 10)),
    Fit("LOG", "2 atanh(s) = 2s + s³ P(s²) for |s| <= 3 - √8",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z / 2,
        both(0, LOG_RATIO**2, 2, 6)),
    Fit("LOG_PAIR", "atanh(s) = s + s³/3 + s⁵ P(s²) for |s| <= 3 - √8",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2, lambda z: z * z,
        both(0, LOG_RATIO**2, 2, 6)),
    Fit("LOG1P", "log(1 + f) = f P(f) for √½ <= 1 + f <= √2, with an error that is small beside 1",
        lambda f: mp.log1p(f) / f, lambda f: abs(f) + 0.02, both(-0.293, 0.415, 7, 18)),
    odd("SIN", "sin(r) = r + r³ P(r²) for |r| <= π/4", mp.sin, OCTANT, 2, 5),
    Fit("COS", "cos(r) = 1 + r² P(r²) for |r| <= π/4",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)), both(0, OCTANT**2, 3, 6)),
    odd("ASIN", "asin(r) = r + r³ P(r²) for |r| <= 1/2", mp.asin, mp.mpf(0.5), 4, 11),
    odd("ATAN", "atan(r) = r + r³ P(r²) for |r| <= 1", mp.atan, mp.mpf(1), 7, 18),
    Fit("ERF", "4 (1 - ∜erfc(a)) = a + a P(a) from 0 until erf(a) rounds to 1",
        lambda a: 4 * (1 - mp.erfc(a) ** 0.25) / a - 1,
        lambda a: a * mp.erfc(a) ** 0.75 / mp.erf(a) * (1 + (a > 3.8)),  # The far end must round to 1.
        {"float32": (0, 4, 9), "float64": (0, 6, 24)}),
    Fit("ERFC", "(1 + 2a) exp(a²) erfc(a) = 1 + (1 + t) P(t), with t = (a - 3)/(a + 3), until erfc(a) is 0",
        erfc_term, lambda t: (1 + t) / (1 + (1 + t) * erfc_term(t)),
        {"float32": (-1, 0.55, 8), "float64": (-1, 0.81, 22)}),
    Fit("ERFINV", "erfinv(x) = x P(w - 3), with w = -log(1 - x²) <= 8, or 5 in float64",
        lambda t: erfinv_ratio(t + 3), lambda t: 1 / erfinv_ratio(t + 3),
        {"float32": (-3, 5, 11), "float64": (-3, 2, 23)}),
    Fit("ERFINV_TAIL", "erfinv(x) = x P(√w - 3.5), with w >= 5 and up to the last x below 1",
        lambda t: erfinv_ratio((t + 3.5) ** 2), lambda t: 1 / erfinv_ratio((t + 3.5) ** 2),
        {"float32": (-1.27, 0.5, 8), "float64": (-1.27, 2.51, 30)}),
    Fit("LGAMMA", "lgamma(2 + t) = t P(t) for -3/4 <= t <= 1/2",
        lambda t: mp.loggamma(2 + t) / t, lambda t: t / mp.loggamma(2 + t), both(-0.75, 0.5, 10, 22)),
    Fit("LGAMMA_TAIL", "lgamma(x) = (x - 1/2) log(x) - x + log(2π)/2 + P(1/x²) / x for x >= 7.5",
        stirling, lambda z: mp.sqrt(z) / mp.loggamma(1 / mp.sqrt(z)), both(0, 1 / 7.5**2, 1, 4)),
    Fit("DIGAMMA", "digamma(x) = (x - its root) P(x - 3/2) for 1 <= x <= 2",
        lambda t: mp.digamma(t + 1.5) / (t + 1.5 - DIGAMMA_ROOT),
        lambda t: (t + 1.5 - DIGAMMA_ROOT) / mp.digamma(t + 1.5), both(-0.5, 0.5, 9, 21)),
    Fit("DIGAMMA_TAIL", "digamma(x) = log(x) - 1/(2x) + P(1/x²) / x² for x >= 8, or 3 in float32",
        lambda z: (mp.digamma(1 / mp.sqrt(z)) + mp.log(z) / 2 + mp.sqrt(z) / 2) / z,
        lambda z: z / mp.digamma(1 / mp.sqrt(z)), {"float32": (0, 1 / 9, 2), "float64": (0, 1 / 64, 4)}),
]  # fmt: skip


def minimax(fit: Fit, dtype: str) -> tuple[list[Any], float]:
    """The coefficients, rounded to `dtype`, and the greatest weighted error that they leave."""
    low, high, degree = fit.intervals[dtype]
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    points = [(t, fit.function(t), fit.weight(t)) for t in grid]

    def errors(coefficients: list[Any]) -> list[Any]:
        return [(mp.polyval(coefficients, t) - wanted) * weight for t, wanted, weight in points]

    reference = [points[i * (GRID_POINTS - 1) // (degree + 1)] for i in range(degree + 2)]
    while True:
        rows = [
            [t**power for power in range(degree, -1, -1)] + [(-1) ** i / weight]
            for i, (t, _, weight) in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [wanted for _, wanted, _ in reference])
        found = errors(coefficients)
        if max(map(abs, found)) < 1.01 * abs(level):
            break
        runs = itertools.groupby(zip(found, points, strict=True), key=lambda pair: pair[0] > 0)
        peaks = [max((abs(error), point) for error, point in run) for _, run in runs]
        while len(peaks) > degree + 2:
            peaks.pop(0 if peaks[0] < peaks[-1] else -1)
        reference = [point for _, point in peaks]
    rounded = [np.dtype(dtype).type(float(c)) for c in coefficients]
    worst = max(map(abs, errors([mp.mpf(float(c)) for c in rounded])))
    return rounded, float(worst) / float(np.finfo(dtype).epsneg)


def main() -> None:
    print(HEADER)
    for fit in FITS:
        print(f"\n# {fit.meaning}\n{fit.name}: Table = {{")
        for dtype in fit.intervals:
            coefficients, error = minimax(fit, dtype)
            print(f"    {dtype}: (  # {error:.2g}")
            across = 4 if dtype == "float64" else 6
            for start in range(0, len(coefficients), across):
                print("       ", *(f"{c!s}," for c in coefficients[start : start + across]))
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
