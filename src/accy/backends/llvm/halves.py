"""Conversions of float16 for processors that have none, where LLVM would call a runtime library."""

from accy.backends.llvm.arithmetic import Arithmetic, literal
from accy.backends.llvm.code import Value, constant
from accy.base import dtypes
from accy.base.dtypes import DType

# The bits of float32 numbers: infinity, and float16's least normal number.
_INFINITY, _LEAST_NORMAL = 0x7F800000, 113 << 23
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00
# How much greater a float32's exponent bias is, and how many more bits its fraction has.
_BIAS, _EXTRA_BITS = 127 - 15, 13


class SoftHalves(Arithmetic):
    """With the feature "f16c" it leaves them to the processor."""

    def widen_half(self, x: Value, source: DType) -> Value:
        if source != dtypes.float16 or "f16c" in self.features:
            return super().widen_half(x, source)
        code, op = self.code, self.code.binary
        bits = code.cast("sext", code.cast("bitcast", x, "i16"), "i32")
        moved = op("shl", op("and", bits, 0x7FFF), _EXTRA_BITS)
        # One multiplication corrects the exponent's bias, and normalises a subnormal too.
        bias = literal(2.0**_BIAS, dtypes.float32, x.type.lanes)
        finite = code.cast("bitcast", op("fmul", code.cast("bitcast", moved, "float"), bias), "i32")
        is_finite = op("icmp ult", moved, _HALF_INFINITY << _EXTRA_BITS)
        size = code.select(is_finite, finite, op("or", moved, _INFINITY))
        return code.cast("bitcast", op("or", size, op("and", bits, -(2**31))), "float")

    def narrow_to_half(self, x: Value, dtype: DType) -> Value:
        if dtype != dtypes.float16 or "f16c" in self.features:
            return super().narrow_to_half(x, dtype)
        code, op = self.code, self.code.binary
        bits, size = (code.cast("bitcast", y, "i32") for y in (x, code.intrinsic("fabs", x)))
        odd = op("and", op("lshr", size, _EXTRA_BITS), 1)
        rebiased = op("add", size, 0xFFF - (_BIAS << 23))  # With just under half of the last place.
        normal = op("lshr", op("add", rebiased, odd), _EXTRA_BITS)
        # Adding one half rounds a small number to a multiple of 2**-24, and leaves that in the low bits.
        shifted = op("fadd", code.intrinsic("fabs", x), literal(0.5, dtypes.float32, x.type.lanes))
        subnormal = op("and", code.cast("bitcast", shifted, "i32"), 0x7FF)
        result = code.select(op("icmp ult", size, _LEAST_NORMAL), subnormal, normal)
        result = code.intrinsic("umin", result, constant(size.type, _HALF_INFINITY))
        result = code.select(op("fcmp uno", x, x), _HALF_NAN, result)
        signed = op("or", result, op("and", op("lshr", bits, 16), 0x8000))
        return code.cast("bitcast", code.cast("trunc", signed, "i16"), "half")
