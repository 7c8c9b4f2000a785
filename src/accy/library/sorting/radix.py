"""A GPU's sort of long rows: a stable pass for each byte of the keys, from the lowest up.

In a pass, a block puts its tile in order in shared memory. A row of one tile stays there for all the passes.
For a longer one, a first kernel counts the digits for them all. Each block then learns where its digits go
from the blocks before it, and neighbouring threads write neighbouring places: "Onesweep" (arXiv 2206.01784).
Elements keep their own bits throughout, and so zeros and NaNs stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import ceil_div
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.library.family import Sink, Source
from accy.library.pieces import call, int32, part, position_dtype, signed, votes_before
from accy.library.sorting import keys
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

_DIGIT_BITS = 8
THREADS = _DIGITS = 1 << _DIGIT_BITS
"""A block has a thread for each digit."""
_GROUPS = THREADS // SUBGROUP
# The elements that a counting thread has in flight, and the counting blocks that fill a multiprocessor.
_COUNTED, _COUNTERS = 8, 8
# The earlier tiles that a thread looks at together: many start in the time of one look.
_WINDOW = 8
# A tile posts its own count of a digit at once, and later the place in the row where its share ends.
_OWN, _RUNNING = 1, 2


@dataclass(frozen=True)
class Radix:
    items: int
    """The elements that a thread holds."""
    resident: int
    """The blocks that share a multiprocessor's registers."""

    @property
    def tile(self) -> int:
        return THREADS * self.items


@dataclass(frozen=True)
class _Passes:
    schedule: Radix
    dtype: DType
    """What the elements' bits stand for."""
    descending: bool

    @property
    def count(self) -> int:
        return self.dtype.itemsize

    @property
    def stamp_bits(self) -> int:
        """Enough to number the kinds of post in all the passes, from 1 up."""
        return (_RUNNING * self.count).bit_length()

    def digit(self, bits: Value, turn: Scalar) -> Value:
        """The sign's bit is flipped, so that negative keys come first."""
        key = keys.rank(bits, self.dtype, self.descending, k.where)
        flip = k.where(turn == self.count - 1, int32(_DIGITS // 2), 0)
        shift = k.convert(turn & self.count - 1, key.dtype) * _DIGIT_BITS
        return ((key >> shift).astype(dtypes.int32) ^ flip) & _DIGITS - 1


def radix_sort(x: Node, descending: bool, schedule: Radix, values: bool) -> Node:
    """The sorted values of each row, or their positions."""
    length, plan = x.shape[1], _Passes(schedule, x.dtype, descending)
    arrays = [keys.recast(x, signed(x.dtype))]
    if not values:
        arrays.append(build.convert(p.iota(shape=x.shape, axis=1), position_dtype(length)))
    if extents.at_most(length, schedule.tile):
        (last,) = call(_sort_rows, plan, [arrays[-1].type], *arrays)
    else:
        last = _swept(plan, arrays)
    return keys.recast(last, x.dtype) if values else build.convert(last, dtypes.int64)


def _swept(plan: _Passes, arrays: list[Node]) -> Node:
    (rows, length), tile = arrays[0].shape, plan.schedule.tile
    word = dtypes.uint32 if extents.at_most(length + tile, 2 ** (32 - plan.stamp_bits) - 1) else dtypes.uint64
    boards = build.full((rows, plan.count + ceil_div(length, tile), _DIGITS), 0, word)
    (boards,) = call(_count_digits, plan, [boards.type], boards, arrays[0], buffers=1, updated=1)
    for turn in range(plan.count):
        number = p.constant(value=np.arange(turn, turn + 2))  # As data, it leaves the passes one kernel.
        moved = [array.type for array in (arrays[-1:] if turn == plan.count - 1 else arrays)]
        schedule, results = (plan, len(moved)), [*moved, boards.type]
        *arrays, boards = call(_sweep, schedule, results, boards, number, *arrays, buffers=1, updated=1)
    return arrays[0]


class _Tile:
    """`count` elements of the keys, and of any array that moves with them, in shared memory."""

    def __init__(self, plan: _Passes, count: Scalar, sources: Sequence[Source]) -> None:
        self.plan, self.count, items, t = plan, count, plan.schedule.items, k.threads(THREADS)
        k.keep_resident(plan.schedule.resident)
        self.arrays = [k.shared(plan.schedule.tile, x.dtype) for x in sources]
        self.starts, self.group = k.shared((_GROUPS, _DIGITS), dtypes.int32), t // SUBGROUP
        self.own = [(self.group * items + item) * SUBGROUP + k.lane() for item in range(items)]
        self.spread = [start + t for start in range(0, plan.schedule.tile, THREADS)]

    @k.inline
    def loaded(self, x: Source, row: Scalar, first: Scalar) -> list[Value]:
        if self.count == self.plan.schedule.tile:
            return [x[row, first + i] for i in self.own]
        return [x[row, first + min(i, self.count - 1)] for i in self.own]

    @k.inline
    def counted(self, held: list[Value], turn: Scalar) -> tuple[list[Value], Value, Value]:
        """The digits of a thread's keys; where its own digit starts in the tile, and how often it occurs."""
        t = k.threads(THREADS)
        for group in k.unrolled(_GROUPS):
            self.starts[group, t] = 0
        k.barrier()
        digits = [self.plan.digit(x, turn) for x in held]
        if self.count < self.plan.schedule.tile:  # What lies past the end stays there.
            digits = [k.where(i < self.count, d, _DIGITS - 1) for i, d in zip(self.own, digits, strict=True)]
        for digit in digits:
            self.starts.atomic("add", (self.group, digit), 1)
        k.barrier()
        zero = int32(0)
        *earlier, total = accumulate([self.starts[group, t] for group in k.unrolled(_GROUPS)], initial=zero)
        start, _ = k.block_scan(total)
        for group, before in enumerate(earlier):
            self.starts[group, t] = start + before
        k.barrier()
        return digits, start, total

    @k.inline
    def place(self, digits: list[Value], held: Sequence[list[Value]]) -> None:
        """Of a subgroup's threads with one digit, the last claims places for them all."""
        for digit, *values in zip(digits, *held, strict=True):
            peers, first = k.peers(digit, _DIGIT_BITS), int32(0)
            last, earlier = (SUBGROUP - 1 - k.leading_zeros(peers)).astype(dtypes.int32), votes_before(peers)
            if last == int32(k.lane()):
                first = self.starts.atomic("add", (self.group, digit), earlier + 1)
            place = k.lift(k.index(k.shuffle(first, last) + earlier))
            for array, value in zip(self.arrays, values, strict=True):
                array[place] = value


@k.inline
def _sort_rows(plan: _Passes, out: Sink, *sources: Source) -> None:
    rows, length = sources[0].extents
    row, tile = k.blocks(rows * extents.minimum(length, 1)), _Tile(plan, k.lift(length), sources)
    for array, x in zip(tile.arrays, sources, strict=True):
        for i, value in zip(tile.own, tile.loaded(x, row, 0), strict=True):
            array[i] = value
    for turn in range(plan.count):
        held = [[array[i] for i in tile.own] for array in tile.arrays]
        tile.place(tile.counted(held[0], turn)[0], held)
        k.barrier()
    for i in tile.spread:
        if i < tile.count:
            out[row, i] = tile.arrays[-1][i]


@k.inline
def _count_digits(plan: _Passes, boards: k.Buffer, bits: Source) -> None:
    (rows, length), tile = bits.extents, THREADS * _COUNTED
    wanted = ceil_div(_COUNTERS * k.target().cores, extents.estimate(rows))
    blocks = extents.minimum(ceil_div(length, tile), wanted + length // 2**31)
    (row, block), t = k.blocks(rows, blocks), k.threads(THREADS)
    counts = k.shared((plan.count, _DIGITS), dtypes.uint32)
    for turn in k.unrolled(plan.count):
        counts[turn, t] = 0
    k.barrier()

    def count(x: Value) -> None:
        for turn in k.unrolled(plan.count):
            counts.atomic("add", (turn, plan.digit(x, turn)), 1)

    for first in range(block * tile, k.lift(length), k.lift(blocks) * tile):
        if first + tile <= k.lift(length):
            for x in [bits[row, first + start + t] for start in k.unrolled(0, tile, THREADS)]:
                count(x)
        else:
            for i in range(first + t, k.lift(length), THREADS):
                count(bits[row, i])
    k.barrier()
    for turn in k.unrolled(plan.count):
        boards.atomic("add", (row, turn, t), counts[turn, t])


@k.inline
def _sweep(schedule: tuple[_Passes, int], *hooks: Any) -> None:
    """One pass. There is a Sink for each of the last so many arrays."""
    plan, results = schedule
    outs, (boards, turns, *sources) = hooks[:results], hooks[results:]
    (rows, length), turn = sources[0].extents, k.assume(turns[0], 0, plan.count - 1)
    (row, number), t = k.blocks(rows, ceil_div(length, plan.schedule.tile)), k.threads(THREADS)
    first, count = k.piece(number, plan.schedule.tile, length)
    tile, posts = _Tile(plan, count, sources), _Posts(plan, part(boards, row), turn, t)
    offsets = k.shared(_DIGITS, position_dtype(length))

    held = tile.loaded(sources[0], row, first)
    digits, in_tile, total = tile.counted(held, turn)
    in_row = k.convert(0, offsets.dtype)
    if number == 0:
        in_row, _ = k.block_scan(boards[row, turn, t].astype(offsets.dtype))
    posts.post(number, in_row + total, k.where(number == 0, _RUNNING, _OWN))
    tile.place(digits, [held, *(tile.loaded(x, row, first) for x in sources[1:])])
    in_row += posts.total_before(number).astype(offsets.dtype)
    posts.post(number, in_row + total, _RUNNING)
    offsets[t] = in_row - in_tile
    k.barrier()
    for i in tile.spread:
        values = [array[i] for array in tile.arrays]
        place = offsets[plan.digit(values[0], turn)] + k.convert(i, offsets.dtype)
        if i < count:
            for out, value in zip(outs, values[-results:], strict=True):
                out[row, place] = value


@dataclass(frozen=True)
class _Posts:
    """One digit's column of a row's board: a line of counts for each pass, and then one for each tile.

    A post has a stamp above its value, which grows with each pass and kind of post. So the greatest is the
    latest, and the passes need no clean board.
    """

    plan: _Passes
    board: k.Buffer
    turn: Scalar
    digit: Scalar

    @property
    def unit(self) -> int:
        return 1 << 8 * self.board.dtype.itemsize - self.plan.stamp_bits

    def stamp(self, kind: Scalar) -> Value:
        return k.convert(_RUNNING * self.turn + kind, self.board.dtype) * self.unit

    def post(self, tile: Scalar, value: Value, kind: Scalar) -> None:
        entry = self.stamp(kind) + value.astype(self.board.dtype)
        self.board.atomic("maximum", (self.plan.count + tile, self.digit), entry)

    @k.inline
    def total_before(self, tile: Scalar) -> Value:
        """Adds up the posts of the tiles before this one, back to one that has its running total."""
        total, left = k.convert(0, self.board.dtype), int32(tile)
        while left > 0:
            latest, going = k.lift(k.index(left)) - 1, True
            lines = [self.plan.count + max(latest - n, 0) for n in k.unrolled(_WINDOW)]
            for entry in [self.board.peek((line, self.digit)) for line in lines]:
                going &= (entry >= self.stamp(_OWN)) & (left > 0)
                total += k.where(going, entry & self.unit - 1, 0)
                left = k.where(going, k.where(entry >= self.stamp(_RUNNING), 0, left - 1), left)
        return total
