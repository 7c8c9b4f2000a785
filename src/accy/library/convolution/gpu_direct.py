"""Convolutions of few channels on a GPU, too thin for a product's tiles, with the channels first.

A thread takes a *strip* of results down a column, for a few filters, and loads each input that they share
once. Neighbouring threads take neighbouring columns, so the cache serves the rest of the overlap. A window
that is too large to write out is taken a column at a time, unless there are groups enough to make long
runs with the channels last.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library.convolution.query import Convolution, FilterGradient
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.gpu_tiles import cleared
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.windows import Window

_THREADS = 128

# A group is thin with no more channels or filters than this. A single one wastes less of a tile.
_THIN, _THIN_ALONE = 8, 2

# These bound a thread's registers and code: its weights for a channel, and its multiply-adds with them.
_MOST_WEIGHTS, _MOST_PRODUCTS = 80, 400

# With fewer results for each multiprocessor, several threads had better share a large window.
_FEWEST_RESULTS = 2048

# The blocks for each multiprocessor into which a gradient is cut, while each thread has so many strips.
_BLOCKS_AT_ONCE, _FEWEST_STRIPS = 16, 4


@dataclass(frozen=True)
class Strips:
    height: int
    filters: int
    passes: int
    """Over the window: one, or one for each of its columns."""


def schedules(query: Convolution | FilterGradient, target: Target) -> Iterator[Strips]:
    query = query if isinstance(query, Convolution) else query.convolution
    narrower, itemsize = (
        min(map(estimate, (query.channels, query.filters))),
        dtypes.widened(query.dtype).itemsize,
    )
    thin = narrower <= (_THIN_ALONE if query.groups == 1 else _THIN)
    weights = min(_MOST_WEIGHTS, target.shared_bytes // (_THREADS + 1) // itemsize)
    last, results = query.windows[-1], estimate(query.results[0].size)
    suits_columns = last.stride == 1 and results >= _FEWEST_RESULTS * target.cores
    passes = last.size if query.taps > weights and suits_columns and estimate(query.groups) <= _THIN else 1
    in_planes = not query.channels_last or query.groups == query.channels == query.filters == 1
    if thin and in_planes and (taps := query.taps // passes) <= weights:
        filters = min(_THIN, weights // taps, estimate(query.filters))
        rows = estimate(_places(query)[-2])
        for most in (8, 4, 2):
            most = min(most, _MOST_PRODUCTS // (filters * taps))
            yield Strips(ceil_div(rows, ceil_div(rows, most)), filters, passes)


def _places(query: Convolution) -> list[Extent]:
    return [query.batch, *query.results[0].shape[2:]]


def _counts(query: Convolution, strips: Strips) -> list[Extent]:
    *outer, rows, columns = _places(query)
    return [*outer, ceil_div(rows, strips.height), columns]


def expand(query: Convolution, strips: Strips, target: Target, x: Node, w: Node) -> list[Node]:
    cuts = ceil_div(query.filters, strips.filters)
    w = build.reshape(build.widen(w), (query.groups, query.filters, query.channels, query.taps))
    w = build.reshape(
        build.pad_axis(w, 1, 0, cuts * strips.filters), (query.groups, cuts, strips.filters, *w.shape[2:])
    )
    w = build.move_axis(w, 2, 4)
    reads = query.taps * estimate(cuts), 1
    instance = Instance("direct_convolution", _convolve, (query, strips), query.results, reads)
    return build.results(p.custom_call(x, w if strips.filters == 1 else p.materialize(w), instance=instance))


def expand_gradient(
    query: FilterGradient, strips: Strips, target: Target, x: Node, change: Node
) -> list[Node]:
    forward = query.convolution
    cuts = estimate(ceil_div(forward.filters, strips.filters))
    blocks = max(1, estimate(forward.groups * forward.channels) * cuts * strips.passes)
    turns = estimate(extents.size(_counts(forward, strips))) // _THREADS
    parts = max(1, min(_BLOCKS_AT_ONCE * target.cores // blocks, turns // _FEWEST_STRIPS))
    shape = parts, forward.groups * forward.filters, forward.channels, forward.taps
    result = Type(dtypes.widened(query.dtype), shape)
    reads = forward.taps * cuts, estimate(forward.channels) * strips.passes
    instance = Instance("direct_gradient", _gradient, (forward, strips, parts), (result,), reads)
    (shares,) = build.results(p.custom_call(x, change, instance=instance))
    return [build.convert(build.reduce(shares, "add", [0]), query.dtype)]


def is_inside(shape: Sequence[Extent], at: Sequence[Scalar]) -> Scalar:
    inside: Any = True
    for i, length in zip(at, shape, strict=True):
        inside = inside & (i >= 0) & (i < k.lift(length))
    return inside


def element_or_zero(source: Source, *at: Scalar) -> Value:
    found = k.branch(is_inside(source.extents, at), lambda: source[at], lambda: k.convert(0, source.dtype))
    return k.convert(found, dtypes.widened(source.dtype))


def _strip(query: Convolution, strips: Strips, number: Scalar) -> list[list[Scalar]]:
    """The image and the place of each of its results, which may lie beyond the edge."""
    *outer, row, column = map(k.lift, extents.unflatten(k.index(number), _counts(query, strips)))
    return [[*outer, row * strips.height + i, column] for i in range(strips.height)]


def _windows(
    query: Convolution, strips: Strips, x: Source, channel: Scalar, column: Scalar, strip: list[list[Scalar]]
) -> Iterator[list[Value]]:
    """For each element of the window in one pass, what it holds at each place of the strip."""
    load = functools.cache(lambda image, *at: element_or_zero(x, k.lift(image), channel, *map(k.lift, at)))
    windows = Window(1), *query.windows
    *down, across = (range(-w.before, w.reach + 1 - w.before, w.dilation) for w in windows)
    columns = [shift + k.index(column) * across.step for shift in across[:: strips.passes]]
    for tap in itertools.product(*down, columns):
        yield [
            load(*(k.index(i) * w.stride + shift for i, w, shift in zip(place, windows, tap, strict=True)))
            for place in strip
        ]


def _convolve(schedule: tuple[Convolution, Strips], out: Sink, x: Source, w: Source) -> None:
    query, strips = schedule
    images, *counts = _counts(query, strips)
    shape = images, query.groups, w.extents[1], extents.size(counts)
    block, thread = k.blocks(ceil_div(extents.size(shape), _THREADS)), k.threads(_THREADS)
    for number in k.below(block * _THREADS + thread, extents.size(shape)):
        image, group, cut, within = map(k.lift, extents.unflatten(k.index(number), shape))
        strip = _strip(query, strips, image * k.lift(shape[-1]) + within)
        sums = cleared((strips.height, strips.filters), dtypes.widened(x.dtype))
        weights = k.local(strips.filters, w.dtype)
        for c, column in ((c, n) for c in k.serial(query.channels) for n in k.serial(strips.passes)):
            channel = group * k.lift(query.channels) + c
            for tap, inputs in enumerate(_windows(query, strips, x, channel, column, strip)):
                for j in k.lanes(strips.filters):
                    weights[j] = w[group, cut, c, tap * strips.passes + column, j]
                for i, value in enumerate(inputs):
                    sums[i, 0] = k.fma(
                        value, weights.vector(0, strips.filters), sums.vector((i, 0), strips.filters)
                    )
        for (i, place), j in itertools.product(enumerate(strip), range(strips.filters)):
            f = cut * strips.filters + j
            for _ in k.when(is_inside((query.filters, *_places(query)), (f, *place))):
                out[place[0], group * k.lift(query.filters) + f, *place[1:]] = sums[i, j]


def _gradient(schedule: tuple[Convolution, Strips, int], out: Sink, x: Source, change: Source) -> None:
    query, strips, parts = schedule
    cuts, taps = ceil_div(query.filters, strips.filters), query.taps // strips.passes
    part, group, cut, c, column = k.blocks(parts, query.groups, cuts, query.channels, strips.passes)
    thread, sums = k.threads(_THREADS), cleared((strips.filters, taps), dtypes.widened(x.dtype))
    channel = group * k.lift(query.channels) + c
    top, total = group * k.lift(query.filters) + cut * strips.filters, extents.size(_counts(query, strips))
    for turn in k.serial(part, ceil_div(total, _THREADS), parts):
        for number in k.below(turn * _THREADS + thread, total):
            strip = _strip(query, strips, number)
            changes = [
                [element_or_zero(change, at[0], top + j, *at[1:]) for at in strip]
                for j in range(strips.filters)
            ]
            for tap, inputs in enumerate(_windows(query, strips, x, channel, column, strip)):
                for i, place in enumerate(strip):
                    value = k.where(is_inside(_places(query), place), inputs[i], 0)
                    for j in range(strips.filters):
                        sums[j, tap] = k.fma(value, changes[j][i], sums[j, tap])

    staged = k.shared((strips.filters * taps, _THREADS + 1), sums.dtype)
    for row in range(strips.filters * taps):
        staged[row, thread] = sums[divmod(row, taps)]
    k.barrier()
    for row in k.below(thread, staged.shape[0]):
        j, tap = divmod(row, taps)
        for _ in k.when(cut * strips.filters + j < k.lift(query.filters)):
            share = k.reduce((staged[row, i] for i in k.serial(_THREADS)), "add")
            out[part, top + j, c, tap * strips.passes + column] = share
