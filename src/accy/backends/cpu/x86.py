"""Where x86 has a better instruction than LLVM would pick, or lacks one that LLVM would call for."""

import functools
from collections.abc import Sequence

from accy.backends.llvm.arithmetic import element_type, literal
from accy.backends.llvm.code import I32, Type, Value, constant
from accy.backends.llvm.halves import SoftHalves
from accy.base import dtypes
from accy.base.dtypes import DType


class X86Arithmetic(SoftHalves):
    def float_extreme(self, name: str, a: Value, b: Value) -> Value:
        """x86's own instruction passes on a NaN in one operand, which leaves only the other to test."""
        code = self.code
        a, b = (a, b) if b.name.startswith("%") else (b, a)
        kept = code.select(code.binary("fcmp olt" if name == "maximum" else "fcmp ogt", a, b), b, a)
        test = code.binary("fcmp uno", b, b)
        return code.select(test, constant(a.type, "0x7FF8000000000000"), kept)

    def _by_registers(self, name: str, operands: Sequence[Value], *rest: Value) -> Value:
        """A masked AVX-512 intrinsic, on as many whole registers as the operands reach into."""
        code, lanes = self.code, operands[0].type.lanes
        width, kind = (16, "ps") if operands[0].type.element == "float" else (8, "pd")
        name, every_lane = f"llvm.x86.avx512.{name}.{kind}.512", constant(Type(f"i{width}"), -1)
        vectors = [code.splat(x, max(lanes, 2)) for x in operands]
        total = vectors[0]
        for first in range(0, lanes, width):
            parts = [code.shuffle(x, x, [(first + i) % lanes for i in range(width)]) for x in vectors]
            part = code.call(name, parts[0].type, *parts, parts[0], every_lane, *rest)
            part = code.shuffle(part, part, [i % width for i in range(total.type.lanes)])
            total = code.shuffle(total, part, [i + total.type.lanes * (i >= first) for i in range(lanes)])
        return total

    def scale(self, dtype: DType, x: Value, n: Value) -> Value:
        usual_rounding = constant(I32, 4)
        return self._by_registers("mask.scalef", (x, n), usual_rounding)

    def apply(self, name: str, dtype: DType, *operands: Value) -> Value:
        is_wide_root = name == "sqrt" and dtype == dtypes.float32 and operands[0].type.lanes >= 16
        if is_wide_root and "slow_sqrt" in self.features:
            return self._sqrt(*operands)
        if name in ("floor", "ceil", "trunc", "round"):  # LLVM would round a widened float16 lane by lane.
            operands = (self.code.intrinsic("arithmetic.fence", *operands),)
        if name == "copysign":  # It would take a float16's sign from a float64, by calling a library.
            operands = (operands[0], self.code.intrinsic("arithmetic.fence", operands[1]))
        return super().apply(name, dtype, *operands)

    def convert(self, x: Value, source: DType, dtype: DType) -> Value:
        """A float on its way to a short integer is clamped first, which takes fewer steps than afterwards."""
        if source not in dtypes.FLOATS - dtypes.HALVES or dtype not in dtypes.INTEGERS:
            return super().convert(x, source, dtype)
        code = self.code
        x = code.intrinsic("arithmetic.fence", x)  # LLVM would convert a widened float16 lane by lane.
        if dtype.itemsize >= 4:
            return super().convert(x, source, dtype)
        if dtype in dtypes.SIGNED:
            x = code.select(code.binary("fcmp uno", x, x), literal(0, source, x.type.lanes), x)
        for test, limit in zip(("ogt", "olt"), dtypes.limits(dtype), strict=True):
            edge = literal(limit, source, x.type.lanes)
            x = code.select(code.binary(f"fcmp {test}", x, edge), x, edge)
        return code.resize(code.cast("fptosi", x, "i32"), element_type(dtype))

    def _sqrt(self, x: Value) -> Value:
        """A step of Goldschmidt's iteration from an estimate, and then a correction by the exact residual.

        It gives the instruction's result for every float32, and leaves the divider free.
        """
        code, fma = self.code, functools.partial(self.fma, dtypes.float32)
        times, minus = (
            functools.partial(code.binary, "fmul"),
            functools.partial(self.negative, dtypes.float32),
        )
        half, tiny, up, down = (
            literal(n, dtypes.float32, x.type.lanes) for n in (0.5, 2**-96, 2**64, 2**-32)
        )
        is_tiny = code.binary("fcmp olt", x, tiny)  # Its residual would underflow.
        square = code.select(is_tiny, times(x, up), x)
        estimate = self._by_registers("rsqrt14", [square])
        root, slope = times(square, estimate), times(half, estimate)
        error = fma(minus(root), slope, half)
        root, slope = fma(root, error, root), fma(slope, error, slope)
        root = fma(fma(minus(root), root, square), slope, root)
        zero_or_infinity = constant(I32, 0x260)
        is_own_root = code.call(f"llvm.is.fpclass.{x.type.mangled}", x.type.of("i1"), x, zero_or_infinity)
        return code.select(is_own_root, x, code.select(is_tiny, times(root, down), root))

    def dot_pairs(self, dtype: DType, a: Value, b: Value, total: Value) -> Value:
        halves = Type("bfloat", 2 * total.type.lanes)
        a, b = (self.code.reinterpret(x, halves) for x in (a, b))
        return self.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)

    def _rounded_to_bfloat16(self, x: Value) -> Value:
        """One instruction rounds two registers, but LLVM does not choose it."""
        code, lanes = self.code, x.type.lanes
        if lanes not in (32, 64, 128):
            return code.cast("fptrunc", x, "bfloat")
        low, high = (code.shuffle(x, x, range(first, first + lanes // 2)) for first in (0, lanes // 2))
        if lanes == 32:
            return code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", x.type.of("bfloat"), high, low)
        return code.shuffle(self._rounded_to_bfloat16(low), self._rounded_to_bfloat16(high), range(lanes))

    def _narrow_to_bfloat16(self, x: Value) -> Value:
        """The instruction takes a subnormal for 0, so one is lent the least exponent while it is rounded."""
        code, bits = self.code, self.code.cast("bitcast", x, "i32")
        small = code.binary("icmp eq", code.binary("and", bits, 0x7F800000), 0)
        normal = code.cast("bitcast", code.select(small, code.binary("add", bits, 1 << 23), bits), "float")
        rounded = code.cast("bitcast", self._rounded_to_bfloat16(normal), "i16")
        return code.select(small, code.binary("sub", rounded, 1 << 7), rounded)

    def narrow_to_half(self, x: Value, dtype: DType) -> Value:
        if dtype == dtypes.bfloat16 and "avx512bf16" in self.features and x.type.lanes % 16 == 0:
            return self._narrow_to_bfloat16(x)
        return super().narrow_to_half(x, dtype)
