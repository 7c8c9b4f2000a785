"""Windows that slide along neighbouring axes, as views of an array."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from accy.base import extents
from accy.base.extents import Extent, Shape
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node


class Window(NamedTuple):
    """How a window slides along one axis, which is padded `before` and `after`."""

    size: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """From its first element to its last."""
        return (self.size - 1) * self.dilation

    @property
    def overlaps(self) -> int:
        """The most of its places at which it spans any one element."""
        return self.reach // self.stride + 1

    def mirrored(self) -> "Window":
        """If it has no stride, the window that slides over a result's gradient to give the operand's."""
        return self._replace(before=self.reach - self.before, after=self.reach - self.after)

    def places(self, length: Extent) -> Extent:
        return (length + self.before + self.after - self.reach - 1) // self.stride + 1


def places(lengths: Shape, windows: Sequence[Window]) -> Shape:
    return tuple(window.places(length) for length, window in zip(lengths, windows, strict=True))


def _within(items: Sequence[Any], first: int, middle: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:first], *middle, *items[first + len(middle) :])


def padded(x: Node, first: int, windows: Sequence[Window], fill: Any) -> Node:
    """`x` with the windows' padding, on the axes from `first` on."""
    start = _within((0,) * x.ndim, first, [w.before for w in windows])
    shape = _within(
        x.shape, first, [n + w.before + w.after for n, w in zip(x.shape[first:], windows, strict=False)]
    )
    return p.pad(x, build.full((), fill, x.dtype), start=start, shape=shape, step=(1,) * x.ndim)


def _counts(x: Node, first: int, windows: Sequence[Window]) -> list[Extent]:
    return [w.places(n - w.before - w.after) for n, w in zip(x.shape[first:], windows, strict=False)]


def shifted(x: Node, first: int, windows: Sequence[Window]) -> Iterator[Node]:
    """For each element of the window, what it holds at every place in a padded `x`."""
    shape = _within(x.shape, first, _counts(x, first, windows))
    step = _within((1,) * x.ndim, first, [w.stride for w in windows])
    for tap in _taps(windows):
        yield p.slice(x, start=_within((0,) * x.ndim, first, tap), shape=shape, step=step)


def spread(y: Node, first: int, windows: Sequence[Window], shape: Shape) -> Iterator[Node]:
    """For each element of the window, `y` where it lies in an array of `shape`, among zeros."""
    roomy = _within(
        shape, first, [n + w.before + w.after for n, w in zip(shape[first:], windows, strict=False)]
    )
    start, step = _within((0,) * y.ndim, first, [w.before for w in windows]), (1,) * y.ndim
    for tap in _taps(windows):
        strides = _within(step, first, [w.stride for w in windows])
        whole = p.pad(
            y, build.full((), 0, y.dtype), start=_within((0,) * y.ndim, first, tap), shape=roomy, step=strides
        )
        yield p.slice(whole, start=start, shape=shape, step=step)


def _taps(windows: Sequence[Window]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, w.reach + 1, w.dilation) for w in windows))


def unfolded(x: Node, first: int, windows: Sequence[Window]) -> Node:
    """The same as one view, in which the axes of the places are followed by those of the window."""
    rank, counts = len(windows), _counts(x, first, windows)
    for done, window in enumerate(windows):
        x = _unfolded_axis(x, first + 2 * done, window, counts[done])
    pairs = range(first, first + 2 * rank, 2)
    return build.transpose(x, _within(range(x.ndim), first, [*(axis + 1 for axis in pairs), *pairs]))


def _unfolded_axis(x: Node, axis: int, window: Window, count: Extent) -> Node:
    """Turns an axis into two: the window's elements, then its places."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if (window.size, window.dilation) == (window.stride, 1):
        x = build.reshape(
            build.slice_axis(x, axis, 0, count * window.size), (*before, count, window.size, *after)
        )
        return build.move_axis(x, axis + 1, axis)
    if window.size > 1:
        # Copies of the axis, laid end to end and read back in longer rows, each shift by the difference.
        copies = window.size + (1 if extents.at_most(window.size * window.dilation, length) else 2)
        x = build.broadcast(x, (*before, copies, length, *after), p.other_axes(x.ndim + 1, (axis,)))
        x, length = build.reshape(x, (*before, copies * length, *after)), length + window.dilation
        x = build.slice_axis(x, axis, 0, window.size * length)
    x = build.reshape(x, (*before, window.size, length, *after))
    shape, step = (
        build.replaced(x.shape, axis + 1, count),
        build.replaced((1,) * x.ndim, axis + 1, window.stride),
    )
    return p.slice(x, start=(0,) * x.ndim, shape=shape, step=step)


def folded(x: Node, first: int, windows: Sequence[Window], lengths: Shape) -> Node:
    """Adds each element of each window to the place that it covers, on axes of these `lengths`.

    From `first` on, `x` has the axes of the window and then those of the places.
    """
    rank = len(windows)
    for axis, window in enumerate(windows, first):
        x = _overlapped(x, axis, axis + rank, window)
    pairs = [at for axis in range(first, first + rank) for at in (axis + rank, axis)]
    x = build.transpose(p.materialize(x), (*range(first), *pairs))
    x = build.reshape(
        x,
        (*x.shape[:first], *(a * b for a, b in zip(x.shape[first::2], x.shape[first + 1 :: 2], strict=True))),
    )
    for axis, (window, length) in enumerate(zip(windows, lengths, strict=True), first):
        x = build.slice_axis(x, axis, window.before, length)
    return x


def _overlapped(x: Node, taps: int, places: int, window: Window) -> Node:
    """Cuts the windows into pieces a stride long, and sums the pieces that lie on each other."""
    count = window.overlaps
    shape = build.replaced(x.shape, taps, count * window.stride)
    step = build.replaced((1,) * x.ndim, taps, window.dilation)
    x = p.pad(x, build.full((), 0, x.dtype), start=(0,) * x.ndim, shape=shape, step=step)
    pieces = (build.slice_axis(x, taps, n * window.stride, window.stride) for n in range(count))
    first, *rest = (
        build.pad_axis(piece, places, n, x.shape[places] + count) for n, piece in enumerate(pieces)
    )
    return sum(rest, first)
