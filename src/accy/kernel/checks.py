"""Bounds checks for kernels that users write.

An access that its indices' ranges and the branches around it do not prove safe is put under a test. If that
fails, the access is skipped, a load gives 0, and a `fail` op says so. The simulator stops there. On other
targets each `fail` becomes a store to a flag, for which the plan raises an error.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from accy.base import dtypes, extents
from accy.base.errors import KernelError
from accy.base.extents import Extent
from accy.base.location import Location
from accy.kernel import buffers, control, ir
from accy.kernel.builder import Builder, current
from accy.kernel.hardware import Target
from accy.kernel.ir import (
    Address,
    Block,
    Constant,
    For,
    If,
    Kernel,
    Memory,
    Need,
    Op,
    Operand,
    Register,
    While,
    cannot_wrap,
)
from accy.kernel.values import Value, convert, emit

# Ops whose accesses the hardware works out by itself.
_UNCHECKABLE = (
    *("map_tiles", "copy_tile", "warpgroup_product", "warpgroup_accumulate"),
    *("open_gate", "cluster_barrier", "arrive", "await_phase"),
)


class Failure(NamedTuple):
    message: str
    location: Location | None


class Facts:
    """What a condition's outcome says about indices, as extents that are not negative."""

    def __init__(self, kernel: Kernel) -> None:
        self.definitions = {x: op for op in ir.ops(kernel.body) for x in op.results}

    def of(self, condition: Operand, holds: bool) -> Iterator[Extent | None]:
        """A None among them means that the outcome also depends on something else."""
        op = self.definitions.get(condition) if isinstance(condition, Register) else None
        sides = [ir.extent_of(x) for x in op.operands] if op else []
        match op:
            case Op("less" | "less_equal") if None not in sides and all(map(cannot_wrap, sides)):
                gap = sides[1] - sides[0] - (op.name == "less")
                yield gap if holds else -gap - 1
            case Op("invert", _, (x,)):
                yield from self.of(x, not holds)
            case Op("bitwise_and" | "bitwise_or", _, (a, b)) if holds == (op.name == "bitwise_and"):
                yield from (*self.of(a, holds), *self.of(b, holds))
            case Op("select", _, (a, b, Constant(value=other))) if other != holds:
                yield from (*self.of(a, True), *self.of(b, holds))
            case Op("select", _, (a, Constant(value=other), b)) if other != holds:
                yield from (*self.of(a, False), *self.of(b, holds))
            case Op("equal", _, (x, Constant(value=wanted))):
                # This is how `break`, `continue` and `return` are asked for.
                yield from self.choosing(x, wanted, holds)
            case _:
                yield None

    def choosing(self, x: Operand, wanted: Any, holds: bool) -> Iterator[Extent | None]:
        match self.definitions.get(x) if isinstance(x, Register) else None:
            case Op("select", _, (test, Constant(value=a), Constant(value=b))) if a != b and wanted in (a, b):
                return self.of(test, holds == (wanted == a))
        return self.of(x, holds == bool(wanted)) if ir.dtype_of(x) == dtypes.bool_ else iter([None])


def checked(kernel: Kernel, target: Target) -> Kernel:
    with Builder.resuming(kernel, target, "c") as builder:
        builder.statements += _Checker(kernel).block(kernel.body, ())
    return builder.kernel()


class _Checker:
    def __init__(self, kernel: Kernel) -> None:
        self.facts = Facts(kernel)
        self.stops: list[buffers.Buffer] = []
        """For each `while` around here, the variable that ends it once a check has failed."""

    def block(self, block: Block, known: Sequence[Extent | None]) -> Block:
        with current().collecting() as statements:
            for statement in block:
                match statement:
                    case Op():
                        self.op(statement, [fact for fact in known if fact is not None])
                    case If(condition, then, otherwise):
                        then = self.block(then, [*known, *self.facts.of(condition, True)])
                        otherwise = self.block(otherwise, [*known, *self.facts.of(condition, False)])
                        statements.append(If(condition, then, otherwise))
                    case For(counter, count, body, lanes):
                        statements.append(
                            For(counter, count, self.block(body, [*known, count - 1 - counter]), lanes)
                        )
                    case While():
                        self.repeat(statement, known)
        return tuple(statements)

    def repeat(self, loop: While, known: Sequence[Extent | None]) -> None:
        """A search that has run off its buffer would read 0 for ever. Threads that act together go on."""
        alone = not any(ir.has_lanes(x) or ir.is_collective(x) for x in ir.walk([loop]))
        stop, outer = buffers.local(1, dtypes.bool_), self.stops
        stop[0] = False
        self.stops = [*outer, stop] if alone else outer
        test, body = self.block(loop.test, known), self.block(loop.body, known)
        self.stops = outer

        def goes_on() -> Value:
            current().statements += test
            return Value(loop.condition) & ~stop[0]  # type: ignore[arg-type]

        control.repeat_while(goes_on, lambda: current().statements.extend(body))

    def op(self, op: Op, known: Sequence[Extent]) -> None:
        builder = current()
        builder.location = op.location
        if op.name in _UNCHECKABLE and "fail" not in builder.target.features:
            raise KernelError(
                f"{op.name} cannot be bounds-checked; define the kernel with checked=False", op.location
            )
        needs: Sequence[Need] = op.attributes.get("needs") or _needs(op)
        tests = [(need, test) for need in needs if (test := _test(need, known, op)) is not None]
        op = dataclasses.replace(op, attributes={k: v for k, v in op.attributes.items() if k != "needs"})
        if not tests:
            builder.statements.append(op)
        elif op.name in ("bind", "load_fragments"):  # These must run, so they get an index that is in range.
            (need, test), (x,) = tests[0], op.operands
            for each, holds in tests:
                control.branch(holds, lambda: None, lambda each=each: self.fail(each))  # type: ignore[misc]
                test &= holds
            safe = emit("select", dtypes.int64, test, _value(need.position), _value(need.low)).operand
            if isinstance(x, Address):
                safe = Address(x.memory, builder.bind(safe, need.low, need.high))  # type: ignore[assignment]
            builder.statements.append(dataclasses.replace(op, operands=(safe,)))
        elif (found := self.guarded(op, tests)) is not None:
            builder.define(op.results[0], found.operand)

    def guarded(self, op: Op, tests: Sequence[tuple[Need, Value]]) -> Value | None:
        if not tests:
            results = tuple(Register(ir.dtype_of(x), ir.lanes_of(x)) for x in op.results)
            current().statements.append(dataclasses.replace(op, results=results))
            return Value(results[0]) if results else None
        (need, test), *rest = tests

        def skipped() -> Value | None:
            self.fail(need)
            return convert(0, ir.dtype_of(op.results[0])) if op.results else None

        return control.branch(test, lambda: self.guarded(op, rest), skipped)

    def fail(self, need: Need) -> None:
        current().effect("fail", *map(ir.index_operand, need[:3]), what=need.what)
        for stop in self.stops:
            stop[0] = True


def _needs(op: Op) -> list[Need]:
    """The needs of ops that take addresses, and not indices."""
    if op.name not in ("copy_async", "load_fragments"):
        return []
    count, found = op.attributes.get("count", 8), []
    for position, x in enumerate(op.operands):
        if isinstance(x, Address):
            offset, name = x.offset, x.memory.name or "a shared array"
            if position == 1:  # The source of a copy, which counts only if it is present.
                present = emit("select", dtypes.int64, Value(op.operands[2]), _value(offset), _value(0))  # type: ignore[arg-type]
                offset = current().bind(present.operand, *dtypes.limits(dtypes.int64))
            found.append(Need(offset, 0, x.memory.size - count, f"the start of {count} elements of {name}"))
            found.append(Need(x.offset % count, 0, 0, f"the misalignment of {count} elements of {name}"))
    return found


def _value(e: Extent) -> Value:
    return convert(e, dtypes.int64)


def _times(e: Extent, part: Extent) -> int:
    """How many times `part` must be taken from `e` to cancel a term; at least once."""
    terms = extents.terms(e)
    return max([1, *(terms.get(monomial, 0) // c for monomial, c in extents.terms(part).items() if monomial)])


def _test(need: Need, known: Sequence[Extent], op: Op) -> Value | None:
    """Whether the need is met, or None if it is sure to be."""

    def proved(gap: Extent) -> bool:
        gaps = (extents.substitute(gap - _times(gap, fact) * fact, {}) for fact in (0, *known))
        return cannot_wrap(need.position) and any(extents.at_most(0, gap) for gap in gaps)

    index, low, high = map(_value, need[:3])
    above, under = proved(need.position - need.low), proved(need.high - need.position)
    if not above and not under and need.low == 0 and extents.at_most(-1, need.high):
        return emit("less", dtypes.bool_, *(x.bitcast(dtypes.uint64) for x in (index, _value(need.high + 1))))
    tests = [
        emit("less_equal", dtypes.bool_, *pair)
        for pair, sure in (((low, index), above), ((index, high), under))
        if not sure
    ]
    return tests[0] & tests[1] if len(tests) == 2 else tests[0] if tests else None


def flagged(kernel: Kernel) -> tuple[Kernel, tuple[Failure, ...]]:
    """Gives the kernel one more buffer for each way that it can fail, which it sets instead."""
    flags: dict[Failure, Memory] = {}

    def replaced(op: Op) -> Block:
        if op.name != "fail":
            return (op,)
        message = f"in the kernel {kernel.name}, {op.attributes['what']} is out of range"
        failure = Failure(message, op.location)
        flag = flags.setdefault(failure, Memory("global", dtypes.int32, 1, name="flag"))
        operands = Address(flag, 0), Constant(dtypes.int32, 1)
        return (Op("store", (), operands, {"lanes": 1, "rare": True}, op.location),)

    body = ir.with_ops(kernel.body, replaced)
    return dataclasses.replace(kernel, buffers=(*kernel.buffers, *flags.values()), body=body), tuple(flags)
