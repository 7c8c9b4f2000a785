"""The kernel for a Program with no loop, with a place of the batch in each of a CPU's lanes.

An array whose places lie one after another passes through a tile, where it is transposed in registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Shape
from accy.compiler import indexing
from accy.compiler.indexing import Index
from accy.compiler.resident.batch import Batch
from accy.compiler.resident.place import Lookup, Place
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.library import pieces, staging
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program


def in_one_kernel(program: Program, batch: Batch, operands: Sequence[Node], target: Target) -> list[Node]:
    """The results of `program`. Its arrays have either the batch's long axes or none."""

    def flat(x: Node) -> Node:
        layout = _Layout(batch, x.shape)
        return build.reshape(build.transpose(x, layout.order), layout.flat) if layout.long else x

    layouts = [_Layout(batch, y.shape) for y in program.results]
    types = [Type(y.dtype, layout.flat) for y, layout in zip(program.results, layouts, strict=True)]
    work = _Work(program, batch, target.lanes(4))
    places = extents.estimate(extents.size(batch.shape))
    reads = tuple(1 if batch.long_axes(x.shape) else places for x in operands)
    stored = pieces.call(_places, work, types, *map(flat, operands), reads=reads)
    return [layout.restored(x) for x, layout in zip(stored, layouts, strict=True)]


@dataclass(frozen=True)
class _Layout:
    """An array as a matrix, with either a row or a column for each place: whichever moves it less."""

    batch: Batch
    shape: Shape

    @functools.cached_property
    def long(self) -> list[int]:
        return self.batch.long_axes(self.shape)

    @property
    def held(self) -> int:
        return self.batch.held(self.shape)

    @property
    def by_rows(self) -> bool:
        return bool(self.long) and self.batch.held(self.shape[self.long[-1] + 1 :]) > 1

    @property
    def order(self) -> tuple[int, ...]:
        short = p.other_axes(len(self.shape), self.long)
        return (*self.long, *short) if self.by_rows else (*short, *self.long)

    @property
    def flat(self) -> Shape:
        return (extents.size(self.batch.shape), self.held)[:: 1 if self.by_rows else -1]

    def element(self, index: Index) -> Any:
        """Its number among those of its place."""
        return indexing.flatten(self.batch.short_part(self.shape, index), self.batch.short_shape(self.shape))

    def restored(self, x: Node) -> Node:
        x = build.reshape(x, [self.shape[axis] for axis in self.order])
        return build.transpose(x, [self.order.index(axis) for axis in range(x.ndim)])


@dataclass(frozen=True)
class _Work:
    program: Program
    batch: Batch
    width: int

    def __repr__(self) -> str:
        return f"(over {self.batch.shape}, {self.width} at a time)"


def _places(work: _Work, *hooks: Any) -> None:
    program, batch, width = work.program, work.batch, work.width
    values, total = [*program.results, *program.parameters], extents.size(batch.shape)
    arrays = [
        _Array(hook, _Layout(batch, x.shape), x.dtype, width) for x, hook in zip(values, hooks, strict=True)
    ]
    outputs, inputs = arrays[: len(program.results)], arrays[len(program.results) :]
    for (group,) in pieces.cpu_rows(
        extents.ceil_div(total, width), width * sum(x.layout.held for x in arrays)
    ):
        first, count = k.piece(group, width, total)
        for array in inputs:
            array.load(first, count)
        for lane in k.lanes(width, count):
            position = k.assume(first + lane, 0, total - 1)
            place = Place(batch, indexing.unflatten(k.index(position), batch.shape), ())
            results = place.evaluate(
                program, [Lookup(functools.partial(x.get, position, lane)) for x in inputs]
            )
            for array, elements in zip(outputs, results, strict=True):
                for index, value in elements.items():
                    array.put(position, lane, index, value)
        for array in outputs:
            array.store(first, count)


class _Array:
    """An operand or a result, as the lanes see it. If it has a row for each place, they see its tile."""

    def __init__(self, hook: Any, layout: _Layout, dtype: DType, width: int) -> None:
        self.hook, self.layout, self.dtype, self.width = hook, layout, dtype, width
        word = dtype if dtype.itemsize >= 4 else dtypes.uint32
        self.tile = k.shared(staging.tile_shape(width, layout.held, word, k.target()), word)

    def as_word(self, value: Scalar) -> Scalar:
        """A tile holds narrow elements in 32 bits each, so that a row of it is one vector."""
        value = k.convert(value, self.dtype)
        return k.convert(
            value.bitcast(dtypes.uint16) if self.dtype in dtypes.HALVES else value, self.tile.dtype
        )

    def from_word(self, word: Scalar) -> Scalar:
        is_half = self.dtype in dtypes.HALVES
        return k.convert(word, dtypes.uint16).bitcast(self.dtype) if is_half else k.convert(word, self.dtype)

    def get(self, position: Scalar, lane: Scalar, index: Index) -> Scalar:
        if not self.layout.long:
            return self.hook[index]
        j = self.layout.element(index)
        return self.from_word(self.tile[j, lane]) if self.layout.by_rows else self.hook[j, position]

    def put(self, position: Scalar, lane: Scalar, index: Index, value: Scalar) -> None:
        if self.layout.by_rows:
            self.tile[self.layout.element(index), lane] = self.as_word(value)
        else:
            self.hook[self.layout.element(index), position] = value

    def load(self, first: Scalar, count: Scalar) -> None:
        held, width = self.layout.held, self.width

        def element(i: Scalar, j: Scalar) -> Scalar:
            return self.as_word(self.hook[first + i, j])

        def in_order(start: int, lane: Scalar) -> Scalar:
            return element(*divmod(start + lane, held))

        def permuted() -> None:
            vectors = [
                k.vector_of(functools.partial(in_order, n * width), self.tile.dtype, width)
                for n in range(held)
            ]
            for j in range(held):
                self.tile[j, 0] = _picked(vectors, range(j, held * width, held))

        self.either(count, permuted, lambda: staging.load(self.tile, element, count, held))

    def store(self, first: Scalar, count: Scalar) -> None:
        held, width = self.layout.held, self.width

        def give(i: Scalar, j: Scalar, value: Scalar) -> None:
            self.hook[first + i, j] = self.from_word(value)

        def permuted() -> None:
            vectors, run = (
                [self.tile.vector((j, 0), width) for j in range(held)],
                k.local(width, self.tile.dtype),
            )
            for start in range(0, held * width, width):
                run[0] = _picked(
                    vectors, [at % held * width + at // held for at in range(start, start + width)]
                )
                for lane in k.lanes(width):
                    give((start + lane) // held, (start + lane) % held, run[lane])

        self.either(count, permuted, lambda: staging.store(self.tile, give, count, held))

    def either(self, count: Scalar, permuted: Callable[[], None], in_squares: Callable[[], None]) -> None:
        """A whole group of short rows is a few vectors, which are quicker to permute than squares are."""
        if self.layout.by_rows:
            k.branch(
                self.layout.held <= indexing.SHORT_RUN and k.lift(count) == self.width, permuted, in_squares
            )


def _picked(vectors: Sequence[k.Value], places: Sequence[int]) -> k.Value:
    """The lanes at these places of the vectors, laid end to end."""
    result, width = vectors[0], vectors[0].lanes
    pattern = [at % width for at in places]
    for number, vector in enumerate(vectors[1:], 1):
        taken = (
            width + at % width if at // width == number else own
            for at, own in zip(places, pattern, strict=True)
        )
        result, pattern = k.permute(result, vector, list(taken)), list(range(width))
    return result
