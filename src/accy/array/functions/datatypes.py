"""Questions about dtypes and devices, as the array API standard asks them."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from accy.array import context
from accy.array.context import DeviceName, as_dtype
from accy.array.core import Array
from accy.array.promotion import result_type
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DTypeError

_KINDS = {
    "bool": frozenset({dtypes.bool_}),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": frozenset(),
    "numeric": dtypes.NUMBERS,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: DType


def _dtype_of(x: Any, kind: str) -> DType:
    dtype = as_dtype(x.dtype if isinstance(x, Array | np.ndarray) else x)
    if dtype not in _KINDS[kind]:
        raise DTypeError(f"expected a dtype that is {kind}, but got {dtype}")
    return dtype


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of an array's, as Python numbers."""
    dtype = _dtype_of(type, "real floating")
    info = ml_dtypes.finfo(dtype)
    return FloatInfo(info.bits, *(float(getattr(info, name)) for name in FloatInfo._fields[1:-1]), dtype)  # type: ignore[call-arg, arg-type]


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type, "integral"))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise DTypeError(f"a kind of dtype is one of {tuple(_KINDS)}, but got {kind!r}")
    return as_dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else [as_dtype(kind)])


def issubdtype(dtype: Any, kind: Any) -> bool:
    """NumPy's `issubdtype`, by which bfloat16 is floating too."""
    dtype = as_dtype(dtype)
    if dtype == dtypes.bfloat16 and kind in (np.floating, np.inexact, np.number):
        return True
    return bool(np.issubdtype(dtype, kind))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether `from_`, a dtype or an array, is promoted to `to` when the two meet."""
    return result_type(from_, to) == as_dtype(to)


class NamespaceInfo:
    """What `accy.__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> DeviceName:
        return DeviceName(context.as_device(None).name)

    def devices(self) -> list[DeviceName]:
        return context.devices()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return {"real floating": context.current().dtype, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name, which leaves out the half types."""
        standard = sorted(dtypes.ALL - dtypes.HALVES, key=str)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
