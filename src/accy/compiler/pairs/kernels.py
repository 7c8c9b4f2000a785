"""The kernels that reduce arrays of (batch, rows, columns). Lanes, or a subgroup's threads, take columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy import kernel as k
from accy.base.elementwise import identity
from accy.compiler.elements import within
from accy.compiler.mappings.protocol import SEGMENT_STEPS
from accy.kernel import Scalar
from accy.kernel.collectives import SUBGROUP, exchange, fold
from accy.kernel.hardware import Target
from accy.kernel.schedules import BLOCK_WORK, power_of_two
from accy.library.family import Sink, Source

# This bounds the rounding error of a column's running sum.
_MOST_HEIGHT = 512

# A GPU thread takes up to this many columns, over which the cost of adding up a row's threads is spread.
_MOST_COLUMNS = 8

# A CPU's square tile is up to so many steps wide, which keeps its columns in the nearest cache.
_MOST_VECTORS = 12

# The subgroups of a block that share out the rows of the same columns.
_MOST_SUBGROUPS = 16

# The operations on a pair, as far as they decide how few pairs are worth a core.
_TYPICAL_COST = 16


class Term(NamedTuple):
    """How one array is reduced. It is given as the product of so many `factors`."""

    combine: str
    factors: int
    along: bool
    """Whether there is a result for each row, and not for each column."""
    sign: int = 0
    """If set, it is read only above its diagonal. As many more factors, times this, give the mirror image."""


@dataclass(frozen=True)
class Tiling:
    height: int
    span: int
    width: int
    """The columns that are computed at once."""
    terms: tuple[Term, ...]
    members: int = 1


def for_columns(shape: Sequence[int], itemsize: int, terms: tuple[Term, ...], target: Target) -> Tiling:
    """Where only columns are summed, a tile is one step wide, and as tall as still leaves each core a few."""
    batch, rows, columns = shape
    width = SUBGROUP if target.gpu else 2 * target.lanes(itemsize)
    members = min(_MOST_SUBGROUPS, power_of_two(rows // 8)) if target.gpu else 1
    strips = batch * -(-columns // width)
    parts = 1 if strips >= (1 if target.gpu else 2) * target.cores else 4 * target.cores // strips
    least = 32 * members if target.gpu else BLOCK_WORK // (_TYPICAL_COST * width)
    return Tiling(min(rows, max(least, -(-rows // parts))), width, width, terms, members)


def for_both_ways(shape: Sequence[int], itemsize: int, terms: tuple[Term, ...], target: Target) -> Tiling:
    """A tile's partial results are stored, so it is as large as still leaves each core several."""
    batch, rows, columns = shape
    if target.gpu:
        width, steps = SUBGROUP, min(_MOST_COLUMNS, power_of_two(-(-columns // (_MOST_COLUMNS * SUBGROUP))))
        tiles, least = 32 * target.cores, 4
    else:
        width = 2 * target.lanes(itemsize)  # Two vectors at a time hide the latency of a long formula.
        steps, tiles, least = min(SEGMENT_STEPS // 2, -(-columns // width)), 4 * target.cores, 16
    across = -(-columns // (width * steps))
    height = min(max(-(-batch * rows * across // tiles), least), _MOST_HEIGHT)
    return Tiling(height + -height % least, width * steps, width, terms)


def for_triangle(shape: Sequence[int], itemsize: int, terms: tuple[Term, ...], target: Target) -> Tiling:
    """Square tiles. Larger ones store fewer partial results, but waste more along the diagonal."""
    batch, rows, _ = shape
    width = SUBGROUP if target.gpu else 2 * target.lanes(itemsize)
    sides = max(math.isqrt((100 if target.gpu else 12) * target.cores // batch), 1 if target.gpu else 6)
    least, most = (2, _MOST_COLUMNS) if target.gpu else (1, _MOST_VECTORS)
    side = width * min(max(rows // (sides * width), least), most)
    return Tiling(side, side, width, terms)


class _Sum(NamedTuple):
    term: Term
    sink: Sink
    factors: Sequence[Source]

    def cleared(self, count: int, width: int) -> k.Buffer:
        totals = k.local(count, self.factors[0].dtype)
        self.clear(totals, width)
        return totals

    def clear(self, totals: k.Buffer, width: int) -> None:
        count: Any = totals.extents[0]
        for at in range(count) if k.target().gpu else k.vectorized(count, width):
            totals[at] = identity(self.term.combine, totals.dtype)

    def add(self, totals: k.Buffer, at: Scalar, pair: tuple[Scalar, ...]) -> None:
        first, *second = (source[pair] for source in self.factors)
        join = functools.partial(k.apply, self.term.combine)
        totals[at] = k.fma(first, second[0], totals[at]) if second else join(totals[at], first)


def _sums(tiling: Tiling, hooks: Sequence[Any], copies: int = 1) -> list[_Sum]:
    sources = iter(hooks[len(tiling.terms) :])
    paired = (pair for pair in zip(tiling.terms, hooks, strict=False) for _ in range(copies))
    return [_Sum(term, sink, [next(sources) for _ in range(term.factors)]) for term, sink in paired]


def _columns(tiling: Tiling, left: Scalar, length: Scalar, columns: Any) -> Iterator[tuple[Scalar, ...]]:
    """This thread's, each with its lane and with its place among them."""
    if k.target().gpu:
        for cell in range(tiling.span // SUBGROUP):
            yield from ((j, 0, cell) for j in k.below(left + cell * SUBGROUP + k.lane(), columns))
    elif tiling.span == tiling.width:
        yield from ((within([left + j], (columns,))[0], j, j) for j in k.lanes(tiling.width, length))
    else:
        for cell, lane in k.strips(length, tiling.width):
            yield within([left + cell], (columns,))[0], lane, cell


def down_columns(tiling: Tiling, *hooks: Any) -> None:
    """Each lane keeps its column's sums, and what it has read of its column, in registers."""
    sums, members, gpu = _sums(tiling, hooks), tiling.members, k.target().gpu
    (batch, rows, columns), cells = sums[0].factors[0].extents, 1 if gpu else tiling.width
    item, down, across = k.blocks(batch, -(-rows // tiling.height), -(-columns // tiling.span))
    (top, height), (left, length) = k.piece(down, tiling.height, rows), k.piece(across, tiling.span, columns)
    member = k.threads(members, SUBGROUP)[0] if gpu else 0
    steps = k.maximum(-((member - height) // members), 0)
    totals = [s.cleared(cells, tiling.width) for s in sums]
    for j, _, cell in _columns(tiling, left, length, columns):
        for source in (source for s in sums for source in s.factors):
            source[item, top, j]  # What depends on the column alone is now at hand in the loops.
        for segment in k.serial(-(-steps // _MOST_HEIGHT)):
            running, first = [k.local((1,), x.dtype) for x in totals], segment * _MOST_HEIGHT
            for s, x in zip(sums, running, strict=True):
                x[0] = identity(s.term.combine, x.dtype)
            for step in k.serial(k.minimum(steps - first, _MOST_HEIGHT)):
                (i,) = within([top + (first + step) * members + member], (rows,))
                for s, x in zip(sums, running, strict=True):
                    s.add(x, 0, (item, i, j))
            for s, x, total in zip(sums, running, totals, strict=True):
                total[cell] = k.apply(s.term.combine, total[cell], x[0])
    for s, total in zip(sums, totals, strict=True) if members > 1 else ():
        (total[0],) = exchange([total[0]], s.term.combine, members, SUBGROUP)
    for _ in k.when(k.lift(member) == 0):
        for j, _, cell in _columns(tiling, left, length, columns):
            for s, total in zip(sums, totals, strict=True):
                s.sink[item, down, j] = total[cell]


def both_ways(tiling: Tiling, *hooks: Any) -> None:
    sums = _sums(tiling, hooks)
    batch, rows, columns = sums[0].factors[0].extents
    tile = k.blocks(batch, -(-rows // tiling.height), -(-columns // tiling.span))
    _tile(tiling, [s for s in sums if s.term.along], [s for s in sums if not s.term.along], *tile)


def triangle(tiling: Tiling, *hooks: Any) -> None:
    """A tile above the diagonal also serves as its mirror image. Each band of rows meets half the others."""
    both = _sums(tiling, hooks, copies=2)
    sums, images = both[::2], both[1::2]
    batch, rows, _ = sums[0].factors[0].extents
    bands = -(-rows // tiling.height)
    item, band, ahead = k.blocks(batch, bands, bands // 2 + 1)
    other = (band + ahead) % bands
    for _ in k.when(k.lift(ahead) == 0):
        _tile(tiling, sums, [], item, band, band)
    for _ in k.when((k.lift(ahead) > 0) & ((2 * ahead < bands) | (band < other))):
        down, across = k.minimum(band, other), k.maximum(band, other)
        _tile(
            tiling,
            sums,
            images,
            item,
            k.assume(down, 0, bands - 2),
            k.assume(across, 1, bands - 1),
            apart=True,
        )


def _tile(
    tiling: Tiling,
    by_row: Sequence[_Sum],
    by_column: Sequence[_Sum],
    item: Scalar,
    down: Scalar,
    across: Scalar,
    apart: bool = False,
) -> None:
    """If it lies `apart` from the diagonal, the code that tests for `i == j` is left out."""
    (_, rows, columns), gpu = by_row[0].factors[0].extents, k.target().gpu
    (top, height), (left, length) = k.piece(down, tiling.height, rows), k.piece(across, tiling.span, columns)
    lanes, cells = (1, tiling.span // SUBGROUP) if gpu else (tiling.width, tiling.span)
    k.threads(SUBGROUP if gpu else 1)
    column_totals = [s.cleared(cells, tiling.width) for s in by_column]
    for row in k.serial(height):
        (i,), row_totals = within([top + row], (rows,)), [s.cleared(lanes, lanes) for s in by_row]
        for j, lane, cell in _columns(tiling, left, length, columns):
            pair = item, i, k.assume(j, k.lift(i) + 1, columns - 1) if apart else j
            for s, totals in zip(by_row, row_totals, strict=True):
                s.add(totals, lane, pair)
            for s, totals in zip(by_column, column_totals, strict=True):
                s.add(totals, cell, pair)
        for s, totals in zip(by_row, row_totals, strict=True):
            fold(totals, s.term.combine, lanes)
            total = k.subgroup_reduce(totals[0], s.term.combine) if gpu else totals[0]
            for _ in k.when(not gpu or k.lane() == 0):
                s.sink[item, across, i] = total
    for j, _, cell in _columns(tiling, left, length, columns):
        for s, totals in zip(by_column, column_totals, strict=True):
            s.sink[item, down, j] = -totals[cell] if s.term.sign < 0 else totals[cell]
