"""What every primitive means, in NumPy. Compiled code is tested against it, and constants fold by it."""

import builtins
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from accy.base import dtypes, elementwise, extents, world
from accy.base.dtypes import DType
from accy.base.errors import BoundsError, CheckError
from accy.base.extents import Expr, Extent, Shape
from accy.tensor.interpreter import Interpreter
from accy.tensor.node import Node
from accy.tensor.primitives import Axes, other_axes
from accy.tensor.program import Program

Pair = tuple[Axes, Axes]


def _precise(x: ndarray) -> ndarray:
    """Floats accumulate in float64, and are rounded once at the end."""
    return x.astype(dtypes.float64) if x.dtype in dtypes.FLOATS else x


def _grouped(x: ndarray, *groups: Axes) -> ndarray:
    """A dense array with one axis for each group of the axes of `x`."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return np.ascontiguousarray(x.transpose(sum(groups, ()))).reshape(shape)


def _ufunc(combine: str) -> Any:
    return elementwise.ELEMENTWISE[combine].meaning


class Reference(Interpreter):
    """`Reference(symbols).run(program, arrays)` evaluates a Program, and `.evaluate(node, *arrays)` one node.

    Results may be views of the operands.
    """

    def __init__(self, symbols: Mapping[Expr, int] | None = None) -> None:
        self.symbols = symbols or {}

    def known(self, shape: Sequence[Extent]) -> tuple[int, ...]:
        """The values of extents."""
        return tuple(extents.substitute(length, self.symbols) for length in shape)  # type: ignore[misc]

    def evaluate(self, node: Node, *operands: Any) -> Any:
        with np.errstate(all="ignore"):
            value = super().evaluate(node, *operands)
            return value if isinstance(node.types, tuple) else np.asarray(value, node.dtype)

    def default(self, node: Node, *operands: ndarray) -> ndarray:
        return elementwise.evaluate(node.op, *operands)

    # Sources

    def constant(self, node: Node, *, value: ndarray) -> ndarray:
        return value

    def iota(self, node: Node, *, shape: Shape, axis: int) -> ndarray:
        return self.broadcast(node, np.arange(self.known(shape)[axis]), shape=shape, axes=(axis,))

    def extent(self, node: Node, *, value: Extent) -> int:
        return self.known([value])[0]

    # Elementwise

    def select(self, node: Node, condition: ndarray, if_true: ndarray, if_false: ndarray) -> ndarray:
        return np.where(condition, if_true, if_false)

    def convert(self, node: Node, x: ndarray, *, dtype: DType) -> ndarray:
        return dtypes.convert(x, dtype)

    def bitcast(self, node: Node, x: ndarray, *, dtype: DType) -> ndarray:
        return x.view(dtype)

    def check(self, node: Node, x: ndarray, holds: ndarray, *, message: str, bounds: bool) -> ndarray:
        if not holds.all():
            raise (BoundsError if bounds else CheckError)(message, node.location)
        return x

    def after(self, node: Node, x: ndarray, *others: ndarray) -> ndarray:
        return x

    materialize = after

    # Rearranging

    def broadcast(self, node: Node, x: ndarray, *, shape: Shape, axes: Axes) -> ndarray:
        return np.broadcast_to(np.expand_dims(x, other_axes(len(shape), axes)), self.known(shape))

    def reshape(self, node: Node, x: ndarray, *, shape: Shape) -> ndarray:
        return x.reshape(self.known(shape))

    def transpose(self, node: Node, x: ndarray, *, axes: Axes) -> ndarray:
        return x.transpose(axes)

    def _window(self, start: Shape, shape: Sequence[Extent], step: Axes) -> tuple[builtins.slice, ...]:
        spans = zip(self.known(start), self.known(shape), step, strict=True)
        return tuple(builtins.slice(first, first + count * by, by) for first, count, by in spans)

    def slice(self, node: Node, x: ndarray, *, start: Shape, shape: Shape, step: Axes) -> ndarray:
        return x[self._window(start, shape, step)]

    def pad(
        self, node: Node, x: ndarray, value: ndarray, *, start: Shape, shape: Shape, step: Axes
    ) -> ndarray:
        padded = np.full(self.known(shape), value)
        padded[self._window(start, x.shape, step)] = x
        return padded

    def reverse(self, node: Node, x: ndarray, *, axes: Axes) -> ndarray:
        return np.flip(x, axes)

    def concatenate(self, node: Node, *parts: ndarray, axis: int) -> ndarray:
        return np.concatenate(parts, axis)

    # Indexing

    def gather(self, node: Node, x: ndarray, *indices: ndarray, axes: Axes) -> ndarray:
        if x.size == 0:
            return np.zeros(self.known(node.shape), x.dtype)
        x = np.moveaxis(x, axes, range(len(axes)))
        return x[tuple(np.clip(i.astype(np.int64), 0, n - 1) for i, n in zip(indices, x.shape, strict=False))]

    def scatter(
        self, node: Node, x: ndarray, updates: ndarray, *indices: ndarray, axes: Axes, **how: Any
    ) -> ndarray:
        result = _precise(x).copy() if how["combine"] else x.copy()
        target = np.moveaxis(result, axes, range(len(axes)))
        wide = [index.astype(np.int64) for index in indices]
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(wide, target.shape, strict=False)], axis=0)
        where = tuple(index[inside] for index in wide)
        if how["combine"]:
            _ufunc(how["combine"]).at(target, where, _precise(updates[inside]))
        else:
            target[where] = updates[inside]
        return result

    # Along axes

    def reduce(self, node: Node, x: ndarray, *, combine: str, axes: Axes) -> ndarray:
        rows = _grouped(_precise(x), other_axes(x.ndim, axes), axes)  # NumPy sums dense rows pairwise.
        totals = _ufunc(combine).reduce(rows, 1, rows.dtype, initial=elementwise.identity(combine, x.dtype))
        return totals.reshape(self.known(node.shape))

    def cumulative(self, node: Node, x: ndarray, *, combine: str, axis: int) -> ndarray:
        x = _precise(x)
        return _ufunc(combine).accumulate(x, axis, x.dtype)

    def argsort(self, node: Node, x: ndarray, *, axis: int, descending: bool) -> ndarray:
        if not descending:
            return np.argsort(_precise(x), axis, stable=True)
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(_precise(x), axis), axis, stable=True), axis)

    def dot_general(
        self, node: Node, a: ndarray, b: ndarray, *, batch: Pair, contract: Pair, **_: Any
    ) -> ndarray:
        left = _grouped(_precise(a), batch[0], other_axes(a.ndim, batch[0] + contract[0]), contract[0])
        right = _grouped(_precise(b), batch[1], contract[1], other_axes(b.ndim, batch[1] + contract[1]))
        return (left @ right).reshape(self.known(node.shape))

    # Several results

    def composite(self, node: Node, *operands: ndarray, definition: Program, **_: Any) -> list[ndarray]:
        return self.run(definition, operands)

    def custom_call(
        self,
        node: Node,
        *operands: ndarray,
        instance: Any,
        shapes: Sequence[Shape],
        lengths: Shape,
        batches: Any,
    ) -> list[ndarray]:
        return instance.evaluate(operands, list(map(self.known, shapes)), self.known(lengths), batches)

    def scan(
        self,
        node: Node,
        *operands: ndarray,
        body: Program,
        length: Extent,
        carries: int,
        mapped: int,
        reverse: bool,
    ) -> list[ndarray]:
        (steps,) = self.known([length])
        carry, xs, whole = (
            operands[:carries],
            operands[carries : carries + mapped],
            operands[carries + mapped :],
        )
        stacks = [np.empty((steps, *self.known(y.shape)), y.dtype) for y in body.results[carries:]]
        for step in reversed(range(steps)) if reverse else range(steps):
            results = self.run(body, [*carry, *(x[step, ...] for x in xs), *whole])
            carry = tuple(results[:carries])
            for stack, y in zip(stacks, results[carries:], strict=True):
                stack[step] = y
        return [*carry, *stacks]

    def while_loop(self, node: Node, *operands: ndarray, test: Program, body: Program) -> list[ndarray]:
        state = list(operands)
        while self.run(test, state)[0]:
            state[: len(body.results)] = self.run(body, state)
        return state[: len(body.results)]

    def cond(
        self, node: Node, predicate: ndarray, *operands: ndarray, if_true: Program, if_false: Program
    ) -> list[ndarray]:
        return self.run(if_true if predicate else if_false, operands)

    def collective(self, node: Node, x: ndarray, **params: Any) -> list[ndarray]:
        world.exchange(x := np.array(x, order="C"), **params)
        return [x]

    def print(self, node: Node, *operands: ndarray, text: str) -> list[ndarray]:
        builtins.print(text.format(*operands))
        return []
