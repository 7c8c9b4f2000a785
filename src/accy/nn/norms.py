"""Normalisation layers. The variance is the population's, and `eps` goes inside the root."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import accy
from accy import Array
from accy.array.defining import float_op
from accy.array.named import listed
from accy.array.operation import Axes, operation
from accy.array.promotion import common_shape, many_axes, widened
from accy.base.errors import ShapeError


def _standardized(x: Array, axes: tuple[int, ...], eps: float, centre: bool) -> Array:
    mean = functools.partial(accy.mean, axis=axes, keepdims=True)

    def parts(x: Array) -> tuple[Array, Array]:
        x = x - mean(x) if centre else x
        scale = accy.rsqrt(mean(x * x) + eps)
        return x * scale, scale

    standardized = accy.custom_jvp(lambda x: parts(x)[0])

    @standardized.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        # Neither mean waits for the other, so the backward pass takes both in one sweep.
        (y, scale), (change,) = parts(*primals), tangents
        return y, scale * ((change - mean(change) if centre else change) - y * mean(y * change))

    return standardized(x)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _along(name: str, x: Array, axes: tuple[int, ...], factor: Array | None) -> Array | None:
    """A weight or bias that has only `axes`, or else broadcasts, with as many axes as `x`."""
    if factor is None:
        return None
    given = factor
    if factor.ndim == len(axes):
        lengths = dict(zip(sorted(axes), factor.shape, strict=True))
        factor = factor.reshape([lengths.get(axis, 1) for axis in range(x.ndim)])
    if common_shape([x.shape, factor.shape]) != x.shape:
        raise ShapeError(
            f"{name} needs a value for each place on the axes {axes}, but got {listed([x, given])}"
        )
    return factor


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float, axis: Axes) -> Array:
    axes = many_axes(x, axis)

    def definition(x: Array, weight: Array | None, bias: Array | None) -> Array:
        return _affine(_standardized(x, axes, eps, centre=name == "layer_norm"), weight, bias)

    weight, bias = (_along(name, x, axes, factor) for factor in (weight, bias))
    return float_op(name, definition, x, weight, bias, axes=axes, eps=eps, biased=bias is not None)


@operation
def rms_norm(x: Array, weight: Array | None = None, *, eps: float = 1e-6, axis: Axes = -1) -> Array:
    """x / √(mean(x²) + eps) × weight, along `axis`."""
    return _norm("rms_norm", x, weight, None, eps, axis)


@operation
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5, axis: Axes = -1
) -> Array:
    """(x - mean(x)) / √(var(x) + eps) × weight + bias, along `axis`."""
    return _norm("layer_norm", x, weight, bias, eps, axis)


@operation
def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    statistics: Sequence[Array] | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, tuple[Array, Array]]:
    """Normalises each channel of `x`, of shape (batch, channels, ...). Gives `(y, statistics)`.

    `statistics` is the running `(mean, variance)`. In `training` the batch's own are used instead, and the
    running ones move towards them by `momentum`. With no `statistics`, the batch's are used and returned.
    """
    if x.ndim < 2:
        raise ShapeError(f"batch_norm needs the shape (batch, channels, ...), but got {listed([x])}")
    per_channel = functools.partial(_along, "batch_norm", x, (1,))
    weight, bias = per_channel(weight), per_channel(bias)
    if statistics is not None and not training:
        mean, variance = statistics
        y = (widened(x) - per_channel(mean)) * per_channel(accy.rsqrt(widened(variance) + eps))
        return _affine(y, weight, bias).astype(accy.result_type(x, 1.0)), (mean, variance)

    if x.size == x.shape[1]:
        raise ShapeError(f"batch_norm needs more than one value in each channel, but got {listed([x])}")
    others, wide = (0, *range(2, x.ndim)), accy.stop_gradient(widened(x))
    mean, variance = accy.mean(wide, axis=others), accy.var(wide, axis=others, correction=1)
    if statistics is not None:
        mean, variance = (
            (old + momentum * (new - old)).astype(old.dtype)
            for old, new in zip(statistics, (mean, variance), strict=True)
        )
    y = _affine(layer_norm(widened(x), eps=eps, axis=others), weight, bias)
    return y.astype(accy.result_type(x, 1.0)), (mean, variance)
