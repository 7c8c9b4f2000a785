"""Factorisations and solves with a team of GPU threads for each matrix, which has the rows in registers.

Registers cannot be indexed at run time. So each step of an elimination also shifts the rows one column to the
left, which costs nothing: the column in hand is then always the first, and the steps are a short loop.
"""

from collections.abc import Iterator
from typing import Any

from accy.base import dtypes, extents
from accy.base.extents import Extent, estimate
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library import pieces
from accy.library.factor.gpu import cholesky, elimination, substitution
from accy.library.factor.gpu.team import SIDES, VECTOR, padded, sides, teams_in_a_block
from accy.library.factor.query import Elimination, Factor, Pivoting, Whitening, largest_in_registers
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# The rows of a thread take so many bytes of its registers, and those of a block so many in all.
_THREAD_BYTES, _BLOCK_BYTES = 320, 180 * 1024
_MOST_MEMBERS = 512

_KERNELS: dict[str, Any] = {
    "cholesky": cholesky.cholesky,
    "solve": elimination.solve,
    "inv": elimination.inverse,
    "det": elimination.determinant,
    "slogdet": elimination.determinant,
    "solve_triangular": substitution.substitution,
    "cho_solve": substitution.substitution,
}


def _members(batch: Extent, rows: int, row_bytes: int, target: Target) -> int:
    """A few threads with many rows each share the cost of a step, but a small batch needs more of them."""
    fewest = power_of_two(-(-rows // max(_THREAD_BYTES // row_bytes, 1)))
    spare = power_of_two(4 * SUBGROUP * target.cores // estimate(batch))
    return min(max(fewest, spare), power_of_two(rows), _MOST_MEMBERS)


def schedules(query: Factor, target: Target) -> Iterator[int]:
    """The members of a team."""
    n, itemsize = query.order, dtypes.widened(query.dtype).itemsize
    if isinstance(query, Pivoting) or not isinstance(n, int) or n > largest_in_registers(query.dtype):
        return
    if isinstance(query, Whitening):
        yield from [2 * n] * ((n + 1) * (padded(2 * n) + 1) * itemsize <= target.shared_bytes)
    elif query.function != "solve" or extents.at_most(query.columns, SIDES):
        usual = _members(query.batch, n, (n + sides(query) - 1) * itemsize, target)
        nbytes = (n + 2) * (padded(n) + padded(sides(query)) + 2) * itemsize
        candidates = usual, 2 * usual, max(usual // 2, 1)
        yield from (x for x in candidates if teams_in_a_block(x) * nbytes <= target.shared_bytes)


def expand(query: Factor, members: int, target: Target, a: Node, *b: Node) -> list[Node]:
    if isinstance(query, Whitening):
        strips = estimate(query.columns) / estimate(query.order)
        return pieces.call(cholesky.whiten, query, query.results, a, *b, reads=(strips, 1))
    results = query.results if b else [Type(x.dtype, (x.size,)) for x in query.results]
    reads = estimate(extents.ceil_div(query.columns, SIDES)), *[1] * len(b)
    flat = build.reshape(a, (a.type.size,))
    return pieces.call(_KERNELS[query.function], (query, members), results, flat, *b, reads=reads)


def panel_schedules(query: Elimination, target: Target) -> Iterator[int]:
    """A panel that is too tall for a block's registers is left to the definition, which halves it."""
    rows, columns, itemsize = query.rows, query.columns, query.dtype.itemsize
    if isinstance(rows, int) and isinstance(columns, int):
        row_bytes = (columns + 3) * itemsize  # It has a place and a key too.
        members = _members(query.batch, rows, row_bytes, target)
        nbytes = teams_in_a_block(members) * (2 * padded(columns) + rows + 3 * VECTOR) * itemsize
        if (rows + -rows % members) * row_bytes <= _BLOCK_BYTES and nbytes <= target.shared_bytes:
            yield members


def panel(query: Elimination, members: int, target: Target, a: Node, *operands: Node) -> list[Node]:
    """Threads lie down the columns, so those are first made contiguous, which many blocks can do."""
    columns = p.materialize(build.transpose(a, (0, 2, 1)))
    results = *query.results[:2], columns.type
    order, sign, out = pieces.call(elimination.panel, members, results, columns, *operands)
    return [order, sign, build.transpose(out, (0, 2, 1))]
