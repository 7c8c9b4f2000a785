"""Finds whether a scan's body is a stencil by building it for one point: its reach, and its cost."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Extent
from accy.compiler.indexing import Index
from accy.compiler.resident.batch import Batch, Coupled
from accy.compiler.stages import contractible
from accy.compiler.stencils.taps import Neighbour, Taps
from accy.kernel import Scalar, ir
from accy.kernel.builder import current
from accy.kernel.hardware import Target
from accy.tensor.node import Node
from accy.tensor.program import Program

# An axis up to this long holds a point's channels.
_MOST_CHANNELS = 12
_MOST_AXES = 3

# These bound the kernel's code, and the depth to which building it recurses.
_MOST_OPS, _DEEPEST = 1500, 60

_UNSUPPORTED = frozenset({"check", "cumulative", "argsort"})


class Name(NamedTuple):
    """Of a tile in a block's memory."""

    grid: Node
    spare: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    loop: Node
    grid: Batch
    taps: Mapping[Node, set[tuple[int, ...]]]
    """For each carry that is a grid, the distances at which a point reads it."""
    cost: int = 0

    @property
    def body(self) -> Program:
        return self.loop.params["body"]

    @property
    def length(self) -> Extent:
        return self.loop.params["length"]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extents.estimate, self.grid.shape))

    @property
    def reach(self) -> tuple[int, ...]:
        distances = [(0,) * len(self.shape), *(at for found in self.taps.values() for at in found)]
        return tuple(max(map(abs, along)) for along in zip(*distances, strict=True))

    @property
    def following(self) -> dict[Node, Node]:
        """The next value of each carry."""
        return dict(zip(self.body.parameters, self.body.results, strict=False))

    @property
    def moves(self) -> dict[Node, Node]:
        """The grids that only take over another's value, as the earlier one of a wave does."""
        takers = {y: x for x, y in self.following.items() if y in self.taps}
        return {x: y for y, x in takers.items()}

    @property
    def computed(self) -> list[Node]:
        return [x for x in self.taps if x not in self.moves]

    @property
    def scalars(self) -> list[Node]:
        """The carries that all points share, such as a counter."""
        return [x for x in self.following if x not in self.taps]

    @functools.cached_property
    def places(self) -> dict[Name, Name]:
        """Whose place each grid takes in a step. A new value goes over an old one that only its own point
        reads, or else trades places with a spare."""
        places = {Name(x): Name(y) for x, y in self.moves.items()}
        spent = [x for x in self.taps if Name(x) not in places.values()]
        for x in self.computed:
            old = next(y for y in spent if y.type == x.type)
            spent.remove(old)
            spare, is_shifted = Name(old, spare=True), any(map(any, self.taps[old]))
            places |= {Name(x): spare, spare: Name(old)} if is_shifted else {Name(x): Name(old)}
        return places

    @property
    def itemsize(self) -> int:
        return max(x.dtype.itemsize for x in self.taps)

    def point_bytes(self, names: Iterable[Name]) -> int:
        return sum(self.grid.held(x.shape) * x.dtype.itemsize for x, _ in names)

    def point(self, index: Sequence[Extent], margins: Sequence[int]) -> Index:
        """Coordinates of which nothing is known but their distance from the borders, just as in the trial."""
        ranges = zip(index, margins, self.shape, strict=True)
        return tuple(current().bind(ir.index_operand(i), margin, n - 1 - margin) for i, margin, n in ranges)

    def values(
        self, point: Index, carries: Sequence[Node], neighbour: Neighbour, arrays: Mapping[Node, Any]
    ) -> dict[tuple[Node, Index], Scalar]:
        """The next values of some carries at a point, by their index on the short axes."""
        taps = Taps(self.grid, point, self.taps, neighbour, arrays, contractible(self.body))
        return {
            (x, self.grid.short_part(x.shape, index)): taps.element(self.following[x], index)
            for x in carries
            for index in self.grid.indices(x.shape, point)
        }


def as_step(loop: Node, target: Target) -> Step | None:
    body, carries = loop.params["body"], loop.params["carries"]
    grid = Batch.of([x.shape for x in body.parameters[:carries]], _MOST_CHANNELS)
    fits = 0 < len(grid.shape) <= _MOST_AXES and all(isinstance(n, int) for n in grid.shape)
    plain = not any(isinstance(x.types, tuple) or x.op in _UNSUPPORTED for x in body.nodes)
    if not (fits and plain and len(body.results) == carries and _depth(body) <= _DEEPEST):
        return None
    step = Step(loop, grid, {x: set() for x in body.parameters[:carries] if grid.long_axes(x.shape)})
    try:
        _trial(step, (0,) * len(grid.shape), target)
        if not any(step.reach) or any(4 * r >= n for r, n in zip(step.reach, step.shape, strict=True)):
            return None
        return dataclasses.replace(step, cost=_trial(step, step.reach, target))
    except Coupled:
        return None


def _depth(program: Program) -> int:
    depths = dict.fromkeys(program.parameters, 0)
    for node in program.nodes:
        depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
    return max(depths.values())


def _trial(step: Step, margins: Sequence[int], target: Target) -> int:
    """Notes the taps of a point that is so far from the borders, and counts its operations."""
    with k.Builder("trial", target) as builder:

        @functools.cache
        def load(x: Node, short: Index, distances: tuple[int, ...]) -> Scalar:
            step.taps[x].add(distances)
            return k.parameter(x.dtype, ())[()]

        def neighbour(*tap: Any) -> Scalar:
            if len(builder.statements) > _MOST_OPS:
                raise Coupled
            return load(*tap)

        arrays = {x: k.parameter(x.dtype, x.shape) for x in step.body.parameters}
        step.values((), step.scalars, neighbour, arrays)
        anywhere = [k.index(k.parameter(dtypes.int64, ())[()]) for _ in margins]
        step.values(step.point(anywhere, margins), list(step.taps), neighbour, arrays)
    return sum(
        ELEMENTWISE[op.name].cost if op.name in ELEMENTWISE else 1 for op in ir.ops(builder.statements)
    )
