"""Collects the statements of the kernel under construction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.base.location import Location
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel, Memory, Op, Operand, Register, Statement

_current: ContextVar[Builder] = ContextVar("kernel_builder")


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
        self._symbols = 0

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
        buffers, shared, body = tuple(self.buffers), tuple(self.shared), tuple(self.statements)
        return Kernel(self.name, buffers, shared, blocks, threads, block, thread, body)

    def symbol(self, low: Extent, high: Extent) -> Expr:
        """A fresh symbol. The % keeps its name apart from any that a user can choose."""
        self._symbols += 1
        return extents.symbol(f"%i{self._symbols:03}", low, high)

    def effect(self, name: str, *operands: Operand, **attributes: Any) -> None:
        self.statements.append(Op(name, (), operands, attributes, self.location))

    def value(self, name: str, dtype: DType, lanes: int, *operands: Operand, **attributes: Any) -> Register:
        result = Register(dtype, lanes)
        self.statements.append(Op(name, (result,), operands, attributes, self.location))
        return result

    def bind(self, operand: Operand, low: Extent, high: Extent) -> Expr:
        symbol = self.symbol(low, high)
        self.statements.append(Op("bind", (symbol,), (operand,), {}, self.location))
        return symbol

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
