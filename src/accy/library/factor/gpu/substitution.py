"""Triangular solves by a team, with a strip of the right-hand sides in its registers."""

import math
from collections.abc import Callable, Sequence

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import Scalar, Value
from accy.library.factor.gpu.team import SIDES, Row, Team, enter, padded, sides, subtract
from accy.library.factor.query import Factor
from accy.library.family import Sink, Source
from accy.library.pieces import int32


def reciprocals(team: Team, diagonal: Sequence[Value]) -> list[Value]:
    """All are NaN if the matrix is singular."""
    singular = team.total([int32(x == 0) for x in diagonal], "maximum") > 0
    return [k.where(singular, math.nan, 1 / x) for x in diagonal]


class Unknowns:
    """The solution for a team's strip of right-hand sides."""

    def __init__(self, team: Team, query: Factor) -> None:
        self.team, self.query, self.count = team, query, sides(query)
        pitch = padded(self.count) if self.count > 1 else 1
        self.tile = team.tile(team.n, pitch, dtypes.widened(query.dtype))

    def sides(self, b: Source, i: Scalar) -> list[Value]:
        left, last = self.team.strip * SIDES, k.lift(self.query.columns) - 1
        found = (b[self.team.item, i, k.minimum(left + j, last)] for j in range(self.count))
        return [x.astype(self.tile.dtype) for x in found]

    @k.inline
    def substitute(
        self, places: Sequence[Scalar], totals: Sequence[Row], entry: Callable[..., Value], lower: bool
    ) -> None:
        """The rows are at `places` in a triangle. Each in turn is finished, and the others subtract it."""
        team = self.team
        scales: list[Scalar] = [1] * len(places)
        if not self.query.unit_diagonal:
            scales = reciprocals(team, [*map(entry, team.clamped, map(team.within, places))])
        for count in range(team.n):
            step = count if lower else team.n - 1 - count
            factors = [entry(i, step) for i in team.clamped]
            for i, total, scale in zip(places, totals, scales, strict=True):
                if int32(i) == int32(step):
                    self.tile.write(step, [x * scale for x in total.get(self.count)])
            k.barrier()
            subtract(totals, factors, self.tile.read(step, self.count), shift=0)

    @k.inline
    def give(self, out: Sink) -> None:
        team = self.team
        for place in range(team.member, team.n * self.count, team.members):
            i, j = divmod(place, self.count)
            if team.exists:
                for column in k.below(team.strip * SIDES + j, self.query.columns):
                    out[team.item, i, column] = self.tile[i, j]


def substitution(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    query, (team, matrix, _) = schedule[0], enter(schedule, a)
    unknowns, twice = Unknowns(team, query), query.function == "cho_solve"
    totals = [Row(unknowns.sides(b, i)) for i in team.clamped]
    unknowns.substitute(team.rows, totals, lambda i, j: matrix[i, j], query.lower or twice)
    if twice:
        totals = [Row(unknowns.tile.read(i, unknowns.count)) for i in team.clamped]
        k.barrier()
        unknowns.substitute(team.rows, totals, lambda i, j: matrix[j, i], lower=False)
    unknowns.give(out)
