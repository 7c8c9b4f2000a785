"""What an index picks: NumPy's rules for ints, slices and arrays, and the same by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accy.array import lengths, named
from accy.array.core import Array, traced, wrap
from accy.array.defining import checked
from accy.array.functions import elementwise, manipulation
from accy.array.lengths import Length, Size, extent_of
from accy.array.promotion import as_shape, common_shape, converted
from accy.base import dtypes
from accy.base.errors import BoundsError, IndexingError, ShapeError
from accy.tensor import build

_MODES = (None, "clip", "wrap", "fill", "drop")
EVERYTHING = slice(None)


class Range(NamedTuple):
    """The `count` positions `first`, `first + step`, ... that a slice picks."""

    first: Size
    count: Size
    step: int

    def covers(self, length: Size) -> bool:
        return self.step == 1 and extent_of(self.count) == extent_of(length)


def slice_range(cut: slice, length: Size) -> Range:
    step = 1 if cut.step is None else int(as_shape(cut.step)[0])
    if step == 0:
        raise ShapeError("a slice needs a step that is not 0")

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        given = as_shape(given)[0]
        return (given + length if given < 0 else given) + (step < 0)

    # Both directions pick from the positions in [low, high).
    low, high = (cut.start, cut.stop) if step > 0 else (cut.stop, cut.start)
    low, high = lengths.greater(bound(low, 0), 0), lengths.lesser(bound(high, length), length)
    count = (lengths.greater(high - low, 0) + abs(step) - 1) // abs(step)
    if isinstance(count, int) and count <= 1:
        return Range((low if step > 0 else high - 1) if count else 0, count, 1)
    return Range(low if step > 0 else high - 1, count, step)


def wrapped(index: Array, length: Size) -> Array:
    """An index in a type that holds `length`, with negative values counted from the end."""
    if index.dtype not in dtypes.INTEGERS:
        raise IndexingError(f"an array of indices holds integers, but got {index._form}")
    if index.dtype == dtypes.uint64:
        index = elementwise.minimum(index, 2**62)
    narrow = index.dtype in dtypes.SIGNED - {dtypes.int64}
    index = converted(index, lengths.index_dtype(length) if narrow else dtypes.int64)
    return elementwise.where(index < 0, index + wrap(build.full((), extent_of(length), index.dtype)), index)


def _within(index: Array, length: Size) -> Array:
    return (index >= 0) & (index < wrap(build.full((), extent_of(length), index.dtype)))


def in_range(index: Array, length: Size, message: str) -> Array:
    """`index`, which raises an IndexError with `message` where it is used and lies outside [0, length)."""
    return checked(index, _within(index, length), message, bounds=True)


def out_of_range(x: Array, axis: int, index: Any = "an index") -> str:
    shown = x._form if all(isinstance(n, int) for n in x._form.shape) else f"a {x.ndim}-d {x.dtype} array"
    return f"{index} is out of range for axis {axis} of {shown}"


@dataclasses.dataclass
class Selection:
    """What an index picks. Apart from new axes, the result has the `ranges`, with `block` among them."""

    ranges: dict[int, Range]
    points: dict[int, Size]
    """The axes that are indexed by an int, if no axis is indexed by an array."""
    indices: dict[int, Array]
    block: tuple[Size, ...]
    """The shape that the `indices` broadcast to."""
    block_position: int
    shape: list[Size]
    inside: Array | None
    """Where the indices are in range, if the mode allows them not to be."""


def _expanded(x: Array, index: tuple[Any, ...]) -> list[Any]:
    """The index with an item for each axis. An Ellipsis stays, as it parts index arrays even when empty."""
    dots = [at for at, item in enumerate(index) if item is ...]
    spare = x.ndim - sum(item is not None and item is not ... for item in index)
    if spare < 0 or len(dots) > 1:
        raise IndexingError(f"{x._form} has {x.ndim} axes, so it cannot take the index {index}")
    at = dots[0] if dots else len(index)
    return [*index[:at], *[EVERYTHING] * spare, *index[at:]]


def resolve(x: Array, index: tuple[Any, ...], mode: str | None) -> Selection:
    if mode not in _MODES:
        raise ShapeError(f"the mode of an index is one of {_MODES}, but got {mode!r}")
    items = [traced(item) if isinstance(item, np.ndarray) else item for item in _expanded(x, index)]
    found = Selection({}, {}, {}, (), 0, [], None)
    picks = []  # For each int or array: its place in the index, among the ranges and in the result.
    axes = iter(range(x.ndim))
    for place, item in enumerate(items):
        if item is None or item is ...:
            found.shape += [1] * (item is None)
            continue
        axis = next(axes)
        length = x.shape[axis]
        if isinstance(item, slice):
            found.ranges[axis] = slice_range(item, length)
            found.shape.append(found.ranges[axis].count)
            continue
        picks.append((place, len(found.ranges), len(found.shape)))
        if isinstance(item, Array) or mode or not lengths.is_known(length, item):
            found.indices[axis] = wrapped(
                traced(item if isinstance(item, Array | Length) else int(item)), length
            )
        elif -length <= item < length:
            found.points[axis] = item + length if item < 0 else item
        else:
            raise BoundsError(out_of_range(x, axis, f"index {item}"))
    if not found.indices:
        return found

    block = common_shape([array.shape for array in found.indices.values()])
    if block is None:
        raise IndexingError(
            f"the index arrays {named.listed(found.indices.values())} do not broadcast together"
        )
    together = picks[-1][0] - picks[0][0] == len(picks) - 1
    _, found.block_position, place = picks[0] if together else (0, 0, 0)
    found.block, found.shape[place:place] = block, block
    for axis, array in found.indices.items():
        length = x.shape[axis]
        if mode is None:
            found.indices[axis] = in_range(array, length, out_of_range(x, axis))
        elif mode == "wrap":
            found.indices[axis] = array % wrap(build.full((), extent_of(length), array.dtype))
        elif mode == "clip":
            found.indices[axis] = elementwise.clip(array, 0, length - 1)
        else:
            found.inside = _within(array, length) & (True if found.inside is None else found.inside)
    return found


def by_position(x: Array, index: Any) -> tuple[tuple[Any, ...], Sequence[str] | None]:
    """A positional index for one by name, and the names of the result.

    An index array's axes take the place of the axis that it indexes. Those that `x` has too line up.
    """
    if not isinstance(index, dict):
        arrays = [item for item in index if isinstance(item, Array)]
        if any(array.names for array in arrays) or (x.names and index not in ((), (...,))):
            raise IndexingError(
                f"index named arrays with a dict, such as x[{{'time': 0}}]; got {named.listed([x, *arrays])}"
            )
        return index, x.names
    if not x.names:
        raise IndexingError(f"a dict indexes axes by name, but {x._form} has no names")
    chosen = {
        named.position(x, name): traced(i) if isinstance(i, np.ndarray) else i for name, i in index.items()
    }
    if any(item is None or item is ... for item in chosen.values()):
        raise IndexingError(f"an axis takes an integer, a slice or a named array, but got {index}")
    block = named.lengths_by_name([item for item in chosen.values() if isinstance(item, Array)])
    items, kept = [], []
    for axis, name in enumerate(x.names or ()):
        item = chosen.get(axis, EVERYTHING)
        if isinstance(item, slice) and name in block:
            first, count, step = slice_range(item, x.shape[axis])
            if count != block[name]:
                raise ShapeError(f"the axis {name!r} has the length {block[name]} in the index of {x._form}")
            item = named.with_names(manipulation.count_to(count) * step + first, [name])
        items.append(named.arranged(item, list(block)) if isinstance(item, Array) else item)
        kept += [name] * isinstance(item, slice)
    picks = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    place = picks[0] if picks and picks[-1] - picks[0] == len(picks) - 1 else 0
    return tuple(items), [*kept[:place], *block, *kept[place:]]
