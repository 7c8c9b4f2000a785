"""The CPU as a Device."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.backends import host
from accy.backends.cpu import library, processor
from accy.backends.cpu.driver import Driver
from accy.backends.cpu.emitter import CpuEmitter
from accy.backends.cpu.memory import PooledStorage, Shelf, shelf_for
from accy.backends.cpu.pool import Pool
from accy.backends.device import Executable, Storage
from accy.backends.llvm.machine import Machine
from accy.backends.plan import HostCall, Plan, Slot
from accy.base import extents
from accy.kernel.ir import Kernel

_Run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # A CFUNCTYPE call releases the GIL.
_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class CpuDevice(host.HostMemory):
    name = "cpu"

    def __init__(self, machine: Machine, cores: int) -> None:
        self.machine = machine
        self.target = processor.target_of(machine, cores)

    @functools.cached_property
    def pool(self) -> Pool:
        return Pool(self.machine, self.target.cores)

    def upload(self, array: np.ndarray) -> Storage:
        storage = PooledStorage(shelf_for(array.nbytes))
        np.ndarray(
            array.shape, array.dtype, storage.block[1], storage.address - storage.block[1].ctypes.data
        )[...] = array
        return storage

    def load(self, plan: Plan) -> Executable:
        driver = Driver(plan)
        entry = library.load(self.machine, driver.module(), "run", optimize=False)
        owned: list[Any] = [entry]
        addresses, scratch_bytes = [], 0
        for item in driver.statics:
            match item:
                case Kernel():
                    text, needed = CpuEmitter(self.target, self.machine.triple).module(item)
                    scratch_bytes = max(scratch_bytes, needed)
                    owned.append(library.load(self.machine, text, "kernel"))
                    addresses.append(owned[-1]["kernel"])
                case HostCall():
                    owned.append(_Callback(functools.partial(_call_host, item)))
                    addresses.append(ctypes.cast(owned[-1], ctypes.c_void_p).value)
                case Slot("constant", int(number)):
                    owned.append(self.upload(plan.constants[number]))
                    addresses.append(owned[-1].address)
        statics = np.array([self.pool.address, self.pool.launch, scratch_bytes, *addresses], np.int64)
        work_bytes = plan.arena_bytes + scratch_bytes * self.target.cores
        run = _caller(plan, _Run(entry["run"]), statics.ctypes.data, work_bytes)
        run.owned = owned, statics  # type: ignore[attr-defined]
        return run


def _caller(
    plan: Plan, native: Callable[[bytes], int], statics: int, work_bytes: extents.Extent
) -> Executable:
    """The Python side of a call. It is written out for the plan, as a loop would cost more than a kernel."""
    measure = extents.evaluator([work_bytes, *plan.output_bytes], plan.symbols)

    @functools.lru_cache(maxsize=256)
    def shelves(*lengths: int) -> list[Shelf]:
        return [shelf_for(nbytes) for nbytes in measure(*lengths)]

    arguments = [f"argument{n}" for n in range(plan.arguments)]
    outputs = [f"output{n}" for n in range(len(plan.output_bytes))]
    fresh = ["work" if work_bytes != 0 else "", *outputs]
    words = [
        "work.address" if fresh[0] else "0",
        "*lengths",
        *(f"{name}.address" for name in arguments + outputs),
    ]
    lines = [
        "def run(arguments, lengths):",
        f"[{', '.join(arguments)}] = arguments",
        f"found = {'shelves(*lengths)' if plan.symbols else 'fixed'}",
        *(f"{name} = Storage(found[{n}])" for n, name in enumerate(fresh) if name),
        f"if status := native(pack({statics}, {', '.join(words)})): raise errors[status - 1]()",
        f"return [{', '.join(f'{slot.kind}{slot.at}' for slot in plan.results)}]",
    ]
    names: dict[str, Any] = {
        "Storage": PooledStorage,
        "errors": plan.errors,
        "fixed": None if plan.symbols else shelves(),
        "native": native,
        "pack": struct.Struct(f"{2 + len(plan.symbols) + len(arguments + outputs)}q").pack,
        "shelves": shelves,
    }
    exec("\n    ".join(lines), names)
    return names.pop("run")


def _call_host(call: HostCall, words: Sequence[int]) -> None:
    lengths = (words[position] for position in itertools.count(len(call.buffers)))
    call.function(
        *(
            host.view(
                host.HostStorage(words[n], None),
                type_.dtype,
                tuple(itertools.islice(lengths, len(type_.shape))),
            )
            for n, type_ in enumerate(call.types)
        )
    )


def open_device(ordinal: int) -> CpuDevice:
    return CpuDevice(processor.host_machine(), processor.usable_cores())
