"""The PTX of the ops in `accy.kernel.matrix`."""

import itertools

from accy.backends.cuda.architecture import Architecture
from accy.backends.cuda.assembly import assembly, lanes, registers
from accy.backends.llvm.arithmetic import element_type
from accy.backends.llvm.code import I32, I64, VOID, Type, Value, constant
from accy.backends.llvm.emitter import Emitter
from accy.base import dtypes
from accy.kernel import ir
from accy.kernel.ir import Address, Op
from accy.kernel.matrix import TILE_BYTES, TILE_WIDTH, WARP, product_depth

_NAMES = {dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "tf32", dtypes.float64: "f64"}
_MAP_BYTES = 128
# A tile map's numbers for unsigned integers of each size, for TF32, and for rows of TILE_BYTES.
_MAPPED_BITS, _MAPPED_TF32, _MAPPED_SWIZZLE = {2: 1, 4: 2, 8: 4}, 11, 3


class MatrixOps(Emitter):
    architecture: Architecture
    block_number: Value
    thread_number: Value
    scratch = Value(I64, "%scratch")

    def reserve_maps(self, kernel: ir.Kernel) -> ir.Memory:
        """A block's tile maps take `scratch_bytes` of global memory, and as much of shared for drafts."""
        self.maps = [op for op in ir.ops(kernel.body) if op.name == "map_tiles"]
        self.scratch_bytes = _MAP_BYTES * len(self.maps)
        self.drafts = ir.Memory("shared", dtypes.uint8, self.scratch_bytes)
        return self.drafts

    def run(self, text: str, *operands: Value) -> None:
        assembly(self.code, VOID, text, *operands)

    def word(self, x: ir.Operand) -> Value:
        return self.code.resize(self.value(x), "i32", signed=False)

    # Copies by threads

    def op_copy_async(self, op: Op) -> None:
        to, source, present = map(self.value, op.operands)
        size = op.attributes["count"] * ir.dtype_of(op.operands[0]).itemsize
        cache = "cg" if size == 16 else "ca"  # Only the widest copies can bypass the L1 cache.
        read = self.code.select(present, size, constant(I32, 0))
        self.run(f"cp.async.{cache}.shared.global [$0], [$1], {size}, $2;", to, source, read)

    def op_commit_copies(self, op: Op) -> None:
        self.run("cp.async.commit_group;")

    def op_await_copies(self, op: Op) -> None:
        self.run(f"cp.async.wait_group {op.attributes['pending']};")

    # Products by warps

    def op_subgroup_barrier(self, op: Op) -> None:
        self.run("bar.warp.sync -1;")

    def op_load_fragments(self, op: Op) -> Value:
        order = ".trans" if op.attributes["transposed"] else ""
        text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {registers(0, 4)}, [$4];"
        words = assembly(self.code, Type("i32", 4), text, self.value(op.operands[0]))
        return self.code.reinterpret(words, Type(element_type(ir.dtype_of(op.results[0])), 8))

    def op_warp_product(self, op: Op) -> Value:
        code, dtype, (a, b, sums) = self.code, ir.dtype_of(op.operands[0]), map(self.value, op.operands)
        name, total = _NAMES[dtype], "f64" if dtype == dtypes.float64 else "f32"

        def product(rows: int, depth: int, a: Value, b: Value, sums: Value) -> Value:
            counts = [x.type.lanes for x in (sums, a, b, sums)]
            operands = ", ".join(map(registers, itertools.accumulate(counts, initial=0), counts))
            text = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{total}.{name}.{name}.{total} {operands};"
            return assembly(code, sums.type, text, a, b, sums)

        if dtype in dtypes.HALVES:
            a, b = (self.code.reinterpret(x, Type("i32", x.type.lanes // 2)) for x in (a, b))
        elif dtype == dtypes.float32:
            rounded = ([code.call("llvm.nvvm.f2tf32.rna", I32, y) for y in lanes(code, x)] for x in (a, b))
            a, b = (code.pack(words, len(words)) for words in rounded)
        elif self.architecture.processor == "sm_80":  # It multiplies float64 a fragment at a time.
            halves = [code.shuffle(sums, sums, pair) for pair in ((0, 1), (2, 3))]
            for i, fragment in enumerate(lanes(code, a)):
                halves[i % 2] = product(8, 4, fragment, lanes(code, b)[i // 2], halves[i % 2])
            return code.shuffle(halves[0], halves[1], range(4))
        return product(16, product_depth(dtype), a, b, sums)

    # Copies by the copy engine

    def op_map_tiles(self, op: Op) -> Value:
        """The map is made on the card, so its addresses and lengths reach it as any kernel's do."""
        code, rank = self.code, len(op.operands) // 2
        start, shape, strides = op.operands[0], op.operands[1 : rank + 1], op.operands[rank + 1 :]
        number, itemsize = self.maps.index(op), ir.dtype_of(start).itemsize
        draft = code.offset(self.memories[self.drafts], "i8", number * _MAP_BYTES)
        first = code.binary("mul", code.resize(self.block_number, "i64"), self.scratch_bytes)
        handle = code.binary("add", code.binary("add", self.scratch, first), number * _MAP_BYTES)

        def replace(field: str, x: Value | int, axis: int | None = None) -> None:
            wide = field in ("global_address", "global_stride")
            place = "" if axis is None else f"{axis}, "
            head = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{64 if wide else 32} [$0], {place}"
            self.run(f"{head}{x};", draft) if isinstance(x, int) else self.run(f"{head}$1;", draft, x)

        def fill() -> None:
            for piece in range(0, _MAP_BYTES, 16):
                self.run(f"st.shared.v2.b64 [$0+{piece}], {{0, 0}};", draft)
            replace("global_address", self.value(start))
            replace("rank", rank - 1)
            replace("elemtype", _MAPPED_TF32 if op.attributes["tf32"] else _MAPPED_BITS[itemsize])
            replace("swizzle_mode", _MAPPED_SWIZZLE)
            for axis, box in enumerate((TILE_BYTES // itemsize, op.attributes["rows"], *[1] * (rank - 2))):
                replace("box_dim", box, axis)
                replace("global_dim", self.word(shape[-1 - axis]), axis)
                replace("element_stride", 1, axis)
            for axis, stride in enumerate(strides[::-1]):
                replace("global_stride", code.binary("mul", self.value(stride), itemsize), axis)

        def make() -> None:
            code.branch(code.binary("icmp eq", code.binary("and", self.thread_number, WARP - 1), 0), fill)
            # Some assemblers drop part of the acquiring fence unless a bulk wait follows it.
            text = f"""bar.warp.sync -1;
                tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
                    [$0], [$1], {_MAP_BYTES};
                fence.proxy.tensormap::generic.acquire.gpu [$0], {_MAP_BYTES};
                cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; prefetch.tensormap [$0];"""
            self.run(text, handle, draft)

        warp, maker = code.binary("udiv", self.thread_number, WARP), op.attributes["warp"]
        if maker is None:
            make()
        else:
            code.branch(code.binary("icmp eq", warp, maker), make)
        return handle

    def op_open_gate(self, op: Op) -> None:
        text = f"""mbarrier.init.shared::cta.b64 [$0], {op.attributes["arrivals"]};
            fence.mbarrier_init.release.cluster;"""
        self.run(text, self.value(op.operands[0]))

    def op_cluster_barrier(self, op: Op) -> None:
        self.run("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def op_arrive(self, op: Op) -> None:
        here = "mbarrier.arrive.shared::cta.b64 _, [$0];"
        there = """{ .reg .b32 gate; mapa.shared::cluster.u32 gate, $0, $1;
            mbarrier.arrive.shared::cluster.b64 _, [gate]; }"""
        self.run(there if op.operands[1:] else here, *map(self.value, op.operands))

    def op_await_phase(self, op: Op) -> None:
        text = """{ .reg .pred over; again:
            mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1; @!over bra again; }"""
        self.run(text, *map(self.value, op.operands))

    def op_copy_tile(self, op: Op) -> None:
        corner = [f"${n}" for n in reversed(range(3, len(op.operands)))]
        code, operands = self.code, list(map(self.value, op.operands))
        rows, blocks, apart = (op.attributes[name] for name in ("rows", "blocks", "apart"))
        mode = receivers = ""
        if blocks > 1:
            rank = code.call("llvm.nvvm.read.ptx.sreg.cluster.ctarank", I32)
            first = code.binary("and", rank, ~((blocks - 1) * apart))
            mask = code.binary("shl", constant(I32, sum(1 << i * apart for i in range(blocks))), first)
            mode, receivers = ".multicast::cluster", f", ${len(operands)}"
            operands.append(code.resize(mask, "i16"))
        text = f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {blocks * rows * TILE_BYTES};
            cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes{mode}
                [$0], [$2, {{{", ".join(corner)}}}], [$1]{receivers};"""
        self.run(text, *operands)

    # Products by warpgroups

    def updating(self, sums: Address, text: str, *operands: Value) -> None:
        assert isinstance(sums.memory.size, int)
        code, type_, pointer = self.code, Type("float", sums.memory.size), self.pointer(sums)
        before = code.effect(type_, f"load {type_}, {pointer}, align 16")
        code.line(
            f"store {assembly(code, type_, text, *operands, before, updates=True)}, {pointer}, align 16"
        )

    def descriptor(self, tile: ir.Operand, k_major: bool, step: int, rows: int = TILE_WIDTH) -> Value:
        """How the tensor cores are told of one product's steps of k in a tile. It counts in 16 bytes."""
        assert isinstance(tile, Address)
        code, square, itemsize = self.code, rows * TILE_BYTES, tile.memory.dtype.itemsize
        first = code.binary("lshr", code.cast("ptrtoint", self.memories[tile.memory], "i32"), 4)
        onward = step * (itemsize if k_major else TILE_BYTES)
        fixed = code.binary("add", code.binary("and", first, 0x3FFF), (1 if k_major else square // 16) << 16)
        start = code.binary("add", fixed, self.word(ir.index_operand(tile.offset * itemsize // 16)))
        low = code.binary("add", start, onward // 16)
        eight_rows, swizzled = 8 * TILE_BYTES // 16, 1 << 30
        # Left to itself LLVM would add in 64 bits, and then the assembler can lose the high word.
        return assembly(code, I64, f"mov.b64 $0, {{$1, {eight_rows | swizzled}}};", low)

    def op_warpgroup_product(self, op: Op) -> None:
        sums, (a, b, keep), k_major = op.address, op.operands[1:], op.attributes["k_major"]
        count, name = sums.memory.size, _NAMES[ir.dtype_of(a)]
        assert isinstance(count, int)
        depth = product_depth(ir.dtype_of(a))
        transposes = "".join(f", {int(not flag)}" for flag in k_major if ir.dtype_of(a) in dtypes.HALVES)
        lines = [f"{{ .reg .pred keep; setp.ne.b32 keep, ${count}, 0; wgmma.fence.sync.aligned;"]
        operands = [self.word(keep)]
        for step in range(0, op.attributes["depth"], depth):
            first = count + len(operands)
            operands += [
                self.descriptor(tile, flag, step) for tile, flag in zip((a, b), k_major, strict=True)
            ]
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{name}.{name} "
                f"{registers(0, count)}, ${first}, ${first + 1}, {1 if step else 'keep'}, 1, 1{transposes};"
            )
        self.updating(sums, " ".join([*lines, "wgmma.commit_group.sync.aligned; }"]), *operands)

    def op_publish_tiles(self, op: Op) -> None:
        self.run("fence.proxy.async.shared::cta;")

    def op_warpgroup_accumulate(self, op: Op) -> None:
        sums, (a, b) = op.address, op.operands[1:]
        count, name, depth = sums.memory.size, _NAMES[ir.dtype_of(a)], 2 * ir.lanes_of(a)
        assert isinstance(count, int)
        words = self.code.reinterpret(self.value(a), Type("i32", depth // 4))
        tiles = [self.descriptor(b, False, step, depth) for step in range(0, depth, 16)]
        products = " ".join(
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name} {registers(0, count)}, "
            f"{registers(count + 4 * n, 4)}, ${count + depth // 4 + n}, 1, 1, 1, 1;"
            for n in range(len(tiles))
        )
        text = f"wgmma.fence.sync.aligned; {products} wgmma.commit_group.sync.aligned;"
        self.updating(sums, text, words, *tiles)

    def op_await_products(self, op: Op) -> None:
        self.updating(op.address, f"wgmma.wait_group.sync.aligned {op.attributes['pending']};")

    def op_keep_registers(self, op: Op) -> None:
        direction = "inc" if op.attributes["more"] else "dec"
        self.run(f"setmaxnreg.{direction}.sync.aligned.u32 {op.attributes['count']};")
