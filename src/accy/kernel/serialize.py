"""Lets one CPU thread do the work of all the threads of a block.

The body is cut at its barriers, and each piece becomes a loop over the threads, as SIMD lanes where it can.
Loops and branches around a barrier stay outside the pieces, and a mask says which threads have taken them.
What a thread carries from one piece to another waits in an array with a place for each thread.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from accy.base import dtypes, extents
from accy.base.dtypes import DType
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


def serialize(kernel: Kernel, lanes: int) -> Kernel:
    """A kernel with the same effect, one thread to a block and no barriers."""
    if kernel.threads == 1 and not any(map(_synchronizes, kernel.body)):
        return kernel
    cutter = _Cutter(kernel, lanes)
    body = cutter.block(kernel.body, None)
    shared = (*kernel.shared, *cutter.arrays.values())
    return dataclasses.replace(kernel, shared=shared, threads=1, thread=cutter.symbol(0, 0), body=body)


class _Cutter:
    """Works backwards, so that a piece knows what later ones want from it."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.thread, self.threads, self.lanes = kernel.thread, kernel.threads, lanes
        self.definitions = {result: op for op in ir.ops(kernel.body) for result in op.results}
        self.arrays: dict[object, Memory] = {}
        """For each register or private memory that outlives its piece, the copies of all the threads."""
        self.kept_whole = {x for s in ir.walk(kernel.body) if ir.has_lanes(s) for x in _uses([s])}
        self.numbers = itertools.count()

    def symbol(self, low: Extent, high: Extent) -> Expr:
        return extents.symbol(f"%t{next(self.numbers):03}", low, high)

    def block(self, block: Block, mask: Memory | None) -> Block:
        runs = [(together, list(run)) for together, run in itertools.groupby(block, _synchronizes)]
        done: Block = ()
        for together, run in reversed(runs):
            if together:
                for statement in reversed(run):
                    done = self.around_barriers(statement, mask) + done
            else:
                done = self.piece(run, mask) + done
        return done

    def around_barriers(self, statement: Statement, mask: Memory | None) -> Block:
        match statement:
            case If(condition, then, otherwise):
                done: Block = ()
                for arm, wanted in ((otherwise, False), (then, True)):
                    if arm:
                        inner = self.scratch(dtypes.bool_, self.threads)
                        taken = self.block(arm, inner)
                        asking, anyone = self.narrow(inner, condition, wanted)
                        done = (*self.copy(mask, inner), *asking, If(anyone, taken), *done)
                return done
            case While(test, condition, body):
                inner = self.scratch(dtypes.bool_, self.threads)
                repeated = self.block(body, inner)
                asking, anyone = self.narrow(inner, condition, True)
                return *self.copy(mask, inner), While(self.block(test, inner) + asking, anyone, repeated)
            case For(counter, count, body):
                if not any(x == self.thread or x in self.definitions for x in extents.symbols(count)):
                    return (For(counter, count, self.block(body, mask)),)
                return self.uneven_loop(statement, mask)
        return ()

    def uneven_loop(self, loop: For, mask: Memory | None) -> Block:
        """It runs for as long as the thread that needs it longest."""
        most, longest = Address(self.scratch(dtypes.int64, 1), 0), Register(dtypes.int64)
        due, own = Register(dtypes.bool_), ir.index_operand(loop.count)
        limit = self.symbol(0, max(0, extents.bounds(loop.count)[1]))
        asks = self.definitions[due] = Op("less", (due,), (loop.counter, own))
        steps = self.block((asks, If(due, loop.body)), mask)
        raises_most = Op("atomic", (Register(dtypes.int64),), (most, own), {"combine": "maximum"})
        asking = self.piece([raises_most], mask)
        answer = Op("load", (longest,), (most,)), Op("bind", (limit,), (longest,))
        return _store(most, ir.index_operand(0)), *asking, *answer, For(loop.counter, limit, steps)

    def scratch(self, dtype: DType, size: int) -> Memory:
        return self.arrays.setdefault(object(), Memory("shared", dtype, size))

    def copy(self, source: Memory | None, mask: Memory) -> Block:
        """Starts `mask` with the threads of `source`."""
        if source is None:
            return (_store(Address(mask, 0), ir.TRUE, self.threads),)
        found = Register(dtypes.bool_, self.threads)
        return Op("load", (found,), (Address(source, 0),)), _store(Address(mask, 0), found, self.threads)

    def narrow(self, mask: Memory, condition: Operand, wanted: bool) -> tuple[Block, Register]:
        """Statements that leave in `mask` the threads whose condition is as wanted; and whether any are."""
        stays, anyone = Register(dtypes.bool_), Register(dtypes.bool_)
        everyone = Register(dtypes.bool_, self.threads)
        test = Op("equal", (stays,), (condition, Constant(dtypes.bool_, wanted)))
        asking = self.piece([test, _store(Address(mask, self.thread), stays)], mask)
        if self.threads == 1:
            return (*asking, Op("load", (anyone,), (Address(mask, 0),))), anyone
        answer = Op("load", (everyone,), (Address(mask, 0),)), Op("reduce_lanes", (anyone,), (everyone,))
        return (*asking, *answer), anyone

    def piece(self, statements: Sequence[Statement], mask: Memory | None) -> Block:
        present: set[object] = {
            *ir.declared(statements),
            *(x for op in ir.ops(statements) for x in op.results),
        }
        saving = [
            _store(self.place(x, x.lanes), x, x.lanes)
            for op in ir.ops(statements)
            for x in op.results
            if isinstance(x, Register) and x in self.arrays
        ]
        restoring = self.restoring(_uses(statements), present)
        body = ir.with_ops((*restoring, *statements, *saving), self.relocated)
        if mask:
            active = Register(dtypes.bool_)
            body = Op("load", (active,), (Address(mask, self.thread),)), If(active, body)

        threads = self.threads
        width = 1 if threads == 1 or any(map(ir.has_lanes, ir.walk(body))) else self.lanes
        groups = extents.ceil_div(threads, width)
        group = self.symbol(0, groups - 1)
        if width == 1:
            return (For(group, groups, (Op("bind", (self.thread,), (group,)), *body)),)
        count = extents.minimum(width, threads - width * group)
        lane = self.symbol(0, count - 1)
        body = (Op("bind", (self.thread,), (ir.index_operand(width * group + lane),)), *body)
        return (For(group, groups, (For(lane, count, body, width),)),)

    def restoring(self, wanted: Iterable[object], present: set[object]) -> Iterator[Op]:
        """Brings in what earlier pieces made. Indices and inputs are computed again, to keep strides."""
        for x in wanted:
            if x in present:
                continue
            present.add(x)
            if isinstance(x, Memory) and x.space == "private":
                self.arrays.setdefault(x, Memory("shared", x.dtype, x.size * self.threads))
            elif isinstance(x, Register | Expr) and (op := self.definitions.get(x)):
                if op.name == "bind" or _loads_an_input(op):
                    yield from self.restoring(_uses([op]), present)
                    yield op
                elif isinstance(x, Register):
                    self.arrays.setdefault(x, Memory("shared", x.dtype, x.lanes * self.threads))
                    yield Op("load", (x,), (self.place(x, x.lanes),))

    def place(self, owner: object, size: Extent, offset: Extent = 0) -> Address:
        """Neighbouring threads are neighbours in memory, unless a thread has vectors of its own."""
        if isinstance(owner, Register) or owner in self.kept_whole:
            return Address(self.arrays[owner], self.thread * size + offset)
        return Address(self.arrays[owner], offset * self.threads + self.thread)

    def relocated(self, op: Op) -> Block:
        """With a private memory that outlives its piece moved into its array."""
        match op:
            case Op("declare", _, (Address(memory),)) if memory in self.arrays:
                return ()
            case Op(_, _, (Address(memory, offset), *rest)) if memory in self.arrays:
                return (dataclasses.replace(op, operands=(self.place(memory, memory.size, offset), *rest)),)
        return (op,)


def _store(address: Address, x: Operand, lanes: int = 1) -> Op:
    return Op("store", (), (address, x), {"lanes": lanes})


def _loads_an_input(op: Op) -> bool:
    return op.name == "load" and not op.address.memory.writable


def _synchronizes(statement: Statement) -> bool:
    return any(op.name == "barrier" for op in ir.ops([statement]))


def _parts(x: Operand) -> Sequence[object]:
    """The registers, symbols and memory that an operand names."""
    if isinstance(x, Address):
        return [x.memory, *extents.symbols(x.offset)]
    return extents.symbols(x) if isinstance(x, Expr) else [x]


def _uses(statements: Sequence[Statement]) -> Iterator[object]:
    for statement in ir.walk(statements):
        match statement:
            case Op():
                yield from (part for x in statement.operands for part in _parts(x))
            case For():
                yield from extents.symbols(statement.count)
            case _:
                yield from _parts(statement.condition)
