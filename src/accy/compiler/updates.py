"""Which values read an array that is also updated, and so have to come first if the update is to be in place.

Otherwise a step such as `x.at[i].set(x[j])` would copy the whole of `x`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from accy.base.extents import estimate
from accy.tensor.node import Node
from accy.tensor.program import Program


def updated_operands(node: Node) -> tuple[Node, ...]:
    if node.op == "custom_call":
        return node.operands[: node.params["instance"].updated]
    return node.operands[:1] if node.op == "scatter" else ()


class Updates:
    """Sets of updates are kept as bits. `is_stored` says which nodes have a buffer in any case."""

    def __init__(
        self, program: Program, underlying: Callable[[Node], Node], is_stored: Callable[[Node], bool]
    ) -> None:
        self._waits_for: dict[Node, int] = defaultdict(int)
        self._reads: dict[Node, int] = defaultdict(int)
        """The updates whose arrays it would read, wherever it is computed."""
        self._sizes: list[int] = []
        changing: dict[Node, int] = defaultdict(int)
        for node in program.nodes:
            for x in updated_operands(node):
                bit = 1 << len(self._sizes)
                self._sizes.append(estimate(x.type.size))
                changing[underlying(x)] |= bit
                self._waits_for[node] |= bit
        for node in program.nodes if changing else ():
            for x in node.operands:
                self._waits_for[node] |= self._waits_for[x]
                self._reads[node] |= changing[x] | (0 if is_stored(x) else self._reads[x])

    def must_precede(self, node: Node, users: Iterable[Node]) -> bool:
        """Whether it takes a small part of an array, for an update or for what follows that array's."""
        early = self._reads[node] & ~self._waits_for[node]
        clashes = (early if updated_operands(x) else early & self._waits_for[x] for x in users if early)
        size = estimate(node.type.size)
        return any(bits and 2 * size <= self._sizes[bits.bit_length() - 1] for bits in clashes)
