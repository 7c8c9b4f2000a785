"""From Python functions over pytrees to Programs, and back to Arrays."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from accy.array import context, pytree
from accy.array.context import Guards, Trace, as_device, as_dtype, current, is_tracing
from accy.array.core import (
    Array,
    Form,
    common_device,
    form_of,
    from_numpy,
    held_node,
    moved,
    node_of,
    to_host,
    wrap,
)
from accy.array.lengths import extent_of, holds
from accy.backends.device import Device, Executable, Storage
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import AccyError, DTypeError, ShapeError, TracingError
from accy.base.extents import Expr, Extent
from accy.tensor import build, interpreter
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record_open, subprograms
from accy.transforms.rewrite import substituted


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function. The Program takes the leaves of the arguments, and then `captured`."""

    program: Program
    captured: list[Array]
    """What the function closed over: concrete arrays, and values of enclosing traces."""
    structure: pytree.Structure
    forms: list[Form]
    """The Form of each leaf of the result."""

    def unflatten(self, results: Sequence[Node | Array]) -> Any:
        """The function's result, from a value for each of the Program's."""
        return self.structure.unflatten(map(relabel, results, self.forms))


def relabel(x: Node | Array, like: Form) -> Array:
    """`x` with the names of `like`, and also its weakness while it is traced."""
    if isinstance(x, Node) or x._form.place == "traced":
        return wrap(x if isinstance(x, Node) else x._data, like)
    return x if x.names == like.names else Array(x._form.but(names=like.names), x._data)


def spec(dtype: Any, shape: Any) -> Form:
    """An array's description, to trace with. A string in `shape` is a symbol, and a dict names the axes."""
    sizes = (
        shape.values() if isinstance(shape, dict) else shape if isinstance(shape, tuple | list) else [shape]
    )
    lengths = tuple(extents.symbol(n) if isinstance(n, str) else extent_of(n) for n in sizes)
    if any(isinstance(n, int) and n < 0 for n in lengths):
        raise ShapeError(f"a length cannot be negative, but got the shape {shape}")
    return Form.of(as_dtype(dtype), lengths, tuple(shape) if isinstance(shape, dict) else None)


def trace(function: Callable[..., Any], *arguments: Any, keep_weak: bool = False) -> Traced:
    """Records `function(*arguments)`. Only the Forms of the leaves matter, and a leaf may be a Form.

    A result that is a Python scalar takes its default dtype, unless `keep_weak` is set.
    """
    leaves, structure = pytree.flatten(arguments)
    forms = [form_of(leaf) for leaf in leaves]
    found = []

    def flat(*parameters: Node) -> list[Node]:
        returned = function(*structure.unflatten(map(wrap, parameters, forms)))
        results, result_structure = flatten_operands(returned, "the result of a traced function")
        found.append(
            (result_structure, [form_of(x).but(**{} if keep_weak else {"weak": False}) for x in results])
        )
        return [held_node(x) if keep_weak else node_of(x) for x in results]

    with nullcontext() if is_tracing() else context.changed(trace=Trace()):
        program, captured = record_open(flat, [form.type for form in forms])
    return Traced(program, [node.params.get("array", wrap(node)) for node in captured], *found[0])


def is_operand(x: Any) -> bool:
    return isinstance(x, int | float) or hasattr(type(x), "__array__") or hasattr(type(x), "__index__")


def require_operand(x: Any, what: str, advice: str = "") -> None:
    if is_operand(x):
        return
    if dataclasses.is_dataclass(x) and not isinstance(x, Form):
        advice = "; make it a container with accy.tree.register_dataclass"
    raise DTypeError(f"{what} must be an array or a number, but got {x!r:.80}{advice}")


def flatten_operands(tree: Any, what: str) -> tuple[list[Any], pytree.Structure]:
    """Like `pytree.flatten`, for a tree called `what` whose leaves must be arrays or numbers."""
    leaves, structure = pytree.flatten(tree)
    if not all(map(is_operand, leaves)):
        for leaf, label in zip(leaves, pytree.labels(structure, what), strict=True):
            require_operand(leaf, label)
    return leaves, structure


def trace_unseen(
    function: Callable[..., Any], *arguments: Any, device: Device | None = None
) -> tuple[Traced, Guards]:
    """Traces for symbolic lengths that have no values to go by. Also gives what was assumed about them."""

    def attempt(settles: bool) -> tuple[Traced, Guards]:
        own = Trace(device, assumes=True, settles=settles)
        with context.changed(trace=current().trace or own):
            return trace(function, *arguments), own.guards

    try:
        return attempt(settles=False)
    except AccyError:
        if not extents.symbols(*(n for x in pytree.leaves(arguments) for n in form_of(x).shape)):
            raise
    return attempt(settles=True)


def require_function(x: Any, transform: str) -> None:
    if not callable(x):
        raise TracingError(f"{transform} needs a function, but got {x!r}")


def requirements(program: Program) -> set[Extent]:
    """Expressions that must not be negative for the symbolic shapes in `program` to be valid."""
    if not program.symbols:
        return set()
    shapes = {node.shape for node in program.nodes if not isinstance(node.types, tuple)}
    needs = {e for shape in shapes for e in (*shape, extents.LONGEST - extents.size(shape))}
    inner = [requirements(body) for node in program.nodes for body in subprograms(node)]
    return {e for e in needs if not extents.at_most(0, e)}.union(*inner)


def compile_for(
    program: Program, device: Device, donated: frozenset[int] = frozenset(), closure: Sequence[Storage] = ()
) -> Executable:
    """Compiles `program` under the current context. One that only reshapes needs no code at all.

    Every call must end with the arguments in `closure`.
    """
    if all(node.op == "reshape" for node in program.nodes):
        sources = [program.parameters.index(_unreshaped(node)) for node in program.results]
        return lambda storages, _: [storages[source] for source in sources]
    from accy.compiler import compile_program

    watch = current().watch
    with context.changed(device=device):  # For the functions that users have registered, traced only now.
        executable = compile_program(
            program,
            device,
            donated=frozenset() if watch else donated,
            constants=constants_among(program, closure),
        )
    return watch(program, device, executable) if watch else executable


def constants_among(program: Program, closure: Sequence[Storage]) -> dict[int, Storage]:
    """The last arguments by position, but for those that another library may write to."""
    return {at: x for at, x in enumerate(closure, len(program.parameters) - len(closure)) if not x.borrowed}


def _unreshaped(node: Node) -> Node:
    return _unreshaped(node.operands[0]) if node.operands else node


executables: weakref.WeakKeyDictionary[Program, dict[Any, Executable]] = weakref.WeakKeyDictionary()


def executable_for(program: Program, device: Device, closure: Sequence[Storage] = ()) -> Executable:
    """Like `compile_for`, but keeps the code for as long as `program` lives."""
    compiled, key = executables.setdefault(program, {}), (device, current().watch, len(closure))
    if key not in compiled:
        compiled[key] = compile_for(program, device, closure=closure)
    return compiled[key]


def apply(
    program: Program,
    operands: Sequence[Any],
    device: Device | None = None,
    guards: Guards | None = None,
    constants: int = 0,
    labels: Sequence[str] = (),
) -> list[Array]:
    """Calls `program` on an operand for each parameter: inlined while tracing, and otherwise compiled.

    The lengths must pass the `guards`. The results are positional: `Traced.unflatten` names them.
    The last so many operands are `constants`: the same Arrays on the device, for as long as `program` lives.
    Errors call the operands by their `labels`.
    """
    types = program.parameter_types
    if is_tracing():
        nodes = [node_of(x, _taken(x, type_.dtype)) for x, type_ in zip(operands, types, strict=True)]
        lengths = _solve(program, list(map(wrap, nodes)), guards, labels)
        return [wrap(node) for node in interpreter.inline(substituted(program, lengths), nodes)]
    device = as_device(device or common_device(list(operands)))
    arrays = [
        moved(x, device) if isinstance(x, Array) else from_numpy(to_host(x, _taken(x, type_.dtype)), device)
        for x, type_ in zip(operands, types, strict=True)
    ]
    known, key = _lengths.setdefault(program, {}), tuple(x._form for x in arrays)
    if (found := known.get(key)) is None:
        if len(known) >= _MOST_LENGTHS:
            known.clear()
        found = known[key] = _at_lengths(program, _solve(program, arrays, guards, labels))
    symbols, types_of_results = found
    given = [x._data for x in arrays]
    storages = executable_for(program, device, given[len(given) - constants :])(given, symbols)
    return [
        Array(Form.of(type_.dtype, type_.shape, place=device), storage)
        for type_, storage in zip(types_of_results, storages, strict=True)
    ]


_lengths: weakref.WeakKeyDictionary[Program, dict[tuple[Form, ...], Any]] = weakref.WeakKeyDictionary()
"""What `_at_lengths` gave for the Forms that each Program has been called with."""
_MOST_LENGTHS = 256


def _at_lengths(program: Program, values: dict[Expr, Extent]) -> tuple[list[Any], list[Type]]:
    """The values of the Program's symbols in order, and the types of its results."""
    if any(extents.substitute(e, values) < 0 for e in requirements(program)):  # type: ignore[operator]
        raise ShapeError(f"with the lengths {values}, a shape in the program is negative or too large")
    types = [Type(x.dtype, tuple(extents.substitute(n, values) for n in x.shape)) for x in program.results]
    return [values[symbol] for symbol in program.symbols], types


def _taken(x: Any, wanted: DType) -> DType:
    """The dtype of an operand. A Python scalar takes the `wanted` one, unless that cuts a fraction."""
    form = form_of(x)
    return (
        wanted if form.weak and (wanted in dtypes.FLOATS or form.dtype not in dtypes.FLOATS) else form.dtype
    )


def _solve(
    program: Program, arrays: list[Array], guards: Guards | None, labels: Sequence[str]
) -> dict[Expr, Extent]:
    """The value of each symbol, read from the arguments' shapes, which must fit the parameters'."""
    values: dict[Expr, Extent] = {}
    for node, x in zip(program.parameters, arrays, strict=True):
        for length, actual in zip(node.shape, x._form.shape, strict=False):
            if isinstance(length, Expr) and length in program.symbols:
                values.setdefault(length, actual)
    for position, (node, x) in enumerate(zip(program.parameters, arrays, strict=True)):
        if node.dtype != x.dtype or tuple(extents.substitute(n, values) for n in node.shape) != x._form.shape:
            given = "".join(f", with {symbol} = {value}" for symbol, value in values.items())
            error = DTypeError if node.dtype != x.dtype else ShapeError
            label = labels[position] if labels else f"argument {position}"
            raise error(f"{label} must be {node.type}{given}, but got {x._form}")
    for (e, strict), outcome in (guards or {}).items():
        if holds(extents.substitute(e, values), strict) != outcome:
            relation = (("<", ">="), ("!=", "=="))[strict][outcome]
            raise ShapeError(f"the program needs {e} {relation} 0, but got the lengths {values}")
    return values


def composite(name: str, definition: Callable[..., Any], *operands: Any, **attributes: Any) -> Any:
    """`definition(*operands)` as one op that a tuned family may stand in for. Call it while tracing."""
    leaves = pytree.leaves(operands)
    recorded = trace(definition, *operands)
    nodes = [held_node(x) for x in (*leaves, *recorded.captured)]
    return recorded.unflatten(
        build.results(p.composite(*nodes, name=name, definition=recorded.program, **attributes))
    )
