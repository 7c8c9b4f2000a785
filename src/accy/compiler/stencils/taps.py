"""The elements of one step of a stencil, as functions of the neighbours of one point of its grid."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.base.extents import Expr, Extent, estimate
from accy.compiler import indexing
from accy.compiler.elements import all_hold
from accy.compiler.indexing import Index, Range
from accy.compiler.resident.batch import Batch, Coupled
from accy.compiler.resident.unrolled import Unrolled
from accy.compiler.simplify import start_of_run
from accy.kernel import Scalar
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

Neighbour = Callable[[Node, Index, tuple[int, ...]], Scalar]
"""A grid's element, given its index on the short axes and its distance from the point on the long ones."""


class Taps(Unrolled):
    """Both sides of a pad or a concatenation are computed, as no read can stray: a neighbour is always in the
    tile, and other indices are clamped. Distances wrap around, so both sides of a roll are one element."""

    def __init__(
        self,
        grid: Batch,
        point: Index,
        tiled: Container[Node],
        neighbour: Neighbour,
        arrays: Mapping[Node, Any],
        contracted: Container[Node],
    ) -> None:
        super().__init__(grid, point, {}, {}, contracted)
        self.tiled, self.neighbour, self.arrays = tiled, neighbour, arrays
        self.pins: dict[Expr, Extent] = {}
        """Coordinates of the point that are known, in the part of the grid that is being computed."""

    def parameter(self, node: Node, index: Index) -> Scalar:
        ends = zip(index, node.shape, strict=True)
        return self.arrays[node][tuple(extents.minimum(extents.maximum(i, 0), n - 1) for i, n in ends)]

    def compute(self, node: Node, index: Index) -> Scalar:
        return self.tap(node, index) if node in self.tiled else super().compute(node, index)

    def tap(self, node: Node, index: Index) -> Scalar:
        axes, distances = self.batch.long_axes(node.shape), []
        short = self.batch.short_part(node.shape, index)
        if not self.place or not all(isinstance(i, int) for i in short):
            raise Coupled
        for axis, here, length in zip(axes, self.place, map(estimate, self.batch.shape), strict=True):
            distance = extents.substitute(_unwrapped(index[axis], length) - here, self.pins)
            if not isinstance(distance, int):
                raise Coupled
            distances.append((distance + length // 2) % length - length // 2)
        return self.neighbour(node, short, tuple(distances))

    def element(self, node: Node, index: Index, given: Iterable[Range] = ()) -> Scalar:
        """A condition that holds for just one value of a coordinate pins it, as on the row of a border."""
        part = copy.copy(self)
        for (value, stop), here in itertools.product(given, self.place):
            if stop == 1 and isinstance(here, Expr) and isinstance(here - value, int):
                part.pins, part._known = {**part.pins, here: here - value}, {}
        return k.convert(part.get(node, index), node.dtype)

    def either(
        self, conditions: list[Range], node: Node, index: Index, other: Callable[[], Scalar]
    ) -> Scalar:
        if (holds := all_hold(conditions)) is False:
            return other()
        value = self.element(node, index, conditions)
        return value if holds is True or (otherwise := other()) is value else k.where(holds, value, otherwise)

    def pad(self, node: Node, index: Index, x: Node, value: Node) -> Scalar:
        inner, conditions = indexing.through_pad(node, index)
        return self.either(conditions, x, inner, lambda: self.element(value, ()))

    def concatenate(self, node: Node, index: Index, *parts: Node) -> Scalar:
        axis, (x, *rest) = node.params["axis"], parts
        if parts == node.operands and node.shape[axis] in self.batch.shape and (roll := as_roll(node)):
            wrapped = (index[axis] + roll[1]) % node.shape[axis]
            return self.element(roll[0], build.replaced(index, axis, wrapped))
        inside = [Range(index[axis], x.shape[axis])]
        if not rest:
            return self.element(x, index, inside)
        later = build.replaced(index, axis, index[axis] - x.shape[axis])
        return self.either(inside, x, index, lambda: self.concatenate(node, later, *rest))

    def scatter(self, node: Node, index: Index, x: Node, updates: Node, *indices: Node) -> Scalar:
        """An update of a box: each index is one number, or counts up along one axis of the updates."""
        axes, combine, old = node.params["axes"], node.params["combine"], self.element(x, index)
        runs, lands = indices[0].shape, []
        at: list[Any] = [0 if n == 1 else None for n in runs]
        for axis, i in zip(axes, indices, strict=True):
            starts = [(run, start) for run in range(i.ndim) if (start := start_of_run(i, run)) is not None]
            if starts and at[starts[0][0]] is None:
                ((run, start),) = starts
                at[run] = index[axis] - start
                lands.append(Range(at[run], runs[run]))
            elif (i.operands[0] if i.op == "broadcast" else i).type.size == 1:
                lands.append(Range(index[axis] - k.index(self.get(i, (0,) * i.ndim)), 1))
            else:
                raise Coupled
        if None in at:
            raise Coupled
        if (holds := all_hold(lands)) is False:
            return old
        update = self.element(updates, (*at, *(index[axis] for axis in p.other_axes(x.ndim, axes))), lands)
        return k.where(holds, k.apply(combine, old, update) if combine else update, old)


def _unwrapped(e: Extent, length: int) -> Extent:
    """One that is equal to `e` modulo `length`, with no remainders by that."""
    for (atom, *others), factor in ((atoms, factor) for atoms, factor in extents.terms(e).items() if atoms):
        if atom.kind == "%" and atom.b == length and not others:
            return _unwrapped(e + factor * (atom.a - atom.expr), length)
    return e


def as_roll(node: Node) -> tuple[Node, int] | None:
    """The array whose end and beginning a concatenation joins, and where that end begins."""
    slices = [x for x in node.operands if x.op == "slice" and set(x.params["step"]) == {1}]
    if node.op != "concatenate" or not len(slices) == len(node.operands) == 2:
        return None
    axis, (end, beginning), (source,) = node.params["axis"], slices, slices[0].operands
    meet = beginning.params["start"][axis] == 0 and end.params["start"][axis] == beginning.shape[axis]
    is_whole = beginning.operands == (source,) and source.shape == node.shape
    return (source, beginning.shape[axis]) if meet and is_whole else None
