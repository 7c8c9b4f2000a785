"""Lets a GPU block learn the total of all the blocks before it, within one launch.

Each block posts its own total on a board. The last of every 32 also posts the total of those, and so on up a
tree, so that a block needs at most 31 entries from each level: one for each thread of a subgroup. No chain of
waits is longer than the tree is high, and sums are always made in one order, so results repeat bit for bit.
"""

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.kernel.collectives import neutral
from accy.library.pieces import unsigned
from accy.tensor import build
from accy.tensor.node import Node

# An entry is a word for each 32 bits of its value. This flag shares the word, so the two arrive together.
_POSTED = 1 << 32


def blank_boards(count: Extent, blocks: Extent, dtype: DType) -> Node:
    entries = sum(blocks // SUBGROUP**level for level in range(_levels(blocks)))
    return build.full((count, entries, -(-dtype.itemsize // 4)), 0, dtypes.uint64)


def _levels(blocks: Extent) -> int:
    most = min(extents.bounds(blocks)[1], extents.LONGEST)
    return max(1, -(-(most - 1).bit_length() // (SUBGROUP.bit_length() - 1)))


@k.inline
def total_before(board: k.Buffer, block: Scalar, blocks: Extent, own: Value, combine: str) -> Value:
    """All the threads of one subgroup call this, with their block's `own` total."""
    before, first, is_last = neutral(combine, own.dtype), 0, True
    for level in k.unrolled(_levels(blocks)):
        number = block // SUBGROUP**level
        if is_last & (k.lane() == 0):
            _post(board, first + number, own)
        sibling = neutral(combine, own.dtype)
        if k.lane() < number % SUBGROUP:
            sibling = _awaited(board, first + number - 1 - k.lane(), own.dtype)
        siblings = k.subgroup_reduce(sibling, combine)
        before, own = k.apply(combine, siblings, before), k.apply(combine, siblings, own)
        first = first + k.lift(blocks // SUBGROUP**level)
        is_last = is_last & (number % SUBGROUP == SUBGROUP - 1)
    return before


def _post(board: k.Buffer, entry: Scalar, total: Value) -> None:
    bits = total.bitcast(unsigned(total.dtype)).astype(dtypes.uint64)
    for word in range(board.shape[1]):
        board.atomic("add", (entry, word), bits >> 32 * word & _POSTED - 1 | _POSTED)


@k.inline
def _awaited(board: k.Buffer, entry: Scalar, dtype: DType) -> Value:
    bits = k.convert(0, dtypes.uint64)
    for word in k.unrolled(board.shape[1]):
        found = k.convert(0, dtypes.uint64)
        while found == 0:
            found = board.peek((entry, word))
        bits |= found - _POSTED << 32 * word
    return bits.astype(unsigned(dtype)).bitcast(dtype)
