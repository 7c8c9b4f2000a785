"""Depthwise convolution on a CPU, with a channel in each lane.

A block turns its inputs in registers, and turns its results back. In between, every load is aligned and
every lane is used, whatever the image's size and the stride. A *run* of results in a row shares its loads.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import ceil_div
from accy.kernel.hardware import Target
from accy.library.convolution import cpu
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution
from accy.library.convolution.slab import Box, Side
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.cpu_tiles import even, evened, fills_lanes, pack_transposing
from accy.library.windows import accumulate
from accy.tensor.node import Node
from accy.tensor.windows import Window

# A block takes about so many rows and columns of the input. With these windows they stay in the core's cache.
_ROWS, _COLUMNS = 28, 64
_LONGEST_STRIDE, _LONGEST_REACH = 4, 32


def schedules(query: Convolution, target: Target) -> Iterator[int]:
    """The length of a run. Its sums take under half of the registers, and leave the rest for the weights."""
    lanes = target.lanes(dtypes.widened(query.dtype).itemsize)
    fitting = all(w.stride <= _LONGEST_STRIDE and w.reach <= _LONGEST_REACH for w in query.windows)
    if fitting and len(query.windows) == 2 and query.is_depthwise and fills_lanes(query.groups, lanes):
        columns = query.results[0].shape[3]
        yield from (evened(target.vector_registers // share - 2, columns) for share in (2, 3))


def expand(query: Convolution, run: int, target: Target, x: Node, w: Node) -> list[Node]:
    instance = Instance("depthwise", _convolve, (query, run), cpu.flat_results(query), (1, 1))
    return cpu.call(replace(query, groups=1, channels=query.groups), instance, x, w)


def _span(window: Window, places: Any) -> Any:
    """The inputs that so many results need."""
    return (places - 1) * window.stride + window.reach + 1


@k.inline
def _convolve(schedule: tuple[Convolution, int], out: Sink, x: Source, w: Source) -> None:
    (query, run), dtype = schedule, dtypes.widened(x.dtype)
    (down, across), lanes = query.windows, k.target().lanes(dtype.itemsize)
    limits = (_ROWS // down.stride, 1), (_COLUMNS // across.stride, run)
    sides = (
        Side(window, length, even(window.places(length), 1, unit, most), shares=False)
        for window, length, (most, unit) in zip(query.windows, query.lengths, limits, strict=True)
    )
    box = Box((Side(Window(1), query.batch, 1, False), *sides), lanes)
    _, tall, wide = (extents.bounds(span)[1] for span in box.spans)
    weights = k.shared((1, query.taps + lanes, lanes), dtype)
    pitch = _span(across, wide)
    pixels, planes = (
        k.shared((_span(down, tall) * pitch + lanes, lanes), dtype),
        k.shared((1, lanes, box.plane), dtype),
    )

    image, cut, *numbers = k.blocks(query.batch, ceil_div(query.groups, lanes), *box.counts[1:])
    (corner, sizes), (first, channels) = box.placed([image, *numbers]), k.piece(cut, lanes, query.groups)
    (_, top, left), (_, rows, columns) = corner, sizes
    weight = lambda tap, c: w[0, 0, (first + c) * query.taps + tap]  # noqa: E731
    pack_transposing(weights, lanes, weight, query.taps, channels, lanes)
    for row in range(_span(down, rows)):
        start = image, 0, first, box.sides[1].source(top, 0) + row, box.sides[2].source(left, 0)
        span = _span(across, ceil_div(columns, run) * run)
        slabs.turn_row(pixels.address((row * pitch, 0)), x, start, span, lanes)

    for row in range(rows):
        for column in range(0, columns, run):
            sums = [k.filled(0, dtype, lanes)] * run
            for i in range(down.size):
                line = (row * down.stride + i * down.dilation) * pitch + column * across.stride
                sums = accumulate(
                    sums,
                    across.size,
                    lambda n, j: (
                        weights.vector((0, i * across.size + j, 0), lanes),
                        n * across.stride + j * across.dilation,
                    ),
                    lambda at: pixels.vector((line + at, 0), lanes),
                )
            for n, total in enumerate(sums):  # They take the place of inputs that are done with.
                pixels[row * k.lift(box.spans[2]) + column + n, 0] = total

    length = k.lift(box.vectors(sizes)) * lanes
    pack_transposing(planes, box.plane, lambda c, j: pixels[j, c], lanes, length, lanes)
    for c in range(channels):
        for _, position, j in slabs.results(box, corner, sizes):
            out.prefetch((image, first + c + 2, position))
            out[image, first + c, position] = planes[0, c, j]
