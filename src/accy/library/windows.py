"""What stencils, image filters and convolutions share: weighted sums over a window, and their loops."""

import functools
from collections.abc import Callable, Iterator

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.schedules import power_of_two, team

GPU_THREADS = 256

WRITTEN_OUT = 12
"""Taps in one pass of a loop. Fewer than twice as many are ever written out, whatever the radius."""

Tap = Callable[[int, Scalar], tuple[Scalar, Scalar]]
"""From the numbers of a sum and of one of its taps, to a weight and the position of what it multiplies."""


@k.inline
def accumulate(sums: list[Scalar], taps: int, tap: Tap, element: Callable[[Scalar], Scalar]) -> list[Scalar]:
    """`sums` with all their taps added. An element that several need is loaded once."""
    passes = taps // WRITTEN_OUT if taps >= 2 * WRITTEN_OUT else 0
    for number in range(passes):
        sums = _added(sums, number * WRITTEN_OUT, WRITTEN_OUT, tap, element)
    return _added(sums, passes * WRITTEN_OUT, taps - passes * WRITTEN_OUT, tap, element)


def _added(
    sums: list[Scalar], first: Scalar, count: int, tap: Tap, element: Callable[[Scalar], Scalar]
) -> list[Scalar]:
    """Goes by diagonals, so that in a sliding window all uses of an element follow its load."""
    sums, loaded = list(sums), functools.cache(lambda position: element(k.lift(position)))
    for diagonal in range(len(sums) + count - 1):
        for number in range(max(0, diagonal - count + 1), min(len(sums), diagonal + 1)):
            weight, position = tap(number, first + diagonal - number)
            sums[number] = k.fma(weight, loaded(k.index(position)), sums[number])
    return sums


def nothing(dtype: DType) -> Value:
    """The sum of no terms. Unlike 0.0, this leaves the sign of a first term as it is, and so folds away."""
    return k.convert(-0.0 if dtype in dtypes.FLOATS else 0, dtype)


def pitch(length: int, lanes: int = 16) -> int:
    """Room for a row: an odd number of whole vectors, which spreads a column over a cache's sets."""
    return (-(-length // lanes) | 1) * lanes


def clamped(i: Scalar, length: Extent) -> Scalar:
    return k.minimum(k.maximum(i, 0), k.lift(length - 1))


@k.loop
def spread(
    rows: Scalar, columns: Scalar, lanes: int, repeatable: bool = False
) -> Iterator[tuple[Scalar, Scalar]]:
    """Shares a grid among a GPU block's threads, or runs it in turn on a CPU, in vectors of `lanes` columns.

    If a point may be repeated, the last vector overlaps the one before it, and needs no mask.
    """
    rows, columns = k.lift(k.index(rows)), k.lift(k.index(columns))
    height, width = (extents.bounds(k.index(n))[1] for n in (rows, columns))
    if k.target().gpu:
        thread, threads = team()
        vectors = -(-width // lanes)
        for step in k.serial(extents.ceil_div(height * vectors, threads)):
            down, across = divmod(step * threads + thread, vectors)
            for row in k.below(down, rows):
                yield from ((row, column) for column in k.chunk(across, columns, lanes))
        return
    lanes = min(lanes, power_of_two(width + 1) // 2 if repeatable else power_of_two(width))
    for row in k.serial(rows):
        if repeatable and extents.at_most(lanes, k.index(columns)):
            for start in k.serial(0, columns, lanes):
                yield from ((row, k.minimum(start, columns - lanes) + lane) for lane in k.lanes(lanes))
        else:
            yield from ((row, column) for column in k.vectorized(columns, lanes))
