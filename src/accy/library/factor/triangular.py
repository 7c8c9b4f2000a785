"""Triangular solves of middling order, with any number of right-hand sides.

An upper triangle is a lower one whose rows and columns are counted from the end.
"""

import math
from collections.abc import Iterator

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library import pieces
from accy.library.factor import staging
from accy.library.factor.query import LARGEST_WHOLE, Factor
from accy.library.family import Sink, Source
from accy.tensor.node import Node

# A core solves for several rows at once, so that each vector that it loads meets them all.
_ROWS = 4
_GPU_COLUMNS = 8


def schedules(query: Factor, target: Target) -> Iterator[int]:
    """The right-hand sides that a block takes."""
    if query.function == "solve_triangular" and isinstance(query.order, int) and query.order <= LARGEST_WHOLE:
        lanes = target.lanes(dtypes.widened(query.dtype).itemsize)
        most = _GPU_COLUMNS if target.gpu else lanes * target.vector_registers // (2 * _ROWS)
        yield min(most, power_of_two(extents.bounds(query.columns)[1]))


def expand(query: Factor, width: int, target: Target, a: Node, b: Node) -> list[Node]:
    body, strips = _gpu_substitution if target.gpu else _substitution, extents.ceil_div(query.columns, width)
    return pieces.call(body, (query, width), query.results, a, b, reads=(extents.estimate(strips), 1))


def _row(query: Factor, step: Scalar) -> Scalar:
    return step if query.lower else k.lift(query.order) - 1 - step


def _divided(query: Factor, total: Value, diagonal: Value, singular: Scalar) -> Value:
    return total if query.unit_diagonal else total / k.where(singular, math.nan, diagonal)


@k.inline
def _substitution(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    """Lanes lie along the right-hand sides, and each unknown is a dot product with those before it."""
    (query, width), n, dtype = schedule, a.extents[1], dtypes.widened(a.dtype)
    assert isinstance(n, int)
    known = k.shared((n + _ROWS, width), dtype)
    strips = extents.ceil_div(query.columns, width)
    for item, strip in pieces.cpu_rows(query.batch, n * n, strips):

        def entry(i: Scalar, j: Scalar) -> Value:
            return a[item, _row(query, i), _row(query, j)].astype(dtype)

        singular, (left, count) = k.convert(False, dtypes.bool_), k.piece(strip, width, query.columns)
        for i in range(n):
            singular |= entry(i, i) == 0
            for j in k.lanes(width):
                known[i, j] = b[item, _row(query, i), left + j].astype(dtype) if j < count else 0
        for top in range(0, n, _ROWS):
            rows = [min(top + r, n - 1) for r in k.unrolled(_ROWS)]
            totals = [known.vector((i, 0), width) for i in rows]
            for earlier in range(top):
                x = known.vector((earlier, 0), width)
                totals = [k.fma(-entry(i, earlier), x, total) for i, total in zip(rows, totals, strict=True)]
            for r, i in enumerate(rows):
                known[top + r, 0] = x = _divided(query, totals[r], entry(i, i), singular)
                totals = [
                    k.fma(-entry(later, i), x, total) for later, total in zip(rows, totals, strict=True)
                ]
        for i in range(n):
            for j in k.lanes(width, count):
                out[item, _row(query, i), left + j] = known[i, j]


@k.inline
def _gpu_substitution(schedule: tuple[Factor, int], out: Sink, a: Source, b: Source) -> None:
    """A thread has a row in registers. Each in turn finishes its own, and the later ones subtract that."""
    (query, width), n, dtype = schedule, a.extents[1], dtypes.widened(a.dtype)
    assert isinstance(n, int)
    (item, strip), thread = (
        k.blocks(query.batch, extents.ceil_div(query.columns, width)),
        k.threads(n + -n % 32),
    )
    tile, known = k.shared(staging.tile_shape(n, n, dtype, k.target()), dtype), k.shared((n, width), dtype)
    staging.load(tile, lambda i, j: a[item, i, j], n, n)
    own, last = _row(query, min(thread, n - 1)), k.lift(query.columns) - 1
    totals = [b[item, own, min(strip * width + j, last)].astype(dtype) for j in k.unrolled(width)]
    diagonal = tile[own, own]
    singular = k.block_reduce(k.convert(diagonal == 0, dtypes.int32), "maximum") > 0
    for step in range(n):
        if thread == step:
            for j, total in enumerate(totals):
                known[step, j] = _divided(query, total, diagonal, singular)
        k.barrier()
        factor = tile[_row(query, step), own]
        totals = [k.fma(-factor, known[step, j], total) for j, total in enumerate(totals)]
    for j in k.unrolled(width):
        if thread < n and strip * width + j <= last:
            out[item, own, strip * width + j] = known[min(thread, n - 1), j]
