"""Products of bfloat16 on CPUs that multiply them in pairs, either in vectors or as whole matrices.

Those instructions take subnormals for zero, in operands and in sums. But if no operand other than
zero is below 2**-56, every product and so every sum is a multiple of 2**-126, and none is subnormal. So
packed operands are searched for such `small` ones, and where there are any, plain multiply-adds take over.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.kernel import Scalar
from accy.kernel.builder import current
from accy.kernel.hardware import Target
from accy.kernel.ir import Address
from accy.kernel.maths.floats import any_lane
from accy.kernel.values import emit
from accy.library.family import Source
from accy.library.matmul.cpu_tiles import Tile
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.build import replaced
from accy.tensor.node import Node

_LEAST_BITS = (127 - 56) << 7


def applies(dtype: DType, target: Target) -> bool:
    return dtype == dtypes.bfloat16 and not target.features.isdisjoint({"dot_pairs", "core_product"})


def has_matrices(dtype: DType, target: Target) -> bool:
    return dtype == dtypes.bfloat16 and "core_product" in target.features


MATRIX_SHAPE, MATRIX_DEPTH = (32, 2), 16
"""The matrix registers' tile, in rows and vectors, and the words along k that it takes at once."""

MATRIX_SPEED = 8
"""How many multiply-adds of vectors they do in the time of one, when they are fed from the cache."""


def at_once(target: Target) -> int:
    """The words that one instruction takes along k."""
    return MATRIX_DEPTH if "core_product" in target.features else 1


def words(length: Extent, target: Target) -> Extent:
    return extents.ceil_div(length, 2 * at_once(target)) * at_once(target)


def pair(low: k.Value, high: k.Value) -> k.Value:
    """Two bfloat16 numbers as one word."""
    low, high = (x.bitcast(dtypes.uint16).astype(dtypes.uint32) for x in (low, high))
    return low | high << 16


def paired(x: Node, axis: int, unit: int) -> Node:
    """The words that `Pairs` reads, as an array."""
    half = unit * extents.ceil_div(x.shape[axis], 2 * unit)
    x = build.convert(p.bitcast(build.pad_axis(x, axis, 0, 2 * half), dtype=dtypes.uint16), dtypes.uint32)
    low, high = (build.slice_axis(x, axis, start, half) for start in (0, half))
    return low + high * 2**16


@dataclass(frozen=True)
class Pairs:
    """A Source with the two halves of `axis` side by side in words, which takes no shuffle."""

    source: Source
    axis: int
    unit: int = 1
    """The cut between the halves is at a multiple of this."""

    @property
    def dtype(self) -> DType:
        return dtypes.uint32

    @property
    def extents(self) -> Shape:
        half = self.unit * extents.ceil_div(self.source.extents[self.axis], 2 * self.unit)
        return replaced(self.source.extents, self.axis, half)

    def _partner(self, at: Any) -> tuple[Any, ...]:
        return replaced(at, self.axis, at[self.axis] + k.lift(self.extents[self.axis]))

    def __getitem__(self, at: Any) -> k.Value:
        def half(at: Any, surely: bool) -> k.Value:
            present = surely or at[self.axis] < k.lift(length)
            return k.branch(present, lambda: self.source[at], lambda: k.convert(0, dtypes.bfloat16))

        length = self.source.extents[self.axis]
        low = half(at, length % self.unit == 0 or extents.at_most(self.unit, length))
        return pair(low, half(self._partner(at), length % (2 * self.unit) == 0))

    def address(self, at: Any) -> Address | None:
        return self.source.address(at)

    def prefetch(self, at: Any) -> None:
        self.source.prefetch(at)
        self.source.prefetch(self._partner(at))


def dot(a: k.Value, b: k.Value, total: k.Value) -> k.Value:
    """Adds both products of each two words to `total`. None of the words may be small."""
    return emit("dot_pairs", dtypes.float32, a, b, total)


def careful_dot(a: k.Value, b: k.Value, total: k.Value) -> k.Value:
    """The same for any words."""
    for shift in (0, 16):
        x, y = ((word << shift & 0xFFFF0000).bitcast(dtypes.float32) for word in (a, b))
        total = k.fma(x, y, total)
    return total


def move_sums(move: str, matrix: k.Buffer, corner: tuple[Scalar, ...]) -> None:
    """Does a "clear" of the matrix registers' tile, a "load" from a part of `matrix`, or a "store" there."""
    current().effect("move_sums", matrix.address(corner), move=move, pitch=matrix.extents[-1])


def matrix_dot(a: k.Buffer, in_a: tuple[Scalar, ...], b: k.Buffer, in_b: tuple[Scalar, ...]) -> None:
    """Adds to that tile the product of the parts with these corners. None of the words may be small."""
    current().effect("core_product", a.address(in_a), b.address(in_b), pitches=(a.extents[-1], b.extents[-1]))


class MatrixTile(Tile):
    """A Tile in the matrix registers, to which `matrix_dot` adds."""

    def __init__(self) -> None:
        """There is only one."""

    def load(self, buffer: k.Buffer, row: Scalar, column: Scalar, resumes: Scalar = True) -> None:
        k.branch(
            resumes,
            *(functools.partial(move_sums, move, buffer, (row, column)) for move in ("load", "clear")),
        )

    def store(self, buffer: k.Buffer, row: Scalar, column: Scalar) -> None:
        move_sums("store", buffer, (row, column))


class Watch:
    """Remembers whether any of the words that it has seen holds a small number."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.flags = lanes, k.local(lanes, dtypes.uint32)
        self.flags[0] = k.filled(0, dtypes.uint32, lanes)

    def see(self, words: k.Value) -> None:
        """In each half, one sum carries into the sign unless it is zero, and one unless it is small."""
        sizes = words & 0x7FFF7FFF
        small = (sizes + 0x7FFF7FFF) & ~(sizes + (0x8000 - _LEAST_BITS) * 0x10001)
        self.flags[0] = self.flags.vector(0, words.lanes) | small

    def search(self, words: k.Buffer, rows: Scalar, length: Scalar, top: Scalar = 0) -> None:
        """Sees the first `length` words of some `rows`, which are the buffer's first axis."""
        words = words.reshape(words.extents[0], extents.size(words.extents[1:]))
        whole, left = divmod(length, self.lanes)
        for row in k.serial(top, top + rows):
            for vector in k.serial(whole):
                self.see(words.vector((row, vector * self.lanes), self.lanes))
            self.see(
                k.vector_of(lambda lane: words[row, length - left + lane], words.dtype, self.lanes, left)
            )


def with_fma(watch: Watch | None, multiply: Callable[[Any], None]) -> None:
    """Calls `multiply` with the quickest multiply-add that is right for what has been seen."""
    if watch is None:
        return multiply(k.fma)
    small = any_lane(watch.flags.vector(0, watch.lanes) & 0x80008000 != 0)
    quickest = matrix_dot if "core_product" in k.target().features else dot
    return k.branch(small, lambda: multiply(careful_dot), lambda: multiply(quickest))


def tile_for(fma: Any, rows: int, vectors: int, lanes: int, dtype: DType) -> Tile:
    return MatrixTile() if fma is matrix_dot else Tile(rows, vectors, lanes, dtype)
