"""A CPU's kernels that filter an image down its columns and then along its rows, with no image in between.

Filtering down columns suits vectors: every lane has the same weights, and neighbouring pixels. So a block
filters a band of rows that way, turns it on its side in its own memory, filters it the same way again, and
turns it back. No step gathers, whatever the filters and the number of channels.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div
from accy.kernel import Scalar
from accy.kernel.schedules import power_of_two
from accy.kernel.transposing import transposed
from accy.library.family import Sink, Source
from accy.library.image.task import Taps, Task
from accy.library.pieces import part
from accy.library.windows import GPU_THREADS, accumulate, clamped, nothing, pitch, spread

MOST_CHANNELS = 4
"""An axis with more elements after it is better filtered as an image's height than as its width."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    pixels: int
    """The new pixels of each of the rows that a block makes."""
    run: int
    """The neighbouring sums that a thread makes together, so that they share loads and hide latency."""
    lanes: int


def _tile(task: Task, tiling: Tiling) -> tuple[Scalar, Scalar, Scalar, Scalar, Scalar]:
    """This block's image, its first new row and pixel, and how many of each it makes."""
    grid = task.batch, ceil_div(task.down.new, tiling.rows), ceil_div(task.across.new, tiling.pixels)
    image, band, strip = k.blocks(*grid)
    k.threads(GPU_THREADS if k.target().gpu else 1)
    top, left = band * tiling.rows, strip * tiling.pixels
    height, width = k.lift(task.down.new) - top, k.lift(task.across.new) - left
    return image, top, left, k.minimum(height, tiling.rows), k.minimum(width, tiling.pixels)


def gathering(task: Task, tiling: Tiling, out: Sink, x: Source, *tables: Source) -> None:
    """Each new pixel straight from the old, if few are needed or only columns change. GPUs use it too."""
    down, across, channels = Taps(task.down, *tables[:2]), Taps(task.across, *tables[2:]), task.channels
    image, top, left, height, width = _tile(task, tiling)
    for group, pixel, channel in _elements(task, ceil_div(k.index(height), tiling.run), width, tiling.lanes):

        def along(row: Scalar, pixel: Scalar = pixel, channel: Scalar = channel) -> Scalar:
            if task.across.is_identity:
                return x[image, row, (left + pixel) * channels + channel]
            return across.sums(left + pixel, 1, lambda old: x[image, row, old * channels + channel])[0]

        for offset, total in enumerate(down.sums(top + group * tiling.run, tiling.run, along)):
            for row in k.below(top + group * tiling.run + offset, k.lift(task.down.new)):
                out[image, row, (left + pixel) * channels + channel] = task.rounded(total)


def _elements(task: Task, rows: Extent, width: Scalar, lanes: int) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
    """Each row, pixel and channel. A CPU's gathers are slow, so its lanes take neighbours in memory."""
    if k.target().gpu or task.across.is_identity:
        for row, column in spread(rows, width * task.channels, lanes):
            yield row, *divmod(column, task.channels)
    else:
        for row, pixel in spread(rows, width, 1):
            yield from ((row, pixel, channel) for channel in k.vectorized(task.channels, lanes))


def sliding(task: Task, tiling: Tiling, out: Sink, x: Source, *tables: Source) -> None:
    """For a short window that slides along the rows, shifted loads cost less than turning the band."""
    down, weights, channels = Taps(task.down, *tables[:2]), tables[2], task.channels
    image, top, left, height, width = _tile(task, tiling)
    margin = task.across.taps // 2 * channels
    start, span = _strip(task, tiling, left - task.across.taps // 2)
    first, lanes = pitch(margin), 2 * tiling.lanes
    band = k.shared((tiling.rows, pitch(first + extents.bounds(span)[1] + margin)), task.working)
    for row, column, total in _down_columns(down, tiling, x, image, top, start, span):
        band[row, first + column] = total
    for edge, beyond, reached in (
        (first, first - margin, start == 0),
        (first + k.lift(span) - channels, first + k.lift(span), start == k.lift(x.extents[2] - span)),
    ):
        for row, column in (point for _ in k.when(reached) for point in spread(height, margin, tiling.lanes)):
            band[row, beyond + column] = band[row, edge + column % channels]
    for row, column in spread(height, width * channels, lanes):
        corner = first - margin + left * channels - start + column

        def tap(_: int, number: Scalar, corner: Scalar = corner) -> tuple[Scalar, Scalar]:
            return weights[number], corner + number * channels

        (total,) = accumulate([nothing(task.working)], task.across.taps, tap, part(band, row).__getitem__)
        out[image, top + row, left * channels + column] = task.rounded(total)


def _strip(task: Task, tiling: Tiling, pixel: Scalar) -> tuple[Scalar, Extent]:
    """Where a block's elements of the old rows start, and how many there are. `pixel` is the first needed."""
    whole = task.across.old * task.channels
    span = extents.minimum(task.across.reach(tiling.pixels) * task.channels, whole)
    return k.minimum(k.maximum(pixel, 0) * task.channels, k.lift(whole - span)), span


def _down_columns(
    down: Taps, tiling: Tiling, x: Source, image: Scalar, top: Scalar, start: Scalar, span: Extent
) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
    """The row, the column and the value of each element of a band that is filtered down its columns."""
    for group, column in spread(tiling.rows // tiling.run, span, tiling.lanes, repeatable=True):

        def element(row: Scalar, column: Scalar = column) -> Scalar:
            return x[image, row, start + column]

        sums = down.sums(top + group * tiling.run, tiling.run, element)
        yield from ((group * tiling.run + offset, column, total) for offset, total in enumerate(sums))


def turning(task: Task, tiling: Tiling, out: Sink, x: Source, *tables: Source) -> None:
    down, across = Taps(task.down, *tables[:2]), Taps(task.across, *tables[2:])
    image, top, left, height, width = _tile(task, tiling)
    filtered = functools.partial(_down_columns, down, tiling, x, image, top)
    band = _along_rows(task, tiling, across, left, width, tiling.rows, filtered)
    for row, column in spread(height, width * task.channels, tiling.lanes):
        out[image, top + row, left * task.channels + column] = task.rounded(band[row, column])


def enlarging(task: Task, tiling: Tiling, out: Sink, x: Source, *tables: Source) -> None:
    """The filters in the other order, so that it is the few old rows that are turned."""
    down, across = Taps(task.down, *tables[:2]), Taps(task.across, *tables[2:])
    image, top, left, height, width = _tile(task, tiling)
    first, rows = down.tap(top, 0)[1], power_of_two(task.down.reach(tiling.rows))

    def copied(start: Scalar, span: Extent) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        for row, column in spread(rows, span, tiling.lanes, repeatable=True):
            yield row, column, x[image, clamped(first + row, task.down.old), start + column]

    band = _along_rows(task, tiling, across, left, width, rows, copied)
    for row, column in spread(height, width * task.channels, tiling.lanes):

        def element(old: Scalar, column: Scalar = column) -> Scalar:
            return band[old - first, column]

        out[image, top + row, left * task.channels + column] = task.rounded(*down.sums(top + row, 1, element))


def _along_rows(
    task: Task,
    tiling: Tiling,
    across: Taps,
    left: Scalar,
    width: Scalar,
    rows: int,
    elements: Callable[..., Any],
) -> k.Buffer:
    """So many rows, filtered. `elements(start, span)` gives the row, column and value of each old element."""
    channels, (start, span) = task.channels, _strip(task, tiling, across.tap(left, 0)[1])
    old, new = (_Band(rows, n, task.working) for n in (extents.bounds(span)[1], tiling.pixels * channels))
    for row, column, value in elements(start, span):
        old.by_rows[row, column] = value
    old.turn(span, back=False)

    together = channels if channels <= MOST_CHANNELS and not task.across.slides else 1  # These share tables.
    run, parts = 8 // power_of_two(together), channels // together
    for group, row in spread(ceil_div(k.index(width), run) * parts, rows, rows):
        first = group // parts * run
        for channel in (group % parts + n for n in range(together)):

            def element(pixel: Scalar, row: Scalar = row, channel: Scalar = channel) -> Scalar:
                return old.by_columns[pixel * channels + channel - start, row]

            for offset, total in enumerate(across.sums(left + first, run, element)):
                new.by_columns[(first + offset) * channels + channel, row] = total
    new.turn(width * channels, back=True)
    return new.by_rows


class _Band:
    """Some rows in a block's own memory, which it can run along either way.

    It has a copy for each way, and transposes squares of them in its registers.
    """

    def __init__(self, rows: int, columns: int, dtype: DType) -> None:
        self.rows, self.side = rows, min(rows, max(4, k.target().lanes(dtype.itemsize)))
        columns = pitch(columns)
        self.by_rows, self.by_columns = k.shared((rows, columns), dtype), k.shared((columns, rows), dtype)

    def turn(self, columns: Scalar, back: bool) -> None:
        source, destination = (self.by_columns, self.by_rows) if back else (self.by_rows, self.by_columns)
        for left in k.serial(0, columns, self.side):
            for top in k.serial(0, self.rows, self.side):
                i, j = (left, top) if back else (top, left)
                square = [source.vector((i + n, j), self.side) for n in range(self.side)]
                for n, vector in enumerate(transposed(square)):
                    destination[j + n, i] = vector
