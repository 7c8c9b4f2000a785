"""Loops and branches for the interpreters that add something to some values: a tangent, or a batch axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from accy.base.extents import Extent
from accy.tensor.interpreter import Copier, Interpreter
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.flags import Flags


class Lifting(Interpreter):
    """A body is recorded once, so which of its results are lifted is settled first, by `lifted_results`."""

    def lifted_results(self, node: Node, operands: Sequence[Any]) -> Flags:
        raise NotImplementedError

    def lifted(self, values: Sequence[Any]) -> Flags:
        raise NotImplementedError

    def pack(self, values: Sequence[Any], flags: Flags, stacked: bool = False) -> Nodes:
        """The nodes of `values`, lifting the flagged ones. If `stacked`, the first axis must stay first."""
        raise NotImplementedError

    def unpack(self, nodes: Nodes, flags: Flags, stacked: bool = False) -> list[Any]:
        raise NotImplementedError

    def scan(self, node: Node, *operands: Any, body: Program, length: Extent, reverse: bool, **_: Any) -> Any:
        init, xs, whole = control.scan_groups(node, operands)
        flags = self.lifted_results(node, operands)
        carried, mapped, stacked = flags[: len(init)], self.lifted(xs), flags[len(init) :]

        def step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
            results = self.run(body, [*self.unpack(carry, carried), *self.unpack(x, mapped), *whole])
            return self.pack(results[: len(init)], carried), self.pack(results[len(init) :], stacked)

        final, ys = control.scan(step, self.pack(init, carried), self.pack(xs, mapped, True), length, reverse)
        return self.unpack(final, carried) + self.unpack(ys, stacked, True)

    def while_loop(self, node: Node, *operands: Any, test: Program, body: Program) -> Any:
        carried = self.lifted_results(node, operands)
        init, whole = operands[: len(carried)], operands[len(carried) :]

        def call(program: Program, flags: Flags, carry: Nodes) -> Nodes:
            return self.pack(self.run(program, [*self.unpack(carry, carried), *whole]), flags)

        final = control.while_loop(
            lambda carry: call(test, [False], carry)[0],
            partial(call, body, carried),
            self.pack(init, carried),
        )
        return self.unpack(final, carried)

    def cond(self, node: Node, predicate: Any, *operands: Any, if_true: Program, if_false: Program) -> Any:
        flags = self.lifted_results(node, [predicate, *operands])

        def call(branch: Program) -> Nodes:
            return self.pack(self.run(branch, operands), flags)

        (holds,) = self.pack([predicate], [False])
        return self.unpack(control.cond(holds, partial(call, if_true), partial(call, if_false)), flags)


class Reopener(Lifting, Copier):
    """Lifts nothing. It records every body anew, so that what it builds there may use values from outside."""

    def lifted_results(self, node: Node, operands: Sequence[Node]) -> Flags:
        assert isinstance(node.types, tuple)
        return [False] * len(node.types)

    def lifted(self, values: Sequence[Node]) -> Flags:
        return [False] * len(values)

    def pack(self, values: Sequence[Node], flags: Flags, stacked: bool = False) -> list[Node]:
        return list(values)

    def unpack(self, nodes: Nodes, flags: Flags, stacked: bool = False) -> list[Node]:
        return list(nodes)
