"""Builds loops and branches from Python functions over nodes. What they close over becomes operands."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from accy.base.extents import Extent
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record_open
from accy.transforms.flags import pick

T = TypeVar("T")
Nodes: TypeAlias = Sequence[Node]
Step: TypeAlias = Callable[[Nodes, Nodes], tuple[Nodes, Nodes]]


def scan_groups(node: Node, items: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """One item for each operand of a scan, as those of its carries, its mapped arrays and the rest."""
    carries, mapped = node.params["carries"], node.params["mapped"]
    return items[:carries], items[carries : carries + mapped], items[carries + mapped :]


def step_of(body: Callable[..., Nodes]) -> Step:
    """The step for a function that takes the carries and slices, and returns the carries first."""

    def step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
        results = body(*carry, *x)
        return results[: len(carry)], results[len(carry) :]

    return step


def scan(step: Step, init: Nodes, xs: Nodes, length: Extent, reverse: bool = False) -> tuple[Nodes, Nodes]:
    """`step` takes the carries and a slice of each of `xs`, and gives new carries and values to stack."""
    carries = len(init)

    def flat(*parameters: Node) -> Nodes:
        carry, ys = step(parameters[:carries], parameters[carries:])
        return [*carry, *ys]

    body, whole = record_open(flat, [x.type for x in init] + [Type(x.dtype, x.shape[1:]) for x in xs])
    used = {*body.results, *(x for node in body.nodes for x in node.operands)}
    keep = [position < carries or x in used for position, x in enumerate(body.parameters)]
    operands = pick([*init, *xs, *whole], keep)
    body = Program(tuple(pick(body.parameters, keep)), body.nodes, body.results)
    mapped = sum(keep[carries : carries + len(xs)])
    node = p.scan(*operands, body=body, length=length, carries=carries, mapped=mapped, reverse=reverse)
    results = build.results(node)
    return results[:carries], results[carries:]


def while_loop(test: Callable[[Nodes], Node], body: Callable[[Nodes], Nodes], init: Nodes) -> Nodes:
    functions = (lambda *carry: [test(carry)], lambda *carry: body(carry))
    (test_program, body_program), whole = _record_alike(functions, [x.type for x in init])
    return build.results(p.while_loop(*init, *whole, test=test_program, body=body_program))


def is_lanewise(loop: Node) -> bool:
    """Whether a while_loop runs while any of its first carry holds, and leaves alone the lanes where not."""
    test, body = loop.params["test"], loop.params["body"]
    (holds,), active = test.results, body.parameters[0]

    def is_active(x: Node) -> bool:
        leading = x.op == "broadcast" and x.params["axes"] == tuple(range(active.ndim))
        return x is active or (leading and x.operands[0] is active)

    def keeps(old: Node, new: Node) -> bool:
        return new is old or (new.op == "select" and is_active(new.operands[0]) and new.operands[2] is old)

    return (
        holds.op == "reduce"
        and (holds.params["combine"], holds.operands) == ("maximum", test.parameters[:1])
        and body.results[0].op == "bitwise_and"
        and active in body.results[0].operands
        and all(map(keeps, body.parameters[1:], body.results[1:]))
    )


def cond(predicate: Node, if_true: Callable[[], Nodes], if_false: Callable[[], Nodes]) -> Nodes:
    (yes, no), operands = _record_alike((if_true, if_false), [])
    return build.results(p.cond(predicate, *operands, if_true=yes, if_false=no))


def _record_alike(
    functions: Sequence[Callable[..., Nodes]], types: Sequence[Type]
) -> tuple[list[Program], list[Node]]:
    """Programs with one signature: `types`, then everything that any of the functions closes over."""
    recorded = [record_open(function, types) for function in functions]
    shared = list(dict.fromkeys(node for _, captured in recorded for node in captured))
    programs = []
    for program, captured in recorded:
        own = dict(zip(captured, program.parameters[len(types) :], strict=True))
        extra = [own.get(node) or Node("parameter", (), {}, node.type) for node in shared]
        programs.append(Program((*program.parameters[: len(types)], *extra), program.nodes, program.results))
    return programs, shared
