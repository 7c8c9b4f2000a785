"""Extents, dtypes and numbers as JSON, and the care with which such records are read back.

A reader may raise any of MALFORMED for a record that makes no sense.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Atom, Expr, Extent

Record: TypeAlias = Any
T = TypeVar("T")

MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)

MOST_TERMS = 1024
"""In an extent, once it is multiplied out."""

_DTYPES = {str(dtype): dtype for dtype in dtypes.ALL}


def expect(record: Record, kind: type[T]) -> T:
    if type(record) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {record!r:.60}")
    return record


def read_count(record: Record, least: int, most: int) -> int:
    if not least <= expect(record, int) <= most:
        raise ValueError(f"expected a number from {least} to {most}, but found {record}")
    return record


def read_item(items: list[T], record: Record) -> T:
    """The item that `record` numbers."""
    return items[read_count(record, 0, len(items) - 1)]


def read_dtype(record: Record) -> DType:
    return _DTYPES[record]


def write_number(x: bool | int | float) -> Record:
    """JSON has no infinity or NaN, so a float is written as text, exactly."""
    return float(x).hex() if isinstance(x, float) else x


def read_number(record: Record) -> bool | int | float:
    if type(record) is str:
        return float.fromhex(record)
    return record if type(record) is bool else expect(record, int)


def write_extent(e: Extent, name: Callable[[Atom], str] = lambda atom: atom.text) -> Record:
    """An int, the name of a symbol, or a list of an operator and its operands."""

    def joined(operator: str, parts: list[Record]) -> Record:
        return parts[0] if len(parts) == 1 else [operator, *parts]

    def factor(atom: Atom) -> Record:
        if atom.kind == "symbol":
            return name(atom)
        return [atom.kind, write_extent(atom.a, name), write_extent(atom.b, name)]

    def term(atoms: Iterable[Atom], coefficient: int) -> Record:
        factors = [*map(factor, atoms)]
        return joined("*", factors if factors and coefficient == 1 else [coefficient, *factors])

    return e if isinstance(e, int) else joined("+", [term(*x) for x in extents.ordered_terms(e)])


def read_extent(record: Record, symbols: Mapping[str, Extent]) -> Extent:
    if type(record) is str:
        return symbols[record]
    if type(record) is not list:
        return read_count(record, -(2**64), 2**64)
    operator, *parts = record
    operands = [read_extent(part, symbols) for part in parts]
    if operator == "+":
        return sum(operands)
    if operator == "*":
        require_small(operands)
        return extents.size(operands)
    return functools.reduce(extents.OPERATIONS[operator], operands)


def require_small(factors: Any) -> None:
    """Refuses a product that would take long to multiply out."""
    sums = [len(x.terms) for x in factors if isinstance(x, Expr)]
    if len(factors) > 64 or math.prod(sums) > MOST_TERMS:
        raise ValueError(f"a product of lengths has over 64 factors or {MOST_TERMS} terms")
