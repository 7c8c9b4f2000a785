"""A loaded plan, and the three ways of running it: direct launches, a graph, or step by step."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from accy.backends import host
from accy.backends.cuda import native
from accy.backends.cuda.driver import checked, cuda
from accy.backends.cuda.graph import Graph
from accy.backends.cuda.launch import FLAG_BYTES, DirectLaunch, Entry, Layout
from accy.backends.device import NativeCall, Storage
from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, Step, While, walk
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import AccyError
from accy.base.extents import Expr, Shape

if TYPE_CHECKING:
    from accy.backends.cuda.device import CudaDevice

Run = Callable[[Sequence[int]], None]
"""Starts a plan's work, given the addresses of its arguments and outputs."""

_MOST_LAYOUTS = 64


class Checks:
    """A plan's flags. They are in host memory, so once the stream is idle they are read for nothing."""

    def __init__(self, device: CudaDevice, errors: Sequence[Callable[[], AccyError]]) -> None:
        self._errors = errors
        self.block = device.memory.pinned.allocate(FLAG_BYTES * len(errors))
        self.flags = host.view(self.block, dtypes.int32, (len(errors),))
        self.flags[:] = 0

    def take_error(self) -> AccyError | None:
        if not self.flags.any():
            return None
        first = int(np.flatnonzero(self.flags)[0])
        self.flags[:] = 0
        return self._errors[first]()


class CudaExecutable:
    def __init__(self, device: CudaDevice, plan: Plan) -> None:
        self._device, self._plan = device, plan
        steps = list(walk(plan.steps))
        self._straight = all(isinstance(step, Launch) for step in steps)
        self._calls_host = any(isinstance(step, HostCall) for step in steps)
        self._functions = device.modules.load([step.kernel for step in steps if isinstance(step, Launch)])
        self._constants = [device.upload(constant) for constant in plan.constants]
        self._checks = Checks(device, plan.errors) if plan.errors else None
        self._sizes = extents.evaluator([plan.arena_bytes, *plan.output_bytes], plan.symbols)
        self._results = tuple(map(plan.entry, plan.results))
        self._runs: dict[tuple[int, ...], Run | None] = {}

    def __call__(self, arguments: Sequence[Storage], lengths: Sequence[int]) -> list[Storage]:
        device = self._device
        memory = device.memory
        arena_bytes, *output_bytes = self._sizes(*lengths)
        with device.context:
            storages = [*arguments, *map(memory.allocate, output_bytes)]
            # Python that is called midway may run other programs, which would overwrite the shared arena.
            arena = arena_bytes and (memory.allocate if self._calls_host else memory.arena)(arena_bytes)
            key = (arena.address if arena else 0, *lengths)
            if self._checks:
                device.unread[self._checks] = None
            (self._runs.get(key) or self._prepare(key))([storage.address for storage in storages])
        return [storages[number] for number in self._results]

    def native(self, lengths: Sequence[int]) -> NativeCall | None:
        """Only a lone kernel, which needs no arena and no turn at the stream, is launched natively."""
        run, memory = self._runs.get((0, *lengths)), self._device.memory
        if (
            not isinstance(run, DirectLaunch)
            or self._checks
            or any(f.scratch_bytes for f in self._functions.values())
        ):
            return None
        table = run.table(self._device.context)
        allocators = tuple(map(memory.allocator, self._sizes(*lengths)[1:]))
        return NativeCall(
            native.launcher(),
            (ctypes.addressof(table),),
            allocators,
            self._results,
            _fail,
            (self, run, table),
        )

    def _prepare(self, key: tuple[int, ...]) -> Run:
        plan, (arena, *lengths) = self._plan, key
        values = dict(zip(plan.symbols, lengths, strict=True))
        constants = [constant.address for constant in self._constants]
        flags = self._checks.block.address if self._checks else 0
        layout = Layout(plan, self._functions, values, constants, flags, arena)
        if self._calls_host:
            return _Stepper(self._device, layout, self._checks)
        single = self._straight and len(plan.steps) <= 1
        # Building a graph costs more than a call without one, and new lengths may never come again.
        trial = self._straight and not single and bool(plan.symbols) and key not in self._runs
        run = (
            _direct(self._device, layout, plan.steps, {}) if single or trial else Graph(self._device, layout)
        )
        if len(self._runs) >= _MOST_LAYOUTS:
            del self._runs[next(iter(self._runs))]
        self._runs[key] = None if trial else run
        return run


def _fail(status: int) -> None:
    checked((cuda.CUresult(status),))


def _direct(device: CudaDevice, layout: Layout, steps: Sequence[Step], counters: Mapping[Expr, int]) -> Run:
    launches = [
        DirectLaunch(layout.functions[step.kernel], blocks, layout.words(step, counters), device.memory)
        for step in steps
        if isinstance(step, Launch) and (blocks := layout.evaluate(step.kernel.blocks))
    ]

    def run(addresses: Sequence[int]) -> None:
        for launch in launches:
            launch(addresses)

    return launches[0] if len(launches) == 1 else run


class _Stepper:
    """Runs a plan from the host, which waits for the card wherever it needs a buffer's contents."""

    def __init__(self, device: CudaDevice, layout: Layout, checks: Checks | None) -> None:
        self._device, self._layout, self._checks = device, layout, checks

    def __call__(self, addresses: Sequence[int]) -> None:
        self._addresses = addresses
        self._run(self._layout.plan.steps, {})

    def _read(self, slot: Slot, dtype: DType = dtypes.bool_, shape: Shape = ()) -> np.ndarray:
        word = self._layout.word(slot)
        address = self._addresses[word.number] if isinstance(word, Entry) else word
        return self._device.read(address, dtype, tuple(map(self._layout.evaluate, shape)))

    def _run(self, steps: Sequence[Step], counters: Mapping[Expr, int]) -> None:
        for step in steps:
            match step:
                case Launch():
                    _direct(self._device, self._layout, [step], counters)(self._addresses)
                case Repeat(counter, count, body):
                    for i in range(self._layout.evaluate(count)):
                        self._run(body, {**counters, counter: 2 * i})
                case While(test, condition, body):
                    self._run(test, counters)
                    while self._read(condition) and not (self._checks and self._checks.flags.any()):
                        self._run(body + test, counters)
                case Branch(condition, if_true, if_false):
                    self._run(if_true if self._read(condition) else if_false, counters)
                case HostCall(function, buffers, types):
                    function(*(self._read(s, t.dtype, t.shape) for s, t in zip(buffers, types, strict=True)))
