"""Signed integers that order as the elements of an array do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.library.pieces import signed
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node


def recast(x: Node, dtype: DType) -> Node:
    """The same bits as another dtype of their width."""
    return build.convert(x, dtype) if dtypes.bool_ in (x.dtype, dtype) else p.bitcast(x, dtype=dtype)


def rank(bits: Any, dtype: DType, descending: bool, where: Callable[..., Any], exact: bool = False) -> Any:
    """The key of the `dtype` that has these signed `bits`, which are a node or a kernel's value.

    Every NaN has the greatest key. The two zeros tie, unless the key is to be `exact`.
    """
    least, greatest = dtypes.limits(signed(dtype))
    if dtype in dtypes.FLOATS:
        size, infinity = bits & greatest, np.array(np.inf, dtype).view(signed(dtype)).item()
        bits = where(size > infinity, greatest, where(bits < 0, ~size if exact else -size, size))
    elif dtype in dtypes.UNSIGNED:
        bits = bits ^ least
    return ~bits if descending else bits


def encoded(x: Node, descending: bool, exact: bool = False) -> Node:
    """The keys of `x`, as int32 or int64."""
    keys = rank(recast(x, signed(x.dtype)), x.dtype, descending, build.where, exact)
    return build.convert(keys, dtypes.promote(keys.dtype, dtypes.int32))


def decoded(keys: Node, dtype: DType, descending: bool) -> Node:
    """The inverse of an exact encoding, but that all NaNs have become one."""
    least, greatest = dtypes.limits(signed(dtype))
    bits = build.convert(~keys if descending else keys, signed(dtype))
    if dtype in dtypes.FLOATS:
        bits = build.where(bits < 0, bits ^ greatest, bits)
    return recast(bits ^ least if dtype in dtypes.UNSIGNED else bits, dtype)
