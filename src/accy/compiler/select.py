"""Makes a Program fit its target: families stand in for the ops that they serve, and what one kernel could
not do well is split into steps that it can."""

from typing import Any

from accy.base import dtypes
from accy.compiler.simplify import POINTWISE, simplify
from accy.compiler.splitting import Splitter
from accy.compiler.stages import CONTROL
from accy.kernel.hardware import Target
from accy.library.claims import claim
from accy.library.family import Descriptor
from accy.library.overwriting import last_wins
from accy.tensor import build
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, record


def select(program: Program, target: Target) -> Program:
    return _Selector(target).rewrite(program)


class _Selector(Rewriter):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.copied: set[Node] = set()
        self.splitter = Splitter(target)
        self.within: list[Descriptor] = []
        """A user's function may call the op that it is registered for, and then gets the next best kernel."""

    def rewrite(self, program: Program) -> Program:
        self.copied |= _copied_whole(program, self.target)
        self.splitter.survey(program)
        return super().rewrite(program)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        found = claim(node, self.target, self.within, built_in=node.op != "transpose" or node in self.copied)
        if found is None:
            return super().evaluate(node, *operands)
        self.within.append(found.choice.descriptor)
        results = self.run(found.expansion(self.target), operands)
        self.within.pop()
        return results if isinstance(node.types, tuple) else results[0]

    def composite(self, node: Node, *operands: Node, definition: Program, **_: Any) -> list[Node]:
        """One that an expansion used, and that nothing claims."""
        return self.run(simplify(definition, self.target), operands)

    def reduce(self, node: Node, x: Node, *, combine: str, axes: Axes) -> Node:
        return self.splitter.reduce(x, combine, axes)

    def scatter(
        self,
        node: Node,
        x: Node,
        updates: Node,
        *indices: Node,
        axes: Axes,
        combine: str | None,
        unique: bool,
    ) -> Node:
        if unique:
            return rebuild(node, x, updates, *indices)
        if combine in ("add", "multiply") and x.dtype in dtypes.HALVES:
            return build.convert(rebuild(node, build.widen(x), build.widen(updates), *indices), x.dtype)
        if combine is not None or not self.target.gpu:
            return rebuild(node, x, updates, *indices)
        operands = x, updates, *indices
        in_order = record(lambda *xs: [last_wins(*xs, axes=axes)], [operand.type for operand in operands])
        return self.run(in_order, operands)[0]


def _copied_whole(program: Program, target: Target) -> set[Node]:
    """The nodes whose every element goes, in order, into a buffer. Other users can follow any layout."""
    adapting: set[Node] = set()
    # On a GPU, the transposes of what is materialized are left for the kernels' own to cancel.
    storing = CONTROL if target.gpu else CONTROL | {"materialize"}
    for node in reversed(program.nodes):
        in_order = node.op in POINTWISE or node.op in ("reshape", "concatenate")
        if (node in adapting or not in_order) and node.op not in storing:
            adapting.update(node.operands)
    return set(program.nodes) - adapting
