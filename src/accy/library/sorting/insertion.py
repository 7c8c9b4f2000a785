"""Sorts short rows on a CPU, each in a lane of its own.

Insertion is stable, and needs no branch: every place keeps its entry, or takes the new one or that below it.
So no lane is padding, and none waits for another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accy import kernel as k
from accy.base import extents
from accy.base.extents import Extent, ceil_div
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.library import staging
from accy.library.family import Sink, Source
from accy.library.pieces import call, cpu_rows
from accy.library.sorting.network import chosen
from accy.tensor import build
from accy.tensor.node import Node, Type

# The work grows with the square of the length. Merging wins sooner if a row's elements are neighbours.
_LONGEST, _LONGEST_CONTIGUOUS = 40, 24
# A row of this length stays in registers.
_WRITTEN_OUT = 12


@dataclass(frozen=True)
class Insertion:
    lanes: int
    transposing: bool
    """Whether a row's own elements are neighbours in memory, and not those of neighbouring rows."""


def schedules(rows: Extent, length: Extent, beside: Extent, word: int, target: Target) -> Iterator[Insertion]:
    lanes = target.lanes(word)
    transposing = 2 * extents.estimate(beside) < lanes
    short = isinstance(length, int) and length <= (_LONGEST_CONTIGUOUS if transposing else _LONGEST)
    if short and 2 * extents.estimate(rows) >= lanes:
        yield Insertion(lanes, transposing)


def insertion_sort(words: Sequence[Node], beside: Extent, schedule: Insertion) -> Node:
    """The last word of each entry, once every row is in the order of the first."""
    rows, length = words[0].shape
    if schedule.transposing:
        return call(_insert_rows, schedule, [words[-1].type], *words)[0]
    columns = [build.move_axis(build.reshape(x, (rows // beside, beside, length)), 1, 2) for x in words]
    result = Type(words[-1].dtype, columns[0].shape)
    (found,) = call(_insert_columns, schedule, [result], *columns, writes_rows=True)
    return build.reshape(build.move_axis(found, 2, 1), (rows, length))


@k.inline
def _insert_rows(schedule: Insertion, out: Sink, *words: Source) -> None:
    (rows, length), lanes = words[0].extents, schedule.lanes
    assert isinstance(length, int)
    tiles = [k.shared(staging.tile_shape(lanes, length, x.dtype, k.target()), x.dtype) for x in words]
    for (number,) in cpu_rows(ceil_div(rows, lanes), lanes * length):
        first, count = k.piece(number, lanes, rows)

        def give(row: Scalar, i: Scalar, x: Scalar) -> None:
            out[first + row, i] = x

        for tile, word in zip(tiles, words, strict=True):
            staging.load(tile, lambda row, i: word[first + row, i], count, length)
        _sort(tiles, length, lanes)
        staging.store(tiles[-1], give, count, length)


@k.inline
def _insert_columns(schedule: Insertion, out: Sink, *words: Source) -> None:
    (groups, length, beside), lanes = words[0].extents, schedule.lanes
    assert isinstance(length, int)
    tiles, vectors = [k.shared((length, lanes), x.dtype) for x in words], ceil_div(beside, lanes)
    for (number,) in cpu_rows(groups * vectors, lanes * length):
        group, vector = divmod(number, k.lift(vectors))
        left, count = k.piece(vector, lanes, beside)
        for i in range(length):
            for lane in k.lanes(lanes, count):
                for tile, word in zip(tiles, words, strict=True):
                    tile[i, lane] = word[group, i, left + lane]
        _sort(tiles, length, lanes)
        for i in range(length):
            for lane in k.lanes(lanes, count):
                out[group, i, left + lane] = tiles[-1][i, lane]


@k.inline
def _sort(tiles: Sequence[k.Buffer], length: int, lanes: int) -> None:
    def entry(i: Scalar) -> list[k.Value]:
        return [tile.vector((i, 0), lanes) for tile in tiles]

    def put(i: Scalar, words: Sequence[k.Value]) -> None:
        for tile, word in zip(tiles, words, strict=True):
            tile[i, 0] = word

    steps = k.unrolled if length <= _WRITTEN_OUT else k.serial
    for count in steps(1, length):
        new = kept = entry(count)
        for done in steps(count):
            below = entry(count - done - 1)
            moves = new[0] < below[0]
            put(count - done, chosen(moves, below, kept))
            kept = list(chosen(moves, new, below))
        put(0, kept)
