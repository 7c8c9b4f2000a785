"""Chooses the engine and the tiles for each of the GPU's sweeps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.kernel.hardware import Target
from accy.library.attention import gpu_sweeps
from accy.library.attention.gpu_doubles import Doubles
from accy.library.attention.gpu_engine import Engine, Fragments, Scalars, Tiling
from accy.library.attention.gpu_hopper import LaggingWarpgroups, Warpgroups
from accy.library.attention.gpu_sweeps import Plan
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.attention.softmax import Operands, turn_of
from accy.library.family import Sink
from accy.library.matmul.gpu_maps import is_mappable


@dataclass(frozen=True)
class Candidate:
    engine: type[Engine]
    tiling: Tiling
    longest: int
    """The longest head for which its sums fit the registers."""
    speed: int
    """In TFLOP/s on Hopper, with such heads. Only the ratios matter, so they serve other cards too."""


_SMALL = [
    Candidate(Fragments, Tiling(64, 32, 2), 256, 190),
    Candidate(Fragments, Tiling(32, 16, 2), 256, 80),
    Candidate(Fragments, Tiling(16, 16, 2), 128, 70),
    Candidate(Doubles, Tiling(64, 32, 2), 128, 45),
    Candidate(Doubles, Tiling(128, 32, 2), 128, 42),
    Candidate(Doubles, Tiling(16, 16, 2), 128, 20),
    Candidate(Scalars, Tiling(64, 32, 2), 128, 34),
    Candidate(Scalars, Tiling(128, 32, 2), 128, 31),
    Candidate(Scalars, Tiling(32, 32, 2, warp_rows=8), 256, 24),
    Candidate(Scalars, Tiling(16, 16, 2, warp_rows=4), 256, 10),
]
CANDIDATES = {
    "forward": [
        Candidate(LaggingWarpgroups, Tiling(192, 128, 3), 64, 620),
        Candidate(LaggingWarpgroups, Tiling(256, 64, 4), 64, 570),
        Candidate(LaggingWarpgroups, Tiling(128, 128, 2), 128, 560),
        Candidate(LaggingWarpgroups, Tiling(128, 64, 2), 256, 430),
        Candidate(Fragments, Tiling(64, 64, 2), 128, 240),
        *_SMALL,
    ],
    "queries": [
        Candidate(Warpgroups, Tiling(192, 64, 4), 64, 680),
        Candidate(Warpgroups, Tiling(128, 64, 3), 128, 600),
        Candidate(Warpgroups, Tiling(64, 64, 2), 256, 400),
        Candidate(Fragments, Tiling(64, 64, 2), 128, 260),
        *_SMALL,
    ],
    "keys": [
        Candidate(Warpgroups, Tiling(128, 64, 3), 128, 600),
        Candidate(Warpgroups, Tiling(64, 64, 2), 256, 400),
        Candidate(Fragments, Tiling(64, 64, 2), 64, 250),
        *_SMALL,
    ],
}

# A second kernel, to merge parts, takes as long as a sweep over so many keys.
_PART_KEYS, _LEAST_PART = 256, 64
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)

# More warps than this have no registers to spare for a mask, and fewer leave a multiprocessor waiting.
_ROOMY_WARPS = 8

# A multiprocessor runs so many warps as fast as one.
_SCHEDULERS = 4

# Sweeps of this many heads can run together, and still read most of their keys from the cache.
_BANDS = (16, 12, 14, 18, 20, 24, 8, 10, 28, 32)

# With this few sweeps for each block all heads make one band, and with more than many, any band is even.
_FEW_TURNS, _MANY_TURNS = 4, 256

# How much slower a block is that has a multiprocessor to itself, with too few warps to hide its waits.
_ALONE = 1.6


def schedules(query: Attention, target: Target) -> Iterator[tuple[Plan, ...]]:
    """A plan for the forward sweep, or one for that of the queries and one for that of the keys."""
    if query.dtype == dtypes.float64:
        return
    kinds = ("queries", "keys") if isinstance(query, AttentionGradient) else ("forward",)
    candidates = [_plans(kind, query, target) for kind in kinds]
    if all(candidates):
        for rank in range(max(map(len, candidates))):
            yield tuple(plans[min(rank, len(plans) - 1)] for plans in candidates)


def _plans(kind: str, query: Attention, target: Target, mappable: bool = True) -> list[Plan]:
    """Those that fit, the likeliest first."""
    engines: list[type[Engine]] = [Scalars]
    if query.dtype in dtypes.HALVES and "warp_product" in target.features:
        mappable &= "copy_tile" in target.features and extents.at_most(1, query.queries * query.keys)
        engines = [Fragments, Warpgroups, LaggingWarpgroups] if mappable else [Fragments]
    elif query.dtype == dtypes.float32 and "fast_float64" in target.features:
        engines.append(Doubles)
    dims = [estimate(query.dim), estimate(query.value_dim)]
    held, times = dims[:1] if kind == "forward" else dims, {}
    for c in CANDIDATES[kind]:
        needed = c.engine.shared_bytes(c.tiling, query.dtype, held, dims)
        warps = c.tiling.rows // c.tiling.warp_rows
        crowded = warps > _ROOMY_WARPS and not (gpu_sweeps.is_folded(query) and query.mask_dtype is None)
        if c.engine in engines and max(dims) <= c.longest and needed <= target.shared_bytes and not crowded:
            plan = _planned(kind, query, target, c, min(target.shared_bytes // needed, _ROOMY_WARPS // warps))
            alone = target.shared_bytes // needed * warps < _ROOMY_WARPS and not c.engine.whole_tiles
            times[plan] = _work(kind, query, target, plan) / c.speed * (_ALONE if alone else 1)
    return sorted(times, key=times.__getitem__)


def _work(kind: str, query: Attention, target: Target, plan: Plan) -> float:
    """The scores that the busiest multiprocessor computes. Starting and ending a sweep count as some more."""
    (heads, length), rows = _held(kind, query, plan), plan.tiling.rows
    waves = math.ceil(heads * math.ceil(length / rows) * plan.parts / target.cores)
    streamed = estimate(query.group * query.queries if kind == "keys" else query.keys)
    if query.causal and query.queries == query.keys:
        streamed = max(streamed // waves, (streamed + rows) // 2)
    merging = _PART_KEYS * (kind == "keys" and plan.parts > 1)
    waves = max(waves, _SCHEDULERS * plan.tiling.warp_rows // rows)
    return waves * rows * (streamed / plan.parts + 2 * plan.tiling.columns + merging)


def _held(kind: str, query: Attention, plan: Plan) -> tuple[int, int]:
    """How many matrices have their rows held, and how many rows each has."""
    if kind == "keys":
        return estimate(query.batch * query.key_heads), estimate(query.keys)
    group = query.group if plan.folds else 1
    return estimate(query.batch * query.heads // group), estimate(group * query.queries)


def _planned(kind: str, query: Attention, target: Target, candidate: Candidate, resident: int) -> Plan:
    """So many blocks are `resident` on a multiprocessor."""
    engine, tiling = candidate.engine, candidate.tiling
    folds = kind != "keys" and not engine.whole_tiles and estimate(query.queries) < tiling.rows
    plan = Plan(engine, tiling, folds=folds)
    heads, length = _held(kind, query, plan)
    tiles = math.ceil(length / tiling.rows)
    if kind == "keys":
        splits = (replace(plan, parts=parts) for parts in _PARTS)
        plan = min(splits, key=lambda split: _work(kind, query, target, split))
    elif not engine.whole_tiles:
        wanted, keys = target.cores * max(2, resident) // (heads * tiles), estimate(query.keys)
        plan = replace(plan, parts=max(1, min(wanted, keys // _LEAST_PART)) if keys >= _PART_KEYS else 1)
    return replace(plan, band=_band(plan, heads, tiles, target.cores)) if query.causal else plan


def _band(plan: Plan, heads: int, tiles: int, cores: int) -> int:
    """Blocks that stay are dealt their sweeps beforehand, so for them the band decides how even that is."""
    turns = math.ceil(heads * tiles * plan.parts / cores)
    if turns <= _FEW_TURNS:
        return heads
    if turns > _MANY_TURNS or not plan.engine.whole_tiles:
        return _BANDS[0]
    numbers = turn_of(np.arange(cores), np.arange(turns)[:, None], cores) // plan.parts
    exists = numbers < heads * tiles

    def longest_share(band: int) -> int:
        _, ranks = replace(plan, band=band).order(numbers * exists, heads, tiles, np.minimum)
        return np.sum((tiles + 1 - ranks) * exists, axis=0).max()

    return min(_BANDS, key=longest_share)


def _adapted(kind: str, plan: Plan, x: Operands) -> Plan:
    """Only now is it known how the operands lie, and so whether the copy engine can read them."""
    sources = [x.q, x.k, x.v, *([] if kind == "forward" else [x.cotangent])]
    if not plan.engine.whole_tiles or all(is_mappable(s, 2, 3) for s in sources):
        return plan
    return replace(_plans(kind, x.query, k.target(), mappable=False)[0], parts=plan.parts)


def forward(plan: Plan, x: Operands, *sinks: Sink) -> None:
    gpu_sweeps.forward(_adapted("forward", plan, x), x, *sinks)


def query_gradient(plan: Plan, x: Operands, of_q: Sink, *_: Sink) -> None:
    gpu_sweeps.query_gradient(_adapted("queries", plan, x), x, of_q)


def key_and_value_gradient(plan: Plan, x: Operands, of_k: Sink | None, of_v: Sink | None, *_: Sink) -> None:
    gpu_sweeps.key_gradient(_adapted("keys", plan, x), x, of_k, of_v)


def key_gradient(plan: Plan, x: Operands, of_k: Sink, *_: Sink) -> None:
    key_and_value_gradient(plan, x, of_k, None)


def value_gradient(plan: Plan, x: Operands, of_v: Sink, *_: Sink) -> None:
    key_and_value_gradient(plan, x, None, of_v)
