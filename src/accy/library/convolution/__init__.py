"""Convolution and pooling.

On a GPU a convolution is left to its definition, which is a matrix product that reads its windows as a view
of the input, with the channels last. Windows over single channels are sums or maxima of shifted slices.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.library.convolution import cpu
from accy.library.convolution.query import Convolution, FilterGradient, Pool
from accy.library.family import Descriptor, Family, Problem
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.windows import Window, padded, shifted, unfolded

# A larger window is left to its definition, which loops over it.
_MOST_SLICES = 49

# A product over fewer places than this is mostly the writing of its result.
_FEWEST_PLACES = 128

_EXAMPLE = Convolution(dtypes.float32, 8, 64, 64, (56, 56), (Window(3, before=1, after=1),) * 2)


def _query(x: Node, w: Node, *, windows: tuple[Window, ...], groups: Extent, **_: Any) -> Convolution:
    return Convolution(x.dtype, x.shape[0], w.shape[1], w.shape[0] // groups, x.shape[2:], windows, groups)


def _pose(node: Node, x: Node, w: Node, **params: Any) -> Problem:
    return Problem(_query(x, w, **params), [x, w])


def _pose_gradient(node: Node, x: Node, w: Node, change: Node, **params: Any) -> Problem:
    return Problem(FilterGradient(x.dtype, _query(x, w, **params)), [x, change])


def _pose_pool(node: Node, x: Node, *, name: str, windows: tuple[Window, ...], **_: Any) -> Problem | None:
    query = Pool(x.dtype, name, x.shape[0], x.shape[1], x.shape[2:], windows)
    return Problem(query, [x]) if query.results == node.types else None  # Integers average to floats.


def _if_few_slices(query: Convolution | Pool, target: Target) -> Iterator[str]:
    if query.taps <= _MOST_SLICES and (isinstance(query, Pool) or query.channels == query.filters == 1):
        yield "fused"


def _depthwise(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    w, terms = build.reshape(build.widen(w), (query.groups, query.taps)), []
    for tap, part in enumerate(shifted(padded(x, 2, query.windows, 0), 2, query.windows)):
        weight = build.reshape(build.slice_axis(w, 1, tap, 1), (query.groups,))
        terms.append(build.widen(part) * build.broadcast(weight, part.shape, (1,)))
    return [build.convert(sum(terms[1:], terms[0]), query.dtype)]


def _if_patches(query: Convolution, target: Target) -> Iterator[str]:
    """Large windows that tile the input. A slab would gather a plane for each of their elements."""
    tiling = all(window == Window(window.size, stride=window.size) for window in query.windows)
    if tiling and query.groups == 1 and query.taps > _MOST_SLICES:
        yield "product"


def _patches(query: Convolution, schedule: str, target: Target, x: Node, w: Node) -> list[Node]:
    rank, depth = len(query.windows), query.channels * query.taps
    x = build.move_axis(unfolded(x, 2, query.windows), 1, 1 + rank)
    count = extents.size(x.shape[1 : 1 + rank])
    x, w = build.reshape(x, (query.batch * count, depth)), build.reshape(w, (query.filters, depth))
    y = p.dot_general(x, w, batch=((), ()), contract=((1,), (1,)), dtype=query.dtype, tf32=False)
    return [build.transpose(build.reshape(y, (query.batch, count, query.filters)), (0, 2, 1))]


def _if_large_images(query: FilterGradient, target: Target) -> Iterator[str]:
    """Each image's share of the gradient is stored, so it should be no larger than that image's windows."""
    forward = query.convolution
    batch, filters, *places = map(extents.estimate, forward.results[0].shape)
    if (
        forward.groups == 1
        and min(batch, forward.taps) > 1
        and math.prod(places) >= max(filters, _FEWEST_PLACES)
    ):
        yield "product"


def _by_images(query: FilterGradient, schedule: str, target: Target, x: Node, change: Node) -> list[Node]:
    """A product for each image reads both its operands along their rows. One for all would transpose both."""
    forward, count = query.convolution, extents.size(change.shape[2:])
    x = p.materialize(padded(build.move_axis(x, 1, x.ndim - 1), 1, forward.windows, 0))
    x = build.reshape(
        unfolded(x, 1, forward.windows), (forward.batch, count, forward.taps * forward.channels)
    )
    change = build.reshape(change, (forward.batch, forward.filters, count))
    shares = p.dot_general(
        change, x, batch=((0,), (0,)), contract=((2,), (1,)), dtype=dtypes.widened(query.dtype), tf32=False
    )
    total = build.reshape(build.reduce(shares, "add", [0]), (forward.filters, forward.taps, forward.channels))
    return [build.convert(build.transpose(total, (0, 2, 1)), query.dtype)]


def _pooled(query: Pool, schedule: str, target: Target, x: Node) -> list[Node]:
    largest = query.function == "max_pool"
    x = padded(x, 2, query.windows, dtypes.limits(x.dtype)[0] if largest else 0)
    parts = map(build.widen, shifted(x, 2, query.windows))
    total = functools.reduce(functools.partial(build.elementwise, "maximum" if largest else "add"), parts)
    return [build.convert(total if largest else total / query.taps, query.dtype)]


FAMILY = Family(
    "convolution",
    Convolution,
    {"conv": _pose},
    [
        Descriptor("patch_convolution", 1, dtypes.FLOATS, _if_patches, _patches, ["cpu"]),
        Descriptor("slab_convolution", 1, dtypes.FLOATS, cpu.schedules, cpu.expand, ["cpu"], _EXAMPLE),
        Descriptor("sliced_convolution", 1, dtypes.FLOATS, _if_few_slices, _depthwise),
    ],
)
GRADIENT = Family(
    "filter gradient",
    FilterGradient,
    {"conv_filter_gradient": _pose_gradient},
    [Descriptor("gradient_by_images", 1, dtypes.FLOATS, _if_large_images, _by_images, ["cpu"])],
)
POOL = Family(
    "pooling",
    Pool,
    {"max_pool": _pose_pool, "avg_pool": _pose_pool},
    [
        Descriptor("slab_pool", 1, dtypes.FLOATS, cpu.schedules, cpu.expand, ["cpu"]),
        Descriptor("sliced_pool", 1, dtypes.NUMBERS, _if_few_slices, _pooled),
    ],
)
