"""A merge sort of entries without NaN. Equal entries are alike, so it needs no care to be stable.

A block sorts a tile in its fast memory: a GPU by one network, and a CPU by a network for as much as its
registers hold and then by merges. Each later pass merges pairs of runs. A bisection finds how many entries of
either run precede any place in the result, so a merge splits into as many pieces as the device can use.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent, ceil_div
from accy.kernel import Scalar, Value
from accy.kernel.hardware import CACHE_LINE, Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Sink, Source
from accy.library.pieces import bisect, call, cpu_rows, how_many, lane_numbers, part, row_vector
from accy.library.sorting import network
from accy.library.sorting.network import Entry, Registers
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.transforms import control

# A tile is merged back and forth, so a core's cache holds it twice.
_CPU_TILE_BYTES, _GPU_TILE_BYTES = 1 << 18, 1 << 15
# A smaller tile is not worth a core of its own, nor a smaller block a multiprocessor's time.
_CPU_LEAST_TILE, _GPU_LEAST_BLOCK = 1 << 12, 1 << 9
# The vectors in a CPU's network: enough to hide the latency of its permutations.
_REGISTERS = 8
# Where a merge reads depends on its last step, so it asks for memory this many steps ahead.
_AHEAD = 4
_MERGING_THREADS = 128


@dataclass(frozen=True)
class Merging:
    tile: int
    """The entries that a block sorts on its own."""
    step: int
    """The entries that a merge gives at a time: a CPU's registers full, or a GPU thread's share."""
    lanes: int = 1


def schedules(rows: Extent, length: Extent, word: int, words: int, target: Target) -> Iterator[Merging]:
    """For entries of `words` words, each of `word` bytes."""
    usual, longest = power_of_two(extents.estimate(length)), power_of_two(extents.bounds(length)[1])
    if target.gpu:
        room = min(_GPU_TILE_BYTES, power_of_two(target.shared_bytes * 3 // 4) // 2)
        tile = max(2, min(usual, room // max(8, word * words)))
        yield from (Merging(size, min(step, size)) for size in (tile, max(2, tile // 2)) for step in (8, 4))
        return
    tile = min(longest, _CPU_TILE_BYTES // (word * words))
    tiles = -(-2 * target.cores // extents.estimate(rows))
    if target.cores > 1 and tiles > 1:
        tile = min(tile, max(_CPU_LEAST_TILE, usual // power_of_two(tiles)))
    for size in (_REGISTERS // words, _REGISTERS // (2 * words)):
        step = max(4, min(usual, size * target.lanes(word)))
        yield Merging(max(tile, step), step, min(target.lanes(word), step // 2))


def merge_sort(words: Sequence[Node], schedule: Merging, target: Target) -> Node:
    """The last word of each entry, once every row is in order."""
    (rows, length), dtype = words[0].shape, words[0].dtype
    sort_tiles = _sort_gpu_tiles if target.gpu else _sort_cpu_tiles
    if extents.at_most(length, schedule.tile):
        return call(sort_tiles, schedule, [words[0].type], *words)[0]
    # The passes go back and forth between two sides of one array, and end on the first.
    sides = Type(dtype, (2, rows, len(words), (ceil_div(length, schedule.step) + 1) * schedule.step))
    passes = _passes(length, schedule.tile)

    def merge(carry: Sequence[Node], turn: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        return call(_merge_runs, (schedule, length), [sides], *carry, *turn, buffers=1, updated=1), []

    turns = build.slice_axis(p.constant(value=np.arange(extents.bounds(passes)[1])), 0, 0, passes)
    (done,), _ = control.scan(merge, call(sort_tiles, schedule, [sides], *words, buffers=1), [turns], passes)
    last = p.slice(done, start=(0, 0, len(words) - 1, 0), shape=(1, rows, 1, length), step=(1,) * 4)
    return build.reshape(last, (rows, length))


def _passes(length: Extent, tile: int) -> Extent:
    last = extents.maximum(length - 1, 0)
    most = (min(extents.bounds(last)[1], extents.LONGEST) // tile).bit_length()
    return sum(extents.minimum(last // (tile << turn), 1) for turn in range(most))


def _words(sides: k.Buffer, *at: Scalar) -> list[k.Buffer]:
    return [part(sides, *at, word) for word in range(sides.shape[-2])]


def _greatest(word: Source | k.Buffer) -> Value:
    return k.convert(dtypes.limits(word.dtype)[1], word.dtype)


def _at(words: Sequence[k.Buffer], place: Scalar, lanes: int = 1) -> Entry:
    return [word.vector(place, lanes) for word in words]


def _put(words: Sequence[k.Buffer], place: Scalar, entries: Sequence[Entry]) -> None:
    for number, entry in enumerate(entries):
        for word, x in zip(words, entry, strict=True):
            word[place + number * x.lanes] = x


# Tiles


@k.inline
def _sort_gpu_tiles(schedule: Merging, out: Sink | k.Buffer, *words: Source) -> None:
    (rows, length), tile = words[0].extents, schedule.tile
    size, tiles = max(tile, _GPU_LEAST_BLOCK), ceil_div(length, tile)
    threads = size // network.PER_THREAD
    block, thread = k.blocks(ceil_div(rows * tiles, size // tile)), k.threads(threads)
    held = [k.shared(network.skewed(size), word.dtype) for word in words]
    places = []
    for wire in [n * threads + thread for n in k.unrolled(network.PER_THREAD)]:
        row, i = divmod(block * size + wire, k.lift(tiles * tile))
        places.append((network.skewed(wire), row, i, (row < k.lift(rows)) & (i < k.lift(length))))
    for wire, row, i, present in places:
        _put(held, wire, [[word[row, i] if present else _greatest(word) for word in words]])
    network.sort_shared(held, tile, thread, threads)
    for wire, row, i, present in places:
        if present and extents.at_most(length, tile):
            out[row, i] = held[-1][wire]
        elif not extents.at_most(length, tile) and present:
            _put(_words(out, k.lift(_passes(length, tile) % 2), row), i, [_at(held, wire)])  # type: ignore[arg-type]


@k.inline
def _sort_cpu_tiles(schedule: Merging, out: Sink | k.Buffer, *words: Source) -> None:
    (rows, length), tile, step, lanes = words[0].extents, schedule.tile, schedule.step, schedule.lanes
    sides = k.shared((2, len(words), tile + step), words[0].dtype)
    unsorted, whole = _words(sides, 0), extents.at_most(length, tile)
    for row, number in cpu_rows(rows, 4 * extents.minimum(length, tile), ceil_div(length, tile)):
        first, count = k.piece(number, tile, length)
        padded, side = (count + step - 1) // step * step, 0
        runs = [] if whole else _words(out, k.lift(_passes(length, tile) % 2), row)  # type: ignore[arg-type]
        for start in range(0, padded, step):
            for i in range(start, start + step, lanes):
                if i + lanes <= count:
                    _put(unsorted, i, [[_padded(x, row, first + i, lanes, lanes) for x in words]])
                else:
                    _put(unsorted, i, [[_padded(x, row, first + i, lanes, max(count - i, 0)) for x in words]])
                if whole:
                    out.prefetch((row, i))
                for word in runs:
                    word.prefetch(first + i)
            loaded = [_at(unsorted, start + n, lanes) for n in k.unrolled(0, step, lanes)]
            _put(unsorted, start, Registers(loaded, any_order=True).sorted())
        if tile > step:
            run = step
            while run < padded:
                for start in range(0, padded, 2 * run):
                    middle, stop = min(start + run, padded), min(start + 2 * run, padded)
                    source, merged = _words(sides, side), _words(sides, 1 - side)
                    _merge_vectors(schedule, source, merged, (start, middle), (middle, stop), (start, stop))
                run, side = 2 * run, 1 - side
        if whole:
            for i in k.vectorized(count, lanes):
                out[row, i] = sides[side, len(words) - 1, i]
        else:
            for i in range(0, padded, lanes):
                _put(runs, first + i, [_at(_words(sides, side), i, lanes)])


def _padded(word: Source, row: Scalar, start: Scalar, lanes: int, count: Scalar) -> Value:
    return row_vector(word, row, start, lanes, k.minimum(count, lanes), _greatest(word))


# Merges. Each fills a range of `merged` from what is left of two runs of `source`.

Range = tuple[Scalar, Scalar]


@k.inline
def _merge_runs(plan: tuple[Merging, Extent], sides: k.Buffer, turn: Source) -> None:
    (schedule, length), gpu = plan, k.target().gpu
    size, rows = schedule.step if gpu else schedule.tile, sides.extents[1]
    for row, piece in _pieces(rows, ceil_div(length, size)):
        run, side = schedule.tile << turn[()], (k.lift(_passes(length, schedule.tile)) - turn[()]) & 1
        source, merged = _words(sides, side, row), _words(sides, 1 - side, row)
        place, count = k.piece(piece, size, length)
        start = place & -2 * run
        middle, stop = min(start + run, k.lift(length)), min(start + 2 * run, k.lift(length))

        def is_taken(left: Scalar) -> Value:
            return ~network.precedes(_at(source, middle + place - left - 1), _at(source, left))

        left = bisect(max(start, place - (stop - middle)), min(middle, place), is_taken)
        merge = _merge_scalars if gpu else _merge_vectors
        merge(schedule, source, merged, (left, middle), (middle + place - left, stop), (place, place + count))


@k.loop
def _pieces(*shape: Extent) -> Iterator[tuple[Scalar, ...]]:
    """Like `k.parallel`, but a CPU gives each point a block, and no SIMD lane."""
    if not k.target().gpu:
        yield k.blocks(*shape)
        return
    count = extents.size(shape)
    point = k.blocks(ceil_div(count, _MERGING_THREADS)) * _MERGING_THREADS + k.threads(_MERGING_THREADS)
    yield from (divmod(own, k.lift(shape[1])) for own in k.below(point, k.lift(count)))


@k.inline
def _merge_scalars(
    schedule: Merging, source: list[k.Buffer], merged: list[k.Buffer], a: Range, b: Range, places: Range
) -> None:
    (left, middle), (right, stop) = a, b
    for place in range(*places):
        x, y = _at(source, min(left, stop - 1)), _at(source, min(right, stop - 1))
        from_right = (left >= middle) | (right < stop) & network.precedes(y, x)
        _put(merged, place, [network.chosen(from_right, y, x)])
        left, right = left + ~from_right, right + from_right


@k.inline
def _merge_vectors(
    schedule: Merging, source: list[k.Buffer], merged: list[k.Buffer], a: Range, b: Range, places: Range
) -> None:
    """The next entries of one run meet those of the other in reverse. The lesser of each pair are the least
    of them all, and bitonic. Only their count holds up the next step."""
    (left, middle), (right, stop), step = a, b, schedule.step
    for place in range(*places, step):
        xs, ys = _window(schedule, source, left, middle), _window(schedule, source, right, stop)
        if source[0].memory.space == "global":
            for words, at in ((source, left), (source, right), (merged, place)):
                _prefetch(words, at + _AHEAD * step, step)
        pairs = list(zip(xs, map(_reversed, reversed(ys)), strict=True))
        from_right = sum([how_many(network.precedes(y, x)) for x, y in pairs])
        _put(merged, place, Registers([network.in_order(*pair)[0] for pair in pairs]).sorted_from_bitonic())
        left, right = min(left + step - from_right, middle), right + from_right


def _prefetch(words: list[k.Buffer], start: Scalar, count: int) -> None:
    for word in words:
        for i in range(0, count, CACHE_LINE // word.dtype.itemsize):
            word.prefetch(start + i)


def _reversed(entry: Entry) -> Entry:
    return [k.permute(x, x, range(x.lanes)[::-1]) for x in entry]


def _window(schedule: Merging, source: list[k.Buffer], start: Scalar, stop: Scalar) -> list[Entry]:
    """The next entries of a run, with the greatest there is beyond its end."""
    left, lanes = k.convert(k.minimum(stop - start, schedule.step), source[0].dtype), schedule.lanes
    entries = []
    for first in range(0, schedule.step, lanes):
        inside = lane_numbers(lanes, left.dtype) + first < left
        entries.append(network.chosen(inside, _at(source, start + first, lanes), [*map(_greatest, source)]))
    return entries
