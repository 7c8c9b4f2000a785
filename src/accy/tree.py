"""Pytrees: tuples, lists, dicts and registered dataclasses, nested to any depth, with arrays as leaves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from accy.array.core import Array
from accy.array.functions import creation, manipulation
from accy.array.named import with_names
from accy.array.pytree import Structure, flatten, leaves, map, map_with_path, register_dataclass, unflatten
from accy.array.saving import load, save
from accy.base.errors import ShapeError

__all__ = [
    "flatten",
    "leaves",
    "load",
    "map",
    "map_with_path",
    "ravel",
    "reduce",
    "register_dataclass",
    "save",
    "structure",
    "unflatten",
]


def structure(tree: Any) -> Structure:
    """The containers of `tree`, without its leaves."""
    return flatten(tree)[1]


def reduce(function: Callable[[Any, Any], Any], tree: Any, *initial: Any) -> Any:
    """`functools.reduce` over the leaves of `tree`."""
    return functools.reduce(function, leaves(tree), *initial)


def ravel(tree: Any) -> tuple[Array, Callable[[Array], Any]]:
    """All the elements of `tree` in one vector, and the function from such a vector back to a tree."""
    given, containers = flatten(tree)
    arrays = [creation.asarray(x) for x in given]
    layouts = [(x.shape, x.dtype, x.names) for x in arrays]
    cuts = list(itertools.accumulate((x.size for x in arrays), initial=0))

    def unravel(vector: Array) -> Any:
        if vector.shape != (cuts[-1],):
            raise ShapeError(
                f"this tree unravels from a vector of {cuts[-1]} elements, but got {vector.shape}"
            )
        parts = (vector[start:stop] for start, stop in itertools.pairwise(cuts))
        return containers.unflatten(
            with_names(part.reshape(shape).astype(dtype), names)
            for part, (shape, dtype, names) in zip(parts, layouts, strict=True)
        )

    return manipulation.concat([with_names(x, None) for x in arrays] or [creation.zeros(0)], None), unravel
