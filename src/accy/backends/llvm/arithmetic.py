"""The lanewise ops of the kernel language as LLVM instructions."""

import numpy as np

from accy.backends.llvm.code import I1, Code, Type, Value, constant
from accy.base import dtypes
from accy.base.dtypes import FLOATS, SIGNED, DType

# Nothing computes in bfloat16, so its bits travel as an integer, which every target can move.
_FLOATS = {dtypes.float16: "half", dtypes.bfloat16: "i16", dtypes.float32: "float", dtypes.float64: "double"}

# The instruction for floats, for signed integers, and for unsigned integers and bools.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}

_INTRINSICS = {
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "roundeven",
    "sqrt": "sqrt",
    "copysign": "copysign",
    "count_ones": "ctpop",
}


def kind_of(dtype: DType) -> int:
    """Its column in a table of instructions: floats, signed integers, or the rest."""
    if dtype in FLOATS:
        return 0
    return 1 if dtype in SIGNED else 2


def element_type(dtype: DType) -> str:
    """The type of a register."""
    return "i1" if dtype == dtypes.bool_ else stored_type(dtype)


def stored_type(dtype: DType) -> str:
    """The type in memory, where a bool is a byte."""
    return _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


def literal(value: object, dtype: DType, lanes: int = 1) -> Value:
    type_ = Type(element_type(dtype), lanes)
    if dtype == dtypes.bool_:
        return constant(type_, "true" if value else "false")
    bits = np.asarray(value, dtype).view(f"i{dtype.itemsize}").item()
    if type_.element.startswith("i"):
        return constant(type_, bits)
    return constant(type_, f"bitcast (i{8 * dtype.itemsize} {bits} to {type_.element})")


class Arithmetic:
    """A method for each op that takes more than one instruction, called with the operands' dtype."""

    def __init__(self, code: Code, features: frozenset[str]) -> None:
        self.code, self.features = code, features

    def apply(self, name: str, dtype: DType, *operands: Value) -> Value:
        if name in _INSTRUCTIONS:
            return self.code.binary(_INSTRUCTIONS[name][kind_of(dtype)], *operands)
        if name in _INTRINSICS:
            return self.code.intrinsic(_INTRINSICS[name], *operands)
        return getattr(self, name)(dtype, *operands)

    def select(self, dtype: DType, condition: Value, a: Value, b: Value) -> Value:
        """Unless it is marked unpredictable, x86 may turn a scalar select into a jump."""
        return self.code.pure(b.type, f"select {condition}, {a}, {b}, !unpredictable !{{}}", condition, a, b)

    def negative(self, dtype: DType, x: Value) -> Value:
        if dtype in FLOATS:
            return self.code.pure(x.type, f"fneg {x}", x)
        return self.code.binary("sub", constant(x.type, 0), x)

    def abs(self, dtype: DType, x: Value) -> Value:
        if dtype in FLOATS:
            return self.code.intrinsic("fabs", x)
        return self.code.intrinsic("abs", x, constant(I1, "false")) if dtype in SIGNED else x

    def invert(self, dtype: DType, x: Value) -> Value:
        return self.code.binary("xor", x, -1)

    def fma(self, dtype: DType, a: Value, b: Value, c: Value) -> Value:
        if "fma" in self.features:
            return self.code.intrinsic("fma", a, b, c)
        return self.code.binary("fadd", self.code.binary("fmul", a, b), c)

    def maximum(self, dtype: DType, a: Value, b: Value) -> Value:
        if dtype in FLOATS:
            return self.float_extreme("maximum", a, b)
        return self.code.intrinsic("smax" if dtype in SIGNED else "umax", a, b)

    def minimum(self, dtype: DType, a: Value, b: Value) -> Value:
        if dtype in FLOATS:
            return self.float_extreme("minimum", a, b)
        return self.code.intrinsic("smin" if dtype in SIGNED else "umin", a, b)

    def float_extreme(self, name: str, a: Value, b: Value) -> Value:
        """The maximum or minimum, which is NaN if either operand is."""
        return self.code.intrinsic(name, a, b)

    def left_shift(self, dtype: DType, x: Value, by: Value) -> Value:
        too_far = self.code.binary("icmp uge", by, 8 * dtype.itemsize)
        return self.code.select(too_far, 0, self.code.binary("shl", x, by))

    def right_shift(self, dtype: DType, x: Value, by: Value) -> Value:
        code, bits = self.code, 8 * dtype.itemsize
        if dtype in SIGNED:
            return code.binary("ashr", x, code.intrinsic("umin", by, constant(by.type, bits - 1)))
        return code.select(code.binary("icmp uge", by, bits), 0, code.binary("lshr", x, by))

    def quotient(self, dtype: DType, a: Value, b: Value) -> Value:
        """Division by 0, and of the least integer by -1, would trap."""
        code = self.code
        a, b = (code.pure(x.type, f"freeze {x}", x) for x in (a, b))
        by_zero = code.binary("icmp eq", b, 0)
        divisor = code.select(by_zero, 1, b)
        if dtype not in SIGNED:
            return code.select(by_zero, 0, code.binary("udiv", a, divisor))
        negates = code.binary("icmp eq", b, -1)
        quotient = code.binary("sdiv", a, code.select(negates, 1, divisor))
        return code.select(by_zero, 0, code.select(negates, self.negative(dtype, a), quotient))

    def multiply_high(self, dtype: DType, a: Value, b: Value) -> Value:
        code, bits = self.code, 8 * dtype.itemsize
        product = code.binary("mul", *(code.resize(x, f"i{2 * bits}", dtype in SIGNED) for x in (a, b)))
        return code.resize(code.binary("lshr", product, bits), a.type.element)

    def leading_zeros(self, dtype: DType, x: Value) -> Value:
        return self.code.intrinsic("ctlz", x, constant(I1, "false"))

    # Conversions

    def convert(self, x: Value, source: DType, dtype: DType) -> Value:
        code, element = self.code, element_type(dtype)
        if source in dtypes.HALVES:
            return self.convert(self.widen_half(x, source), dtypes.float32, dtype)
        if (source, dtype) == (dtypes.float64, dtypes.float16):
            return self.narrow_to_half(self._round_to_odd(x), dtype)
        if dtype in dtypes.HALVES:
            return self.narrow_to_half(self.convert(x, source, dtypes.float32), dtype)
        if dtype == dtypes.bool_:
            return self.apply("not_equal", source, x, literal(0, source, x.type.lanes))
        match source in FLOATS, dtype in FLOATS:
            case True, True:
                return code.cast("fpext" if dtype.itemsize > source.itemsize else "fptrunc", x, element)
            case False, True:
                return code.cast("sitofp" if source in SIGNED else "uitofp", x, element)
            case False, False:
                return code.resize(x, element, source in SIGNED)
        lanes, (low, high) = x.type.lanes, dtypes.limits(dtype)
        result = code.cast("fptosi" if dtype in SIGNED else "fptoui", x, element)
        for test, edge, outcome in (("oge", high + 1, high), ("ole", low, low), ("uno", 0, 0)):
            beyond = code.binary(f"fcmp {test}", x, literal(float(edge), source, lanes))
            result = code.select(beyond, literal(outcome, dtype, lanes), result)
        return result

    def widen_half(self, x: Value, source: DType) -> Value:
        code = self.code
        if source == dtypes.float16:
            return code.cast("fpext", x, "float")
        return code.cast("bitcast", code.binary("shl", code.cast("zext", x, "i32"), 16), "float")

    def narrow_to_half(self, x: Value, dtype: DType) -> Value:
        """From float32, to nearest even."""
        code = self.code
        if dtype == dtypes.float16:
            return code.cast("fptrunc", x, "half")
        bits = code.cast("bitcast", x, "i32")
        odd = code.binary("and", code.binary("lshr", bits, 16), 1)
        rounded = code.binary("add", code.binary("add", bits, 0x7FFF), odd)
        rounded = code.select(code.binary("fcmp uno", x, x), 0x7FC00000, rounded)
        return code.cast("trunc", code.binary("lshr", rounded, 16), "i16")

    def _round_to_odd(self, x: Value) -> Value:
        """A float32 that rounds to float16 as the float64 `x` itself would."""
        code, dropped = self.code, 2**29 - 1
        bits = code.cast("bitcast", x, "i64")
        carried = code.binary("add", code.binary("and", bits, dropped), dropped)
        sticky = code.binary("and", carried, dropped + 1)
        odd = code.binary("or", code.binary("and", bits, ~dropped), sticky)
        return code.cast("fptrunc", code.cast("bitcast", odd, "double"), "float")
