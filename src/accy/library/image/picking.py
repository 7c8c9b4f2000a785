"""The kernel that resamples on a CPU that can pick lanes out of two registers by their numbers.

A block filters a few rows down their columns. The old elements of a vector of new ones then lie within two
vectors, and a table says which they are. So nothing is transposed, and nothing gathered from memory.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from accy import kernel as k
from accy.base import dtypes
from accy.base.extents import ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import CACHE_LINE
from accy.library.family import Sink, Source
from accy.library.image.task import Taps, Task
from accy.library.windows import accumulate, nothing, pitch, spread

# What `k.lookup` gives and takes. With fewer lanes in use, loading each pixel's neighbours is faster.
_LANES, _WINDOW, _FEWEST = 16, 32, 4


@dataclass(frozen=True)
class Picks:
    rows: int
    elements: int
    """About how many old ones of each row a block holds."""


# Whole rows stream best.
SHAPES = Picks(2, 8192), Picks(4, 8192), Picks(8, 1024)


class Windows:
    """The new elements of a row in vectors, with as many lanes in use as let all their windows fit."""

    def __init__(self, task: Task, picks: Picks) -> None:
        assert task.across.starts is not None
        old = (task.across.starts[:, None] * task.channels + np.arange(task.channels)).ravel()
        for used in range(_LANES, _FEWEST - 1, -1):
            lanes = np.arange(0, len(old), used)[:, None] + np.arange(_LANES).clip(max=used - 1)
            lanes = lanes.clip(max=len(old) - 1)
            starts = old[lanes].min(1)
            if (places := old[lanes] - starts[:, None]).max() < _WINDOW:
                break
        strips = math.ceil(estimate(task.across.old) * task.channels / picks.elements)
        self.used, self.each = used, math.ceil(len(starts) / strips)
        offsets = starts - np.repeat(starts[:: self.each], self.each)[: len(starts)]
        self.early = -int(offsets.min())
        """How far a block's windows go back before its first, as they do where a pixel is repeated."""
        self.reach = self.early + int(offsets.max()) + (task.across.taps - 1) * task.channels + _WINDOW
        self.fit = places.max() < _WINDOW and old[-1] < 2**31 and self.reach <= 2 * picks.elements
        weights = task.across.weights[:, lanes // task.channels] if self.fit else np.empty(0)
        self.tables = [weights.astype(np.float32), starts.astype(np.int32), places.astype(np.int32)]


@k.inline
def picking(task: Task, windows: Windows, picks: Picks, out: Sink, x: Source, *tables: Source) -> None:
    down, (weights, starts, places) = Taps(task.down, *tables[:2]), tables[2:]
    vectors, whole, width = (
        estimate(starts.extents[0]),
        estimate(x.extents[2]),
        task.across.new * task.channels,
    )
    image, band, strip = k.blocks(
        task.batch, ceil_div(task.down.new, picks.rows), ceil_div(vectors, windows.each)
    )
    top, first, span = band * picks.rows, strip * windows.each, min(windows.reach, whole)
    origin = k.assume(min(max(starts[first] - windows.early, 0), whole - span), 0, whole - span)
    held = k.shared((picks.rows, pitch(windows.reach + _WINDOW)), dtypes.float32)
    for row, column in spread(picks.rows, span, 4 * _LANES, repeatable=True):
        (held[row, column],) = down.sums(top + row, 1, lambda old: x[image, old, origin + column])
    for vector in range(first, min(first + windows.each, vectors)):
        start = k.lift(k.index(starts[vector]))
        own = k.vector_of(lambda i: places[vector, i], dtypes.int32, _LANES)
        # Memory would idle meanwhile, so it is asked for the same place in the next rows.
        lines = k.unrolled(0, min(_WINDOW, -(-whole // vectors)), CACHE_LINE // task.dtype.itemsize)
        for row, number, line in itertools.product(
            k.unrolled(picks.rows), k.unrolled(task.down.taps)[-2:], lines
        ):
            x.prefetch((image, down.tap(top + picks.rows + row, number)[1], start + line))

        def tap(row: int, number: Scalar) -> tuple[Scalar, Scalar]:
            weight = k.vector_of(lambda i: weights[number, vector, i], dtypes.float32, _LANES)
            return weight, row * held.extents[1] + start - origin + number * task.channels

        def element(place: Scalar) -> Scalar:
            return k.lookup(held.reshape(held.size).vector(place, _WINDOW), own)

        sums, rounded = [k.pack([nothing(dtypes.float32)] * _LANES)] * picks.rows, k.local(_LANES, task.dtype)
        for offset, total in enumerate(accumulate(sums, task.across.taps, tap, element)):
            rounded[0], left = task.rounded(total), vector * windows.used
            for row in k.below(top + offset, task.down.new):
                for lane in k.lanes(_LANES, min(k.lift(width) - left, windows.used)):
                    out[image, row, left + lane] = rounded[lane]
