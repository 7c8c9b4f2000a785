"""Lets one CPU thread do the work of all the threads of a block.

The body is cut at its barriers, and each piece becomes a loop over the threads, as SIMD lanes where it can.
Loops and branches around a barrier stay outside the pieces: all threads take them alike, so thread 0 decides.
What a thread carries from one piece to another waits in an array with a place for each thread.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from accy.base import extents
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.ir import Address, Block, For, If, Kernel, Memory, Op, Operand, Register, Statement, While


def serialize(kernel: Kernel, lanes: int) -> Kernel:
    """A kernel with the same effect, one thread to a block and no barriers."""
    for op in _ops(kernel.body):
        if op.name == "shuffle":
            raise KernelError(
                "this target has no subgroups to shuffle in; see k.target().subgroup", op.location
            )
    if kernel.threads == 1 and not any(map(_synchronizes, kernel.body)):
        return kernel
    cutter = _Cutter(kernel, lanes)
    body = cutter.block(kernel.body)
    shared = (*kernel.shared, *cutter.arrays.values())
    return dataclasses.replace(kernel, shared=shared, threads=1, thread=cutter.symbol(0, 0), body=body)


class _Cutter:
    """Works backwards, so that a piece knows what later ones want from it."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.thread, self.threads, self.lanes = kernel.thread, kernel.threads, lanes
        self.definitions = {result: op for op in _ops(kernel.body) for result in op.results}
        self.arrays: dict[object, Memory] = {}
        """For each register or private memory that outlives its piece, the copies of all the threads."""
        self.kept_whole = {x for s in ir.walk(kernel.body) if _has_lanes(s) for x in _uses([s])}
        self.numbers = itertools.count()

    def symbol(self, low: Extent, high: Extent) -> Expr:
        return extents.symbol(f"%t{next(self.numbers):03}", low, high)

    def block(self, block: Block) -> Block:
        runs = [(together, list(run)) for together, run in itertools.groupby(block, _synchronizes)]
        done: Block = ()
        for together, run in reversed(runs):
            for part in (
                map(self.around_barriers, reversed(run)) if together else [self.piece(run, self.threads)]
            ):
                done = part + done
        return done

    def around_barriers(self, statement: Statement) -> Block:
        match statement:
            case If(condition, then, otherwise):
                asking, answer = self.ask(condition)
                return *asking, If(answer, self.block(then), self.block(otherwise))
            case While(test, condition, body):
                repeated, (asking, answer) = self.block(body), self.ask(condition)
                return (While(self.block(test) + asking, answer, repeated),)
            case For(counter, count, body):
                asking, answer = self.ask(ir.index_operand(count))
                if isinstance(answer, Register):
                    count = self.symbol(*extents.bounds(count))
                    asking += (Op("bind", (count,), (answer,)),)
                return *asking, For(counter, count, self.block(body))
        return ()

    def ask(self, x: Operand) -> tuple[Block, Operand]:
        """Statements that fetch `x` from thread 0, and what holds it after them."""
        if not any(part == self.thread or part in self.definitions for part in _parts(x)):
            return (), x
        answer = Register(ir.dtype_of(x))
        variable = Address(Memory("private", answer.dtype, 1), 0)
        telling = self.piece([Op("store", (), (variable, x), {"lanes": 1})], 1, variable.memory)
        return (Op("declare", (), (variable,)), *telling, Op("load", (answer,), (variable,))), answer

    def piece(self, statements: Sequence[Statement], threads: int, *outside: Memory) -> Block:
        own = [op for op in _ops(statements) if op.name == "declare"]
        present: set[object] = {*outside, *_uses(own), *(x for op in _ops(statements) for x in op.results)}
        saving = [
            Op("store", (), (self.place(x, x.lanes), x), {"lanes": x.lanes})
            for op in _ops(statements)
            for x in op.results
            if isinstance(x, Register) and x in self.arrays
        ]
        body = self.relocated((*self.restoring(_uses(statements), present), *statements, *saving))

        width = 1 if threads == 1 or any(map(_has_lanes, ir.walk(body))) else self.lanes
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
                source = op.operands[0] if op.operands else None
                if op.name == "bind" or (
                    op.name == "load" and isinstance(source, Address) and not source.memory.writable
                ):
                    yield from self.restoring(_uses([op]), present)
                    yield op
                elif isinstance(x, Register):
                    self.arrays.setdefault(x, Memory("shared", x.dtype, x.lanes * self.threads))
                    yield Op("load", (x,), (self.place(x, x.lanes),))

    def place(self, owner: object, size: Extent, offset: Extent = 0) -> Address:
        """Neighbouring threads are neighbours in memory, unless a thread has vectors of its own."""
        whole = isinstance(owner, Register) or owner in self.kept_whole
        return Address(
            self.arrays[owner], self.thread * size + offset if whole else offset * self.threads + self.thread
        )

    def relocated(self, block: Block) -> Block:
        """With the private memories that outlive a piece moved into their arrays."""
        done: list[Statement] = []
        for statement in block:
            match statement:
                case Op("declare", _, (Address(memory),)) if memory in self.arrays:
                    pass
                case Op(_, _, (Address(memory, offset), *rest)) if memory in self.arrays:
                    operands = (self.place(memory, memory.size, offset), *rest)
                    done.append(dataclasses.replace(statement, operands=operands))
                case Op():
                    done.append(statement)
                case If(condition, then, otherwise):
                    done.append(If(condition, self.relocated(then), self.relocated(otherwise)))
                case For(counter, count, body, lanes):
                    done.append(For(counter, count, self.relocated(body), lanes))
                case While(test, condition, body):
                    done.append(While(self.relocated(test), condition, self.relocated(body)))
        return tuple(done)


def _ops(statements: Sequence[Statement]) -> Iterator[Op]:
    return (statement for statement in ir.walk(statements) if isinstance(statement, Op))


def _synchronizes(statement: Statement) -> bool:
    return any(op.name == "barrier" for op in _ops([statement]))


def _has_lanes(statement: Statement) -> bool:
    if isinstance(statement, Op):
        widths = map(ir.lanes_of, (*statement.operands, *statement.results))
        return max(widths, default=1) > 1 or statement.attributes.get("lanes", 1) > 1
    return isinstance(statement, For) and statement.lanes > 0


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
