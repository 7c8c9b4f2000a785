"""Decides which nodes are computed once, as *stages*, and which are computed again wherever they are used.

Walking backwards, each node learns its demands: which stages want it, and at which index. If computing it
for every demand costs less than storing it and reading it back, it passes the demands on to its operands.
Otherwise it becomes a stage, and makes one demand of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Extent, Shape, estimate
from accy.compiler import indexing
from accy.compiler.indexing import Index
from accy.compiler.simplify import MOST_PARTS
from accy.compiler.updates import Updates, updated_operands
from accy.kernel.hardware import Target
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program

CONTROL = frozenset({"scan", "while_loop", "cond", "print", "run_kernel", "collective"})
"""The ops that are steps of a plan as they stand. They take and give whole buffers."""

UNCHANGED = frozenset({"after", "materialize"})
"""The ops that give their first operand."""

# These bound a stage's code, and the depth to which lowering it recurses.
_DEEPEST = 40
_MOST_DEMANDS = 32

# Work this slight is worth repeating to save a launch.
_SLIGHT = 12

# A reduction of up to so many terms is written out: where they are neighbours on a GPU, and where they are
# not. A CPU writes out any run that shares its vector with others.
_FEW_IN_A_ROW, _FEW_ACROSS_ROWS = 4, 8

# So is one of up to so many terms that meets a table, if it has at least so many rows and columns.
FEW_IN_A_TABLE, _LEAST_TABLE = 32, 8

# From so many elements on, a GPU gains more from saving a pass than it loses by sweeping short rows.
_WORTH_A_PASS = 2**20

_SECTOR_BYTES = 32

# A strided view is copied if each of its elements is read so many times, and so many are read in all.
_REREAD, _WORTH_A_COPY = 8, 2**15

# An array over so many pairs is computed again for each pass, however dear, as it might not fit in memory.
_TOO_MANY_PAIRS = 2**30

# A cone with more inputs or cost than this is just taken to be dear, which keeps the analysis linear.
_MOST_INPUTS, _DEAR = 8, 1000


class Read(NamedTuple):
    node: Node
    position: Extent


@dataclass(eq=False)
class Stage:
    """A node with everything that is inlined into it, computed once for each index of `domain`."""

    node: Node
    domain: Shape
    reads: list[Read] = field(default_factory=list)
    """Of buffers and other stages, in terms of `index`."""
    counters: list[Extent] = field(default_factory=list)
    """The coordinates that it computes with, such as an iota's."""
    inlined: list[Node] = field(default_factory=list)
    cost: int = 0

    @property
    def index(self) -> Index:
        return indexing.every_index(self.domain)

    @property
    def position(self) -> Extent:
        return indexing.flatten(self.index, self.domain)

    def is_aligned(self, read: Read) -> bool:
        """Whether it reads just the element at its own position."""
        regular = self.node.op not in CONTROL and self.node.op not in ("custom_call", "scatter")
        return regular and read.position == self.position and read.node.type.size == extents.size(self.domain)

    @property
    def reduces(self) -> bool:
        return self.node.op == "reduce" and len(self.domain) > self.node.ndim


def underlying(node: Node) -> Node:
    """The node whose buffer can serve as this one's."""
    while node.op in ("reshape", *UNCHANGED) and (node.operands[0].op != "constant" or node.operands[0].ndim):
        node = node.operands[0]
    return node


def is_given(node: Node) -> bool:
    """Whether a node is in a buffer already, with no stage to compute it."""
    return node.op in ("parameter", "projection") or (node.op == "constant" and node.ndim > 0)


def contractible(program: Program) -> set[Node]:
    """The products that have one use, so that fusing them with it changes no other value."""
    return {
        x
        for x in program.nodes
        if x.op == "multiply" and x.dtype in (dtypes.float32, dtypes.float64) and program.uses[x] == 1
    }


def own_cost(node: Node) -> int:
    if node.op in ELEMENTWISE:
        return ELEMENTWISE[node.op].cost
    if node.op in p.VIEWS or node.op in UNCHANGED or not node.operands:
        return 0
    return 1 if node.op == "convert" else 2


def meets_a_table(reduction: Node) -> bool:
    """Whether it runs over the short last axis of an array of rows by columns, as distances do."""
    x = reduction.operands[0]
    if x.ndim < 3 or min(map(estimate, x.shape[-3:-1])) < _LEAST_TABLE:
        return False
    columns, terms = map(estimate, x.shape[-2:])
    return terms <= _FEW_IN_A_ROW or (reduction.params["axes"] == (x.ndim - 1,) and terms <= 4 * columns)


def find_stages(program: Program, target: Target) -> list[Stage]:
    """The stages, in the program's order."""
    return _Finder(program, target).stages[::-1]


class _Demand(NamedTuple):
    times: float
    """How many elements it asks for in all."""
    depth: int
    scattered: bool = False
    """Whether they are looked up, so that each array behind them costs a whole sector."""


class _Cone(NamedTuple):
    """What it would take to compute one element from the values that are stored in any case."""

    cost: int
    inputs: frozenset[Node]
    rides: bool
    """Whether it follows a product or a reduction, whose kernel could compute it on the way out."""


class _Finder:
    def __init__(self, program: Program, target: Target) -> None:
        # One operation on one element, and one launch, each as the bytes that could be moved in that time.
        self.operation_bytes, self.launch_bytes = (0.1, 2**21) if target.gpu else (0.4, 2**13)
        self.few_in_a_row = _FEW_IN_A_ROW if target.gpu else indexing.SHORT_RUN
        self.gpu = target.gpu
        self.stages: list[Stage] = []
        self.demands: dict[Node, dict[tuple[Stage, Index], _Demand]] = defaultdict(dict)
        self.stored = set(map(underlying, program.results))
        self.cones: dict[Node, _Cone] = {}
        self.stretched = {
            (x.operands[0].type.size, x.shape) for x in program.nodes if x.op == "broadcast" and target.gpu
        }
        for node in (*program.parameters, *program.nodes):
            if not isinstance(node.types, tuple):
                self.cones[node] = self.cone(node)
        self.updates = Updates(program, underlying, lambda x: is_given(x) or self.is_always_stage(x))
        for node in reversed((*program.parameters, *program.nodes)):
            self.visit(node)

    def is_always_stage(self, node: Node) -> bool:
        if node.op == "reduce":
            return self.is_swept(node)
        long_concatenation = node.op == "concatenate" and 2 * len(node.operands) > MOST_PARTS
        return isinstance(node.types, tuple) or node.op == "scatter" or long_concatenation

    def is_swept(self, reduction: Node) -> bool:
        """Whether it is a loop. A short one is written out term by term instead, like elementwise work.

        On a GPU even a short row is swept if it is read from memory and then normalised, which saves a pass.
        """
        x, axes = reduction.operands[0], reduction.params["axes"]
        terms, in_rows = extents.size(p.lengths(x, axes)), extents.size(x.shape[axes[-1] + 1 :]) == 1
        if (
            terms in range(FEW_IN_A_TABLE + 1)
            and in_rows
            and not self.cones[x].inputs
            and meets_a_table(reduction)
        ):
            return False
        if not isinstance(terms, int) or terms > (self.few_in_a_row if in_rows else _FEW_ACROSS_ROWS):
            return True
        normalised = in_rows and (reduction.type.size, x.shape) in self.stretched
        if not normalised or estimate(x.type.size) < _WORTH_A_PASS:
            return False
        return any(y.type.size == x.type.size for y in self.cones[x].inputs)

    def cone(self, node: Node) -> _Cone:
        if is_given(node) or self.is_always_stage(node):
            rides = node.op == "reduce" or (node.op == "projection" and node.operands[0].op == "custom_call")
            return _Cone(0, frozenset({node}), rides)
        if node.op == "broadcast" and node.operands[0].type.size != node.type.size:
            return _Cone(0, frozenset(), self.cones[node.operands[0]].rides)
        cones = [self.cones[x] for x in node.operands]
        inputs = frozenset().union(*(cone.inputs for cone in cones))
        terms = len(indexing.through_reduce(node, (0,) * node.ndim)) if node.op == "reduce" else 1
        one_part = node.op == "concatenate" and not indexing.interleaves(node)
        costs = [cone.cost for cone in cones]
        cost = terms * (own_cost(node) + (max(costs) if one_part else sum(costs)))
        if len(inputs) > _MOST_INPUTS or cost > _DEAR:
            cost, inputs = _DEAR, inputs and frozenset({node})
        spreads = node.op == "gather" and estimate(node.type.size) > 2 * estimate(node.operands[0].type.size)
        in_step = cones[1:] if spreads else cones
        is_shifted = node.op in ("slice", "pad", "concatenate")
        return _Cone(cost, inputs, not is_shifted and any(cone.rides for cone in in_step))

    def visit(self, node: Node) -> None:
        demands = self.demands.pop(node, {})
        if not demands and node not in self.stored and not isinstance(node.types, tuple):
            return  # Only an `after` mentions it.
        if node.op == "materialize":
            self.stored.add(underlying(node))
        if not is_given(node) and not self.is_stage(node, demands):
            for (stage, index), demand in demands.items():
                self.expand(node, stage, index, demand)
            return
        for stage, index in demands:
            stage.reads.append(Read(node, indexing.flatten(index, node.shape)))
        if not is_given(node):
            self.start(node)

    def is_stage(self, node: Node, demands: dict[tuple[Stage, Index], _Demand]) -> bool:
        return self.is_always_stage(node) or node in self.stored or self.pays_to_store(node, demands)

    def pays_to_store(self, node: Node, demands: dict[tuple[Stage, Index], _Demand]) -> bool:
        if not demands or not node.operands or underlying(node) is not node:
            return False
        cone, size = self.cones[node], max(1, estimate(node.type.size))
        if max(demand.depth for demand in demands.values()) > _DEEPEST:
            return True
        if node.op != "broadcast" and self.updates.must_precede(node, (stage.node for stage, _ in demands)):
            return True
        times = sum(demand.times for demand in demands.values())
        if node.op == "transpose" and math.isinf(times) and cone.cost > 1:
            return any(_straightens(node, index) for _, index in demands)
        if node.op in ("slice", "transpose") and self.rereads_in_strides(node, demands):
            return True
        if own_cost(node) == 0:  # A repeated scalar, as the gradient of a sum is, has no rows to copy.
            return math.isinf(times) and node.op == "broadcast" and node.operands[0].ndim == 0
        is_light = not cone.inputs or (cone.cost <= _SLIGHT and times <= 2 * size)
        if len(demands) > _MOST_DEMANDS * (4 if is_light else 1) or math.isinf(times):
            return True
        if _is_rotation(node):
            return False
        stages = {stage for stage, _ in demands}
        if cone.rides and cone.inputs and any(stage.node.op == "custom_call" for stage in stages):
            return True
        slight = cone.cost * len(demands) <= _SLIGHT
        # What all lanes share is computed outside their loops.
        hoisted = size == 1 and cone.cost <= 3 * _SLIGHT
        widens = node.op == "convert" and cone.cost == 1 and cone.inputs and node.dtype == dtypes.float32
        if times <= size or hoisted or (widens and node.operands[0].dtype in dtypes.HALVES):
            return False
        if not cone.inputs and size >= _TOO_MANY_PAIRS and times <= _SLIGHT * size:
            return False
        own_bytes = size * node.dtype.itemsize
        if _stays_in_a_row(node, demands):
            return cone.cost > (_SLIGHT // 2 if cone.inputs else _SLIGHT)
        input_bytes = sum(min(size, estimate(x.type.size)) * x.dtype.itemsize for x in cone.inputs)
        work = cone.cost if cone.inputs else cone.cost - 1  # Reading a stored value back is an operation too.
        passes = min(len(stages), times / size)
        repeating = (times - size) * work * self.operation_bytes + (passes - 1) * input_bytes
        lookups = sum(demand.times for demand in demands.values() if demand.scattered)
        repeating += lookups * max(0, len(cone.inputs) - 1) * _SECTOR_BYTES
        storing = (1 + len(stages)) * own_bytes + (self.launch_bytes if slight and not cone.rides else 0)
        return storing < repeating

    def rereads_in_strides(self, view: Node, demands: dict[tuple[Stage, Index], _Demand]) -> bool:
        """Whether a CPU's lanes would gather it again and again, when they could load a copy in vectors."""
        least = max(_WORTH_A_COPY, _REREAD * estimate(view.type.size))
        often = (at for at, demand in demands.items() if least <= demand.times < math.inf)
        return not self.gpu and any(_is_gathered(view, stage, index) for stage, index in often)

    def start(self, node: Node) -> None:
        """Makes a stage of `node`."""
        whole, reduces = _taken_whole(node), node.op == "reduce" and self.is_swept(node)
        stage = Stage(node, node.operands[0].shape if reduces else _domain(node))
        self.stages.append(stage)
        once = _Demand(estimate(extents.size(stage.domain)), 0)
        for x in map(underlying, whole):
            self.stored.add(x)
            stage.reads.append(Read(x, 0))
        if node.op == "custom_call":
            for x, reads in zip(node.operands[len(whole) :], node.params["instance"].reads, strict=True):
                times = reads * max(1, estimate(x.type.size))
                self.demand(x, stage, indexing.every_index(x.shape), _Demand(times, 0))
        elif node.op == "scatter":
            for x in node.operands[1:]:
                self.demand(x, stage, stage.index[: x.ndim], once)
        elif reduces:
            self.demand(node.operands[0], stage, stage.index, once)
        elif node.op not in CONTROL:
            self.expand(node, stage, stage.index, once)

    def expand(self, node: Node, stage: Stage, index: Index, demand: _Demand) -> None:
        stage.inlined.append(node)
        stage.cost += own_cost(node)
        if node.op == "iota":
            stage.counters.append(index[node.params["axis"]])
        elif node.op == "concatenate":
            stage.counters.append(indexing.along_memory(index, node.shape, node.params["axis"]).value)
        elif node.op == "pad":
            stage.counters += [x.value for x in indexing.through_pad(node, index)[1] if not x.always_holds]
        in_parts = node.op in ("pad", "concatenate")
        for x, inner in _operand_indices(node, index):
            share = estimate(x.type.size) / max(1, estimate(node.type.size)) if in_parts else 1
            scattered = demand.scattered or (
                node.op == "gather" and x is node.operands[0] and len(node.params["axes"]) == x.ndim
            )
            self.demand(x, stage, inner, _Demand(demand.times * share, demand.depth + 1, scattered))

    def demand(self, node: Node, stage: Stage, index: Index, demand: _Demand) -> None:
        demands = self.demands[node]
        earlier = demands.get((stage, index), demand)
        demands[stage, index] = _Demand(*map(max, earlier, demand))  # type: ignore[arg-type]


def _taken_whole(node: Node) -> tuple[Node, ...]:
    """The first operands, which must be in buffers: all those of a step, or those that are updated."""
    return node.operands if node.op in CONTROL else updated_operands(node)


def _domain(node: Node) -> Shape:
    """What its stage runs over, unless that is a sweep. A scatter runs over its updates."""
    if isinstance(node.types, tuple):
        return ()
    return node.operands[1].shape if node.op == "scatter" else node.shape


def _stays_in_a_row(node: Node, demands: Iterable[tuple[Stage, Index]]) -> bool:
    """Whether its users look like the sweeps of one row's kernel, between which it would stay in cache."""
    reads = [(stage, Read(node, indexing.flatten(index, node.shape))) for stage, index in demands]
    sweeps_rows = (stage.reduces and len(stage.domain) - 1 in stage.node.params["axes"] for stage, _ in reads)
    return any(sweeps_rows) and all(stage.is_aligned(read) for stage, read in reads)


def _straightens(transpose: Node, index: Index) -> bool:
    """Whether a reader finds it at steady strides, and not its operand, as with heads put side by side."""
    (x,) = transpose.operands

    def is_steady(position: Extent) -> bool:
        return all(atom.kind == "symbol" for atom in extents.atoms(position))

    inner = indexing.flatten(indexing.through_view(transpose, index), x.shape)
    return is_steady(indexing.flatten(index, transpose.shape)) and not is_steady(inner)


def _is_gathered(view: Node, stage: Stage, index: Index) -> bool:
    """Whether neighbours along a stage's last axis are neighbours in the view, but not in its operand."""
    lane = stage.index[-1] if stage.domain else 0
    if not isinstance(lane, extents.Expr) or extents.at_most(stage.domain[-1], indexing.SHORT_RUN):
        return False
    own = indexing.flatten(index, view.shape)
    inner = indexing.flatten(indexing.through_view(view, index), view.operands[0].shape)
    return extents.stride(own, lane) == 1 and extents.stride(inner, lane) != 1


def _is_rotation(node: Node) -> bool:
    """Whether it only puts slices of one array in another order, so that storing that array would do."""
    sources = {x.operands[0] if x.op == "slice" else x for x in node.operands}
    return node.op == "concatenate" and len(sources) == 1 and sources.pop().shape == node.shape


def _operand_indices(node: Node, index: Index) -> Iterator[tuple[Node, Index]]:
    operands = node.operands
    if node.op in p.VIEWS:
        yield operands[0], indexing.through_view(node, index)
    elif node.op == "pad":
        yield operands[0], indexing.through_pad(node, index)[0]
        yield operands[1], ()
    elif node.op == "concatenate":
        yield from indexing.through_concatenate(node, index)
    elif node.op == "reduce":
        yield from ((operands[0], term) for term in indexing.through_reduce(node, index))
    elif node.op == "gather":
        x, axes, rank = operands[0], node.params["axes"], operands[1].ndim
        unknown = [
            extents.symbol(f"%data{node.serial}.{axis}.{index[:rank]}", 0, x.shape[axis] - 1) for axis in axes
        ]
        yield x, indexing.merged(axes, unknown, index[rank:])
        yield from ((indices, index[:rank]) for indices in operands[1:])
    else:
        yield from ((x, index) for x in (operands[:1] if node.op == "after" else operands))
