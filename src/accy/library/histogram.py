"""Histograms of even bins. Others are a search and a scatter, which their definition does as well."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Value
from accy.kernel.hardware import Target
from accy.library import accumulate
from accy.library.accumulate import Tables, Updates
from accy.library.family import Descriptor, Family, Problem, Query, Source
from accy.library.pieces import position_dtype
from accy.tensor import build
from accy.tensor.node import Node, Type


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
    query = Histogram(x.dtype, x.shape[0], edges.shape[0] - 1, weights.dtype, even)
    return Problem(query, [x, edges, weights])


@k.inline
def _bin(value: Value, edges: Source) -> Value:
    """Arithmetic finds the bin. Only a value within rounding of an edge is compared with the edges too."""
    bins = k.lift(edges.extents[0] - 1)
    dtype = position_dtype(edges.extents[0])
    precision = np.finfo(value.dtype)
    low, high, count = edges[0], edges[bins], k.convert(bins, value.dtype)
    scale, inside = count / (high - low), (value >= low) & (value <= high)
    doubt = (5 * count + max(abs(low), abs(high)) * scale) * precision.eps

    # Bins are centred on whole numbers here. A sum with `shifter` rounds to one, and has it in its low bits.
    place, shifter = k.fma(value - low, scale, -0.5), k.convert(1.5 * 2**precision.nmant, value.dtype)
    rounded, bits = place + shifter, np.dtype(f"i{value.dtype.itemsize}")
    found = (rounded.bitcast(bits) - shifter.bitcast(bits)).astype(dtype)
    if inside & ~(abs(place - (rounded - shifter)) < 0.5 - doubt):
        last = k.convert(bins - 1, dtype)
        found = min(k.convert(place + 0.5, dtype), last)
        while value < edges[found]:
            found -= 1
        while (found < last) & (value >= edges[found + 1]):
            found += 1
    return k.where(inside, found, -1)


def _updates(query: Histogram) -> Updates:
    return Updates("add", query.bins, 1, query.count, _bin)


def _schedules(query: Histogram, target: Target) -> Iterator[Tables]:
    if query.even and query.weight_dtype in dtypes.NUMBERS:
        yield from accumulate.schedules(_updates(query), query.weight_dtype, target)


def _expand(
    query: Histogram, schedule: Tables, target: Target, x: Node, edges: Node, weights: Node
) -> list[Node]:
    zeros, amounts = build.full((query.bins, 1), 0, weights.dtype), build.reshape(weights, (query.count, 1))
    return [accumulate.accumulated(zeros, amounts, [x, edges], _updates(query), schedule, target)]


_EXAMPLE = Histogram(dtypes.float32, 2**22, 256, even=True)
_EVEN = Descriptor("even_histogram", 1, dtypes.FLOATS - dtypes.HALVES, _schedules, _expand, example=_EXAMPLE)
FAMILY = Family("histogram", Histogram, {"histogram": _pose}, [_EVEN])
