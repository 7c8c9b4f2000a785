"""Tells a loop's long axes from its short ones, and counts the work for one place on the long ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from accy.base.extents import Shape
from accy.compiler import indexing
from accy.compiler.indexing import Index
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program, subprograms

# So many elements are chosen among rather than indexed, and an inner loop of so many steps is written out.
FEW = 4

_UNSUPPORTED = frozenset({"composite", "custom_call", "print", "collective"})


class Coupled(Exception):
    """One place of the batch needs another."""


@dataclass(frozen=True)
class Batch:
    """The axes that are longer than `short`, which together have this `shape`."""

    short: int
    shape: Shape

    @classmethod
    def of(cls, shapes: Iterable[Shape], short: int) -> Batch:
        """That of the shape with the most long axes."""
        long_shapes = (tuple(shape[axis] for axis in cls(short, ()).long_axes(shape)) for shape in shapes)
        return cls(short, max(long_shapes, key=len, default=()))

    def long_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, n in enumerate(shape) if not isinstance(n, int) or n > self.short]

    def holds(self, shape: Shape) -> bool:
        """Whether an array has just the batch's long axes, or none."""
        return tuple(shape[axis] for axis in self.long_axes(shape)) in (self.shape, ())

    def short_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(n for n in shape if isinstance(n, int) and n <= self.short)

    def short_part(self, shape: Shape, index: Index) -> Index:
        return tuple(index[axis] for axis in p.other_axes(len(shape), self.long_axes(shape)))

    def indices(self, shape: Shape, place: Index) -> Iterator[Index]:
        """The index of every element that belongs to one place."""
        if not self.holds(shape):
            raise Coupled
        axes = self.long_axes(shape)
        for short in itertools.product(*map(range, self.short_shape(shape))):
            yield indexing.merged(axes, place[: len(axes)], short)

    def held(self, shape: Shape) -> int:
        """How many of an array's elements belong to one place."""
        return math.prod(self.short_shape(shape))

    def work(self, program: Program) -> float:
        """The scalar operations for one place. They are infinite if some op cannot be written out."""
        return sum(map(self.work_of, program.nodes)) + sum(self.held(y.shape) for y in program.results)

    def work_of(self, node: Node) -> float:
        if node.op in _UNSUPPORTED or (node.op == "dot_general" and self.long_axes(_terms_of(node))):
            return math.inf
        if isinstance(node.types, tuple):
            return copies(node) * sum(map(self.work, subprograms(node)))
        if node.op in p.VIEWS or node.op == "projection":
            return 0
        return self.held(node.shape + _terms_of(node))


def copies(inner: Node) -> int:
    """How often the body of an inner loop or branch is written out."""
    is_short = inner.op == "scan" and inner.params["length"] in range(2, FEW + 1)
    return inner.params["length"] if is_short else 1


def _terms_of(node: Node) -> Shape:
    """The lengths that are run through to get one element."""
    match node.op:
        case "reduce":
            return p.lengths(node.operands[0], node.params["axes"])
        case "dot_general":
            return p.lengths(node.operands[0], node.params["contract"][0])
        case "cumulative" | "argsort":
            return (node.shape[node.params["axis"]],) * (1 + (node.op == "argsort"))
        case "scatter":
            return node.operands[2].shape
    return ()
