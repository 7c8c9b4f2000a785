"""What a family gives the compiler, and the hooks through which its kernels read and write.

A family never sees buffers. It reads a `Source` and writes a `Sink`, and the fuser fills those with the
views and elementwise work on either side of it. A plain `k.Buffer` serves as either.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.kernel import Scalar, Value
from accy.kernel.ir import Address
from accy.tensor.node import Type


class Source(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def extents(self) -> Shape: ...

    def __getitem__(self, at: Any) -> Value:
        """The element at an index that is within `extents`."""

    def address(self, at: Any) -> Address | None:
        """Where that element is stored, or None if it is computed."""

    def prefetch(self, at: Any) -> None:
        """A hint, for an index that may be out of range."""


class Sink(Protocol):
    def __setitem__(self, at: Any, value: Scalar) -> None:
        """Gives one element of the result, which is converted to its dtype. Each is given exactly once."""

    def prefetch(self, at: Any) -> None:
        """A hint, for an index that may be out of range."""


@dataclass(frozen=True)
class Instance:
    """One kernel of a family, specialised for a query and a target."""

    target: str
    body: Callable[..., None]
    """Builds the kernel, grid included. It takes `schedule`, a Sink for each result, then the Sources."""
    schedule: Any
    results: tuple[Type, ...]
    reads: tuple[float, ...]
    """How often the kernel reads each element of each operand, and so repeats a prologue. Infinity asks
    for an operand that has addresses: only views are fused into it."""

    def __str__(self) -> str:
        return f"{self.target}{self.schedule}"


def strides(source: Source) -> tuple[Extent | None, ...]:
    """How many elements apart neighbours on each axis are stored; None where that is not steady."""
    index = [extents.symbol(f"%axis{axis}", 0, length - 1) for axis, length in enumerate(source.extents)]
    address = source.address(tuple(index))
    return tuple(extents.stride(address.offset, i) if address else None for i in index)
