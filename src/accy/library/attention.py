"""Scaled dot-product attention."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query
from accy.tensor import build
from accy.tensor.node import Node, Type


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

    @property
    def operands(self) -> tuple[Type, ...]:
        rows = (self.batch, self.heads, self.queries)
        return (
            Type(self.dtype, (*rows, self.dim)),
            *(
                Type(self.dtype, (self.batch, self.key_heads, self.keys, n))
                for n in (self.dim, self.value_dim)
            ),
            Type(dtypes.widened(self.dtype), ()),
            *([] if self.mask_dtype is None else [Type(self.mask_dtype, (*rows, self.keys))]),
            *([Type(dtypes.int64, (self.batch,))] if self.causal else []),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.batch, self.heads, self.queries, self.value_dim)),)

    @property
    def is_valid(self) -> bool:
        return self.dtype in dtypes.FLOATS and self.key_heads != 0 and self.heads % self.key_heads == 0


def _pose(
    node: Node, q: Node, k: Node, v: Node, scale: Node, *rest: Node, causal: bool, masked: bool, **_: Any
) -> Problem | None:
    if scale.ndim or (causal and rest[-1].shape[-1:] not in ((), (1,))):
        return None
    (*batch, heads, queries, dim), (key_heads, keys, value_dim) = q.shape, v.shape[-3:]
    mask_dtype = rest[0].dtype if masked else None
    query = Attention(
        q.dtype, extents.size(batch), heads, key_heads, queries, keys, dim, value_dim, causal, mask_dtype
    )
    shapes = [(*q.shape[:-1], keys)] * masked + [(*batch, 1)] * causal
    return Problem(query, [q, k, v, scale, *map(build.broadcast, rest, shapes)])


FAMILY = Family("attention", Attention, {"attention": _pose})
