"""What a group's memory accesses say about how to loop over it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accy.base import extents
from accy.base.extents import Expr, Extent, estimate
from accy.compiler import indexing
from accy.compiler.fuse import Space, producer
from accy.compiler.stages import Stage
from accy.tensor.node import Node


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
    terms: Axis
    along: bool
    """Whether neighbours in memory are terms of one row, so that lanes should be too."""
    transposed: bool
    """Whether a large array is read across its rows, which calls for square tiles."""
    itemsize: int
    """Of the widest elements that are streamed."""
    cost: int


class _Access(NamedTuple):
    position: Extent
    nbytes: int
    itemsize: int


def analyse(space: Space, stages: Sequence[Stage], outputs: Sequence[Node]) -> Domain:
    row, term = extents.symbol("%row", 0, space.rows - 1), extents.symbol("%term", 0, space.terms - 1)
    accesses = set(_accesses(space, stages, outputs, row, term))
    positions = [access.position for access in accesses]
    rows, terms = _runs(positions, row, space.rows), _runs(positions, term, space.terms)
    heaviest = max((access.nbytes for access in accesses), default=0)
    heavy = [access for access in accesses if access.nbytes and 8 * access.nbytes >= heaviest]

    def steps(symbol: Expr, axis: Axis) -> list[tuple[_Access, Extent | None]]:
        outer, inner = (
            extents.symbol("%outer", 0, axis.outer - 1),
            extents.symbol("%inner", 0, axis.inner - 1),
        )
        split = {symbol: outer * axis.inner + inner}
        return [
            (access, extents.stride(extents.substitute(access.position, split), inner)) for access in heavy
        ]

    def scattered_bytes(found: list[tuple[_Access, Extent | None]]) -> int:
        return sum(access.nbytes for access, step in found if step not in (0, 1, -1))

    across = (
        scattered_bytes(steps(row, rows))
        if space.rows != 1
        else 2 * sum(access.nbytes for access in heavy) + 1
    )
    along = space.terms != 1 and (scattered_bytes(steps(term, terms)), estimate(rows.inner)) < (
        across,
        estimate(terms.inner),
    )
    transposed = any(step is not None and abs(estimate(step)) >= 16 for _, step in steps(row, rows))
    itemsize = max((access.itemsize for access in heavy), default=4)
    return Domain(
        rows, terms, along, transposed, itemsize, sum(stage.cost for stage in stages) + 2 * len(heavy)
    )


def _accesses(
    space: Space, stages: Sequence[Stage], outputs: Sequence[Node], row: Expr, term: Expr
) -> Iterator[_Access]:
    own, wide = {stage.node for stage in stages}, space.position(row, term)
    for stage in stages:
        position = wide if space.is_wide(stage) else row
        index = indexing.unflatten(position, stage.domain)
        values = {symbol: i for symbol, i in zip(stage.index, index, strict=True) if isinstance(symbol, Expr)}
        touched = [(x, extents.substitute(at, values)) for x, at in stage.reads if producer(x) not in own]
        touched += [(stage.node, row if stage.reduces else position)] * (stage.node in outputs)
        for x, at in touched:
            elements = min(estimate(x.type.size), estimate(extents.size(stage.domain)))
            yield _Access(at, elements * x.dtype.itemsize, x.dtype.itemsize)
        yield from (_Access(extents.substitute(counter, values), 0, 0) for counter in stage.counters)


def _runs(positions: Sequence[Extent], symbol: Expr, length: Extent) -> Axis:
    """Splits `length` at the smallest number that an access divides `symbol` by."""
    splits = [Axis(1, length)]
    pending = [atom for position in positions for atom in extents.atoms(position)]
    while pending:
        atom = pending.pop()
        if atom.kind != "symbol" and extents.depends(atom.a, symbol):
            pending += extents.atoms(atom.a)
            outer = extents.exact_quotient(length, atom.b)
            if atom.kind in ("//", "%") and outer is not None and extents.stride(atom.a, symbol) == 1:
                splits.append(Axis(outer, atom.b))
    return min(splits, key=lambda axis: (estimate(axis.inner), str(axis.inner)))
