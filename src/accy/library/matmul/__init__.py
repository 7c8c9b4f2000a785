"""Matrix products of any shape and layout."""

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.library.matmul import cpu, gpu
from accy.library.matmul.query import MatrixProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.primitives import Axes

# With sums no longer than this, a product is elementwise work.
_SHORT_SUM = 4


def expand(
    target: Target,
    a: Node,
    b: Node,
    *,
    batch: tuple[Axes, Axes],
    contract: tuple[Axes, Axes],
    dtype: DType,
    tf32: bool,
) -> Node:
    free = [p.other_axes(x.ndim, batch[side] + contract[side]) for side, x in enumerate((a, b))]
    shape = p.lengths(a, batch[0] + free[0]) + p.lengths(b, free[1])
    a, b = _as_matrices(a, batch[0], free[0], contract[0]), _as_matrices(b, batch[1], contract[1], free[1])
    (count, m, k), n = a.shape, b.shape[2]
    query = MatrixProduct(a.dtype, dtype, count, m, n, k, tf32)
    if 1 in (m, n) or extents.at_most(k, _SHORT_SUM):
        across = (
            _ends_with(free[1], batch[1] + contract[1])
            if m == 1
            else _ends_with(free[0], batch[0] + contract[0])
        )
        product = _as_reduction(a, b, across)
    else:
        product = _tiled(a, b, query, target)
    return build.reshape(build.convert(product, dtype), shape)


def _as_matrices(x: Node, *groups: Axes) -> Node:
    ordered = build.transpose(x, [axis for group in groups for axis in group])
    return build.reshape(ordered, [extents.size(p.lengths(x, group)) for group in groups])


def _ends_with(free: Axes, others: Axes) -> bool:
    return max(free, default=-1) > max(others, default=-1)


def _as_reduction(a: Node, b: Node, across: bool) -> Node:
    """A thin product reuses nothing, so it goes to the fuser, with its axes in their stored order."""
    (count, m, k), n = a.shape, b.shape[2]
    a, b = build.widen(a), build.widen(b)
    if across:
        shape = (count, k, m, n)
        terms = build.broadcast(build.transpose(a, (0, 2, 1)), shape, (0, 1, 2)) * build.broadcast(
            b, shape, (0, 1, 3)
        )
    else:
        shape = (count, m, n, k)
        terms = build.broadcast(a, shape, (0, 1, 3)) * build.broadcast(
            build.transpose(b, (0, 2, 1)), shape, (0, 2, 3)
        )
    return build.reduce(terms, "add", [1 if across else 3])


def _tiled(a: Node, b: Node, query: MatrixProduct, target: Target) -> Node:
    """A product with too few tiles to fill the machine is split along k, and its parts are added."""
    algorithm = gpu if target.gpu else cpu
    splits = algorithm.splits(query, target)
    if splits == 1:
        return build.results(p.custom_call(a, b, instance=algorithm.instance(query, target)))[0]
    count, m, n, depth = query.batch, query.m, query.n, extents.ceil_div(query.k, splits)
    a = build.reshape(build.pad_axis(a, 2, 0, splits * depth), (count, m, splits, depth))
    a = build.reshape(build.transpose(a, (0, 2, 1, 3)), (count * splits, m, depth))
    b = build.reshape(build.pad_axis(b, 1, 0, splits * depth), (count * splits, depth, n))
    part = MatrixProduct(query.dtype, dtypes.widened(query.dtype), count * splits, m, n, depth, query.tf32)
    (parts,) = build.results(p.custom_call(a, b, instance=algorithm.instance(part, target)))
    return build.reduce(build.reshape(parts, (count, splits, m, n)), "add", [1])
