"""Shuffles without subgroups: through shared memory, behind barriers that the whole block comes to.

A shuffle needs only its subgroup, so it may stand in a branch or a loop that other subgroups skip. Such code
is *flattened*: every thread runs it, and those that should not be there have their stores masked off.
"""

from collections.abc import Sequence

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Expr
from accy.kernel import Value, ir
from accy.kernel.builder import Builder
from accy.kernel.control import repeat_while
from accy.kernel.emulation import emulate
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, For, If, Kernel, Op, Operand, Statement, While


def without_subgroups(kernel: Kernel, target: Target) -> Kernel:
    if not _has(kernel.body, "shuffle"):
        return kernel
    with Builder.resuming(kernel, target, "f") as builder:
        _Flattener(builder, kernel.thread).block(kernel.body, None)
    return emulate(builder.kernel(), target)


def _has(block: Sequence[Statement], *names: str) -> bool:
    return any(op.name in names for op in ir.ops(block))


def _truth(condition: Operand) -> Value:
    assert not isinstance(condition, Address)
    return Value(condition)


class _Flattener:
    def __init__(self, builder: Builder, thread: Expr) -> None:
        self.builder = builder
        self.varying: set[object] = {thread}
        """The values that may differ among a block's threads."""

    def varies(self, x: Operand | int) -> bool:
        if isinstance(x, Address):
            return x.memory.writable or self.varies(x.offset)
        return not self.varying.isdisjoint(extents.symbols(x) if isinstance(x, Expr) else [x])

    def block(self, block: Block, mask: Value | None) -> None:
        for statement in block:
            if isinstance(statement, Op):
                self.op(statement, mask)
            elif _has([statement], "shuffle") or (mask is not None and _has([statement], "barrier")):
                self.control(statement, mask)
            else:
                self.builder.statements.append(statement if mask is None else If(mask.operand, (statement,)))

    def nested(self, block: Block, mask: Value | None) -> Block:
        with self.builder.collecting() as statements:
            self.block(block, mask)
        return tuple(statements)

    def op(self, op: Op, mask: Value | None) -> None:
        builder = self.builder
        if any(map(self.varies, op.operands)):
            self.varying.update(op.results)
        if mask is None or op.name not in ("store", "atomic"):
            builder.statements.append(op)
        elif op.name == "store":
            builder.statements.append(If(mask.operand, (op,)))
        else:
            dtype = ir.dtype_of(op.results[0])
            old = k.branch(
                mask,
                lambda: Value(builder.value(op.name, dtype, 1, *op.operands, **op.attributes)),
                lambda: k.convert(0, dtype),
            )
            builder.define(op.results[0], old.operand)

    def control(self, statement: If | For | While, mask: Value | None) -> None:
        def within(condition: Value) -> Value:
            return condition if mask is None else mask & condition

        match statement:
            case If(condition, then, otherwise) if self.varies(condition):
                self.block(then, within(_truth(condition)))
                self.block(otherwise, within(~_truth(condition)))
            case For(counter, count, body) if self.varies(count):
                own = k.where(within(Value(ir.TRUE)), k.lift(count), 0)
                longest = self.builder.bind(k.block_reduce(own, "maximum").operand, 0, extents.LONGEST)
                with self.builder.collecting() as steps, self.builder.within(loops=1):
                    self.block(body, Value(self.builder.value("less", dtypes.bool_, 1, counter, own.operand)))
                self.builder.statements.append(For(counter, longest, tuple(steps)))
            case While(test, condition, body):
                running = k.local(1, dtypes.bool_)
                running[0] = within(Value(ir.TRUE))

                def any_goes_on() -> Value:
                    self.block(test, running[0])
                    running[0] &= _truth(condition)
                    return k.block_reduce(running[0].astype(dtypes.int32), "maximum") > 0

                repeat_while(any_goes_on, lambda: self.block(body, running[0]))
            case _:
                with self.builder.within(loops=1):
                    flattened = ir.with_blocks(statement, lambda inner: self.nested(inner, mask))
                self.builder.statements.append(flattened)
