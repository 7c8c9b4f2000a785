"""The operations for which LLVM would call a runtime library, which a module that is never linked lacks."""

from accy.backends.cpu.x86 import X86Arithmetic
from accy.backends.llvm.code import Value
from accy.backends.llvm.halves import SoftHalves
from accy.base import dtypes
from accy.base.dtypes import DType


class WasmArithmetic(SoftHalves):
    # WebAssembly's own maximum takes eight instructions on x86, and its `pmax` takes one.
    float_extreme = X86Arithmetic.float_extreme

    def multiply_high(self, dtype: DType, a: Value, b: Value) -> Value:
        """Long multiplication, in digits of 32 bits."""
        if dtype.itemsize < 8:
            return super().multiply_high(dtype, a, b)
        op, down = self.code.binary, "ashr" if dtype == dtypes.int64 else "lshr"
        (a0, a1), (b0, b1) = ((op("and", x, 2**32 - 1), op(down, x, 32)) for x in (a, b))
        middle = op("add", op("mul", a1, b0), op("lshr", op("mul", a0, b0), 32))
        carried = op("add", op("mul", a0, b1), op("and", middle, 2**32 - 1))
        return op("add", op("mul", a1, b1), op("add", op(down, middle, 32), op(down, carried, 32)))
