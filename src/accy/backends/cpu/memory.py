"""Host buffers, kept for reuse: fresh pages would cost more than most kernels that fill them."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from accy.backends.plan import ALIGNMENT

IDLE_BYTES = 2 * 2**30
"""The most memory kept in large unused buffers."""

_LARGE = 2**16
_SMALL_KEPT = 1024

Block = tuple[int, np.ndarray]


class Shelf:
    """The unused blocks of one size. Its list is shared among threads through atomic operations alone."""

    __slots__ = ("blocks", "room", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks: list[Block] = []
        self.room = 0
        """How many large blocks it may keep without adding up what all the shelves keep."""

    def fresh(self) -> Block:
        try:
            memory = np.empty(self.size + ALIGNMENT, np.uint8)  # NumPy asks for huge pages.
        except MemoryError:
            empty_cache()
            memory = np.empty(self.size + ALIGNMENT, np.uint8)
        address = memory.ctypes.data
        skipped = -address % ALIGNMENT
        return address + skipped, memory[skipped:]

    def put_large(self, block: Block, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # The module's names may be gone.
            return
        if len(self.blocks) < self.room or self._widened():
            self.blocks.append(block)

    def _widened(self) -> bool:
        """Makes room for one more block: from what other shelves do not use, or else by emptying them."""

        def fits() -> bool:
            return self.size + sum(shelf.size * shelf.room for shelf in _large) <= IDLE_BYTES

        if not fits():
            for shelf in _large:
                shelf.room = len(shelf.blocks)
            if not fits():
                empty_cache()
        self.room += self.size <= IDLE_BYTES
        return self.size <= IDLE_BYTES


_shelves: dict[int, Shelf] = {}
_large: list[Shelf] = []


@functools.lru_cache(maxsize=4096)
def shelf_for(nbytes: int) -> Shelf:
    """Sizes are rounded up by at most an eighth, so that nearby ones share blocks."""
    step = max(ALIGNMENT, 1 << max(0, nbytes.bit_length() - 4))
    size = max(1, -(-nbytes // step)) * step
    if size not in _shelves:
        _shelves[size] = Shelf(size)
        _large.extend([_shelves[size]] * (size >= _LARGE))
    return _shelves[size]


def empty_cache() -> None:
    for shelf in list(_shelves.values()):
        shelf.blocks.clear()
        shelf.room = 0


class PooledStorage:
    __slots__ = ("address", "block", "shelf")
    borrowed = False

    def __init__(self, shelf: Shelf) -> None:
        try:
            block = shelf.blocks.pop()
        except IndexError:
            self.shelf = None
            block = shelf.fresh()
        self.address, self.block, self.shelf = block[0], block, shelf

    def __del__(self, large: int = _LARGE, kept: int = _SMALL_KEPT) -> None:
        if (shelf := self.shelf) is None:
            return
        if shelf.size >= large:
            shelf.put_large(self.block)
        elif len(shelf.blocks) < kept:
            shelf.blocks.append(self.block)
