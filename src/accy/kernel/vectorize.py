"""Turns every `lanes` loop into straight-line vector code.

A value is *varying* if it can differ between lanes; the rest stay scalars and are computed once. A varying
address that steps by one becomes a plain vector access. A varying branch runs each arm under a mask, and
only if some lane takes it, so the scalar code inside is as safe as it was. What groups of neighbouring lanes
have in common, such as anything computed from `lane // 3`, is held in a narrower vector with a lane a group.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.ir import (
    Address,
    Block,
    Constant,
    For,
    If,
    Kernel,
    Memory,
    Op,
    Operand,
    Register,
    Statement,
    While,
)

_FALSE = Constant(dtypes.bool_, False)

# Loading this many vectors and permuting them is still cheaper than one gather.
_WINDOW_VECTORS = 4

_LINE_BYTES = 64

Runs: TypeAlias = Sequence[tuple[Extent, Sequence[int]]]
"""Offsets, each with the lanes that take the consecutive elements from there on."""


def _halves(runs: Runs) -> tuple[Runs, Runs]:
    return runs[: len(runs) // 2], runs[len(runs) // 2 :]


def _lanes_in(runs: Runs) -> list[int]:
    return sorted(lane for _, lanes in runs for lane in lanes)


def vectorize(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, body=_outside(kernel.body))


def _outside(block: Block) -> Block:
    statements: list[Statement] = []
    for statement in block:
        match statement:
            case For(counter, count, body, lanes) if lanes:
                statements += _as_vectors(counter, count, body, lanes)
            case For(counter, count, body):
                statements.append(For(counter, count, _outside(body)))
            case If(condition, then, otherwise):
                statements.append(If(condition, _outside(then), _outside(otherwise)))
            case While(test, condition, body):
                statements.append(While(_outside(test), condition, _outside(body)))
            case _:
                statements.append(statement)
    return tuple(statements)


def _as_vectors(counter: Expr, count: Extent, body: Block, width: int) -> Sequence[Statement]:
    """Where the body has loops, its variables are taken to be the same in all lanes until shown otherwise."""
    everything = list(ir.walk(body))
    declared = (op.operands[0] for op in everything if isinstance(op, Op) and op.name == "declare")
    has_loops = any(isinstance(statement, For) for statement in everything)
    uniform = {x.memory for x in declared if has_loops and isinstance(x, Address)}
    while True:
        lanes = _Lanes(counter, width, set(uniform))
        statements = lanes.loop(count, body)
        if lanes.uniform == uniform:
            return statements
        uniform = lanes.uniform


class _Lanes:
    """Rewrites the body of one `lanes` loop."""

    def __init__(self, lane: Expr, width: int, uniform: set[Memory]) -> None:
        self.lane, self.width, self.uniform = lane, width, uniform
        self.declared_under: dict[Memory, Operand | None] = {}
        self.statements: list[Statement] = []
        self.mask: Operand | None = None
        self.vectors: dict[Register, Register] = {}
        self.widened: dict[Memory, Memory] = {}
        self.declared_under: dict[Memory, Operand | None] = {}
        """The mask of the only lanes that ever read each widened memory. Under it, accesses need none."""
        self.varying_symbols = set(extents.atoms(lane))
        self.definitions: dict[Expr, Extent] = {}
        self.lanes_of_groups: dict[Expr, int] = {}
        """For each symbol that numbers groups of neighbouring lanes, how many groups there are."""

    def loop(self, count: Extent, body: Block) -> Sequence[Statement]:
        self.statements.append(Op("lane_ids", (self.lane,), (), {"lanes": self.width}))
        numbering = len(self.statements)
        if count == self.width:
            self.block(body)
        else:
            mask = self.vector("less", dtypes.bool_, self.lane, ir.index_operand(count))
            self.masked(mask, lambda: self.block(body))
        self.statements[numbering:numbering] = (
            Op("lane_ids", (group,), (), {"lanes": lanes}) for group, lanes in self.lanes_of_groups.items()
        )
        return self.statements

    # Building blocks

    def vector(
        self, name: str, dtype: DType, *operands: Operand, lanes: int = 0, **attributes: Any
    ) -> Register:
        result = Register(dtype, lanes or self.width)
        self.statements.append(Op(name, (result,), operands, attributes))
        return result

    def nested(self, build: Callable[[], None], mask: Operand | None) -> Block:
        outer = self.statements, self.mask
        self.statements, self.mask = [], mask
        build()
        inner = tuple(self.statements)
        self.statements, self.mask = outer
        return inner

    def within_mask(self, condition: Operand) -> Operand:
        return (
            condition
            if self.mask is None
            else self.vector("select", dtypes.bool_, self.mask, condition, _FALSE)
        )

    def any(self, mask: Operand) -> Register:
        return self.vector("reduce_lanes", dtypes.bool_, mask, lanes=1)

    def masked(self, condition: Operand, build: Callable[[], None]) -> None:
        mask = self.within_mask(condition)
        self.statements.append(If(self.any(mask), self.nested(build, mask)))

    def rewritten(self, x: Operand) -> Operand:
        if isinstance(x, Address):
            offset = extents.substitute(x.offset, self.definitions) if self.definitions else x.offset
            if x.memory in self.widened:
                return Address(self.widened[x.memory], offset * self.width + self.lane)
            return Address(x.memory, offset)
        return self.spread(self.vectors.get(x, x), self.width) if isinstance(x, Register) else x

    def varies(self, x: Operand | Extent) -> bool:
        if isinstance(x, Address):
            x = x.offset
        if isinstance(x, Expr):
            varying = self.varying_symbols
            return any(atom in varying or not varying.isdisjoint(atom.symbols) for atom in extents.atoms(x))
        return isinstance(x, Register) and x.lanes > 1

    def result(self, scalar: Register, lanes: int = 0) -> Register:
        return self.vectors.setdefault(scalar, Register(scalar.dtype, lanes or self.width))

    # Groups of lanes

    def spread(self, x: Register, lanes: int) -> Register:
        """A value that has a lane for each group, with each repeated to fill `lanes`."""
        if x.lanes in (1, lanes):
            return x
        pattern = tuple(lane * x.lanes // lanes for lane in range(lanes))
        return self.vector("permute", x.dtype, x, x, lanes=lanes, pattern=pattern)

    def by_groups(self, e: Extent, lanes: int) -> Extent | None:
        """`e` in terms of the number of a lane's group, if with `lanes` equal groups that is all it needs."""
        size = self.width // lanes
        group = extents.symbol(f"{self.lane}.of{lanes}", 0, lanes - 1)
        member = extents.symbol(f"{self.lane}.member", 0, size - 1)
        e = extents.substitute(extents.substitute(e, self.definitions), {self.lane: size * group + member})
        if extents.depends(e, member) or self.varies(e):
            return None
        self.lanes_of_groups[group] = lanes
        return e

    def lanes_needed(self, x: Operand) -> int:
        if isinstance(x, Register):
            return self.vectors.get(x, x).lanes
        if not isinstance(x, Expr) or not self.varies(x):
            return 1
        atoms = extents.atoms(extents.substitute(x, self.definitions))
        sizes = [atom.b for atom in atoms if atom.kind == "//" and isinstance(atom.b, int)]
        counts = (self.width // size for size in sizes if size < self.width and self.width % size == 0)
        return next((lanes for lanes in counts if self.by_groups(x, lanes) is not None), self.width)

    def narrowly(self, op: Op) -> bool:
        """Adds a varying op in as few lanes as its operands allow, if that is not all of them."""
        lanes = math.lcm(*map(self.lanes_needed, op.operands))
        if lanes in (1, self.width):
            return False
        operands: list[Operand] = []
        for x in op.operands:
            if isinstance(x, Expr) and self.varies(x):
                x = ir.index_operand(self.by_groups(x, lanes) or 0)
            operands.append(self.spread(self.vectors.get(x, x), lanes) if isinstance(x, Register) else x)
        self.statements.append(self.widen(op, lanes, operands=tuple(operands)))
        return True

    # Control flow

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Op():
                    self.op(statement)
                case If():
                    self.branch(statement)
                case For():
                    self.count(statement)
                case While():
                    self.repeat(statement)

    def branch(self, statement: If) -> None:
        condition = self.rewritten(statement.condition)
        if not self.varies(condition):
            then = self.nested(lambda: self.block(statement.then), self.mask)
            otherwise = self.nested(lambda: self.block(statement.otherwise), self.mask)
            self.statements.append(If(condition, then, otherwise))
            return
        self.masked(condition, lambda: self.block(statement.then))
        if statement.otherwise:
            self.masked(
                self.vector("invert", dtypes.bool_, condition), lambda: self.block(statement.otherwise)
            )

    def count(self, loop: For) -> None:
        """A loop whose length varies runs as long as its longest lane."""
        if not self.varies(loop.count):
            self.statements.append(
                For(loop.counter, loop.count, self.nested(lambda: self.block(loop.body), self.mask))
            )
            return
        count, everyone = ir.index_operand(loop.count), Constant(dtypes.bool_, True)
        counts = self.vector("select", dtypes.int64, self.mask or everyone, count, ir.index_operand(0))
        longest = extents.symbol(f"{loop.counter}.longest", *extents.bounds(extents.maximum(loop.count, 0)))
        self.statements.append(
            Op("bind", (longest,), (self.vector("reduce_lanes", dtypes.int64, counts, lanes=1),))
        )

        def step() -> None:
            self.masked(self.vector("less", dtypes.bool_, loop.counter, count), lambda: self.block(loop.body))

        self.statements.append(For(loop.counter, longest, self.nested(step, self.mask)))

    def repeat(self, loop: While) -> None:
        """Lanes drop out of the mask as their condition fails."""
        running = Address(Memory("private", dtypes.bool_, self.width), 0)
        lanes = {"lanes": self.width}
        self.statements.append(Op("declare", (), (running,)))
        self.statements.append(Op("store", (), (running, self.mask or Constant(dtypes.bool_, True)), lanes))
        found: list[Operand] = []

        def test() -> None:
            self.mask = self.vector("load", dtypes.bool_, running)
            self.block(loop.test)
            mask = self.within_mask(self.rewritten(loop.condition))
            self.statements.append(Op("store", (), (running, mask), lanes))
            found.extend((mask, self.any(mask)))

        testing = self.nested(test, self.mask)
        self.statements.append(While(testing, found[1], self.nested(lambda: self.block(loop.body), found[0])))

    # Ops

    def op(self, op: Op) -> None:
        if op.name == "barrier" or any(ir.lanes_of(x) > 1 for x in (*op.operands, *op.results)):
            what = "a barrier" if op.name == "barrier" else "an explicit vector"
            raise KernelError(f"{what} cannot be used inside a loop that runs as SIMD lanes", op.location)
        if op.name == "declare":
            assert isinstance(op.operands[0], Address)
            memory = op.operands[0].memory
            if memory in self.uniform:
                self.declared_under[memory] = self.mask
                return self.statements.append(op)
            self.widened[memory] = dataclasses.replace(memory, size=memory.size * self.width)
            self.declared_under[self.widened[memory]] = self.mask
            return self.statements.append(
                dataclasses.replace(op, operands=(Address(self.widened[memory], 0),))
            )
        if op.name == "store" and isinstance(op.operands[0], Address):
            self.note_store(op.operands[0].memory, op)
        signature, uniform = ir.OPS[op.name], self.same_in_all_lanes(op)
        if signature.lanewise and not uniform and self.narrowly(op):
            return None
        operands = uniform or tuple(map(self.rewritten, op.operands))
        op = Op(op.name, op.results, operands, op.attributes, op.location)
        if not any(map(self.varies, operands)) and (
            signature.pure or op.name in ("load", "store", "prefetch")
        ):
            self.statements.append(op)
        elif op.name == "bind":
            (symbol,) = op.results
            assert isinstance(symbol, Expr)
            self.varying_symbols.update(extents.atoms(symbol))
            if isinstance(operands[0], Expr):
                self.definitions[symbol] = extents.substitute(operands[0], self.definitions)
            self.statements.append(op)
        elif signature.lanewise:
            self.statements.append(self.widen(op))
        elif op.name in ("load", "store"):
            self.access(op)
        elif op.name == "prefetch":
            self.prefetch(op)
        else:
            self.lane_by_lane(op)
        return None

    def note_store(self, memory: Memory, op: Op) -> None:
        """A variable stops being uniform if lanes store different things to it, or only some do."""
        if memory in self.uniform and (
            self.mask is not self.declared_under[memory]
            or any(self.varies(self.rewritten(x)) for x in op.operands)
        ):
            self.uniform.remove(memory)
            self.widened[memory] = dataclasses.replace(memory, size=memory.size * self.width)

    def widen(self, op: Op, lanes: int = 0, **changes: Any) -> Op:
        results = tuple(self.result(x, lanes) for x in op.results if isinstance(x, Register))
        return dataclasses.replace(op, results=results, **changes)

    def same_in_all_lanes(self, op: Op) -> tuple[Operand, ...] | None:
        """The operands of an equal comparison that needs no lanes: `4*i + lane < 4*n` is `i - n < 0`."""
        if op.name not in ("less", "less_equal") or not any(isinstance(x, Expr) for x in op.operands):
            return None
        if not all(isinstance(x, Expr | Constant) for x in op.operands):
            return None
        sides: list[Any] = [x.value if isinstance(x, Constant) else x for x in op.operands]
        a, b = (extents.substitute(side, self.definitions) for side in sides)
        inclusive = op.name == "less_equal"
        gap = (a - b - inclusive) // self.width
        return None if self.varies(gap) else (ir.index_operand(gap), ir.index_operand(-inclusive))

    def access(self, op: Op) -> None:
        address, *value = op.operands
        assert isinstance(address, Address)
        memory, offset = address
        first = extents.substitute(offset, {self.lane: 0})
        stride = None if self.varies(first) else extents.stride(offset, self.lane)
        mask = [] if self.mask is None else [self.mask]
        if stride == 1 and self.declared_under.get(memory) is self.mask:
            mask = []
        attributes = {**op.attributes, "lanes": self.width} if value else op.attributes
        if stride == 0 and memory.space == "private":
            message = "iterations that run in parallel must be independent, but these share a variable"
            raise KernelError(message, op.location)
        if stride == 1:
            self.statements.append(
                self.widen(op, operands=(Address(memory, first), *value, *mask), attributes=attributes)
            )
        elif not value and (window := self.window(address, first)):
            start, pattern = window
            loaded = self.vector("load", memory.dtype, Address(memory, start), lanes=max(pattern) + 1)
            size = math.gcd(*(len(list(group)) for _, group in itertools.groupby(pattern)))
            pattern = pattern[::size] if size < self.width else pattern
            changes = {"name": "permute", "operands": (loaded, loaded), "attributes": {"pattern": pattern}}
            self.statements.append(self.widen(op, len(pattern), **changes))
        elif stride is None and not mask and (runs := self.runs(address, first)):
            if value:
                x = value[0]
                if isinstance(x, Expr) and self.varies(x):
                    x = self.vector("add", dtypes.int64, x, ir.index_operand(0))
                self.store_runs(op, memory, runs, x)
            else:
                assert isinstance(op.results[0], Register)
                self.vectors[op.results[0]] = self.load_runs(memory, runs)
        elif stride is not None and memory.space != "global":
            self.lane_by_lane(op)
        else:
            name = "scatter" if value else "gather"
            self.statements.append(
                self.widen(op, name=name, operands=(*op.operands, *mask), attributes=attributes)
            )

    def prefetch(self, op: Op) -> None:
        """One hint for each cache line if the lanes are neighbours, and otherwise none."""
        (address,) = op.operands
        assert isinstance(address, Address)
        first = extents.substitute(address.offset, {self.lane: 0})
        if not self.varies(first) and extents.stride(address.offset, self.lane) == 1:
            for lane in range(0, self.width, _LINE_BYTES // address.memory.dtype.itemsize):
                self.statements.append(
                    dataclasses.replace(op, operands=(Address(address.memory, first + lane),))
                )

    def window(self, address: Address, first: Extent) -> tuple[Extent, tuple[int, ...]] | None:
        """If the lanes read a fixed pattern out of a few vectors of memory: its start, and the pattern."""
        spread = address.offset - first
        if self.varies(first) or extents.symbols(spread) != [self.lane]:
            return None
        evaluate = extents.evaluator([spread], [self.lane])
        steps = [evaluate(lane)[0] for lane in range(self.width)]
        start, length = first + min(steps), max(steps) - min(steps) + 1
        inside = extents.at_most(0, start) and extents.at_most(start + length, address.memory.size)
        if length > _WINDOW_VECTORS * self.width or not (inside or self.mask is None):
            return None
        return start, tuple(step - min(steps) for step in steps)

    def runs(self, address: Address, first: Extent) -> Runs | None:
        """If the lanes are a square whose rows or columns are consecutive in memory: where each starts."""
        side = math.isqrt(self.width)
        if side < 4 or side * side != self.width or side & (side - 1) or self.varies(first):
            return None
        row, column = (extents.symbol(f"{self.lane}.{name}", 0, side - 1) for name in ("row", "column"))
        offset = extents.substitute(address.offset, {self.lane: side * row + column})
        for along, other, steps in ((column, row, (side, 1)), (row, column, (1, side))):
            if extents.stride(offset, along) == 1:
                starts = [extents.substitute(offset, {along: 0, other: n}) for n in range(side)]
                return [
                    (start, range(n * steps[0], self.width, steps[1])[:side])
                    for n, start in enumerate(starts)
                ]
        return None

    def load_runs(self, memory: Memory, runs: Runs) -> Register:
        """Joins them by halves, each time in the order of the lanes: the usual steps of a transposition."""
        if len(runs) == 1:
            return self.vector("load", memory.dtype, Address(memory, runs[0][0]), lanes=len(runs[0][1]))
        a, b = _halves(runs)
        joined = _lanes_in(a) + _lanes_in(b)
        return self.permuted(self.load_runs(memory, a), self.load_runs(memory, b), joined, sorted(joined))

    def store_runs(self, op: Op, memory: Memory, runs: Runs, x: Operand) -> None:
        if len(runs) == 1:
            operands = Address(memory, runs[0][0]), x
            return self.statements.append(Op("store", (), operands, {"lanes": len(runs[0][1])}, op.location))
        for half in _halves(runs):
            part = self.permuted(x, x, _lanes_in(runs), _lanes_in(half)) if self.varies(x) else x
            self.store_runs(op, memory, half, part)
        return None

    def permuted(self, a: Operand, b: Operand, held: Sequence[int], wanted: Sequence[int]) -> Register:
        places = {lane: place for place, lane in enumerate(held)}
        pattern = tuple(places[lane] for lane in wanted)
        return self.vector("permute", ir.dtype_of(a), a, b, lanes=len(wanted), pattern=pattern)

    def lane_by_lane(self, op: Op) -> None:
        """Runs an op that has no vector form once for each active lane, in order."""
        spills = [Memory("private", ir.dtype_of(x), self.width) for x in op.results]
        self.statements += [Op("declare", (), (Address(memory, 0),)) for memory in spills]
        for lane in range(self.width):
            results = tuple(Register(memory.dtype) for memory in spills)
            operands = tuple(self.in_lane(x, lane) for x in op.operands)
            body = [dataclasses.replace(op, results=results, operands=operands)]
            body += [
                Op("store", (), (Address(m, lane), x), {"lanes": 1})
                for m, x in zip(spills, results, strict=True)
            ]
            self.statements += body if self.mask is None else [If(self.in_lane(self.mask, lane), tuple(body))]
        for memory, result in zip(spills, op.results, strict=True):
            assert isinstance(result, Register)
            self.statements.append(Op("load", (self.result(result),), (Address(memory, 0),)))

    def in_lane(self, x: Operand, lane: int) -> Operand:
        if not self.varies(x):
            return x
        if isinstance(x, Register):
            return self.vector("permute", x.dtype, x, x, lanes=1, pattern=(lane,))
        whole = x.offset if isinstance(x, Address) else x
        assert isinstance(whole, Expr)
        part = extents.substitute(whole, {self.lane: lane})
        if self.varies(part):
            part = extents.symbol(f"{self.lane}.{len(self.vectors)}.{lane}", *extents.bounds(whole))
            vector = self.result(Register(dtypes.int64))
            self.statements.append(Op("add", (vector,), (whole, ir.index_operand(0))))
            self.statements.append(Op("bind", (part,), (self.in_lane(vector, lane),)))
        return Address(x.memory, part) if isinstance(x, Address) else ir.index_operand(part)
