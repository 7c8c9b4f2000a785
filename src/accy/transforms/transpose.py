"""Runs a linear Program backwards, from cotangents of its results to cotangents of its parameters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from accy.base import dtypes, extents, location, world
from accy.base.errors import TracingError
from accy.base.extents import Extent, Shape
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.build import elementwise, where
from accy.tensor.interpreter import rebuild
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, subprograms
from accy.transforms import control
from accy.transforms.control import Nodes
from accy.transforms.dependence import downstream, replay
from accy.transforms.flags import drop, merge, pick, present, spread

Sparse: TypeAlias = Sequence[Node | None]
Window: TypeAlias = tuple[Shape, Shape, Axes]
"""The start, shape and step of a slice."""


def or_zeros(value: Node | None, like: Node) -> Node:
    return value or build.full_like(like, 0)


def transpose(program: Program, known: Sparse, cotangents: Sparse, totals: Sparse | None = None) -> Sparse:
    """The cotangent of each parameter that is None in `known`, added to what `totals` has for it.

    `program` must be linear in those parameters, and separated (see `partial.separate`). Among cotangents,
    None is zero.
    """
    fixed = present(known)
    linear = downstream(program, drop(program.parameters, fixed))
    given = {x: value for x, value in zip(program.parameters, known, strict=True) if value}
    needed = [x for node in program.nodes if node in linear for x in node.operands if x not in linear]
    backward = _Backward(dict(zip(needed, replay(needed, given), strict=True)), linear)
    seeds = [
        *zip(program.parameters, totals or (), strict=False),
        *zip(program.results, cotangents, strict=True),
    ]
    for node, cotangent in seeds:
        backward.give(node, cotangent)
    for node in reversed(program.nodes):
        if node in linear:
            with location.inheriting(node.location):
                backward.visit(node)
    return [backward.take(node) for node in program.parameters]


def _exchanges(node: Node) -> bool:
    return node.op == "collective" or any(
        _exchanges(x) for body in subprograms(node) if body.ordered for x in body.nodes
    )


class _Backward:
    """A method gets a node, its cotangent and its operands, and gives the linear ones their shares."""

    def __init__(self, known: dict[Node, Node], linear: set[Node]) -> None:
        self.known, self.linear = known, linear
        self.totals: dict[Node, Node] = {}
        self.windows: defaultdict[Node, dict[Window, Node]] = defaultdict(dict)
        self.several: defaultdict[Node, dict[int, Node]] = defaultdict(dict)

    def give(self, x: Node, share: Node | None) -> None:
        if share is not None and x in self.linear:
            _accumulate(self.totals, x, share)

    def take(self, x: Node) -> Node | None:
        """Removes the sum of the shares of `x` so far. An op may add its own in place and give that back."""
        for share in _assembled(x, self.windows.pop(x, {})):
            self.give(x, share)
        return self.totals.pop(x, None)

    def visit(self, node: Node) -> None:
        cotangent: Node | Sparse | None = self.take(node)
        if isinstance(node.types, tuple) and (found := self.several.pop(node, None)):
            cotangent = [found.get(index) for index in range(len(node.types))]
        elif isinstance(node.types, tuple) and _exchanges(node):  # Another rank may have a share.
            cotangent = [None] * len(node.types)
        if cotangent is not None:
            getattr(self, node.op, self.refuse)(node, cotangent, *node.operands, **node.params)

    def refuse(self, node: Node, /, *_: Any, **__: Any) -> None:
        raise TracingError(
            f"a custom derivative applies {node.op} to a tangent or cotangent, so it is not linear in it and "
            "works in one mode only; use custom_vjp for reverse mode and custom_jvp for forward mode"
        )

    def factor(self, node: Node, x: Node) -> Node:
        """The value of an operand that must not be linear."""
        if x in self.linear:
            self.refuse(node)
        return self.known[x]

    # Elementwise

    def negative(self, node: Node, ct: Node, x: Node) -> None:
        self.give(x, -ct)

    def add(self, node: Node, ct: Node, a: Node, b: Node) -> None:
        self.give(a, ct)
        self.give(b, ct)

    def subtract(self, node: Node, ct: Node, a: Node, b: Node) -> None:
        self.give(a, ct)
        self.give(b, -ct)

    def multiply(self, node: Node, ct: Node, a: Node, b: Node) -> None:
        x, other = (a, b) if a in self.linear else (b, a)
        self.give(x, ct * self.factor(node, other))

    def divide(self, node: Node, ct: Node, a: Node, b: Node) -> None:
        self.give(a, ct / self.factor(node, b))

    def select(self, node: Node, ct: Node, condition: Node, if_true: Node, if_false: Node) -> None:
        self.give(if_true, where(self.factor(node, condition), ct, 0))
        self.give(if_false, where(self.factor(node, condition), 0, ct))

    def convert(self, node: Node, ct: Node, x: Node, **_: Any) -> None:
        if x.dtype not in dtypes.FLOATS:
            self.refuse(node)
        self.give(x, build.convert(ct, x.dtype))

    def check(self, node: Node, ct: Node, x: Node, holds: Node, **_: Any) -> None:
        self.give(x, rebuild(node, ct, self.factor(node, holds)))

    def after(self, node: Node, ct: Node, x: Node, *others: Node) -> None:
        self.give(x, ct)

    def materialize(self, node: Node, ct: Node, x: Node) -> None:
        self.give(x, p.materialize(ct))

    def collective(self, node: Node, cts: Sparse, x: Node, *, kind: str, **_: Any) -> None:
        wide = build.widen(or_zeros(cts[0], x))  # Its transpose may be a sum.
        self.give(x, build.convert(rebuild(node, wide, kind=world.TRANSPOSES[kind])[0], x.dtype))

    # Rearranging

    def broadcast(self, node: Node, ct: Node, x: Node, *, shape: Shape, axes: Axes) -> None:
        kept = [axis for axis, length in zip(axes, x.shape, strict=True) if shape[axis] == length]
        self.give(x, build.reshape(build.reduce(ct, "add", p.other_axes(len(shape), kept)), x.shape))

    def reshape(self, node: Node, ct: Node, x: Node, **_: Any) -> None:
        self.give(x, build.reshape(ct, x.shape))

    def transpose(self, node: Node, ct: Node, x: Node, *, axes: Axes) -> None:
        self.give(x, _ordered(ct, axes))

    def reverse(self, node: Node, ct: Node, x: Node, **_: Any) -> None:
        self.give(x, rebuild(node, ct))

    def slice(self, node: Node, ct: Node, x: Node, *, start: Shape, shape: Shape, step: Axes) -> None:
        _accumulate(self.windows[x], (start, shape, step), ct)

    def pad(
        self, node: Node, ct: Node, x: Node, value: Node, *, start: Shape, shape: Shape, step: Axes
    ) -> None:
        self.give(x, p.slice(ct, start=start, shape=x.shape, step=step))
        if value in self.linear:
            border = rebuild(
                node, build.full(x.shape, False, dtypes.bool_), build.full((), True, dtypes.bool_)
            )
            self.give(value, build.reduce(where(border, ct, 0), "add", range(ct.ndim)))

    def concatenate(self, node: Node, ct: Node, *parts: Node, axis: int) -> None:
        start: Extent = 0
        for part in parts:
            self.give(part, build.slice_axis(ct, axis, start, part.shape[axis]))
            start += part.shape[axis]

    # Indexing

    def gather(self, node: Node, ct: Node, x: Node, *indices: Node, axes: Axes) -> None:
        """Adds into the total so far, so that many gathers from one table do not each cost a table."""
        index, lengths = [self.factor(node, i) for i in indices], p.lengths(x, axes)
        unique, index = _distinct(index, lengths), list(map(_clamped, index, lengths))
        self.give(
            x, p.scatter(or_zeros(self.take(x), x), ct, *index, axes=axes, combine="add", unique=unique)
        )

    def scatter(
        self, node: Node, ct: Node, x: Node, updates: Node, *indices: Node, axes: Axes, **how: Any
    ) -> None:
        if how["combine"] not in ("add", None):
            self.refuse(node)
        index, lengths = [self.factor(node, i) for i in indices], p.lengths(x, axes)
        if updates in self.linear:
            repeats = how["combine"] is None and not (how["unique"] or _distinct(index, lengths))
            landed = (_last_writers if repeats else _in_range)(index, lengths)
            landed = build.broadcast(landed, updates.shape, range(landed.ndim))
            self.give(updates, where(landed, p.gather(ct, *index, axes=axes), 0))
        self.give(x, ct if how["combine"] else rebuild(node, ct, build.full_like(updates, 0), *index))

    # Along axes

    def reduce(self, node: Node, ct: Node, x: Node, *, combine: str, axes: Axes) -> None:
        if combine != "add":
            self.refuse(node)
        self.give(x, build.broadcast(ct, x.shape, p.other_axes(x.ndim, axes)))

    def cumulative(self, node: Node, ct: Node, x: Node, *, combine: str, axis: int) -> None:
        if combine != "add":
            self.refuse(node)
        self.give(x, p.reverse(rebuild(node, p.reverse(ct, axes=(axis,))), axes=(axis,)))

    def dot_general(self, node: Node, ct: Node, *operands: Node, batch: Any, contract: Any, **_: Any) -> None:
        """One product, with its operands in the order that most nearly gives the layout of the linear one."""
        side = int(operands[1] in self.linear)
        x, other = operands[side], self.factor(node, operands[1 - side])
        free = [p.other_axes(v.ndim, b + c) for v, b, c in zip(operands, batch, contract, strict=True)]
        first = len(batch[0]) + (0 if side else len(free[0]))
        paired = tuple(axis for _, axis in sorted(zip(contract[1 - side], contract[side], strict=True)))
        shared = tuple(range(first, first + len(free[1 - side])))
        sides = [
            (build.convert(ct, x.dtype), tuple(range(len(batch[0]))), shared, free[side]),
            (other, batch[1 - side], free[1 - side], paired),
        ]
        nodes, batches, contracts, remaining = zip(*sorted(sides, key=lambda side: side[3]), strict=True)
        product = rebuild(node, *nodes, batch=batches, contract=contracts, dtype=x.dtype)
        self.give(x, _ordered(product, batch[side] + remaining[0] + remaining[1]))

    # Several results

    def projection(self, node: Node, ct: Node, results: Node, *, index: int) -> None:
        _accumulate(self.several[results], index, ct)

    def pullback(
        self, node: Node, cts: Sparse, *operands: Node, backward: Callable[..., Sparse], **_: Any
    ) -> None:
        count = node.params["residuals"]
        shares = backward([self.factor(node, x) for x in operands[:count]], cts)
        for x, share in zip(operands[count:], shares, strict=True):
            self.give(x, share)

    def scan(self, node: Node, cts: Sparse, *operands: Node, body: Program, length: Extent, **_: Any) -> None:
        """A scan the other way, which also carries the totals of the operands that every step sees."""
        init, xs, whole = control.scan_groups(node, operands)
        linear_xs, linear_whole = ([x in self.linear for x in group] for group in (xs, whole))
        carries, stacks, fixed = len(init), present(cts[len(init) :]), len(xs) - sum(linear_xs)

        def step(carry: Nodes, x: Nodes) -> tuple[Nodes, Nodes]:
            slices = merge(linear_xs, [None] * len(xs), x[:fixed])
            known = [*[None] * carries, *slices, *map(self.known.get, whole)]
            totals = [*[None] * (carries + len(xs)), *spread(linear_whole, carry[carries:])]
            shares = transpose(body, known, [*carry[:carries], *spread(stacks, x[fixed:])], totals)
            before, each, summed = control.scan_groups(node, list(map(or_zeros, shares, body.parameters)))
            return [*before, *pick(summed, linear_whole)], pick(each, linear_xs)

        sums = pick(whole, linear_whole)
        start = [*map(or_zeros, cts, init), *(or_zeros(self.take(x), x) for x in sums)]
        mapped = [*(self.known[x] for x in drop(xs, linear_xs)), *filter(None, cts[carries:])]
        final, stacked = control.scan(step, start, mapped, length, not node.params["reverse"])
        for x, share in zip([*init, *sums, *pick(xs, linear_xs)], [*final, *stacked], strict=True):
            self.give(x, share)

    def cond(self, node: Node, cts: Sparse, predicate: Node, *operands: Node, **branches: Program) -> None:
        known, linear = [self.known.get(x) for x in operands], [x in self.linear for x in operands]
        totals = [self.take(x) for x in operands]

        def run(key: str) -> Nodes:
            return pick(map(or_zeros, transpose(branches[key], known, cts, totals), operands), linear)

        shares = control.cond(self.factor(node, predicate), partial(run, "if_true"), partial(run, "if_false"))
        for x, share in zip(pick(operands, linear), shares, strict=True):
            self.give(x, share)

    def while_loop(self, node: Node, *_: Any, **__: Any) -> None:
        raise TracingError(
            "reverse mode keeps values from every step of a loop, so it needs a bound on their number; "
            "give while_loop max_steps=, give fori_loop fixed bounds, or use scan"
        )


def _accumulate(totals: dict[Any, Node], key: Any, share: Node) -> None:
    totals[key] = totals[key] + share if key in totals else share


def _ordered(x: Node, labels: Sequence[int]) -> Node:
    """`x` with its axes sorted by their labels."""
    return build.transpose(x, sorted(range(x.ndim), key=labels.__getitem__))


def _assembled(x: Node, windows: dict[Window, Node]) -> list[Node]:
    """Arrays like `x` that sum to the windows' contents. Windows side by side make one, by concatenation."""
    cut = {axis for _, shape, _ in windows for axis in range(x.ndim) if shape[axis] != x.shape[axis]}
    if len(windows) > 1 and len(cut) == 1 and all(set(step) == {1} for _, _, step in windows):
        (axis,) = cut
        pieces = sorted(windows.items(), key=lambda item: extents.estimate(item[0][0][axis]))
        starts = [*(start[axis] for (start, _, _), _ in pieces), x.shape[axis]]
        ends = [0, *(start[axis] + shape[axis] for (start, shape, _), _ in pieces)]
        if all(map(extents.at_most, ends, starts)):
            gaps = [
                build.replaced(x.shape, axis, start - end) for start, end in zip(starts, ends, strict=True)
            ]
            parts = [build.full(gaps[0], 0, x.dtype)]
            for (_, piece), gap in zip(pieces, gaps[1:], strict=True):
                parts += [piece, build.full(gap, 0, x.dtype)]
            return [p.concatenate(*(part for part in parts if part.shape[axis] != 0), axis=axis)]
    return [
        p.pad(piece, build.full((), 0, x.dtype), start=start, shape=x.shape, step=step)
        for (start, _, step), piece in windows.items()
    ]


def _counts_along(index: Node, length: Extent) -> int | None:
    """The axis along which `index` is 0, 1, 2, ... and stays below `length`, if it is such an iota."""
    axis = None
    if index.op == "iota":
        axis = index.params["axis"]
    elif index.op == "broadcast" and (inner := _counts_along(index.operands[0], length)) is not None:
        axis = index.params["axes"][inner]
        if index.shape[axis] != index.operands[0].shape[inner]:
            return None
    return axis if axis is not None and extents.at_most(index.shape[axis], length) else None


def _distinct(index: Nodes, lengths: Shape) -> bool:
    """Whether no two positions can name the same element."""
    counted = set(map(_counts_along, index, lengths))
    return all(length == 1 or axis in counted for axis, length in enumerate(index[0].shape))


def _clamped(index: Node, length: Extent) -> Node:
    if _counts_along(index, length) is not None:
        return index
    return elementwise("minimum", elementwise("maximum", build.convert(index, dtypes.int64), 0), length - 1)


def _in_range(index: Nodes, lengths: Shape) -> Node:
    wide = [build.convert(i, dtypes.int64) for i in index]
    return reduce(Node.__and__, [(i >= 0) & (i < length) for i, length in zip(wide, lengths, strict=True)])


def _last_writers(index: Nodes, lengths: Shape) -> Node:
    """Which positions are in range, and are the last to name their element."""
    axes = tuple(range(len(index)))
    order = build.reshape(p.iota(shape=(index[0].type.size,), axis=0), index[0].shape)
    nobody = build.full(lengths, -1, dtypes.int64)
    last = p.scatter(nobody, order, *index, axes=axes, combine="maximum", unique=False)
    return elementwise("equal", p.gather(last, *index, axes=axes), order)
