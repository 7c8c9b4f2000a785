"""A long triangular solve with a GPU block for each right-hand side.

The block takes 32 rows at a time. All its threads multiply them by the unknowns so far, reading the matrix
along the way that it is stored. One more subgroup finishes those rows by shuffles, while the others go on to
the next.
"""

import math
from collections.abc import Iterator

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.library import pieces
from accy.library.factor.query import LONGEST_COLUMN, Factor
from accy.library.family import Sink, Source, strides
from accy.tensor.node import Node

# The loads that a thread has in flight for each of its rows.
_IN_FLIGHT = 8
# Every column reads the matrix. With more unknowns than this, products between blocks are faster.
_MOST_UNKNOWNS, _FEW_COLUMNS = 400_000, 4


def schedules(query: Factor, target: Target) -> Iterator[int]:
    """The subgroups of a block."""
    if type(query) is not Factor or query.function != "solve_triangular" or not target.subgroup:
        return
    unknowns, columns = map(extents.estimate, (query.results[0].size, query.columns))
    if isinstance(query.order, int) and SUBGROUP < query.order <= LONGEST_COLUMN:
        yield from (16, 8) if unknowns <= _MOST_UNKNOWNS or columns <= _FEW_COLUMNS else ()


def expand(query: Factor, subgroups: int, target: Target, a: Node, b: Node) -> list[Node]:
    reads = extents.estimate(query.columns), 1
    return pieces.call(_long_column, (query, subgroups), query.results, a, b, reads=reads)


@k.inline
def _long_column(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    (query, subgroups), n, dtype = schedule, extents.estimate(a.extents[1]), dtypes.widened(a.dtype)
    item, column = k.blocks(query.batch, query.columns)
    subgroup, lane = k.threads(subgroups + 1, SUBGROUP)
    x, singular = k.shared(n + -n % SUBGROUP, dtype), k.convert(False, dtypes.bool_)
    parts, corner = (k.shared((SUBGROUP, SUBGROUP + 1), dtype) for _ in k.unrolled(2))
    others = [min(subgroup, subgroups - 1) + first for first in k.unrolled(0, SUBGROUP, subgroups)]
    places = [(lane, other) if strides(a)[1] == 1 else (other, lane) for other in others]

    def row(step: Scalar) -> Scalar:
        """An upper triangle is a lower one counted from the end."""
        return min(step, n - 1) if query.lower else n - 1 - min(step, n - 1)

    def entry(i: Scalar, j: Scalar) -> Value:
        return a[item, row(i), row(j)].astype(dtype)

    @k.inline
    def products(top: Scalar) -> list[Value]:
        """With the unknowns that were finished a step ago."""
        sums, stop = [k.convert(0, dtype)] * len(places), top - SUBGROUP
        for first in range(0, stop, _IN_FLIGHT * SUBGROUP):
            lefts = [first + left for left in k.unrolled(0, _IN_FLIGHT * SUBGROUP, SUBGROUP)]
            clamped = [k.assume(min(left, stop - SUBGROUP), 0, n - SUBGROUP) for left in lefts]
            found = [[entry(top + i, left + j) * x[left + j] for i, j in places] for left in clamped]
            for left, terms in zip(lefts, found, strict=True):
                sums = [k.where(left < stop, old + term, old) for old, term in zip(sums, terms, strict=True)]
        return sums

    for top in range(0, n, SUBGROUP):
        total, left = b[item, row(top + lane), column].astype(dtype), max(top - SUBGROUP, 0)
        square, beside = ([entry(top + i, first + j) for i, j in places] for first in (top, left))
        sums = products(top) if subgroup < subgroups else beside
        k.barrier()
        if subgroup < subgroups:
            for (i, j), part, element, factor in zip(places, sums, square, beside, strict=True):
                parts[i, j], corner[i, j] = k.fma(factor, x[left + j], part) if top > 0 else part, element
        k.barrier()
        if subgroup == subgroups:
            own, scale = k.convert(0, dtype), 1 if query.unit_diagonal else 1 / corner[lane, lane]
            singular |= False if query.unit_diagonal else corner[lane, lane] == 0
            total -= sum([parts[lane, j] for j in k.unrolled(SUBGROUP)])
            for j in k.unrolled(SUBGROUP):
                unknown = k.shuffle(total * scale, j)
                total, own = k.fma(-corner[lane, j], unknown, total), k.where(lane == j, unknown, own)
            x[top + lane] = own
    k.barrier()
    singular = k.block_reduce(k.convert(singular, dtypes.int32), "maximum") > 0
    for i in range(subgroup * SUBGROUP + lane, n, (subgroups + 1) * SUBGROUP):
        out[item, row(i), column] = k.where(singular, math.nan, x[i])
