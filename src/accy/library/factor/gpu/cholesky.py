"""Cholesky's factorisation by a team: an elimination with no pivoting, whose roots are taken at the end."""

import itertools
import math
from collections.abc import Sequence

from accy import kernel as k
from accy.base import extents
from accy.kernel import Scalar, Value
from accy.library.factor.gpu.team import Row, Team, Tile, division, enter, padded, steps, subtract
from accy.library.factor.query import Factor
from accy.library.family import Sink, Source
from accy.library.pieces import int32


@k.inline
def _eliminate(upper: Tile, rows: Sequence[Row]) -> None:
    """By symmetry the pivot's row is the column in hand, of which every member has a part.

    Rows of U are left in `upper`, each from its diagonal on. Rows beyond the square add columns beyond it.
    """
    n, team = upper.rows, upper.team
    for i in team.rows:
        if i < n:
            upper.write(i, [k.convert(0, upper.dtype)] * n)
    k.barrier()
    for step, done in steps(n):
        live = [(i, row) for i, row in zip(team.rows, rows, strict=True) if row.length > done]
        for i, row in live:
            if step <= i < team.n:
                upper[step, k.where(i < n, i - step, i) if team.n > n else i - step] = row.held[0]
        k.barrier()
        divided = division(upper[step, 0])
        own, pivots = [row for _, row in live], itertools.islice(upper.read(step, n - done), 1, None)
        subtract(own, [divided(row.held[0]) for row in own], pivots, done)


@k.inline
def cholesky(schedule: tuple[Factor, int], out: Sink, a: Source) -> None:
    team, matrix, upper = enter(schedule, a)
    ends = [min(top + team.members, team.n) for top in k.unrolled(0, team.n, team.members)]
    rows = [Row(matrix.read(i, end)) for i, end in zip(team.clamped, ends, strict=True)]
    k.barrier()
    _eliminate(upper, rows)
    roots, scales = [k.sqrt(upper[i, 0]) for i in team.clamped], team.tile(team.n, 1, upper.dtype)
    definite = team.total([int32(root > 0) for root in roots], "minimum") > 0
    k.barrier()
    for i, root in zip(team.rows, roots, strict=True):
        if i < team.n:
            upper[i, 0] = root = k.where(definite, root, math.nan)
            scales[i, 0] = 1 / root

    def element(i: Scalar, j: Scalar, own: Scalar) -> Value:
        x = upper[j, max(i - j, 0), own]
        return k.where(i == j, x, k.where(i > j, x, 0) * scales[j, 0, own])

    team.store(out, element)


@k.inline
def whiten(query: Factor, out: Sink, a: Source, b: Source) -> None:
    """Every block factorises the matrix, with some of the right-hand sides as further rows below it."""
    n, last = extents.estimate(query.order), k.lift(query.columns) - 1
    team = Team(2 * n, query.batch, 2 * n, extents.ceil_div(query.columns, n))
    item, own, upper = team.item, team.member % n, team.tile(n, padded(2 * n), a.dtype)
    column, scales = team.strip * n + own, team.tile(n, 1, a.dtype)
    if team.member < n:
        row = [a[item, own, j] for j in k.unrolled(n)]
    else:
        row = [b[item, j, min(column, last)] for j in k.unrolled(n)]
    _eliminate(upper, [Row(row)])
    if team.member < n:
        scales[own, 0] = 1 / k.sqrt(upper[own, 0])
    k.barrier()
    if column <= last:
        for i in (team.member // n + top for top in k.unrolled(0, n, 2)):
            out[item, i, column] = upper[i, n + own] * scales[i, 0]
