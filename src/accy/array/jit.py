"""`jit`: a function over pytrees of arrays, traced and compiled once for each kind of arguments."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optree import tree_flatten

from accy.array import pytree
from accy.array.context import current
from accy.array.core import Array, traced
from accy.array.dispatch import Cache, Call, Key, Signature, Symbolic, frozen, operand_leaf
from accy.array.tracing import require_operand
from accy.base import extents
from accy.base.errors import TracingError

TYPICAL_LENGTH = 1024
"""Code for a dynamic axis is scheduled for at least this length: short calls are quick either way."""


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    """How many times the function has been compiled."""


def jit(
    function: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    dynamic: bool = False,
) -> Any:
    """Compiles `function` for the device that its arguments are on. Without one, gives a decorator.

    Static arguments are plain Python values, and each new one costs a compile. Donated arguments give their
    memory to the results and cannot be used again. With `dynamic`, an axis whose length has changed becomes
    a symbol, so that further lengths cost no compile.
    """
    if function is None:
        return lambda function: jit(function, static_argnums, static_argnames, donate_argnums, dynamic)
    if not callable(function):
        raise TracingError(f"jit needs a function, but got {function!r}")
    static = _both_ways(function, static_argnums, static_argnames)
    donated = _both_ways(function, donate_argnums, ())
    if static & donated:
        raise TracingError(f"an argument cannot be both static and donated, but {static & donated} is")
    return Jitted(function, static, donated, dynamic)


def _both_ways(function: Callable[..., Any], positions: Any, names: Any) -> frozenset[int | str]:
    """The position and the name of each chosen argument, since a caller may pass it either way."""
    chosen = {
        x for given in (positions, names) for x in ([given] if isinstance(given, int | str) else given or ())
    }
    if not chosen:
        return frozenset()
    parameters = inspect.signature(function).parameters
    ordered = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kinds = {p.kind for p in parameters.values()}
    for x in chosen:
        known = x in parameters if isinstance(x, str) else -len(ordered) <= x < len(ordered)
        rest = inspect.Parameter.VAR_KEYWORD if isinstance(x, str) else inspect.Parameter.VAR_POSITIONAL
        if not known and rest not in kinds:
            raise TracingError(
                f"jit was told about the argument {x!r}, but the function takes {list(parameters)}"
            )
    aliases = [(i, i - len(ordered), name) for i, name in enumerate(ordered)]
    return frozenset(chosen.union(*(alias for alias in aliases if chosen.intersection(alias))))


class Jitted:
    """What `jit` returns. Within another trace it simply calls the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: frozenset[int | str],
        donated: frozenset[int | str],
        dynamic: bool,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._donated, self._dynamic = function, static, donated, dynamic
        self.cache_clear()

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._runs - self._cache.compiles, self._cache.compiles)

    def cache_clear(self) -> None:
        generalise = (
            functools.partial(_changing_lengths, {}) if self._dynamic else lambda _, lengths, __: lengths
        )
        self._cache = Cache(generalise, per_line=False)
        self._runs = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = current()
        arguments: Any
        arguments, static = self._without_static(args, kwargs) if self._static else ((args, kwargs), {})
        leaves, structure = tree_flatten(arguments, namespace=pytree.NAMESPACE)
        if context.trace is not None:
            return self._call(structure, static, [traced(_checked(x)) for x in leaves])
        signatures: list[Any] = [x._form if type(x) is Array else None for x in leaves]
        if None in signatures:
            for position, signature in enumerate(signatures):
                if signature is None:
                    leaves[position], signatures[position] = operand_leaf(_checked(leaves[position]))
        key = (context, structure, frozen(static) if static else None, *signatures)
        try:
            call = self._cache.calls.get(key)
        except TypeError as error:
            raise TracingError(f"a static argument must be hashable, but got {static}: {error}") from None
        if call is None:
            call = self._compile(key, structure, static, leaves)
        self._runs += 1
        return call.run(leaves)

    def _without_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        static = {at: x for at, x in (*enumerate(args), *kwargs.items()) if at in self._static}
        rest = tuple(None if position in static else x for position, x in enumerate(args))
        return (rest, {name: x for name, x in kwargs.items() if name not in static}), static

    def _call(self, structure: pytree.Structure, static: dict[Any, Any], leaves: list[Any]) -> Any:
        args, kwargs = structure.unflatten(leaves)
        named = {name: x for name, x in static.items() if isinstance(name, str)}
        return self._function(
            *(static.get(position, x) for position, x in enumerate(args)), **kwargs, **named
        )

    def _compile(
        self, key: Any, structure: pytree.Structure, static: dict[Any, Any], leaves: list[Any]
    ) -> Call:
        donated = [at for at, path in enumerate(structure.paths()) if path[1] in self._donated]
        function = functools.partial(self._call, structure, static)
        return self._cache.find(key, key[1:3], key[3:], leaves, function, donated)


def _checked(leaf: Any) -> Any:
    require_operand(leaf, "arguments that are not in jit's static_argnums must be arrays or numbers")
    return leaf


def _changing_lengths(
    history: dict[Key, list[tuple[list[int], Any]]],
    family: Key,
    lengths: list[int],
    _: Sequence[Signature],
) -> Sequence[int | Symbolic]:
    """Axes that have changed become symbols, and those that have always changed together share one."""
    earlier = history.setdefault(family, [])
    columns = list(zip(*(seen for seen, _ in earlier), lengths, strict=True))
    changing = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
    groups = [changing.index(column) if column in changing else None for column in columns]
    if not earlier or groups != [n.index if isinstance(n, Symbolic) else None for n in earlier[-1][1]]:
        pattern = [
            column[0]
            if group is None
            else Symbolic(group, 1, 0, extents.LONGEST, max(*column, TYPICAL_LENGTH))
            for group, column in zip(groups, columns, strict=True)
        ]
        earlier.append((lengths, pattern))
    return earlier[-1][1]
