"""How a kernel's memories are declared and reached in WGSL, where an array has one type for all accesses.

An array is made of *cells*: vectors of one, two or four words, as wide as its widest aligned access. A word
holds one element, or several of 8 or 16 bits. If any store takes only part of a word then all the words are
atomic, since another thread may be storing to the rest.

WGSL makes a stray access harmless, so loads need no masks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from accy.backends.webgpu.arithmetic import Arithmetic, unsigned
from accy.backends.webgpu.code import Code, Indices
from accy.base import dtypes, extents
from accy.base.errors import DTypeError
from accy.base.extents import Extent
from accy.kernel import ir
from accy.kernel.ir import Memory, Op

_ATOMICS = {"add": "atomicAdd", "maximum": "atomicMax", "minimum": "atomicMin"}


class Place(NamedTuple):
    """An element's cell, and its position within that: a number if it is known, and otherwise a name."""

    cell: str
    within: int | str


def _run(op: Op) -> int:
    """Into aligned runs of how many elements an access falls."""
    if op.name not in ("load", "store"):
        return 1
    lanes = ir.lanes_of(op.results[0]) if op.results else op.attributes["lanes"]
    return math.gcd(lanes, extents.multiple(op.address.offset))


def _stored_run(op: Op) -> int:
    """The same for a store, which lanes that have masks of their own make one by one."""
    return 1 if any(ir.lanes_of(mask) > 1 for mask in op.operands[2:]) else _run(op)


class Cells:
    def __init__(
        self, name: str, memory: Memory, accesses: Sequence[Op], indices: Indices, arithmetic: Arithmetic
    ) -> None:
        self.name, self.memory, self.indices, self.arithmetic = name, memory, indices, arithmetic
        self.code: Code = indices.code
        dtype, adapter, private = memory.dtype, arithmetic.adapter, memory.space == "private"
        self.per_word = 1 if private else max(1, 4 // dtype.itemsize)
        stored = min((_stored_run(op) for op in accesses if op.name in ("store", "scatter")), default=16)
        combines = {op.attributes.get("combine", "add") for op in accesses if op.name in ("atomic", "peek")}
        self.atomic = bool(combines) or stored < self.per_word
        if self.atomic and dtype.itemsize == 8 and "shader-int64-atomic-all-ops" not in adapter.features:
            raise DTypeError(f"the WebGPU adapter {adapter.name} has no atomics for {dtype}; use 32 bits")

        adds_floats = "shader-float32-atomic" in adapter.features and memory.space == "global"
        has_atomics = dtype in dtypes.INTEGERS or (
            dtype == dtypes.float32 and adds_floats and combines == {"add"}
        )
        self.as_bits = self.per_word > 1 or (self.atomic and not has_atomics)
        self.word = unsigned(dtype) if self.as_bits else arithmetic.type(dtype)
        widest = math.gcd(max(map(_run, accesses), default=1), 16 // dtype.itemsize)
        if not adapter.stores_components:
            widest = min(widest, stored)
        self.width = 1 if self.atomic or private else max(1, widest // self.per_word)
        self.per_cell = self.width * self.per_word
        self.count = max(1, -(-extents.bounds(memory.size)[1] // self.per_cell))

    @property
    def cell(self) -> str:
        if self.atomic:
            return f"atomic<{self.word}>"
        return f"vec{self.width}<{self.word}>" if self.width > 1 else self.word

    @property
    def declaration(self) -> str:
        return f"{self.name}: array<{self.cell}{'' if self.memory.space == 'global' else f', {self.count}'}>"

    def place(self, offset: Extent, lane: int = 0) -> Place:
        unit, constant = self.per_cell, extents.terms(offset).get((), 0)
        if isinstance(offset, int):  # WGSL rejects one that is out of range, even in dead code.
            return Place(f"{self.name}[{min(max(offset // unit, 0), self.count - 1)}]", offset % unit)
        if extents.multiple(offset - constant) % unit == 0:
            return Place(f"{self.name}[{self.indices.value(offset // unit, 'u32', lane)}]", constant % unit)
        position, let = self.indices.value(offset, "u32", lane), self.code.let
        cell = let(f"{position} >> {unit.bit_length() - 1}u")
        return Place(f"{self.name}[{cell}]", let(f"{position} & {unit - 1}u"))

    def _word(self, cell: str, within: int | str) -> str:
        if self.width == 1:
            return cell
        word = within // self.per_word if isinstance(within, int) else f"{within} / {self.per_word}u"
        return f"{cell}[{word}]"

    def _shift(self, within: int | str) -> str:
        """How far up its word an element lies."""
        bits = 32 // self.per_word
        return (
            f"{within * bits % 32}u"
            if isinstance(within, int)
            else self.code.let(f"({within} * {bits}u) & 31u")
        )

    def _decoded(self, word: str, within: int | str) -> str:
        if self.per_word > 1:
            word = f"({word} >> {self._shift(within)})"
        return self.arithmetic.from_bits(word, self.memory.dtype) if self.as_bits else word

    def _encoded(self, x: str, within: int | str) -> str:
        word = self.arithmetic.bits(x, self.memory.dtype) if self.as_bits else x
        return f"({word} << {self._shift(within)})" if self.per_word > 1 else word

    def _others(self, within: int | str) -> str:
        """A mask of the rest of an element's word."""
        return f"~({256**self.memory.dtype.itemsize - 1}u << {self._shift(within)})"

    def load(self, places: Sequence[Place]) -> list[str]:
        """Each cell or word is read once."""
        found, read = [], dict[str, str]()
        for cell, within in places:
            whole = isinstance(within, int) and len(places) > self.per_word
            part = cell if whole else self._word(cell, within)
            if part not in read:
                read[part] = self.code.effect(f"atomicLoad(&{part})" if self.atomic else part)
            found.append(self._decoded(self._word(read[part], within) if whole else read[part], within))
        return found

    def store(self, places: Sequence[Place], values: Sequence[str]) -> None:
        """To consecutive elements: by whole cells, by whole words, or else by parts of words."""
        done, line, per_word = 0, self.code.line, self.per_word
        while done < len(places):
            (cell, within), left = places[done], len(places) - done
            aligned = (n for n in (self.per_cell, per_word) if isinstance(within, int) and within % n == 0)
            count = next((n for n in aligned if n <= left), 1)
            parts = [self._encoded(values[n], places[n].within) for n in range(done, done + count)]
            words = [" | ".join(parts[first : first + per_word]) for first in range(0, count, per_word)]
            if count < per_word:
                line(f"atomicAnd(&{cell}, {self._others(within)}); atomicOr(&{cell}, {parts[0]});")
            elif self.atomic:
                line(f"atomicStore(&{cell}, {words[0]});")
            elif len(words) > 1:
                line(f"{cell} = {self.cell}({', '.join(words)});")
            else:
                line(f"{self._word(cell, within)} = {words[0]};")
            done += count

    def combine(self, place: Place, combine: str, x: str) -> str:
        """An atomic. One with no instruction computes from the last word seen, until a swap finds it."""
        (cell, within), code, arithmetic = place, self.code, self.arithmetic
        if combine in _ATOMICS and not self.as_bits:
            return code.effect(f"{_ATOMICS[combine]}(&{cell}, {x})")
        seen, dtype = code.fresh("seen"), self.memory.dtype
        working = dtypes.widened(dtype)
        code.line(f"var {seen} = atomicLoad(&{cell});")
        with code.block("loop"):
            old = code.effect(seen)
            operands = (arithmetic.convert(y, dtype, working) for y in (self._decoded(old, within), x))
            new = self._encoded(
                arithmetic.convert(arithmetic.apply(combine, working, *operands), working, dtype), within
            )
            if self.per_word > 1:
                new += f" | ({old} & {self._others(within)})"
            swap = code.effect(f"atomicCompareExchangeWeak(&{cell}, {old}, {new})")
            code.line(f"if {swap}.exchanged {{ break; }}")
            code.line(f"{seen} = {swap}.old_value;")
        return self._decoded(code.effect(seen), within)
