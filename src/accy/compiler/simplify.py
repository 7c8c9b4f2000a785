"""Inlines composites, merges equal nodes, folds constants and puts views in a canonical form.

No rule here changes a result's NaNs, infinities, sign of zero or roundings, except that a small whole power
is multiplied out, which stays within the accuracy of `pow`.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE, identity
from accy.base.extents import Shape, estimate
from accy.compiler.indexing import SHORT_RUN
from accy.kernel.hardware import Target
from accy.library.claims import claim
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, is_ordered
from accy.tensor.reference import Reference
from accy.transforms.rules import Rule

POINTWISE = frozenset({*ELEMENTWISE, "select", "convert", "bitcast", "check"})
"""The primitives whose every element comes from the same element of each operand."""

_KEEP_ORDER = POINTWISE | {"slice", "pad"}

MOST_PARTS = 32
"""A longer concatenation is done in two levels, which bounds the buffers of one kernel."""

# Narrower matrices than this fill a product's tiles only when they are laid side by side.
_LEAST_COLUMNS = 32

_LARGEST_FOLDED = 64

# So many rows fill several vectors, however few their columns.
_MANY_ROWS = 64

# Repeated multiplication stays within the accuracy promised for `pow` up to this exponent.
_GREATEST_FLOAT_POWER = 4

# A power of two up to this size has an exact reciprocal in every float type, float16 included.
_GREATEST_EXACT_DIVISOR = 2**14


def simplify(program: Program, target: Target | None = None) -> Program:
    """With a `target`, the composites that the catalog has kernels for there stay whole."""
    return _Simplifier(target).rewrite(program)


def frozen(params: Mapping[str, Any]) -> Hashable:
    """A node's parameters as a key. Scalars compare by their bits, and arrays and Programs by identity."""
    value = params.get("value")
    if isinstance(value, np.ndarray):
        return (value.dtype, value.tobytes()) if value.ndim == 0 else id(value)
    return tuple(params.items())


class _Simplifier(Rewriter):
    """Each rule gets operands that are already simple, and builds its result through `make`."""

    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.known: dict[Hashable, Any] = {}
        self.uses: Counter[Node] = Counter()
        self.counted: set[Program] = set()
        self.laid_out: set[Node] = set()
        """The materialized nodes, and those made from them with the axes in the same order."""

    def rewrite(self, program: Program) -> Program:
        outer, self.known = self.known, {}
        simple = super().rewrite(program)
        self.known = outer
        return simple

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        if program not in self.counted:
            self.counted.add(program)
            self.uses.update(program.uses)
        return super().run(program, arguments)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op == "projection":
            return super().evaluate(node, *operands)
        if node.op == "composite":
            return self.composite(node, *operands, **node.params)
        key = (node.op, operands, frozen(node.params))
        if key not in self.known or is_ordered(node):
            if isinstance(node.types, Type) and 0 in node.shape and node.op != "broadcast":
                self.known[key] = self.full(node.shape, 0, node.dtype)
            else:
                self.known[key] = self.in_stored_order(node, operands) or super().evaluate(node, *operands)
            if node.op == "materialize" or (node.op in _KEEP_ORDER and self.laid_out & {*operands}):
                self.laid_out.add(self.known[key])
        return self.known[key]

    def composite(self, node: Node, *operands: Node, definition: Program, **attributes: Any) -> Any:
        if self.target is None or not claim(node, self.target):
            return self.run(definition, operands)
        key = (operands, node.types, *(item for item in attributes.items() if not isinstance(item[1], Rule)))
        if key not in self.known:
            self.known[key] = rebuild(node, *operands)
        return self.known[key]

    def make(self, op: str, *operands: Node, **params: Any) -> Node:
        return self.evaluate(p.apply(op, *operands, **params), *operands)

    def full(self, shape: Shape, value: Any, dtype: dtypes.DType) -> Node:
        scalar = self.make("constant", value=np.asarray(value, dtype))
        return self.make("broadcast", scalar, shape=shape, axes=())

    def default(self, node: Node, *operands: Any) -> Any:
        if node.op in p.VIEWS and (scalar := _repeated_scalar(operands[0])):
            return self.make("broadcast", scalar, shape=node.shape, axes=())
        if node.op not in POINTWISE:
            return super().default(node, *operands)
        if node.op != "check" and all(x.op == "constant" and x.ndim == 0 for x in operands):
            folded = Reference({}).evaluate(node, *(x.params["value"] for x in operands))
            return self.full((), folded, node.dtype)
        moved = (
            self.folded_table(node, operands)
            or self.before_broadcast(node, operands)
            or self.before_transpose(node, operands)
        )
        return moved or rebuild(node, *operands)

    def folded_table(self, node: Node, operands: Sequence[Node]) -> Node | None:
        """Folds work on a few known integers, such as the check of indices that were written out."""
        tables = [_repeated_scalar(x) or x for x in operands]
        if not all(x.op == "constant" and x.dtype in dtypes.BITS for x in tables) or node.op == "check":
            return None
        if not 1 < max(x.params["value"].size for x in tables) <= _LARGEST_FOLDED:
            return None
        value = Reference({}).evaluate(node, *np.broadcast_arrays(*(x.params["value"] for x in tables)))
        is_uniform = node.dtype in dtypes.BITS and (value == value.flat[0]).all()
        return self.full(node.shape, value.flat[0], node.dtype) if is_uniform else p.constant(value=value)

    def before_broadcast(self, node: Node, operands: Sequence[Node]) -> Node | None:
        """Computes a pointwise op only along the axes on which some operand varies."""
        if not all(x.op == "broadcast" for x in operands):
            return None
        axes = tuple(sorted({axis for x in operands for axis in x.params["axes"]}))
        if len(axes) == node.ndim:
            return None
        shape = p.lengths(node, axes)
        narrow = [
            self.make("broadcast", x.operands[0], shape=shape, axes=tuple(map(axes.index, x.params["axes"])))
            for x in operands
        ]
        return self.make("broadcast", self.make(node.op, *narrow, **node.params), shape=node.shape, axes=axes)

    def before_transpose(self, node: Node, operands: Sequence[Node]) -> Node | None:
        """Of operands that are all transposed alike, only the result needs to be."""
        if len(operands) < 2 or any(x.op != "transpose" or x.params != operands[0].params for x in operands):
            return None
        result = self.make(node.op, *(x.operands[0] for x in operands), **node.params)
        return self.make("transpose", result, **operands[0].params)

    def in_stored_order(self, node: Node, operands: Sequence[Node]) -> Node | None:
        """Transposes a materialized array as late as it can: by then the next transpose may undo it."""
        if node.op not in _KEEP_ORDER:
            return None
        moved = (x for x in operands if x.op == "transpose" and x.operands[0] in self.laid_out)
        if (first := next(moved, None)) is None:
            return None
        back = tuple(map(first.params["axes"].index, range(node.ndim)))
        params = {
            name: tuple(value[axis] for axis in back) if name in ("start", "shape", "step") else value
            for name, value in node.params.items()
        }
        inner = (self.make("transpose", x, axes=back) if x.ndim else x for x in operands)
        return self.make("transpose", self.make(node.op, *inner, **params), **first.params)

    # Sources and views

    def constant(self, node: Node, *, value: np.ndarray) -> Node:
        if value.ndim and value.size == 1:
            return self.full(value.shape, value.item(), value.dtype)
        return rebuild(node)

    def iota(self, node: Node, *, shape: Shape, axis: int) -> Node:
        if len(shape) == 1:
            return rebuild(node)
        line = self.make("iota", shape=(shape[axis],), axis=0)
        return self.make("broadcast", line, shape=shape, axes=(axis,))

    def extent(self, node: Node, *, value: Any) -> Node:
        return self.full((), value, dtypes.int64) if isinstance(value, int) else rebuild(node)

    def broadcast(self, node: Node, x: Node, *, shape: Shape, axes: Axes) -> Node:
        """The operand of a canonical broadcast has no axis of length 1, and is not a broadcast."""
        if x.shape == shape:
            return x
        if x.op == "broadcast":
            axes = tuple(axes[axis] for axis in x.params["axes"])
            return self.make("broadcast", x.operands[0], shape=shape, axes=axes)
        if 1 in x.shape:
            axes = tuple(axis for axis, length in zip(axes, x.shape, strict=True) if length != 1)
            squeezed = self.make("reshape", x, shape=p.lengths(node, axes))
            return self.make("broadcast", squeezed, shape=shape, axes=axes)
        if x.ndim and x.type.size == node.type.size:
            return self.make("reshape", x, shape=shape)
        return rebuild(node, x)

    def reshape(self, node: Node, x: Node, *, shape: Shape) -> Node:
        if x.op == "reshape":
            return self.make("reshape", x.operands[0], shape=shape)
        return x if x.shape == shape else self.default(node, x)

    def transpose(self, node: Node, x: Node, *, axes: Axes) -> Node:
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.make("reshape", x, shape=node.shape)
        if x.op == "transpose":
            return self.make("transpose", x.operands[0], axes=tuple(x.params["axes"][axis] for axis in axes))
        if x.op == "dot_general" and self.uses[node.operands[0]] == 1:
            (a, b), batch, contract = x.operands, x.params["batch"], x.params["contract"]
            first, middle = len(batch[0]), a.ndim - len(contract[0])
            if axes == (*range(first), *range(middle, x.ndim), *range(first, middle)):
                swapped = {**x.params, "batch": batch[::-1], "contract": contract[::-1]}
                return self.make("dot_general", b, a, **swapped)
        return self.default(node, x)

    def slice(self, node: Node, x: Node, *, shape: Shape, **_: Any) -> Node:
        return x if x.shape == shape else self.default(node, x)

    def pad(self, node: Node, x: Node, value: Node, *, shape: Shape, **_: Any) -> Node:
        if 0 in x.shape:
            return self.make("broadcast", value, shape=shape, axes=())
        return x if x.shape == shape else rebuild(node, x, value)

    def concatenate(self, node: Node, *parts: Node, axis: int) -> Node:
        parts = tuple(x for x in parts if x.shape[axis] != 0)
        if len(parts) > MOST_PARTS:
            runs = (parts[first : first + MOST_PARTS] for first in range(0, len(parts), MOST_PARTS))
            joined = [self.make("concatenate", *run, axis=axis) for run in runs]
            return self.make("concatenate", *joined, axis=axis)
        return parts[0] if len(parts) == 1 else rebuild(node, *parts)

    # Pointwise

    def convert(self, node: Node, x: Node, **_: Any) -> Node:
        return x if x.dtype == node.dtype else self.default(node, x)

    bitcast = convert

    def select(self, node: Node, condition: Node, if_true: Node, if_false: Node) -> Node:
        if (known := build.scalar_value(condition)) is not None:
            return if_true if known else if_false
        if if_true is if_false:
            return if_true
        for arm, (updated, x) in enumerate(((if_true, if_false), (if_false, if_true)), 1):
            is_spent = updated.op == "scatter" and self.uses[node.operands[arm]] <= 1
            if is_spent and (masked := self.updated_where(condition, arm, updated, x)):
                return masked
        return self.default(node, condition, if_true, if_false)

    def updated_where(self, condition: Node, arm: int, updated: Node, x: Node) -> Node | None:
        """A choice between `x` and a few small updates of it, as those updates that are chosen."""
        scatters = []
        while updated is not x and updated.op == "scatter":
            scatters.append(updated)
            updated = updated.operands[0]
        if updated is not x and updated.op == "select" and updated.operands[0] is condition:
            updated = updated.operands[arm]
        if updated is not x or condition.op != "broadcast":
            return None
        (flags,), varying = condition.operands, condition.params["axes"]
        is_small = 2 * sum(estimate(s.operands[1].type.size) for s in scatters) <= estimate(x.type.size)
        if not is_small or not all({*varying} <= {*s.params["axes"]} for s in scatters):
            return None
        for scatter in reversed(scatters):
            _, updates, first, *rest = scatter.operands
            at = [(first, *rest)[scatter.params["axes"].index(axis)] for axis in varying]
            holds = self.make("gather", flags, *at, axes=tuple(range(len(at)))) if at else flags
            holds = self.make("broadcast", holds, shape=first.shape, axes=tuple(range(holds.ndim)))
            choices = (
                self.make("convert", first, dtype=dtypes.int64),
                self.full(first.shape, -1, dtypes.int64),
            )
            first = self.make("select", holds, *choices[:: 1 if arm == 1 else -1])
            x = self.make("scatter", x, updates, first, *rest, **scatter.params)
        return x

    def check(self, node: Node, x: Node, holds: Node, **_: Any) -> Node:
        return x if build.scalar_value(holds) else self.default(node, x, holds)

    def add(self, node: Node, x: Node, y: Node) -> Node:
        zero = -0.0 if node.dtype in dtypes.FLOATS else 0
        return _other_than(zero, x, y) or self.default(node, x, y)

    def subtract(self, node: Node, x: Node, y: Node) -> Node:
        return x if _is(y, 0) else self.default(node, x, y)

    def multiply(self, node: Node, x: Node, y: Node) -> Node:
        for mask, other in ((x, y), (y, x)) if node.dtype in dtypes.INTEGERS else ():
            is_mask = mask.op == "convert" and mask.operands[0].dtype == dtypes.bool_
            if is_mask and not _is(other, 1):  # x86 cannot multiply bytes.
                return self.make("select", mask.operands[0], other, self.full(node.shape, 0, node.dtype))
        return _other_than(1, x, y) or self.default(node, x, y)

    def divide(self, node: Node, x: Node, y: Node) -> Node:
        divisor = build.scalar_value(y)
        if divisor is not None and _has_exact_reciprocal(float(divisor)):
            return self.make("multiply", x, self.full(x.shape, 1 / float(divisor), x.dtype))
        return self.default(node, x, y)

    def pow(self, node: Node, x: Node, y: Node) -> Node:
        exponent, floats = build.scalar_value(y), node.dtype in dtypes.FLOATS
        allowed = range(-2, _GREATEST_FLOAT_POWER + 1) if floats else range(65)
        if exponent is None or float(exponent) not in allowed:
            return self.default(node, x, y)
        base = self.make("convert", x, dtype=dtypes.widened(x.dtype))
        power = self.full(x.shape, 1, base.dtype)
        base = self.make("divide", power, base) if exponent < 0 else base
        for bit in f"{abs(int(exponent)):b}":
            power = self.make("multiply", power, power)
            power = self.make("multiply", power, base) if bit == "1" else power
        return self.make("convert", power, dtype=x.dtype)

    # Whole axes

    def reduce(self, node: Node, x: Node, *, combine: str, axes: Axes) -> Node:
        if 0 in x.shape:
            return self.full(node.shape, identity(combine, node.dtype), node.dtype)
        if all(x.shape[axis] == 1 for axis in axes):
            return self.make("reshape", x, shape=node.shape)
        return rebuild(node, x)

    def dot_general(self, node: Node, a: Node, b: Node, **params: Any) -> Node:
        """One matrix times each of a stack is a batch: the stack's columns are not evenly spaced."""
        if 0 in a.shape:
            return self.full(node.shape, 0, node.dtype)
        for side, x in enumerate((a, b)):
            if (
                x.op == "transpose"
                and x.ndim == 2
                and len(params["contract"][side]) == 1
                and not params["batch"][0]
            ):
                contract = build.replaced(params["contract"], side, (1 - params["contract"][side][0],))
                operands = build.replaced((a, b), side, x.operands[0])  # A product reads either order.
                return self.make("dot_general", *operands, **{**params, "contract": contract})
        stack, (left, right) = tuple(range(b.ndim - 2)), params["contract"]
        wide = b.ndim > 2 and estimate(b.shape[-1]) >= _LEAST_COLUMNS
        if not wide or a.ndim != 2 or params["batch"][0] or right != (len(stack),):
            return rebuild(node, a, b)
        a = self.make("broadcast", a, shape=(*b.shape[:-2], *a.shape), axes=(b.ndim - 2, b.ndim - 1))
        stacked = rebuild(node, a, b, batch=(stack, stack), contract=((left[0] + len(stack),), right))
        return self.make("transpose", stacked, axes=(len(stack), *stack, len(stack) + 1))

    def gather(self, node: Node, x: Node, *indices: Node, axes: Axes) -> Node:
        """A few fixed columns of many rows are slices side by side, which a CPU permutes in its vectors."""
        table, last = indices[0], x.ndim - 1
        is_few = table.op == "constant" and table.ndim == 1 and table.shape[0] in range(SHORT_RUN + 1)
        is_many = estimate(extents.size(x.shape[:-1])) >= _MANY_ROWS and extents.at_most(1, x.shape[last])
        if self.target is None or self.target.gpu or not (axes == (last,) and is_few and is_many):
            return rebuild(node, x, *indices)
        starts = (extents.minimum(max(at, 0), x.shape[last] - 1) for at in table.params["value"].tolist())
        box = {"shape": (*x.shape[:-1], 1), "step": (1,) * x.ndim}
        columns = [self.make("slice", x, start=(*[0] * last, at), **box) for at in starts]
        return self.make(
            "transpose", self.make("concatenate", *columns, axis=last), axes=(last, *range(last))
        )

    def scatter(self, node: Node, x: Node, updates: Node, *indices: Node, **_: Any) -> Node:
        if 0 in updates.shape:
            return x
        return self.as_selection(node, x, updates, indices) or rebuild(node, x, updates, *indices)

    def as_selection(self, node: Node, x: Node, updates: Node, indices: Sequence[Node]) -> Node | None:
        """An update to a fixed box that is most of its array is elementwise work, which fuses."""
        axes, combine = node.params["axes"], node.params["combine"]
        starts = [start_of_run(index, axis) for axis, index in enumerate(indices)]
        is_most = 2 * estimate(updates.type.size) >= estimate(x.type.size)
        if None in starts or updates.ndim != x.ndim or not is_most:
            return None
        order = (*axes, *p.other_axes(x.ndim, axes))
        updates = self.make("transpose", updates, axes=tuple(map(order.index, range(x.ndim))))
        start: Any = tuple(starts[axes.index(axis)] if axis in axes else 0 for axis in range(x.ndim))
        ranges = zip(start, updates.shape, x.shape, strict=True)
        if not all(
            extents.at_most(0, first) and extents.at_most(first + n, stop) for first, n, stop in ranges
        ):
            return None
        box = {"start": start, "step": (1,) * x.ndim}
        if combine:
            updates = self.make(combine, self.make("slice", x, shape=updates.shape, **box), updates)
        inside, placed = (
            self.make("pad", y, self.full((), 0, y.dtype), shape=x.shape, **box)
            for y in (self.full(updates.shape, True, dtypes.bool_), updates)
        )
        return self.make("select", inside, placed, x)

    def scan(self, node: Node, *operands: Node, body: Program, length: Any, carries: int, **_: Any) -> Any:
        if length != 1:
            return self.default(node, *operands)
        pairs = zip(operands, body.parameters, strict=True)
        results = self.run(body, [self.make("reshape", x, shape=y.shape) for x, y in pairs])
        stacks = [self.make("reshape", y, shape=(1, *y.shape)) for y in results[carries:]]
        return [*results[:carries], *stacks]

    def cond(self, node: Node, predicate: Node, *operands: Node, if_true: Program, if_false: Program) -> Any:
        if (known := build.scalar_value(predicate)) is not None:
            return self.run(if_true if known else if_false, operands)
        return self.default(node, predicate, *operands)


def start_of_run(index: Node, axis: int) -> int | None:
    """The first of the indices, if they count up by one along `axis`."""
    if index.op == "broadcast" and index.params["axes"] == (axis,):
        index = index.operands[0]
    elif index.ndim != 1 or axis:
        return None
    for run, start in (index.operands, index.operands[::-1]) if index.op == "add" else ():
        if run.op == "iota" and (value := build.scalar_value(start)) is not None:
            return int(value)
    return 0 if index.op == "iota" else None


def _repeated_scalar(x: Node) -> Node | None:
    scalar = x.operands[0] if x.op == "broadcast" else x
    return scalar if scalar.ndim == 0 and (x.op == "broadcast" or x.op == "constant") else None


def _is(x: Node, number: float) -> bool:
    """Whether every element is `number`, with its sign."""
    value = build.scalar_value(x)
    if value is None or value != number:
        return False
    return math.copysign(1, float(value)) == math.copysign(1, number)


def _other_than(neutral: float, x: Node, y: Node) -> Node | None:
    """If one operand is `neutral` everywhere, the other."""
    if _is(y, neutral):
        return x
    return y if _is(x, neutral) else None


def _has_exact_reciprocal(number: float) -> bool:
    is_power_of_two = abs(math.frexp(number)[0]) == 0.5
    return is_power_of_two and 1 / _GREATEST_EXACT_DIVISOR <= abs(number) <= _GREATEST_EXACT_DIVISOR
