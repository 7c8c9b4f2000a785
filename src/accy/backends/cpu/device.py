"""The CPU as a Device."""

import ctypes
import dataclasses
import functools
import itertools
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accy.backends import host
from accy.backends.cpu import interrupts, library, processor
from accy.backends.cpu.driver import Driver
from accy.backends.cpu.emitter import CpuEmitter
from accy.backends.cpu.memory import PooledStorage, empty_cache, shelf_for
from accy.backends.cpu.pool import Pool
from accy.backends.device import Executable, NativeCall, Storage
from accy.backends.emitted import code_of
from accy.backends.llvm.machine import Machine
from accy.backends.plan import HostCall, Plan, Slot, While, walk
from accy.base import extents
from accy.base.extents import Extent
from accy.kernel import ir
from accy.kernel.ir import Kernel

_TINY_BYTES = 4096
"""Python's allocator gives a result of this size more quickly than a shelf does."""

_SHARED_COPY_BYTES = 2**19
"""From this size on, the pool's threads save more of a copy than it costs to call them."""

_SCRATCH_GAP = 2**16
"""Untouched bytes after each thread's scratch, without which its core would prefetch the next thread's."""

_Run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # A CFUNCTYPE call releases the GIL.
_address_of = operator.attrgetter("address")
_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Code(NamedTuple):
    text: str
    scratch_bytes: int
    polls: bool
    """Whether it has a loop that ends on Ctrl-C."""


class CpuDevice(host.HostMemory):
    name = "cpu"

    def __init__(self, machine: Machine, cores: int) -> None:
        self.machine = machine
        self.target, self.dialect = processor.target_of(machine, cores), machine.triple

    @functools.cached_property
    def pool(self) -> Pool:
        return Pool(self.machine, self.target.cores)

    def upload(self, array: np.ndarray) -> Storage:
        storage = PooledStorage(shelf_for(array.nbytes))
        if array.nbytes >= _SHARED_COPY_BYTES and array.flags.c_contiguous:
            self.pool.copy(storage.address, array.ctypes.data, array.nbytes)
        else:
            np.ndarray(array.shape, array.dtype, storage.block[1])[...] = array
        return storage

    def emit(self, kernel: Kernel) -> Code:
        polls = any(op.name == "interrupted" for op in ir.ops(kernel.body))
        return Code(*CpuEmitter(self.target, self.machine.triple).module(kernel), polls)

    def listing(self, kernel: Any) -> dict[str, str]:
        text = self.emit(kernel).text
        return {
            "llvm": text,
            "assembly": dataclasses.replace(self.machine, assembly=True).compile(text).decode(),
        }

    def empty_cache(self) -> None:
        empty_cache()

    def load(self, plan: Plan) -> Executable:
        driver = Driver(plan)
        entry = library.load(self.machine, driver.module(), "run", optimize=False)
        codes = {item: code_of(item, self.emit) for item in driver.statics if isinstance(item, Kernel)}
        kernels = library.load_all(
            self.machine, [x.text for x in codes.values()], "kernel", self.target.cores
        )
        owned: list[Any] = [entry, *kernels.values()]
        addresses: list[Any] = []
        for item in driver.statics:
            match item:
                case Kernel():
                    addresses.append(kernels[codes[item].text]["kernel"])
                case HostCall():
                    owned.append(_Callback(functools.partial(_call_host, item)))
                    addresses.append(ctypes.cast(owned[-1], ctypes.c_void_p).value)
                case Slot("constant", int(number)):
                    owned.append(self.upload(plan.constants[number]))
                    addresses.append(owned[-1].address)
        scratch_bytes = max((x.scratch_bytes for x in codes.values()), default=0)
        scratch_bytes += _SCRATCH_GAP if scratch_bytes and self.target.cores > 1 else 0
        work_bytes = plan.arena_bytes + scratch_bytes * self.target.cores

        def executable(interrupt: int) -> CpuExecutable:
            statics = [self.pool.address, self.pool.launch, scratch_bytes, interrupt, *addresses]
            return CpuExecutable(plan, entry["run"], np.array(statics, np.int64), work_bytes, owned)

        if not any(x.polls for x in codes.values()) and While not in map(type, walk(plan.steps)):
            return executable(0)
        watched, unwatched = (executable(interrupts.words()[word]) for word in ("pressed", "never"))
        return functools.partial(_run_interruptibly, watched, unwatched)


def _run_interruptibly(watched: Executable, unwatched: Executable, *arguments: Any) -> list[Storage]:
    pressed = interrupts.watch()
    results = (unwatched if pressed is None else watched)(*arguments)
    if pressed:  # Python has usually raised by now, but a print inside the loop may have swallowed that.
        raise KeyboardInterrupt
    return results


class CpuExecutable:
    def __init__(
        self, plan: Plan, function: int, statics: np.ndarray, work_bytes: Extent, owned: object
    ) -> None:
        self._function, self._run, self._statics, self._owned = function, _Run(function), statics, owned
        self._errors, self._results = plan.errors, tuple(map(plan.entry, plan.results))
        self._outputs = len(plan.output_bytes)
        fresh = [*plan.output_bytes, work_bytes] if work_bytes != 0 else plan.output_bytes
        measure = extents.evaluator(fresh, plan.symbols)
        self._shelves = functools.lru_cache(256)(lambda *lengths: [*map(shelf_for, measure(*lengths))])
        # With no arena its word is read but never used, so that one is only padding.
        words = struct.Struct(f"{1 + len(plan.symbols) + plan.arguments + len(fresh)}q8x")
        self._pack = functools.partial(words.pack, statics.ctypes.data)

    def __call__(self, arguments: Sequence[Storage], lengths: Sequence[int]) -> list[Storage]:
        storages = [*arguments, *map(PooledStorage, self._shelves(*lengths))]
        if status := self._run(self._pack(*lengths, *map(_address_of, storages))):
            self._fail(status)
        return [storages[number] for number in self._results]

    def native(self, lengths: Sequence[int]) -> NativeCall:
        allocators = tuple(
            shelf.size
            if shelf.size <= _TINY_BYTES and at < self._outputs
            else functools.partial(PooledStorage, shelf)
            for at, shelf in enumerate(self._shelves(*lengths))
        )
        fixed = (self._statics.ctypes.data, *lengths)
        return NativeCall(self._function, fixed, allocators, self._results, self._fail, self)

    def _fail(self, status: int) -> None:
        raise self._errors[status - 1]()


def _call_host(call: HostCall, words: Sequence[int]) -> None:
    lengths = (words[position] for position in itertools.count(len(call.buffers)))
    arrays = []
    for position, type_ in enumerate(call.types):
        shape = tuple(itertools.islice(lengths, len(type_.shape)))
        arrays.append(host.view(host.HostStorage(words[position], None), type_.dtype, shape))
    call.function(*arrays)


def open_device(ordinal: int) -> CpuDevice:
    return CpuDevice(processor.host_machine(), processor.usable_cores())
