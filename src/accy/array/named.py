"""Named axes. Names are resolved to positions here, and nothing below the front end knows of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from accy.array import pytree
from accy.array.core import Array, Form, traced, wrap
from accy.array.lengths import Size, extents_of
from accy.base.errors import ShapeError
from accy.tensor import build


def listed(arrays: Iterable[Array]) -> str:
    return " and ".join(str(x._form) for x in arrays)


def refusal(function: str, arrays: Iterable[Array]) -> ShapeError:
    return ShapeError(
        f"{function.lstrip('_')} depends on the order of axes, but got {listed(arrays)}; "
        "use contract, split_axis or merge_axes, or choose an order with unnamed"
    )


def unique(name: str, *taken: Container[str]) -> str:
    """`name`, with as many primes after it as it needs to be new."""
    while any(name in names for names in taken):
        name += "'"
    return name


def with_names(x: Array, names: Sequence[str] | None) -> Array:
    """The same elements, with the axes in their present order called `names`, or positional."""
    if names is not None:
        if len(names) != x.ndim or not all(isinstance(name, str) for name in names):
            raise ShapeError(f"{x._form} needs a string to name each axis, but got {tuple(names)}")
        if len(set(names)) != len(names):
            raise ShapeError(f"each axis needs a name of its own, but got {tuple(names)}")
    return Array(x._form.but(names=names and tuple(names)), x._data)


def position(x: Array | Form, name: Any) -> int:
    """Where the axis called `name` is."""
    form = x._form if isinstance(x, Array) else x
    if not isinstance(name, str):
        raise ShapeError(f"{form} has named axes, so choose one by name and not as {name!r}")
    if name not in (form.names or ()):
        raise ShapeError(f"{form} has no axis called {name!r}")
    return (form.names or ()).index(name)


def lengths_by_name(arrays: Sequence[Array]) -> dict[str, Size]:
    """The axes of the first array, then the new ones of each other. Shared ones must agree."""
    if any(x.ndim and not x.names for x in arrays):
        raise ShapeError(f"named and positional arrays do not mix, but got {listed(arrays)}")
    lengths: dict[str, Size] = {}
    for x in arrays:
        for name, length in zip(x.names or (), x.shape, strict=True):
            if lengths.setdefault(name, length) != length:
                raise ShapeError(f"the axis {name!r} has different lengths in {listed(arrays)}")
    return lengths


def arranged(x: Any, names: Sequence[str]) -> Array:
    """`x` as a positional array with an axis for each of `names`: of length 1 where it has no such axis.

    Call it while tracing. A scalar stays as it is.
    """
    x = traced(x)
    if not x.ndim:
        return x
    own = x.names or ()
    if not own or not set(own) <= set(names):
        raise ShapeError(f"{x._form} does not fit the axes {tuple(names)}")
    node = build.transpose(x._data, [own.index(name) for name in names if name in own])
    return wrap(build.reshape(node, [x._form.shape[own.index(name)] if name in own else 1 for name in names]))


def in_one_order(arrays: Sequence[Array]) -> list[Array]:
    """Arrays that have the same names, as positional arrays with their axes in the first one's order."""
    names = arrays[0].names or ()
    if any(sorted(x.names or ()) != sorted(names) or x.ndim != len(names) for x in arrays):
        raise ShapeError(f"the arrays need the same named axes, but got {listed(arrays)}")
    return [arranged(x, names) for x in arrays]


def lift(function: Callable[..., Any], bound: inspect.BoundArguments, roles: Mapping[Any, str]) -> Any:
    """Calls a positional function on named operands.

    Each operand is arranged along the axes of them all, and each axis argument becomes a position among
    those. A result keeps all the names, or all but those that the axis arguments chose.
    """
    bound.apply_defaults()
    arguments = bound.arguments
    operands = {key: x for key, x in arguments.items() if roles[key] in ("operand", "operands")}
    arrays = [traced(x) for x in pytree.leaves(list(operands.values()))]  # Defaults are still Python's.
    axes = {key: x for key, x in arguments.items() if roles[key] in ("axis", "axes") and x is not None}
    chosen = pytree.leaves(axes)
    lengths = lengths_by_name(arrays)
    if len(lengths) > 1 and any(roles[key] == "axis" and x is None for key, x in arguments.items()):
        raise refusal(f"{function.__name__} with no axis", arrays)
    names = tuple(lengths)
    whole = Form.of(arrays[0].dtype, extents_of(lengths.values()), names)
    arguments.update(pytree.map(lambda x: arranged(x, names), operands))
    arguments.update(pytree.map(lambda name: position(whole, name), axes))
    kept = tuple(name for name in names if name not in chosen)

    def renamed(result: Array) -> Array:
        for candidate in (names, kept, ()):
            if result.ndim == len(candidate):
                return with_names(result, candidate)
        raise refusal(function.__name__, arrays)

    return pytree.map(renamed, function(*bound.args, **bound.kwargs))
