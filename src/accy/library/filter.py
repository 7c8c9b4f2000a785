"""The stable filter behind `compact` and boolean indexing.

A CPU counts the mask by chunks first, which tells each block where its elements go, and then compresses
whole vectors. A GPU's subgroups rank their elements by votes, and its blocks tell each other their counts,
all in one pass. Neither branches on the mask.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.library import lookback
from accy.library.family import Descriptor, Family, Problem, Query, Sink, Source, result_types
from accy.library.pieces import (
    CPU_BLOCK,
    append,
    call,
    int32,
    part,
    position_dtype,
    share,
    vectors,
    votes_before,
)
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# A CPU compresses this many elements into its first cache, from where they are written as whole vectors.
_BATCH = 2048
_GPU_THREADS = 128


@dataclass(frozen=True)
class Filter(Query):
    """From a matrix, a mask of its rows and a scalar to pad with: `size` kept rows, and how many pass."""

    dtype: DType
    rows: Extent
    width: Extent
    size: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return (
            Type(self.dtype, (self.rows, self.width)),
            Type(dtypes.bool_, (self.rows,)),
            Type(self.dtype, ()),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.size, self.width)), Type(dtypes.int64, ())


def _pose(node: Node, x: Node, mask: Node, fill: Node, **_: Any) -> Problem | None:
    query = Filter(x.dtype, x.shape[0], extents.size(x.shape[1:]), result_types(node)[0].shape[0])
    return None if fill.ndim else Problem(query, [x, mask, fill])


@dataclass(frozen=True)
class Chunks:
    chunk: int | None
    """The elements for a block, or None if one takes them all."""


def _schedules(query: Filter, target: Target) -> Iterator[Chunks]:
    if not target.gpu:
        if target.cores == 1 or extents.estimate(query.rows) <= 4 * CPU_BLOCK:
            yield Chunks(None)
        yield from (Chunks(CPU_BLOCK), Chunks(4 * CPU_BLOCK))
    elif target.subgroup == SUBGROUP and "peek" in target.features:
        yield from (Chunks(_GPU_THREADS * items) for items in (16, 24, 8))


def _expand(query: Filter, schedule: Chunks, target: Target, x: Node, mask: Node, fill: Node) -> list[Node]:
    """Rows of several elements are gathered, at the positions that pass the filter."""
    if query.width == 1:
        return _filtered(build.reshape(x, mask.shape), mask, fill, query.size, schedule, target)
    positions = build.convert(p.iota(shape=mask.shape, axis=0), position_dtype(query.rows))
    kept, count = _filtered(
        positions, mask, build.full((), -1, positions.dtype), query.size, schedule, target
    )
    rows = p.gather(x, kept, axes=(0,))
    return [build.where(build.broadcast(kept >= 0, rows.shape, [0]), rows, fill), count]


def _filtered(x: Node, mask: Node, fill: Node, size: Extent, schedule: Chunks, target: Target) -> list[Node]:
    (length,), chunk, operands = x.shape, schedule.chunk, [x, mask, fill]
    chunks = extents.maximum(extents.ceil_div(length, chunk), 1) if chunk else 1
    results = [Type(x.dtype, (size,)), Type(dtypes.int64, ())]
    if target.gpu:
        board = lookback.blank_boards(1, chunks, position_dtype(length))
        return call(
            _filter_by_votes, (chunk, size), [*results, board.type], board, *operands, buffers=2, updated=1
        )[:2]
    if chunk and chunks != 1:
        padded = build.pad_axis(build.convert(mask, position_dtype(length)), 0, 0, chunks * chunk)
        counts = build.reduce(build.reshape(padded, (chunks, chunk)), "add", [1])
        operands.append(p.cumulative(counts, combine="add", axis=0))
    return call(_filter_vectors, (chunk or length, size), results, *operands, buffers=1)


@k.inline
def _filter_vectors(
    plan: tuple[Extent, Extent],
    out: Sink,
    count: k.Buffer,
    x: Source,
    mask: Source,
    fill: Source,
    ends: Source | None = None,
) -> None:
    """`ends` has how many elements are kept up to the end of each chunk, if there are several."""
    (chunk, size), blocks = plan, ends.extents[0] if ends else 1
    block, lanes = k.blocks(blocks), k.target().lanes(max(4, x.dtype.itemsize))
    first, length = k.piece(block, chunk, x.extents[0])
    kept = k.shared(_BATCH + lanes, x.dtype)

    def both(start: Scalar, present: Scalar) -> tuple[list[Value], Value]:
        elements = k.vector_of(lambda lane: x[start + lane], x.dtype, lanes, present)
        return [elements], k.vector_of(lambda lane: mask[start + lane], mask.dtype, lanes, present)

    place = k.convert(ends[block - 1] if ends is not None and block > 0 else 0, dtypes.int64)
    for batch in range(0, length, _BATCH):
        end = k.convert(0, dtypes.int64)
        for start, present in vectors(min(_BATCH, length - batch), lanes):
            end = append([kept], end, *both(first + batch + start, present))
        at = k.lift(k.index(place))
        for i in k.vectorized(max(0, min(k.assume(end, 0, _BATCH), k.lift(size) - at)), lanes):
            out[at + i] = kept[i]
        place += end

    total, (start, stop) = k.lift(k.index(ends[blocks - 1] if ends else place)), share(block, blocks, size)
    for i in k.vectorized(max(0, stop - max(start, total)), lanes):
        out[max(start, total) + i] = fill[()]
    if block == 0:
        count[()] = total


@k.inline
def _filter_by_votes(
    plan: tuple[int, Extent],
    out: Sink,
    count: k.Buffer,
    boards: k.Buffer,
    x: Source,
    mask: Source,
    fill: Source,
) -> None:
    (chunk, size), (rows,), t = plan, x.extents, k.threads(_GPU_THREADS)
    blocks, dtype = extents.maximum(extents.ceil_div(rows, chunk), 1), position_dtype(rows)
    block, items = k.blocks(blocks), chunk // _GPU_THREADS
    (first, length), group = k.piece(block, chunk, rows), t // SUBGROUP

    # Each subgroup packs what it keeps into its own part of shared memory.
    packed, kept = k.shared((_GPU_THREADS // SUBGROUP, items * SUBGROUP), x.dtype), int32(0)
    if length > 0:
        own = [(group * items + item) * SUBGROUP + k.lane() for item in k.unrolled(items)]
        within = [first + min(i, length - 1) for i in own]
        for i, (value, passes) in zip(own, [(x[at], mask[at]) for at in within], strict=True):
            votes = k.ballot(passes & (i < length))
            if passes & (i < length):
                packed[group, kept + votes_before(votes)] = value
            kept += k.count_ones(votes).astype(dtypes.int32)
    before, whole = k.block_scan(k.where(k.lane() == SUBGROUP - 1, kept, 0))
    earlier = k.shared(1, dtype)
    if group == 0:
        earlier[0] = lookback.total_before(part(boards, 0), block, blocks, whole.astype(dtype), "add")
    k.barrier()
    start = k.assume(earlier[0] + before, 0, k.lift(rows))
    for i in range(k.lane(), min(k.assume(kept, 0, items * SUBGROUP), k.lift(size) - start), SUBGROUP):
        out[start + i] = packed[group, i]

    # No block knows the total, but each element that fails makes one place to pad, counting down from `rows`.
    stop = k.lift(rows) - first + k.assume(earlier[0], 0, k.lift(rows))
    spare_start, spare_stop = share(block, blocks, extents.maximum(size - rows, 0))
    failed = (stop - length + k.assume(whole, 0, chunk), min(stop, k.lift(size)))
    for low, high in (failed, (k.lift(rows) + spare_start, k.lift(rows) + spare_stop)):
        for i in range(low + t, high, _GPU_THREADS):
            out[i] = fill[()]
    if (block == k.lift(blocks) - 1) & (t == 0):
        count[()] = earlier[0] + whole


_EXAMPLE = Filter(dtypes.float32, 2**22, 1, 2**22)
_COUNTED = Descriptor("counted_filter", 1, dtypes.ALL, _schedules, _expand, example=_EXAMPLE)
FAMILY = Family("filter", Filter, {"compact": _pose}, [_COUNTED])
