"""Makes loops do less in each step, or run inside one kernel.

Work that is the same in every step moves out. So do products that no step waits for: many thin ones become
a single large one. A loop that cannot be `resident` is unrolled once if that lets its carries trade places
without being copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from accy.base import dtypes, extents
from accy.base.extents import estimate
from accy.compiler.pairs import pair_sums
from accy.compiler.preparing import invariants
from accy.compiler.resident import resident
from accy.compiler.resident.resting import comes_to_rest, with_flag
from accy.compiler.simplify import simplify
from accy.compiler.stages import own_cost
from accy.compiler.stencils import tiled
from accy.compiler.sweeps import Uses, is_cached, is_over_pairs, is_small_beside, sources_of
from accy.kernel.hardware import Target
from accy.library.claims import may_be_registered
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import Rewriter, inline, rebuild
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, has_bodies, is_ordered, nodes_inside, record, subprograms
from accy.transforms import control
from accy.transforms.batching import batch
from accy.transforms.control import Nodes, scan_groups
from accy.transforms.dependence import between, downstream, replay, upstream
from accy.transforms.rewrite import unrolled_scan

# A CPU copies a carry with fewer elements in less time than a second copy of the body takes to compile.
_WORTH_SWAPPING = 4096
_MOST_UNROLLED_NODES = 300

# An invariant too large for the cache is computed in each step, if it takes so few operations an element.
_MOST_RECOMPUTED = 12

_SHIFTING = frozenset({"slice", "pad", "reverse", "broadcast", "transpose"})


def improve_loops(program: Program, target: Target) -> Program:
    return _Loops(target).rewrite(program) if has_bodies(program) else program


class _Loops(Rewriter):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.returned: set[tuple[Node, int]] = set()

    def rewrite(self, program: Program) -> Program:
        self.returned |= {(y.operands[0], y.params["index"]) for y in program.results if y.op == "projection"}
        return super().rewrite(program)

    def composite(self, node: Node, *operands: Node, **_: Any) -> Nodes:
        return rebuild(node, *operands)

    def scan(self, node: Node, *operands: Node, **_: Any) -> Nodes:
        if node.params["length"] == 0 or is_ordered(node):
            return self.default(node, *operands)
        loop = _hoisted(node, operands, self.target)
        returned = tuple(n for n in range(len(node.params["body"].results)) if (node, n) in self.returned)
        if results := self.in_one_kernel(loop, returned) or _with_sums_spread(loop, self.in_one_kernel):
            return self.even_if_empty(loop, results)
        if comes_to_rest(loop):
            return self.until_rest(loop)
        if results := self.across_time(loop):
            return results
        return _with_products_outside(loop, lambda loop: _with_stacks_shared(loop, self.stepwise))

    def until_rest(self, loop: Node) -> Nodes:
        body, (init, _, whole) = loop.params["body"], scan_groups(loop, loop.operands)
        body = self.rewrite(body if init[0].ndim else simplify(with_flag(body, True), self.target))
        return control.while_loop(
            lambda state: (state[0] > 0) & build.reduce(state[1], "maximum", range(state[1].ndim)),
            lambda state: [state[0] - 1, *inline(body, [*state[1:], *whole])],
            [p.extent(value=loop.params["length"]), *init],
        )[1:]

    def while_loop(self, node: Node, *operands: Node, **_: Any) -> Nodes:
        if is_ordered(node):
            return self.default(node, *operands)
        loop = _hoisted(node, operands, self.target)
        results = self.in_one_kernel(loop)
        return self.even_if_empty(loop, results) if results else self.default(loop, *loop.operands)

    def even_if_empty(self, loop: Node, results: Nodes) -> Nodes:
        """One kernel does nothing for a batch of no places, so the other results must then come by steps."""
        lengths = (n for x in results[: loop.params.get("carries")] for n in x.shape if n != 0)
        doubtful = list(dict.fromkeys(n for n in lengths if not extents.at_most(1, n)))
        lasting = [at for at, y in enumerate(results) if not {*doubtful} <= {*y.shape}]
        if not lasting:
            return results

        def by_steps() -> Nodes:
            found = self.default(loop, *loop.operands)
            return [found[at] for at in lasting]

        has_places = p.extent(value=functools.reduce(extents.minimum, doubtful)) > 0
        chosen = control.cond(has_places, lambda: [results[at] for at in lasting], by_steps)
        return list((dict(enumerate(results)) | dict(zip(lasting, chosen, strict=True))).values())

    def in_one_kernel(self, loop: Node, returned: tuple[int, ...] = ()) -> Nodes | None:
        return resident(plain, self.target, returned) if (plain := _without_composites(loop)) else None

    def across_time(self, loop: Node) -> Nodes | None:
        return tiled(plain, self.target) if (plain := _without_composites(loop)) else None

    def stepwise(self, loop: Node) -> Nodes:
        body, (init, xs, whole) = self.rewrite(loop.params["body"]), scan_groups(loop, loop.operands)
        # Cutting off a step would copy the mapped arrays.
        uneven = bool(xs) and loop.params["length"] % 2 != 0
        if len(body.results) > len(init) or uneven or not _copies_a_carry(body, len(init), self.target):
            return rebuild(loop, *loop.operands, body=body)
        step = control.step_of(lambda *nodes: inline(body, [*nodes, *whole]))
        return unrolled_scan(step, init, xs, loop.params["length"], loop.params["reverse"], 2)[0]


def _without_composites(loop: Node) -> Node | None:
    """None if that would bypass a kernel that a user has registered."""
    if any(map(may_be_registered, nodes_inside(loop))):
        return None
    plain = {key: simplify(body) for key, body in _programs(loop).items()}
    return p.apply(loop.op, *loop.operands, **{**loop.params, **plain})


def _copies_a_carry(body: Program, carries: int, target: Target) -> bool:
    """Whether a large carry moves to another's place, or is read at other elements than the one written."""
    least = 2 if target.gpu else _WORTH_SWAPPING
    large = {x for x in body.parameters[:carries] if estimate(x.type.size) >= least}
    moves = any(y in large and y is not x for x, y in zip(body.parameters, body.results, strict=False))
    fused = upstream(body.results[:carries], given=pair_sums(body))
    shifts = any(node.op in _SHIFTING and node.operands[0] in large for node in fused)
    gathers = (node for node in fused if node.op == "gather" and node.operands[0] in large)
    shuffles = any(2 * estimate(x.type.size) >= estimate(x.operands[0].type.size) for x in gathers)
    return (moves or shifts or shuffles) and len(body.nodes) <= _MOST_UNROLLED_NODES


def _batched(
    mapped: Sequence[Node],
    whole: Sequence[Node],
    results: Sequence[Node],
    length: extents.Extent,
) -> Program:
    """The Program between some values, where the `mapped` ones and the results have a new first axis."""
    is_mapped = [True] * len(mapped) + [False] * len(whole)
    return batch(between([*mapped, *whole], results), length, is_mapped)


def _fallible(program: Program) -> list[Node]:
    """The nodes that may raise or never end, and so must run only where they were written."""
    ops = ("check", "while_loop", "custom_call")
    return [x for x in program.nodes if any(inner.op in ops for inner in (x, *nodes_inside(x)))]


# Invariants


def _worth_hoisting(program: Program, changing: int, target: Target) -> list[Node]:
    """The values worth computing once, for a body whose first `changing` parameters differ between steps.

    What can raise stays inside, as the loop may not run at all.
    """
    tables = (x for x in program.nodes if x.op == "constant" and x.ndim)
    stay = downstream(program, [*program.parameters[:changing], *_fallible(program)])
    from_data = downstream(program, [*program.parameters[changing:], *tables])
    pending = [x for node in program.nodes if node in stay for x in node.operands] + list(program.results)
    found: dict[Node, None] = {}
    uses = Uses(program)
    for x in pending:
        if x in stay or x not in from_data or x.op == "parameter" or x in found:
            continue
        if (
            x.op == "constant"
            and x not in uses.results
            and all(y.op == "gather" and x is not y.operands[0] for y in uses.users[x])
        ):
            continue  # Known indices let a loop's kernel choose among its registers.
        if x.op == "bitcast" or (x.op not in ("constant", "projection") and own_cost(x) == 0):
            pending += x.operands  # A view costs nothing where it is.
        elif (sources := _recomputed_from(x, target)) and x not in sources and uses.only_sweep(x):
            pending += sources
        else:
            found[x] = None
    return list(found)


def _recomputed_from(x: Node, target: Target) -> list[Node] | None:
    """The sources of an invariant that is no quicker to read from memory than to compute."""
    sources = None if is_cached(x, target) else sources_of(x, _MOST_RECOMPUTED)
    large = [source.type.nbytes for source in sources or () if not is_small_beside(source, x)]
    is_test = x.dtype == dtypes.bool_ and len(large) == 1
    return sources if is_test or estimate(sum(large)) <= estimate(x.type.nbytes) else None


def _hoisted(node: Node, operands: Sequence[Node], target: Target) -> Node:
    """The loop on `operands`, with its invariants as more of them."""
    changing = invariants(node).start
    loop = _sunk(p.apply(node.op, *operands, **node.params), changing, target)
    body, operands = loop.params["body"], loop.operands
    steady = _worth_hoisting(body, changing, target)
    if not steady:
        return loop
    values = replay(steady, dict(zip(body.parameters[changing:], operands[changing:], strict=True)))
    programs = {key: between([*x.parameters, *steady], x.results) for key, x in _programs(loop).items()}
    return p.apply(loop.op, *operands, *values, **{**loop.params, **programs})


def _programs(loop: Node) -> dict[str, Program]:
    return {key: value for key, value in loop.params.items() if isinstance(value, Program)}


def _sunk(loop: Node, changing: int, target: Target) -> Node:
    """The loop with small operands in the place of a large one that each step can compute from them."""
    for at, x in enumerate(loop.operands[changing:], changing):
        swept = (Uses(program).only_sweep(program.parameters[at]) for program in subprograms(loop))
        is_large = not is_cached(x, target) and is_over_pairs(x, _MOST_RECOMPUTED)
        if is_large and (sources := sources_of(x, _MOST_RECOMPUTED)) and all(swept):
            break
    else:
        return loop
    operands = [*loop.operands[:at], *loop.operands[at + 1 :], *sources]

    def run(program: Program, *given: Node) -> Nodes:
        kept, small = given[: -len(sources)], given[-len(sources) :]
        return inline(program, [*kept[:at], *replay([x], dict(zip(sources, small, strict=True))), *kept[at:]])

    types = [*loop.params["body"].parameter_types, *(source.type for source in sources)]
    del types[at]
    programs = {key: record(functools.partial(run, x), types) for key, x in _programs(loop).items()}
    return _sunk(p.apply(loop.op, *operands, **{**loop.params, **programs}), changing, target)


def _with_stacks_shared(loop: Node, finish: Callable[[Node], Nodes]) -> Nodes:
    """A value is stacked only once, and not at all if it is a slice of a mapped array."""
    body, carries = loop.params["body"], loop.params["carries"]
    known = dict(zip(scan_groups(loop, body.parameters)[1], scan_groups(loop, loop.operands)[1], strict=True))
    stacked = list(dict.fromkeys(y for y in body.results[carries:] if y not in known))
    step = Program(body.parameters, body.nodes, (*body.results[:carries], *stacked))
    results = finish(p.scan(*loop.operands, **{**loop.params, "body": step}))
    known |= zip(stacked, results[carries:], strict=True)
    return [*results[:carries], *(known[y] for y in body.results[carries:])]


# Products


def _with_products_outside(loop: Node, finish: Callable[[Node], Nodes]) -> Nodes:
    """Products of mapped arrays are done before the loop, and those that are only added up after it."""
    body, params = loop.params["body"], loop.params
    init, xs, whole = scan_groups(loop, loop.operands)
    carry, rows, fixed = scan_groups(loop, body.parameters)
    waits, varies = downstream(body, [*carry, *_fallible(body)]), downstream(body, rows)
    early = [x for x in body.nodes if x.op == "dot_general" and x not in waits and _is_thin(x, varies)]
    late = _summed_products(body, carry)
    if not early and not late:
        return finish(loop)

    before = _batched(rows, fixed, early, params["length"])
    kept = [position for position in range(len(carry)) if position not in late]
    factors = [x for term in late.values() for x in term.operands]
    inputs = [*(carry[position] for position in kept), *rows, *early]
    outputs = [*(body.results[position] for position in kept), *body.results[len(carry) :], *factors]
    step = between([*inputs, *fixed], outputs)
    mapped = [*xs, *inline(before, [*xs, *whole])]
    changes = {"body": step, "carries": len(kept), "mapped": len(mapped)}
    results = list(finish(p.scan(*(init[n] for n in kept), *mapped, *whole, **{**params, **changes})))
    stacks = iter(results[len(results) - len(factors) :])
    del results[len(results) - len(factors) :]
    for position, term in late.items():
        batched, contract = (
            [tuple(axis + 1 for axis in axes) for axes in term.params[key]] for key in ("batch", "contract")
        )
        axes = {"batch": tuple(batched), "contract": tuple((0, *axes) for axes in contract)}
        results.insert(position, init[position] + rebuild(term, next(stacks), next(stacks), **axes))
    return results


def _summed_products(body: Program, carry: Sequence[Node]) -> dict[int, Node]:
    """By position, the product that is all a step adds to a carry, if its factors are cheap to stack."""
    uses = body.uses
    found = {}
    for position, (x, y) in enumerate(zip(carry, body.results, strict=False)):
        if y.op == "add" and x in y.operands and uses[x] == uses[y] == 1:
            term = y.operands[y.operands[0] is x]
            if term.op == "dot_general" and uses[term] == 1:
                stacked = sum(estimate(factor.type.size) for factor in term.operands)
                if stacked <= 2 * estimate(x.type.size):
                    found[position] = term
    return found


def _is_thin(product: Node, varies: set[Node]) -> bool:
    """Whether a step mostly reads an operand that all steps share."""
    shared = [x for x in product.operands if x not in varies]
    return len(shared) == 1 and estimate(product.type.size) <= 2 * estimate(shared[0].type.size)


# Sums over the batch


def _with_sums_spread(loop: Node, finish: Callable[[Node], Nodes | None]) -> Nodes | None:
    """Gives each place of the batch its own copy of the carries that only add up sums over it.

    The gradient of a parameter that the whole batch shares is such a carry, and would couple the places.
    """
    body, carries = loop.params["body"], loop.params["carries"]
    length = max((n for x in body.parameters[:carries] for n in x.shape), key=estimate, default=1)
    sums = [x for x in body.nodes if x.op == "reduce" and x.params["combine"] == "add"]
    sums = [x for x in sums if p.lengths(x.operands[0], x.params["axes"]).count(length) == 1]
    reached = downstream(body, sums)
    positions = [n for n, y in enumerate(body.results) if y in reached]
    if not positions or positions[-1] >= carries:
        return None
    totals, results = [body.parameters[n] for n in positions], [body.results[n] for n in positions]
    linear = downstream(body, [*sums, *totals])
    rest = [y for n, y in enumerate(body.results) if n not in positions]
    if any(y in linear for y in rest) or any(total.operands[0] in linear for total in sums):
        return None
    if not all(_is_linear(x, linear) for x in body.nodes if x in linear and x not in sums):
        return None
    used = (x for node in upstream(results, {*sums, *totals}) if node in linear for x in node.operands)
    others = list(dict.fromkeys(x for x in used if x not in linear))
    tail = _batched([*totals, *sums], others, results, length)

    def step(*parameters: Node) -> Nodes:
        given = {x: new for x, new in zip(body.parameters, parameters, strict=True) if x not in totals}
        found = replay([*(x.operands[0] for x in sums), *others, *rest], given)
        terms = [_unsummed(x, y, length) for x, y in zip(sums, found, strict=False)]
        shared = found[len(sums) : len(sums + others)]
        spread = iter(inline(tail, [*(parameters[n] for n in positions), *terms, *shared]))
        unchanged = iter(found[len(sums + others) :])
        return [next(spread if n in positions else unchanged) for n in range(len(body.results))]

    types = [Type(x.dtype, (length, *x.shape)) if x in totals else x.type for x in body.parameters]
    operands = [
        build.pad_axis(build.reshape(x, (1, *x.shape)), 0, 0, length) if n in positions else x
        for n, x in enumerate(loop.operands)
    ]
    found = finish(p.scan(*operands, **{**loop.params, "body": record(step, types)}))
    return found and [build.reduce(x, "add", [0]) if n in positions else x for n, x in enumerate(found)]


def _unsummed(total: Node, x: Node, length: extents.Extent) -> Node:
    """The terms of a sum along the batch, with that axis first."""
    axes = total.params["axes"]
    axis = next(axis for axis in axes if x.shape[axis] == length)
    others = [other + (other < axis) for other in axes if other != axis]
    return build.reduce(build.move_axis(x, axis, 0), "add", others)


def _is_linear(node: Node, linear: set[Node]) -> bool:
    if isinstance(node.types, tuple) or node.op == "projection":
        return False
    if node.dtype not in (dtypes.float32, dtypes.float64):
        return False
    flags = [x in linear for x in node.operands]
    if node.op in ("multiply", "divide"):
        return flags == [True, False] or (flags == [False, True] and node.op == "multiply")
    additive = node.op in ("add", "subtract", "negative", "convert", "pad", "concatenate", *p.VIEWS)
    zeros = all(flag or build.scalar_value(x) == 0 for x, flag in zip(node.operands, flags, strict=True))
    return zeros and (additive or (node.op == "reduce" and node.params["combine"] == "add"))
