"""Collects the statements of the kernel under construction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.base.location import Location
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Kernel, Memory, Op, Operand, Register, Statement

_current: ContextVar[Builder] = ContextVar("kernel_builder")


class Slot(NamedTuple):
    """Which of a thread's `width` lanes runs this iteration of a shared loop."""

    lane: Any
    width: int


class Builder:
    """While one is entered with `with`, the functions of the kernel language add to it."""

    def __init__(self, name: str, target: Target, schedule: Any = None) -> None:
        self.name, self.target, self.schedule = name, target, schedule
        self.buffers: list[Memory] = []
        self.shared: list[Memory] = []
        self.statements: list[Statement] = []
        self._enclosing: list[list[Statement]] = []
        self.location: Location | None = None
        self.grid: dict[str, tuple[Extent, Expr]] = {}
        self._prefix, self._symbols = "i", 0

        self.loops = 0
        """How many run-time loops are open."""
        self.scheduled = False
        """Whether this is inside a loop that the schedule has given to blocks."""
        self.has_domain = False
        self.unscheduled_write: Location | None = None
        """The last write to a parameter outside such a loop: a mistake, if the kernel `has_domain`."""
        self.slot: Slot | None = None
        self.teamwork_done: set[Statement] = set()
        self.boards: dict[object, Any] = {}
        self.accumulators: set[Memory] = set()
        self.calls_maths = False
        """Whether maths functions are called, where they are usually written out."""

        # What differs in a kernel that a user defines.
        self.by_user = False
        """Whether Python that would mean something else in a kernel is looked for, and refused."""
        self.float: DType = dtypes.float32
        """The dtype of a Python float with nothing typed beside it."""
        self.products: dict[object, Any] | None = None
        """If multiply-adds are contracted, the factors of each product."""
        self.notes_needs = False
        """Whether each access carries the attribute `needs`, for `accy.kernel.checks`."""
        self.outline: dict[str, dict[Expr, Extent]] | None = None
        """While building for `accy.kernel.coverage`, the counters that stand for each level of the grid."""

    @classmethod
    def resuming(cls, kernel: Kernel, target: Target, prefix: str) -> Builder:
        """One that builds `kernel` a new body. `prefix` keeps its symbols apart from those already there."""
        builder = cls(kernel.name, target)
        builder.buffers, builder.shared, builder._prefix = list(kernel.buffers), list(kernel.shared), prefix
        builder.grid = {"block": (kernel.blocks, kernel.block), "thread": (kernel.threads, kernel.thread)}
        return builder

    def __enter__(self) -> Builder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def kernel(self) -> Kernel:
        (blocks, block), (threads, thread) = (
            self.grid.get(level) or (1, extents.symbol(f"%{level}", 0, 0)) for level in ("block", "thread")
        )
        assert isinstance(threads, int)
        body = tuple(self.statements)
        operands = (x for op in (ir.ops(body) if self.shared else ()) for x in op.operands)
        used = {x.memory for x in operands if isinstance(x, Address)}
        shared = tuple(memory for memory in self.shared if memory in used)
        return Kernel(self.name, tuple(self.buffers), shared, blocks, threads, block, thread, body)

    def symbol(self, low: Extent, high: Extent) -> Expr:
        """A fresh symbol. The % keeps its name apart from any that a user can choose."""
        self._symbols += 1
        return extents.symbol(f"%{self._prefix}{self._symbols:03}", low, high)

    def effect(self, name: str, *operands: Operand, **attributes: Any) -> None:
        self.statements.append(Op(name, (), operands, attributes, self.location))

    def value(self, name: str, dtype: DType, lanes: int, *operands: Operand, **attributes: Any) -> Register:
        result = Register(dtype, lanes)
        self.statements.append(Op(name, (result,), operands, attributes, self.location))
        return result

    def bind(self, operand: Operand, low: Extent, high: Extent, **attributes: Any) -> Expr:
        symbol = self.symbol(low, high)
        self.statements.append(Op("bind", (symbol,), (operand,), attributes, self.location))
        return symbol

    def define(self, result: Register | Expr, x: Operand) -> None:
        """Gives the result of an op that is being replaced the value `x`."""
        self.statements.append(Op("select", (result,), (ir.TRUE, x, x), {}, self.location))

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Changes some of the attributes for a while."""
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def teamwork(self) -> Iterator[None]:
        """Marks what is built inside as having a part for each of the block's threads."""
        statements, first = self.statements, len(self.statements)
        yield
        self.teamwork_done.update(statements[first:])

    @contextmanager
    def collecting(self, statements: list[Statement] | None = None) -> Iterator[list[Statement]]:
        """Diverts what is built inside into a list of its own."""
        self._enclosing.append(self.statements)
        self.statements = [] if statements is None else statements
        try:
            yield self.statements
        finally:
            self.statements = self._enclosing.pop()

    def is_open(self, statements: object) -> bool:
        """Whether what was built into a list of statements is visible from here."""
        return statements is self.statements or any(statements is outer for outer in self._enclosing)


def current() -> Builder:
    try:
        return _current.get()
    except LookupError:
        raise KernelError("the kernel language can only be used inside a kernel") from None


def error(message: str) -> KernelError:
    """A mistake at the kernel statement that is being read."""
    return KernelError(message, current().location)


def target() -> Target:
    """The hardware that the kernel is being built for."""
    return current().target
