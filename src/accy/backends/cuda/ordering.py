"""Which launches must wait for which, from the bytes that they read and write."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from accy.backends.plan import Launch
from accy.base.extents import Extent

Place = tuple[str, int]
"""A kind of Slot, and a byte of the arena or the number of a whole buffer."""


class Access(NamedTuple):
    start: Place
    stop: Place
    writes: bool


def accesses(launch: Launch, evaluate: Callable[[Extent], int]) -> list[Access]:
    found = []
    for (kind, at), memory in zip(launch.buffers, launch.kernel.buffers, strict=True):
        start, size = evaluate(at), evaluate(memory.size * memory.dtype.itemsize) if kind == "arena" else 1
        found.append(Access((kind, start), (kind, start + size), memory.writable))
    return found


def prerequisites(launches: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each launch, the fewest earlier ones that it must follow so that the result is as if in order."""
    cuts = sorted({place for touched in launches for access in touched for place in access[:2]})
    # Sets of launches are bit masks. Between each two cuts: the last writer, and the readers since.
    writer, readers = [0] * len(cuts), [0] * len(cuts)
    ancestors: list[int] = []
    needs: list[list[int]] = []
    for number, touched in enumerate(launches):
        own, conflicts = 1 << number, 0
        for start, stop, writes in touched:
            for cell in range(bisect_left(cuts, start), bisect_left(cuts, stop)):
                conflicts |= writer[cell] | (readers[cell] if writes else 0)
                writer[cell], readers[cell] = (own, 0) if writes else (writer[cell], readers[cell] | own)
        ancestors.append(own)
        needs.append([])
        while uncovered := conflicts & ~ancestors[number]:
            latest = uncovered.bit_length() - 1
            needs[number].append(latest)
            ancestors[number] |= ancestors[latest]
    return needs
