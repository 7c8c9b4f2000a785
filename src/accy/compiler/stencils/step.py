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
from accy.compiler.stages import contractible, own_cost
from accy.compiler.stencils.taps import Neighbour, Taps, as_roll
from accy.kernel import Scalar, ir
from accy.kernel.builder import current
from accy.kernel.hardware import Target
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.transforms.dependence import downstream, upstream

# An axis up to this long holds a point's channels.
_MOST_CHANNELS = 12
_MOST_AXES = 3

# These bound the kernel's code, and the depth to which building it recurses.
_MOST_OPS, _DEEPEST, _MOST_PHASES = 1500, 100, 8

# A value that neighbours read gets a tile if it takes so many operations; otherwise each computes it again.
_WORTH_A_TILE = 12

_UNSUPPORTED = frozenset({"check", "cumulative", "argsort"})


class Name(NamedTuple):
    """Of a tile in a block's memory."""

    grid: Node
    spare: bool = False


class Phase(NamedTuple):
    """One pass over the tile."""

    outputs: Mapping[Node, Node]
    """The value that each of some grids is given."""
    taps: Mapping[Node, set[tuple[int, ...]]]
    """For each grid that it may read, the distances at which a point does."""

    def reach(self, axis: int) -> int:
        return max((abs(at[axis]) for found in self.taps.values() for at in found), default=0)


@dataclass(frozen=True, eq=False)
class Step:
    loop: Node
    grid: Batch
    cost: int = 0
    phases: tuple[Phase, ...] = ()
    """The last one computes the carries, and each of the others one value for those after it."""

    @property
    def body(self) -> Program:
        return self.loop.params["body"]

    @property
    def length(self) -> Extent:
        return self.loop.params["length"]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extents.estimate, self.grid.shape))

    @functools.cached_property
    def reach(self) -> tuple[int, ...]:
        return tuple(sum(phase.reach(axis) for phase in self.phases) for axis in range(len(self.shape)))

    @functools.cached_property
    def first_reach(self) -> tuple[int, ...]:
        return tuple(map(self.phases[0].reach, range(len(self.shape))))

    @functools.cached_property
    def following(self) -> dict[Node, Node]:
        """The next value of each carry."""
        return dict(zip(self.body.parameters, self.body.results, strict=False))

    @functools.cached_property
    def grids(self) -> list[Node]:
        return [x for x in self.following if self.grid.long_axes(x.shape)]

    @property
    def scalars(self) -> Phase:
        """For the carries that all points share, such as a counter."""
        return Phase({x: y for x, y in self.following.items() if x not in self.grids}, self.phases[0].taps)

    @property
    def moves(self) -> dict[Node, Node]:
        """The grids that only take over another's value, as the earlier one of a wave does."""
        takers = {y: x for x, y in self.following.items() if y in self.grids}
        return {x: y for y, x in takers.items()}

    @functools.cached_property
    def places(self) -> dict[Name, Name]:
        """Whose place each tile takes in a step. A new value goes over an old one that only its own point
        still reads, or else trades places with a spare."""
        *earlier, last = self.phases
        places = {Name(x): Name(y) for x, y in self.moves.items()}
        spent = [x for x in self.grids if Name(x) not in places.values()]
        for x in last.outputs:
            old = next(y for y in spent if y.type == x.type)
            spent.remove(old)
            spare, is_shifted = Name(old, spare=True), any(map(any, last.taps[old]))
            places |= {Name(x): spare, spare: Name(old)} if is_shifted else {Name(x): Name(old)}
        return places | {Name(x): Name(x) for phase in earlier for x in phase.outputs}

    @property
    def itemsize(self) -> int:
        return max(name.grid.dtype.itemsize for name in self.places)

    def point_bytes(self, grids: Iterable[Node]) -> int:
        return sum(self.grid.held(x.shape) * x.dtype.itemsize for x in grids)

    @functools.cached_property
    def held_bytes(self) -> int:
        """For each point, in all the tiles."""
        return self.point_bytes(name.grid for name in self.places)

    def point(self, index: Sequence[Extent], margins: Sequence[int]) -> Index:
        """Coordinates of which nothing is known but their distance from the borders, just as in the trial."""
        ranges = zip(index, margins, self.shape, strict=True)
        return tuple(current().bind(ir.index_operand(i), margin, n - 1 - margin) for i, margin, n in ranges)

    def values(
        self, phase: Phase, point: Index, neighbour: Neighbour, arrays: Mapping[Node, Any]
    ) -> dict[tuple[Node, Index], Scalar]:
        """A phase's outputs at a point, by their index on the short axes."""
        taps = Taps(self.grid, point, phase.taps, neighbour, arrays, contractible(self.body))
        return {
            (x, self.grid.short_part(x.shape, index)): taps.element(value, index)
            for x, value in phase.outputs.items()
            for index in self.grid.indices(x.shape, point)
        }


def as_step(loop: Node, target: Target) -> Step | None:
    body, carries = loop.params["body"], loop.params["carries"]
    grid = Batch.of([x.shape for x in body.parameters[:carries]], _MOST_CHANNELS)
    fits = 0 < len(grid.shape) <= _MOST_AXES and all(isinstance(n, int) for n in grid.shape)
    plain = all(grid.holds(x.shape) for x in body.parameters[:carries]) and not any(
        isinstance(x.types, tuple) or x.op in _UNSUPPORTED for x in body.nodes
    )
    if not (fits and plain and len(body.results) == carries and _depth(body) <= _DEEPEST):
        return None
    step = Step(loop, grid)
    step = dataclasses.replace(step, phases=_phases(step))
    try:
        for phase in step.phases:
            _trial(step, phase, (0,) * len(grid.shape), target)
        if not any(step.reach) or any(4 * r >= n for r, n in zip(step.reach, step.shape, strict=True)):
            return None
        return dataclasses.replace(step, cost=sum(_trial(step, x, step.reach, target) for x in step.phases))
    except Coupled:
        return None


def _depth(program: Program) -> int:
    depths = dict.fromkeys(program.parameters, 0)
    for node in program.nodes:
        depths[node] = 1 + max((depths[x] for x in node.operands), default=0)
    return max(depths.values())


def _phases(step: Step) -> tuple[Phase, ...]:
    """A dear value whose neighbours are read, such as a stage of Runge and Kutta's, is computed once."""
    grid, readable = step.grid, list(step.grids)
    phases: list[Phase] = []

    def is_grid(x: Node) -> bool:
        return bool(grid.long_axes(x.shape)) and grid.holds(x.shape)

    def source(x: Node) -> Node:
        roll = as_roll(x)
        return source(roll[0]) if roll else source(x.operands[0]) if x.op in p.VIEWS else x

    shifts = (x for x in step.body.nodes if x.op == "pad" or (x.op == "slice" and not is_grid(x)))
    shifted = {source(x.operands[0]) for x in shifts} & downstream(step.body, step.grids)
    for x in (x for x in step.body.nodes if x in shifted and is_grid(x)):
        cost = sum(own_cost(y) * grid.held(y.shape) for y in upstream([x], readable) if not as_roll(y))
        if cost >= _WORTH_A_TILE * grid.held(x.shape) and len(phases) < _MOST_PHASES:
            phases.append(Phase({x: x}, {y: set() for y in readable}))
            readable.append(x)
    outputs = {x: step.following[x] for x in step.grids if x not in step.moves}
    return *phases, Phase(outputs, {y: set() for y in readable})


def _trial(step: Step, phase: Phase, margins: Sequence[int], target: Target) -> int:
    """Notes the taps of a point that is so far from the borders, and counts its operations."""
    with k.Builder("trial", target) as builder:

        @functools.cache
        def load(x: Node, short: Index, distances: tuple[int, ...]) -> Scalar:
            phase.taps[x].add(distances)
            return k.parameter(x.dtype, ())[()]

        def neighbour(*tap: Any) -> Scalar:
            if len(builder.statements) > _MOST_OPS:
                raise Coupled
            return load(*tap)

        arrays = {x: k.parameter(x.dtype, x.shape) for x in step.body.parameters}
        step.values(step.scalars, (), neighbour, arrays)
        anywhere = [k.index(k.parameter(dtypes.int64, ())[()]) for _ in margins]
        step.values(phase, step.point(anywhere, margins), neighbour, arrays)
    names = (op.name for op in ir.ops(builder.statements))
    return sum(ELEMENTWISE[name].cost if name in ELEMENTWISE else 1 for name in names)
