"""Updates on a GPU, by atomics.

A block has its own copy of a small table. Two things keep atomics on a large one from queueing for one
element: a thread first joins its consecutive updates to it, and a block keeps a sample of the elements,
likely the commonest, to itself.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.kernel.collectives import neutral
from accy.kernel.hardware import Target
from accy.kernel.schedules import team
from accy.library.accumulate.updates import Updates
from accy.library.family import Source
from accy.library.pieces import call, position_dtype, unsigned
from accy.tensor.node import Node

# The most shared memory that a block gives to one table, and to all its copies of a small one.
_TABLE_BYTES, _COPIES_BYTES = 1 << 17, 1 << 13
# How many updates a row must get for a copy of it to pay.
_REUSE = 4
# The elements of a large table that a block has room to keep to itself.
_SAMPLED = 2048
# The updates that make it worth a block's time to set up and join a table: in all, and for each element.
_LEAST_UPDATES, _UPDATES_EACH = 1 << 16, 32
# Those for a block with no table, whose threads only join their own.
_LEAST_JOINED = 1 << 13
# The threads that fill a multiprocessor.
_RESIDENT = 2048


@dataclass(frozen=True)
class Tables:
    copies: int
    """How many tables a block has, or 0. Threads take them in turn, so that few wait for each other."""
    strip: int
    """The consecutive updates that a thread loads at once."""


def _counts(dtype: DType) -> bool:
    """Whether a card has a quick atomic for it in shared memory, even when threads meet at one element."""
    return dtype == dtypes.int32


def copied(updates: Updates, dtype: DType, target: Target) -> Iterator[Tables]:
    most = extents.bounds(updates.rows * updates.width)[1] * dtype.itemsize
    fits = most <= _TABLE_BYTES and most + dtype.itemsize <= target.shared_bytes
    if fits and estimate(updates.count) >= _REUSE * estimate(updates.rows):
        strips = (8, 4, 16) if _counts(dtype) or updates.width != 1 else (4, 8)
        copies = [n for n in (32, 16, 8, 4, 2) if n * most <= _COPIES_BYTES and not _counts(dtype)]
        yield from (Tables(n, strip) for n in (*copies[:1], 1) for strip in strips)


def in_place(updates: Updates, dtype: DType, target: Target) -> Iterator[Tables]:
    """None for long rows that the card adds a vector at a time, as the fuser's own kernel has it do."""
    wide, lanes = estimate(updates.width) >= SUBGROUP, target.lanes(dtype.itemsize)
    in_vectors = "add_vectors" in target.features and (updates.combine, dtype) == ("add", dtypes.float32)
    if not (wide and in_vectors and extents.multiple(updates.width) % lanes == 0):
        yield from (Tables(0, strip) for strip in ((8, 4) if wide else (2, 4, 8)))


def accumulated(table: Node, sources: Sequence[Node], updates: Updates, schedule: Tables) -> Node:
    plan = updates, schedule
    return call(_update_atomically, plan, [table.type], table, *sources, buffers=1, updated=1)[0]


class _Receiver:
    """Takes a thread's updates, and joins consecutive ones to one element. Those at `size` are dropped."""

    def __init__(self, combine: Any, dtype: DType, size: Extent) -> None:
        self.combine, self.nowhere = combine, k.convert(size, position_dtype(size))
        self.held, self.total = k.local(1, self.nowhere.dtype), k.local(1, dtype)
        self.held[0], self.total[0] = self.nowhere, neutral(combine, dtype)

    def update(self, at: Value, amount: Value) -> None:
        raise NotImplementedError

    def give(self, at: Value, amount: Value) -> None:
        repeats = at == self.held[0]
        self.release(~repeats)
        self.total[0] = k.where(repeats, k.apply(self.combine, self.total[0], amount), amount)
        self.held[0] = at

    def release(self, wanted: Scalar = True) -> None:
        for _ in k.when(wanted & (self.held[0] < self.nowhere)):
            self.update(self.held[0], self.total[0])

    def join(self, table: k.Buffer) -> None:
        """Leaves everything in `table`."""
        self.release()


class InPlace(_Receiver):
    """Updates go straight to the table."""

    def __init__(self, combine: Any, table: k.Buffer) -> None:
        super().__init__(combine, table.dtype, table.extents[0])
        self.table = table

    def update(self, at: Value, amount: Value) -> None:
        self.table.atomic(self.combine, at, amount)


class Own(_Receiver):
    """The block has copies of a table, side by side so that a subgroup spreads over the banks."""

    def __init__(self, combine: Any, dtype: DType, size: Extent, copies: int) -> None:
        super().__init__(combine, dtype, size)
        self.own, self.copies = k.shared((extents.bounds(size)[1] + 1) * copies, dtype), copies
        for i in _shared_out(k.lift(size + 1) * copies):
            self.own[i] = neutral(combine, dtype)
        k.barrier()

    def slot(self, at: Scalar, turn: int = 0) -> Scalar:
        return at * self.copies + (team()[0] + turn) % self.copies

    def update(self, at: Value, amount: Value) -> None:
        self.own.atomic(self.combine, self.slot(k.lift(k.index(at))), amount)

    def give(self, at: Value, amount: Value) -> None:
        """Counts need no joining. One more element takes those that are dropped, which saves a branch."""
        (self.update if _counts(self.own.dtype) else super().give)(at, amount)

    def join(self, table: k.Buffer) -> None:
        self.release()
        k.barrier()
        for i in _shared_out(table.size):
            parts = (self.own[self.slot(i, turn)] for turn in range(self.copies))
            total = functools.reduce(functools.partial(k.apply, self.combine), parts)
            bits = unsigned(table.dtype)
            for _ in k.when(total.bitcast(bits) != neutral(self.combine, table.dtype).bitcast(bits)):
                table.atomic(self.combine, i, total)


class _Sampled(InPlace):
    """Each thread names an element, and the block keeps those that get one of two slots to themselves."""

    def __init__(self, combine: Any, table: k.Buffer, sample: Value) -> None:
        super().__init__(combine, table)
        self.names, self.own = k.shared(_SAMPLED, sample.dtype), k.shared(_SAMPLED, table.dtype)
        for i in _shared_out(_SAMPLED):
            self.names[i], self.own[i] = -1, neutral(combine, table.dtype)
        for slot in self.slots(sample):
            k.barrier()
            self.names.atomic("maximum", slot, k.where(sample < self.nowhere, sample, -1))
            k.barrier()
            sample = k.where(self.names[slot] == sample, -1, sample)

    def slots(self, at: Value) -> tuple[Value, Value]:
        """One in each half, by Fibonacci hashing."""
        mixed, half = at.astype(dtypes.uint32) * 0x9E3779B1, _SAMPLED // 2
        bits = half.bit_length() - 1
        return mixed >> 32 - bits, (mixed >> 32 - 2 * bits & half - 1) + half

    @k.inline
    def update(self, at: Value, amount: Value) -> None:
        first, second = self.slots(at)
        slot = k.where(self.names[first] == at, first, second)
        if self.names[slot] == at:
            self.own.atomic(self.combine, slot, amount)
        else:
            self.table.atomic(self.combine, at, amount)

    @k.inline
    def join(self, table: k.Buffer) -> None:
        self.release()
        k.barrier()
        for i in _shared_out(_SAMPLED):
            if self.names[i] >= 0:
                table.atomic(self.combine, self.names[i], self.own[i])


def _shared_out(count: Scalar) -> Iterable[Scalar]:
    thread, threads = team()
    return k.serial(thread, count, threads)


def _update_atomically(
    plan: tuple[Updates, Tables], table: k.Buffer, amounts: Source, *where: Source
) -> None:
    (updates, schedule), cores, flat = plan, k.target().cores, table.reshape(table.size)
    strip, own_size = schedule.strip, flat.extents[0] * schedule.copies
    work = ceil_div(updates.count, strip) * updates.width
    threads = 1024 if extents.bounds(own_size)[1] * table.dtype.itemsize > 2 * _COPIES_BYTES else 256
    # A block takes steps enough that joining its own table is the lesser part, unless cores would be idle.
    least = _LEAST_UPDATES if schedule.copies or updates.width == 1 else _LEAST_JOINED
    wanted = extents.maximum(least, _UPDATES_EACH * own_size) // (strip * threads)
    busy = _RESIDENT if schedule.copies and threads == 256 else max(threads, _RESIDENT // 4)
    steps = extents.maximum(extents.minimum(wanted, ceil_div(work, cores * busy)), 1)
    first = k.blocks(ceil_div(work, steps * threads)) * k.lift(steps) * threads + k.threads(threads)

    if schedule.copies:
        k.keep_resident(busy // threads)
        receiver: _Receiver = Own(updates.combine, table.dtype, flat.extents[0], schedule.copies)
    elif updates.width == 1 and updates.batches == 1:
        sample = updates.row(k.minimum(first * strip, k.lift(updates.count) - 1), *where)
        receiver = _Sampled(updates.combine, flat, sample)
    else:
        receiver = InPlace(updates.combine, flat)
    for step in k.serial(k.lift(steps)):
        for item in k.below(first + step * threads, work):
            for at, amount in Strip(updates, strip, item, amounts, *where):
                receiver.give(at, amount)
    receiver.join(flat)


class Strip:
    """Consecutive updates to one column. They are loaded at once, and located when they are iterated over."""

    def __init__(
        self, updates: Updates, length: int, item: Scalar, amounts: Source, keys: Source, *rest: Source
    ) -> None:
        self.updates, self.length, self.rest = updates, length, rest
        number, self.column = divmod(item, k.lift(updates.width))
        self.first = number * length
        self.keys, self.amounts = k.local(length, keys.dtype), k.local(length, amounts.dtype)
        for n in range(length):
            self.keys[n], self.amounts[n] = 0, amounts[0, 0] if updates.uniform else 0
        for i in k.chunk(number, updates.count, length):
            self.keys[i % length], self.amounts[i % length] = keys[i], amounts[i, self.column]

    def __iter__(self) -> Iterator[tuple[Value, Value]]:
        """Each one's element of the table, or the table's size if it is dropped; and its amount."""
        updates, size = self.updates, self.updates.rows * self.updates.width
        dtype = position_dtype(size)
        for n in range(self.length):
            row = updates.located(self.keys[n], *self.rest).astype(dtype)
            at = row * k.convert(updates.width, dtype) + k.convert(self.column, dtype)
            present = self.first + n < k.lift(updates.count)
            present &= updates.width == 1 or at < k.convert(size, dtype)
            yield k.where(present, at, k.convert(size, dtype)), self.amounts[n]
