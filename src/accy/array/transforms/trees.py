"""Between pytrees of Arrays and the flat lists of nodes that the transforms work on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accy.array import named, pytree, tracing
from accy.array.context import current
from accy.array.core import Array, Form, form_of, held_node, node_of, traced, wrap
from accy.array.lengths import extent_of, size_of
from accy.array.tracing import Traced
from accy.base.errors import ShapeError, TracingError
from accy.tensor import build
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.transforms.flags import Flags, drop, merge, pick

_UNMAPPED = "; make a list or range an array with asarray, and let the function close over what is not mapped"


@dataclass(frozen=True)
class Layout:
    """A pytree without its elements."""

    structure: pytree.Structure
    forms: tuple[Form, ...]

    @staticmethod
    def of(tree: Any, what: str) -> Layout:
        leaves, structure = tracing.flatten_operands(tree, what)
        return Layout(structure, tuple(map(form_of, leaves)))

    @property
    def example(self) -> Any:
        """The tree of Forms, to trace with."""
        return self.structure.unflatten(self.forms)

    def wrap(self, nodes: Sequence[Node | None]) -> Any:
        """The tree of traced Arrays. None stands for zeros."""
        pairs = zip(nodes, self.forms, strict=True)
        return self.structure.unflatten(wrap(x or _zeros(form), form) for x, form in pairs)

    def nodes(self, tree: Any, what: str, advice: str = "") -> list[Node]:
        """The leaves of a tree like this one, in these dtypes and with named axes in this order."""
        self.require_structure(tree, what)
        rows = zip(pytree.leaves(tree), self.forms, pytree.labels(self.structure, what), strict=True)
        return [fitted(*row, advice) for row in rows]

    def require_structure(self, tree: Any, what: str) -> None:
        if (structure := pytree.flatten(tree)[1]) != self.structure:
            raise TracingError(
                f"{what} must have the structure {self.example}, but got {pytree.sketch(structure)}"
            )


@dataclass(frozen=True)
class Statics:
    """A pytree without its Arrays. Its other leaves, such as strings and ints, stay as they are."""

    structure: pytree.Structure
    arrays: Flags
    others: list[Any]

    @staticmethod
    def split(tree: Any) -> tuple[Statics, list[Array]]:
        leaves, structure = pytree.flatten(tree)
        flags = [isinstance(x, Array) for x in leaves]
        return Statics(structure, flags, drop(leaves, flags)), pick(leaves, flags)

    def join(self, arrays: Sequence[Array]) -> Any:
        return self.structure.unflatten(merge(self.arrays, arrays, self.others))


def _zeros(form: Form) -> Node:
    return build.full(form.shape, 0, form.type.dtype)


def fitted(x: Any, form: Form, what: str, advice: str = "") -> Node:
    """The node for `x` as an array of `form`. Only its dtype and the order of its named axes may change."""
    tracing.require_operand(x, what)
    given = x = traced(x)
    fits = set(x.names or ()) == set(form.names or ())
    if fits and form.names:
        x = named.arranged(x, form.names)
    if not fits or x.shape != tuple(map(size_of, form.shape)):
        raise ShapeError(f"{what} must be {form}, but got {given._form}{advice}")
    return node_of(x, form.type.dtype)


def pair(result: Any, need: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TracingError(f"{need}, but got {result!r}")
    return result[0], result[1]


def nodes_of(tree: Any) -> list[Node]:
    return [held_node(x) for x in pytree.leaves(tree)]


def results_of(recorded: Traced) -> Layout:
    return Layout(recorded.structure, tuple(recorded.forms))


def call(recorded: Traced, arguments: Sequence[Node]) -> list[Node]:
    return inline(recorded.program, [*arguments, *nodes_of(recorded.captured)])


def alias(parameters: Sequence[Node], values: Sequence[Node]) -> None:
    """Says that parameters will have just these values. Outside `jit`, Python may then branch on them."""
    if peek := getattr(current().trace, "peek", None):
        peek.aliases.update(zip(parameters, values, strict=True))


def trace_at(function: Callable[..., Any], *arguments: Any, keep_weak: bool = True) -> Traced:
    """Traces `function` for just these arguments."""
    outer = nodes_of(arguments)

    def aliased(*parameters: Any) -> Any:
        alias(nodes_of(parameters), outer)
        return function(*parameters)

    return tracing.trace(aliased, *arguments, keep_weak=keep_weak)


def mapped_axis(x: Any, axis: int | str, function: str) -> tuple[Node, Form]:
    """The node for `x` with `axis` first, and the Form of one slice along it."""
    tracing.require_operand(x, f"what {function} maps over", _UNMAPPED)
    x = traced(x)
    if isinstance(axis, str) or x.names:
        position = named.position(x, axis)
    elif isinstance(axis, int) and -x.ndim <= axis < x.ndim:
        position = axis % x.ndim
    else:
        raise ShapeError(f"{function} cannot map over axis {axis} of {x._form}{_UNMAPPED * (not x.ndim)}")
    node = build.move_axis(node_of(x), position, 0)
    return node, Form.of(node.dtype, node.shape[1:], tuple(name for name in x.names or () if name != axis))


def with_axis(node: Node, inner: Form, axis: int | str, function: str) -> Any:
    """The inverse of `mapped_axis`: the Array whose slices along `axis` are `inner`."""
    if inner.shape and isinstance(axis, str) != bool(inner.names):
        raise ShapeError(
            f"{function} cannot give {inner} the axis {axis!r}: an array names all its axes or none"
        )
    if isinstance(axis, str):
        return named.with_names(wrap(node), (axis, *(inner.names or ())))
    if not -node.ndim <= axis < node.ndim:
        raise ShapeError(f"{function} cannot give {inner} a new axis at {axis}")
    return wrap(build.move_axis(node, 0, axis % node.ndim))


def common_length(nodes: Sequence[Node], given: Any, function: str, keyword: str) -> Any:
    """The length of the first axis of every node, which must also be `given` unless that is None."""
    lengths = [node.shape[0] for node in nodes] + ([] if given is None else [extent_of(given)])
    sizes = [*map(size_of, lengths)]
    if not sizes:
        raise ShapeError(f"{function} has no array with an axis to map over; give it one, or {keyword}=")
    if any(size != sizes[0] for size in sizes) or sizes[0] < 0:
        found = [str(node.type) for node in nodes] + [f"{keyword}={given}"] * (given is not None)
        raise ShapeError(
            f"{function} needs one length, not below 0, for the axes that it maps; with those axes first, "
            f"it got {' and '.join(dict.fromkeys(found))}"
        )
    return sizes[0]
