"""Reduces arrays over all pairs, such as `f(x[:, None] - y)`, without storing them.

Such an array has rows, columns and perhaps a short last axis of components. All its reductions that do not
wait for each other are done in one pass, whichever way they run, with the lanes on the columns. A pair's
components are computed side by side, so that they share whatever they have in common. Where the pair
`(j, i)` follows from the work for `(i, j)`, only half of the pairs are computed.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.compiler.pairs import kernels
from accy.compiler.pairs.kernels import Term
from accy.compiler.pairs.symmetry import EVEN, Mirror
from accy.compiler.simplify import POINTWISE
from accy.compiler.stages import meets_a_table
from accy.compiler.sweeps import MOST_COMPONENTS, dissolve_products, is_computed
from accy.kernel.hardware import Target
from accy.library.family import Instance
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, nested

_LEAST_SIDE = 32

# The reductions of one pass, whose accumulators should stay in registers.
_MOST_SUMS = 6

# Fewer pairs would not repay the extra work on their images. A GPU needs eight times as many to be full.
_LEAST_TRIANGLE = 2**21

# Beyond this, a pass both ways would store too many partial results, and each way gets its own.
_MOST_SIDE = 2**16


def reduce_pairs(program: Program, target: Target) -> Program:
    program = dissolve_products(program, target)
    has_work = any(_survey(inner).passes or _crosswise(inner, set()) for inner in nested(program))
    return _Pairs(target).rewrite(program) if has_work else program


def pair_sums(program: Program) -> set[Node]:
    """The reductions that will have a kernel of their own."""
    return set(_survey(program).passes)


class _Sum(NamedTuple):
    """A reduction, seen as one over an array of `shape` (batch, rows, columns, components)."""

    node: Node
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def components(self) -> int:
        return 1 if 3 in self.axes else self.shape[3]


def _as_sum(node: Node) -> _Sum | None:
    shape: Any = node.operands[0].shape
    if node.dtype not in (dtypes.float32, dtypes.float64) or not all(isinstance(n, int) for n in shape):
        return None
    shape = shape if shape[-1] <= MOST_COMPONENTS else (*shape, 1)
    axes = tuple(axis + 4 - len(shape) for axis in node.params["axes"])
    if len(shape) < 3 or min(shape[-3:-1]) < _LEAST_SIDE or axes[0] not in (1, 2):
        return None
    return _Sum(node, (estimate(extents.size(shape[:-3])), *shape[-3:]), axes)


class _Survey(NamedTuple):
    passes: dict[Node, list[_Sum]]
    """For a reduction, all those of its pass."""
    levels: dict[Node, int]
    """How many passes, one after another, each node waits for."""


def _survey(program: Program) -> _Survey:
    levels = dict.fromkeys(program.parameters, 0)
    stored = {x: estimate(x.type.size) for x in program.parameters}  # The largest array that each one reads.
    found: dict[Any, list[_Sum]] = defaultdict(list)
    for node in program.nodes if not program.ordered else ():
        levels[node] = max((levels[x] for x in node.operands), default=0)
        if is_computed(node):
            stored[node] = max(stored[x] for x in node.operands)
        elif not isinstance(node.types, tuple):
            stored[node] = estimate(node.type.size)
            total = _as_sum(node) if node.op == "reduce" else None
            if total and 2 * stored[node.operands[0]] <= estimate(node.operands[0].type.size):
                levels[node] += 1
                way = min(total.shape[1:3]) > _MOST_SIDE and 2 in total.axes
                found[levels[node], total.shape[:3], way].append(total)
    passes: dict[Node, list[_Sum]] = {}
    for alike in found.values():
        for first in range(0, len(alike), _MOST_SUMS):
            if _share_work(sums := alike[first : first + _MOST_SUMS]):
                passes |= {total.node: sums for total in sums}
    return _Survey(passes, levels)


def _share_work(sums: Sequence[_Sum]) -> bool:
    """Whether one pass beats ordinary fusion: there are components, or sums by rows as well as by columns."""
    return any(total.components > 1 for total in sums) or {(1,), (2,)} <= {total.axes for total in sums}


def _crosswise(program: Program, one_way: set[Node]) -> set[Node]:
    """The small tables, such as centres, that every row meets, and whose own last axis is summed over.

    Stored the other way round, they let each lane have a whole sum to itself. The `one_way` reductions have
    no need of that, as a lane reads its part of the table only once.
    """
    summed, tables = set(), set()
    for node in reversed(program.nodes):
        if node in one_way:
            one_way.update(x for x in node.operands if is_computed(x) and x.ndim > 1)
        elif node.op == "reduce" and meets_a_table(node):
            summed.add(node.operands[0])
        elif node in summed and node.op in POINTWISE:
            summed.update(node.operands)
        elif node in summed and node.op == "broadcast":
            axes, last = node.params["axes"], node.ndim - 1
            tables.update([node] if axes[-2:] == (last - 1, last) and last - 2 not in axes else [])
    return tables


class _Pairs(Rewriter):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.passes: dict[Node, list[_Sum]] = {}
        self.tables: set[Node] = set()
        self.values: dict[Node, Any] = {}

    def rewrite(self, program: Program) -> Program:
        """Takes the nodes level by level, so that a pass finds the terms of all its reductions ready."""
        passes, levels = _survey(program)
        self.passes |= passes
        self.tables |= _crosswise(
            program, {x for x, sums in passes.items() if _is_one_way(sums, self.target)}
        )
        nodes = sorted(program.nodes, key=lambda x: (levels[x], x not in passes)) if passes else program.nodes
        return super().rewrite(Program(program.parameters, tuple(nodes), program.results))

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if sums := self.passes.get(node):
            if node is sums[0].node:
                results = _in_one_pass(sums, self.values, self.target)
                self.values |= {total.node: x for total, x in zip(sums, results, strict=True)}
        elif node in self.tables:
            (x,) = operands
            across = p.materialize(build.move_axis(x, x.ndim - 1, x.ndim - 2))
            self.values[node] = rebuild(node, build.move_axis(across, x.ndim - 1, x.ndim - 2))
        else:
            self.values[node] = (rebuild if node.op == "composite" else super().evaluate)(node, *operands)
        return self.values[node]


def _in_one_pass(sums: Sequence[_Sum], values: Mapping[Node, Node], target: Target) -> list[Node]:
    """Equal terms are summed once. In a triangle, a sum down the columns is one along the image's rows."""
    mirrors = _mirrors(sums, target)
    is_turned = not mirrors and all(2 in total.axes for total in sums)
    keys, operands = [], {}
    for total, mirror in itertools.zip_longest(sums, mirrors):
        combine, along, sign = total.node.params["combine"], 2 in total.axes, 1
        arrays = [values[total.node.operands[0]], *([mirror.image(values)] if mirror else [])]
        while combine == "add" and all(x.op == "negative" for x in arrays):
            arrays, sign = [x.operands[0] for x in arrays], -sign
        is_product = combine == "add" and 3 not in total.axes and all(x.op == "multiply" for x in arrays)
        if mirror:
            term = Term(combine, 1 + is_product, True, mirror.signs[mirror.x])
            arrays, sign = (arrays, sign) if along else (arrays[::-1], sign * term.sign)
        else:
            term = Term(combine, 1 + is_product, along and 1 not in total.axes and not is_turned)
        keys.append((key := (tuple(arrays), term, 3 in total.axes), sign))
        if key not in operands:
            factors = [y for x in arrays for y in (x.operands if is_product else [x])]
            operands[key] = list(zip(*(_components(y, total, is_turned) for y in factors), strict=True))
    terms = [key[1] for key, components in operands.items() for _ in components]
    found = iter(_partial_sums(terms, [x for components in operands.values() for x in components], target))
    partials = {key: [next(found) for _ in components] for key, components in operands.items()}
    results = []
    for total, (key, sign) in zip(sums, keys, strict=True):
        parts = (
            build.reduce(x, key[1].combine, [1, 2] if {1, 2} <= {*total.axes} else [1]) for x in partials[key]
        )
        stacked = p.concatenate(*(build.reshape(x, (x.type.size, 1)) for x in parts), axis=1)
        results.append(build.reshape(stacked if sign > 0 else 0 - stacked, total.node.shape))
    return results


def _mirrors(sums: Sequence[_Sum], target: Target) -> list[Mirror]:
    """One for each sum, if all can be had from the pairs above the diagonal, and that pays."""
    batch, rows, columns, _ = sums[0].shape
    if rows != columns or rows > _MOST_SIDE or (target.gpu and batch * rows * rows < 8 * _LEAST_TRIANGLE):
        return []
    mirrors = []
    for total in sums:
        (x,) = total.node.operands
        mirrors.append(mirror := Mirror(x, x.ndim - 2 - (x.shape[-1] == total.shape[3])))
        pays = mirror.parities[x] or batch * rows * rows >= _LEAST_TRIANGLE
        if not (
            mirror.signs[x] and pays if total.node.params["combine"] == "add" else mirror.parities[x] == EVEN
        ):
            return []
    return mirrors


def _is_one_way(sums: Sequence[_Sum], target: Target) -> bool:
    agree = any(all(axis in total.axes for total in sums) for axis in (1, 2))
    return agree and not _mirrors(sums, target)


def _components(x: Node, total: _Sum, is_turned: bool) -> list[Node]:
    """As arrays of (batch, rows, columns), or with those two turned round."""
    x = build.reshape(x, total.shape)
    x = build.reduce(x, total.node.params["combine"], [3]) if 3 in total.axes else x
    x = build.reshape(x, (*total.shape[:3], total.components))
    parts = (build.reshape(build.slice_axis(x, 3, c, 1), x.shape[:3]) for c in range(total.components))
    return [build.move_axis(part, 1, 1 + is_turned) for part in parts]


def _partial_sums(terms: Sequence[Term], factors: Sequence[Sequence[Node]], target: Target) -> list[Node]:
    """For each term, an array of (batch, tiles, results)."""
    operands = [x for each in factors for x in each]
    if terms[0].sign:
        kernel, choose = kernels.triangle, kernels.for_triangle
    elif any(term.along for term in terms):
        kernel, choose = kernels.both_ways, kernels.for_both_ways
    else:
        kernel, choose = kernels.down_columns, kernels.for_columns
    batch, rows, columns = shape = tuple(map(estimate, operands[0].shape))
    tiling = choose(shape, max(x.dtype.itemsize for x in operands), tuple(terms), target)
    shapes = {
        True: (batch, -(-columns // tiling.span), rows),
        False: (batch, -(-rows // tiling.height), columns),
    }
    types = tuple(Type(x.dtype, shapes[term.along]) for (x, *_), term in zip(factors, terms, strict=True))
    instance = Instance("pairs", kernel, tiling, types, (1,) * len(operands))
    return build.results(p.custom_call(*operands, instance=instance))
