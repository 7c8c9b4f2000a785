"""Finds attention that is written out as `softmax(q·kᵀ × scale, perhaps masked)·v`, and makes it one op.

The search walks back from a product. Views may lie anywhere on the way, so each axis carries a label: the
position that it has in the weights.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.library.attention.definition import Variant, attend
from accy.library.attention.query import SHORT
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, subprograms
from accy.tensor.reference import Reference
from accy.transforms.dependence import upstream
from accy.transforms.rules import is_composite

# A fixed mask of up to so many elements is worked out, to see whether it is the causal one.
_MASK_ELEMENTS = 2**26


def recognise(program: Program) -> Program:
    """Attention whose scores or weights are also used elsewhere stays as it is."""
    products = _products(program)
    return _Recogniser(products).rewrite(program) if products else program


def _products(program: Program) -> set[Node]:
    found = set()
    for node in program.nodes:
        if node.op == "dot_general" and (match := _Match.of(node, *node.operands)):
            inside = Counter(x for user in {*match.inner, node} for x in user.operands)
            found |= {node} if all(program.uses[x] == inside[x] for x in match.inner) else set()
        elif node.op != "composite" or is_composite(node, "checkpoint"):
            found = found.union(*map(_products, subprograms(node)))
    return found


class _Recogniser(Rewriter):
    def __init__(self, products: set[Node]) -> None:
        self.products = products

    def dot_general(self, node: Node, *operands: Node, **_: Any) -> Node:
        match = _Match.of(node, *operands) if node in self.products else None
        return match.built(node) if match else self.default(node, *operands)


class _Term(NamedTuple):
    node: Node
    labels: tuple[Hashable, ...]
    """None for an axis of length 1."""

    @classmethod
    def of(cls, node: Node, labels: Sequence[Hashable]) -> "_Term":
        return cls(node, tuple(None if n == 1 else x for n, x in zip(node.shape, labels, strict=True)))

    @property
    def operands(self) -> list["_Term"]:
        return [_Term(x, self.labels) for x in self.node.operands]

    def arranged(self, order: Sequence[Hashable], lengths: dict[Any, Extent]) -> Node:
        """With an axis for each label of `order`, along which it is repeated if it has none."""
        own = [x for x in self.labels if x is not None]
        x = build.reshape(self.node, [lengths[x] for x in own])
        x = build.transpose(x, [own.index(label) for label in order if label in own])
        places = [axis for axis, label in enumerate(order) if label in own]
        return build.broadcast(x, [lengths[label] for label in order], places)


def _peeled(term: _Term, passed: list[Node]) -> _Term:
    """What lies under any views and conversions between floats, which are added to `passed`."""
    while True:
        node, labels = term
        x = node.operands[0] if node.operands else node
        if node.op == "transpose":
            labels = tuple(labels[node.params["axes"].index(axis)] for axis in range(x.ndim))
        elif node.op == "broadcast":
            labels = tuple(labels[axis] for axis in node.params["axes"])
        elif node.op == "reshape" and [n for n in x.shape if n != 1] == [n for n in node.shape if n != 1]:
            own = (label for label in labels if label is not None)
            labels = tuple(None if n == 1 else next(own) for n in x.shape)
        elif not (node.op == "convert" and {x.dtype, node.dtype} <= dtypes.FLOATS):
            return term
        passed.append(node)
        term = _Term.of(x, labels)


class _Mismatch(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Mismatch


@dataclass
class _Mask:
    term: _Term
    hidden: float | None = None
    """What replaces the scores where it is false, or true if it is `inverted`. None if it is added."""
    inverted: bool = False

    def query_if_causal(self, key: int) -> Hashable:
        """The label of the queries, if this is a fixed mask that hides just the keys after each."""
        node, labels = self.term
        while node.op == "broadcast":
            node, labels = _Term.of(node.operands[0], [labels[axis] for axis in node.params["axes"]])
        own, sources = [x for x in labels if x is not None], upstream([node])
        fixed = all(x.op != "parameter" and isinstance(x.types, Type) for x in sources)
        fixed = fixed and not Program((), tuple(sources), (node,)).symbols
        if not (fixed and len(own) == 2 and key in own and extents.at_most(node.type.size, _MASK_ELEMENTS)):
            return None
        (values,) = Reference({}).run(Program((), tuple(sources), (node,)), [])
        values = values.squeeze() if own[1] == key else values.squeeze().T
        if self.hidden is not None:
            values = np.where(values != self.inverted, np.float32(0), np.float32(self.hidden or 1))
        causal = np.where(np.tri(len(values), dtype=bool), np.float32(0), np.float32(-math.inf))
        return own[own[0] == key] if np.array_equal(values, causal) else None


class _Match:
    """The parts of one attention. `inner` has the nodes that they replace."""

    lengths: dict[Any, Extent]
    masks: list[_Mask]

    @classmethod
    def of(cls, product: Node, *operands: Node) -> "_Match | None":
        for side in (0, 1):
            try:
                return cls(product, side, operands[side], operands[1 - side])
            except _Mismatch:
                continue
        return None

    def __init__(self, product: Node, side: int, weights: Node, v: Node) -> None:
        batch, contract = product.params["batch"], product.params["contract"]
        _require(len(contract[side]) == 1 and v.dtype in dtypes.FLOATS)
        self.inner: list[Node] = []
        self.key = contract[side][0]
        self.tf32 = product.params["tf32"]
        self.lengths = dict(enumerate(weights.shape))
        dots = self.scaled(self.masked(self.softmax(self.step(_Term.of(weights, range(weights.ndim))))))
        self.q, self.k = self.factors(dots)

        paired = dict(zip(batch[1 - side] + contract[1 - side], batch[side] + contract[side], strict=True))
        self.features = [("value", axis) for axis in range(v.ndim) if axis not in paired]
        self.lengths |= {label: v.shape[label[1]] for label in self.features}
        self.v = _Term.of(v, [paired.get(axis, ("value", axis)) for axis in range(v.ndim)])
        free = [p.other_axes(weights.ndim, batch[side] + contract[side]), self.features]
        self.result = [*batch[side], *free[side], *free[1 - side]]

        labels = [axis for axis in range(weights.ndim) if axis != self.key]
        self.shared = [axis for axis in labels if axis in (*self.k.labels, *self.v.labels)]
        rows = [axis for axis in labels if axis not in self.shared]
        _require(self.key in self.k.labels and self.key not in self.q.labels)
        lengths = self.lengths[self.key], extents.size([self.lengths[axis] for axis in rows])
        _require(max(map(extents.estimate, lengths)) > SHORT)
        self.rows = sorted(rows, key=lambda axis: self.lengths[axis] != 1)

        dtype = self.q.node.dtype
        worked_in = {x.dtype for x in self.inner if isinstance(x.types, Type)}
        _require(v.dtype == product.dtype == dtype and worked_in <= {dtype, dtypes.widened(dtype)})
        self.causal = False
        for mask in self.masks:
            if (query := mask.query_if_causal(self.key)) in rows and not self.causal:
                self.causal, self.masks = True, [other for other in self.masks if other is not mask]
                self.rows.sort(key=lambda axis: axis == query)
        # The kernel applies the causal edge last, so no other mask may put a number in its place.
        replaces = any(mask.hidden not in (None, -math.inf) for mask in self.masks)
        _require(len(self.masks) <= 1 and not (self.causal and replaces))

    def step(self, term: _Term) -> _Term:
        term = _peeled(term, self.inner)
        self.inner.append(term.node)
        return term

    def reduced(self, term: _Term, combine: str) -> _Term:
        """What `term` combines along the keys."""
        node, labels = self.step(term)
        if node.op == "projection" and is_composite(node.operands[0], "stop_gradient"):
            self.inner.append(node.operands[0])
            return self.reduced(_Term(node.operands[0].operands[0], labels), combine)
        _require(node.op == "reduce" and node.params["combine"] == combine and len(node.params["axes"]) == 1)
        (axis,) = node.params["axes"]
        return self.step(_Term.of(node.operands[0], (*labels[:axis], self.key, *labels[axis:])))

    def softmax(self, weights: _Term) -> _Term:
        """The scores."""
        node = weights.node
        if node.op == "projection" and is_composite(op := node.operands[0], "softmax"):
            added = len(op.params.get("batched", ()))
            _require([weights.labels[added + axis] for axis in op.params["axes"]] == [self.key])
            self.inner.append(op)
            return self.step(_Term(op.operands[0], weights.labels))
        _require(node.op == "divide")
        exponentials = self.step(weights.operands[0])
        _require(exponentials.node.op == "exp" and self.reduced(weights.operands[1], "add") == exponentials)
        shifted = self.step(exponentials.operands[0])
        _require(shifted.node.op == "subtract")
        scores = self.step(shifted.operands[0])
        _require(self.reduced(shifted.operands[1], "maximum") == scores)
        return scores

    def masked(self, scores: _Term) -> _Term:
        self.masks = []
        while scores.node.op in ("add", "select"):
            *condition, a, b = scores.operands
            swapped = not _is_from_product(a)
            own, other = (b, a) if swapped else (a, b)
            if condition:
                hidden = build.scalar_value(other.node)
                _require(hidden is not None and hidden < math.inf)
                self.masks.append(_Mask(condition[0], float(hidden), swapped))  # type: ignore[arg-type]
            else:
                self.masks.append(_Mask(other))
            scores = self.step(own)
        return scores

    def scaled(self, scores: _Term) -> _Term:
        self.scales: list[tuple[str, Node]] = []
        while (op := scores.node.op) in ("multiply", "divide"):
            swapped = op == "multiply" and not _is_from_product(scores.operands[0])
            own, other = reversed(scores.operands) if swapped else scores.operands
            scale = other.node
            while scale.op in p.VIEWS and scale.ndim:
                scale = scale.operands[0]
            _require(scale.ndim == 0)
            self.scales.append((op, scale))
            scores = self.step(own)
        return scores

    def factors(self, dots: _Term) -> tuple[_Term, _Term]:
        """`q` and `k`."""
        node, labels = dots.node, list(dots.labels)
        _require(node.op == "dot_general" and len(node.params["contract"][0]) == 1)
        _require(node.params["tf32"] == self.tf32)
        count, terms = len(node.params["batch"][0]), []
        rest = iter(labels[count:])
        for x, batch, (dim,) in zip(
            node.operands, node.params["batch"], node.params["contract"], strict=True
        ):
            named = dict(zip(batch, labels, strict=False)) | {dim: "dim"}
            terms.append(
                _Term.of(x, [named[axis] if axis in named else next(rest) for axis in range(x.ndim)])
            )
            self.lengths["dim"] = x.shape[dim]
        return (terms[1], terms[0]) if self.key in terms[0].labels else (terms[0], terms[1])

    def built(self, product: Node) -> Node:
        def size(labels: Sequence[Hashable]) -> Extent:
            return extents.size([self.lengths[label] for label in labels])

        def shaped(term: _Term, *groups: Sequence[Hashable]) -> Node:
            x = term.arranged([label for group in groups for label in group], self.lengths)
            return build.reshape(x, list(map(size, groups)))

        batch, key_heads = self.shared[:-1], self.shared[-1:]
        per_query = (batch, key_heads + self.rows[:-1], self.rows[-1:])
        per_key = (batch, key_heads, [self.key])
        scale = build.full((), 1, dtypes.widened(product.dtype))
        for op, factor in self.scales:
            scale = build.elementwise(op, scale, build.widen(factor))
        operands = [shaped(self.q, *per_query, ["dim"]), shaped(self.k, *per_key, ["dim"])]
        operands += [shaped(self.v, *per_key, self.features), scale]
        variant = Variant(self.causal, bool(self.masks), strict=True, tf32=self.tf32)
        for mask in self.masks:
            x = shaped(mask.term, *per_query, [self.key])
            operands.append(~x if mask.inverted else x)
            variant = replace(variant, hidden=-math.inf if mask.hidden is None else mask.hidden)
        order = [*self.shared, *self.rows, *self.features]
        out = build.reshape(attend(variant, *operands), [self.lengths[label] for label in order])
        return build.transpose(out, [order.index(label) for label in self.result])


def _is_from_product(term: _Term, depth: int = 4) -> bool:
    """Whether it is a whole matrix product, but for a few scales and masks."""
    inner = _peeled(term, [])
    if inner.node.type.size != term.node.type.size:
        return False
    if inner.node.op in ("add", "select", "multiply", "divide") and depth:
        return any(_is_from_product(x, depth - 1) for x in inner.operands)
    return inner.node.op == "dot_general"
