"""How a kernel's work maps to blocks and threads: stated in the body, or apart from it by a schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from accy.base import extents
from accy.base.extents import Shape
from accy.kernel.builder import current, error, target
from accy.kernel.control import below, loop, serial, vectorized
from accy.kernel.values import Scalar, index, lift, minimum

MOST_THREADS = 1024


def _coordinates(level: str, shape: Shape) -> Any:
    grid, count = current().grid, extents.size(shape)
    declared, symbol = grid.setdefault(level, (count, extents.symbol(f"%{level}", 0, count - 1)))
    if declared != count:
        raise error(f"this kernel already has {declared} {level}s, but {count} are asked for here")
    coordinates = tuple(map(lift, extents.unflatten(symbol, shape)))
    return coordinates[0] if len(shape) == 1 else coordinates


def blocks(*shape: Scalar) -> Any:
    """States the grid of blocks, and gives this block's place in it. The last axis varies fastest."""
    return _coordinates("block", tuple(map(index, shape)))


def threads(*shape: int) -> Any:
    """States the threads of a block, and gives this thread's place among them."""
    if not all(type(length) is int for length in shape) or extents.size(shape) not in range(
        1, MOST_THREADS + 1
    ):
        raise error(f"a block has 1 to {MOST_THREADS} threads, known at compile time, but got {shape}")
    return _coordinates("thread", shape)


class Schedule(Protocol):
    def distribute(self, shape: tuple[Scalar, ...]) -> Iterator[tuple[Scalar, ...]]:
        """Opens the loops and guards that give each point of `shape` to one thread, and yields the point."""


@dataclass(frozen=True)
class thread_blocks:
    """A point for each GPU thread, `size` to a block. A CPU runs neighbouring points as SIMD lanes."""

    size: int = 256

    # Enough points for a CPU block to outweigh the cost of handing it to a core.
    _CPU_POINTS = 16384

    def distribute(self, shape: tuple[Scalar, ...]) -> Iterator[tuple[Scalar, ...]]:
        lengths = tuple(map(index, shape))
        if target().gpu:
            count = extents.size(lengths)
            for point in below(
                blocks(extents.ceil_div(count, self.size)) * self.size + threads(self.size), count
            ):
                yield tuple(map(lift, extents.unflatten(index(point), lengths)))
            return
        rows, columns = extents.size(lengths[:-1]), lengths[-1]
        height, width = max(1, self._CPU_POINTS // max(1, extents.estimate(columns))), self._CPU_POINTS
        down, across = blocks(extents.ceil_div(rows, height), extents.ceil_div(columns, width))
        for row in serial(down * height, minimum((down + 1) * height, rows)):
            outer = map(lift, extents.unflatten(index(row), lengths[:-1]))
            leading = tuple(outer)
            for column in vectorized(minimum(width, shape[-1] - across * width), target().lanes(4)):
                yield (*leading, across * width + column)


@loop
def parallel(*shape: Scalar) -> Iterator[Any]:
    """Independent iterations over a domain, which the kernel's schedule maps to the hardware."""
    schedule: Schedule = current().schedule or thread_blocks()
    for point in schedule.distribute(tuple(lift(index(length)) for length in shape)):
        yield point[0] if len(shape) == 1 else point
