"""The kernel that takes several steps of a stencil on one tile. The grid repeats beyond its ends."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.compiler import indexing
from accy.compiler.elements import all_hold, within
from accy.compiler.indexing import Index, Range
from accy.compiler.resident.place import Lookup
from accy.compiler.stencils.step import Name, Phase, Step
from accy.kernel import Scalar
from accy.kernel.schedules import power_of_two
from accy.tensor.node import Node
from accy.transforms.control import scan_groups

# With no more, a multiprocessor holds two blocks, and one computes while the other waits for its tile.
_MOST_THREADS = 512
_LOADS_IN_FLIGHT = 6


@dataclass(frozen=True)
class Tiling:
    step: Step
    steps: int
    shape: tuple[int, ...]
    """The points that are computed in each step."""
    patch: tuple[int, ...]
    """Those that a thread computes at once: a few rows, which share their loads, of some lanes."""

    def __repr__(self) -> str:
        return f"({self.steps} steps on {self.shape})"

    @functools.cached_property
    def margin(self) -> tuple[int, ...]:
        """Around those, the points that are only read. Vectors stay aligned."""
        *outer, inner = self.step.reach
        return *outer, inner + -inner % max(1, self.patch[-1] // 2)

    @property
    def stored(self) -> tuple[int, ...]:
        return tuple(n + 2 * margin for n, margin in zip(self.shape, self.margin, strict=True))

    @functools.cached_property
    def core(self) -> tuple[int, ...]:
        """The points that are still right after the last step."""
        sides = zip(self.shape, self.step.reach, self.step.first_reach, strict=True)
        return tuple(n - 2 * (reach * self.steps - first) for n, reach, first in sides)

    @property
    def count(self) -> tuple[int, ...]:
        return tuple(-(-n // core) for n, core in zip(self.step.shape, self.core, strict=True))

    @property
    def patches(self) -> tuple[int, ...]:
        return tuple(n // each for n, each in zip(self.shape, self.patch, strict=True))

    @property
    def turns(self) -> int:
        """The patches that each of a GPU's threads takes."""
        return power_of_two(-(-math.prod(self.patches) // _MOST_THREADS))

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored) * self.step.held_bytes


def kernel(tiling: Tiling, *hooks: Any) -> None:
    """The last carry counts the steps that have been taken."""
    step, count = tiling.step, len(tiling.step.following) + 1
    (*sinks, taken_sink), (*sources, taken) = hooks[:count], hooks[count : 2 * count]
    block, length = _Block(tiling), k.lift(step.length)
    block.load(dict(zip(step.following, sources, strict=True)))
    first = k.assume(taken[()], 0, length)
    for number in k.serial(k.minimum(tiling.steps, length - first)):
        at = length - 1 - first - number if step.loop.params["reverse"] else first + number
        parameters, operands = (scan_groups(step.loop, x) for x in (step.body.parameters, hooks[count + 1 :]))
        rows = [Lookup(lambda index, x=x, at=at: x[k.index(at), *index]) for x in operands[1]]
        block.advance(number, dict(zip([*parameters[1], *parameters[2]], [*rows, *operands[2]], strict=True)))
    block.store(dict(zip(step.following, sinks, strict=True)))
    for _ in k.when(block.is_first):
        taken_sink[()] = k.minimum(first + tiling.steps, length)


def _moved(index: Sequence[Extent], by: Sequence[Extent]) -> Index:
    return tuple(i + distance for i, distance in zip(index, by, strict=True))


def _nested(shape: Sequence[Extent]) -> Iterator[Index]:
    if not shape:
        yield ()
        return
    for outer in _nested(shape[:-1]):
        yield from ((*outer, k.index(i)) for i in k.serial(shape[-1]))


class _Block:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.step, self.grid = tiling, tiling.step, tiling.step.grid
        step, number = tiling.step, k.blocks(math.prod(tiling.count))
        self.threads = math.prod(tiling.patches) // tiling.turns if k.target().gpu else 1
        self.thread = k.threads(self.threads)
        self.is_first = (k.lift(number) == 0) & (k.lift(self.thread) == 0)
        self.halo = [(n - core) // 2 for n, core in zip(tiling.stored, tiling.core, strict=True)]
        place = indexing.unflatten(k.index(number), tiling.count)
        self.origin = [i * core - halo for i, core, halo in zip(place, tiling.core, self.halo, strict=True)]
        """Where in the grid the stored tile begins."""
        self.scalars = {x: k.local(self.grid.short_shape(x.shape), x.dtype) for x in step.scalars.outputs}
        self.slots = {name: k.local((), dtypes.int32) for name in step.places}
        """Where each tile now is, among those of its type."""
        self.tiles = {}
        for type_ in dict.fromkeys(name.grid.type for name in step.places):
            names = [name for name in step.places if name.grid.type == type_]
            self.tiles[type_] = k.shared(
                (len(names), *self.grid.short_shape(type_.shape), *tiling.stored), type_.dtype
            )
            for slot, name in enumerate(names):
                self.slots[name][()] = slot

    def wait(self) -> None:
        if self.threads > 1:
            k.barrier()

    def slot(self, name: Name) -> Scalar:
        return k.assume(self.slots[name][()], 0, self.tiles[name.grid.type].extents[0] - 1)

    def wrapped(self, local: Index) -> Index:
        ends = zip(self.origin, local, self.step.shape, strict=False)
        return tuple((start + i + n * -(extents.bounds(start)[0] // n)) % n for start, i, n in ends)

    def stored_points(self) -> Iterator[list[tuple[Index, Index, Scalar]]]:
        """Lists of points to load at once: their places in the tile and the grid, and whether they exist."""
        (*rows, width), n, size = self.tiling.stored, self.step.shape[-1], math.prod(self.tiling.stored)
        if self.threads > 1:
            rounds = -(-size // (self.threads * _LOADS_IN_FLIGHT))
            each = -(-size // (self.threads * rounds))
            for round_ in k.serial(rounds):
                numbers = [(round_ * each + load) * self.threads + self.thread for load in range(each)]
                places = [indexing.unflatten(k.index(i % size), self.tiling.stored) for i in numbers]
                yield [(at, self.wrapped(at), i < size) for at, i in zip(places, numbers, strict=True)]
            return
        for row in _nested(rows):  # A CPU copies the runs between the grid's ends as vectors.
            for turn in k.serial(-(-width // n) + 1):
                zero = turn * n - k.lift(self.origin[-1] % n)
                start, stop = k.maximum(zero, 0), k.minimum(zero + n, width)
                for i in k.vectorized(k.maximum(stop - start, 0), self.tiling.patch[-1]):
                    local, column = within([start + i, start + i - zero], (width, n))
                    yield [((*row, local), (*self.wrapped(row), column), True)]

    def core_points(self) -> Iterator[tuple[Index, Index]]:
        (*rows, width), shape, start = self.tiling.core, self.step.shape, _moved(self.origin, self.halo)
        if self.threads > 1:
            numbers = k.serial(self.thread, math.prod(self.tiling.core), self.threads)
            indices = (indexing.unflatten(k.index(number), self.tiling.core) for number in numbers)
        else:
            run = k.vectorized(extents.minimum(shape[-1] - start[-1], width), self.tiling.patch[-1])
            heights = [
                extents.minimum(n - top, height) for n, top, height in zip(shape, start, rows, strict=False)
            ]
            indices = ((*row, k.index(i)) for row in _nested(heights) for i in run)
        for index in indices:
            point = _moved(start, index)
            for _ in k.when(self.threads == 1 or all_hold(list(map(Range, point, shape)))):
                yield _moved(self.halo, index), within(point, shape)

    def channels(self, x: Node, point: Index) -> Iterator[tuple[Index, Index]]:
        """The index of each of a point's elements: in the array, and on its short axes."""
        return ((index, self.grid.short_part(x.shape, index)) for index in self.grid.indices(x.shape, point))

    def load(self, sources: dict[Node, Any]) -> None:
        """The other tiles are cleared, as no step writes their margins."""
        for x, registers in self.scalars.items():
            for index, _ in self.channels(x, ()):
                registers[index] = sources[x][index]
        slots = {name: self.slot(name) for name in self.slots}

        def elements(point: Index) -> Iterator[tuple[Name, Index, Scalar]]:
            for name in slots:
                for index, short in self.channels(name.grid, point):
                    yield (
                        name,
                        short,
                        0 if name.spare or name.grid not in sources else sources[name.grid][index],
                    )

        for points in self.stored_points():
            found = [list(elements(point)) for _, point, _ in points]
            for (local, _, is_stored), values in zip(points, found, strict=True):
                for _ in k.when(is_stored):
                    for name, short, value in values:
                        self.tiles[name.grid.type][slots[name], *short, *local] = value
        self.wait()

    def store(self, sinks: dict[Node, Any]) -> None:
        slots = {x: self.slot(Name(x)) for x in self.step.grids}
        for local, point in self.core_points():
            for x, slot in slots.items():
                for index, short in self.channels(x, point):
                    sinks[x][index] = self.tiles[x.type][slot, *short, *local]
        for _ in k.when(self.is_first):
            for x, registers in self.scalars.items():
                for index, _ in self.channels(x, ()):
                    sinks[x][index] = registers[index]

    def advance(self, number: Scalar, arrays: dict[Node, Any]) -> None:
        """One step."""
        step, arrays = self.step, arrays | self.scalars
        slots = {name: self.slot(name) for name in self.slots}
        scalars = step.values(step.scalars, (), lambda *_: None, arrays)
        for phase in step.phases:
            compute = functools.partial(self.compute, phase, slots, arrays)
            if self.threads > 1:
                self.on_own_patches(compute)
            else:
                for corner in self.corners(k.index(number)):
                    self.on_patch(corner, compute)
            self.wait()
        for (x, index), value in scalars.items():
            self.scalars[x][index] = value
        for name, taken in step.places.items():
            self.slots[name][()] = slots[taken]

    def on_own_patches(self, compute: Callable[[dict[Index, Index]], None]) -> None:
        """A GPU thread has the same points in every step, so their tests and addresses are computed once."""
        tiling, anywhere = self.tiling, (0,) * len(self.tiling.shape)
        for turn in range(tiling.turns):
            patch = indexing.unflatten(turn * self.threads + k.index(self.thread), tiling.patches)
            corner = _moved(tiling.margin, [i * size for i, size in zip(patch, tiling.patch, strict=True)])
            points = (_moved(corner, by) for by in itertools.product(*map(range, tiling.patch)))
            compute({at: self.step.point(self.wrapped(at), anywhere) for at in points})

    def corners(self, steps_taken: Extent) -> Iterator[Index]:
        """Of a CPU's patches, less those that lie wholly in what is already wrong."""
        tiling, lost = self.tiling, [steps_taken * reach for reach in self.step.reach]
        for patch in _nested(tiling.patches):
            corner = [i * size for i, size in zip(patch, tiling.patch, strict=True)]
            sides = zip(corner, tiling.patch, lost, tiling.shape, strict=True)
            matters = [Range(i + size - 1 - gone, n - 2 * gone + size - 1) for i, size, gone, n in sides]
            yield from (_moved(tiling.margin, corner) for _ in k.when(all_hold(matters)))

    def on_patch(self, corner: Index, compute: Callable[[dict[Index, Index]], None]) -> None:
        """A patch that is clear of the grid's borders has no coordinate to wrap or test."""
        step, (*rows, lanes) = self.step, self.tiling.patch

        def interior() -> None:
            for lane in k.lanes(lanes):
                points = [_moved(corner, by) for by in itertools.product(*map(range, rows), [k.index(lane)])]
                compute({at: step.point(_moved(self.origin, at), step.reach) for at in points})

        def border() -> None:
            for row in _nested(rows):
                for lane in k.lanes(lanes):
                    at = _moved(corner, (*row, k.index(lane)))
                    compute({at: step.point(self.wrapped(at), (0,) * len(at))})

        sides = zip(_moved(self.origin, corner), step.reach, self.tiling.patch, step.shape, strict=True)
        clear = [Range(at - reach, n - 2 * reach - size + 1) for at, reach, size, n in sides]
        k.branch(all_hold(clear), interior, border)

    def compute(
        self, phase: Phase, slots: dict[Name, Scalar], arrays: dict[Node, Any], points: dict[Index, Index]
    ) -> None:
        """Takes each point's place in the tile and in the grid. All the loads come first, and are shared."""
        step, load = self.step, functools.cache(lambda x, *at: self.tiles[x.type][slots[Name(x)], *at])

        def neighbour(local: Index, x: Node, short: Index, distances: Sequence[int]) -> Scalar:
            return load(x, *short, *_moved(local, distances))

        found = [
            step.values(phase, point, functools.partial(neighbour, at), arrays)
            for at, point in points.items()
        ]
        for local, values in zip(points, found, strict=True):
            for (x, short), value in values.items():
                self.tiles[x.type][slots[step.places[Name(x)]], *short, *local] = value
