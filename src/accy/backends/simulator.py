"""The "simulator" device, which runs a GPU's compiled plans in NumPy and checks every access."""

from collections.abc import Sequence

import numpy as np

from accy.backends.device import Device, Executable, Storage
from accy.backends.host import HostMemory, HostStorage, view
from accy.backends.plan import Launch, Plan, Slot, Step, in_order, known
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.kernel.simulator import GPU, simulate


class SimulatorDevice(HostMemory):
    name = "simulator"
    target = GPU

    def load(self, plan: Plan) -> Executable:
        return lambda arguments, values: _Call(plan, arguments, values).results()


def open_device(ordinal: int) -> Device:
    return SimulatorDevice()


class _Fresh:
    """Bytes that start unwritten."""

    def __init__(self, size: int) -> None:
        self.bytes, self.written = np.zeros(size, dtypes.uint8), np.zeros(size, bool)
        self.storage = HostStorage.of(self.bytes)


class _Call:
    """One run of a plan."""

    def __init__(self, plan: Plan, arguments: Sequence[Storage], values: Sequence[int]) -> None:
        self.plan, self.arguments = plan, arguments
        self.symbols: dict[Expr, int] = dict(zip(plan.symbols, values, strict=True))
        self.outputs = [_Fresh(self.known(size)) for size in plan.output_bytes]
        self.arena = _Fresh(self.known(plan.arena_bytes))
        self.flags = np.zeros((len(plan.errors), 1), dtypes.int32)

    def known(self, e: Extent) -> int:
        return known(e, self.symbols)

    def results(self) -> list[Storage]:
        self.run(self.plan.steps)
        if self.flags.any():
            raise self.plan.errors[self.flags.nonzero()[0][0]]()
        storages = {"argument": self.arguments, "output": [output.storage for output in self.outputs]}
        return [storages[kind][self.known(at)] for kind, at in self.plan.results]

    def run(self, steps: Sequence[Step]) -> None:
        for step in in_order(steps, self.symbols, self.holds, lambda: bool(self.flags.any())):
            if isinstance(step, Launch):
                pairs = zip(step.buffers, step.kernel.buffers, strict=True)
                found = [self.buffer(slot, memory.dtype, memory.size) for slot, memory in pairs]
                simulate(step.kernel, [x for x, _ in found], self.symbols, GPU, [flags for _, flags in found])
            else:
                given = zip(step.buffers, step.types, strict=True)
                step.function(*(self.array(slot, x.dtype, x.shape) for slot, x in given))

    def holds(self, condition: Slot) -> bool:
        return bool(self.array(condition, dtypes.bool_, ()))

    def array(self, slot: Slot, dtype: DType, shape: extents.Shape) -> np.ndarray:
        return self.buffer(slot, dtype, extents.size(shape))[0].reshape(tuple(map(self.known, shape)))

    def buffer(self, slot: Slot, dtype: DType, size: Extent) -> tuple[np.ndarray, np.ndarray | None]:
        """The elements at `slot`, and which of their bytes are written if that is tracked."""
        at, size = self.known(slot.at), self.known(size)
        match slot.kind:
            case "argument":
                return view(self.arguments[at], dtype, (size,)), None
            case "constant":
                return np.ravel(self.plan.constants[at]).view(dtype)[:size], None
            case "flag":
                return self.flags[at], None
        fresh, start = (self.arena, at) if slot.kind == "arena" else (self.outputs[at], 0)
        end = start + size * dtype.itemsize
        if end > fresh.bytes.size:
            raise KernelError(f"{dtype}[{size}] does not fit {slot}, of {fresh.bytes.size - start} bytes")
        return fresh.bytes[start:end].view(dtype), fresh.written[start:end]
