"""Reduces arrays over all pairs, such as `f(x[:, None] - y)`, without storing them.

Such an array has rows, columns and perhaps a short last axis of components. All its reductions that do not
wait for each other are done in one pass, whichever way they run, with the lanes on the columns. A pair's
components are computed side by side, so that they share whatever they have in common.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import estimate
from accy.compiler.elements import within
from accy.compiler.mappings.protocol import SEGMENT_STEPS
from accy.compiler.simplify import POINTWISE
from accy.kernel import Scalar
from accy.kernel.collectives import SUBGROUP, fold
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Instance, Sink, Source
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, subprograms

_MOST_COMPONENTS = 4
_LEAST_SIDE = 32

# The reductions of one pass, whose accumulators should stay in registers.
_MOST_SUMS = 6

# This bounds the rounding error of a column's sum within a tile.
_MOST_HEIGHT = 512

# A GPU thread takes up to this many columns, over which the cost of adding up a row's threads is spread.
_MOST_COLUMNS = 8


def reduce_pairs(program: Program, target: Target) -> Program:
    return _Pairs(target).rewrite(program) if _has_work(program) else program


def _has_work(program: Program) -> bool:
    inner = (body for node in program.nodes for body in subprograms(node))
    return bool(_survey(program).passes or _crosswise(program)) or any(map(_has_work, inner))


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
    shape = shape if shape[-1] <= _MOST_COMPONENTS else (*shape, 1)
    axes = tuple(axis + 4 - len(shape) for axis in node.params["axes"])
    if len(shape) < 3 or min(shape[-3:-1]) < _LEAST_SIDE or axes[0] not in (1, 2):
        return None
    return _Sum(node, (estimate(extents.size(shape[:-3])), *shape[-3:]), axes)


def _is_computed(node: Node) -> bool:
    if node.op == "reduce":
        terms = extents.size(p.lengths(node.operands[0], node.params["axes"]))
        return extents.at_most(terms, _MOST_COMPONENTS)
    return node.op in POINTWISE or node.op in p.VIEWS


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
        if _is_computed(node):
            stored[node] = max(stored[x] for x in node.operands)
        elif not isinstance(node.types, tuple):
            stored[node] = estimate(node.type.size)
            total = _as_sum(node) if node.op == "reduce" else None
            if total and 2 * stored[node.operands[0]] <= estimate(node.operands[0].type.size):
                levels[node] += 1
                found[levels[node], total.shape[:3]].append(total)
    passes: dict[Node, list[_Sum]] = {}
    for alike in found.values():
        for first in range(0, len(alike), _MOST_SUMS):
            if _share_work(sums := alike[first : first + _MOST_SUMS]):
                passes |= {total.node: sums for total in sums}
    return _Survey(passes, levels)


def _share_work(sums: Sequence[_Sum]) -> bool:
    """Whether one pass beats ordinary fusion: there are components, or sums by rows as well as by columns."""
    return any(total.components > 1 for total in sums) or {(1,), (2,)} <= {total.axes for total in sums}


def _crosswise(program: Program) -> set[Node]:
    """The small tables, such as centres, that every row meets, and whose own last axis is summed over.

    Stored the other way round, they let each lane have a whole sum to itself.
    """
    summed, tables = set(), set()
    for node in reversed(program.nodes):
        if node.op == "reduce" and (x := node.operands[0]).ndim > 2:
            rows, columns, terms = map(estimate, x.shape[-3:])
            if terms <= _MOST_COMPONENTS or (node.params["axes"] == (x.ndim - 1,) and terms <= 4 * columns):
                summed.update([x] if min(rows, columns) >= _LEAST_SIDE // 4 else [])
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
        self.tables |= _crosswise(program)
        nodes = sorted(program.nodes, key=lambda x: (levels[x], x not in passes)) if passes else program.nodes
        return super().rewrite(Program(program.parameters, tuple(nodes), program.results))

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if sums := self.passes.get(node):
            if node is sums[0].node:
                results = _in_one_pass(sums, [self.values[s.node.operands[0]] for s in sums], self.target)
                self.values |= {total.node: x for total, x in zip(sums, results, strict=True)}
        elif node in self.tables:
            (x,) = operands
            across = p.materialize(build.move_axis(x, x.ndim - 1, x.ndim - 2))
            self.values[node] = rebuild(node, build.move_axis(across, x.ndim - 1, x.ndim - 2))
        else:
            self.values[node] = (rebuild if node.op == "composite" else super().evaluate)(node, *operands)
        return self.values[node]


@dataclass(frozen=True)
class _Tiling:
    height: int
    span: int
    width: int
    sums: tuple[tuple[str, bool], ...]
    """How each operand is combined, and whether that is along its rows."""


def _tiling(
    rows: int, columns: int, itemsize: int, sums: tuple[tuple[str, bool], ...], target: Target
) -> _Tiling:
    """A tile's partial results are stored, so it is as tall as still leaves each core several."""
    if target.gpu:
        width, steps = SUBGROUP, min(_MOST_COLUMNS, power_of_two(-(-columns // (_MOST_COLUMNS * SUBGROUP))))
        tiles, least = 32 * target.cores, 4
    else:
        width = 2 * target.lanes(itemsize)  # Two vectors at a time hide the latency of a long formula.
        steps, tiles, least = min(SEGMENT_STEPS // 2, -(-columns // width)), 4 * target.cores, 16
    across = -(-columns // (width * steps))
    return _Tiling(min(max(-(-rows * across // tiles), least), _MOST_HEIGHT), width * steps, width, sums)


def _in_one_pass(sums: Sequence[_Sum], arrays: Sequence[Node], target: Target) -> list[Node]:
    batch, rows, columns, _ = sums[0].shape
    operands, kinds = [], []
    for total, x in zip(sums, arrays, strict=True):
        combine, x = total.node.params["combine"], build.reshape(x, total.shape)
        x = build.reduce(x, combine, [3]) if 3 in total.axes else x
        x = build.reshape(x, (batch, rows, columns, total.components))
        components = (build.slice_axis(x, 3, c, 1) for c in range(total.components))
        operands += [build.reshape(component, x.shape[:3]) for component in components]
        kinds += [(combine, 2 in total.axes)] * total.components
    tiling = _tiling(batch * rows, columns, max(x.dtype.itemsize for x in operands), tuple(kinds), target)
    shapes = {
        True: (batch, -(-columns // tiling.span), rows),
        False: (batch, -(-rows // tiling.height), columns),
    }
    types = tuple(Type(x.dtype, shapes[along]) for x, (_, along) in zip(operands, kinds, strict=True))
    instance = Instance("pairs", _kernel, tiling, types, (1,) * len(types))
    partials = iter(build.results(p.custom_call(*operands, instance=instance)))
    results = []
    for total in sums:
        axes = [1, 2] if {1, 2} <= set(total.axes) else [1]
        combine = total.node.params["combine"]
        parts = (build.reduce(next(partials), combine, axes) for _ in range(total.components))
        stacked = [build.reshape(x, (x.type.size, 1)) for x in parts]
        results.append(build.reshape(p.concatenate(*stacked, axis=1), total.node.shape))
    return results


def _kernel(tiling: _Tiling, *hooks: Any) -> None:
    sinks: Sequence[Sink] = hooks[: len(tiling.sums)]
    sources: Sequence[Source] = hooks[len(sinks) :]
    (batch, rows, columns), gpu = sources[0].extents, k.target().gpu
    item, down, across = k.blocks(batch, -(-rows // tiling.height), -(-columns // tiling.span))
    (top, height), (left, length) = k.piece(down, tiling.height, rows), k.piece(across, tiling.span, columns)
    thread = k.threads(SUBGROUP) if gpu else 0
    lanes, cells = (1, tiling.span // SUBGROUP) if gpu else (tiling.width, tiling.span)

    def own_columns() -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """Each with the accumulators that it adds to: that of its row, and its own."""
        for cell in range(cells) if gpu else ():
            yield from ((j, 0, cell) for j in k.below(left + cell * SUBGROUP + thread, columns))
        for cell, lane in () if gpu else k.strips(length, lanes):
            yield within([left + cell], (columns,))[0], lane, cell

    sums = [
        _Running(k.local(lanes if along else cells, source.dtype), source, sink, combine, along)
        for source, sink, (combine, along) in zip(sources, sinks, tiling.sums, strict=True)
    ]
    by_row, by_column = [s for s in sums if s.along], [s for s in sums if not s.along]
    for _, _, cell in own_columns():
        _clear(by_column, cell)
    for row in k.serial(height):
        (i,) = within([top + row], (rows,))
        for lane in k.lanes(lanes):
            _clear(by_row, lane)
        for j, lane, cell in own_columns():
            for s in sums:
                at = lane if s.along else cell
                s.totals[at] = k.apply(s.combine, s.totals[at], s.source[item, i, j])
        for s in by_row:
            fold(s.totals, s.combine, lanes)
            total = k.subgroup_reduce(s.totals[0], s.combine) if gpu else s.totals[0]
            for _ in k.when(thread == 0):
                s.sink[item, across, i] = total
    for j, _, cell in own_columns():
        for s in by_column:
            s.sink[item, down, j] = s.totals[cell]


class _Running(NamedTuple):
    totals: k.Buffer
    source: Source
    sink: Sink
    combine: str
    along: bool


def _clear(sums: Sequence[_Running], at: Scalar) -> None:
    for s in sums:
        s.totals[at] = identity(s.combine, s.totals.dtype)
