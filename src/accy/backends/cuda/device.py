"""One NVIDIA card as a Device."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np

from accy.backends.cuda import driver
from accy.backends.cuda.architecture import describe
from accy.backends.cuda.blas import Product
from accy.backends.cuda.driver import checked, cuda
from accy.backends.cuda.executable import Checks, CudaExecutable
from accy.backends.cuda.memory import Memory
from accy.backends.cuda.modules import Modules
from accy.backends.cuda.stopwatch import EventStopwatch
from accy.backends.device import Executable, Storage
from accy.backends.plan import Plan
from accy.base import world
from accy.base.dtypes import DType
from accy.base.errors import DeviceError
from accy.kernel.ir import Kernel


class CudaDevice:
    """Calls return once their work is in the stream. Reading a result waits for it."""

    def __init__(self, ordinal: int) -> None:
        version = driver.start()
        self.ordinal, self.name = ordinal, "cuda" if ordinal == usual_ordinal() else f"cuda:{ordinal}"
        self.context = driver.Context(ordinal)
        attribute = self.context.attribute
        architecture = describe(
            capability=self.context.capability,
            driver=version,
            cores=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            has_library=importlib.util.find_spec("nvmath") is not None,
        )
        self.target = architecture.target
        self.memory = Memory(self.context)
        self.modules = Modules(self.context, architecture)
        self.emit, self.dialect = self.modules.emit, f"PTX {architecture.ptx}"
        self.unread: dict[Checks, None] = {}
        """The flags of the programs that have run since the stream was last idle, oldest first."""

    def upload(self, array: np.ndarray) -> Storage:
        dense = np.asarray(array, order="C")
        with self.context:
            block = self.memory.allocate(dense.nbytes)
            if dense.nbytes:
                self.write(block.address, dense)
        return block

    def write(self, address: int, dense: np.ndarray) -> None:
        """Use it inside the context."""
        checked(cuda.cuMemcpyHtoDAsync(address, dense.ctypes.data, dense.nbytes, self.context.stream))
        # The driver has read ordinary memory by the time it returns, but not pinned memory.
        if not dense.flags.owndata and driver.is_pinned(dense.ctypes.data):
            checked(cuda.cuStreamSynchronize(self.context.stream))

    def borrow(self, address: int, owner: object) -> Storage:
        if address % self.target.vector_bytes:
            raise DeviceError(
                f"GPU memory is shared only if it is aligned to {self.target.vector_bytes} bytes"
            )
        with self.context:
            return self.memory.borrow(address, owner)

    def copy(self, address: int, size: int) -> Storage:
        """Our own copy of `size` bytes on this card, which need not be aligned. It is done on return."""
        with self.context:
            block = self.memory.allocate(size)
            checked(cuda.cuMemcpyDtoDAsync(block.address, address, size, self.context.stream))
            checked(cuda.cuStreamSynchronize(self.context.stream))
        return block

    def read(self, address: int, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        """What is at `address` once the work in flight is done. Use it inside the context."""
        array = np.empty(shape, dtype)
        if array.nbytes:
            checked(cuda.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.context.stream))
        checked(cuda.cuStreamSynchronize(self.context.stream))
        array.flags.writeable = False
        return array

    def download(self, storage: Storage, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        with self.context:
            array = self.read(storage.address, dtype, shape)
            self._settle()
        return array

    def synchronize(self) -> None:
        with self.context:
            checked(cuda.cuStreamSynchronize(self.context.stream))
            self._settle()

    def _settle(self) -> None:
        """Does what had to wait for the stream to be idle."""
        self.memory.return_loans(idle=True)
        errors = [error for checks in self.unread if (error := checks.take_error())]
        self.unread.clear()
        if errors:
            raise errors[0]

    @property
    def stream(self) -> int:
        """The handle to give a DLPack producer, which then orders its work before ours."""
        return int(self.context.stream)

    def order_before(self, stream: int) -> None:
        """Makes later work in another library's `stream`, numbered as in DLPack, wait for ours so far."""
        self._order(self.context.stream, stream)

    def order_after(self, stream: int) -> None:
        """Makes our later work wait for what is in another library's `stream` so far."""
        self._order(stream, self.context.stream)

    def _order(self, earlier: Any, later: Any) -> None:
        with self.context:
            event = self.context.event(earlier)
            checked(cuda.cuStreamWaitEvent(later, event, 0))
            checked(cuda.cuEventDestroy(event))

    @functools.cached_property
    def stopwatch(self) -> EventStopwatch:
        return EventStopwatch(self.context)

    def empty_cache(self) -> None:
        with self.context:
            self.memory.release_unused()

    def listing(self, kernel: Kernel) -> dict[str, str]:
        module = self.emit(kernel)
        if isinstance(module, Product):
            return {"llvm": "; A call of cuBLASLt", "ptx": "// A call of cuBLASLt"}
        return {"llvm": module.text, "ptx": module.ptx().decode()}

    def load(self, plan: Plan) -> Executable:
        with self.context:
            return CudaExecutable(self, plan)


def usual_ordinal() -> int:
    """The card that "cuda" means. The ranks of a job on one host take the cards in turn."""
    driver.start()
    return world.on_this_host()[0] % max(1, checked(cuda.cuDeviceGetCount()))


def open_device(ordinal: int) -> CudaDevice:
    return CudaDevice(ordinal)
