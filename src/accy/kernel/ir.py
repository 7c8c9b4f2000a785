"""The Kernel: what one thread does, as typed operations under structured control flow.

Registers are assigned once and are visible to the end of their block. Whatever changes lives in a Memory,
so a variable is a private Memory of one element. Indices are extents, which lets every pass read strides,
alignment and ranges straight off an address.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Expr, Extent
from accy.base.location import Location


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    dtype: DType
    value: Any


TRUE, FALSE = Constant(dtypes.bool_, True), Constant(dtypes.bool_, False)


@dataclass(frozen=True, eq=False, slots=True)
class Memory:
    """A flat run of elements, seen by the whole grid, by one block or by one thread."""

    space: Literal["global", "shared", "private"]
    dtype: DType
    size: Extent
    writable: bool = True
    name: str = ""


class Need(NamedTuple):
    """An op is safe only if `low <= position <= high`."""

    position: Extent
    low: Extent
    high: Extent
    what: str


class Address(NamedTuple):
    memory: Memory
    offset: Extent


Operand: TypeAlias = Register | Constant | Expr | Address
"""An Expr is an int64. A scalar operand of a vector operation is repeated in every lane."""


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    results: tuple[Register | Expr, ...]
    operands: tuple[Operand, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    location: Location | None = None

    @property
    def address(self) -> Address:
        """The first operand of an op on memory."""
        assert isinstance(self.operands[0], Address)
        return self.operands[0]


@dataclass(frozen=True, eq=False, slots=True)
class If:
    condition: Operand
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False, slots=True)
class For:
    """Runs `body` with `counter` at 0, 1, ... `count - 1`.

    If `lanes` is set, `count` is at most that and the iterations are independent: they run at once, as SIMD.
    """

    counter: Expr
    count: Extent
    body: Block
    lanes: int = 0


@dataclass(frozen=True, eq=False, slots=True)
class While:
    """Runs `test`, which computes `condition`, and while that holds runs `body` and starts again."""

    test: Block
    condition: Operand
    body: Block


Statement: TypeAlias = Op | If | For | While
Block: TypeAlias = tuple[Statement, ...]


class Signature(NamedTuple):
    """An op's operands, a letter each: Address, Value, or an optional Mask of the lanes that take part."""

    operands: str
    doc: str
    pure: bool = True
    lanewise: bool = False


OPS: dict[str, Signature] = {
    **{
        name: Signature("V" * row.arity, name, lanewise=True)
        for name, row in ELEMENTWISE.items()
        if row.native
    },
    "fma": Signature("VVV", "a*b + c; rounded once if the target has the feature", lanewise=True),
    "exp2": Signature("V", "optional: 2**x in float32, within 2 ulp, or 0 if subnormal", lanewise=True),
    "reciprocal": Signature("V", "optional: 1/x in float32, within 1 ulp, if both are normal", lanewise=True),
    "rough_log2": Signature("V", "optional: log2 of a normal float32, to 2**-22 or 2 ulp", lanewise=True),
    "scale": Signature("VV", "optional: a * 2**floor(b), rounded once", lanewise=True),
    "dot_pairs": Signature(
        "VVV", "optional: c + the dot product of two words of bfloat16, with subnormals as 0", lanewise=True
    ),
    "core_product": Signature(
        "AA", "optional: the same for matrices, into the core's tile of sums", pure=False
    ),
    "move_sums": Signature("A", "with `core_product`: clears, loads or stores that tile", pure=False),
    "call": Signature("V*", "optional: the maths `function`, by a call to one copy of it", lanewise=True),
    "select": Signature("VVV", "the second operand where the first holds, else the third", lanewise=True),
    "convert": Signature("V", "to the result's dtype; floats saturate to integers", lanewise=True),
    "bitcast": Signature("V", "the same bits as the result's dtype", lanewise=True),
    "quotient": Signature("VV", "integer division towards 0; 0 for a divisor of 0; wraps", lanewise=True),
    "multiply_high": Signature("VV", "the upper half of the double-width product", lanewise=True),
    "leading_zeros": Signature("V", "how many high bits are 0", lanewise=True),
    "count_ones": Signature("V", "how many bits are 1", lanewise=True),
    "bind": Signature("V", "names an integer as a symbol, which promises that it is in the symbol's range"),
    "lane_ids": Signature("", "the symbol takes the values 0, 1, ... across `lanes` lanes"),
    "pack": Signature("V*", "a vector of the scalars"),
    "permute": Signature("VV", "the lanes `pattern` of the two vectors laid end to end; one gives a scalar"),
    "reduce_lanes": Signature("V", "the greatest lane of a vector of integers or bools"),
    "lane_bits": Signature("V", "a uint64 with a bit for each lane of a vector of bools"),
    "compress": Signature("VV", "optional: the lanes where the second operand holds, and then any values"),
    "lookup": Signature("VV", "optional: the float32 lanes at half as many int32 places, which wrap round"),
    "declare": Signature(
        "A", "a private memory begins to exist, unwritten, until its block ends", pure=False
    ),
    "load": Signature("AM", "as many consecutive elements as the result has lanes", pure=False),
    "store": Signature("AVM", "to `lanes` consecutive elements", pure=False),
    "gather": Signature("AM", "a load whose offset differs from lane to lane", pure=False),
    "scatter": Signature(
        "AVM", "a store whose offset differs among `lanes` lanes; the last wins", pure=False
    ),
    "atomic": Signature("AV", "indivisibly applies `combine`, and gives the old element", pure=False),
    "interrupted": Signature("", "optional: whether the user has asked for the call to end"),
    "peek": Signature("A", "an indivisible load; as a feature, blocks may wait for earlier ones", pure=False),
    "ballot": Signature(
        "V", "optional: a uint32 with the bool of each of the subgroup's threads", pure=False
    ),
    "peers": Signature("V", "optional: the ballot of the threads with the same low `bits` bits", pure=False),
    "prefetch": Signature("A", "a hint, which may lie outside its memory", pure=False),
    "keep_resident": Signature("", "optional: a hint to leave registers for `blocks` blocks", pure=False),
    "barrier": Signature("", "waits for the block's threads, and orders their accesses", pure=False),
    "team_barrier": Signature("", "optional: a barrier among each `threads` neighbours", pure=False),
    "shuffle": Signature("VV", "the value in the subgroup's thread of the given number", pure=False),
    "cluster_share": Signature("V*", "optional: each value in each of `cluster` blocks", pure=False),
    "fail": Signature("VVV", "optional: `what`, the first operand, is not between the other two", pure=False),
    "show": Signature("V*", "with `fail`: prints `parts`, with the operands for the Nones", pure=False),
    "set_condition": Signature("VV", "steers the CUDA graph node with this handle", pure=False),
    # The ops of optional features, which `accy.kernel.matrix` explains.
    "await_kernels": Signature("", "from here on, the kernel needs what earlier ones wrote", pure=False),
    "subgroup_barrier": Signature("", "a barrier for one subgroup", pure=False),
    "copy_async": Signature("AAV", "starts to copy `count` elements, or to write zeros", pure=False),
    "commit_copies": Signature("", "closes the thread's group of copies", pure=False),
    "await_copies": Signature("", "waits for all but the latest `pending` groups", pure=False),
    "load_fragments": Signature("A", "a warp's four 8 by 8 matrices, maybe `transposed`", pure=False),
    "warp_product": Signature("VVV", "a*b + c on a warp's fragments", pure=False),
    "map_tiles": Signature("AV*", "describes an array's tiles of `rows` rows", pure=False),
    "open_gate": Signature("A", "readies a gate whose phases take `arrivals`", pure=False),
    "cluster_barrier": Signature("", "a barrier for `cluster` blocks in a row", pure=False),
    "arrive": Signature("AV?", "counts one arrival at a gate, maybe in another block", pure=False),
    "await_phase": Signature("AV", "waits for a gate's phase of this parity to end", pure=False),
    "copy_tile": Signature("AAV*", "starts to copy a tile of `rows` rows, then arrives", pure=False),
    "warpgroup_product": Signature("AAAV", "starts a product of swizzled tiles", pure=False),
    "warpgroup_accumulate": Signature("AVA", "the same with fragments on the left", pure=False),
    "publish_tiles": Signature("", "lets products see what the thread wrote to shared memory", pure=False),
    "await_products": Signature("A", "waits for all but the latest `pending` products", pure=False),
    "vendor_product": Signature("AAAA", "a whole product of `stacks`, by a library", pure=False),
    "keep_registers": Signature("", "a hint: each thread of the warpgroup needs `count`", pure=False),
}


@dataclass(frozen=True, eq=False)
class Kernel:
    """`blocks` blocks of `threads` threads run `body`, each with its own `block` and `thread` symbols."""

    name: str
    buffers: tuple[Memory, ...]
    shared: tuple[Memory, ...]
    blocks: Extent
    threads: int
    block: Expr
    thread: Expr
    body: Block

    @cached_property
    def symbols(self) -> tuple[Expr, ...]:
        """The symbols that a launch gives values for. With none, this is a static instance."""
        used: set[Extent] = {self.blocks}
        defined: set[object] = {self.block, self.thread}
        for statement in walk(self.body):
            if isinstance(statement, For):
                used.add(statement.count)
                defined.add(statement.counter)
            elif isinstance(statement, Op):
                offsets = (x.offset if isinstance(x, Address) else x for x in statement.operands)
                used.update(x for x in offsets if isinstance(x, Expr))
                defined.update(statement.results)
        return tuple(symbol for symbol in extents.symbols(*used) if symbol not in defined)

    @cached_property
    def cluster(self) -> int:
        """How many blocks in a row must run at once, because its ops reach from one to another."""
        return max((op.attributes.get("cluster", 1) for op in ops(self.body)), default=1)

    def __str__(self) -> str:
        names: dict[object, str] = {}
        buffers = ", ".join(_typed(memory, names) for memory in self.buffers)
        head = f"kernel {self.name}({buffers}) on {self.blocks} blocks of {self.threads}:"
        shared = (f"  shared {_typed(memory, names)}" for memory in self.shared)
        return "\n".join([head, *shared, *_lines(self.body, names, "  ")])


def dtype_of(operand: Operand) -> DType:
    if isinstance(operand, Address):
        return operand.memory.dtype
    return dtypes.int64 if isinstance(operand, Expr) else operand.dtype


def lanes_of(operand: Operand) -> int:
    return operand.lanes if isinstance(operand, Register) else 1


def index_operand(e: Extent) -> Operand:
    return e if isinstance(e, Expr) else Constant(dtypes.int64, e)


def extent_of(x: Operand) -> Any:
    """The extent that an operand is, or None."""
    if isinstance(x, Constant):
        return x.value if x.dtype == dtypes.int64 else None
    return x if isinstance(x, Expr) else None


@lru_cache(2**10)
def cannot_wrap(e: Extent) -> bool:
    """Whether it and all its parts are sure to fit an int64."""
    low, high = extents.bounds(e)
    parts = (side for atom in extents.atoms(e) for side in (atom.a, atom.b))
    return low >= -(2**63) and high < 2**63 and all(map(cannot_wrap, parts))


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case If():
            return statement.then, statement.otherwise
        case For():
            return (statement.body,)
        case While():
            return statement.test, statement.body
    return ()


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included."""
    for statement in block:
        yield statement
        if not isinstance(statement, Op):
            for inner in blocks_of(statement):
                yield from walk(inner)


def ops(block: Sequence[Statement]) -> Iterator[Op]:
    return (statement for statement in walk(block) if isinstance(statement, Op))


def declared(block: Sequence[Statement]) -> list[Memory]:
    """The private memories that begin to exist in it."""
    return [op.address.memory for op in ops(block) if op.name == "declare"]


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with each of its own blocks changed."""
    match statement:
        case If(condition, then, otherwise):
            return If(condition, change(then), change(otherwise))
        case For(counter, count, body, lanes):
            return For(counter, count, change(body), lanes)
        case While(test, condition, body):
            return While(change(test), condition, change(body))
    return statement


def with_ops(block: Block, replace: Callable[[Op], Sequence[Statement]]) -> Block:
    """The block with statements in the place of each op, nested ones included."""
    statements: list[Statement] = []
    for statement in block:
        if isinstance(statement, Op):
            statements += replace(statement)
        else:
            statements.append(with_blocks(statement, lambda inner: with_ops(inner, replace)))
    return tuple(statements)


def has_lanes(statement: Statement) -> bool:
    if isinstance(statement, Op):
        widths = map(lanes_of, (*statement.operands, *statement.results))
        return max(widths, default=1) > 1 or statement.attributes.get("lanes", 1) > 1
    return isinstance(statement, For) and statement.lanes > 0


def is_collective(statement: Statement) -> bool:
    """Whether it is an op that several threads must come to together."""
    names = ("barrier", "shuffle", "ballot", "peers", "subgroup_barrier", "load_fragments", "warp_product")
    return isinstance(statement, Op) and statement.name in names


def _shown(x: Operand | Memory, names: dict[object, str]) -> str:
    match x:
        case Constant():
            return str(x.value)
        case Address():
            return f"{_shown(x.memory, names)}[{x.offset}]"
        case Memory():
            return names.setdefault(x, f"{x.name or x.space[0]}{len(names)}")
        case Register():
            return names.setdefault(x, f"%{len(names)}")
    return str(x)


def _typed(x: Memory | Register | Expr, names: dict[object, str]) -> str:
    if isinstance(x, Memory):
        return f"{_shown(x, names)}: {x.dtype}[{x.size}]"
    return f"{_shown(x, names)}: {dtype_of(x)}" + (f"x{lanes_of(x)}" if lanes_of(x) > 1 else "")


def _lines(block: Block, names: dict[object, str], indent: str) -> Iterator[str]:
    deeper = indent + "  "
    for statement in block:
        match statement:
            case Op("declare", _, (Address(memory),)):
                yield f"{indent}private {_typed(memory, names)}"
            case Op(name, results, operands, attributes):
                arguments = [_shown(x, names) for x in operands] + [f"{k}={v}" for k, v in attributes.items()]
                targets = ", ".join(_typed(x, names) for x in results)
                yield f"{indent}{targets}{' = ' if results else ''}{name}({', '.join(arguments)})"
            case If(condition, then, otherwise):
                yield f"{indent}if {_shown(condition, names)}:"
                yield from _lines(then, names, deeper)
                if otherwise:
                    yield f"{indent}else:"
                    yield from _lines(otherwise, names, deeper)
            case For(counter, count, body, lanes):
                yield f"{indent}for {counter} < {count}{f' as {lanes} lanes' if lanes else ''}:"
                yield from _lines(body, names, deeper)
            case While(test, condition, body):
                yield f"{indent}loop:"
                yield from _lines(test, names, deeper)
                yield f"{deeper}stop unless {_shown(condition, names)}"
                yield from _lines(body, names, deeper)
