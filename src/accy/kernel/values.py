"""Run-time values inside a kernel, and arithmetic on them.

Python numbers are compile-time values, and take the dtype of the operand beside them. Integers that come
from loop counters and extents are *indices*: they stay symbolic, so they simplify, and a comparison that
their ranges decide is a plain Python bool.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE, evaluate
from accy.base.errors import LengthNeededError
from accy.base.extents import Expr, Extent
from accy.kernel.builder import current, error
from accy.kernel.ir import Constant, Need, Operand, Register, cannot_wrap, dtype_of, lanes_of

Scalar = Any
"""A Value, or a Python number, or an Expr."""

_ON_INDICES: dict[str, Callable[..., Extent]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": extents.minimum,
    "maximum": extents.maximum,
}

_HASH_FACTOR = 2**20

# An integer may be given to these by its bits, as in `x & 0xFFFF0000` for an int32.
_MODULAR = ("add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    return (lambda a, b: apply(name, b, a)) if swapped else (lambda *operands: apply(name, *operands))


class Value:
    """A scalar or a short vector that is known only when the kernel runs."""

    __slots__ = ("operand",)
    __array_ufunc__ = None

    def __init__(self, operand: Register | Constant | Expr) -> None:
        self.operand = operand

    @property
    def dtype(self) -> DType:
        return dtype_of(self.operand)

    @property
    def lanes(self) -> int:
        return lanes_of(self.operand)

    def astype(self, dtype: DType) -> Value:
        return convert(self, dtype)

    def bitcast(self, dtype: DType) -> Value:
        dtype = as_dtype(dtype)
        if dtype.itemsize != self.dtype.itemsize or (dtype == dtypes.bool_) != (self.dtype == dtypes.bool_):
            raise error(f"bitcast needs numbers of one width, but got {self.dtype} and {dtype}")
        return self if dtype == self.dtype else emit("bitcast", dtype, self)

    def __getitem__(self, lane: int) -> Value:
        return permute(self, self, [range(self.lanes)[lane]])

    def __bool__(self) -> bool:
        raise error(
            "this value is known only at run time, so `assert` and `in` cannot test it; "
            "to branch on it in a helper, decorate that with k.inline"
        )

    def __index__(self) -> int:
        message = "this value is known only at run time, but a compile-time integer is needed here"
        if isinstance(self.operand, Expr) and _is_length(self.operand):
            needed = LengthNeededError(message, current().location)
            needed.length = self.operand
            raise needed
        raise error(message)

    def __float__(self) -> NoReturn:
        raise error(
            "Python cannot compute with a run-time value; use the kernel language's k.exp, k.sqrt and so on"
        )

    def __round__(self) -> Scalar:
        return apply("round", self).astype(dtypes.int64)

    def __pos__(self) -> Value:
        return self

    def __repr__(self) -> str:
        return f"<{self.dtype}{f'x{self.lanes}' if self.lanes > 1 else ''}>"

    def __divmod__(self, other: Scalar) -> tuple[Scalar, Scalar]:
        return self // other, self % other

    def __rdivmod__(self, other: Scalar) -> tuple[Scalar, Scalar]:
        return other // self, other % self

    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __hash__ = object.__hash__


def lift(e: Extent) -> Scalar:
    """An extent as a kernel sees it: an index, or a Python int."""
    return Value(e) if isinstance(e, Expr) else e


def as_extent(x: Scalar) -> Extent | None:
    """The extent that `x` stands for, if it is an index or a Python int."""
    if type(x) is Value:
        x = x.operand
    return x if type(x) is int or type(x) is Expr else None


def index(x: Scalar) -> Extent:
    """Any integer as an extent. One that was computed from data becomes a new symbol."""
    if (e := as_extent(x)) is not None:
        return e
    if not isinstance(x, Value | np.integer) or x.dtype not in dtypes.INTEGERS or getattr(x, "lanes", 1) > 1:
        raise error(f"an index must be an integer, but got {x!r}")
    if isinstance(x, np.integer):
        return int(x)
    if isinstance(x.operand, Constant):
        return int(x.operand.value)
    return current().bind(x.operand, *dtypes.limits(x.dtype))


def assume(x: Scalar, low: Scalar, high: Scalar, what: str = "an assumed index") -> Scalar:
    """The integer `x`, with a promise that `low <= x <= high` here, which later arithmetic may use."""
    e, first, last = as_extent(x), index(low), index(high)
    if e is not None and (isinstance(e, int) or (extents.at_most(first, e) and extents.at_most(e, last))):
        return lift(e)
    needs = {"needs": (Need(e := index(x), first, last, what),)} if current().notes_needs else {}
    return Value(current().bind(x.operand if e is None else e, first, last, **needs))


def as_dtype(dtype: Any) -> DType:
    """A dtype from any of NumPy's ways to name one. Python's `float` is the kernel's own."""
    found = current().float if dtype is float else np.dtype(dtype)
    if found not in dtypes.ALL:
        raise error(f"a kernel cannot compute with {found}")
    return found


def natural_dtype(*operands: Scalar) -> DType:
    """The dtype in which these operands meet. Python numbers give way to Values of their kind or above."""
    typed = [x.dtype for x in operands if isinstance(x, Value | np.generic)]
    dtype = typed[0] if typed else dtypes.bool_
    for other in typed[1:]:
        dtype = dtypes.promote(dtype, other)
    for x in operands:
        if isinstance(x, Value | np.generic | bool):
            continue
        if isinstance(x, float):
            dtype = dtype if dtype in dtypes.FLOATS else current().float
        elif isinstance(x, int | Expr):
            dtype = dtypes.int64 if dtype == dtypes.bool_ else dtype
        else:
            raise error(f"a kernel computes with numbers, but got a {type(x).__name__}")
    return dtype


def convert(x: Scalar, dtype: DType) -> Value:
    """`x` as `dtype`; this is also how a Python number gets a type of its own."""
    dtype = dtype if isinstance(dtype, np.dtype) and dtype in dtypes.ALL else as_dtype(dtype)
    if isinstance(x, Expr):
        x = Value(x)
    if not isinstance(x, Value):
        natural_dtype(x)
        if (
            isinstance(x, int)
            and dtype in dtypes.INTEGERS
            and not -(2 ** (8 * dtype.itemsize - 1)) <= x < 256**dtype.itemsize
        ):
            raise error(f"{x} does not fit {dtype}")
        return Value(Constant(dtype, dtypes.convert(float(x) if dtype in dtypes.FLOATS else x, dtype).item()))
    if x.dtype == dtype:
        return x
    if x.dtype in dtypes.HALVES and dtype != dtypes.float32:
        x = convert(x, dtypes.float32)
    return emit("convert", dtype, x)


def _would_wrap(x: Scalar, dtype: DType) -> bool:
    if type(x) is not int or dtype not in dtypes.INTEGERS or not current().by_user:
        return False
    low, high = dtypes.limits(dtype)
    return not low <= x <= high


def held_in(x: Scalar, dtype: DType) -> Value:
    """`x` as the dtype of the value beside it, which a Python int must fit."""
    if _would_wrap(x, dtype):
        raise error(f"{x} does not fit {dtype}; convert it, or the value beside it")
    return convert(x, dtype)


def operand(x: Scalar, dtype: DType) -> Operand:
    return convert(x, dtype).operand


def emit(name: str, dtype: DType, *operands: Value, **attributes: Any) -> Value:
    """Adds a lanewise op."""
    widths = {x.lanes for x in operands} - {1}
    if len(widths) > 1:
        raise error(f"{name} needs vectors of one width, but got {' and '.join(map(repr, operands))}")
    return Value(
        current().value(name, dtype, max(widths, default=1), *(x.operand for x in operands), **attributes)
    )


def apply(name: str, *operands: Scalar) -> Scalar:
    """Any operation of `accy.base.elementwise`. Half types are computed in float32 and rounded back."""
    row = ELEMENTWISE[name]
    if len(operands) != row.arity:
        raise error(f"{name} takes {row.arity} operands, but got {len(operands)}")
    known = _known_result(name, operands)
    if known is not None:
        return known
    dtype = natural_dtype(*operands)
    if row.dtypes == dtypes.FLOATS and dtype not in dtypes.FLOATS:
        dtype = current().float
    if dtype == dtypes.bool_ and name in ("add", "subtract", "multiply", "negative"):
        dtype = dtypes.int64
    if dtype not in row.dtypes:
        raise error(f"{name} does not take {' and '.join(map(repr, operands))}")
    working = dtype if name == "nextafter" else dtypes.widened(dtype)
    if row.predicate and any(_would_wrap(x, dtype) for x in operands):  # It lies beyond every value.
        return bool(evaluate(name, *(np.array(float(x) if type(x) is int else 0.0) for x in operands)))
    values = [convert((convert if name in _MODULAR else held_in)(x, dtype), working) for x in operands]
    if row.predicate:
        return emit(name, dtypes.bool_, *values)
    if row.native:
        return convert(_contracting(name, working, *values), dtype)
    if current().calls_maths and working in (dtypes.float32, dtypes.float64):
        return convert(emit("call", working, *values, function=name), dtype)
    from accy.kernel import maths

    with current().within(by_user=False, products=None, float=dtypes.float32):  # They round as written.
        return convert(getattr(maths, name)(*values), dtype)


def _contracting(name: str, dtype: DType, *operands: Value) -> Value:
    """Adds a native op, or a multiply-add in the place of a sum with a product."""
    products = current().products
    if products is not None and dtype in dtypes.FLOATS and name in ("add", "subtract"):
        a, b = operands
        if a.operand in products:
            return emit("fma", dtype, *products[a.operand], b if name == "add" else -b)
        if b.operand in products:
            x, y = products[b.operand]
            return emit("fma", dtype, x if name == "add" else -x, y, a)
    result = emit(name, dtype, *operands)
    if products is not None and name == "multiply":
        products[result.operand] = operands
    return result


def _known_result(name: str, operands: Sequence[Scalar]) -> Scalar | None:
    """The result if it needs no op: compile-time numbers, index arithmetic, and logic beside a known bool."""
    indices: list[Any] = [as_extent(x) for x in operands]
    if all(e is not None for e in indices):
        if name in _ON_INDICES and (name not in ("floor_divide", "remainder") or _positive(indices[1])):
            result = _ON_INDICES[name](*indices)
            return None if current().by_user and _may_be_hash(name, indices, result) else lift(result)
        if ELEMENTWISE[name].predicate:
            return _known_order(name, *indices)
    if not any(isinstance(x, Value | Expr | np.generic) for x in operands):
        numbers = np.array(operands, float if ELEMENTWISE[name].dtypes == dtypes.FLOATS else None)
        return evaluate(name, *numbers).item()
    if name in ("bitwise_and", "bitwise_or"):
        for known, other in (operands, operands[::-1]):
            if isinstance(known, bool) and natural_dtype(other) == dtypes.bool_:
                return other if known == (name == "bitwise_and") else known
    return None


def _may_be_hash(name: str, operands: Sequence[Extent], result: Extent) -> bool:
    """Whether it may well wrap, which extents do not. Real indices have small factors, and are linear."""
    if isinstance(result, int) or cannot_wrap(result):
        return False
    is_product = name == "multiply" and not any(map(_is_length, operands))
    return is_product or max(map(abs, extents.terms(result).values())) >= _HASH_FACTOR


def _is_length(e: Extent) -> bool:
    """Whether it depends on none of the kernel's own symbols."""
    return "%" not in "".join(map(str, extents.symbols(e)))


def _positive(divisor: Extent) -> bool:
    """Extents take it that no divisor is 0. A length that is has no elements to compute."""
    return extents.at_most(int(current().by_user and not _is_length(divisor)), divisor)


def _known_order(name: str, a: Extent, b: Extent) -> bool | None:
    if name in ("less", "less_equal"):
        a += name == "less"
        return True if extents.at_most(a, b) else False if extents.at_most(b + 1, a) else None
    if a == b or extents.at_most(a + 1, b) or extents.at_most(b + 1, a):
        return (a == b) == (name == "equal")
    return None


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return apply("minimum", a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return apply("maximum", a, b)


def logical_not(x: Scalar) -> Scalar:
    return ~convert(x, dtypes.bool_) if isinstance(x, Value) else not x


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """Chooses between two values that have both been computed."""
    dtype = natural_dtype(if_true, if_false)
    if not isinstance(condition, Value):
        chosen = if_true if condition else if_false
        return convert(chosen, dtype) if isinstance(if_true, Value) or isinstance(if_false, Value) else chosen
    return emit(
        "select", dtype, convert(condition, dtypes.bool_), held_in(if_true, dtype), held_in(if_false, dtype)
    )


def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """`a*b + c`, rounded once on targets with the feature "fma"."""
    dtype = natural_dtype(a, b, c)
    if dtype not in dtypes.FLOATS:
        return a * b + c
    working = dtypes.widened(dtype)
    return convert(emit("fma", working, *(convert(convert(x, dtype), working) for x in (a, b, c))), dtype)


def _on_integers(name: str, doc: str) -> Callable[..., Value]:
    def function(*operands: Scalar) -> Value:
        dtype = natural_dtype(*operands)
        if dtype not in dtypes.INTEGERS:
            raise error(f"{name} takes integers, but got {dtype}")
        return emit(name, dtype, *(convert(x, dtype) for x in operands))

    function.__doc__ = doc
    return function


quotient = _on_integers("quotient", "Integer division towards zero; 0 for a divisor of 0.")
multiply_high = _on_integers("multiply_high", "The upper half of the double-width product.")
leading_zeros = _on_integers("leading_zeros", "How many high bits are 0.")
count_ones = _on_integers("count_ones", "How many bits are 1.")


def pack(scalars: Sequence[Scalar]) -> Value:
    """A vector of the scalars."""
    dtype = natural_dtype(*scalars)
    return Value(current().value("pack", dtype, len(scalars), *(operand(x, dtype) for x in scalars)))


def filled(x: Scalar, dtype: DType, lanes: int) -> Value:
    """A vector with `x` in every lane."""
    return pack([convert(x, dtype)] * lanes)


def lane_bits(mask: Value) -> Value:
    """A uint64 whose bit `n` is lane `n` of a vector of up to 64 bools."""
    if mask.dtype != dtypes.bool_ or mask.lanes > 64:
        raise error(f"lane_bits takes up to 64 bools, but got {mask!r}")
    return Value(current().value("lane_bits", dtypes.uint64, 1, mask.operand))


def compress(x: Value, mask: Value) -> Value:
    """A vector that starts with the lanes of `x` where `mask` holds. It needs the feature "compress"."""
    if "compress" not in current().target.features or mask.dtype != dtypes.bool_ or mask.lanes != x.lanes:
        raise error(f"this target cannot compress {x!r} by {mask!r}")
    return Value(current().value("compress", x.dtype, x.lanes, x.operand, mask.operand))


def lookup(table: Value, places: Value) -> Value:
    """The lanes of two float32 registers at a register of int32 `places`. It needs the feature "lookup"."""
    forms, target = [(x.dtype, x.lanes) for x in (table, places)], current().target
    wanted = [(dtypes.float32, 2 * target.lanes(4)), (dtypes.int32, target.lanes(4))]
    if "lookup" not in target.features or forms != wanted:
        raise error(f"this target cannot look up {places!r} in {table!r}")
    return Value(current().value("lookup", table.dtype, places.lanes, table.operand, places.operand))


def permute(a: Value, b: Value, pattern: Sequence[int]) -> Value:
    """The lanes `pattern` of the vectors `a` and `b` laid end to end."""
    if (a.dtype, a.lanes) != (b.dtype, b.lanes) or not all(0 <= lane < 2 * a.lanes for lane in pattern):
        raise error(f"cannot take the lanes {list(pattern)} of {a!r} and {b!r}")
    return Value(
        current().value("permute", a.dtype, len(pattern), a.operand, b.operand, pattern=tuple(pattern))
    )
