"""Forward mode: every value travels with its tangent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE
from accy.base.errors import TracingError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.build import elementwise, where
from accy.tensor.interpreter import inline, rebuild
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program, record
from accy.transforms.control import Nodes
from accy.transforms.dependence import reached
from accy.transforms.derivatives import DERIVATIVES
from accy.transforms.flags import Flags, floats, pick, present, spread
from accy.transforms.lifting import Lifting
from accy.transforms.partial import separate
from accy.transforms.recurrence import recurrence
from accy.transforms.rules import has_rule, keeps_whole
from accy.transforms.transpose import or_zeros, transpose


class Dual(NamedTuple):
    primal: Node
    tangent: Node | None = None
    """None is a zero that costs nothing."""

    @property
    def dense(self) -> Node:
        return or_zeros(self.tangent, self.primal)


def primals(values: Sequence[Dual]) -> list[Node]:
    return [value.primal for value in values]


def _total(*terms: Node | None) -> Node | None:
    nodes = [term for term in terms if term is not None]
    return sum(nodes[1:], nodes[0]) if nodes else None


def _shifted(x: Node, axis: int) -> Node:
    """`x` one place further along `axis`, with a one in front."""
    length = x.shape[axis]
    return build.slice_axis(build.pad_axis(x, axis, 1, length + 1, 1), axis, 0, length)


def _products_before(x: Node, axis: int) -> Node:
    return _shifted(p.cumulative(x, combine="multiply", axis=axis), axis)


class Forward(Lifting):
    """The method for an op with one result gets it, already built, as `y` and returns its tangent."""

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op == "projection":
            return super().evaluate(node, *operands)
        if isinstance(node.types, tuple):
            if not any(self.lifted_results(node, operands)):
                return [Dual(y) for y in rebuild(node, *primals(operands))]
            results = super().evaluate(node, *operands)
            if node.op == "composite" and any(test(node) for test in keeps_whole):
                return list(map(Dual, rebuild(node, *primals(operands)), (y.tangent for y in results)))
            return results
        y = rebuild(node, *primals(operands))
        moves = y.dtype in dtypes.FLOATS and any(self.lifted(operands))
        return Dual(y, super().evaluate(y, *operands) if moves else None)

    def lifted_results(self, node: Node, operands: Sequence[Dual]) -> Flags:
        return reached(node, self.lifted(operands), smoothly=True)

    def lifted(self, values: Sequence[Dual]) -> Flags:
        return present(value.tangent for value in values)

    def pack(self, values: Sequence[Dual], flags: Flags, stacked: bool = False) -> Nodes:
        return primals(values) + [value.dense for value in pick(values, flags)]

    def unpack(self, nodes: Nodes, flags: Flags, stacked: bool = False) -> list[Dual]:
        return list(map(Dual, nodes[: len(flags)], spread(flags, nodes[len(flags) :])))

    def default(self, y: Node, *operands: Dual) -> Node | None:
        if y.op in ELEMENTWISE:
            shares = zip(DERIVATIVES[y.op], operands, strict=True)
            return _total(*(share(x.tangent, y, *y.operands) for share, x in shares if x.tangent is not None))
        raise TracingError(f"{y.op} has no derivative; give it one with custom_jvp or custom_vjp")

    def multiply(self, y: Node, a: Dual, b: Dual) -> Node | None:
        """A square's factor of two comes last, so that reverse mode applies it before any broadcast."""
        if a.primal is b.primal and a.tangent is b.tangent and a.tangent is not None:
            return 2 * (a.tangent * a.primal)
        return self.default(y, a, b)

    def _linear(self, y: Node, *operands: Dual, **_: Any) -> Node:
        """An op that is linear in its float operands, taken together."""
        return rebuild(y, *(x.dense if x.primal.dtype in dtypes.FLOATS else x.primal for x in operands))

    select = convert = check = broadcast = reshape = transpose = slice = pad = _linear
    reverse = concatenate = gather = materialize = _linear

    def collective(self, node: Node, x: Dual, **_: Any) -> list[Dual]:
        return [Dual(*rebuild(node, x.primal), *rebuild(node, x.dense))]

    def bitcast(self, y: Node, x: Dual, **_: Any) -> Node | None:
        return x.tangent if y.dtype == x.primal.dtype else None

    def after(self, y: Node, x: Dual, *others: Dual) -> Node | None:
        return x.tangent

    def dot_general(self, y: Node, a: Dual, b: Dual, **_: Any) -> Node | None:
        return _total(
            a.tangent and rebuild(y, a.tangent, b.primal), b.tangent and rebuild(y, a.primal, b.tangent)
        )

    def reduce(self, y: Node, x: Dual, *, combine: str, axes: Axes) -> Node:
        kept = p.other_axes(x.primal.ndim, axes)
        if combine == "add":
            return self._linear(y, x)
        if combine == "multiply":
            # Each element's slope is the product of those before it and those after it.
            shape, last = (*y.shape, extents.size(p.lengths(x.primal, axes))), y.ndim
            row, t = (build.reshape(build.transpose(v, kept + axes), shape) for v in (x.primal, x.dense))
            later = p.reverse(_products_before(p.reverse(row, axes=(last,)), last), axes=(last,))
            return build.reduce(t * (_products_before(row, last) * later), "add", (last,))
        wins = elementwise("equal", x.primal, build.broadcast(y, x.primal.shape, kept))
        ties = build.reduce(build.convert(wins, dtypes.widened(y.dtype)), "add", axes)
        return build.convert(build.reduce(where(wins, build.widen(x.dense), 0), "add", axes) / ties, y.dtype)

    def cumulative(self, y: Node, x: Dual, *, combine: str, axis: int) -> Node:
        if combine == "add":
            return self._linear(y, x)
        if combine == "multiply":  # A recurrence, since dividing by `x` would go wrong at zeros.
            rows = [build.move_axis(build.widen(v), axis, 0) for v in (x.primal, x.dense * _shifted(y, axis))]
            return build.convert(build.move_axis(recurrence(*rows), 0, axis), y.dtype)
        index = [p.iota(shape=y.shape, axis=position) for position in range(y.ndim)]
        leads = where(elementwise("equal", x.primal, y), index[axis], 0)
        index[axis] = p.cumulative(leads, combine="maximum", axis=axis)
        return p.gather(x.dense, *index, axes=tuple(range(y.ndim)))

    def scatter(
        self, y: Node, x: Dual, updates: Dual, *indices: Dual, axes: Axes, combine: str | None, unique: bool
    ) -> Node | None:
        def add(into: Node, values: Node) -> Node:
            return rebuild(y, into, values, *primals(indices), combine="add")

        def read(table: Node) -> Node:
            return p.gather(table, *primals(indices), axes=axes)

        if combine == "add" and updates.tangent is None:
            return x.tangent
        if combine in ("add", None):
            return self._linear(y, x, updates, *indices)
        if combine == "multiply":
            if not unique:
                raise TracingError("a scatter that multiplies has a derivative only with unique indices")
            factors = rebuild(y, build.full_like(y, 1), updates.primal, *primals(indices))
            scaled = or_zeros(x.tangent and x.tangent * factors, y)
            return add(scaled, updates.tangent * read(x.primal)) if updates.tangent else scaled
        kept, won = elementwise("equal", x.primal, y), elementwise("equal", updates.primal, read(y))
        ties = add(*(build.convert(wins, dtypes.widened(y.dtype)) for wins in (kept, won)))
        total = add(where(kept, build.widen(x.dense), 0), where(won, build.widen(updates.dense), 0))
        return build.convert(total / ties, y.dtype)

    def composite(self, node: Node, *operands: Dual, definition: Program, **attributes: Any) -> list[Dual]:
        if not has_rule(node):
            return self.run(definition, operands)
        if any(self.lifted(operands[len(operands) - attributes.get("closed", 0) :])):
            raise TracingError(
                f"{attributes['name']} closes over a value that is being differentiated; "
                "pass that value as an argument"
            )
        return self.unpack(self.by_rule(node, operands), floats(definition.results))

    def by_rule(self, node: Node, operands: Sequence[Dual]) -> Nodes:
        """The results of a composite with a rule, then the tangents of its float results."""
        if "jvp" in node.params:
            return inline(node.params["jvp"].programs[0], self.pack(operands, floats(node.operands)))
        forward, backward = node.params["vjp"].programs
        outputs, count = inline(forward, primals(operands)), len(node.params["definition"].results)
        results, residuals = outputs[:count], outputs[count:]
        flags = [position >= len(residuals) for position in range(len(backward.parameters))]
        tangents = [x.tangent for x in pick(operands, floats(node.operands))]
        pushed = transpose(
            separate(backward, flags), spread([not flag for flag in flags], residuals), tangents
        )
        return results + list(map(or_zeros, pick(pushed, flags), pick(results, floats(results))))


def jvp(program: Program, moving: Flags, wanted: Flags, interpreter: type[Forward] = Forward) -> Program:
    """From the parameters and the tangents of the `moving` ones, to the results and the `wanted` tangents."""
    forward, types = interpreter(), program.parameter_types
    return record(
        lambda *nodes: forward.pack(forward.run(program, forward.unpack(nodes, moving)), wanted),
        [*types, *pick(types, moving)],
    )
