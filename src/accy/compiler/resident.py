"""Runs a whole loop inside one kernel, with its carry in registers.

That is possible when the long axes of the carry are a *batch*: when each place on them depends on that place
alone. A lane or thread then takes one place, and everything along the short axes is written out as scalars.
No analysis proves it. The kernel is simply built, and gives up when it needs an element from another place.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents, location
from accy.base.elementwise import identity
from accy.base.extents import Extent, Shape, ceil_div, estimate
from accy.compiler import indexing
from accy.compiler.elements import Elements, within
from accy.compiler.indexing import Index
from accy.compiler.simplify import simplify
from accy.compiler.stages import contractible
from accy.kernel import Scalar, control
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.kernel.values import emit
from accy.library.family import Instance, Sink
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record, subprograms
from accy.transforms.control import is_lanewise, scan_groups

# Axes up to each of these lengths in turn are tried as short ones.
_SHORT = (8, 32, 64)

# The most scalar operations in a step. Without a batch they run one at a time, and kernels soon do better.
_MOST_WORK, _MOST_SERIAL_WORK = 6000, 600
_MOST_CARRIED = 160

# So many elements are chosen among rather than indexed, and an inner loop of so many steps is written out.
_FEW = 4

_UNSUPPORTED = frozenset({"composite", "custom_call", "print"})


class _Coupled(Exception):
    """One place of the batch needs another."""


@dataclass(frozen=True)
class _Batch:
    short: int
    shape: Shape

    def long_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, n in enumerate(shape) if not isinstance(n, int) or n > self.short]

    def holds(self, shape: Shape) -> bool:
        """Whether an array has just the batch's long axes, or none."""
        return tuple(shape[axis] for axis in self.long_axes(shape)) in (self.shape, ())

    def short_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(n for n in shape if isinstance(n, int) and n <= self.short)

    def indices(self, shape: Shape, place: Index) -> Iterator[Index]:
        """The index of every element that belongs to one place."""
        if not self.holds(shape):
            raise _Coupled
        axes = self.long_axes(shape)
        for short in itertools.product(*map(range, self.short_shape(shape))):
            yield indexing.merged(axes, place[: len(axes)], short)

    def work(self, program: Program) -> float:
        def of(node: Node) -> float:
            if node.op in _UNSUPPORTED or (node.op == "dot_general" and self.long_axes(_terms_of(node))):
                return math.inf
            if isinstance(node.types, tuple):
                return _copies(node) * sum(map(self.work, subprograms(node)))
            if node.op in p.VIEWS or node.op == "projection":
                return 0
            return math.prod(self.short_shape(node.shape + _terms_of(node)))

        return sum(map(of, program.nodes)) + sum(
            math.prod(self.short_shape(y.shape)) for y in program.results
        )


def _copies(inner: Node) -> int:
    """How often the body of an inner loop or branch is written out."""
    return (
        inner.params["length"] if inner.op == "scan" and inner.params["length"] in range(2, _FEW + 1) else 1
    )


def _terms_of(node: Node) -> Shape:
    """The lengths that are run through to get one element."""
    match node.op:
        case "reduce":
            return p.lengths(node.operands[0], node.params["axes"])
        case "dot_general":
            return p.lengths(node.operands[0], node.params["contract"][0])
        case "cumulative" | "argsort":
            return (node.shape[node.params["axis"]],) * (1 + (node.op == "argsort"))
        case "scatter":
            return node.operands[2].shape
    return ()


def resident(node: Node, target: Target, returned: Container[int] = ()) -> list[Node] | None:
    """The results of a scan or while_loop from one kernel, if that can be done.

    Those at the positions `returned` leave the Program, and so are stored in their own order of axes.
    """
    assert isinstance(node.types, tuple)
    carried = node.types[: node.params.get("carries", len(node.types))]
    for short in _SHORT:
        probe = _Batch(short, ())
        longest = max(
            (tuple(x.shape[a] for a in probe.long_axes(x.shape)) for x in carried), key=len, default=()
        )
        batch = _Batch(short, longest)
        work, held = (
            sum(map(batch.work, subprograms(node))),
            sum(math.prod(batch.short_shape(x.shape)) for x in carried),
        )
        if work <= (_MOST_WORK if batch.shape else _MOST_SERIAL_WORK) and held <= _MOST_CARRIED:
            loop = _Loop(node, batch, _width(batch, held, target), tuple(_checks(node)), returned)
            if loop.is_possible(target):
                return loop.results()
    return None


def comes_to_rest(scan: Node) -> bool:
    """Whether its steps change nothing once its first carry is false, as in a bounded while_loop."""
    body, carries = scan.params["body"], scan.params["carries"]
    if scan.params["mapped"] or not 0 < carries == len(body.results) or body.results[0].dtype != dtypes.bool_:
        return False
    idle = simplify(with_flag(body, False))
    return build.scalar_value(idle.results[0]) == 0 and idle.results[1:] == idle.parameters[1:carries]


def with_flag(body: Program, value: bool) -> Program:
    """The body for a first carry that is known."""
    return record(
        lambda flag, *rest: inline(body, [build.full_like(flag, value), *rest]), body.parameter_types
    )


def _width(batch: _Batch, held: int, target: Target) -> int:
    """Places for each block. A step is a chain of dependent operations, so a core runs several vectors."""
    places = estimate(extents.size(batch.shape))
    if target.gpu:
        return min(max(32, power_of_two(places // (2 * target.cores))), 128) if batch.shape else 1
    vectors = min(
        4,
        max(1, target.vector_registers // (2 * max(held, 1))),
        max(1, places // (target.lanes(4) * target.cores)),
    )
    return min(
        target.lanes(4) * (1 << vectors.bit_length() - 1),
        power_of_two(extents.bounds(extents.size(batch.shape))[1]),
    )


def _checks(node: Node) -> Iterator[Node]:
    for inner in (inner for program in subprograms(node) for inner in program.nodes):
        yield from [inner] if inner.op == "check" else _checks(inner)


@dataclass(frozen=True)
class _Loop:
    node: Node
    batch: _Batch
    width: int
    checks: tuple[Node, ...]
    returned: Container[int]

    def __repr__(self) -> str:
        return f"({self.node.op} over {self.batch.shape}, {self.width} at a time)"

    @functools.cached_property
    def orders(self) -> list[tuple[int, ...]]:
        """The order in which each result's axes are stored. A stack has the batch last, for whole vectors."""
        assert isinstance(self.node.types, tuple)
        carries = self.node.params.get("carries", len(self.node.types))
        orders = [tuple(range(len(x.shape))) for x in self.node.types]
        for position, y in enumerate(self.node.params["body"].results[carries:], carries):
            long = [axis + 1 for axis in self.batch.long_axes(y.shape) if position not in self.returned]
            orders[position] = (*p.other_axes(y.ndim + 1, long), *long)
        return orders

    @property
    def types(self) -> tuple[Type, ...]:
        """The results, and then for each check whether it failed at each place."""
        assert isinstance(self.node.types, tuple)
        stored = (
            Type(x.dtype, tuple(x.shape[a] for a in order))
            for x, order in zip(self.node.types, self.orders, strict=True)
        )
        return *stored, *[Type(dtypes.bool_, self.batch.shape)] * len(self.checks)

    def is_possible(self, target: Target) -> bool:
        try:
            with k.Builder("trial", target):
                sinks = [k.parameter(x.dtype, x.shape, writable=True) for x in self.types]
                _kernel(self, *sinks, *(k.parameter(x.dtype, x.shape) for x in self.node.operands))
        except _Coupled:
            return False
        return True

    def results(self) -> list[Node]:
        node, steps = self.node, estimate(self.node.params.get("length", 64))
        once = node.params.get("carries", len(self.orders)) + node.params.get("mapped", 0)
        places = estimate(extents.size(self.batch.shape))
        reads = tuple(
            (1 if position < once else steps)
            * (1 if self.batch.long_axes(x.shape[-len(self.batch.shape) :]) else places)
            for position, x in enumerate(node.operands)
        )
        stored = build.results(
            p.custom_call(*node.operands, instance=Instance("loop", _kernel, self, self.types, reads))
        )
        results = [
            build.transpose(x, [order.index(a) for a in range(x.ndim)])
            for x, order in zip(stored, self.orders, strict=False)
        ]
        for check, failed in zip(self.checks, stored[len(results) :], strict=True):
            holds = ~build.reduce(failed, "maximum", range(failed.ndim))
            with location.inheriting(check.location):
                results = [p.check(x, build.broadcast(holds, x.shape), **check.params) for x in results]
        return results


def _kernel(loop: _Loop, *hooks: Any) -> None:
    batch, count = loop.batch, extents.size(loop.batch.shape)
    sinks, sources = hooks[: len(loop.types)], hooks[len(loop.types) :]
    first = k.blocks(ceil_div(count, loop.width)) * loop.width
    if k.target().gpu:
        positions: Any = k.below(first + k.threads(loop.width), count)
    else:
        positions = (
            first + lane for lane in k.lanes(loop.width, k.minimum(loop.width, k.lift(count) - first))
        )
    for position in positions:
        (position,) = within([position], (count,))
        place = _Place(batch, indexing.unflatten(position, batch.shape), loop.checks)
        outputs = [
            _Output(sink, order, k.lift(position) == 0, batch)
            for sink, order in zip(sinks, loop.orders, strict=False)
        ]
        carry = place.run(loop.node, sources, outputs)
        for held, output in zip(carry, outputs, strict=False):
            for index in batch.indices(held.type.shape, place.index):
                output.put(index, held[index], held.type.shape)
        for flag, sink in zip(place.flags.values(), sinks[len(outputs) :], strict=True):
            sink[place.index] = flag[()]


@dataclass(frozen=True)
class _Output:
    sink: Sink
    order: tuple[int, ...]
    is_first: Scalar
    batch: _Batch

    def put(self, index: Index, value: Scalar, shape: Shape) -> None:
        """A value of a `shape` without the batch is the same at every place, and the first stores it."""
        for _ in k.when(bool(self.batch.long_axes(shape)) or self.is_first):
            self.sink[tuple(index[axis] for axis in self.order)] = value


class _Held:
    """The elements of an array that belong to one place, in registers."""

    def __init__(self, type_: Type, place: _Place) -> None:
        self.type, self.place, self.axes = type_, place, place.batch.long_axes(type_.shape)
        if not place.batch.holds(type_.shape):
            raise _Coupled
        self.registers = k.local(place.batch.short_shape(type_.shape), type_.dtype)

    def _own(self, index: Index) -> Index:
        if self.axes and tuple(index[axis] for axis in self.axes) != self.place.index:
            raise _Coupled
        return tuple(i for axis, i in enumerate(index) if axis not in self.axes)

    def __getitem__(self, index: Index) -> Scalar:
        return self.registers[self._own(index)]

    def put(self, index: Index, value: Scalar, shape: Shape = ()) -> None:
        self.registers[self._own(index)] = value


@dataclass(frozen=True)
class _Lookup:
    """An array whose elements a function gives."""

    element: Any

    def __getitem__(self, index: Index) -> Scalar:
        return self.element(index)


class _Place:
    """Runs Programs for one place of the batch."""

    def __init__(self, batch: _Batch, index: Index, checks: Sequence[Node]) -> None:
        self.batch, self.index = batch, index
        self.flags = {check: k.local((), dtypes.bool_) for check in checks}
        for flag in self.flags.values():
            flag[()] = False

    def evaluate(self, program: Program, arguments: Sequence[Any]) -> list[dict[Index, Scalar]]:
        """Goes through the nodes in order, so that asking for an element never has to recurse far."""
        elements = _Unrolled(self, program, dict(zip(program.parameters, arguments, strict=True)))
        several: dict[Node, Sequence[Any]] = {}
        for node in program.nodes:
            if isinstance(node.types, tuple):
                several[node] = self.run(
                    node, [_Lookup(functools.partial(elements.get, x)) for x in node.operands]
                )
            elif node.op == "projection":
                elements.arrays[node] = several[node.operands[0]][node.params["index"]]
            elif node.op not in p.VIEWS and node.operands and self.batch.holds(node.shape):
                for index in self.batch.indices(node.shape, self.index):
                    elements.get(node, index)
        return [
            {i: elements.get(y, i) for i in self.batch.indices(y.shape, self.index)} for y in program.results
        ]

    def assign(self, arrays: Sequence[_Held], values: Sequence[Mapping[Index, Scalar]]) -> None:
        for array, elements in zip(arrays, values, strict=False):
            for index, value in elements.items():
                array.put(index, value)

    def run(self, node: Node, operands: Sequence[Any], outputs: Sequence[_Output] = ()) -> list[_Held]:
        """The results of a loop or branch. If there are `outputs`, a scan's stacks go there instead."""
        assert isinstance(node.types, tuple)
        params, carries = node.params, node.params.get("carries", len(node.types))
        results = [_Held(x, self) for x in node.types[: carries if outputs else None]]
        if node.op == "cond":
            arms = (
                lambda arm=params[key]: self.assign(results, self.evaluate(arm, operands[1:]))
                for key in ("if_true", "if_false")
            )
            k.branch(operands[0][()], *arms)
            return results
        carry = results[:carries]
        self.assign(
            carry,
            [
                {i: x[i] for i in self.batch.indices(held.type.shape, self.index)}
                for x, held in zip(operands, carry, strict=False)
            ],
        )
        if node.op == "scan":
            self.scan(node, carry, operands, (outputs or results)[carries:], nested=not outputs)
        else:
            arguments = [*carry, *operands[carries:]]
            control.repeat_while(
                lambda: self.goes_on(node, arguments),
                lambda: self.assign(carry, self.evaluate(params["body"], arguments)),
            )
        return results

    def scan(
        self, node: Node, carry: Sequence[_Held], operands: Sequence[Any], stacks: Sequence[Any], nested: bool
    ) -> None:
        body, length, (_, xs, whole) = node.params["body"], node.params["length"], scan_groups(node, operands)

        def advance(step: Scalar) -> None:
            at = length - 1 - k.index(step) if node.params["reverse"] else k.index(step)
            rows = [_Lookup(lambda index, x=x, at=at: x[at, *index]) for x in xs]
            values = self.evaluate(body, [*carry, *rows, *whole])
            self.assign(carry, values)
            for stack, y, elements in zip(
                stacks, body.results[len(carry) :], values[len(carry) :], strict=True
            ):
                for index, value in elements.items():
                    stack.put((at, *index), value, y.shape)

        if not comes_to_rest(node):
            for step in range(length) if nested and _copies(node) > 1 else k.serial(length):
                advance(step)
            return
        done = k.local((), dtypes.int64)
        done[()] = 0

        def count() -> None:
            advance(0)
            done[()] += 1

        control.repeat_while(lambda: self.any(carry[0]) & (done[()] < k.lift(length)), count)

    def any(self, flags: _Held) -> Scalar:
        return functools.reduce(
            k.maximum, (flags[i] for i in self.batch.indices(flags.type.shape, self.index))
        )

    def goes_on(self, node: Node, arguments: Sequence[Any]) -> Scalar:
        """Where finished lanes no longer change, each place may stop by itself."""
        if is_lanewise(node):
            holds = self.any(arguments[0])
        else:
            holds = self.evaluate(node.params["test"], arguments)[0][()]
        stops = [flag[()] for flag in self.flags.values()]
        if "interrupted" in k.target().features:
            stops.append(emit("interrupted", dtypes.bool_))
        return functools.reduce(lambda holds, stop: holds & ~stop, stops, holds)


class _Unrolled(Elements):
    """The elements of one step, with the ops that usually have kernels of their own written out."""

    def __init__(self, place: _Place, program: Program, arrays: dict[Node, Any]) -> None:
        super().__init__(arrays, place.flags, contractible(program))
        self.place, self.arrays = place, arrays

    def terms(self, lengths: Shape) -> list[Index]:
        if self.place.batch.long_axes(lengths):
            raise _Coupled
        return list(self.place.batch.indices(lengths, ()))

    def constant(self, node: Node, index: Index) -> Scalar:
        if not all(isinstance(i, int) for i in index):
            raise _Coupled
        return (
            k.convert(node.params["value"][index].item(), node.dtype)
            if index
            else super().constant(node, index)
        )

    def looked_up(self, x: Node, index: Index, axes: Sequence[int]) -> Scalar:
        """Chooses among a few elements, as registers have no addresses."""
        for axis in axes:
            if not isinstance(index[axis], int) and x.shape[axis] in range(1, _FEW + 1):
                chosen, *rest = (
                    k.convert(self.looked_up(x, build.replaced(index, axis, i), axes), x.dtype)
                    for i in range(estimate(x.shape[axis]))
                )
                for i, value in enumerate(rest, 1):
                    chosen = k.where(k.lift(index[axis]) == i, value, chosen)
                return chosen
        return self.get(x, index)

    def reduce(self, node: Node, index: Index, x: Node) -> Scalar:
        self.terms(p.lengths(x, node.params["axes"]))
        return super().reduce(node, index, x)

    def cumulative(self, node: Node, index: Index, x: Node) -> Scalar:
        axis, combine = node.params["axis"], node.params["combine"]
        total = k.convert(identity(combine, x.dtype), dtypes.widened(x.dtype))
        for (i,) in self.terms(x.shape[axis : axis + 1]):
            more = self.accumulate(total, combine, x, build.replaced(index, axis, i))
            total = k.where(k.lift(index[axis]) >= i, more, total)
        return k.convert(total, node.dtype)

    def argsort(self, node: Node, index: Index, x: Node) -> Scalar:
        """The position of the element that has as many before it as `index` says."""
        axis = node.params["axis"]
        row = [
            k.convert(self.get(x, build.replaced(index, axis, i)), x.dtype)
            for (i,) in self.terms(x.shape[axis : axis + 1])
        ]

        def precedes(i: int, j: int) -> Scalar:
            a, b = (row[j], row[i]) if node.params["descending"] else (row[i], row[j])
            return ~((b < a) | (a != a) & (b == b)) if i < j else (a < b) | (b != b) & (a == a)

        ranks = [
            sum(k.convert(precedes(i, j), dtypes.int64) for i in range(len(row)) if i != j)
            for j in range(len(row))
        ]
        return sum(
            k.where(k.convert(rank, dtypes.int64) == k.lift(index[axis]), j, 0)
            for j, rank in enumerate(ranks)
        )

    def dot_general(self, node: Node, index: Index, a: Node, b: Node) -> Scalar:
        batch, contract, dtype = node.params["batch"], node.params["contract"], dtypes.widened(a.dtype)
        shared, middle = len(batch[0]), a.ndim - len(contract[0])
        total = None
        for term in self.terms(p.lengths(a, contract[0])):
            left, right = (
                k.convert(
                    self.get(x, indexing.merged(batch[side] + contract[side], index[:shared] + term, free)),
                    dtype,
                )
                for side, (x, free) in enumerate(((a, index[shared:middle]), (b, index[middle:])))
            )
            total = left * right if total is None else k.fma(left, right, total)
        return k.convert(total, node.dtype)

    def scatter(self, node: Node, index: Index, x: Node, updates: Node, *indices: Node) -> Scalar:
        """Every update of this place is tried in turn. Those of other places must be unable to land here."""
        axes, combine, place = node.params["axes"], node.params["combine"], self.place
        here, window = (
            [index[axis] for axis in axes],
            tuple(index[axis] for axis in p.other_axes(x.ndim, axes)),
        )
        value = k.convert(self.get(x, index), x.dtype)
        for at in place.batch.indices(indices[0].shape, place.index):
            wanted: list[Extent] = [k.index(self.get(i, at)) for i in indices]
            pinned = {i for i, target in zip(here, wanted, strict=True) if i == target}
            if not all(at[axis] in pinned for axis in place.batch.long_axes(indices[0].shape)):
                raise _Coupled
            lands = functools.reduce(
                k.minimum, (k.lift(i) == k.lift(target) for i, target in zip(here, wanted, strict=True))
            )
            update = self.get(updates, at + window)
            value = k.where(lands, k.apply(combine, value, update) if combine else update, value)
        return value
