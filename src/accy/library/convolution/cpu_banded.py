"""Depthwise convolution of few channels on a CPU. No other filter can share a vector of the slab.

So a band of rows shares it instead: going down a column of the window, each vector meets every row's sum.
"""

from collections.abc import Iterator

from accy import kernel as k
from accy.base import dtypes
from accy.base.extents import estimate
from accy.kernel.hardware import Target
from accy.kernel.schedules import even
from accy.library.convolution import cpu
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution
from accy.library.convolution.slab import Box, Side
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.cpu_tiles import evened
from accy.library.windows import accumulate
from accy.tensor.node import Node
from accy.tensor.windows import Window

# A box stays in the nearest cache.
_MOST_ROWS, _MOST_COLUMNS = 56, 112

# Other windows are too small to share much, or overflow the slab.
_SIZES, _LONGEST_REACH = range(3, 32), 64


def schedules(query: Convolution, target: Target) -> Iterator[int]:
    """The rows of a band. Each takes a vector of its own, which a narrow image would not fill."""
    lanes = target.lanes(dtypes.widened(query.dtype).itemsize)
    fitting = all(w.stride == 1 and w.size in _SIZES and w.reach <= _LONGEST_REACH for w in query.windows)
    if fitting and len(query.windows) == 2 and query.is_depthwise:
        rows, columns = map(estimate, query.results[0].shape[2:])
        yield from (evened(most, rows) for most in (8, 12) if 3 * columns >= lanes)


def expand(query: Convolution, band: int, target: Target, x: Node, w: Node) -> list[Node]:
    lanes = target.lanes(dtypes.widened(query.dtype).itemsize)
    sides = [Side(Window(1), query.batch, 1, False)]
    for window, length, most, unit in zip(
        query.windows, query.lengths, (_MOST_ROWS, _MOST_COLUMNS), (band, lanes), strict=True
    ):
        places = window.places(length)
        sides.append(Side(window, length, even(places, 1, unit, most), True))
    box = Box(tuple(sides), lanes)
    return cpu.call(query, Instance("banded", _convolve, (box, band), cpu.flat_results(query), (1, 1)), x, w)


@k.inline
def _convolve(schedule: tuple[Box, int], out: Sink, x: Source, w: Source) -> None:
    (box, band), dtype = schedule, dtypes.widened(x.dtype)
    (_, down, across), lanes, pitch = (side.window for side in box.sides), box.lanes, k.lift(box.spans[-1])
    slab, totals = k.shared(box.plane + 2 * lanes, dtype), k.shared(box.plane, dtype)
    weights = k.shared(down.size * across.size, dtype)
    group, *numbers = k.blocks(x.extents[1], *box.counts)
    corner, sizes = box.placed(numbers)
    for tap in k.vectorized(weights.size, lanes):
        weights[tap] = w[group, 0, tap]
    cpu.fill(slab, box, corner, x, (group, 0), 1)
    for top in range(0, sizes[1], band):
        for left in range(0, sizes[2], lanes):
            sums = [k.filled(0, dtype, lanes)] * band
            for j in range(across.size):
                sums = accumulate(
                    sums,
                    down.size,
                    lambda row, i: (weights[i * across.size + j], row + i * down.dilation),
                    lambda row: slab.vector((top + row) * pitch + left + j * across.dilation, lanes),
                )
            for row, total in enumerate(sums):
                totals[(top + row) * pitch + left] = total
    for image, position, j in slabs.results(box, corner, sizes):
        out[image, group, position] = totals[j]
