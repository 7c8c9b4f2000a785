"""A plan's launches at one set of extents and addresses, as the words that the kernels take.

Every parameter of a kernel is a 64-bit word: a buffer's address, or twice a symbol's value. An odd word
is instead one more than the address at which the real word is stored. That lets one compiled kernel be
launched directly, with its values, and from a graph, where values that change are read from a table.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy.backends.cuda import native
from accy.backends.cuda.blas import Routine
from accy.backends.cuda.driver import Context, checked, cuda, filled
from accy.backends.cuda.memory import Memory
from accy.backends.cuda.modules import Function
from accy.backends.plan import Launch, Plan, Slot, known
from accy.base.extents import Expr, Extent
from accy.kernel.ir import Kernel

WORD = 8
FLAG_BYTES = 4


class Entry(NamedTuple):
    """Stands for an address that each call gives anew: the arguments are numbered first, then the outputs."""

    number: int


@dataclass(frozen=True)
class Layout:
    """What stays the same among the calls of a plan that have equal extents."""

    plan: Plan
    functions: Mapping[Kernel, Function | Routine]
    values: Mapping[Expr, int]
    constants: Sequence[int]
    flags: int
    arena: int

    def evaluate(self, e: Extent) -> int:
        return known(e, self.values)

    def word(self, slot: Slot) -> int | Entry:
        match slot.kind:
            case "arena":
                return self.arena + self.evaluate(slot.at)
            case "constant":
                return self.constants[self.evaluate(slot.at)]
            case "flag":
                return self.flags + FLAG_BYTES * self.evaluate(slot.at)
        return Entry(self.plan.entry(slot))

    def words(self, launch: Launch, counters: Mapping[Expr, int]) -> list[int | Entry]:
        """`counters` has the words of the enclosing Repeats' counters."""
        symbols = (counters[s] if s in counters else 2 * self.evaluate(s) for s in launch.kernel.symbols)
        return [*map(self.word, launch.buffers), *symbols]


def addresses_of(words: Sequence[int | Entry], entries: Sequence[int]) -> list[int]:
    return [entries[word.number] if isinstance(word, Entry) else word for word in words]


class Parameters:
    """Words in host memory, behind the array of pointers by which the driver takes them."""

    def __init__(self, function: Function, blocks: int, words: Sequence[int], memory: Memory) -> None:
        if function.scratch_bytes:
            self.scratch = memory.allocate(blocks * function.scratch_bytes)
            words = [*words, self.scratch.address]
        self.words = (ctypes.c_uint64 * len(words))(*words)
        first = ctypes.addressof(self.words)
        self._pointers = (ctypes.c_void_p * len(words))(*range(first, first + WORD * len(words), WORD))
        self.address = ctypes.addressof(self._pointers)


def with_geometry(struct: Any, function: Function, blocks: int) -> Any:
    """Fills the fields that a direct launch and a graph's kernel node have in common."""
    filled(struct, gridDimX=blocks, gridDimY=1, gridDimZ=1, sharedMemBytes=function.shared_bytes)
    return filled(struct, blockDimX=function.threads, blockDimY=1, blockDimZ=1)


class DirectLaunch:
    """One kernel with everything packed but the call's own addresses. Use it inside the context."""

    def __init__(self, function: Function, blocks: int, words: Sequence[int | Entry], memory: Memory) -> None:
        self._function = function.handle
        self._entries = [(at, word.number) for at, word in enumerate(words) if isinstance(word, Entry)]
        # What comes next is not known, but is likeliest to be like this. A kernel uses its scratch as soon
        # as it starts, so it may overlap neither its own last launch nor, at first, whatever had that memory.
        hands_over = function.can_queue and not function.scratch_bytes
        fixed = [*(0 if isinstance(word, Entry) else word for word in words), hands_over]
        self._parameters = Parameters(function, blocks, fixed, memory)
        self._config = with_geometry(cuda.CUlaunchConfig(), function, blocks)
        self._config.hStream = memory.context.stream
        if function.starts_early:
            early = cuda.CUlaunchAttribute()
            early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            filled(self._config, attrs=[early], numAttrs=1)
        if function.scratch_bytes:  # No kernel overlaps another across a fill.
            checked(cuda.cuMemsetD8Async(self._parameters.scratch.address, 0, 1, memory.context.stream))

    def table(self, context: Context) -> Any:
        """What `native.launcher` needs to make this launch."""
        numbers = dict(self._entries)
        parameters = [(word, numbers.get(at, -1) + 1) for at, word in enumerate(self._parameters.words)]
        return native.table(int(context.handle), self._config.getPtr(), int(self._function), parameters)

    def __call__(self, addresses: Sequence[int]) -> None:
        parameters = self._parameters
        words = parameters.words
        for at, number in self._entries:
            words[at] = addresses[number]
        checked(cuda.cuLaunchKernelEx(self._config, self._function, parameters.address, 0))
