"""Winograd's convolution on a CPU. Lanes run along the channels and the filters, so small images waste none.

A block turns its inputs and filters in registers, and transforms them a slice of the channels at a time.
All terms stay in the core's cache.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.maths.floats import any_lane
from accy.library.convolution import cpu, winograd
from accy.library.convolution import slab as slabs
from accy.library.convolution.query import Convolution
from accy.library.convolution.slab import Box, Side
from accy.library.convolution.winograd import TAPS, TERMS
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.cpu_tiles import (
    MOST_AHEAD,
    Tile,
    in_parallel,
    pack_transposing,
    steps,
    stored,
    tile_shapes,
    tile_time,
)
from accy.library.windows import pitch
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.windows import Window

# In multiply-adds of one vector: transforming one into a term or back, and carrying a sum to the next slice.
_TRANSFORM, _CARRY = 5, 3

# And moving one element of a dilated convolution to or from its own image.
_SORTING = 3

# How many register tiles wide a block may be.
_PANELS = (1, 2, 3, 4, 8)

# Transformed filters are kept if they bring the time down to this share.
_WORTH_A_COPY = 0.95


@dataclass(frozen=True)
class Terms:
    percent: int = 100
    """How much of the core's cache the terms and their sums may take."""
    ready: bool = False
    """Whether the filters come transformed."""


@dataclass(frozen=True)
class Blocks(cpu.Blocks):
    """The register tile is in squares and in vectors of filters."""

    filters: int
    channels: int


def schedules(query: Convolution, target: Target) -> Iterator[Terms]:
    if not winograd.applies(query) or cpu.is_paired(query, target):
        return
    if _best(query, target, Terms())[0] < cpu.time(query, target):
        yield from (Terms(), Terms(50), Terms(150))


def if_worth_transforming(query: Convolution, target: Target) -> Iterator[Terms]:
    """For filters that are transformed once."""
    if winograd.applies(query) and query.dtype == dtypes.widened(query.dtype):
        time, blocks = _best(query, target, Terms(ready=True))
        others = min(cpu.time(query, target), _best(query, target, Terms())[0])
        if time < _WORTH_A_COPY * others and blocks.vectors * blocks.box.lanes <= estimate(query.filters):
            yield Terms(ready=True)


def expand(query: Convolution, schedule: Terms, target: Target, x: Node, w: Node) -> list[Node]:
    _, blocks = _best(query, target, schedule)
    terms = [_transformed(query, w, blocks.vectors * blocks.box.lanes)] if schedule.ready else []
    reads = estimate(ceil_div(query.filters, blocks.filters)), estimate(extents.size(blocks.box.counts))
    instance = Instance(
        "winograd", _convolve, blocks, cpu.flat_results(query), (*reads, *[math.inf] * len(terms))
    )
    return cpu.call(query, instance, x, w, *terms)


def if_dilated(query: Convolution, target: Target) -> Iterator[Terms]:
    """The places that are a whole number of dilations apart make an image, which is convolved by itself."""
    if any(w.dilation > 1 for w in query.windows) and any(schedules(inner := _undilated(query), target)):
        arrays = estimate(inner.operands[0].size + inner.results[0].size) / target.cores
        if _best(inner, target, Terms())[0] + _SORTING * arrays < cpu.time(query, target):
            yield Terms()


def _undilated(query: Convolution) -> Convolution:
    places, steps = query.results[0].shape[2:], [w.dilation for w in query.windows]
    lengths = tuple(ceil_div(n, w.dilation) + w.size - 1 for n, w in zip(places, query.windows, strict=True))
    windows = tuple(Window(w.size, w.stride) for w in query.windows)
    return replace(query, batch=query.batch * math.prod(steps), lengths=lengths, windows=windows)


def expand_dilated(query: Convolution, schedule: Terms, target: Target, x: Node, w: Node) -> list[Node]:
    inner, (down, across), (batch, channels, *_) = _undilated(query), query.windows, x.shape
    (height, width), filters = inner.lengths, query.groups * query.filters
    x = build.pad_axis(x, 2, down.before, height * down.dilation)
    x = build.pad_axis(x, 3, across.before, width * across.dilation)
    x = build.reshape(x, (batch, channels, height, down.dilation, width, across.dilation))
    (y,) = expand(inner, schedule, target, p.materialize(build.transpose(x, (0, 3, 5, 1, 2, 4))), w)
    y = build.reshape(y, (batch, down.dilation, across.dilation, filters, height - 2, width - 2))
    y = build.transpose(y, (0, 3, 4, 1, 5, 2))
    y = build.reshape(y, (batch, filters, (height - 2) * down.dilation, (width - 2) * across.dilation))
    return [p.slice(y, start=(0,) * 4, shape=query.results[0].shape, step=(1,) * 4)]


def _transformed(query: Convolution, w: Node, wide: int) -> Node:
    """By group, panel, term, channel, and filter within the panel."""
    panels = ceil_div(query.filters, wide)
    w = build.reshape(w, (query.groups, query.filters, query.channels, TAPS))
    w = build.reshape(build.pad_axis(w, 1, 0, panels * wide), (query.groups, panels, wide, *w.shape[2:]))
    w = p.materialize(build.transpose(w, (0, 1, 4, 3, 2)))
    terms = winograd.FROM_WEIGHTS(lambda i, j: build.slice_axis(w, 2, 3 * i + j, 1))
    return p.materialize(p.concatenate(*terms, axis=2))


@functools.lru_cache(maxsize=256)
def _best(query: Convolution, target: Target, schedule: Terms) -> tuple[float, Blocks]:
    """The blocks with which the slowest core is done soonest, and how long that takes."""
    itemsize = dtypes.widened(query.dtype).itemsize
    lanes, room = target.lanes(itemsize), target.shared_bytes * schedule.percent // 100 // itemsize // TERMS
    groups, channels, filters = map(estimate, (query.groups, query.channels, query.filters))
    batch, _, *places = query.results[0].shape

    def candidates(images: Extent, *squares: Extent) -> Iterator[tuple[float, Blocks]]:
        sides = map(Side, query.windows, query.lengths, [2 * n for n in squares], (True, True))
        box = Box((Side(Window(1), batch, images, False), *sides), lanes)
        volume, boxes = extents.size([images, *squares]), estimate(extents.size(box.counts))
        most, count = extents.bounds(volume)[1], estimate(volume)
        turns = math.prod(map(estimate, box.spans[:-1])) * ceil_div(estimate(box.spans[-1]), lanes) * lanes
        for (rows, across), panels in itertools.product(tile_shapes(target.vector_registers), _PANELS):
            vectors = panels * across
            own = vectors * lanes
            fitting = (room - most * own) // (most + across * lanes)
            deepest = min(channels + lanes - 1, fitting) // lanes * lanes
            by_channels = turns * cpu.TURN + count * TERMS * _TRANSFORM
            transforming = TAPS * (cpu.TURN + cpu.FETCH) + TERMS * _TRANSFORM
            loading = TERMS * cpu.FETCH if schedule.ready else transforming
            by_weights = loading + TERMS * tile_time((rows, across), count, across) / across
            carries = _CARRY * ceil_div(channels, max(1, deepest))
            by_filters = count * (TERMS * (_TRANSFORM + carries) + 4 * (2 * cpu.TURN + cpu.FETCH))
            each = ceil_div(channels, lanes) * by_channels + vectors * (channels * by_weights + by_filters)
            time = in_parallel(groups * boxes * ceil_div(filters, own), each, target)
            yield time if deepest > 0 else math.inf, Blocks(query, box, rows, across, own, deepest)

    shapes = slabs.shapes(winograd.squares(batch, *places), 4)
    return min((x for shape in shapes for x in candidates(*shape)), key=lambda x: x[0])


@k.inline
def _convolve(blocks: Blocks, out: Sink, x: Source, w: Source, *ready: Source) -> None:
    query, box, lanes, dtype = blocks.query, blocks.box, blocks.box.lanes, dtypes.widened(x.dtype)
    volume = extents.size(winograd.squares(*(side.size for side in box.sides)))
    most = extents.bounds(volume)[1] + blocks.rows
    ahead = min(MOST_AHEAD, ceil_div(blocks.channels * TAPS * blocks.rows, lanes * estimate(volume)))
    pace = ceil_div(blocks.vectors * lanes, ceil_div(estimate(volume), blocks.rows))
    wide, span = blocks.vectors * lanes, k.lift(box.spans[-1])

    inputs = k.shared((TERMS, pitch(most * blocks.channels, lanes)), dtype)
    room = k.shared((0 if ready else TERMS, wide * blocks.channels + lanes), dtype)
    sums = k.shared((TERMS, pitch(most * blocks.filters, lanes)), dtype)
    pixels = k.shared((box.plane + lanes, lanes), dtype)
    planes = k.shared((1, lanes, box.plane), dtype)

    group, *numbers, cut = k.blocks(query.groups, *box.counts, ceil_div(query.filters, blocks.filters))
    (corner, sizes), (top, filters) = box.placed(numbers), k.piece(cut, blocks.filters, query.filters)
    counts, first_out = winograd.squares(*map(k.index, sizes)), group * k.lift(query.filters) + top
    count, panels = k.lift(extents.size(counts)), (filters + wide - 1) // wide
    for term in range(TERMS):  # What the last register tile reads beyond the squares.
        for j in k.vectorized(blocks.rows * blocks.channels, lanes):
            inputs[term, count * blocks.channels + j] = 0

    for start in range(0, max(1, k.lift(query.channels)), blocks.channels):
        channels = min(blocks.channels, k.lift(query.channels) - start)
        for c in range(0, channels, lanes):
            _turn_inputs(pixels, box, corner, x, group, start + c)
            for square, pixel in _each_square(box, counts):
                terms = winograd.FROM_INPUTS(lambda i, j: pixels.vector((pixel + i * span + j, 0), lanes))
                for term, value in enumerate(terms):
                    inputs[term, square * blocks.channels + c] = value

        def look_ahead(panel: Scalar, term: Scalar, turn: Scalar) -> None:
            """Asks for a few cache lines of the next panel's weights."""
            later, f = divmod((panel + 1) * wide, panels * wide)
            step = (start + later * blocks.channels) * TAPS + turn * ahead * lanes
            for i, line in itertools.product(k.unrolled(0, wide, TERMS), k.unrolled(0 if ready else ahead)):
                w.prefetch((group, top + f + i + term, step + line * lanes))

        for panel in range(panels):
            weights, first = room, (group, top // wide + panel, 0, start, 0)
            if ready:
                weights = stored(ready[0], first, 3).reshape(TERMS, query.channels * wide)
            else:
                _transform_weights(weights, wide, w, (group, top + panel * wide, start * TAPS), channels)
            for term in range(TERMS):
                for row in range(0, count, blocks.rows):
                    tile, own = Tile(blocks.rows, blocks.vectors, lanes, dtype), _term(sums, term, wide)
                    look_ahead(panel, term, row // blocks.rows)
                    tile.load(own, panel * most + row, 0, resumes=start > 0)
                    for c in steps(channels):
                        for j in k.unrolled(0, pace if ready else 0, lanes):  # A share of the next term.
                            share = (row // blocks.rows * channels + c) * pace + j
                            ready[0].prefetch((*first[:2], term + 1, start, share))
                        tile.add(
                            lambda i: inputs[term, (row + i) * blocks.channels + c],
                            lambda j: weights.vector((term, c * wide + j), lanes),
                        )
                    tile.store(own, panel * most + row, 0)

    for f in range(0, filters, lanes):
        poison, some = k.filled(0, dtype, lanes), min(lanes, filters - f)
        for square, pixel in _each_square(box, counts):
            at = (f // wide * most + square) * wide + f % wide
            results = winograd.TO_RESULTS(lambda i, j: sums.vector((4 * i + j, at), lanes))
            for number, value in enumerate(results):
                pixels[pixel + number // 2 * span + number % 2, 0] = value
            poison += winograd.poison(results)
        length = k.lift(box.vectors(sizes)) * lanes
        if any_lane(poison != 0):
            _sum_plainly(planes, box, corner, x, w, (group, top + f), some, length)
        else:
            pack_transposing(planes, box.plane, lambda i, j: pixels[j, i], lanes, length, lanes)
        for i in range(some):
            for image, position, j in slabs.results(box, corner, sizes):
                out.prefetch((image, first_out + f + i + 4, position))
                out[image, first_out + f + i, position] = planes[0, i, j]


def _term(terms: k.Buffer, term: Scalar, width: int) -> k.Buffer:
    """One of them, as a matrix."""
    return k.Buffer(terms.memory, (terms.extents[1] // width, width), terms.address((term, 0)).offset)


@k.loop
def _each_square(box: Box, counts: Sequence[Extent]) -> Iterator[tuple[Scalar, Scalar]]:
    """The number of each, and the position of its corner in a plane."""
    for place in slabs.nested(counts):
        image, i, j = map(k.index, place)
        yield (
            k.lift(extents.flatten([image, i, j], counts)),
            k.lift(extents.flatten([image, 2 * i, 2 * j], box.spans)),
        )


@k.inline
def _turn_inputs(
    pixels: k.Buffer, box: Box, corner: Sequence[Scalar], x: Source, group: Scalar, first: Scalar
) -> None:
    """Fills a plane whose elements are vectors of channels."""
    (_, down, across), images = box.sides, min(k.lift(box.spans[0]), k.lift(x.extents[0]) - corner[0])
    for image, i in slabs.nested([images, box.spans[1]]):
        start = corner[0] + image, group, first, down.source(corner[1] + i, 0), across.source(corner[2], 0)
        to = pixels.address(((image * k.lift(box.spans[1]) + i) * k.lift(box.spans[2]), 0))
        slabs.turn_row(to, x, start, k.lift(box.spans[2]), box.lanes)


@k.inline
def _transform_weights(
    weights: k.Buffer, wide: int, w: Source, corner: Sequence[Scalar], channels: Scalar
) -> None:
    """Those of one panel. Filters past the edge repeat the last one."""
    (group, top, first), lanes = corner, k.target().lanes(weights.dtype.itemsize)
    turned = k.shared((1, lanes * TAPS, lanes), weights.dtype)
    for f in range(0, wide, lanes):
        for start in range(0, channels, lanes):

            def place(step: Scalar, i: Scalar) -> tuple[Scalar, ...]:
                return group, min(top + f + i, k.lift(w.extents[1]) - 1), first + start * TAPS + step

            some = min(lanes, channels - start)
            ahead = lambda step, i: w.prefetch(place(step, i))  # noqa: E731
            pack_transposing(
                turned, lanes, lambda step, i: w[place(step, i)], some * TAPS, lanes, lanes, ahead
            )
            for c in range(some):
                terms = winograd.FROM_WEIGHTS(lambda i, j: turned.vector((0, c * TAPS + 3 * i + j, 0), lanes))
                for term, value in enumerate(terms):
                    weights[term, (start + c) * wide + f] = value


@k.inline
def _sum_plainly(
    planes: k.Buffer,
    box: Box,
    corner: Sequence[Scalar],
    x: Source,
    w: Source,
    first: Sequence[Scalar],
    filters: Scalar,
    length: Scalar,
) -> None:
    (group, top), lanes, dtype = first, box.lanes, planes.dtype
    slab = k.shared(box.plane + 2 * lanes, dtype)
    for c in range(k.lift(x.extents[2])):
        cpu.fill(slab, box, corner, x, (group, c), 1)
        for i, vector in slabs.nested([filters, length // lanes]):
            total = k.where(c > 0, planes.vector((0, i, vector * lanes), lanes), 0)
            for tap in range(TAPS):
                weight = k.convert(w[group, top + i, c * TAPS + tap], dtype)
                total = k.fma(weight, slab.vector(box.offset(tap) + vector * lanes, lanes), total)
            planes[0, i, vector * lanes] = total
