"""Builds the kernel code for one element of a node, from the elements of whatever is inlined into it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE, identity
from accy.base.extents import Shape
from accy.compiler import indexing
from accy.compiler.indexing import Index, Range
from accy.compiler.simplify import POINTWISE
from accy.compiler.stages import UNCHANGED
from accy.kernel import Scalar, builder, values
from accy.kernel.ir import Address
from accy.tensor import primitives as p
from accy.tensor.node import Node

# Index arithmetic with more terms than this is done on plain integers instead.
_MOST_TERMS = 8


class Elements:
    """An int64 stays an index for as long as it can, so that gathers by `iota` turn back into plain loads."""

    def __init__(
        self, buffers: Mapping[Node, k.Buffer], flags: Mapping[Node, k.Buffer], contracted: Container[Node]
    ) -> None:
        self.buffers, self.flags = buffers, flags
        self.contracted = contracted
        """The products that have one use, and may be contracted into it."""
        self.at_hand: dict[Node, Callable[[], Scalar]] = {}
        """The group's own values: any read of one is known to be for the element being worked on."""
        self._known: dict[tuple[Node, Index], tuple[Scalar, object]] = {}

    def get(self, node: Node, index: Index) -> Scalar:
        if node in self.at_hand:
            return self.at_hand[node]()
        code = builder.current()
        value, block = self._known.get((node, index), (None, None))
        if not code.is_open(block):
            value = self.buffers[node][index] if node in self.buffers else self.compute(node, index)
            self._known[node, index] = value, code.statements
        return value

    def address(self, node: Node, index: Index) -> Address | None:
        while node not in self.buffers:
            if node.op not in p.VIEWS and node.op not in UNCHANGED:
                return None
            if node.op in p.VIEWS:
                index = indexing.through_view(node, index)
            node = node.operands[0]
        return self.buffers[node].address(index)

    def streamed(self, node: Node, index: Index) -> list[Address]:
        """Where this element comes from, through views, pointwise ops and the indices of gathers."""
        found, pending = {}, [(node, index)]
        while pending:
            if (item := pending.pop()) in found:
                continue
            node, index = item
            found[item] = self.buffers[node].address(index) if node in self.buffers and index else None
            if node in self.buffers:
                continue
            if node.op in p.VIEWS and not _repeats_along_rows(node):
                pending.append((node.operands[0], indexing.through_view(node, index)))
            elif node.op in POINTWISE | {*UNCHANGED}:
                pending += [(x, index) for x in node.operands if x.shape == node.shape]
            elif node.op == "gather":
                pending += [(x, index) for x in node.operands[1:] if x.shape == node.shape]
        return list(dict.fromkeys(filter(None, found.values())))

    def compute(self, node: Node, index: Index) -> Scalar:
        if node.op in p.VIEWS:
            return self.get(node.operands[0], indexing.through_view(node, index))
        if node.op in ELEMENTWISE:
            return self.elementwise(node, index)
        return getattr(self, node.op)(node, index, *node.operands)

    def accumulate(self, total: Scalar, combine: str, term: Node, index: Index) -> Scalar:
        if combine == "add" and term in self.contracted:
            a, b = (self.get(x, index) for x in term.operands)
            return k.fma(a, b, total)
        return k.apply(combine, total, k.convert(self.get(term, index), dtypes.widened(term.dtype)))

    # Sources

    def constant(self, node: Node, index: Index) -> Scalar:
        value = node.params["value"].item()
        return value if node.dtype in (dtypes.int64, dtypes.bool_) else k.convert(value, node.dtype)

    def iota(self, node: Node, index: Index) -> Scalar:
        return k.lift(index[node.params["axis"]])

    def extent(self, node: Node, index: Index) -> Scalar:
        return k.lift(node.params["value"])

    # Pointwise

    def elementwise(self, node: Node, index: Index) -> Scalar:
        if node.op in ("add", "subtract") and (fused := self.multiply_add(node, index)) is not None:
            return fused
        operands = [self.get(x, index) for x in node.operands]
        builder.current().location = node.location
        if node.operands[0].dtype != dtypes.int64:
            return k.apply(node.op, *operands)
        if node.op in ("minimum", "maximum") and any(values.as_extent(x) is not None for x in operands):
            operands = [k.lift(k.index(x)) for x in operands]  # A clamped integer is likely to be an index.
        divisor = values.as_extent(operands[1]) if node.op in ("floor_divide", "remainder") else None
        if divisor is not None and not extents.at_most(1, divisor):
            return k.apply(node.op, *map(_opaque, operands))  # Extents take it that no divisor is 0.
        result = k.apply(node.op, *operands)
        if node.dtype == dtypes.bool_ and isinstance(result, k.Value) and all(map(_fits_32_bits, operands)):
            return k.apply(node.op, *(k.convert(x, dtypes.int32) for x in operands))  # In half the registers.
        e = values.as_extent(result)
        if e is None or (max(map(abs, extents.bounds(e))) < 2**62 and len(extents.terms(e)) <= _MOST_TERMS):
            return result
        return result if node.op in ("minimum", "maximum") else k.apply(node.op, *map(_opaque, operands))

    def multiply_add(self, node: Node, index: Index) -> Scalar | None:
        for side, product in enumerate(node.operands):
            if product in self.contracted:
                a, b, c = (self.get(x, index) for x in (*product.operands, node.operands[1 - side]))
                if node.op == "add":
                    return k.fma(a, b, c)
                return k.fma(-a, b, c) if side else k.fma(a, b, -c)
        return None

    def select(self, node: Node, index: Index, *operands: Node) -> Scalar:
        return k.where(*(self.get(x, index) for x in operands))

    def convert(self, node: Node, index: Index, x: Node) -> Scalar:
        return k.convert(k.convert(self.get(x, index), x.dtype), node.dtype)

    def bitcast(self, node: Node, index: Index, x: Node) -> Scalar:
        return k.convert(self.get(x, index), x.dtype).bitcast(node.dtype)

    def check(self, node: Node, index: Index, x: Node, holds: Node) -> Scalar:
        for _ in k.when(k.logical_not(self.get(holds, index))):
            self.flags[node][()] = 1
        return self.get(x, index)

    def after(self, node: Node, index: Index, x: Node, *_: Node) -> Scalar:
        return self.get(x, index)

    materialize = after

    # Several elements

    def pad(self, node: Node, index: Index, x: Node, value: Node) -> Scalar:
        inner, conditions = indexing.through_pad(node, index)
        filler = self.get(value, ())
        return k.branch(all_hold(conditions), lambda: self.get(x, within(inner, x.shape)), lambda: filler)

    def concatenate(self, node: Node, index: Index, *_: Node) -> Scalar:
        def search(parts: Sequence[tuple[Node, Index]]) -> Scalar:
            middle = len(parts) // 2
            part, inner = parts[middle]
            if not middle:
                return self.get(part, within(inner, part.shape))
            earlier = k.lift(indexing.along_memory(inner, part.shape, axis).value) < 0
            return k.branch(earlier, lambda: search(parts[:middle]), lambda: search(parts[middle:]))

        axis, parts = node.params["axis"], list(indexing.through_concatenate(node, index))
        if isinstance(index[axis], int) or not indexing.interleaves(node):
            return search(parts)
        # Neighbouring lanes need every part, and outside branches the parts can share their work.
        chosen, *rest = (self.get(part, within(inner, part.shape)) for part, inner in parts)
        for number, value in enumerate(rest, 1):
            chosen = k.where(k.lift(index[axis]) == number, value, k.convert(chosen, node.dtype))
        return chosen

    def gather(self, node: Node, index: Index, x: Node, *indices: Node) -> Scalar:
        axes, rank = node.params["axes"], indices[0].ndim
        lengths, wanted = p.lengths(x, axes), [k.index(self.get(i, index[:rank])) for i in indices]

        def element() -> Scalar:
            clamped = tuple(
                extents.minimum(extents.maximum(i, 0), n - 1) for i, n in zip(wanted, lengths, strict=True)
            )
            return self.looked_up(x, indexing.merged(axes, within(clamped, lengths), index[rank:]), axes)

        return k.branch(all_hold([Range(0, n) for n in lengths]), element, lambda: k.convert(0, node.dtype))

    def looked_up(self, x: Node, index: Index, axes: Sequence[int]) -> Scalar:
        """The element at an index that comes from data on these axes."""
        return self.get(x, index)

    def reduce(self, node: Node, index: Index, x: Node) -> Scalar:
        combine, dtype = node.params["combine"], dtypes.widened(x.dtype)
        total = k.convert(identity(combine, dtype), dtype)
        for term in indexing.through_reduce(node, index):
            total = self.accumulate(total, combine, x, term)
        return k.convert(total, node.dtype)


def _repeats_along_rows(view: Node) -> bool:
    """Such a view is read too slowly to need a prefetch."""
    if view.op != "broadcast" or view.shape[-1:] in ((), (1,)):
        return False
    return view.ndim - 1 not in view.params["axes"] or view.operands[0].shape[-1] == 1


def _opaque(x: Scalar) -> k.Value:
    """An int64 that is no longer an index."""
    return values.emit("add", dtypes.int64, k.convert(x, dtypes.int64), k.convert(0, dtypes.int64))


def _fits_32_bits(x: Scalar) -> bool:
    e = values.as_extent(x)
    return isinstance(e, extents.Expr) and max(map(abs, extents.bounds(e))) < 2**31


def all_hold(conditions: Sequence[Range]) -> Scalar:
    tests = (test for i, stop in conditions for test in (k.lift(i) >= 0, k.lift(i) < k.lift(stop)))
    return functools.reduce(lambda a, b: a & b, tests, True)


def coordinates(at: Any) -> tuple[Scalar, ...]:
    """What is between the brackets of a Source or a Sink, as a tuple."""
    return at if isinstance(at, tuple) else (at,)


def within(index: Sequence[Scalar], shape: Shape) -> Index:
    """An index that is known, at this point in the kernel, to lie within `shape`."""
    return tuple(0 if n == 1 else k.index(k.assume(i, 0, n - 1)) for i, n in zip(index, shape, strict=True))


@dataclass(frozen=True)
class Prologue:
    """An operand of a family, as the Source that its kernel reads."""

    elements: Elements
    node: Node

    @property
    def dtype(self) -> dtypes.DType:
        return self.node.dtype

    @property
    def extents(self) -> Shape:
        return self.node.shape

    def __getitem__(self, at: Any) -> k.Value:
        return k.convert(self.elements.get(self.node, within(coordinates(at), self.extents)), self.dtype)

    def address(self, at: Any) -> Address | None:
        return self.elements.address(self.node, tuple(map(k.index, coordinates(at))))

    def prefetch(self, at: Any) -> None:
        index = tuple(map(k.index, coordinates(at)))
        for address in self.elements.streamed(self.node, index):
            k.prefetch(address)
