"""Partial evaluation: splits a Program into what some parameters determine and what must wait for the rest.

The second part is called *late*. The early values that it reads are its *residuals*.
"""

from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from accy.base import extents
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Extent
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Interpreter, rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, is_ordered, record
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.dependence import downstream, reached, replay, upstream
from accy.transforms.flags import Flags, drop, merge, pick

_CHEAP = 8
"""Elementwise ops up to this cost (a square root) are quicker to repeat than to store and load."""

_CHEAPER_THAN_A_STACK = 14
"""And so is an exponential of what is at hand anyway, if it would be stacked for every step of a loop."""


class Value(NamedTuple):
    node: Node
    late: bool


def _bind(keys: Iterable[Node], values: Iterable[Node]) -> dict[Node, Node]:
    return dict(zip(keys, values, strict=True))


def _unzip(values: Sequence[Value]) -> tuple[list[Node], list[bool]]:
    return [value.node for value in values], [value.late for value in values]


def _is_cheap(node: Node, most: int) -> bool:
    if node.op in ELEMENTWISE:
        return ELEMENTWISE[node.op].cost <= most
    return node.op in p.VIEWS or node.op in ("select", "convert", "bitcast", "pad") or not node.operands


class Halves:
    """The two parts of a Program. `late_results` must flag at least the results that are late."""

    def __init__(self, program: Program, late_parameters: Flags, late_results: Flags) -> None:
        self.program = program = separate(program, late_parameters)
        self.late = downstream(program, pick(program.parameters, late_parameters))
        self.early_results = drop(program.results, late_results)
        self.late_results = pick(program.results, late_results)
        self.effects = [node for node in program.nodes if is_ordered(node)]

    def run_early(self, given: dict[Node, Node], residuals: Nodes) -> list[Node]:
        """The early results, then `residuals`."""
        effects = [node for node in self.effects if node not in self.late]
        return replay([*self.early_results, *residuals], given, effects)

    def run_late(self, given: dict[Node, Node]) -> list[Node]:
        return replay(self.late_results, given, [node for node in self.effects if node in self.late])

    def residuals(self, free: Container[Node], most_from_free: int = _CHEAP) -> list[Node]:
        """Chooses what to keep. A cheap op is repeated instead if keeping its operands takes no more room.

        The `free` values take none.
        """
        ends = self.late_results + [node for node in self.effects if node in self.late]
        readers = [node for node in upstream(ends) if node in self.late]
        kept = {*self.late_results, *(x for node in readers for x in node.operands)} - self.late
        room = dict.fromkeys(self.program.parameters, 0)
        early = [
            node for node in self.program.nodes if node not in self.late and not isinstance(node.types, tuple)
        ]

        def is_cheap(node: Node) -> bool:
            return _is_cheap(node, _CHEAP if any(room.get(x, 1) for x in node.operands) else most_from_free)

        for node in [*self.program.parameters, *early]:
            room[node] = 0 if node in free else extents.estimate(node.type.nbytes)
            if node.op != "parameter" and is_cheap(node):
                room[node] = min(room[node], sum(room[x] for x in set(node.operands)))
        for node in reversed(early):
            stays = node in free and node.operands and node.op not in p.VIEWS
            if node in kept and is_cheap(node) and not stays:
                extra = set(node.operands) - kept
                if sum(room[x] for x in extra) <= extents.estimate(node.type.nbytes):
                    kept.remove(node)
                    kept |= extra
        return sorted(kept, key=lambda node: node.serial)


class _Separator(Interpreter):
    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op == "projection" or any(value.late for value in operands):
            return super().evaluate(node, *operands)
        return self.default(node, *operands)

    def default(self, node: Node, *operands: Value) -> Any:
        nodes, flags = _unzip(operands)
        copy = rebuild(node, *nodes)
        return [Value(y, any(flags)) for y in copy] if isinstance(copy, list) else Value(copy, any(flags))

    def composite(self, node: Node, *operands: Value, definition: Program, **_: Any) -> list[Value]:
        return self.run(definition, operands)

    def scan(
        self, node: Node, *operands: Value, body: Program, length: Extent, reverse: bool, **_: Any
    ) -> Any:
        """Two scans. The first stacks the residuals, but for those that no step changes."""
        nodes, flags = _unzip(operands)
        late = reached(node, flags)
        init, xs, whole = control.scan_groups(node, nodes)
        carried = late[: len(init)]
        halves = Halves(body, [*carried, *flags[len(init) :]], late)
        carry_in, x_in, whole_in = control.scan_groups(node, halves.program.parameters)
        varying = downstream(halves.program, [*carry_in, *x_in, *halves.effects])
        steady = {*halves.program.nodes, *whole_in} - varying
        residuals = halves.residuals(steady | set(x_in), _CHEAPER_THAN_A_STACK)
        hoisted = [x for x in residuals if x in steady]
        outside = _bind(whole_in, whole)
        outside |= _bind(hoisted, replay(hoisted, outside))
        stacked = [x for x in residuals if x not in steady and x not in x_in]
        count = len(init) - sum(carried)
        new = [x for x in stacked if x not in halves.early_results[count:]]

        def early_step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
            results = halves.run_early(outside | _bind([*drop(carry_in, carried), *x_in], [*carry, *x]), new)
            return results[:count], results[count:]

        def late_step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
            results = halves.run_late(
                outside | _bind([*pick(carry_in, carried), *x_in, *stacked], [*carry, *x])
            )
            return results[: len(carry)], results[len(carry) :]

        early_final, early_ys = control.scan(early_step, drop(init, carried), xs, length, reverse)
        stacks = _bind([*halves.early_results[count:], *new], early_ys)
        late_xs = [*xs, *(stacks[x] for x in stacked)]
        late_final, late_ys = control.scan(late_step, pick(init, carried), late_xs, length, reverse)
        return list(map(Value, merge(late, [*late_final, *late_ys], [*early_final, *early_ys]), late))

    def cond(
        self, node: Node, predicate: Value, *operands: Value, if_true: Program, if_false: Program
    ) -> Any:
        """Two conds. The first gives the residuals of both branches, with zeros for those of the other."""
        if predicate.late:
            return self.default(node, predicate, *operands)
        nodes, flags = _unzip(operands)
        late = reached(node, [False, *flags])
        branches = [Halves(branch, flags, late) for branch in (if_true, if_false)]
        given, own = {}, {}
        for branch in branches:
            given[branch] = _bind(branch.program.parameters, nodes)
            own[branch] = [x for x in branch.residuals(free=given[branch]) if x not in given[branch]]
        count = len(late) - sum(late)

        def run_early(branch: Halves) -> Nodes:
            results = branch.run_early(given[branch], own[branch])
            found = {branch: results[count:]}
            padded = [found.get(b) or [build.full_like(x, 0) for x in own[b]] for b in branches]
            return results[:count] + padded[0] + padded[1]

        early = control.cond(predicate.node, *(partial(run_early, branch) for branch in branches))
        residuals = iter(early[count:])
        runs = [partial(b.run_late, given[b] | {x: next(residuals) for x in own[b]}) for b in branches]
        return list(map(Value, merge(late, control.cond(predicate.node, *runs), early), late))

    def while_loop(self, node: Node, *operands: Value, test: Program, body: Program) -> Any:
        """With no bound on the steps there is nowhere to keep residuals: the late loop does it all again."""
        nodes, flags = _unzip(operands)
        late = reached(node, flags)
        if all(late):
            return self.default(node, *operands)
        flags[: len(late)] = late

        def run_early(program: Program, results: Flags, carry: Nodes) -> Nodes:
            halves = Halves(program, flags, results)
            arguments = [*merge(late, pick(nodes[: len(late)], late), carry), *nodes[len(late) :]]
            return halves.run_early(_bind(halves.program.parameters, arguments), [])

        early = control.while_loop(
            lambda carry: run_early(test, [False], carry)[0],
            partial(run_early, body, late),
            drop(nodes[: len(late)], late),
        )
        return list(map(Value, merge(late, pick(rebuild(node, *nodes), late), early), late))


def separate(program: Program, late: Flags) -> Program:
    """The same function, in which no early value comes out of an op that has a late operand."""
    mixed = downstream(program, pick(program.parameters, late))
    if not any(isinstance(node.types, tuple) for node in mixed):
        return program
    return record(
        lambda *parameters: _unzip(_Separator().run(program, list(map(Value, parameters, late))))[0],
        program.parameter_types,
    )


def split(program: Program, late_parameters: Flags, late_results: Flags) -> tuple[Program, Program]:
    """Two Programs. One takes the early parameters to the early results and the residuals.

    The other takes the residuals and the late parameters to the late results.
    """
    halves = Halves(program, late_parameters, late_results)
    early = drop(halves.program.parameters, late_parameters)
    residuals = halves.residuals(free=set(early))
    late = residuals + pick(halves.program.parameters, late_parameters)
    return (
        record(lambda *nodes: halves.run_early(_bind(early, nodes), residuals), [x.type for x in early]),
        record(lambda *nodes: halves.run_late(_bind(late, nodes)), [x.type for x in late]),
    )
