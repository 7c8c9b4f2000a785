"""The primitives. Each function below is a type rule: calling it checks its operands and builds the node.

Operands are positional and parameters are keywords. Nothing is implicit here: no broadcasting, no
promotion, no negative axes. The elementwise primitives are the rows of `accy.base.elementwise`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.base.errors import DTypeError, ShapeError
from accy.base.extents import Extent, Shape
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, is_ordered, keep_in_order

P = ParamSpec("P")
Axes = tuple[int, ...]
Types = tuple[Type, ...]

RULES: dict[str, Callable[..., Type | Types]] = {}

VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "reverse"})
"""The primitives whose every element is one element of their only operand."""


def apply(op: str, /, *operands: Node, **params: Any) -> Node:
    """Builds a node of any primitive by name."""
    types = _elementwise(op, operands) if op in ELEMENTWISE else RULES[op](*operands, **params)
    node = Node(op, operands, params, types)
    if is_ordered(node):
        keep_in_order(node)
    return node


def primitive(rule: Callable[P, Type | Types]) -> Callable[P, Node]:
    RULES[rule.__name__] = rule
    return functools.wraps(rule)(functools.partial(apply, rule.__name__))


def _listed(nodes: Sequence[Node]) -> str:
    return " and ".join(str(node.type) for node in nodes)


def _require(holds: bool, op: str, need: str, *operands: Node) -> None:
    if not holds:
        raise ShapeError(f"{op} needs {need}, but got {_listed(operands)}")


def _same_dtype(op: str, *operands: Node) -> None:
    if any(x.dtype != operands[0].dtype for x in operands):
        raise DTypeError(f"{op} needs operands of one dtype, but got {_listed(operands)}")


def _same_shape(op: str, *operands: Node) -> None:
    _require(all(x.shape == operands[0].shape for x in operands), op, "operands of one shape", *operands)


def _dtype_in(op: str, allowed: frozenset[DType] | set[DType], x: Node) -> None:
    if x.dtype not in allowed:
        raise DTypeError(f"{op} takes {', '.join(sorted(map(str, allowed)))}, but got {x.type}")


def _valid_axes(op: str, x: Node, axes: Axes) -> None:
    holds = len(set(axes)) == len(axes) and all(0 <= axis < x.ndim for axis in axes)
    _require(holds, op, f"an operand with the distinct axes {axes}", x)


def require_shape(op: str, shape: Shape) -> None:
    if any(isinstance(n, int) and n < 0 for n in shape):
        raise ShapeError(f"{op} cannot make the shape {shape}: a length is negative")
    if extents.bounds(extents.size([n for n in shape if n != 0]))[0] > extents.LONGEST:
        raise ShapeError(f"{op} cannot make the shape {shape}: an array holds at most 2**48 elements")


def _may_fit(a: Extent, b: Extent) -> bool:
    """False if `a <= b` is known to fail. The front end guards what depends on symbols."""
    return not extents.at_most(b + 1, a)


def _combines(op: str, combine: str, x: Node) -> None:
    _require(combine in REDUCTIONS, op, f"one of {REDUCTIONS} to combine with, not {combine!r}", x)
    _dtype_in(f"{op} by {combine}", ELEMENTWISE[combine].dtypes, x)


def _matches(what: str, expected: Sequence[Type], found: Sequence[Type]) -> None:
    if tuple(expected) != tuple(found):
        wanted, got = (", ".join(map(str, types)) for types in (expected, found))
        raise ShapeError(f"{what} must be ({wanted}), but got ({got})")


def other_axes(ndim: int, axes: Sequence[int]) -> Axes:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def lengths(x: Node, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)


# Sources


@primitive
def constant(*, value: np.ndarray) -> Type:
    """`value` must never be written to afterwards."""
    return Type(value.dtype, value.shape)


@primitive
def iota(*, shape: Shape, axis: int) -> Type:
    """Each element's own index along `axis`."""
    require_shape("iota", shape)
    return Type(dtypes.int64, shape)


@primitive
def extent(*, value: Extent) -> Type:
    """A symbolic length as a scalar."""
    return Type(dtypes.int64, ())


# Elementwise


def _elementwise(op: str, operands: Sequence[Node]) -> Type:
    row, first = ELEMENTWISE[op], operands[0]
    _require(len(operands) == row.arity, op, f"{row.arity} operands", *operands)
    if any(x.type != first.type for x in operands[1:]):
        _same_dtype(op, *operands)
        _same_shape(op, *operands)
    _dtype_in(op, row.dtypes, first)
    return Type(dtypes.bool_, first.shape) if row.predicate else first.type


@primitive
def select(condition: Node, if_true: Node, if_false: Node) -> Type:
    _dtype_in("select", {dtypes.bool_}, condition)
    _same_dtype("select", if_true, if_false)
    _same_shape("select", condition, if_true, if_false)
    return if_true.type


@primitive
def convert(x: Node, *, dtype: DType) -> Type:
    return Type(dtype, x.shape)


@primitive
def bitcast(x: Node, *, dtype: DType) -> Type:
    if dtype.itemsize != x.dtype.itemsize or dtypes.bool_ in (dtype, x.dtype):
        raise DTypeError(f"bitcast needs two number types of one width, but got {x.type} and {dtype}")
    return Type(dtype, x.shape)


@primitive
def check(x: Node, holds: Node, *, message: str, bounds: bool) -> Type:
    """`x`, unchanged. Using an element where `holds` is false makes the call raise `message`.

    The error is a BoundsError if `bounds` is set, and otherwise a CheckError.
    """
    _dtype_in("check", {dtypes.bool_}, holds)
    _same_shape("check", x, holds)
    return x.type


@primitive
def after(x: Node, *others: Node) -> Type:
    """`x`, unchanged, as a value of its own: work on it is not merged with the same work on `x`."""
    return x.type


@primitive
def materialize(x: Node) -> Type:
    """`x`, unchanged, but stored in this order of its axes rather than fused into its readers."""
    return x.type


# Rearranging


@primitive
def broadcast(x: Node, *, shape: Shape, axes: Axes) -> Type:
    """Axis `i` of `x` becomes axis `axes[i]` of the result, stretched if its length is 1. `axes` ascends."""
    require_shape("broadcast", shape)
    holds = len(axes) == x.ndim and list(axes) == sorted(set(axes) & set(range(len(shape))))
    holds = holds and all(n in (1, shape[axis]) for n, axis in zip(x.shape, axes, strict=True))
    _require(holds, "broadcast", f"an operand that fits the axes {axes} of {shape}", x)
    return Type(x.dtype, shape)


@primitive
def reshape(x: Node, *, shape: Shape) -> Type:
    require_shape("reshape", shape)
    new, old = extents.size(shape), x.type.size
    _require(_may_fit(new, old) and _may_fit(old, new), "reshape", f"{new} elements to make {shape}", x)
    return Type(x.dtype, shape)


@primitive
def transpose(x: Node, *, axes: Axes) -> Type:
    _require(sorted(axes) == list(range(x.ndim)), "transpose", f"an operand with the axes {axes}", x)
    return Type(x.dtype, lengths(x, axes))


@primitive
def slice(x: Node, *, start: Shape, shape: Shape, step: Axes) -> Type:
    """`shape` elements from `start` on, a positive `step` apart."""
    require_shape("slice", shape)
    holds = len(start) == len(shape) == len(step) == x.ndim and all(
        by > 0 and _may_fit(0, first) and (count == 0 or _may_fit(first + (count - 1) * by + 1, length))
        for first, count, by, length in zip(start, shape, step, x.shape, strict=True)
    )
    _require(holds, "slice", f"{shape} elements from {start} in steps of {step}", x)
    return Type(x.dtype, shape)


@primitive
def pad(x: Node, value: Node, *, start: Shape, shape: Shape, step: Axes) -> Type:
    """The inverse of `slice`: `x` placed at `start` and `step` in an array of `shape` full of `value`."""
    _same_dtype("pad", x, value)
    require_shape("pad", shape)
    _require(value.ndim == 0, "pad", "a scalar to pad with", value)
    RULES["slice"](Node("parameter", (), {}, Type(x.dtype, shape)), start=start, shape=x.shape, step=step)
    return Type(x.dtype, shape)


@primitive
def reverse(x: Node, *, axes: Axes) -> Type:
    _valid_axes("reverse", x, axes)
    return x.type


@primitive
def concatenate(*parts: Node, axis: int) -> Type:
    first = parts[0]
    _same_dtype("concatenate", *parts)
    _valid_axes("concatenate", first, (axis,))
    others = other_axes(first.ndim, (axis,))
    holds = all(x.ndim == first.ndim and lengths(x, others) == lengths(first, others) for x in parts)
    _require(holds, "concatenate", f"shapes that differ only on axis {axis}", *parts)
    return Type(
        first.dtype, (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    )


# Indexing


def _indexed_shape(op: str, x: Node, indices: Sequence[Node], axes: Axes) -> Shape:
    _valid_axes(op, x, axes)
    _require(len(indices) == len(axes) > 0, op, f"an index array for each of the axes {axes}", x, *indices)
    _same_shape(op, *indices)
    for index in indices:
        _dtype_in(op, dtypes.INTEGERS - {dtypes.uint64}, index)
    return indices[0].shape + lengths(x, other_axes(x.ndim, axes))


@primitive
def gather(x: Node, *indices: Node, axes: Axes) -> Type:
    """Indexes `axes` of `x`. The result has the indices' axes, then the other axes of `x`.

    An index is clamped into its axis, and an empty axis gives zeros: `check` is what raises. An `iota` as
    an index costs nothing, so batch axes and dynamic slices are gathers too.
    """
    return Type(x.dtype, _indexed_shape("gather", x, indices, axes))


@primitive
def scatter(x: Node, updates: Node, *indices: Node, axes: Axes, combine: str | None, unique: bool) -> Type:
    """`x` with `updates` combined into the elements that `gather` would read, or written over them.

    Updates whose index is out of range are dropped. Of several writes to one element the last wins;
    `unique` promises that there are none.
    """
    shape = _indexed_shape("scatter", x, indices, axes)
    _same_dtype("scatter", x, updates)
    _require(updates.shape == shape, "scatter", f"updates of shape {shape}", updates)
    if combine is not None:
        _combines("scatter", combine, x)
    return x.type


# Along axes


@primitive
def reduce(x: Node, *, combine: str, axes: Axes) -> Type:
    """Removes the ascending `axes`. Half types accumulate in float32."""
    _valid_axes("reduce", x, axes)
    _require(list(axes) == sorted(axes), "reduce", f"ascending axes, not {axes}", x)
    _combines("reduce", combine, x)
    return Type(x.dtype, lengths(x, other_axes(x.ndim, axes)))


@primitive
def cumulative(x: Node, *, combine: str, axis: int) -> Type:
    """An inclusive scan. Half types accumulate in float32."""
    _valid_axes("cumulative", x, (axis,))
    _combines("cumulative", combine, x)
    return x.type


@primitive
def argsort(x: Node, *, axis: int, descending: bool) -> Type:
    """The stable order of `x` along `axis`. NaN is greater than every number, and the zeros tie."""
    _valid_axes("argsort", x, (axis,))
    return Type(dtypes.int64, x.shape)


@primitive
def dot_general(
    a: Node, b: Node, *, batch: tuple[Axes, Axes], contract: tuple[Axes, Axes], dtype: DType, tf32: bool
) -> Type:
    """Sums products over the `contract` axes. The result has the batch axes, then `a`'s, then `b`'s.

    Half types accumulate in float32, which `dtype` may keep. `tf32` allows float32 operands to be rounded.
    """
    _same_dtype("dot_general", a, b)
    _dtype_in("dot_general", dtypes.NUMBERS, a)
    if dtype not in (a.dtype, dtypes.widened(a.dtype)):
        raise DTypeError(f"a product of {_listed([a, b])} cannot give {dtype}")
    free: list[Extent] = []
    for side, x in enumerate((a, b)):
        _valid_axes("dot_general", x, batch[side] + contract[side])
        free += lengths(x, other_axes(x.ndim, batch[side] + contract[side]))
    for left, right in (batch, contract):
        holds = lengths(a, left) == lengths(b, right)
        _require(holds, "a product", f"equal lengths on the axes {left} and {right}", a, b)
    return Type(dtype, (*lengths(a, batch[0]), *free))


# Several results


@primitive
def projection(results: Node, *, index: int) -> Type:
    assert isinstance(results.types, tuple)
    return results.types[index]


@primitive
def composite(*operands: Node, name: str, definition: Program, **attributes: Any) -> Types:
    """A library op. It means `definition`; the name and attributes let a family stand in for it."""
    _matches(f"the operands of {name}", definition.parameter_types, [x.type for x in operands])
    return definition.result_types


@primitive
def custom_call(*operands: Node, instance: Any, shapes: tuple[Shape, ...] = (), **_: Any) -> Types:
    """One kernel: an `accy.library.family.Instance`, or with `shapes` an `accy.library.custom.UserCall`."""
    return tuple(map(Type, instance.dtypes, shapes)) if shapes else instance.results


@primitive
def run_kernel(
    *operands: Node, kernel: Any, results: Types, cleared: tuple[bool, ...], failures: Any
) -> Types:
    """A Kernel as it is, on whole buffers. The operands are its inputs, then zeros for each `cleared` result.

    After its own buffers it has a flag for each of `failures`. Only the compiler makes these.
    """
    return results


@primitive
def scan(*operands: Node, body: Program, length: Extent, carries: int, mapped: int, reverse: bool) -> Types:
    """Runs `body` `length` times.

    The operands are `carries` initial values, then `mapped` arrays that give each step one slice of their
    first axis, then values that every step sees whole. The body returns the next carries, then values to
    stack. The results are the last carries, then the stacks.
    """
    seen = [x.type for x in operands]
    for position, x in enumerate(operands[carries : carries + mapped], carries):
        _require(x.shape[:1] == (length,), "scan", f"arrays of length {length} to map over", x)
        seen[position] = Type(x.dtype, x.shape[1:])
    _matches("the operands of scan", body.parameter_types, seen)
    _matches("the carry that scan's body returns", seen[:carries], body.result_types[:carries])
    return (*seen[:carries], *(Type(y.dtype, (length, *y.shape)) for y in body.results[carries:]))


@primitive
def while_loop(*operands: Node, test: Program, body: Program) -> Types:
    """Runs `body` while `test` holds. Both take every operand; the body returns the leading ones anew."""
    types = [x.type for x in operands]
    _matches("the operands of while_loop", test.parameter_types, types)
    _matches("the operands of while_loop", body.parameter_types, types)
    _matches("the test of while_loop", [Type(dtypes.bool_, ())], test.result_types)
    _matches("the carry that while_loop's body returns", types[: len(body.results)], body.result_types)
    return body.result_types


@primitive
def cond(predicate: Node, *operands: Node, if_true: Program, if_false: Program) -> Types:
    _matches("the predicate of cond", [Type(dtypes.bool_, ())], [predicate.type])
    for branch in (if_true, if_false):
        _matches("the operands of cond", branch.parameter_types, [x.type for x in operands])
    _matches("the results of cond's other branch", if_true.result_types, if_false.result_types)
    return if_true.result_types


@primitive
def collective(x: Node, *, kind: str, peer: int | None) -> Types:
    """`x` after one of the exchanges of `accy.base.world`, in which every rank takes part."""
    return (x.type,)


@primitive
def print(*operands: Node, text: str) -> Types:
    """Prints `text.format(*operands)` when the program runs."""
    return ()
