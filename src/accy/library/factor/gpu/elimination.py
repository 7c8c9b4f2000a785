"""Elimination with partial pivoting by a team. Rows never move: each keeps track of its place instead."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value, collectives
from accy.kernel.schedules import power_of_two
from accy.library.factor.gpu.substitution import Unknowns, reciprocals
from accy.library.factor.gpu.team import Row, Team, Tile, division, enter, padded, steps, subtract
from accy.library.factor.query import Factor
from accy.library.family import Sink, Source
from accy.library.pieces import int32


def _high_word(x: Value) -> Value:
    return x.bitcast(dtypes.int32) if x.dtype.itemsize == 4 else int32(x.bitcast(dtypes.int64) >> 32)


class _Pivots:
    """A member's rows, and their places in the order of the pivots, of which `first` were chosen before."""

    def __init__(
        self, team: Team, rows: Sequence[Row], count: int, places: Sequence[Scalar] = (), first: Scalar = 0
    ) -> None:
        self.team, self.rows, self.count, self.first = team, rows, count, first
        pairs = zip(team.rows, places or team.rows, strict=True)
        self.places = Row([k.where(i < team.n, int32(place), -1) for i, place in pairs])
        self.sign, self.mask = Row([int32(1)]).held, power_of_two(team.n) - 1
        self.shuffling = min(team.members, max(k.target().subgroup, 1))
        if self.shuffling < team.members:
            self.keys = team.tile(count, 1, dtypes.int32)
            self.board = team.tile(1, padded(rows[0].length), rows[0].held.dtype)
            for step in k.serial(team.member, count, team.members):
                self.keys[step, 0] = -1
        k.barrier()

    def choose(self, step: Scalar, rows: Sequence[Sequence[Value]]) -> tuple[Value, Iterator[Value]]:
        """Gives the pivot, and the rest of its row, which swaps places with the row at the top."""
        top, places = int32(self.first + step), self.places.get()
        broadcast = self._by_shuffles if self.shuffling == self.team.members else self._through_memory
        chosen, pivot = next(found := broadcast(step, rows)), next(found)
        self.places.set([k.where(i == chosen, top, k.where(i == top, chosen, i)) for i in places])
        self.sign[0] = k.where(chosen == top, self.sign[0], -self.sign[0])
        return pivot, found

    def _best(self, step: Scalar, rows: Sequence[Sequence[Value]], names: Sequence[Scalar]) -> Value:
        """A row's name stands in for the lowest bits of its size, so one maximum finds both."""
        top, sizes = int32(self.first + step), (_high_word(row[0]) & 2**31 - 1 - self.mask for row in rows)
        each = zip(self.places.get(), sizes, names, strict=True)
        keys = (k.where(i >= top, size | int32(self.mask - name), -1) for i, size, name in each)
        return collectives.exchange([functools.reduce(k.maximum, keys)], "maximum", self.shuffling)[0]

    def _by_shuffles(self, step: Scalar, rows: Sequence[Sequence[Value]]) -> Iterator[Value]:
        """The place of the pivot's row, and then its elements."""
        team = self.team
        name = ~self._best(step, rows, team.rows) & self.mask
        owner = int32(team.number * team.members) + (name & team.members - 1)
        for own, *further in (self.places.get(), *zip(*rows, strict=True)):
            for slot, x in enumerate(further, 1):
                own = k.where(name >= slot * team.members, x, own)
            yield k.shuffle(own, owner) if team.members > 1 else own

    def _through_memory(self, step: Scalar, rows: Sequence[Sequence[Value]]) -> Iterator[Value]:
        best = self._best(step, rows, self.places.get())
        for _ in k.when(self.team.member % self.shuffling == 0):
            self.keys.memory.atomic("maximum", self.keys.place(step, 0), best)
        k.barrier()
        yield (chosen := ~self.keys[step, 0] & self.mask)
        for i, row in zip(self.places.get(), rows, strict=True):
            for _ in k.when(i == chosen):
                self.board.write(0, row)
        k.barrier()
        yield self.board[0, 0]
        yield from itertools.islice(self.board.read(0, len(rows[0])), 1, None)

    @k.inline
    def eliminate(self, note: Callable[[Scalar, int, Value], None]) -> None:
        """Calls `note(column, slot, element)` with the finished elements of L and U."""
        for step, done in steps(self.count):
            old = [row.get(row.length - done) for row in self.rows]
            pivot, others = self.choose(step, old)
            divided, factors = division(pivot), []
            for slot, (first, *_) in enumerate(old):
                below = self.places.held[slot] > int32(self.first + step)
                factors.append(k.where(below, divided(first), 0))
                note(step, slot, k.where(below, factors[slot], first))
            subtract(self.rows, factors, others, done)

    def packed(self, room: Tile) -> Tile:
        """Eliminates, and gives L and U by columns."""
        tile = dataclasses.replace(room, pitch=self.team.n)

        def note(column: Scalar, slot: int, x: Value) -> None:
            for i in k.below(self.team.rows[slot], self.team.n):
                tile[column, i] = x

        self.eliminate(note)
        k.barrier()
        return tile


def solve(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    """The right-hand sides are further columns, which the elimination shifts all the way to the left."""
    team, matrix, room = enter(schedule, a)
    unknowns = Unknowns(team, schedule[0])
    rows = [Row([*matrix.read(i, team.n), *unknowns.sides(b, i)]) for i in team.clamped]
    packed = (pivots := _Pivots(team, rows, team.n)).packed(room)
    unknowns.substitute(pivots.places.get(), rows, lambda i, j: packed[j, i], lower=False)
    unknowns.give(out)


@k.inline
def determinant(schedule: tuple[Factor, int], *arrays: Any) -> None:
    *sinks, a = arrays
    team, matrix, room = enter(schedule, a)
    pivots = _Pivots(team, [Row(matrix.read(i, team.n)) for i in team.clamped], team.n)
    packed, logarithm = pivots.packed(room), []
    diagonal = [
        packed[team.within(place), i] for place, i in zip(pivots.places.get(), team.clamped, strict=True)
    ]
    if schedule[0].function == "slogdet":
        logarithm = [team.total([k.log(abs(x)) for x in diagonal], "add")]
        diagonal = [k.where(x > 0, 1, k.where(x < 0, -1, x)) for x in diagonal]
    for sink, x in zip(sinks, [pivots.sign[0] * team.total(diagonal, "multiply"), *logarithm], strict=True):
        if team.exists and team.member == 0:
            sink[team.item] = x


@k.inline
def inverse(schedule: tuple[Factor, int], out: Sink, a: Source) -> None:
    """Gauss-Jordan: as a column of the matrix leaves on the left, one of the inverse enters on the right."""
    team, matrix, tile = enter(schedule, a)
    rows = [Row(matrix.read(i, team.n)) for i in team.clamped]
    pivots, diagonal = _Pivots(team, rows, team.n), Row([row.held[0] for row in rows])
    for step in range(team.n):
        old = [row.get() for row in rows]
        pivot, others = pivots.choose(step, old)
        divided, chosen = division(pivot), [place == int32(step) for place in pivots.places.get()]
        factors = [k.where(own, 0, divided(row[0])) for own, row in zip(chosen, old, strict=True)]
        subtract(rows, factors, others)
        for slot, (own, factor) in enumerate(zip(chosen, factors, strict=True)):
            rows[slot].held[team.n - 1] = k.where(own, 1, 0 - factor)  # A zero stays positive.
            diagonal.held[slot] = k.where(own, pivot, diagonal.held[slot])
    order, scales = team.tile(team.n, 1, dtypes.int32), reciprocals(team, diagonal.get())
    for i, place, row, scale in zip(team.rows, pivots.places.get(), rows, scales, strict=True):
        if i < team.n:
            order[i, 0] = place
            tile.write(team.within(place), [x * scale for x in row.get()])
    team.store(out, lambda i, j, own: tile[i, k.assume(order[j, 0, own], 0, team.n - 1), own])


@k.inline
def panel(members: int, order: Sink, sign: Sink, out: Sink, a: Source, old: Source, start: Source) -> None:
    """The `Elimination` of a panel that is given, and left, by columns."""
    columns, n = map(extents.estimate, a.extents[1:])
    team = Team(members, a.extents[0], n)
    item, places = team.item, team.tile(n, 1, dtypes.int32)
    first = k.assume(min(max(start[item], 0), n - columns), 0, n - columns)
    rows = [Row([a[item, j, i] for j in k.unrolled(columns)]) for i in team.clamped]
    for i in team.rows:
        if i < n:
            places[team.within(old[item, i]), 0] = i
    k.barrier()
    pivots = _Pivots(team, rows, columns, [places[i, 0] for i in team.clamped], first)
    earlier = [i < int32(first) for i in pivots.places.get()]

    def note(column: Scalar, slot: int, x: Value) -> None:
        if team.exists and team.rows[slot] < n:
            out[item, column, team.rows[slot]] = k.where(earlier[slot], 0, x)

    pivots.eliminate(note)
    for i, place in zip(team.rows, pivots.places.get(), strict=True):
        if team.exists and i < n:
            order[item, team.within(place)] = i
    if team.exists and team.member == 0:
        sign[item] = pivots.sign[0]
