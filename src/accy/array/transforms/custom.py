"""Functions that choose how they are differentiated: `custom_jvp`, `custom_vjp` and `checkpoint`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from accy.array import context, pytree, tracing
from accy.array.context import current, is_tracing
from accy.array.core import Array, to_numpy, traced
from accy.array.transforms.autodiff import stop_gradient
from accy.array.transforms.trees import Layout, Statics, alias, nodes_of, pair, results_of, trace_at
from accy.base.errors import TracingError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.tensor.program import Program, record, record_open
from accy.transforms import rules
from accy.transforms.control import Nodes
from accy.transforms.flags import drop, floats, merge, pick, spread

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


def checkpoint(function: F, static_argnums: int | Sequence[int] = ()) -> F:
    """Trades time for memory: reverse mode runs `function` again instead of keeping the values within it.

    Arguments reach `function` as they are, so `static_argnums` changes nothing.
    """
    tracing.require_function(function, "checkpoint")

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return function(*args, **kwargs)
        recorded = tracing.trace(lambda: function(*args, **kwargs), keep_weak=True)
        return recorded.unflatten(rules.checkpoint(recorded.program, nodes_of(recorded.captured)))

    return call  # type: ignore[return-value]


class _Site:
    """One traced call of a function with a custom derivative.

    Its operands are the leaves of the differentiable arguments, `own`, and then `closed`: what the function
    closes over, and the arrays among its other arguments.
    """

    def __init__(self, name: str, function: Function, args: Sequence[Any], static: list[bool]) -> None:
        self.name, self._flags, self._context = name, static, current()
        primals = tuple(drop(args, static))
        self.static = [stop_gradient(traced(x)) if isinstance(x, Array) else x for x in pick(args, static)]
        self.inputs = Layout.of(primals, f"the arguments of {name} that are not in nondiff_argnums")
        recorded = trace_at(lambda *primals: function(*self.arguments(primals)), *primals, keep_weak=False)
        self.outputs, self.own = results_of(recorded), nodes_of(primals)
        self.closed = list(dict.fromkeys(nodes_of([recorded.captured, Statics.split(self.static)[1]])))
        unused = [Node("parameter", (), {}, x.type) for x in self.closed[len(recorded.captured) :]]
        program = recorded.program
        self.definition = Program((*program.parameters, *unused), program.nodes, program.results)

    def arguments(self, primals: Sequence[Any]) -> list[Any]:
        return merge(self._flags, self.static, primals)

    def record(self, rule: Callable[[Nodes, Nodes, Nodes], Nodes], first: Nodes, last: Nodes) -> Program:
        """Records a rule whose parameters are like `first`, `closed` and `last`, as if at the call."""
        start, end = len(first), len(first) + len(self.closed)

        def flat(*nodes: Node) -> Nodes:
            program, captured = record_open(lambda: rule(nodes[:start], nodes[start:end], nodes[end:]), [])
            inner = dict(zip([*self.closed, *nodes], [*nodes[start:end], *nodes], strict=True))
            return inline(program, [inner.get(x) or self._constant(x) for x in captured])

        with context.changed(**{key: getattr(self._context, key) for key in ("trace", "dtype", "tf32")}):
            return record(flat, [x.type for x in (*first, *self.closed, *last)])

    def _constant(self, node: Node) -> Node:
        if "array" not in node.params and node.op != "constant":
            raise TracingError(
                f"the derivative rule of {self.name} closes over a traced {node.type} that the function "
                "itself does not use; pass that value as an argument"
            )
        return p.constant(
            value=node.params["value"] if node.op == "constant" else to_numpy(node.params["array"]).copy()
        )


class _Custom:
    kind: ClassVar[str]

    def __init__(self, function: Function, nondiff_argnums: int | Sequence[int] = ()) -> None:
        tracing.require_function(function, f"custom_{self.kind}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static = (
            function,
            {nondiff_argnums} if isinstance(nondiff_argnums, int) else {*nondiff_argnums},
        )
        self._name = getattr(function, "__name__", "a function")
        self._rules: tuple[Function, ...] = ()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return self._function(*args, **kwargs)
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TracingError(
                f"a custom rule takes positional arguments, but {self._name} has {[*bound.kwargs]}"
            )
        site = _Site(
            self._name, self._function, bound.args, [at in self._static for at in range(len(bound.args))]
        )

        def programs() -> Sequence[Program]:
            if not self._rules:
                raise TracingError(
                    f"{self._name} has no derivative rule yet; give it one with def{self.kind}"
                )
            return self._programs(site)

        built_in = all(
            str(getattr(rule, "__module__", "")).startswith("accy.") for rule in self._rules or [None]
        )
        attributes = {
            "name": f"{self._name} with custom_{self.kind}",  # Unlike the name of any op that accy knows.
            "closed": len(site.closed),
            self.kind: rules.Rule(programs, built_in),
        }
        node = p.composite(*site.own, *site.closed, definition=site.definition, **attributes)  # type: ignore[arg-type]
        return site.outputs.wrap(build.results(node))

    def _programs(self, site: _Site) -> Sequence[Program]:
        raise NotImplementedError


class custom_jvp(_Custom):
    """A function with its own forward-mode rule. Reverse mode transposes that, so it must be linear."""

    kind = "jvp"

    def defjvp(self, rule: F) -> F:
        """`rule(*nondiff_args, primals, tangents)` returns the output and its tangent."""
        self._rules = (rule,)
        return rule

    def defjvps(self, *shares: Function | None) -> None:
        """One `share(tangent, output, *primals)` of the output's tangent for each argument; None is zero."""

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            output = self(*primals)
            parts = [share(t, output, *primals) for share, t in zip(shares, tangents, strict=True) if share]
            zero = Layout.of(output, "the results").wrap([None] * len(pytree.leaves(output)))
            return output, pytree.map(lambda first, *rest: sum(rest, first), *parts or [zero])

        rule.__module__ = getattr(self._function, "__module__", None) or ""
        self.defjvp(rule)

    def _programs(self, site: _Site) -> Sequence[Program]:
        what, smooth = f"the result of the jvp rule of {self._name}", floats(site.own)

        def rule(own: Nodes, _: Nodes, tangents: Nodes) -> Nodes:
            alias(own, site.own)
            given = site.inputs.wrap(own), site.inputs.wrap(spread(smooth, tangents))
            both = pair(self._rules[0](*site.static, *given), f"{what} must be a pair (output, tangent)")
            output, tangent = (site.outputs.nodes(tree, what) for tree in both)
            return output + pick(tangent, floats(output))

        operands = site.own + site.closed
        return [site.record(rule, site.own, pick(operands, floats(operands)))]


class custom_vjp(_Custom):
    """A function with its own reverse-mode rule. Forward mode transposes that, if it is linear."""

    kind = "vjp"

    def defvjp(self, forward: Function, backward: Function) -> None:
        """`forward(*args)` returns the output and residuals.

        `backward(*nondiff_args, residuals, cotangent)` returns a tuple with a cotangent for each of the other
        arguments; None is zero.
        """
        self._rules = forward, backward

    def _programs(self, site: _Site) -> Sequence[Program]:
        results, saved = site.definition.results, []

        def forward(own: Nodes, closed: Nodes, _: Nodes) -> Nodes:
            what = f"the result of the forward rule of {self._name}"
            alias(own, site.own)
            both = self._rules[0](*site.arguments(site.inputs.wrap(own)))
            output, residuals = pair(both, f"{what} must be a pair (output, residuals)")
            statics, arrays = Statics.split(residuals)
            saved.append((statics, Layout.of(arrays, "residuals")))
            return [*site.outputs.nodes(output, what), *nodes_of(arrays), *closed]

        def backward(residuals: Nodes, closed: Nodes, cotangents: Nodes) -> Nodes:
            what, (statics, layout) = f"the result of the backward rule of {self._name}", saved[0]
            cotangent = site.outputs.wrap(spread(floats(results), cotangents))
            shares = self._rules[1](*site.static, statics.join(layout.wrap(residuals)), cotangent)
            zeros = site.inputs.wrap([None] * len(site.own))
            if not isinstance(shares, tuple | list) or len(shares) != len(zeros):
                raise TracingError(f"{what} must be a tuple of {len(zeros)} cotangents, but got {shares!r}")
            dense = pytree.map(
                lambda x, zero: zero if x is None else x, tuple(shares), zeros, is_leaf=lambda x: x is None
            )
            nodes = site.inputs.nodes(dense, what) + [build.full_like(x, 0) for x in closed]
            return pick(nodes, floats(nodes))

        first = site.record(forward, site.own, [])
        residuals = first.results[len(results) : len(first.results) - len(site.closed)]
        return first, site.record(backward, residuals, pick(results, floats(results)))
