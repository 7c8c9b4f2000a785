"""The kernels that the fuser generates from an op's definition, as descriptors.

The compiler has no use for these: it inlines the definition, which then fuses with its neighbours too.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

import accy
from accy import Array, image, linalg, nn, random, sparse, spatial
from accy.array import tracing
from accy.array.core import node_of, wrap
from accy.base.dtypes import ALL, FLOATS, HALVES, NUMBERS, uint8, uint32
from accy.kernel.hardware import Target
from accy.library.activation import Activation, Fused
from accy.library.attention import Attention
from accy.library.convolution.query import Convolution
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
from accy.library.sparse import Sparse
from accy.library.spatial import Spatial
from accy.library.stencil import Stencil
from accy.nn import windows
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


def _reduction(x: Array, *, query: Reduction) -> Array:
    return wrap(p.reduce(node_of(x), combine=query.combine, axes=(1,)))


def _filter(x: Array, mask: Array, fill: Array, *, query: Filter) -> tuple[Array, Array]:
    return accy.compact(x, mask, size=query.size, fill_value=fill)


def _histogram(x: Array, edges: Array, weights: Array) -> Array:
    return accy.histogram(x, edges, weights=weights)[0]


def _scatter(table: Array, indices: Array, updates: Array, *, query: Scatter | ScatterAdd) -> Array:
    combine = query.combine if isinstance(query, Scatter) else "add"
    return wrap(p.scatter(*map(node_of, (table, updates, indices)), axes=(0,), combine=combine, unique=False))


_SEGMENT_OPS = {"add": accy.segment_sum, "maximum": accy.segment_max, "minimum": accy.segment_min}


def _segmented(data: Array, index: Array, *, query: Segmented) -> Array:
    segments: Any = {"offsets": index} if query.ragged else {"ids": index, "num_segments": query.segments}
    return _SEGMENT_OPS[query.combine](data, **segments)


def _sparse(indptr: Array, indices: Array, data: Array, x: Array) -> Array:
    return sparse.CSR(data, indices, indptr, (indptr.size - 1, x.shape[0])) @ x


def _factor(*operands: Array, query: Factor) -> Array:
    options = {"lower": query.lower, "unit_diagonal": query.unit_diagonal}
    return getattr(linalg, query.function)(*operands, **options if "triangular" in query.function else {})


def _image(x: Array, *, query: Image) -> Array:
    if query.function == "resize":
        return image.resize(x, query.values, axes=(1, 2), antialias=query.antialias)
    return image.gaussian_blur(x, query.values, axes=(1, 2))


def _generated(target: str, allowed: Collection[Any], function: Callable[..., Any]) -> Descriptor:
    return Descriptor(target, 1, allowed, lambda *_: ["inlined"], functools.partial(traced, function))


GENERATED: dict[type, Descriptor] = {
    Activation: _generated("activation", FLOATS, _activation),
    Fused: _generated("gated_activation", FLOATS, lambda a, b, query: getattr(nn, query.function)(a, b)),
    Attention: _generated("plain_attention", FLOATS, _attention),
    Convolution: _generated(
        "product_convolution",
        FLOATS,
        lambda x, w, query: windows.as_product(x, w, query.windows, query.groups),
    ),
    Layout: _generated("fused_transpose", ALL, lambda x, query: accy.permute_dims(x, query.axes)),
    Reduction: _generated("reduce", ALL, _reduction),
    RowNormalization: _generated("row_normalization", FLOATS, _row_normalization),
    CrossEntropy: _generated("cross_entropy", FLOATS, nn.cross_entropy),
    Gather: _generated("gather", ALL, nn.embedding),
    Scatter: _generated("scatter", ALL, _scatter),
    ScatterAdd: _generated("scatter_add", NUMBERS, _scatter),
    Filter: _generated("scan_filter", ALL, _filter),
    Histogram: _generated("scatter_histogram", FLOATS - HALVES, _histogram),
    Segmented: _generated("scatter_segments", NUMBERS, _segmented),
    Random: _generated("random_words", {uint32}, lambda key, query: random.bits(key, query.count)),
    Sparse: _generated("csr_product", NUMBERS, _sparse),
    Factor: _generated("column_sweep", FLOATS, _factor),
    Spatial: _generated("sample_grid", FLOATS, spatial.sample_grid),
    Image: _generated("separable_filter", FLOATS | {uint8}, _image),
    Stencil: _generated("stencil", NUMBERS, lambda x, taps, query: accy.stencil(x, taps, mode=query.mode)),
}
