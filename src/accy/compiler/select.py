"""Makes a Program fit its target: families stand in for the ops that they serve, and what one kernel could
not do well is split into steps that it can."""

from typing import Any

from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import Extent, estimate
from accy.compiler.simplify import POINTWISE, simplify
from accy.compiler.stages import CONTROL
from accy.kernel.hardware import Target
from accy.library.claims import claim
from accy.library.family import Descriptor
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, record

# A block should reduce at least this many elements to be worth a second kernel that joins the parts.
_BLOCK_ELEMENTS = 2**15

# Parts start at multiples of this, which keeps vector accesses aligned.
_PART_ALIGNMENT = 64

# Elements that fill a vector.
_WIDE = 16
_FOLD = 64


def select(program: Program, target: Target) -> Program:
    return _Selector(target).rewrite(program)


class _Selector(Rewriter):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.copied: set[Node] = set()
        self.within: list[Descriptor] = []
        """A user's function may call the op that it is registered for, and then gets the next best kernel."""

    def rewrite(self, program: Program) -> Program:
        self.copied |= _copied_whole(program, self.target)
        return super().rewrite(program)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        found = claim(node, self.target, self.within, built_in=node.op != "transpose" or node in self.copied)
        if found is None:
            return super().evaluate(node, *operands)
        self.within.append(found.choice.descriptor)
        results = self.run(found.expansion(self.target), operands)
        self.within.pop()
        return results if isinstance(node.types, tuple) else results[0]

    def composite(self, node: Node, *operands: Node, definition: Program, **_: Any) -> list[Node]:
        """One that an expansion used, and that nothing claims."""
        return self.run(simplify(definition, self.target), operands)

    def reduce(self, node: Node, x: Node, *, combine: str, axes: Axes) -> Node:
        """With too few results to keep every core busy, reduces parts of the longest axis side by side."""
        axis = max(axes, key=lambda axis: estimate(x.shape[axis]))
        trailing = extents.size(x.shape[axes[-1] + 1 :])
        most = self.parts_wanted(node.type.size, extents.size(p.lengths(x, axes)), trailing)
        if axes == tuple(range(axes[0], axes[-1] + 1)):  # Adjacent axes are one.
            axis, axes = axes[0], axes[:1]
            x = build.reshape(
                x, (*x.shape[:axis], extents.size(p.lengths(x, node.params["axes"])), *node.shape[axis:])
            )
        length = x.shape[axis]
        if len(axes) == 1 and 1 < estimate(trailing) < _WIDE and estimate(length) >= 16 * _FOLD:
            return build.convert(self.narrow_columns(build.widen(x), combine, axis), node.dtype)
        elements = extents.size(p.lengths(x, axes)) * min(estimate(trailing), self.tile(trailing))
        parts = extents.maximum(
            extents.minimum(extents.minimum(most, elements // _BLOCK_ELEMENTS), length // 16), 1
        )
        if extents.bounds(parts)[1] < (4 if self.target.gpu else 2):
            return rebuild(node, build.reshape(x, node.operands[0].shape))
        parts, each = _divided(length, parts, aligned=trailing == 1)
        x = build.widen(x)
        x = build.pad_axis(x, axis, 0, parts * each, identity(combine, x.dtype))
        x = build.reshape(x, (*x.shape[:axis], parts, each, *x.shape[axis + 1 :]))
        partial = build.reduce(x, combine, [a + (a >= axis) for a in axes])
        return build.convert(build.reduce(partial, combine, [axis - axes.index(axis)]), node.dtype)

    def narrow_columns(self, x: Node, combine: str, axis: int) -> Node:
        """Rows too short to fill a vector are laid end to end, `_FOLD` at a time, and reduced as one."""
        before, (length, *after) = x.shape[:axis], x.shape[axis:]
        rows, width = extents.ceil_div(length, _FOLD), extents.size(after)

        def folded(x: Node) -> list[Node]:
            line = build.reshape(x, (*before, length * width))
            padded = build.pad_axis(line, axis, 0, rows * _FOLD * width, identity(combine, x.dtype))
            return [build.reduce(build.reshape(padded, (*before, rows, _FOLD * width)), combine, [axis])]

        (long_rows,) = self.run(record(folded, [x.type]), [x])
        return build.reduce(build.reshape(long_rows, (*before, _FOLD, *after)), combine, [axis])

    def tile(self, trailing: Extent) -> int:
        """How many neighbouring results a block must take to use whole cache lines, or to stream."""
        return 1 if trailing == 1 else 8 if self.target.gpu else 1024

    def parts_wanted(self, results: Extent, terms: Extent, trailing: Extent) -> int:
        # From memory rather than from cache, a GPU block does best with runs of a few hundred bytes.
        large = self.target.gpu and estimate(results * terms) >= 2**23
        width = max(1, min(estimate(trailing), self.tile(trailing) * (16 if large else 1)))
        blocks, cores = max(1, -(-estimate(results) // width)), self.target.cores
        if self.target.gpu:
            return (
                1 if blocks >= (2 * cores if large and trailing != 1 else cores / 2) else 8 * cores // blocks
            )
        return 1 if blocks >= 2 * cores or cores == 1 else 4 * cores // blocks

    def scatter(
        self,
        node: Node,
        x: Node,
        updates: Node,
        *indices: Node,
        axes: Axes,
        combine: str | None,
        unique: bool,
    ) -> Node:
        if unique:
            return rebuild(node, x, updates, *indices)
        if combine in ("add", "multiply") and x.dtype in dtypes.HALVES:
            return build.convert(rebuild(node, build.widen(x), build.widen(updates), *indices), x.dtype)
        if combine is not None or not self.target.gpu:
            return rebuild(node, x, updates, *indices)
        # GPU threads write in no order, so first find which update is the last for each element.
        shape = indices[0].shape
        order = build.reshape(p.iota(shape=(extents.size(shape),), axis=0), shape)
        table, own = build.full(p.lengths(x, axes), -1, dtypes.int64), tuple(range(len(axes)))
        last = p.scatter(table, order, *indices, axes=own, combine="maximum", unique=False)
        wins = build.elementwise("equal", p.gather(last, *indices, axes=own), order)
        first = build.where(wins, build.convert(indices[0], dtypes.int64), -1)
        return rebuild(node, x, updates, first, *indices[1:], unique=True)


def _copied_whole(program: Program, target: Target) -> set[Node]:
    """The nodes whose every element goes, in order, into a buffer. Other users can follow any layout."""
    adapting: set[Node] = set()
    # On a GPU, the transposes of what is materialized are left for the kernels' own to cancel.
    storing = CONTROL if target.gpu else CONTROL | {"materialize"}
    for node in reversed(program.nodes):
        in_order = node.op in POINTWISE or node.op in ("reshape", "concatenate")
        if (node in adapting or not in_order) and node.op not in storing:
            adapting.update(node.operands)
    return set(program.nodes) - adapting


def _divided(length: Extent, parts: Extent, aligned: bool) -> tuple[Extent, Extent]:
    """About `parts` parts and their length: with nothing left over, if a count nearby allows it."""
    unit = _PART_ALIGNMENT if aligned else 1
    if isinstance(length, int) and isinstance(parts, int):
        for count in range(parts, parts // 2, -1):
            if length % (count * unit) == 0:
                return count, length // count
    return parts, unit * extents.ceil_div(length, unit * parts)
