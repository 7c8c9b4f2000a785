"""Proves that an array over pairs is the same, or just changes sign, when rows and columns trade places.

`a - b` is exactly `-(b - a)`, but for the sign of a zero. So an odd value is followed only through ops that
cannot tell the two zeros apart, and into a square or an absolute value, which is exactly even.
"""

from accy.compiler.simplify import POINTWISE
from accy.tensor import build
from accy.tensor.node import Node
from accy.transforms.dependence import upstream

EVEN, ODD, NEITHER = 1, -1, 0

_COMMUTATIVE = frozenset(
    {"add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"}
)


def parity(x: Node, rows: int) -> int:
    """Of an array whose rows are the axis `rows`, and whose columns are the next."""
    swap = {rows: rows + 1, rows + 1: rows}

    def are_mirrors(a: Node, b: Node) -> bool:
        alike = a.op == b.op == "broadcast" and a.operands == b.operands
        return alike and tuple(swap.get(axis, axis) for axis in a.params["axes"]) == b.params["axes"]

    def of(x: Node) -> int:
        if x.op == "broadcast" and swap.keys().isdisjoint(x.params["axes"]):
            return EVEN
        keeps_axes = x.op == "broadcast" and x.params["axes"][: rows + 2] == tuple(range(rows + 2))
        is_short_sum = x.op == "reduce" and x.params["combine"] == "add" and x.params["axes"][0] > rows + 1
        if not (x.op in POINTWISE or keeps_axes or is_short_sum):
            return NEITHER
        if len(x.operands) == 2 and are_mirrors(*x.operands):
            return ODD if x.op == "subtract" else EVEN if x.op in _COMMUTATIVE else NEITHER
        return _combined(x, [found.get(operand, NEITHER) for operand in x.operands])

    found: dict[Node, int] = {}
    for node in upstream([x]):
        if not isinstance(node.types, tuple) and node.shape[: rows + 2] == x.shape[: rows + 2]:
            found[node] = of(node)
    return found[x]


def _combined(x: Node, parities: list[int]) -> int:
    if NEITHER in parities or ODD not in parities:
        return min(parities, key=abs)
    if x.dtype.kind != "f":
        return NEITHER
    if x.op == "abs" or (x.op == "multiply" and x.operands[0] is x.operands[1]):
        return EVEN
    if x.op == "select":
        arms = zip(x.operands[1:], parities[1:], strict=True)
        return ODD if all(sign == ODD or build.scalar_value(y) == 0 for y, sign in arms) else NEITHER
    is_scaled = (x.op == "multiply" and EVEN in parities) or (x.op == "divide" and parities == [ODD, EVEN])
    is_linear = x.op in ("add", "subtract", "negative", "broadcast", "reduce") and EVEN not in parities
    return ODD if is_scaled or is_linear else NEITHER
