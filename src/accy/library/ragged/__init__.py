"""Reductions of the rows between offsets, in equal shares whatever the segments' lengths.

Picture each segment's rows followed by a marker, all on one path, and cut that path into chunks. A chunk
finishes the segments that begin in it. What it holds of an earlier segment, its *spill*, is reduced by a
kernel of its own beforehand, so every row is read once and no block waits for another.

With a gather and a product as its prologue, this is a sparse matrix product.
"""

from collections.abc import Iterator
from typing import Any

from accy.base import dtypes
from accy.kernel.hardware import Target
from accy.library import pieces
from accy.library.ragged import cpu, gpu
from accy.library.ragged.path import Path
from accy.tensor.node import Node, Type


def schedules(query: Any, target: Target) -> Iterator[Any]:
    if query.ragged:
        yield from (gpu if target.gpu else cpu).schedules(query, target)


def expand(query: Any, tile: Any, target: Target, terms: Node, offsets: Node) -> list[Node]:
    kernels: Any = gpu if target.gpu else cpu
    path = Path(query.combine, dtypes.widened(query.dtype), query.rows, query.segments, tile.chunk)
    found = Type(dtypes.int64, (path.chunks + 1, 2)), Type(path.dtype, (path.chunks + 1, query.width))
    cuts, spills = pieces.call(kernels.ragged_spills, (path, tile), found, terms, offsets, reads=(0, 0))
    return pieces.call(kernels.ragged_totals, (path, tile), query.results, terms, offsets, cuts, spills)
