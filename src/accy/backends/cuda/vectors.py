"""Vector accesses to global memory that LLVM would do an element at a time."""

from accy.backends.cuda.assembly import GLOBAL, assembly, registers
from accy.backends.llvm.arithmetic import stored_type
from accy.backends.llvm.code import I32, I64, Type, Value, constant
from accy.backends.llvm.emitter import Emitter
from accy.kernel import ir
from accy.kernel.ir import Op

_WORD_BYTES = 4


class VectorAccesses(Emitter):
    def op_load(self, op: Op) -> Value:
        """Narrow lanes that may start within a word are shifted out of the words that they lie in."""
        address, mask = op.address, op.operands[1:]
        dtype, lanes = address.memory.dtype, ir.lanes_of(op.results[0])
        count, rest = divmod(lanes * dtype.itemsize, _WORD_BYTES)
        if mask or address.memory.writable or self.alignment(address) >= _WORD_BYTES or rest or count < 2:
            return super().op_load(op)
        code, pointer = self.code, self.pointer(address)

        def word_of(byte: Value) -> Value:
            return code.call("llvm.ptrmask.p1.i64", GLOBAL, byte, constant(I64, -_WORD_BYTES))

        places = [code.offset(word_of(pointer), "i32", n) for n in range(count)]
        places.append(word_of(code.offset(pointer, "i8", count * _WORD_BYTES - 1)))
        words = [
            code.pure(I32, f"load i32, {p}, align 4, !invariant.load !{{}}", p, reads=True) for p in places
        ]
        shift = code.binary("shl", code.cast("ptrtoint", pointer, "i32"), 3)
        vector = code.pack(
            [code.intrinsic("fshr", words[n + 1], words[n], shift) for n in range(count)], count
        )
        type_ = Type(stored_type(dtype), lanes)
        return self.loaded(code.reinterpret(vector, type_), dtype)

    def op_atomic(self, op: Op) -> Value:
        if (lanes := ir.lanes_of(op.results[0])) == 1:
            return super().op_atomic(op)
        text = (
            f"atom.global.add.v{lanes}.f32 {registers(0, lanes)}, [${lanes}], {registers(lanes + 1, lanes)};"
        )
        return assembly(
            self.code,
            Type("float", lanes),
            text,
            self.value(op.operands[0]),
            self.value(op.operands[1], lanes),
        )
