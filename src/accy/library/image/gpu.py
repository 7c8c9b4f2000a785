"""The GPU kernel that filters an image down its columns and then along its rows.

A block filters a band down its columns, straight from the image, into shared memory. A thread makes a run of
rows for four columns, so that loads and their addresses are few beside the products. Along the rows, a window
that slides is read as vectors, once for a run of neighbours. A table's weights are read once for a column.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Sink, Source
from accy.library.image.task import Taps, Task
from accy.library.windows import accumulate, clamped, nothing, spread

_VECTOR = 4
# The neighbours in a row that a thread makes with a sliding window.
_ALONG = 16
# An image of so many bands has a second copy of the code, for those that need no clamping.
_MANY_BANDS = 16


@dataclass(frozen=True)
class Band:
    rows: int
    span: int
    """The old elements of each row that a block reads."""
    run: int
    threads: int


_NARROW = Band(32, 64, 8, 64), Band(16, 128, 8, 64)
_WIDE = Band(16, 256, 8, 128), Band(16, 512, 8, 256), Band(8, 1024, 8, 256), Band(4, 2048, 4, 256)


def bands(task: Task, target: Target) -> Iterator[Band]:
    """Those that take whole rows, or else are wide, and not mostly the margin that they share with others."""
    for band in _NARROW + _WIDE:
        made, margin = _made(task, band), task.across.taps * task.channels
        itemsize = task.working.itemsize + task.dtype.itemsize * task.across.slides
        fits = band.rows * (band.span + 16) * itemsize <= target.shared_bytes
        whole = extents.at_most(task.across.new * task.channels, made)
        if fits and (whole or (made > 0 and band in _WIDE and 4 * margin <= band.span)):
            yield band


def _margin(task: Task) -> int:
    return -(-(task.across.taps // 2 * task.channels) // _VECTOR) * _VECTOR


def _made(task: Task, band: Band) -> int:
    """The new elements of each row that a block makes."""
    if task.across.slides:
        return (band.span - 2 * _margin(task)) // _ALONG * _ALONG
    most, room = estimate(task.across.new), (band.span - _VECTOR + 1) // task.channels
    pixels = min(int((room - task.across.taps + 1) * most / estimate(task.across.old)), most)
    while pixels > 0 and task.across.reach(pixels) > room:
        pixels -= 1
    return (pixels if pixels == most or pixels < 32 else pixels // 8 * 8) * task.channels


@k.inline
def banded(task: Task, band: Band, out: Sink, x: Source, *tables: Source) -> None:
    down, across, channels = Taps(task.down, *tables[:2]), Taps(task.across, *tables[2:]), task.channels
    made, width = _made(task, band), task.across.new * channels
    image, top, left = k.blocks(task.batch, ceil_div(task.down.new, band.rows), ceil_div(width, made))
    k.threads(band.threads)
    top, left = top * band.rows, left * made
    rows, columns = min(k.lift(task.down.new) - top, band.rows), min(k.lift(width) - left, made)
    origin = left - _margin(task)
    if not task.across.slides:
        origin = across.tap(left // channels, 0)[1] * channels // _VECTOR * _VECTOR
    held = k.shared((band.rows, band.span + _VECTOR), task.working)

    def old(row: Scalar, column: Scalar) -> Value:
        return x[image, row, column]

    def give(row: Scalar, column: Scalar, total: Value) -> None:
        out[image, top + row, left + column] = total

    reach, tall = task.down.taps // 2, task.down.slides and estimate(task.down.new) >= _MANY_BANDS * band.rows
    if tall and top >= reach and top + band.rows + reach <= k.lift(task.down.old):
        _down_columns(band, held, down, old, top, origin, x.extents[2], inside=True)
    else:
        _down_columns(band, held, down, old, top, origin, x.extents[2], inside=False)
    k.barrier()
    if task.across.slides:
        _repeat_edges(task, held, origin, k.lift(width))
        new = _slid(task, band, held, across.weights, made)
        lanes = math.gcd(16 // task.dtype.itemsize, extents.multiple(width))
        run = min(band.rows, power_of_two(band.rows * made // (lanes * 2 * band.threads)))
        for group, column in spread(band.rows // run, columns, lanes):
            _give(give, group * run, rows, column, [new[group * run + i, column] for i in k.unrolled(run)])
        return
    run = min(band.rows, power_of_two(band.rows * made // (2 * band.threads)))
    for group, column in spread(band.rows // run, columns, 1):
        pixel, channel = divmod(left + column, channels)

        def tap(offset: int, number: Scalar) -> tuple[Scalar, Scalar]:
            weight, place = across.tap(pixel, number)
            return weight, (group * run + offset) * held.extents[1] + place * channels + channel - origin

        sums = accumulate(
            [nothing(task.working)] * run, task.across.taps, tap, held.reshape(held.size).__getitem__
        )
        _give(give, group * run, rows, column, [*map(task.rounded, sums)])


def _give(
    give: Callable[..., None], first: Scalar, rows: Scalar, column: Scalar, values: list[Value]
) -> None:
    for offset, value in enumerate(values):
        for row in k.below(first + offset, rows):
            give(row, column, value)


def _down_columns(
    band: Band,
    held: k.Buffer,
    down: Taps,
    old: Callable[..., Value],
    top: Scalar,
    origin: Scalar,
    width: Extent,
    inside: bool,
) -> None:
    """A thread's columns are one vector if the rows are aligned, and otherwise lie apart."""
    lanes, apart = math.gcd(_VECTOR, extents.multiple(width)), band.span // _VECTOR
    for group, member in spread(band.rows // band.run, apart, 1):
        places = [(member + n * apart) * lanes for n in range(_VECTOR // lanes)]
        starts = [clamped((origin + place) // lanes, width // lanes) * lanes for place in places]

        def four(row: Scalar, starts: list[Scalar] = starts) -> Value:
            parts = [
                k.vector_of(functools.partial(lambda i, lane: old(row, i + lane), i), held.dtype, lanes)
                for i in starts
            ]
            return k.pack([part[lane] for part in parts for lane in range(lanes)])

        for offset, totals in enumerate(down.sums(top + group * band.run, band.run, four, inside, _VECTOR)):
            for n, place in enumerate(places):
                held[group * band.run + offset, place] = k.permute(
                    totals, totals, range(n * lanes, (n + 1) * lanes)
                )


@k.inline
def _repeat_edges(task: Task, held: k.Buffer, origin: Scalar, width: Scalar) -> None:
    (rows, pitch), channels = held.extents, task.channels
    margin, end = task.across.taps // 2 * channels, width - origin
    if origin < 0 or end < pitch - _VECTOR:
        for row, column in spread(rows, margin, 1):
            if column - margin - origin >= 0:
                held[row, column - margin - origin] = held[row, column % channels - origin]
            if end + column < pitch:
                held[row, end + column] = held[row, end - channels + column % channels]
        k.barrier()


def _slid(task: Task, band: Band, held: k.Buffer, weights: Source, made: int) -> k.Buffer:
    """Neighbouring threads take different rows, which start in different banks."""
    skipped, unit = _margin(task) - task.across.taps // 2 * task.channels, 16 // task.dtype.itemsize
    new = k.shared((band.rows, (made // unit | 1) * unit), task.dtype)
    for number, row in spread(made // _ALONG, band.rows, 1):
        vector = functools.cache(lambda place, row=row: held.vector((row, place * _VECTOR), _VECTOR))

        def tap(
            offset: int, step: Scalar, first: Scalar = number * _ALONG + skipped
        ) -> tuple[Scalar, Scalar]:
            return weights[step], first + offset + step * task.channels

        def element(place: Scalar, vector: Callable[..., Value] = vector) -> Value:
            return vector(k.index(place // _VECTOR))[place % _VECTOR]

        sums = accumulate([nothing(task.working)] * _ALONG, task.across.taps, tap, element)
        new[row, number * _ALONG] = task.rounded(k.pack(sums))
    k.barrier()
    return new
