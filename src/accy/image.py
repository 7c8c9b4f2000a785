"""Resizing and blurring, on floats and uint8. Both are separable: they filter one axis at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import accy
from accy import Array
from accy.array.named import listed
from accy.array.operation import Axes, operation
from accy.array.promotion import many_axes
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError

GAUSSIAN_REACH = 4
"""In standard deviations, as in SciPy."""


def _separable(
    name: str, one_axis: Callable[[Array, Any], Array], x: Array, axes: Axes, values: Any, **attributes: Any
) -> Array:
    """Applies `one_axis(x, value)`, which filters the last axis, along each of `axes`."""
    if x.dtype not in dtypes.FLOATS | {dtypes.uint8}:
        raise DTypeError(f"{name} takes floats or uint8, but got {listed([x])}")
    axes = many_axes(x, axes)
    values = tuple(values) if isinstance(values, tuple | list) else (values,) * len(axes)
    if len(values) != len(axes):
        raise ShapeError(f"{name} needs one value, or one for each of the axes {axes}, but got {values}")

    def definition(x: Array) -> Array:
        y = x.astype(dtypes.promote(x.dtype, dtypes.float32))
        for axis, value in zip(axes, values, strict=True):
            y = accy.moveaxis(one_axis(accy.moveaxis(y, axis, -1), value), -1, axis)
        return (accy.round(y) if x.dtype == dtypes.uint8 else y).astype(x.dtype)

    return composite(name, definition, x, axes=axes, values=values, **attributes)


def _triangle_taps(old: int, new: int, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that make each new one and their weights, both of shape (taps, new)."""
    reach = max(old / new, 1) if antialias else 1
    centres = (np.arange(new) + 0.5) * (old / new) - 0.5
    pixels = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    weights = np.maximum(1 - abs(pixels - centres) / reach, 0) * ((pixels >= 0) & (pixels < old))
    return pixels.clip(0, old - 1), weights / weights.sum(axis=0)


@operation
def resize(x: Array, size: int | Sequence[int], *, axes: Axes = (-2, -1), antialias: bool = False) -> Array:
    """Bilinear resampling of `axes` to `size`, with pixel centres at halves and edges clamped.

    With `antialias`, shrinking widens the filter so that every pixel counts.
    """

    def one_axis(y: Array, length: int) -> Array:
        old, new = int(y.shape[-1]), operator.index(length)
        if min(old, new) < 1:
            raise ShapeError(f"resize needs positive lengths, but got {listed([x])} and the size {size}")
        if old == new:
            return y
        pixels, weights = _triangle_taps(old, new, antialias)
        return accy.sum(y.at[..., pixels].get(mode="clip") * weights.astype(y.dtype), axis=-2)

    return _separable("resize", one_axis, x, axes, size, antialias=antialias)


@operation
def gaussian_blur(x: Array, sigma: float | Sequence[float], *, axes: Axes = (-2, -1)) -> Array:
    """A Gaussian filter of standard deviation `sigma` pixels along `axes`, with edges clamped."""

    def one_axis(y: Array, deviation: float) -> Array:
        if isinstance(deviation, Array) or not 0 <= deviation < math.inf:
            raise ValueError(f"gaussian_blur's sigma must be a Python number of at least 0, but got {sigma}")
        radius = int(GAUSSIAN_REACH * deviation + 0.5)
        if radius == 0:
            return y
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
        return accy.stencil(y, (weights / weights.sum()).astype(y.dtype), mode="edge")

    return _separable("gaussian_blur", one_axis, x, axes, sigma)
