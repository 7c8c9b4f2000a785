"""Makes a sort of floats stable after the fact, on a CPU.

Equal floats are alike, but for the two zeros and the many NaNs. A row that has those gets them again from its
input, in their first order. For any other row this costs one bisection.
"""

from collections.abc import Callable

from accy import kernel as k
from accy.kernel import Scalar, Value
from accy.library.family import Source
from accy.library.pieces import bisect, call, cpu_rows, lowest_bit, part, row_vector, signed, vectors
from accy.tensor.node import Node

# A bisection takes about as long as a pass over this many elements.
_ROW_WORK = 128


def with_ties_restored(ordered: Node, x: Node, descending: bool) -> Node:
    """`ordered` is `x` sorted by its exact keys."""
    return call(_restore_ties, descending, [x.type], ordered, x, reads=(0,), buffers=1, updated=1)[0]


@k.inline
def _restore_ties(descending: bool, ordered: k.Buffer, x: Source) -> None:
    rows, length = ordered.shape
    for (row,) in cpu_rows(k.index(rows), _ROW_WORK):
        if length > 0:
            _restore_row(part(ordered, row), x, row, descending)


@k.inline
def _restore_row(line: k.Buffer, x: Source, row: Scalar, descending: bool) -> None:
    (length,) = line.shape
    turn = bisect(0, length, lambda i: (line[i].bitcast(signed(line.dtype)) < 0) != descending)
    if turn > 0 and turn < length and line[turn - 1] == 0 and line[turn] == 0:
        _copy_those(line, bisect(0, turn, lambda i: line[i] != 0), x, row, lambda value: value == 0)
    extreme = line[0 if descending else length - 1]
    if extreme != extreme:
        first = 0 if descending else bisect(0, length, lambda i: line[i] == line[i])
        _copy_those(line, first, x, row, lambda value: value != value)


@k.inline
def _copy_those(
    line: k.Buffer, place: Scalar, x: Source, row: Scalar, wanted: Callable[[Value], Value]
) -> None:
    lanes = k.target().lanes(max(4, line.dtype.itemsize))
    for start, count in vectors(line.shape[0], lanes):
        staged = k.local(lanes, line.dtype)
        staged[0] = row_vector(x, row, start, lanes, count, k.convert(1, line.dtype))
        found = k.lane_bits(wanted(staged.vector(0, lanes)))
        while found != 0:
            line[place] = staged[lowest_bit(found)]
            place, found = place + 1, found & (found - 1)
