"""Reading and updating parts of arrays: NumPy's basic and advanced indexing, with every index checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.array import lengths, named
from accy.array.context import is_tracing
from accy.array.core import Array, form_of, node_of, to_host, traced, wrap
from accy.array.functions import elementwise, manipulation, selection
from accy.array.functions.creation import asarray, ones_like, positions
from accy.array.functions.subscripts import (
    EVERYTHING,
    Range,
    Selection,
    by_position,
    in_range,
    out_of_range,
    resolve,
    wrapped,
)
from accy.array.lengths import Length, Size, extent_of, extents_of
from accy.array.operation import Axis, Index, Sizes, operation
from accy.array.promotion import as_shape, common_shape, converted, inexact, one_axis, result_type, stretched
from accy.base import dtypes
from accy.base.errors import DTypeError, IndexingError, ShapeError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

_PLAIN = frozenset({int, slice, type(None), type(...), Length})


def _window(x: Node, spans: dict[int, Range]) -> Node:
    whole = [spans.get(axis, Range(0, lengths.size_of(n), 1)) for axis, n in enumerate(x.shape)]
    start = extents_of(r.first if r.step > 0 else r.first + (r.count - 1) * r.step for r in whole)
    shape = extents_of(r.count for r in whole)
    if shape != x.shape:
        x = p.slice(x, start=start, shape=shape, step=tuple(abs(r.step) for r in whole))
    backwards = tuple(axis for axis, r in enumerate(whole) if r.step < 0)
    return p.reverse(x, axes=backwards) if backwards else x


def _block_order(found: Selection) -> list[int]:
    """The transposition that moves the block's axes from the front to their place among the ranges."""
    width = len(found.block)
    order = list(range(width, width + len(found.ranges)))
    order[found.block_position : found.block_position] = range(width)
    return order


@operation(names="own")
def _get(x: Array, index: Index, mode: str | None = None, fill_value: Array | None = None) -> Array:
    index, names = by_position(x, index)
    found = resolve(x, index, mode)
    node = _window(node_of(x), found.ranges | {axis: Range(at, 1, 1) for axis, at in found.points.items()})
    if found.indices:
        indices = [stretched(array, found.block) for array in found.indices.values()]
        node = p.gather(node, *indices, axes=tuple(found.indices))
        if found.inside is not None:
            inside = build.broadcast(
                stretched(found.inside, found.block), node.shape, range(len(found.block))
            )
            node = build.where(
                inside, node, node_of(_blank(x) if fill_value is None else fill_value, x.dtype)
            )
        counts = [r.count for r in found.ranges.values()]
        node = build.transpose(build.reshape(node, extents_of([*found.block, *counts])), _block_order(found))
    return named.with_names(wrap(build.reshape(node, extents_of(found.shape))), names)


def _blank(x: Array) -> Any:
    return math.nan if x.dtype in dtypes.FLOATS else dtypes.limits(x.dtype)[x.dtype not in dtypes.SIGNED]


def _as_update(x: Array, values: Array, combine: str | None = None) -> Array:
    if x.dtype not in dtypes.FLOATS and values.dtype in dtypes.FLOATS and (combine or not values._form.weak):
        raise DTypeError(f"cannot write {values._form} into {x._form}; convert it with astype first")
    return converted(values, x.dtype)


@operation(names="own")
def _update(
    x: Array, index: Index, values: Array, combine: str | None, mode: str | None, unique: bool
) -> Array:
    index, names = by_position(x, index)
    found = resolve(x, index, mode)
    if names or values.names:
        target = wrap(build.full(extents_of(found.shape), 0, x.dtype))
        named.lengths_by_name([named.with_names(target, names), values])
        values = named.arranged(values, names or ())
    values = _as_update(x, values, combine)
    while values.ndim > len(found.shape) and values.shape[0] == 1:
        values = values[0]
    order = _block_order(found)
    shape = [*found.block, *(r.count for r in found.ranges.values())]
    updates = build.reshape(stretched(values, found.shape), extents_of(shape[axis] for axis in order))

    # A slice of part of an axis is one more index array, along an axis of its own.
    width, sliced = len(found.block), list(found.ranges)
    partial = [axis for axis in sliced if not found.ranges[axis].covers(x.shape[axis])]
    wanted = [
        *range(width),
        *(width + sliced.index(a) for a in partial + [a for a in sliced if a not in partial]),
    ]
    updates = build.transpose(updates, [order.index(axis) for axis in wanted])
    grid = updates.shape[: width + len(partial)]
    indices = {axis: build.full(grid, extent_of(at), dtypes.int64) for axis, at in found.points.items()}
    for axis, array in found.indices.items():
        indices[axis] = build.broadcast(stretched(array, found.block), grid, range(width))
    for position, axis in enumerate(partial, width):
        first, _, step = found.ranges[axis]
        indices[axis] = p.iota(shape=grid, axis=position) * step + extent_of(first)
    if not indices:
        return named.with_names(
            wrap(elementwise.compute(combine, x, wrap(updates)) if combine else updates), x.names
        )
    axes = tuple(sorted(indices))
    combine = combine and elementwise.combiner(combine, x.dtype)
    unique = unique or all(isinstance(n, int) and n == 1 for n in found.block)
    result = p.scatter(
        node_of(x), updates, *(indices[axis] for axis in axes), axes=axes, combine=combine, unique=unique
    )
    return named.with_names(wrap(result), x.names)


# From what Python passes to an index of ints, slices and integer arrays


def _item(item: Any) -> Any:
    if type(item) in _PLAIN or isinstance(item, Array):
        return item
    if isinstance(item, list | tuple) and any(isinstance(x, Array | Length) for x in item):
        return asarray(item)
    if isinstance(item, str | float):
        raise IndexingError(f"an index is an integer, a slice, None, ... or an array, but got {item!r}")
    values = to_host(item)
    return values.astype(dtypes.int64) if isinstance(item, list | tuple) and not values.size else values


def _is_mask(item: Any) -> bool:
    return type(item) not in _PLAIN and item.dtype.kind == "b"


def _is_one_mask(index: Any) -> bool:
    return type(index) is tuple and len(index) == 1 and _is_mask(index[0])


def _items(index: Any) -> Any:
    if type(index) in _PLAIN or type(index) is Array:
        return (index,)
    if type(index) is dict:
        return {name: _item(item) for name, item in index.items()}
    return tuple(map(_item, index)) if type(index) is tuple else (_item(index),)


def _without_masks(x: Array, index: Any) -> tuple[Array, Any]:
    """Turns each mask into the positions where it holds. A 0-d mask indexes a new axis of `x`."""
    if type(index) is dict or not any(map(_is_mask, index)):
        return x, index
    widths = [item.ndim if _is_mask(item) else int(item is not None and item is not ...) for item in index]
    spare = x.ndim - sum(widths)
    items: list[Any] = []
    axis = 0
    for item, width in zip(index, widths, strict=True):
        if _is_mask(item):
            if not width:
                x, item, width = manipulation.expand_dims(x, axis), item[None], 1
            _require_mask_fits(x, item, axis)
            on_host = isinstance(item, np.ndarray) or (is_tracing() and item._form.place != "traced")
            items += np.nonzero(np.asarray(item)) if on_host else selection.nonzero(item)
        else:
            items.append(item)
        axis += spare if item is ... else width
    return x, tuple(items)


def _require_mask_fits(x: Array, mask: Any, axis: int) -> None:
    covered = x.shape[axis : axis + mask.ndim]
    if len(covered) != mask.ndim or any(a != b and a != 0 for a, b in zip(mask.shape, covered, strict=True)):
        raise IndexingError(f"the mask {form_of(mask)} does not fit {x._form} from axis {axis} on")


def getitem(x: Array, index: Any) -> Array:
    """`x[index]`."""
    if type(index) in _PLAIN or (type(index) is Array and not _is_mask(index)):
        return _get(x, (index,))
    index = _items(index)
    if _is_one_mask(index) and isinstance(mask := index[0], Array):
        _require_mask_fits(x, mask, 0)
        if mask.size and not (is_tracing() and mask._form.place != "traced"):
            return selection.compact(x, mask, size=selection.true_count(mask, "x[mask]"))[0]
    return _get(*_without_masks(x, index))


class At:
    """`x.at[index]`: reads that part of `x`, or gives a copy of `x` with that part changed.

    An index that is out of range raises, unless `mode` is "clip" or "wrap", or "fill" or "drop": those two
    read `fill_value` and write nothing. Where an index repeats, `set` keeps the last value and the others
    combine them all; `unique_indices` promises that none does. `indices_are_sorted` changes nothing.
    """

    __slots__ = ("_array", "_index")

    def __init__(self, array: Array, index: Any = ()) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> At:
        return At(self._array, _items(index))

    def get(
        self,
        *,
        mode: str | None = None,
        fill_value: Any = None,
        unique_indices: bool = False,
        indices_are_sorted: bool = False,
    ) -> Array:
        return _get(*_without_masks(self._array, self._index), mode, fill_value)

    def _write(
        self,
        combine: str | None,
        values: Any,
        mode: str | None = None,
        unique_indices: bool = False,
        indices_are_sorted: bool = False,
    ) -> Array:
        x, index = self._array, self._index
        if _is_one_mask(index) and np.ndim(values) <= x.ndim - index[0].ndim:
            return _update_where(x, index[0], values, combine)
        spread, index = _without_masks(x, index)
        result = _update(spread, index, values, combine, mode, unique_indices)
        return result if spread is x else manipulation.reshape(result, x.shape)

    def set(self, values: Any, **options: Any) -> Array:
        return self._write(None, values, **options)

    def add(self, values: Any, **options: Any) -> Array:
        return self._write("add", values, **options)

    def subtract(self, values: Any, **options: Any) -> Array:
        return self._write("add", _negated(self._array, values), **options)

    def multiply(self, values: Any, **options: Any) -> Array:
        return self._write("multiply", values, **options)

    def divide(self, values: Any, **options: Any) -> Array:
        ones = ones_like(self._array, inexact(self._array.dtype))
        return self._array / At(ones, self._index).multiply(values, **options)

    def apply(self, function: Callable[[Array], Array], **options: Any) -> Array:
        """Applies an elementwise function to that part: once, even where an index repeats."""
        return self.set(function(self.get(**options)), **options)

    def min(self, values: Any, **options: Any) -> Array:
        return self._write("minimum", values, **options)

    def max(self, values: Any, **options: Any) -> Array:
        return self._write("maximum", values, **options)


@operation(names="own")
def _negated(x: Array, values: Array) -> Array:
    return -values.astype(result_type(x, values))


@operation(names="own")
def _update_where(x: Array, mask: Array, values: Array, combine: str | None) -> Array:
    """An update through a mask that needs no positions, and so works on a traced mask too."""
    if not (x.names or mask.names):
        _require_mask_fits(x, mask, 0)
        if mask.shape != x.shape[: mask.ndim]:  # As in NumPy, an empty mask fits any axis.
            return x
        mask = mask[(..., *[None] * (x.ndim - mask.ndim))]
    values = named.with_names(_as_update(x, values, combine), values.names)
    changed = getattr(elementwise, combine)(x, values) if combine else values
    result = elementwise.where(mask, changed, x)
    if result.size != x.size:
        raise ShapeError(f"cannot write into {x._form} with {named.listed([mask, values])}")
    return manipulation.permute_dims(result, x.names) if x.names else result


# Indexing along one axis, and windows at traced positions


@operation(names="own")
def take(x: Array, indices: Array, /, axis: Axis | None = None, *, mode: str | None = None) -> Array:
    """The slices of `x` at `indices` along `axis`. With no axis, `x` is taken as one row."""
    if isinstance(indices.size, int) and not indices.size:  # An empty list counts as floats.
        indices = indices.astype(dtypes.int64)
    if x.names:
        return _get(x, {axis: indices}, mode)
    x, at = (manipulation.ravel(x), 0) if axis is None else (x, one_axis(x, axis))
    return _get(x, (*[EVERYTHING] * at, indices), mode)


@operation(names="own")
def take_along_axis(x: Array, indices: Array, /, axis: Axis | None = -1) -> Array:
    """For each row of `x` along `axis`, its elements at the positions in the same row of `indices`."""
    if x.names or axis is None:
        return take(x, indices, axis)
    at = one_axis(x, axis)
    shape = x.ndim == indices.ndim and common_shape([build.replaced(x.shape, at, 1), indices.shape])
    if not shape:
        raise ShapeError(
            f"take_along_axis needs shapes that broadcast off axis {at}, but got {named.listed([x, indices])}"
        )
    x = manipulation.broadcast_to(x, build.replaced(shape, at, x.shape[at]))
    indices = in_range(wrapped(indices, x.shape[at]), x.shape[at], out_of_range(x, at))
    return selection.rows_at(x, manipulation.broadcast_to(indices, shape), at)


def _as_slices(x: Array, starts: Any, sizes: Sequence[Size]) -> tuple[slice, ...] | None:
    """A window that is known to lie within `x`, whose accesses need no clamping."""
    if not isinstance(starts, list | tuple) or not len(starts) == len(sizes) == x.ndim:
        return None
    sides = list(zip(starts, sizes, x.shape, strict=True))
    if all(
        isinstance(start, int | Length)
        and lengths.is_known(start, size, n)
        and 0 <= start <= start + size <= n
        for start, size, n in sides
    ):
        return tuple(slice(start, start + size) for start, size, _ in sides)
    return None


def _dynamic_window(x: Array, starts: Any, sizes: Sequence[Size]) -> tuple[tuple[int, ...], list[Node]]:
    """The axes on which a window is not the whole of `x`, and the index arrays for those."""
    starts = list(traced(starts) if isinstance(starts, np.ndarray) else starts)
    if not len(starts) == len(sizes) == x.ndim or any(n > m for n, m in zip(sizes, x.shape, strict=True)):
        raise ShapeError(
            f"a window of {x._form} needs a start and a length that fits on each axis, "
            f"but got {len(starts)} starts and the shape {tuple(sizes)}"
        )
    firsts = {}
    for axis, (start, size, length) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        if isinstance(start, int) and start == 0 and extent_of(size) == extent_of(length):
            continue
        start = traced(start)
        if start.ndim:
            raise ShapeError(f"the start of a window on each axis is a scalar, but got {start._form}")
        start = in_range(wrapped(start, length), length - size + 1, out_of_range(x, axis, "a window"))
        firsts[axis] = elementwise.clip(converted(start, dtypes.int64), 0, length - size)
    grid = [sizes[axis] for axis in firsts]
    return tuple(firsts), [node_of(first + positions(grid, at)) for at, first in enumerate(firsts.values())]


@operation
def dynamic_slice(x: Array, start_indices: Index, slice_sizes: Sizes) -> Array:
    """The window of shape `slice_sizes` at `start_indices`, which may be traced. Overrunning `x` raises."""
    if slices := _as_slices(x, start_indices, as_shape(slice_sizes)):
        return x[slices]
    axes, indices = _dynamic_window(x, start_indices, as_shape(slice_sizes))
    if not axes:
        return x
    return manipulation.moveaxis(
        wrap(p.gather(node_of(x), *indices, axes=axes)), tuple(range(len(axes))), axes
    )


@operation
def dynamic_update_slice(x: Array, update: Array, start_indices: Index) -> Array:
    """`x` with `update` written at `start_indices`, which may be traced. Overrunning `x` raises."""
    update = _as_update(x, update)
    if slices := _as_slices(x, start_indices, update.shape):
        return x.at[slices].set(update)
    axes, indices = _dynamic_window(x, start_indices, update.shape)
    if not axes:
        return update
    updates = node_of(manipulation.moveaxis(update, axes, tuple(range(len(axes)))))
    return wrap(p.scatter(node_of(x), updates, *indices, axes=axes, combine=None, unique=True))
