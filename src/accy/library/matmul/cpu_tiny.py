"""Stacks of tiny matrix products on a CPU, written out term by term.

One matrix of `b` stays in registers, a row in each, and a row of the result is a chain of multiply-adds
over them. With no packing and no loop over k, that keeps up with memory. Matrices so small that a vector
holds one or more are multiplied whole, with a shuffle of each operand for each step along k.
"""

from collections.abc import Callable, Iterator

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import ceil_div, estimate
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.kernel.transposing import transposed
from accy.library.family import Epilogue, Instance, Sink, Source, strides
from accy.library.matmul.cpu_tiles import is_row_major
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

_LONGEST = 16

# Multiply-adds of one row for a block: a few microseconds, which outweighs handing it to another core.
_BLOCK_WORK = 2**14

# A few rows are written out too. More would repeat the epilogue's code for no gain.
_UNROLLED_ROWS = 4


def schedules(query: BatchedProduct, target: Target) -> Iterator[int]:
    """The multiply-adds of a block. `m` may be long: many points, each times one small matrix."""
    if all(isinstance(x, int) and 1 < x <= _LONGEST for x in (query.n, query.k)) and query.m != 1:
        yield _BLOCK_WORK


def expand(query: BatchedProduct, work: int, target: Target, a: Node, b: Node) -> list[Node]:
    instance = Instance("tiny_product", _product, work, (query.result,), (1, 1))
    return build.results(p.custom_call(a, b, instance=instance))


@k.inline
def _product(work: int, out: Sink, a: Source, b: Source) -> None:
    (batch, m, depth), n, dtype = a.extents, b.extents[2], dtypes.widened(a.dtype)
    assert isinstance(depth, int) and isinstance(n, int)
    lanes, height = power_of_two(n), work // depth
    items = max(height // m, 1) if isinstance(m, int) else 1
    rows = k.unrolled if isinstance(m, int) and m <= _UNROLLED_ROWS else k.serial

    run, down = k.blocks(ceil_div(batch, items), ceil_div(m, height))
    (first, count), (top, tall) = k.piece(run, items, batch), k.piece(down, height, m)
    if together := _in_one_vector(out, a, b):
        for vector in range(count // together):
            _whole_matrices(out, a, b, first + vector * together, together)
        first, count = first + count // together * together, count % together
    for item in range(first, first + count):
        held = k.local((depth, lanes), dtype)
        for step, row in enumerate(_rows(b, item, lanes)):
            held[step, 0] = row
        for i in rows(tall):
            for j in k.lanes(lanes, n):
                total = k.convert(0, dtype)
                for step in k.unrolled(depth):
                    total = k.fma(k.convert(a[item, top + i, step], dtype), held[step, j], total)
                out[item, top + i, j] = total


def _in_one_vector(out: Sink, a: Source, b: Source) -> int:
    """How many matrices, if they are read and written as they lie."""
    m, depth, n = map(estimate, (*a.extents[1:], b.extents[2]))
    dense = all(strides(x) in ((i * j, j, 1), (i * j, 1, i)) for x, i, j in ((a, m, depth), (b, depth, n)))
    if not dense or m != a.extents[1] or (isinstance(out, Epilogue) and out.cost > 0):
        return 0
    return k.target().lanes(dtypes.widened(a.dtype).itemsize) // max(m * depth, depth * n, m * n)


def _whole_matrices(out: Sink, a: Source, b: Source, first: k.Scalar, count: int) -> None:
    (m, depth, n), dtype = map(estimate, (*a.extents[1:], b.extents[2])), dtypes.widened(a.dtype)
    lanes = power_of_two(count * max(m * depth, depth * n, m * n))

    def shuffler(x: Source, rows: int, columns: int) -> Callable[..., k.Value]:
        _, down, across = strides(x)

        def element(lane: k.Scalar) -> k.Value:
            return x[first + lane // (rows * columns), lane // down % rows, lane // across % columns]

        whole = k.vector_of(element, dtype, lanes, count * rows * columns)
        return lambda places: k.permute(
            whole, whole, [(item * rows * columns + i * down + j * across) for item, i, j in places]
        )

    from_a, from_b = shuffler(a, m, depth), shuffler(b, depth, n)
    places = [extents.unflatten(lane % (count * m * n), (count, m, n)) for lane in range(lanes)]
    total, results = k.convert(0, dtype), k.local(lanes, dtype)
    for step in range(depth):
        left = from_a((item, i, step) for item, i, _ in places)
        right = from_b((item, step, j) for item, _, j in places)
        total = k.fma(left, right, total)
    results[0] = total
    for lane in k.lanes(lanes, count * m * n):
        out[first + lane // (m * n), lane // n % m, lane % n] = results[lane]


def _rows(b: Source, item: k.Scalar, lanes: int) -> list[k.Value]:
    (_, depth, n), dtype = b.extents, dtypes.widened(b.dtype)
    assert isinstance(depth, int) and isinstance(n, int)
    if is_row_major(b):
        return [k.vector_of(lambda j: b[item, step, j], dtype, lanes, n) for step in range(depth)]
    side = max(lanes, power_of_two(depth))
    columns = [k.vector_of(lambda step: b[item, step, j], dtype, side, depth) for j in range(n)]
    rows = transposed(columns + columns[-1:] * (side - n))
    return [k.permute(row, row, range(lanes)) for row in rows[:depth]]
