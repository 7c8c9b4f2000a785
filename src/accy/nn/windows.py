"""Convolution and pooling on arrays of shape (batch, channels, ...), with PyTorch's meanings."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import accy
from accy import Array
from accy.array.defining import float_op
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import converted, inexact, result_type
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.errors import ShapeError

PerAxis: TypeAlias = int | Sequence[int]
"""One value for all the spatial axes, or one for each."""


class Window(NamedTuple):
    """How a window slides along one axis."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int


def _windows(name: str, x: Array, size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Window, ...]:
    rank = x.ndim - 2
    if rank < 1:
        raise ShapeError(f"{name} needs the shape (batch, channels, ...), but got {listed([x])}")

    def per_axis(what: str, given: Any, least: int) -> list[int]:
        values = list(given) if isinstance(given, tuple | list) else [given] * rank
        if len(values) != rank or not all(hasattr(n, "__index__") and n >= least for n in values):
            raise ShapeError(
                f"{name}'s {what} must be 1 or {rank} integers of at least {least}, but got {given!r}"
            )
        return list(map(operator.index, values))

    sizes, strides, dilations = (
        per_axis("window", size, 1),
        per_axis("stride", stride, 1),
        per_axis("dilation", dilation, 1),
    )
    reaches = [(n - 1) * by for n, by in zip(sizes, dilations, strict=True)]
    if padding == "same":
        if set(strides) != {1}:
            raise ShapeError(f"{name}'s padding 'same' needs a stride of 1, but got {stride}")
        before, after = [reach // 2 for reach in reaches], [reach - reach // 2 for reach in reaches]
    else:
        before = after = per_axis("padding", 0 if padding == "valid" else padding, 0)
    if any(n + a + b <= reach for n, a, b, reach in zip(x.shape[2:], before, after, reaches, strict=True)):
        raise ShapeError(f"{name}'s window of {sizes} is larger than the padded {listed([x])}")
    return tuple(map(Window, sizes, strides, before, after, dilations))


def _patches(x: Array, windows: tuple[Window, ...], fill: Any) -> Array:
    """What the window holds at each of its places: (batch, channels, *window, *places)."""
    x = accy.pad(x, [(0, 0), (0, 0), *((w.before, w.after) for w in windows)], constant_values=fill)
    for done, window in enumerate(windows):
        axis = 2 + 2 * done
        span = x.shape[axis] - (window.size - 1) * window.dilation
        starts = range(0, window.size * window.dilation, window.dilation)
        shifted = [
            x[(slice(None),) * axis + (slice(start, start + span, window.stride),)] for start in starts
        ]
        x = accy.stack(shifted, axis=2 + done)
    return x


@operation
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The cross-correlation of `x` with `w`, of shape (out channels, channels / groups, *window).

    `padding` adds zeros on both sides, and may also be "same" or "valid".
    """
    if (
        w.ndim != x.ndim
        or x.ndim < 3
        or groups < 1
        or w.shape[0] % groups
        or w.shape[1] * groups != x.shape[1]
    ):
        raise ShapeError(
            f"conv needs (batch, channels, ...) and (out channels, channels / groups, ...), with channels "
            f"that divide into {groups} groups, but got {listed([x, w])}"
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ShapeError(f"conv needs a bias for each out channel, but got {listed([w, bias])}")
    windows, dtype = _windows("conv", x, w.shape[2:], stride, padding, dilation), inexact(result_type(x, w))

    def definition(x: Array, w: Array) -> Array:
        patches, depth = _patches(x, windows, 0), math.prod(w.shape[1:])
        batch, places = x.shape[0], patches.shape[x.ndim :]
        columns = patches.reshape(batch, groups, depth, math.prod(places))
        rows = (groups, w.shape[0] // groups, depth)
        # With a product for each image, both the columns and the result are plain row-major matrices.
        y = accy.broadcast_to(w.reshape(rows), (batch, *rows)) @ columns
        return y.reshape(batch, w.shape[0], *places)

    y = composite(
        "conv", definition, converted(x, dtype), converted(w, dtype), windows=windows, groups=groups
    )
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * len(windows))


@operation
def max_pool(
    x: Array, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1
) -> Array:
    """The largest element of each window. `stride` defaults to the window's size."""
    windows = _windows(
        "max_pool", x, kernel_size, kernel_size if stride is None else stride, padding, dilation
    )

    def definition(x: Array) -> Array:
        return accy.max(_patches(x, windows, dtypes.limits(x.dtype)[0]), axis=tuple(range(2, x.ndim)))

    return composite("max_pool", definition, x, windows=windows)


@operation
def avg_pool(x: Array, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> Array:
    """The mean of each window, in which padding counts as zeros. `stride` defaults to the window's size."""
    windows = _windows("avg_pool", x, kernel_size, kernel_size if stride is None else stride, padding, 1)

    def definition(x: Array) -> Array:
        return accy.mean(_patches(x, windows, 0), axis=tuple(range(2, x.ndim)))

    return float_op("avg_pool", definition, x, windows=windows)
