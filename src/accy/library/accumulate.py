"""Combines updates into the rows of a table, where many may go to one row.

A small table is copied: each block fills its own, and the copies are then joined. On a CPU a large one is
shared out instead, and each core picks out the updates for its rows; so no atomics are needed, and results
repeat. On a GPU a large one takes atomics. Two things keep those from queueing for one element: a thread
first joins its consecutive updates to it, and a block keeps a sample of the elements, likely the commonest,
to itself.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.collectives import neutral
from accy.kernel.hardware import CACHE_LINE, Target
from accy.kernel.schedules import team
from accy.library.family import Source
from accy.library.pieces import (
    CPU_BLOCK,
    append,
    call,
    how_many,
    part,
    position_dtype,
    share,
    vectors,
)
from accy.tensor import build
from accy.tensor.node import Node, Type

# A CPU finds the rows of this many updates by SIMD, and then applies them one by one.
_BATCH = 2048
# As many are written out in one turn of a loop as a cache line has keys of 64 bits.
_TURN = 8
# How many updates ahead it asks for a row of a table that its cache cannot hold.
_AHEAD = 24
# Several copies pay only for a table so small that updates would often wait for each other.
_CPU_COPIES_BYTES = 1 << 12
# The most shared memory that a GPU block gives to one table, and to all its copies of a small one.
_GPU_TABLE_BYTES, _GPU_COPIES_BYTES = 1 << 17, 1 << 13
# The elements of a large table that a GPU block has room to keep to itself.
_SAMPLED = 2048
# The updates that make it worth a GPU block's time to set up and join a table.
_LEAST_UPDATES = 1 << 14


@dataclass(frozen=True)
class Tables:
    copies: int
    """How many tables a block has, or 0. Updates take them in turn, so that few wait for the one before."""
    strip: int = 0
    """The consecutive updates that a GPU thread loads at once."""


@dataclass(frozen=True)
class Updates:
    """`count` rows of `width` elements, for a table of `rows` rows."""

    combine: str | None
    rows: Extent
    width: Extent
    count: Extent
    locate: Callable[..., Value]
    """From an update's key and any further Sources, its row; or -1, to drop it."""

    def row(self, number: Scalar, keys: Source, *rest: Source) -> Value:
        return self.locate(keys[number], *rest)


def _counts(dtype: DType) -> bool:
    """Whether a card has a quick atomic for it in shared memory, even when threads meet at one element."""
    return dtype == dtypes.int32


def _reuse(updates: Updates, target: Target) -> int:
    """How many updates a row must get for a copy of it to pay. A CPU fills and joins many scalars at once."""
    return 1 if updates.width == 1 and not target.gpu else 4


def schedules(updates: Updates, dtype: DType, target: Target) -> Iterator[Tables]:
    size = updates.rows * updates.width * dtypes.widened(dtype).itemsize
    reused = estimate(updates.count) >= _reuse(updates, target) * estimate(updates.rows)
    pays = reused and updates.combine is not None
    if target.gpu:
        most = extents.bounds(size)[1]
        if pays and most <= min(_GPU_TABLE_BYTES, target.shared_bytes):
            strips = (8, 4, 16) if _counts(dtype) or updates.width != 1 else (4, 8)
            copies = [n for n in (32, 16, 8, 4, 2) if n * most <= _GPU_COPIES_BYTES and not _counts(dtype)]
            yield from (Tables(n, strip) for n in (*copies[:1], 1) for strip in strips)
        yield from (Tables(0, strip) for strip in ((4, 8) if updates.width == 1 else (8, 4)))
        return
    if pays:
        roomy = updates.width == 1 and estimate(updates.count) >= 64 * estimate(updates.rows)
        yield from (Tables(n) for n in (8, 4, 2) if roomy and n * estimate(size) <= _CPU_COPIES_BYTES)
        yield Tables(1)
    yield Tables(0)


def accumulated(
    table: Node, amounts: Node, where: Sequence[Node], updates: Updates, schedule: Tables, target: Target
) -> Node:
    """`table` with the updates in it. `where` is a key for each, and what else `updates.locate` reads."""
    dtype = table.dtype
    if updates.combine is not None:
        table, amounts = build.widen(table), build.widen(amounts)
    plan, sources = (updates, schedule), (amounts, *where)
    if schedule.copies and not target.gpu:
        assert updates.combine
        size = updates.rows * updates.width
        worthwhile = extents.maximum(_reuse(updates, target) * size, CPU_BLOCK)
        parts = _at_most_cores(updates.count * updates.width // worthwhile, target)
        tables = Type(table.dtype, (parts * schedule.copies, size + CACHE_LINE // table.dtype.itemsize))
        (own,) = call(_fill_own_tables, plan, [tables], *sources, buffers=1)
        totals = build.reduce(build.slice_axis(own, 1, 0, size), updates.combine, [0])
        joined = build.reshape(totals, table.shape)
        return build.convert(build.elementwise(updates.combine, table, joined), dtype)
    kernel = _update_atomically if target.gpu else _update_own_rows
    return build.convert(call(kernel, plan, [table.type], table, *sources, buffers=1, updated=1)[0], dtype)


# CPU


def _at_most_cores(wanted: Extent, target: Target) -> Extent:
    return extents.maximum(extents.minimum(wanted, target.cores), 1)


@k.inline
def _fill_own_tables(plan: tuple[Updates, Tables], tables: k.Buffer, amounts: Source, *where: Source) -> None:
    updates, schedule = plan
    parts, size = tables.extents[0] // schedule.copies, updates.rows * updates.width
    number = k.blocks(parts)
    own = [part(tables, number * schedule.copies + copy) for copy in k.unrolled(schedule.copies)]
    for copy in range(schedule.copies):
        for i in k.vectorized(size, k.target().lanes(tables.dtype.itemsize)):
            tables[number * schedule.copies + copy, i] = neutral(updates.combine, tables.dtype)  # type: ignore[arg-type]
    own = [table.reshape(updates.rows, updates.width) for table in own]
    _apply(updates, own, share(number, parts, updates.count), None, amounts, where)


def _update_own_rows(plan: tuple[Updates, Tables], table: k.Buffer, amounts: Source, *where: Source) -> None:
    updates = plan[0]
    owners = _at_most_cores(updates.count * updates.width // (2 * CPU_BLOCK), k.target())
    owned = share(k.blocks(owners), owners, updates.rows)
    _apply(updates, [table], (0, k.lift(updates.count)), owned, amounts, where)


@k.inline
def _apply(
    updates: Updates,
    tables: list[k.Buffer],
    numbers: tuple[Scalar, Scalar],
    owned: tuple[Scalar, Scalar] | None,
    amounts: Source,
    where: Sequence[Source],
) -> None:
    """Applies those of a range of updates that go to the `owned` range of rows, or to any row."""
    dtype, narrow = amounts.dtype, updates.width == 1
    row_dtype, payload_dtype = position_dtype(updates.rows), dtype if narrow else dtypes.int32
    lanes = k.target().lanes(max(row_dtype.itemsize, payload_dtype.itemsize))
    lists = rows, payloads = [k.shared(_BATCH + lanes + _AHEAD, x) for x in (row_dtype, payload_dtype)]
    low, high = (k.convert(x, row_dtype) for x in owned or (0, k.lift(updates.rows)))

    def combine(table: k.Buffer, at: tuple[Scalar, Scalar], amount: Value) -> None:
        table[at] = k.apply(updates.combine, table[at], amount) if updates.combine else amount

    def update(table: k.Buffer, first: Scalar, n: Scalar) -> None:
        row = k.assume(rows[n], 0, k.lift(updates.rows) - 1)
        if narrow:
            if estimate(updates.rows) * dtype.itemsize > k.target().shared_bytes:
                table.prefetch((rows[n + _AHEAD], 0))
            combine(table, (row, 0), payloads[n])
        else:
            number = first + k.lift(k.index(payloads[n]))
            for column in k.vectorized(updates.width, k.target().lanes(max(4, dtype.itemsize))):
                combine(table, (row, column), amounts[number, column])

    def listed(first: Scalar, start: Scalar, count: Scalar) -> list[Value]:
        elements = (
            lambda lane: updates.row(first + start + lane, *where),
            lambda lane: amounts[first + start + lane, 0] if narrow else start + lane,
        )
        fillers = k.convert(-1, row_dtype), k.convert(0, payload_dtype)
        return [
            k.vector_of(element, x.dtype, lanes, count, x)
            for element, x in zip(elements, fillers, strict=True)
        ]

    # Updates are listed a vector at a time. One whose lanes all go to one row is listed as its total.
    turn = _TURN if narrow else 1
    for first in range(*numbers, _BATCH):
        end = k.convert(0, dtypes.int64)
        for start, count in vectors(min(_BATCH, numbers[1] - first), lanes):
            found = listed(first, start, count)
            mine = (found[0] >= low) & (found[0] < high)
            if narrow and updates.combine and how_many(found[0] == found[0][0]) == lanes:
                rows[end], payloads[end] = found[0][0], _total(found[1], updates.combine)
                end += mine[0]
            elif "compress" not in k.target().features and how_many(mine) == lanes:
                (rows[end], payloads[end]), end = found, end + lanes
            else:
                end = append(lists, end, found, mine)
        turns, left = divmod(k.assume(end, 0, _BATCH), turn)
        for number in range(turns):
            if narrow:  # Memory would otherwise be idle until the next batch.
                where[0].prefetch(first + _BATCH + number * turn)
                amounts.prefetch((first + _BATCH + number * turn, 0))
            for n in k.unrolled(turn):
                update(tables[n % len(tables)], first, number * turn + n)
        for n in range(left):
            update(tables[0], first, turns * turn + n)


def _total(x: Value, combine: str) -> Value:
    while half := x.lanes // 2:
        x = k.apply(combine, k.permute(x, x, range(half)), k.permute(x, x, range(half, 2 * half)))
    return x


# GPU


class _InPlace:
    """Updates go straight to the table."""

    def __init__(self, table: k.Buffer, combine: Any) -> None:
        self.table, self.combine = table, combine

    def update(self, at: Value, amount: Value) -> None:
        self.table.atomic(self.combine, at, amount)

    def finish(self) -> None:
        """Nothing is held back."""


class _Copied(_InPlace):
    """The block has copies of the whole table, side by side so that a subgroup spreads over the banks."""

    def __init__(self, table: k.Buffer, combine: Any, copies: int) -> None:
        super().__init__(table, combine)
        self.own, self.copies = k.shared(extents.bounds(table.extents[0])[1] * copies, table.dtype), copies
        for i in _shared_out(table.size * copies):
            self.own[i] = neutral(combine, table.dtype)
        k.barrier()

    def slot(self, at: Scalar, turn: int = 0) -> Scalar:
        return at * self.copies + (team()[0] + turn) % self.copies

    def update(self, at: Value, amount: Value) -> None:
        self.own.atomic(self.combine, self.slot(k.lift(k.index(at))), amount)

    def finish(self) -> None:
        k.barrier()
        for i in _shared_out(self.table.size):
            parts = (self.own[self.slot(i, turn)] for turn in range(self.copies))
            self.table.atomic(
                self.combine, i, functools.reduce(functools.partial(k.apply, self.combine), parts)
            )


class _Sampled(_InPlace):
    """Each thread names an element, and the block keeps those that get one of two slots to themselves."""

    def __init__(self, table: k.Buffer, combine: Any, sample: Value) -> None:
        super().__init__(table, combine)
        self.names, self.own = k.shared(_SAMPLED, sample.dtype), k.shared(_SAMPLED, table.dtype)
        for i in _shared_out(_SAMPLED):
            self.names[i], self.own[i] = -1, neutral(combine, table.dtype)
        for slot in self.slots(sample):
            k.barrier()
            self.names.atomic("maximum", slot, sample)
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
    def finish(self) -> None:
        k.barrier()
        for i in _shared_out(_SAMPLED):
            if self.names[i] >= 0:
                self.table.atomic(self.combine, self.names[i], self.own[i])


def _shared_out(count: Scalar) -> Iterable[Scalar]:
    thread, threads = team()
    return k.serial(thread, count, threads)


@k.inline
def _update_atomically(
    plan: tuple[Updates, Tables], table: k.Buffer, amounts: Source, *where: Source
) -> None:
    (updates, schedule), cores, flat = plan, k.target().cores, table.reshape(table.size)
    combine: Any = updates.combine
    strip, own_size = schedule.strip, flat.extents[0] * schedule.copies
    work, dtype = ceil_div(updates.count, strip) * updates.width, position_dtype(flat.extents[0])
    threads = 1024 if extents.bounds(own_size)[1] * table.dtype.itemsize > 2 * _GPU_COPIES_BYTES else 256
    # A block takes steps enough that joining its own table is the lesser part, unless cores would be idle.
    wanted = extents.maximum(_LEAST_UPDATES, 32 * own_size) // (strip * threads)
    steps = extents.maximum(extents.minimum(wanted, ceil_div(work, 2 * cores * threads)), 1)
    first = k.blocks(ceil_div(work, steps * threads)) * k.lift(steps) * threads + k.threads(threads)

    if schedule.copies:
        target: _InPlace = _Copied(flat, combine, schedule.copies)
    elif updates.width == 1:
        sample = updates.row(min(first * strip, k.lift(updates.count) - 1), *where)
        target = _Sampled(flat, combine, sample.astype(dtype))
    else:
        target = _InPlace(flat, combine)

    joins = not (schedule.copies and _counts(table.dtype))
    held, total = k.convert(-1, dtype), neutral(combine, table.dtype)
    for step in range(k.lift(steps)):
        for item in k.below(first + step * threads, work):
            for at, amount in _strip(updates, strip, item, dtype, amounts, where):
                if not joins and at >= 0:
                    target.update(at, amount)
                elif joins:
                    if (at != held) & (held >= 0):
                        target.update(held, total)
                    held, total = at, k.where(at == held, k.apply(combine, total, amount), amount)
    if held >= 0:
        target.update(held, total)
    target.finish()


def _strip(
    updates: Updates, strip: int, item: Scalar, dtype: DType, amounts: Source, where: Sequence[Source]
) -> Iterator[tuple[Value, Value]]:
    """The elements, or -1, and the amounts of consecutive updates to one column."""
    (number, column), (keys, *rest) = divmod(item, k.lift(updates.width)), where
    own_keys, own_amounts = k.local(strip, keys.dtype), k.local(strip, amounts.dtype)
    for n in range(strip):
        own_keys[n], own_amounts[n] = 0, 0
    for i in k.chunk(number, updates.count, strip):
        own_keys[i - number * strip], own_amounts[i - number * strip] = keys[i], amounts[i, column]
    for n in range(strip):
        row = updates.locate(own_keys[n], *rest).astype(dtype)
        present = (row >= 0) & (number * strip + n < k.lift(updates.count))
        yield (
            k.where(present, row * k.convert(updates.width, dtype) + k.convert(column, dtype), -1),
            own_amounts[n],
        )
