"""Making arrays: from Python and NumPy data, and from nothing but a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.array import lengths, pytree
from accy.array.context import as_device, as_dtype, is_tracing
from accy.array.core import (
    Array,
    copied,
    device_of,
    form_of,
    from_numpy,
    holds_arrays,
    moved,
    require_fit,
    to_host,
    traced,
    wrap,
)
from accy.array.functions import elementwise, manipulation
from accy.array.functions.dlpack import borrowed, from_dlpack, is_off_host
from accy.array.lengths import Length, Size, extents_of
from accy.array.named import with_names
from accy.array.operation import Sizes, operation
from accy.array.promotion import as_shape, converted, inexact, result_type, stretched
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DeviceError, ShapeError
from accy.tensor import primitives as p


def asarray(obj: Any, /, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Array:
    """`obj` as an array. Data from outside accy is copied, unless `copy=False` asks to share its memory."""
    dtype = None if dtype is None else as_dtype(dtype)
    if holds_arrays(obj):
        obj = manipulation.stack([_item(x, dtype) for x in obj])
    elif is_off_host(obj):
        obj, copy = from_dlpack(obj), copy is not False
    if isinstance(obj, Array | Length):
        result = astype(traced(obj) if isinstance(obj, Length) else obj, dtype, copy=False, device=device)
        if copy is False and result is not obj and not is_tracing():
            raise ShapeError(f"copy=False, but {form_of(obj)} has to be copied to change its dtype or device")
        return copied(obj) if copy and result is obj and not is_tracing() else result
    values = to_host(obj, dtype)
    if is_tracing():
        return traced(np.asarray(values))
    if copy is False:
        return borrowed(obj, values, as_device(device))
    return from_numpy(values, device)


def _item(x: Any, dtype: DType | None) -> Any:
    """An item of a list that holds arrays. Python data stays off any device, and scalars stay weak."""
    if isinstance(x, Array | Length) or holds_arrays(x):
        return x if dtype is None and not isinstance(x, list | tuple) else asarray(x, dtype)
    return x if dtype is None and isinstance(x, int | float) else to_host(x, dtype)


def array(obj: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = True) -> Array:
    """Like `asarray`, but it copies by default."""
    return asarray(obj, dtype, device, copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """`x` as `dtype`. Floats saturate on their way to integers, and NaN gives 0."""
    x = x if isinstance(x, Array) else asarray(x, device=device)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    if dtype != x.dtype or x._form.weak:
        x = elementwise.convert(x, dtype)
    elif copy:
        x = x.__copy__()
    return x if device is None else to_device(x, device)


def to_device(x: Array, device: Any, /, *, stream: Any = None) -> Array:
    """`x` on `device`."""
    if stream is not None:
        raise DeviceError("accy orders its own work, so to_device takes no stream")
    device = as_device(device)
    if x._form.place != "traced":
        return moved(x, device)
    if device.name != x.device:
        raise DeviceError(f"a traced function runs on one device, so {x._form} cannot move to {device.name}")
    return x


def block_until_ready(tree: Any) -> Any:
    """Waits until the arrays in `tree` are computed, raises any check that failed, and returns `tree`."""
    if not is_tracing():
        for device in {device_of(x) for x in pytree.leaves(tree) if isinstance(x, Array)}:
            device.synchronize()
    return tree


def positions(shape: Sizes, axis: int) -> Array:
    """Each element's index along `axis`. Call it while tracing."""
    return wrap(p.iota(shape=extents_of(shape), axis=axis))


@operation
def full(shape: Sizes, fill_value: Array, dtype: DType | None = None, *, device: Any = None) -> Array:
    """An array of `shape` that repeats `fill_value`. A dict as the shape names the axes."""
    names = tuple(shape) if isinstance(shape, dict) else None
    sizes = as_shape(tuple(shape.values()) if isinstance(shape, dict) else shape)
    return with_names(wrap(stretched(fill_value, sizes, None if dtype is None else as_dtype(dtype))), names)


def zeros(shape: Sizes, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of zeros. A dict as the shape names the axes."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Sizes, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of ones. A dict as the shape names the axes."""
    return full(shape, 1.0, dtype, device=device)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array with the shape, names, dtype and device of `x` that repeats `fill_value`."""
    filled = _full_like(x, fill_value, dtype)
    return filled if device is None else to_device(filled, device)


@operation(names="own")
def _full_like(x: Array, fill_value: Array, dtype: DType | None) -> Array:
    return with_names(full(x.shape, fill_value, x.dtype if dtype is None else dtype), x.names)


def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """Zeros with the shape, names, dtype and device of `x`."""
    return full_like(x, 0.0, dtype, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """Ones with the shape, names, dtype and device of `x`."""
    return full_like(x, 1.0, dtype, device=device)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None) -> Array:
    """`start`, `start + step`, ... up to but not including `stop`."""
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    from_zero_by_ones = type(start) is type(step) is int and (start, step) == (0, 1)
    if from_zero_by_ones and type(stop) is not float and dtype is None:
        return _count(stop, device=device)
    if step == 0:
        raise ShapeError("arange needs a step that is not 0")
    if any(isinstance(x, float) for x in (start, stop, step)):
        start, step = float(start), float(step)
        if not math.isfinite(span := (float(stop) - start) / step):
            raise ShapeError(f"arange needs finite numbers, but got {start}, {stop} and {step}")
        count = max(math.ceil(span), int(span == 0 and (stop > start if step > 0 else stop < start)))
        return _steps(count, start, step, as_dtype(float if dtype is None else dtype), device=device)
    count = (lengths.greater(stop - start if step > 0 else start - stop, 0) + abs(step) - 1) // abs(step)
    dtype = as_dtype(int if dtype is None else dtype)
    if type(start) is type(stop) is type(step) is int:
        if dtype not in dtypes.INTEGERS:
            return _steps(count, float(start), float(step), dtype, device=device)
        for value in (start, start + (count - 1) * step)[: 2 * (count > 0)]:
            require_fit(value, dtype)
        start, step = ((x + 2**63) % 2**64 - 2**63 for x in (start, step))  # The sum wraps back into range.
    return _steps(count, start, step, dtype, device=device)


def _number(x: Any) -> Any:
    return x.item() if hasattr(x, "item") else +x if isinstance(x, bool) else x


@operation
def _count(count: Size, device: Any) -> Array:
    return manipulation.count_to(lengths.greater(count, 0))


@operation
def _steps(count: Size, start: Array, step: Array, dtype: DType, device: Any) -> Array:
    wide = dtypes.float64 if start.dtype in dtypes.FLOATS else dtypes.int64
    return converted(start + converted(positions([count], 0), wide) * step, dtype)


@operation
def linspace(
    start: Array,
    stop: Array,
    num: Size = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop` along a new first axis, and perhaps the step."""
    dtype = inexact(result_type(start, stop)) if dtype is None else as_dtype(dtype)
    first, last = converted(start, dtypes.float64), converted(stop, dtypes.float64)
    index = positions([num] + [1] * max(start.ndim, stop.ndim), 0)
    gaps = lengths.maximum(num - 1 if endpoint else num, 1)
    step = (last - first) / gaps
    values = elementwise.where(index == 0, first, first + index * step)
    values = elementwise.where(index == gaps, last, values)
    values = converted(values if dtype in dtypes.FLOATS else elementwise.floor(values), dtype)
    return (values, converted(step, inexact(dtype))) if retstep else values


@operation
def logspace(
    start: Array,
    stop: Array,
    num: Size = 50,
    endpoint: bool = True,
    base: Array | float = 10.0,
    dtype: Any = None,
) -> Array:
    """`base` to the powers in `linspace(start, stop, num)`."""
    powers = base ** linspace(start, stop, num, endpoint, dtype=dtypes.float64)
    return astype(powers, inexact(result_type(start, stop)) if dtype is None else dtype)


def _diagonals(rows: Size, columns: Size) -> Array:
    """Which diagonal each element of a matrix is on. Those above the main one are positive."""
    return positions([rows, columns], 1) - positions([rows, columns], 0)


@operation
def eye(N: Size, M: Size | None = None, k: Size = 0, dtype: Any = None, *, device: Any = None) -> Array:
    """A matrix of `N` rows and `M` columns that has ones on diagonal `k`, and zeros elsewhere."""
    on = _diagonals(N, N if M is None else M) == k
    return converted(on, as_dtype(float if dtype is None else dtype))


def identity(n: Size, dtype: Any = None, *, device: Any = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


def _triangle(x: Array, k: Size, side: int) -> Array:
    if x.ndim < 2:
        raise ShapeError(f"a triangle needs a matrix, but got {x._form}")
    return elementwise.where(side * _diagonals(*x.shape[-2:]) >= side * k, x, zeros((), x.dtype))


@operation
def tril(x: Array, /, k: Size = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return _triangle(x, k, -1)


@operation
def triu(x: Array, /, k: Size = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return _triangle(x, k, 1)


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> list[Array]:
    """Coordinate arrays for the grid that the vectors span. With "xy" the first two axes are swapped."""
    return _meshgrid(arrays, indexing, sparse)


@operation
def _meshgrid(arrays: Sequence[Array], indexing: str, sparse: bool) -> list[Array]:
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"indexing is 'xy' or 'ij', but got {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = [[-1 if other == axis else 1 for other in range(len(axes))] for axis in axes]
    lines = list(map(manipulation.reshape, arrays, shapes))
    return lines if sparse else manipulation.broadcast_arrays(*lines)
