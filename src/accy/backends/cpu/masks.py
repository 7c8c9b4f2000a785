"""Masks on a CPU, above all on one that has no registers for them.

Where there is no masked instruction, LLVM writes a branch for each lane, which is slow to compile and to run.
Here a vector moves whole if that is safe. If not it passes through the stack, where a short loop copies the
lanes that are on.
"""

import functools

from accy.backends.llvm.arithmetic import stored_type
from accy.backends.llvm.code import I1, I64, Code, Type, Value, constant, integers
from accy.backends.llvm.emitter import Emitter
from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Memory, Op, Operand, extent_of, lanes_of
from accy.kernel.schedules import power_of_two

_USUALLY = 20, 1


class MaskEmitter(Emitter):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.has_registers, self.masks_words = (
            x in target.features for x in ("mask_registers", "word_masks")
        )
        self.lane_symbols: set[object] = set()
        self.leading: dict[Operand, Extent] = {}
        """The masks that are on for so many lanes from the first, and off for the rest."""
        self.read: set[Memory] = set()
        """The subclass gives the memories that the kernel reads."""

    def op_lane_ids(self, op: Op) -> Value:
        self.lane_symbols.add(op.results[0])
        return super().op_lane_ids(op)

    def op_less(self, op: Op) -> Value:
        """Where lanes are narrow, so is the test of an index that steps with them."""
        code, lanes, (a, b) = self.code, lanes_of(op.results[0]), map(extent_of, op.operands)
        if a in self.lane_symbols and b is not None and self.indices.varying(b) == 0:
            count = extents.maximum(b + (op.name == "less_equal"), 0)
            self.leading[op.results[0]] = extents.minimum(count, lanes)
        if a is None or b is None or not 2 * self.target.lanes(4) < lanes <= 128:
            return self.lanewise(op)
        step = self.indices.varying(gap := a - b - (op.name == "less_equal"))
        rises = step in self.lane_symbols
        if not (rises or -step in self.lane_symbols) or max(map(abs, extents.bounds(gap))) >= 2**62:
            return self.lanewise(op)
        edge = extents.minimum(extents.maximum(step - gap if rises else gap - step + 1, 0), lanes)
        element = "i8" if lanes > 2 * self.target.lanes(2) else "i16"
        edges = code.splat(code.resize(self.indices.value(edge), element), lanes)
        return code.binary("icmp ugt" if rises else "icmp ule", edges, integers(element, range(lanes)))

    op_less_equal = op_less

    def masked(
        self, kind: str, type_: Type, pointer: Value, alignment: int, mask: Value, value: Value | None = None
    ) -> Value:
        """LLVM would take a vector apart lane by lane unless its length is a power of two."""
        code, lanes, padded = self.code, type_.lanes, power_of_two(type_.lanes)
        if padded == lanes or kind not in ("load", "store"):
            return super().masked(kind, type_, pointer, alignment, mask, value)
        pattern = [min(lane, lanes) for lane in range(padded)]
        mask = code.shuffle(mask, constant(mask.type, "false"), pattern)
        value = value and code.shuffle(value, value, pattern)
        found = super().masked(kind, Type(type_.element, padded), pointer, alignment, mask, value)
        return found if value else code.shuffle(found, found, range(lanes))

    def _has_instruction(self, memory: Memory) -> bool:
        return self.masks_words if memory.dtype.itemsize >= 4 else self.has_registers

    def _is_inside(self, address: Address, lanes: int) -> Value:
        """Whether a whole vector is. A length that the kernel has no other use for counts as its least."""
        memory, offset = address
        size = memory.size if self.indices.knows(memory.size) else extents.bounds(memory.size)[0]
        start, starts = (self.indices.value(e, I64) for e in (offset, extents.maximum(size - lanes + 1, 0)))
        return self.code.binary("icmp ult", start, starts)

    def op_load(self, op: Op) -> Value:
        code, address, dtype, lanes = self.code, op.address, op.address.memory.dtype, lanes_of(op.results[0])
        if not op.operands[1:] or self._has_instruction(address.memory) or self._in_registers(address, lanes):
            return super().op_load(op)
        (pointer, mask), type_ = map(self.value, op.operands), Type(stored_type(dtype), lanes)
        staged, is_inside = code.variable(type_), self._is_inside(address, lanes)
        stage = functools.partial(_copy_lanes, code, dtype.itemsize, pointer, staged, mask)
        code.branch(is_inside, lambda: None, stage, odds=_USUALLY)
        whole = code.effect(type_, f"load {type_}, {code.select(is_inside, pointer, staged)}, align 1")
        return self.loaded(code.select(mask, whole, Value(type_, "zeroinitializer")), dtype)

    def op_store(self, op: Op) -> None:
        """Even where AVX2 has an instruction, it is worth a branch to avoid it."""
        code, address, lanes = self.code, op.address, op.attributes["lanes"]
        if not op.operands[2:] or self.has_registers or self._in_registers(address, lanes):
            return super().op_store(op)
        x, mask, pointer = (
            self.stored(op.operands[1], lanes),
            self.value(op.operands[2]),
            self.pointer(address),
        )

        def in_part() -> None:
            if op.operands[2] in self.leading:
                self._put_first(address, x, self.leading[op.operands[2]])
            elif self._has_instruction(address.memory):
                self.masked("store", x.type, pointer, self.alignment(address), mask, x)
            else:
                code.line(f"store {x}, {(staged := code.variable(x.type))}, align 1")
                _copy_lanes(code, address.memory.dtype.itemsize, staged, pointer, mask)

        all_on = code.binary("icmp eq", code.lane_bits(mask), -1)
        return code.branch(all_on, functools.partial(super().put, address, x), in_part)

    def _put_first(self, address: Address, x: Value, count: Extent) -> None:
        """A plain store for each binary digit of `count`, which is less than the lanes."""
        code, element, number = self.code, x.type.element, self.indices.value(count, I64)
        sizes = [1 << bit for bit in range(min(extents.bounds(count)[1], x.type.lanes - 1).bit_length())]
        staged, target = code.variable(x.type, 64), self.pointer(address)
        code.store(x, staged)

        def move(size: int) -> None:
            start = count & -2 * size if isinstance(count, int) else code.binary("and", number, -2 * size)
            type_ = Type(element, size)
            piece = code.effect(type_, f"load {type_}, {code.offset(staged, element, start)}, align 1")
            code.line(f"store {piece}, {code.offset(target, element, start)}, align 1")

        for size in sizes:
            if not isinstance(count, int):
                is_set = code.binary("icmp ne", code.binary("and", number, size), 0)
                code.branch(is_set, functools.partial(move, size))
            elif count & size:
                move(size)

    def put(self, address: Address, value: Value) -> None:
        code, memory, lanes = self.code, address.memory, value.type.lanes
        if memory in self.read and lanes > 1 and self._blends_badly(address, lanes):
            floats = code.reinterpret(value, Type("float", lanes * memory.dtype.itemsize // 4))
            value = code.reinterpret(code.intrinsic("arithmetic.fence", floats), value.type)
        super().put(address, value)

    def _blends_badly(self, address: Address, lanes: int) -> bool:
        """Whether LLVM would spoil a blend of a vector with what is there, if it saw that it is one.

        It would make a masked store, which AMD's AVX2 is very slow at, or take many bools apart lane by lane.
        """
        memory, offset = address
        if self.has_registers or not self.masks_words:
            return False
        if memory.space == "private" and isinstance(offset, int):
            return memory.dtype == dtypes.bool_ and lanes > self.target.vector_bytes and lanes % 4 == 0
        return memory.dtype.itemsize >= 4


def _copy_lanes(code: Code, itemsize: int, source: Value, target: Value, mask: Value) -> None:
    """Neighbours that are all on and fill eight bytes move at once."""
    type_, most = Type(f"i{max(64, mask.type.lanes)}"), 8 // itemsize
    left = code.variable(type_)
    code.store(code.resize(code.lane_bits(mask), type_.element, signed=False), left)

    def step() -> None:
        bits = code.load(type_, left)
        lane = code.call(f"llvm.cttz.{type_}", type_, bits, constant(I1, "true"))
        start = code.binary("mul", code.resize(lane, "i64"), itemsize)

        def move(lanes: int) -> None:
            word = Type(f"i{8 * lanes * itemsize}")
            moved = code.effect(word, f"load {word}, {code.offset(source, 'i8', start)}, align 1")
            code.line(f"store {moved}, {code.offset(target, 'i8', start)}, align 1")
            code.store(
                code.binary("xor", bits, code.binary("shl", constant(type_, 2**lanes - 1), lane)), left
            )

        following = code.binary("and", code.binary("lshr", bits, lane), 2**most - 1)
        code.branch(code.binary("icmp eq", following, 2**most - 1), lambda: move(most), lambda: move(1))

    code.repeat(lambda: code.binary("icmp ne", code.load(type_, left), 0), step)
