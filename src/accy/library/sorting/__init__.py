"""Stable sorts along any axis, and the first few elements of one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Descriptor, Family, Problem, Query, result_types
from accy.library.pieces import position_dtype
from accy.library.sorting import keys, merging
from accy.library.sorting.merging import Merging, merge_sort
from accy.library.sorting.radix import Radix, radix_sort
from accy.library.sorting.ties import with_ties_restored
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# Below this length, a GPU's few merges take less time than the many launches of a radix sort.
_RADIX_LENGTH = 1 << 15


@dataclass(frozen=True)
class Sort(Query):
    """The positions that sort each row stably, or its `values`. NaN is the greatest, and the zeros tie."""

    dtype: DType
    rows: Extent
    length: Extent
    descending: bool = False
    values: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return self.operands if self.values else (Type(dtypes.int64, (self.rows, self.length)),)


@dataclass(frozen=True)
class TopK(Query):
    """The first `count` values of each row as Sort would order it, and their positions."""

    dtype: DType
    rows: Extent
    length: Extent
    count: Extent
    largest: bool = True

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.rows, self.count)), Type(dtypes.int64, (self.rows, self.count))

    @property
    def is_valid(self) -> bool:
        return not extents.at_most(self.length + 1, self.count)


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
    values = node.op != "argsort"
    return _by_rows(x, axis + len(batched), lambda rows, n: Sort(x.dtype, rows, n, descending, values))


def _pose_top_k(
    node: Node, x: Node, *, axis: int, largest: bool, batched: Sequence[Any] = (), **_: Any
) -> Problem:
    count = result_types(node)[0].shape[axis + len(batched)]
    return _by_rows(x, axis + len(batched), lambda rows, n: TopK(x.dtype, rows, n, count, largest))


def _taken(x: Node, positions: Node) -> Node:
    return p.gather(x, p.iota(shape=positions.shape, axis=0), positions, axes=(0, 1))


# Merging


def _is_packed(query: Sort) -> bool:
    """Whether a key and its position fit one word."""
    return query.dtype.itemsize <= 4 and extents.at_most(query.length, 2**32)


def _merge_schedules(query: Sort, target: Target) -> Iterator[Merging]:
    if not query.values:
        yield from merging.schedules(query.rows, query.length, 8, 1 if _is_packed(query) else 2, target)
    elif not (target.gpu and query.dtype in dtypes.FLOATS):  # There, positions keep the zeros in order.
        yield from merging.schedules(query.rows, query.length, max(4, query.dtype.itemsize), 1, target)


def _by_merging(query: Sort, schedule: Merging, target: Target, x: Node) -> list[Node]:
    found = keys.encoded(x, query.descending, exact=query.values)
    if query.values:
        ordered = keys.decoded(merge_sort([found], schedule, target), x.dtype, query.descending)
        return [with_ties_restored(ordered, x, query.descending) if x.dtype in dtypes.FLOATS else ordered]
    found, positions = build.convert(found, dtypes.int64), p.iota(shape=x.shape, axis=1)
    if _is_packed(query):
        return [merge_sort([found << 32 | positions], schedule, target) & 2**32 - 1]
    return [merge_sort([found, positions], schedule, target)]


# Radix


def _radix_schedules(query: Sort, target: Target) -> Iterator[Radix]:
    if target.subgroup == SUBGROUP and extents.estimate(query.length) >= _RADIX_LENGTH:
        if extents.estimate(query.rows * query.length) >= 2**15 * target.cores:
            yield Radix(256, 20 if query.dtype.itemsize <= 4 else 12)
        yield from (Radix(256, 8), Radix(256, 16))


def _by_radix(query: Sort, schedule: Radix, target: Target, x: Node) -> list[Node]:
    return [radix_sort(x, query.descending, schedule, query.values)]


# The first few


@dataclass(frozen=True)
class Grouping:
    sizes: tuple[int, ...]
    """How many neighbours make a group, in each round."""


# A row this short is simply sorted. A shorter group is slow to reduce.
_SORTED_WHOLE, _LEAST_GROUP = 64, 8

# From this product of length and count, the short problems are worth a round of their own.
_TWO_ROUNDS = 1 << 21


def _groupings(query: TopK, target: Target) -> Iterator[Grouping]:
    ratio = extents.estimate(query.length) // max(1, extents.estimate(query.count))
    if extents.estimate(query.length) > _SORTED_WHOLE and ratio >= 2 * _LEAST_GROUP:
        rounds = 1 if extents.estimate(query.length) * extents.estimate(query.count) < _TWO_ROUNDS else 2
        # This gives the short problems about one length.
        size = max(_LEAST_GROUP, power_of_two(round(ratio ** (1 / (rounds + 1)) / 2**0.5)))
        for factor in (size, 2 * size, size // 2):
            yield Grouping(tuple(factor**n for n in range(rounds, 0, -1)))


def _by_groups(query: TopK, schedule: Grouping, target: Target, x: Node) -> list[Node]:
    positions = _first(x, query.count, query.largest, schedule.sizes, target)
    return [_taken(x, positions), positions]


def _first(x: Node, count: Extent, largest: bool, sizes: Sequence[int], target: Target) -> Node:
    """The positions of the first `count` elements of each sorted row.

    They all lie in the `count` groups whose own best elements come first. So one pass at the speed of a
    reduction leaves two short problems, whatever the data: to find those groups, and then to search them.
    """
    if not sizes:
        return build.slice_axis(p.argsort(x, axis=1, descending=largest), 1, 0, count)
    (rows, length), (size, *finer) = x.shape, sizes
    groups, found = extents.ceil_div(length, size), keys.encoded(x, largest)
    worst, kept = dtypes.limits(found.dtype)[1], extents.minimum(count, groups)
    grouped = build.reshape(build.pad_axis(found, 1, 0, groups * size, worst), (rows, groups, size))
    best = _first(build.reduce(grouped, "minimum", [2]), kept, False, (), target)
    best = build.convert(best, position_dtype(length))
    best = merge_sort([best], next(merging.schedules(rows, kept, best.dtype.itemsize, 1, target)), target)
    starts, shape = build.convert(best, dtypes.int64) * size, (rows, kept, size)
    places = build.broadcast(starts, shape, (0, 1)) + p.iota(shape=shape, axis=2)
    candidates = build.where(places < length, keys.encoded(_taken(x, places), largest), worst)
    within = _first(build.reshape(candidates, (rows, kept * size)), count, False, finer, target)
    return _taken(starts, within // size) + within % size


_LONG_ROW = Sort(dtypes.float32, 1, 2**22)
SORT = Family(
    "sort",
    Sort,
    {"argsort": _pose_sort, "sort": _pose_sort},
    [
        Descriptor("radix_sort", 1, dtypes.ALL, _radix_schedules, _by_radix, ["gpu"], _LONG_ROW),
        Descriptor("merge_sort", 2, dtypes.ALL, _merge_schedules, _by_merging, example=_LONG_ROW),
    ],
)
_GROUPED = Descriptor(
    "grouped_top_k", 1, dtypes.ALL, _groupings, _by_groups, example=TopK(dtypes.float32, 64, 2**16, 8)
)
TOP_K = Family("top-k", TopK, {"top_k": _pose_top_k}, [_GROUPED])
