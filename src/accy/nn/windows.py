"""Convolution and pooling on arrays of shape (batch, channels, ...), with PyTorch's meanings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import accy
from accy import Array
from accy.array.context import current
from accy.array.core import node_of, wrap
from accy.array.defining import float_op
from accy.array.lengths import extent_of, is_known
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import converted, inexact, result_type, widened
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.errors import ShapeError
from accy.tensor import primitives as p
from accy.tensor.windows import Window, padded, shifted, spread, unfolded

PerAxis: TypeAlias = int | Sequence[int]
"""One value for all the spatial axes, or one for each."""

# A picture's three channels are padded to four, so that a pixel is one aligned access.
_CHANNEL_UNIT = 4

# The gradient of a larger pooling window is left to its definition, which loops over it.
_MOST_SLICES = 27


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


def _pooled(x: Array, reduce: Callable[..., Array], windows: tuple[Window, ...], fill: Any) -> Array:
    """With the channels last, the gradient too moves whole vectors, whatever the stride."""
    x = _materialized(accy.moveaxis(x, 1, -1))
    patches = wrap(unfolded(padded(node_of(x), 1, windows, fill), 1, windows))
    return accy.moveaxis(_materialized(reduce(patches, axis=tuple(range(-1 - len(windows), -1)))), -1, 1)


def _to_largest(windows: tuple[Window, ...], saved: tuple[Array, Array], change: Array) -> tuple[Array]:
    """Shares each window's gradient among its largest elements, by slices of the windows."""
    x, y, given = (node_of(_materialized(accy.moveaxis(v, 1, -1))) for v in (*saved, change))
    parts = shifted(padded(x, 1, windows, -math.inf), 1, windows)
    ties = sum((wrap(part) == wrap(y)).astype(dtypes.widened(x.dtype)) for part in parts)
    share = node_of(_materialized(widened(wrap(given)) / ties))
    pairs = zip(*(spread(v, 1, windows, x.shape) for v in (y, share)), strict=True)
    total = sum(accy.where(wrap(x) == wrap(largest), wrap(part), 0) for largest, part in pairs)
    return (accy.moveaxis(_materialized(accy.astype(total, x.dtype)), -1, 1),)


def as_product(x: Array, w: Array, windows: tuple[Window, ...], groups: int) -> Array:
    """Convolution's definition. With the channels last, windows are long runs in memory at any stride."""
    x, w = accy.moveaxis(x, 1, -1), accy.moveaxis(w, 1, -1)
    pointwise = all(window.size == 1 for window in windows)
    if groups == 1 and not pointwise and isinstance(channels := w.shape[-1], int):
        x, w = (accy.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, -channels % _CHANNEL_UNIT)]) for y in (x, w))
    images = padded(node_of(x), 1, windows, 0)
    if pointwise:  # What a stride skips need not be stored.
        patches = _materialized(wrap(unfolded(images, 1, windows)))
    else:
        patches = wrap(unfolded(p.materialize(images), 1, windows))
    places, taps = patches.shape[: x.ndim - 1], math.prod(w.shape[1:-1])
    patches = patches.reshape(math.prod(places), taps, groups, w.shape[-1])
    if w.shape[-1] == 1 and groups != 1:
        w = _materialized(accy.moveaxis(w.reshape(groups, w.shape[0] // groups, taps), -1, 0))
        y = accy.sum(widened(patches) * widened(w), axis=1).astype(x.dtype)
    else:
        w = w.reshape(groups, w.shape[0] // groups, taps, w.shape[-1])
        w = w if pointwise else accy.moveaxis(_materialized(accy.moveaxis(w, 1, -1)), -1, 1)
        y = accy.einsum("ptgc,gotc->pgo", patches, w)
    return accy.moveaxis(_materialized(y.reshape(*places, groups * y.shape[-1])), -1, 1)


def _materialized(x: Array) -> Array:
    return wrap(p.materialize(node_of(x)))


def _convolved(x: Array, w: Array, windows: tuple[Window, ...], groups: int) -> Array:
    definition = functools.partial(as_product, windows=windows, groups=groups)
    attributes = {"windows": windows, "groups": extent_of(groups), "tf32": current().tf32}
    convolve = accy.custom_vjp(lambda x, w: composite("conv", definition, x, w, **attributes))

    def share(at: int, x: Array, w: Array, change: Array) -> Array:
        return accy.vjp(definition, x, w)[1](change)[at]

    def backward(operands: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
        """Without strides, the input's gradient is a convolution too, with the filters turned round."""
        x, w = operands

        def gradient(name: str, at: int) -> Array:
            return composite(name, functools.partial(share, at), x, w, change, **attributes)

        of_filters = gradient("conv_filter_gradient", 1)
        if any(v.stride > 1 or max(v.before, v.after) > v.reach for v in windows):
            return gradient("conv_input_gradient", 0), of_filters
        filters, taps = w.shape[0] // groups, w.shape[2:]
        turned = accy.flip(w, axis=tuple(range(2, w.ndim))).reshape(groups, filters, *w.shape[1:])
        turned = _materialized(accy.moveaxis(turned, 1, 2)).reshape(x.shape[1], filters, *taps)
        mirrored = tuple(v._replace(before=v.reach - v.before, after=v.reach - v.after) for v in windows)
        return _convolved(change, turned, mirrored, groups), of_filters

    convolve.defvjp(lambda x, w: (convolve(x, w), (x, w)), backward)
    return convolve(x, w)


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
    ranks_match = w.ndim == x.ndim >= 3
    if not ranks_match or groups < 1 or w.shape[0] % groups or w.shape[1] * groups != x.shape[1]:
        raise ShapeError(
            f"conv needs (batch, channels, ...) and (out channels, channels / groups, ...), with channels "
            f"that divide into {groups} groups, but got {listed([x, w])}"
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ShapeError(f"conv needs a bias for each out channel, but got {listed([w, bias])}")
    if groups > 1:  # Kernels are built for one size of group, which a model never changes.
        for length in filter(is_known, w.shape[:2]):
            operator.index(length)
    windows, dtype = _windows("conv", x, w.shape[2:], stride, padding, dilation), inexact(result_type(x, w))
    y = _convolved(converted(x, dtype), converted(w, dtype), windows, groups)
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
        return _pooled(x, accy.max, windows, dtypes.limits(x.dtype)[0])

    def pool(x: Array) -> Array:
        return composite("max_pool", definition, x, windows=windows)

    overlapping = any(v.reach >= v.stride for v in windows) and x.dtype in dtypes.FLOATS
    if not overlapping or math.prod(v.size for v in windows) > _MOST_SLICES:
        return pool(x)
    ruled = accy.custom_vjp(pool)
    ruled.defvjp(lambda x: (y := ruled(x), (x, y)), functools.partial(_to_largest, windows))
    return ruled(x)


@operation
def avg_pool(x: Array, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> Array:
    """The mean of each window, in which padding counts as zeros. `stride` defaults to the window's size."""
    windows = _windows("avg_pool", x, kernel_size, kernel_size if stride is None else stride, padding, 1)

    def definition(x: Array) -> Array:
        return _pooled(x, accy.mean, windows, 0)

    return float_op("avg_pool", definition, x, windows=windows)
