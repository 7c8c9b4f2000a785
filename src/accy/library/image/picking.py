"""The kernel that resamples on a CPU that can pick lanes out of two registers by their numbers.

The old elements of a vector of new ones lie within a window of two vectors. That is filtered down the columns
as it is loaded, and a table says which of its lanes each tap takes. So it is one pass, with no gather.
"""

from dataclasses import dataclass

import numpy as np

from accy import kernel as k
from accy.base import dtypes
from accy.base.extents import ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.library import pieces
from accy.library.family import Sink, Source
from accy.library.image.task import Taps, Task
from accy.library.windows import nothing

# What `k.lookup` gives and takes. With fewer lanes in use, or more taps, other kernels are faster.
_LANES, _WINDOW, _FEWEST, _MOST_TAPS = 16, 32, 4, 4
# The vectors of a row that a block makes.
_STRIP = 1024


@dataclass(frozen=True)
class Picks:
    rows: int
    """They share the loads of the tables."""


class Windows:
    """The new elements of a row in vectors, with as many lanes in use as let all their windows fit."""

    def __init__(self, task: Task) -> None:
        across, channels = task.across, task.channels
        assert across.starts is not None
        old = (across.starts[:, None] * channels + np.arange(channels)).ravel()
        for used in range(_LANES, _FEWEST - 1, -1):
            lanes = np.arange(0, len(old), used)[:, None] + np.arange(_LANES).clip(max=used - 1)
            lanes = lanes.clip(max=len(old) - 1)
            starts = old[lanes].min(1)
            if (span := np.ptp(old[lanes], 1).max() + (across.taps - 1) * channels + 1) <= _WINDOW:
                break
        self.used, self.width = used, _LANES if span <= _LANES else _WINDOW
        last = estimate(across.old) * channels - self.width
        self.fit = span <= _WINDOW and 0 <= last < 2**31 and across.taps <= _MOST_TAPS
        starts, weights = starts.clip(max=last), across.weights[:_MOST_TAPS, lanes // channels]
        self.tables = [
            weights.astype(np.float32),
            starts.astype(np.int32),
            (old[lanes] - starts[:, None]).astype(np.int32),
        ]


@k.inline
def picking(task: Task, windows: Windows, picks: Picks, out: Sink, x: Source, *tables: Source) -> None:
    down, (weights, starts, places) = Taps(task.down, *tables[:2]), tables[2:]
    vectors = estimate(starts.extents[0])
    bands, width = ceil_div(task.down.new, picks.rows), task.across.new * task.channels

    def read(table: Source, *at: Scalar) -> Value:
        return k.vector_of(lambda lane: table[*at, lane], table.dtype, _LANES)

    def resampled(image: Scalar, row: Scalar, vector: Scalar) -> Value:
        start = k.assume(starts[vector], 0, x.extents[2] - windows.width)

        def loaded(old: Scalar) -> Value:
            return k.vector_of(lambda lane: x[image, old, start + lane], dtypes.float32, windows.width)

        (window,) = down.sums(row, 1, loaded, lanes=windows.width)
        window, total = k.permute(window, window, k.unrolled(_WINDOW)), nothing(dtypes.float32)
        for tap in k.unrolled(task.across.taps):
            weight = read(weights, tap, vector)
            total = k.fma(weight, k.lookup(window, read(places, vector) + tap * task.channels), total)
        return task.rounded(total)

    for number, strip in pieces.cpu_rows(task.batch * bands, picks.rows * width, ceil_div(vectors, _STRIP)):
        image, band = divmod(number, k.lift(bands))
        for vector in range(strip * _STRIP, min((strip + 1) * _STRIP, vectors)):
            rounded, left = k.local(_LANES, task.dtype), vector * windows.used
            for offset in k.unrolled(picks.rows):
                for row in k.below(band * picks.rows + offset, task.down.new):
                    rounded[0] = resampled(image, row, vector)
                    for lane in k.lanes(_LANES, min(k.lift(width) - left, windows.used)):
                        out[image, row, left + lane] = rounded[lane]
