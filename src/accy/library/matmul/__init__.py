"""Matrix products of any shape and layout."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.library.family import Descriptor, Family, Problem
from accy.library.matmul import cpu, cpu_skinny, cpu_tiny, gpu, gpu_small, views
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.primitives import Axes

# With sums no longer than this, a product is elementwise work.
_SHORT_SUM = 4

# On a GPU, so is one of matrices with no side longer than this, which would leave most of any tile empty,
# and one with so few sums of any length.
_TINY, _FEW_ON_GPU = 16, 16

# On a CPU, so are a few long sums over the rows of two narrow tables.
_FEW_SUMS, _LONG_SUM, _NARROW = 36, 64, 8

_EXAMPLE = BatchedProduct(dtypes.bfloat16, dtypes.bfloat16, 1, 2048, 2048, 2048)


@dataclass(frozen=True)
class Tiled:
    splits: int
    """A product with too few tiles to fill the machine is split along k, and its parts are added."""
    tiling: Any


def pose(
    node: Node,
    a: Node,
    b: Node,
    *,
    batch: tuple[Axes, Axes],
    contract: tuple[Axes, Axes],
    dtype: DType,
    tf32: bool,
) -> Problem:
    free = [p.other_axes(x.ndim, batch[side] + contract[side]) for side, x in enumerate((a, b))]
    groups = (batch[0], free[0], contract[0]), (batch[1], contract[1], free[1])
    a, b = _as_matrices(a, *groups[0]), _as_matrices(b, *groups[1])
    (count, m, k), n = a.shape, b.shape[2]
    last = [views.last_stored(x) for x in node.operands]
    transposed = last[0] in free[0], last[1] not in free[1]
    steady = all(views.steps(_as_matrices(x, *axes)) for x, axes in zip(node.operands, groups, strict=True))
    interleaved = count != 1 and last[0] in batch[0] and last[1] in batch[1]
    query = BatchedProduct(a.dtype, dtype, count, m, n, k, tf32, transposed, steady, interleaved)
    return Problem(query, [a, b])


def _as_matrices(x: Node, *groups: Axes) -> Node:
    ordered = build.transpose(x, [axis for group in groups for axis in group])
    return build.reshape(ordered, [extents.size(p.lengths(x, group)) for group in groups])


def _if_thin(query: BatchedProduct, target: Target) -> list[str]:
    if cpu_skinny.streams_better(query, target) and not query.interleaved:
        return []
    tiny = target.gpu and all(extents.at_most(length, _TINY) for length in (query.m, query.n, query.k))
    tiny |= target.gpu and extents.at_most(query.m * query.n, _FEW_ON_GPU)
    tiny |= not target.gpu and _is_of_narrow_tables(query)
    return ["fused"] if tiny or 1 in (query.m, query.n) or extents.at_most(query.k, _SHORT_SUM) else []


def _is_of_narrow_tables(query: BatchedProduct) -> bool:
    """Whether it is like the covariance of points in space. A row of either would not fill a vector."""
    is_narrow = all(length in range(_NARROW + 1) for length in (query.m, query.n))
    is_long = extents.estimate(query.k) >= _LONG_SUM and query.transposed == (True, False)
    return is_narrow and is_long and extents.at_most(query.m * query.n, _FEW_SUMS)


def _as_reduction(query: BatchedProduct, schedule: str, target: Target, a: Node, b: Node) -> list[Node]:
    """A thin product reuses nothing, so it goes to the fuser, with its axes in their stored order."""
    across = not query.transposed[1] if query.m == 1 else query.transposed[0] or query.n != 1
    order = "mknb" if query.interleaved and not target.gpu else "bkmn" if across else "bmnk"
    return [build.convert(_summed_terms(a, b, order), query.result_dtype)]


def _summed_terms(a: Node, b: Node, order: str) -> Node:
    """The product as a sum over an array of all its terms, whose axes b, m, n and k are in that `order`."""
    lengths = dict(zip("bmkn", (*a.shape, b.shape[2]), strict=True))

    def spread(x: Node, axes: str) -> Node:
        x = build.transpose(x, [axes.index(axis) for axis in order if axis in axes])
        return build.broadcast(x, [lengths[axis] for axis in order], sorted(map(order.index, axes)))

    a, b = build.widen(a), build.widen(b)
    total = build.reduce(spread(a, "bmk") * spread(b, "bkn"), "add", [order.index("k")])
    return build.transpose(total, list(map(order.replace("k", "").index, "bmn")))


def _part(query: BatchedProduct, splits: int) -> BatchedProduct:
    if splits == 1:
        return query
    wide = dtypes.widened(query.dtype)
    return replace(query, result_dtype=wide, batch=query.batch * splits, k=query.k // splits)


def _most_splits(query: BatchedProduct) -> int:
    """Whatever values the lengths take, the parts are to need no more memory than the operands."""
    m, n = (extents.bounds(length)[1] for length in (query.m, query.n))
    return max(1, extents.bounds(query.k)[0] * (m + n) // (m * n))


def _schedules(algorithm: Any, query: BatchedProduct, target: Target) -> Iterator[Tiled]:
    """Every tiling with the likeliest split, then the splits around that with their likeliest tiling."""
    if not any(algorithm.tilings(query, target)):
        return
    likeliest = min(algorithm.splits(query, target), _most_splits(query))
    yield from (Tiled(likeliest, tiling) for tiling in algorithm.tilings(query, target))
    for splits in (1, max(1, likeliest // 2), 2 * likeliest):
        yield Tiled(splits, next(algorithm.tilings(query, target)))


def _tiled(
    algorithm: Any, query: BatchedProduct, schedule: Tiled, target: Target, a: Node, b: Node
) -> list[Node]:
    splits, part = schedule.splits, _part(query, schedule.splits)
    instance = algorithm.instance(part, target, schedule.tiling)
    if splits == 1:
        return build.results(p.custom_call(a, b, instance=instance))

    def steps(first: Extent, count: Extent) -> tuple[Node, Node]:
        return build.slice_axis(a, 2, first, count), build.slice_axis(b, 1, first, count)

    left, right = steps(0, splits * part.k)
    left = build.transpose(build.reshape(left, (query.batch, query.m, splits, part.k)), (0, 2, 1, 3))
    left, right = map(build.reshape, (left, right), (x.shape for x in part.operands))
    (parts,) = build.results(p.custom_call(left, right, instance=instance))
    total = build.reduce(build.reshape(parts, (query.batch, splits, query.m, query.n)), "add", [1])
    if (rest := query.k % splits) != 0:
        total += _summed_terms(*steps(splits * part.k, rest), "bkmn")
    return [build.convert(total, query.result_dtype)]


def _descriptor(name: str, algorithm: Any) -> Descriptor:
    schedules, expand = functools.partial(_schedules, algorithm), functools.partial(_tiled, algorithm)
    return Descriptor(name, 1, dtypes.NUMBERS, schedules, expand, ["cpu"], _EXAMPLE)


FAMILY = Family(
    "batched product",
    BatchedProduct,
    {"dot_general": pose},
    [
        Descriptor("tiny_product", 1, dtypes.FLOATS, cpu_tiny.schedules, cpu_tiny.expand, ["cpu"]),
        Descriptor("small_product", 1, dtypes.FLOATS, gpu_small.schedules, gpu_small.expand, ["gpu"]),
        Descriptor("thin_product", 1, dtypes.NUMBERS, _if_thin, _as_reduction),
        _descriptor("skinny_product", cpu_skinny),
        _descriptor("packed_product", cpu),
        Descriptor("tiled_product", 2, dtypes.NUMBERS, gpu.schedules, gpu.expand, ["gpu"], _EXAMPLE),
    ],
    [Descriptor("prepacked_product", 1, dtypes.FLOATS, cpu.if_worth_packing, cpu.prepacked, ["cpu"])],
)
