"""How a CPU core lays out the input of a box of results, so that a sliding window reads whole vectors.

The *slab* holds a copy of that input, padding included, in *planes*. A plane takes every `stride`-th element
of each axis, from some phase on. Seen as flat, it then has the inputs of neighbouring results side by side,
whichever element of the window they are for, and across the ends of rows too. Elements of the window may
share a plane at different shifts. Its rows then have a *halo*, whose results are computed and dropped.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.ir import Address
from accy.kernel.schedules import even, power_of_two
from accy.kernel.transposing import transposed
from accy.library.family import Source
from accy.library.windows import pitch
from accy.tensor.windows import Window

# Up to this stride, it is quicker to load every element and drop some than to gather.
_LONGEST_SHUFFLE = 4

# In multiply-adds of one vector: starting a row, copying a vector, and each load and shuffle that makes one.
_START, _COPY, _SHUFFLE = 6, 4, 3

# The volumes of the boxes among which the cost models pick, and the length of a short row, in vectors.
_VOLUMES, _SHORT_ROW = (4, 8, 12, 16, 24, 32, 48, 64, 128, 256), 16


@dataclass(frozen=True)
class Side:
    """One axis of a box: `size` results, of all that the window makes of `length` inputs."""

    window: Window
    length: Extent
    size: Extent
    shares: bool
    """Whether elements of the window share planes along it, which then have a halo."""

    @property
    def places(self) -> Extent:
        return self.window.places(self.length)

    @property
    def phases(self) -> int:
        """How many planes the window needs along this axis."""
        size, stride, _, _, dilation = self.window
        return min(size, stride // math.gcd(stride, dilation)) if self.shares else size

    def shift(self, tap: Any) -> Any:
        """How far along its plane an element of the window finds the input of the first result."""
        return tap // self.phases * (self.phases * self.window.dilation // self.window.stride)

    @property
    def span(self) -> Extent:
        """The length of a plane, with its halo."""
        return self.size + self.shift(self.window.size - 1)

    def source(self, place: Scalar, phase: Scalar) -> Scalar:
        return place * self.window.stride + phase * self.window.dilation - self.window.before


@dataclass(frozen=True)
class Box:
    """The results of one block. Its first side is the batch."""

    sides: tuple[Side, ...]
    lanes: int

    def __repr__(self) -> str:
        return f"box={'x'.join(str(side.size) for side in self.sides)}"

    @cached_property
    def counts(self) -> list[Extent]:
        return [ceil_div(side.places, side.size) for side in self.sides]

    @cached_property
    def spans(self) -> list[Extent]:
        return [side.span for side in self.sides]

    @property
    def planes(self) -> int:
        return math.prod(side.phases for side in self.sides)

    @property
    def copies(self) -> float:
        """How many planes hold each element of the input."""
        return self.planes / math.prod(side.window.stride for side in self.sides)

    @cached_property
    def plane(self) -> int:
        """The room for one."""
        return pitch(extents.bounds(extents.size(self.spans))[1], self.lanes)

    def vectors(self, sizes: Sequence[Any] = ()) -> Extent:
        """How many cover the results, or those of a box that an edge cuts down to `sizes`."""
        last = [k.index(size) - 1 for size in sizes or [side.size for side in self.sides]]
        return extents.flatten(last, self.spans) // self.lanes + 1

    @property
    def joined(self) -> int:
        """The first side from which on the results are neighbours, both in a plane and in the output."""
        broken = [axis for axis, side in enumerate(self.sides) if not side.size == side.span == side.places]
        return max([1, *broken])

    def offset(self, tap: Scalar) -> Scalar:
        """Where among the planes an element of the window finds the input of the first result."""
        taps = extents.unflatten(k.index(tap), [side.window.size for side in self.sides])
        phases = [tap % side.phases for tap, side in zip(taps, self.sides, strict=True)]
        plane = extents.flatten(phases, [side.phases for side in self.sides])
        shifts = [side.shift(tap) for tap, side in zip(taps, self.sides, strict=True)]
        return k.lift(plane * self.plane + extents.flatten(shifts, self.spans))

    def placed(self, numbers: Sequence[Scalar]) -> tuple[Sequence[Scalar], ...]:
        """The corner of the box with these numbers, and its sizes within the edges."""
        pieces = (k.piece(n, side.size, side.places) for n, side in zip(numbers, self.sides, strict=True))
        return tuple(zip(*pieces, strict=True))

    def position(self, place: Sequence[Scalar]) -> Scalar:
        """That of a result in its channel of the output."""
        places = [side.places for side in self.sides[1:]]
        return k.lift(extents.flatten([k.index(i) for i in place[1:]], places))

    @cached_property
    def times(self) -> tuple[float, float]:
        """To fill the planes of one channel and to write one channel's results, in multiply-adds."""
        *outer, last = map(estimate, self.spans)
        shuffles = min(self.sides[-1].window.stride, self.lanes)
        row = _START + ceil_div(last, self.lanes) * (_COPY + _SHUFFLE * shuffles)
        sizes = [estimate(side.size) for side in self.sides]
        run = _START + _COPY * ceil_div(math.prod(sizes[self.joined :]), self.lanes)
        return self.planes * math.prod(outer) * row, math.prod(sizes[: self.joined]) * run


def shapes(totals: Sequence[Extent], lanes: int) -> list[tuple[Extent, ...]]:
    """The sizes of boxes of various volumes, with whole rows or short ones, that cut `totals` evenly."""
    found = []
    for vectors, longest in itertools.product(_VOLUMES, (2**16, _SHORT_ROW * lanes)):
        sizes: list[Extent] = []
        room = vectors * lanes
        for total in reversed(totals):
            usual, most = estimate(total), room if sizes else min(room, longest)
            count, unit = ceil_div(usual, most), 1 if sizes or usual <= most else lanes
            sizes.insert(0, even(total, count, unit, min(most, ceil_div(usual, unit) * unit)))
            room = max(1, room // estimate(sizes[0]))
        found.append(tuple(sizes))
    return list(dict.fromkeys(found))


def boxes(batch: Extent, lengths: Sequence[Extent], windows: Sequence[Window], lanes: int) -> list[Box]:
    """Boxes of each of those shapes, with halos on the first so many sides."""
    axes, found = [(Window(1), batch), *zip(windows, lengths, strict=True)], []
    for sizes in shapes([window.places(length) for window, length in axes], lanes):
        for shared in range(len(axes)):
            sides = (
                Side(window, length, size, axis <= shared and window.size > window.stride and size != 1)
                for axis, ((window, length), size) in enumerate(zip(axes, sizes, strict=True))
            )
            found.append(Box(tuple(sides), lanes))
    return list(dict.fromkeys(found))


@k.loop
def nested(counts: Sequence[Scalar]) -> Iterator[tuple[Scalar, ...]]:
    if not counts:
        yield ()
        return
    for first in k.serial(counts[0]):
        for rest in nested(counts[1:]):
            yield first, *rest


def fill(
    box: Box, corner: Sequence[Scalar], x: Source, channel: Sequence[Scalar], padding: k.Value, store: Any
) -> None:
    """Copies a `channel` of `x[image, *channel, *place]` to its planes, by calls of `store(offset, vector)`.

    Whole vectors are stored, in ascending order, so what spills over the end of a row is overwritten.
    """
    *outer, last = box.sides
    lanes = min(box.lanes, max(2, power_of_two(extents.bounds(last.span)[1])))
    stride, length = last.window.stride, k.lift(last.length)
    every = stride if stride <= _LONGEST_SHUFFLE else 1
    wide, apart = (
        lanes * power_of_two(every),
        stride // every,
    )  # LLVM is slow to mask vectors of other widths.

    def loaded(row: Sequence[Scalar], first: Scalar) -> k.Value:
        def inside(lane: Scalar) -> k.Value:
            return k.convert(x[row[0], *channel, *row[1:], first + apart * lane], padding.dtype)

        def anywhere(lane: Scalar) -> k.Value:
            place = first + apart * lane
            return k.branch((place >= 0) & (place < length), lambda: inside(lane), lambda: padding)

        whole = (first >= 0) & (first + apart * (wide - 1) < length)
        found = k.branch(
            whole,
            lambda: k.vector_of(inside, padding.dtype, wide),
            lambda: k.vector_of(anywhere, padding.dtype, wide),
        )
        return k.permute(found, found, range(0, lanes * every, every))

    for phases in nested([side.phases for side in box.sides]):
        plane = k.lift(extents.flatten([k.index(phase) for phase in phases], [s.phases for s in box.sides]))
        for place in nested(box.spans[:-1]):
            row = [
                s.source(c + i, phase) for s, c, i, phase in zip(outer, corner, place, phases, strict=False)
            ]
            present: Any = True
            for i, side in zip(row, outer, strict=True):
                present = present & (i >= 0) & (i < k.lift(side.length))
            to = plane * box.plane + k.lift(extents.flatten([*map(k.index, place), 0], box.spans))
            for j in k.serial(0, last.span, lanes):
                first = last.source(corner[-1] + j, phases[-1])
                store(
                    to + j, k.branch(present, lambda: loaded(row, first), lambda: k.pack([padding] * lanes))
                )


@k.inline
def turn_row(
    to: Address, x: Source, start: Sequence[Scalar], span: Scalar, lanes: int, padding: Scalar = 0
) -> None:
    """Stores `span` vectors of channels, from `x[image, group, channel, row, column]` at `start` on.

    What lies beyond the image is `padding`. Up to `lanes` further vectors may be overwritten.
    """
    (image, group, first, row, left), (_, _, channels, height, width) = start, map(k.lift, x.extents)
    line, dtype = k.Buffer(to.memory, (k.index(span) + lanes, lanes), to.offset), to.memory.dtype
    before = min(max(-left, 0), span)
    inside = max(min(width - left, span) - before, 0) if 0 <= row < height else 0

    def along_row(c: int, j: Scalar) -> k.Value:
        channel, column = min(first + c, channels - 1), left + before + j
        x.prefetch((image, group, channel, row + 1, column))
        count = min(lanes, inside - j)
        return k.vector_of(lambda lane: x[image, group, channel, row, column + lane], dtype, lanes, count)

    for j in range(0, inside, lanes):
        for n, vector in enumerate(transposed([along_row(c, j) for c in k.unrolled(lanes)])):
            line[before + j + n, 0] = vector
    for edges in ((0, before), (before + inside, span)):
        for j in range(*edges):
            line[j, 0] = k.filled(padding, dtype, lanes)


@k.loop
def runs(box: Box, corner: Sequence[Scalar], sizes: Sequence[Scalar]) -> Iterator[tuple[Scalar, ...]]:
    """Of neighbouring results: the image, the start in a channel of the output and in a plane, the length."""
    joined = box.joined
    run = k.lift(extents.size([k.index(size) for size in sizes[joined:]]))
    for outer in nested(sizes[:joined]):
        place = [*outer, *[0] * (len(sizes) - joined)]
        absolute = [first + i for first, i in zip(corner, place, strict=True)]
        start = k.lift(extents.flatten([k.index(i) for i in place], box.spans))
        yield absolute[0], box.position(absolute), start, run


@k.loop
def results(box: Box, corner: Sequence[Scalar], sizes: Sequence[Scalar]) -> Iterator[tuple[Scalar, ...]]:
    """As lanes, each result's image, its position in a channel of the output, and its position in a plane."""
    for image, position, start, run in runs(box, corner, sizes):
        for j in k.vectorized(run, box.lanes):
            yield image, position + j, start + j
