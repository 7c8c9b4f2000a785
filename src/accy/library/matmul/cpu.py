"""How the packed product for CPUs is cut up among the cores and their caches, by a model of its time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from accy.base import dtypes, extents
from accy.base.extents import ceil_div, estimate
from accy.kernel.hardware import Target
from accy.kernel.schedules import even, power_of_two
from accy.library.family import Instance
from accy.library.matmul import cpu_pairs, cpu_skinny
from accy.library.matmul.cpu_packed import Tiles, product
from accy.library.matmul.cpu_tiles import (
    LAUNCH,
    best_shape,
    evened,
    in_parallel,
    line_length,
    planned,
    tile_shapes,
)
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

_SLICE_BYTES = 1280
"""Of one row of a strip. Longer slices save trips through the partial sums; shorter ones keep it in cache."""

# Of a block. The first is a multiple of the usual register tiles' rows.
_MOST_ROWS, _MOST_COLUMNS = 1056, 1024

# A constant `b` is worth a packed copy if it fills panels, and if packing would take 3% of a block's time.
_LEAST_SIDE, _PACKING_SHOWS = 64, 384

# With so few rows, `cpu_skinny` is as quick, and spreads better over many cores.
_STREAMED_ROWS = 8

# Its k is never split, so it is packed only where that seems at most this many times slower.
_UNSPLIT = 1.4

# In multiply-adds of one vector: packing one, which comes from beyond the core's cache, and adding an element
# of a part of a split product to the others.
_PACKING, _JOINING = 12, 8

# And what it costs for two cores to write to one row: each prefetches the other's cache lines away.
_SHARED_ROW = 600


@dataclass(frozen=True)
class Blocking:
    """What tuning may vary. The rest of the Tiles follows from this and the lengths."""

    registers: tuple[int, int] | None = None
    """The rows and vectors of the register tile; by default, those that waste the least."""
    slice_bytes: int = _SLICE_BYTES
    most_rows: int = _MOST_ROWS
    share: int = 2
    """A slice of `b` takes at most one part in so many of the core's cache."""


def tilings(query: BatchedProduct, target: Target) -> Iterator[Blocking]:
    yield Blocking()
    distinct = {_best_tiles(query, target, Blocking())[0]}
    for blocking in (
        *(Blocking(registers=shape) for shape in tile_shapes(target.vector_registers)),
        *(Blocking(slice_bytes=size) for size in (_SLICE_BYTES // 2, _SLICE_BYTES * 2)),
        Blocking(most_rows=_MOST_ROWS // 4),
    ):
        if (tiles := _best_tiles(query, target, blocking)[0]) not in distinct:
            distinct.add(tiles)
            yield blocking


def instance(query: BatchedProduct, target: Target, blocking: Blocking) -> Instance:
    tiles, _ = _best_tiles(query, target, blocking)
    reads = (estimate(ceil_div(query.n, tiles.width)), estimate(ceil_div(query.m, tiles.height)))
    return Instance("matmul", product, tiles, (query.result,), reads)


def if_worth_packing(query: BatchedProduct, target: Target) -> Iterator[Blocking]:
    """For a `b` that is packed once. Its panels do not depend on `m`, so that all lengths share one copy."""
    m, tiles = estimate(query.m), _best_tiles(replace(query, m=_MOST_ROWS), target, Blocking())[0]
    is_plain = query.dtype == dtypes.widened(query.dtype) and not any(cpu_skinny.tilings(query, target))
    is_large = m > _STREAMED_ROWS and min(estimate(query.n), estimate(query.k)) >= _LEAST_SIDE
    if not (is_large and (is_plain or tiles.paired)):
        return
    usual, time = _best_tiles(query, target, Blocking())
    if_split = _time(query, target, splits(query, target))
    if estimate(usual.height) <= _PACKING_SHOWS and time < _UNSPLIT * if_split:
        rows = tiles.rows if cpu_pairs.has_matrices(query.dtype, target) else evened(tiles.rows, m)
        yield Blocking((rows, tiles.vectors), share=4)  # The next slice is fetched into the cache too.


def prepacked(query: BatchedProduct, blocking: Blocking, target: Target, a: Node, b: Node) -> list[Node]:
    plain = instance(query, target, blocking)
    tiles = replace(plain.schedule, packed=query.n)
    b = cpu_pairs.paired(b, 1, cpu_pairs.at_once(target)) if tiles.paired else b
    count = ceil_div(query.n, tiles.columns)
    b = build.reshape(build.pad_axis(b, 2, 0, count * tiles.columns), (*b.shape[:2], count, tiles.columns))
    panels = p.materialize(build.transpose(b, (0, 2, 1, 3)))
    return build.results(
        p.custom_call(a, panels, instance=replace(plain, schedule=tiles, reads=(plain.reads[0], math.inf)))
    )


def splits(query: BatchedProduct, target: Target) -> int:
    most = min(target.cores, estimate(query.k) // _LEAST_SIDE)
    return min((2**n for n in range(max(1, most.bit_length()))), key=functools.partial(_time, query, target))


def _time(query: BatchedProduct, target: Target, parts: int) -> float:
    part = replace(query, batch=query.batch * parts, k=query.k // parts)
    joining = LAUNCH + _JOINING * estimate(part.result.size) / target.cores if parts > 1 else 0
    return _best_tiles(part, target, Blocking())[1] + joining


@functools.lru_cache(maxsize=256)
def _best_tiles(query: BatchedProduct, target: Target, blocking: Blocking) -> tuple[Tiles, float]:
    """The tiles with which the slowest core is done soonest, and how long that takes."""
    itemsize = dtypes.widened(query.dtype).itemsize
    matrices = cpu_pairs.has_matrices(query.dtype, target)
    paired = cpu_pairs.applies(query.dtype, target)
    steps = cpu_pairs.words(query.k, target) if paired else query.k
    batch, m, n, depth = estimate(query.batch), planned(query.m), planned(query.n), estimate(steps)
    lanes = min(target.lanes(max(itemsize, 4)), max(2, power_of_two(extents.bounds(query.n)[1])))
    lanes = target.lanes(4) if paired else lanes
    shapes = [blocking.registers] if blocking.registers else tile_shapes(target.vector_registers)
    rows, vectors = cpu_pairs.MATRIX_SHAPE if matrices else best_shape(query.m, ceil_div(n, lanes), shapes)
    speed = cpu_pairs.MATRIX_SPEED if matrices else 1
    columns, deepest = vectors * lanes, blocking.slice_bytes // max(itemsize, 4)
    slice_ = even(steps, 1, lanes, deepest)
    tallest = blocking.most_rows // rows * rows
    in_the_cache = target.shared_bytes // blocking.share // (extents.bounds(slice_)[1] * itemsize)
    widest = min(_MOST_COLUMNS, in_the_cache) // columns * columns

    def time(cuts: tuple[int, int]) -> float:
        height = estimate(even(m, cuts[0], rows, tallest))
        width = estimate(even(n, cuts[1], columns, widest))
        blocks = batch * ceil_div(m, height) * ceil_div(n, width)
        each = depth * (height * width / speed + _PACKING * (height + width)) / lanes
        each += _SHARED_ROW * height if width < n and batch * ceil_div(m, height) % target.cores else 0
        return in_parallel(blocks, each, target)

    def likely_cuts() -> Iterator[tuple[int, int]]:
        """For each number of cuts down, those across with which the blocks just fill some waves of cores."""
        fewest_down, fewest_across = ceil_div(m, tallest), ceil_div(n, widest)
        for down in range(fewest_down, min(fewest_down + target.cores, ceil_div(m, rows)) + 1):
            waves = ceil_div(batch * down * fewest_across, target.cores)
            yield down, fewest_across
            yield from ((down, (waves + more) * target.cores // (batch * down)) for more in range(3))

    down, across = min(likely_cuts(), key=time)
    height, width = even(query.m, down, rows, tallest), even(query.n, across, columns, widest)
    line = line_length(query.dtype)
    return Tiles(rows, vectors, lanes, height, width, slice_, line, paired), time((down, across))
