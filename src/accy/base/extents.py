"""Integer expressions over symbols: the lengths of axes, and the index arithmetic of kernels.

An `Extent` is an int or an `Expr`: a polynomial whose variables are atoms (symbols, quotients, remainders,
minima and maxima). Every operation returns a canonical form, so `==` compares structure, and it uses the
ranges of symbols to simplify: `(4*i + j) // 4` is `i` when `j` is known to lie in [0, 3].
Divisors are taken to be positive; a division by 0 evaluates to 0.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, overload

Extent: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Extent, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"

LONGEST = 2**48
"""No axis is longer than this."""

_BEYOND = 2**63
"""Kernels compute extents in 64 bits, so none reaches this, though the bound of a product may."""

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda a, b: a // b if b != 0 else 0,
    "%": lambda a, b: a % b if b != 0 else 0,
    "min": lambda a, b: minimum(a, b),
    "max": lambda a, b: maximum(a, b),
}


class Atom:
    """A symbol with `a <= symbol <= b`, or one of the OPERATIONS on `a` and `b`. Atoms are interned."""

    __slots__ = ("__weakref__", "a", "b", "depth", "hint", "kind", "range", "symbols", "text")
    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Atom]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __init__(self, kind: str, a: Extent, b: Extent, name: str, hint: int | None) -> None:
        self.kind, self.a, self.b, self.hint = kind, a, b, hint
        self.depth: int = max((1 + atom.depth for side in (a, b) for atom in atoms(side)), default=0)
        self.range = _range(kind, bounds(a), bounds(b))
        self.symbols: frozenset[Atom] = frozenset() if kind == "symbol" else _within(a) | _within(b)
        self.text: str = name or (
            f"{kind}({a}, {b})" if kind.isalpha() else f"({_grouped(a)} {kind} {_grouped(b)})"
        )

    @classmethod
    def make(cls, kind: str, a: Extent, b: Extent, name: str = "", hint: int | None = None) -> Expr:
        key = (kind, a, b, name, hint)
        with cls._lock:
            atom = cls._interned.get(key)
            if atom is None:
                atom = cls._interned[key] = cls(kind, a, b, name, hint)
        return atom.expr

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Expr:
    """A sum of monomials with integer coefficients. It is never a plain constant: that is an int."""

    __slots__ = ("_bounds", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in ordered_terms(self):
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")

    def __add__(self, other: Extent) -> Extent:
        if not isinstance(other, int | Expr):
            return NotImplemented
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return _polynomial(total)

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, int):
            return Expr({m: c * other for m, c in self.terms.items()}) if other else 0
        if not isinstance(other, Expr):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.text))
                total[monomial] = total.get(monomial, 0) + a * b
        return _polynomial(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divide(self, other)[0] if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: int) -> Extent:
        return _divide(other, self)[0]

    def __mod__(self, other: Extent) -> Extent:
        return _divide(self, other)[1] if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: int) -> Extent:
        return _divide(other, self)[1]


# Making and taking apart


def symbol(name: str, low: Extent = 0, high: Extent = LONGEST, hint: int | None = None) -> Expr:
    """An unknown in [low, high]. `hint` is a typical value: it may guide a schedule, never a result."""
    return Atom.make("symbol", low, high, name, hint)


def terms(e: Extent) -> Mapping[Monomial, int]:
    return e.terms if isinstance(e, Expr) else {(): e} if e else {}


def ordered_terms(e: Extent) -> list[tuple[Monomial, int]]:
    """The terms in an order that is the same in every process, with the constant last."""
    return sorted(terms(e).items(), key=lambda term: (not term[0], [atom.text for atom in term[0]]))


def atoms(e: Extent) -> Iterator[Atom]:
    return (atom for monomial in terms(e) for atom in monomial)


def symbols(*extents: Extent) -> list[Expr]:
    """The symbols that the extents depend on, sorted by name."""
    found = {atom for e in extents if isinstance(e, Expr) for atom in _within(e)}
    return [atom.expr for atom in sorted(found, key=lambda atom: atom.text)]


def depends(e: Extent, on: Expr) -> bool:
    (atom,) = atoms(on)
    return any(other is atom or atom in other.symbols for other in atoms(e))


def stride(e: Extent, along: Expr) -> Extent | None:
    """How far `e` moves when the symbol `along` grows by one, or None if that is not steady."""
    factor, rest = _factor_out(e, next(atoms(along)))
    return None if depends(factor, along) or depends(rest, along) else factor


def multiple(e: Extent) -> int:
    """The greatest integer known to divide `e`; 0 when `e` is 0."""
    return math.gcd(*terms(e).values())


def substitute(e: Extent, values: Mapping[Expr, Extent]) -> Extent:
    """`e` with some symbols replaced. With ints for all of them, this evaluates it."""
    if isinstance(e, int):
        return e
    total: Extent = 0
    for monomial, coefficient in e.terms.items():
        term: Extent = coefficient
        for atom in monomial:
            if atom.kind == "symbol":
                term *= values.get(atom.expr, atom.expr)
            else:
                term *= OPERATIONS[atom.kind](substitute(atom.a, values), substitute(atom.b, values))
        total += term
    return _recombine(total)


def evaluator(extents: Sequence[Extent], unknowns: Sequence[Expr]) -> Callable[..., tuple[int, ...]]:
    """A fast function from the values of `unknowns` to the values of `extents`."""
    names = {next(atoms(unknown)): f"s{position}" for position, unknown in enumerate(unknowns)}

    def source(e: Extent) -> str:
        products = ("*".join([str(c), *map(atom_source, m)]) for m, c in terms(e).items())
        return f"({'+'.join(products) or 0})"

    def atom_source(atom: Atom) -> str:
        if atom.kind == "symbol":
            return names[atom]
        a, b = source(atom.a), source(atom.b)
        return f"{atom.kind}({a}, {b})" if atom.kind.isalpha() else f"({b} and {a} {atom.kind} {b})"

    return eval(f"lambda {', '.join(names.values())}: ({''.join(source(e) + ',' for e in extents)})")


def at_hints(e: Extent) -> int:
    """The value of `e` if each symbol has its hint. One with no hint counts as fairly long."""
    if isinstance(e, int):
        return e
    guesses: dict[Expr, Extent] = {
        atom.expr: min(max(1024, atom.range[0]), atom.range[1]) if atom.hint is None else atom.hint
        for atom in _within(e)
    }
    return bounds(substitute(e, guesses))[0]


def estimate(e: Extent) -> int:
    """The typical size of `e`, for choosing schedules.

    It is positive unless `e` is an int, though the hints in `n - 2*m` may cancel or come to less than 0.
    """
    if isinstance(e, int):
        return e
    typical, high = abs(at_hints(e)) or 1, bounds(e)[1]
    return min(typical, high) if high > 0 else typical


def _within(e: Extent) -> frozenset[Atom]:
    return frozenset().union(*({atom} if atom.kind == "symbol" else atom.symbols for atom in atoms(e)))


def _polynomial(sums: dict[Monomial, int]) -> Extent:
    if 0 in sums.values():
        sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return sums.get((), 0) if len(sums) == (() in sums) else Expr(sums)


def _grouped(e: Extent) -> str:
    return str(e) if isinstance(e, int) or _as_atom(e) else f"({e})"


def _as_atom(e: Extent) -> Atom | None:
    match list(terms(e).items()):
        case [((atom,), 1)]:
            return atom
    return None


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _factor_out(e: Extent, atom: Atom) -> tuple[Extent, Extent]:
    """`(factor, rest)` such that `e == factor * atom + rest`."""
    factor = {rest: c for m, c in terms(e).items() if (rest := _without(m, (atom,))) is not None}
    return _polynomial(factor), _polynomial({m: c for m, c in terms(e).items() if atom not in m})


# Ranges and proofs


def bounds(e: Extent) -> tuple[int, int]:
    """Integers that `e` is sure to lie between, both included."""
    if isinstance(e, int):
        return e, e
    if e._bounds is None:
        least = greatest = 0
        for monomial, coefficient in e.terms.items():
            low = high = coefficient
            for atom in monomial:
                corners = [x * y for x in (low, high) for y in atom.range]
                low, high = min(corners), max(corners)
            least, greatest = least + low, greatest + high
        e._bounds = least, greatest
    return e._bounds


def _range(kind: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    match kind:
        case "symbol":
            return a[0], max(a[0], b[1])
        case "//":
            corners = [x // max(y, 1) for x in a for y in b] + [0] * (b[0] < 1)
            return min(corners), max(corners)
        case "%":
            return 0, max(0, min(b[1] - 1, a[1]) if a[0] >= 0 else b[1] - 1)
    return OPERATIONS[kind](a[0], b[0]), OPERATIONS[kind](a[1], b[1])


def at_most(a: Extent, b: Extent) -> bool:
    """Whether `a <= b` can be proved. False means "not known"."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bounds(a)[1] <= bounds(b)[0] or _nonnegative(b - a, 8)


@functools.lru_cache(maxsize=2**13)
def _nonnegative(e: Extent, steps: int) -> bool:
    """Replaces the most derived atom by the bound that makes `e` least, until plain ranges decide."""
    low, high = bounds(e)
    if low >= 0 or high < 0 or steps == 0:
        return low >= 0
    atom = max(atoms(e), key=lambda atom: (atom.depth, atom.text))
    if atom.depth == 0:
        return False
    factor, rest = _factor_out(e, atom)
    rising = bounds(factor)[0] >= 0
    if not rising and bounds(factor)[1] > 0:
        return False

    def holds_at(value: Extent) -> bool:
        return _nonnegative(factor * value + rest, steps - 1)

    a, b = atom.a, atom.b
    match atom.kind:
        case "symbol":
            return holds_at(a if rising else b)
        case "%":
            return holds_at(0 if rising else b - 1)
        case "//":  # For integers, e >= 0 exactly when b*e + b - 1 >= 0.
            scaled = factor * (a - b + 1 if rising else a) + b * rest + b - 1
            return holds_at(atom.range[0 if rising else 1]) or _nonnegative(scaled, steps - 1)
    either_suffices = rising == (atom.kind == "max")
    return (any if either_suffices else all)(holds_at(side) for side in (a, b))


def minimum(a: Extent, b: Extent) -> Extent:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return a if at_most(a, b) else b if at_most(b, a) else Atom.make("min", *_in_order(a, b))


def maximum(a: Extent, b: Extent) -> Extent:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return b if at_most(a, b) else a if at_most(b, a) else Atom.make("max", *_in_order(a, b))


def _in_order(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    return (a, b) if str(a) >= str(b) else (b, a)


# Division


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Extent, b: Extent) -> Extent: ...
def ceil_div(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """`a / b` if `b` is known to divide `a`."""
    if b == 0:
        return None

    def leading(e: Extent) -> tuple[Monomial, int]:
        return min(ordered_terms(e), key=lambda term: -len(term[0]))

    divisor, scale = leading(b)
    quotient: Extent = 0
    while a != 0:
        monomial, coefficient = leading(a)
        if coefficient % scale or (rest := _without(monomial, divisor)) is None:
            return None
        term = _polynomial({rest: coefficient // scale})
        quotient, a = quotient + term, a - term * b
    return quotient


def _long_division(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    """`(q, r)` with `a == q*b + r`, where `q` takes every term that the leading term of `b` divides."""
    lead, scale = max(ordered_terms(b), key=lambda term: len(term[0]))
    quotient = _polynomial(
        {
            rest: coefficient // scale
            for monomial, coefficient in terms(a).items()
            if (coefficient % scale == 0 or not monomial) and (rest := _without(monomial, lead)) is not None
        }
    )
    return quotient, a - quotient * b


@functools.lru_cache(maxsize=2**13)
def _divide(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    """Python's `divmod`."""
    if b == 0:
        return 0, 0
    if isinstance(b, int) and b < 0:
        quotient, rest = _divide(-a, -b)
        return quotient, -rest
    quotient, rest = _long_division(a, b)
    low, high = bounds(rest)
    if isinstance(b, int) and low // b == high // b:
        return quotient + low // b, rest - low // b * b
    if at_most(0, rest) and (at_most(rest + 1, b) or bounds(b)[0] >= _BEYOND):
        return quotient, rest
    for unit in _common_factors(rest, b):  # (unit*big + small) // (unit*n) is big // n while small < unit.
        big, small = _long_division(rest, unit)
        if at_most(0, small) and at_most(small + 1, unit):
            inner, left = _divide(big, b // unit)
            return quotient + inner, unit * left + small
    atom = _as_atom(rest)
    if atom and atom.kind == "//":
        return quotient + atom.a // (atom.b * b), Atom.make("%", rest, b)
    if atom and atom.kind == "%" and (ratio := exact_quotient(atom.b, b)) is not None:
        return quotient + atom.a // b % ratio, atom.a % b
    return quotient + Atom.make("//", rest, b), Atom.make("%", rest, b)


def _common_factors(a: Extent, b: Extent) -> list[Extent]:
    """What `b` has in common with each term of `a`, greatest first."""
    if len(terms(b)) != 1:
        return []
    ((divisor, scale),) = terms(b).items()
    units = {
        _polynomial({tuple(atom for atom in divisor if atom in monomial): math.gcd(coefficient, scale)})
        for monomial, coefficient in terms(a).items()
        if monomial
    }
    return sorted(units - {1, b}, key=lambda unit: (-bounds(unit)[1], str(unit)))


def _recombine(e: Extent) -> Extent:
    """Joins the digits of a number again: `x % n + n*(x // n)` is `x`, and likewise below a higher digit."""
    for digit, coefficient, monomial in _remainders(e):
        weight = _polynomial({_without(monomial, (digit,)) or (): coefficient})
        x, n = digit.a, digit.b
        above = x // n
        candidates = [(above, x)]
        for other, _, _ in _remainders(e):
            if other is not digit and other.a == above:
                candidates.append((other.expr, x % (n * other.b)))
        for higher, joined in candidates:
            part = weight * n * higher
            if part != 0 and all(terms(e).get(m) == c for m, c in terms(part).items() if m):
                return _recombine(e - part + weight * (joined - digit.expr))
    return e


def _remainders(e: Extent) -> list[tuple[Atom, int, Monomial]]:
    return [(atom, c, m) for m, c in terms(e).items() for atom in m if atom.kind == "%"]


# Row-major positions


def size(shape: Sequence[Extent]) -> Extent:
    total: Extent = 1
    for length in shape:
        total *= length
    return total


def flatten(index: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """The row-major position of `index` in an array of `shape`."""
    position: Extent = 0
    for coordinate, length in zip(index, shape, strict=True):
        position = position * length + coordinate
    return _recombine(position)


def unflatten(position: Extent, shape: Sequence[Extent]) -> tuple[Extent, ...]:
    """The index of the element at the row-major `position`, which must lie within `shape`."""
    index: list[Extent] = []
    for axis in reversed(range(len(shape))):
        if all(length == 1 for length in shape[:axis]):
            return (0,) * axis + (0 if shape[axis] == 1 else position, *index)
        position, coordinate = _divide(position, shape[axis])
        index.insert(0, coordinate)
    return ()
