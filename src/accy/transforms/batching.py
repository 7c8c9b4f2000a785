"""Batching: runs a Program for many *lanes* at once. A value that differs between lanes gets a first axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Extent, Shape, estimate
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Copier, inline, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, is_ordered, nested, record, subprograms
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.dependence import reached, reached_results, reaches_test
from accy.transforms.flags import Flags, drop, floats, merge, pick
from accy.transforms.lifting import Lifting
from accy.transforms.rules import Rule, stop_gradient

_CAN_FAIL = frozenset({"check", "custom_call", "while_loop"})
"""Ops that may raise, or never end, in a lane that should not have run them."""

_SHARE_OPERANDS = frozenset({"dot_general", "gather", "scan"})
"""Ops that cost much more when each lane has its own copy of an operand."""

_MOST_COPIED = 256
"""So few elements are cheap to copy even so."""


class Lanes(NamedTuple):
    node: Node
    batched: bool


def _after_first(axes: Sequence[int]) -> Axes:
    return tuple(axis + 1 for axis in axes)


def _contains(program: Program, ops: frozenset[str]) -> bool:
    return any(node.op in ops for part in nested(program) for node in part.nodes)


def _choose(active: Node, if_true: Node, if_false: Node) -> Node:
    return build.where(build.broadcast(active, if_true.shape, (0,)), if_true, if_false)


def _any(active: Node) -> Node:
    return build.reduce(active, "maximum", range(active.ndim))


class Batcher(Lifting):
    """The method for an op with one result runs if any operand is batched, and returns the batched node."""

    def __init__(self, size: Extent) -> None:
        self.size = size

    def evaluate(self, node: Node, *operands: Any) -> Any:
        several = isinstance(node.types, tuple)
        if node.op == "projection":
            return super().evaluate(node, *operands)
        if any(self.lifted(operands)):
            result = super().evaluate(node, *operands)
            return result if several else Lanes(result, True)
        result = rebuild(node, *(x.node for x in operands))
        return [Lanes(y, False) for y in result] if several else Lanes(result, False)

    def full(self, x: Lanes) -> Node:
        return x.node if x.batched else build.broadcast(x.node, (self.size, *x.node.shape))

    def lifted_results(self, node: Node, operands: Sequence[Lanes]) -> Flags:
        return reached(node, self.lifted(operands))

    def lifted(self, values: Sequence[Lanes]) -> Flags:
        return [value.batched for value in values]

    def pack(self, values: Sequence[Lanes], flags: Flags, stacked: bool = False) -> Nodes:
        lifted = [build.move_axis(self.full(value), 0, stacked) for value in pick(values, flags)]
        return merge(flags, lifted, [value.node for value in drop(values, flags)])

    def unpack(self, nodes: Nodes, flags: Flags, stacked: bool = False) -> list[Lanes]:
        pairs = zip(nodes, flags, strict=True)
        return [Lanes(build.move_axis(x, int(stacked), 0) if flag else x, flag) for x, flag in pairs]

    def default(self, node: Node, *operands: Lanes) -> Any:
        return (self._alike if node.op in ELEMENTWISE else self._lane_by_lane)(node, *operands)

    def _alike(self, node: Node, *operands: Lanes, **_: Any) -> Node:
        return rebuild(node, *map(self.full, operands))

    def _lane_by_lane(self, node: Node, *operands: Lanes) -> list[Lanes]:
        """A loop over the lanes, for an op with effects or with no rule."""
        flags, nodes = self.lifted(operands), [x.node for x in operands]

        def step(_: Nodes, lane: Nodes) -> tuple[Nodes, Nodes]:
            return [], rebuild(node, *merge(flags, lane, drop(nodes, flags)))

        return [Lanes(y, True) for y in control.scan(step, [], pick(nodes, flags), self.size)[1]]

    select = convert = bitcast = check = materialize = _alike

    def collective(self, node: Node, x: Lanes, **_: Any) -> list[Lanes]:
        """One message carries every lane."""
        (y,) = rebuild(node, build.move_axis(x.node, 0, x.node.ndim - 1))
        return [Lanes(build.move_axis(y, y.ndim - 1, 0), True)]

    def custom_call(
        self, node: Node, *operands: Lanes, shapes: Sequence[Shape] = (), batches: Any = (), **_: Any
    ) -> Any:
        """A user's kernel gets a larger grid. A family's was built for its shapes, and runs in a loop."""
        if not shapes:
            return self._lane_by_lane(node, *operands)
        results = rebuild(
            node,
            *(x.node for x in operands),
            shapes=tuple((self.size, *shape) for shape in shapes),
            batches=((self.size, tuple(self.lifted(operands))), *batches),
        )
        return [Lanes(y, True) for y in results]

    def after(self, node: Node, x: Lanes, *others: Lanes) -> Node:
        return self.full(Lanes(p.after(x.node, *(other.node for other in others)), x.batched))

    # Rearranging

    def broadcast(self, node: Node, x: Lanes, *, shape: Shape, axes: Axes) -> Node:
        return build.broadcast(x.node, (self.size, *shape), (0, *_after_first(axes)))

    def reshape(self, node: Node, x: Lanes, *, shape: Shape) -> Node:
        return build.reshape(x.node, (self.size, *shape))

    def transpose(self, node: Node, x: Lanes, *, axes: Axes) -> Node:
        return build.transpose(x.node, (0, *_after_first(axes)))

    def _window(self, start: Shape, shape: Shape, step: Axes) -> dict[str, Any]:
        return {"start": (0, *start), "shape": (self.size, *shape), "step": (1, *step)}

    def slice(self, node: Node, x: Lanes, **window: Any) -> Node:
        return p.slice(x.node, **self._window(**window))

    def pad(self, node: Node, x: Lanes, value: Lanes, **window: Any) -> Node:
        window = self._window(**window)
        if not value.batched:
            return p.pad(x.node, value.node, **window)
        padded = p.pad(self.full(x), build.full((), 0, node.dtype), **window)
        inside = build.full(self.full(x).shape, True, dtypes.bool_)
        inside = p.pad(inside, build.full((), False, dtypes.bool_), **window)
        return build.where(inside, padded, build.broadcast(value.node, padded.shape, (0,)))

    def _along_axes(self, node: Node, x: Lanes, *, axes: Axes, **_: Any) -> Node:
        return rebuild(node, x.node, axes=_after_first(axes))

    def _along_axis(self, node: Node, *operands: Lanes, axis: int, **_: Any) -> Node:
        return rebuild(node, *map(self.full, operands), axis=axis + 1)

    reverse = reduce = _along_axes
    concatenate = cumulative = argsort = _along_axis

    # Indexing and products

    def _own_lane(self, indices: Sequence[Lanes]) -> list[Node]:
        index = [self.full(i) for i in indices]
        return [p.iota(shape=index[0].shape, axis=0), *index]

    def gather(self, node: Node, x: Lanes, *indices: Lanes, axes: Axes) -> Node:
        if not x.batched:
            return rebuild(node, x.node, *map(self.full, indices))
        if any(self.lifted(indices)):
            return p.gather(x.node, *self._own_lane(indices), axes=(0, *_after_first(axes)))
        gathered = p.gather(x.node, *(i.node for i in indices), axes=_after_first(axes))
        return build.move_axis(gathered, indices[0].node.ndim, 0)

    def scatter(self, node: Node, x: Lanes, updates: Lanes, *indices: Lanes, axes: Axes, **_: Any) -> Node:
        table, values = self.full(x), self.full(updates)
        if any(self.lifted(indices)):
            return rebuild(node, table, values, *self._own_lane(indices), axes=(0, *_after_first(axes)))
        values = build.move_axis(values, 0, indices[0].node.ndim)
        return rebuild(node, table, values, *(i.node for i in indices), axes=_after_first(axes))

    def dot_general(self, node: Node, a: Lanes, b: Lanes, *, batch: Any, contract: Any, **_: Any) -> Node:
        """The lanes are a batch axis if both operands have them, and otherwise a free axis of one."""
        batch, contract = (
            tuple(_after_first(axes) if x.batched else axes for x, axes in zip((a, b), pair, strict=True))
            for pair in (batch, contract)
        )
        if a.batched and b.batched:
            return rebuild(node, a.node, b.node, batch=tuple((0, *axes) for axes in batch), contract=contract)
        product = rebuild(node, a.node, b.node, batch=batch, contract=contract)
        return build.move_axis(product, len(batch[0]) if a.batched else a.node.ndim - len(contract[0]), 0)

    # Control flow that differs between lanes

    def _standing_in(self, active: Node, operands: Sequence[Lanes]) -> list[Lanes]:
        """Gives every idle lane the operands of an active one, so that it does nothing that none should."""
        lane = build.reduce(build.where(active, p.iota(shape=active.shape, axis=0), 0), "maximum", (0,))

        def replace(x: Node) -> Node:
            return _choose(active, x, build.broadcast(stop_gradient(p.gather(x, lane, axes=(0,))), x.shape))

        return [Lanes(replace(x.node), True) if x.batched else x for x in operands]

    def _branch(self, active: Node, branch: Program, operands: Sequence[Lanes]) -> Nodes:
        """The results of `branch` in the active lanes. The others raise nothing and add no gradient."""
        tables = _tables(branch)
        copied = (x for x, given in zip(branch.parameters, operands, strict=True) if not given.batched)
        cheap = sum(estimate(x.type.size) for x in copied if x not in tables) <= _MOST_COPIED
        if not _can_be_masked(branch) or (_contains(branch, _SHARE_OPERANDS) and not cheap):
            return control.cond(
                _any(active),
                lambda: [self.full(y) for y in self.run(branch, self._standing_in(active, operands))],
                lambda: [build.full((self.size, *y.shape), 0, y.dtype) for y in branch.results],
            )
        types = [Type(active.dtype, ()), *branch.parameter_types]
        masked = record(lambda on, *xs: _Masker(on, tables).call(branch, xs), types)
        return [self.full(y) for y in self.run(masked, [Lanes(active, True), *operands])]

    def cond(
        self, node: Node, predicate: Lanes, *operands: Lanes, if_true: Program, if_false: Program
    ) -> Any:
        if not predicate.batched:
            return super().cond(node, predicate, *operands, if_true=if_true, if_false=if_false)
        if is_ordered(node):
            return self._lane_by_lane(node, predicate, *operands)
        active = predicate.node
        pairs = zip(
            self._branch(active, if_true, operands), self._branch(~active, if_false, operands), strict=True
        )
        return [Lanes(_choose(active, yes, no), True) for yes, no in pairs]

    def while_loop(self, node: Node, *operands: Lanes, test: Program, body: Program) -> Any:
        """Runs until every lane is done. A lane that is done keeps its carry."""
        carried = self.lifted_results(node, operands)
        if not reaches_test(node, carried, self.lifted(operands)):
            return super().while_loop(node, *operands, test=test, body=body)
        if is_ordered(node):
            return self._lane_by_lane(node, *operands)
        whole = operands[len(carried) :]
        if control.is_lanewise(node):  # Its lanes and these make one batch.
            lifted = batch(body, self.size, [*carried, *self.lifted(whole)])
            fixed, init = [x.node for x in whole], self.pack(operands[: len(carried)], carried)
            final = control.while_loop(
                lambda state: _any(state[0]), lambda state: inline(lifted, [*state, *fixed]), init
            )
            return self.unpack(final, carried)

        def tested(carry: Nodes) -> Nodes:
            return [self.full(self.run(test, [*self.unpack(carry, carried), *whole])[0]), *carry]

        def step(state: Nodes) -> Nodes:
            active, *carry = state
            arguments = [*self.unpack(carry, carried), *whole]
            results = self.run(
                body, self._standing_in(active, arguments) if _contains(body, _CAN_FAIL) else arguments
            )
            holds, *carry = tested(
                [_choose(active, self.full(new), old) for new, old in zip(results, carry, strict=True)]
            )
            return [active & holds, *carry]

        init = tested(self.pack(operands[: len(carried)], carried))
        return self.unpack(control.while_loop(lambda state: _any(state[0]), step, init)[1:], carried)

    def composite(self, node: Node, *operands: Lanes, definition: Program, **attributes: Any) -> Any:
        """Stays one op. `batched` and `batched_results` have flags for each first axis that was gained."""
        flags, results, size = self.lifted(operands), self.lifted_results(node, operands), self.size
        smooth = pick(flags, floats(node.operands))
        changes: dict[str, Any] = {"batched": (tuple(flags), *attributes.get("batched", ()))}
        changes["batched_results"] = (tuple(results), *attributes.get("batched_results", ()))
        if "jvp" in attributes:
            changes["jvp"] = attributes["jvp"].changed(
                lambda rule: [batch(rule.programs[0], size, [*flags, *smooth])]
            )
        if "vjp" in attributes:
            changes["vjp"] = attributes["vjp"].changed(
                lambda rule: _batch_vjp(rule, size, flags, smooth, len(results))
            )
        nodes = [x.node for x in operands]
        return self.unpack(
            rebuild(node, *nodes, definition=batch(definition, size, flags, results), **changes), results
        )


def _batched_types(program: Program, size: Extent, flags: Flags) -> list[Type]:
    pairs = zip(program.parameters, flags, strict=True)
    return [Type(x.dtype, (size, *x.shape)) if flag else x.type for x, flag in pairs]


def _batch_vjp(rule: Rule, size: Extent, flags: Flags, smooth: Flags, count: int) -> tuple[Program, Program]:
    """The cotangent of an operand that the lanes share is the sum of theirs."""
    forward, backward = rule.programs
    residuals = reached_results(forward, flags)[count:]
    given = residuals + [True] * (len(backward.parameters) - len(residuals))
    batcher = Batcher(size)

    def summed(*nodes: Node) -> Nodes:
        shares = map(batcher.full, batcher.run(backward, batcher.unpack(nodes, given)))
        return [x if own else build.reduce(x, "add", (0,)) for x, own in zip(shares, smooth, strict=True)]

    return (
        batch(forward, size, flags, [True] * count + residuals),
        record(summed, _batched_types(backward, size, given)),
    )


def batch(program: Program, size: Extent, batched: Flags, results: Flags | None = None) -> Program:
    """`program` over `size` lanes, which are the first axis of the `batched` parameters and `results`.

    By default every result gets the axis.
    """
    batcher, flags = Batcher(size), [True] * len(program.results) if results is None else results
    return record(
        lambda *nodes: batcher.pack(batcher.run(program, batcher.unpack(nodes, batched)), flags),
        _batched_types(program, size, batched),
    )


def _tables(branch: Program) -> set[Node]:
    """The parameters that are only gathered from."""
    other = (x for node in branch.nodes for x in node.operands[node.op == "gather" :])
    return set(branch.parameters).difference(other, branch.results)


def _can_be_masked(branch: Program) -> bool:
    """Whether all that may go wrong in an idle lane is a check of the branch's own."""
    inner = (body for node in branch.nodes for body in subprograms(node))
    return not _contains(branch, _CAN_FAIL - {"check"}) and not any(_contains(x, _CAN_FAIL) for x in inner)


class _Masker(Copier):
    """Copies a branch so that, unless it is `active`, it raises nothing and passes no gradient back."""

    def __init__(self, active: Node, tables: set[Node]) -> None:
        self.active, self.tables = active, tables

    def call(self, branch: Program, arguments: Nodes) -> Nodes:
        pairs = zip(branch.parameters, arguments, strict=True)
        return self.run(
            branch, [x if parameter in self.tables else self.shielded(x) for parameter, x in pairs]
        )

    def shielded(self, x: Node) -> Node:
        return build.where(self.active, x, stop_gradient(x)) if floats([x])[0] else x

    def gather(self, node: Node, *operands: Node, **_: Any) -> Node:
        found = rebuild(node, *operands)
        return self.shielded(found) if node.operands[0] in self.tables else found

    def check(self, node: Node, x: Node, holds: Node, **_: Any) -> Node:
        return rebuild(node, x, holds | ~self.active)
