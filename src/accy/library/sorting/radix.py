"""A GPU's sort of long rows: a stable pass for each byte of the keys, from the lowest up.

A pass counts the digits of each tile, and a scan of those counts says where each tile's digits go. A block
then puts its tile in order in shared memory, so that neighbouring threads write neighbouring places. Elements
keep their own bits throughout, and so zeros and NaNs stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.library.family import Sink, Source
from accy.library.pieces import call, position_dtype, votes_before
from accy.library.sorting import keys
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


@dataclass(frozen=True)
class Radix:
    threads: int
    """At least one for each digit."""
    items: int
    """The elements that a thread holds."""

    @property
    def tile(self) -> int:
        return self.threads * self.items


@dataclass(frozen=True)
class _Pass:
    schedule: Radix
    dtype: DType
    """What the elements' bits stand for."""
    descending: bool

    def digit(self, bits: Value, shift: Value) -> Value:
        """The sign's bit is flipped, so that negative keys come first."""
        width, key = 8 * bits.dtype.itemsize, keys.rank(bits, self.dtype, self.descending, k.where)
        flip = k.where(shift == width - _DIGIT_BITS, k.convert(_DIGITS // 2, dtypes.int32), 0)
        return ((key >> (shift & width - 1)).astype(dtypes.int32) ^ flip) & _DIGITS - 1


def radix_sort(x: Node, descending: bool, schedule: Radix, values: bool) -> Node:
    """The sorted values of each row, or their positions."""
    (rows, length), plan = x.shape, _Pass(schedule, x.dtype, descending)
    table = Type(position_dtype(length), (rows, extents.ceil_div(length, schedule.tile), _DIGITS))
    arrays, width = [keys.recast(x, keys.signed(x.dtype))], 8 * x.dtype.itemsize
    if not values:
        arrays.append(build.convert(p.iota(shape=x.shape, axis=1), table.dtype))
    for bit in range(0, width, _DIGIT_BITS):
        # As data, the digit's place leaves the passes one kernel.
        shift = p.constant(value=np.arange(bit, bit + _DIGIT_BITS, dtype=arrays[0].dtype))
        ends = p.cumulative(call(_count_digits, plan, [table], shift, arrays[0])[0], combine="add", axis=1)
        moved = [array.type for array in (arrays[-1:] if bit + _DIGIT_BITS == width else arrays)]
        arrays = call(_move_by_digit, (plan, len(moved)), moved, shift, ends, *arrays)
    return keys.recast(arrays[0], x.dtype) if values else build.convert(arrays[0], dtypes.int64)


@k.inline
def _count_digits(plan: _Pass, table: Sink, shift: Source, bits: Source) -> None:
    (rows, length), tile = bits.extents, plan.schedule.tile
    (row, number), t = k.blocks(rows, extents.ceil_div(length, tile)), k.threads(_DIGITS)
    counts, (first, count) = k.shared(_DIGITS, dtypes.int32), k.piece(number, tile, length)
    counts[t] = 0
    places = [start + t for start in k.unrolled(0, tile, _DIGITS)]
    held = _loaded(bits, row, first, places, count)
    k.barrier()
    for i, x in zip(places, held, strict=True):
        if i < count:
            counts.atomic("add", plan.digit(x, shift[0]), 1)
    k.barrier()
    table[row, number, t] = counts[t]


def _loaded(x: Source, row: Scalar, first: Scalar, places: list[Scalar], count: Scalar) -> list[Value]:
    """Past the end, the last element is read again: with no branch, all the loads are in flight at once."""
    return [x[row, first + k.minimum(i, count - 1)] for i in places]


def _move_by_digit(schedule: tuple[_Pass, int], *hooks: Any) -> None:
    """There is a Sink for each of the last so many arrays."""
    plan, results = schedule
    shift, ends, *arrays = hooks[results:]
    _move(plan, hooks[:results], shift[0], ends, arrays)


@k.inline
def _move(plan: _Pass, outs: Sequence[Sink], shift: Value, ends: Source, arrays: list[Source]) -> None:
    rows, length = arrays[0].extents
    threads = plan.schedule.threads
    items = plan.schedule.items
    tile = plan.schedule.tile
    (row, number), t = k.blocks(rows, extents.ceil_div(length, tile)), k.threads(threads)
    (first, count), group, groups = k.piece(number, tile, length), t // SUBGROUP, threads // SUBGROUP
    counts, offsets = k.shared((groups, _DIGITS), dtypes.int32), k.shared(_DIGITS, ends.dtype)
    for start in k.unrolled(0, _DIGITS, SUBGROUP):
        counts[group, start + k.lane()] = 0
    places = [(group * items + item) * SUBGROUP + k.lane() for item in k.unrolled(items)]
    held = [_loaded(x, row, first, places, count) for x in arrays]
    k.barrier()

    # Each subgroup ranks its own elements among those with their digit. Those past the end come last.
    digits = [
        k.where(i < count, plan.digit(x, shift), _DIGITS - 1) for i, x in zip(places, held[0], strict=True)
    ]
    ranks = [_rank(counts, group, digit) for digit in digits]
    k.barrier()

    # A thread for each digit finds where that starts: for each subgroup in the tile, and the tile in the row.
    zero, last = k.convert(0, ends.dtype), ends.extents[1] - 1
    own = [counts[g, t] if t < _DIGITS else k.convert(0, dtypes.int32) for g in k.unrolled(groups)]
    in_row, _ = k.block_scan(ends[row, last, t] if t < _DIGITS else zero)
    in_tile, _ = k.block_scan(k.convert(sum(own), dtypes.int32))
    if t < _DIGITS:
        offsets[t] = in_row + (ends[row, number - 1, t] if number > 0 else zero) - in_tile
        for g, amount in enumerate(own):
            counts[g, t] = in_tile
            in_tile += amount
    k.barrier()

    tiles = [k.shared(tile, x.dtype) for x in arrays[-len(outs) :]]
    sorted_digits = k.shared(tile, dtypes.uint8)
    for item, (digit, rank) in enumerate(zip(digits, ranks, strict=True)):
        place = k.lift(k.index(counts[group, digit] + rank))
        sorted_digits[place] = digit
        for staged, values in zip(tiles, held[-len(outs) :], strict=True):
            staged[place] = values[item]
    k.barrier()
    for i in [start + t for start in k.unrolled(0, tile, threads)]:
        if i < count:
            place = offsets[sorted_digits[i]] + k.convert(i, ends.dtype)
            for out, staged in zip(outs, tiles, strict=True):
                out[row, place] = staged[i]


@k.inline
def _rank(counts: k.Buffer, group: Scalar, digit: Value) -> Value:
    """How many of the subgroup's elements so far have had this digit. The last thread with it counts them."""
    peers, before = k.peers(digit, _DIGIT_BITS), k.convert(0, dtypes.int32)
    leader, earlier = (SUBGROUP - 1 - k.leading_zeros(peers)).astype(dtypes.int32), votes_before(peers)
    if leader == k.convert(k.lane(), dtypes.int32):
        before = counts.atomic("add", (group, digit), earlier + 1)
    return k.shuffle(before, leader) + earlier
