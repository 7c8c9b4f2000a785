"""The kinds of x86-64 as devices, with every buffer against a page that cannot be touched."""

import ctypes
import dataclasses
import functools
import math
import mmap
import zlib
from unittest import mock

import numpy as np

from accy.backends import host
from accy.backends.cpu import device, emitter, processor
from accy.backends.cpu.device import CpuDevice
from accy.backends.plan import HostCall, Launch, Slot, bodies, walk
from accy.base import extents

LEVELS = {
    "baseline": ("x86-64", ""),
    "avx2": ("x86-64-v3", "+avx2,+fma,+f16c"),
    "zen3": ("znver3", "+avx2,+fma,+f16c,+sse4a"),
    "avx512": ("x86-64-v4", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
}

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(size):
    """Unwritten bytes that end at a guard page, or for one size in three start at one."""
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xA5
    for page in (0, pages + 1):
        assert not _protect(memory.ctypes.data + page * mmap.PAGESIZE, mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (pages * mmap.PAGESIZE - size if zlib.crc32(bytes(str(size), "ascii")) % 3 else 0)
    return host.HostStorage(memory.ctypes.data + start, memory)


def without_arena(plan):
    """Each slot of the arena becomes an output, which has memory of its own."""
    sizes = {}
    for step in walk(plan.steps):
        if isinstance(step, Launch | HostCall):
            arrays = step.kernel.buffers if isinstance(step, Launch) else step.types
            for slot, x in zip(step.buffers, arrays, strict=True):
                if slot.kind == "arena":
                    sizes[slot] = extents.maximum(sizes.get(slot, 0), x.size * x.dtype.itemsize)
    slots = {slot: Slot("output", number) for number, slot in enumerate(sizes, len(plan.output_bytes))}

    def moved(step):
        changes = {name: tuple(map(moved, body)) for name, body in bodies(step).items()}
        if hasattr(step, "buffers"):
            changes["buffers"] = tuple(slots.get(slot, slot) for slot in step.buffers)
        if hasattr(step, "condition"):
            changes["condition"] = slots.get(step.condition, step.condition)
        return dataclasses.replace(step, **changes)

    steps, outputs = tuple(map(moved, plan.steps)), (*plan.output_bytes, *sizes.values())
    return dataclasses.replace(plan, steps=steps, output_bytes=outputs, arena_bytes=0)


class GuardedDevice(CpuDevice):
    def upload(self, array):
        storage = guarded(array.nbytes)
        host.view(storage, array.dtype, array.shape)[...] = array
        return storage

    @mock.patch.object(emitter, "UNCACHEABLE_BYTES", math.inf)  # Streaming stores need aligned buffers.
    def emit(self, kernel):
        return super().emit(kernel)

    def load(self, plan):
        executable = super().load(without_arena(plan))
        return mock.patch.multiple(device, shelf_for=int, PooledStorage=guarded)(
            lambda *given: executable(*given)
        )


@functools.cache
def guarded_device(level):
    """None if this processor cannot run that level. "native" is its own.

    "wide" has the schedules for AVX-512, in whatever instructions this processor has.
    """
    machine = processor.host_machine()
    if level == "wide":
        wide = GuardedDevice(machine, 3)
        features = wide.target.features - {"lookup"} | {"word_masks", "mask_registers", "compress"}
        wide.target = dataclasses.replace(
            wide.target, vector_bytes=64, vector_registers=32, features=features
        )
        return wide
    if level != "native":
        name, features = LEVELS[level]
        has = machine.features.split(",")
        if not machine.triple.startswith("x86_64") or not set(filter(None, features.split(","))) <= set(has):
            return None
        machine = dataclasses.replace(machine, processor=name, features=features)
    return GuardedDevice(machine, 3)
