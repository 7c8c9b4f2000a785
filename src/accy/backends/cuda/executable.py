"""A loaded plan, and the three ways of running it: direct launches, a graph, or step by step."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from accy.backends import host
from accy.backends.cuda import native
from accy.backends.cuda.blas import Routine
from accy.backends.cuda.graph import Graph
from accy.backends.cuda.launch import FLAG_BYTES, DirectLaunch, Layout, addresses_of
from accy.backends.device import NativeCall, Storage
from accy.backends.plan import HostCall, Launch, Plan, Slot, Step, in_order, walk
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import AccyError
from accy.base.extents import Expr, Shape

if TYPE_CHECKING:
    from accy.backends.cuda.device import CudaDevice

Run = Callable[[Sequence[int]], None]
"""Starts a plan's work, given the addresses of its arguments and outputs."""

Launcher = Callable[[Any], Any]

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
        device, (arena_bytes, *output_bytes) = self._device, self._sizes(*lengths)
        allocators, run = tuple(map(device.memory.allocator, output_bytes)), self._runs.get((0, *lengths))
        guard: Callable[[Launcher, Any], Any] | None
        table: Any
        if any(isinstance(function, Routine) for function in self._functions.values()):
            return None
        if isinstance(run, DirectLaunch):
            function, table = native.launcher(), run.table(device.context)
            guard = self._in_turn if self._checks else None
        elif self._calls_host or (self._straight and len(self._plan.steps) <= 1):
            return None
        else:
            graph, run = _GraphGuard(self, arena_bytes, lengths), None  # Graphs are kept only in `_runs`.
            function, table, guard = native.replayer(), graph.table, graph.call
        fixed = (ctypes.addressof(table),)
        return NativeCall(function, fixed, allocators, self._results, native.fail, (self, run, table), guard)

    def _in_turn(self, launch: Launcher, operands: Any) -> Any:
        with self._device.context.lock:
            if self._checks:
                self._device.unread[self._checks] = None
            return launch(operands)

    def _prepare(self, key: tuple[int, ...], again: bool = False) -> Run:
        plan, (arena, *lengths) = self._plan, key
        values = dict(zip(plan.symbols, lengths, strict=True))
        constants = [constant.address for constant in self._constants]
        flags = self._checks.block.address if self._checks else 0
        layout = Layout(plan, self._functions, values, constants, flags, arena)
        if self._calls_host:
            return _Stepper(self._device, layout, self._checks)
        single = self._straight and len(plan.steps) <= 1
        # Building a graph costs more than a call without one, and new lengths may never come again.
        trial = self._straight and not single and bool(plan.symbols) and key not in self._runs and not again
        run = (
            _direct(self._device, layout, plan.steps, {}) if single or trial else Graph(self._device, layout)
        )
        if len(self._runs) >= _MOST_LAYOUTS:
            del self._runs[next(iter(self._runs))]
        self._runs[key] = None if trial else run
        return run


class _GraphGuard:
    """Gives a native call its turn at the stream, and a graph for wherever the shared arena now is."""

    def __init__(self, executable: CudaExecutable, arena_bytes: int, lengths: Sequence[int]) -> None:
        self._executable, self._arena_bytes, self._lengths = executable, arena_bytes, lengths
        self._graph: Callable[[], object] = lambda: None
        self._arena: Callable[[], object] = lambda: None
        self.table = ctypes.c_uint64()

    def call(self, launch: Launcher, operands: Any) -> Any:
        with self._executable._device.context.lock:
            held = self._graph(), self._arena()
            if None in held:
                held = self._renew()
            return self._executable._in_turn(launch, operands)

    def _renew(self) -> tuple[object, object]:
        executable, device = self._executable, self._executable._device
        with device.context:
            arena = device.memory.arena(self._arena_bytes) if self._arena_bytes else None
            key = (arena.address if arena else 0, *self._lengths)
            graph = executable._runs.get(key) or executable._prepare(key, again=True)
        assert isinstance(graph, Graph)
        self.table.value = graph.replay.table[0]
        self._graph, self._arena = weakref.ref(graph), weakref.ref(arena or graph)
        return graph, arena


def _direct(device: CudaDevice, layout: Layout, steps: Sequence[Step], counters: Mapping[Expr, int]) -> Run:
    def prepared(step: Launch, blocks: int) -> Run:
        function, words = layout.functions[step.kernel], layout.words(step, counters)
        if isinstance(function, Routine):
            return lambda addresses: function.launch(addresses_of(words, addresses), device.context.stream)
        return DirectLaunch(function, blocks, words, device.memory)

    launches = [
        prepared(step, blocks)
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
        device, layout, counters = self._device, self._layout, dict(self._layout.values)

        def address(slot: Slot) -> int:
            return addresses_of([layout.word(slot)], addresses)[0]

        def read(slot: Slot, dtype: DType = dtypes.bool_, shape: Shape = ()) -> np.ndarray:
            return device.read(address(slot), dtype, tuple(map(layout.evaluate, shape)))

        def failed() -> bool:
            return bool(self._checks and self._checks.flags.any())

        for step in in_order(layout.plan.steps, counters, lambda slot: bool(read(slot)), failed):
            if isinstance(step, Launch):
                _direct(device, layout, [step], {symbol: 2 * n for symbol, n in counters.items()})(addresses)
            else:
                step.on_copies(read, lambda slot, x: device.write(address(slot), x))
