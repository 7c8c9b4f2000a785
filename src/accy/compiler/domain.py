"""What a group's memory accesses say about how to loop over it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accy.base import extents
from accy.base.extents import Expr, Extent, estimate
from accy.compiler import indexing
from accy.compiler.fuse import Space, producer
from accy.compiler.stages import Stage
from accy.tensor.node import Node

# An array with less than one part in so many of the largest one's bytes has no say in the loop order.
_NEGLIGIBLE = 8

# With a step of so many elements, each one is in a cache line of its own.
_LONG_STEP = 16

# A run of so many elements repays a masked step at its end.
_LINE = 96


class Axis(NamedTuple):
    """`outer` runs of `inner` positions. Along a run, every access moves in steady steps."""

    outer: Extent
    inner: Extent

    @property
    def size(self) -> Extent:
        return self.outer * self.inner

    def whole(self) -> Axis:
        return Axis(1, self.size)


@dataclass(frozen=True)
class Domain:
    rows: Axis
    lines: Axis
    """`rows` again, with runs that are long enough for a few vectors. Shorter ones may lie within them."""
    terms: Axis
    along: bool
    """Whether neighbours in memory are terms of one row, so that lanes should be too."""
    transposed: bool
    """Whether a large array is read across its rows, which calls for square tiles."""
    itemsize: int
    """Of the widest elements that are streamed."""
    streams: int
    """How many arrays are read or written at the position of each term, if rows lie end to end."""
    cost: int
    revisits: bool
    """Whether a row is swept again once it has been reduced."""
    only_reduces: bool
    """Whether nothing is kept or stored for each term."""
    band: int
    """If set, whoever takes a row takes the whole band of so many."""
    period: int = 1
    """So many neighbouring lanes share their work, as the words of one block of random bits do."""
    channels: int = 0
    """If set, so few rows take turns in memory, as they do in a sum over the pixels of an image."""
    skipping: int = 0
    """How many accesses to large arrays skip a few elements from row to row, as a pool's windows do."""
    rereads: int = 1
    """How many positions there are for each element of the largest array: many, if a window slides."""
    moved: int = 0
    """The bytes of large arrays that are read or written at each position."""


class _Access(NamedTuple):
    array: Node | None
    position: Extent
    nbytes: int
    itemsize: int


def analyse(space: Space, stages: Sequence[Stage], outputs: Sequence[Node]) -> Domain:
    row, term = extents.symbol("%row", 0, space.rows - 1), extents.symbol("%term", 0, space.terms - 1)
    accesses = set(_accesses(space, stages, outputs, row, term))
    rows, terms = _runs(accesses, row, space.rows), _runs(accesses, term, space.terms)
    heaviest = max((access.nbytes for access in accesses), default=0)
    heavy = [access for access in accesses if access.nbytes and _NEGLIGIBLE * access.nbytes >= heaviest]

    def steps(symbol: Expr, axis: Axis) -> list[tuple[_Access, Extent | None]]:
        outer = extents.symbol("%outer", 0, axis.outer - 1)
        inner = extents.symbol("%inner", 0, axis.inner - 1)
        split = {symbol: outer * axis.inner + inner}
        return [(x, extents.stride(extents.substitute(x.position, split), inner)) for x in heavy]

    def scattered_bytes(symbol: Expr, axis: Axis) -> int:
        return sum(access.nbytes for access, step in steps(symbol, axis) if step not in (0, 1, -1))

    row_period, term_period = _period(accesses, row), _period(accesses, term)
    along = space.terms != 1
    if along and space.rows != 1 and not space.band:
        # Lanes go where fewer bytes are scattered; failing that, where they share more; or on longer runs.
        by_terms = scattered_bytes(term, terms), row_period, estimate(rows.inner)
        by_rows = scattered_bytes(row, rows), term_period, estimate(terms.inner)
        along = by_terms < by_rows
    row_steps = [abs(estimate(step)) for _, step in steps(row, rows) if step is not None]
    transposed, skipping = any(n >= _LONG_STEP for n in row_steps), sum(1 < n < _LONG_STEP for n in row_steps)
    flat = row * space.terms + term if space.rows != 1 else term
    streams = sum(access.position == flat for access in accesses) if space.reduced[-1:] == (True,) else 0
    itemsize = max((access.itemsize for access in heavy), default=4)
    cost = sum(stage.cost for stage in stages) + 2 * len(heavy)
    period = term_period if along else row_period
    level = levels(stages)
    revisits = any(space.is_wide(stage) and level[stage.node] > stage.reduces for stage in stages)
    only_reduces = all(stage.reduces for stage in stages if space.is_wide(stage))
    lines = _runs(accesses, row, space.rows, _LINE)
    traits = itemsize, streams, cost, revisits, only_reduces, space.band, period, _channels(space)
    rereads = estimate(space.rows * space.terms) * itemsize // max(1, heaviest)
    moved = sum(access.itemsize for access in heavy)
    return Domain(rows, lines, terms, along, transposed, *traits, skipping, rereads, moved)


def _channels(space: Space) -> int:
    is_inner = space.reduced in ((True, False), (False, True, False))
    return (
        estimate(space.shape[-1]) if is_inner and space.shape[-1] in range(indexing.MOST_CHANNELS + 1) else 0
    )


def levels(stages: Sequence[Stage]) -> dict[Node, int]:
    """How many reductions, one after another, each stage's value waits for."""
    found: dict[Node, int] = {}
    for stage in stages:
        found[stage.node] = max((found.get(x, 0) for x, _ in stage.reads), default=0) + stage.reduces
    return found


def _accesses(
    space: Space, stages: Sequence[Stage], outputs: Sequence[Node], row: Expr, term: Expr
) -> Iterator[_Access]:
    own, wide = {stage.node for stage in stages}, space.position(row, term)
    for stage in stages:
        position = wide if space.is_wide(stage) else row
        index = indexing.unflatten(position, stage.domain)
        values = {symbol: i for symbol, i in zip(stage.index, index, strict=True) if isinstance(symbol, Expr)}
        touched = [(x, extents.substitute(at, values)) for x, at in stage.reads if producer(x) not in own]
        stored = stage.node in outputs and not space.tallies(stage)
        touched += [(stage.node, row if stage.reduces else position)] * stored
        for x, at in touched:
            elements = min(estimate(x.type.size), estimate(extents.size(stage.domain)))
            yield _Access(x, at, elements * x.dtype.itemsize, x.dtype.itemsize)
        yield from (_Access(None, extents.substitute(counter, values), 0, 0) for counter in stage.counters)


def _divisors(accesses: Iterable[_Access], symbol: Expr) -> Iterator[tuple[_Access, Extent]]:
    """The numbers that each access divides `symbol` by."""
    pending = [(access, atom) for access in accesses for atom in extents.atoms(access.position)]
    while pending:
        access, atom = pending.pop()
        if atom.kind != "symbol" and extents.depends(atom.a, symbol):
            pending += [(access, inner) for inner in extents.atoms(atom.a)]
            if atom.kind in ("//", "%") and extents.stride(atom.a, symbol) == 1:
                yield access, atom.b
            elif atom.kind == "%":  # A quotient wraps round at a multiple of its own divisor.
                whole = (x for x in extents.atoms(atom.a) if x.kind == "//" and x.a == symbol)
                yield from ((access, x.b * atom.b) for x in whole if atom.a == symbol // x.b)


def _is_period(access: _Access, divisor: Extent) -> bool:
    """Whether it touches no memory and repeats within any vector, so that it has no need to end a run."""
    return not access.nbytes and divisor in (2, 4)


def _period(accesses: Iterable[_Access], symbol: Expr) -> int:
    return max((estimate(n) for access, n in _divisors(accesses, symbol) if _is_period(access, n)), default=1)


def _runs(accesses: Iterable[_Access], symbol: Expr, length: Extent, least: int = 0) -> Axis:
    """Splits `length` at the smallest number, from `least` on, that an access divides `symbol` by."""
    splits = [Axis(1, length)]
    for access, inner in _divisors(accesses, symbol):
        is_run = estimate(inner) >= least and not _is_period(access, inner)
        if is_run and (outer := extents.exact_quotient(length, inner)) is not None:
            splits.append(Axis(outer, inner))
    return min(splits, key=lambda axis: (estimate(axis.inner), str(axis.inner)))
