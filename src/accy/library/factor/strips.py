"""The LU factorisation of a matrix on a CPU, in strips of columns whose rows never move.

In a step, each strip to the right of the latest panel subtracts its multiples of that panel's pivot rows. The
first then becomes the next panel, while the others are still at work. So a step is one launch, and a strip
stays with one core.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import Scalar
from accy.kernel.hardware import Target
from accy.library import pieces
from accy.library.factor import panels
from accy.library.factor.query import Elimination, Factor, Pivoting
from accy.library.factor.tiled import dealt, register_tile
from accy.library.indexing import clamped
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.transforms import control

# A panel is the work of one core, which a wider one would make the others wait for.
_COLUMNS = 32
# Up to this order, the whole matrix is better taken as one panel.
_LARGEST_PANEL = 56


def _panel(query: Factor) -> Elimination:
    n = extents.estimate(query.order)
    return Elimination(query.dtype, query.batch, n + -n % _COLUMNS, _COLUMNS)


def schedules(query: Factor, target: Target) -> Iterator[int]:
    """The rows of a panel that a core works on at once."""
    if isinstance(query, Pivoting) and isinstance(query.order, int) and query.order > _LARGEST_PANEL:
        yield from panels.widths(query.order, query.dtype.itemsize, target)


def expand(query: Factor, width: int, target: Target, a: Node) -> list[Node]:
    """The matrix is padded with the identity."""
    batch, n, padded = query.batch, query.order, extents.estimate(_panel(query).rows)
    count, shape = padded // _COLUMNS, (batch, padded, padded)
    i, j = (p.iota(shape=shape, axis=axis) for axis in (1, 2))
    a = build.pad_axis(build.pad_axis(a, 1, 0, padded), 2, 0, padded)
    a = build.where((i >= n) & build.elementwise("equal", i, j), 1, a)
    start = [
        build.transpose(build.reshape(a, (batch, padded, count, _COLUMNS)), (0, 2, 1, 3)),
        build.convert(p.iota(shape=(batch, 2, padded), axis=2), dtypes.int32),
        build.full((batch,), 1, a.dtype),
    ]
    if not panels.fits(_panel(query), width, target):  # Its tile then comes from ordinary memory.
        start.append(
            build.full((batch, *panels.tile_shape(padded, _COLUMNS, width, a.dtype, target)), 0, a.dtype)
        )

    def step(carry: Sequence[Node], turn: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        types, count = [x.type for x in carry], len(carry)
        return pieces.call(_lu_step, width, types, *carry, *turn, buffers=count, updated=count), []

    (strips, orders, sign, *_), _ = control.scan(step, start, [p.constant(value=np.arange(count))], count)
    order = p.slice(orders, start=(0, count % 2, 0), shape=(batch, 1, n), step=(1, 1, 1))
    order = clamped(build.reshape(order, (batch, n)), n)
    rows = build.reshape(build.transpose(strips, (0, 2, 1, 3)), shape)
    packed = p.gather(rows, p.iota(shape=(batch, n), axis=0), order, axes=(0, 1))
    return [build.slice_axis(packed, 2, 0, n), order, sign]


@k.inline
def _lu_step(width: int, strips: k.Buffer, orders: k.Buffer, signs: k.Buffer, *rest: Any) -> None:
    """One of the two `orders` of the rows is read, and the other is written for the next step."""
    (*tiles, step), (count, rows, columns) = rest, map(extents.estimate, strips.extents[1:])
    shape = panels.tile_shape(rows, columns, width, strips.dtype, k.target())
    turn = k.assume(step[()], 0, count - 1)
    for item, number in dealt(strips.extents[0], count):
        strip, order = pieces.part(strips, item, number), pieces.part(orders, item, turn % 2)
        if 0 < turn <= number:
            _update(strip, pieces.part(strips, item, turn - 1), order, (turn - 1) * columns)
        if number == turn:
            tile = pieces.part(tiles[0], item) if tiles else k.shared(shape, strip.dtype)
            places = pieces.part(orders, item, 1 - turn % 2)
            for i in k.vectorized(rows, width):
                places[i] = order[i]
            hooks = strip.__getitem__, strip.__setitem__
            signs[item] *= panels.eliminate(width, tile, places, turn * columns, columns, *hooks)


@k.inline
def _update(strip: k.Buffer, panel: k.Buffer, order: k.Buffer, top: Scalar) -> None:
    """Finishes the strip's rows of U, which come from `top` on in the `order`, and updates the rest."""
    (rows, columns), sums = map(extents.estimate, strip.extents), register_tile(strip.dtype)
    across = len(sums.columns) * sums.lanes
    upper = k.shared((columns, across), strip.dtype)
    for left in range(0, columns, across):
        for first in range(top, rows, sums.rows):
            own, done = [k.assume(order[first + i], 0, rows - 1) for i in k.unrolled(sums.rows)], first - top
            for i, j in sums.places:
                sums.sums[i, j] = strip.vector((own[i], left + j), sums.lanes)
                for x in (strip, panel):
                    x.prefetch((order[min(first + i + 2 * sums.rows, rows - 1)], left + j))
            for step in range(min(done, columns)):
                sums.add(lambda i: panel[own[i], step], lambda j: -upper.vector((step, j), sums.lanes))
            if done < columns:
                for i, j in sums.places:
                    upper[done + i, j] = sums[i, j]
                    for later in k.unrolled(i + 1, sums.rows):
                        sums.sums[later, j] = k.fma(-panel[own[later], done + i], sums[i, j], sums[later, j])
            for i, j in sums.places:
                strip[own[i], left + j] = sums[i, j]
