"""What is asked of the attention family."""

import math
from dataclasses import dataclass, field

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Query
from accy.tensor.node import Type

SHORT = 16
"""With no more queries or keys than this, ordinary products are as fast, and their scores are small."""


@dataclass(frozen=True)
class Attention(Query):
    """The operands are `q`, `k`, `v` and the scale, then any mask, then the offsets if it is causal.

    Query head `h` uses key head `h // (heads // key_heads)`. Query `i` sees keys up to `offset + i`.
    """

    dtype: DType
    batch: Extent
    heads: Extent
    key_heads: Extent
    queries: Extent
    keys: Extent
    dim: Extent
    value_dim: Extent
    causal: bool = False
    mask_dtype: DType | None = None
    hidden: float = field(default=-math.inf, repr=False)
    """The score of a key that a bool mask hides."""
    strict: bool = field(default=False, repr=False)
    """Whether a query that sees nothing gives NaN, as a softmax does, rather than zeros."""

    @property
    def group(self) -> Extent:
        return self.heads // self.key_heads

    @property
    def per_query(self) -> Type:
        return Type(dtypes.widened(self.dtype), (self.batch, self.heads, self.queries))

    @property
    def output(self) -> Type:
        return Type(self.dtype, (*self.per_query.shape, self.value_dim))

    @property
    def operands(self) -> tuple[Type, ...]:
        rows, columns = self.per_query.shape, (self.batch, self.key_heads, self.keys)
        return (
            Type(self.dtype, (*rows, self.dim)),
            Type(self.dtype, (*columns, self.dim)),
            Type(self.dtype, (*columns, self.value_dim)),
            Type(self.per_query.dtype, ()),
            *([] if self.mask_dtype is None else [Type(self.mask_dtype, (*rows, self.keys))]),
            *([Type(dtypes.int64, (self.batch,))] if self.causal else []),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (self.output,)

    @property
    def is_valid(self) -> bool:
        return self.dtype in dtypes.FLOATS and self.key_heads != 0 and self.heads % self.key_heads == 0


@dataclass(frozen=True)
class AttentionWithTotals(Attention):
    """Also gives each query's *top*, about its greatest score, and its *total* of `exp(score - top)`."""

    @property
    def results(self) -> tuple[Type, ...]:
        return self.output, self.per_query, self.per_query


@dataclass(frozen=True)
class AttentionGradient(Attention):
    """The cotangents of `q`, `k` and `v`.

    It also takes that of the output, the tops, the totals, and the *means*: each query's output times its
    cotangent, which is the weighted mean of the cotangents of its weights.
    """

    @property
    def operands(self) -> tuple[Type, ...]:
        return (*super().operands, self.output, *[self.per_query] * 3)

    @property
    def results(self) -> tuple[Type, ...]:
        return super().operands[:3]
