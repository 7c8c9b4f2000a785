"""Distinct values, and membership. A result whose length depends on the data can only be had eagerly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from accy.array.context import is_tracing
from accy.array.core import Array, form_of, node_of, wrap
from accy.array.functions import manipulation, reductions, segments
from accy.array.functions.creation import positions
from accy.array.functions.selection import argsort, compact, length_from, searchsorted, sort
from accy.array.lengths import Size
from accy.array.operation import operation
from accy.array.promotion import converted
from accy.base import dtypes
from accy.base.extents import at_most, estimate
from accy.tensor import primitives as p

# Fewer integers are sorted in less time than it takes to ask for their range.
_WORTH_TALLYING = 1 << 14

# Comparing with each of so many is quicker than the gathers of a search.
_FEW_CANDIDATES = 127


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


def _firsts(starts: Array, count: Size) -> Array:
    return compact(manipulation.count_to(starts.size), starts, size=count)[0]


def _chosen(found: UniqueAll, parts: Sequence[str]) -> tuple[Array, ...]:
    """The others are then never computed."""
    return tuple(getattr(found, part) for part in parts)


@operation
def _runs(x: Array, with_order: bool) -> tuple[Array | None, Array, Array, Array]:
    """The order if asked for, the elements in order, where a new value starts, and how often one does."""
    flat = manipulation.ravel(x)
    order = argsort(flat) if with_order else None
    ordered = sort(flat) if order is None else manipulation.along(flat, 0, order)
    starts = (ordered != manipulation.roll(ordered, 1)) | (positions(ordered.shape, 0) == 0)
    return order, ordered, starts, reductions.count_nonzero(starts)


@operation
def _describe_runs(
    x: Array, order: Array | None, ordered: Array, starts: Array, count: Size, parts: Sequence[str]
) -> tuple[Array, ...]:
    order = manipulation.count_to(x.size) if order is None else order
    firsts, runs = _firsts(starts, count), node_of(reductions.cumulative_sum(starts) - 1)
    found = UniqueAll(
        compact(ordered, starts, size=count)[0]
        if len(parts) == 1
        else manipulation.along(ordered, 0, firsts),
        manipulation.along(order, 0, firsts),
        wrap(p.scatter(runs, runs, node_of(order), axes=(0,), combine=None, unique=True)).reshape(x.shape),
        reductions.diff(firsts, append=starts.size),
    )
    return _chosen(found, parts)


@operation
def _extremes(x: Array) -> Array:
    return manipulation.stack([reductions.min(x), reductions.max(x)])


@operation
def _tally(x: Array, extremes: Array, length: Size) -> tuple[Array, Array]:
    """How often each of the `length` integers from the least of `x` on occurs, and how many of them do."""
    counts = segments.bincount(manipulation.ravel(_above_least(x, extremes)), length=length)
    return counts, reductions.count_nonzero(counts)


def _above_least(x: Array, extremes: Array) -> Array:
    return converted(x, dtypes.int64) - converted(extremes[0], dtypes.int64)


@operation
def _describe_tally(
    x: Array, extremes: Array, counts: Array, count: Size, parts: Sequence[str]
) -> tuple[Array, ...]:
    places, present = _above_least(x, extremes), _firsts(counts > 0, count)
    order = manipulation.count_to(x.size)
    found = UniqueAll(
        converted(present + converted(extremes[0], dtypes.int64), x.dtype),
        segments.segment_min(order, manipulation.ravel(places), num_segments=counts.size)[present],
        (reductions.cumulative_sum(counts > 0) - 1)[places],
        counts[present],
    )
    return _chosen(found, parts)


def _unique(x: Any, *parts: str) -> tuple[Array, ...]:
    """These fields of `UniqueAll`. Many integers from a narrow range are counted, and all else is sorted."""
    form = x._form if isinstance(x, Array) else form_of(x)
    size = estimate(math.prod(form.shape))
    if form.dtype in dtypes.INTEGERS and size >= _WORTH_TALLYING and not is_tracing():
        extremes = _extremes(x)
        least, greatest = extremes.tolist()
        if 4 * (greatest - least) <= size:
            counts, count = _tally(x, extremes, greatest - least + 1)
            return _describe_tally(x, extremes, counts, int(count), parts)
    *runs, count = _runs(x, "indices" in parts or "inverse_indices" in parts)
    return _describe_runs(x, *runs, length_from(count, x, "unique"), parts)


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values in order, where each first occurs, which of them each element is, and their counts.

    Every NaN is distinct.
    """
    return UniqueAll(*_unique(x, *UniqueAll._fields))


def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    return UniqueCounts(*_unique(x, *UniqueCounts._fields))


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    return UniqueInverse(*_unique(x, *UniqueInverse._fields))


def unique_values(x: Any, /) -> Array:
    """The distinct values in order."""
    return _unique(x, "values")[0]


def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """NumPy's way to ask for some of `unique_all`."""
    wanted = (True, return_index, return_inverse, return_counts)
    found = _unique(x, *itertools.compress(UniqueAll._fields, wanted))
    return found if len(found) > 1 else found[0]


@operation
def isin(x: Array, candidates: Array, /) -> Array:
    """Whether each element of `x` is among the `candidates`."""
    candidates = manipulation.ravel(candidates)
    if at_most(candidates._form.shape[0], _FEW_CANDIDATES):
        return reductions.any(candidates[(..., *[None] * x.ndim)] == x, 0)
    table = sort(candidates)
    return (wrap(p.gather(node_of(table), node_of(searchsorted(table, x)), axes=(0,))) == x) & (
        table.size > 0
    )
