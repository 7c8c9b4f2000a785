"""Tiles a loop of stencil steps across time.

A block copies a tile of the grid into its own memory, and takes several steps on it there. What it gets wrong
at the tile's edges creeps inwards by one reach in each step, so tiles overlap, and only their cores are kept.
The grid then crosses the memory bus, and the blocks wait for each other, once for all those steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.compiler.stages import own_cost
from accy.compiler.stencils.kernel import Tiling, kernel
from accy.compiler.stencils.step import Step, as_step
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Instance
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.rewrite import unrolled_scan


class _Core(NamedTuple):
    """What things take on one core or multiprocessor while all are busy, in nanoseconds."""

    launch: float
    operation: float
    """On one element of up to four bytes on a GPU, and for each of its bytes on a CPU."""
    cached_byte: float
    byte: float
    cache_bytes: int
    """Its share of the cache from which `cached_byte` is had."""


_GPU = _Core(launch=2000, operation=0.006, cached_byte=0.025, byte=0.05, cache_bytes=180_000)
_CPU = _Core(launch=500, operation=0.002, cached_byte=0.02, byte=0.09, cache_bytes=5_000_000)

_STEPS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 50, 64, 128)
_PATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)

# A thread computes so many rows at once, which share their loads: on a GPU more, unless threads would idle.
_PATCH_ROWS, _FILLS_A_GPU = 4, 2**20

# It takes fewer rows, and on a CPU one vector in place of two, where they would pass so many operations.
_PATCH_COST = 200

# The estimates are rough and tiles take a second copy of the grid, so they must promise this much.
_LEAST_GAIN = 1.25


def tiled(loop: Node, target: Target) -> Nodes | None:
    """The results of a scan, if it is a stencil and tiles are likely to be faster."""
    step = as_step(loop, target)
    if step is None:
        return None
    tiling = min(_tilings(step, target), key=lambda tiling: _time(tiling, target), default=None)
    if tiling is None or _LEAST_GAIN * _time(tiling, target) > _stepwise_time(step, target):
        return None
    carries, length = loop.params["carries"], loop.params["length"]
    taken = p.materialize(build.full((), 0, dtypes.int64))  # So that the first launch is like the others.
    init, rest = [*loop.operands[:carries], taken], loop.operands[carries:]
    reads = (1,) * len(init) + (math.inf,) * len(rest)
    instance = Instance("tiled_steps", kernel, tiling, tuple(x.type for x in init), reads, buffers=1)
    several = control.step_of(lambda *carry: build.results(p.custom_call(*carry, *rest, instance=instance)))
    return unrolled_scan(several, init, [], extents.ceil_div(length, tiling.steps), False, 2)[0][:-1]


def _tilings(step: Step, target: Target) -> Iterator[Tiling]:
    """Those that fit: two at once in a multiprocessor, or in half of a core's cache."""
    room = max(1, _PATCH_COST // step.cost)
    lanes = 1 if target.gpu else min(2, room) * target.lanes(step.itemsize)
    is_large = math.prod(step.shape) >= _FILLS_A_GPU
    most = (2 * _PATCH_ROWS if is_large else _PATCH_ROWS // 2) if target.gpu else _PATCH_ROWS
    patch = (*(min(power_of_two(room), most), 1)[: len(step.shape) - 1], lanes)
    least = (*patch[:-1], 32 if target.gpu else lanes)
    sides = [
        [unit * n for n in _PATCHES if unit * n < 2 * length + unit]
        for unit, length in zip(least, step.shape, strict=True)
    ]
    length = estimate(step.length)
    even = dict.fromkeys(-(-length // -(-length // most)) for most in _STEPS)
    most_bytes = target.shared_bytes // 2 - 1024
    for shape in itertools.product(*sides):
        for steps in even if math.prod(shape) * step.held_bytes <= most_bytes else ():
            tiling = Tiling(step, steps, shape, patch)
            if min(tiling.core) <= 0 or tiling.nbytes > most_bytes:
                break
            yield tiling


def _rates(step: Step, target: Target) -> tuple[float, float, float]:
    """The time of a launch, of one point's step, and of moving one of the grid's bytes."""
    core = _GPU if target.gpu else _CPU
    is_cached = math.prod(step.shape) * step.held_bytes <= core.cache_bytes * target.cores
    work = step.cost * core.operation * (max(1, step.itemsize // 4) if target.gpu else step.itemsize)
    return core.launch, work, core.cached_byte if is_cached else core.byte


def _time(tiling: Tiling, target: Target) -> float:
    step, (launch, work, byte) = tiling.step, _rates(tiling.step, target)
    length, rounds = estimate(step.length), -(-math.prod(tiling.count) // target.cores)
    moved = (math.prod(tiling.stored) + math.prod(tiling.core)) * step.point_bytes(step.grids)
    launches = -(-length // tiling.steps)
    sides = zip(tiling.shape, tiling.core, tiling.patch, strict=True)
    computed = math.prod(min(n, (n + core) / 2 + patch) for n, core, patch in sides)  # In an average step.
    return launches * (launch + rounds * moved * byte) + length * rounds * computed * work


def _stepwise_time(step: Step, target: Target) -> float:
    """A fused kernel's lanes run along the channels, and each computes them all. On a GPU it has no interior,
    and so tests every index."""
    launch, work, byte = _rates(step, target)
    testing = 2 * sum(map(own_cost, step.body.nodes)) if target.gpu else 0
    work *= max(step.grid.held(x.shape) for x in step.grids) * max(1, testing / step.cost)
    written = [x for phase in step.phases for x in phase.outputs]
    moved = step.point_bytes([*step.phases[-1].taps, *written])
    launch *= len(step.phases)
    each = math.prod(step.shape) / target.cores * max(work, moved * byte)
    return estimate(step.length) * (launch + each)
