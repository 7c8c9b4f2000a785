"""Kernels that a backend has already turned into code of its own, as the cache of Plans keeps them."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel

Code = TypeVar("Code")


class Emitted(Kernel):
    """A Kernel with `code` in the place of its body."""

    code: Any

    @staticmethod
    def fields(kernel: Kernel, code: Any) -> dict[str, Any]:
        return vars(kernel) | {"symbols": kernel.symbols, "shared": (), "body": (), "code": code}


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
