"""A matrix product on a GPU: its operands are laid out to suit a tiling's kernel, and its parts are added."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from accy.base import dtypes, extents
from accy.kernel.hardware import Target
from accy.kernel.matrix import TILE_BYTES
from accy.library.family import Instance, Sink, Source
from accy.library.matmul import gpu_scalar, gpu_swizzled, gpu_tiles, gpu_vendor, gpu_warp, gpu_warpgroup
from accy.library.matmul.gpu_choice import ranked
from accy.library.matmul.gpu_scalar import ScalarTiling
from accy.library.matmul.gpu_swizzled import SwizzledTiling
from accy.library.matmul.gpu_tiles import Tiling
from accy.library.matmul.gpu_times import stored
from accy.library.matmul.gpu_vendor import CublasLt
from accy.library.matmul.gpu_warp import WarpTiling
from accy.library.matmul.gpu_warpgroup import WarpgroupTiling
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

# How often each element of an operand must be used to repay copying it into a better layout first.
_REUSE_TO_TRANSPOSE, _REUSE_TO_PAD = 3000, 512
# Up to this, the time goes into reading it.
_LITTLE_REUSE = 32

# Tuning tries so many of the likeliest tilings.
_TUNED_TILINGS = 10


def schedules(query: BatchedProduct, target: Target) -> Iterator[Tiling | CublasLt]:
    yield from itertools.islice(ranked(query, target), _TUNED_TILINGS)
    if gpu_vendor.serves(query, target):
        yield CublasLt()


def expand(query: BatchedProduct, tiling: Tiling | CublasLt, target: Target, a: Node, b: Node) -> list[Node]:
    if isinstance(tiling, CublasLt):
        return build.results(p.custom_call(a, b, instance=_by_vendor(query, target)))[:1]
    a, b = _rearranged(query, target, tiling, a, b)
    (result,) = build.results(p.custom_call(a, b, instance=instance(query, target, tiling)))
    if tiling.parts > 1:
        parts = build.reshape(result, (query.batch, tiling.parts, query.m, query.n))
        result = build.reduce(parts, "add", [1])
    return [build.convert(result, query.result_dtype)]


@functools.lru_cache(maxsize=256)
def instance(query: BatchedProduct, target: Target, tiling: Tiling) -> Instance:
    name = "gpu_scalar_product" if isinstance(tiling, ScalarTiling) else "gpu_tensor_product"
    if tiling.parts > 1:
        query = replace(query, result_dtype=dtypes.widened(query.dtype), batch=query.batch * tiling.parts)
    m, n = extents.estimate(query.m), extents.estimate(query.n)
    reads: tuple[float, ...] = math.ceil(n / tiling.columns), math.ceil(m / tiling.rows)
    # An operand that is computed cannot be copied asynchronously, and stalls every step. That is still better
    # than storing it if it is used so little that memory is the limit.
    if "copy_async" in target.features:
        reads = tuple(
            count if other <= _LITTLE_REUSE else math.inf for count, other in zip(reads, (n, m), strict=True)
        )
    return Instance(name, functools.partial(_body, query, target), tiling, (query.result,), reads)


@functools.lru_cache(maxsize=256)
def _by_vendor(query: BatchedProduct, target: Target) -> Instance:
    whole = next(tiling for tiling in ranked(query, target) if tiling.parts == 1)
    body = functools.partial(gpu_vendor.product, query.tf32, functools.partial(_body, query, target, whole))
    results = query.result, gpu_vendor.ROOM
    return Instance("vendor_product", body, CublasLt(), results, (math.inf, math.inf), buffers=2)


def _rearranged(query: BatchedProduct, target: Target, tiling: Tiling, a: Node, b: Node) -> Iterator[Node]:
    """The operands, each stored anew if the kernel needs that, or uses it often enough to gain by it."""
    for x, layout, k_axis, other in zip((a, b), stored(query), (2, 1), (query.n, query.m), strict=True):
        reuse = extents.estimate(other) if query.batch == 1 else 0
        if "copy_async" not in target.features and layout.alignment < 16 and reuse >= _REUSE_TO_PAD:
            x = _in_whole_tiles(x, k_axis, tiling)
        elif isinstance(tiling, ScalarTiling) and tiling.by_step and reuse >= _REUSE_TO_TRANSPOSE:
            x = _stored(x, 3 - k_axis, 1) if layout.k_major else x
        elif isinstance(tiling, WarpgroupTiling) and layout.must_be_copied(tiling, x.dtype):
            axis = k_axis if layout.k_major or not tiling.transposes(x.dtype) else 3 - k_axis
            x = _stored(x, axis, TILE_BYTES // x.dtype.itemsize)
        yield x


def _stored(x: Node, axis: int, unit: int) -> Node:
    """In runs along `axis`, which start at multiples of `unit`."""
    roomy = build.pad_axis(build.move_axis(x, axis, 2), 2, 0, unit * extents.ceil_div(x.shape[axis], unit))
    return build.move_axis(build.slice_axis(p.materialize(roomy), 2, 0, x.shape[axis]), 2, axis)


def _in_whole_tiles(x: Node, k_axis: int, tiling: Tiling) -> Node:
    """With a row for each step along k, and padded with zeros: its loads are then wide, and test no edges."""
    x = build.move_axis(x, k_axis, 1)
    for axis, unit in ((1, tiling.depth), (2, tiling.rows if k_axis == 2 else tiling.columns)):
        x = build.pad_axis(x, axis, 0, unit * extents.ceil_div(x.shape[axis], unit))
    return build.move_axis(p.materialize(x), 1, k_axis)


def _body(query: BatchedProduct, target: Target, tiling: Tiling, out: Sink, a: Source, b: Source) -> None:
    """Only now is it known how the operands lie. `query` has a matrix in its batch for each part of k."""
    first, second = gpu_tiles.factors(a, b)
    flips = isinstance(tiling, WarpgroupTiling) and tiling.flipped
    left, right = (second, first) if flips else (first, second)
    lengths = tiling.rows, tiling.columns
    if isinstance(tiling, WarpgroupTiling) and not all(map(tiling.can_read, (left, right), lengths)):
        others = ranked(replace(query, k=extents.ceil_div(query.k, tiling.parts), steady=False), target)
        tiling = replace(next(x for x in others if x.parts == 1), parts=tiling.parts)
    match tiling:
        case ScalarTiling():
            gpu_scalar.product(tiling, query.m, query.n, out, first, second)
        case WarpTiling():
            gpu_warp.product(tiling, query.result_dtype, out, first, second)
        case SwizzledTiling():
            gpu_swizzled.product(tiling, query.result_dtype, out, first, second)
        case WarpgroupTiling():
            gpu_warpgroup.product(tiling, query.result_dtype, out, left, right)
