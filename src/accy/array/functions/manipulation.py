"""Rearranging elements: shapes, the order of axes, joining, splitting, repeating and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.array import lengths, named
from accy.array.context import is_tracing
from accy.array.core import Array, node_of, wrap
from accy.array.lengths import Length, Size, extent_of, extents_of
from accy.array.operation import Axes, Axis, Sizes, operation
from accy.array.promotion import (
    as_shape,
    broadcast_shape,
    common_shape,
    many_axes,
    one_axis,
    result_type,
    stretched,
)
from accy.base.errors import ShapeError
from accy.tensor import build
from accy.tensor import primitives as p

positional = operation(names="refused")


def _viewed(x: Array, shape: Sequence[Size]) -> Array:
    return wrap(build.reshape(node_of(x), extents_of(shape)))


@operation
def reshape(x: Array, /, shape: Sizes, *, copy: bool | None = None) -> Array:
    """The elements of `x`, in row-major order, in another shape. One length may be -1: whatever fits."""
    sizes = as_shape(shape)
    unknown = [axis for axis, n in enumerate(sizes) if isinstance(n, int) and n == -1]
    rest = math.prod(n for axis, n in enumerate(sizes) if axis not in unknown)
    if len(unknown) == 1 and (not lengths.is_known(rest) or rest > 0):
        sizes = build.replaced(sizes, unknown[0], x.size // rest)
    if any(lengths.is_known(n) and n < 0 for n in sizes) or math.prod(sizes) != x.size:
        raise ShapeError(f"cannot reshape {x._form}, which has {x.size} elements, to {as_shape(shape)}")
    return _viewed(x, sizes)


def ravel(x: Any, /) -> Array:
    """The elements of `x` in one row."""
    return reshape(x, -1)


@positional
def expand_dims(x: Array, /, axis: Axes = 0) -> Array:
    """`x` with new axes of length 1, which have the positions `axis` in the result."""
    extra = len(axis) if isinstance(axis, tuple | list) else 1
    new, old = many_axes(x, axis, extra), iter(x.shape)
    return _viewed(x, [1 if position in new else next(old) for position in range(x.ndim + extra)])


@operation
def squeeze(x: Array, /, axis: Axes = None) -> Array:
    """`x` without the given axes, which have length 1; by default without every such axis."""
    axes = [a for a in range(x.ndim) if x.shape[a] == 1] if axis is None else many_axes(x, axis)
    if any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze needs axes of length 1, but got the axes {axis} of {x._form}")
    return _viewed(x, [n for a, n in enumerate(x.shape) if a not in axes])


def _positions(x: Array, axes: Any) -> tuple[int, ...]:
    if x.names:
        axes = [named.position(x, name) for name in (axes if isinstance(axes, tuple | list) else [axes])]
    return many_axes(x, axes)


def two_axes(x: Array, axes: Axes) -> tuple[int, ...]:
    """The positions of the two axes of a plane."""
    if len(found := many_axes(x, axes)) != 2:
        raise ShapeError(f"expected two axes of {x._form}, but got {axes}")
    return found


def _permuted(x: Array, order: Sequence[int]) -> Array:
    result = wrap(build.transpose(node_of(x), order))
    return named.with_names(result, x.names and [x.names[axis] for axis in order])


@operation(names="own")
def permute_dims(x: Array, /, axes: Axes = None) -> Array:
    """`x` with its axes in the order `axes`; by default, reversed."""
    order = range(x.ndim)[::-1] if axes is None else _positions(x, axes)
    if len(order) != x.ndim:
        raise ShapeError(f"a permutation needs every axis of {x._form}, but got {axes}")
    return _permuted(x, order)


@operation(names="own")
def swapaxes(x: Array, /, axis1: Axis, axis2: Axis) -> Array:
    """`x` with two axes exchanged."""
    a, b = _positions(x, axis1) + _positions(x, axis2)
    return _permuted(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: Any, /) -> Array:
    """`x` with its last two axes exchanged."""
    return swapaxes(x, -2, -1)


@positional
def moveaxis(x: Array, /, source: Axes, destination: Axes) -> Array:
    """`x` with the axes `source` at the positions `destination`, and the others in their order."""
    sources, destinations = many_axes(x, source), many_axes(x, destination)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis needs a destination for each source, but got {source} and {destination}")
    moves, others = dict(zip(destinations, sources, strict=True)), iter(p.other_axes(x.ndim, sources))
    return _permuted(x, [moves[axis] if axis in moves else next(others) for axis in range(x.ndim)])


@operation(names="own")
def broadcast_to(x: Array, /, shape: Sizes) -> Array:
    """`x` repeated to fill `shape`. A named array takes a dict of lengths."""
    if isinstance(shape, dict):
        full = named.with_names(wrap(build.full(extents_of(shape.values()), 0, x.dtype)), tuple(shape))
        named.lengths_by_name([full, x])
        return named.with_names(broadcast_to(named.arranged(x, tuple(shape)), full.shape), full.names)
    if x.names:
        raise named.refusal("broadcast_to", [x])
    return wrap(stretched(x, as_shape(shape)))


def broadcast_arrays(*arrays: Any) -> list[Array]:
    """The arrays, each repeated to fill the shape that they have in common."""
    return _broadcast_together(arrays)


@operation(names="aligned")
def _broadcast_together(arrays: Sequence[Array]) -> list[Array]:
    return [broadcast_to(x, broadcast_shape("broadcast_arrays", *arrays)) for x in arrays]


def broadcast_shapes(*shapes: Sizes) -> tuple[Size, ...]:
    """The shape that arrays of these shapes broadcast to."""
    shape = common_shape([as_shape(shape) for shape in shapes])
    if shape is None:
        raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast to one")
    return shape


@operation
def flip(x: Array, /, axis: Axes = None) -> Array:
    """`x` in reverse order along the given axes; by default along all."""
    return wrap(p.reverse(node_of(x), axes=tuple(sorted(many_axes(x, axis)))))


# Joining and splitting


@operation(names="own")
def concat(arrays: Sequence[Array], /, axis: Axis = 0) -> Array:
    """The arrays end to end along `axis`. With `axis=None` they are flattened first."""
    if not arrays:
        raise ShapeError("concat needs at least one array")
    if names := next((x.names for x in arrays if x.names), None):
        at = named.position(arrays[0], axis)
        return named.with_names(concat(named.in_one_order(arrays), at), names)
    if axis is None:
        return concat([ravel(x) for x in arrays])
    first, at = arrays[0], one_axis(arrays[0], axis)
    for x in arrays:
        if x.ndim != first.ndim or any(x.shape[a] != first.shape[a] for a in p.other_axes(x.ndim, [at])):
            raise ShapeError(
                f"concat needs shapes that differ only on axis {at}, but got {named.listed([first, x])}"
            )
    dtype = result_type(*arrays)
    nodes = [node_of(x, dtype) for x in arrays]
    return wrap(p.concatenate(*nodes, axis=at) if len(nodes) > 1 else nodes[0])


@operation(names="own")
def stack(arrays: Sequence[Array], /, axis: Axis = 0) -> Array:
    """The arrays, which have one shape, along a new axis. If that is a name, it comes first."""
    if not arrays:
        raise ShapeError("stack needs at least one array")
    if isinstance(axis, str):
        return named.with_names(stack(named.in_one_order(arrays)), (axis, *(arrays[0].names or ())))
    for x in arrays:
        if x.names:
            raise ShapeError(f"{x._form} has named axes, so the new axis needs a name and not {axis!r}")
        if x.shape != arrays[0].shape:
            raise ShapeError(f"stack needs arrays of one shape, but got {named.listed([arrays[0], x])}")
    dtype = result_type(*arrays)
    return concat([expand_dims(wrap(node_of(x, dtype)), axis) for x in arrays], axis)


@operation
def vstack(arrays: Sequence[Array], /) -> Array:
    """The arrays one above the other. A vector counts as a row."""
    return concat([_viewed(x, (1,) * (2 - x.ndim) + x.shape) for x in arrays])


@operation
def hstack(arrays: Sequence[Array], /) -> Array:
    """The arrays side by side: along the second axis, or for vectors along the only one."""
    return concat(arrays, 1 if any(x.ndim > 1 for x in arrays) else None)


def window(x: Array, axis: int, start: Size, length: Size) -> Array:
    """`length` elements from `start` on along `axis`. Call it while tracing."""
    return wrap(build.slice_axis(node_of(x), axis, extent_of(start), extent_of(length)))


def cut(x: Array, axis: int, start: Size | None, stop: Size | None) -> Array:
    """The slice `start:stop` along `axis`."""
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


def laid_along(vector: Array, x: Array, axis: int) -> Array:
    """`vector` in a shape that broadcasts along that axis of `x`."""
    return vector[(..., *[None] * (x.ndim - 1 - axis))]


@operation
def split(x: Array, /, indices_or_sections: Any, axis: Axis = 0) -> list[Array]:
    """`x` cut along `axis` into that many equal parts, or at the given positions."""
    at = one_axis(x, axis)
    if isinstance(indices_or_sections, Sequence | np.ndarray):
        return [cut(x, at, *ends) for ends in itertools.pairwise([None, *indices_or_sections, None])]
    (count,) = map(int, as_shape(indices_or_sections))
    if count <= 0 or x.shape[at] % count:
        raise ShapeError(f"axis {axis} of {x._form} does not split into {count} equal parts")
    length = x.shape[at] // count
    return [window(x, at, part * length, length) for part in range(count)]


@operation
def unstack(x: Array, /, *, axis: Axis = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    at = one_axis(x, axis)
    return tuple(squeeze(window(x, at, position, 1), at) for position in range(x.shape[at]))


# Repeating and shifting


def along(x: Array, axis: int, index: Array) -> Array:
    """The slices of `x` at a vector of positions that are known to be in range. Call it while tracing."""
    return wrap(build.move_axis(p.gather(node_of(x), node_of(index), axes=(axis,)), 0, axis))


def count_to(length: Size) -> Array:
    """0, 1, ... `length - 1`. Call it while tracing."""
    return wrap(p.iota(shape=(extent_of(length),), axis=0))


@operation
def roll(x: Array, /, shift: Sizes, axis: Axis | None = None) -> Array:
    """`x` moved `shift` places along each axis, wrapping around. With no axis it is rolled as one row."""
    if axis is None:
        return _viewed(roll(ravel(x), shift, 0), x.shape)
    shifts = list(shift) if isinstance(shift, tuple | list) else [shift]
    axes = list(axis) if isinstance(axis, tuple | list) else [axis]
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise ShapeError(f"roll needs a shift for each axis, but got {shift} and {axis}")
    for by, at in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        at = one_axis(x, at)
        length = x.shape[at]
        if isinstance(by, Array):
            first = (-by.astype(int) % length).clip(0, length)  # The bounds let a run be read as one.
            x = along(concat([x, x], at), at, first + count_to(length))
        elif not isinstance(length, int) or length:
            tail = lengths.size_of(extent_of(by) % extent_of(length))
            x = concat([window(x, at, length - tail, tail), window(x, at, 0, length - tail)], at)
    return x


@operation
def tile(x: Array, /, reps: Sizes) -> Array:
    """`x` repeated whole along each axis."""
    counts = as_shape(reps)
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spread = _viewed(x, [n for _, length in pairs for n in (1, length)])
    return _viewed(broadcast_to(spread, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def repeat(
    x: Any, repeats: Any, /, axis: Axis | None = None, *, total_repeat_length: Size | None = None
) -> Array:
    """Each element of `x` repeated along `axis`, by one count or by a count for each.

    Inside `jit`, counts that are traced need `total_repeat_length`, the length of the result.
    """
    if isinstance(repeats, int | np.integer | Length):
        return _repeat_evenly(x, repeats, axis)
    if total_repeat_length is None:
        counts: Any = repeats if isinstance(repeats, Array) and not is_tracing() else np.asarray(repeats)
        if counts.size == 1 and counts.dtype.kind in "iu":
            return _repeat_evenly(x, counts.item(), axis)
        if counts.size and counts.min() < 0:
            raise ShapeError(f"repeat needs counts that are not negative, but got {counts.min()}")
        total_repeat_length = int(counts.sum())
    if isinstance(repeats, Array) and repeats.ndim == 1:
        repeats = named.with_names(repeats, getattr(x, "names", None) and [axis])
    return _repeat_each(x, repeats, total_repeat_length, axis)


@operation
def _repeat_evenly(x: Array, count: Size, axis: Axis | None) -> Array:
    x, at = (ravel(x), 0) if axis is None else (x, one_axis(x, axis))
    spread = broadcast_to(expand_dims(x, at + 1), (*x.shape[: at + 1], count, *x.shape[at + 1 :]))
    return _viewed(spread, build.replaced(x.shape, at, x.shape[at] * count))


@operation
def _repeat_each(x: Array, counts: Array, total: Size, axis: Axis | None) -> Array:
    x, at = (ravel(x), 0) if axis is None else (x, one_axis(x, axis))
    if counts.size != x.shape[at] or counts.dtype.kind not in "iu":
        raise ShapeError(
            f"repeat needs an integer count for each element, but got {named.listed([x, counts])}"
        )
    return along(x, at, runs(ravel(counts).astype(int).cumsum(), total))


def runs(ends: Array, total: Size) -> Array:
    """For each position below `total`, how many of the ascending `ends` are at or before it."""
    marks = build.full((extent_of(total),), 0, np.dtype(np.int64))
    ones = build.full(ends._form.shape, 1, marks.dtype)
    marks = p.scatter(marks, ones, node_of(ends, marks.dtype), axes=(0,), combine="add", unique=False)
    return wrap(p.cumulative(marks, combine="add", axis=0))


# Padding

_PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")


@operation(names="own")
def pad(x: Array, pad_width: Sizes, mode: str = "constant", constant_values: Array | int = 0) -> Array:
    """`x` with `(before, after)` elements added on each axis. A dict gives the widths of some axes.

    The modes are NumPy's "constant", "edge", "wrap", "reflect" and "symmetric".
    """
    if mode not in _PAD_MODES:
        raise ShapeError(f"the mode of pad is one of {_PAD_MODES}, but got {mode!r}")
    widths = _widths(x, pad_width)
    result = named.with_names(x, None)
    if mode == "constant":
        start = extents_of(before for before, _ in widths)
        shape = extents_of(n + before + after for n, (before, after) in zip(x.shape, widths, strict=True))
        value = node_of(constant_values, x.dtype)
        result = wrap(p.pad(node_of(x), value, start=start, shape=shape, step=(1,) * x.ndim))
    else:
        for axis, (before, after) in enumerate(widths):
            result = _extended(result, axis, before, after, mode) if before or after else result
    return named.with_names(result, x.names)


def _widths(x: Array, given: Sizes) -> list[tuple[Size, Size]]:
    def pair(width: Sizes) -> Any:
        return as_shape(width) * (2 // max(len(as_shape(width)), 1) or 1)

    if isinstance(given, dict):
        chosen = dict(zip(_positions(x, list(given)), given.values(), strict=True))
        widths = [pair(chosen.get(axis, 0)) for axis in range(x.ndim)]
    elif isinstance(given, tuple | list) and any(isinstance(item, tuple | list) for item in given):
        if x.names:
            raise named.refusal("pad with a list of widths", [x])
        widths = [pair(item) for item in given] * (x.ndim if len(given) == 1 else 1)
    else:
        widths = [pair(given)] * x.ndim
    if len(widths) != x.ndim or any(len(w) != 2 or w[0] < 0 or w[1] < 0 for w in widths):
        raise ShapeError(f"pad needs two widths of at least 0 for each axis of {x._form}, but got {given}")
    return widths


def _extended(x: Array, axis: int, before: Size, after: Size, mode: str) -> Array:
    n = x.shape[axis]
    if n == 0:
        raise ShapeError(f"pad cannot extend the empty axis {axis} of {x._form} in the mode {mode!r}")
    skip = int(mode == "reflect" and n > 1)
    while before or after:  # Widths beyond the length take several rounds.
        length = x.shape[axis]
        if mode == "edge":
            steps = before, after
            parts = [
                _repeat_evenly(window(x, axis, at, 1), w, axis) for at, w in ((0, before), (n - 1, after))
            ]
        else:
            reach = (length - skip) // (n - skip) * (n - skip)
            steps = min(before, reach), min(after, reach)
            if mode == "wrap":
                parts = [
                    window(x, axis, reach - steps[0], steps[0]),
                    window(x, axis, length - reach, steps[1]),
                ]
            else:
                starts = skip, length - skip - steps[1]
                parts = [flip(window(x, axis, at, w), axis) for at, w in zip(starts, steps, strict=True)]
        x = concat([parts[0], x, parts[1]], axis)
        before, after = before - steps[0], after - steps[1]
    return x


# Named axes


def name_axes(x: Array, *names: str) -> Array:
    """`x` with a name for each of its axes, in order."""
    if x.names:
        raise ShapeError(f"{x._form} has names already; change them with rename")
    return named.with_names(x, names)


def unnamed(x: Array, *names: str) -> Array:
    """`x` as a positional array with its axes in the order of `names`."""
    return named.with_names(x if names == (x.names or ()) else permute_dims(x, names), None)


def axis_first(x: Array, vector: Array, function: Callable[[Array, Array], Array]) -> Array:
    """Calls a positional function on named `x` and a vector, with the vector's axis as the first of `x`."""
    names = list(named.lengths_by_name([vector, x]))
    if vector.ndim != 1 or len(names) != x.ndim:
        raise ShapeError(
            f"expected a vector along one axis of the other array, but got {named.listed([vector, x])}"
        )
    result = function(unnamed(x, *names), named.with_names(vector, None))
    return permute_dims(named.with_names(result, names), x.names)


def rename(x: Array, **new: str) -> Array:
    """`x` with some axes renamed: `x.rename(old="new")`."""
    _positions(x, list(new))
    return named.with_names(x, x.names and [new.get(name, name) for name in x.names])


def split_axis(x: Array, name: str, /, **sizes: Size) -> Array:
    """`x` with one axis split into several, major first: `x.split_axis("embed", head=8, size=-1)`."""
    at, names = named.position(x, name), x.names or ()
    parts = _axis_parts(x, at, tuple(sizes.values()))
    result = reshape(named.with_names(x, None), (*x.shape[:at], *parts, *x.shape[at + 1 :]))
    return named.with_names(result, (*names[:at], *sizes, *names[at + 1 :]))


def _axis_parts(x: Array, axis: int, sizes: tuple[Size, ...]) -> tuple[Size, ...]:
    rest = math.prod(n for n in sizes if not (isinstance(n, int) and n == -1))
    parts = tuple(x.shape[axis] // (rest or 1) if isinstance(n, int) and n == -1 else n for n in sizes)
    if math.prod(parts) != x.shape[axis]:
        raise ShapeError(f"axis {axis} of {x._form} does not split into the lengths {sizes}")
    return parts


def merge_axes(x: Array, /, **merged: Sequence[str]) -> Array:
    """`x` with several axes joined into one, major first: `x.merge_axes(embed=("head", "size"))`."""
    for name, parts in merged.items():
        if isinstance(parts, str) or not parts:
            raise ShapeError(f"merge_axes needs a tuple of names to make {name!r} of, but got {parts!r}")
        at = min(named.position(x, part) for part in parts)
        before, after = ([n for n in side if n not in parts] for side in (x.names[:at], x.names[at:]))  # type: ignore[index]
        x = unnamed(x, *before, *parts, *after)
        shape = (*x.shape[:at], math.prod(x.shape[at : at + len(parts)]), *x.shape[at + len(parts) :])
        x = named.with_names(reshape(x, shape), (*before, name, *after))
    return x
