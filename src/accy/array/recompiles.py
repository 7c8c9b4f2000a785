"""Warns once about a jitted function that keeps being compiled, and names the argument that causes it."""

import inspect
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from accy.array import pytree
from accy.array.dispatch import Signature
from accy.base.location import users_line

SUSPICIOUS = 10
"""The compile at which a function warns."""


class Recompiles:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._count = function, 0
        self._latest: dict[tuple[Any, ...], str] = {}

    def note(self, structure: pytree.Structure, leaves: Sequence[Signature], static: dict[Any, Any]) -> None:
        """Counts a compile. `structure` is that of the pair of positional and keyword arguments."""
        self._count += 1
        if self._count not in (SUSPICIOUS - 1, SUSPICIOUS):
            return
        pairs = zip(structure.paths(), leaves, strict=True)
        now = {path[1:]: getattr(x, "__name__", None) or str(x) for path, x in pairs}
        now |= {(at,): reprlib.repr(x) for at, x in static.items()}
        before, self._latest = self._latest, now
        changed = [path for path in before | now if before.get(path) != now.get(path)]
        if self._count == SUSPICIOUS and changed:
            old, new = (arguments.get(changed[0], "absent") for arguments in (before, now))
            name = getattr(self._function, "__name__", "a jitted function")
            message = (
                f"{name} has been compiled {SUSPICIOUS} times, last because {self._spelled(*changed[0])} "
                f"changed from {old} to {new}. With jit(dynamic=True) new lengths cost no compile, and nor "
                "do new values of an argument that is not static"
            )
            warnings.warn_explicit(message, RuntimeWarning, *users_line())

    def _spelled(self, argument: int | str, *path: Any) -> str:
        parameters = inspect.signature(self._function).parameters.values()
        names: dict[Any, str] = dict(
            enumerate(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
        )
        return f"its argument {names.get(argument, argument)}" + "".join(f"[{key!r}]" for key in path)
