"""Reverse mode: take the jvp, split off its linear part, and transpose that."""

from collections.abc import Callable, Sequence
from typing import Any

from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline, rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, record
from accy.transforms.control import Nodes
from accy.transforms.flags import Flags, floats, pick, present
from accy.transforms.jvp import Dual, Forward, jvp, primals
from accy.transforms.partial import split
from accy.transforms.rewrite import prune
from accy.transforms.transpose import Sparse, or_zeros, transpose


@p.primitive
def pullback(*operands: Node, residuals: int, backward: Callable[..., Sparse], types: p.Types) -> p.Types:
    """A linear map of the operands after the `residuals`, known only by its transpose.

    It exists only until it is transposed, to `backward(residuals, cotangents)`.
    """
    return types


def _pulled_back(
    backward: Callable[..., Sparse], residuals: Nodes, tangents: Nodes, like: Nodes
) -> list[Node]:
    types = tuple(x.type for x in like)
    return build.results(
        pullback(*residuals, *tangents, residuals=len(residuals), backward=backward, types=types)
    )


class _BeforeTransposing(Forward):
    def by_rule(self, node: Node, operands: Sequence[Dual]) -> Nodes:
        if "vjp" not in node.params:
            return super().by_rule(node, operands)
        forward, program = node.params["vjp"].programs
        outputs, count = inline(forward, primals(operands)), len(node.params["definition"].results)
        results, moving = outputs[:count], self.lifted(operands)
        smooth = pick(results, floats(results))

        def backward(residuals: Nodes, cotangents: Sparse) -> Sparse:
            shares = inline(program, [*residuals, *map(or_zeros, cotangents, smooth)])
            return pick(shares, pick(moving, floats(node.operands)))

        return results + _pulled_back(
            backward, outputs[count:], [x.dense for x in pick(operands, moving)], smooth
        )

    def composite(self, node: Node, *operands: Dual, definition: Program, **attributes: Any) -> list[Dual]:
        if attributes["name"] != "checkpoint":
            return super().composite(node, *operands, definition=definition, **attributes)
        moving, moved = self.lifted(operands), self.lifted_results(node, operands)

        def backward(arguments: Nodes, cotangents: Sparse) -> Sparse:
            ready = list(filter(None, cotangents))
            wanted = iter(present(cotangents))
            first, second = vjp(definition, moving, [flag and next(wanted) for flag in moved])
            residuals = inline(first, [p.after(x, *ready) for x in arguments])[len(moved) :]
            return inline(second, [*residuals, *ready])

        results, tangents = rebuild(node, *primals(operands)), [x.dense for x in pick(operands, moving)]
        return self.unpack(
            results + _pulled_back(backward, primals(operands), tangents, pick(results, moved)), moved
        )


def linearize(
    program: Program, moving: Flags, wanted: Flags, interpreter: type[Forward] = Forward
) -> tuple[Program, Program]:
    """Two Programs. One gives the results, then residuals.

    The other takes those residuals and tangents of the `moving` parameters to those of the `wanted` results.
    """
    both = prune(jvp(program, moving, wanted, interpreter))
    return split(
        both, [False] * len(moving) + [True] * sum(moving), [False] * len(wanted) + [True] * sum(wanted)
    )


def vjp(program: Program, moving: Flags, wanted: Flags) -> tuple[Program, Program]:
    """Two Programs. One gives the results, then residuals.

    The other takes those residuals and cotangents of the `wanted` results to cotangents of the `moving`
    parameters.
    """
    forward, linear = linearize(program, moving, wanted, _BeforeTransposing)
    count = len(forward.results) - len(wanted)

    def backward(*nodes: Node) -> Nodes:
        shares = transpose(linear, [*nodes[:count], *[None] * sum(moving)], nodes[count:])
        return list(map(or_zeros, shares[count:], linear.parameters[count:]))

    return forward, record(backward, linear.parameter_types[:count] + linear.result_types)
