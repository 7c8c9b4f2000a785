"""Stable sorts along any axis, and the first few elements of one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Descriptor, Family, Problem, Query, result_types
from accy.library.pieces import position_dtype, signed
from accy.library.sorting import insertion, keys, merging, radix
from accy.library.sorting.first import TopK, by_groups, groupings
from accy.library.sorting.insertion import Insertion, insertion_sort
from accy.library.sorting.merging import Merging, merge_sort
from accy.library.sorting.radix import Radix, radix_sort
from accy.library.sorting.ties import with_ties_restored
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# Up to this length, a GPU's network takes less time than a radix sort, if its entries are no wider than keys.
_RADIX_LENGTH = 1536
# By the words that move, the most elements for a thread and the blocks whose registers then fit together.
_RADIX_ITEMS = {1: (24, 3), 2: (28, 2), 3: (20, 2)}
# With fewer elements than this for each multiprocessor, tiles are small so that there are enough.
_RADIX_LARGE, _RADIX_FEW_ITEMS = 1 << 14, 8
# Before AVX-512, doubles have a minimum and int64 has none. A key and so many bits more make a normal double.
_DOUBLE_BITS = 30
# By their width, from how many elements on counting them beats merging them.
_COUNTED_LENGTH = {1: 1 << 12, 2: 1 << 17}


@dataclass(frozen=True)
class Sort(Query):
    """The positions that sort each row stably, or its `values`. NaN is the greatest, and the zeros tie."""

    dtype: DType
    rows: Extent
    length: Extent
    descending: bool = False
    values: bool = False
    beside: Extent = field(default=1, kw_only=True, repr=False, compare=False)
    """So many consecutive rows are likely to be interleaved in memory."""

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return self.operands if self.values else (Type(dtypes.int64, (self.rows, self.length)),)


def _by_rows(x: Node, axis: int, query: Callable[[Extent, Extent], Query]) -> Problem:
    moved = build.move_axis(x, axis, x.ndim - 1)

    def finish(*results: Node) -> list[Node]:
        return [
            build.move_axis(build.reshape(y, (*moved.shape[:-1], y.shape[1])), x.ndim - 1, axis)
            for y in results
        ]

    return Problem(query(extents.size(moved.shape[:-1]), x.shape[axis]), [moved], finish)


def _pose_sort(
    node: Node, x: Node, *, axis: int, descending: bool, batched: Sequence[Any] = (), **_: Any
) -> Problem:
    values, axis = node.op != "argsort", axis + len(batched)
    beside = x.shape[-1] if axis < x.ndim - 1 else 1
    return _by_rows(x, axis, lambda rows, n: Sort(x.dtype, rows, n, descending, values, beside=beside))


def _pose_top_k(
    node: Node, x: Node, *, axis: int, largest: bool, batched: Sequence[Any] = (), **_: Any
) -> Problem:
    count = result_types(node)[0].shape[axis + len(batched)]
    return _by_rows(x, axis + len(batched), lambda rows, n: TopK(x.dtype, rows, n, count, largest))


# Merging


def _entry(query: Sort, target: Target) -> tuple[int, int]:
    """The bytes in a word of what is merged, and how many words that has."""
    if query.values and not (target.gpu and query.dtype in dtypes.FLOATS):
        return max(2 if "mask_registers" in target.features else 4, query.dtype.itemsize), 1
    if not target.gpu and _is_packed(query, 4):
        return 4, 1
    return 8, 1 if _is_packed(query, 8) else 2


def _is_packed(query: Sort, word: int) -> bool:
    """Whether a key and its position fit one word of so many bytes."""
    spare = word - query.dtype.itemsize
    return spare > 0 and extents.at_most(query.length, 256 ** min(spare, 4))


def _merge_schedules(query: Sort, target: Target) -> Iterator[Merging]:
    """A GPU sorts floats by way of their positions, which keep the zeros in order."""
    if not (query.values and target.gpu and query.dtype in dtypes.FLOATS):
        yield from merging.schedules(query.rows, query.length, *_entry(query, target), target)


def _by_merging(query: Sort, schedule: Merging, target: Target, x: Node) -> list[Node]:
    word, words = _entry(query, target)
    found = build.convert(keys.encoded(x, query.descending, exact=query.values), np.dtype(f"i{word}"))
    if query.values:
        return [_restored(merge_sort([found], schedule, target), x, query.descending)]
    positions = build.convert(p.iota(shape=x.shape, axis=1), found.dtype)
    if words == 2:
        return [merge_sort([found, positions], schedule, target)]
    bits = min(8 * (word - x.dtype.itemsize), 32)
    has_extremes = target.gpu or word < 8 or "mask_registers" in target.features
    if has_extremes or not extents.at_most(query.length, 2**_DOUBLE_BITS):
        ordered = merge_sort([found << bits | positions], schedule, target)
    else:
        bits = _DOUBLE_BITS
        doubles = keys.recast((found << bits | positions) + 2**62, dtypes.float64)
        ordered = keys.recast(merge_sort([doubles], schedule, target), dtypes.int64)
    return [build.convert(ordered & 2**bits - 1, dtypes.int64)]


def _restored(ordered: Node, x: Node, descending: bool) -> Node:
    """The sorted elements of `x`, from their exact keys in order."""
    ordered = keys.decoded(ordered, x.dtype, descending)
    return with_ties_restored(ordered, x, descending) if x.dtype in dtypes.FLOATS else ordered


# Insertion


def _short_schedules(query: Sort, target: Target) -> Iterator[Insertion]:
    yield from insertion.schedules(
        query.rows, query.length, query.beside, max(4, query.dtype.itemsize), target
    )


def _by_insertion(query: Sort, schedule: Insertion, target: Target, x: Node) -> list[Node]:
    """Floats move beside their keys, which do not tell the zeros apart, nor the NaNs."""
    found = keys.encoded(x, query.descending)
    if query.values and x.dtype not in dtypes.FLOATS:
        return [keys.decoded(insertion_sort([found], query.beside, schedule), x.dtype, query.descending)]
    moved = keys.recast(x, signed(x.dtype)) if query.values else p.iota(shape=x.shape, axis=1)
    moved = insertion_sort([found, build.convert(moved, found.dtype)], query.beside, schedule)
    if query.values:
        return [keys.recast(build.convert(moved, signed(x.dtype)), x.dtype)]
    return [build.convert(moved, dtypes.int64)]


# Radix


def _radix_schedules(query: Sort, target: Target) -> Iterator[Radix]:
    length, longest = extents.estimate(query.length), extents.bounds(query.length)[1]
    shortest = _RADIX_LENGTH * query.dtype.itemsize // math.prod(_entry(query, target))
    # A tile takes as long however little is in it, so a length that may vary has to be well past that.
    if "peek" not in target.features or length <= shortest * (1 if length == longest else 4):
        return
    words = max(1, query.dtype.itemsize // 4) + (not query.values)
    most, resident = _RADIX_ITEMS[words]
    large = extents.estimate(query.rows) * length >= _RADIX_LARGE * target.cores
    if longest <= radix.THREADS * most:
        yield Radix(-(-longest // radix.THREADS), resident)
    for items in (most, _RADIX_FEW_ITEMS) if large else (_RADIX_FEW_ITEMS, most):
        tiles = -(-length // (radix.THREADS * items))
        yield Radix(-(-length // (radix.THREADS * tiles)), resident)


def _by_radix(query: Sort, schedule: Radix, target: Target, x: Node) -> list[Node]:
    return [radix_sort(x, query.descending, schedule, query.values)]


# Counting


@dataclass(frozen=True)
class Counting:
    """There is nothing to choose."""


def _counting_schedules(query: Sort, target: Target) -> Iterator[Counting]:
    if query.values and extents.estimate(query.length) >= _COUNTED_LENGTH[query.dtype.itemsize]:
        yield Counting()


def _by_counting(query: Sort, schedule: Counting, target: Target, x: Node) -> list[Node]:
    """The key at a place is the least key, and one more for each whose run has ended by there."""
    rows, dtype, kinds = query.rows, position_dtype(query.length), 256**x.dtype.itemsize
    least = dtypes.limits(signed(x.dtype))[0]

    def tally(index: Node, length: Extent, dtype: DType) -> Node:
        ones, row = build.full(index.shape, 1, dtype), p.iota(shape=index.shape, axis=0)
        return p.scatter(
            build.full((rows, length), 0, dtype), ones, row, index, axes=(0, 1), combine="add", unique=False
        )

    counts = tally(keys.encoded(x, query.descending, exact=True) - least, kinds, dtype)
    steps = tally(p.cumulative(counts, combine="add", axis=1), query.length, signed(x.dtype))
    return [_restored(p.cumulative(steps, combine="add", axis=1) + least, x, query.descending)]


_LONG_ROW = Sort(dtypes.float32, 1, 2**22)
_MANY_BYTES = Sort(dtypes.uint8, 1, 2**22, values=True)
_SHORT_ROWS = Sort(dtypes.float32, 2**18, 9)
_NARROW = frozenset(dtype for dtype in dtypes.ALL if dtype.itemsize <= 2)
SORT = Family(
    "sort",
    Sort,
    {"argsort": _pose_sort, "sort": _pose_sort},
    [
        Descriptor("radix_sort", 2, dtypes.ALL, _radix_schedules, _by_radix, ["gpu"], _LONG_ROW),
        Descriptor("counting_sort", 1, _NARROW, _counting_schedules, _by_counting, ["cpu"], _MANY_BYTES),
        Descriptor("insertion_sort", 1, dtypes.ALL, _short_schedules, _by_insertion, ["cpu"], _SHORT_ROWS),
        Descriptor("merge_sort", 2, dtypes.ALL, _merge_schedules, _by_merging, example=_LONG_ROW),
    ],
)
_GROUPED = Descriptor(
    "grouped_top_k", 2, dtypes.ALL, groupings, by_groups, example=TopK(dtypes.float32, 64, 2**16, 8)
)
TOP_K = Family("top-k", TopK, {"top_k": _pose_top_k}, [_GROUPED])
