"""Convolution, its gradients, and pooling.

Where no kernel answers, as for most on a GPU, a convolution is left to its definition. That is a matrix
product that reads its windows as a view of the input, with the channels last.
"""

import functools
import itertools
from typing import Any

from accy.base import dtypes
from accy.base.extents import Extent
from accy.library.convolution import (
    cpu,
    cpu_banded,
    cpu_depthwise,
    cpu_gradient,
    cpu_winograd,
    gpu_direct,
    gpu_winograd,
    plain,
)
from accy.library.convolution.query import Convolution, FilterGradient, Gradient, InputGradient, Pool
from accy.library.family import Descriptor, Family, Problem
from accy.tensor.node import Node
from accy.tensor.windows import Window

# How many nodes before a convolution are searched for another layer.
_MOST_BETWEEN_LAYERS = 64

_EXAMPLE = Convolution(dtypes.float32, 8, 64, 64, (56, 56), (Window(3, before=1, after=1),) * 2)


def _query(
    x: Node, w: Node, *, windows: tuple[Window, ...], groups: Extent, tf32: bool, **_: Any
) -> Convolution:
    lengths = x.shape[0], w.shape[1], w.shape[0] // groups, x.shape[2:]
    return Convolution(x.dtype, *lengths, windows, groups, tf32, _follows_a_layer(x))


def _follows_a_layer(x: Node) -> bool:
    nearest = [x]
    for node in itertools.islice(nearest, _MOST_BETWEEN_LAYERS):
        nearest += node.operands
    return any(node.op == "materialize" or "windows" in node.params for node in nearest)


def _pose(node: Node, x: Node, w: Node, **params: Any) -> Problem:
    return Problem(_query(x, w, **params), [x, w])


def _pose_gradient(
    kind: type[Gradient], node: Node, x: Node, w: Node, change: Node, **params: Any
) -> Problem:
    return Problem(kind(x.dtype, _query(x, w, **params)), [(w, x)[kind.of], change])


def _pose_pool(node: Node, x: Node, *, name: str, windows: tuple[Window, ...], **_: Any) -> Problem | None:
    query = Pool(x.dtype, name, x.shape[0], x.shape[1], x.shape[2:], windows)
    return Problem(query, [x]) if query.results == node.types else None  # Integers average to floats.


_FLOATS, _SINGLE, _CPU, _GPU = dtypes.FLOATS, [dtypes.float32], ["cpu"], ["gpu"]

FAMILY = Family(
    "convolution",
    Convolution,
    {"conv": _pose},
    [
        Descriptor("patch_convolution", 1, _FLOATS, plain.if_patches, plain.patches, _CPU),
        Descriptor("winograd_convolution", 1, _FLOATS, cpu_winograd.schedules, cpu_winograd.expand, _CPU),
        Descriptor(
            "dilated_winograd", 1, _FLOATS, cpu_winograd.if_dilated, cpu_winograd.expand_dilated, _CPU
        ),
        Descriptor("depthwise_convolution", 1, _FLOATS, cpu_depthwise.schedules, cpu_depthwise.expand, _CPU),
        Descriptor("banded_convolution", 1, _FLOATS, cpu_banded.schedules, cpu_banded.expand, _CPU),
        Descriptor("slab_convolution", 1, _FLOATS, cpu.schedules, cpu.expand, _CPU, _EXAMPLE),
        Descriptor("direct_convolution", 1, _FLOATS, gpu_direct.schedules, gpu_direct.expand, _GPU),
        Descriptor("sliced_convolution", 1, _FLOATS, plain.if_few_slices, plain.depthwise),
        Descriptor("fused_winograd", 1, _SINGLE, gpu_winograd.schedules, gpu_winograd.expand, _GPU),
        Descriptor("pointwise_convolution", 1, _FLOATS, plain.if_pointwise, plain.pointwise, _GPU),
    ],
    [
        Descriptor(
            "prepared_winograd", 1, _FLOATS, cpu_winograd.if_worth_transforming, cpu_winograd.expand, _CPU
        ),
    ],
)
INPUT_GRADIENT = Family(
    "input gradient",
    InputGradient,
    {"conv_input_gradient": functools.partial(_pose_gradient, InputGradient)},
    [Descriptor("folded_gradient", 1, _FLOATS, plain.if_few_channels, plain.input_gradient)],
)
FILTER_GRADIENT = Family(
    "filter gradient",
    FilterGradient,
    {"conv_filter_gradient": functools.partial(_pose_gradient, FilterGradient)},
    [
        Descriptor("slab_gradient", 1, _FLOATS, cpu_gradient.schedules, cpu_gradient.expand, _CPU),
        Descriptor(
            "winograd_gradient", 1, _SINGLE, gpu_winograd.schedules, gpu_winograd.expand_gradient, _GPU
        ),
        Descriptor("direct_gradient", 1, _FLOATS, gpu_direct.schedules, gpu_direct.expand_gradient, _GPU),
        Descriptor("product_gradient", 1, _FLOATS, plain.if_long_planes, plain.filter_gradient, _GPU),
    ],
)
POOL = Family(
    "pooling",
    Pool,
    {"max_pool": _pose_pool, "avg_pool": _pose_pool},
    [
        Descriptor("reduced_pool", 1, dtypes.NUMBERS, plain.if_few_places, plain.reduced),
        Descriptor("turned_pool", 1, _FLOATS, cpu_depthwise.schedules, cpu_depthwise.expand, _CPU),
        Descriptor("slab_pool", 1, _FLOATS, cpu.schedules, cpu.expand, _CPU),
        Descriptor("sliced_pool", 1, dtypes.NUMBERS, plain.if_few_slices, plain.pooled),
    ],
)
