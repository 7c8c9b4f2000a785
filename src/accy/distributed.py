"""One program on many processes, over MPI. Start it with `mpiexec -n N python script.py`.

Every rank must make the same calls in the same order. Each takes an array or a tree of them, and works inside
`jit`, `scan` and `grad`. A tree travels as one message for each dtype.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import accy
from accy.array import named, pytree
from accy.array.core import Array, node_of, wrap
from accy.array.operation import operation
from accy.array.promotion import one_axis
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError
from accy.base.world import world
from accy.tensor import build
from accy.tensor import primitives as p

__all__ = ["all_gather", "all_reduce", "broadcast", "rank", "reduce_scatter", "shift", "size"]

_BY_GATHERING = {
    "max": accy.max,
    "min": accy.min,
    "prod": lambda x, axis: accy.prod(x, axis=axis, dtype=x.dtype),
}
"""MPI's own maximum and minimum may lose a NaN, and none of these is linear."""


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def size() -> int:
    """How many processes the job has."""
    return world().size


def all_reduce(x: Any, op: str = "sum") -> Any:
    """Combines the ranks' arrays, element by element, with "sum", "mean", "max", "min" or "prod"."""
    if op not in ("sum", "mean", *_BY_GATHERING):
        raise DTypeError(f'all_reduce takes the op "sum", "mean", "max", "min" or "prod", but got {op!r}')
    return _over_tree(_all_reduce, x, op)


def all_gather(x: Any, axis: int | str = 0, *, tiled: bool = False) -> Any:
    """The ranks' arrays in order, stacked on a new `axis`; or if `tiled`, joined along one that they have."""
    return _over_tree(_all_gather, x, axis, bool(tiled))


def reduce_scatter(x: Any, axis: int | str = 0) -> Any:
    """The sum over the ranks, cut along `axis` into equal parts, of which each rank gets its own."""
    return _over_tree(_reduce_scatter, x, axis)


def broadcast(x: Any, root: int = 0) -> Any:
    """The arrays of rank `root`. The other ranks give arrays of the same shapes and dtypes."""
    if not 0 <= operator.index(root) < size():
        raise ShapeError(f"the root must be a rank from 0 to {size() - 1}, but got {root}")
    return _over_tree(_broadcast, x, operator.index(root))


def shift(x: Any, offset: int = 1, *, periodic: bool = True) -> Any:
    """The arrays of the rank `offset` before this one. Beyond the ends there are zeros, unless `periodic`."""
    return _over_tree(_shift, x, operator.index(offset), bool(periodic))


def _over_tree(function: Callable[..., list[Array]], tree: Any, *options: Any) -> Any:
    leaves, structure = pytree.flatten(tree)
    return structure.unflatten(function(leaves, *options)) if leaves else tree


def _exchanged(x: Array, kind: str, peer: int | None = None) -> Array:
    if size() == 1:
        return x
    return wrap(build.results(p.collective(node_of(x), kind=kind, peer=peer))[0])


def _packed(arrays: Sequence[Array], change: Callable[[Array], Array], rows: int = 1) -> list[Array]:
    """Applies `change` once for each dtype, to the arrays side by side as matrices of so many rows."""
    results: dict[int, Array] = {}
    for dtype in sorted({x.dtype for x in arrays}, key=str):
        own = {at: x.reshape(rows, x.size // rows) for at, x in enumerate(arrays) if x.dtype == dtype}
        changed = change(accy.concat(list(own.values()), axis=1))
        ends = itertools.accumulate(x.shape[1] for x in own.values())
        for (at, x), end in zip(own.items(), ends, strict=True):
            results[at] = changed[:, end - x.shape[1] : end]
    return [results[at] for at in range(len(arrays))]


def _positional(x: Array) -> Array:
    """Named axes are put in the order of their names, which is the same on every rank."""
    return x.unnamed(*sorted(x.names)) if x.names else wrap(node_of(x))


def _like(x: Array, model: Array) -> Array:
    """The inverse of `_positional`."""
    return accy.permute_dims(x.named(*sorted(model.names)), model.names) if model.names else x


def _position(x: Array, axis: int | str, spare: int = 0) -> int:
    """Where `axis` is in `_positional(x)`, once that has `spare` more axes."""
    if x.names or isinstance(axis, str):
        named.position(x, axis)
        return sorted(x.names or ()).index(str(axis))
    return one_axis(x, axis, spare)


def _alike(arrays: Sequence[Array], change: Callable[[Array], Array]) -> list[Array]:
    plain = [*map(_positional, arrays)]
    changed = zip(_packed(plain, change), plain, arrays, strict=True)
    return [_like(y.reshape(x.shape), model) for y, x, model in changed]


def _summed(x: Array, kind: str) -> Array:
    """MPI cannot add half types or bools."""
    return _exchanged(x.astype(dtypes.int64 if x.dtype == dtypes.bool_ else dtypes.widened(x.dtype)), kind)


def _gathered(row: Array) -> Array:
    return _exchanged(accy.pad(row, ((rank(), size() - 1 - rank()), (0, 0))), "gather")


def _rounded(total: Array, x: Array) -> Array:
    return total.astype(x.dtype) if x.dtype in dtypes.HALVES else total


@operation(names="own")
def _all_reduce(arrays: Sequence[Array], op: str) -> list[Array]:
    def combined(x: Array) -> Array:
        if op in _BY_GATHERING:
            return _BY_GATHERING[op](_gathered(x), axis=0)[None]
        if op == "sum":
            return _rounded(_summed(x, "sum"), x)
        if x.dtype in dtypes.FLOATS:
            return _rounded(_summed(x, "sum") / size(), x)
        return (_summed(x.astype(dtypes.float64), "sum") / size()).astype(float)  # A sum of ints may wrap.

    return _alike(arrays, combined)


@operation(names="own")
def _broadcast(arrays: Sequence[Array], root: int) -> list[Array]:
    return _alike(arrays, lambda x: _exchanged(x, "broadcast", root))


@operation(names="own")
def _shift(arrays: Sequence[Array], offset: int, periodic: bool) -> list[Array]:
    arrives = periodic or 0 <= rank() - offset < size()
    return _alike(
        arrays, lambda x: accy.where(arrives, _exchanged(x, "shift", offset % size()), accy.zeros_like(x))
    )


@operation(names="own")
def _all_gather(arrays: Sequence[Array], axis: Any, tiled: bool) -> list[Array]:
    def arranged(rows: Array, x: Array) -> Array:
        shape = _positional(x).shape
        stack = rows.reshape(size(), *shape)
        if not tiled and isinstance(axis, str) and (x.names or not x.ndim):
            return accy.permute_dims(stack.named(axis, *sorted(x.names or ())), (axis, *(x.names or ())))
        at = _position(x, axis, spare=not tiled)
        stack = accy.moveaxis(stack, 0, at)
        return _like(stack.reshape(*shape[:at], size() * shape[at], *shape[at + 1 :]), x) if tiled else stack

    return [*map(arranged, _packed([*map(_positional, arrays)], _gathered), arrays)]


@operation(names="own")
def _reduce_scatter(arrays: Sequence[Array], axis: Any) -> list[Array]:
    places = [_position(x, axis) for x in arrays]
    turned = [accy.moveaxis(_positional(x), at, 0) for x, at in zip(arrays, places, strict=True)]
    for x, model in zip(turned, arrays, strict=True):
        if x.shape[0] % size():
            raise ShapeError(
                f"reduce_scatter cannot cut axis {axis!r} of {model._form} into {size()} equal parts"
            )
    parts = _packed(turned, lambda x: _rounded(_summed(x, "scatter")[rank(), None], x), size())
    return [
        _like(accy.moveaxis(part.reshape(x.shape[0] // size(), *x.shape[1:]), 0, at), model)
        for part, x, at, model in zip(parts, turned, places, arrays, strict=True)
    ]
