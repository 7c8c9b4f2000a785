"""Updates on a CPU, with no atomics, so that results repeat.

A small table is copied: each core fills its own, and the copies are then joined. A large one is shared out
instead, and each core picks out the updates for its rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div, estimate
from accy.base.scramblers import halves, joined, rotated
from accy.kernel import Scalar, Value
from accy.kernel.collectives import neutral
from accy.kernel.hardware import CACHE_LINE, Target
from accy.library.accumulate.updates import Updates
from accy.library.family import Source
from accy.library.pieces import (
    CPU_BLOCK,
    append,
    call,
    how_many,
    lanes_total,
    part,
    position_dtype,
    share,
    vectors,
)
from accy.tensor import build
from accy.tensor.node import Node, Type

# A core picks out its own from this many updates by SIMD, and then applies them one by one.
_BATCH = 2048
# How many updates ahead it asks for a row of a table that its cache cannot hold.
_AHEAD = 24
# The vectors of updates that a core notes down, of which half lie between the latest and the one it applies.
_RING = 32
# How many updates ahead it asks for their keys and amounts.
_STREAM_AHEAD = 512
# A table of pairs must stay near the first cache, and get this many updates for each of its elements.
_PAIRS_BYTES, _PAIRS_REUSE = 1 << 16, 8
# Several copies pay only for a table so small that updates would often wait for each other.
_COPIES_BYTES = 1 << 12


@dataclass(frozen=True)
class Copies:
    count: int
    """How many tables a core has, or 0. Updates take them in turn, so that few wait for the one before."""
    paired: bool = False
    """Whether a table counts each pair of rows, so that one update serves for two."""


def _reuse(updates: Updates) -> int:
    """How many updates a row must get for a copy of it to pay. Scalars are filled and joined many at once."""
    return 1 if updates.width == 1 else 4


def _in_batches(updates: Updates, target: Target) -> bool:
    return estimate(updates.batches) >= max(2, target.cores)


def schedules(updates: Updates, dtype: DType, target: Target) -> Iterator[Copies]:
    rows, count = max(1, estimate(updates.rows)), estimate(updates.count)
    if _in_batches(updates, target):
        yield Copies(0)
    if updates.combine and updates.width == 1 and extents.at_most(updates.rows, 2**30):
        pairs = (extents.bounds(updates.rows)[1] + 1) ** 2
        counts = updates.uniform and updates.combine == "add" and pairs * dtype.itemsize <= _PAIRS_BYTES
        if counts and count >= max(CPU_BLOCK, _PAIRS_REUSE * target.cores * pairs):
            yield Copies(1, paired=True)
        yield from (
            Copies(n) for n in (4, 2) if count >= 64 * rows and n * rows * dtype.itemsize <= _COPIES_BYTES
        )
        if count >= rows * max(1, target.cores // 4):
            yield Copies(1)
    elif updates.combine and updates.width != 1 and count >= _reuse(updates) * rows:
        yield Copies(1)
    yield Copies(0)


def accumulated(
    table: Node, sources: Sequence[Node], updates: Updates, copies: Copies, target: Target
) -> Node:
    if not copies.count:
        return call(_update_own_rows, updates, [table.type], table, *sources, buffers=1, updated=1)[0]
    assert updates.combine
    if copies.paired:
        side = updates.rows + 1
        in_pairs = _Paired(
            "add", side * side, 1, ceil_div(updates.count, 2), updates.locate, True, single=updates
        )
        zeros = build.full((side * side, 1), 0, table.dtype)
        found = build.reshape(accumulated(zeros, sources, in_pairs, Copies(1), target), (side, side))
        both = build.reduce(found, "add", [0]) + build.reduce(found, "add", [1])
        return table + build.reshape(build.slice_axis(both, 0, 0, updates.rows), table.shape)
    size = updates.rows * updates.width
    worthwhile = extents.maximum(_reuse(updates) * size, CPU_BLOCK)
    parts = _at_most_cores(updates.count * updates.width // worthwhile, target)
    # What is dropped goes to spare places, which also keep the cores' cache lines apart.
    tables = Type(table.dtype, (parts * copies.count, size + CACHE_LINE))
    (own,) = call(_fill_own_tables, (updates, copies.count), [tables], *sources, buffers=1)
    totals = build.reduce(build.slice_axis(own, 1, 0, size), updates.combine, [0])
    return build.elementwise(updates.combine, table, build.reshape(totals, table.shape))


@dataclass(frozen=True, kw_only=True)
class _Paired(Updates):
    """Each update of the first half goes with one of the second. The last row and column stand for none."""

    single: Updates

    def row(self, number: Scalar, keys: Source, *rest: Source, spare: Scalar = 0) -> Value:
        half, none = k.lift(self.single.count // 2), k.convert(self.single.rows, dtypes.int32)
        a, b = (self.single.row(n, keys, *rest) for n in (number, number + half))
        return k.where(number < half, a, none) * (none + 1) + b

    def prefetch(self, number: Scalar, amounts: Source, keys: Source) -> None:
        keys.prefetch(number)
        keys.prefetch(number + k.lift(self.single.count // 2))


def _at_most_cores(wanted: Extent, target: Target) -> Extent:
    return extents.maximum(extents.minimum(wanted, target.cores), 1)


@k.inline
def _fill_own_tables(plan: tuple[Updates, int], tables: k.Buffer, amounts: Source, *where: Source) -> None:
    updates, copies = plan
    assert updates.combine
    parts, size = tables.extents[0] // copies, tables.extents[1]
    number = k.blocks(parts)
    for copy in range(copies):
        for i in k.vectorized(size, k.target().lanes(tables.dtype.itemsize)):
            tables[number * copies + copy, i] = neutral(updates.combine, tables.dtype)
    own = [part(tables, number * copies + copy) for copy in k.unrolled(copies)]
    numbers, all_rows = share(number, parts, updates.count), (0, k.lift(updates.rows))
    if updates.width == 1:
        _apply_scalars(updates, own, numbers, amounts, where)
    else:
        _apply_picked(updates, own[0].reshape(updates.rows, updates.width), numbers, all_rows, amounts, where)


def _update_own_rows(updates: Updates, table: k.Buffer, amounts: Source, *where: Source) -> None:
    owners = _at_most_cores(updates.count * updates.width // (2 * CPU_BLOCK), k.target())
    number, numbers, owned = k.blocks(owners), (0, k.lift(updates.count)), (0, k.lift(updates.rows))
    if _in_batches(updates, k.target()):
        each = k.lift(updates.count // extents.maximum(updates.batches, 1))
        first, stop = share(number, owners, updates.batches)
        numbers = first * each, stop * each
    else:
        owned = share(number, owners, updates.rows)
    _apply_picked(updates, table, numbers, owned, amounts, where)


def _combine(updates: Updates, table: k.Buffer, at: Any, amount: Value) -> None:
    table[at] = k.apply(updates.combine, table[at], amount) if updates.combine else amount


def _lanes(updates: Updates, payload: DType) -> int:
    return k.target().lanes(max(position_dtype(updates.rows).itemsize, payload.itemsize))


def _rows(updates: Updates, first: Scalar, count: Scalar, lanes: int, where: Sequence[Source]) -> Value:
    """Each lane drops its updates into a spare row of its own, so that they do not wait for each other."""
    nowhere = k.convert(updates.rows, position_dtype(updates.rows))
    return k.vector_of(
        lambda n: updates.row(first + n, *where, spare=n), nowhere.dtype, lanes, count, nowhere
    )


@k.inline
def _apply_scalars(
    updates: Updates,
    tables: list[k.Buffer],
    numbers: tuple[Scalar, Scalar],
    amounts: Source,
    where: Sequence[Source],
) -> None:
    """The vector unit finds the rows of some updates while the scalar unit applies earlier ones.

    Loads are what limits that, so it takes two rows in one.
    """
    (first, stop), lanes, dtype = numbers, _lanes(updates, amounts.dtype), dtypes.uint32
    pairs, values = k.shared((_RING, lanes // 2), dtypes.uint64), k.shared((_RING, lanes), amounts.dtype)

    def note(slot: Scalar, start: Scalar, count: Scalar) -> None:
        found = _rows(updates, start, count, lanes, where).astype(dtype)
        pairs[slot, 0] = joined(*(k.permute(found, found, k.unrolled(n, lanes, 2)) for n in (0, 1)))
        if not updates.uniform:
            values[slot, 0] = k.vector_of(lambda lane: amounts[start + lane, 0], amounts.dtype, lanes, count)

    def apply(slot: Scalar) -> None:
        def amount(n: int) -> Value:
            return amounts[0, 0] if updates.uniform else values[slot, n]

        def update(copy: int, row: Value, amount: Value) -> None:
            at = k.assume(row, 0, k.lift(updates.rows) + lanes - 1)
            _combine(updates, tables[copy % len(tables)], at, amount)

        found = pairs.vector((slot, 0), lanes // 2)
        if how_many(found == rotated(found[0], 32)) == lanes // 2:
            own = k.pack([amount(0)] * lanes) if updates.uniform else values.vector((slot, 0), lanes)
            update(0, found[0].astype(dtype), lanes_total(own, updates.combine))
        else:
            for n in k.unrolled(0, lanes, 2):
                for lane, row in enumerate(halves(pairs[slot, n // 2]), n):
                    update(lane, row, amount(lane))

    (whole, rest), lag = divmod(max(stop - first, 0), lanes), _RING // 2
    for number in range(whole):
        for ahead in k.unrolled(0, lanes, 8):
            updates.prefetch(first + number * lanes + _STREAM_AHEAD + ahead, amounts, where[0])
        note(number % _RING, first + number * lanes, lanes)
        if number >= lag:
            apply((number + lag) % _RING)
    note(whole % _RING, first + whole * lanes, rest)
    for number in range(max(whole - lag, 0), whole + min(rest, 1)):
        apply(number % _RING)


@k.inline
def _apply_picked(
    updates: Updates,
    table: k.Buffer,
    numbers: tuple[Scalar, Scalar],
    owned: tuple[Scalar, Scalar],
    amounts: Source,
    where: Sequence[Source],
) -> None:
    """Applies those of a range of updates that go to the `owned` range of rows."""
    dtype, narrow = amounts.dtype, updates.width == 1
    row_dtype, payload_dtype = position_dtype(updates.rows), dtype if narrow else dtypes.int32
    lanes = _lanes(updates, payload_dtype)
    lists = rows, payloads = [k.shared(_BATCH + lanes + _AHEAD, x) for x in (row_dtype, payload_dtype)]
    low, high = (k.convert(x, row_dtype) for x in owned)

    def payload(first: Scalar, i: Scalar) -> Scalar:
        return amounts[first + i, 0] if narrow else i

    # Updates are listed a vector at a time. One whose lanes all go to one row is listed as its total.
    for first in range(*numbers, _BATCH):
        end = k.convert(0, dtypes.int64)
        for start, count in vectors(min(_BATCH, numbers[1] - first), lanes):
            found = _rows(updates, first + start, count, lanes, where)
            own = k.vector_of(lambda lane: payload(first, start + lane), payload_dtype, lanes, count)
            mine = (found >= low) & (found < high)
            if narrow and updates.combine and how_many(found == found[0]) == lanes:
                rows[end], payloads[end] = found[0], lanes_total(own, updates.combine)
                end += mine[0]
            elif "compress" not in k.target().features and how_many(mine) == lanes:
                rows[end], payloads[end], end = found, own, end + lanes
            else:
                end = append(lists, end, [found, own], mine)
        for n in range(k.assume(end, 0, _BATCH)):
            row = k.assume(rows[n], 0, k.lift(updates.rows) - 1)
            if narrow:
                if estimate(updates.rows) * dtype.itemsize > k.target().shared_bytes:
                    table.prefetch((rows[n + _AHEAD], 0))
                _combine(updates, table, (row, 0), payloads[n])
            else:
                number = first + k.lift(k.index(payloads[n]))
                for column in k.vectorized(updates.width, k.target().lanes(max(4, dtype.itemsize))):
                    _combine(updates, table, (row, column), amounts[number, column])
