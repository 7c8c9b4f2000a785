"""Functions known by their samples: interpolation, derivatives, integrals and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accy.array import named
from accy.array.core import Array, node_of, wrap
from accy.array.defining import materialized
from accy.array.functions import creation, manipulation, reductions, selection
from accy.array.functions.elementwise import clip, isnan, where
from accy.array.functions.manipulation import cut
from accy.array.lengths import Size
from accy.array.operation import Axes, Axis, operation
from accy.array.promotion import converted, inexact, many_axes, one_axis, result_type, widened
from accy.base import dtypes
from accy.base.errors import ShapeError
from accy.tensor import primitives as p

# From so many taps on, the results of a convolution that fill a GPU's vectors are summed apart from the rest.
_MANY_TAPS, _VECTOR = 128, 4


def _require_vectors(function: str, *arrays: Array) -> None:
    if any(x.ndim != 1 or x.size == 0 for x in arrays):
        raise ShapeError(f"{function} needs vectors that are not empty, but got {named.listed(arrays)}")


def _signed(places: Array) -> Array:
    """Coordinates whose differences neither wrap around nor, like those of times in float32, are lost."""
    return places if places.dtype in dtypes.FLOATS else converted(places, dtypes.int64)


@operation
def interp(x: Array, xp: Array, fp: Array, left: Array | None = None, right: Array | None = None) -> Array:
    """The broken line through the points `(xp, fp)`, at `x`. `xp` ascends; beyond it the line is level."""
    _require_vectors("interp", xp, fp)
    if xp.shape != fp.shape:
        raise ShapeError(f"interp needs a value for each point, but got {named.listed([xp, fp])}")
    dtype = inexact(result_type(x, xp, fp))
    fp = converted(fp, dtypes.widened(dtype))
    if result_type(x, xp) in dtypes.FLOATS:
        x, xp = converted(x, fp.dtype), converted(xp, fp.dtype)
    after = selection.searchsorted(xp, x, "right")
    (x0, y0), (x1, y1) = ((xp[at], fp[at]) for at in (clip(after - n, 0, xp.size - 1) for n in (1, 0)))
    level = x1 == x0
    line = y0 + (_signed(x) - _signed(x0)) * ((y1 - y0) / where(level, 1, _signed(x1) - _signed(x0)))
    level |= isnan(line) & ((x == x0) | (y0 == y1))  # A value that is not finite spoils no other.
    y = where(level & ~isnan(x), y0, line)
    y = y if left is None else where(x < xp[0], left, y)
    return converted(y if right is None else where(x > xp[-1], right, y), dtype)


@operation(names="own")
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    """The number of the bin that each element lies in, among edges that ascend or descend."""
    bins = named.with_names(bins, None)
    descends = (bins[:1] > bins[-1:]).any()
    found = selection.searchsorted(where(descends, bins[::-1], bins), x, "left" if right else "right")
    return where(descends, bins.size - found, found)


@operation
def polyval(coefficients: Array, x: Array, /) -> Array:
    """A polynomial at `x`. The highest power comes first."""
    total = creation.zeros_like(x, result_type(coefficients, x))
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _steps(places: Array, samples: Array, axis: int) -> Array:
    """The gaps between the coordinates of samples along `axis`."""
    places = manipulation.laid_along(places, samples, axis) if places.ndim == 1 else places
    return reductions.diff(_signed(places), axis=axis - samples.ndim)


@operation
def trapezoid(y: Array, x: Array | None = None, dx: Array | float = 1.0, axis: Axis = -1) -> Array:
    """The integral along `axis` by the trapezoid rule, of samples that are at `x` or else `dx` apart."""
    at = one_axis(y, axis)
    steps = dx if x is None else _steps(x, y, at)
    heights = cut(widened(y), at, 1, None) + cut(y, at, None, -1)
    return converted((heights * steps).sum(at) / 2, inexact(result_type(y, steps)))


def gradient(f: Any, *spacings: Any, axis: Axes = None) -> Any:
    """The slopes of samples along each axis: central differences inside, and one-sided ones at the ends.

    A spacing is a number or a vector of coordinates. For one axis the result is one array, and else a tuple.
    """
    return _gradient(f, spacings, axis)


@operation
def _gradient(f: Array, spacings: Sequence[Array], axis: Axes) -> Any:
    axes = many_axes(f, axis)
    if len(spacings) not in (0, 1, len(axes)) or any(f.shape[at] < 2 for at in axes):
        raise ShapeError(
            f"gradient needs two samples and one spacing along each of the axes {axes} of {f._form}"
        )
    spacings = spacings if len(spacings) == len(axes) else [*(spacings or [creation.ones(())])] * len(axes)
    found = [
        converted(_slopes(widened(f), h, at), inexact(f.dtype)) for h, at in zip(spacings, axes, strict=True)
    ]
    return found[0] if len(found) == 1 else tuple(found)


def _slopes(f: Array, spacing: Array, axis: int) -> Array:
    def part(x: Array, start: int | None, stop: int | None) -> Array:
        return cut(x, axis - f.ndim, start, stop)

    steps = _steps(spacing, f, axis) if spacing.ndim else spacing
    slopes = reductions.diff(f, axis=axis) / steps
    if spacing.ndim:
        before, after = part(steps, None, -1), part(steps, 1, None)
        inside = (part(slopes, None, -1) * after + part(slopes, 1, None) * before) / (before + after)
    else:
        inside = (part(f, 2, None) - part(f, None, -2)) / spacing / 2
    return manipulation.concat([part(slopes, None, 1), inside, part(slopes, -1, None)], axis)


@operation
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """The convolution of two vectors: in "full", the "same" length as the longer, or where it is "valid"."""
    _require_vectors("convolve", a, v)
    a, v = (v, a) if v.size > a.size else (a, v)
    widths = {"full": v.size - 1, "same": (v.size // 2, (v.size - 1) // 2), "valid": 0}
    if mode not in widths:
        raise ShapeError(f"the mode of a convolution is one of {tuple(widths)}, but got {mode!r}")
    padded, dtype = manipulation.pad(a, widths[mode]), result_type(a, v)

    def sums(first: Size, count: Size, taps: Array) -> Array:
        index = creation.positions((count, v.size), 0) + creation.positions((count, v.size), 1) + first
        windows = converted(wrap(p.gather(node_of(padded), node_of(index), axes=(0,))), dtypes.widened(dtype))
        return converted((windows * taps).sum(1), dtype)

    count = padded.size - v.size + 1
    if v.size < _MANY_TAPS:
        return sums(0, count, v[::-1])
    whole, taps = count // _VECTOR * _VECTOR, materialized(v[::-1])
    return manipulation.concat([sums(0, whole, taps), sums(whole, count % _VECTOR, taps)])


@operation
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    """The cross-correlation of two vectors, in the modes of `convolve`."""
    _require_vectors("correlate", a, v)
    return convolve(a[::-1], v, mode)[::-1] if v.size > a.size else convolve(a, v[::-1], mode)
