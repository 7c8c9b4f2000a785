"""Makes a Program fit its target: families stand in for the ops that they serve, and what one kernel could
not do well is split into steps that it can."""

from collections.abc import Collection, Iterator
from typing import Any

from accy.base import dtypes
from accy.base.extents import estimate
from accy.compiler.preparing import Constants, invariants
from accy.compiler.simplify import POINTWISE, simplify
from accy.compiler.splitting import Splitter
from accy.compiler.stages import CONTROL
from accy.kernel.hardware import Target
from accy.library.claims import claim
from accy.library.family import Descriptor
from accy.library.overwriting import last_wins
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, record

# What is prepared before a loop is made in each call, and adds to its peak memory.
_LEAST_STEPS, _MOST_BYTES = 8, 2**24


def select(program: Program, target: Target, constants: Collection[int] = ()) -> Program:
    """`constants` are the positions of the parameters that are the same in every call."""
    return _Selector(target).rewrite(program, constants)


class _Selector(Rewriter):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.copied: set[Node] = set()
        self.constants = Constants()
        self.splitter = Splitter(target)
        self.within: list[Descriptor] = []
        """A user's function may call the op that it is registered for, and then gets the next best kernel."""

    def rewrite(self, program: Program, constants: Collection[int] = ()) -> Program:
        def run(*parameters: Node) -> list[Node]:
            self.constants.assume(parameters[at] for at in constants)
            return self.run(program, parameters)

        self.copied |= _copied_whole(program, self.target)
        self.splitter.survey(program)
        return record(run, program.parameter_types)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        constant = any(isinstance(x, Node) and self.constants.holds(x) for x in operands[-1:])
        built_in = node.op != "transpose" or node in self.copied
        found = claim(node, self.target, self.within, built_in, constant)
        if found is None:
            result = super().evaluate(node, *operands)
            if isinstance(result, Node) and node.op != "projection":
                self.constants.see(result)
            return result
        self.within.append(found.choice.descriptor)
        results = self.run(found.expansion(self.target), operands)
        self.within.pop()
        return results if isinstance(node.types, tuple) else results[0]

    def scan(self, node: Node, *operands: Node, body: Program, **params: Any) -> list[Node]:
        test = {"test": self.rewrite(params["test"])} if "test" in params else {}
        is_long = estimate(params.get("length", _LEAST_STEPS)) >= _LEAST_STEPS
        worthy = [
            at
            for at in invariants(node)
            if self.constants.holds(operands[at])
            or (is_long and estimate(operands[at].type.nbytes) <= _MOST_BYTES)
        ]
        return rebuild(node, *operands, body=self.rewrite(body, worthy), **test)

    while_loop = scan

    def composite(self, node: Node, *operands: Node, definition: Program, **_: Any) -> list[Node]:
        """One that an expansion used, and that nothing claims."""
        return self.run(simplify(definition, self.target), operands)

    def reduce(self, node: Node, x: Node, *, combine: str, axes: Axes) -> Node:
        return self.splitter.reduce(x, combine, axes)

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
        if self.target.gpu and combine is None and not unique:
            operands = x, updates, *indices
            in_order = record(lambda *xs: [last_wins(*xs, axes=axes)], [operand.type for operand in operands])
            return self.run(in_order, operands)[0]
        if self.target.gpu and x.ndim - 1 in axes and len(axes) < x.ndim:
            updates, indices, axes = _row_by_row(x, updates, indices, axes)
        if combine in ("add", "multiply") and x.dtype in dtypes.HALVES and not unique:
            x, updates = build.widen(x), build.widen(updates)
        return build.convert(rebuild(node, x, updates, *indices, axes=axes), node.dtype)


def _row_by_row(
    x: Node, updates: Node, indices: tuple[Node, ...], axes: Axes
) -> tuple[Node, tuple[Node, ...], Axes]:
    """A scatter to columns, with the rows as indices too, so that neighbouring threads stay in one row."""
    rows, rank = p.other_axes(x.ndim, axes), indices[0].ndim
    updates = build.transpose(updates, (*range(rank, updates.ndim), *range(rank)))
    by_axis = {axis: p.iota(shape=updates.shape, axis=at) for at, axis in enumerate(rows)}
    by_axis |= {axis: build.broadcast(i, updates.shape) for axis, i in zip(axes, indices, strict=True)}
    return updates, tuple(by_axis[axis] for axis in range(x.ndim)), tuple(range(x.ndim))


def _copied_whole(program: Program, target: Target) -> set[Node]:
    """The nodes whose every element goes, in order, into a buffer. Other users can follow any layout."""
    adapting: set[Node] = set()
    # On a GPU, the transposes of what is materialized are left for the kernels' own to cancel.
    storing = CONTROL if target.gpu else CONTROL | {"materialize"}
    for node in reversed(program.nodes):
        in_order = node.op in POINTWISE or node.op in ("reshape", "concatenate")
        if (node in adapting or not in_order) and node.op not in storing:
            adapting.update(node.operands)
    return set(program.nodes) - adapting - set(_picking_columns(program))


def _picking_columns(program: Program) -> Iterator[Node]:
    """The transposes that only turn gathered columns back, and so read along the rows of their array."""
    index_ranks: dict[Node, int] = {}
    for node in program.nodes:
        inherited = max((index_ranks.get(x, 0) for x in node.operands), default=0)
        if node.op == "gather" and node.operands[0].ndim - 1 in node.params["axes"]:
            index_ranks[node] = node.operands[1].ndim
        elif node.op in POINTWISE:
            index_ranks[node] = inherited
        elif node.op == "transpose" and node.params["axes"][-1] < inherited:
            yield node
