"""Small steps that the data-parallel kernels share: searching, sharing out rows, and filling vectors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.schedules import BLOCK_WORK, block_share
from accy.library.family import Instance, Source
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

CPU_BLOCK = BLOCK_WORK // 8
"""Elements enough to outweigh handing a block to a core."""


def call(
    body: Callable[..., None], schedule: Any, results: Sequence[Type], *operands: Node, **fields: Any
) -> list[Node]:
    """The results of one kernel, named after its body. By default it reads each operand once."""
    fields.setdefault("reads", (1,) * (len(operands) - fields.get("updated", 0)))
    instance = Instance(body.__name__.strip("_"), body, schedule, tuple(results), **fields)
    return build.results(p.custom_call(*operands, instance=instance))


def position_dtype(length: Extent) -> DType:
    """An integer type for positions up to `length`, with room for the sum of two."""
    return dtypes.int32 if extents.at_most(length, 2**30) else dtypes.int64


def signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def int32(x: Scalar) -> Value:
    return k.convert(x, dtypes.int32)


def part(buffer: k.Buffer, *at: Scalar) -> k.Buffer:
    """The array at an index of the leading axes."""
    rest = buffer.extents[len(at) :]
    return k.Buffer(buffer.memory, rest, buffer.address((*at, *(0,) * len(rest))).offset)


def share(number: Scalar, parts: Extent, length: Extent) -> tuple[Scalar, Scalar]:
    """The start and stop of one of `parts` even shares."""
    length, each = k.lift(length), k.lift(extents.ceil_div(length, parts))
    return k.minimum(number * each, length), k.minimum((number + 1) * each, length)


@k.inline
def bisect(low: Scalar, high: Scalar, is_before: Callable[[Scalar], Scalar]) -> Scalar:
    """The first index from `low` up to `high` that is not before the one sought, or else `high`."""
    first, stop = k.convert(low, dtypes.int64), k.convert(high, dtypes.int64)
    while first < stop:
        probe = (first + stop) >> 1
        before = is_before(k.lift(k.index(probe)))
        first, stop = k.where(before, probe + 1, first), k.where(before, stop, probe)
    return k.assume(first, extents.bounds(k.index(low))[0], extents.bounds(k.index(high))[1])


@k.loop
def cpu_rows(rows: Extent, work: Extent, *inner: Extent) -> Iterator[tuple[Scalar, ...]]:
    """Shares out a grid whose every point touches `work` elements, several rows to a block if that is few."""
    together = extents.maximum(CPU_BLOCK // extents.maximum(work, 1), 1)
    if extents.size(inner) == 1:
        together = block_share(together, rows, k.target().cores)
    group, *place = k.blocks(extents.ceil_div(rows, together), *inner, 1)[:-1]
    first, count = k.piece(group, together, rows)
    for row in k.serial(count):
        yield k.assume(first + row, 0, k.lift(rows) - 1), *place


def row_vector(x: Source, row: Scalar, start: Scalar, lanes: int, count: Scalar, filler: Value) -> Value:
    return k.vector_of(lambda lane: x[row, start + lane], filler.dtype, lanes, count, filler)


@k.loop
def vectors(count: Scalar, lanes: int) -> Iterator[tuple[Scalar, Scalar]]:
    """Where each vector of `count` elements begins, and how many it has: whole ones, and then the rest."""
    whole, left = divmod(k.lift(k.index(count)), lanes)
    for number in k.serial(whole):
        yield number * lanes, lanes
    for _ in k.when(left > 0):
        yield whole * lanes, left


def how_many(mask: Value) -> Value:
    """The lanes of a vector of bools that hold."""
    return k.count_ones(k.lane_bits(mask)).astype(dtypes.int64)


def lane_numbers(lanes: int, dtype: DType = dtypes.int32) -> Value:
    return k.pack([k.convert(lane, dtype) for lane in range(lanes)])


def first_lanes(count: Scalar, lanes: int, dtype: DType = dtypes.int32) -> Value:
    """A mask of the first `count` lanes, which is quickest for vectors as wide as `dtype`."""
    return lane_numbers(lanes, dtype) < k.convert(count, dtype)


def lowest_bit(bits: Value) -> Value:
    """The number of the lowest bit that is set."""
    return k.count_ones(bits - 1 & ~bits).astype(dtypes.int64)


def lanes_total(x: Value, combine: Any) -> Value:
    while half := x.lanes // 2:
        x = k.apply(combine, k.permute(x, x, range(half)), k.permute(x, x, range(half, 2 * half)))
    return x


def votes_before(ballot: Value) -> Value:
    """How many of a ballot's votes are from the threads before this one."""
    return k.count_ones(ballot & (1 << k.convert(k.lane(), dtypes.uint32)) - 1).astype(dtypes.int32)


def append(lists: Sequence[k.Buffer], end: Scalar, values: Sequence[Value], mask: Value) -> Value:
    """Adds to each list the lanes of its vector where `mask` holds, and gives the new end.

    A list needs room for a whole vector, since there is no branch to leave out a store.
    """
    if "compress" in k.target().features:
        register = k.target().lanes(max(4, *(vector.dtype.itemsize for vector in values)))
        for first in range(0, mask.lanes, register):
            own, *parts = (
                k.permute(x, x, range(mask.lanes)[first : first + register]) for x in (mask, *values)
            )
            for items, vector in zip(lists, parts, strict=True):
                items[end] = k.compress(vector, own)
            end = end + how_many(own)
        return end
    bits = k.lane_bits(mask).astype(dtypes.int64)
    for lane in range(mask.lanes):
        for items, vector in zip(lists, values, strict=True):
            items[end] = vector[lane]
        end = end + (bits >> lane & 1)
    return end
