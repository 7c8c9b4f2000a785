"""A Kernel as PTX: the shared LLVM emitter, with a GPU's threads, address spaces and calling convention."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from accy.backends.cuda.architecture import Architecture
from accy.backends.cuda.assembly import GLOBAL, SHARED, assembly, lanes, registers
from accy.backends.cuda.clusters import ClusterOps
from accy.backends.cuda.matrix import MatrixOps
from accy.backends.cuda.vectors import VectorAccesses
from accy.backends.llvm.arithmetic import Arithmetic, stored_type
from accy.backends.llvm.code import I32, I64, VOID, Code, Type, Value, constant
from accy.backends.llvm.machine import Machine
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError
from accy.kernel import ir
from accy.kernel.ir import Address, Kernel, Memory, Op
from accy.kernel.matrix import WARP
from accy.kernel.sharing import operations
from accy.kernel.vectorize import vectorize

# Swizzled tiles repeat every this many bytes, and must start where their pattern does.
_SHARED_ALIGNMENT = 1024

# A multiprocessor's registers. A kernel with this much shared memory works on tiles, and is promised at least
# so many registers a thread: the assembler would rather run more blocks at once, with slower code.
_REGISTERS, _TILED_BYTES, _TILED_REGISTERS = 64 * 1024, 16 * 1024, 128

# A parameter's word, or what it points to if it is odd. With no branch, all the loads are in flight at once.
_RESOLVE = """{ .reg .pred odd; .reg .b64 bit;
    and.b64 bit, $1, 1; setp.ne.b64 odd, bit, 0; mov.b64 $0, $1; @odd ld.global.b64 $0, [$1+-1]; }"""

# The parameter after the symbols: whether the next kernels should start while this one runs.
_HANDS_OVER = Value(I64, "%hands_over")

# A block with so few operations, counted for each warp, costs less to double up than a launch takes.
# Tiled ones wait for an idle multiprocessor and then fill it, which only a few of them can afford.
_BRIEF, _FEW_BLOCKS = 5000, 16

# The votes of the threads that agree with this one on the bit `mask`.
_ALIKE = """{{ .reg .pred set; .reg .b32 bit; and.b32 bit, $1, {mask}; setp.ne.b32 set, bit, 0;
    vote.sync.ballot.b32 $0, set, -1; @!set not.b32 $0, $0; }}"""

_REDUCE = {"add": "add", "maximum": "max", "minimum": "min"}


@dataclass(frozen=True)
class Module:
    """One kernel in LLVM's text. Equal kernels give equal modules."""

    architecture: Architecture
    name: str
    text: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    """Global memory that each block needs. If there is any, its address is one more parameter."""
    can_queue: bool
    """Whether it gains from starting while another kernel runs. Its blocks then pile up on whichever
    multiprocessors are free first, so they must be brief, or too large to share one."""

    def ptx(self) -> bytes:
        processor, version = self.architecture.processor, self.architecture.ptx
        return Machine("nvptx64-nvidia-cuda", processor, f"+ptx{version}", assembly=True).compile(self.text)


def emit(kernel: Kernel, architecture: Architecture) -> Module:
    return _PtxEmitter(architecture).module(vectorize(kernel))


def _waits_in_time(kernel: Kernel) -> bool:
    """Whether it awaits earlier kernels itself, before it needs the contents of a buffer."""
    for op in ir.ops(kernel.body):
        if op.name == "await_kernels":
            return True
        addresses = (x for x in op.operands if isinstance(x, Address))
        if op.name not in ("map_tiles", "prefetch") and any(x.memory.space == "global" for x in addresses):
            break
    return False


def _packed(code: Code, scalars: list[Value]) -> Value:
    return code.pack(scalars, len(scalars)) if len(scalars) > 1 else scalars[0]


class _PtxArithmetic(Arithmetic):
    def approximate(self, function: str, x: Value) -> Value:
        instruction = f"{function}.approx.ftz.f32 $0, $1;"
        text = f'call float asm "{instruction}", "=f,f"({{}}) memory(none) nounwind willreturn'
        each = [self.code.pure(lane.type, text.format(lane), lane) for lane in lanes(self.code, x)]
        return _packed(self.code, each)

    def exp2(self, dtype: DType, x: Value) -> Value:
        return self.approximate("ex2", x)

    def rough_log2(self, dtype: DType, x: Value) -> Value:
        return self.approximate("lg2", x)

    def reciprocal(self, dtype: DType, x: Value) -> Value:
        return self.approximate("rcp", x)

    def convert(self, x: Value, source: DType, dtype: DType) -> Value:
        """If a narrow store gets the register of a float, ptxas converts the number. A move hides it."""
        if {source, dtype} <= dtypes.INTEGERS and dtype.itemsize < 4 <= source.itemsize:
            text = 'call i32 asm "mov.b32 $0, $1;", "=r,r"({}) memory(none) nounwind willreturn'
            words = lanes(self.code, self.code.resize(x, "i32"))
            each = [self.code.pure(I32, text.format(word), word) for word in words]
            x, source = _packed(self.code, each), dtypes.int32
        return super().convert(x, source, dtype)

    def widen_half(self, x: Value, source: DType) -> Value:
        """Two share a register, and each is one instruction away."""
        code, count = self.code, x.type.lanes
        if source != dtypes.bfloat16 or count % 2:
            return super().widen_half(x, source)
        words = code.reinterpret(x, Type("i32", count // 2))
        halves = [(code.binary("shl", w, 16), code.binary("and", w, -(1 << 16))) for w in lanes(code, words)]
        return code.cast("bitcast", code.pack([half for pair in halves for half in pair], count), "float")

    def narrow_to_half(self, x: Value, dtype: DType) -> Value:
        if dtype == dtypes.bfloat16:
            return self.code.cast("bitcast", self.code.cast("fptrunc", x, "bfloat"), "i16")
        return super().narrow_to_half(x, dtype)


class _PtxEmitter(MatrixOps, ClusterOps, VectorAccesses):
    arithmetic_class = _PtxArithmetic
    buffer_alignment = 16
    atomic_ordering = 'syncscope("device") monotonic'

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.target)
        self.architecture, self.resident = architecture, 0

    def module(self, kernel: Kernel) -> Module:
        code = self.code
        self.read = {x for op in ir.ops(kernel.body) for x in op.operands if isinstance(x, ir.Register)}
        words = [Value(I64, f"%word{i}") for i in range(len(kernel.buffers) + len(kernel.symbols))]
        self.block_number, self.thread_number = self.special("ctaid.x"), self.special("tid.x")
        self.indices.bind(kernel.block, self.block_number)
        self.indices.bind(kernel.thread, self.thread_number)
        self.addresses = {m: self.resolved(word) for m, word in zip(kernel.buffers, words, strict=False)}
        if self.architecture.starts_early and not _waits_in_time(kernel):
            self.op_await_kernels()
        self.place_buffers()
        for symbol, word in zip(kernel.symbols, words[len(kernel.buffers) :], strict=True):
            self.indices.bind(symbol, code.binary("ashr", self.resolved(word), 1))
        shared_bytes = self.place(kernel)
        self.open_mailboxes()
        self.block(kernel.body)
        code.line("ret void")

        name = "accy_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in kernel.name)
        parameters = ", ".join(map(str, [*words, _HANDS_OVER] + [self.scratch] * bool(self.scratch_bytes)))
        header = f'define ptx_kernel void @{name}({parameters}) convergent "nvvm.reqntid"="{kernel.threads}"'
        if self.resident:
            header += f' "nvvm.minctasm"="{self.resident}"'
        elif shared_bytes >= _TILED_BYTES:
            private = (m for m in self.memories if m.space == "private")
            largest = sorted(extents.estimate(m.size) * m.dtype.itemsize for m in private)[-2:]
            registers = min(max(_TILED_REGISTERS, sum(largest) // 2), 256)  # Twice what those arrays take.
            blocks = min(self.target.shared_bytes // shared_bytes, _REGISTERS // (registers * kernel.threads))
            if self.maps:  # Such a kernel stays, one block to a multiprocessor.
                blocks = 1
            header += f' "nvvm.minctasm"="{max(1, blocks)}"'
        if kernel.cluster > 1:
            header += f' "nvvm.cluster_dim"="{kernel.cluster}"'
        spreads = shared_bytes < _TILED_BYTES or extents.at_most(kernel.blocks, _FEW_BLOCKS)
        brief = spreads and operations(kernel.body) * kernel.threads <= _BRIEF * WARP
        can_queue = brief or kernel.blocks == 1 or 2 * shared_bytes > self.target.shared_bytes
        sizes = kernel.threads, shared_bytes, self.scratch_bytes
        return Module(self.architecture, name, code.function(header), *sizes, can_queue)

    def special(self, register: str) -> Value:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32)

    def resolved(self, word: Value) -> Value:
        return assembly(self.code, I64, _RESOLVE, word)

    def place_buffers(self) -> None:
        self.memories |= {m: self.code.cast("inttoptr", x, GLOBAL.element) for m, x in self.addresses.items()}

    def op_await_kernels(self, op: Op | None = None) -> None:
        """The next kernels start when this one's blocks end; or at once, and wait here in their turn."""
        text = """{ .reg .pred now; setp.ne.b64 now, $0, 0;
            griddepcontrol.wait; @now griddepcontrol.launch_dependents; }"""
        assembly(self.code, VOID, text, _HANDS_OVER)
        # Read-only loads can be moved above the wait, unless their addresses seem to come from after it.
        self.addresses = {memory: self.resolved(address) for memory, address in self.addresses.items()}
        self.place_buffers()

    def place(self, kernel: Kernel) -> int:
        """Lays out shared memory, the most aligned first, and gives its size."""

        def size(memory: Memory) -> int:
            assert isinstance(memory.size, int)
            return 16 * math.ceil(memory.size * memory.dtype.itemsize / 16)

        tiles = f"@tiles = external addrspace(3) global [0 x i8], align {_SHARED_ALIGNMENT}"
        self.code.declarations[tiles] = None
        total = 0
        for memory in sorted(
            [*kernel.shared, self.reserve_maps(kernel), *self.reserve_mailboxes(kernel)],
            key=lambda memory: -math.gcd(size(memory), _SHARED_ALIGNMENT),
        ):
            self.memories[memory] = self.code.offset(Value(SHARED, "@tiles"), "i8", total)
            total += size(memory)
        if total > self.target.shared_bytes:
            limit = self.target.shared_bytes
            raise KernelError(f"{kernel.name} needs {total} bytes of shared memory, but the card has {limit}")
        return total

    def op_keep_resident(self, op: Op) -> None:
        self.resident = op.attributes["blocks"]

    def op_barrier(self, op: Op) -> None:
        self.code.call("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, constant(I32, 0), pure=False)

    def op_team_barrier(self, op: Op) -> None:
        """Barrier 0 is the whole block's, which leaves 15 for teams."""
        code, threads = self.code, op.attributes["threads"]
        number = code.binary("add", code.binary("udiv", self.thread_number, threads), 1)
        code.call(
            "llvm.nvvm.barrier.cta.sync.aligned.count", VOID, number, constant(I32, threads), pure=False
        )

    def op_shuffle(self, op: Op) -> Value:
        """The hardware moves 32 bits at a time."""
        code, (x, source) = self.code, map(self.value, op.operands)

        def moved(word: Value) -> Value:
            everyone, last = constant(I32, -1), constant(I32, 31)
            arguments = everyone, code.resize(word, "i32", signed=False), source, last
            return code.call("llvm.nvvm.shfl.sync.idx.i32", I32, *arguments, pure=False)

        width = 1 if x.type.element == "i1" else 8 * ir.dtype_of(op.operands[0]).itemsize
        bits = code.cast("bitcast", x, f"i{width}")
        result = code.resize(moved(bits), bits.type.element, signed=False)
        if width == 64:
            high = code.resize(moved(code.binary("lshr", bits, 32)), "i64")
            result = code.binary("or", result, code.binary("shl", high, 32))
        return code.cast("bitcast", result, x.type.element)

    def op_reduce_lanes(self, op: Op) -> Value:
        """LLVM would pack bools into a word to test them. A chain of ors stays in the predicates."""
        if ir.dtype_of(op.results[0]) != dtypes.bool_:
            return super().op_reduce_lanes(op)
        each = lanes(self.code, self.value(op.operands[0]))
        return functools.reduce(functools.partial(self.code.binary, "or"), each)

    def op_ballot(self, op: Op) -> Value:
        holds = self.value(op.operands[0])
        return self.code.call("llvm.nvvm.vote.ballot.sync", I32, constant(I32, -1), holds, pure=False)

    def op_peers(self, op: Op) -> Value:
        """A vote on each bit is quicker than the card's own `match`.

        LLVM would neither predicate the negation nor join three votes in one instruction.
        """
        x, found, bits = self.value(op.operands[0]), constant(I32, -1), op.attributes["bits"]
        alike = [assembly(self.code, I32, _ALIKE.format(mask=1 << bit), x) for bit in range(bits)]
        for bit in range(0, bits, 2):
            pair = alike[bit], alike[min(bit + 1, bits - 1)]
            found = assembly(self.code, I32, "lop3.b32 $0, $1, $2, $3, 0x80;", found, *pair)
        return found

    def op_atomic(self, op: Op) -> Value:
        """One whose result nothing reads need not send it back, which the driver's linker does not see."""
        address, x, combine = op.address, op.operands[1], op.attributes["combine"]
        dtype, width = ir.dtype_of(x), ir.lanes_of(op.results[0])
        native = combine == "add" or (combine in _REDUCE and dtype in dtypes.INTEGERS)
        if not native or dtype.itemsize < 4 or address.memory.space != "global" or op.results[0] in self.read:
            return super().op_atomic(op)
        kind = "f" if dtype in dtypes.FLOATS else "s" if dtype in dtypes.SIGNED and combine != "add" else "u"
        vector, operand = (f".v{width}", registers(1, width)) if width > 1 else ("", "$1")
        text = f"red.global.{_REDUCE[combine]}{vector}.{kind}{8 * dtype.itemsize} [$0], {operand};"
        assembly(self.code, VOID, text, self.pointer(address), value := self.value(x, width))
        return value

    def op_gather(self, op: Op) -> Value:
        """As ordinary loads, which can use the read-only cache and be moved ahead of stores."""
        address, mask = op.address, op.operands[1:]
        if mask or address.memory.writable:
            return super().op_gather(op)
        code, dtype, width = self.code, address.memory.dtype, ir.lanes_of(op.results[0])
        each, type_ = lanes(code, code.splat(self.pointer(address), width)), Type(stored_type(dtype))
        loads = [code.pure(type_, f"load {type_}, {p}, !invariant.load !{{}}", p, reads=True) for p in each]
        return self.loaded(code.pack(loads, width), dtype)

    def masked(
        self, kind: str, type_: Type, pointer: Value, alignment: int, mask: Value, value: Value | None = None
    ) -> Value:
        """Lane by lane: LLVM's masked loads for this target read the lanes that are off, or abort."""
        code, element, results = self.code, Type(type_.element), []
        pointers = lanes(code, pointer)
        if len(pointers) < type_.lanes:
            pointers = [
                code.offset(pointer, type_.element, lane * (kind in ("load", "store")))
                for lane in range(type_.lanes)
            ]
        for lane, (active, at) in enumerate(
            zip(lanes(code, code.splat(mask, type_.lanes)), pointers, strict=True)
        ):
            if value:
                code.branch(active, functools.partial(code.store, lanes(code, value)[lane], at))
                continue
            result = code.variable(element)
            code.store(Value(element, "zeroinitializer"), result)
            code.branch(active, lambda at=at, result=result: code.store(code.load(element, at), result))  # type: ignore[misc]
            results.append(code.load(element, result))
        return Value(VOID, "") if value else _packed(code, results)

    def op_prefetch(self, op: Op) -> None:
        if op.address.memory.space == "global":
            assembly(self.code, VOID, "prefetch.global.L2 [$0];", self.pointer(op.address))

    def op_set_condition(self, op: Op) -> None:
        handle, value = map(self.value, op.operands)
        truth = self.code.resize(value, "i32", signed=False)
        self.code.call("cudaGraphSetConditional", VOID, handle, truth, pure=False)
