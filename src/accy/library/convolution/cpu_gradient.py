"""The gradient of a convolution's filters on a CPU, from the same slabs as the convolution.

Each weight's gradient is the dot product of a plane of the slab, shifted, with a plane of the result's
gradient. With many filters, those planes are *turned*, lanes run along the filters, and the slab's elements
are broadcast from where they lie. With few, lanes run along the planes and are added up at the end of each.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import even
from accy.kernel.transposing import lane_sums
from accy.library.convolution import cpu
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution, FilterGradient
from accy.library.convolution.slab import Box
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import cpu_pairs
from accy.library.matmul.cpu_tiles import (
    LAUNCH,
    Tile,
    fills_lanes,
    in_parallel,
    pack_transposing,
    steps,
    tile_shapes,
    tile_time,
)
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# In multiply-adds of one vector: adding up the lanes of one, and loading one across two cache lines.
_LANE_SUM, _UNALIGNED = 5, 2

# Each row of a register tile takes a pointer, and there are registers for no more.
_POINTERS = 8

# The most that a block may take, of which the cost model picks.
_FILTERS, _CHANNELS = (32, 64, 128, 256), (1, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Planes:
    percent: int = 60
    """How much of the core's cache the planes and the sums may take."""


@dataclass(frozen=True)
class Blocks(cpu.Blocks):
    """The register tile is in weights of a filter and in filters, or vectors of them if `turned`."""

    turned: bool = False
    parts: int = 1
    """A block sums one of so many parts of the boxes."""


def schedules(query: FilterGradient, target: Target) -> Iterator[Planes]:
    for schedule in (Planes(), Planes(30), Planes(120)):
        if _best(cpu.flattened(query.convolution), target, schedule):
            yield schedule


def expand(query: FilterGradient, schedule: Planes, target: Target, x: Node, change: Node) -> list[Node]:
    flat = cpu.flattened(query.convolution)
    blocks = _best(flat, target, schedule)
    assert blocks is not None
    x = build.reshape(x, (flat.batch, flat.groups, flat.channels, *flat.lengths))
    change = build.reshape(change, cpu.flat_results(flat)[0].shape)
    result = Type(
        dtypes.widened(flat.dtype), (blocks.parts, flat.groups, flat.filters, flat.channels * flat.taps)
    )
    down, along = ceil_div(flat.filters, blocks.filters), ceil_div(flat.channels, blocks.channels)
    reads = blocks.box.copies * estimate(down), estimate(along)
    instance = Instance("filter_gradient", _gradient, blocks, (result,), reads)
    (parts,) = build.results(p.custom_call(x, change, instance=instance))
    return [build.convert(build.reduce(parts, "add", [0]), flat.dtype)]


def _shapes(target: Target, turned: bool, lanes: int) -> list[tuple[int, int]]:
    many = target.vector_registers > 16
    if turned:
        shapes = tile_shapes(target.vector_registers) + ([(5, 5)] if many else [])
    else:
        shapes = [(3, 8), (6, 4), (9, 2), (9, 1)] if many else [(2, 4), (4, 2), (5, 1)]
    return [(min(rows, _POINTERS if turned else lanes), across) for rows, across in shapes]


@functools.lru_cache(maxsize=256)
def _best(query: Convolution, target: Target, schedule: Planes) -> Blocks | None:
    """Those with which the slowest core is done soonest. None if one channel's window overflows the slab."""
    itemsize, taps = dtypes.widened(query.dtype).itemsize, query.taps
    lanes, room = target.lanes(itemsize), target.shared_bytes * schedule.percent // 100 // itemsize
    groups, channels, filters = map(estimate, (query.groups, query.channels, query.filters))
    turned = fills_lanes(min(filters, lanes), lanes)
    matrices = turned and cpu_pairs.has_matrices(query.dtype, target)
    paired = matrices or (turned and cpu_pairs.applies(query.dtype, target) and estimate(query.batch) > 1)
    speed, unit = cpu_pairs.MATRIX_SPEED if matrices else 1, lanes if turned else 1

    def tiles_time(shape: tuple[int, int], weights: int, filters: int) -> float:
        """For one place if turned, and otherwise for a vector of them."""
        if turned:
            return tile_time(shape, weights, ceil_div(filters, lanes)) / speed
        rows, across = shape
        each = max(rows * across + 2, _UNALIGNED * rows + across)
        return ceil_div(weights, rows) * ceil_div(filters, across) * each

    shapes = [cpu_pairs.MATRIX_SHAPE] if matrices else _shapes(target, turned, lanes)
    shape = min(shapes, key=lambda shape: tiles_time(shape, channels * taps, filters))
    wide, adding = shape[1] * unit, cpu.FETCH * groups * filters * channels * taps / lanes / target.cores

    def candidates(box: Box) -> Iterator[tuple[float, Blocks]]:
        vectors, boxes = estimate(box.vectors()), estimate(extents.size(box.counts))
        filling, copying = (time + cpu.FETCH * vectors for time in box.times)
        places = math.prod(estimate(side.size) for side in box.sides)
        terms, copying = (places + _LANE_SUM, 2 * copying) if turned else (vectors + _LANE_SUM, copying)
        for most_filters, most_channels in itertools.product(_FILTERS, _CHANNELS):
            down, along = ceil_div(filters, most_filters), ceil_div(channels, most_channels)
            tall, deep = ceil_div(filters, down * wide) * wide, ceil_div(channels, along)
            if (wide + deep * box.planes) * box.plane + tall * deep * taps > room:
                continue
            count, own = groups * ceil_div(filters, tall) * along, min(tall, filters)
            each = terms * tiles_time(shape, deep * taps, own) + deep * filling + own * copying + cpu.BLOCK
            writing = (cpu.TURN + 3 * cpu.FETCH) * own * deep * taps / lanes
            sizes = even(query.filters, down, wide, tall), even(query.channels, along, 1, deep)
            evenly = target.cores // math.gcd(count, target.cores)
            for parts in (min(n, boxes) for n in (1, ceil_div(target.cores, count), evenly, 2 * evenly)):
                time = in_parallel(count * parts, ceil_div(boxes, parts) * each + writing, target)
                time += LAUNCH + parts * adding if parts > 1 else 0
                yield time, Blocks(query, box, *shape, *sizes, paired, turned, parts)

    boxes = slabs.boxes(ceil_div(query.batch, 1 + paired), query.lengths, query.windows, lanes)
    if matrices:  # Their rows are evenly spaced, and are one run each.
        boxes = [box for box in boxes if (box.planes, box.joined, box.sides[0].size) == (taps, 1, 1)]
    return min((x for box in boxes for x in candidates(box)), key=lambda x: x[0], default=(0, None))[1]


@dataclass(frozen=True)
class _Filled:
    """A slab, and what is needed to multiply it."""

    box: Box
    corner: Sequence[Scalar]
    sizes: Sequence[Scalar]
    slab: k.Buffer
    offsets: k.Buffer
    """Where each of the `weights` of a filter finds the input of the first result."""
    weights: Scalar
    watch: cpu_pairs.Watch | None


@k.inline
def _gradient(blocks: Blocks, out: Sink, x: Source, change: Source) -> None:
    query, box, lanes, dtype = blocks.query, blocks.box, blocks.box.lanes, dtypes.widened(x.dtype)
    if blocks.paired:
        x, change = cpu_pairs.Pairs(x, axis=0), cpu_pairs.Pairs(change, axis=0)
    tallest, deepest = extents.bounds(blocks.filters)[1], extents.bounds(blocks.channels)[1]
    apart, taps, boxes = box.planes * box.plane, query.taps, k.lift(extents.size(box.counts))
    longest = deepest * taps + blocks.rows

    slab = k.shared(deepest * apart + blocks.rows * box.plane, dtypes.widened(x.dtype))
    offsets = k.shared(longest, dtypes.int32)
    sums = k.shared((longest, tallest + lanes) if blocks.turned else (tallest, longest), dtype)

    cuts = ceil_div(query.filters, blocks.filters), ceil_div(query.channels, blocks.channels)
    part, group, down, along = k.blocks(blocks.parts, query.groups, *cuts)
    top, filters = k.piece(down, blocks.filters, query.filters)
    first, channels = k.piece(along, blocks.channels, query.channels)
    weights = channels * taps
    for j in range(weights + blocks.rows):  # Those past the edge repeat the last one, and are not stored.
        c, tap = divmod(min(j, max(weights - 1, 0)), taps)
        offsets[j] = c * apart + box.offset(tap)
    for j in k.vectorized(sums.size, lanes):
        sums.reshape(sums.size)[j] = 0

    for number in range(part * boxes // blocks.parts, (part + 1) * boxes // blocks.parts):
        corner, sizes = box.placed([k.lift(n) for n in extents.unflatten(k.index(number), box.counts)])
        watch = cpu_pairs.Watch(lanes) if blocks.paired else None
        cpu.fill(slab, box, corner, x, (group, first), channels, watch)
        multiply = _add_turned if blocks.turned else _add_dots
        filled = _Filled(box, corner, sizes, slab, offsets, weights, watch)
        multiply(blocks, sums, filled, change, group * k.lift(query.filters) + top, filters)

    for start in range(0, filters, lanes):
        if blocks.turned:
            lines = k.shared((1, lanes, ceil_div(longest, lanes) * lanes), dtype)
            pack_transposing(lines, lines.shape[2], lambda i, j: sums[j, start + i], lanes, weights, lanes)
        for i in range(min(lanes, filters - start)):
            for j in k.vectorized(weights, lanes):
                total = lines[0, i, j] if blocks.turned else sums[start + i, j]
                out[part, group, top + start + i, first * taps + j] = total


@k.inline
def _add_turned(
    blocks: Blocks, sums: k.Buffer, x: _Filled, change: Source, top: Scalar, filters: Scalar
) -> None:
    lanes, wide = x.box.lanes, blocks.vectors * x.box.lanes
    panel = k.shared((x.box.plane + lanes, wide), x.slab.dtype)
    for left in range(0, filters, wide):
        for image, position, start, run in slabs.runs(x.box, x.corner, x.sizes):

            def place(j: Scalar, f: Scalar) -> tuple[Scalar, ...]:
                return image, top + left + f, position + j

            own = k.Buffer(panel.memory, (1, *panel.extents), k.index(start * wide))
            ahead = lambda j, f: change.prefetch(place(j, f))  # noqa: E731
            pack_transposing(
                own, wide, lambda j, f: change[place(j, f)], run, min(wide, filters - left), lanes, ahead
            )
            if x.watch:
                x.watch.search(own, 1, run * wide)

        def multiply(fma: Any) -> None:
            if fma is cpu_pairs.matrix_dot:
                _add_matrices(sums, left, x, panel)
                return
            for row in range(0, x.weights, blocks.rows):
                tile = Tile(blocks.rows, blocks.vectors, lanes, sums.dtype)
                offsets = [x.offsets[row + i] for i in k.unrolled(blocks.rows)]
                tile.clear()
                for _, _, start, run in slabs.runs(x.box, x.corner, x.sizes):
                    for at in steps(run):
                        tile.add(
                            lambda i: x.slab[offsets[i] + start + at],
                            lambda j: panel.vector((start + at, j), lanes),
                            fma,
                        )
                for i, j in tile.places:
                    sums[row + i, left + j] = sums.vector((row + i, left + j), lanes) + tile[i, j]

        cpu_pairs.with_fma(x.watch, multiply)


@k.inline
def _add_matrices(sums: k.Buffer, left: Scalar, x: _Filled, panel: k.Buffer) -> None:
    """Both factors are first padded with zeros to a whole number of steps."""
    planes, run = x.slab.reshape(x.slab.size // x.box.plane, x.box.plane), math.prod(x.sizes)
    padding, tile = -run % cpu_pairs.MATRIX_DEPTH, cpu_pairs.MatrixTile()
    for row in range(x.weights):
        for j in k.lanes(cpu_pairs.MATRIX_DEPTH, padding):
            planes[row, run + j] = 0
    for at in range(run, run + padding):
        panel[at, 0] = k.filled(0, panel.dtype, panel.shape[1])
    for row in range(0, x.weights, cpu_pairs.MATRIX_SHAPE[0]):
        tile.load(sums, row, left)
        for at in range(0, run, cpu_pairs.MATRIX_DEPTH):
            cpu_pairs.matrix_dot(planes, (row, at), panel, (at, 0))
        tile.store(sums, row, left)


@k.inline
def _add_dots(
    blocks: Blocks, sums: k.Buffer, x: _Filled, change: Source, top: Scalar, filters: Scalar
) -> None:
    box, lanes = x.box, x.box.lanes
    planes, is_result = k.shared((blocks.vectors, box.plane), sums.dtype), k.shared(box.plane, sums.dtype)
    for j in k.vectorized(box.plane, lanes):
        is_result[j] = 0
    for _, _, j in slabs.results(box, x.corner, x.sizes):
        is_result[j] = 1
    for row in range(0, filters, blocks.vectors):
        for i in range(blocks.vectors):
            for image, position, j in slabs.results(box, x.corner, x.sizes):
                planes[i, j] = change[image, top + min(row + i, filters - 1), position]
        for left in range(0, x.weights, blocks.rows):
            tile = Tile(blocks.vectors, blocks.rows, lanes, sums.dtype)
            offsets = [x.offsets[left + j] for j in k.unrolled(blocks.rows)]
            tile.clear()
            for at in range(0, k.lift(box.vectors(x.sizes)) * lanes, lanes):
                tile.add(
                    lambda i: planes.vector((i, at), lanes),
                    lambda j: x.slab.vector(offsets[j // lanes] + at, lanes),
                    functools.partial(_fma_where, is_result.vector(at, lanes) != 0),
                )
            for i in k.unrolled(blocks.vectors):
                dots = lane_sums([tile[i, j] for j in tile.columns])
                dots = k.permute(dots, dots, k.unrolled(blocks.rows))
                sums[row + i, left] = sums.vector((row + i, left), blocks.rows) + dots


def _fma_where(valid: Value, a: Value, b: Value, total: Value) -> Value:
    """With mask registers, skipping lanes costs nothing. Without, operands are cheaper to clear."""
    if "mask_registers" in k.target().features:
        return k.where(valid, k.fma(a, b, total), total)
    return k.fma(k.where(valid, a, 0), k.where(valid, b, 0), total)
