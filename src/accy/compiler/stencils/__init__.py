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
from accy.kernel.collectives import SUBGROUP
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


_GPU = _Core(launch=1500, operation=0.006, cached_byte=0.025, byte=0.05, cache_bytes=180_000)
_CPU = _Core(launch=500, operation=0.002, cached_byte=0.02, byte=0.09, cache_bytes=5_000_000)

_STEPS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 50, 64, 128)
_PATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)

# A thread computes so many rows at once, which share their loads. It takes fewer, and on a CPU one vector in
# place of two, where they would pass so many operations.
_CPU_ROWS, _GPU_ROWS = (4,), (1, 4, 8, 16)
_PATCH_COST = 300

# Without mask registers, the two vectors at each end of a fused kernel's row take this much longer.
_MASKING = 4

# What is left of the time when a multiprocessor copies one tile while it computes another.
_OVERLAPPED = 0.7

# The estimates are rough and tiles take a second copy of the grid, so they must promise this much.
_LEAST_GAIN = 1.25


def tiled(loop: Node, target: Target) -> Nodes | None:
    """The results of a scan, if it is a stencil and tiles are likely to be faster."""
    step = as_step(loop, target)
    if step is None:
        return None
    tiling = min(_tilings(step, target), key=lambda x: (_time(x, target), x.turns), default=None)
    if tiling is None or _LEAST_GAIN * _time(tiling, target) > _stepwise_time(step, target):
        return None
    carries, length = loop.params["carries"], loop.params["length"]
    taken = p.materialize(build.full((), 0, dtypes.int64))  # So that the first launch is like the others.
    init, rest = [*loop.operands[:carries], taken], loop.operands[carries:]
    reads = (1,) * len(init) + (math.inf,) * len(rest)
    instance = Instance("tiled_steps", kernel, tiling, tuple(x.type for x in init), reads, buffers=1)
    several = control.step_of(lambda *carry: build.results(p.custom_call(*carry, *rest, instance=instance)))
    return unrolled_scan(several, init, [], extents.ceil_div(length, tiling.steps), False, 2)[0][:-1]


def _patches(step: Step, target: Target) -> Iterator[tuple[int, ...]]:
    room = power_of_two(max(1, _PATCH_COST // step.cost))
    lanes = 1 if target.gpu else min(2, room) * target.lanes(step.itemsize)
    heights = (_GPU_ROWS if target.gpu else _CPU_ROWS) if step.shape[1:] else (1,)
    for rows in dict.fromkeys(min(rows, room) for rows in heights):
        yield *(rows, 1)[: len(step.shape) - 1], lanes


def _tilings(step: Step, target: Target) -> Iterator[Tiling]:
    """Those that fit: two at once in a multiprocessor, or in half of a core's cache."""
    length, most_bytes = estimate(step.length), target.shared_bytes // 2 - 1024
    even = dict.fromkeys(-(-length // -(-length // most)) for most in _STEPS)
    for patch in _patches(step, target):
        units = (*patch[:-1], SUBGROUP if target.gpu else patch[-1])
        sides = (
            [unit * n for n in _PATCHES if unit * n < 2 * side + unit]
            for unit, side in zip(units, step.shape, strict=True)
        )
        for shape in itertools.product(*sides):
            turns = Tiling(step, 1, shape, patch).turns if target.gpu else 1
            points = turns * patch[0]
            is_small = turns == 1 or (points <= max(_GPU_ROWS) and points * step.cost <= 3 * _PATCH_COST)
            for steps in even if is_small and math.prod(shape) * step.held_bytes <= most_bytes else ():
                tiling = Tiling(step, steps, shape, patch)
                if min(tiling.core) <= 0 or tiling.nbytes > most_bytes:
                    break
                yield tiling


def _rates(step: Step, target: Target) -> tuple[float, float, float]:
    """The time of a launch, of one point's step, and of moving one of the grid's bytes."""
    core = _GPU if target.gpu else _CPU
    cache_bytes = 2 * target.shared_bytes if "slow_shared_cache" in target.features else core.cache_bytes
    is_cached = math.prod(step.shape) * step.held_bytes <= cache_bytes * target.cores
    work = step.cost * core.operation * (max(1, step.itemsize // 4) if target.gpu else step.itemsize)
    return core.launch, work, core.cached_byte if is_cached else core.byte


def _time(tiling: Tiling, target: Target) -> float:
    step, (launch, work, byte) = tiling.step, _rates(tiling.step, target)
    length, rounds = estimate(step.length), -(-math.prod(tiling.count) // target.cores)
    moved = (math.prod(tiling.stored) + math.prod(tiling.core)) * step.point_bytes(step.grids)
    moved *= max(1, 4 // step.itemsize) if target.gpu else 1  # Its threads copy one element at a time.
    launches = -(-length // tiling.steps)
    sides = zip(tiling.shape, tiling.core, tiling.patch, strict=True)
    computed = math.prod(n if target.gpu else min(n, (n + core) / 2 + patch) for n, core, patch in sides)
    busy = rounds * (launches * moved * byte + length * computed * work)
    return launches * launch + busy * (_OVERLAPPED if target.gpu and rounds > 1 else 1)


def _stepwise_time(step: Step, target: Target) -> float:
    """A fused kernel's lanes run along the channels, and each computes them all. On a GPU it has no interior,
    and so tests every index."""
    launch, work, byte = _rates(step, target)
    testing = 2 * sum(map(own_cost, step.body.nodes)) if target.gpu else 0
    work *= max(step.grid.held(x.shape) for x in step.grids) * max(1, testing / step.cost)
    if not target.gpu and "mask_registers" not in target.features:
        work *= 1 + _MASKING * min(1, 4 * target.lanes(step.itemsize) / step.shape[-1])
    written = [x for phase in step.phases for x in phase.outputs]
    moved = step.point_bytes([*step.phases[-1].taps, *written])
    launch *= len(step.phases)
    each = math.prod(step.shape) / target.cores * max(work, moved * byte)
    return estimate(step.length) * (launch + each)
