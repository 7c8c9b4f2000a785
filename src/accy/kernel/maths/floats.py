"""The layout of a float, and the small steps that the maths functions are made of."""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.kernel import Scalar, Value
from accy.kernel.builder import current
from accy.kernel.ir import Constant
from accy.kernel.maths.tables import Table
from accy.kernel.values import emit


class Format(NamedTuple):
    signed: DType
    unsigned: DType
    width: int
    fraction: int
    """How many bits lie below the exponent."""
    bias: int

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def exponent_mask(self) -> int:
        return (2 * self.bias + 1) << self.fraction

    @property
    def shifter(self) -> float:
        """Adding this rounds a small float to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction


@functools.cache
def format_of(dtype: DType) -> Format:
    info, size = ml_dtypes.finfo(dtype), dtype.itemsize
    return Format(np.dtype(f"i{size}"), np.dtype(f"u{size}"), 8 * size, info.nmant, info.maxexp - 1)


def bits(x: Value) -> Value:
    return x.bitcast(format_of(x.dtype).signed)


def like(x: Value, number: float) -> Value:
    return k.convert(number, x.dtype)


def known(x: Value) -> Any:
    """The number that `x` holds, if that is known at compile time."""
    return x.operand.value if isinstance(x.operand, Constant) else None


def fused() -> bool:
    return "fma" in k.target().features


def has_instruction(name: str, x: Value) -> bool:
    """An approximation is only accurate enough beside a fused multiply-add."""
    return name in k.target().features and x.dtype == dtypes.float32 and fused()


def divided(a: Value, b: Value, refined: bool = False) -> Value:
    """a / b within 2 ulp, for a `b` whose reciprocal is normal. If `refined`, it is as good as `/`."""
    if not has_instruction("reciprocal", b):
        return a / b
    inverse = emit("reciprocal", b.dtype, b)
    guess = a * inverse
    return k.fma(k.fma(-guess, b, a), inverse, guess) if refined else guess


@functools.cache
def pieces(number: Fraction, *precisions: int) -> tuple[float, ...]:
    """Floats of so many significant bits each, whose sum is as near to `number` as it can be."""
    found = []
    for precision in precisions:
        unit = Fraction(2) ** (int(np.frexp(float(number))[1]) - precision)
        found.append(float(round(number / unit) * unit))
        number -= Fraction(found[-1])
    return tuple(found)


def polynomial(x: Value, table: Table) -> Value:
    total, *rest = table[x.dtype]
    return functools.reduce(lambda total, coefficient: k.fma(total, x, coefficient), rest, like(x, total))


def odd_polynomial(x: Value, square: Value, table: Table) -> Value:
    """x + x³ P(x²)."""
    return k.fma(x * square, polynomial(square, table), x)


# A NaN passes through these two. Each is one instruction: a CPU's own minimum is this select.
def at_most(x: Value, limit: float) -> Value:
    return k.minimum(x, limit) if k.target().gpu else k.where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return k.maximum(x, limit) if k.target().gpu else k.where(x < limit, limit, x)


def any_lane(condition: Scalar) -> Scalar:
    if getattr(condition, "lanes", 1) == 1:
        return condition
    return Value(current().value("reduce_lanes", dtypes.bool_, 1, condition.operand))


def rarely(condition: Value, compute: Callable[[], tuple[Value, ...]], *usual: Value) -> tuple[Value, ...]:
    """What `compute` gives where `condition` holds, and `usual` elsewhere. It runs only when needed."""

    def replaced() -> tuple[Value, ...]:
        if condition.lanes == 1:
            return compute()
        return tuple(k.where(condition, a, b) for a, b in zip(compute(), usual, strict=True))

    return k.branch(any_lane(condition), replaced, lambda: usual)
