"""`@operation`, which turns a function over traced, positional arrays into a public array function.

Outside a trace, a call runs the whole function as one cached program. Lengths and Python scalars are
arguments of that program, so new ones cost no compile. Each parameter's annotation gives its role:

    Array            an operand: arrays, NumPy data and Python scalars arrive as traced Arrays
    Sequence[Array]  several operands
    Size, Sizes      ints, perhaps in containers, which may arrive as symbolic Lengths
    Index            like Sizes, but arrays among them are operands
    Axis, Axes       positions of axes; names are resolved to positions
    anything else    static: each new value costs a compile
"""

from __future__ import annotations

import bisect
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np

from accy.array import named
from accy.array.context import as_device, current
from accy.array.core import Array, Form, traced
from accy.array.dispatch import Cache, Key, Signature, Symbolic, frozen, operand_leaf
from accy.base import extents
from accy.base.errors import DTypeError

R = TypeVar("R")
Role: TypeAlias = Literal["operand", "operands", "size", "index", "axis", "axes", "static"]
NameRule: TypeAlias = Literal["aligned", "refused", "own"]

Axis: TypeAlias = Any
"""The position of an axis, or its name. In the body of an operation it is a position, perhaps negative."""
Axes: TypeAlias = Any
"""An Axis, a tuple of them, or None for all."""
Sizes: TypeAlias = Any
"""A Size, or a container of them."""
Index: TypeAlias = Any
"""A Size, an integer array, a slice, or a container of them."""

# The least length of each class that shares code, and the length that the code is scheduled for.
_CLASSES = ((2, 32), (128, 1024), (2**12, 2**15), (2**17, 2**22), (2**30, 2**31))
_SMALL = 4096
"""Up to this many elements the cost of the call dominates, so nothing is gained from special code."""
_TINY = 8
"""On large arrays, axes up to this length are unrolled."""
_ALIGNED = 16
"""On large arrays, lengths that are multiples of this get code without a tail."""

_LEAF = object()
_ROLES: dict[str, Role] = {"Size": "size", "Sizes": "size", "Index": "index", "Axis": "axis", "Axes": "axes"}


@overload
def operation(function: Callable[..., R], /, *, names: NameRule | None = None) -> Callable[..., R]: ...
@overload
def operation(*, names: NameRule) -> Callable[[Callable[..., R]], Callable[..., R]]: ...
def operation(function: Any = None, /, *, names: NameRule | None = None) -> Any:
    """`names` says what happens to named operands: see `named.lift` for "aligned"; "own" passes them in.

    By default they are aligned if the function has an Axis parameter, and refused if not.
    """
    if function is None:
        return functools.partial(operation, names=names)
    general = _Operation(function, names)
    calls = general.cache.calls

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [current()]
        storages = []
        for x in args:
            if type(x) is not Array:
                return general(args, kwargs)
            key.append(x._form)
            storages.append(x._data)
        found = None if kwargs else calls.get(tuple(key))
        if found is None or found.single is None:
            return general(args, kwargs)
        return Array(found.single, found.executable(storages, found.symbols)[0])

    return call


class _Operation:
    def __init__(self, function: Callable[..., Any], names: NameRule | None) -> None:
        self.function, self.names = function, names
        self.cache = Cache(_length_classes, per_line=True)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def roles(self) -> dict[Any, Role]:
        """The role of each parameter, by position and by name."""
        written = self.function.__annotations__
        roles: dict[int | str, Role] = {}
        for position, name in enumerate(self.signature.parameters):
            assert isinstance(written[name], str), "operations need `from __future__ import annotations`"
            roles[position] = roles[name] = _role(written[name])
        return roles

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = current()
        if context.trace is not None:
            return self.traced(args, kwargs)
        roles = self.roles
        operands: list[Any] = []
        signatures: list[Signature] = []
        structure = []
        for at, x in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
            role = roles.get(at, "static")
            if type(x) is Array and role != "size":
                operands.append(x)
                signatures.append(x._form)
                part = _LEAF
            else:
                part = _split(x, role, operands, signatures)
            structure.append((at, part))
        plain = not kwargs and len(operands) == len(args) and all(part is _LEAF for _, part in structure)
        key = (context, *signatures) if plain else (context, *signatures, *structure)
        try:
            call = self.cache.calls.get(key)
        except TypeError as error:
            raise DTypeError(f"{self.function.__name__} cannot take this argument: {error}") from None
        if call is None:

            def body(leaves: list[Any]) -> Any:
                remaining = iter(leaves)
                joined = [
                    _join(x, roles.get(at, "static"), remaining)
                    for at, x in (*enumerate(args), *kwargs.items())
                ]
                return self.traced(
                    tuple(joined[: len(args)]), dict(zip(kwargs, joined[len(args) :], strict=True))
                )

            device = as_device(kwargs["device"]) if kwargs.get("device") is not None else None
            call = self.cache.find(key, tuple(structure), signatures, operands, body, device=device)
        return call.run(operands)

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roles, operands = self.roles, []

        def lifted(x: Any, role: Role | None) -> Any:
            if role == "operands" and isinstance(x, list | tuple | Array | np.ndarray):
                return [lifted(item, "operand") for item in x]
            if role == "operand" and x is not None:
                operands.append(x := traced(x))
            return x

        args = tuple(lifted(x, roles.get(position)) for position, x in enumerate(args))
        kwargs = {name: lifted(x, roles.get(name)) for name, x in kwargs.items()}
        if self.names == "own" or not any(x.names for x in operands):
            return self.function(*args, **kwargs)
        if self.names == "refused" or (self.names is None and not {"axis", "axes"} & {*roles.values()}):
            raise named.refusal(self.function.__name__, operands)
        return named.lift(self.function, self.signature.bind(*args, **kwargs), roles)


def _role(annotation: str) -> Role:
    words = set(re.findall(r"\w+", annotation))
    if "Array" in words:
        return "operands" if "Sequence" in words else "operand"
    return next((role for word, role in _ROLES.items() if word in words), "static")


def _parts(x: Any, role: Role) -> tuple[Sequence[Any], Role] | None:
    """The items of an argument that has leaves within it, and their role."""
    if role == "operands" and isinstance(x, list | tuple):
        return x, "operand"
    if role == "size" or role == "index":
        if isinstance(x, slice):
            return (x.start, x.stop), "size"
        if role == "size" and isinstance(x, Array | np.ndarray) and x.ndim:
            return x.tolist(), role
        if isinstance(x, list | tuple | dict):
            return [*x.values()] if isinstance(x, dict) else x, role
    return None


def _leaf_kind(x: Any, role: Role) -> Literal["operand", "size"] | None:
    if role == "size" or role == "index":
        if type(x) is int or isinstance(x, np.integer):
            return "size"
        if isinstance(x, Array | np.ndarray):
            return "size" if role == "size" else "operand"
        return None
    if role in ("operand", "operands") and x is not None:
        return None if type(x) is int and not -(2**63) <= x < 2**63 else "operand"
    return "operand" if type(x) is Array else None


def _split(x: Any, role: Role, operands: list[Any], signatures: list[Signature]) -> Key:
    """Adds the leaves of an argument to the lists, and gives a key for the rest of it."""
    if parts := _parts(x, role):
        fixed = frozen(x.step) if type(x) is slice else tuple(x) if type(x) is dict else None
        return type(x), fixed, *[_split(item, parts[1], operands, signatures) for item in parts[0]]
    kind = _leaf_kind(x, role)
    if kind == "size":
        signatures.append(operator.index(x))
    elif kind == "operand":
        x, signature = (x, x._form) if type(x) is Array else operand_leaf(x)
        operands.append(x)
        signatures.append(signature)
    return _LEAF if kind else frozen(x)


def _join(x: Any, role: Role, leaves: Iterator[Any]) -> Any:
    """The argument `x`, with its leaves replaced."""
    if parts := _parts(x, role):
        items = [_join(item, parts[1], leaves) for item in parts[0]]
        if isinstance(x, slice):
            return slice(items[0], items[1], x.step)
        return dict(zip(x, items, strict=True)) if isinstance(x, dict) else tuple(items)
    return next(leaves) if _leaf_kind(x, role) else x


def _length_classes(_: Key, lengths: list[int], signatures: Sequence[Signature]) -> list[int | Symbolic]:
    """Equal lengths share a symbol, whose range is one of a few coarse classes."""
    sizes = [extents.size(s.shape) for s in signatures if isinstance(s, Form)]
    large = max([math.prod(abs(s) or 1 for s in signatures if type(s) is int), *sizes]) > _SMALL  # type: ignore[operator, type-var]
    numbers: dict[int, int] = {}

    def generalised(n: int) -> int | Symbolic:
        if not (_TINY if large else 1) < abs(n) <= extents.LONGEST:
            return n
        rank = bisect.bisect(_CLASSES, (abs(n), math.inf))
        low, hint = _CLASSES[rank - 1]
        high = _CLASSES[rank][0] - 1 if rank < len(_CLASSES) else extents.LONGEST
        unit = _ALIGNED if large and n % _ALIGNED == 0 else 1
        index = numbers.setdefault(n, len(numbers))
        return Symbolic(index, unit if n > 0 else -unit, max(low // unit, 1), high // unit, hint // unit)

    return [generalised(n) for n in lengths]
