"""A GPU's memory, kept by size for reuse."""

import contextlib
from collections import defaultdict
from collections.abc import Callable

_SMALLEST = 512
# A block's size keeps this many leading bits, so that near sizes share blocks and at most 1/16 is wasted.
_SIZE_BITS = 5


class Block:
    """Memory of ours, which goes back to its free list when the last reference goes."""

    __slots__ = ("__weakref__", "_free", "address", "size")
    borrowed = False

    def __init__(self, address: int, size: int, free: list[int]) -> None:
        self.address, self.size, self._free = address, size, free

    def __del__(self) -> None:
        self._free.append(self.address)


class Pool:
    """Takes memory from the driver as it is needed, and keeps it by size."""

    def __init__(self, take: Callable[[int], int], give_back: Callable[[int], object]) -> None:
        self._take, self._give_back = take, give_back
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def shelf(self, size: int) -> tuple[int, list[int]]:
        """The size of the blocks that serve a request, and the free ones."""
        size = _SMALLEST if size <= _SMALLEST else size + -size % (1 << (size.bit_length() - _SIZE_BITS))
        return size, self._free[size]

    def allocate(self, size: int) -> Block:
        size, free = self.shelf(size)
        try:
            return Block(free.pop(), size, free)
        except IndexError:
            return Block(self._take(size), size, free)

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(free) for size, free in self._free.items())

    def empty(self) -> None:
        for free in self._free.values():
            with contextlib.suppress(IndexError):  # An allocator in another thread may take the last one.
                while True:
                    self._give_back(free.pop())
