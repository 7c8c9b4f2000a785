"""A team of GPU threads that holds the rows of a matrix in its registers, and its ways in and out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value, collectives, schedules
from accy.kernel.buffers import SUBGROUP
from accy.kernel.maths import floats
from accy.library.factor.query import Factor
from accy.library.family import Sink, Source
from accy.library.windows import clamped

VECTOR = 4
SIDES = 16
"""The most right-hand sides that a team takes."""
# An elimination is so many loops, each without the columns that those before it have finished.
_LOOPS = 4
# A pivot beyond this, or below its reciprocal, is scaled back, so that its own reciprocal is a normal number.
_HUGE = 2.0**60


def sides(query: Factor) -> int:
    return min(extents.bounds(query.columns)[1], SIDES)


def padded(columns: int) -> int:
    """A pitch that keeps rows aligned, and neighbouring ones in different banks."""
    return (-(-columns // VECTOR) | 1) * VECTOR


def teams_in_a_block(members: int) -> int:
    """Teams of one have so little to do that a single subgroup would be too small a block."""
    return max(SUBGROUP // members, 1) * (1 + (members == 1))


class Team:
    """Member `m` has the rows `m`, `m + members` and so on, some of which may lie past the last."""

    def __init__(self, members: int, batch: Extent, n: int, strips: Extent = 1) -> None:
        self.members, self.teams, self.batch, self.n = members, teams_in_a_block(members), batch, n
        block, self.strip = k.blocks(extents.ceil_div(batch, self.teams), strips)
        self.number, self.member = k.threads(self.teams, members)
        self.first = block * self.teams
        self.exists = self.first + self.number < k.lift(batch)
        self.item = k.minimum(self.first + self.number, k.lift(batch) - 1)
        self.rows = [self.member + top for top in range(0, n, members)]
        self.clamped = [k.minimum(i, n - 1) for i in self.rows]

    def within(self, row: Scalar) -> Scalar:
        return clamped(k.lift(k.index(row)), self.n)

    def total(self, parts: Sequence[Value], combine: str) -> Value:
        """Of a value for each row."""
        nothing = collectives.neutral(combine, parts[0].dtype)
        own = (k.where(i < self.n, x, nothing) for i, x in zip(self.rows, parts, strict=True))
        total = functools.reduce(functools.partial(k.apply, combine), own)
        return collectives.exchange([total], combine, self.members)[0]

    def tile(self, rows: int, pitch: int, dtype: DType) -> "Tile":
        return Tile(self, k.shared(self.teams * (rows * pitch + VECTOR), dtype), rows, pitch)

    def staged(self, a: Source, room: "Tile") -> "Tile":
        """Each team's matrix of the flat array `a`, copied into the memory of a tile with room for it."""
        (thread, threads), n, size = schedules.team(), self.n, self.n**2
        tile = dataclasses.replace(room, pitch=padded(n) if n % VECTOR == 0 else n, gap=VECTOR * (n % 2 == 0))
        lanes = math.gcd(VECTOR, self.teams * size, extents.multiple(a.extents[0]))
        count, last = self.teams * size // lanes, k.lift(a.extents[0] // lanes) - 1

        def loaded(number: Scalar) -> Value:
            start = k.minimum(self.first * size // lanes + k.minimum(number, count - 1), last) * lanes
            return k.vector_of(lambda lane: a[start + lane], tile.dtype, lanes)

        own = [thread + before for before in range(0, count, threads)]
        for number, vector in zip(own, [*map(loaded, own)], strict=True):  # The loads are all in flight.
            for at in (place * lanes for place in k.below(number, count)):
                tile.memory[at + at // n * (tile.pitch - n) + at // size * tile.gap] = vector
        k.barrier()
        return tile

    def store(self, out: Sink, element: Callable[[Scalar, Scalar, Scalar], Value]) -> None:
        """Gives `element(i, j, team)` to a flat array."""
        (thread, threads), n, lanes = schedules.team(), self.n, math.gcd(VECTOR, self.n)
        k.barrier()
        for number in k.serial(
            thread, k.minimum(k.lift(self.batch) - self.first, self.teams) * n * n // lanes, threads
        ):
            row, left = divmod(number, n // lanes)
            held = Row([element(row % n, left * lanes + j, row // n) for j in range(lanes)]).held
            for lane in k.lanes(lanes):
                out[self.first * n * n + number * lanes + lane] = held[lane]


@dataclass(frozen=True)
class Tile:
    """A matrix for each team in shared memory. It is indexed by row, column and, for another's, team."""

    team: Team
    memory: k.Buffer
    rows: int
    pitch: int
    gap: int = VECTOR
    """Between the matrices, so that teams reach different banks."""

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def place(self, i: Scalar, j: Scalar, team: Scalar = None) -> Scalar:
        team = self.team.number if team is None else team
        return team * (self.rows * self.pitch + self.gap) + i * self.pitch + j

    def __getitem__(self, at: tuple[Scalar, ...]) -> Value:
        return self.memory[self.place(*at)]

    def __setitem__(self, at: tuple[Scalar, Scalar], x: Scalar) -> None:
        self.memory[self.place(*at)] = x

    def read(self, i: Scalar, count: int) -> Iterator[Value]:
        lanes = math.gcd(VECTOR, self.pitch)
        for j in range(0, count, lanes):
            vector = self.memory.vector(self.place(i, j), lanes)
            yield from (vector[lane] for lane in range(min(lanes, count - j)))

    def write(self, i: Scalar, values: Sequence[Value]) -> None:
        lanes = math.gcd(VECTOR, self.pitch)
        for j in range(0, len(values), lanes):
            self[i, j] = k.pack([values[min(j + lane, len(values) - 1)] for lane in range(lanes)])


class Row:
    """Numbers in registers."""

    def __init__(self, values: Iterable[Value]) -> None:
        values = list(values)
        self.held, self.length = k.local(len(values), values[0].dtype), len(values)
        self.set(values)

    def set(self, values: Sequence[Value]) -> None:
        for j, x in enumerate(values):
            self.held[j] = x

    def get(self, count: int | None = None) -> list[Value]:
        return [self.held[j] for j in range(self.length)[:count]]


def enter(schedule: tuple[Factor, int], a: Source) -> tuple[Team, Tile, Tile]:
    """The team, its matrix, and a tile that may take over that one's memory."""
    (query, members), n = schedule, extents.estimate(schedule[0].order)
    team = Team(members, query.batch, n, extents.ceil_div(query.columns, SIDES))
    room = team.tile(n, padded(n), dtypes.widened(query.dtype))
    return team, team.staged(a, room), room


@k.loop
def steps(count: int) -> Iterator[tuple[Scalar, int]]:
    """Each step of an elimination, and how many are known at compile time to have come before it."""
    length = -(-count // (_LOOPS * VECTOR)) * VECTOR
    for done in range(0, count, length):
        yield from ((step, done) for step in k.serial(done, min(done + length, count)))


def division(pivot: Value) -> Callable[[Value], Value]:
    """With no branch, where one reciprocal can serve all. Zero divides as 1 does."""
    pivot, size = k.where(pivot == 0, 1, pivot), abs(pivot)
    if not floats.has_instruction("reciprocal", pivot):
        return lambda x: x / pivot
    scale = k.where(size > _HUGE, 1 / _HUGE, k.where(size < 1 / _HUGE, _HUGE, k.convert(1, pivot.dtype)))
    pivot = k.where(size == math.inf, _HUGE**2, pivot * scale)
    return lambda x: floats.divided(x * scale, pivot, refined=True)


def subtract(
    rows: Sequence[Row], factors: Sequence[Value], pivots: Iterable[Value], done: int = 0, shift: int = 1
) -> None:
    """Takes from each row its multiple of the pivot's, and shifts it left. Rows have lost `done` columns.

    Each of `pivots` is used up before the next is fetched, or they would take as many registers as a row.
    """
    for j, pivot in enumerate(pivots):
        for row, factor in zip(rows, factors, strict=True):
            if j + shift < row.length - done:
                row.held[j] = k.fma(-factor, pivot, row.held[j + shift])
