"""Computes extents in LLVM, in 32 bits where that is faster and their ranges allow it."""

import math

from accy.backends.llvm.code import Code, Type, Value, constant
from accy.base import extents
from accy.base.extents import Atom, Expr, Extent


class Indices:
    def __init__(self, code: Code, narrow_scalars: bool) -> None:
        self.code = code
        self.narrow_scalars = narrow_scalars
        self.symbols: dict[Atom, Value] = {}

    def bind(self, symbol: Expr, value: Value) -> None:
        (atom,) = extents.atoms(symbol)
        self.symbols[atom] = value

    def knows(self, e: Extent) -> bool:
        return all(atom in self.symbols for symbol in extents.symbols(e) for atom in extents.atoms(symbol))

    def type(self, *parts: Extent) -> Type:
        """A type in which all the parts, and every partial sum of their terms, can be computed."""
        found = (atom for e in parts for atom in extents.atoms(e))
        symbols = (symbol for atom in found for symbol in atom.symbols or (atom,))
        lanes = max((self.symbols[symbol].type.lanes for symbol in symbols), default=1)
        narrow = (self.narrow_scalars or lanes > 1) and all(_reach(e) < 2**31 for e in parts)
        return Type("i32" if narrow else "i64", lanes)

    def value(self, e: Extent, type_: Type | None = None) -> Value:
        code, own = self.code, self.type(e)
        if isinstance(e, int):
            return constant(type_ or own, _wrapped(e))
        # Outer and scalar terms come first, so that their sum is computed outside the inner loops.
        # A constant comes after the other scalars.
        terms = [self._term(monomial, factor, own.element) for monomial, factor in extents.ordered_terms(e)]
        total, *rest = sorted(terms, key=lambda x: (x.type.lanes, x.depth if x.name[0] == "%" else math.inf))
        for term in rest:
            total = self._combine("add", total, term)
        return code.splat(code.resize(total, type_.element), type_.lanes) if type_ else total

    def varying(self, e: Extent) -> Extent:
        """The sum of its terms that differ between lanes."""
        terms = (math.prod((atom.expr for atom in atoms), start=n) for atoms, n in extents.terms(e).items())
        return sum(term for term in terms if self.type(term).lanes > 1)

    def _combine(self, opcode: str, a: Value, b: Value) -> Value:
        lanes = max(a.type.lanes, b.type.lanes)
        # Masked-off lanes may hold anything, so only 32-bit scalars promise not to overflow.
        flags = " nsw" if a.type == b.type == Type("i32") else ""
        return self.code.binary(opcode + flags, self.code.splat(a, lanes), self.code.splat(b, lanes))

    def _term(self, monomial: tuple[Atom, ...], coefficient: int, element: str) -> Value:
        factors = [self.code.resize(self._atom(atom), element) for atom in monomial]
        factors += [constant(Type(element), _wrapped(coefficient))] * (coefficient != 1 or not factors)
        product, *rest = sorted(factors, key=lambda x: (x.type.lanes, x.depth))
        for factor in rest:
            product = self._combine("mul", product, factor)
        return product

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "symbol":
            return self.symbols[atom]
        code, type_ = self.code, self.type(atom.a, atom.b)
        if atom.kind == "min" and (self.narrow_scalars or type_.lanes > 1) and _unsigned_words(atom):
            return code.intrinsic("umin", *(self.value(x, type_.of("i32")) for x in (atom.a, atom.b)))
        if atom.kind in ("//", "%") and (found := self._across_one_end(atom)):
            return found
        a, b = self.value(atom.a, type_), self.value(atom.b, type_)
        if atom.kind in ("min", "max"):
            return code.intrinsic(f"s{atom.kind}", a, b)
        divisor = b if isinstance(atom.b, int) else code.intrinsic("smax", b, constant(type_, 1))
        if extents.bounds(atom.a)[0] >= 0:
            quotient = code.binary("udiv", a, divisor)
        else:  # For a < 0, floor(a / b) is ~(~a / b).
            sign = code.binary("ashr", a, int(type_.element[1:]) - 1)
            quotient = code.binary("xor", code.binary("udiv", code.binary("xor", a, sign), divisor), sign)
        result = quotient
        if atom.kind == "%":
            result = code.binary("sub", a, code.binary("mul", quotient, divisor))
        if extents.bounds(atom.b)[0] > 0:
            return result
        return code.select(code.binary("icmp eq", b, 0), 0, result)

    def _across_one_end(self, atom: Atom) -> Value | None:
        """Lanes that lie closer together than a row is long share one division by that length."""
        code, offset, length = self.code, self.varying(atom.a), atom.b
        start = atom.a - offset
        if isinstance(length, int) or isinstance(offset, int) or self.type(length).lanes > 1:
            return None
        (least, most), shortest = extents.bounds(offset), extents.bounds(length)[0]
        if not 0 <= least <= most < shortest:
            return None
        type_ = self.type(start % length + offset, length)
        place, end = self.value(start % length + offset, type_), self.value(length, type_)
        is_past = code.binary("icmp sge", place, end)
        if atom.kind == "%":
            return code.select(is_past, code.binary("sub", place, end), place)
        row = self.value(start // length, self.type(start // length + 1, offset))
        return code.select(is_past, code.binary("add", row, 1), row)


def _unsigned_words(least: Atom) -> bool:
    """Whether it clamps an unsigned 32-bit integer into the range of a signed one."""
    ends = *extents.bounds(least.a), *extents.bounds(least.b)
    return min(ends) >= 0 and least.range[1] < 2**31 <= max(ends) < 2**32


def _reach(e: Extent) -> int:
    """A bound on the size of any partial sum of its terms."""
    total = 0
    for monomial, coefficient in extents.terms(e).items():
        term = abs(coefficient)
        for atom in monomial:
            term *= max(-atom.range[0], atom.range[1], 1)
        total += term
    return total


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
