"""Stacks of small matrix products on a GPU, which should take no longer than copying them.

A block takes many whole matrices. They pass in and out of shared memory as flat runs, so that every access
is wide whatever their sides are. In between, each thread sums a patch of one product.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel.hardware import Target
from accy.library.family import Instance, Sink, Source
from accy.library.matmul.gpu_tiles import Factor, cleared, factors, shared_out
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

# Shorter sides leave too little to share, and longer ones fill a tile.
_SIDES = range(5, 33)

# With fewer matrices, tiles fill the card better.
_FEWEST_FOR_A_CORE = 8

# The side of a thread's patch, the longest sum that is written out, and the elements that a block may move.
_PATCH, _UNROLLED, _ELEMENTS = 4, 8, (3072, 5120)


@dataclass(frozen=True)
class Stacking:
    elements: int
    """About how many a block moves."""

    def items(self, query: BatchedProduct, target: Target) -> int:
        """The products of a block. Their matrices are whole accesses."""
        width, sizes = target.lanes(query.dtype.itemsize), _sizes(query)
        unit = width // math.gcd(width, *sizes)
        return unit * max(1, self.elements // (unit * sum(sizes)))


def _sizes(query: BatchedProduct) -> list[int]:
    return [extents.estimate(a * b) for a, b in itertools.combinations((query.m, query.n, query.k), 2)]


def schedules(query: BatchedProduct, target: Target) -> Iterator[Stacking]:
    fixed = all(isinstance(side, int) and side in _SIDES for side in (query.m, query.n, query.k))
    if not fixed or extents.estimate(query.batch) < _FEWEST_FOR_A_CORE * target.cores:
        return
    for schedule in map(Stacking, _ELEMENTS):
        elements = schedule.items(query, target) * sum(_sizes(query))
        if elements * query.result_dtype.itemsize <= target.shared_bytes:
            yield schedule


def expand(query: BatchedProduct, schedule: Stacking, target: Target, a: Node, b: Node) -> list[Node]:
    instance = Instance("small_product", functools.partial(_product, query), schedule, query.results, (1, 1))
    return build.results(p.custom_call(a, b, instance=instance))


def _product(query: BatchedProduct, schedule: Stacking, out: Sink, a: Source, b: Source) -> None:
    batch, items, dtype = query.batch, schedule.items(query, k.target()), dtypes.widened(a.dtype)
    m, depth, n = map(extents.estimate, (query.m, query.k, query.n))
    down, across, width = math.ceil(m / _PATCH), math.ceil(n / _PATCH), k.target().lanes(a.dtype.itemsize)
    tall, wide = math.ceil(m / down), math.ceil(n / across)
    threads = max(128, 32 * math.ceil(min(items * down * across, 256) / 32))
    block, thread = k.blocks(extents.ceil_div(batch, items)), k.threads(threads)

    def each(rows: int, columns: int, move: Callable[[k.Scalar, k.Scalar, k.Scalar, k.Scalar], None]) -> None:
        """Calls `move(own item, item, row, column)` for each element of the block's matrices."""

        def whole() -> None:
            first = k.assume(block, 0, batch // items - 1) * items
            for _, start in shared_out(thread, threads, 1, items * rows * columns, width):
                for lane in k.lanes(width):
                    own, place = divmod(start + lane, rows * columns)
                    move(own, first + own, *divmod(place, columns))

        def ragged() -> None:
            for _, at in shared_out(thread, threads, 1, items * rows * columns, 1, rolled=True):
                own, place = divmod(at, rows * columns)
                for item in k.below(block * items + own, k.lift(batch)):
                    move(own, item, *divmod(place, columns))

        k.branch(block < k.lift(batch // items), whole, ragged)

    def fetched(factor: Factor, length: int) -> Callable[[k.Scalar, k.Scalar, k.Scalar], k.Value]:
        copy = k.shared((items, *factor.stored(length, depth)), a.dtype)

        def move(own: k.Scalar, item: k.Scalar, i: k.Scalar, j: k.Scalar) -> None:
            copy[own, i, j] = factor.source[factor.at(item, *factor.stored(i, j))]

        def element(own: k.Scalar, free: k.Scalar, step: k.Scalar) -> k.Value:
            return copy[(own, *factor.stored(k.minimum(free, length - 1), step))].astype(dtype)

        each(*factor.stored(length, depth), move)
        return element

    left, right = map(fetched, factors(a, b), (m, n))
    results = k.shared((items, m, n), query.result_dtype)
    k.barrier()
    for own, patch in shared_out(thread, threads, items, down * across, 1, rolled=True):
        y, x = divmod(patch, across)
        rows, columns = [y + i * down for i in range(tall)], [x * wide + j for j in range(wide)]
        places = list(itertools.product(range(tall), range(wide)))
        sums = cleared((tall, wide), dtype)
        for _ in k.when(block * items + own < k.lift(batch)):
            for step in _steps(depth):
                from_a, from_b = [left(own, i, step) for i in rows], [right(own, j, step) for j in columns]
                for i, j in places:
                    sums[i, j] = k.fma(from_a[i], from_b[j], sums[i, j])
            for i, j in places:
                for _ in k.when((rows[i] < m) & (columns[j] < n)):
                    results[own, k.minimum(rows[i], m - 1), k.minimum(columns[j], n - 1)] = sums[i, j]
    k.barrier()

    def write(own: k.Scalar, item: k.Scalar, i: k.Scalar, j: k.Scalar) -> None:
        out[item, i, j] = results[own, i, j]

    each(m, n, write)


@k.loop
def _steps(depth: int) -> Iterator[k.Scalar]:
    """Those written out together have their loads in flight together. Too many would spill registers."""
    together = depth if depth <= _UNROLLED else _UNROLLED // 2
    for run in k.serial(depth // together):
        yield from (run * together + step for step in range(together))
    yield from range(depth - depth % together, depth)
