"""Does a reduction in two steps where one would leave cores or lanes idle."""

from accy.base import extents
from accy.base.elementwise import identity
from accy.base.extents import Extent, estimate
from accy.kernel.hardware import Target
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.primitives import Axes

# A block should reduce at least this many elements to be worth a second kernel that joins the parts.
_BLOCK_ELEMENTS = 2**15

# Parts start at multiples of this, which keeps vector accesses aligned.
_ALIGNED = 64

# Rows shorter than this do not fill a vector.
_NARROW = 16

# From this many elements on, a GPU reads them from memory rather than from its cache.
_UNCACHED = 2**23

# Neighbouring results for one block: a GPU's sector, or enough to stream from memory on a GPU and on a CPU.
_SECTOR, _STREAMED_TOGETHER, _CPU_TOGETHER = 8, 128, 1024

# A split aims at so many blocks for each core, but leaves each part at least `_SHORTEST` long.
_CPU_BLOCKS, _GPU_BLOCKS, _SHORTEST = 4, 8, 16


def split_reduction(x: Node, combine: str, axes: Axes, target: Target) -> Node:
    """`reduce(x, combine, axes)`, in one step or several."""
    merged, inner = x, axes
    if axes == tuple(range(axes[0], axes[-1] + 1)):
        length = extents.size(p.lengths(x, axes))
        merged, inner = build.reshape(x, (*x.shape[: axes[0]], length, *x.shape[axes[-1] + 1 :])), axes[:1]
    axis = max(inner, key=lambda axis: estimate(merged.shape[axis]))
    row = extents.size(merged.shape[inner[-1] + 1 :])
    if len(inner) == 1 and 1 < estimate(row) < _NARROW and estimate(merged.shape[axis]) >= 16 * _ALIGNED:
        return build.convert(_with_rows_joined(build.widen(merged), combine, axis, target), x.dtype)
    parts = _parts(merged, inner, axis, target)
    if extents.bounds(parts)[1] < (4 if target.gpu else 2):
        return p.reduce(x, combine=combine, axes=axes)
    parts, each = _divided(merged.shape[axis], parts, _ALIGNED if row == 1 else 1)
    terms = _cut(build.widen(merged), combine, axis, parts, each)
    partial = build.reduce(terms, combine, [a + (a >= axis) for a in inner])
    return build.convert(build.reduce(partial, combine, [axis - inner.index(axis)]), x.dtype)


def _cut(x: Node, combine: str, axis: int, count: Extent, length: Extent) -> Node:
    """One axis as two, padded with elements that change nothing."""
    padded = build.pad_axis(x, axis, 0, count * length, identity(combine, x.dtype))
    return build.reshape(padded, (*x.shape[:axis], count, length, *x.shape[axis + 1 :]))


def _with_rows_joined(x: Node, combine: str, axis: int, target: Target) -> Node:
    """Narrow rows are laid end to end, `_ALIGNED` at a time, and reduced as long ones first."""
    before, (length, *after) = x.shape[:axis], x.shape[axis:]
    line = build.reshape(x, (*before, length * extents.size(after)))
    rows = _cut(line, combine, axis, extents.ceil_div(length, _ALIGNED), _ALIGNED * extents.size(after))
    totals = split_reduction(rows, combine, (axis,), target)
    return build.reduce(build.reshape(totals, (*before, _ALIGNED, *after)), combine, [axis])


def _parts(x: Node, axes: Axes, axis: int, target: Target) -> Extent:
    """Into how many parts to cut `axis`: enough to fill the machine, if each is still worth a block."""
    row, cores = estimate(extents.size(x.shape[axes[-1] + 1 :])), target.cores
    results = estimate(extents.size(p.lengths(x, p.other_axes(x.ndim, axes))))
    # A block takes neighbouring results `together`. With `enough` blocks, the machine is busy as it is.
    enough: float = 2 * cores if cores > 1 else 1
    if not target.gpu:
        together = _CPU_TOGETHER
    elif row > 1 and estimate(x.type.size) >= _UNCACHED:
        together = _STREAMED_TOGETHER
    else:
        together, enough = _SECTOR, cores / 2
    together = max(1, min(row, together))
    blocks = max(1, -(-results // together))
    wanted = 1 if blocks >= enough else (_GPU_BLOCKS if target.gpu else _CPU_BLOCKS) * cores // blocks
    block_elements = extents.size(p.lengths(x, axes)) * (min(together, _SECTOR) if target.gpu else together)
    most = extents.minimum(
        extents.minimum(wanted, block_elements // _BLOCK_ELEMENTS), x.shape[axis] // _SHORTEST
    )
    return extents.maximum(most, 1)


def _divided(length: Extent, parts: Extent, unit: int) -> tuple[Extent, Extent]:
    """About `parts` parts and their length: with nothing left over, if a count nearby allows it."""
    if isinstance(length, int) and isinstance(parts, int):
        for count in range(parts, parts // 2, -1):
            if length % (count * unit) == 0:
                return count, length // count
    return parts, unit * extents.ceil_div(length, unit * parts)
