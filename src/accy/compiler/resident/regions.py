"""Finds the parts of a Program that work on a batch of small arrays, one place of the batch at a time.

That is what `vmap` makes of a function of a few vectors and matrices. Fused as usual, a CPU's lanes would run
along rows of a few elements, and gather at every product and broadcast. Such a *region* is better written out
as scalars, with a place in each lane.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from accy.base import extents, location
from accy.base.extents import Shape, estimate
from accy.compiler import indexing
from accy.compiler.resident.batch import Batch
from accy.compiler.resident.straight import in_one_kernel
from accy.compiler.simplify import POINTWISE
from accy.kernel.hardware import Target
from accy.library.claims import may_be_registered
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, nested
from accy.transforms.dependence import between, upstream

# An axis up to this long is written out. A longer one fills most of a vector by itself.
_AXES = Batch(short=12, shape=())

# Fewer places would not repay the time that the code takes to compile. Nor would more operations for each.
_FEWEST_PLACES, _MOST_WORK = 256, 10_000

# In elements transposed: an awkward operation, and storing an element that could have been summed at once.
_AWKWARD, _STORING = 2, 8

_REARRANGING = frozenset({"pad", "concatenate", "reduce", "dot_general", "gather", "scatter"})
_WRITTEN_OUT = (POINTWISE - {"check"}) | p.VIEWS | _REARRANGING


class _Region(NamedTuple):
    batch: Batch
    inputs: list[Node]
    outputs: list[Node]


def place_by_place(program: Program, target: Target) -> Program:
    """Gives a kernel of its own to each region that gains from one."""
    found = {} if target.gpu else {inner: _Survey(inner) for inner in nested(program) if _may_gain(inner)}
    found = {inner: survey for inner, survey in found.items() if survey.regions}
    return _Rewriter(found, target).rewrite(program) if found else program


def _long_shape(x: Node) -> Shape:
    return p.lengths(x, _AXES.long_axes(x.shape))


def _run(x: Node) -> int:
    """How many neighbouring elements belong to one place."""
    return _AXES.held(x.shape[max(_AXES.long_axes(x.shape), default=-1) + 1 :])


def _is_awkward(node: Node) -> bool:
    """Whether lanes along its elements would gather, or branch for each few."""
    if isinstance(node.types, tuple) or estimate(extents.size(_long_shape(node))) < _FEWEST_PLACES:
        return False
    if node.op in ("pad", "concatenate") and _run(node) > max(map(_run, node.operands)):
        return node.op == "pad" or not indexing.interleaves(node)
    is_table = _run(node) > _AXES.held(node.shape[-1:])
    moved = (is_table and x.op in p.VIEWS and x.op != "reshape" and x.operands[0].ndim for x in node.operands)
    is_wide = node.op in _WRITTEN_OUT and max(map(_run, (node, *node.operands))) > indexing.SHORT_RUN
    return is_wide and node.op not in p.VIEWS and (node.op in _REARRANGING or any(moved))


def _reduces_a_run(node: Node) -> bool:
    is_many = node.op == "reduce" and estimate(extents.size(_long_shape(node))) >= _FEWEST_PLACES
    return is_many and _run(node.operands[0]) > _run(node)


def _may_gain(program: Program) -> bool:
    return not program.ordered and any(_is_awkward(x) or _reduces_a_run(x) for x in program.nodes)


def _stays_in_place(node: Node) -> bool:
    """Whether an element needs only those of its own place, and of arrays that all places share."""
    long = _long_shape(node)
    if any(_long_shape(x) not in (long, ()) for x in node.operands):
        return False
    if node.op in p.VIEWS and _long_shape(x := node.operands[0]):
        place = indexing.every_index(long)
        corner = next(Batch(_AXES.short, long).indices(node.shape, place))
        return indexing.merged(_AXES.long_axes(x.shape), place, (0,) * (x.ndim - len(long))) == tuple(
            0 if isinstance(i, int) else i for i in indexing.through_view(node, corner)
        )
    if node.op == "pad":
        moves = ((node.params["start"][a], node.params["step"][a]) for a in _AXES.long_axes(node.shape))
        return all(move == (0, 1) for move in moves)
    if node.op == "scatter":
        return not _AXES.long_axes(p.lengths(node, node.params["axes"]))
    if node.op == "dot_general":
        return not may_be_registered(node) and _AXES.work_of(node) <= _MOST_WORK and _keeps_order(node)
    return True


def _keeps_order(product: Node) -> bool:
    """Whether each operand's long axes have the same order in the result, which equal lengths would hide."""
    sides = zip(product.operands, product.params["batch"], strict=True)
    orders = (
        [a for a in (*batch, *p.other_axes(x.ndim, batch)) if a in _AXES.long_axes(x.shape)]
        for x, batch in sides
    )
    return all(order == sorted(order) for order in orders)


class _Survey:
    """A path that leaves a region can only come back at a higher level, so each can run all at once."""

    def __init__(self, program: Program) -> None:
        self.known: set[Node] = set()
        """The small arrays that come from no data, such as the indices of a diagonal."""
        self.batches: dict[Node, Shape] = {}
        """For the nodes that stay in place."""
        self.levels = dict.fromkeys(program.parameters, 0)
        for node in program.nodes:
            self.visit(node)
        self.results = set(map(self.source, program.results))
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in (node for node in program.nodes if self.source(node) is node):
            for x in node.operands:
                self.users[self.source(x)].append(node)
        self.regions = [region for members in self.connected() if (region := self.region(members))]

    def visit(self, node: Node) -> None:
        is_single = not isinstance(node.types, tuple) and 0 not in node.shape
        indices = node.operands[{"gather": 1, "scatter": 2}.get(node.op, len(node.operands)) :]
        if is_single and not _long_shape(node) and self.known.issuperset(node.operands):
            if node.op in _WRITTEN_OUT or node.op in ("constant", "iota"):
                self.known.add(node)
        elif (
            is_single and node.op in _WRITTEN_OUT and self.known.issuperset(indices) and _stays_in_place(node)
        ):
            self.batches |= {node: _long_shape(node)} if _long_shape(node) else {}
        own = self.batches.get(node)
        waits = (self.levels[x] + (self.batches.get(x, own) != own) for x in node.operands)
        self.levels[node] = max(waits, default=0)

    def source(self, x: Node) -> Node:
        """Views are no part of a region. They are taken again wherever they are used."""
        while x.op in p.VIEWS and x in self.batches:
            x = x.operands[0]
        return x

    def stage_of(self, x: Node) -> tuple[Shape | None, int]:
        return self.batches.get(x), self.levels[x]

    def connected(self) -> Iterator[list[Node]]:
        seen: set[Node] = set()
        for first in (x for x in self.batches if x.op not in p.VIEWS and x not in seen):
            seen.add(first)
            found = [first]
            for node in found:
                for x in (*map(self.source, node.operands), *self.users[node]):
                    if x not in seen and self.stage_of(x) == self.stage_of(first):
                        seen.add(x)
                        found.append(x)
            yield found

    def revisits(self, members: Sequence[Node]) -> Iterator[Node]:
        """The work on a run that follows a total of one, as in a norm. Otherwise it would be a pass apart."""
        following: set[Node] = set()
        for node in sorted(members, key=lambda x: x.serial):
            if _reduces_a_run(node) or not following.isdisjoint(map(self.source, node.operands)):
                following.add(node)
                if _run(node) > 1 and node.op != "reduce":
                    yield node

    def region(self, members: Sequence[Node]) -> _Region | None:
        """None unless the work that is awkward outweighs the transposing."""
        awkward = sum(map(_AXES.work_of, {*filter(_is_awkward, members), *self.revisits(members)}))
        is_lone_product = [x.op for x in members] == ["dot_general"]  # That has kernels of its own.
        if not awkward or is_lone_product or sum(map(_AXES.work_of, members)) > _MOST_WORK:
            return None
        inside = set(members)
        sources = dict.fromkeys(self.source(x) for node in members for x in node.operands)
        inputs = [x for x in sources if x not in inside and x not in self.known]
        outputs = [x for x in members if x in self.results or not inside.issuperset(self.users[x])]
        summed = (x for x in outputs if any(y.op == "reduce" and y not in inside for y in self.users[x]))
        moved = sum(_AXES.held(x.shape) for x in (*inputs, *outputs) if _long_shape(x))
        moved += _STORING * sum(_AXES.held(x.shape) for x in summed)
        # What is computed from broadcasts alone may be far too large to store.
        is_stored = any(_long_shape(x) and x.op != "broadcast" for x in inputs)
        batch = Batch(_AXES.short, self.batches[members[0]])
        return (
            _Region(batch, inputs, outputs) if outputs and is_stored and _AWKWARD * awkward >= moved else None
        )


class _Rewriter(Rewriter):
    def __init__(self, surveys: dict[Program, _Survey], target: Target) -> None:
        self.surveys, self.target = surveys, target

    def composite(self, node: Node, *operands: Node, **_: Any) -> list[Node]:
        return rebuild(node, *operands)

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        """Takes the regions by level, each after whatever its inputs need."""
        values = dict(zip(program.parameters, arguments, strict=True))

        def reach(targets: Sequence[Node]) -> list[Node]:
            nodes = tuple(upstream(targets, values))
            given = tuple(dict.fromkeys(x for node in nodes for x in node.operands if x in values))
            found = Rewriter.run(self, Program(given, nodes, nodes), [values[x] for x in given])
            values.update(zip(nodes, found, strict=True))
            return [values[x] for x in targets]

        if (survey := self.surveys.get(program)) is None:
            return super().run(program, arguments)
        for batch, inputs, outputs in sorted(survey.regions, key=lambda x: survey.levels[x.outputs[0]]):
            operands = reach(inputs)
            with location.inheriting(outputs[-1].location):
                results = in_one_kernel(between(inputs, outputs), batch, operands, self.target)
            values.update(zip(outputs, results, strict=True))
        return reach(program.results)
