"""Attention on a GPU, forward and backward, written once for every engine.

The backward pass is two sweeps: one holds queries and the other keys. Both compute the weights again, which
costs seven products instead of five, but each cotangent is summed by one thread and so repeats bit for bit.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel import Scalar
from accy.kernel.maths.floats import known
from accy.kernel.values import emit
from accy.library.attention import softmax
from accy.library.attention.gpu_engine import Engine, Patch, Span, Sweep, Tiling
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.attention.softmax import Operands, Rows, Sight
from accy.library.family import Sink, Source

LOG2_E = 1 / math.log(2)

# A top stays as it is until a weight would pass 2 to this power, so most steps leave the sums unscaled.
_SLACK = 8


@dataclass(frozen=True)
class Plan:
    engine: type[Engine]
    tiling: Tiling
    band: int = 1
    """Sweeps go from the longest to the shortest over this many heads, whose keys then share the cache."""
    parts: int = 1
    """What is streamed is split among this many sweeps, whose results are stacked along the batch."""
    folds: bool = False
    """Whether the heads that share keys share sweeps too."""

    def __repr__(self) -> str:
        return f"{self.engine.__name__}({self.tiling})"

    def reads(self, query: Attention) -> tuple[float, ...]:
        """Only what has addresses can be copied while the threads do something else."""
        others = (1,) * (len(query.operands) - 7)
        return (math.inf,) * 3 + ((*others, *[math.inf] * 4) if isinstance(query, AttentionGradient) else ())

    def stored(self, query: Attention) -> DType:
        return query.dtype if self.parts == 1 else query.per_query.dtype

    def order(
        self, number: Any, heads: Any, tiles: Any, least: Callable[..., Any] = k.minimum
    ) -> tuple[Any, Any]:
        """Which head a sweep is for, among all in the batch, and its rank by length."""
        band, within = divmod(number, self.band * tiles)
        rank, head = divmod(within, least(self.band, heads - band * self.band))
        return band * self.band + head, rank


def is_folded(query: Attention) -> bool:
    """Whether one multiply-add may scale a score and shift it. The shift is then rounded, by less than half
    types can tell; but a large number from a mask has to cancel exactly."""
    return (
        query.dtype in dtypes.HALVES
        and query.mask_dtype in (None, dtypes.bool_)
        and query.hidden == -math.inf
    )


def exp2(x: k.Value) -> k.Value:
    return emit("exp2", x.dtype, x) if "exp2" in k.target().features else k.exp(x * math.log(2))


def exp(x: k.Value) -> k.Value:
    return exp2(x * LOG2_E)


def _ranked(plan: Plan, number: Scalar, batch: Any, heads: Any, tiles: Any) -> tuple[Scalar, ...]:
    batch, heads, tiles = (k.lift(k.index(n)) for n in (batch, heads, tiles))
    head, rank = plan.order(number, batch * heads, tiles)
    return *divmod(k.assume(head, 0, batch * heads - 1), heads), k.assume(rank, 0, tiles - 1)


def _over_keys(plan: Plan, x: Operands, engine: Engine, body: Callable[[Sweep], None]) -> None:
    """Runs the sweeps that hold queries."""
    query, tiling = x.query, plan.tiling
    group = query.group if plan.folds else 1
    heads, tiles = query.heads // group, k.lift(extents.ceil_div(group * query.queries, tiling.rows))

    def describe(number: Scalar) -> Sweep:
        item, head, rank = _ranked(plan, number // plan.parts, query.batch, heads, tiles)
        rows, sight, first = Rows(query, item, head, group), Sight(x, item), (tiles - 1 - rank) * tiling.rows
        seen = sight.stop(rows.position(k.minimum(first + tiling.rows, rows.count) - 1))
        start, stop = softmax.share(number % plan.parts, plan.parts, seen, tiling.columns)
        steps = k.maximum((stop - start + tiling.columns - 1) // tiling.columns, int(engine.whole_tiles))

        def tile(step: Scalar) -> Span:
            key = k.assume(
                (start + step * tiling.columns) // tiling.columns, 0, (sight.keys - 1) // tiling.columns
            )
            first = key * tiling.columns
            if not engine.whole_tiles or k.index(sight.limit) == query.keys:
                return Span(rows.key, first, sight.limit)
            moved = k.minimum(first, sight.limit - tiling.columns)  # The last tile ends where the keys do.
            return Span(rows.key, moved, sight.limit, first - moved)

        def concerns(tile: Span, first: Scalar, last: Scalar) -> Scalar:
            if tiling.rows == tiling.columns:
                return True
            return (first < rows.count) & (tile.first < sight.stop(rows.position(last)))

        before = number % plan.parts * k.lift(query.batch)
        return Sweep(Span(rows.at, first, rows.count), steps, tile, concerns, (rows, sight, before))

    engine.run(k.lift(query.batch * heads * plan.parts) * tiles, describe, body)


def _after(before: Scalar, span: Span) -> Span:
    """The same rows, in an array that has so many items `before` the first."""

    def at(*place: Scalar) -> tuple[Scalar, ...]:
        item, *rest = span.at(*place)
        return before + item, *rest

    return replace(span, at=at)


def _places(engine: Engine, patch: Patch) -> Any:
    return itertools.product(range(len(engine.rows)), patch.columns)


def _clamped(span: Span, row: Scalar, length: extents.Extent) -> Scalar:
    return k.minimum(k.maximum(span.first + row, 0), k.lift(length) - 1)


def _hide(engine: Engine, scores: Patch, first: Scalar, edges: list[Scalar], beyond: bool) -> None:
    """Hides each row's columns from its edge on, or else those before it."""
    for i, edge in enumerate(edges):
        own = k.convert(
            k.minimum(k.maximum(edge - first, 0), engine.tiling.columns) - scores.start, dtypes.int32
        )
        for j, offset in enumerate(scores.offsets):
            scores[i, j] = k.where(own <= offset if beyond else own > offset, -math.inf, scores[i, j])


def _hide_keys(
    x: Operands, engine: Engine, scores: Patch, sweep: Sweep, tile: Span
) -> Callable[..., k.Value]:
    """Applies the mask and the causal edge to a row for each query. Gives the mask's elements."""
    (rows, sight, _), held = sweep.about, sweep.held

    def mask(i: int, j: int) -> k.Value:
        key = _clamped(tile, scores.start + scores.offsets[j], x.query.keys)
        return x.mask[rows.at(_clamped(held, engine.rows[i], k.index(rows.count)), key)]

    for i, j in _places(engine, scores) if x.mask is not None else ():
        scores[i, j] = x.masked(scores[i, j], mask(i, j))
    for _ in k.when(
        tile.first + engine.tiling.columns > sight.stop(rows.position(held.first + engine.corner))
    ):
        edges = [sight.stop(rows.position(held.first + row)) for row in engine.rows]
        _hide(engine, scores, tile.first, edges, beyond=True)
    for _ in k.when(tile.repeated > 0):
        _hide(engine, scores, 0, [tile.repeated] * len(engine.rows), beyond=False)
    return mask


def _tree(values: list[k.Value], combine: Callable[..., k.Value]) -> k.Value:
    """Combines them in four chains, which run side by side."""
    chains = values[:4]
    for n, value in enumerate(values[4:]):
        chains[n % 4] = combine(chains[n % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], combine(*chains[:2])]
    return chains[0]


def _in_any_thread(condition: k.Value) -> Scalar:
    """It may also hold for no reason."""
    return k.ballot(condition) != 0 if "ballot" in k.target().features else True


def forward(plan: Plan, x: Operands, out: Sink, tops: Sink, totals: Sink) -> None:
    engine, folded = plan.engine(plan.tiling, [x.q], [x.k, x.v]), is_folded(x.query)
    # A scale that keeps the order of the scores can wait until they are exponents.
    unit = known(x.scale) if folded and 0 < (known(x.scale) or 0) < math.inf else None
    rate = (unit or 1) * LOG2_E

    def attend(sweep: Sweep) -> None:
        (rows, _, before), own = sweep.about, range(len(engine.rows))
        sums, top, total = engine.zeros(1), k.local(len(own), x.dtype), k.local(len(own), x.dtype)
        for i in own:
            top[i], total[i] = -math.inf, 0

        def weigh(scores: Patch, i: int) -> k.Value:
            """Turns a row of scores into weights. Gives the factor for what has been summed so far."""
            greatest = engine.across(_tree([scores[i, j] for j in scores.columns], k.maximum), k.maximum)
            greatest = k.where(greatest <= top[i] + _SLACK / rate, top[i], greatest)
            top[i], shrink = softmax.raised(top[i], greatest, lambda gap: exp2(gap * rate))
            shift = softmax.shift(top[i])
            for j in scores.columns:
                score = scores[i, j]
                scores[i, j] = exp2(k.fma(score, rate, shift * -rate) if folded else (score - shift) * rate)
            total[i] = k.fma(total[i], shrink, _tree([scores[i, j] for j in scores.columns], k.add))
            return shrink

        for tile in engine.steps(sweep):
            scores = engine.dots(0)
            engine.finish(scores, spent=[0])
            for at in () if unit else _places(engine, scores):
                scores[at] *= x.scale
            _hide_keys(x, engine, scores, sweep, tile)
            shrinks = [weigh(scores, i) for i in own]
            engine.finish(sums, spent=[1])
            for _ in k.when(_in_any_thread(functools.reduce(k.minimum, shrinks) != 1)):
                for i, j in _places(engine, sums):
                    sums[i, j] *= shrinks[i]
            engine.accumulate(sums, scores, 1)

        for i, row in enumerate(engine.rows):
            whole = engine.across(total[i], k.add)
            factor = softmax.reciprocal(whole, x.query.strict)
            for j in sums.columns:
                sums[i, j] *= factor
            for _ in k.when((engine.partner == 0) & (sweep.held.first + row < rows.count)):
                at = rows.at(sweep.held.first + row, before=before)
                tops[at], totals[at] = top[i] * (unit or 1), whole
        engine.write(out, plan.stored(x.query), x.value_dim, sums, _after(before, sweep.held))

    _over_keys(plan, x, engine, attend)


def notes(x: Operands) -> list[Source]:
    """Each query's mean, shift and factor. If `is_folded`, the last two have been made into one exponent."""
    return [x.means, x.tops, x.totals][: 2 if is_folded(x.query) else 3]


class _Weights:
    """Those of one query."""

    def __init__(self, x: Operands, note: Callable[[int], k.Value]) -> None:
        self.x, self.note, self.folded = x, functools.cache(note), is_folded(x.query)

    @property
    def mean(self) -> k.Value:
        return self.note(0)

    def score(self, dot: k.Value) -> k.Value:
        return k.fma(dot, self.x.scale * LOG2_E, self.note(1)) if self.folded else dot * self.x.scale

    def weight(self, score: k.Value) -> k.Value:
        return exp2(score) if self.folded else exp(score - self.note(1)) * self.note(2)


def _write_scaled(plan: Plan, x: Operands, engine: Engine, sink: Sink, sums: Patch, span: Span) -> None:
    for at in _places(engine, sums):
        sums[at] *= x.scale
    engine.write(sink, plan.stored(x.query), x.dim, sums, span)


def query_gradient(plan: Plan, x: Operands, of_q: Sink, *_: Sink) -> None:
    engine = plan.engine(plan.tiling, [x.q, x.cotangent], [x.k, x.v])

    def differentiate(sweep: Sweep) -> None:
        held, sums = sweep.held, engine.zeros(0)
        places = [held.at(_clamped(held, row, k.index(held.stop))) for row in engine.rows]
        queries = [_Weights(x, [source[at] for source in notes(x)].__getitem__) for at in places]
        for tile in engine.steps(sweep):
            scores, slopes = engine.dots(0), engine.dots(1)
            engine.finish(scores)
            for i, j in _places(engine, scores):
                scores[i, j] = queries[i].score(scores[i, j])
            mask = _hide_keys(x, engine, scores, sweep, tile)
            for i, j in _places(engine, scores):
                scores[i, j] = queries[i].weight(scores[i, j])
            engine.finish(slopes, spent=[1])
            for i, j in _places(engine, scores):
                slopes[i, j] = x.slope(scores[i, j], slopes[i, j], queries[i].mean, lambda: mask(i, j))
            engine.accumulate(sums, slopes, 0)
            engine.finish(sums, spent=[0])
        _write_scaled(plan, x, engine, of_q, sums, _after(sweep.about[2], held))

    _over_keys(plan, x, engine, differentiate)


def key_gradient(plan: Plan, x: Operands, of_k: Sink | None, of_v: Sink | None, *_: Sink) -> None:
    """Here the scores have a row for each key. Long heads leave registers for only one of the two results."""
    query, tiling = x.query, plan.tiling
    engine = plan.engine(tiling, [x.k, x.v] if of_k else [x.k], [x.q, x.cotangent], notes(x))
    tiles, query_tiles = (
        k.lift(extents.ceil_div(*pair))
        for pair in ((query.keys, tiling.rows), (query.queries, tiling.columns))
    )

    def describe(number: Scalar) -> Sweep:
        item, key_head, rank = _ranked(plan, number // plan.parts, query.batch, query.key_heads, tiles)
        sight, first, group = Sight(x, item), rank * tiling.rows, k.lift(query.group)
        start = k.minimum(sight.first(first) // tiling.columns, query_tiles)
        each = k.assume(k.where(first < sight.limit, query_tiles - start, 0), 0, query_tiles)

        begin, end = softmax.share(number % plan.parts, plan.parts, group * each, 1)

        def tile(step: Scalar) -> Span:
            step = begin + step
            member = 0 if query.group == 1 else step // k.maximum(each, 1)
            number = step - member * each
            rows = Rows(query, item, key_head * group + k.assume(member, 0, group - 1), 1)
            return Span(rows.at, k.assume(start + number, 0, query_tiles - 1) * tiling.columns, rows.count)

        def concerns(tile: Span, first: Scalar, last: Scalar) -> Scalar:
            return (first < sight.keys) & (sight.first(first) < tile.first + tiling.columns)

        held = Span(Rows(query, item, key_head).key, first, sight.limit)
        before = number % plan.parts * k.lift(query.batch)
        return Sweep(held, k.maximum(end - begin, 0), tile, concerns, (sight, before))

    def differentiate(sweep: Sweep) -> None:
        held, (sight, before) = sweep.held, sweep.about
        key_sums, value_sums = engine.zeros(0), engine.zeros(1)
        for tile in engine.steps(sweep):
            scores, slopes = engine.dots(0), of_k and engine.dots(1)
            columns = [_clamped(tile, scores.start + j, query.queries) for j in scores.offsets]
            queries = [
                _Weights(x, functools.partial(engine.note, tile=tile, column=scores.start + j))
                for j in scores.offsets
            ]

            def mask(i: int, j: int) -> k.Value:
                return x.mask[tile.at(columns[j], _clamped(held, engine.rows[i], query.keys))]

            engine.finish(scores, spent=[] if slopes else [0])
            for i, j in _places(engine, scores):
                score = queries[j].score(scores[i, j])
                scores[i, j] = score if x.mask is None else x.masked(score, mask(i, j))
            for _ in k.when(tile.first < sight.first(held.first + engine.corner + tiling.warp_rows - 1)):
                edges = [sight.first(held.first + row) for row in engine.rows]
                _hide(engine, scores, tile.first, edges, beyond=False)
            for _ in k.when(tile.first + tiling.columns > tile.stop):
                _hide(engine, scores, tile.first, [tile.stop] * len(engine.rows), beyond=True)
            for i, j in _places(engine, scores):
                scores[i, j] = queries[j].weight(scores[i, j])
            if of_v:
                engine.accumulate(value_sums, scores, 1)
            if slopes:
                engine.finish(slopes)
                for i, j in _places(engine, scores):
                    slopes[i, j] = x.slope(scores[i, j], slopes[i, j], queries[j].mean, lambda: mask(i, j))
                engine.accumulate(key_sums, slopes, 0)
            engine.finish(key_sums if slopes else value_sums, spent=[0, 1] if slopes else [1])
        span = _after(before, replace(held, stop=sight.keys))
        if of_k:
            for i, j in _places(engine, key_sums) if k.index(held.stop) != query.keys else ():
                key_sums[i, j] = k.where(held.first + engine.rows[i] < held.stop, key_sums[i, j], 0)
            _write_scaled(plan, x, engine, of_k, key_sums, span)
        if of_v:
            engine.write(of_v, plan.stored(query), x.value_dim, value_sums, span)

    engine.run(k.lift(query.batch * query.key_heads * plan.parts) * tiles, describe, differentiate)
