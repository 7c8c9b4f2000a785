"""The body of a vectorized Kernel as LLVM text.

A backend's subclass writes the function around it, says where buffers and symbols come from, and adds a
method `op_<name>` for each op that only its hardware has.
"""

import math

from accy.backends.llvm.arithmetic import Arithmetic, element_type, kind_of, literal, stored_type
from accy.backends.llvm.code import I32, VOID, Code, Type, Value, constant, integers
from accy.backends.llvm.indices import Indices
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Expr
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, Constant, For, If, Memory, Op, Operand, Register, While

# The instruction for each `kind_of` dtype, where there is one.
_ATOMICS = {"add": ("fadd", "add", "add"), "maximum": ("", "max", "umax"), "minimum": ("", "min", "umin")}

# The odds against a rare arm, as for `__builtin_expect`.
_USUAL = 2000


def _is_rare(arm: Block) -> bool:
    return any(isinstance(x, Op) and "rare" in x.attributes for x in arm)


class Emitter:
    arithmetic_class = Arithmetic
    buffer_alignment = 1
    """The bytes that every global buffer is aligned to."""
    atomic_ordering = "monotonic"

    def __init__(self, target: Target) -> None:
        self.target = target
        self.code = Code()
        self.indices = Indices(self.code, narrow_scalars=target.gpu)
        self.arithmetic = self.arithmetic_class(self.code, target.features)
        self.registers: dict[Register, Value] = {}
        self.memories: dict[Memory, Value] = {}
        """Where each memory starts. The subclass gives the global and shared ones."""

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Op():
                    self.op(statement)
                case If():
                    self.branch(statement)
                case For():
                    self.count(statement)
                case While():
                    self.repeat(statement)

    def branch(self, branch: If) -> None:
        """An arm with a `rare` op of its own is laid out of the way."""
        yes, no = (1 if _is_rare(arm) else _USUAL for arm in (branch.then, branch.otherwise))
        self.code.branch(
            self.value(branch.condition),
            lambda: self.block(branch.then),
            lambda: self.block(branch.otherwise),
            odds=(yes, no) if yes != no else None,
        )

    def count(self, loop: For) -> None:
        def body(counter: Value) -> None:
            self.indices.bind(loop.counter, counter)
            self.block(loop.body)

        stop = self.indices.value(loop.count)
        self.code.count(constant(stop.type, 0), stop, body, surely=extents.bounds(loop.count)[0] > 0)

    def repeat(self, loop: While) -> None:
        def test() -> Value:
            self.block(loop.test)
            return self.value(loop.condition)

        self.code.repeat(test, lambda: self.block(loop.body))

    def op(self, op: Op) -> None:
        """Calls `op_<name>`, which gives the op's result, or a list of several, or None."""
        method = getattr(self, f"op_{op.name}", self.lanewise)
        found = method(op)
        for result, value in zip(op.results, found if isinstance(found, list) else [found], strict=False):
            if isinstance(result, Expr):
                self.indices.bind(result, value)
            else:
                self.registers[result] = value

    def value(self, x: Operand, lanes: int | None = None) -> Value:
        """An operand, repeated across `lanes` if it is a scalar."""
        match x:
            case Register():
                value = self.registers[x]
            case Constant():
                return literal(x.value, x.dtype, lanes or 1)
            case Address():
                return self.pointer(x)
            case _:
                value = self.code.resize(self.indices.value(x), "i64")
        return self.code.splat(value, lanes) if lanes else value

    # Arithmetic

    def lanewise(self, op: Op) -> Value:
        lanes = ir.lanes_of(op.results[0])
        operands = (self.value(x, lanes) for x in op.operands)
        return self.arithmetic.apply(op.name, ir.dtype_of(op.operands[-1]), *operands)

    def op_convert(self, op: Op) -> Value:
        (result,), (x,) = op.results, op.operands
        value = self.value(x, ir.lanes_of(result))
        return self.arithmetic.convert(value, ir.dtype_of(x), ir.dtype_of(result))

    def op_bitcast(self, op: Op) -> Value:
        (result,), (x,) = op.results, op.operands
        value = self.value(x, ir.lanes_of(result))
        return self.code.cast("bitcast", value, element_type(ir.dtype_of(result)))

    def op_bind(self, op: Op) -> Value:
        (x,) = op.operands
        if isinstance(x, Expr):
            return self.indices.value(x)
        value = self.value(x)
        return value if ir.dtype_of(x) in dtypes.SIGNED else self.code.resize(value, "i64", signed=False)

    def op_lane_ids(self, op: Op) -> Value:
        return integers("i32", range(op.attributes["lanes"]))

    def op_pack(self, op: Op) -> Value:
        scalars = [self.value(x) for x in op.operands]
        return self.code.pack(scalars, len(scalars)) if len(scalars) > 1 else scalars[0]

    def op_permute(self, op: Op) -> Value:
        a, b = (self.value(x) for x in op.operands)
        pattern = op.attributes["pattern"]
        if a.type.lanes > 1:
            return self.code.shuffle(a, b, pattern)
        return self.code.splat((a, b)[pattern[0]], len(pattern))

    def op_reduce_lanes(self, op: Op) -> Value:
        x, dtype = self.value(op.operands[0]), ir.dtype_of(op.operands[0])
        greatest = "smax" if dtype in dtypes.SIGNED else "umax"
        combine = "or" if dtype == dtypes.bool_ else greatest
        return self.code.call(f"llvm.vector.reduce.{combine}.{x.type.mangled}", Type(x.type.element), x)

    def op_lane_bits(self, op: Op) -> Value:
        return self.code.resize(self.code.lane_bits(self.value(op.operands[0])), "i64", signed=False)

    def op_compress(self, op: Op) -> Value:
        """Narrow lanes are widened, since more processors can compress words."""
        code, (x, mask) = self.code, map(self.value, op.operands)
        bits = f"i{8 * max(4, ir.dtype_of(op.results[0]).itemsize)}"
        own = f"i{8 * ir.dtype_of(op.results[0]).itemsize}" if x.type.element != "i1" else "i1"
        words = code.resize(code.cast("bitcast", x, own), bits)
        return code.cast("bitcast", code.resize(self.compressed(words, mask), own), x.type.element)

    def compressed(self, words: Value, mask: Value) -> Value:
        return self.code.intrinsic("experimental.vector.compress", words, mask, words)

    # Memory

    def pointer(self, address: Address) -> Value:
        """The constant part of the offset is added last, so that it can become an immediate."""
        memory, offset = address
        fixed, element = extents.terms(offset).get((), 0), stored_type(memory.dtype)
        pointer = self.memories[memory]
        if isinstance(offset, Expr):
            pointer = self.code.offset(pointer, element, self.indices.value(offset - fixed))
        if pointer.type.lanes > 1 and fixed:
            return self.code.offset(pointer, element, constant(pointer.type.of("i64"), fixed))
        return self.code.offset(pointer, element, fixed)

    def alignment(self, address: Address) -> int:
        memory, offset = address
        start = self.buffer_alignment if memory.space == "global" else self.target.vector_bytes
        return max(memory.dtype.itemsize, math.gcd(start, extents.multiple(offset) * memory.dtype.itemsize))

    def stored(self, x: Operand, lanes: int) -> Value:
        return self.code.cast("zext", self.value(x, lanes), stored_type(ir.dtype_of(x)))

    def loaded(self, x: Value, dtype: DType) -> Value:
        return self.code.binary("icmp ne", x, 0) if dtype == dtypes.bool_ else x

    def op_declare(self, op: Op) -> None:
        memory = op.address.memory
        array = f"[{memory.size} x {stored_type(memory.dtype)}]"
        self.memories[memory] = self.code.variable(array, self.target.vector_bytes)

    def _in_registers(self, address: Address, lanes: int) -> bool:
        """Whether a masked access may touch every lane. Masked intrinsics would force it into memory."""
        memory, offset = address
        if memory.space != "private":
            return False
        return extents.at_most(0, offset) and extents.at_most(offset + lanes, memory.size)

    def op_load(self, op: Op) -> Value:
        address, mask = op.address, op.operands[1:]
        code, memory, pointer = self.code, address.memory, self.pointer(address)
        type_ = Type(stored_type(memory.dtype), ir.lanes_of(op.results[0]))
        text = f"load {type_}, {pointer}, align {self.alignment(address)}"
        if mask and not self._in_registers(address, type_.lanes):
            value = self.masked("load", type_, pointer, self.alignment(address), self.value(mask[0]))
        elif memory.writable:
            value = code.effect(type_, text)
        else:
            value = code.pure(type_, f"{text}, !invariant.load !{{}}", pointer, reads=True)
        return self.loaded(value, memory.dtype)

    def op_store(self, op: Op) -> None:
        address, (x, *mask) = op.address, op.operands[1:]
        code, pointer, alignment = self.code, self.pointer(address), self.alignment(address)
        value = self.stored(x, op.attributes["lanes"])
        if mask and not self._in_registers(address, value.type.lanes):
            self.masked("store", value.type, pointer, alignment, self.value(mask[0]), value)
            return
        if mask:
            old = code.effect(value.type, f"load {value.type}, {pointer}, align {alignment}")
            value = code.select(self.value(mask[0]), value, old)
        self.put(address, value)

    def put(self, address: Address, value: Value) -> None:
        self.code.line(f"store {value}, {self.pointer(address)}, align {self.alignment(address)}")

    def op_gather(self, op: Op) -> Value:
        (address, *mask), lanes, dtype = op.operands, ir.lanes_of(op.results[0]), ir.dtype_of(op.results[0])
        active = self.value(mask[0] if mask else ir.TRUE, lanes)
        type_ = Type(stored_type(dtype), lanes)
        return self.loaded(self.masked("gather", type_, self.value(address), dtype.itemsize, active), dtype)

    def op_scatter(self, op: Op) -> None:
        (address, x, *mask), lanes = op.operands, op.attributes["lanes"]
        active = self.value(mask[0] if mask else ir.TRUE, lanes)
        value, pointers = self.stored(x, lanes), self.code.splat(self.value(address), lanes)
        self.masked("scatter", value.type, pointers, ir.dtype_of(x).itemsize, active, value)

    def masked(
        self, kind: str, type_: Type, pointer: Value, alignment: int, mask: Value, value: Value | None = None
    ) -> Value:
        name = f"llvm.masked.{kind}.{type_.mangled}.{pointer.type.mangled}"
        arguments = (pointer, constant(I32, alignment), mask)
        if value is None:
            return self.code.call(name, type_, *arguments, Value(type_, "zeroinitializer"), pure=False)
        return self.code.call(name, VOID, value, *arguments, pure=False)

    def op_atomic(self, op: Op) -> Value:
        address, x = op.operands
        dtype, combine = ir.dtype_of(x), op.attributes["combine"]
        pointer, value = self.value(address), self.stored(x, 1)
        instruction = _ATOMICS[combine][kind_of(dtype)] if combine in _ATOMICS else ""
        if not instruction or dtype in dtypes.HALVES:
            return self._by_swapping(combine, dtype, pointer, value)
        old = self.code.effect(
            value.type, f"atomicrmw {instruction} {pointer}, {value} {self.atomic_ordering}"
        )
        return self.loaded(old, dtype)

    def _by_swapping(self, combine: str, dtype: DType, pointer: Value, value: Value) -> Value:
        """An atomic with no instruction: computes from the last value seen, until a swap finds it there."""
        code, ordering = self.code, self.atomic_ordering
        bits, working = Type(f"i{8 * dtype.itemsize}"), dtypes.widened(dtype)
        seen = code.variable(bits)
        first = code.effect(bits, f"load atomic {bits}, {pointer} {ordering}, align {dtype.itemsize}")
        code.store(first, seen)

        def as_number(x: Value) -> Value:
            return self.arithmetic.convert(code.cast("bitcast", x, value.type.element), dtype, working)

        def swap(old: Value, new: Value) -> None:
            text = f"cmpxchg {pointer}, {old}, {new} {ordering} monotonic"
            code.store(
                code.effect(bits, f"extractvalue {code.effect(Type(f'{{{bits}, i1}}'), text)}, 0"), seen
            )

        def swap_fails() -> Value:
            """Most updates to a maximum leave it as it is, and need no swap."""
            old = code.load(bits, seen)
            combined = self.arithmetic.apply(combine, working, as_number(old), as_number(value))
            new = code.cast("bitcast", self.arithmetic.convert(combined, working, dtype), bits.element)
            code.branch(code.binary("icmp ne", new, old), lambda: swap(old, new))
            return code.binary("icmp ne", code.load(bits, seen), old)

        code.repeat(swap_fails, lambda: None)
        return code.cast("bitcast", code.load(bits, seen), value.type.element)

    def op_peek(self, op: Op) -> Value:
        dtype, pointer = ir.dtype_of(op.operands[0]), self.value(op.operands[0])
        type_ = Type(stored_type(dtype))
        text = f"load atomic {type_}, {pointer} {self.atomic_ordering}, align {dtype.itemsize}"
        return self.loaded(self.code.effect(type_, text), dtype)

    def op_prefetch(self, op: Op) -> None:
        pointer = self.value(op.operands[0])
        read, keep, data = (constant(I32, n) for n in (0, 3, 1))
        self.code.call(f"llvm.prefetch.{pointer.type.mangled}", VOID, pointer, read, keep, data, pure=False)
