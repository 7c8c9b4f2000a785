"""A Kernel as a native function that runs a range of its blocks.

    void kernel(int64 *arguments, int64 first, int64 stop, char *scratch)

`arguments` holds the buffers' addresses, then the symbols' values; before them is the address of the word
that interrupts loops. `scratch` is the calling thread's own, and stands in for shared memory.
"""

import contextlib
import functools
import math
from collections.abc import Callable

from accy import kernel as k
from accy.backends.cpu import amx, permutes
from accy.backends.cpu.word_masks import WordMaskEmitter
from accy.backends.cpu.x86 import X86Arithmetic
from accy.backends.llvm.arithmetic import stored_type
from accy.backends.llvm.code import I64, POINTER, VOID, Type, Value, constant
from accy.backends.plan import ALIGNMENT
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE
from accy.kernel.emulation import emulate
from accy.kernel.hardware import UNCACHEABLE_BYTES, Target
from accy.kernel.interior import split_interior
from accy.kernel.ir import Address, Block, Kernel, Memory, Op, dtype_of, lanes_of, ops
from accy.kernel.schedules import power_of_two
from accy.kernel.serialize import serialize
from accy.kernel.values import apply
from accy.kernel.vectorize import vectorize

# A symbolic size may well turn out so many times its estimate.
_UNDERESTIMATE = 8


def _read(body: Block) -> set[Memory]:
    others = (op for op in ops(body) if op.name not in ("store", "prefetch"))
    return {x.memory for op in others for x in op.operands if isinstance(x, Address)}


def _may_be_uncacheable(memory: Memory) -> bool:
    likely = min(extents.bounds(memory.size)[1], _UNDERESTIMATE * extents.estimate(memory.size))
    return likely * memory.dtype.itemsize >= UNCACHEABLE_BYTES


@functools.cache
def _maths(function: str, dtype: DType, lanes: int, target: Target, triple: str) -> list[str]:
    """The name of a maths function's code, its definition, and what that declares."""
    with k.Builder(function, target) as builder:
        result = k.parameter(dtype, (lanes,), writable=True)
        operands = [k.parameter(dtype, (lanes,)) for _ in range(ELEMENTWISE[function].arity)]
        for lane in k.lanes(lanes):
            result[lane] = apply(function, *(x[lane] for x in operands))
    name, (text, _) = f"@{function}.{dtype}.{lanes}", CpuEmitter(target, triple).module(builder.kernel())
    definition, _, declarations = text.replace("void @kernel(", f"internal void {name}(").partition("\n}\n")
    return [name, definition + "\n}", *declarations.splitlines()]


class CpuEmitter(WordMaskEmitter):
    def __init__(self, target: Target, triple: str) -> None:
        super().__init__(target)
        self.triple = triple
        self.streamed: set[Memory] = set()
        self.frames: dict[str, tuple[Value, list[Value]]] = {}
        """For each function that is called: its arguments, and where its result and operands are."""
        if triple.startswith("x86_64"):
            self.arithmetic = X86Arithmetic(self.code, target.features)

    def pointer(self, address: Address) -> Value:
        """A gather's instruction takes one base, and a vector of offsets that its neighbours can share."""
        memory, offset = address
        if self.indices.type(offset).lanes == 1:
            return super().pointer(address)
        varying = self.indices.varying(offset)
        base = super().pointer(Address(memory, offset - varying))
        return self.code.offset(base, stored_type(memory.dtype), self.indices.value(varying))

    def put(self, address: Address, value: Value) -> None:
        """Whole vectors of a result that no cache could hold go straight to memory."""
        (memory, offset), lanes, width = address, value.type.lanes, self.target.vector_bytes
        is_whole = math.gcd(lanes, extents.multiple(offset)) * memory.dtype.itemsize % width == 0
        cached = functools.partial(super().put, address, value)

        def streamed() -> None:
            self.code.line(f"store {value}, {self.pointer(address)}, align {width}, !nontemporal !{{i32 1}}")

        return self.by_size(memory, streamed, cached) if is_whole else cached()

    def by_size(self, memory: Memory, streamed: Callable[[], None], cached: Callable[[], None]) -> None:
        """A symbolic size is tested as the kernel runs."""
        least = UNCACHEABLE_BYTES // memory.dtype.itemsize
        if memory not in self.streamed or not self.indices.knows(memory.size):
            return cached()
        if extents.at_most(least, memory.size):
            return streamed()

        def apart() -> None:
            """Without the empty instruction, LLVM merges the two stores."""
            streamed()
            self.code.line('call void asm sideeffect "", ""()')

        is_large = self.code.binary("icmp sge", self.indices.value(memory.size, I64), least)
        return self.code.branch(is_large, apart, cached)

    def op_gather(self, op: Op) -> Value:
        """A load for each lane, where that is faster. A lane that is off reads the first element.

        LLVM's own loads would go by a vector of pointers, with a branch for each lane that may be off.
        """
        code, (memory, offset), masks = self.code, op.address, [*map(self.value, op.operands[1:])]
        lanes, is_safe = self.indices.type(offset).lanes, not masks or extents.at_most(1, memory.size)
        if "slow_gather" not in self.target.features or lanes == 1 or not is_safe:
            return super().op_gather(op)
        varying, element = offset if masks else self.indices.varying(offset), stored_type(memory.dtype)
        base, places = self.pointer(Address(memory, offset - varying)), self.indices.value(varying)
        for mask in masks:
            places = code.select(mask, places, constant(places.type, 0))
        signed = not masks and extents.bounds(varying)[0] < 0
        each = (code.resize(code.shuffle(places, places, [lane]), "i64", signed) for lane in range(lanes))
        found = code.pack([code.load(Type(element), code.offset(base, element, x)) for x in each], lanes)
        for mask in masks:
            found = code.select(mask, found, Value(found.type, "zeroinitializer"))
        return self.loaded(found, memory.dtype)

    def op_lookup(self, op: Op) -> Value:
        return permutes.lookup(self.code, *map(self.value, op.operands))

    def compressed(self, words: Value, mask: Value) -> Value:
        is_one_register = words.type in (Type("i32", 8), Type("i64", 4))
        if is_one_register and not self.has_registers:
            return permutes.compress(self.code, words, mask)
        return super().compressed(words, mask)

    def op_call(self, op: Op) -> Value:
        """The function is a kernel of its own, on one vector of each operand."""
        code, dtype, lanes = self.code, dtype_of(op.results[0]), lanes_of(op.results[0])
        name, *lines = _maths(op.attributes["function"], dtype, lanes, self.target, self.triple)
        code.declarations |= dict.fromkeys(lines)
        values = [self.value(x, lanes) for x in op.operands]
        if name not in self.frames:
            places = [
                code.variable(x.type, power_of_two(lanes) * dtype.itemsize) for x in (values[0], *values)
            ]
            self.frames[name] = code.variable(f"[{len(places)} x i64]"), places
        words, (result, *operands) = self.frames[name]
        for at, place in enumerate([result, *operands]):
            code.store(place, code.offset(words, "i64", at))
        for value, place in zip(values, operands, strict=True):
            code.store(value, place)
        code.effect(VOID, f"call void {name}({words}, i64 0, i64 1, ptr null)")
        return code.load(values[0].type, result)

    def op_interrupted(self, op: Op) -> Value:
        code = self.code
        word = code.load(POINTER, code.offset(Value(POINTER, "%arguments"), "i64", -1))
        return code.binary("icmp ne", code.effect(I64, f"load volatile i64, {word}"), 0)

    def op_prefetch(self, op: Op) -> None:
        self.by_size(op.address.memory, lambda: None, functools.partial(super().op_prefetch, op))

    def op_move_sums(self, op: Op) -> None:
        amx.move_sums(self.code, corner=self.value(op.operands[0]), **op.attributes)

    def op_core_product(self, op: Op) -> None:
        left, right = map(self.value, op.operands)
        amx.add_product(self.code, left, right, **op.attributes)

    def op_atomic(self, op: Op) -> Value:
        """One thread runs a whole block, so nothing contends for its shared memory."""
        address, x, dtype = op.address, op.operands[1], dtype_of(op.address)
        if address.memory.space != "shared" or dtype in dtypes.HALVES | {dtypes.bool_}:
            return super().op_atomic(op)
        pointer, value = self.pointer(address), self.value(x)
        old = self.code.load(value.type, pointer)
        self.code.store(self.arithmetic.apply(op.attributes["combine"], dtype, old, value), pointer)
        return old

    def module(self, kernel: Kernel) -> tuple[str, int]:
        """The LLVM text, and the bytes of scratch that it needs."""
        symbols, kernel = kernel.symbols, serialize(emulate(kernel, self.target), self.target.lanes(4))
        code, arguments, scratch_bytes = self.code, Value(POINTER, "%arguments"), 0
        for position, memory in enumerate(kernel.buffers):
            self.memories[memory] = code.load(POINTER, code.offset(arguments, "i64", position))
        for position, symbol in enumerate(symbols, len(kernel.buffers)):
            self.indices.bind(symbol, code.load(I64, code.offset(arguments, "i64", position)))
        for memory in kernel.shared:
            self.memories[memory] = code.offset(Value(POINTER, "%scratch"), "i8", scratch_bytes)
            units = extents.ceil_div(memory.size * memory.dtype.itemsize, ALIGNMENT)
            scratch_bytes += extents.bounds(units)[1] * ALIGNMENT
        body = vectorize(split_interior(kernel), on_cpu=True).body
        self.read = _read(body)
        self.find_mask_variables(body)
        self.streamed = {x for x in kernel.buffers if x.writable and _may_be_uncacheable(x)} - self.read

        def run(block: Value) -> None:
            self.indices.bind(kernel.block, block)
            self.indices.bind(kernel.thread, Value(I64, "0"))
            self.block(body)

        multiplies = any(op.name == "move_sums" for op in ops(body))
        with amx.configured(code) if multiplies else contextlib.nullcontext():
            code.count(Value(I64, "%first"), Value(I64, "%stop"), run, surely=True)
        code.line("fence seq_cst\nret void" if self.streamed else "ret void")
        bits = 8 * self.target.vector_bytes
        header = "define void @kernel(ptr %arguments, i64 %first, i64 %stop, ptr %scratch) nounwind"
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        return code.function(f"{header} {widths}"), scratch_bytes
