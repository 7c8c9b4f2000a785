"""Kernels that a backend has already turned into code of its own, as the cache of Plans keeps them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

from accy.base.extents import Expr
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel

Code = TypeVar("Code")


@dataclass(frozen=True, eq=False)
class Emitted(Kernel):
    """It has no body."""

    code: Any
    symbols: tuple[Expr, ...]


@runtime_checkable
class Emits(Protocol):
    """A Device that can load Plans of Emitted kernels."""

    target: Target
    dialect: str
    """Whatever its code depends on besides the target."""

    def emit(self, kernel: Kernel) -> Any:
        """All that loading needs from the kernel's body, in a form that can be pickled."""


def code_of(kernel: Kernel, emit: Callable[[Kernel], Code]) -> Code:
    return kernel.code if isinstance(kernel, Emitted) else emit(kernel)
