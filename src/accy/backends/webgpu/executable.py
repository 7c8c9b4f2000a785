"""A loaded plan, which the host steps through as it fills the queue.

A launch may not both read and write one buffer through two bindings, even far apart. So each slot of the
arena is a buffer of its own, which also lets the arena outgrow the largest buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from accy.backends.device import Storage
from accy.backends.plan import Launch, Plan, Slot, in_order, known, walk
from accy.backends.webgpu.limits import Part
from accy.backends.webgpu.queue import BINDING_ALIGNMENT, Pipeline, Region
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import AccyError, DeviceError
from accy.base.extents import Expr, Extent, Shape
from accy.kernel.ir import Kernel, Memory

if TYPE_CHECKING:
    from accy.backends.webgpu.device import WebGPUDevice


class Checks:
    """A plan's flags on the device, and the error of the first that was set when they were last read."""

    def __init__(self, device: WebGPUDevice, errors: Sequence[Callable[[], AccyError]]) -> None:
        self._errors, self.nbytes = errors, len(errors) * BINDING_ALIGNMENT
        self.block = device.upload(np.zeros(self.nbytes, dtypes.uint8))
        self.error: Callable[[], AccyError] | None = None

    def flag(self, number: int) -> Region:
        return Region(self.block.address, number * BINDING_ALIGNMENT)

    def note(self, contents: np.ndarray) -> None:
        if contents.any():
            self.error = self._errors[np.flatnonzero(contents)[0] // BINDING_ALIGNMENT]


def _nbytes(memory: Memory) -> Extent:
    return memory.size * memory.dtype.itemsize


class _Function:
    """A compiled kernel, with the `parts` that each of its buffers is made of."""

    def __init__(self, kernel: Kernel, parts: Sequence[Sequence[Part]], pipeline: Pipeline) -> None:
        self._kernel, self._parts, self._pipeline = kernel, parts, pipeline
        numbers = [kernel.blocks, *kernel.symbols, *map(_nbytes, kernel.buffers)]
        self._unknowns = extents.symbols(*numbers)
        self._numbers = extents.evaluator(numbers, self._unknowns)

    def launch(self, device: WebGPUDevice, regions: Sequence[Region], values: Mapping[Expr, int]) -> None:
        blocks, *numbers = self._numbers(*(values[symbol] for symbol in self._unknowns))
        if blocks <= 0:
            return
        kernel, queue = self._kernel, device.queue
        if blocks >= 2**31:
            raise DeviceError(f"{kernel.name} needs {blocks:,} blocks, but WebGPU can count 2**31")
        symbols, sizes = numbers[: len(kernel.symbols)], numbers[len(kernel.symbols) :]
        bound, bundles, results = [], [], []
        for memory, parts, size in zip(kernel.buffers, self._parts, sizes, strict=True):
            if not size:  # It may share its slot with another.
                bound.append(device.nowhere[memory.writable])
            elif len(parts) == 1:
                bound.append(regions[parts[0].position])
            else:
                bundles.append(queue.allocate(size, scratch=True))
                bound.append(Region(bundles[-1].address))
                for position, *span in parts:
                    start, nbytes = (known(e, values) for e in span)
                    queue.copy(regions[position], inside := Region(bundles[-1].address, start), nbytes)
                    results += [(inside, regions[position], nbytes)] * memory.writable
        queue.launch(self._pipeline, tuple(bound), blocks, symbols, sum(sizes))
        for result in results:
            queue.copy(*result)


def _compiled(device: WebGPUDevice, kernels: Sequence[Kernel]) -> dict[Kernel, _Function]:
    found = list(map(device.fitted, kernels))
    pipelines = device.pipelines.load([kernel for kernel, _ in found], device.adapter)
    return {x: _Function(*fit, pipeline) for x, fit, pipeline in zip(kernels, found, pipelines, strict=True)}


class WebGPUExecutable:
    def __init__(self, device: WebGPUDevice, plan: Plan) -> None:
        self._device, self._plan = device, plan
        launches = [step for step in walk(plan.steps) if isinstance(step, Launch)]
        self._functions = _compiled(device, list(dict.fromkeys(launch.kernel for launch in launches)))

        arena: dict[Slot, set[Extent]] = {}
        for launch in launches:
            for slot, memory in zip(launch.buffers, launch.kernel.buffers, strict=True):
                if slot.kind == "arena":
                    arena.setdefault(slot, set()).add(_nbytes(memory))
        self._slots = [Slot("argument", n) for n in range(plan.arguments)]
        self._slots += [*(Slot("output", n) for n in range(len(plan.output_bytes))), *arena]
        self._output_bytes = extents.evaluator(plan.output_bytes, plan.symbols)
        largest = [functools.reduce(extents.maximum, sizes) for sizes in arena.values()]
        self._arena_bytes = extents.evaluator(largest, plan.symbols)

        self._constants = [device.upload(constant) for constant in plan.constants]
        self._fixed = {Slot("constant", n): Region(x.address) for n, x in enumerate(self._constants)}
        self._checks = [Checks(device, plan.errors)] if plan.errors else []
        for checks in self._checks:
            self._fixed |= {Slot("flag", n): checks.flag(n) for n in range(len(plan.errors))}
        self._checks += device.cut_short

    def __call__(self, arguments: Sequence[Storage], lengths: Sequence[int]) -> list[Storage]:
        device, plan = self._device, self._plan
        values, allocate = dict(zip(plan.symbols, lengths, strict=True)), device.queue.allocate
        with device.lock:
            storages = [*arguments, *map(allocate, self._output_bytes(*lengths))]
            storages += [allocate(size, scratch=True) for size in self._arena_bytes(*lengths)]
            regions = self._fixed | dict(zip(self._slots, (Region(x.address) for x in storages), strict=True))
            watch = [checks.flag(0) for checks in device.cut_short]

            def read(slot: Slot, dtype: DType = dtypes.bool_, shape: Shape = ()) -> np.ndarray:
                region = regions.get(slot, device.nowhere[0])  # Nothing writes an empty array.
                return device.read(region.address, dtype, tuple(known(n, values) for n in shape))

            def failed() -> bool:
                return any(checks.error for checks in self._checks)

            for step in in_order(plan.steps, values, lambda slot: bool(read(slot)), failed):
                if isinstance(step, Launch):
                    device.unread |= dict.fromkeys(self._checks)
                    buffers = [regions[slot] for slot in step.buffers] + watch
                    self._functions[step.kernel].launch(device, buffers, values)
                else:
                    step.on_copies(read, lambda slot, array: device.queue.write(regions[slot].address, array))
        return [storages[plan.entry(slot)] for slot in plan.results]
