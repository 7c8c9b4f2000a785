"""Scaled dot-product attention."""

from __future__ import annotations

import operator

import accy
from accy import Array
from accy.array.context import current
from accy.array.core import node_of, wrap
from accy.array.lengths import is_known
from accy.array.named import arranged, lengths_by_name, listed, position, with_names
from accy.array.operation import operation
from accy.array.promotion import common_shape, converted, inexact, result_type, stretched
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError


@operation(names="own")
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    query_offset: Array | int | None = None,
    scale: Array | float | None = None,
    query_axis: str = "query",
    key_axis: str = "key",
    dim_axis: str = "dim",
) -> Array:
    """softmax(q·kᵀ × scale)·v, on arrays of shape (..., heads, length, dim) or with the three named axes.

    Query head h uses key head h // group. `scale` defaults to 1/√dim. True in a bool `mask` is visible, and
    a float one is added. If `causal`, query i sees the keys up to `query_offset + i`, where the offset is a
    scalar or has the batch's shape. A query that sees no key gives zeros.
    """
    offset = None if query_offset is None else accy.asarray(query_offset)
    others = [x for x in (q, k, mask, offset) if x is not None]
    if not any(x.names for x in (*others, v)):
        per_head = offset[..., None] if offset is not None and offset.ndim else offset
        return _positional(q, k, v, mask, causal, per_head, scale)

    for x, needed in ((q, query_axis), (q, dim_axis), (k, key_axis), (k, dim_axis), (v, key_axis)):
        position(x, needed)
    # The last axis of the values is `dim_axis`, of any length, or else one that the others lack, if any.
    names, known = v.names or (), lengths_by_name(others)
    feature = dim_axis if dim_axis in names else next((x for x in names if x not in known), dim_axis)
    shared = lengths_by_name([*others, v.sum(feature) if feature in names else v])
    batch = [name for name in shared if name not in (query_axis, key_axis, dim_axis)]
    q, k = arranged(q, [*batch, query_axis, dim_axis]), arranged(k, [*batch, key_axis, dim_axis])
    mask = None if mask is None else arranged(mask, [*batch, query_axis, key_axis])
    offset = None if offset is None else arranged(offset, batch)
    result = _positional(q, k, arranged(v, [*batch, key_axis, feature]), mask, causal, offset, scale)
    result = with_names(result, [*batch, query_axis, feature])
    return result if feature in names else result[{feature: 0}]


def _positional(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: bool,
    offset: Array | None,
    scale: Array | float | None,
) -> Array:
    """Checks the operands, and gives them one dtype and one batch shape. `offset` has an axis for heads."""
    given = listed([q, k, v])
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            f"attention needs (..., queries, dim), (..., keys, dim) and (..., keys, any), but got {given}"
        )
    if q.ndim == k.ndim == v.ndim == 2:
        return _positional(q[None], k[None], v[None], mask, causal, offset, scale)[0]
    shared = common_shape([k.shape[:-2], v.shape[:-2], (1,)])
    batch = shared and common_shape([q.shape[:-3], shared[:-1]])
    if shared is None or batch is None:
        raise ShapeError(f"attention needs batch axes that broadcast, but got {given}")
    key_heads, (queries, dim), keys = shared[-1], q.shape[-2:], k.shape[-2]
    heads = q.shape[-3] if q.ndim > 2 and q.shape[-3] != 1 else key_heads
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ShapeError(f"attention needs query heads in a multiple of the key heads, but got {given}")

    scores = (*batch, heads, queries, keys)
    if mask is not None and mask.dtype in dtypes.INTEGERS:
        raise DTypeError(
            f"attention's mask is bools (True is visible) or floats to add, but got {listed([mask])}"
        )
    if mask is not None and common_shape([scores, mask.shape]) != scores:
        raise ShapeError(f"attention's mask must broadcast to {scores}, but got {listed([mask])}")
    if offset is None and causal and queries != keys:
        raise ShapeError(f"causal attention on unequal lengths needs query_offset, but got {given}")
    if offset is not None and not causal:
        raise ValueError("attention's query_offset only has a meaning with causal=True")
    if offset is not None and (
        offset.dtype not in dtypes.INTEGERS or common_shape([scores[:-2], offset.shape]) != scores[:-2]
    ):
        raise ShapeError(f"query_offset must be integers that broadcast to the batch {batch}, for {given}")
    if isinstance(scale, Array) and scale.ndim:
        raise ShapeError(f"attention's scale is one number, but got {listed([scale])}; scale q instead")

    if offset is not None and offset.shape[-1:] not in ((), (1,)):  # Named, so a batch axis like the rest.
        q, k, v = (x[..., None, :, :] for x in (q, k, v))
        mask = None if mask is None else mask[..., None, :, :]
        return _positional(q, k, v, mask, causal, offset[..., None], scale)[..., 0, :, :]
    # Kernels are built for one head size and one grouping, which a model never changes.
    for length in (dim, v.shape[-1], *((heads, key_heads) if heads != key_heads else ())):
        if is_known(length):
            operator.index(length)

    dtype = inexact(result_type(q, k, v))
    wide = dtypes.widened(dtype)
    operands = [
        stretched(converted(q, dtype), (*batch, heads, queries, dim)),
        *(stretched(converted(x, dtype), (*batch, key_heads, *x.shape[-2:])) for x in (k, v)),
        stretched(converted(accy.maximum(dim, 1).astype(wide) ** -0.5 if scale is None else scale, wide), ()),
    ]
    if mask is not None:
        operands.append(stretched(mask, scores))
    if offset is not None:
        operands.append(node_of(accy.broadcast_to(converted(offset, dtypes.int64), (*batch, 1))[..., 0]))
    from accy.library.attention.definition import Variant, attend

    variant = Variant(causal, mask is not None, tf32=current().tf32 and dtype == dtypes.float32)
    return wrap(attend(variant, *operands))
