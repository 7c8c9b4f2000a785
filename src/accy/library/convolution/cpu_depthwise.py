"""Depthwise convolution and pooling on a CPU, with a channel in each lane.

A block turns its inputs in registers, and turns its results back. In between, every load is aligned and
every lane is used, whatever the image's size and the stride. A *run* of results in a row shares its loads.
"""

from collections.abc import Iterator
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import ceil_div
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import even
from accy.library.convolution import cpu
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution, Pool
from accy.library.convolution.slab import Box, Side
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.cpu_tiles import evened, fills_lanes, pack_transposing
from accy.library.windows import accumulate
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.windows import Window

# A block takes about so many rows and columns of the input. With these windows they stay in the core's cache.
_ROWS, _COLUMNS, _LONGEST_REACH = 28, 64, 32


def schedules(query: Convolution | Pool, target: Target) -> Iterator[int]:
    """The length of a run. Its sums take under half of the registers, and leave the rest for the weights."""
    flat, lanes = cpu.flattened(query), target.lanes(dtypes.widened(query.dtype).itemsize)
    fitting = all(max(w.stride, w.reach) <= _LONGEST_REACH for w in flat.windows)
    if not (fitting and len(flat.windows) == 2 and flat.is_depthwise and fills_lanes(flat.groups, lanes)):
        return
    stride, columns = flat.windows[1].stride, flat.results[0].shape[3]
    for share in (2, 3):
        yield evened(min(target.vector_registers // share - 2, _COLUMNS // stride), columns)


def expand(query: Convolution | Pool, run: int, target: Target, x: Node, *w: Node) -> list[Node]:
    flat, function = cpu.flattened(query), query.function if isinstance(query, Pool) else "depthwise"
    x = build.reshape(x, (flat.batch, 1, flat.groups, *flat.lengths))
    operands = x, *(build.reshape(weights, (flat.groups, flat.taps)) for weights in w)
    instance = Instance(function, _slide, (function, flat, run), cpu.flat_results(flat), (1,) * len(operands))
    return build.results(p.custom_call(*operands, instance=instance))


def _span(window: Window, places: Any) -> Any:
    """The inputs that so many results need."""
    return (places - 1) * window.stride + window.reach + 1


@k.inline
def _slide(schedule: tuple[str, Convolution, int], out: Sink, x: Source, *w: Source) -> None:
    (function, query, run), dtype = schedule, dtypes.widened(x.dtype)
    combine = "maximum" if function == "max_pool" else "add"
    neutral = k.convert(identity(combine, dtype), dtype)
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
    pixels = k.shared((_span(down, tall) * pitch + lanes, lanes), dtype)
    planes = k.shared((1, lanes, box.plane), dtype)

    image, cut, *numbers = k.blocks(query.batch, ceil_div(query.groups, lanes), *box.counts[1:])
    (corner, sizes), (first, channels) = box.placed([image, *numbers]), k.piece(cut, lanes, query.groups)
    (_, top, left), (_, rows, columns) = corner, sizes
    if w:
        pack_transposing(weights, lanes, lambda tap, c: w[0][first + c, tap], query.taps, channels, lanes)
    for row in range(_span(down, rows)):
        start = image, 0, first, box.sides[1].source(top, 0) + row, box.sides[2].source(left, 0)
        span = _span(across, ceil_div(columns, run) * run)
        slabs.turn_row(pixels.address((row * pitch, 0)), x, start, span, lanes, neutral)

    def weighted(sums: list[Value], i: Scalar, line: Scalar) -> list[Value]:
        def tap(n: int, j: Scalar) -> tuple[Value, Scalar]:
            return weights.vector((0, i * across.size + j, 0), lanes), n * across.stride + j * across.dilation

        return accumulate(sums, across.size, tap, lambda at: pixels.vector((line + at, 0), lanes))

    def pooled(sums: list[Value], line: Scalar) -> list[Value]:
        for j in range(across.size):
            places = (line + n * across.stride + j * across.dilation for n in k.unrolled(run))
            sums = [
                k.apply(combine, s, pixels.vector((at, 0), lanes)) for s, at in zip(sums, places, strict=True)
            ]
        return sums

    for row in range(rows):
        for column in range(0, columns, run):
            sums = [k.filled(neutral, dtype, lanes)] * run
            for i in range(down.size):
                line = (row * down.stride + i * down.dilation) * pitch + column * across.stride
                sums = weighted(sums, i, line) if w else pooled(sums, line)
            for n, total in enumerate(sums):  # They take the place of inputs that are done with.
                pixels[row * k.lift(box.spans[2]) + column + n, 0] = total

    length = k.lift(box.vectors(sizes)) * lanes
    pack_transposing(planes, box.plane, lambda c, j: pixels[j, c], lanes, length, lanes)
    for c in range(channels):
        for _, position, j in slabs.results(box, corner, sizes):
            out.prefetch((image, first + c + 2, position))
            out[image, first + c, position] = (
                planes[0, c, j] / query.taps if function == "avg_pool" else planes[0, c, j]
            )
