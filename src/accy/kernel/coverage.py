"""Proves that a kernel writes every element of an output, which then need not be cleared first.

It reads the kernel's *outline*: the same body, with each shared loop as a plain loop under a guard. A store
covers its buffer if each index counts through its axis in mixed radix, under no guard but the axis's end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from accy.base import extents
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.checks import Facts
from accy.kernel.ir import Address, Block, For, If, Kernel, Memory, Need, Op


def overwritten(outline: Kernel) -> set[Memory]:
    """The buffers whose every element the kernel writes, and which it never reads."""
    read = {op.address.memory for op in ir.ops(outline.body) if op.name in ("load", "peek", "atomic")}
    facts = Facts(outline)

    def stores(block: Block, guards: Sequence[Extent | None], counts: Mapping[Expr, Extent]) -> set[Memory]:
        found: set[Memory] = set()
        for statement in block:
            match statement:
                case Op("store", _, (Address(memory), *_), {"needs": needs, "lanes": 1}):
                    whole = extents.size([need.high + 1 for need in needs]) == memory.size
                    if whole and _covers(needs, guards, counts):
                        found.add(memory)
                case If(condition, then, otherwise):
                    found |= stores(then, [*guards, *facts.of(condition, True)], counts)
                    if otherwise:
                        found |= stores(then, guards, counts) & stores(otherwise, guards, counts)
                case For(counter, count, body):
                    found |= stores(body, guards, {**counts, counter: count})
        return found

    return stores(outline.body, [], {}) - read


def _covers(needs: Sequence[Need], guards: Sequence[Extent | None], counts: Mapping[Expr, Extent]) -> bool:
    digits = [atom.expr for need in needs for atom in extents.atoms(need.position)]
    ends = [need.high - need.position for need in needs]
    return (
        len(set(digits)) == len(digits)
        and all(guard in ends for guard in guards)
        and all(counter in digits or extents.at_most(1, count) for counter, count in counts.items())
        and all(_counts_through(need, counts) for need in needs)
    )


def _counts_through(need: Need, counts: Mapping[Expr, Extent]) -> bool:
    reach: Extent = 1
    for monomial, stride in sorted(extents.terms(need.position).items(), key=lambda term: term[1]):
        if len(monomial) != 1 or stride != reach or monomial[0].expr not in counts:
            return False
        reach *= counts[monomial[0].expr]
    return extents.at_most(need.high + 1, reach)
