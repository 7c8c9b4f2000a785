"""Attention and its backward pass, as composites of ordinary ops."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from accy.base import dtypes
from accy.library.attention import softmax
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record
from accy.transforms.rules import Rule, stop_gradient


@dataclass(frozen=True)
class Variant:
    """The attributes of the composites. `Attention` explains `hidden` and `strict`."""

    causal: bool = False
    masked: bool = False
    hidden: float = -math.inf
    strict: bool = False
    tf32: bool = False


def attend(variant: Variant, *operands: Node) -> Node:
    """The operands are `q`, `k`, `v`, the scale, any mask, and any offsets of causal queries.

    The first three have one batch shape, which is that of the offsets. The mask has the shape of the scores.
    """
    rule = Rule(functools.partial(_reverse_rule, variant, [x.type for x in operands]))
    return _composite("attention", variant, lambda *xs: _forward(variant, *xs)[:1], operands, vjp=rule)[0]


def _composite(
    name: str, variant: Variant, meaning: Callable[..., list[Node]], operands: Sequence[Node], **rules: Rule
) -> list[Node]:
    definition = record(meaning, [x.type for x in operands])
    return build.results(p.composite(*operands, name=name, definition=definition, **asdict(variant), **rules))


def _reverse_rule(variant: Variant, types: Sequence[Type]) -> list[Program]:
    """Keeps two numbers for each query, from which the backward pass computes the weights again."""

    def forward(*operands: Node) -> list[Node]:
        results = _composite("attention_with_totals", variant, functools.partial(_forward, variant), operands)
        return [results[0], *operands, *results]

    def backward(*nodes: Node) -> list[Node]:
        *operands, out, tops, totals, cotangent = nodes
        means = _row_sums(build.widen(out) * build.widen(cotangent))
        given = [*operands, cotangent, tops, totals, means]
        fused = _composite("attention_gradient", variant, lambda *xs: _backward(variant, *xs)[:3], given)
        # The scale and a float mask seldom need cotangents, and then their ops are dropped.
        return fused + _backward(variant, *given)[3:]

    first = record(forward, types)
    return [first, record(backward, [*first.result_types[1:], first.result_types[0]])]


class _Scores:
    def __init__(self, variant: Variant, q: Node, k: Node, v: Node, scale: Node, *rest: Node) -> None:
        self.tf32, self.group = variant.tf32, 1 if q.shape[-3] == k.shape[-3] else q.shape[-3] // k.shape[-3]
        self.mask, offsets = rest[0] if variant.masked else None, rest[variant.masked :]

        def positions(like: Node, axis: int) -> Node:
            return p.iota(shape=like.shape, axis=like.ndim + axis)

        def offset(like: Node) -> Node | int:
            return _along_rows(offsets[0], like) if offsets else 0

        if offsets:  # What lies beyond the last query, as in an unfilled cache, may be anything.
            k, v = (build.where(positions(x, -2) - q.shape[-2] < offset(x), x, 0) for x in (k, v))
        self.k, self.v = k, v
        self.dots = self.product(q, k, -1)
        scores = self.dots * scale
        if self.mask is not None and self.mask.dtype == dtypes.bool_:
            scores = build.where(self.mask, scores, variant.hidden)
        elif self.mask is not None:
            scores = scores + build.convert(self.mask, scores.dtype)
        if variant.causal:
            ahead = positions(scores, -1) - positions(scores, -2)
            scores = build.where(ahead <= offset(scores), scores, -math.inf)
        self.scores = scores

    def exponentials(self, tops: Node) -> Node:
        shift = _along_rows(softmax.shift(tops, build.where), self.scores)
        return build.elementwise("exp", self.scores - shift)

    def _folded(self, x: Node) -> Node:
        """The heads that share a key head become more rows of one product, so keys are never repeated."""
        return build.reshape(x, (*self.k.shape[:-2], self.group * x.shape[-2], x.shape[-1]))

    def _dot(self, a: Node, b: Node, of_a: int, of_b: int) -> Node:
        batch, contract = tuple(range(b.ndim - 2)), ((a.ndim + of_a,), (b.ndim + of_b,))
        a, wide = build.convert(a, b.dtype), dtypes.widened(b.dtype)
        return p.dot_general(a, b, batch=(batch, batch), contract=contract, dtype=wide, tf32=self.tf32)

    def product(self, per_query: Node, per_key: Node, axis: int) -> Node:
        """Sums the last axis of the first against `axis` of the second, in at least float32."""
        found = self._dot(self._folded(per_query), per_key, -1, axis)
        return build.reshape(found, (*per_query.shape[:-1], found.shape[-1]))

    def over_queries(self, weights: Node, per_query: Node) -> Node:
        return self._dot(self._folded(weights), self._folded(per_query), -2, -2)


def _along_rows(x: Node, like: Node) -> Node:
    return build.broadcast(x, like.shape, range(x.ndim))


def _row_sums(x: Node) -> Node:
    return build.reduce(x, "add", [x.ndim - 1])


def _forward(variant: Variant, *operands: Node) -> list[Node]:
    x = _Scores(variant, *operands)
    tops = build.reduce(stop_gradient(x.scores), "maximum", [x.scores.ndim - 1])
    exponentials = x.exponentials(tops)
    totals, sums = _row_sums(exponentials), x.product(exponentials, x.v, -2)
    out = sums * _along_rows(softmax.reciprocal(totals, variant.strict, build.where), sums)
    return [build.convert(out, x.v.dtype), tops, totals]


def _backward(variant: Variant, *nodes: Node) -> list[Node]:
    """The cotangents of the float operands."""
    *operands, cotangent, tops, totals, means = nodes
    x, q, scale = _Scores(variant, *operands), operands[0], operands[3]
    reciprocals = softmax.reciprocal(totals, variant.strict, build.where)
    weights = x.exponentials(tops) * _along_rows(reciprocals, x.scores)
    slopes = weights * (x.product(cotangent, x.v, -1) - _along_rows(means, weights))
    of_mask = []
    if x.mask is not None and x.mask.dtype != dtypes.bool_:
        of_mask = [build.convert(slopes, x.mask.dtype)]
    elif x.mask is not None:
        slopes = build.where(x.mask, slopes, 0)
    shares = x.product(slopes, x.k, -2) * scale, x.over_queries(slopes, q) * scale
    return [
        *(build.convert(share, q.dtype) for share in (*shares, x.over_queries(weights, cotangent))),
        build.reduce(slopes * x.dots, "add", range(slopes.ndim)),
        *of_mask,
    ]


def merge(parts: int, strict: bool, outs: Node, *per_query: Node) -> list[Node]:
    """Joins the results for parts of the keys, which are stacked along the batch axis."""
    shape = (parts, outs.shape[0] // parts, *outs.shape[1:])
    # Repeated for each element of the output, the tops and totals are joined by the same kernel as it is.
    outs, tops, totals = (build.reshape(_along_rows(x, outs), shape) for x in (outs, *per_query))
    top = build.reduce(tops, "maximum", [0])
    shares = totals * build.elementwise("exp", tops - build.broadcast(softmax.shift(top, build.where), shape))
    total, sums = build.reduce(shares, "add", [0]), build.reduce(outs * shares, "add", [0])
    once = (build.reshape(build.slice_axis(x, 3, 0, 1), shape[1:-1]) for x in (top, total))
    return [sums * softmax.reciprocal(total, strict, build.where), *once]
