"""Derivatives of functions over pytrees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optree

from accy.array import named, pytree
from accy.array.core import Array, Form, traced, wrap
from accy.array.jit import transformed
from accy.array.tracing import require_function
from accy.array.transforms.eager import staged
from accy.array.transforms.trees import Layout, Statics, nodes_of, pair, results_of, trace_at
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError, TracingError
from accy.base.extents import Extent
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.transforms import jvp as forward_mode
from accy.transforms import reverse, rules
from accy.transforms.batching import batch
from accy.transforms.flags import floats, pick, spread

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class _Call:
    """A function traced at its primals. The Program's results are the outputs, then the auxiliary values."""

    def __init__(self, name: str, function: Function, primals: Sequence[Any], has_aux: bool) -> None:
        def paired(*arguments: Any) -> tuple[Any, Any]:
            result = function(*arguments)
            output, aux = pair(result if has_aux else (result, None), "has_aux needs a pair (output, aux)")
            self._aux, arrays = Statics.split(aux)
            return output, arrays

        require_function(function, name)
        self.inputs = Layout.of(tuple(primals), f"the arguments that {name} differentiates")
        self._recorded = recorded = trace_at(paired, *primals)
        self.program, self.operands = recorded.program, nodes_of((primals, recorded.captured))
        structure = recorded.structure.child(0)
        self.outputs = Layout(structure, tuple(recorded.forms[: structure.num_leaves]))
        self.moving = _smooth(self.inputs) + [False] * len(recorded.captured)
        self.wanted = _smooth(self.outputs) + [False] * (len(recorded.forms) - structure.num_leaves)

    def results(self, nodes: Sequence[Node]) -> tuple[Any, Any]:
        """The output and the auxiliary value, from the first of `nodes`."""
        output, arrays = results_of(self._recorded).wrap(nodes[: len(self.wanted)])
        return output, self._aux.join(arrays)

    def linear(self, backward: bool) -> tuple[Any, LinearMap, Any]:
        """The output, the derivative or its transpose, and the auxiliary value."""
        from accy.library.attention.recognition import recognise

        # Once it has been differentiated, attention that is written by hand can no longer be told.
        first, second = (reverse.vjp if backward else reverse.linearize)(
            recognise(self.program) if backward else self.program, self.moving, self.wanted
        )
        nodes = inline(first, self.operands)
        sides = (self.outputs, self.inputs) if backward else (self.inputs, self.outputs)
        output, aux = self.results(nodes)
        residuals = [wrap(node) for node in nodes[len(self.wanted) :]]
        return output, LinearMap(residuals, second, *sides, backward), aux


def _smooth(layout: Layout) -> list[bool]:
    return [form.dtype in dtypes.FLOATS for form in layout.forms]


@optree.register_pytree_node_class(namespace=pytree.NAMESPACE)  # type: ignore[type-var]
@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """The function that `vjp` or `linearize` returns. It is a pytree of its residuals."""

    residuals: Sequence[Array]
    program: Program
    source: Layout
    target: Layout
    backward: bool

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.residuals, (self.program, self.source, self.target, self.backward)

    @classmethod
    def tree_unflatten(cls, static: Any, residuals: Any) -> LinearMap:
        return cls(residuals, *static)

    @staged
    def __call__(self, *vectors: Any) -> Any:
        if self.backward and len(vectors) != 1:
            raise TracingError(f"the function from vjp takes one cotangent, but got {len(vectors)} arguments")
        given = self.source.nodes(
            *((vectors[0], "the cotangent") if self.backward else (vectors, "the tangents"))
        )
        results = inline(self.program, nodes_of(self.residuals) + pick(given, _smooth(self.source)))
        return self.target.wrap(spread(_smooth(self.target), results))


@staged
def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`(output, its tangent)` at the arguments `primals`, in the direction `tangents`; then aux, if any."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TracingError("jvp needs tuples of primals and of tangents, with an item for each argument")
    call = _Call("jvp", function, primals, has_aux)
    given = pick(call.inputs.nodes(tuple(tangents), "the tangents"), _smooth(call.inputs))
    nodes = inline(forward_mode.jvp(call.program, call.moving, call.wanted), call.operands + given)
    output, aux = call.results(nodes)
    tangent = call.outputs.wrap(spread(_smooth(call.outputs), nodes[len(call.wanted) :]))
    return (output, tangent, aux)[: 2 + has_aux]


@staged
def vjp(function: Function, *primals: Any, has_aux: bool = False) -> Any:
    """The output, a function from its cotangent to a tuple of the primals' cotangents, and aux, if any."""
    return _Call("vjp", function, primals, has_aux).linear(backward=True)[: 2 + has_aux]


@staged
def linearize(function: Function, *primals: Any, has_aux: bool = False) -> Any:
    """The output, a function from the primals' tangents to its tangent, and aux, if any."""
    return _Call("linearize", function, primals, has_aux).linear(backward=False)[: 2 + has_aux]


def _derivative(name: str, function: Function, argnums: Argnums, has_aux: bool, take: Function) -> Function:
    """A function like `function` that returns `take(call, choose)`.

    `choose` turns a tuple with an item for each of `argnums` into what the user expects for them.
    """
    require_function(function, name)
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(at, int) for at in positions):
        raise TracingError(f"argnums must be a position or several, but got {argnums!r}")

    @functools.wraps(function, updated=())
    @staged
    def derivative(*args: Any, **kwargs: Any) -> Any:
        chosen = [at % len(args) for at in positions if -len(args) <= at < len(args)]
        if len(set(chosen)) != len(positions):
            raise TracingError(
                f"{name} got argnums={argnums}, but needs distinct places among the {len(args)} positional "
                "arguments; pass by position what is to be differentiated"
            )

        def of_chosen(*primals: Any) -> Any:
            given = dict(zip(chosen, primals, strict=True))
            return function(*(given.get(at, x) for at, x in enumerate(args)), **kwargs)

        call = _Call(name, of_chosen, [args[at] for at in chosen], has_aux)
        _require_floats(call.inputs, f"{name} differentiates with respect to floats")
        return take(call, lambda items: items if isinstance(argnums, Sequence) else items[0])

    return transformed(function, (name, argnums, has_aux), derivative)


def _require_floats(layout: Layout, need: str) -> None:
    if not all(_smooth(layout)):
        raise DTypeError(f"{need}, but got {layout.example}; convert them with astype, or write 1.0 for 1")


def _value_and_gradient(call: _Call, choose: Function) -> tuple[Any, Any, Any]:
    if not call.outputs.structure.is_leaf() or call.outputs.forms[0].shape:
        raise TracingError(
            f"a gradient needs a function that returns one scalar, but got {call.outputs.example}; reduce it "
            "with sum, return other values through has_aux=True, or use jacrev"
        )
    _require_floats(call.outputs, "a gradient needs a function that returns floats")
    value, pullback, aux = call.linear(backward=True)
    return value, choose(pullback(1.0)), aux


def value_and_grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that returns `(value, gradient)`, or `((value, aux), gradient)` with `has_aux`."""

    def take(call: _Call, choose: Function) -> Any:
        value, gradient, aux = _value_and_gradient(call, choose)
        return (value, aux) if has_aux else value, gradient

    return _derivative("value_and_grad", function, argnums, has_aux, take)


def grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function by the arguments at `argnums`; with `has_aux`, `(gradient, aux)`."""

    def take(call: _Call, choose: Function) -> Any:
        _, gradient, aux = _value_and_gradient(call, choose)
        return (gradient, aux) if has_aux else gradient

    return _derivative("grad", function, argnums, has_aux, take)


def _blocks(linear: LinearMap) -> list[list[Node]]:
    """The matrix of a linear map: for each source leaf and target leaf, an array with the axes of both."""
    sources = linear.program.parameters[len(linear.residuals) :]
    starts: list[Extent] = [0]
    for x in sources:
        starts.append(starts[-1] + x.type.size)
    total, basis = starts.pop(), []
    for x, start in zip(sources, starts, strict=True):
        lane, element = (p.iota(shape=(total, x.type.size), axis=axis) for axis in (0, 1))
        unit = build.convert(build.elementwise("equal", lane, element + start), x.dtype)
        basis.append(build.reshape(unit, (total, *x.shape)))
    batched = batch(linear.program, total, [False] * len(linear.residuals) + [True] * len(basis))
    images = inline(batched, nodes_of(linear.residuals) + basis)
    return [
        [build.reshape(build.slice_axis(y, 0, start, x.type.size), x.shape + y.shape[1:]) for y in images]
        for x, start in zip(sources, starts, strict=True)
    ]


def _named_block(node: Node, output: Form, primal: Form) -> Array:
    """A block has the output's axes, then the primal's. A repeated name gets a prime."""
    if not output.names and not primal.names:
        return wrap(node)
    names = list(output.names or ())
    for name in primal.names or ():
        names.append(named.unique(name, names))
    if len(names) != node.ndim:
        raise ShapeError(f"named and positional arrays do not mix, as in a Jacobian of {output} by {primal}")
    return named.with_names(wrap(node), names)


def _jacobian(name: str, function: Function, argnums: Argnums, has_aux: bool, backward: bool) -> Function:
    def take(call: _Call, choose: Function) -> Any:
        _require_floats(call.outputs, f"{name} needs a function that returns floats")
        _, linear, aux = call.linear(backward)
        blocks, rows = _blocks(linear), []
        for i, output in enumerate(call.outputs.forms):
            row = []
            for j, primal in enumerate(call.inputs.forms):
                node = blocks[i][j] if backward else blocks[j][i]
                leading = 0 if backward else len(primal.shape)
                node = build.transpose(node, [*range(leading, node.ndim), *range(leading)])
                row.append(
                    _named_block(build.convert(node, (primal if backward else output).dtype), output, primal)
                )
            rows.append(choose(call.inputs.structure.unflatten(row)))
        jacobian = call.outputs.structure.unflatten(rows)
        return (jacobian, aux) if has_aux else jacobian

    return _derivative(name, function, argnums, has_aux, take)


def jacfwd(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian, a column at a time: quicker than `jacrev` when there are fewer inputs than outputs."""
    return _jacobian("jacfwd", function, argnums, has_aux, backward=False)


def jacrev(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian, a row at a time: quicker than `jacfwd` when there are fewer outputs than inputs."""
    return _jacobian("jacrev", function, argnums, has_aux, backward=True)


def hessian(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The second derivatives, by forward mode over reverse mode."""
    return jacfwd(jacrev(function, argnums, has_aux), argnums, has_aux)


def stop_gradient(tree: Any) -> Any:
    """`tree`, with a derivative of zero."""

    def stopped(x: Any) -> Any:
        moves = isinstance(x, Array) and x._form.place == "traced" and floats([x._data])[0]
        return wrap(rules.stop_gradient(traced(x)._data), x._form) if moves else x

    return pytree.map(stopped, tree)
