"""Which values of a Program depend on which, and copies of the part of it that some values need."""

from collections.abc import Container, Iterable, Mapping, Sequence

from accy.base import dtypes
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.tensor.program import Program, is_ordered, record
from accy.transforms.flags import Flags, floats, pick
from accy.transforms.rules import has_rule, is_composite


def reached(node: Node, flags: Flags, smoothly: bool = False) -> list[bool]:
    """Which results of an op with several depend on its flagged operands.

    With `smoothly`, only a path that carries a derivative counts.
    """
    assert isinstance(node.types, tuple)
    params = node.params
    everything = [any(flags) and (not smoothly or result.dtype in dtypes.FLOATS) for result in node.types]
    if smoothly and is_composite(node, "stop_gradient"):
        return [False] * len(everything)
    if not any(everything):
        return everything
    match node.op:
        case "composite" if not has_rule(node):
            return reached_results(params["definition"], flags, smoothly)
        case "cond" if not flags[0]:
            yes, no = (reached_results(params[key], flags[1:], smoothly) for key in ("if_true", "if_false"))
            return [a or b for a, b in zip(yes, no, strict=True)]
        case "scan":
            return _settled(params["body"], flags, params["carries"], smoothly)
        case "while_loop":
            carry = _settled(params["body"], flags, len(node.types), smoothly)
            if smoothly or not reaches_test(node, carry, flags):
                return carry
    return everything


def reaches_test(node: Node, carry: Flags, flags: Flags) -> bool:
    """Whether the number of steps of a while_loop depends on the flagged carries and other operands."""
    return reached_results(node.params["test"], [*carry, *flags[len(carry) :]])[0]


def reached_results(program: Program, flags: Flags, smoothly: bool = False) -> list[bool]:
    """Which results of `program` depend on its flagged parameters."""
    found = set(pick(program.parameters, flags))
    several: dict[Node, Flags] = {}
    for node in program.nodes:
        if node.op == "projection":
            depends = several[node.operands[0]][node.params["index"]]
        elif isinstance(node.types, tuple):
            several[node], depends = reached(node, [x in found for x in node.operands], smoothly), False
        else:
            depends = not found.isdisjoint(node.operands) and (not smoothly or floats([node])[0])
        if depends:
            found.add(node)
    return [node in found for node in program.results]


def _settled(body: Program, flags: Flags, carries: int, smoothly: bool) -> list[bool]:
    """The flags of a loop's results, once those of its carries have stopped spreading."""
    flags = list(flags)
    while True:
        results = reached_results(body, flags, smoothly)
        carry = [before or after for before, after in zip(flags, results[:carries], strict=False)]
        if carry == flags[:carries]:
            return carry + results[carries:]
        flags[:carries] = carry


def downstream(program: Program, sources: Iterable[Node]) -> set[Node]:
    """`sources`, and every node with an operand that is downstream of them."""
    found = set(sources)
    for node in program.nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def upstream(targets: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes that must run to get `targets` from `given`, in order."""
    found = set()
    pending = list(targets)
    while pending:
        node = pending.pop()
        if node not in found and node not in given:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.serial)


def replay(targets: Sequence[Node], given: Mapping[Node, Node], effects: Sequence[Node] = ()) -> list[Node]:
    """Builds `targets` and `effects` again, with other values for the `given` nodes."""
    nodes = upstream([*targets, *effects], given)
    return inline(Program(tuple(given), tuple(nodes), tuple(targets)), list(given.values()))


def between(inputs: Sequence[Node], results: Sequence[Node], within: Program | None = None) -> Program:
    """The Program from some values to later ones. It keeps the effects of the one that they are `within`."""
    effects = [node for node in within.nodes if is_ordered(node)] if within else []
    types = [x.type for x in inputs]
    return record(lambda *nodes: replay(results, dict(zip(inputs, nodes, strict=True)), effects), types)
