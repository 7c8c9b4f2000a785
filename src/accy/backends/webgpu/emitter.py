"""A Kernel as WGSL. Vectors are written out lane by lane, and come together again only in memory.

Binding 0 is a launch's 64-bit *words*: a zero, the number of blocks, and the kernel's symbols. Its buffers
follow. No name from a kernel or its user appears in the text.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from accy.backends.webgpu.adapter import Adapter
from accy.backends.webgpu.arithmetic import Arithmetic
from accy.backends.webgpu.cells import Cells, Place
from accy.backends.webgpu.code import Code, Indices, index_type
from accy.base import dtypes, extents
from accy.base.errors import KernelError
from accy.base.extents import Expr
from accy.kernel import ir
from accy.kernel.ir import Address, Block, Constant, For, If, Kernel, Memory, Op, Operand, Register, While
from accy.kernel.schedules import power_of_two
from accy.kernel.vectorize import vectorize

_BUILTINS = (
    "@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>, "
    "@builtin(local_invocation_index) thread: u32"
)


def emit(kernel: Kernel, adapter: Adapter) -> str:
    """The kernel's shuffles must have been emulated."""
    shared_bytes = sum(-(-extents.bounds(x.size)[1] * x.dtype.itemsize // 16) * 16 for x in kernel.shared)
    for what, needed, limit in (
        ("threads to a block", kernel.threads, adapter.threads),
        ("bytes of shared memory", shared_bytes, adapter.shared_bytes),
        ("buffers", len(kernel.buffers), adapter.buffers),
    ):
        if needed > limit:
            raise KernelError(
                f"{kernel.name} needs {needed} {what}, but the WebGPU adapter {adapter.name} has {limit}"
            )
    return _Emitter(vectorize(kernel), adapter).module(kernel.symbols)


def word_bytes(symbols: int) -> int:
    """The size of binding 0."""
    return 16 * ((3 + symbols) // 2)


class _Emitter:
    def __init__(self, kernel: Kernel, adapter: Adapter) -> None:
        self.kernel, self.adapter, self.code = kernel, adapter, Code()
        self.indices = Indices(self.code)
        self.arithmetic = Arithmetic(self.code, adapter, zero=self.code.let("u32(words[0][0])"))
        self.registers: dict[Register, Sequence[str]] = {}
        self.memories: dict[Memory, Cells] = {}
        self.accesses: defaultdict[Memory, list[Op]] = defaultdict(list)
        for op in ir.ops(kernel.body):
            if op.operands and isinstance(op.operands[0], Address):
                self.accesses[op.operands[0].memory].append(op)

    def module(self, symbols: Sequence[Expr]) -> str:
        kernel, code = self.kernel, self.code
        head = [
            f"@group(0) @binding(0) var<uniform> words: array<vec2<i64>, {word_bytes(len(symbols)) // 16}>;"
        ]
        for binding, memory in enumerate(kernel.buffers, 1):
            access = "read_write" if memory.writable else "read"
            head.append(f"@group(0) @binding({binding}) var<storage, {access}> {self.declared(memory)};")
        head += (f"var<workgroup> {self.declared(memory)};" for memory in kernel.shared)
        block = "group.x"
        if not extents.at_most(kernel.blocks, self.adapter.blocks_across):  # The grid is folded into rows.
            block = code.let("group.y * grid.x + group.x")
            code.line(f"if {block} >= u32(words[0][1]) {{ return; }}")
        self.indices.bind(kernel.block, [block])
        # Knowing its range lets the driver drop the bounds checks of shared arrays.
        self.indices.bind(kernel.thread, [f"thread & {power_of_two(kernel.threads) - 1}u"])
        for number, symbol in enumerate(symbols, 2):
            self.indices.bind(symbol, [f"words[{number // 2}][{number % 2}]"])
        self.block(kernel.body)
        entry = f"@compute @workgroup_size({kernel.threads})\nfn main({_BUILTINS}) {{"
        return "\n".join([*head, entry, *code.lines, "}\n"])

    def declared(self, memory: Memory) -> str:
        name = f"{memory.space[0]}{len(self.memories)}_{len(self.code.lines)}"
        self.memories[memory] = Cells(name, memory, self.accesses[memory], self.indices, self.arithmetic)
        return self.memories[memory].declaration

    def block(self, block: Block) -> None:
        code = self.code
        for statement in block:
            match statement:
                case Op():
                    self.op(statement)
                case If(condition, then, otherwise):
                    with code.block(f"if {self.lanes(condition)[0]}"):
                        self.block(then)
                    if otherwise:
                        with code.block("else"):
                            self.block(otherwise)
                case For(counter, count, body):
                    stop, n = self.indices.value(count, index_type(count)), code.fresh("n")
                    with code.block(f"for (var {n} = {index_type(count)}(); {n} < {stop}; {n}++)"):
                        self.indices.bind(counter, [n])
                        self.block(body)
                case While(test, condition, body):
                    with code.block("loop"):
                        self.block(test)
                        code.line(f"if !{self.lanes(condition)[0]} {{ break; }}")
                        self.block(body)

    def op(self, op: Op) -> None:
        """Calls `op_<name>`, which gives the lanes of the op's result if it has one."""
        found = getattr(self, f"op_{op.name}", self.lanewise)(op)
        for result in op.results:
            if isinstance(result, Expr):
                self.indices.bind(result, found)
            else:
                self.registers[result] = found

    def lanes(self, x: Operand, count: int = 1) -> Sequence[str]:
        """An operand's lanes; `count` of them, if it is a scalar."""
        if isinstance(x, Register):
            found = self.registers[x]
        elif isinstance(x, Constant):
            found = [self.arithmetic.literal(x.value, x.dtype)]
        else:
            assert isinstance(x, Expr)
            own = dtypes.int32 if index_type(x) == "i32" else dtypes.int64
            values = (self.indices.value(x, index_type(x), lane) for lane in range(self.indices.lanes(x)))
            found = [self.arithmetic.convert(value, own, dtypes.int64) for value in values]
        return found if len(found) > 1 else [found[0]] * count

    # Arithmetic

    def lanewise(self, op: Op) -> list[str]:
        if not ir.OPS[op.name].lanewise:
            raise KernelError(f"WebGPU has no {op.name}", op.location)
        source, dtype = ir.dtype_of(op.operands[-1]), ir.dtype_of(op.results[0])
        operands = [self.lanes(x, ir.lanes_of(op.results[0])) for x in op.operands]
        if op.name == "convert":
            return [self.arithmetic.convert(x, source, dtype) for x in operands[0]]
        if op.name == "bitcast":
            return [self.arithmetic.from_bits(self.arithmetic.bits(x, source), dtype) for x in operands[0]]
        return [self.arithmetic.apply(op.name, source, *each) for each in zip(*operands, strict=True)]

    def op_bind(self, op: Op) -> Sequence[str]:
        (x,) = op.operands
        return [self.arithmetic.convert(lane, ir.dtype_of(x), dtypes.int64) for lane in self.lanes(x)]

    def op_lane_ids(self, op: Op) -> list[str]:
        return [str(lane) for lane in range(op.attributes["lanes"])]

    def op_pack(self, op: Op) -> list[str]:
        return [self.lanes(x)[0] for x in op.operands]

    def op_permute(self, op: Op) -> list[str]:
        both = [lane for x in op.operands for lane in self.lanes(x, max(map(ir.lanes_of, op.operands)))]
        return [both[lane] for lane in op.attributes["pattern"]]

    def op_reduce_lanes(self, op: Op) -> list[str]:
        greater = functools.partial(self.arithmetic.apply, "maximum", ir.dtype_of(op.operands[0]))
        return [functools.reduce(greater, self.lanes(op.operands[0]))]

    def op_lane_bits(self, op: Op) -> list[str]:
        return [
            self.code.let(" | ".join(f"(u64({x}) << {n}u)" for n, x in enumerate(self.lanes(op.operands[0]))))
        ]

    # Memory

    def places(self, op: Op, count: int) -> tuple[Cells, list[Place]]:
        memory, offset = op.address
        cells = self.memories[memory]
        if op.name in ("gather", "scatter"):
            return cells, [cells.place(offset, lane) for lane in range(count)]
        return cells, [cells.place(offset + lane) for lane in range(count)]

    def op_declare(self, op: Op) -> None:
        self.code.line(f"var {self.declared(op.address.memory)};")

    def op_load(self, op: Op) -> list[str]:
        cells, places = self.places(op, ir.lanes_of(op.results[0]))
        found, memory = cells.load(places), cells.memory
        return (
            [self.arithmetic.passed_on(x, memory.dtype) for x in found]
            if memory.space == "private"
            else found
        )

    op_gather = op_peek = op_load

    def op_store(self, op: Op) -> None:
        (_, x, *mask), count, code = op.operands, op.attributes["lanes"], self.code
        (cells, places), values = self.places(op, count), self.lanes(x, count)
        if not mask:
            cells.store(places, values)
        elif len(active := self.lanes(mask[0])) > 1 and cells.per_cell == 1:
            self.op_scatter(op)
        else:
            with code.block(f"if {' & '.join(active)}"):
                cells.store(places, values)
            if len(active) > 1:
                with code.block("else"):
                    self.op_scatter(op)

    def op_scatter(self, op: Op) -> None:
        (_, x, *mask), count = op.operands, op.attributes["lanes"]
        (cells, places), values = self.places(op, count), self.lanes(x, count)
        for lane, active in enumerate(self.lanes(mask[0] if mask else ir.TRUE, count)):
            with self.code.block(f"if {active}" if mask else ""):
                cells.store([places[lane]], [values[lane]])

    def op_atomic(self, op: Op) -> list[str]:
        cells, (place,) = self.places(op, 1)
        return [cells.combine(place, op.attributes["combine"], self.lanes(op.operands[1])[0])]

    def op_prefetch(self, op: Op) -> None:
        """WGSL takes no hints."""

    def op_barrier(self, op: Op) -> None:
        self.code.line("storageBarrier(); workgroupBarrier();" if self.reads_back else "workgroupBarrier();")

    @functools.cached_property
    def reads_back(self) -> bool:
        """Whether one thread may come to an element of a buffer that another has written."""
        written = (self.accesses[memory] for memory in self.kernel.buffers if memory.writable)
        return any(op.results or op.operands[0] != ops[0].operands[0] for ops in written for op in ops)
