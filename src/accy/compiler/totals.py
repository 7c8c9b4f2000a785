"""How a kernel comes by the totals of its reductions."""

import itertools
from collections.abc import Sequence
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import Extent
from accy.compiler import indexing
from accy.compiler.elements import Elements
from accy.compiler.mappings.protocol import Mapping
from accy.compiler.stages import Stage
from accy.kernel import Scalar
from accy.tensor import build
from accy.tensor.node import Node


def accumulate(stage: Stage, totals: k.Buffer, at: Scalar, position: Extent, elements: Elements) -> None:
    node, index = stage.node, indexing.unflatten(position, stage.domain)
    totals[at] = elements.accumulate(totals[at], node.params["combine"], node.operands[0], index)


class Accumulator:
    """A reduction's running values. A long float sum moves to float64 `totals` after each segment."""

    def __init__(self, stage: Stage, mapping: Mapping) -> None:
        self.stage, self.mapping, self.combine = stage, mapping, stage.node.params["combine"]
        dtype = dtypes.widened(stage.node.dtype)
        self.slots = self.filled(k.local(mapping.slots, dtype))
        two_level = mapping.segmented and self.combine == "add" and dtype in dtypes.FLOATS
        self.totals = self.filled(k.local(mapping.slots, dtypes.float64)) if two_level else None
        self.stack = k.local(mapping.stacked * mapping.slots, dtype) if mapping.stacked else None

    def filled(self, buffer: k.Buffer) -> k.Buffer:
        for slot in self.mapping.each_slot():
            buffer[slot] = identity(self.combine, buffer.dtype)
        return buffer

    def end_segment(self, segment: Any) -> None:
        if self.stack:
            for slot in self.mapping.each_slot():
                self.stack[segment * self.mapping.slots + slot] = self.slots[slot]
            self.filled(self.slots)
        if self.totals:
            for slot in self.mapping.each_slot():
                self.totals[slot] += self.slots[slot]
                self.slots[slot] = 0

    def uncombined(self) -> k.Buffer:
        if self.totals:
            for slot in self.mapping.each_slot():
                self.slots[slot] = self.totals[slot]
        return self.stack or self.slots


def combined(accumulators: Sequence[Accumulator], mapping: Mapping) -> dict[Node, k.Buffer]:
    """The totals of each reduction. Those of one kind are combined together, behind the same barriers."""
    found = {x.stage.node: x.uncombined() for x in accumulators}
    for (combine, _), alike in itertools.groupby(accumulators, lambda x: (x.combine, x.slots.dtype)):
        mapping.combine([found[x.stage.node] for x in alike], combine)
    return found


def chooser(stage: Stage) -> Node | None:
    """If the stage sums `where(position == label, x, 0)`, in which just one term matters: the label."""
    node, term = stage.node, stage.node.operands[0]
    if node.params["combine"] != "add" or term.op != "select" or build.scalar_value(term.operands[2]) != 0:
        return None
    test, axes = term.operands[0], node.params["axes"]
    if test.op != "equal" or test not in stage.inlined or any(x.op != "broadcast" for x in test.operands):
        return None
    for positions, label in (test.operands, test.operands[::-1]):
        line = positions.operands[0]
        exact = line.dtype in dtypes.INTEGERS and extents.at_most(
            line.type.size, dtypes.limits(line.dtype)[1]
        )
        counts = exact and (line.operands[0] if line.op == "convert" else line).op == "iota"
        if counts and positions.params["axes"] == axes and axes[0] not in label.params["axes"]:
            return label
    return None
