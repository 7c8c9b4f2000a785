"""Straight-line Python that takes a call's arguments apart, and puts its results together.

For a tree with a layout that has been seen before, that is several times as quick as a general traversal.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from accy.array import pytree
from accy.array.core import Array
from accy.array.keys import Key, frozen, operand_leaf
from accy.base.errors import DTypeError

_LONGEST_DISPLAY = 15
"""CPython builds a longer dict key by key, growing it as it goes. A copy has room for every key at once."""


class _Source:
    """The body of a function. The user's keys and classes are its globals, and never part of its text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variable = map("x{}".format, itertools.count()).__next__
        self._scope: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        self._scope[name := f"g{id(value)}"] = value
        return name

    def function(self, parameter: str, lines: Sequence[str]) -> Callable[[Any], Any]:
        text = "\n    ".join([f"def function({parameter}):", *lines])
        exec(compile(text, f"{__file__} (generated)", "exec"), self._scope)
        return self._scope.pop("function")


def _row(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


class Matcher:
    """Recognises trees with the same containers and types of leaves as `tree`."""

    match: Callable[[Any], tuple[list[Any], tuple[Any, ...]] | None]
    """The leaves, ready for `Call.run`, and their Signatures; or None for a tree of another layout."""

    def __init__(self, tree: Any) -> None:
        self.structure = pytree.flatten(tree)[1]
        self.details: list[Key] = []
        """What a function can see but the structure leaves out, such as the order of a dict's keys."""
        self._source = source = _Source()
        self._dicts: dict[str, list[str]] = {}
        self._met: dict[str, int] = {}
        leaves = self._visit(tree, "tree")
        self.order = [self._met[name] for name in leaves]
        """Where each leaf comes if dicts are read in their own order, and not by sorted keys."""
        if self._dicts:  # Each has been found to hold its keys, so one comparison shows that none has more.
            keys = [key for own in self._dicts.values() for key in own]
            self._expect(f"[{_row(f'*{name}' for name in self._dicts)}]", "==", keys)
        others = [name for name, x in leaves.items() if type(x) is not Array]
        signatures = (f"{name}._form" if type(x) is Array else f"{name}_" for name, x in leaves.items())
        lines = [
            "try:",
            *(f"    {line}" for line in source.lines),
            "except (KeyError, ValueError): return None",  # A container had other keys, or another length.
            *(f"{name}, {name}_ = {source.name(operand_leaf)}({name})" for name in others),
            f"return [{_row(leaves)}], ({_row(signatures)})",
        ]
        self.match = source.function("tree", lines)

    def _expect(self, expression: str, relation: str, value: Any) -> None:
        self._source.lines.append(f"if not ({expression} {relation} {self._source.name(value)}): return None")

    def _expect_static(self, expression: str, value: Any) -> None:
        """The very same object needs no closer look, unless it may have changed."""
        name = self._source.name
        same = f"{expression} is {name(value)} or " if _is_hashable(value) else ""
        self.details.append(frozen(value))
        self._expect(f"{same}{name(frozen)}({expression})", "==", self.details[-1])

    def _visit(self, tree: Any, name: str) -> dict[str, Any]:
        """Writes the code for the subtree in the variable `name`, and gives its leaves by their variables."""
        source, (children, level) = self._source, pytree.children(tree)
        self._expect(f"type({name})", "is", type(tree))
        if level.is_leaf():
            self._met[name] = len(self._met)
            return {name: tree}
        names = [source.variable() for _ in children]
        by_key = dict(zip(level.entries(), names, strict=True))
        if type(tree) is dict and all(type(key) is str for key in tree):
            self._dicts[name] = list(tree)
            self.details.append(tuple(tree))
            source.lines += [f"{child} = {name}[{source.name(key)}]" for key, child in by_key.items()]
        elif isinstance(tree, dict):
            self._expect_static(f"tuple({name})", tuple(tree))
            if isinstance(tree, defaultdict):
                self._expect_static(f"{name}.default_factory", tree.default_factory)
            source.lines.append(f"[{_row(by_key[key] for key in tree)}] = {name}.values()")
        elif fields := pytree.registered.get(type(tree)):
            for field in fields.meta:
                self._expect_static(f"{name}.{field}", getattr(tree, field))
                if not _is_hashable(self.details[-1]):
                    raise DTypeError(f"the static field {field} of {type(tree).__name__} must be hashable")
            source.lines += [f"{child} = {name}.{field}" for field, child in by_key.items()]
        elif type(tree) in (tuple, list) or hasattr(tree, "_fields"):
            source.lines.append(f"[{_row(names)}] = {name}")
        elif tree is not None:
            self._expect(f"(found := {source.name(pytree.children)}({name}))[1]", "==", level)
            source.lines.append(f"[{_row(names)}] = found[0]")
        subtrees = dict(zip(names, children, strict=True))
        as_given = [by_key[key] for key in tree] if isinstance(tree, dict) else names
        leaves = {child: self._visit(subtrees[child], child) for child in as_given}
        return {leaf: x for child in names for leaf, x in leaves[child].items()}


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def assembler(structure: pytree.Structure) -> Callable[[Sequence[Any]], Any]:
    """A quicker `structure.unflatten`."""
    source, leaves = _Source(), []

    def construction(level: Any, items: list[str]) -> str:
        kind, row, name = level.type, _row(items), source.name
        if kind is tuple or kind is list:
            return f"({row})" if kind is tuple else f"[{row}]"
        if kind is dict:
            entries, made = level.unflatten(items), source.variable()
            if len(entries) <= _LONGEST_DISPLAY:
                return f"{{{_row(f'{name(key)}: {item}' for key, item in entries.items())}}}"
            source.lines.append(f"{made} = {name(entries)}.copy()")
            source.lines += [f"{made}[{name(key)}] = {item}" for key, item in entries.items()]
            return made
        if fields := pytree.registered.get(kind):
            static = level.walk(items, lambda _, static, __: static)
            pairs = zip(fields.data + fields.meta, [*items, *map(name, static)], strict=True)
            return f"{name(kind)}({_row(f'{field}={item}' for field, item in pairs)})"
        if issubclass(kind, tuple) and "_fields" in vars(kind):  # A namedtuple's subclass may check things.
            return f"{name(tuple.__new__)}({name(kind)}, ({row}))"
        return f"{name(level.unflatten)}(({row}))"

    def visit(part: pytree.Structure) -> str:
        variable = source.variable()
        if part.is_leaf():
            leaves.append(variable)
        else:
            items = [*map(visit, part.children())]
            source.lines.append(f"{variable} = {construction(part.one_level(), items)}")
        return variable

    root = visit(structure)
    return source.function("leaves", [f"[{_row(leaves)}] = leaves", *source.lines, f"return {root}"])
