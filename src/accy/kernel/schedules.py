"""How a kernel's work maps to blocks and threads: stated in the body, or apart from it by a Schedule."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.errors import KernelError
from accy.base.extents import Extent, Shape, ceil_div
from accy.kernel.builder import current, error
from accy.kernel.values import Scalar, index, lift

MOST_THREADS = 1024

BLOCK_WORK = 2**17
"""Operations times elements for a CPU block: a few microseconds, which outweighs handing it to a core."""

_FEW_BLOCKS = 8
"""With more blocks than this for each core, one more or fewer hardly shows."""

_POWERS_OF_TWO = [1 << n for n in range(7)]


@dataclass(frozen=True)
class Schedule:
    """How the loops of `tiling` and `sharing` run. What is None is chosen from the body and the shapes."""

    threads: int | None = None
    """The threads of a GPU block."""
    tile: tuple[int, ...] | None = None
    """The points that a block takes along the last axes of the domain."""
    lanes: int | None = None
    """The neighbouring points that a thread runs as one vector."""
    unrolled: int | None = None
    """The vectors that a thread runs in one pass of its loop."""

    def __post_init__(self) -> None:
        for name, found, allowed, wording in (
            ("threads", [self.threads], range(1, MOST_THREADS + 1), f"from 1 to {MOST_THREADS}"),
            ("tile", self.tile or (), range(1, 2**31), "positive"),
            ("lanes", [self.lanes], _POWERS_OF_TWO, "a power of two up to 64"),
            ("unrolled", [self.unrolled], range(1, 65), "from 1 to 64"),
        ):
            if not all(n is None or (type(n) is int and n in allowed) for n in found):
                raise KernelError(f"a schedule's {name} must be {wording}, but got {getattr(self, name)!r}")

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{k}={v}' for k, v in vars(self).items() if v is not None)})"

    def split(self, *tile: int) -> Schedule:
        return dataclasses.replace(self, tile=tile)

    def vectorize(self, lanes: int) -> Schedule:
        return dataclasses.replace(self, lanes=lanes)

    def unroll(self, count: int) -> Schedule:
        return dataclasses.replace(self, unrolled=count)


def schedule() -> Schedule:
    """That of the kernel being built."""
    return current().schedule or Schedule()


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def even(length: Extent, pieces: int, unit: int, most: int) -> Extent:
    """The size, a multiple of `unit` up to `most`, that cuts `length` evenly into a multiple of `pieces`.

    Where `length` is a range, that holds at its short end. Longer ones get more pieces of the largest size.
    """
    most = max(1, most // unit)
    pieces *= max(1, ceil_div(extents.bounds(length)[0], pieces * most * unit))
    return extents.maximum(extents.minimum(ceil_div(length, pieces * unit), most), 1) * unit


def block_share(each: Any, count: Extent, cores: int, unit: int = 1) -> Any:
    """How many of `count` a CPU block takes: about `each`, in whole units, and as many on every core."""
    most = ceil_div(each, unit) * unit
    if isinstance(each, int) and isinstance(count, int) and each < count <= each * _FEW_BLOCKS * cores:
        blocks = ceil_div(count, each)
        return even(count, blocks if blocks < cores else blocks + -blocks % cores, unit, most)
    return most


def thread_blocks(threads: int = 256) -> Schedule:
    """A schedule with so many threads to a GPU block. Go on with `.split`, `.vectorize` and `.unroll`."""
    return Schedule(threads)


def coordinates(level: str, shape: Shape) -> tuple[Scalar, ...]:
    """States how many blocks or threads there are, and gives this one's place among them."""
    builder, count = current(), extents.size(shape)
    declared, symbol = builder.grid.setdefault(level, (count, extents.symbol(f"%{level}", 0, count - 1)))
    if declared != count:
        raise error(f"this kernel already has {declared} {level}s, but {count} are asked for here")
    if any(atom.text.startswith("%i") for symbol in extents.symbols(count) for atom in extents.atoms(symbol)):
        raise error("the size of the grid may depend on shapes, but not on data, scalars or loop counters")
    if builder.outline is not None:  # Each axis gets a counter of its own, which is easier to reason about.
        counters = [extents.symbol(f"%{level}{shape}{axis}", 0, n - 1) for axis, n in enumerate(shape)]
        builder.outline.setdefault(level, dict(zip(counters, shape, strict=True)))
        return tuple(0 if n == 1 else lift(counter) for counter, n in zip(counters, shape, strict=True))
    return tuple(map(lift, extents.unflatten(symbol, shape)))


def _stated(level: str, shape: Shape) -> Any:
    if current().scheduled:
        raise error(f"the schedule places this kernel's work, so the body cannot state its {level}s")
    place = coordinates(level, shape)
    return place[0] if len(shape) == 1 else place


def blocks(*shape: Scalar) -> Any:
    """States the grid of blocks, and gives this block's place in it. The last axis varies fastest."""
    return _stated("block", tuple(extents.maximum(index(length), 0) for length in shape))


def threads(*shape: int) -> Any:
    """States the threads of a block, and gives this thread's place among them."""
    if not all(type(n) is int and n > 0 for n in shape) or extents.size(shape) not in range(MOST_THREADS + 1):
        raise error(f"a block has 1 to {MOST_THREADS} threads, known at compile time, but got {shape}")
    return _stated("thread", shape)


def team() -> tuple[Scalar, int]:
    """This thread's number in its block, and how many threads that has."""
    count, symbol = current().grid.get("thread", (1, 0))
    assert isinstance(count, int)
    return lift(symbol) if count > 1 else 0, count
