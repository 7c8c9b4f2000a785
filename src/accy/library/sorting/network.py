"""Bitonic sorting networks, on SIMD registers and on the threads of a block.

A network sorts runs of 2, 4, 8, ... wires. To merge two runs, each wire first meets its mirror image in the
other run. Every wire of the lower half is then below all of the upper, and each half is bitonic: it is put in
order by comparing the wires whose numbers differ in one bit, from the highest bit down.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from accy import kernel as k
from accy.kernel import Scalar, Value

Entry: TypeAlias = Sequence[Value]
"""One or two words, scalars or vectors, of which the second breaks ties in the first."""


def precedes(a: Entry, b: Entry) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1])


def chosen(condition: Value, a: Entry, b: Entry) -> Entry:
    return [k.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    if len(a) == 1 and a[0].dtype.kind != "f":
        least = k.minimum(a[0], b[0])
        halved = k.target().gpu and least.dtype.itemsize == 8  # There a second comparison takes four ops.
        return [least], [a[0] ^ b[0] ^ least if halved else k.maximum(a[0], b[0])]
    swapped = precedes(b, a)
    return chosen(swapped, b, a), chosen(swapped, a, b)


def _numbers(bits: Sequence[int]) -> list[int]:
    """All that can be made of these bits, with the first changing fastest."""
    return [sum(1 << bit for n, bit in enumerate(bits) if i >> n & 1) for i in range(1 << len(bits))]


class Registers:
    """A power of two of entries, in two or more vectors.

    Some bits of a wire's number say which lane it is in, and the rest which vector. Wires can only meet
    across vectors, so a bit of the lane first trades places with one of the vector, by permutations.
    """

    def __init__(self, vectors: Sequence[Entry], any_order: bool = False) -> None:
        """If entries are in `any_order`, the bits that are compared most start as those of the vector."""
        self.width = vectors[0][0].lanes.bit_length() - 1
        self.bits = self.width + len(vectors).bit_length() - 1
        order = list(range(self.bits))[:: -1 if any_order else 1]
        self.lane_bits, self.vector_bits = order[: self.width], order[self.width :]
        self.vectors = dict(zip(_numbers(self.vector_bits), vectors, strict=True))

    def sorted(self) -> list[Entry]:
        for level in range(self.bits):
            for bit in range(level, -1, -1):
                self._compare(bit, mirrored=bit == level)
        return self._in_sequence()

    def sorted_from_bitonic(self) -> list[Entry]:
        for bit in reversed(range(self.bits)):
            self._compare(bit, mirrored=False)
        return self._in_sequence()

    def _compare(self, bit: int, mirrored: bool) -> None:
        """After a mirrored step the upper half is left reversed, which is just as bitonic."""
        if bit in self.lane_bits:
            self._trade(bit, self.vector_bits[0])
        self.vector_bits.sort(key=lambda other: other != bit)
        partner, lanes, found = (2 << bit) - 1 if mirrored else 1 << bit, _numbers(self.lane_bits), {}
        for low in _numbers(self.vector_bits)[::2]:
            high = self._take([(low | lane) ^ partner for lane in lanes])
            found[low], found[low | 1 << bit] = in_order(self.vectors[low], high)
        self.vectors = found

    def _trade(self, lane_bit: int, vector_bit: int) -> None:
        swap = {lane_bit: vector_bit, vector_bit: lane_bit}
        self._lay_out(*([swap.get(bit, bit) for bit in bits] for bits in (self.lane_bits, self.vector_bits)))

    def _lay_out(self, lane_bits: list[int], vector_bits: list[int]) -> None:
        lanes = _numbers(lane_bits)
        self.vectors = {first: self._take([first | n for n in lanes]) for first in _numbers(vector_bits)}
        self.lane_bits, self.vector_bits = lane_bits, vector_bits

    def _take(self, wires: list[int]) -> Entry:
        """A vector of wires that lie in one or two of those held."""
        lanes = _numbers(self.lane_bits)
        homes = [wire & ~lanes[-1] for wire in wires]
        a, b = self.vectors[min(homes)], self.vectors[max(homes)]
        pattern = [
            lanes.index(wire - home) + len(lanes) * (home > min(homes))
            for wire, home in zip(wires, homes, strict=True)
        ]
        if pattern == [*range(len(lanes))]:
            return a
        return [k.permute(x, y, pattern) for x, y in zip(a, b, strict=True)]

    def _in_sequence(self) -> list[Entry]:
        while len(astray := [bit for bit in self.lane_bits if bit >= self.width]) > 1:
            self._trade(astray[0], min(self.vector_bits))
        self._lay_out(list(range(self.width)), list(range(self.width, self.bits)))
        return list(self.vectors.values())


# A thread holds the wires that differ in this many bits, and so takes as many steps between two barriers.
_THREAD_BITS = 3
PER_THREAD = 1 << _THREAD_BITS


def skewed(wire: Scalar) -> Scalar:
    """Where a wire is in shared memory. The gaps keep neighbouring threads on different banks."""
    return wire + wire // PER_THREAD


def sort_shared(words: Sequence[k.Buffer], run: int, thread: Scalar, threads: int) -> None:
    """Sorts each `run` entries of the block's `PER_THREAD * threads`, with a barrier before and after."""
    for lowest, steps in _rounds(run):
        shift = min(lowest, threads.bit_length() - 1)
        above, below = divmod(thread, 1 << shift)
        mirror = 1 << steps[0][0] - shift if steps[0][1] else 0
        wires = [
            (above * PER_THREAD + n) * 2**shift + (2**shift - 1 - below if n & mirror else below)
            for n in range(PER_THREAD)
        ]
        k.barrier()
        held: list[Entry] = [[word[skewed(wire)] for word in words] for wire in wires]
        for bit, mirrored in steps:
            own = 1 << bit - shift
            for low in (n for n in range(PER_THREAD) if not n & own):
                high = low ^ (2 * own - 1 if mirrored else own)
                held[low], held[high] = in_order(held[low], held[high])
        for wire, entry in zip(wires, held, strict=True):
            for word, x in zip(words, entry, strict=True):
                word[skewed(wire)] = x
    k.barrier()


def _rounds(run: int) -> Iterator[tuple[int, list[tuple[int, bool]]]]:
    """The lowest bit that a thread holds, and the steps that it can then take: bits, mirrored or not."""
    steps = [(bit, bit == level) for level in range(run.bit_length() - 1) for bit in range(level, -1, -1)]
    for group, together in itertools.groupby(steps, lambda step: step[0] // _THREAD_BITS):
        yield group * _THREAD_BITS, list(together)
