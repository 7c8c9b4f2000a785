"""Finds the points within a radius of each, by sorting them into the buckets of a hashed grid.

Cells are as wide as the radius, and there are about as many buckets as points however far apart those lie.
The hash is linear, and steps by one along the first axis. So the cells around any point are a few runs of
three buckets, at fixed steps from its own. Cells that share a bucket only add candidates, which are too far.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np

import accy
from accy import Array
from accy.array import lengths
from accy.array.core import node_of, wrap
from accy.array.defining import checked, materialized
from accy.array.functions.manipulation import along
from accy.array.lengths import Size
from accy.array.operation import operation
from accy.array.promotion import converted, inexact
from accy.array.tracing import composite
from accy.base import dtypes, extents
from accy.base.errors import ShapeError
from accy.spatial.grids import per_axis, require_points, wrapped
from accy.tensor import primitives as p

_MOST_POINTS, _MOST_BUCKETS = 2**30, 2**28

_MARGIN = 1 + 2**-10
"""Cells are this much wider than the radius, so that rounding never puts neighbours two cells apart."""
_FARTHEST = 2.0**40
"""Points further out than so many cells share the last, as the margin would not cover their rounding."""

_TURNS = {1: (), 2: (0.6180339887,), 3: (0.7548776662, 0.5698402910)}
"""The steps of the other axes, as parts of the circle of buckets. These multiples fill it most evenly."""


@operation
def neighbor_count(points: Array, radius: Array, *, box: Array | None = None) -> Array:
    """For each of `points`, of shape (n, d), how many others are at most `radius` away.

    `box` is one side or d sides, over which space repeats. A point counts once, by its nearest image.
    """
    return _search("neighbor_count", points, radius, box, None)[:, 0]


@operation
def neighbors(
    points: Array, radius: Array, max_count: int, *, box: Array | None = None
) -> tuple[Array, Array]:
    """`(indices, counts)`: a row for each point with its neighbours, ascending, and then its own index.

    More than `max_count` neighbours raise. The rest is as in `neighbor_count`.
    """
    message = f"a point has more than max_count={max_count} neighbours"
    if (max_count := operator.index(max_count)) < 0:
        raise ShapeError(f"neighbors needs a max_count of at least 0, but got {max_count}")
    if max_count == 0:
        counts = neighbor_count(points, radius, box=box)
        return accy.zeros((counts.size, 0), counts.dtype), checked(counts, counts == 0, message)
    found = _search("neighbors", points, radius, box, max_count)
    found = checked(found, found >= 0, message)
    own = accy.arange(found.shape[0], dtype=found.dtype)[:, None]
    return found, (found != own).sum(-1, dtype=found.dtype)


def _bucket_count(points: Size) -> int:
    """The least power of two that is half the points or more. Any would be right."""
    if not lengths.is_known(points):
        points = extents.estimate(lengths.extent_of(points))
    return next((1 << bits for bits in range(4, 28) if points <= 2 << bits), _MOST_BUCKETS)


def _search(name: str, points: Array, radius: Array, box: Array | None, listed: int | None) -> Array:
    count, rank = require_points(name, points, batched=False)
    if radius.ndim or (lengths.is_known(count) and count > _MOST_POINTS):
        raise ShapeError(
            f"{name} takes one radius and up to 2**30 points, but got {radius._form} and {points._form}"
        )
    if lengths.is_known(count) and count == 0:
        return accy.zeros((0, listed or 1), dtypes.int32)
    dtype = dtypes.widened(inexact(points.dtype)) if points.dtype in dtypes.FLOATS else dtypes.float64
    points, radius = (accy.stop_gradient(converted(x, dtype)) for x in (points, radius))
    radius = checked(radius, radius >= 0, f"{name} needs a radius of at least 0")
    sides = None if box is None else accy.stop_gradient(per_axis(box, rank, dtype, "box"))
    unit = _unit(radius)
    points, radius, sides = points * unit, radius * unit, None if sides is None else sides * unit
    points = points if sides is None else wrapped(points, sides)
    grid = _Grid(radius, sides, rank, _bucket_count(count))

    keys = materialized(grid.buckets(points))  # A sort may read them more than once.
    indices = converted(accy.argsort(keys), dtypes.int32)
    points = along(points, 0, indices)
    buckets = grid.buckets(points)
    starts = _starts(buckets, grid.size)
    return composite(
        "neighbor_search",
        functools.partial(_by_turns, periodic=sides is not None, listed=listed),
        *(points, indices, buckets, grid.faces(points), starts, *grid.runs()),
        *(radius * radius, accy.zeros(rank, dtype) if sides is None else sides),
        periodic=sides is not None,
        listed=listed,
    )


def _unit(radius: Array) -> Array:
    """A power of two to scale space by, so that the squares of lengths near `radius` stay in range."""
    half = np.finfo(radius.dtype).maxexp // 2
    limit, step = 2.0 ** (half - 8), converted(2.0 ** (half + 8), radius.dtype)
    return accy.where(radius > limit, 1 / step, accy.where((radius > 0) & (radius < 1 / limit), step, 1))


def _starts(buckets: Array, size: int) -> Array:
    """Where each bucket starts among ascending ones. Only a bucket's last point writes, so none contend."""
    is_last = buckets != accy.concat([buckets[1:], accy.full(1, size, buckets.dtype)])
    places, ends = accy.where(is_last, buckets + 1, -1), accy.arange(buckets.size, dtype=buckets.dtype) + 1
    nodes = map(node_of, (accy.zeros(size + 1, buckets.dtype), ends, places))
    return accy.cumulative_max(wrap(p.scatter(*nodes, axes=(0,), combine=None, unique=True)))


class _Grid:
    """`size` buckets of cells. `lasts` numbers the last cell along each axis, if space repeats."""

    def __init__(self, radius: Array, sides: Array | None, rank: int, size: int) -> None:
        self.size = size
        self.strides: list[Any] = [1, *(int(turn * size) | 1 for turn in _TURNS[rank])]
        width = converted(accy.where(radius > 0, radius, 2**-20), dtypes.float64) * _MARGIN
        self.scales, self.lasts = [1 / width] * rank, None
        if sides is not None:  # A whole number of cells fills the box.
            spans = accy.unstack(converted(sides, dtypes.float64))
            # Distances across a face are rounded as the side is.
            width = width + accy.max(sides) * accy.finfo(sides.dtype).eps
            cells = [accy.clip(accy.floor(span / width), 1, _FARTHEST) for span in spans]
            self.scales = [n / span for n, span in zip(cells, spans, strict=True)]
            self.lasts = [n - 1 for n in cells]
            # If every cell can have its own bucket, a row's last is beside the next one's first, and the runs
            # across that face are mostly those that are searched anyway.
            *dense, total = itertools.accumulate(cells, operator.mul)
            for axis, stride in enumerate(dense, 1):
                self.strides[axis] = converted(
                    accy.where(total <= size, stride, self.strides[axis]), dtypes.int32
                )

    def cells(self, points: Array) -> list[Array]:
        """Along each axis, as whole floats."""
        found = []
        for axis, scale in enumerate(self.scales):
            low, high = (0, self.lasts[axis]) if self.lasts else (-_FARTHEST, _FARTHEST)
            cell = accy.floor(converted(points[:, axis], dtypes.float64) * scale)
            found.append(accy.where(cell > low, accy.where(cell < high, cell, high), low))
        return found

    def hashed(self, cells: list[Array]) -> Array:
        # Adding this leaves a whole number in the low bits, which is quicker than converting it.
        words = (converted(accy.bitcast(cell + 1.5 * 2**52, dtypes.int64), dtypes.int32) for cell in cells)
        return sum(word * stride for word, stride in zip(words, self.strides, strict=True)) & self.size - 1  # type: ignore[return-value]

    def buckets(self, points: Array) -> Array:
        return self.hashed(self.cells(points))

    def faces(self, points: Array) -> Array:
        """Two bits for each axis: whether a point's cell is the first, and whether it is the last."""
        bits = accy.zeros(points.shape[0], dtypes.int32)
        for axis, (cell, last) in enumerate(zip(self.cells(points), self.lasts or (), strict=False)):
            bits |= (converted(cell == 0, bits.dtype) | converted(cell == last, bits.dtype) << 1) << 2 * axis
        return bits

    def runs(self) -> tuple[Array, Array]:
        """The ascending steps to the middle of each run, and the faces that a point must touch to need it.

        Along an axis a move is some cells, and some times across the box: from the first cell to the last.
        """
        crossings = [(0, 1), (0, -1)] if self.lasts else []
        along_runs, across_runs = [(0, 0), *crossings], [(-1, 0), (0, 0), (1, 0), *crossings]
        moves = np.array(list(itertools.product(along_runs, *[across_runs] * (len(self.strides) - 1))))
        needs = ((moves[..., 1] % 3) << 2 * np.arange(len(self.strides))).sum(-1).astype(np.int32)
        if not self.lasts:
            ascending = np.sort(moves[..., 0] @ self.strides % self.size)
            return accy.asarray(ascending, dtypes.int32), accy.asarray(needs)
        cells, times = accy.unstack(accy.asarray(moves.T, dtypes.float64))
        steps = self.hashed([cells[axis] + times[axis] * last for axis, last in enumerate(self.lasts)])
        order = accy.argsort(steps)
        return along(steps, 0, order), along(accy.asarray(needs), 0, order)


def _by_turns(*operands: Array, periodic: bool, listed: int | None) -> Array:
    """The meaning of `accy.library.spatial.Neighbors`. In a turn, each point tests one candidate a run."""
    points, indices, buckets, faces, starts, steps, needs, reach, box = operands
    count, size = points.shape[0], starts.size - 1

    def at(x: Array, places: Array) -> Array:
        return wrap(p.gather(node_of(x), node_of(places), axes=(0,)))

    def position(bucket: Array) -> Array:
        """Where a bucket starts, if the sorted points go on around a circle."""
        return at(starts, bucket % size) + converted(bucket // size, dtypes.int64) * count

    low, high = (position(buckets[:, None] + steps + edge) for edge in (-1, 2))
    high = accy.where(needs & ~faces[:, None] == 0, accy.minimum(high, low[:, :1] + count), low[:, :1])
    low = accy.maximum(low, accy.cumulative_max(accy.concat([low[:, :1], high[:, :-1]], 1), axis=1))
    rows = accy.broadcast_to(accy.arange(count)[:, None], low.shape)

    def turn(state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        number, totals, lists = state
        candidates = (low + number) % count
        offsets = abs(points[:, None] - at(points, candidates))
        offsets = accy.minimum(offsets, box - offsets) if periodic else offsets
        near = (low + number < high) & (candidates != rows) & ((offsets * offsets).sum(-1) <= reach)
        slots = totals[:, None] + accy.cumulative_sum(near, axis=1) - 1
        if listed:
            lists = lists.at[rows, accy.where(near, slots, listed)].set(at(indices, candidates), mode="drop")
        return number + 1, slots[:, -1] + 1, lists

    turns, empty = (high - low).max(), accy.full((count, listed or 1), count, dtypes.int32)
    _, totals, lists = accy.while_loop(lambda state: state[0] < turns, turn, (0, accy.full(count, 0), empty))
    found = converted(totals[:, None], dtypes.int32)
    if listed:
        lists = accy.sort(lists)
        found = accy.where(found > listed, -1, accy.where(lists < count, lists, indices[:, None]))
    return accy.zeros_like(found).at[indices].set(found, mode="drop", unique_indices=True)
