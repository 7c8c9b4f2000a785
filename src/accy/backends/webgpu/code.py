"""The text of a WGSL function, in which every value has a name of our own making, and index arithmetic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from accy.base import extents
from accy.base.extents import Atom, Expr, Extent


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._indent = "  "

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def fresh(self, prefix: str) -> str:
        """A name for what the next line declares."""
        return f"{prefix}{len(self.lines)}"

    def effect(self, expression: str) -> str:
        """Names the value that an expression has now."""
        name = self.fresh("v")
        self.line(f"let {name} = {expression};")
        return name

    def let(self, expression: str) -> str:
        """Names a pure expression, unless it has a name here already."""
        if expression not in self._names:
            self._names[expression] = (
                expression if expression.isalnum() and expression[0] == "v" else self.effect(expression)
            )
        return self._names[expression]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        known, indent = len(self._names), self._indent
        self._indent += "  "
        yield
        while len(self._names) > known:
            self._names.popitem()
        self._indent = indent
        self.line("}")


def integer(number: int, type_: str) -> str:
    """A literal of "i32", "u32", "i64" or "u64", wrapped into its range."""
    width = int(type_[1:])
    least = -(2 ** (width - 1)) if type_[0] == "i" else 0
    number, suffix = (number - least) % 2**width + least, "l" * (width == 64) + type_[0]
    if number == least < 0:  # A literal has no sign, so this one would overflow.
        return f"({number + 1}{suffix} - 1{suffix})"
    return f"({number}{suffix})" if number < 0 else f"{number}{suffix}"


def index_type(*parts: Extent) -> str:
    """The narrowest type that holds them all. Sums and products wrap, so partial ones do not matter."""
    return "i32" if all(-(2**31) <= n < 2**31 for e in parts for n in extents.bounds(e)) else "i64"


class Indices:
    """Computes extents. A symbol has a value for each lane, or one for all."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._symbols: dict[Atom, Sequence[str]] = {}

    def bind(self, symbol: Expr, values: Sequence[str]) -> None:
        (atom,) = extents.atoms(symbol)
        self._symbols[atom] = [self.code.let(f"{index_type(symbol)}({x})") for x in values]

    def lanes(self, e: Extent) -> int:
        symbols = (symbol for atom in extents.atoms(e) for symbol in atom.symbols or (atom,))
        return max((len(self._symbols[symbol]) for symbol in symbols), default=1)

    def value(self, e: Extent, type_: str, lane: int = 0) -> str:
        """The constant is added last, so that neighbouring addresses share all the rest."""
        constant, products = extents.terms(e).get((), 0), []
        for monomial, coefficient in extents.ordered_terms(e - constant):
            factors = [self._atom(atom, type_, lane) for atom in monomial]
            products.append(" * ".join(factors + [integer(coefficient, type_)] * (coefficient != 1)))
        parts = [self.code.let(" + ".join(products))] if products else []
        return self.code.let(" + ".join(parts + [integer(constant, type_)] * bool(constant or not parts)))

    def _atom(self, atom: Atom, type_: str, lane: int) -> str:
        if atom.kind == "symbol":
            values = self._symbols[atom]
            own, value = index_type(atom.expr), values[lane % len(values)]
        else:
            own = index_type(atom.a, atom.b)
            value = self.code.let(self._operation(atom, own, lane))
        return value if own == type_ else f"{type_}({value})"

    def _operation(self, atom: Atom, type_: str, lane: int) -> str:
        a, let = self.value(atom.a, type_, lane), self.code.let
        if atom.kind in ("//", "%") and isinstance(atom.b, int) and atom.b.bit_count() == 1:
            shift, mask = atom.b.bit_length() - 1, integer(atom.b - 1, type_)
            return f"{a} >> {shift}u" if atom.kind == "//" else f"{a} & {mask}"
        b, unsigned = self.value(atom.b, type_, lane), "u" + type_[1:]
        if atom.kind in ("min", "max"):
            return f"{atom.kind}({a}, {b})"
        if extents.bounds(atom.a)[0] >= 0:
            quotient = let(f"{type_}({unsigned}({a}) / {unsigned}({b}))")
        else:  # For a < 0, floor(a / b) is ~(~a / b).
            sign = let(f"{a} >> {int(type_[1:]) - 1}u")
            quotient = let(f"{type_}({unsigned}({a} ^ {sign}) / {unsigned}({b})) ^ {sign}")
        result = quotient if atom.kind == "//" else f"{a} - {quotient} * {b}"
        return result if extents.bounds(atom.b)[0] > 0 else f"select({result}, {type_}(), {b} == 0)"
