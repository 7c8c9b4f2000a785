"""Recognises arguments that are laid out as an earlier call's were, faster than flattening them again."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from accy.array import pytree
from accy.array.core import Array
from accy.array.dispatch import Key, frozen, operand_leaf
from accy.base.errors import DTypeError


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _frozen_keys(tree: dict[Any, Any]) -> Key:
    return frozen(tuple(tree))


class Matcher:
    """Straight-line code that takes apart trees with the same containers and types of leaves as `tree`."""

    match: Callable[[Any], tuple[list[Any], tuple[Any, ...]] | None]
    """The leaves, ready for `Call.run`, and their Signatures; or None for a tree of another layout."""

    def __init__(self, tree: Any) -> None:
        self.structure = pytree.flatten(tree)[1]
        self.details: list[Key] = []
        """What a function can see but the structure leaves out, such as the order of a dict's keys."""
        self._names = map("x{}".format, itertools.count())
        self._scope: dict[str, Any] = {"operand_leaf": operand_leaf, "pytree": pytree, "frozen": frozen}
        self._tests: list[str] = []
        self._conversions: list[str] = []
        leaves = self._visit(tree, "tree")
        values, signatures = ("".join(f"{pair[side]}, " for pair in leaves) for side in (0, 1))
        lines = ["def match(tree):", *self._tests, *self._conversions, f"return [{values}], ({signatures})"]
        exec(compile("\n    ".join(lines), f"{__file__} (generated)", "exec"), self._scope)
        self.match = self._scope.pop("match")

    def _expect(self, expression: str, relation: str, value: Any) -> None:
        self._scope[name := next(self._names)] = value
        self._tests.append(f"if not {expression} {relation} {name}: return None")

    def _visit(self, tree: Any, name: str) -> list[tuple[str, str]]:
        """Writes the code for the subtree in `name`, and gives the code for each leaf and its Signature."""
        self._expect(f"type({name})", "is", type(tree))
        if type(tree) is Array:
            return [(name, f"{name}._form")]
        children, level = pytree.children(tree)
        if level.is_leaf():
            self._conversions.append(f"{name}, {name}_signature = operand_leaf({name})")
            return [(name, f"{name}_signature")]
        names = [next(self._names) for _ in children]
        if isinstance(tree, dict):
            view = tuple if all(type(key) is str for key in tree) else _frozen_keys
            self._scope[view.__name__] = view
            self._expect(f"{view.__name__}({name})", "==", view(tree))
            self.details.append(view(tree))
            by_key = dict(zip(level.entries(), names, strict=True))
            self._tests.append(f"[{', '.join(by_key[key] for key in tree)}] = {name}.values()")
        elif type(tree) in (tuple, list) or hasattr(tree, "_fields"):
            self._expect(f"len({name})", "==", len(tree))
            self._tests.append(f"[{', '.join(names)}] = {name}")
        elif fields := pytree.registered.get(type(tree)):
            fixed = frozen([getattr(tree, field) for field in fields.meta])
            if not _is_hashable(fixed):
                raise DTypeError(f"the static fields {fields.meta} of {type(tree).__name__} must be hashable")
            self._expect(f"frozen([{', '.join(f'{name}.{field}' for field in fields.meta)}])", "==", fixed)
            self.details.append(fixed)
            self._tests += [
                f"{child} = {name}.{field}" for child, field in zip(names, fields.data, strict=True)
            ]
        elif tree is not None:
            self._expect(f"(found := pytree.children({name}))[1]", "==", level)
            self._tests.append(f"[{', '.join(names)}] = found[0]")
        return [leaf for pair in zip(children, names, strict=True) for leaf in self._visit(*pair)]
