"""The NumPy meanings of the lanewise ops that are not rows of the elementwise table."""

from collections.abc import Callable

import numpy as np

from accy.base import dtypes


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The exact product is added in twice the precision, and that sum is rounded."""
    if a.dtype == dtypes.float32:
        return (a.astype(dtypes.float64) * b + c).astype(a.dtype)
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    z = np.ldexp(c, -(x_exponent + y_exponent))
    x_high, y_high = np.round(x * 2**26) / 2**26, np.round(y * 2**26) / 2**26
    x_low, y_low = x - x_high, y - y_high
    product = x * y
    product_error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    sum_error = (product - (total - (total - product))) + (z - (total - product))
    result = np.ldexp(total + (sum_error + product_error), x_exponent + y_exponent)
    return np.where(np.isfinite(total) & (product != 0), result, np.where(np.isinf(c), x * y, a * b) + c)


def _dot_pairs(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    def flushed(x: np.ndarray) -> np.ndarray:
        return np.where(np.abs(x) < 2.0**-126, x * 0, x)

    for shift in (0, 16):
        x, y = (flushed((word << shift & 0xFFFF0000).view(dtypes.float32)) for word in (a, b))
        total = flushed(_fma(x, y, flushed(total)))
    return total


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = object if a.itemsize == 8 else np.dtype(f"{a.dtype.kind}8")
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


def _count_ones(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return _count_ones(~x)


MEANINGS: dict[str, Callable[..., np.ndarray]] = {
    "fma": _fma,
    "scale": lambda x, n: np.where(np.isnan(n), n, np.ldexp(x, dtypes.convert(np.floor(n), dtypes.int32))),
    "dot_pairs": _dot_pairs,
    "exp2": lambda x: np.where(x < -126, 0, np.exp2(x)),
    "reciprocal": np.reciprocal,
    "rough_log2": np.log2,
    "select": np.where,
    "quotient": _quotient,
    "multiply_high": _multiply_high,
    "leading_zeros": _leading_zeros,
    "count_ones": _count_ones,
}
