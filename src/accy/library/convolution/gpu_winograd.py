"""Winograd's convolution and its filters' gradient on a GPU, with the terms only in shared memory.

A block sums the same tile of all 16 products. At each step its threads transform the windows of the next
step, load those of the one after, and multiply the terms of this one.
Operands may lie in any order.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value, matrix
from accy.kernel.hardware import Target
from accy.kernel.maths.floats import any_lane
from accy.library.convolution import winograd
from accy.library.convolution.gpu_direct import element_or_zero
from accy.library.convolution.query import Convolution, FilterGradient
from accy.library.convolution.winograd import TAPS, TERMS, Transform
from accy.library.family import Instance, Sink, Source, strides
from accy.library.matmul.gpu_tiles import cleared, shared_out
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

_ROWS, _COLUMNS, _DEPTH = 32, 64, 8
"""The tile, whose columns are filters, and a step along k."""

_TALL, _WIDE, _WIDTH = 8, 16, 4
"""The sums that one thread keeps, and the floats in one access."""

_THREADS = TERMS * _ROWS * _COLUMNS // (_TALL * _WIDE)
_ROOM = TERMS * max(2 * _DEPTH * (_ROWS + _COLUMNS + 2 * _WIDTH), _ROWS * (_COLUMNS + _WIDTH))

# A block's start and finish take as long as summing over this many more channels or squares.
_OVERHEAD = 24

# The time of one multiply-add of a term, where one of a plain convolution takes 1, and that one's launch.
_SLOWNESS, _LATENCY = 1.4, 1e6


def schedules(query: Convolution | FilterGradient, target: Target) -> Iterator[str]:
    forward = query if isinstance(query, Convolution) else query.convolution
    able = "copy_async" in target.features and target.shared_bytes >= 4 * _ROOM
    if able and winograd.applies(forward) and forward.groups == 1 and not forward.tf32:
        plain = estimate(forward.results[0].size * forward.channels) * TAPS / target.cores + _LATENCY
        if _SLOWNESS * TERMS * _ROWS * _COLUMNS * _split(query, target)[0] < plain:
            yield "fused"


def _counts(query: Convolution) -> list[Extent]:
    batch, _, *places = query.results[0].shape
    return winograd.squares(batch, *places)


def _split(query: Convolution | FilterGradient, target: Target) -> tuple[int, int]:
    """The steps along k of the busiest multiprocessor, and into how many parts a gradient's k is best cut."""
    forward = query if isinstance(query, Convolution) else query.convolution
    rows, depth = map(estimate, (extents.size(_counts(forward)), forward.channels))
    rows, depth, most = (rows, depth, 1) if forward is query else (depth, rows, target.cores)
    tiles = ceil_div(rows, _ROWS) * estimate(ceil_div(forward.filters, _COLUMNS))
    return min((ceil_div(tiles * n, target.cores) * (depth // n + _OVERHEAD), n) for n in range(1, most + 1))


def expand(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    w = p.materialize(build.transpose(w, (2, 3, 1, 0)))
    terms = p.concatenate(
        *winograd.FROM_WEIGHTS(lambda i, j: build.slice_axis(build.slice_axis(w, 0, i, 1), 1, j, 1)), axis=1
    )
    terms = build.pad_axis(terms, 2, 0, ceil_div(query.channels, _DEPTH) * _DEPTH)
    terms = build.pad_axis(terms, 3, 0, ceil_div(query.filters, _COLUMNS) * _COLUMNS)
    order = (0, 2, 3, 1) if query.channels_last else (0, 1, 2, 3)
    result = Type(query.dtype, tuple(query.results[0].shape[axis] for axis in order))
    instance = Instance("winograd", _convolve, query, (result,), (math.inf,) * 3)
    (y,) = build.results(p.custom_call(x, w, p.materialize(terms), instance=instance))
    return [build.move_axis(p.materialize(y), 3, 1) if query.channels_last else y]


def expand_gradient(
    query: FilterGradient, schedule: str, target: Target, x: Node, change: Node
) -> list[Node]:
    forward, parts = query.convolution, _split(query, target)[1]
    result = Type(query.dtype, (parts, TAPS, forward.channels, forward.filters))
    instance = Instance("winograd_gradient", _gradient, (forward, parts), (result,), (math.inf, math.inf))
    (shares,) = build.results(p.custom_call(x, change, instance=instance))
    return [build.transpose(p.materialize(build.reduce(shares, "add", [0])), (2, 1, 0))]


_Fill = Callable[[k.Buffer, Scalar], None]
"""Puts the terms of a step in their stage."""


class _Factor(NamedTuple):
    transform: Transform
    element: Callable[[Scalar, Scalar, Scalar, Scalar], Value]
    """From a row or column of the tile, a place along k, and a place in the window."""
    k_major: bool
    """Whether neighbours in memory lie along k."""


def _near(query: Convolution, source: Source, shift: Sequence[int]) -> Callable[..., Value]:
    """The elements of images around a square's corner, with zeros beyond every edge."""

    def element(square: Scalar, channel: Scalar, i: Scalar, j: Scalar) -> Value:
        image, row, column = _corner(query, square)
        return element_or_zero(source, image, channel, row + i - shift[0], column + j - shift[1])

    return element


def _corner(query: Convolution, square: Scalar) -> tuple[Scalar, ...]:
    _, down, across = map(k.lift, _counts(query))
    return square // across // down, square // across % down * 2, square % across * 2


def _has_channels_last(images: Source) -> bool:
    return strides(images)[1] == 1


@k.inline
def _convolve(query: Convolution, out: Sink, x: Source, w: Source, terms: Source) -> None:
    batch, filters, height, width = map(k.lift, query.results[0].shape)
    down, across = k.blocks(ceil_div(extents.size(_counts(query)), _ROWS), ceil_div(query.filters, _COLUMNS))
    top, left, thread = down * _ROWS, across * _COLUMNS, k.threads(_THREADS)
    near = _near(query, x, [window.before for window in query.windows])
    inputs = _Factor(
        winograd.FROM_INPUTS, lambda row, c, i, j: near(top + row, c, i, j), _has_channels_last(x)
    )

    def copy_weights(stages: k.Buffer, step: Scalar) -> None:
        for line, column in shared_out(thread, _THREADS, TERMS * _DEPTH, _COLUMNS, _WIDTH):
            term, at = divmod(line, _DEPTH)
            origin = terms.address((0, term, step * _DEPTH + at, left + column))
            assert origin is not None
            matrix.copy_async(stages.address((step % 2, term, at, column)), origin, _WIDTH, True)
        matrix.commit_copies()

    def plainly(number: Scalar, row: Scalar, column: Scalar) -> Value:
        total = k.convert(0, x.dtype)
        for c in range(k.lift(query.channels)):
            for tap in range(TAPS):
                i, j = divmod(tap, 3)
                window = inputs.element(row, c, number // 2 + i, number % 2 + j)
                total = k.fma(window, element_or_zero(w, i, j, c, left + column), total)
        return total

    tile = _sums(_passer(inputs, _ROWS), copy_weights, k.lift(ceil_div(query.channels, _DEPTH)))
    _transform_back(tile, winograd.TO_RESULTS, plainly)
    last, runs = query.channels_last, _COLUMNS // _WIDTH
    for turn in range(0, 4 * _ROWS * runs, _THREADS):
        if last:  # Neighbouring threads take neighbours in memory.
            i, row, j, run = map(k.lift, extents.unflatten(k.index(turn + thread), (2, _ROWS, 2, runs)))
        else:
            run, i, row, j = map(k.lift, extents.unflatten(k.index(turn + thread), (runs, 2, _ROWS, 2)))
        (image, y, z), values = _corner(query, top + row), tile.vector((2 * i + j, row, run * _WIDTH), _WIDTH)
        if image < batch and y + i < height and z + j < width:
            if last:
                for f in k.chunk(across * runs + run, filters, _WIDTH):
                    out[image, y + i, z + j, f] = tile[2 * i + j, row, f - left]
            else:
                for lane in k.unrolled(_WIDTH):
                    for f in k.below(left + run * _WIDTH + lane, filters):
                        out[image, f, y + i, z + j] = values[lane]


@k.inline
def _gradient(schedule: tuple[Convolution, int], out: Sink, x: Source, change: Source) -> None:
    query, parts = schedule
    part, down, across = k.blocks(parts, ceil_div(query.channels, _ROWS), ceil_div(query.filters, _COLUMNS))
    top, left, thread = down * _ROWS, across * _COLUMNS, k.threads(_THREADS)
    count = k.lift(ceil_div(extents.size(_counts(query)), parts * _DEPTH))

    def factor(transform: Transform, source: Source, shift: Sequence[int], first: Scalar) -> _Factor:
        near, start = _near(query, source, shift), part * count * _DEPTH
        return _Factor(
            transform,
            lambda c, square, i, j: near(start + square, first + c, i, j),
            not _has_channels_last(source),
        )

    inputs = factor(winograd.FROM_INPUTS, x, [window.before for window in query.windows], top)
    changes = factor(winograd.FROM_RESULTS, change, (0, 0), left)

    def plainly(tap: Scalar, row: Scalar, column: Scalar) -> Value:
        total, (batch, _, height, width) = k.convert(0, x.dtype), map(k.lift, change.extents)
        for number in range(4 * count * _DEPTH):
            square, i, j = number // 4, number // 2 % 2, number % 2
            image, y, z = _corner(query, part * count * _DEPTH + square)
            if image < batch and y + i < height and z + j < width:
                window = inputs.element(row, square, tap // 3 + i, tap % 3 + j)
                total = k.fma(window, changes.element(column, square, i, j), total)
        return total

    tile = _sums(_passer(inputs, _ROWS), _passer(changes, _COLUMNS), count)
    _transform_back(tile, winograd.TO_WEIGHTS, plainly)
    for line, column in shared_out(thread, _THREADS, TAPS * _ROWS, _COLUMNS, _WIDTH, rolled=True):
        tap, row = divmod(line, _ROWS)
        for c in k.below(top + row, query.channels):
            for f in k.chunk((left + column) // _WIDTH, query.filters, _WIDTH):
                out[part, tap, c, f] = tile[tap, row, f - left]


def _passer(factor: _Factor, length: int) -> _Fill:
    """Loads the first windows. Each waits in registers for a step before its terms are stored."""
    side = factor.transform.side
    places = [turn + k.threads(_THREADS) for turn in range(0, length * _DEPTH, _THREADS)]
    places = [divmod(n, _DEPTH) if factor.k_major else divmod(n, length)[::-1] for n in places]
    held = k.local((len(places), side, side), dtypes.float32)

    def load(step: Scalar) -> None:
        for (n, (free, at)), i, j in itertools.product(enumerate(places), range(side), range(side)):
            held[n, i, j] = factor.element(free, step * _DEPTH + at, i, j)

    def element(*at: int) -> Value:
        return held[at]

    def pass_on(stages: k.Buffer, step: Scalar) -> None:
        for n, (free, at) in enumerate(places):
            for term, value in enumerate(factor.transform(functools.partial(element, n))):
                stages[step % 2, term, at, free] = value
        load(step + 1)

    load(0)
    return pass_on


def _sums(fill_left: _Fill, fill_right: _Fill, count: Scalar) -> k.Buffer:
    """The tile of each term, after `count` steps along k."""
    # Shared memory serves twice as many threads at once if each two neighbours load the same run.
    term, y, x, odd_y, odd_x = k.threads(TERMS, _ROWS // _TALL // 2, _COLUMNS // _WIDE // 2, 2, 2)
    rows = [i * (_ROWS // _TALL) + (2 * y + odd_y) * _WIDTH for i in range(0, _TALL, _WIDTH)]
    columns = [j * (_COLUMNS // _WIDE) + (2 * x + odd_x) * _WIDTH for j in range(0, _WIDE, _WIDTH)]
    room, sums = k.shared(_ROOM, dtypes.float32), cleared((_TALL, _WIDE), dtypes.float32)
    left = k.Buffer(room.memory, (2, TERMS, _DEPTH, _ROWS + _WIDTH))
    right = k.Buffer(room.memory, (2, TERMS, _DEPTH, _COLUMNS + _WIDTH), extents.size(left.extents))

    def read(stages: k.Buffer, step: Scalar, at: Scalar, starts: list[Scalar]) -> list[Value]:
        runs = (stages.vector((step % 2, term, at, start), _WIDTH) for start in starts)
        return [run[lane] for run in runs for lane in range(_WIDTH)]

    def meet() -> None:
        matrix.await_copies(pending=0)
        k.barrier()

    for _ in k.when(count > 0):
        fill_right(right, 0)
        fill_left(left, 0)
    for step in k.serial(count):
        meet()
        for start in k.serial(0, _DEPTH, _DEPTH // 2):
            # Each half of the threads multiplies while the other half fills.
            for _ in k.when((start == term // (TERMS // 2) * (_DEPTH // 2)) & (step + 1 < count)):
                fill_right(right, step + 1)
                fill_left(left, step + 1)
            for at in range(_DEPTH // 2):
                a, b = read(left, step, start + at, rows), read(right, step, start + at, columns)
                for i in range(_TALL):
                    sums[i, 0] = k.fma(a[i], k.pack(b), sums.vector((i, 0), _WIDE))

    tile = k.Buffer(room.memory, (TERMS, _ROWS, _COLUMNS + _WIDTH))
    meet()
    for i, j in itertools.product(range(_TALL), range(0, _WIDE, _WIDTH)):
        tile[term, rows[i // _WIDTH] + i % _WIDTH, columns[j // _WIDTH]] = sums.vector((i, j), _WIDTH)
    k.barrier()
    return tile


@k.inline
def _transform_back(tile: k.Buffer, transform: Transform, plainly: Callable[..., Value]) -> None:
    """The results take the places of the first terms."""
    for row, column in shared_out(k.threads(_THREADS), _THREADS, _ROWS, _COLUMNS, _WIDTH, rolled=True):
        results = transform(lambda i, j: tile.vector((4 * i + j, row, column), _WIDTH))
        for number, value in enumerate(results):
            tile[number, row, column] = value
        if any_lane(winograd.poison(results) != 0):
            for n in range(len(results) * _WIDTH):
                tile[n // _WIDTH, row, column + n % _WIDTH] = plainly(n // _WIDTH, row, column + n % _WIDTH)
    k.barrier()
