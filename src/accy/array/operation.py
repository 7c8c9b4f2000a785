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
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np

from accy.array import named
from accy.array.context import as_device, current
from accy.array.core import Array, Form, holds_arrays, python_floats, traced, weak
from accy.array.dispatch import Cache, Resolved, Symbolic
from accy.array.keys import Key, Signature, frozen, operand_leaf
from accy.array.promotion import converted, result_type
from accy.backends.host import HostMemory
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


class Classes(NamedTuple):
    """Which lengths share code."""

    starts: Sequence[tuple[int, int]]
    """The least length of each class, and the length that its code is scheduled for."""
    tiny: int = 8
    """On large arrays, axes up to this length are unrolled."""
    units: Sequence[int] = (16,)
    """On large arrays, lengths that are multiples of one of these get code without a tail."""


def _ending_at(lengths: Sequence[int]) -> tuple[tuple[int, int], ...]:
    middle = ((before + 1, length) for before, length in itertools.pairwise(lengths))
    return (2, lengths[0]), *middle, (lengths[-1] + 1, 2**22), (2**30, 2**31)


_CLASSES = Classes(((2, 32), (128, 1024), (2**12, 2**15), (2**17, 2**22), (2**30, 2**31)))
_OCTAVES = Classes(_ending_at([2**n for n in range(3, 19)]))
_HALF_OCTAVES = Classes(_ending_at([2**n * step for n in range(4, 17) for step in (2, 3)]), 32, (64, 8))
_FILLS_TILES, _FILLS_A_GPU = 2**17, 2**21
"""From so many elements on, a GPU's products go by `_HALF_OCTAVES`, and its other work by `_OCTAVES`."""
_SMALL = 4096
"""Up to this many elements the cost of the call dominates, so nothing is gained from special code."""

_LEAF, _ITEMS, _SLICE, _DICT = "leaf", "items", "slice", "dict"
_CONCRETE = ("size", "axis", "axes", "static")
"""In these roles an eager call reads an array's elements, as if they had been passed as Python values."""
_ROLES: dict[str, Role] = {"Size": "size", "Sizes": "size", "Index": "index", "Axis": "axis", "Axes": "axes"}


@overload
def operation(function: Callable[..., R], /, *, names: NameRule | None = None) -> Callable[..., R]: ...
@overload
def operation(
    *, names: NameRule | None = None, tiled: bool = False
) -> Callable[[Callable[..., R]], Callable[..., R]]: ...
def operation(function: Any = None, /, *, names: NameRule | None = None, tiled: bool = False) -> Any:
    """`names` says what happens to named operands: see `named.lift` for "aligned"; "own" passes them in.

    By default they are aligned if the function has an Axis parameter, and refused if not.
    A `tiled` function is a matrix product.
    """
    if function is None:
        return functools.partial(operation, names=names, tiled=tiled)
    general = _Operation(function, names, tiled)
    return general.cache.entry(function, general)


class _Operation:
    def __init__(self, function: Callable[..., Any], names: NameRule | None, tiled: bool) -> None:
        self.function, self.names, self.tiled = function, names, tiled
        self.cache = Cache(self.generalise, per_line=True)

    def generalise(
        self, key: Key, lengths: list[int], signatures: Sequence[Signature]
    ) -> list[int | Symbolic]:
        """How a GPU best shares out a large array's rows, or a product's tiles, depends on the lengths.

        Narrow ranges also let it compute positions in 32 bits.
        """
        fine, least = (_HALF_OCTAVES, _FILLS_TILES) if self.tiled else (_OCTAVES, _FILLS_A_GPU)
        cares = any(_is_on_a_gpu(x, least) for x in signatures)
        return length_classes(key, lengths, signatures, fine if cares else _CLASSES)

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

    @property
    def static(self) -> frozenset[int | str]:
        return frozenset(at for at, role in self.roles.items() if role not in ("operand", "operands"))

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolved:
        roles = self.roles
        found = operands, signatures, statics = [], [], []  # type: ignore[var-annotated]
        outline = [_split(x, roles.get(at, "static"), found) for at, x in enumerate(args)]
        for name, x in kwargs.items():
            outline.append(_split(x, roles.get(name, "static"), found))
        key = (current(), *signatures, *outline, *kwargs)
        try:
            call = self.cache.calls.get(key)
        except TypeError as error:
            raise DTypeError(f"{self.function.__name__} cannot take this argument: {error}") from None
        if call is None:

            def body(leaves: list[Any]) -> Any:
                joined = _join((_ITEMS, *outline), iter(leaves), iter(statics))
                return self.traced(joined[: len(args)], dict(zip(kwargs, joined[len(args) :], strict=True)))

            device = as_device(kwargs["device"]) if kwargs.get("device") is not None else None
            call = self.cache.find(key, (*outline, *kwargs), signatures, operands, body, device=device)
        return call, operands, range(len(operands))

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roles, operands = self.roles, []

        def lifted(x: Any, at: int | str) -> Any:
            role = roles.get(at)
            if role not in ("operand", "operands"):
                return _plain(x) if role in _CONCRETE else x
            if x is None and not self._is_optional(at):
                raise DTypeError(f"{self.function.__name__.lstrip('_')} needs an array, but got None")
            if role == "operands" and not isinstance(x, list | tuple | Array | np.ndarray):
                raise DTypeError(f"expected a list or tuple of arrays, but got a {type(x).__name__}")
            if x is None:
                return None
            found = [*map(_operand, x if role == "operands" else [x])]
            operands.extend(found)
            return found if role == "operands" else found[0]

        def settled(x: Any) -> Any:
            if type(x) is Array and x._form.weak and x.ndim:  # A list of Python floats.
                return converted(x, result_type(*operands))
            return [*map(settled, x)] if type(x) is list else x

        positional = [lifted(x, position) for position, x in enumerate(args)]
        keywords = {name: lifted(x, name) for name, x in kwargs.items()}
        args, kwargs = tuple(map(settled, positional)), {name: settled(x) for name, x in keywords.items()}
        trace = current().trace
        assert trace is not None
        trace.operations += 1
        try:
            return self._apply(args, kwargs, operands)
        finally:
            trace.operations -= 1

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Array]) -> Any:
        if self.names == "own" or not any(x.names for x in operands):
            return self.function(*args, **kwargs)
        roles = self.roles
        if self.names == "refused" or (self.names is None and not {"axis", "axes"} & {*roles.values()}):
            raise named.refusal(self.function.__name__, operands)
        return named.lift(self.function, self.signature.bind(*args, **kwargs), roles)

    def _is_optional(self, at: int | str) -> bool:
        name = at if isinstance(at, str) else list(self.signature.parameters)[at]
        return "None" in self.function.__annotations__[name]


def _operand(x: Any) -> Array:
    if holds_arrays(x):
        from accy.array.functions.creation import asarray

        return asarray(x)
    return traced(x) if (values := python_floats(x)) is None else weak(traced(values)._data)


def _plain(x: Any) -> Any:
    """A range, or an array that has its elements, as Python values."""
    if isinstance(x, np.ndarray) or (type(x) is Array and x._form.place != "traced"):
        return x.tolist()
    return tuple(x) if type(x) is range else x


def _role(annotation: str) -> Role:
    words = set(re.findall(r"\w+", annotation))
    if "Array" in words:
        return "operands" if "Sequence" in words else "operand"
    return next((role for word, role in _ROLES.items() if word in words), "static")


def _split(x: Any, role: Role, found: tuple[list[Any], list[Signature], list[Any]]) -> Key:
    """The outline of an argument. Its operands, its leaves' Signatures and its static parts go to `found`."""
    kind = type(x)
    if kind is Array and role not in _CONCRETE:
        found[0].append(x)
        found[1].append(x._form)
        return _LEAF
    if x is None:
        return None
    if role in _CONCRETE:
        kind = type(x := _plain(x))
    if role == "size" or role == "index":
        if kind is int or isinstance(x, np.integer):
            found[1].append(int(x))
            return _LEAF
        if kind is slice:
            bounds = _split(x.start, "size", found), _split(x.stop, "size", found)
            return _SLICE, *bounds, _split(x.step, "static", found)
        if isinstance(x, (tuple, list)):
            return _ITEMS, *[_split(item, role, found) for item in x]
        if kind is dict:
            return _DICT, _split(tuple(x), "static", found), _split([*x.values()], role, found)
        if isinstance(x, (Array, np.ndarray)):
            return _split(x, "operand", found)
    elif isinstance(x, (tuple, list)) and (role == "operands" or (role == "operand" and holds_arrays(x))):
        return _ITEMS, *[_split(item, "operand", found) for item in x]
    elif (role == "operand" or role == "operands") and (kind is not int or -(2**63) <= x < 2**63):
        x, signature = operand_leaf(x)
        found[0].append(x)
        found[1].append(signature)
        return _LEAF
    found[2].append(x)
    return frozen(x)


def _join(outline: Key, leaves: Iterator[Any], statics: Iterator[Any]) -> Any:
    """The inverse of `_split`, with new leaves."""
    if outline is None or outline is _LEAF:
        return outline and next(leaves)
    if outline[0] not in (_ITEMS, _SLICE, _DICT):
        return next(statics)
    items = tuple(_join(item, leaves, statics) for item in outline[1:])
    if outline[0] == _DICT:
        return dict(zip(*items, strict=True))
    return slice(*items) if outline[0] == _SLICE else items


def _is_on_a_gpu(x: Any, least: int) -> bool:
    on_gpu = isinstance(x, Form) and not isinstance(x.place, str | HostMemory)
    return on_gpu and extents.at_most(least, extents.size(x.shape))


def length_classes(
    _: Key, lengths: list[int], signatures: Sequence[Signature], classes: Classes = _CLASSES
) -> list[int | Symbolic]:
    """Equal lengths share a symbol, whose range is one of a few coarse classes."""
    backwards = (map(extents.estimate, s.shape[::-1]) for s in signatures if isinstance(s, Form))
    broadcast = math.prod(map(max, itertools.zip_longest(*backwards, fillvalue=1)))
    large = max(broadcast, math.prod(abs(s) or 1 for s in signatures if type(s) is int)) > _SMALL
    numbers: dict[int, int] = {}
    starts = classes.starts

    def generalised(n: int) -> int | Symbolic:
        if not (classes.tiny if large else 1) < abs(n) <= extents.LONGEST:
            return n
        rank = bisect.bisect(starts, (abs(n), math.inf))
        low, hint = starts[rank - 1]
        low = max(low, classes.tiny + 1) if large else low
        high = starts[rank][0] - 1 if rank < len(starts) else extents.LONGEST
        unit = next((unit for unit in classes.units if large and n % unit == 0), 1)
        index = numbers.setdefault(n, len(numbers))
        return Symbolic(index, unit if n > 0 else -unit, -(-low // unit), high // unit, hint // unit)

    return [generalised(n) for n in lengths]
