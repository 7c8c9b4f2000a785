"""Writes the text of one LLVM function, with structured control flow.

Pure instructions are written once, and outside every loop that they do not depend on. That is all the
redundancy elimination that kernels need, and it costs far less than LLVM's own passes would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_MANGLED = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, element: str) -> Type:
        """As many lanes of another element type."""
        return Type(element, self.lanes)

    @property
    def mangled(self) -> str:
        """The suffix that an overloaded intrinsic takes for this type."""
        element = _MANGLED.get(self.element) or self.element.replace("ptr addrspace(", "p").rstrip(")")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


I1, I8, I32, I64, POINTER, VOID = (Type(name) for name in ("i1", "i8", "i32", "i64", "ptr", "void"))


class Value(NamedTuple):
    type: Type
    name: str
    depth: int = 0
    """How many scopes enclose its definition."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(type_: Type, text: object) -> Value:
    return Value(type_, str(text) if type_.lanes == 1 else f"splat ({type_.element} {text})")


def integers(element: str, numbers: Sequence[int]) -> Value:
    return Value(Type(element, len(numbers)), f"<{', '.join(f'{element} {n}' for n in numbers)}>")


def joined(modules: Iterable[str]) -> str:
    """One module of several, with what they declare said once."""
    lines = [line for text in modules for line in text.splitlines()]
    declarations = dict.fromkeys(line for line in lines if line.startswith("declare"))
    return "\n".join([*(line for line in lines if line not in declarations), *declarations])


@dataclass
class _Scope:
    kind: Literal["branch", "guard", "loop"]
    """A loop runs at least once; one that may not is inside a guard."""
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Code:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._variables: list[str] = []
        self._scopes = [_Scope("branch")]
        self._numbers = itertools.count()

    def function(self, header: str) -> str:
        """The text of a module that holds the function and what it declared."""
        body = [*self._variables, *self._scopes[0].lines]
        return "\n".join([f"{header} {{", *body, "}", *self.declarations, ""])

    # Instructions

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def effect(self, type_: Type, text: str) -> Value:
        """An instruction that must run just here."""
        if type_ == VOID:
            self.line(text)
            return Value(VOID, "")
        return self._define(type_, text, len(self._scopes) - 1)

    def pure(self, type_: Type, text: str, *operands: Value, reads: bool = False) -> Value:
        """An instruction that depends on its operands alone. If it `reads` memory it is never speculated."""
        for scope in self._scopes:
            if text in scope.known:
                return scope.known[text]
        home = level = len(self._scopes) - 1
        deepest = max([x.depth for x in operands], default=0)
        while (
            level > deepest
            and (kind := self._scopes[level].kind) != "branch"
            and not (reads and kind == "guard")
        ):
            level -= 1
            home = level if kind == "loop" else home
        value = self._scopes[home].known[text] = self._define(type_, text, home)
        return value

    def _define(self, type_: Type, text: str, depth: int) -> Value:
        name = f"%v{next(self._numbers)}"
        self._scopes[depth].lines.append(f"{name} = {text}")
        return Value(type_, name, depth)

    def binary(self, opcode: str, a: Value, b: Value | int) -> Value:
        b = constant(a.type, b) if isinstance(b, int) else b
        compares = opcode.startswith(("icmp", "fcmp"))
        return self.pure(a.type.of("i1") if compares else a.type, f"{opcode} {a}, {b.name}", a, b)

    def cast(self, opcode: str, x: Value, element: str) -> Value:
        if x.type.element == element:
            return x
        return self.pure(x.type.of(element), f"{opcode} {x} to {x.type.of(element)}", x)

    def reinterpret(self, x: Value, type_: Type) -> Value:
        return self.pure(type_, f"bitcast {x} to {type_}", x)

    def lane_bits(self, mask: Value) -> Value:
        return self.reinterpret(mask, Type(f"i{mask.type.lanes}"))

    def resize(self, x: Value, element: str, signed: bool = True) -> Value:
        """An integer as one of another width."""
        narrows = int(element[1:]) < int(x.type.element[1:])
        return self.cast("trunc" if narrows else "sext" if signed else "zext", x, element)

    def select(self, condition: Value, a: Value | int, b: Value) -> Value:
        a = constant(b.type, a) if isinstance(a, int) else a
        return self.pure(b.type, f"select {condition}, {a}, {b}", condition, a, b)

    def call(self, name: str, result: Type, *arguments: Value, pure: bool = True) -> Value:
        self.declarations[f"declare {result} @{name}({', '.join(str(x.type) for x in arguments)})"] = None
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        return self.pure(result, text, *arguments) if pure else self.effect(result, text)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An intrinsic that is overloaded on, and gives, the type of its first argument."""
        return self.call(f"llvm.{name}.{arguments[0].type.mangled}", arguments[0].type, *arguments)

    def shuffle(self, a: Value, b: Value, pattern: Sequence[int]) -> Value:
        if len(pattern) == 1:
            source, lane = (a, b)[pattern[0] // a.type.lanes], pattern[0] % a.type.lanes
            return self.pure(Type(a.type.element), f"extractelement {source}, i32 {lane}", source)
        text = f"shufflevector {a}, {b}, {integers('i32', pattern)}"
        return self.pure(Type(a.type.element, len(pattern)), text, a, b)

    def pack(self, scalars: Sequence[Value], lanes: int) -> Value:
        vector = Value(Type(scalars[0].type.element, lanes), "poison")
        for lane, x in enumerate(scalars):
            vector = self.pure(vector.type, f"insertelement {vector}, {x}, i32 {lane}", vector, x)
        return vector

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        if not x.name.startswith(("%", "@")):
            return constant(Type(x.type.element, lanes), x.name)
        first = self.pack([x], lanes)
        return self.shuffle(first, first, [0] * lanes)

    def offset(self, pointer: Value, element: str, by: Value | int) -> Value:
        if isinstance(by, int):
            return self.offset(pointer, element, constant(I64, by)) if by else pointer
        type_ = Type(pointer.type.element, by.type.lanes)
        return self.pure(type_, f"getelementptr {element}, {pointer}, {by}", pointer, by)

    def variable(self, type_: object, alignment: int = 8) -> Value:
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {type_}, align {alignment}")
        return Value(POINTER, name)

    def load(self, type_: Type, pointer: Value) -> Value:
        return self.effect(type_, f"load {type_}, {pointer}")

    def store(self, value: Value, pointer: Value) -> None:
        self.line(f"store {value}, {pointer}")

    # Control flow

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def _scope(self, kind: Literal["branch", "guard", "loop"]) -> Iterator[None]:
        self._scopes.append(_Scope(kind))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    def branch(
        self,
        condition: Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] | None = None,
        kind: Literal["branch", "guard"] = "branch",
        odds: tuple[int, int] | None = None,
    ) -> None:
        weights = f', !prof !{{!"branch_weights", i32 {odds[0]}, i32 {odds[1]}}}' if odds else ""
        yes, no, end = self._labels(3)
        with self._scope(kind):
            self.line(f"br {condition}, label %{yes}, label %{no}{weights}\n{yes}:")
            then()
        with self._scope(kind):
            self.line(f"br label %{end}\n{no}:")
            if otherwise:
                otherwise()
        self.line(f"br label %{end}\n{end}:")

    def count(self, first: Value, stop: Value, body: Callable[[Value], None], surely: bool = False) -> None:
        """Runs `body` on each integer from `first` up to `stop`. `surely` says that there is at least one."""
        if not surely:
            entered = self.binary("icmp slt", first, stop)
            return self.branch(entered, lambda: self.count(first, stop, body, True), kind="guard")
        counter, (top, end) = self.variable(first.type), self._labels(2)
        self.store(first, counter)
        with self._scope("loop"):
            self.line(f"br label %{top}\n{top}:")
            current = self.load(first.type, counter)
            body(current)
            following = self.effect(first.type, f"add nsw {current}, 1")
            self.store(following, counter)
            self.line(f"br {self.binary('icmp ne', following, stop)}, label %{top}, label %{end}\n{end}:")
        return None

    def finish(self, result: Value) -> None:
        """Returns from the function."""
        self.line(f"ret {result}\n{self._labels(1)[0]}:")

    def repeat(self, test: Callable[[], Value], body: Callable[[], None]) -> None:
        top, inside, end = self._labels(3)
        with self._scope("loop"):
            self.line(f"br label %{top}\n{top}:")
            self.line(f"br {test()}, label %{inside}, label %{end}\n{inside}:")
            with self._scope("guard"):
                body()
            self.line(f"br label %{top}\n{end}:")
