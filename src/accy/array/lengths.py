"""Symbolic lengths as Python code sees them. Asking about one records a guard on the trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from accy.array.context import current
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import DTypeError, TracingError
from accy.base.extents import Expr, Extent, Shape

Size: TypeAlias = Any
"""An int, or a Length that stands for one."""

_ROUND = 2**12 * math.lcm(*range(1, 17))


class Retrace(BaseException):
    """Abandons a trace, to start it again with some symbols replaced. User code does not catch it."""

    def __init__(self, replacements: dict[Expr, Extent]) -> None:
        self.replacements = replacements


def _arithmetic(name: str) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        if not isinstance(other, Length) and not _is_integer(other):
            return _as_value(name)(self, other)
        operands = (self.extent, extent_of(other))
        a, b = operands[::-1] if name.startswith("r") else operands
        if name.endswith(("floordiv", "mod")) and size_of(b) <= 0:  # Extents take divisors to be positive.
            a, b = int(size_of(a)), int(size_of(b))
        return size_of(getattr(operator, name.removeprefix("r"))(a, b))

    return method


def _as_value(name: str) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        from accy.array.core import traced

        return getattr(traced(self), f"__{name}__")(other)

    return method


def _comparison(name: str, decide: Callable[[Extent], bool]) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        if isinstance(other, Length) or _is_integer(other):
            return decide(self.extent - extent_of(other))
        return getattr(operator, name)(int(self), other) if isinstance(other, float) else NotImplemented

    return method


def _is_integer(x: Any) -> bool:
    return hasattr(x, "__index__") and not hasattr(x, "__dlpack__")


class Length:
    """The length of an axis that may differ from call to call. It acts as an int.

    Arithmetic keeps it symbolic. A comparison limits the compiled code to calls with the same outcome, and
    `int(length)` limits it to this very length.
    """

    __slots__ = ("extent",)
    __array_ufunc__ = None  # NumPy scalars on the left defer to the operators below.

    def __init__(self, extent: Expr) -> None:
        self.extent = extent

    def __repr__(self) -> str:
        return repr(self.extent)

    def __format__(self, specification: str) -> str:
        """In the messages of array functions a length stays a symbol. Other text may steer the program."""
        trace = current().trace
        return format(
            int(self) if trace and not trace.operations and is_known(self) else repr(self), specification
        )

    def __str__(self) -> str:
        return format(self)

    def __index__(self) -> int:
        raise Retrace({symbol: _example(symbol) for symbol in extents.symbols(self.extent)})

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not _is_zero(self.extent)

    def __float__(self) -> float:
        return float(int(self))

    def __pos__(self) -> Size:
        return self

    def __neg__(self) -> Size:
        return size_of(-self.extent)

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    __add__, __radd__, __sub__, __rsub__ = map(_arithmetic, ("add", "radd", "sub", "rsub"))
    __mul__, __rmul__, __mod__, __rmod__ = map(_arithmetic, ("mul", "rmul", "mod", "rmod"))
    __floordiv__, __rfloordiv__ = map(_arithmetic, ("floordiv", "rfloordiv"))
    __truediv__, __rtruediv__, __pow__, __rpow__ = map(_as_value, ("truediv", "rtruediv", "pow", "rpow"))
    __eq__ = _comparison("eq", lambda e: _is_zero(e))
    __ne__ = _comparison("ne", lambda e: not _is_zero(e))
    __ge__ = _comparison("ge", lambda e: _is_nonnegative(e))
    __gt__ = _comparison("gt", lambda e: _is_nonnegative(e - 1))
    __le__ = _comparison("le", lambda e: _is_nonnegative(-e))
    __lt__ = _comparison("lt", lambda e: not _is_nonnegative(e))


def size_of(extent: Extent) -> Size:
    return Length(extent) if isinstance(extent, Expr) else extent


def extent_of(size: Size) -> Extent:
    if isinstance(size, Length):
        return size.extent
    if not hasattr(size, "__index__"):
        raise DTypeError(f"a length or position must be an integer, but got {size!r}")
    return operator.index(size)


def extents_of(sizes: Iterable[Size]) -> Shape:
    return tuple(map(extent_of, sizes))


def minimum(a: Size, b: Size) -> Size:
    """`min(a, b)`, which records no guard."""
    return size_of(extents.minimum(extent_of(a), extent_of(b)))


def maximum(a: Size, b: Size) -> Size:
    """`max(a, b)`, which records no guard."""
    return size_of(extents.maximum(extent_of(a), extent_of(b)))


def lesser(a: Size, b: Size) -> Size:
    """`min(a, b)`, settled by a guard where that can be done, which keeps the expression simple."""
    return min(a, b) if _can_settle(a, b) else minimum(a, b)


def greater(a: Size, b: Size) -> Size:
    """`max(a, b)`, in the manner of `lesser`."""
    return max(a, b) if _can_settle(a, b) else maximum(a, b)


def _can_settle(a: Size, b: Size) -> bool:
    trace = current().trace
    return is_known(a, b) or bool(trace and trace.settles and trace.operations)


def is_one(length: Size) -> bool:
    """Whether `length` is the int 1. It records no guard."""
    return isinstance(length, int) and length == 1


def index_dtype(length: Size) -> DType:
    """The narrower of int32 and int64 that is sure to hold `length`."""
    return dtypes.int32 if extents.at_most(extent_of(length), 2**31 - 1) else dtypes.int64


def is_known(*sizes: Size) -> bool:
    """Whether the sizes can be compared. Those that come from a `spec` have no value to go by."""
    trace = current().trace
    return Length not in map(type, sizes) or all(
        trace and symbol in trace.examples for symbol in extents.symbols(*extents_of(sizes))
    )


def _example(e: Extent) -> int:
    trace = current().trace
    value = extents.substitute(e, trace.examples if trace else {})
    if isinstance(value, Expr):
        raise TracingError(
            f"Python needs the value of {e}, but that is a symbolic length; give the axis a fixed length, "
            "or use jit(dynamic=True), which specialises where it has to"
        )
    return value


def _typical(e: Extent) -> Any:
    """The value of `e` if its symbols are large, different, and multiples of every small number."""
    return extents.substitute(e, {s: _ROUND * rank for rank, s in enumerate(extents.symbols(e), 1)})


def holds(e: Extent, strict: bool) -> bool:
    """The outcome of a guard."""
    return _is_zero(e) if strict else _is_nonnegative(e)


def _guard(e: Extent, strict: bool) -> bool:
    trace = current().trace
    value = _typical(e) if trace and trace.assumes and trace.operations else _example(e)
    assert trace is not None
    return trace.guards.setdefault((e, strict), value == 0 if strict else value >= 0)


def _is_nonnegative(e: Extent) -> bool:
    return extents.at_most(0, e) or (not extents.at_most(e, -1) and _guard(e, strict=False))


def _is_zero(e: Extent) -> bool:
    if isinstance(e, int) or extents.at_most(1, e) or extents.at_most(e, -1):
        return e == 0
    if not _guard(e, strict=True):
        return False
    # Primitives compare shapes by structure, so lengths found equal have to become one expression.
    for symbol in reversed(extents.symbols(e)) if is_known(Length(e)) else ():
        if (slope := extents.stride(e, symbol)) in (1, -1):
            raise Retrace({symbol: symbol - e * slope})
    return True
