"""`jit`: a function over pytrees of arrays, traced and compiled once for each kind of arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from accy.array import pytree
from accy.array.context import current
from accy.array.core import Form, traced
from accy.array.dispatch import Cache, Resolved, Symbolic
from accy.array.keys import Key, Signature, frozen
from accy.array.matching import Matcher
from accy.array.recompiles import Recompiles, argument_label
from accy.array.tracing import is_operand, require_function, require_operand
from accy.base import extents
from accy.base.errors import TracingError

MOST_LAYOUTS = 64
"""How many layouts of arguments a function tries to recognise. Forgetting one costs no compile."""

TYPICAL_LENGTH = 1024
"""Code for a dynamic axis is scheduled for at least this length: short calls are quick either way."""


History: TypeAlias = dict[Key, list[tuple[list[int], Any]]]
"""For each kind of call, the lengths that have called for a new pattern of symbols, and that pattern."""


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
    *,
    donate_argnames: str | Sequence[str] = (),
) -> Any:
    """Compiles `function` for the device that its arguments are on. Without one, gives a decorator.

    Static arguments are plain Python values, and each new one costs a compile. Donated arguments give their
    memory to the results and cannot be used again. With `dynamic`, an axis whose length has changed becomes
    a symbol, so that further lengths cost no compile.
    """
    if function is None:
        options = static_argnums, static_argnames, donate_argnums, dynamic
        return lambda function: jit(function, *options, donate_argnames=donate_argnames)
    require_function(function, "jit")
    static = _both_ways(function, static_argnums, static_argnames)
    donated = _both_ways(function, donate_argnums, donate_argnames)
    if static & donated:
        raise TracingError(f"an argument cannot be both static and donated, but {static & donated} is")
    return _Jitted(function, static, donated, dynamic).entry()


def transformed(function: Callable[..., Any], options: Key, result: Callable[..., Any]) -> Callable[..., Any]:
    """`result` is a transform of `function` with the same arguments. It is jitted if that is.

    Transforms with equal `options` then share their code, so that `grad(f)(x)` is traced only once.
    """
    if (jitted := _jitted(function)) is None:
        return result
    key = frozen(options)
    if key not in jitted.transforms:
        jitted.transforms[key] = _Jitted(result, jitted.static, frozenset(), jitted.dynamic).entry()
    return jitted.transforms[key]


def flat_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[list[Any]], Any], list[Any], list[int]]:
    """A call as `jit` sees it: a function of a list of leaves, those leaves, and the donated ones."""
    jitted = _jitted(function) or _Jitted(function, frozenset(), frozenset(), False)
    tree, static = jitted.take_static(tuple(args), kwargs)
    leaves, structure = pytree.flatten(tree)
    jitted.require_operands(pytree.map(lambda x: None if isinstance(x, Form) else x, tree))
    return functools.partial(jitted.call_with, structure, static), leaves, jitted.donated_leaves(structure)


def _jitted(function: Callable[..., Any]) -> _Jitted | None:
    jitted = getattr(function, "_jitted", None)  # A wrapper may have copied the attribute.
    return (
        jitted
        if isinstance(jitted, _Jitted) and getattr(function, "__wrapped__", None) is jitted.function
        else None
    )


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
        if isinstance(x, int) and x < 0 and inspect.Parameter.VAR_POSITIONAL in kinds:
            raise TracingError(f"jit cannot count {x} from the end of the arguments of a function with *args")
        known = x in parameters if isinstance(x, str) else -len(ordered) <= x < len(ordered)
        rest = inspect.Parameter.VAR_KEYWORD if isinstance(x, str) else inspect.Parameter.VAR_POSITIONAL
        if not known and rest not in kinds:
            raise TracingError(
                f"jit was told about the argument {x!r}, but the function takes {list(parameters)}"
            )
    aliases = [(i, i - len(ordered), name) for i, name in enumerate(ordered)]
    return frozenset(chosen.union(*(alias for alias in aliases if chosen.intersection(alias))))


class _Jitted:
    """The general path of a jitted function. Within another trace it simply calls the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: frozenset[int | str],
        donated: frozenset[int | str],
        dynamic: bool,
    ) -> None:
        self.function, self.static, self.donated, self.dynamic = function, static, donated, dynamic
        self.transforms: dict[Key, Callable[..., Any]] = {}
        self.matchers: list[Matcher] = []
        self.history: History = {}
        self.recompiles = Recompiles(function, dynamic)
        generalise = functools.partial(_changing_lengths, self.history)
        self.cache = Cache(generalise if dynamic else lambda _, lengths, __: lengths, per_line=False)

    def entry(self) -> Callable[..., Any]:
        entry: Any = self.cache.entry(self.function, self)
        entry.cache_info, entry.cache_clear, entry._jitted = self.cache_info, self.cache_clear, self
        return entry

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self.cache.runs - self.cache.compiles, self.cache.compiles)

    def cache_clear(self) -> None:
        self.cache.clear()
        self.history.clear()
        self.transforms.clear()

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tree, static = self.take_static(args, kwargs)
        self.require_operands(tree)
        leaves, structure = pytree.flatten(tree)
        return self.call_with(structure, static, [*map(traced, leaves)])

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolved:
        tree, static = self.take_static(args, kwargs)
        for matcher in self.matchers:
            if found := matcher.match(tree):
                break
        else:
            self.require_operands(tree)
            matcher = Matcher(tree)
            self.matchers = [matcher, *self.matchers[:MOST_LAYOUTS]]
            found = matcher.match(tree)
        assert found is not None
        leaves, signatures = found
        fixed = frozen(static) if static else None
        key = (current(), matcher, fixed, signatures)
        try:
            call = self.cache.calls.get(key)
        except TypeError as error:
            raise TracingError(
                f"a static argument must be hashable, but got an {error}; take "
                "arrays out of static_argnums, and use tuples or frozen dataclasses for the rest"
            ) from None
        if call is None:
            structure = matcher.structure
            donated, compiles = self.donated_leaves(structure), self.cache.compiles
            function = functools.partial(self.call_with, structure, static)
            call = self.cache.find(
                key, (structure, fixed, *matcher.details), signatures, leaves, function, donated
            )
            if self.cache.compiles > compiles:
                self.recompiles.note(structure, signatures, static)
        return call, leaves, matcher.order

    def require_operands(self, tree: Any) -> None:
        leaves, structure = pytree.flatten(tree)
        for leaf, (_, *path) in zip(leaves, structure.paths(), strict=True):
            if not is_operand(leaf):
                label = f"the {argument_label(self.function, *path)}"
                require_operand(leaf, label, "; pass other values in jit's static_argnums")

    def donated_leaves(self, structure: pytree.Structure) -> list[int]:
        return [at for at, path in enumerate(structure.paths()) if path[1] in self.donated]

    def take_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        """The tree of the other arguments, with None at the static positions; and the static arguments."""
        if not self.static:
            return (args, kwargs or None), {}
        rest, kwargs = list(args), dict(kwargs)
        static: dict[Any, Any] = {}
        at: Any
        for at in self.static:
            if at in kwargs:
                static[at] = kwargs.pop(at)
            elif type(at) is int and 0 <= at < len(args):
                static[at], rest[at] = args[at], None
        return (rest, kwargs or None), static

    def call_with(self, structure: pytree.Structure, static: dict[Any, Any], leaves: list[Any]) -> Any:
        args, kwargs = pytree.unflatten(structure, leaves)
        named = {name: x for name, x in static.items() if isinstance(name, str)} | (kwargs or {})
        return self.function(*(static.get(position, x) for position, x in enumerate(args)), **named)


def _changing_lengths(
    history: History,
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
