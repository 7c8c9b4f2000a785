"""Convolution on arrays of shape (batch, channels, ...), with PyTorch's meaning, and its windows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import accy
from accy import Array
from accy.array.context import current
from accy.array.core import node_of, wrap
from accy.array.defining import materialized
from accy.array.lengths import extent_of, is_known
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import converted, inexact, result_type, widened
from accy.array.tracing import composite
from accy.base.errors import ShapeError
from accy.tensor import primitives as p
from accy.tensor.windows import Window, padded, unfolded

PerAxis: TypeAlias = int | Sequence[int]
"""One value for all the spatial axes, or one for each."""

# A picture's three channels are padded to four, so that a pixel is one aligned access.
_CHANNEL_UNIT = 4


def windows_of(
    name: str, x: Array, size: Any, stride: Any, padding: Any, dilation: Any
) -> tuple[Window, ...]:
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


def as_product(x: Array, w: Array, windows: tuple[Window, ...], groups: int) -> Array:
    """Convolution's definition. With the channels last, windows are long runs in memory at any stride."""
    x, w = accy.moveaxis(x, 1, -1), accy.moveaxis(w, 1, -1)
    pointwise = all(window.size == 1 for window in windows)
    if groups == 1 and not pointwise and isinstance(channels := w.shape[-1], int):
        x, w = (accy.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, -channels % _CHANNEL_UNIT)]) for y in (x, w))
    images = padded(node_of(x), 1, windows, 0)
    if pointwise:  # What a stride skips need not be stored.
        patches = materialized(wrap(unfolded(images, 1, windows)))
    else:
        patches = wrap(unfolded(p.materialize(images), 1, windows))
    places, taps = patches.shape[: x.ndim - 1], math.prod(w.shape[1:-1])
    patches = patches.reshape(math.prod(places), taps, groups, w.shape[-1])
    if w.shape[-1] == 1 and groups != 1:
        w = materialized(accy.moveaxis(w.reshape(groups, w.shape[0] // groups, taps), -1, 0))
        y = accy.sum(widened(patches) * widened(w), axis=1).astype(x.dtype)
    else:
        w = w.reshape(groups, w.shape[0] // groups, taps, w.shape[-1])
        w = w if pointwise else accy.moveaxis(materialized(accy.moveaxis(w, 1, -1)), -1, 1)
        y = accy.einsum("ptgc,gotc->pgo", patches, w)
    return accy.moveaxis(materialized(y.reshape(*places, groups * y.shape[-1])), -1, 1)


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
        turned = materialized(accy.moveaxis(turned, 1, 2)).reshape(x.shape[1], filters, *taps)
        return _convolved(change, turned, tuple(v.mirrored() for v in windows), groups), of_filters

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
    windows, dtype = windows_of("conv", x, w.shape[2:], stride, padding, dilation), inexact(result_type(x, w))
    y = _convolved(converted(x, dtype), converted(w, dtype), windows, groups)
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * len(windows))
