"""Resizing and blurring, on floats and uint8. Both are separable: they filter one axis at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import accy
from accy import Array
from accy.array.named import listed
from accy.array.operation import Axes, operation
from accy.array.promotion import many_axes
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError
from accy.library.image import filters
from accy.library.image.filters import Filter

Steps = list[tuple[int, Any]]
"""Axes in ascending order, each with its new length or its standard deviation."""


def _steps(name: str, x: Array, axes: Axes, values: Any) -> Steps:
    if x.dtype not in dtypes.FLOATS | {dtypes.uint8}:
        raise DTypeError(f"{name} takes floats or uint8, but got {listed([x])}")
    axes = many_axes(x, axes)
    values = tuple(values) if isinstance(values, tuple | list) else (values,) * len(axes)
    if len(values) != len(axes):
        raise ShapeError(f"{name} needs one value, or one for each of the axes {axes}, but got {values}")
    return sorted(zip(axes, values, strict=True))


def _separable(name: str, x: Array, steps: Steps, antialias: bool = False, transposed: bool = False) -> Array:
    """Kernels serve one axis or two neighbours, so the definition for more is made of those."""
    if not steps or any(length == 0 for length in x.shape if name == "gaussian_blur"):
        return x
    axes, values = zip(*steps, strict=True)

    def definition(x: Array) -> Array:
        y = x.astype(dtypes.promote(x.dtype, dtypes.float32))
        if len(steps) > 1:
            for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
                y = _separable(name, y, half, antialias, transposed)
        else:
            length = int(y.shape[axes[0]]) if name == "resize" or transposed else y.shape[axes[0]]
            filter_ = filters.for_axis(name, length, values[0], antialias, transposed)
            y = accy.moveaxis(_filtered(accy.moveaxis(y, axes[0], -1), filter_), -1, axes[0])
        return (accy.round(y) if x.dtype == dtypes.uint8 else y).astype(x.dtype)

    def op(x: Array) -> Array:
        attributes = {"axes": axes, "values": values, "antialias": antialias, "transposed": transposed}
        return composite(name, definition, x, **attributes)

    def backward(_: None, cotangent: Array) -> tuple[Array]:
        back = [(axis, int(x.shape[axis])) for axis in axes] if name == "resize" else steps
        return (_separable(name, cotangent, back, antialias, not transposed),)

    if name == "gaussian_blur" and len(steps) == 1:
        return op(x)  # It is a stencil, whose gradient needs no table as long as the axis.
    differentiable = accy.custom_vjp(op)
    differentiable.defvjp(lambda x: (differentiable(x), None), backward)
    return differentiable(x)


def _filtered(x: Array, filter_: Filter) -> Array:
    weights = filter_.weights.astype(x.dtype)
    if filter_.slides:
        return x if filter_.is_identity else accy.stencil(x, weights, mode="edge")
    return accy.sum(x.at[..., filter_.pixels].get(mode="clip") * weights, axis=-2)


@operation
def resize(x: Array, size: int | Sequence[int], *, axes: Axes = (-2, -1), antialias: bool = False) -> Array:
    """Bilinear resampling of `axes` to `size`, with pixel centres at halves and edges clamped.

    With `antialias`, shrinking widens the filter so that every pixel counts.
    """
    steps = [(axis, operator.index(length)) for axis, length in _steps("resize", x, axes, size)]
    if any(min(int(x.shape[axis]), length) < 1 for axis, length in steps):
        raise ShapeError(f"resize needs positive lengths, but got {listed([x])} and the size {size}")
    return _separable("resize", x, steps, bool(antialias))


@operation
def gaussian_blur(x: Array, sigma: float | Sequence[float], *, axes: Axes = (-2, -1)) -> Array:
    """A Gaussian filter of standard deviation `sigma` pixels along `axes`, with edges clamped."""
    steps = _steps("gaussian_blur", x, axes, sigma)
    if any(isinstance(deviation, Array) or not 0 <= deviation < math.inf for _, deviation in steps):
        raise ValueError(f"gaussian_blur's sigma must be a Python number of at least 0, but got {sigma}")
    return _separable("gaussian_blur", x, [(axis, float(deviation)) for axis, deviation in steps])
