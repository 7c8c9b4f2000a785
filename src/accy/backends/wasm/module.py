"""A Plan as one WebAssembly module with SIMD. docs/webassembly.md gives what a host has to do.

LLVM's object file is a valid module as it stands, if it calls nothing outside itself. Its memory holds the
stack, the constants, and then each call's buffers, whose addresses are extents of the symbols.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accy.backends.cpu.emitter import CpuEmitter
from accy.backends.llvm.code import I64, Value, joined
from accy.backends.llvm.machine import Machine
from accy.backends.llvm.steps import Steps
from accy.backends.plan import ALIGNMENT, HostCall, Launch, Plan, Slot, walk
from accy.backends.wasm.arithmetic import WasmArithmetic
from accy.base import extents
from accy.base.errors import DeviceError
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel

MACHINE = Machine("wasm32-unknown-unknown", "generic", "+simd128,+bulk-memory,+nontrapping-fptoint,+sign-ext")
TARGET = Target(False, 1, 16, 2**19, vector_registers=14, processor="wasm")

STACK = 2**20
"""The stack grows down from here, and the constants start here."""


class Module(NamedTuple):
    code: bytes
    constants: bytes
    arguments: list[Extent]
    results: list[Extent]
    """The address of each."""
    end: Extent
    """How much memory a call needs."""


def build(plan: Plan, argument_bytes: Sequence[Extent], fixed: Sequence[np.ndarray]) -> Module:
    """The last of the plan's arguments are `fixed`, and `argument_bytes` are for the others."""
    texts: dict[str, str] = {}
    scratch_bytes, names = 0, {}
    for kernel in dict.fromkeys(step.kernel for step in walk(plan.steps) if isinstance(step, Launch)):
        emitter = CpuEmitter(TARGET, MACHINE.triple)
        emitter.arithmetic = WasmArithmetic(emitter.code, TARGET.features)
        text, needed = emitter.module(kernel)
        names[kernel] = texts.setdefault(text, f"@kernel{len(texts)}")
        scratch_bytes = max(scratch_bytes, needed)

    stored = [*plan.constants, *fixed]
    arguments = [Slot("argument", n) for n in range(plan.arguments)]
    given = arguments[: len(argument_bytes)]
    slots = [
        *(Slot("constant", n) for n in range(len(plan.constants))),
        *arguments[len(argument_bytes) :],
        *given,
        *(Slot("output", n) for n in range(len(plan.output_bytes))),
        Slot("arena", 0),
    ]
    sizes = [*(x.nbytes for x in stored), *argument_bytes, *plan.output_bytes, plan.arena_bytes]
    *starts, scratch = itertools.accumulate(
        (extents.ceil_div(n, ALIGNMENT) * ALIGNMENT for n in sizes), initial=STACK
    )
    if extents.bounds(scratch + scratch_bytes)[0] >= 2**32:
        raise DeviceError("the program needs over 4 GiB, which is all the memory that WebAssembly has")
    addresses = dict(zip(slots, starts, strict=True))

    functions = [
        text.replace("define void @kernel(", f"define internal void {name}(") for text, name in texts.items()
    ]
    return Module(
        MACHINE.compile(joined([_Driver(plan, names, addresses, scratch).module(), *functions])),
        b"".join(x.tobytes() + bytes(-x.nbytes % ALIGNMENT) for x in stored),
        [addresses[slot] for slot in given],
        [addresses[slot] for slot in plan.results],
        scratch + scratch_bytes,
    )


def custom_section(name: str, content: bytes) -> bytes:
    """Appended to a module, it is data for the host."""
    body = _unsigned(len(name)) + name.encode() + content
    return b"\0" + _unsigned(len(body)) + body


def _unsigned(number: int) -> bytes:
    """LEB128."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _unsigned(number >> 7)


class _Driver(Steps):
    def __init__(
        self, plan: Plan, names: dict[Kernel, str], addresses: dict[Slot, Extent], scratch: Extent
    ) -> None:
        super().__init__(plan)
        self.names, self.addresses, self.scratch = names, addresses, scratch

    def module(self) -> str:
        lengths = [Value(I64, f"%length{n}") for n in range(len(self.plan.symbols))]
        for symbol, length in zip(self.plan.symbols, lengths, strict=True):
            self.indices.bind(symbol, length)
        return self.function(
            f'define i64 @run({", ".join(map(str, lengths))}) nounwind "wasm-export-name"="run"'
        )

    def pointer(self, address: Extent) -> Value:
        return self.code.cast("inttoptr", self.indices.value(address), "ptr")

    def buffer(self, slot: Slot) -> Value:
        if slot.kind == "arena":
            return self.pointer(self.addresses[Slot("arena", 0)] + slot.at)
        return self.pointer(self.addresses[slot])

    def call(self, step: Launch | HostCall) -> None:
        if isinstance(step, HostCall):
            raise DeviceError("a WebAssembly module cannot call Python; remove the program's debug_print")
        blocks = self.indices.value(step.kernel.blocks)
        given = f"{self.arguments}, i64 0, {blocks}, {self.pointer(self.scratch)}"
        is_needed = self.code.binary("icmp sgt", blocks, 0)  # A kernel assumes that it has a block.
        self.code.branch(is_needed, lambda: self.code.line(f"call void {self.names[step.kernel]}({given})"))
