"""The lanewise ops of the kernel language as WGSL, one lane at a time.

An integer of 8 or 16 bits is held extended to 32, and a half as its bits. WGSL lets a driver reassociate, and
assume that there are no NaNs or infinities. So the NaN tests here read bits, and a float that must not be
reasoned about is made *opaque*: its bits are combined with a zero that is known only at run time.
"""

import math
from typing import Any

import numpy as np

from accy.backends.webgpu.adapter import Adapter
from accy.backends.webgpu.code import Code, index_type, integer
from accy.base import dtypes
from accy.base.dtypes import FLOATS, HALVES, SIGNED, DType, bool_, float32, float64, uint32, uint64
from accy.base.errors import DTypeError

_FUNCTIONS = ("floor", "ceil", "exp2")
_OPERATORS = {"add": "+", "multiply": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}

# Bools have no order and no exclusive or.
_LOGICAL = {
    "invert": "!{0}",
    "bitwise_xor": "{0} != {1}",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "less": "!{0} & {1}",
    "less_equal": "!{0} | {1}",
}


def unsigned(dtype: DType) -> str:
    """The type of its bits."""
    return "u64" if dtype.itemsize == 8 else "u32"


class Arithmetic:
    """A method for each op that is more than an operator. It takes the operands' dtype and their names."""

    def __init__(self, code: Code, adapter: Adapter, zero: str) -> None:
        self.let, self.adapter, self.zero = code.let, adapter, zero
        self.stored_only = HALVES if "shader-f64" in adapter.features else HALVES | {float64}
        """The floats that are held as their bits."""
        self._rounded: set[str] = set()
        self._numbers: set[str] = set()
        self._narrow: dict[str, str] = {}
        """The int32 that some int64s were made from."""

    def type(self, dtype: DType) -> str:
        if dtype in self.stored_only:
            return unsigned(dtype)
        return "bool" if dtype == bool_ else dtype.kind + unsigned(dtype)[1:]

    def literal(self, value: Any, dtype: DType) -> str:
        number = np.asarray(value, dtype)
        if dtype == bool_:
            return self.let("true" if value else "false")
        if dtype == dtypes.int64 and index_type(int(number)) == "i32":
            return self.convert(self.literal(value, dtypes.int32), dtypes.int32, dtype)
        if dtype not in FLOATS:
            return self.let(integer(int(number), self.type(dtype)))
        bits = integer(int(number.view(f"u{dtype.itemsize}")), unsigned(dtype))
        if dtype in self.stored_only:
            return self.let(bits)
        if np.finfo(dtype).tiny <= abs(number) < math.inf:
            name = self.let(f"{float(number)!r}{'lf' if dtype == float64 else 'f'}")
        else:
            name = self.from_bits(f"{bits} | {unsigned(dtype)}({self.zero})", dtype)
        if not np.isnan(number):
            self._numbers.add(name)
        return name

    def apply(self, name: str, dtype: DType, *operands: str) -> str:
        if name == "select":
            return self.passed_on(self.let("select({2}, {1}, {0})".format(*operands)), dtype)
        self._require(dtype)
        if dtype == bool_ and name in _LOGICAL:
            return self.let(_LOGICAL[name].format(*operands))
        if name in _FUNCTIONS:
            return self.let(f"{name}({operands[0]})")
        if name in _COMPARISONS:
            return self._compare(_COMPARISONS[name], dtype, *operands)
        if name in _OPERATORS:
            return self._result(
                f" {_OPERATORS[name]} ".join(self._settled(x, dtype) for x in operands), dtype
            )
        return self.let(getattr(self, name)(dtype, *operands))

    def _require(self, dtype: DType) -> None:
        if dtype in self.stored_only:
            raise DTypeError(f"the WebGPU adapter {self.adapter.name} cannot compute in {dtype}; use float32")

    # Bits

    def bits(self, x: str, dtype: DType) -> str:
        """As they are in memory, with zeros above them."""
        type_, wanted = self.type(dtype), unsigned(dtype)
        if type_ == wanted:
            return x
        word = f"u32({x})" if dtype == bool_ else f"bitcast<{wanted}>({x})"
        return self.let(
            f"{word} & {256**dtype.itemsize - 1}u" if type_ == "i32" and dtype.itemsize < 4 else word
        )

    def from_bits(self, word: str, dtype: DType) -> str:
        """From the low bits of an unsigned word."""
        if dtype == bool_:
            return self.let(f"({word} & 255u) != 0u")
        return self._wrapped(f"bitcast<{self.type(dtype)}>({word})", dtype)

    def _wrapped(self, x: str, dtype: DType) -> str:
        short = dtype.itemsize < 4 and dtype != bool_
        return self.let(f"extractBits({x}, 0u, {8 * dtype.itemsize}u)" if short else x)

    def _sign(self, dtype: DType) -> str:
        return integer(1 << 8 * dtype.itemsize - 1, unsigned(dtype))

    def _size(self, x: str, dtype: DType) -> str:
        return self.let(f"{self.bits(x, dtype)} & ~{self._sign(dtype)}")

    def _infinity(self, dtype: DType) -> str:
        return "0x7FF0000000000000lu" if dtype == float64 else "0x7F800000u"

    def is_nan(self, x: str, dtype: DType) -> str:
        return (
            "false" if x in self._numbers else self.let(f"{self._size(x, dtype)} > {self._infinity(dtype)}")
        )

    def _opaque(self, x: str, dtype: DType) -> str:
        return self.from_bits(f"{self.bits(x, dtype)} | {unsigned(dtype)}({self.zero})", dtype)

    def _apart(self, x: str, dtype: DType) -> str:
        """An opaque operand that cannot be seen to equal the other, opaque or not. Twice would undo it."""
        return self.from_bits(f"{self.bits(x, dtype)} ^ {unsigned(dtype)}({self.zero})", dtype)

    def _settled(self, x: str, dtype: DType) -> str:
        """An operand whose own rounding stays as it is."""
        return self._opaque(x, dtype) if x in self._rounded else x

    def _result(self, expression: str, dtype: DType) -> str:
        return self.passed_on(self._wrapped(expression, dtype), dtype)

    def passed_on(self, x: str, dtype: DType) -> str:
        """Notes that the driver may see how `x` was computed."""
        if dtype in FLOATS:
            self._rounded.add(x)
        return x

    # Ops

    def negative(self, dtype: DType, x: str) -> str:
        if dtype in FLOATS:
            return self.from_bits(f"{self.bits(self._settled(x, dtype), dtype)} ^ {self._sign(dtype)}", dtype)
        return self._wrapped(f"{self.type(dtype)}() - {x}", dtype)

    def abs(self, dtype: DType, x: str) -> str:
        return (
            self.from_bits(self._size(x, dtype), dtype)
            if dtype in FLOATS
            else self._wrapped(f"abs({x})", dtype)
        )

    def copysign(self, dtype: DType, x: str, y: str) -> str:
        return self.from_bits(
            f"{self._size(x, dtype)} | ({self.bits(y, dtype)} & {self._sign(dtype)})", dtype
        )

    def trunc(self, dtype: DType, x: str) -> str:
        """Mesa's own drops the sign of a float64 zero."""
        return self.copysign(dtype, self.apply("floor", dtype, self.abs(dtype, x)), x)

    def round(self, dtype: DType, x: str) -> str:
        """Mesa's own breaks float64 ties wrongly. Beside 2⁵² there are no fractions, so a sum rounds."""
        if dtype != float64:
            return f"round({x})"
        size, large = self.abs(dtype, x), self.literal(2.0**52, dtype)
        whole = self.subtract(dtype, self.apply("add", dtype, size, large), large)
        return self.copysign(dtype, self.let(f"select({size}, {whole}, {size} < {large})"), x)

    def invert(self, dtype: DType, x: str) -> str:
        return self._wrapped(f"~{x}", dtype)

    def subtract(self, dtype: DType, a: str, b: str) -> str:
        """A driver would take `x - x` to be 0."""
        b = self._apart(b, dtype) if dtype in FLOATS else b
        return self._result(f"{self._settled(a, dtype)} - {b}", dtype)

    def _compare(self, operator: str, dtype: DType, a: str, b: str) -> str:
        if a in self._narrow and b in self._narrow:
            a, b = self._narrow[a], self._narrow[b]
        elif dtype in (dtypes.int64, uint64):  # Mesa 22 miscompiles a widened integer beside a constant.
            a, b = self._opaque(a, dtype), self._opaque(b, dtype)
        elif dtype in FLOATS and a == b and operator != "<":
            return self.let(f"!{self.is_nan(a, dtype)}")
        elif dtype in FLOATS:  # NVIDIA would make a comparison and a select into a maximum, which drops NaNs.
            a, b = (self._apart(a, dtype), b) if a in self._numbers else (a, self._apart(b, dtype))
        return self.let(f"{a} {operator} {b}")

    def not_equal(self, dtype: DType, a: str, b: str) -> str:
        """WGSL's own may be false for a NaN."""
        return "!" + self.apply("equal", dtype, a, b)

    def fma(self, dtype: DType, *operands: str) -> str:
        if not self.adapter.fuses:
            return self.apply("add", dtype, self.apply("multiply", dtype, *operands[:2]), operands[2])
        return self._result(f"fma({', '.join(operands)})", dtype)

    def divide(self, dtype: DType, a: str, b: str) -> str:
        a, b = self._settled(a, dtype), self._apart(b, dtype)
        if self.adapter.fuses:  # A GPU multiplies by the reciprocal, which must not be subnormal.
            large = 2.0 ** (np.finfo(dtype).maxexp // 2)
            up, down, one = (self.literal(n, dtype) for n in (large, 1 / large, 1))
            scale = self.let(f"select(select({one}, {up}, abs({b}) < {down}), {down}, abs({b}) > {up})")
            a, b = (self._opaque(self.let(f"{x} * {scale}"), dtype) for x in (a, b))
        return self._refined(dtype, self.let(f"{a} / {b}"), b, a, f"1.0 / {b}")

    def sqrt(self, dtype: DType, x: str) -> str:
        root = self.let(f"sqrt({self._settled(x, dtype)})")
        return self._refined(dtype, root, root, x, f"0.5 / {root}")

    def _refined(self, dtype: DType, guess: str, factor: str, product: str, slope: str) -> str:
        """A GPU's quotients and roots are a few ulp off. A step of Newton's method mends that."""
        guess = self._opaque(guess, dtype)
        if not self.adapter.fuses:
            return guess
        residue = self.let(f"fma(-{guess}, {factor}, {product})")
        better = self.let(f"fma({residue}, {slope}, {guess})")
        # Zeros, infinities and NaNs stay as they were guessed.
        one = integer(1, unsigned(dtype))
        usual = f"{self._size(better, dtype)} - {one} < {self._infinity(dtype)} - {one}"
        return f"select({guess}, {better}, ({usual}))"

    def maximum(self, dtype: DType, a: str, b: str) -> str:
        return self._extreme(f"max({a}, {b})", dtype, a, b)

    def minimum(self, dtype: DType, a: str, b: str) -> str:
        return self._extreme(f"min({a}, {b})", dtype, a, b)

    def _extreme(self, usual: str, dtype: DType, a: str, b: str) -> str:
        if dtype not in FLOATS:
            return usual
        return f"select(select({usual}, {b}, {self.is_nan(b, dtype)}), {a}, {self.is_nan(a, dtype)})"

    def left_shift(self, dtype: DType, x: str, by: str) -> str:
        return self._shifted(self._wrapped(f"{x} << u32({by})", dtype), dtype, by)

    def right_shift(self, dtype: DType, x: str, by: str) -> str:
        if dtype in SIGNED:
            return f"{x} >> u32(min({self.bits(by, dtype)}, {8 * dtype.itemsize - 1}))"
        return self._shifted(f"{x} >> u32({by})", dtype, by)

    def _shifted(self, usual: str, dtype: DType, by: str) -> str:
        return f"select({usual}, {self.type(dtype)}(), {self.bits(by, dtype)} >= {8 * dtype.itemsize})"

    def quotient(self, dtype: DType, a: str, b: str) -> str:
        return self._wrapped(f"select({a} / {b}, {self.type(dtype)}(), {b} == 0)", dtype)

    def multiply_high(self, dtype: DType, a: str, b: str) -> str:
        type_, let = self.type(dtype), self.let
        if dtype.itemsize < 8:
            return f"{type_}(({dtype.kind}64({a}) * {dtype.kind}64({b})) >> {8 * dtype.itemsize}u)"
        # By halves. Only the upper ones have signs, and no partial sum overflows.
        (a_high, a_low), (b_high, b_low) = ((let(f"{x} >> 32u"), let(f"{x} & 0xFFFFFFFF")) for x in (a, b))
        middle = let(f"{a_high} * {b_low} + {type_}(u64({a_low} * {b_low}) >> 32u)")
        other = let(f"{a_low} * {b_high} + ({middle} & 0xFFFFFFFF)")
        return f"{a_high} * {b_high} + ({middle} >> 32u) + ({other} >> 32u)"

    def count_ones(self, dtype: DType, x: str) -> str:
        counts = (f"countOneBits({word})" for word in self._words(x, dtype))
        return f"{self.type(dtype)}({' + '.join(counts)})"

    def leading_zeros(self, dtype: DType, x: str) -> str:
        high, *low = (self.let(f"countLeadingZeros({word})") for word in self._words(x, dtype))
        count = (
            f"select({high}, 32u + {low[0]}, {high} == 32u)"
            if low
            else f"{high} - {32 - 8 * dtype.itemsize}u"
        )
        return f"{self.type(dtype)}({count})"

    def _words(self, x: str, dtype: DType) -> list[str]:
        """Its bits by 32 at a time, the highest first."""
        bits = self.bits(x, dtype)
        return [f"u32({bits} >> 32u)", f"u32({bits})"] if dtype.itemsize == 8 else [bits]

    # Conversions

    def convert(self, x: str, source: DType, dtype: DType) -> str:
        let, type_ = self.let, self.type(dtype)
        if source == dtype:
            return x
        if x in self._narrow:
            return self.convert(self._narrow[x], dtypes.int32, dtype)
        if (source, dtype) == (dtypes.int32, dtypes.int64):
            self._narrow[wide := let(f"i64({x})")] = x
            return wide
        if source in HALVES:
            wide = f"unpack2x16float({x}).x" if source == dtypes.float16 else f"bitcast<f32>({x} << 16u)"
            return self.convert(let(wide), float32, dtype)
        if (source, dtype) == (float64, dtypes.float16):  # Rounded to odd first, which keeps ties apart.
            bits = self.bits(x, float64)
            x = self.from_bits(f"({bits} | (({bits} & 0x1FFFFFFF) + 0x1FFFFFFF)) & ~0x1FFFFFFFlu", float64)
        if dtype in HALVES:
            narrow = self._to_float16 if dtype == dtypes.float16 else self._to_bfloat16
            return let(narrow(self.convert(x, source, float32)))
        if source in self.stored_only and dtype == float32:  # As every Python float is, on its way in.
            return self.from_bits(let(self._to_float32(x)), float32)
        self._require(source)
        self._require(dtype)
        if dtype == bool_:
            return self.apply("not_equal", source, x, self.literal(0, source))
        if {source, dtype} <= dtypes.INTEGERS:  # wgpu would extend by the sign of the result's type.
            x = f"{source.kind}{type_[1:]}({x})"
        if source not in FLOATS or dtype in FLOATS:
            return self._result(f"{type_}({self._settled(x, source)})", dtype)
        low, high = dtypes.limits(dtype)
        above, below = (self.literal(float(edge), source) for edge in (high + 1, low))
        clamped = f"select({type_}({x}), {integer(high, type_)}, {x} >= {above})"
        clamped = let(f"select({clamped}, {integer(low, type_)}, {x} <= {below})")
        return let(f"select({clamped}, {type_}(), {self.is_nan(x, source)})")

    def _shortened(self, bits: str, dtype: DType, by: int) -> str:
        """Without its lowest bits, to nearest even."""
        return self.let(
            f"({bits} + {integer((1 << by - 1) - 1, unsigned(dtype))} + (({bits} >> {by}u) & 1)) >> {by}u"
        )

    def _to_bfloat16(self, x: str) -> str:
        rounded = self._shortened(self.bits(x, float32), uint32, 16)
        return f"select({rounded}, 0x7FC0u, {self.is_nan(x, float32)})"

    def _to_float16(self, x: str) -> str:
        """WGSL's own conversion may round either way, and give anything out of range."""
        size = self._size(x, float32)
        normal = f"min({self._shortened(size, uint32, 13)} - {112 << 10}u, 0x7C00u)"
        subnormal = f"u32(round(abs({x}) * {2.0**24}))"
        finite = self.let(f"select({subnormal}, {normal}, {size} >= {113 << 23}u)")
        sign = f"(({self.bits(x, float32)} >> 16u) & 0x8000u)"
        return f"select({finite}, 0x7E00u, {self.is_nan(x, float32)}) | {sign}"

    def _to_float32(self, bits: str) -> str:
        """From the bits of a float64, with zero for what would be subnormal."""
        size = self._size(bits, float64)
        normal = f"u32(min({self._shortened(size, uint64, 29)} - {896 << 23}lu, 0x7F800000lu))"
        finite = self.let(f"select(0u, {normal}, {size} >= {897 << 52}lu)")
        sign = f"(u32({bits} >> 32u) & 0x80000000u)"
        return f"select({finite}, 0x7FC00000u, {self.is_nan(bits, float64)}) | {sign}"
