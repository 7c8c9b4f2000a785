"""Updates to a table, as every way to apply them sees them."""

from collections.abc import Callable
from dataclasses import dataclass

from accy import kernel as k
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.library.family import Source
from accy.library.pieces import position_dtype, unsigned
from accy.tensor.node import Node


@dataclass(frozen=True)
class Updates:
    """`count` rows of `width` elements, for a table of `rows` rows."""

    combine: str | None
    rows: Extent
    width: Extent
    count: Extent
    locate: Callable[..., Value]
    """From an update's key and any further Sources, its row. One that is out of range drops it."""
    uniform: bool = False
    """Whether all the amounts are the same, as they are in a count."""
    batches: Extent = 1
    """They fall into so many equal parts, of which no two share a row."""

    def located(self, key: Value, *rest: Source, spare: Scalar = 0) -> Value:
        """A key's row, or else one from `rows` to `rows + spare`."""
        row = self.locate(key, *rest)
        bits = unsigned(row.dtype)
        limit = k.convert(k.lift(self.rows) + spare, bits)
        return k.minimum(row.bitcast(bits), limit).astype(position_dtype(self.rows))

    def row(self, number: Scalar, keys: Source, *rest: Source, spare: Scalar = 0) -> Value:
        return self.located(keys[number], *rest, spare=spare)

    def prefetch(self, number: Scalar, amounts: Source, keys: Source) -> None:
        keys.prefetch(number)
        amounts.prefetch((number, 0))


def is_uniform(amounts: Node) -> bool:
    while amounts.op in ("reshape", "broadcast", "convert"):
        (amounts,) = amounts.operands
    return amounts.type.size == 1
