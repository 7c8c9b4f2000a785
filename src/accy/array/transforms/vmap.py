"""`vmap`: a function of one example, made into a function of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from accy.array import pytree, tracing
from accy.array.core import wrap
from accy.array.jit import transformed
from accy.array.lengths import Size, extent_of
from accy.array.transforms.eager import staged
from accy.array.transforms.trees import common_length, mapped_axis, nodes_of, with_axis
from accy.base.errors import ShapeError, TracingError
from accy.transforms.batching import Batcher, Lanes
from accy.transforms.flags import drop, merge, pick

_DEFAULT: Any = object()


def _axis_per_leaf(axes: Any, structure: pytree.Structure, keyword: str) -> list[int | str | None]:
    """`axes` is a tree like the top of `structure`: each of its leaves applies to a whole subtree."""
    leaves, prefix = pytree.flatten(axes, lambda axis: axis is None)
    leaves = [int(axis) if isinstance(axis, np.integer) else axis for axis in leaves]
    if not all(axis is None or type(axis) in (int, str) for axis in leaves):
        raise TracingError(f"{keyword} must hold integers, names and None, but got {axes!r}")
    example = pytree.sketch(structure)
    try:
        subtrees = prefix.flatten_up_to(example)
    except ValueError:
        raise ShapeError(f"vmap got {keyword}={axes!r}, which does not match {example}") from None
    return [axis for axis, subtree in zip(leaves, subtrees, strict=True) for _ in pytree.leaves(subtree)]


def vmap(
    function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = _DEFAULT, axis_size: Size | None = None
) -> Callable[..., Any]:
    """Maps `function` over an axis of its arguments, as one batched computation.

    `in_axes` gives the axis of each argument, or of all: a position, a name, or None to share the argument.
    A name maps every array that has it. Keyword arguments are mapped along axis 0, or by that name.
    `out_axes` says where the results get the axis; by default it comes first, under the same name.
    """
    tracing.require_function(function, "vmap")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    default = next((axis for axis in pytree.leaves(in_axes) if isinstance(axis, str)), 0)

    @functools.wraps(function, updated=())
    @staged
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs))
        axes = _axis_per_leaf(in_axes, structure.child(0), "in_axes")
        axes += [default] * (len(leaves) - len(axes))
        flags = [
            axis in (getattr(x, "names", None) or ()) if isinstance(axis, str) else axis is not None
            for x, axis in zip(leaves, axes, strict=True)
        ]
        if default and not any(flags) and axis_size is None:
            raise ShapeError(f"vmap found no argument with an axis called {default!r}")
        slices = [mapped_axis(x, axis, "vmap") for x, axis in pick(zip(leaves, axes, strict=True), flags)]  # type: ignore[arg-type]
        nodes = [node for node, _ in slices]
        batcher = Batcher(extent_of(common_length(nodes, axis_size, "vmap", "axis_size")))

        def one(*examples: Any) -> Any:
            args, kwargs = structure.unflatten(merge(flags, examples, drop(leaves, flags)))
            return function(*args, **kwargs)

        recorded = tracing.trace(one, *(form for _, form in slices))
        operands = [Lanes(x, True) for x in nodes] + [Lanes(x, False) for x in nodes_of(recorded.captured)]
        places = _axis_per_leaf(default if out_axes is _DEFAULT else out_axes, recorded.structure, "out_axes")
        results = []
        for y, form, axis in zip(
            batcher.run(recorded.program, operands), recorded.forms, places, strict=True
        ):
            if axis is None and y.batched:
                raise ShapeError(f"out_axes is None for a {form} that differs along the mapped axis")
            results.append(
                wrap(y.node, form) if axis is None else with_axis(batcher.full(y), form, axis, "vmap")
            )
        return recorded.structure.unflatten(results)

    if not isinstance(axis_size, int | None):
        return mapped
    return transformed(function, ("vmap", repr(in_axes), repr(out_axes), axis_size), mapped)
