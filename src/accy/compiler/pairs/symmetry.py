"""Finds the mirror image of an array over pairs, with rows and columns swapped, in what the array computes.

`a - b` is exactly `-(b - a)`, but for the sign of a zero. So an odd value is followed only through ops that
cannot tell the two zeros apart, and into a square or an absolute value, which is exactly even.
"""

import math
from collections.abc import Mapping

from accy.compiler.simplify import POINTWISE
from accy.tensor import build
from accy.tensor.interpreter import rebuild
from accy.tensor.node import Node
from accy.transforms.dependence import upstream

EVEN, ODD, NEITHER = 1, -1, 0

_COMMUTATIVE = frozenset(
    {"add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"}
)


class Mirror:
    """For the array `x`, whose rows are the axis `rows` and whose columns are the next."""

    def __init__(self, x: Node, rows: int) -> None:
        self.x, self.swap = x, {rows: rows + 1, rows + 1: rows}
        self.leading = tuple(range(rows + 2))
        self.parities: dict[Node, int] = {}
        self.signs: dict[Node, int] = {}
        """Of the nodes whose images take at most a few more products, such as a force weighted by a mass."""
        for node in upstream([x]):
            if not isinstance(node.types, tuple) and node.shape[: rows + 2] == x.shape[: rows + 2]:
                self.parities[node] = self.parity(node)
                self.signs[node] = self.parities[node] or self.sign(node)

    def is_one_sided(self, x: Node) -> bool:
        return x.op == "broadcast" and len(self.swap.keys() & x.params["axes"]) == 1

    def keeps_axes(self, x: Node) -> bool:
        return x.op == "broadcast" and x.params["axes"][: len(self.leading)] == self.leading

    def are_images(self, a: Node, b: Node) -> bool:
        alike = a.op == b.op == "broadcast" and a.operands == b.operands
        return alike and tuple(self.swap.get(axis, axis) for axis in a.params["axes"]) == b.params["axes"]

    def parity(self, x: Node) -> int:
        if x.op == "broadcast" and self.swap.keys().isdisjoint(x.params["axes"]):
            return EVEN
        is_short_sum = (
            x.op == "reduce" and x.params["combine"] == "add" and x.params["axes"][0] not in self.leading
        )
        if not (x.op in POINTWISE or self.keeps_axes(x) or is_short_sum):
            return NEITHER
        if len(x.operands) == 2 and self.are_images(*x.operands):
            return ODD if x.op == "subtract" else EVEN if x.op in _COMMUTATIVE else NEITHER
        return _combined(x, [self.parities.get(operand, NEITHER) for operand in x.operands])

    def sign(self, x: Node) -> int:
        if self.is_one_sided(x):
            return EVEN
        if x.op in ("multiply", "negative") or self.keeps_axes(x):
            return math.prod(self.signs.get(operand, NEITHER) for operand in x.operands)
        if x.op == "divide" and (
            self.parities.get(x.operands[1]) == EVEN or self.is_one_sided(x.operands[1])
        ):
            return self.signs.get(x.operands[0], NEITHER)
        if (
            x.op == "select"
            and self.parities.get(x.operands[0]) == EVEN
            and build.scalar_value(x.operands[2]) == 0
        ):
            return self.signs.get(x.operands[1], NEITHER)
        return NEITHER

    def image(self, values: Mapping[Node, Node]) -> Node:
        """What gives the image when multiplied by `signs[x]`, from other `values` for the nodes."""
        images: dict[Node, Node] = {}
        for node in filter(self.signs.get, upstream([self.x])):
            if self.parities[node]:
                images[node] = values[node]
            elif self.is_one_sided(node):
                images[node] = build.transpose(values[node], [self.swap.get(a, a) for a in range(node.ndim)])
            else:
                images[node] = rebuild(node, *map(images.__getitem__, node.operands))
        return images[self.x]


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
