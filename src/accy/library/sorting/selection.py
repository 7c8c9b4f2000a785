"""Picks the least keys of each row on a CPU, without sorting the rest.

The range of the keys is halved again and again, and only those in the half with the last one wanted are kept.
That is a quickselect whose pivots no order of the input can spoil.
"""

from collections.abc import Callable

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, estimate
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library.family import Sink, Source
from accy.library.pieces import (
    append,
    call,
    cpu_rows,
    first_lanes,
    how_many,
    lane_numbers,
    lanes_total,
    part,
    row_vector,
    vectors,
)
from accy.tensor.node import Node, Type

# A shorter row is sorted sooner, and so is one of which a larger part is wanted.
_SHORTEST, _LEAST_RATIO = 256, 2
# Up to this length, a core's own scratch space serves all its rows, and a row is too short to share out.
_CACHED = 1 << 17
# So many cores sort a row in the time that one picks from it.
_SORTING_CORES = 6


def pays(rows: Extent, length: Extent, count: Extent, target: Target) -> bool:
    worthwhile = estimate(length) >= max(_SHORTEST, _LEAST_RATIO * estimate(count))
    busy = estimate(length) <= _CACHED or _SORTING_CORES * estimate(rows) >= target.cores
    return "compress" in target.features and worthwhile and busy and extents.at_most(length, 2**30)


def least(keys: Node, count: Extent, target: Target) -> Node:
    """The positions of the `count` keys that a stable sort puts first. Those of equal keys ascend."""
    rows, length = keys.shape
    room = 0 if extents.at_most(length, _CACHED) else length + 2 * target.lanes(keys.dtype.itemsize)
    results = [Type(dtypes.int64, (rows, count)), Type(keys.dtype, (rows, room))]
    return call(_select, count, results, keys, reads=(2,), buffers=1)[0]


@k.inline
def _select(count: Extent, out: Sink, scratch: k.Buffer, keys: Source) -> None:
    (rows, length), dtype, lanes = keys.extents, keys.dtype, k.target().lanes(keys.dtype.itemsize)
    own = k.shared(extents.bounds(length)[1] + 2 * lanes, dtype) if scratch.extents[1] == 0 else None
    for (row,) in cpu_rows(rows * extents.minimum(count, 1), length):
        live = own or part(scratch, row)

        def given(start: Scalar, present: Scalar) -> Value:
            return row_vector(keys, row, start, lanes, present, k.convert(0, dtype))

        # The keys below the greatest one wanted are listed first, and then enough of those that equal it.
        limit, ties = _greatest_wanted(live, _keep(live, k.lift(length), given, lambda _: True), count)
        end, first_tie = k.convert(0, dtypes.int64), k.lift(count) - ties + lanes
        last_tie = first_tie
        for start, present in vectors(length, lanes):
            x, inside = given(start, present), first_lanes(present, lanes, dtype)
            positions = [lane_numbers(lanes, dtype) + k.convert(start, dtype)]
            end = append([live], end, positions, inside & (x < limit))
            if how_many(x == limit) > 0 and last_tie < first_tie + ties:
                last_tie = append([live], last_tie, positions, inside & (x == limit))
        for i in k.vectorized(count, lanes):
            out[row, i] = k.where(i < end, live[i], live[i + lanes])


Kept = tuple[Value, Value, Value]
"""How many keys are left, and the least and the greatest of them."""


@k.inline
def _keep(
    live: k.Buffer, size: Scalar, given: Callable[[Scalar, Scalar], Value], wanted: Callable[[Value], Scalar]
) -> Kept:
    lanes, end = k.target().lanes(live.dtype.itemsize), k.convert(0, dtypes.int64)
    high, low = (k.pack([k.convert(limit, live.dtype)] * lanes) for limit in dtypes.limits(live.dtype))
    for start, present in vectors(size, lanes):
        x = given(start, present)
        mask = wanted(x) & first_lanes(present, lanes, live.dtype)
        end = append([live], end, [x], mask)
        low, high = k.where(mask, min(low, x), low), k.where(mask, max(high, x), high)
    return end, lanes_total(low, "minimum"), lanes_total(high, "maximum")


@k.inline
def _greatest_wanted(live: k.Buffer, kept: Kept, count: Extent) -> tuple[Value, Value]:
    """The greatest of the `count` least keys, and how many of those equal it."""
    (size, low, high), wanted = kept, k.convert(count, dtypes.int64)
    lanes = k.target().lanes(live.dtype.itemsize)
    while low < high:
        middle, below = (low & high) + ((low ^ high) >> 1), k.convert(0, dtypes.int64)
        for start, present in vectors(k.assume(size, 0, live.size), lanes):
            below += how_many((live.vector(start, lanes) <= middle) & first_lanes(present, lanes, live.dtype))
        upper = below < wanted
        wanted -= k.where(upper, below, 0)
        size, low, high = _keep(
            live,
            k.assume(size, 0, live.size),
            lambda start, _: live.vector(start, lanes),
            lambda x: (x > middle) == upper,
        )
    return low, wanted
