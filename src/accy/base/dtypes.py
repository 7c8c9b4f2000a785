"""The element types. They are NumPy's own dtype objects, so the two libraries mix freely."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
NUMBERS = INTEGERS | FLOATS
BITS = INTEGERS | {bool_}
ALL = NUMBERS | {bool_}


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in: float32 for the half types."""
    return float32 if dtype in HALVES else dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and greatest values of `dtype`, infinities included."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == bool_:
        return False, True
    info = np.iinfo(dtype)
    return info.min, info.max


def promote(a: DType, b: DType) -> DType:
    """The type of a result that mixes `a` and `b`. A float wins over any integer, as it is."""
    if a == b:
        return a
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    return np.promote_types(widened(a), widened(b)) if {a, b} & HALVES else np.promote_types(a, b)


def convert(x: Any, dtype: DType) -> np.ndarray:
    """`x` as `dtype`. Floats saturate on their way to integers, and NaN gives 0."""
    x = np.asarray(x)
    with np.errstate(all="ignore"):
        if x.dtype in FLOATS and dtype in INTEGERS:
            low, high = limits(dtype)
            x = x.astype(float64)
            inside = np.where((x > low) & (x < float(high)), x, 0).astype(dtype)
            return np.where(x <= low, dtype.type(low), np.where(x >= float(high), dtype.type(high), inside))
        return x.astype(dtype)
