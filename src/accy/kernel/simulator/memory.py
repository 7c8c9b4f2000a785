"""Simulated memory, which remembers what has been written and who touched each element last."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from accy.base import dtypes
from accy.base.dtypes import DType

# A stamp names one access: its block, how many barriers that block had passed, and its thread.
_BLOCK_SHIFT, _EPOCH_SHIFT = 32, 10
_THREAD_BITS = (1 << _EPOCH_SHIFT) - 1
_MIRROR = ((1 << 63) - (1 << _BLOCK_SHIFT)) | _THREAD_BITS

_CONFLICTS = {"reads": ("writes", "updates"), "writes": ("reads", "updates"), "updates": ("reads", "writes")}


def stamp(block: np.ndarray, epoch: np.ndarray, thread: np.ndarray) -> np.ndarray:
    return block << _BLOCK_SHIFT | epoch << _EPOCH_SHIFT | thread


class Fault(Exception):
    """What is wrong with one of the elements of an access, and its position among them."""

    def __init__(self, problem: str, position: int) -> None:
        self.problem, self.position = problem, position


class Access(NamedTuple):
    """Flat arrays, with an entry for each element that is touched."""

    at: np.ndarray
    stamps: np.ndarray


class _History:
    """Two witnesses for each element: of the latest accesses, those by the greatest and the least thread.

    If any earlier access is unordered with a new one, one of these is too.
    """

    def __init__(self, size: int) -> None:
        self.greatest, self.least = np.full((2, size), -1)

    def record(self, access: Access) -> None:
        np.maximum.at(self.greatest, access.at, access.stamps)
        np.maximum.at(self.least, access.at, access.stamps ^ _MIRROR)

    def witnesses(self, at: np.ndarray) -> Iterable[np.ndarray]:
        return self.greatest[at], self.least[at] ^ _MIRROR


class Cells:
    """The elements of one Memory: of a buffer, or of all the copies that the blocks or threads have."""

    def __init__(self, data: np.ndarray, written: np.ndarray | None, contended: bool) -> None:
        self.data, self.contended = data, contended
        self.raw = data.view(f"u{data.itemsize}")
        self.written = None if written is None else written.view(self.raw.dtype)
        self.whole = np.ones(data.itemsize, bool).view(self.raw.dtype)[0]
        self.histories: dict[str, _History] = {}

    @classmethod
    def unwritten(cls, size: int, dtype: DType, contended: bool) -> "Cells":
        junk = dtypes.convert(np.nan if dtype in dtypes.FLOATS else -1, dtype)
        return cls(np.full(size, junk), np.zeros(size * dtype.itemsize, bool), contended)

    def read(self, access: Access, kind: str = "reads") -> np.ndarray:
        self._touch(kind, access)
        if self.written is not None:
            _refuse(self.written[access.at] != self.whole, "which nothing has written")
        return self.data[access.at]

    def write(self, access: Access, values: np.ndarray) -> None:
        """Threads may write one element together, if they all write the same bits."""
        raw = values.view(self.raw.dtype)
        self._check("writes", access, self.raw[access.at] != raw)
        self._touch("writes", access)
        self.raw[access.at] = raw
        self._check("writes", access, self.raw[access.at] != raw)
        if self.written is not None:
            self.written[access.at] = self.whole

    def _touch(self, kind: str, access: Access) -> None:
        if self.contended:
            for other in _CONFLICTS[kind]:
                self._check(other, access)
            if kind not in self.histories:
                self.histories[kind] = _History(self.data.size)
            self.histories[kind].record(access)

    def _check(self, kind: str, access: Access, relevant: np.ndarray | bool = True) -> None:
        if kind not in self.histories:
            return
        for earlier in self.histories[kind].witnesses(access.at):
            difference = earlier ^ access.stamps
            unordered = (difference >> _BLOCK_SHIFT != 0) | (difference != 0) & (difference <= _THREAD_BITS)
            racing = unordered & (earlier >= 0) & relevant
            if racing.any():
                other = earlier[racing.argmax()]
                who = f"thread {other & _THREAD_BITS} of block {other >> _BLOCK_SHIFT}"
                _refuse(racing, f"which {who} {kind} with no barrier between them: a data race")


def _refuse(faulty: np.ndarray, problem: str) -> None:
    if faulty.any():
        raise Fault(problem, int(faulty.argmax()))
