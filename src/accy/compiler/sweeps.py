"""Finds the large arrays that need no buffer, as they are quick to compute and are only summed or scattered.

A product would need one, so two kinds are written as sums: one with few terms whose result is such an array,
and one that reads such an array for a few columns.
"""

from collections import defaultdict
from typing import Any

from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.compiler.simplify import POINTWISE
from accy.compiler.stages import FEW_IN_A_TABLE, meets_a_table, own_cost
from accy.kernel.hardware import Target
from accy.library.claims import may_be_registered
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, rebuild
from accy.tensor.node import Node
from accy.tensor.program import Program, nested

MOST_COMPONENTS = 4
"""A last axis up to this long is written out, as the coordinates of a point are."""

# An array over pairs is at least so many times as large as what it is computed from.
_MUCH_SMALLER = 16

# A table of up to so many elements stays in the nearest cache while the rows pass by.
_LARGEST_TABLE = 2**13

# The operations that a pair may take, if it is computed once.
_MOST_COST = 200


def is_computed(node: Node) -> bool:
    """Whether an element comes from a few elements of the operands."""
    if node.op == "reduce":
        terms = extents.size(p.lengths(node.operands[0], node.params["axes"]))
        return extents.at_most(terms, MOST_COMPONENTS)
    return node.op in POINTWISE or node.op in p.VIEWS


def is_cached(x: Node, target: Target) -> bool:
    return estimate(x.type.nbytes) <= target.cores * target.shared_bytes


def sources_of(x: Node, most_cost: int) -> list[Node] | None:
    """The stored or much smaller arrays from which `x` follows, in at most so many operations an element."""
    size, cost, sources, pending = estimate(x.type.size), 0, [], [x]
    for node in pending:
        if is_small_beside(node, x) or not is_computed(node):
            sources.append(node)
        elif (cost := cost + own_cost(node) * estimate(node.type.size) // size) > most_cost:
            return None
        else:
            pending += [y for y in dict.fromkeys(node.operands) if y not in pending]
    return sources


def is_small_beside(source: Node, x: Node) -> bool:
    return _MUCH_SMALLER * estimate(source.type.size) <= estimate(x.type.size)


def is_over_pairs(x: Node, most_cost: int) -> bool:
    sources = sources_of(x, most_cost)
    return sources is not None and all(is_small_beside(source, x) for source in sources)


class Uses:
    def __init__(self, program: Program) -> None:
        self.results = set(program.results)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in program.nodes:
            for x in node.operands:
                self.users[x].append(node)

    def only_sweep(self, x: Node) -> bool:
        """Whether all the arrays of its size that come from `x` end in sums, scatters or gathers."""
        pending, seen = [x], {x}
        for array in pending:
            for user in self.users[array]:
                indexes = user.op in ("scatter", "gather") and array is not user.operands[0]
                is_narrow = (
                    user.op == "dot_general"
                    and user.type.size != 0
                    and _columns(user, array) <= MOST_COMPONENTS
                )
                if user.op == "reduce" or indexes or is_narrow or user in seen:
                    continue
                if not is_computed(user):
                    return False
                pending.append(user)
                seen.add(user)
        return seen.isdisjoint(self.results)


def _columns(product: Node, x: Node) -> int:
    """How often a product reads each element of its operand `x`."""
    terms = extents.size(p.lengths(product.operands[0], product.params["contract"][0]))
    return estimate(product.type.size * terms) // max(1, estimate(x.type.size))


def dissolve_products(program: Program, target: Target) -> Program:
    products = {node for inner in nested(program) for node in _dissolving(inner, target)}
    return _Dissolver(products).rewrite(program) if products else program


def _dissolving(program: Program, target: Target) -> set[Node]:
    found = set()
    for node in filter(_is_rows_by_matrix, program.nodes):
        (a, b), columns = node.operands, estimate(node.shape[-1])
        if 1 < columns <= MOST_COMPONENTS and not is_cached(a, target) and is_over_pairs(a, _MOST_COST):
            found.add((node, a))
        elif columns > MOST_COMPONENTS and not is_cached(node, target) and _is_table(a, b):
            found.update([(node, node)] if meets_a_table(_as_sum(node, a, b)) else [])
    uses = Uses(program) if found else None
    return {node for node, large in found if uses and uses.only_sweep(large) and not may_be_registered(node)}


def _is_table(a: Node, b: Node) -> bool:
    return a.shape[-1] in range(FEW_IN_A_TABLE + 1) and estimate(b.type.size) <= _LARGEST_TABLE


def _is_rows_by_matrix(node: Node) -> bool:
    if node.op != "dot_general" or node.operands[0].dtype not in (dtypes.float32, dtypes.float64):
        return False
    (a, b), (left, _) = node.operands, node.params["contract"]
    return not node.params["batch"][0] and a.ndim >= 2 == b.ndim and left == (a.ndim - 1,)


def _as_sum(product: Node, a: Node, b: Node) -> Node:
    """The shorter of the terms and the columns go last, where they are written out."""
    rows, last = tuple(range(a.ndim - 1)), a.ndim
    axis = last - (estimate(product.shape[-1]) <= MOST_COMPONENTS)
    table = build.move_axis(b, product.params["contract"][1][0], axis - len(rows))
    shape = (*a.shape[:-1], *table.shape)
    return build.reduce(
        build.broadcast(a, shape, (*rows, axis)) * build.broadcast(table, shape), "add", [axis]
    )


class _Dissolver(Rewriter):
    def __init__(self, products: set[Node]) -> None:
        self.products = products

    def composite(self, node: Node, *operands: Node, **_: Any) -> list[Node]:
        return rebuild(node, *operands)

    def dot_general(self, node: Node, a: Node, b: Node, **_: Any) -> Node:
        return (_as_sum if node in self.products else rebuild)(node, a, b)
