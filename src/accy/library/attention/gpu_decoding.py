"""Attention on a GPU for a few queries, as when a model decodes one token: keys and values are just streamed.

A *team* of neighbouring threads reads one key at full width, and keeps an online softmax of its own over the
keys that fall to it. Each thread has several loads in flight. At the end the teams' results are merged.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.kernel.matrix import WARP
from accy.kernel.schedules import power_of_two
from accy.library.attention import softmax
from accy.library.attention.gpu_engine import across
from accy.library.attention.gpu_sweeps import exp
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.attention.softmax import Operands, Rows, Sight
from accy.library.family import Sink, Source

# With more rows, arithmetic and not memory would set the pace: tensor cores then do better, if they apply.
_MOST_ROWS, _MOST_HALF_ROWS = 8, 2

# With no more keys than this, merging the teams' results for several rows takes longer than finding them.
_FEW_KEYS = 64

# A second kernel, to merge parts, takes as long as one block does to read so many bytes.
_PART_BYTES = 2**17


@dataclass(frozen=True)
class Teams:
    threads: int
    keys: int
    """That a team reads at a time."""
    parts: int = field(repr=False)

    def reads(self, query: Attention) -> tuple[float, ...]:
        return self.threads, 1, 1


def schedules(query: Attention, target: Target) -> Iterator[Teams]:
    rows, items = query.group * query.queries, estimate(query.batch * query.key_heads)
    has_tensor_cores = query.dtype in dtypes.HALVES and "warp_product" in target.features
    most = _MOST_HALF_ROWS if has_tensor_cores else _MOST_ROWS
    if (
        isinstance(query, AttentionGradient)
        or query.dtype == dtypes.float64
        or not extents.at_most(rows, most if estimate(query.keys) > _FEW_KEYS else 1)
    ):
        return
    size = estimate(query.keys * (query.dim + query.value_dim)) * query.dtype.itemsize
    parts = 1
    if size > 2 * _PART_BYTES and items < target.cores:
        parts = min(2 * size // _PART_BYTES, 2 * target.cores // items)
    busy = max(WARP, power_of_two(size // (8 * target.vector_bytes)))  # Each reads four keys and values.
    for threads, keys in ((256, 4), (512, 4), (256, 8), (128, 4), (128, 8)):
        yield Teams(min(threads, busy), keys, parts)


def forward(teams: Teams, x: Operands, out: Sink, tops: Sink, totals: Sink) -> None:
    query, longest = x.query, max(x.dim, x.value_dim)
    width = math.gcd(x.dim, x.value_dim, k.target().lanes(query.dtype.itemsize))
    size = min(WARP, power_of_two(longest // width))
    count, own = teams.threads // size, range(extents.bounds(query.group * query.queries)[1])
    item, key_head, part = k.blocks(query.batch, query.key_heads, teams.parts)
    thread, (team, member) = k.threads(teams.threads), k.threads(count, size)
    rows, sight = Rows(query, item, key_head), Sight(x, item)

    def runs(dim: int) -> list[Scalar]:
        return [first + member for first in range(0, dim // width, size)]

    def read(source: Source, at: tuple[Scalar, ...], dim: int) -> list[k.Value]:
        """This thread's elements of a row, with zeros beyond its end."""
        found = k.local((len(runs(dim)), width), x.dtype)
        for n, run in enumerate(runs(dim)):
            for lane in k.lanes(width):
                element = source[(*at, k.minimum(run, dim // width - 1) * width + lane)]
                found[n, lane] = k.where(run < dim // width, element, 0)
        return [found[at] for at in itertools.product(*map(range, found.shape))]

    places = [k.minimum(i, rows.count - 1) for i in own]
    queries = [[element * x.scale for element in read(x.q, rows.at(row), x.dim)] for row in places]
    top, total = k.local(len(own), x.dtype), k.local(len(own), x.dtype)
    sums = k.local((len(own), len(runs(x.value_dim)) * width), x.dtype)
    for i in own:
        top[i], total[i], sums[i, 0] = -math.inf, 0, k.filled(0, x.dtype, sums.shape[1])

    start, stop = softmax.share(part, teams.parts, sight.limit, count)
    for first in k.serial(start, stop, count * teams.keys):
        wanted = [first + n * count + team for n in range(teams.keys)]
        present = [k.minimum(key, stop - 1) for key in wanted]
        keys, values = (
            [read(source, rows.key(j), dim) for j in present]
            for source, dim in ((x.k, x.dim), (x.v, x.value_dim))
        )
        for i, row in enumerate(places):
            scores, edge = [], k.minimum(stop, sight.stop(rows.position(row)))
            for key, j, elements in zip(wanted, present, keys, strict=True):
                dot: Scalar = 0
                for a, b in zip(queries[i], elements, strict=True):
                    dot = k.fma(a, b, dot)
                score = across(dot, k.add, thread % WARP, size)
                score = score if x.mask is None else x.masked(score, x.mask[rows.at(row, j)])
                scores.append(k.where(key < edge, score, -math.inf))
            top[i], shrink = softmax.raised(top[i], reduce(k.maximum, scores), exp)
            weights = [exp(score - softmax.shift(top[i])) for score in scores]
            total[i] = k.fma(total[i], shrink, sum(weights[1:], weights[0]))
            sums[i, 0] = sums.vector((i, 0), sums.shape[1]) * shrink
            for weight, elements in zip(weights, values, strict=True):
                sums[i, 0] = k.fma(weight, k.pack(elements), sums.vector((i, 0), sums.shape[1]))

    team_tops, team_totals = k.shared((len(own), count), x.dtype), k.shared((len(own), count), x.dtype)
    team_sums = k.shared((count, sums.shape[1] * size), x.dtype)
    for _ in k.when(member == 0):
        for i in own:
            team_tops[i, team] = top[i]
    for i in own:
        k.barrier()
        ends = [team_tops[i, (first + thread) % count] for first in range(0, count, WARP)]
        highest, shrink = softmax.raised(
            top[i], across(reduce(k.maximum, ends), k.maximum, thread % WARP, min(count, WARP)), exp
        )
        for _ in k.when(member == 0):
            team_totals[i, team] = total[i] * shrink
        for n, run in enumerate(runs(x.value_dim)):
            team_sums[team, run * width] = sums.vector((i, n * width), width) * shrink
        k.barrier()
        at = rows.at(i, before=part * k.lift(query.batch))
        for d in (d for _ in k.when(i < rows.count) for d in k.serial(thread, x.value_dim, teams.threads)):
            whole, found = (
                reduce(k.add, terms)
                for terms in zip(*((team_totals[i, n], team_sums[n, d]) for n in range(count)), strict=True)
            )
            out[(*at, d)] = found * softmax.reciprocal(whole, query.strict)
            for _ in k.when(d == 0):
                tops[at], totals[at] = highest, whole
