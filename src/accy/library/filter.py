"""The stable filter behind `compact` and boolean indexing.

The mask is counted by chunks first, which tells each block where its elements go. A CPU then compresses whole
vectors, and a GPU's subgroups rank their elements by votes, so neither branches on the mask.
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
from accy.library.family import Descriptor, Family, Problem, Query, Sink, Source, result_types
from accy.library.pieces import CPU_BLOCK, append, call, position_dtype, span, vector_of, vectors
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# A CPU compresses this many elements into its first cache, from where they are written as whole vectors.
_BATCH = 2048
_GPU_THREADS = 256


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
    elif target.subgroup == SUBGROUP:
        yield from (Chunks(_GPU_THREADS * items) for items in (16, 8, 4))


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
    if chunk and not extents.at_most(length, chunk):
        chunks = extents.maximum(extents.ceil_div(length, chunk), 1)
        padded = build.pad_axis(build.convert(mask, position_dtype(length)), 0, 0, chunks * chunk)
        counts = build.reduce(build.reshape(padded, (chunks, chunk)), "add", [1])
        operands.append(p.cumulative(counts, combine="add", axis=0))
    results = [Type(x.dtype, (size,)), Type(dtypes.int64, ())]
    kernel = _filter_by_votes if target.gpu else _filter_vectors
    return call(kernel, (chunk or length, size), results, *operands, buffers=1)


@k.inline
def _place(ends: Source | None) -> tuple[Scalar, Scalar]:
    """This block's number, and how many elements the blocks before it keep."""
    if ends is None:
        return k.blocks(1), 0
    block = k.blocks(*ends.extents)
    return block, ends[block - 1] if block > 0 else k.convert(0, ends.dtype)


def _padding(block: Scalar, ends: Source | None, kept: Scalar, size: Extent) -> tuple[Scalar, Scalar, Scalar]:
    """How many elements are kept in all, and this block's share of the places after them."""
    if ends is None:
        return kept, k.lift(k.index(kept)), k.lift(size)
    (blocks,) = ends.extents
    total, each = k.lift(k.index(ends[blocks - 1])), k.lift(extents.ceil_div(size, blocks))
    return total, k.maximum(total, block * each), k.minimum((block + 1) * each, k.lift(size))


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
    (chunk, size), (block, place) = plan, _place(ends)
    (first, length), lanes = span(block, chunk, x.extents[0]), k.target().lanes(max(4, x.dtype.itemsize))
    kept, no = k.shared(_BATCH + lanes, x.dtype), k.convert(False, dtypes.bool_)

    def both(start: Scalar, present: Scalar) -> tuple[list[Value], Value]:
        elements = vector_of(lambda lane: x[start + lane], lanes, present, k.convert(0, x.dtype))
        return [elements], vector_of(lambda lane: mask[start + lane], lanes, present, no)

    for batch in range(0, length, _BATCH):
        end = 0
        for start, present in vectors(min(_BATCH, length - batch), lanes):
            end = append([kept], end, *both(first + batch + start, present))
        at = k.lift(k.index(place))
        for i in k.vectorized(max(0, min(k.assume(end, 0, _BATCH), k.lift(size) - at)), lanes):
            out[at + i] = kept[i]
        place += end
    total, start, stop = _padding(block, ends, place, size)
    for i in k.vectorized(max(0, stop - start), lanes):
        out[start + i] = fill[()]
    if block == 0:
        count[()] = total


@k.inline
def _filter_by_votes(
    plan: tuple[int, Extent],
    out: Sink,
    count: k.Buffer,
    x: Source,
    mask: Source,
    fill: Source,
    ends: Source | None = None,
) -> None:
    (chunk, size), (block, place), t = plan, _place(ends), k.threads(_GPU_THREADS)
    (first, length), items = span(block, chunk, x.extents[0]), chunk // _GPU_THREADS
    own = [(t // SUBGROUP * items + item) * SUBGROUP + k.lane() for item in k.unrolled(items)]
    kept = k.convert(0, dtypes.int32)
    if length > 0:
        within = [first + min(i, length - 1) for i in own]
        wanted, values = (
            [mask[at] & (i < length) for i, at in zip(own, within, strict=True)],
            [x[at] for at in within],
        )
        ranks, lower = [], (1 << k.convert(k.lane(), dtypes.uint32)) - 1
        for votes in map(k.ballot, wanted):
            ranks.append(kept + k.count_ones(votes & lower).astype(dtypes.int32))
            kept += k.count_ones(votes).astype(dtypes.int32)
        before, kept = k.block_scan(k.where(k.lane() == SUBGROUP - 1, kept, 0))
        for is_wanted, rank, value in zip(wanted, ranks, values, strict=True):
            at = place + before + rank
            if is_wanted & (at < k.lift(size)):
                out[at] = value
    total, start, stop = _padding(block, ends, kept, size)
    for i in range(start + t, stop, _GPU_THREADS):
        out[i] = fill[()]
    if (block == 0) & (t == 0):
        count[()] = total


_EXAMPLE = Filter(dtypes.float32, 2**22, 1, 2**22)
_COUNTED = Descriptor("counted_filter", 1, dtypes.ALL, _schedules, _expand, example=_EXAMPLE)
FAMILY = Family("filter", Filter, {"compact": _pose}, [_COUNTED])
