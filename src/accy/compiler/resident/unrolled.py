"""The elements of one step, with the ops that usually have kernels of their own written out as scalars."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.base.elementwise import identity
from accy.base.extents import Extent, Shape, estimate
from accy.compiler import indexing
from accy.compiler.elements import Elements
from accy.compiler.indexing import Index
from accy.compiler.resident.batch import FEW, Batch, Coupled
from accy.kernel import Scalar
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

# If an update could land at any place, all of them must try it. So many elements take about as long as a
# launch, on a CPU and on a GPU.
_MOST_SEARCHED = 2**9, 2**16


class Unrolled(Elements):
    """The elements at one `place` of the batch. `arrays` has the values that are given, and may grow."""

    def __init__(
        self,
        batch: Batch,
        place: Index,
        arrays: Mapping[Node, Any],
        flags: Mapping[Node, k.Buffer],
        contracted: Container[Node],
    ) -> None:
        super().__init__(arrays, flags, contracted)
        self.batch, self.place = batch, place

    def terms(self, lengths: Shape) -> list[Index]:
        if self.batch.long_axes(lengths):
            raise Coupled
        return list(self.batch.indices(lengths, ()))

    def constant(self, node: Node, index: Index) -> Scalar:
        if not all(isinstance(i, int) for i in index):
            raise Coupled
        if not index:
            return super().constant(node, index)
        return k.convert(node.params["value"][index].item(), node.dtype)

    def looked_up(self, x: Node, index: Index, axes: Sequence[int]) -> Scalar:
        """Chooses among a few elements, as registers have no addresses."""
        for axis in axes:
            if not isinstance(index[axis], int) and x.shape[axis] in range(1, FEW + 1):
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

        def factor(side: int, x: Node, free: Index, term: Index) -> Scalar:
            at = indexing.merged(batch[side] + contract[side], index[:shared] + term, free)
            return k.convert(self.get(x, at), dtype)

        total = None
        for term in self.terms(p.lengths(a, contract[0])):
            left, right = factor(0, a, index[shared:middle], term), factor(1, b, index[middle:], term)
            total = left * right if total is None else k.fma(left, right, total)
        return k.convert(total, node.dtype)

    def scatter(self, node: Node, index: Index, x: Node, updates: Node, *indices: Node) -> Scalar:
        """Every update of this place is tried in turn. Those of other places must be unable to land here."""
        axes, combine = node.params["axes"], node.params["combine"]
        is_search = self.batch.long_axes(p.lengths(x, axes)) and not self.batch.long_axes(indices[0].shape)
        if is_search and estimate(x.type.size) > _MOST_SEARCHED[k.target().gpu]:
            raise Coupled
        here = [index[axis] for axis in axes]
        window = tuple(index[axis] for axis in p.other_axes(x.ndim, axes))
        value = k.convert(self.get(x, index), x.dtype)
        for at in self.batch.indices(indices[0].shape, self.place):
            wanted: list[Extent] = [k.index(self.get(i, at)) for i in indices]
            pinned = {i for i, target in zip(here, wanted, strict=True) if i == target}
            if not all(at[axis] in pinned for axis in self.batch.long_axes(indices[0].shape)):
                raise Coupled
            matches = (k.lift(i) == k.lift(target) for i, target in zip(here, wanted, strict=True))
            lands = functools.reduce(k.minimum, matches)
            update = self.get(updates, at + window)
            value = k.where(lands, k.apply(combine, value, update) if combine else update, value)
        return value
