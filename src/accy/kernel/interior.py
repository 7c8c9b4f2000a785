"""Gives a vector loop that tests its indices a second copy, with no tests, for the interior of its arrays.

Padding, shifting and joining arrays makes every lane compare its index with their ends, yet most vectors
lie wholly on one side of each. A few scalar comparisons find those, and they then need no branch and no mask.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from accy.base import dtypes, extents
from accy.base.extents import Expr, Extent, estimate
from accy.kernel import ir
from accy.kernel.ir import Block, Constant, For, If, Kernel, Op, Operand, Register, Statement

# A loop that runs for fewer elements in all is not worth the time that its copy takes to compile.
_FEWEST_ELEMENTS = 2**14

# A test has a usual outcome if that is the same with every counter so many eighths through its range.
_EIGHTHS = 2, 4, 6


def split_interior(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, body=_outside(kernel.body, estimate(kernel.blocks)))


def _outside(block: Block, times: int) -> Block:
    statements: list[Statement] = []
    for statement in block:
        repeats = times * (_typical(statement.count, 4) if isinstance(statement, For) else 1)
        if not isinstance(statement, For) or not statement.lanes:
            statements.append(ir.with_blocks(statement, functools.partial(_outside, times=repeats)))
        elif repeats >= _FEWEST_ELEMENTS and statement.count == statement.lanes:
            statements += _Interior(statement).split()
        else:
            statements.append(statement)
    return tuple(statements)


def _typical(e: Extent, eighths: int) -> int:
    """`e` with each of the kernel's own symbols so far through its range, and the lengths as estimated."""
    values: dict[Expr, Extent] = {}
    for symbol in extents.symbols(e):
        (atom,) = extents.atoms(symbol)
        if atom.text.startswith("%"):
            low, high = (_typical(end, eighths) for end in (atom.a, atom.b))
            values[symbol] = low + (high - low + 1) * eighths // 8
    return extents.at_hints(extents.substitute(e, values))


class _Interior:
    def __init__(self, loop: For) -> None:
        self.loop = loop
        self.definitions: dict[Expr, Extent] = {}
        self.unknown: set[Expr] = set()
        """The symbols that the body takes from data."""
        self.outcomes: dict[Operand, bool] = {}
        self.margins: dict[Extent, int] = {}
        """The usual outcomes all hold if each of these keys, plus its value, is negative."""
        self.masks_saved = 0

    def split(self) -> list[Statement]:
        if not any(isinstance(statement, If) for statement in self.loop.body):
            return [self.loop]
        interior = dataclasses.replace(self.loop, body=tuple(self.specialised(self.loop.body)))
        if not self.masks_saved:
            return [self.loop]
        statements: list[Statement] = []
        inside: Operand = ir.TRUE
        for varying, fixed in self.margins.items():
            holds, both = Register(dtypes.bool_), Register(dtypes.bool_)
            statements.append(Op("less", (holds,), (ir.index_operand(varying), ir.index_operand(-fixed))))
            statements.append(Op("bitwise_and", (both,), (inside, holds)))
            inside = both
        return [*statements, If(inside, (interior,), (self.loop,))]

    def specialised(self, block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, If) and statement.condition in self.outcomes:
                taken = statement.then if self.outcomes[statement.condition] else statement.otherwise
                yield from self.specialised(taken)
            elif isinstance(statement, Op) and (outcome := self.outcome(statement)) is not None:
                self.outcomes[statement.results[0]] = outcome
                known = Constant(dtypes.bool_, outcome)
                yield Op("select", statement.results, (ir.TRUE, known, known))
            else:
                yield statement

    def outcome(self, op: Op) -> bool | None:
        """What a test gives in the interior."""
        given: list[Any] = [x.value if isinstance(x, Constant) else x for x in op.operands]
        indices = [extents.substitute(x, self.definitions) for x in given if type(x) in (int, Expr)]
        steady = len(indices) == len(op.operands) and self.unknown.isdisjoint(extents.symbols(*indices))
        if op.name == "bind" and steady:
            self.definitions[op.results[0]] = indices[0]  # type: ignore[index]
        elif op.name == "bitwise_and" and all(x in self.outcomes for x in op.operands):
            return all(self.outcomes[x] for x in op.operands)
        elif op.name in ("less", "less_equal") and steady and any(isinstance(x, Expr) for x in op.operands):
            return self.usual_sign(indices[0] - indices[1] - (op.name == "less_equal"))
        else:
            self.unknown.update(x for x in op.results if isinstance(x, Expr))
        return None

    def usual_sign(self, gap: Extent) -> bool | None:
        """Whether `gap` is usually negative. The interior is where that is so in every lane."""
        lane = self.loop.counter
        step, signs = extents.stride(gap, lane), {_typical(gap, eighths) < 0 for eighths in _EIGHTHS}
        if not isinstance(step, int) or len(signs) > 1 or max(map(abs, extents.bounds(gap))) >= 2**62:
            return None
        (negative,) = signs
        margin = gap if negative else -gap - 1
        worst = extents.substitute(margin, {lane: (self.loop.lanes - 1) * (negative == (step > 0))})
        fixed = extents.terms(worst).get((), 0)
        self.margins[worst - fixed] = max(fixed, self.margins.get(worst - fixed, fixed))
        self.masks_saved += step != 0
        return negative
