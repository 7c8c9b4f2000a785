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
from accy.kernel.hardware import Target
from accy.library import pieces
from accy.library.family import Sink, Source
from accy.library.image.task import Taps, Task
from accy.library.windows import nothing

# With fewer lanes in use, or more taps, other kernels are faster.
_FEWEST, _MOST_TAPS = 4, 4
# The vectors of a row that a block makes.
_STRIP = 1024


@dataclass(frozen=True)
class Picks:
    rows: int
    """They share the loads of the tables."""


class Windows:
    """The new elements of a row in vectors, with as many lanes in use as let all their windows fit."""

    def __init__(self, task: Task, target: Target) -> None:
        across, channels, most = task.across, task.channels, target.lanes(4)
        assert across.starts is not None
        old = (across.starts[:, None] * channels + np.arange(channels)).ravel()
        for used in range(most, _FEWEST - 1, -1):
            lanes = np.arange(0, len(old), used)[:, None] + np.arange(most).clip(max=used - 1)
            lanes = lanes.clip(max=len(old) - 1)
            starts = old[lanes].min(1)
            if (span := np.ptp(old[lanes], 1).max() + (across.taps - 1) * channels + 1) <= 2 * most:
                break
        self.used, self.width = used, most if span <= most else 2 * most
        last = estimate(across.old) * channels - self.width
        self.fit = span <= 2 * most and 0 <= last < 2**31 and across.taps <= _MOST_TAPS
        if "mask_registers" not in target.features:  # Partial and narrow stores are slow there.
            self.fit &= used == most and channels == 1 and task.dtype == dtypes.float32
        starts, weights = starts.clip(max=last), across.weights[:_MOST_TAPS, lanes // channels]
        self.tables = [
            weights.astype(np.float32),
            starts.astype(np.int32),
            (old[lanes] - starts[:, None]).astype(np.int32),
        ]


@k.inline
def picking(task: Task, windows: Windows, picks: Picks, out: Sink, x: Source, *tables: Source) -> None:
    down, (weights, starts, places) = Taps(task.down, *tables[:2]), tables[2:]
    vectors, lanes = estimate(starts.extents[0]), k.target().lanes(4)
    bands, width = ceil_div(task.down.new, picks.rows), task.across.new * task.channels

    def read(table: Source, *at: Scalar) -> Value:
        return k.vector_of(lambda lane: table[*at, lane], table.dtype, lanes)

    def resampled(image: Scalar, row: Scalar, vector: Scalar) -> Value:
        start = k.assume(starts[vector], 0, x.extents[2] - windows.width)

        def loaded(old: Scalar) -> Value:
            return k.vector_of(lambda lane: x[image, old, start + lane], dtypes.float32, windows.width)

        (window,) = down.sums(row, 1, loaded, lanes=windows.width)
        window, total = k.permute(window, window, k.unrolled(2 * lanes)), nothing(dtypes.float32)
        for tap in k.unrolled(task.across.taps):
            weight = read(weights, tap, vector)
            total = k.fma(weight, k.lookup(window, read(places, vector) + tap * task.channels), total)
        return task.rounded(total)

    for number, strip in pieces.cpu_rows(task.batch * bands, picks.rows * width, ceil_div(vectors, _STRIP)):
        image, band = divmod(number, k.lift(bands))
        for vector in range(strip * _STRIP, min((strip + 1) * _STRIP, vectors)):
            rounded, left = k.local(lanes, task.dtype), vector * windows.used
            for offset in k.unrolled(picks.rows):
                for row in k.below(band * picks.rows + offset, task.down.new):
                    rounded[0] = resampled(image, row, vector)
                    for lane in k.lanes(lanes, min(k.lift(width) - left, windows.used)):
                        out[image, row, left + lane] = rounded[lane]
