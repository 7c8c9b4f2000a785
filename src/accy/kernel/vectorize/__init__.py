"""Turns every `lanes` loop into straight-line vector code.

A value is *varying* if it can differ between lanes; the rest stay scalars and are computed once. A varying
address that steps by one becomes a plain vector access. A varying branch runs each arm under a mask, and
only if some lane takes it, so the scalar code inside is as safe as it was. What groups of neighbouring lanes
have in common, such as anything computed from `lane // 3`, is held in a narrower vector with a lane a group.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from accy.base import dtypes, extents
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.ir import Address, Block, For, If, Kernel, Memory, Op, Operand, Statement, While
from accy.kernel.vectorize.accesses import access, atomic, prefetch
from accy.kernel.vectorize.code import VectorCode


def vectorize(kernel: Kernel, on_cpu: bool = False) -> Kernel:
    def outside(block: Block) -> Block:
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, For) and statement.lanes:
                statements += _as_vectors(statement, on_cpu)
            else:
                statements.append(ir.with_blocks(statement, outside))
        return tuple(statements)

    return dataclasses.replace(kernel, body=outside(kernel.body))


def _as_vectors(loop: For, on_cpu: bool) -> Sequence[Statement]:
    """Where the body has loops, its variables are taken to be the same in all lanes until shown otherwise."""
    has_loops = any(isinstance(statement, For) for statement in ir.walk(loop.body))
    uniform = set(ir.declared(loop.body) if has_loops else ())
    while True:
        lanes = _Lanes(loop.counter, loop.lanes, on_cpu, set(uniform))
        statements = lanes.loop(loop.count, loop.body)
        if lanes.uniform == uniform:
            return statements
        uniform = lanes.uniform


class _Lanes(VectorCode):
    """Rewrites the body of one `lanes` loop. The `uniform` variables are kept once for all lanes."""

    def __init__(self, lane: Expr, width: int, on_cpu: bool, uniform: set[Memory]) -> None:
        super().__init__(lane, width, on_cpu)
        self.uniform = uniform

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
            fails = self.vector("invert", dtypes.bool_, condition)
            self.masked(fails, lambda: self.block(statement.otherwise))

    def count(self, loop: For) -> None:
        """A loop whose length varies runs as long as its longest lane."""
        if not self.varies(loop.count):
            body = self.nested(lambda: self.block(loop.body), self.mask)
            self.statements.append(For(loop.counter, loop.count, body))
            return
        count = ir.index_operand(loop.count)
        counts = self.vector("select", dtypes.int64, self.mask or ir.TRUE, count, ir.index_operand(0))
        longest = extents.symbol(f"{loop.counter}.longest", *extents.bounds(extents.maximum(loop.count, 0)))
        greatest = self.vector("reduce_lanes", dtypes.int64, counts, lanes=1)
        self.statements.append(Op("bind", (longest,), (greatest,)))

        def step() -> None:
            self.masked(self.vector("less", dtypes.bool_, loop.counter, count), lambda: self.block(loop.body))

        self.statements.append(For(loop.counter, longest, self.nested(step, self.mask)))

    def repeat(self, loop: While) -> None:
        """Lanes drop out of the mask as their condition fails."""
        running = Address(Memory("private", dtypes.bool_, self.width), 0)
        lanes = {"lanes": self.width}
        self.statements.append(Op("declare", (), (running,)))
        self.statements.append(Op("store", (), (running, self.mask or ir.TRUE), lanes))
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
            self.declare(op)
            return
        if op.name == "store":
            self.note_store(op.address.memory, op)
        signature, uniform = ir.OPS[op.name], self.same_in_all_lanes(op)
        if signature.lanewise and not uniform and self.narrowly(op):
            return
        operands = uniform or tuple(map(self.rewritten, op.operands))
        op = Op(op.name, op.results, operands, op.attributes, op.location)
        once_is_enough = signature.pure or op.name in ("load", "store", "prefetch")
        if once_is_enough and not any(map(self.varies, operands)):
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
            access(self, op)
        elif op.name == "atomic" and op.attributes.get("whole"):
            atomic(self, op)
        elif op.name == "prefetch":
            prefetch(self, op)
        else:
            self.lane_by_lane(op)

    def declare(self, op: Op) -> None:
        """A variable that is not uniform gets room for every lane."""
        memory = op.address.memory
        if memory not in self.uniform:
            memory = self.give_lanes(memory)
            op = dataclasses.replace(op, operands=(Address(memory, 0),))
        self.declared_under[memory] = self.mask
        self.statements.append(op)

    def give_lanes(self, memory: Memory) -> Memory:
        self.widened[memory] = dataclasses.replace(memory, size=memory.size * self.width)
        return self.widened[memory]

    def note_store(self, memory: Memory, op: Op) -> None:
        """A variable stops being uniform if lanes store different things to it, or only some do."""
        if memory in self.uniform and (
            self.mask is not self.declared_under[memory]
            or any(self.varies(self.rewritten(x)) for x in op.operands)
        ):
            self.uniform.remove(memory)
            self.give_lanes(memory)

    def same_in_all_lanes(self, op: Op) -> tuple[Operand, ...] | None:
        """The operands of an equal comparison that needs no lanes: `4*i + lane < 4*n` is `i - n < 0`."""
        if op.name not in ("less", "less_equal") or not any(isinstance(x, Expr) for x in op.operands):
            return None
        if None in (sides := [ir.extent_of(x) for x in op.operands]):
            return None
        a, b = (extents.substitute(side, self.definitions) for side in sides)
        inclusive = op.name == "less_equal"
        gap = (a - b - inclusive) // self.width
        return None if self.varies(gap) else (ir.index_operand(gap), ir.index_operand(-inclusive))
