"""Runs Programs, with their inner loops and branches, for one place of the batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Shape
from accy.compiler.indexing import Index
from accy.compiler.resident.batch import Batch, Coupled, copies
from accy.compiler.resident.resting import comes_to_rest
from accy.compiler.resident.unrolled import Unrolled
from accy.compiler.stages import contractible
from accy.kernel import Scalar, control
from accy.kernel.builder import current
from accy.kernel.values import emit
from accy.library.family import Sink
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program
from accy.transforms.control import is_lanewise, scan_groups


@dataclass(frozen=True)
class Output:
    sink: Sink
    order: tuple[int, ...]
    is_first: Scalar
    batch: Batch

    def put(self, index: Index, value: Scalar, shape: Shape) -> None:
        """A value of a `shape` without the batch is the same at every place, and the first stores it."""
        for _ in k.when(bool(self.batch.long_axes(shape)) or self.is_first):
            self.sink[tuple(index[axis] for axis in self.order)] = value


class Held:
    """The elements of an array that belong to one place, in registers."""

    def __init__(self, type_: Type, place: Place) -> None:
        self.type, self.place, self.axes = type_, place, place.batch.long_axes(type_.shape)
        if not place.batch.holds(type_.shape):
            raise Coupled
        self.registers = k.local(place.batch.short_shape(type_.shape), type_.dtype)

    def own(self, index: Index) -> Index:
        if self.axes and tuple(index[axis] for axis in self.axes) != self.place.index:
            raise Coupled
        return self.place.batch.short_part(self.type.shape, index)

    def __getitem__(self, index: Index) -> Scalar:
        return self.registers[self.own(index)]

    def put(self, index: Index, value: Scalar, shape: Shape = ()) -> None:
        self.registers[self.own(index)] = value


@dataclass(frozen=True)
class Lookup:
    """An array whose elements a function gives."""

    element: Any

    def __getitem__(self, index: Index) -> Scalar:
        return self.element(index)


class Place:
    """The place at `index`. Its `flags` say which checks have failed there."""

    def __init__(self, batch: Batch, index: Index, checks: Sequence[Node]) -> None:
        self.batch, self.index = batch, index
        self.flags = {check: k.local((), dtypes.bool_) for check in checks}
        for flag in self.flags.values():
            flag[()] = False

    def evaluate(self, program: Program, arguments: Sequence[Any]) -> list[dict[Index, Scalar]]:
        """Goes through the nodes in order, so that asking for an element never has to recurse far."""
        arrays = dict(zip(program.parameters, arguments, strict=True))
        elements = Unrolled(self.batch, self.index, arrays, self.flags, contractible(program))
        several: dict[Node, Sequence[Any]] = {}

        def lookup(node: Node) -> Lookup:
            return Lookup(functools.partial(elements.get, node))

        for node in program.nodes:
            if isinstance(node.types, tuple):
                several[node] = self.run(node, list(map(lookup, node.operands)))
            elif node.op == "projection":
                arrays[node] = several[node.operands[0]][node.params["index"]]
            elif node.op not in p.VIEWS and node.operands and self.batch.holds(node.shape):
                for index in self.batch.indices(node.shape, self.index):
                    elements.get(node, index)
        return [self.own_elements(lookup(y), y.shape) for y in program.results]

    def own(self, array: Any) -> Lookup:
        """An array with one element for each place, of which this one's is read here and now."""
        element = array[self.index]
        return Lookup(lambda index: element if index == self.index else array[index])

    def own_elements(self, array: Any, shape: Shape) -> dict[Index, Scalar]:
        return {index: array[index] for index in self.batch.indices(shape, self.index)}

    def assign(self, arrays: Sequence[Held], values: Sequence[Mapping[Index, Scalar]]) -> None:
        for array, elements in zip(arrays, values, strict=False):
            for index, value in elements.items():
                array.put(index, value)

    def run(self, node: Node, operands: Sequence[Any], outputs: Sequence[Output] = ()) -> list[Held]:
        """The results of a loop or branch. If there are `outputs`, a scan's stacks go there instead."""
        assert isinstance(node.types, tuple)
        params, carries = node.params, node.params.get("carries", len(node.types))
        results = [Held(x, self) for x in node.types[: carries if outputs else None]]
        if node.op == "cond":
            arms = (
                lambda arm=params[key]: self.assign(results, self.evaluate(arm, operands[1:]))
                for key in ("if_true", "if_false")
            )
            k.branch(operands[0][()], *arms)
            return results
        carry = results[:carries]
        initial = [self.own_elements(x, held.type.shape) for x, held in zip(operands, carry, strict=False)]
        self.assign(carry, initial)
        if node.op == "scan":
            self.scan(node, carry, operands, (outputs or results)[carries:], nested=not outputs)
        else:
            arguments = [*carry, *operands[carries:]]
            inside = [self.while_set(carry[0]), *arguments[1:]] if is_lanewise(node) else arguments
            self.preload(params["body"], inside)
            control.repeat_while(
                lambda: self.goes_on(node, arguments),
                lambda: self.assign(carry, self.evaluate(params["body"], inside)),
            )
        return results

    def scan(
        self, node: Node, carry: Sequence[Held], operands: Sequence[Any], stacks: Sequence[Any], nested: bool
    ) -> None:
        body, length, (_, xs, whole) = node.params["body"], node.params["length"], scan_groups(node, operands)

        rests = comes_to_rest(node)
        state = [self.while_set(carry[0]), *carry[1:]] if rests else carry

        def advance(step: Scalar) -> None:
            at = length - 1 - k.index(step) if node.params["reverse"] else k.index(step)
            rows = [Lookup(lambda index, x=x, at=at: x[at, *index]) for x in xs]
            values = self.evaluate(body, [*state, *rows, *whole])
            self.assign(carry, values)
            outgoing = zip(body.results[len(carry) :], values[len(carry) :], strict=True)
            for stack, (y, elements) in zip(stacks, outgoing, strict=True):
                for index, value in elements.items():
                    stack.put((at, *index), value, y.shape)

        if not rests:
            for step in range(length) if nested and copies(node) > 1 else k.serial(length):
                advance(step)
            return
        self.preload(body, [*state, *whole])
        done = k.local((), dtypes.int64)
        done[()] = 0

        def count() -> None:
            advance(0)
            done[()] += 1

        control.repeat_while(lambda: self.any(carry[0]) & (done[()] < k.lift(length)), count)

    def preload(self, body: Program, arguments: Sequence[Any]) -> None:
        """Reads what every step would read at this place, since no load is hoisted once lanes drop out."""
        if k.target().gpu:
            return
        own, reads = set(extents.symbols(*self.index)), []

        def noted(array: Any, shape: Shape, index: Index) -> Scalar:
            is_inside = all(extents.at_most(i, n - 1) for i, n in zip(index, shape, strict=True))
            if is_inside and set() < set(extents.symbols(*index)) <= own:
                reads.append((array, index))
            return array[index]

        with current().collecting():  # A rehearsal, whose code is dropped.
            pairs = zip(arguments, body.parameters, strict=True)
            self.evaluate(body, [Lookup(functools.partial(noted, array, x.shape)) for array, x in pairs])
        for array, index in reads:
            array[index]

    def any(self, flags: Held) -> Scalar:
        elements = (flags[i] for i in self.batch.indices(flags.type.shape, self.index))
        return functools.reduce(k.maximum, list(elements) or [k.convert(False, dtypes.bool_)])

    def while_set(self, flags: Held) -> Any:
        """The flags inside a loop that runs while any is set: a single one is known, which saves selects."""

        def known(index: Index) -> Scalar:
            flags.own(index)
            return k.convert(True, dtypes.bool_)

        return Lookup(known) if self.batch.held(flags.type.shape) == 1 else flags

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
