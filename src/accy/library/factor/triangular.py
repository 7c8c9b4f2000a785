"""Triangular solves on a CPU. A core takes a strip of the right-hand sides from start to finish.

An upper triangle is a lower one whose rows and columns are counted from the end.
"""

import math
from collections.abc import Iterator
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.kernel.transposing import lane_sums
from accy.library import pieces
from accy.library.factor.query import LONGEST_COLUMN, Factor
from accy.library.family import Sink, Source
from accy.library.matmul.cpu_tiles import is_row_major
from accy.tensor.node import Node

# A core solves for several rows at once, so that each vector that it loads meets them all.
_ROWS = 4


def schedules(query: Factor, target: Target) -> Iterator[int]:
    """The right-hand sides that a block takes."""
    n, solves = query.order, type(query) is Factor and query.function == "solve_triangular"
    if solves and isinstance(n, int) and n <= LONGEST_COLUMN:
        lanes = target.lanes(dtypes.widened(query.dtype).itemsize)
        share = power_of_two(extents.estimate(query.batch * query.columns) // target.cores)
        most = min(lanes * target.vector_registers // (2 * _ROWS), max(share, lanes))
        yield min(most, power_of_two(extents.bounds(query.columns)[1]))


def expand(query: Factor, width: int, target: Target, a: Node, b: Node) -> list[Node]:
    body = _one_column if query.columns == 1 else _substitution
    strips = extents.estimate(extents.ceil_div(query.columns, width))
    return pieces.call(body, (query, width), query.results, a, b, reads=(strips, 1))


def _row(query: Factor, step: Scalar) -> Scalar:
    return step if query.lower else k.lift(query.order) - 1 - step


def _finished(
    query: Factor, totals: list[Value], rows: list[Scalar], entry: Any, singular: Scalar
) -> Iterator[Value]:
    """The unknowns of a few rows, from which all earlier ones have been subtracted."""
    for r, row in enumerate(rows):
        yield (x := _divided(query, totals[r], entry(row, row), singular))
        totals = [k.fma(-entry(later, row), x, total) for later, total in zip(rows, totals, strict=True)]


def _divided(query: Factor, total: Value, diagonal: Value, singular: Scalar) -> Value:
    return total if query.unit_diagonal else total / k.where(singular, math.nan, diagonal)


@k.inline
def _substitution(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    """Lanes lie along the right-hand sides, and each unknown is a dot product with those before it."""
    (query, width), n, dtype = schedule, a.extents[1], dtypes.widened(a.dtype)
    assert isinstance(n, int)
    known = k.shared((n + _ROWS, width), dtype)
    strips = extents.ceil_div(query.columns, width)
    for item, strip in pieces.cpu_rows(query.batch, n * n, strips):

        def entry(i: Scalar, j: Scalar) -> Value:
            return a[item, _row(query, i), _row(query, j)].astype(dtype)

        singular, (left, count) = k.convert(False, dtypes.bool_), k.piece(strip, width, query.columns)
        for i in range(n):
            singular |= entry(i, i) == 0
            for j in k.lanes(width):
                known[i, j] = b[item, _row(query, i), left + j].astype(dtype) if j < count else 0
        for top in range(0, n, _ROWS):
            rows = [min(top + r, n - 1) for r in k.unrolled(_ROWS)]
            totals = [known.vector((i, 0), width) for i in rows]
            for earlier in range(top):
                x = -known.vector((earlier, 0), width)  # A vector's sign folds into the multiply-add.
                totals = [k.fma(entry(i, earlier), x, total) for i, total in zip(rows, totals, strict=True)]
            for r, unknowns in enumerate(_finished(query, totals, rows, entry, singular)):
                known[top + r, 0] = unknowns
        for i in range(n):
            for j in k.lanes(width, count):
                out[item, _row(query, i), left + j] = known[i, j]


@k.inline
def _one_column(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    """Lanes lie along the matrix as it is stored: rows are dot products, or columns are subtracted."""
    query, n, dtype = schedule[0], a.extents[1], dtypes.widened(a.dtype)
    assert isinstance(n, int)
    x, lanes, by_rows = k.shared(n, dtype), max(k.target().lanes(dtype.itemsize), _ROWS), is_row_major(a)
    for (item,) in pieces.cpu_rows(query.batch, n * n):

        def entry(i: Scalar, j: Scalar) -> Value:
            return a[item, i, j].astype(dtype)

        singular = k.convert(False, dtypes.bool_)
        for i in range(n):
            x[i], singular = b[item, i, 0], singular | (entry(i, i) == 0)
        for done in range(0, n, _ROWS):
            rows = [_row(query, min(done + r, n - 1)) for r in k.unrolled(_ROWS)]
            totals, sums = [x[i] for i in rows], k.local((_ROWS, lanes), dtype)
            if by_rows:
                for r in k.unrolled(_ROWS):
                    sums[r, 0] = k.pack([k.convert(0, dtype)] * lanes)
                for offset, lane in k.strips(done, lanes):
                    j = offset if query.lower else n - done + offset
                    for r, row in enumerate(rows):
                        sums[r, lane] = k.fma(entry(row, j), x[j], sums[r, lane])
                dots = lane_sums([sums.vector((r, 0), lanes) for r in k.unrolled(_ROWS)], "add")
                totals = [total - dots[r] for r, total in enumerate(totals)]
            found = list(_finished(query, totals, rows, entry, singular))
            for row, unknown in reversed(list(zip(rows, found, strict=True))):  # The last may be repeated.
                x[row] = unknown
            for offset in () if by_rows else k.vectorized(max(n - done - _ROWS, 0), lanes):
                later = done + _ROWS + offset if query.lower else offset
                for row, unknown in zip(rows, found, strict=True):
                    x[later] = k.fma(-entry(later, row), unknown, x[later])
        for place in k.vectorized(n, lanes):
            out[item, place, 0] = x[place]
