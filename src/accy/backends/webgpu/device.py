"""A WebGPU adapter as a Device."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading

import numpy as np

from accy import kernel as k
from accy.backends.device import Executable, Storage
from accy.backends.plan import Plan
from accy.backends.webgpu import driver
from accy.backends.webgpu.emitter import emit
from accy.backends.webgpu.executable import Checks, WebGPUExecutable
from accy.backends.webgpu.limits import SOFTWARE_STEPS, Part, bundled, has_loops, watched
from accy.backends.webgpu.pipelines import Pipelines
from accy.backends.webgpu.queue import Queue, Region
from accy.backends.webgpu.shuffles import without_subgroups
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DeviceError
from accy.kernel.ir import Kernel


class WebGPUDevice:
    """Calls return once their work is queued. Reading a result submits that work and waits for it."""

    name = "webgpu"

    def __init__(self) -> None:
        handle, self.adapter = driver.start()
        self.lock = threading.RLock()
        self.queue, self.pipelines = Queue(handle, self.adapter), Pipelines(handle)
        self.unread: dict[Checks, None] = {}
        """The flags of the programs that have run since errors were last raised, oldest first."""
        self._empty = [self.queue.allocate(0) for _ in range(2)]
        self.nowhere = [Region(block.address) for block in self._empty]
        """What is bound for an empty buffer that is read, and for one that is written."""
        message = f"Mesa's software driver ended a kernel's loops after {SOFTWARE_STEPS:,} steps"
        errors = [functools.partial(DeviceError, message)]
        self.cut_short = [Checks(self, errors)] if self.adapter.name.startswith("llvmpipe") else []
        """On that driver alone, the flag that kernels with loops take as one more buffer."""
        self.adapter = dataclasses.replace(self.adapter, fuses=self._fuses())
        self.target = self.adapter.target

    def _fuses(self) -> bool:
        """Whether `fma` keeps a bit of a product that rounding would lose."""
        trusting = dataclasses.replace(self.adapter, fuses=True)
        with k.Builder("fma", trusting.target) as builder:
            x = k.parameter(dtypes.float32, (2,), writable=True)
            x[0] = k.fma(x[0], x[0], x[1])
        (pipeline,) = self.pipelines.load([builder.kernel()], trusting)
        storage = self.upload(np.array([1 + 2**-12, -1], dtypes.float32))
        self.queue.launch(pipeline, (Region(storage.address),), 1, (), 0)
        return bool(self.read(storage.address, dtypes.float32, ()) == 2**-11 + 2**-24)

    def upload(self, array: np.ndarray) -> Storage:
        with self.lock:
            block = self.queue.allocate(array.nbytes)
            self.queue.write(block.address, array)
        return block

    def borrow(self, address: int, owner: object) -> Storage:
        raise DeviceError("WebGPU cannot share another library's memory")

    def copy(self, address: int, size: int) -> Storage:
        with self.lock:
            block = self.queue.allocate(size)
            self.queue.copy(Region(address), Region(block.address), size)
        return block

    def read(self, address: int, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        """What is at `address` once the work so far is done. The flags come along. Use it under the lock."""
        flags = ((checks.block.address, checks.nbytes) for checks in self.unread)
        data, *found = self.queue.read([(address, math.prod(shape) * dtype.itemsize), *flags])
        for checks, contents in zip(self.unread, found, strict=True):
            checks.note(contents)
        data.flags.writeable = False
        return data.view(dtype).reshape(shape)

    def download(self, storage: Storage, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        with self.lock:
            array, errors = self.read(storage.address, dtype, shape), []
            for checks in self.unread:
                if checks.error:
                    errors.append(checks.error)
                    checks.error = None
                    self.queue.clear(checks.block.address)
            self.unread.clear()
        if errors:
            raise errors[0]()
        return array

    def synchronize(self) -> None:
        self.download(self._empty[0], dtypes.uint8, (0,))

    def empty_cache(self) -> None:
        with self.lock:
            self.queue.empty_cache()

    def fitted(self, kernel: Kernel) -> tuple[Kernel, list[list[Part]]]:
        """The kernel as this adapter can run it, and the parts that each of its buffers is made of."""
        kernel = without_subgroups(kernel, self.target)
        if self.cut_short and has_loops(kernel):
            kernel = watched(kernel, self.target)
        return bundled(kernel, self.adapter.buffers)

    def listing(self, kernel: Kernel) -> dict[str, str]:
        return {"wgsl": emit(self.fitted(kernel)[0], self.adapter)}

    def load(self, plan: Plan) -> Executable:
        return WebGPUExecutable(self, plan)


def open_device(ordinal: int) -> WebGPUDevice:
    return WebGPUDevice()
