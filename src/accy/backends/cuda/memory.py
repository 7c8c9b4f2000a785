"""A card's memory: a caching allocator, the arena for intermediates, and memory lent by other libraries.

All work runs in one stream, so a block may be handed out again the moment that it is dropped: whatever
still uses it is ahead in the stream.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from typing import Any

from accy.backends.cuda.driver import Context, checked, cuda
from accy.backends.pool import Block, Pool


def _pool(take: Callable[[int], Any], give_back: Callable[[int], Any]) -> Pool:
    return Pool(lambda size: int(checked(take(size))), lambda address: checked(give_back(address)))


class Loan:
    """Another library's memory. Its owner outlives it, until the kernels that may still read it are done."""

    __slots__ = ("__weakref__", "_ended", "address", "owner")
    borrowed = True

    def __init__(self, address: int, owner: object, ended: list[object]) -> None:
        self.address, self.owner, self._ended = address, owner, ended

    def __del__(self) -> None:
        self._ended.append(self.owner)


class Memory:
    """Use it inside the context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._pool = _pool(cuda.cuMemAlloc, cuda.cuMemFree)
        self.pinned = _pool(cuda.cuMemAllocHost, cuda.cuMemFreeHost)
        """Host memory that kernels can use, at the same addresses."""
        self._arena: Block | None = None
        self._ended: list[object] = []
        self._returning: deque[tuple[Any, list[object]]] = deque()

    def allocate(self, size: int) -> Block:
        try:
            return self._pool.allocate(size)
        except MemoryError:
            self.release_unused()
        try:
            return self._pool.allocate(size)
        except MemoryError:
            free, total = checked(cuda.cuMemGetInfo())
            raise MemoryError(
                f"cannot allocate {size:,} bytes on the GPU, which has {free:,} free of {total:,}"
            ) from None

    def allocator(self, size: int) -> Callable[[], Block]:
        """Gives blocks of one size, and may be called outside the context."""
        size, free = self._pool.shelf(size)

        def allocate() -> Block:
            try:
                return Block(free.pop(), size, free)
            except IndexError:
                with self.context:
                    return self.allocate(size)

        return allocate

    def release_unused(self) -> None:
        self._arena = None
        gc.collect()
        checked(cuda.cuStreamSynchronize(self.context.stream))
        self.return_loans(idle=True)
        self._pool.empty()

    def arena(self, size: int) -> Block:
        """Scratch memory for one call. Calls run one after another, so they all share it."""
        if self._arena is None or self._arena.size < size:
            self._arena = None
            self._arena = self.allocate(size)
        return self._arena

    def borrow(self, address: int, owner: object) -> Loan:
        self.return_loans(idle=False)
        return Loan(address, owner, self._ended)

    def return_loans(self, idle: bool) -> None:
        """Lets go of the owners that no work in flight can be using. `idle` says that there is none."""
        owners = [self._ended.pop() for _ in range(len(self._ended))]
        if owners and not idle:
            self._returning.append((self.context.event(self.context.stream), owners))
        while self._returning and cuda.cuEventQuery(self._returning[0][0])[0] == cuda.CUresult.CUDA_SUCCESS:
            checked(cuda.cuEventDestroy(self._returning.popleft()[0]))
