"""The kernels that the fuser generates from an op's definition, as descriptors.

The compiler has no use for these: it inlines the definition, which then fuses with its neighbours too.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

import accy
from accy import Array, image, linalg, nn, random, spatial
from accy.array import tracing
from accy.array.core import node_of, wrap
from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.kernel.hardware import Target
from accy.library import activation, factor, rows
from accy.library.activation import Activation, Fused
from accy.library.attention import Attention
from accy.library.factor import Factor
from accy.library.family import Descriptor, Query
from accy.library.filter import Filter
from accy.library.histogram import Histogram
from accy.library.image import Image
from accy.library.indexing import Gather, Scatter, ScatterAdd
from accy.library.layout import Layout
from accy.library.random import Random
from accy.library.reduction import Reduction
from accy.library.rows import CrossEntropy, RowNormalization
from accy.library.segmented import Segmented
from accy.library.spatial import Spatial
from accy.library.stencil import Stencil
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node


def traced(function: Callable[..., Any], query: Query, _: Any, target: Target, *operands: Node) -> list[Node]:
    """An expansion by a function of Arrays, which also gets the query if it has a parameter of that name."""
    if "query" in inspect.signature(function).parameters:
        function = functools.partial(function, query=query)
    recorded = tracing.trace(function, *map(wrap, operands))
    closure = [p.constant(value=np.array(x)) for x in recorded.captured]
    return inline(recorded.program, [*operands, *closure])


def _activation(x: Array, *, query: Activation) -> Array:
    if query.function == "gelu_tanh":
        return nn.gelu(x, approximate=True)
    return getattr(accy if query.function == "tanh" else nn, query.function)(x)


def _attention(q: Array, k: Array, v: Array, scale: Array, *rest: Array, query: Attention) -> Array:
    mask, offset = None if query.mask_dtype is None else rest[0], rest[-1] if query.causal else None
    return nn.attention(q, k, v, mask=mask, causal=query.causal, query_offset=offset, scale=scale)


def _row_normalization(x: Array, *factors: Array, query: RowNormalization) -> Array:
    named = dict(zip(["weight"] * query.weight + ["bias"] * query.bias, factors, strict=True))
    return getattr(nn, query.function)(x, **named, **{"eps": query.eps} if "norm" in query.function else {})


def _is_row_normalization(query: RowNormalization) -> bool:
    allowed = {"rms_norm": not query.bias, "layer_norm": True}
    return query.function in rows.FUNCTIONS and allowed.get(query.function, not (query.weight or query.bias))


def _combines(query: Any) -> bool:
    return query.combine in REDUCTIONS and query.dtype in ELEMENTWISE[query.combine].dtypes


def _scatter(table: Array, indices: Array, updates: Array, *, query: Scatter | ScatterAdd) -> Array:
    combine = query.combine if isinstance(query, Scatter) else "add"
    return wrap(p.scatter(*map(node_of, (table, updates, indices)), axes=(0,), combine=combine, unique=False))


_SEGMENT_OPS = {"add": accy.segment_sum, "maximum": accy.segment_max, "minimum": accy.segment_min}


def _segmented(data: Array, index: Array, *, query: Segmented) -> Array:
    segments: Any = {"offsets": index} if query.ragged else {"ids": index, "num_segments": query.segments}
    return _SEGMENT_OPS[query.combine](data, **segments)


def _factor(*operands: Array, query: Factor) -> Array:
    options = {"lower": query.lower, "unit_diagonal": query.unit_diagonal}
    return getattr(linalg, query.function)(*operands, **options if "triangular" in query.function else {})


def _image(x: Array, *, query: Image) -> Array:
    if query.function == "resize":
        return image.resize(x, query.values, axes=(1, 2), antialias=query.antialias)
    return image.gaussian_blur(x, query.values, axes=(1, 2))


def _generated(
    target: str, allowed: Collection[Any], function: Callable[..., Any], holds: Callable[[Any], bool] = bool
) -> Descriptor:
    def schedules(query: Query, _: Target) -> list[str]:
        return ["inlined"] if holds(query) else []

    return Descriptor(target, 1, allowed, schedules, functools.partial(traced, function))


GENERATED: dict[type, Descriptor] = {
    Activation: _generated(
        "activation", dtypes.FLOATS, _activation, lambda q: q.function in activation.FUNCTIONS
    ),
    Fused: _generated(
        "gated_activation",
        dtypes.FLOATS,
        lambda gate, value, query: getattr(nn, query.function)(gate, value),
        lambda q: q.function in activation.GATED,
    ),
    Attention: _generated("plain_attention", dtypes.FLOATS, _attention, lambda q: q.heads % q.key_heads == 0),
    Layout: _generated(
        "transpose",
        dtypes.ALL,
        lambda x, query: accy.permute_dims(x, query.axes),
        lambda q: sorted(q.axes) == list(range(len(q.shape))),
    ),
    Reduction: _generated(
        "reduce",
        dtypes.ALL,
        lambda x, query: wrap(p.reduce(node_of(x), combine=query.combine, axes=(1,))),
        _combines,
    ),
    RowNormalization: _generated(
        "row_normalization", dtypes.FLOATS, _row_normalization, _is_row_normalization
    ),
    CrossEntropy: _generated("cross_entropy", dtypes.FLOATS, nn.cross_entropy),
    Gather: _generated("gather", dtypes.ALL, nn.embedding),
    Scatter: _generated("scatter", dtypes.ALL, _scatter, lambda q: q.combine is None or _combines(q)),
    ScatterAdd: _generated("scatter_add", dtypes.NUMBERS, _scatter),
    Filter: _generated(
        "scan_filter",
        dtypes.ALL,
        lambda x, mask, fill, query: accy.compact(x, mask, size=query.size, fill_value=fill),
    ),
    Histogram: _generated(
        "scatter_histogram",
        {dtypes.float32, dtypes.float64},
        lambda x, edges, weights: accy.histogram(x, edges, weights=weights)[0],
    ),
    Segmented: _generated(
        "scatter_segments", dtypes.NUMBERS, _segmented, lambda q: q.combine in _SEGMENT_OPS
    ),
    Random: _generated("random_words", {dtypes.uint32}, lambda key, query: random.bits(key, query.count)),
    Factor: _generated("column_sweep", dtypes.FLOATS, _factor, lambda q: q.function in factor.FUNCTIONS),
    Spatial: _generated("sample_grid", dtypes.FLOATS, spatial.sample_grid, lambda q: bool(q.lengths)),
    Image: _generated(
        "separable_filter",
        dtypes.FLOATS | {dtypes.uint8},
        _image,
        lambda q: q.function in ("resize", "gaussian_blur"),
    ),
    Stencil: _generated(
        "stencil",
        dtypes.NUMBERS,
        lambda x, weights, query: accy.stencil(x, weights, mode=query.mode),
        lambda q: 1 <= len(q.taps) == len(q.lengths) <= 3 and q.mode in ("zero", "edge", "wrap", "valid"),
    ),
}
