"""Attention on a CPU for too few queries to fill a register, as when a model decodes one token.

Each key is used so little that copying it would not pay. The lanes run along a key as it lies in memory, and
one transposing sum turns the products with a register's worth of keys into their scores.

One query just streams long tiles. Several take short ones, and fetch the values while they use the keys, and
the next keys while they use the values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from accy import kernel as k
from accy.base import extents
from accy.base.extents import estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.schedules import BLOCK_WORK
from accy.kernel.transposing import lane_sums
from accy.library.attention import softmax
from accy.library.attention.cpu import Matrix, even_parts
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.attention.softmax import Operands, Rows, Sight
from accy.library.family import Sink


@dataclass(frozen=True)
class Stream:
    keys: int
    """In a tile."""
    parts: int = field(repr=False)

    def reads(self, query: Attention) -> tuple[float, ...]:
        return self.parts, estimate(query.group * query.queries), 1


def schedules(query: Attention, target: Target) -> Iterator[Stream]:
    lanes, items = target.lanes(query.per_query.dtype.itemsize), estimate(query.batch * query.key_heads)
    if isinstance(query, AttentionGradient) or not extents.at_most(query.group * query.queries, lanes // 2):
        return
    worth = estimate(query.keys * (query.dim + query.value_dim)) // BLOCK_WORK
    parts = even_parts(items, target.cores)
    tiles = (1024, 256, 64) if query.group * query.queries == 1 else (32, 64, 256)
    yield from (Stream(keys, max(1, min(parts, worth))) for keys in tiles)


def _of_lanes(vector: k.Value, combine: Callable[[k.Value, k.Value], k.Value]) -> k.Value:
    while half := vector.lanes // 2:
        vector = combine(*(k.permute(vector, vector, range(start, start + half)) for start in (0, half)))
    return vector


@k.inline
def forward(stream: Stream, x: Operands, out: Sink, tops: Sink, totals: Sink) -> None:
    query, lanes = x.query, k.target().lanes(x.dtype.itemsize)
    item, key_head, part = k.blocks(query.batch, query.key_heads, stream.parts)
    rows, sight = Rows(query, item, key_head), Sight(x, item)
    most = extents.bounds(k.index(rows.count))[1]
    queries, scores = Matrix.make(most, x.dim, x), Matrix.make(most, stream.keys, x)
    sums = Matrix.make(most, x.value_dim, x)
    top, total = k.shared(most, x.dtype), k.shared(most, x.dtype)

    def dot(row: Scalar, key: Scalar, fetches: bool) -> k.Value:
        found = k.convert(0, x.dtype)
        for d in k.unrolled(0, x.dim, lanes):
            if fetches:
                x.v.prefetch(rows.key(key + row, d))
            piece = k.vector_of(
                lambda lane: x.k[rows.key(key, d + lane)], x.dtype, lanes, min(lanes, x.dim - d)
            )
            found = k.fma(piece, queries.vector(row, d), found)
        return found

    def values(key: Scalar, d: Scalar) -> k.Value:
        if most > 1:
            x.k.prefetch(rows.key(key + stream.keys, d))
        count = max(min(lanes, x.value_dim - d), 0)
        return k.vector_of(lambda lane: x.v[rows.key(key, d + lane)], x.dtype, lanes, count)

    def weigh(row: Scalar, first: Scalar, count: Scalar) -> None:
        greatest = k.filled(-math.inf, x.dtype, lanes)
        for j in range(0, count, lanes):
            keys = [first + min(j + n, count - 1) for n in k.unrolled(lanes)]
            scores[row, j] = lane_sums(
                [dot(row, key, most > 1 and n % most == 0) for n, key in enumerate(keys)]
            )
            for lane in k.lanes(lanes):
                score, key = scores[row, j + lane], first + j + lane
                if key < min(first + count, sight.stop(rows.position(row))):
                    scores[row, j + lane] = (
                        score if x.mask is None else x.masked(score, x.mask[rows.at(row, key)])
                    )
                else:
                    scores[row, j + lane] = -math.inf
            greatest = softmax.greater(scores.vector(row, j), greatest)
        top[row], shrink = softmax.raised(top[row], _of_lanes(greatest, softmax.greater), k.exp)
        shift, added = softmax.shift(top[row]), k.filled(0, x.dtype, lanes)
        for j in range(0, count, lanes):
            scores[row, j] = weights = k.exp(scores.vector(row, j) - shift)
            added += weights
        total[row] = k.fma(total[row], shrink, _of_lanes(added, k.add))
        sums.below(row).fill(1, lambda _, d: sums[row, d] * shrink)

    for row in range(rows.count):
        top[row], total[row] = -math.inf, 0
        queries[row, (x.dim - 1) // lanes * lanes] = k.filled(0, x.dtype, lanes)
    queries.fill(rows.count, lambda row, d: x.q[rows.at(row, d)].astype(x.dtype) * x.scale)
    sums.fill(rows.count, lambda row, d: 0)
    start, stop = softmax.share(part, stream.parts, sight.limit, lanes)
    for first in range(start, stop, stream.keys):
        count = k.assume(min(stream.keys, stop - first), 1, stream.keys)
        for row in range(rows.count):
            weigh(row, first, count)
        sums.multiply(
            rows.count, count, lambda row, j: scores[row, j], lambda j, d: values(first + j, d), True
        )

    before = part * k.lift(query.batch)
    for row, d in sums.places(rows.count):
        out[rows.at(row, d, before=before)] = sums[row, d] * softmax.reciprocal(total[row], query.strict)
    for row in range(rows.count):
        tops[rows.at(row, before=before)], totals[rows.at(row, before=before)] = top[row], total[row]
