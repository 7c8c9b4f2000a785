"""Which elements of its operands an element of a node is made from."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accy.base import extents
from accy.base.extents import Extent, Shape
from accy.tensor import primitives as p
from accy.tensor.node import Node

Index = tuple[Extent, ...]

SHORT_RUN = 7
"""A last axis up to this long does not get the lanes to itself: a vector holds several of its runs."""

MOST_CHANNELS = 8
"""The same for one that is kept while the axis before it is reduced."""


class Range(NamedTuple):
    """The condition `0 <= value < stop`."""

    value: Extent
    stop: Extent

    @property
    def always_holds(self) -> bool:
        return extents.at_most(0, self.value) and extents.at_most(self.value, self.stop - 1)


def every_index(shape: Shape) -> Index:
    """A symbol for each axis."""
    return tuple(0 if n == 1 else extents.symbol(f"%axis{axis}", 0, n - 1) for axis, n in enumerate(shape))


flatten = functools.lru_cache(maxsize=2**12)(extents.flatten)
unflatten = functools.lru_cache(maxsize=2**12)(extents.unflatten)


def through_view(node: Node, index: Index) -> Index:
    (x,), params = node.operands, node.params
    match node.op:
        case "broadcast":
            return tuple(
                0 if n == 1 else index[axis] for n, axis in zip(x.shape, params["axes"], strict=True)
            )
        case "transpose":
            return tuple(index[params["axes"].index(axis)] for axis in range(x.ndim))
        case "slice":
            return tuple(
                first + by * i for first, by, i in zip(params["start"], params["step"], index, strict=True)
            )
        case "reverse":
            return tuple(
                x.shape[axis] - 1 - i if axis in params["axes"] else i for axis, i in enumerate(index)
            )
    return _reshaped(index, node.shape, x.shape)


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """Runs of axes with equal sizes are mapped one by one, so an axis that is left alone keeps its index."""
    result: list[Extent] = []
    first = 0
    for stop in range(1, len(shape) + 1):
        size, rest = extents.size(shape[first:stop]), source[len(result) :]
        sizes = list(itertools.accumulate(rest, lambda a, b: a * b))
        if size in sizes:
            result += unflatten(flatten(index[first:stop], shape[first:stop]), rest[: sizes.index(size) + 1])
            first = stop
    return (*result, *unflatten(flatten(index[first:], shape[first:]), source[len(result) :]))


def through_pad(node: Node, index: Index) -> tuple[Index, list[Range]]:
    """The operand's index, and the conditions under which there is such an element."""
    inner, conditions = [], []
    for i, first, by, n in zip(
        index, node.params["start"], node.params["step"], node.operands[0].shape, strict=True
    ):
        inner.append((i - first) // by)
        conditions += [Range(i - first, (n - 1) * by + 1), Range((i - first) % by, 1)]
    shape, steps = node.operands[0].shape, node.params["step"]
    axis = max((axis for axis, n in enumerate(shape) if n != node.shape[axis]), default=0)
    if shape and steps[axis] == 1 and _ends_in_a_run(index, shape, axis):
        conditions[2 * axis :] = [along_memory(tuple(inner), shape, axis)]
    return tuple(inner), conditions


def along_memory(index: Index, shape: Shape, axis: int) -> Range:
    """The range of one coordinate. It counts in elements if only a short run follows, so that lanes which go
    through those runs need not divide to test it."""
    stop = len(shape) if _ends_in_a_run(index, shape, axis) else axis + 1
    return Range(flatten(index[axis:stop], shape[axis:stop]), extents.size(shape[axis:stop]))


def _ends_in_a_run(index: Index, shape: Shape, axis: int) -> bool:
    is_short = extents.size(shape[axis + 1 :]) in range(2, SHORT_RUN + 1)
    return is_short and not any(isinstance(i, int) for i in index[axis:])


def through_concatenate(node: Node, index: Index) -> Iterator[tuple[Node, Index]]:
    """Each part, with the index that the element has in it if it is there."""
    axis, start = node.params["axis"], 0
    for part in node.operands:
        at = 0 if interleaves(node) and not isinstance(index[axis], int) else index[axis] - start
        yield part, (*index[:axis], at, *index[axis + 1 :])
        start += part.shape[axis]


def interleaves(concatenation: Node) -> bool:
    """Whether it takes one element from each of a few parts in turn."""
    axis, parts = concatenation.params["axis"], concatenation.operands
    return len(parts) <= SHORT_RUN and all(extents.size(part.shape[axis:]) == 1 for part in parts)


def merged(axes: Sequence[int], on_axes: Sequence[Extent], elsewhere: Sequence[Extent]) -> Index:
    """An index with the coordinates `on_axes` at `axes`, and the others in order around them."""
    others = p.other_axes(len(axes) + len(elsewhere), axes)
    placed = dict(zip((*axes, *others), (*on_axes, *elsewhere), strict=True))
    return tuple(placed[axis] for axis in range(len(placed)))


def through_reduce(node: Node, index: Index) -> list[Index]:
    """The index of every term of a short reduction."""
    axes = node.params["axes"]
    ranges = (range(extents.bounds(n)[0]) for n in p.lengths(node.operands[0], axes))
    return [merged(axes, term, index) for term in itertools.product(*ranges)]
