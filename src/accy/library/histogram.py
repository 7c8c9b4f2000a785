"""Histograms of even bins. Others are a search and a scatter, which their definition does as well."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Value
from accy.kernel.hardware import Target
from accy.library import accumulate
from accy.library.accumulate import Schedule
from accy.library.accumulate.updates import Updates, is_uniform
from accy.library.family import Descriptor, Family, Problem, Query, Source
from accy.library.pieces import position_dtype, signed
from accy.tensor import build
from accy.tensor.node import Node, Type

# The relative error of a place and an edge together, in units of the dtype's epsilon.
_ROUNDINGS = 5


@dataclass(frozen=True)
class Histogram(Query):
    """From values, `bins + 1` ascending edges and a weight for each value, the total weight in each bin.

    The last bin includes its right edge. `even` says that the edges are equally far apart, but for rounding.
    """

    dtype: DType
    count: Extent
    bins: Extent
    weight_dtype: DType = dtypes.int32
    even: bool = False
    uniform: bool = field(default=False, kw_only=True, repr=False, compare=False)
    """Whether the weights are known to be all the same."""

    @property
    def operands(self) -> tuple[Type, ...]:
        return (
            Type(self.dtype, (self.count,)),
            Type(self.dtype, (self.bins + 1,)),
            Type(self.weight_dtype, (self.count,)),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.weight_dtype, (self.bins,)),)


def _pose(node: Node, x: Node, edges: Node, weights: Node, *, even: bool, **_: Any) -> Problem:
    query = Histogram(
        x.dtype, x.shape[0], edges.shape[0] - 1, weights.dtype, even, uniform=is_uniform(weights)
    )
    return Problem(query, [x, edges, weights])


@k.inline
def _bin(value: Value, edges: Source) -> Value:
    """Arithmetic finds the bin. Only a value within rounding of an edge is compared with the edges too."""
    bins, precision = k.lift(edges.extents[0] - 1), np.finfo(value.dtype)
    scale = k.convert(bins, value.dtype) / (edges[bins] - edges[0])
    # In bins, what rounding may do to any edge, on top of an error that grows from the first.
    slack = (_ROUNDINGS + max(abs(edges[0]), abs(edges[bins])) * scale) * precision.eps

    # Bins are centred on whole numbers here. A sum with `shifter` rounds to one, and has it in its low bits.
    place, shifter = k.fma(value - edges[0], scale, -0.5), k.convert(1.5 * 2**precision.nmant, value.dtype)
    rounded, bits = place + shifter, signed(value.dtype)
    found = rounded.bitcast(bits) - shifter.bitcast(bits)
    if ~(abs(place - (rounded - shifter)) < k.fma(abs(place), -_ROUNDINGS * precision.eps, 0.5 - slack)):
        narrowest = k.fma(abs(place) + _ROUNDINGS, -precision.eps, 1 - slack)
        found = _compared(value, edges, place + 1, narrowest * ((edges[bins] - edges[0]) / bins)).astype(bits)
    return found


@k.inline
def _compared(value: Value, edges: Source, guess: Value, width: Value) -> Value:
    """The bin, from a guess at the nearest edge. That settles it if the value is within a bin's `width`."""
    bins, dtype = k.lift(edges.extents[0] - 1), position_dtype(edges.extents[0])
    last, inside = k.convert(bins - 1, dtype), (value >= edges[0]) & (value <= edges[bins])
    nearest = max(min(k.convert(guess, dtype), last), 0)
    edge = edges[nearest]
    found = nearest - (value < edge).astype(dtype)
    if inside & ~(abs(value - edge) < width):
        while (value < edges[found]) | (found < last) & (value >= edges[found + 1]):
            found += k.where(value < edges[found], k.convert(-1, dtype), 1)
    return k.where(inside, found, -1)


def _updates(query: Histogram) -> Updates:
    return Updates("add", query.bins, 1, query.count, _bin, query.uniform)


def _schedules(query: Histogram, target: Target) -> Iterator[Schedule]:
    if query.even and query.weight_dtype in dtypes.NUMBERS:
        yield from accumulate.schedules(_updates(query), query.weight_dtype, target)


def _expand(
    query: Histogram, schedule: Schedule, target: Target, x: Node, edges: Node, weights: Node
) -> list[Node]:
    zeros, amounts = build.full((query.bins, 1), 0, weights.dtype), build.reshape(weights, (query.count, 1))
    return [accumulate.accumulated(zeros, amounts, [x, edges], _updates(query), schedule, target)]


_EXAMPLE = Histogram(dtypes.float32, 2**22, 256, even=True)
_EVEN = Descriptor("even_histogram", 2, dtypes.FLOATS - dtypes.HALVES, _schedules, _expand, example=_EXAMPLE)
FAMILY = Family("histogram", Histogram, {"histogram": _pose}, [_EVEN])
