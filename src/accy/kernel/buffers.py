"""Shaped views of memory inside a kernel: its parameters, shared memory and private arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import REDUCTIONS
from accy.base.extents import Extent, Shape
from accy.kernel.builder import current, error
from accy.kernel.ir import Address, Memory, Need
from accy.kernel.values import Scalar, Value, as_dtype, convert, index, lift, natural_dtype, operand

PRIVATE_BYTES = 64 * 1024
"""The largest private array. Such arrays live on a thread's stack, which is small."""

MOST_LANES = 1024

SUBGROUP = 32
"""The threads that shuffle among themselves: a GPU's warp. Other targets emulate it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense, row-major array that starts at `offset` in its memory."""

    memory: Memory
    extents: Shape
    offset: Extent = 0

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def shape(self) -> tuple[Scalar, ...]:
        return tuple(map(lift, self.extents))

    def address(self, at: Any) -> Address:
        return self._access(at, 1)[0]

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> Scalar:
        return lift(extents.size(self.extents))

    @property
    def _name(self) -> str:
        return self.memory.name or f"a {'local' if self.memory.space == 'private' else 'shared'} array"

    def __iter__(self) -> NoReturn:
        raise error(
            f"a kernel loops over indices, as in `for i in range({self.memory.name or 'x'}.shape[0])`"
        )

    def _access(self, at: Any, lanes: int, writes: bool = False) -> tuple[Address, dict[str, Any]]:
        """Where `lanes` elements from `at` on are, and the attributes that an op on them takes."""
        if writes and not self.memory.writable:
            raise error(
                f"{self.memory.name or 'this buffer'} is an input; annotate it with k.Out to write to it"
            )
        coordinates = [index(x) for x in (at if isinstance(at, tuple) else (at,))]
        if len(coordinates) != len(self.extents):
            raise error(f"a buffer of shape {self.extents} cannot take {len(coordinates)} indices")
        address = Address(self.memory, self.offset + extents.flatten(coordinates, self.extents))
        if writes and self.memory.space == "global" and not current().scheduled:
            current().unscheduled_write = current().location
        if not current().notes_needs:
            return address, {}
        needs = [
            Need(
                i, 0, n - (lanes if axis == self.ndim - 1 else 1), f"the index on axis {axis} of {self._name}"
            )
            for axis, (i, n) in enumerate(zip(coordinates, self.extents, strict=True))
        ]
        if not (
            extents.at_most(self.offset + extents.size(self.extents), self.memory.size)
            and (needs or lanes == 1)
        ):
            needs.append(Need(address.offset, 0, self.memory.size - lanes, f"the position in {self._name}"))
        return address, {"needs": tuple(needs)}

    def reshape(self, *shape: Scalar) -> Buffer:
        if any(type(length) is int and length < 0 for length in shape):
            raise error(f"the lengths of a reshape must not be negative, but got {shape}")
        return Buffer(self.memory, tuple(map(index, shape)), self.offset)

    def __getitem__(self, at: Any) -> Value:
        return self.vector(at, 1)

    def vector(self, at: Any, lanes: int) -> Value:
        """The `lanes` consecutive elements from `at` on."""
        if type(lanes) is not int or not 1 <= lanes <= MOST_LANES:
            raise error(f"a vector has 1 to {MOST_LANES} lanes, known at compile time, but got {lanes!r}")
        address, attributes = self._access(at, lanes)
        return Value(current().value("load", self.dtype, lanes, address, **attributes))

    def __setitem__(self, at: Any, value: Scalar) -> None:
        """Stores a scalar, or a vector's lanes from `at` on, converted to the buffer's dtype."""
        value = convert(value, self.dtype)
        address, attributes = self._access(at, value.lanes, writes=True)
        current().effect("store", address, value.operand, lanes=value.lanes, **attributes)

    def atomic(self, combine: str, at: Any, value: Scalar) -> Value:
        """Indivisibly combines `value` into one element, and gives what was there before."""
        if combine not in REDUCTIONS or self.memory.space == "private":
            raise error(f"an atomic applies one of {REDUCTIONS} to global or shared memory")
        if self.dtype == dtypes.bool_:  # Their sum is `or` and their product `and`, as in NumPy.
            combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
        (address, attributes), x = self._access(at, 1, writes=True), operand(value, self.dtype)
        if "add_vectors" in current().target.features and self.memory.space == "global":
            attributes["whole"] = (combine, self.dtype) == ("add", dtypes.float32)
        return Value(current().value("atomic", self.dtype, 1, address, x, combine=combine, **attributes))

    def peek(self, at: Any) -> Value:
        """One element as the atomics of other blocks have left it, where a plain load may be cached."""
        address, attributes = self._access(at, 1)
        return Value(current().value("peek", self.dtype, 1, address, **attributes))

    def prefetch(self, at: Any) -> None:
        prefetch(self.address(at))


def parameter(dtype: DType, shape: Shape, writable: bool = False, name: str = "") -> Buffer:
    """Adds a buffer to the kernel's parameters."""
    memory = Memory("global", dtype, extents.size(shape), writable, name)
    current().buffers.append(memory)
    return Buffer(memory, shape)


def shared(shape: int | tuple[int, ...], dtype: DType) -> Buffer:
    """An unwritten array that the threads of a block share. On a CPU it is the core's scratch space."""
    shape = _static(shape)
    memory = Memory("shared", as_dtype(dtype), extents.size(shape))
    current().shared.append(memory)
    return Buffer(memory, shape)


def local(shape: int | tuple[int, ...], dtype: DType) -> Buffer:
    """An unwritten array of the thread's own. It stays in registers if all its indices are compile-time."""
    shape, dtype = _static(shape), as_dtype(dtype)
    memory = Memory("private", dtype, extents.size(shape))
    if not extents.at_most(memory.size * dtype.itemsize, PRIVATE_BYTES):
        raise error(f"a local array holds at most {PRIVATE_BYTES} bytes, but this is {dtype}{list(shape)}")
    current().effect("declare", Address(memory, 0))
    return Buffer(memory, shape)


def _static(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple) else (shape,)
    shape = tuple(n.__index__() if isinstance(n, Value | np.integer) else n for n in lengths)
    if not all(type(length) is int and length >= 0 for length in shape):
        raise error(f"the shape of a shared or local array must be known at compile time, but got {shape}")
    return shape


def prefetch(address: Address) -> None:
    """A hint that an address is about to be read. It may lie outside its buffer."""
    current().effect("prefetch", address)


def keep_resident(blocks: int) -> None:
    """A hint to use so few registers that this many blocks fit one multiprocessor of a GPU."""
    if "keep_resident" in current().target.features:
        current().effect("keep_resident", blocks=blocks)


def barrier() -> None:
    """Waits until every thread of the block is here; each then sees what the others wrote."""
    current().effect("barrier")


def require_own_threads() -> None:
    if current().scheduled:
        raise error("this is for a kernel that states its threads with k.threads; here use sum, min or max")


def shuffle(value: Scalar, source: Scalar) -> Value:
    """`value` as the subgroup's thread number `source % 32` has it. All its threads must take part."""
    require_own_threads()
    value = convert(value, natural_dtype(value))
    return Value(current().value("shuffle", value.dtype, 1, value.operand, operand(source, dtypes.int32)))
