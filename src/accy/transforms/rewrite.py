"""Rewrites that leave a Program's results as they are: pruning, unrolling and filling in symbols."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from accy.base import extents, location
from accy.base.extents import Expr, Extent
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, inline, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, is_ordered, record
from accy.transforms import control
from accy.transforms.control import Nodes, Step
from accy.transforms.flags import Flags, pick, spread
from accy.transforms.rules import Rule


def prune(program: Program) -> Program:
    """Removes the results of scans and conds that nothing uses, and all the work that only they need."""
    if not any(node.op in ("scan", "cond") for node in program.nodes):
        return program
    return record(
        lambda *nodes: _run_needed(program, nodes, [True] * len(program.results)), program.parameter_types
    )


def _liveness(program: Program, wanted: Flags) -> tuple[set[Node], dict[Node, list[bool]]]:
    """The nodes that the `wanted` results need, and which results of each op with several."""
    live = set(pick(program.results, wanted))
    used = {node: [False] * len(node.types) for node in program.nodes if isinstance(node.types, tuple)}
    for node in reversed(program.nodes):
        if node not in live and not is_ordered(node):
            continue
        live.add(node)
        needed = [True] * len(node.operands)
        if node.op == "projection":
            used[node.operands[0]][node.params["index"]] = True
        elif node.op == "cond":
            branches = [_needs(node.params[key], used[node]) for key in ("if_true", "if_false")]
            needed[1:] = map(any, zip(*branches, strict=True))
        elif node.op == "scan":
            results, carries, before = used[node], node.params["carries"], None
            while before != results:
                before, needed = results.copy(), _needs(node.params["body"], results)
                needed[:carries] = results[:carries] = list(map(max, results[:carries], needed))
        live.update(pick(node.operands, needed))
    return live, used


def _needs(program: Program, wanted: Flags) -> list[bool]:
    live, _ = _liveness(program, wanted)
    return [node in live for node in program.parameters]


def _run_needed(program: Program, arguments: Sequence[Node | None], wanted: Flags) -> Nodes:
    """The `wanted` results of `program`. A value that they do not need may be None."""
    live, used = _liveness(program, wanted)
    values: dict[Node, Any] = dict(zip(program.parameters, arguments, strict=True))
    for node in filter(live.__contains__, program.nodes):
        operands = [values.get(x) for x in node.operands]
        with location.inheriting(node.location):
            values[node] = _rebuild_needed(node, operands, used.get(node, []))
    return [values[node] for node in pick(program.results, wanted)]


def _rebuild_needed(node: Node, operands: list[Any], used: Flags) -> Any:
    params = node.params
    if node.op == "projection":
        return operands[0][params["index"]]
    if node.op == "cond":
        branches = (partial(_run_needed, params[key], operands[1:], used) for key in ("if_true", "if_false"))
        return spread(used, control.cond(operands[0], *branches))
    if node.op != "scan":
        return rebuild(node, *operands)
    init, xs, whole = control.scan_groups(node, operands)
    carried, mapped = used[: len(init)], [x is not None for x in xs]

    def step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
        results = _run_needed(params["body"], [*spread(carried, carry), *spread(mapped, x), *whole], used)
        return results[: len(carry)], results[len(carry) :]

    final, ys = control.scan(step, pick(init, carried), pick(xs, mapped), params["length"], params["reverse"])
    return spread(used, [*final, *ys])


def unrolled_scan(
    step: Step, init: Nodes, xs: Nodes, length: Extent, reverse: bool, factor: int | None
) -> tuple[Nodes, Nodes]:
    """Like `control.scan`, with `factor` steps in each pass. None unrolls a fixed length wholly."""
    if factor is None:
        factor = length if isinstance(length, int) else 1
    if factor <= 1 or (isinstance(length, int) and length == 0):
        return control.scan(step, init, xs, length, reverse)
    count = min(factor, length) if isinstance(length, int) else factor

    def block(carry: Nodes, rows: Nodes) -> tuple[Nodes, Nodes]:
        steps: list[Any] = [None] * count
        for at in reversed(range(count)) if reverse else range(count):
            carry, steps[at] = step(
                carry, [build.reshape(build.slice_axis(x, 0, at, 1), x.shape[1:]) for x in rows]
            )
        columns = zip(*steps, strict=True)
        return carry, [
            p.concatenate(*(build.reshape(y, (1, *y.shape)) for y in ys), axis=0) for ys in columns
        ]

    if length == count:
        return block(init, xs)
    blocks, left = length // count, length % count
    first, rest = (left, 0) if reverse else (0, blocks * count)
    tiled = [
        build.reshape(build.slice_axis(x, 0, first, blocks * count), (blocks, count, *x.shape[1:]))
        for x in xs
    ]
    carry, ys = control.scan(block, init, tiled, blocks, reverse)
    ys = [build.reshape(y, (blocks * count, *y.shape[2:])) for y in ys]
    if left == 0:
        return carry, ys
    carry, tail = control.scan(step, carry, [build.slice_axis(x, 0, rest, left) for x in xs], left, reverse)
    joined = [
        p.concatenate(*(pair[::-1] if reverse else pair), axis=0) for pair in zip(ys, tail, strict=True)
    ]
    return carry, [build.slice_axis(y, 0, 0, length) for y in joined]


class Unroller(Rewriter):
    """Unrolls every scan by `factor`, or wholly if that is None."""

    def __init__(self, factor: int | None) -> None:
        self.factor = factor

    def scan(
        self, node: Node, *operands: Node, body: Program, length: Extent, reverse: bool, **_: Any
    ) -> Nodes:
        init, xs, whole = control.scan_groups(node, operands)
        inner = self.rewrite(body)
        step = control.step_of(lambda *nodes: inline(inner, [*nodes, *whole]))
        final, ys = unrolled_scan(step, init, xs, length, reverse, self.factor)
        return [*final, *ys]


def substituted(program: Program, values: Mapping[Expr, Extent]) -> Program:
    """`program`, with other extents in the place of some symbols."""
    return _Substituter(values).rewrite(program) if values else program


class _Substituter(Rewriter):
    def __init__(self, values: Mapping[Expr, Extent]) -> None:
        self.values = values

    def rewrite(self, program: Program) -> Program:
        types = [Type(x.dtype, self.param(x.shape)) for x in program.parameters]
        return record(lambda *nodes: self.run(program, nodes), types)

    def default(self, node: Node, *operands: Node) -> Any:
        return rebuild(node, *operands, **{key: self.param(value) for key, value in node.params.items()})

    def param(self, value: Any) -> Any:
        match value:
            case Expr():
                return extents.substitute(value, self.values)
            case tuple():
                return tuple(map(self.param, value))
            case Program():
                return self.rewrite(value)
            case Rule():
                return value.changed(lambda rule: [*map(self.rewrite, rule.programs)])
        return value
