"""The arithmetic that all the attention kernels share: who sees what, and the online softmax.

A query keeps its *top*, the greatest score so far, its *total* of `exp(score - top)`, and its sums of values
with those weights. When the top rises, the total and the sums shrink to match. So the keys can come a tile at
a time, and the scores are never stored (Milakov and Gimelshein; Dao and others).
"""

import math
from collections.abc import Callable
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar
from accy.kernel.maths.floats import known
from accy.library.attention.query import Attention, AttentionGradient
from accy.library.family import Source


def shift(top: Any, where: Callable[..., Any] = k.where) -> Any:
    """What is taken from the scores. While a query has seen nothing, this keeps its weights 0, not NaN."""
    return where(top <= -math.inf, 0, top)


def reciprocal(total: Any, strict: bool, where: Callable[..., Any] = k.where) -> Any:
    """The factor of the weights. If these are all 0, they stay so, or in `strict` attention become NaN."""
    return 1 / (total if strict else where(total <= 0, 1, total))


def greater(score: k.Value, top: k.Value) -> k.Value:
    """One instruction. It may lose a NaN, but that score's weight does not."""
    return k.maximum(score, top) if k.target().gpu else k.where(score > top, score, top)


def raised(top: k.Value, greatest: k.Value, exp: Callable[..., k.Value]) -> tuple[k.Value, k.Value]:
    """The top after scores up to `greatest`, and the factor by which all that was summed before shrinks."""
    higher = greater(greatest, top)
    return higher, exp(top - shift(higher))


class Operands:
    """A kernel's Sources by name, in the order of its query's operands."""

    def __init__(self, query: Attention, *sources: Source) -> None:
        self.query, self.dtype = query, query.per_query.dtype
        self.dim, self.value_dim = (extents.bounds(n)[1] for n in (query.dim, query.value_dim))
        self.q, self.k, self.v, scale, *rest = sources
        self.scale = scale[()]
        self.mask: Any = None if query.mask_dtype is None else rest.pop(0)
        self.offsets = rest.pop(0) if query.causal else None
        if isinstance(query, AttentionGradient):
            self.cotangent, self.tops, self.totals, self.means = rest

    def masked(self, score: k.Value, mask: k.Value) -> k.Value:
        """`score` under its element of the mask, which may have been converted to a float."""
        if self.query.mask_dtype == dtypes.bool_:
            return k.where(mask, score, self.query.hidden)
        return score + mask.astype(self.dtype)

    def slope(self, weight: k.Value, change: k.Value, mean: k.Value, mask: Callable[[], k.Value]) -> k.Value:
        """The cotangent of a score, from `change`, which is that of its weight."""
        found = weight * (change - mean)
        query = self.query
        replaced = query.hidden != -math.inf or (query.strict and query.mask_dtype == dtypes.bool_)
        return k.where(mask(), found, 0) if replaced else found


class Sight:
    """Which keys the queries of one item of the batch may see. Any others must not be read."""

    def __init__(self, x: Operands, item: Scalar) -> None:
        self.causal, self.keys, queries = x.query.causal, k.lift(x.query.keys), k.lift(x.query.queries)
        self.offset: Scalar = self.keys
        if x.offsets is not None:
            given = x.offsets[item]
            offset = k.lift(k.index(given)) if known(given) is None else known(given)
            self.offset = k.assume(k.minimum(k.maximum(offset, -queries), self.keys), -queries, self.keys)
        self.limit = self.stop(queries - 1)

    def stop(self, query: Scalar) -> Scalar:
        """How many keys a query sees."""
        if not self.causal:
            return self.keys
        return k.minimum(k.maximum(self.offset + query + 1, 0), self.keys)

    def first(self, key: Scalar) -> Scalar:
        """The first query that sees a key."""
        return k.maximum(key - self.offset, 0) if self.causal else 0


def share(part: Scalar, parts: int, length: Scalar, unit: int) -> tuple[Scalar, Scalar]:
    """Where one of so many near-equal parts of `length` starts, at a multiple of `unit`, and stops."""
    if parts == 1:
        return 0, length
    each = k.lift(extents.ceil_div(k.index(length), parts * unit))
    start = k.assume(part * each, 0, extents.bounds(k.index(part * each))[1]) * unit
    return start, k.minimum(start + each * unit, length)


def turn_of(block: Scalar, turn: Scalar, blocks: int) -> Scalar:
    """Which share of the work a block takes. Shares are dealt back and forth, to even out falling lengths."""
    return turn * blocks + block + turn % 2 * (blocks - 1 - 2 * block)


class Rows:
    """The queries of all the heads that share one key head, as rows of one matrix, in order of position."""

    def __init__(self, query: Attention, item: Scalar, head: Scalar, group: Any = None) -> None:
        """With a smaller `group`, the rows come from only so many heads, and `head` counts such groups."""
        self.item, self.head, self.group = item, head, k.lift(group or query.group)
        self.key_head = head // k.lift(query.group // (group or query.group))
        self.count = self.group * k.lift(query.queries)

    def position(self, row: Scalar) -> Scalar:
        return row // self.group

    def at(self, row: Scalar, *rest: Scalar, before: Scalar = 0) -> tuple[Scalar, ...]:
        """A row's index in `q` and its like, in an array that has some items `before` the first."""
        return before + self.item, self.head * self.group + row % self.group, self.position(row), *rest

    def key(self, *rest: Scalar) -> tuple[Scalar, ...]:
        return self.item, self.key_head, *rest
