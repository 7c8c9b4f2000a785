"""Logic on masks in AVX2, whose comparisons and blends take a word for each lane.

LLVM packs bools into bytes to combine them or to carry them round a loop, and spreads them out again for each
use. Here they stay words, with a fence that hides from it that they are bools.
"""

from accy.backends.cpu.masks import MaskEmitter
from accy.backends.llvm.code import Type, Value
from accy.base import dtypes
from accy.base.extents import Expr
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, Memory, Op, Operand, dtype_of, lanes_of

_LOGIC = "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "select"

# Vectors of more lanes are for narrower elements.
_LANES = 4, 8, 16


class WordMaskEmitter(MaskEmitter):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.blends_words = self.masks_words and not self.has_registers
        self.widths: dict[Operand, str] = {}
        """The integer type of a lane, for each mask that comes from words."""
        self.words: dict[Operand, Value] = {}
        self.mask_variables: set[Memory] = set()

    def find_mask_variables(self, body: Block) -> None:
        """They are the vectors of bools that are only ever moved whole."""
        if self.blends_words:
            bools = {x for x in ir.declared(body) if x.dtype == dtypes.bool_ and x.size in _LANES}
            self.mask_variables = bools.difference(*map(_used_in_part, ir.ops(body)))

    def _as_words(self, mask: Operand, type_: Type) -> Value:
        code = self.code
        if mask in self.words:
            return code.resize(self.words[mask], type_.element)
        words = code.splat(code.resize(self.value(mask), type_.element), type_.lanes)
        floats = code.cast("bitcast", words, "float" if type_.element == "i32" else "double")
        return code.cast("bitcast", code.intrinsic("arithmetic.fence", floats), type_.element)

    def _from_words(self, op: Op, words: Value) -> Value:
        self.words[op.results[0]], self.widths[op.results[0]] = words, words.type.element
        return self.code.binary("icmp slt", words, 0)

    def lanewise(self, op: Op) -> Value:
        result, itemsize = op.results[0], dtype_of(op.operands[-1]).itemsize
        if not self.blends_words or dtype_of(result) != dtypes.bool_ or lanes_of(result) not in _LANES:
            return super().lanewise(op)
        widths = {self.widths.get(x, "") for x in op.operands if lanes_of(x) > 1}
        if itemsize >= 4:
            of_indices = any(isinstance(x, Expr) for x in op.operands)
            self.widths[result] = "i32" if of_indices else f"i{8 * itemsize}"
        elif op.name in _LOGIC and (width := min(widths, default="")):
            type_, selects = Type(width, lanes_of(result)), op.name == "select"
            operands = [self.value(x, type_.lanes) for x in op.operands[:selects]]
            operands += (self._as_words(x, type_) for x in op.operands[selects:])
            return self._from_words(op, self.arithmetic.apply(op.name, dtypes.int32, *operands))
        return super().lanewise(op)

    def op_declare(self, op: Op) -> None:
        if (memory := op.address.memory) in self.mask_variables:
            self.memories[memory] = self.code.variable(f"<{memory.size} x i32>", 64)
        else:
            super().op_declare(op)

    def op_load(self, op: Op) -> Value:
        if op.address.memory not in self.mask_variables:
            return super().op_load(op)
        return self._from_words(op, self.code.load(Type("i32", _lanes_moved(op)), self.pointer(op.address)))

    def op_store(self, op: Op) -> None:
        if op.address.memory not in self.mask_variables:
            return super().op_store(op)
        place, words = self.pointer(op.address), self._as_words(op.operands[1], Type("i32", _lanes_moved(op)))
        if op.operands[2:]:
            words = self.code.select(self.value(op.operands[2]), words, self.code.load(words.type, place))
        return self.code.store(words, place)


def _lanes_moved(op: Op) -> int:
    if op.name == "load":
        return lanes_of(op.results[0])
    return op.attributes["lanes"] if op.name == "store" else 0


def _used_in_part(op: Op) -> list[Memory]:
    addresses = (x for x in op.operands if isinstance(x, Address) and op.name != "declare")
    return [memory for memory, offset in addresses if (offset, _lanes_moved(op)) != (0, memory.size)]
