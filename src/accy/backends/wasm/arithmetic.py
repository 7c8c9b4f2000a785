"""The operations for which LLVM would call a runtime library, which a module that is never linked lacks."""

from accy.backends.llvm.arithmetic import Arithmetic, literal
from accy.backends.llvm.code import Value
from accy.base import dtypes
from accy.base.dtypes import DType

# The bits of float32 numbers: infinity; float16's least normal number, and the first that overflows it.
_INFINITY, _LEAST_NORMAL, _TOO_LARGE = 0x7F800000, 113 << 23, 143 << 23
_BIASES = (127 - 15) << 23


class WasmArithmetic(Arithmetic):
    def multiply_high(self, dtype: DType, a: Value, b: Value) -> Value:
        """Long multiplication, in digits of 32 bits."""
        if dtype.itemsize < 8:
            return super().multiply_high(dtype, a, b)
        op, down = self.code.binary, "ashr" if dtype == dtypes.int64 else "lshr"
        (a0, a1), (b0, b1) = ((op("and", x, 2**32 - 1), op(down, x, 32)) for x in (a, b))
        middle = op("add", op("mul", a1, b0), op("lshr", op("mul", a0, b0), 32))
        carried = op("add", op("mul", a0, b1), op("and", middle, 2**32 - 1))
        return op("add", op("mul", a1, b1), op("add", op(down, middle, 32), op(down, carried, 32)))

    def widen_half(self, x: Value, source: DType) -> Value:
        if source != dtypes.float16:
            return super().widen_half(x, source)
        code, op = self.code, self.code.binary
        bits = code.cast("zext", code.cast("bitcast", x, "i16"), "i32")
        size = op("shl", op("and", bits, 0x7FFF), 13)
        scaled = op(
            "fmul", code.cast("bitcast", size, "float"), literal(2.0**112, dtypes.float32, x.type.lanes)
        )
        is_finite = op("icmp ult", size, 0x7C00 << 13)
        size = code.select(is_finite, code.cast("bitcast", scaled, "i32"), op("or", size, _INFINITY))
        return code.cast("bitcast", op("or", size, op("shl", op("and", bits, 0x8000), 16)), "float")

    def narrow_to_half(self, x: Value, dtype: DType) -> Value:
        if dtype != dtypes.float16:
            return super().narrow_to_half(x, dtype)
        code, op = self.code, self.code.binary
        bits = code.cast("bitcast", x, "i32")
        size = op("and", bits, 0x7FFFFFFF)
        # Adding a half rounds a small number to a multiple of 2**-24, which its low bits then count.
        shifted = op("fadd", code.cast("bitcast", size, "float"), literal(0.5, dtypes.float32, x.type.lanes))
        subnormal = op("and", code.cast("bitcast", shifted, "i32"), 0x7FF)
        odd = op("and", op("lshr", size, 13), 1)
        normal = op("lshr", op("add", op("add", size, 0xFFF - _BIASES), odd), 13)
        result = code.select(op("icmp ult", size, _LEAST_NORMAL), subnormal, normal)
        result = code.select(op("icmp uge", size, _TOO_LARGE), 0x7C00, result)
        result = code.select(op("icmp ugt", size, _INFINITY), 0x7E00, result)
        signed = op("or", result, op("and", op("lshr", bits, 16), 0x8000))
        return code.cast("bitcast", code.cast("trunc", signed, "i16"), "half")
