"""Takes the preparation of operands that do not change out of the code that runs again and again.

A family asks for its own layout of an operand with `materialize`. If that operand comes only from a loop's
invariants, it is made before the loop. If it comes only from a function's constants, it becomes one more
parameter, which is made when the function is compiled. Nothing else is kept, as each is a second copy.
"""

from collections.abc import Iterable
from typing import Any

from accy.base import extents
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, has_bodies
from accy.transforms.dependence import between, replay

_MOST_GROWTH = 4
"""A prepared array may be so many times as large as those that it is made from."""


class Constants:
    """Some parameters, and what follows from them alone by plain ops that cannot fail."""

    def __init__(self, parameters: Iterable[Node] = ()) -> None:
        self.sources: dict[Node, tuple[Node, ...]] = {}
        self.assume(parameters)

    def assume(self, parameters: Iterable[Node]) -> None:
        self.sources |= {x: (x,) for x in parameters if not extents.symbols(*x.shape)}

    def see(self, node: Node) -> bool:
        """Adds the node if it is one. Tables are not, since a Program's text leaves out their elements."""
        if not self.sources or not all(x in self.sources for x in node.operands):
            return False
        is_table = node.op == "constant" and node.ndim > 0
        if (
            is_table
            or isinstance(node.types, tuple)
            or node.op == "check"
            or Program((), (node,), ()).symbols
        ):
            return False
        self.sources[node] = tuple(dict.fromkeys(y for x in node.operands for y in self.sources[x]))
        return True

    def holds(self, x: Node, growth: int = 1) -> bool:
        """Whether `x` is one, and at most `growth` times the size of its sources, which may be quantised."""
        sources = self.sources.get(x, ())
        return bool(sources) and extents.at_most(x.type.nbytes, growth * sum(y.type.nbytes for y in sources))


def invariants(loop: Node) -> range:
    """The positions of the operands that are the same in every step."""
    params = loop.params
    changing = params["carries"] + params["mapped"] if loop.op == "scan" else len(params["body"].results)
    return range(changing, len(loop.operands))


def preparations(program: Program, positions: Iterable[int]) -> dict[Node, tuple[Node, ...]]:
    """What is materialized from the parameters at `positions` alone, and from which of them."""
    constants = Constants(program.parameters[at] for at in positions)
    used = {x for node in program.nodes if not constants.see(node) for x in node.operands}
    found = {}
    for node in reversed(program.nodes):
        if node in used and node.op == "materialize" and constants.holds(node, _MOST_GROWTH):
            found[node] = constants.sources[node]
        elif node in used:
            used.update(node.operands)
    return found


def out_of_loops(program: Program) -> Program:
    return _Hoister().rewrite(program) if has_bodies(program) else program


class _Hoister(Rewriter):
    def scan(self, node: Node, *operands: Node, **params: Any) -> Any:
        programs = {key: self.rewrite(x) for key, x in params.items() if isinstance(x, Program)}
        body = programs["body"]
        prepared = list(preparations(body, invariants(node)))
        if not prepared:
            return rebuild(node, *operands, **programs)
        values = replay(prepared, dict(zip(body.parameters, operands, strict=True)))
        programs = {key: between([*x.parameters, *prepared], x.results, x) for key, x in programs.items()}
        return rebuild(node, *operands, *values, **programs)

    while_loop = scan
