"""Checks that a Kernel is well formed, so that no backend is handed one that could crash it."""

import re
from collections.abc import Sequence

from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.base.errors import KernelError
from accy.base.extents import Expr
from accy.base.location import Location
from accy.kernel import ir
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, For, If, Kernel, Op, Operand, Register, While, dtype_of, lanes_of

# A GPU thread's limit, and well within a CPU thread's stack.
_STACK_BYTES = 500_000

_ARITHMETIC = dtypes.ALL - dtypes.HALVES

# The lanewise ops whose operands share one dtype, and which dtypes those may be.
_UNIFORM = {
    **{name: row.dtypes & _ARITHMETIC for name, row in ELEMENTWISE.items() if row.native},
    **dict.fromkeys(("exp2", "rough_log2", "reciprocal"), frozenset({dtypes.float32})),
    **dict.fromkeys(("fma", "scale"), dtypes.FLOATS & _ARITHMETIC),
    **dict.fromkeys(("quotient", "multiply_high", "leading_zeros", "count_ones"), dtypes.INTEGERS),
}


def verify(kernel: Kernel, target: Target | None = None) -> None:
    """Raises KernelError at the first op that breaks a rule. With a target, its limits are rules too."""
    verifier = _Verifier(kernel)
    needed = sum(extents.bounds(memory.size)[1] * memory.dtype.itemsize for memory in kernel.shared)
    if target and target.gpu:
        verifier.require(
            needed <= target.shared_bytes,
            f"it needs {needed} bytes of shared memory, but a block has {target.shared_bytes}",
        )
    verifier.block(
        kernel.body, {*kernel.buffers, *kernel.shared, *kernel.symbols, kernel.block, kernel.thread}
    )


class _Verifier:
    """Checks what all ops have in common, and then calls the method named after the op, if there is one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.location: Location | None = next((op.location for op in ir.ops(kernel.body)), None)
        self.in_lanes = 0
        self.stack_bytes = 0

    def require(self, holds: object, message: str) -> None:
        if not holds:
            raise KernelError(f"in the kernel {self.kernel.name}, {message}", self.location)

    def block(self, block: Block, outer: set[object]) -> set[object]:
        """Gives the registers, symbols and memories that are visible at the block's end."""
        visible = set(outer)
        for statement in block:
            match statement:
                case Op():
                    self.op(statement, visible)
                case If(condition, then, otherwise):
                    self.condition(condition, visible)
                    self.block(then, visible)
                    self.block(otherwise, visible)
                case For(counter, count, body, lanes):
                    self.use(ir.index_operand(count), visible)
                    self.require(counter not in visible, f"the counter {counter} is already in use")
                    self.require(not (lanes and self.in_lanes), "loops that run as SIMD lanes cannot nest")
                    outside, self.in_lanes = self.in_lanes, self.in_lanes or lanes
                    self.require(
                        not lanes or extents.at_most(count, lanes),
                        f"a loop of {lanes} lanes may have more iterations",
                    )
                    self.block(body, visible | {counter})
                    self.in_lanes = outside
                case While(test, condition, body):
                    tested = self.block(test, visible)
                    self.condition(condition, tested)
                    self.block(body, tested)
        return visible

    def use(self, x: Operand, visible: set[object]) -> None:
        if isinstance(x, Address):
            self.require(x.memory in visible, f"a {x.memory.space} memory is used where it does not exist")
            x = ir.index_operand(x.offset)
        used = extents.symbols(x) if isinstance(x, Expr) else [x] if isinstance(x, Register) else []
        self.require(visible.issuperset(used), "a value is used outside the block that computes it")

    def condition(self, x: Operand, visible: set[object]) -> None:
        self.use(x, visible)
        self.require((dtype_of(x), lanes_of(x)) == (dtypes.bool_, 1), "a condition must be one bool")

    def op(self, op: Op, visible: set[object]) -> None:
        self.location = op.location or self.location
        self.require(op.name in ir.OPS, f"there is no op {op.name!r}")
        signature = ir.OPS[op.name]
        kinds = "".join("A" if isinstance(x, Address) else "V" for x in op.operands)
        self.require(
            re.fullmatch(signature.operands.replace("M", "V?"), kinds),
            f"{op.name} takes the operands {signature.operands!r}, but got {kinds!r}",
        )
        if op.name == "declare":
            visible.add(op.address.memory)
        for x in op.operands:
            self.use(x, visible)
        self.require(visible.isdisjoint(op.results), f"{op.name} assigns a value a second time")
        visible.update(op.results)

        rule = self.uniform if op.name in _UNIFORM else getattr(self, op.name, None)
        fits = not signature.lanewise or (
            len(op.results) == 1 and _spans(lanes_of(op.results[0]), op.operands)
        )
        if not (fits and (rule is None or rule(op))):
            self.require(False, f"{op.name} cannot take {_types(op.operands)} and give {_types(op.results)}")

    def writes(self, address: Address) -> None:
        self.require(address.memory.writable, f"{address.memory.name or 'an input'} must not be written to")

    # One rule for each op, which says whether its types fit.

    def uniform(self, op: Op) -> bool:
        dtype = dtype_of(op.operands[0])
        predicate = op.name in ELEMENTWISE and ELEMENTWISE[op.name].predicate
        return (
            dtype in _UNIFORM[op.name]
            and _alike(*op.operands)
            and dtype_of(op.results[0]) == (dtypes.bool_ if predicate else dtype)
        )

    def dot_pairs(self, op: Op) -> bool:
        found = tuple(map(dtype_of, (*op.operands, *op.results)))
        return found == (dtypes.uint32,) * 2 + (dtypes.float32,) * 2 and lanes_of(op.results[0]) == 16

    def select(self, op: Op) -> bool:
        return dtype_of(op.operands[0]) == dtypes.bool_ and _alike(*op.operands[1:], *op.results)

    def bitcast(self, op: Op) -> bool:
        return dtype_of(op.operands[0]).itemsize == dtype_of(op.results[0]).itemsize

    def bind(self, op: Op) -> bool:
        return dtype_of(op.operands[0]) in dtypes.INTEGERS and [type(x) for x in op.results] == [Expr]

    def pack(self, op: Op) -> bool:
        return (
            bool(op.operands)
            and _gives(op, len(op.operands))
            and _alike(*op.operands)
            and _spans(1, op.operands)
        )

    def permute(self, op: Op) -> bool:
        pattern, width = op.attributes["pattern"], max(map(lanes_of, op.operands))
        return (
            bool(pattern)
            and _gives(op, len(pattern))
            and _alike(*op.operands)
            and _spans(width, op.operands)
            and all(0 <= lane < 2 * width for lane in pattern)
        )

    def reduce_lanes(self, op: Op) -> bool:
        return _gives(op, 1) and dtype_of(op.operands[0]) in dtypes.BITS

    def declare(self, op: Op) -> bool:
        memory = op.address.memory
        self.stack_bytes += extents.bounds(memory.size)[1] * memory.dtype.itemsize * (self.in_lanes or 1)
        self.require(
            self.stack_bytes <= _STACK_BYTES,
            f"the local arrays of a thread's lanes pass {_STACK_BYTES} bytes",
        )
        return memory.space == "private"

    def load(self, op: Op) -> bool:
        return _gives(op) and _masks(lanes_of(op.results[0]), op.operands[1:])

    def store(self, op: Op) -> bool:
        (address, value, *mask), lanes = op.operands, op.attributes["lanes"]
        self.writes(op.address)
        return not op.results and _alike(address, value) and _spans(lanes, [value]) and _masks(lanes, mask)

    gather, scatter = load, store

    def atomic(self, op: Op) -> bool:
        self.writes(op.address)
        return (
            _gives(op, 1)
            and _alike(*op.operands)
            and _spans(1, op.operands)
            and op.attributes["combine"] in REDUCTIONS
        )

    def copy_async(self, op: Op) -> bool:
        to, source, _ = op.operands
        return (
            (_space(to), _space(source)) == ("shared", "global")
            and _alike(to, source)
            and op.attributes["count"] * dtype_of(to).itemsize in (4, 8, 16)
        )

    def await_copies(self, op: Op) -> bool:
        return type(op.attributes["pending"]) is int and op.attributes["pending"] >= 0

    def load_fragments(self, op: Op) -> bool:
        (row,) = op.operands
        return self.ballot(op) and _space(row) == "shared" and dtype_of(row).itemsize == 2

    def warp_product(self, op: Op) -> bool:
        (a, b, sums), each = op.operands, 2 if dtype_of(op.operands[0]) in dtypes.HALVES else 1
        self.whole_subgroups(op)
        return (
            _alike(a, b)
            and dtype_of(a) in dtypes.FLOATS
            and dtype_of(sums) == dtypes.widened(dtype_of(a))
            and tuple(map(lanes_of, op.operands)) == (4 * each, 2 * each, 4)
        )

    def barrier(self, op: Op) -> bool:
        self.require(not self.in_lanes, "a barrier cannot be used inside a loop that runs as SIMD lanes")
        return not op.results

    def whole_subgroups(self, op: Op) -> None:
        whole = self.kernel.threads % SUBGROUP == 0 and not self.in_lanes
        self.require(
            whole, f"a {op.name} needs whole subgroups: state a multiple of {SUBGROUP} with k.threads"
        )

    def ballot(self, op: Op) -> bool:
        self.whole_subgroups(op)
        return _spans(1, op.operands)

    peers = ballot

    def shuffle(self, op: Op) -> bool:
        return self.ballot(op) and _gives(op, 1) and dtype_of(op.operands[1]) == dtypes.int32


def _space(x: Operand) -> str | None:
    return x.memory.space if isinstance(x, Address) else None


def _alike(*operands: Operand) -> bool:
    return len(set(map(dtype_of, operands))) == 1


def _spans(lanes: int, operands: Sequence[Operand]) -> bool:
    return all(lanes_of(x) in (1, lanes) for x in operands)


def _masks(lanes: int, operands: Sequence[Operand]) -> bool:
    return _spans(lanes, operands) and all(dtype_of(x) == dtypes.bool_ for x in operands)


def _gives(op: Op, lanes: int | None = None) -> bool:
    """Whether there is one result, of the first operand's dtype."""
    return (
        len(op.results) == 1
        and _alike(op.operands[0], *op.results)
        and lanes in (None, lanes_of(op.results[0]))
    )


def _types(operands: Sequence[Operand]) -> str:
    return f"({', '.join(f'{dtype_of(x)}' + f'x{lanes_of(x)}' * (lanes_of(x) > 1) for x in operands)})"
