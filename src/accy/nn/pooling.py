"""Pooling on arrays of shape (batch, channels, ...), with PyTorch's meanings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import accy
from accy import Array
from accy.array.core import node_of, wrap
from accy.array.defining import float_op, materialized
from accy.array.operation import operation
from accy.array.promotion import widened
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.extents import estimate
from accy.nn.windows import PerAxis, windows_of
from accy.tensor import build
from accy.tensor.windows import Window, folded, padded, places, shifted, spread, unfolded

Windows: TypeAlias = tuple[Window, ...]
Rule: TypeAlias = Callable[[Windows, Array, Array, Array], Array]
"""From the windows, the operand, the result and its gradient, to the operand's gradient."""

# The gradient of a maximum is written out slice by slice if the window has no more elements than this.
_MOST_SLICES = 27

# Fewer channels fill no vector, so gradients keep them first. Up to so many windows may then cover a place.
_FEW_CHANNELS, _MOST_OVERLAPS = 16, 256


def _pooled(x: Array, reduce: Callable[..., Array], windows: Windows, fill: Any) -> Array:
    """With the channels last, the gradient too moves whole vectors, whatever the stride."""
    x = materialized(accy.moveaxis(x, 1, -1))
    patches = wrap(unfolded(padded(node_of(x), 1, windows, fill), 1, windows))
    return accy.moveaxis(materialized(reduce(patches, axis=tuple(range(-1 - len(windows), -1)))), -1, 1)


def _to_largest(windows: Windows, *arrays: Array) -> Array:
    """Shares each window's gradient among its largest elements, by slices of the windows."""
    x, y, given = (node_of(materialized(accy.moveaxis(v, 1, -1))) for v in arrays)
    parts = shifted(padded(x, 1, windows, -math.inf), 1, windows)
    ties = sum((wrap(part) == wrap(y)).astype(dtypes.widened(x.dtype)) for part in parts)
    share = node_of(materialized(widened(wrap(given)) / ties))
    pairs = zip(*(spread(v, 1, windows, x.shape) for v in (y, share)), strict=True)
    total = sum(accy.where(wrap(x) == wrap(largest), wrap(part), 0) for largest, part in pairs)
    return accy.moveaxis(materialized(accy.astype(total, x.dtype)), -1, 1)


def _overlap(x: Array, windows: Windows) -> bool:
    counts = map(estimate, places(node_of(x).shape[2:], windows))
    return any(v.overlaps > 1 and count > 1 for v, count in zip(windows, counts, strict=True))


def _can_mirror(x: Array, windows: Windows) -> bool:
    """With fewer places than elements to a window, the mirrored windows would hold mostly padding."""
    sides = zip(windows, map(estimate, places(node_of(x).shape[2:], windows)), strict=True)
    return all(v.stride == 1 and v.before < v.size <= count for v, count in sides)


def _can_fold(x: Array, windows: Windows) -> bool:
    overlaps = math.prod(v.overlaps for v in windows)
    return estimate(node_of(x).shape[1]) < _FEW_CHANNELS and overlaps <= _MOST_OVERLAPS


def _over_windows(y: Array, windows: Windows) -> Array:
    """The same value for each element of a window, whose axes come before those of the places."""
    shape = (*y.shape[:2], *(v.size for v in windows), *y.shape[2:])
    return accy.broadcast_to(y[:, :, *(None,) * len(windows)], shape)


def _folded(shares: Array, windows: Windows, x: Array) -> Array:
    return wrap(build.convert(folded(node_of(shares), 2, windows, node_of(x).shape[2:]), x.dtype))


def _folded_to_largest(windows: Windows, x: Array, y: Array, change: Array) -> Array:
    taps = tuple(range(2, x.ndim))
    patches = wrap(unfolded(padded(node_of(x), 2, windows, -math.inf), 2, windows))
    wins = accy.moveaxis(patches, tuple(range(-len(taps), 0)), taps) == _over_windows(y, windows)
    share = materialized(widened(change) / accy.sum(wins, axis=taps, dtype=dtypes.widened(x.dtype)))
    return _folded(accy.where(wins, _over_windows(share, windows), 0), windows, x)


def _folded_evenly(windows: Windows, x: Array, y: Array, change: Array) -> Array:
    return _folded(_over_windows(widened(change) / math.prod(v.size for v in windows), windows), windows, x)


def _averaged_back(windows: Windows, x: Array, y: Array, change: Array) -> Array:
    """Without strides, the gradient of a mean is one too."""
    return _averaged(change, tuple(v.mirrored() for v in windows))


def _averaged(x: Array, windows: Windows) -> Array:
    return float_op("avg_pool", lambda x: _pooled(x, accy.mean, windows, 0), x, windows=windows)


def _largest(x: Array, windows: Windows) -> Array:
    least = dtypes.limits(x.dtype)[0]
    return composite("max_pool", lambda x: _pooled(x, accy.max, windows, least), x, windows=windows)


def _with_rule(pool: Callable[..., Array], rule: Rule | None, x: Array, windows: Windows) -> Array:
    if rule is None or x.dtype not in dtypes.FLOATS:
        return pool(x, windows)
    ruled = accy.custom_vjp(lambda x: pool(x, windows))
    ruled.defvjp(lambda x: (y := ruled(x), (x, y)), lambda kept, dy: (rule(windows, kept[0], kept[1], dy),))
    return ruled(x)


@operation
def max_pool(
    x: Array, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1
) -> Array:
    """The largest element of each window. `stride` defaults to the window's size."""
    stride = kernel_size if stride is None else stride
    windows = windows_of("max_pool", x, kernel_size, stride, padding, dilation)
    rule: Rule | None = None
    if _overlap(x, windows) and math.prod(v.size for v in windows) <= _MOST_SLICES:
        rule = _to_largest
    elif _overlap(x, windows) and _can_fold(x, windows):
        rule = _folded_to_largest
    return _with_rule(_largest, rule, x, windows)


@operation
def avg_pool(x: Array, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> Array:
    """The mean of each window, in which padding counts as zeros. `stride` defaults to the window's size."""
    windows = windows_of("avg_pool", x, kernel_size, kernel_size if stride is None else stride, padding, 1)
    rule: Rule | None = None
    if _overlap(x, windows) and _can_mirror(x, windows):
        rule = _averaged_back
    elif _overlap(x, windows) and _can_fold(x, windows):
        rule = _folded_evenly
    return _with_rule(_averaged, rule, x, windows)
