"""Makes the last of several updates to one place win on a GPU, whose threads write in no order."""

from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.library.indexing import row_numbers
from accy.library.pieces import position_dtype
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.primitives import Axes

# With up to so many rows for each update, the rows fetch their updates.
_DENSE = 2
# With more for each, and more than so many in all, a sort of the updates is quicker than a table of the rows.
_SPARSE, _MANY_ROWS = 8, 1 << 22


def last_wins(x: Node, updates: Node, *indices: Node, axes: Axes) -> Node:
    """The scatter that sets these updates in order, from ops that need no order."""
    lengths, count, leading = p.lengths(x, axes), indices[0].type.size, tuple(range(len(axes)))
    rows, updates = extents.size(lengths), build.reshape(updates, (count, *updates.shape[indices[0].ndim :]))
    first, *rest = flat = [build.reshape(index, (count,)) for index in indices]
    numbers = build.convert(p.iota(shape=(count,), axis=0), position_dtype(count))
    if estimate(rows) > max(_SPARSE * estimate(count), _MANY_ROWS):
        row = build.convert(row_numbers(flat, lengths), position_dtype(rows))
        order = p.argsort(row, axis=0, descending=False)
        updates, row, first, *rest = (p.gather(y, order, axes=(0,)) for y in (updates, row, *flat))
        following = p.gather(row, numbers + 1, axes=(0,))
        wins = build.elementwise("not_equal", row, following) | (numbers >= count - 1)
    else:
        nothing = build.full(lengths, -1, numbers.dtype)
        last = p.scatter(nothing, numbers, *flat, axes=leading, combine="maximum", unique=False)
        if axes == leading and estimate(rows) <= _DENSE * estimate(count):
            return build.where(
                build.broadcast(last >= 0, x.shape, axes), p.gather(updates, last, axes=(0,)), x
            )
        wins = build.elementwise("equal", p.gather(last, *flat, axes=leading), numbers)
    first = build.where(wins, build.convert(first, dtypes.int64), -1)
    return p.scatter(x, updates, first, *rest, axes=axes, combine=None, unique=True)
