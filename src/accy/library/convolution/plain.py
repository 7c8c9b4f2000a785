"""Convolutions that need no kernel of their own: products of views, and sums or maxima of shifted slices."""

import functools
import math
from collections.abc import Callable, Iterator

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import estimate
from accy.kernel.hardware import Target
from accy.library.convolution.query import Convolution, FilterGradient, InputGradient, Pool
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.windows import Window, folded, padded, shifted, unfolded

# A larger window is left to its definition, which loops over it.
_MOST_SLICES = 49

# With fewer channels than this to a group, having the channels last gives no long runs.
_FEW_CHANNELS = 8

# An image with fewer places than this leaves too much of a product's tiles empty.
_FEWEST_PLACES = 512


def if_few_slices(query: Convolution | Pool, target: Target) -> Iterator[str]:
    if query.taps <= _MOST_SLICES and (isinstance(query, Pool) or query.is_depthwise):
        yield "fused"


def depthwise(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    w, terms = build.reshape(build.widen(w), (query.groups, query.taps)), []
    for tap, part in enumerate(shifted(padded(x, 2, query.windows, 0), 2, query.windows)):
        weight = build.reshape(build.slice_axis(w, 1, tap, 1), (query.groups,))
        terms.append(build.widen(part) * build.broadcast(weight, part.shape, (1,)))
    return [build.convert(sum(terms[1:], terms[0]), query.dtype)]


def if_patches(query: Convolution, target: Target) -> Iterator[str]:
    """Large windows that tile the input. A slab would gather a plane for each of their elements."""
    tiling = all(window == Window(window.size, stride=window.size) for window in query.windows)
    if tiling and query.groups == 1 and query.taps > _MOST_SLICES:
        yield "product"


def patches(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    rank, depth = len(query.windows), query.channels * query.taps
    x = build.move_axis(unfolded(x, 2, query.windows), 1, 1 + rank)
    count = extents.size(x.shape[1 : 1 + rank])
    x, w = build.reshape(x, (query.batch * count, depth)), build.reshape(w, (query.filters, depth))
    y = p.dot_general(x, w, batch=((), ()), contract=((1,), (1,)), dtype=query.dtype, tf32=False)
    return [build.transpose(build.reshape(y, (query.batch, count, query.filters)), (0, 2, 1))]


def if_few_places(query: Pool, target: Target) -> Iterator[str]:
    """Windows as wide as the image, as in global pooling, are runs of memory."""
    if (last := query.windows[-1]).size == query.lengths[-1] and last.before == last.after == 0:
        yield "fused"


def reduced(query: Pool, schedule: str, target: Target, x: Node) -> list[Node]:
    def total(x: Node, combine: str) -> Node:
        return build.reduce(
            build.widen(unfolded(x, 2, query.windows)), combine, range(x.ndim, 2 * x.ndim - 2)
        )

    return _pool(query, x, total)


def pooled(query: Pool, schedule: str, target: Target, x: Node) -> list[Node]:
    def total(x: Node, combine: str) -> Node:
        parts = map(build.widen, shifted(x, 2, query.windows))
        return functools.reduce(functools.partial(build.elementwise, combine), parts)

    return _pool(query, x, total)


def _pool(query: Pool, x: Node, total: Callable[[Node, str], Node]) -> list[Node]:
    largest = query.function == "max_pool"
    x = padded(x, 2, query.windows, dtypes.limits(x.dtype)[0] if largest else 0)
    return [build.convert(total(x, "maximum") if largest else total(x, "add") / query.taps, query.dtype)]


def _product(query: Convolution, a: Node, b: Node, contract: tuple[p.Axes, p.Axes], dtype: DType) -> Node:
    """The axes of a stack come first, and each matrix has one axis that is not contracted."""
    stack = tuple(range(a.ndim - 1 - len(contract[0])))
    return p.dot_general(a, b, batch=(stack, stack), contract=contract, dtype=dtype, tf32=query.tf32)


def _has_long_planes(query: Convolution, target: Target) -> bool:
    """Whether a GPU can multiply its images as they are, with the channels first."""
    places = extents.size(query.results[0].shape[2:])
    aligned = places * query.dtype.itemsize % target.vector_bytes == 0
    return aligned and estimate(places) >= _FEWEST_PLACES and query.groups == 1 and not query.channels_last


def if_pointwise(query: Convolution, target: Target) -> Iterator[str]:
    if query.is_pointwise and _has_long_planes(query, target):
        yield "product"


def pointwise(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    x = build.reshape(x, (query.batch, query.channels, extents.size(query.lengths)))
    w = build.broadcast(build.reshape(w, w.shape[:2]), (query.batch, *w.shape[:2]))
    return [_product(query, w, x, ((2,), (1,)), query.dtype)]


def if_few_channels(query: InputGradient, target: Target) -> Iterator[str]:
    forward = query.convolution
    overlaps = math.prod(window.overlaps for window in forward.windows)
    in_order = forward.groups == 1 or not (target.gpu and forward.channels_last)
    if estimate(forward.channels) < _FEW_CHANNELS and overlaps <= _MOST_SLICES and in_order:
        yield "folded"


def input_gradient(query: InputGradient, schedule: str, target: Target, w: Node, change: Node) -> list[Node]:
    """The gradient of every window, with the channels first, and then the sum of those that overlap."""
    forward, (batch, _, *places) = query.convolution, change.shape
    stack = (batch, forward.groups, forward.filters)
    weights = (*stack, forward.channels * forward.taps)
    w = build.broadcast(build.reshape(w, weights[1:]), weights)
    change = build.reshape(change, (*stack, extents.size(places)))
    shares = _product(forward, w, change, ((2,), (2,)), dtypes.widened(query.dtype))
    sizes = (window.size for window in forward.windows)
    shares = build.reshape(shares, (*query.results[0].shape[:2], *sizes, *places))
    return [build.convert(folded(shares, 2, forward.windows, forward.lengths), query.dtype)]


def if_long_planes(query: FilterGradient, target: Target) -> Iterator[str]:
    forward = query.convolution
    if _has_long_planes(forward, target) and forward.channels % target.lanes(query.dtype.itemsize) == 0:
        yield "product"


def filter_gradient(
    query: FilterGradient, schedule: str, target: Target, x: Node, change: Node
) -> list[Node]:
    """The result's gradient is read as it lies, and so is the input unless the window moves over it."""
    forward, count = query.convolution, extents.size(change.shape[2:])
    change = build.reshape(change, (forward.batch, forward.filters, count))
    if forward.is_pointwise:
        x = build.reshape(x, (*x.shape[:2], count))
        return [_product(forward, change, x, ((0, 2), (0, 2)), query.dtype)]
    x = p.materialize(padded(build.move_axis(x, 1, x.ndim - 1), 1, forward.windows, 0))
    x = unfolded(x, 1, forward.windows)
    x = build.reshape(x, (forward.batch, count, forward.taps * forward.channels))
    total = _product(forward, change, x, ((0, 2), (0, 1)), query.dtype)
    total = build.reshape(total, (forward.filters, forward.taps, forward.channels))
    return [build.transpose(total, (0, 2, 1))]
