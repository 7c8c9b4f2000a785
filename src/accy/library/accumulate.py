"""Combines updates into the rows of a table, where many may go to one row.

A small table is copied: each block fills its own, and the copies are then joined. On a CPU a large one is
shared out instead, and each core picks out the updates for its rows; so no atomics are needed, and results
repeat. On a GPU it takes atomics, but a thread first joins its consecutive updates to one element.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.kernel import Scalar, Value
from accy.kernel.collectives import neutral
from accy.kernel.hardware import Target
from accy.library.family import Source
from accy.library.pieces import (
    CPU_BLOCK,
    append,
    call,
    how_many,
    part,
    position_dtype,
    vector_of,
    vectors,
)
from accy.tensor import build
from accy.tensor.node import Node, Type

# A CPU finds the rows of this many updates by SIMD, and then applies them one by one.
_BATCH = 512
# How many updates ahead it asks for a row of a table that it has not copied.
_AHEAD = 24
_FIRST_CACHE_BYTES, _CACHE_LINE = 1 << 15, 64
# The most shared memory that a GPU block gives to one table, and to all its copies of a small one.
_GPU_TABLE_BYTES, _GPU_COPIES_BYTES = 1 << 17, 1 << 14


@dataclass(frozen=True)
class Tables:
    copies: int
    """How many tables a block has, or 0. Updates take them in turn, so that few wait for the one before."""


@dataclass(frozen=True)
class Updates:
    """`count` rows of `width` elements, for a table of `rows` rows."""

    combine: str | None
    rows: Extent
    width: Extent
    count: Extent
    locate: Callable[..., Value]
    """From an update's number and the Sources that describe it, its row; or -1, to drop it."""


def schedules(updates: Updates, dtype: DType, target: Target) -> Iterator[Tables]:
    size = updates.rows * updates.width * dtypes.widened(dtype).itemsize
    pays = updates.combine is not None and estimate(updates.count) >= 4 * estimate(updates.rows)
    if target.gpu:
        most = extents.bounds(size)[1]
        if pays and most <= min(_GPU_TABLE_BYTES, target.shared_bytes):
            yield from (Tables(n) for n in (32, 16, 8, 4, 2, 1) if n == 1 or n * most <= _GPU_COPIES_BYTES)
    elif pays:
        roomy = updates.width == 1 and estimate(updates.count) >= 64 * estimate(updates.rows)
        yield from (Tables(n) for n in (8, 4, 2) if roomy and n * estimate(size) <= _FIRST_CACHE_BYTES)
        yield Tables(1)
    yield Tables(0)


def accumulated(
    table: Node, amounts: Node, where: Sequence[Node], updates: Updates, schedule: Tables, target: Target
) -> Node:
    """`table` with the updates in it. `updates.locate` reads `where`."""
    dtype = table.dtype
    if updates.combine is not None:
        table, amounts = build.widen(table), build.widen(amounts)
    plan, sources = (updates, schedule), (amounts, *where)
    if schedule.copies and not target.gpu:
        assert updates.combine
        size = updates.rows * updates.width
        parts = _at_most_cores(updates.count * updates.width // extents.maximum(2 * size, CPU_BLOCK), target)
        stride = size + _CACHE_LINE // table.dtype.itemsize
        tables = Type(table.dtype, (parts * schedule.copies, stride))
        (own,) = call(_fill_own_tables, plan, [tables], *sources, buffers=1)
        joined = build.reduce(build.slice_axis(own, 1, 0, size), updates.combine, [0])
        return build.convert(
            build.elementwise(updates.combine, table, build.reshape(joined, table.shape)), dtype
        )
    kernel = _update_atomically if target.gpu else _update_own_rows
    reads = (1, *(1 if target.gpu else estimate(_owners(updates, target)) for _ in where))
    return build.convert(
        call(kernel, plan, [table.type], table, *sources, reads=reads, buffers=1, updated=1)[0], dtype
    )


# CPU


def _at_most_cores(wanted: Extent, target: Target) -> Extent:
    return extents.maximum(extents.minimum(wanted, target.cores), 1)


def _owners(updates: Updates, target: Target) -> Extent:
    return _at_most_cores(updates.count * updates.width // CPU_BLOCK, target)


def _share(number: Scalar, parts: Extent, length: Extent) -> tuple[Scalar, Scalar]:
    """The start and stop of one of `parts` even shares."""
    length, each = k.lift(length), k.lift(ceil_div(length, parts))
    return k.minimum(number * each, length), k.minimum((number + 1) * each, length)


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
    _apply(updates, own, _share(number, parts, updates.count), None, amounts, where)


def _update_own_rows(plan: tuple[Updates, Tables], table: k.Buffer, amounts: Source, *where: Source) -> None:
    updates, owners = plan[0], _owners(plan[0], k.target())
    owned = _share(k.blocks(owners), owners, updates.rows)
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
            table.prefetch((rows[n + _AHEAD], 0)) if owned else None
            combine(table, (row, 0), payloads[n])
        else:
            number = first + k.lift(k.index(payloads[n]))
            for column in k.vectorized(updates.width, k.target().lanes(max(4, dtype.itemsize))):
                combine(table, (row, column), amounts[number, column])

    def listed(first: Scalar, start: Scalar, count: Scalar) -> list[Value]:
        elements = (
            lambda lane: updates.locate(first + start + lane, *where),
            lambda lane: amounts[first + start + lane, 0] if narrow else start + lane,
        )
        fillers = k.convert(-1, row_dtype), k.convert(0, payload_dtype)
        return [vector_of(element, lanes, count, x) for element, x in zip(elements, fillers, strict=True)]

    for first in range(*numbers, _BATCH):
        end = 0
        for start, count in vectors(min(_BATCH, numbers[1] - first), lanes):
            found = listed(first, start, count)
            mine = (found[0] >= low) & (found[0] < high)
            if owned is None and "compress" not in k.target().features and how_many(mine) == lanes:
                (rows[end], payloads[end]), end = found, end + lanes
            else:
                end = append(lists, end, found, mine)
        turns, left = divmod(k.assume(end, 0, _BATCH), len(tables))
        for turn in range(turns):
            for n, table in enumerate(tables):
                update(table, first, turn * len(tables) + n)
        for n in range(left):
            update(tables[0], first, turns * len(tables) + n)


# GPU


@k.inline
def _update_atomically(
    plan: tuple[Updates, Tables], table: k.Buffer, amounts: Source, *where: Source
) -> None:
    updates, copies = plan[0], plan[1].copies
    combine: Any = updates.combine
    size, flat = updates.rows * updates.width, table.reshape(table.size)
    strip = 4 if updates.width == 1 else 8
    work, most = ceil_div(updates.count, strip) * updates.width, extents.bounds(size)[1] * copies
    threads = 1024 if most * table.dtype.itemsize > _GPU_COPIES_BYTES else 256
    if copies:  # Few enough blocks that joining their tables is the lesser part.
        blocks = extents.minimum(
            work // extents.maximum(size * copies, 2 * threads), k.target().cores * 2048 // threads
        )
        steps = ceil_div(work, extents.maximum(blocks, 1) * threads)
    else:
        steps = min(8, max(1, estimate(work) // (2048 * k.target().cores)))
    block, t = k.blocks(ceil_div(work, extents.maximum(steps, 1) * threads)), k.threads(threads)
    own, nothing = k.shared(max(1, most), table.dtype), neutral(combine, table.dtype)
    for i in range(t, k.lift(size * copies), threads):
        own[i] = nothing
    k.barrier() if copies else None

    def flush(at: Value, total: Value) -> None:
        if at >= 0:
            own.atomic(combine, at * copies + t % copies, total) if copies else flat.atomic(
                combine, at, total
            )

    held, total = k.convert(-1, position_dtype(size)), nothing
    for step in range(k.lift(steps)):
        for item in k.below((block * k.lift(steps) + step) * threads + t, work):
            number, column = divmod(item, k.lift(updates.width))
            places, values = k.local(strip, held.dtype), k.local(strip, table.dtype)
            places[0], values[0] = k.pack([k.convert(-1, held.dtype)] * strip), k.pack([nothing] * strip)
            for i in k.chunk(number, updates.count, strip):
                row = updates.locate(i, *where).astype(held.dtype)
                places[i - number * strip] = k.where(row < 0, -1, row * updates.width + column)
                values[i - number * strip] = amounts[i, column]
            for n in k.unrolled(strip):
                same = places[n] == held
                flush(k.where(same, -1, held), total)
                held, total = places[n], k.where(same, k.apply(combine, total, values[n]), values[n])
    flush(held, total)

    if copies:
        k.barrier()
        for i in range(t, k.lift(size), threads):
            total = own[i * copies + t % copies]
            for copy in range(1, copies):
                total = k.apply(combine, total, own[i * copies + (t + copy) % copies])
            flat.atomic(combine, i, total)
