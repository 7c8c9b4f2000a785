"""A Kernel as a native function that runs a range of its blocks.

    void kernel(int64 *arguments, int64 first, int64 stop, char *scratch)

`arguments` holds the buffers' addresses, then the symbols' values. `scratch` is the calling thread's own,
and stands in for shared memory.
"""

from accy.backends.cpu.x86 import X86Arithmetic
from accy.backends.llvm.code import I64, POINTER, Value
from accy.backends.llvm.emitter import Emitter
from accy.backends.plan import ALIGNMENT
from accy.base import dtypes, extents
from accy.kernel.emulation import emulate
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Kernel, Op, dtype_of
from accy.kernel.serialize import serialize
from accy.kernel.vectorize import vectorize


class CpuEmitter(Emitter):
    def __init__(self, target: Target, triple: str) -> None:
        super().__init__(target)
        if triple.startswith("x86_64"):
            self.arithmetic = X86Arithmetic(self.code, target.features)

    def op_atomic(self, op: Op) -> Value:
        """One thread runs a whole block, so nothing contends for its shared memory."""
        (address, x), dtype = op.operands, dtype_of(op.operands[1])
        if (
            not isinstance(address, Address)
            or address.memory.space != "shared"
            or dtype in dtypes.HALVES | {dtypes.bool_}
        ):
            return super().op_atomic(op)
        pointer, value = self.pointer(address), self.value(x)
        old = self.code.load(value.type, pointer)
        self.code.store(self.arithmetic.apply(op.attributes["combine"], dtype, old, value), pointer)
        return old

    def module(self, kernel: Kernel) -> tuple[str, int]:
        """The LLVM text, and the bytes of scratch that it needs."""
        symbols, kernel = kernel.symbols, serialize(emulate(kernel, self.target), self.target.lanes(4))
        code, arguments, scratch_bytes = self.code, Value(POINTER, "%arguments"), 0
        for position, memory in enumerate(kernel.buffers):
            self.memories[memory] = code.load(POINTER, code.offset(arguments, "i64", position))
        for position, symbol in enumerate(symbols, len(kernel.buffers)):
            self.indices.bind(symbol, code.load(I64, code.offset(arguments, "i64", position)))
        for memory in kernel.shared:
            self.memories[memory] = code.offset(Value(POINTER, "%scratch"), "i8", scratch_bytes)
            scratch_bytes += (
                extents.bounds(extents.ceil_div(memory.size * memory.dtype.itemsize, ALIGNMENT))[1]
                * ALIGNMENT
            )
        body = vectorize(kernel).body

        def run(block: Value) -> None:
            self.indices.bind(kernel.block, block)
            self.indices.bind(kernel.thread, Value(I64, "0"))
            self.block(body)

        code.count(Value(I64, "%first"), Value(I64, "%stop"), run, surely=True)
        code.line("ret void")
        bits = 8 * self.target.vector_bytes
        header = "define void @kernel(ptr %arguments, i64 %first, i64 %stop, ptr %scratch) nounwind"
        return code.function(
            f'{header} "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        ), scratch_bytes
