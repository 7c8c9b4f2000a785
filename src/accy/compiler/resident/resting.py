"""Recognises a scan that may stop early, as its remaining steps would change nothing."""

from __future__ import annotations

from accy.base import dtypes
from accy.compiler.simplify import simplify
from accy.tensor import build
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.tensor.program import Program, record


def comes_to_rest(scan: Node) -> bool:
    """Whether its steps change nothing once its first carry is false, as in a bounded while_loop."""
    body, carries = scan.params["body"], scan.params["carries"]
    if scan.params["mapped"] or not 0 < carries == len(body.results) or body.results[0].dtype != dtypes.bool_:
        return False
    idle = simplify(with_flag(body, False))
    return build.scalar_value(idle.results[0]) == 0 and idle.results[1:] == idle.parameters[1:carries]


def with_flag(body: Program, value: bool) -> Program:
    """The body for a first carry that is known."""
    return record(
        lambda flag, *rest: inline(body, [build.full_like(flag, value), *rest]), body.parameter_types
    )
