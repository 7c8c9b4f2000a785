"""How operands come to share a dtype, a shape and a list of axes. The primitives do none of this."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.array.context import as_dtype, current
from accy.array.core import Array, form_of, node_of, wrap
from accy.array.lengths import Length, Size, extents_of, is_one
from accy.array.named import listed
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import AxisError, DTypeError, ShapeError
from accy.tensor import build
from accy.tensor.node import Node


def result_type(*operands: Any) -> DType:
    """The dtype that arrays, dtypes and Python scalars have in common."""
    firm: list[DType] = []
    scalars: list[DType] = []
    for x in operands:
        if isinstance(x, Array | Length | int | float | np.ndarray | np.generic):
            form = form_of(x)
            (scalars if form.weak else firm).append(form.dtype)
        else:
            firm.append(as_dtype(x))
    if not firm and not scalars:
        raise DTypeError("result_type needs at least one array or dtype")
    floats = [dtype for dtype in firm if dtype in dtypes.FLOATS]
    dtype = functools.reduce(dtypes.promote, floats or firm or [dtypes.bool_])
    if dtype not in dtypes.FLOATS and dtypes.FLOATS.intersection(scalars):
        return current().dtype
    return dtypes.int64 if scalars and dtype == dtypes.bool_ else dtype


def inexact(dtype: DType) -> DType:
    """`dtype` if it is a float, and otherwise the default float."""
    return dtype if dtype in dtypes.FLOATS else current().dtype


def as_shape(shape: Any) -> tuple[Size, ...]:
    """A length or a sequence of them, as a tuple of ints and Lengths."""
    sizes = (
        shape
        if isinstance(shape, tuple | list) or (isinstance(shape, Array | np.ndarray) and shape.ndim)
        else (shape,)
    )
    return tuple(n if isinstance(n, Length) else extents_of([n])[0] for n in sizes)


def common_shape(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...] | None:
    """What the shapes broadcast to, if they do."""
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        common = 1
        for n in lengths:
            if is_one(n):
                continue
            if is_one(common) or n == common or common == 1:
                common = n
            elif n != 1:
                return None
        result.append(common)
    return tuple(reversed(result))


def broadcast_shape(function: str, *arrays: Array) -> tuple[Size, ...]:
    shape = common_shape([x.shape for x in arrays])
    if shape is None:
        raise ShapeError(f"{function} cannot broadcast {listed(arrays)} to one shape")
    return shape


def stretched(x: Array, shape: Sequence[Size], dtype: DType | None = None) -> Node:
    """The node for `x`, as `dtype` and broadcast to `shape`."""
    if x.ndim > len(shape) or any(
        not is_one(a) and a != b and a != 1 for a, b in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError(f"cannot broadcast {x._form} to the shape {tuple(shape)}")
    return build.broadcast(node_of(x, dtype), extents_of(shape))


def converted(x: Any, dtype: DType) -> Array:
    """A traced operand as a positional array of `dtype`."""
    return wrap(node_of(x, dtype))


def widened(x: Array) -> Array:
    """A traced operand as a float of at least 32 bits."""
    return converted(x, dtypes.widened(inexact(x.dtype)))


def one_axis(x: Array, axis: Any, extra: int = 0) -> int:
    """`axis` as a position from 0, among the axes of `x` and `extra` more."""
    ndim = x.ndim + extra
    if isinstance(axis, str):
        raise AxisError(f"{x._form} has no axis called {axis!r}; give it names with `named`")
    if not hasattr(axis, "__index__"):
        raise DTypeError(f"an axis is an integer or a name, but got {axis!r}")
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(f"axis {axis} is out of range for {x._form}")
    return operator.index(axis) % ndim


def many_axes(x: Array, axes: Any, extra: int = 0) -> tuple[int, ...]:
    """An axis, several, or None for all, as positions from 0 in the order given."""
    if axes is None:
        return tuple(range(x.ndim))
    found = tuple(one_axis(x, axis, extra) for axis in (axes if isinstance(axes, tuple | list) else (axes,)))
    if len(set(found)) != len(found):
        raise AxisError(f"the axes {axes} of {x._form} hold a repeat")
    return found
