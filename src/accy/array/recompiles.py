"""Warns once about a jitted function that keeps being compiled, and names the argument that causes it."""

import inspect
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from accy.array import pytree
from accy.array.keys import Key, Signature, frozen
from accy.base.location import users_line

SUSPICIOUS = 10
"""The compile at which a function warns."""

_STATIC_ADVICE = (
    "With jit(dynamic=True) new lengths cost no compile, and nor do new values of an argument that is not "
    "static"
)
_DYNAMIC_ADVICE = (
    "Each static value costs a compile, and so does each length where Python needs an int, as in len(x) or "
    "range(n); use x.shape[0] and fori_loop"
)

Seen: TypeAlias = dict[tuple[Any, ...], tuple[Key, str]]
"""The key and the text of each leaf and static argument of a call, by its path."""


class Recompiles:
    def __init__(self, function: Callable[..., Any], dynamic: bool) -> None:
        self._function, self._count = function, 0
        self._advice = _DYNAMIC_ADVICE if dynamic else _STATIC_ADVICE
        self._latest: Seen = {}

    def note(self, structure: pytree.Structure, leaves: Sequence[Signature], static: dict[Any, Any]) -> None:
        """Counts a compile. `structure` is that of the pair of positional and keyword arguments."""
        self._count += 1
        if self._count not in (SUSPICIOUS - 1, SUSPICIOUS):
            return
        pairs = zip(structure.paths(), leaves, strict=True)
        texts = {path[1:]: getattr(x, "__name__", None) or str(x) for path, x in pairs}
        now: Seen = {path: (text, text) for path, text in texts.items()}
        now |= {(at,): (frozen(x), reprlib.repr(x)) for at, x in static.items()}
        before, self._latest = self._latest, now
        if self._count == SUSPICIOUS:
            name = getattr(self._function, "__name__", "a jitted function")
            message = f"{name} has been compiled {SUSPICIOUS} times, last because {self._change(before, now)}"
            warnings.warn_explicit(message, RuntimeWarning, *users_line())

    def _change(self, before: Seen, now: Seen) -> str:
        for path in before | now:
            (old_key, old), (new_key, new) = (seen.get(path, (None, "absent")) for seen in (before, now))
            if old_key != new_key:
                return (
                    f"its {argument_label(self._function, *path)} changed from {old} to "
                    f"{'another ' * (old == new)}{new}. {self._advice}"
                )
        return "a container, a dataclass's static field, the device or a setting such as precision changed"


def argument_label(function: Callable[..., Any], argument: int | str, *path: Any) -> str:
    """For messages, what to call the leaf at `path` within an argument, which is a position or a keyword."""
    parameters = inspect.signature(function).parameters.values()
    names: dict[Any, str] = dict(enumerate(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD))
    return f"argument {names.get(argument, argument)}{pytree.spelled(path)}"
