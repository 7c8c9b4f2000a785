"""A function compiled so that each kernel can be traced back to the ops that it came from.

Every pass hands an op's source line on to what it makes of it. Here each op gets a line object of its own,
so a launch's lines say exactly which ops went into it, and the compiler needs no bookkeeping for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from accy.array import context, tracing
from accy.array.context import as_device, current
from accy.array.core import common_device, moved
from accy.array.jit import flat_call
from accy.backends.reference import ReferenceDevice
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE
from accy.base.errors import DeviceError, TracingError
from accy.base.location import Location, inheriting
from accy.compiler.pipeline import plan_program
from accy.tensor.interpreter import Rewriter
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.transforms.rules import is_library_op


class Origin(Location):
    """The line of one op, equal to no other's."""

    node: Node
    repeats: int
    """The product of the lengths of the scans around it."""
    heir: Origin | None
    """The first op that uses its result, or else the one that holds it."""
    within: Origin | None
    """The outermost library op that it is a part of."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @property
    def name(self) -> str:
        node = (self.within or self).node
        return str(node.params.get("name") or node.params.get("instance") or _NAMES.get(node.op, node.op))

    @property
    def flops(self) -> int:
        """In one call. A maths function counts as one operation, and a product's terms as two."""
        node = self.node
        counts = node.op in ELEMENTWISE or node.op == "dot_general" or node.params.get("combine")
        if not counts or isinstance(node.types, tuple) or node.operands[0].dtype not in dtypes.FLOATS:
            return 0
        if node.op == "dot_general":
            depth = extents.size([node.operands[0].shape[axis] for axis in node.params["contract"][0]])
            return self.repeats * extents.estimate(2 * depth * node.type.size)
        return self.repeats * extents.estimate(node.operands[node.op == "scatter"].type.size)

    @property
    def dtype(self) -> DType:
        """Whose peak rate bounds it. Only products are quicker in half types."""
        dtype = self.node.operands[0].dtype
        return dtype if self.node.op == "dot_general" else dtypes.widened(dtype)


_NAMES = {"dot_general": "product"}


class _Marker(Rewriter):
    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self.holder: Origin | None = None
        self.marks: dict[Node, Origin] = {}

    def evaluate(self, node: Node, *operands: Any) -> Any:
        origin, holder = Origin(*node.location), self.holder
        origin.node, origin.heir, origin.repeats, origin.within = node, holder, 1, None
        if holder:
            steps = holder.node.params["length"] if holder.node.op == "scan" else 1
            origin.repeats = holder.repeats * extents.estimate(steps)
            origin.within = holder.within or (holder if is_library_op(holder.node) else None)
        for operand in node.operands:
            if earlier := self.marks.pop(operand, None):
                earlier.heir = origin
        self.origins.append(origin)
        self.holder = origin
        with inheriting(origin):
            result = super().evaluate(node, *operands)
        self.holder, self.marks[node] = holder, origin
        return result


class Build:
    """`stages` has the Program after each stage, and `arguments` a leaf for each of its parameters."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tracing.require_function(function, "explain or profile")
        if context.is_tracing():
            raise TracingError(
                "explain and profile compile a function, so they cannot be called under a transform"
            )
        flat, leaves, self.donated = flat_call(function, args, kwargs)
        device = common_device(leaves) or current().device
        recorded, _ = tracing.trace_unseen(flat, leaves, device=device)
        self.device = as_device(device or common_device(recorded.captured[:1]))
        if isinstance(self.device, ReferenceDevice):
            raise DeviceError("the reference device has no kernels to explain or profile")
        self.name = getattr(function, "__name__", type(function).__name__)
        self.arguments = [*leaves, *recorded.captured]
        closure = [moved(x, self.device)._data for x in recorded.captured]
        self.constants = tracing.constants_among(recorded.program, closure)
        marker = _Marker()
        self.program, self.origins = marker.rewrite(recorded.program), marker.origins
        self.stages: dict[str, Program] = {}
        with context.changed(device=self.device):
            self.plan = plan_program(
                self.program, self.device.target, self.donated, self.stages, self.constants
            )
