"""Batches of small matrices, each in one of a CPU's lanes.

A group of matrices is transposed into a tile, so that one vector holds the same element of them all. The
textbook algorithms then run on it unchanged: no lane idles on a short row, and none ever talks to another.
The smallest are written out, and stay in registers.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.library import pieces, staging
from accy.library.factor.query import SOLVERS, Factor
from accy.library.family import Sink
from accy.tensor import build
from accy.tensor.node import Node, Type

LARGEST_REPEATED = 8
"""Up to this order, factorising a matrix again for each right-hand side costs less than sharing the work."""

# The most elements of a matrix and its right-hand sides, so that a tile stays in the second cache. A core for
# each matrix wins sooner if they are too few to fill the lanes of all the cores, or even of one.
_ELEMENTS, _FEW_ELEMENTS, _FEWEST_ELEMENTS = 88**2, 32**2, 12**2
# The most multiply-adds that are written out.
_UNROLLED = 130
# The columns that a loop takes together.
_RUN = 4


@dataclass(frozen=True)
class Group:
    matrices: int
    unrolled: bool


def _columns(query: Factor) -> Any:
    return query.columns if query.function in SOLVERS else query.order if query.function == "inv" else 0


def schedules(query: Factor, target: Target) -> Iterator[Group]:
    n, columns, itemsize = query.order, _columns(query), dtypes.widened(query.dtype).itemsize
    if type(query) is not Factor or not isinstance(n, int) or not isinstance(columns, int):
        return
    size, lanes = n * (n + columns) * itemsize // 4, target.lanes(itemsize)
    filled = 3 * extents.estimate(query.batch) / lanes
    most = _FEWEST_ELEMENTS if filled < 1 else _FEW_ELEMENTS if filled < target.cores else _ELEMENTS
    if size > most or (columns > 2 * lanes and query.function == "solve_triangular"):
        return
    factorising = {"cholesky": n / 5, "cho_solve": 1, "solve_triangular": 1}.get(query.function, n / 2)
    work = n * n * (columns + factorising)
    unrolled = work <= _UNROLLED
    yield from (Group(lanes, unrolled), Group(2 * lanes, unrolled))
    if work <= 8 * _UNROLLED:
        yield Group(lanes, not unrolled)


def expand(query: Factor, group: Group, target: Target, *operands: Node) -> list[Node]:
    def flat(x: Type) -> Type:
        return Type(x.dtype, (query.batch, extents.size(x.shape[1:])))

    rows = [build.reshape(x, flat(x.type).shape) for x in operands]
    return pieces.call(_small_matrices, (query, group), [*map(flat, query.results)], *rows)


def _pitch(columns: int) -> int:
    """Rows that lay a multiple of 4 KiB apart would collide in the cache."""
    return columns + (columns % 32 == 0)


@k.loop
def _stretches(tile: k.Buffer, rows: int, columns: int) -> Iterator[tuple[k.Buffer, Scalar, int]]:
    """The parts of a tile with no padding, each with the number of its first element, and its length."""
    if _pitch(columns) == columns:
        yield tile, 0, rows * columns
        return
    for i in k.serial(rows):
        yield pieces.part(tile.reshape(rows, _pitch(columns), tile.extents[1]), i), i * columns, columns


@dataclass(frozen=True)
class _Matrix:
    """One lane's matrix in a tile."""

    tile: k.Buffer
    lane: Scalar
    rows: int
    columns: int

    def __getitem__(self, at: tuple[Scalar, Scalar]) -> Value:
        return self.tile[at[0] * _pitch(self.columns) + at[1], self.lane]

    def __setitem__(self, at: tuple[Scalar, Scalar], x: Scalar) -> None:
        self.tile[at[0] * _pitch(self.columns) + at[1], self.lane] = x

    def copy_to(self, other: "_Matrix") -> "_Matrix":
        for element in range(self.rows * _pitch(self.columns)):
            other[0, element] = self[0, element]
        return other

    def in_registers(self, filled: bool) -> "_Matrix":
        copy = _Matrix(
            k.local((self.rows * _pitch(self.columns), 1), self.tile.dtype), 0, self.rows, self.columns
        )
        return self.copy_to(copy) if filled else copy


@k.inline
def _small_matrices(schedule: tuple[Factor, Group], *arrays: Any) -> None:
    (query, group), target = schedule, k.target()
    sinks, sources = arrays[: len(query.results)], arrays[len(query.results) :]
    n, columns, dtype = query.order, _columns(query), dtypes.widened(query.dtype)
    shapes: list[Any] = [(n, n), (n, columns)] if columns else [(n, n)]
    tiles = [
        k.shared(staging.tile_shape(group.matrices, i * _pitch(j), dtype, target), dtype) for i, j in shapes
    ]
    groups = extents.ceil_div(query.batch, group.matrices)
    for (number,) in pieces.cpu_rows(groups, group.matrices * n * (n + columns)):
        first, count = k.piece(number, group.matrices, query.batch)
        for tile, shape, source in zip(tiles, shapes, sources, strict=False):
            for part, start, length in _stretches(tile, *shape):
                staging.load(part, lambda i, j: source[first + i, start + j], count, length)
        for lane in k.lanes(group.matrices):
            stored = [_Matrix(tile, lane, *shape) for tile, shape in zip(tiles, shapes, strict=True)]
            matrices = stored
            if group.unrolled:
                matrices = [x.in_registers(filled=at < len(sources)) for at, x in enumerate(stored)]
            numbers = _run(query, k.unrolled if group.unrolled else k.serial, *matrices)
            if numbers and lane < count:
                for sink, x in zip(sinks, numbers, strict=True):
                    sink[first + lane, 0] = x
            if group.unrolled and not numbers:
                matrices[-1].copy_to(stored[-1])
        for part, start, length in _stretches(tiles[-1], *shapes[-1]) if query.results[0].shape[1:] else ():
            staging.store(part, functools.partial(_give, sinks[0], first, start), count, length)


def _give(sink: Sink, first: Scalar, start: Scalar, i: Scalar, j: Scalar, x: Value) -> None:
    sink[first + i, start + j] = x


# The algorithms, for one matrix. `steps` is the `range` of all their loops.

Steps = Callable[..., Any]


@k.inline
def _run(query: Factor, steps: Steps, a: _Matrix, b: Any = None) -> Sequence[Value]:
    """Leaves a matrix in the last operand, or else gives numbers."""
    function, n = query.function, a.rows
    if function == "cholesky":
        _cholesky(steps, a)
    elif function == "solve_triangular":
        _substitute(steps, a.__getitem__, b, query.lower, query.unit_diagonal)
    elif function == "cho_solve":
        _substitute(steps, a.__getitem__, b, lower=True)
        _substitute(steps, lambda at: a[at[::-1]], b, lower=False)
    elif b is not None:
        for i in steps(n) if function == "inv" else ():
            for j in steps(n):
                b[i, j] = i == j
        _eliminate(steps, a, b)
        _substitute(steps, a.__getitem__, b, lower=False)
    else:
        product, logarithm = _eliminate(steps, a), k.convert(0, a.tile.dtype)
        for i in steps(n) if function == "det" else ():
            product *= a[i, i]
        for i in steps(n) if function == "slogdet" else ():
            pivot = a[i, i]
            product *= k.where(pivot > 0, 1, k.where(pivot < 0, -1, pivot))
            logarithm += k.log(abs(pivot))
        return [product, logarithm][: len(query.results)]
    return []


@k.inline
def _cholesky(steps: Steps, a: _Matrix) -> None:
    """By squares that fill half of the registers. The last index is repeated to fill the last of them."""
    n, side = a.rows, 1 if steps is k.unrolled else 4 if k.target().vector_registers > 16 else 3
    definite = k.convert(True, dtypes.bool_)
    for left in steps(0, n, side):
        columns = [min(left + j, n - 1) for j in k.unrolled(side)]
        _finish_square(steps, a, columns, columns)
        for top in steps(left + side, n, side):
            _finish_square(steps, a, [min(top + i, n - 1) for i in k.unrolled(side)], columns)
    for j in steps(n):
        definite &= a[j, j] > 0
    if not definite:
        for element in steps(n * _pitch(n)):
            a[0, element] = math.nan


@k.inline
def _finish_square(steps: Steps, a: _Matrix, rows: list[Scalar], columns: list[Scalar]) -> None:
    """Subtracts the products of the columns to its left, and substitutes with the square on the diagonal."""
    side, is_diagonal = len(rows), rows is columns
    places = [(i, j) for j in k.unrolled(side) for i in k.unrolled(j if is_diagonal else 0, side)]
    square = k.local((side, side), a.tile.dtype)

    def above(i: int, j: int) -> Value:
        return square[i, j] if is_diagonal else a[columns[i], columns[j]]

    for i, j in places:
        square[i, j] = a[rows[i], columns[j]]
    for earlier in steps(columns[0]):
        down, across = ([a[i, earlier] for i in indices] for indices in (rows, columns))
        for i, j in places:
            square[i, j] = k.fma(-across[j], down[i], square[i, j])
    for i, j in places:
        for earlier in k.unrolled(j):
            square[i, j] = k.fma(-above(j, earlier), square[i, earlier], square[i, j])
        square[i, j] = k.sqrt(square[i, j]) if is_diagonal and i == j else square[i, j] / above(j, j)
    for i, j in reversed(places):  # In this order, what a repeated index stores is overwritten.
        a[columns[j], rows[i]] = 0
        a[rows[i], columns[j]] = square[i, j]


@k.loop
def _runs(steps: Steps, start: Scalar, stop: int) -> Iterator[list[Scalar]]:
    """`start:stop`, several indices at a time: they share loads, and hide each other's latency."""
    whole = 0 if steps is k.unrolled else (stop - start) // _RUN
    for number in steps(whole):
        yield [start + number * _RUN + i for i in range(_RUN)]
    yield from ([i] for i in steps(start + whole * _RUN, stop))


@k.inline
def _eliminate(steps: Steps, a: _Matrix, b: Any = None) -> Value:
    """Makes `a` upper triangular, with the same row operations on `b`, and gives the sign of the swaps.

    Lanes choose different pivots, so a swap is a select on every row.
    """
    n, sign, factors = a.rows, k.convert(1, a.tile.dtype), k.local(a.rows, a.tile.dtype)

    def number(row: Scalar) -> Value:
        return k.convert(row, dtypes.int32)

    def update(x: _Matrix, columns: list[Scalar], step: Scalar, chosen: Value) -> None:
        tops = pivots = [x[step, j] for j in columns]
        for i in steps(step + 1, n):
            pivots = [k.where(chosen == number(i), x[i, j], y) for j, y in zip(columns, pivots, strict=True)]
        for i in steps(step + 1, n):
            factor, swapped = -factors[i], chosen == number(i)
            for j, top, y in zip(columns, tops, pivots, strict=True):
                x[i, j] = k.fma(factor, y, k.where(swapped, top, x[i, j]))
        for j, y in zip(columns, pivots, strict=True):
            x[step, j] = y

    for step in steps(n - 1):
        top = pivot = a[step, step]
        chosen = number(step)
        for i in steps(step + 1, n):
            larger = abs(a[i, step]) > abs(pivot)
            pivot, chosen = k.where(larger, a[i, step], pivot), k.where(larger, number(i), chosen)
        for i in steps(step + 1, n):
            factors[i] = k.where(chosen == number(i), top, a[i, step]) / k.where(pivot == 0, 1, pivot)
        a[step, step], sign = pivot, k.where(chosen == number(step), sign, -sign)
        for columns in _runs(steps, step + 1, n):
            update(a, columns, step, chosen)
        for columns in _runs(steps, 0, b.columns) if b else ():
            update(b, columns, step, chosen)
    return sign


@k.inline
def _substitute(steps: Steps, a: Any, b: _Matrix, lower: bool, unit_diagonal: bool = False) -> None:
    n, singular = b.rows, k.convert(False, dtypes.bool_)
    for i in () if unit_diagonal else steps(n):
        singular |= a((i, i)) == 0
    for step in steps(n):
        i = step if lower else n - 1 - step
        for columns in _runs(steps, 0, b.columns):
            totals = [b[i, j] for j in columns]
            for earlier in steps(step):
                known = earlier if lower else n - 1 - earlier
                factor = -a((i, known))
                totals = [k.fma(factor, b[known, j], total) for j, total in zip(columns, totals, strict=True)]
            for j, total in zip(columns, totals, strict=True):
                b[i, j] = total if unit_diagonal else total / k.where(singular, math.nan, a((i, i)))
