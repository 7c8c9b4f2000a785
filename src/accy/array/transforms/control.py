"""Loops and branches that stay loops and branches when they are traced."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.array import pytree, tracing
from accy.array.core import Array, Form, form_of, held_node, node_of, traced, weak, wrap
from accy.array.lengths import Length, Size, extent_of, maximum, size_of
from accy.array.promotion import converted, result_type
from accy.array.tracing import Traced
from accy.array.transforms.eager import staged
from accy.array.transforms.trees import (
    Layout,
    call,
    common_length,
    mapped_axis,
    pair,
    results_of,
    with_axis,
)
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.flags import drop, merge, pick
from accy.transforms.rewrite import unrolled_scan

Function = Callable[..., Any]

_KEEPS_SHAPE = " from the body; start it with the shape that it is to keep"


def _joined(a: Layout, b: Layout, what: str) -> Layout:
    """`a`, with the dtypes that both can be held in. Only a Python scalar may change its dtype."""
    a.require_structure(b.example, what)

    def join(x: Form, y: Form, what: str) -> Form:
        firm = x if not x.weak or (y.weak and x.dtype in dtypes.FLOATS) else y
        if firm.dtype != result_type(Array(x, None), Array(y, None)) or not (
            x.weak or y.weak or x.dtype == y.dtype
        ):
            raise DTypeError(f"{what} must keep its dtype, but is {x} and also {y}; convert one with astype")
        return x.but(dtype=firm.dtype, weak=firm.weak)

    return Layout(a.structure, tuple(builtins.map(join, a.forms, b.forms, pytree.labels(a.structure, what))))


class _Body:
    """The traced body of a loop, which returns `(carry, y)`.

    A carry that starts as a Python scalar takes on the dtype that the body gives it.
    """

    def __init__(self, name: str, function: Function, init: Any, *slices: Form) -> None:
        self.what = f"the carry of {name}"
        settled, self.carry = None, Layout.of(init, self.what)
        while settled != self.carry:
            settled = self.carry
            self.recorded = tracing.trace(function, settled.example, *slices, keep_weak=True)
            structure = self.recorded.structure.child(0)
            self.carry = _joined(
                settled, Layout(structure, tuple(self.recorded.forms[: structure.num_leaves])), self.what
            )
        self.init = self.carry.nodes(init, self.what)

    def __call__(self, carry: Nodes, x: Nodes = ()) -> tuple[Nodes, Nodes]:
        new, y = results_of(self.recorded).wrap(call(self.recorded, [*carry, *x]))
        return self.carry.nodes(new, self.what, _KEEPS_SHAPE), [node_of(leaf) for leaf in pytree.leaves(y)]


@staged
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Size | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    axis: int | str = 0,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each slice `x` of `xs`, and gives the last carry and the stacked ys.

    `axis` is where the slices come from and the ys go. With a name, arrays in `xs` that lack it are seen
    whole by every step. `unroll` puts that many steps in one pass of the loop; True means all.
    """
    if not isinstance(unroll, int) or (unroll < 1 and unroll is not False):
        raise ShapeError(f"unroll must be a bool or a positive integer, but got {unroll!r}")
    tracing.require_function(f, "scan")
    leaves, structure = pytree.flatten(xs)
    flags = [not isinstance(axis, str) or axis in (getattr(x, "names", None) or ()) for x in leaves]
    if leaves and not any(flags) and length is None:
        raise ShapeError(f"scan found no array with an axis called {axis!r}")
    slices = [mapped_axis(x, axis, "scan") for x in pick(leaves, flags)]
    nodes = [node for node, _ in slices]
    steps = extent_of(common_length(nodes, length, "scan", "length"))

    def step(carry: Any, *x: Any) -> tuple[Any, Any]:
        result = f(carry, structure.unflatten(merge(flags, x, drop(leaves, flags))))
        return pair(result, "the body of scan must return a pair (carry, y)")

    body = _Body("scan", step, init, *(form for _, form in slices))
    final, ys = unrolled_scan(
        body, body.init, nodes, steps, bool(reverse), None if unroll is True else unroll
    )
    stacks = [
        with_axis(y, form, axis, "scan")
        for y, form in zip(ys, body.recorded.forms[len(final) :], strict=True)
    ]
    return body.carry.wrap(final), body.recorded.structure.child(1).unflatten(stacks)


def map(f: Function, xs: Any, *, axis: int | str = 0) -> Any:
    """`f` of each slice of `xs`, stacked. Unlike `vmap` it takes them one at a time, and so saves memory."""
    return scan(lambda _, x: (None, f(x)), None, xs, axis=axis)[1]


def _scalar(x: Any, what: str) -> Node:
    tracing.require_operand(x, what)
    if form_of(x).shape:
        raise ShapeError(f"{what} must be a scalar, but got {form_of(x)}; use any or all, where, or vmap")
    return held_node(x)


def _predicate(x: Any, what: str) -> Node:
    return build.convert(_scalar(x, what), dtypes.bool_)


@staged
def while_loop(
    cond_fun: Function, body_fun: Function, init_val: Any, *, max_steps: Size | None = None
) -> Any:
    """Runs `value = body_fun(value)` while `cond_fun(value)` holds, and returns the last value.

    Reverse mode needs `max_steps`, and keeps room for that many. A loop that would run for longer raises.
    """
    for function in (cond_fun, body_fun):
        tracing.require_function(function, "while_loop")
    body = _Body("while_loop", lambda carry: (body_fun(carry), None), init_val)
    tested = tracing.trace(
        lambda carry: wrap(_predicate(cond_fun(carry), "the test of while_loop")), body.carry.example
    )

    def test(carry: Nodes) -> Node:
        return call(tested, carry)[0]

    if max_steps is None:
        return body.carry.wrap(control.while_loop(test, lambda carry: body(carry)[0], body.init))

    def advance(carry: Nodes) -> Nodes:
        return [test(new := body(carry)[0]), *new]

    def step(state: Nodes, _: Nodes) -> tuple[Nodes, Nodes]:
        return control.cond(state[0], lambda: advance(state[1:]), lambda: state), []

    steps = extent_of(common_length([], max_steps, "while_loop", "max_steps"))
    (running, *final), _ = control.scan(step, [test(body.init), *body.init], [], steps)
    message = f"while_loop was still running after max_steps={steps} steps"
    return body.carry.wrap(
        [p.check(x, build.broadcast(~running, x.shape), message=message, bounds=False) for x in final]
    )


@staged
def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool = 1) -> Any:
    """Runs `value = body_fun(i, value)` for `i` in `range(lower, upper)`.

    With fixed bounds it is a `scan`, and with traced ones a `while_loop`.
    """
    tracing.require_function(body_fun, "fori_loop")
    for bound in (lower, upper):
        if _scalar(bound, "a bound of fori_loop").dtype not in dtypes.INTEGERS:
            raise DTypeError(f"the bounds of fori_loop must be integers, but got {form_of(bound)}")
    if form_of(lower).weak and form_of(upper).weak:
        first, stop = weak(held_node(lower)), upper
    else:  # A Python bound that does not fit the other's dtype raises, as the count would never reach it.
        first, stop = (converted(bound, result_type(lower, upper)) for bound in (lower, upper))

    def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
        i, value = state
        new, what = body_fun(i, value), "the carry of fori_loop"
        _joined(Layout.of(value, what), Layout.of(new, what), what).nodes(new, what, _KEEPS_SHAPE)
        return wrap(held_node(i) + 1, i._form), new

    if all(isinstance(bound, int | np.integer | Length) for bound in (lower, upper)):
        steps = maximum(size_of(extent_of(upper) - extent_of(lower)), 0)
        return scan(lambda state, _: (step(state), None), (first, init_val), None, steps, unroll=unroll)[0][1]
    return while_loop(lambda state: state[0] < stop, step, (first, init_val))[1]


def _branches(
    name: str, functions: Sequence[Function], operands: Sequence[Any]
) -> tuple[Layout, list[Function]]:
    """The layout that every branch's result can take, and for each a function that gives those nodes."""
    what = f"the result of {name}"
    for function in functions:
        tracing.require_function(function, f"each branch of {name}")
    arguments = pytree.map(lambda x: traced(x) if isinstance(x, int | float | np.ndarray) else x, operands)
    recorded = [tracing.trace(functools.partial(f, *arguments), keep_weak=True) for f in functions]
    layout = functools.reduce(lambda a, b: _joined(a, b, what), [results_of(x) for x in recorded])

    def run(branch: Traced) -> Nodes:
        return layout.nodes(results_of(branch).wrap(call(branch, [])), what, " from another branch")

    return layout, [functools.partial(run, branch) for branch in recorded]


@staged
def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` holds, and else `false_fun(*operands)`. Only one runs."""
    predicate = _predicate(pred, "the predicate of cond")
    layout, runs = _branches("cond", (true_fun, false_fun), operands)
    return layout.wrap(control.cond(predicate, *runs))


@staged
def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`, where `index` is a scalar in `range(len(branches))`."""
    chosen = _scalar(index, "the index of switch")
    if chosen.dtype not in dtypes.INTEGERS or not isinstance(branches, Sequence) or not branches:
        raise DTypeError(
            f"switch needs an integer and a list of functions, but got {chosen.type} and {branches!r}"
        )
    chosen = build.convert(chosen, dtypes.int64)
    message = f"the index of switch is out of range for {len(branches)} branches"
    chosen = p.check(chosen, (chosen >= 0) & (chosen < len(branches)), message=message, bounds=True)
    layout, runs = _branches("switch", branches, operands)
    runs *= 2 if len(runs) == 1 else 1  # The index is checked only where it is used.

    def among(low: int, high: int) -> Nodes:
        middle = (low + high) // 2
        if middle == low:
            return runs[low]()
        return control.cond(chosen < middle, lambda: among(low, middle), lambda: among(middle, high))

    return layout.wrap(among(0, len(runs)))
