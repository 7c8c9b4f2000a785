"""The protocol between the compiler and a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from accy.base.dtypes import DType

if TYPE_CHECKING:
    from accy.backends.plan import Plan
    from accy.kernel.hardware import Target
    from accy.kernel.ir import Kernel


class Storage(Protocol):
    """Bytes on a device, given back when the last reference goes."""

    address: int
    borrowed: bool
    """Whether the bytes belong to another library, and so must never be donated."""


Executable: TypeAlias = Callable[[Sequence[Storage], Sequence[int]], list[Storage]]
"""Called with a Storage for each parameter and a value for each of the Program's `symbols`.

A result may be one of the arguments' Storages, and two results may be the same Storage.
"""


class NativeCall(NamedTuple):
    """How native code can run an Executable at known lengths. One that allows it has `native(lengths)`.

    `int64 function(int64 *words)` takes the `fixed` words, then the addresses of the arguments and of a
    Storage from each allocator. It gives 0, or a status for `fail` to raise.
    """

    function: int
    fixed: tuple[int, ...]
    allocators: tuple[Callable[[], Storage] | int, ...]
    """A number asks for that many bytes of Python's own heap."""
    results: tuple[int, ...]
    """Positions among those Storages."""
    fail: Callable[[int], None]
    owner: object
    """Whatever keeps the addresses valid."""
    guard: Callable[[Callable[[Any], Any], Any], Any] | None = None
    """If there is one, each call is made as `guard(call, operands)`."""


class Stopwatch(Protocol):
    """Times the work that is queued between two calls. A Device may have its own, as `stopwatch`."""

    def start(self) -> None: ...

    def stop(self) -> float: ...


class Device(Protocol):
    name: str

    def __hash__(self) -> int: ...

    @property
    def target(self) -> Target: ...

    def upload(self, array: np.ndarray) -> Storage:
        """A dense, row-major copy of `array`, which may have any strides."""

    def borrow(self, address: int, owner: object) -> Storage:
        """Another library's dense memory on this device, with `owner` kept alive while it is in use."""

    def copy(self, address: int, size: int) -> Storage:
        """A copy of `size` bytes that are on this device."""

    def download(self, storage: Storage, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        """A read-only array, which on the host is a view that keeps `storage` alive."""

    def synchronize(self) -> None:
        """Waits for the work in flight, and raises any check that failed in it."""

    def empty_cache(self) -> None:
        """Gives back the memory that is kept for reuse."""

    def listing(self, kernel: Kernel) -> dict[str, str]:
        """The kernel's code in each of the backend's forms."""

    def load(self, plan: Plan) -> Executable: ...
