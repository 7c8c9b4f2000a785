"""Distinct values, and membership. A result whose length depends on the data can only be had eagerly."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from accy.array.context import is_tracing
from accy.array.core import Array, form_of, node_of, wrap
from accy.array.functions import elementwise, manipulation, reductions, segments
from accy.array.functions.creation import positions
from accy.array.functions.selection import argsort, compact, length_from, searchsorted, sort
from accy.array.lengths import Size
from accy.array.operation import operation
from accy.array.promotion import converted
from accy.base import dtypes
from accy.base.extents import estimate
from accy.tensor import primitives as p

# Fewer integers are sorted in less time than it takes to ask for their range.
_WORTH_TALLYING = 1 << 14


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _runs(ordered: Array) -> tuple[Array, Array, Array]:
    """A sorted vector, where a new value starts in it, and how often. Call it while tracing."""
    starts = (ordered != manipulation.roll(ordered, 1)) | (positions(ordered.shape, 0) == 0)
    return ordered, starts, reductions.count_nonzero(starts)


def _firsts(starts: Array, count: Size) -> Array:
    return compact(manipulation.count_to(starts.size), starts, size=count)[0]


@operation
def _ordered_runs(x: Array) -> tuple[Array, ...]:
    """The order of the elements, and the runs of the elements in that order."""
    flat = manipulation.ravel(x)
    order = argsort(flat)
    ordered = manipulation.along(flat, 0, order)
    return order, *_runs(ordered)


@operation
def _describe_runs(order: Array, ordered: Array, starts: Array, count: Size) -> tuple[Array, ...]:
    runs = node_of(reductions.cumulative_sum(starts) - 1)
    inverse = wrap(p.scatter(runs, runs, node_of(order), axes=(0,), combine=None, unique=True))
    values, counts = _count_runs(ordered, starts, count)
    return values, manipulation.along(order, 0, _firsts(starts, count)), inverse, counts


@operation
def _sorted_runs(x: Array) -> tuple[Array, Array, Array]:
    return _runs(sort(manipulation.ravel(x)))


@operation
def _first_of_runs(ordered: Array, starts: Array, count: Size) -> Array:
    return compact(ordered, starts, size=count)[0]


@operation
def _count_runs(ordered: Array, starts: Array, count: Size) -> tuple[Array, Array]:
    firsts = _firsts(starts, count)
    return manipulation.along(ordered, 0, firsts), reductions.diff(firsts, append=starts.size)


@operation
def _extremes(x: Array) -> Array:
    return manipulation.stack([reductions.min(x), reductions.max(x)])


@operation
def _tally(x: Array, extremes: Array, length: Size) -> tuple[Array, Array]:
    """The `length` integers from the least of `x` on, and how often each occurs."""
    least = converted(extremes[0], dtypes.int64)
    counts = segments.bincount(converted(manipulation.ravel(x), dtypes.int64) - least, length=length)
    return converted(manipulation.count_to(length) + least, x.dtype), counts


def _tallied(x: Any) -> UniqueCounts | None:
    """Many integers from a narrow range are counted, which is quicker than sorting them."""
    form = x._form if isinstance(x, Array) else form_of(x)
    if (
        form.dtype not in dtypes.INTEGERS
        or is_tracing()
        or (size := estimate(math.prod(form.shape))) < _WORTH_TALLYING
    ):
        return None
    extremes = _extremes(x)
    least, greatest = extremes.tolist()
    if 4 * (greatest - least) > size:
        return None
    values, counts = _tally(x, extremes, greatest - least + 1)
    present = counts > 0
    return UniqueCounts(values[present], counts[present])


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values in order, where each first occurs, which of them each element is, and their counts.

    Every NaN is distinct.
    """
    *runs, count = _ordered_runs(x)
    values, indices, inverse, counts = _describe_runs(*runs, length_from(count, x, "unique"))
    return UniqueAll(values, indices, manipulation.reshape(inverse, form_of(x).shape), counts)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    if tallied := _tallied(x):
        return tallied
    ordered, starts, count = _sorted_runs(x)
    return UniqueCounts(*_count_runs(ordered, starts, length_from(count, x, "unique")))


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Array:
    """The distinct values in order."""
    if tallied := _tallied(x):
        return tallied.values
    ordered, starts, count = _sorted_runs(x)
    return _first_of_runs(ordered, starts, length_from(count, x, "unique"))


def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """NumPy's way to ask for some of `unique_all`."""
    if not (return_index or return_inverse):
        return tuple(unique_counts(x)) if return_counts else unique_values(x)
    wanted = (True, return_index, return_inverse, return_counts)
    return tuple(part for part, keep in zip(unique_all(x), wanted, strict=True) if keep)


@operation
def isin(x: Array, candidates: Array, /) -> Array:
    """Whether each element of `x` is among the `candidates`."""
    table = sort(candidates, None)
    return (searchsorted(table, x, "right") > searchsorted(table, x)) & ~elementwise.isnan(x)
