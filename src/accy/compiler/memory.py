"""The buffers of a plan, and the sharing of one arena among those that are never needed at once."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accy.backends.plan import ALIGNMENT, Slot
from accy.base import extents
from accy.base.extents import Extent, estimate
from accy.kernel.hardware import Target


@dataclass(eq=False)
class Allocation:
    """A buffer that is needed from one step of the plan to another."""

    nbytes: Extent
    first: int = 0
    last: int = 0
    slot: Slot | None = None
    users: int = 0
    """A bit for each step that touches it."""
    after: int = 0
    """The same for the steps that its first writer waits for."""
    ready: int = 0
    """And for its writers so far, with all that they wait for."""


class Place(NamedTuple):
    """Where a value is: so many elements into an allocation."""

    allocation: Allocation
    offset: Extent = 0


# A GPU runs small kernels side by side unless they share a buffer, so it is worth this much not to share.
_SPARE_GPU_BYTES = 16 * 2**20


class _Hole(NamedTuple):
    """A free part of the arena, in units of the alignment, and the steps that have used it."""

    start: Extent
    size: Extent
    users: int


def lodge_in_outputs(
    allocations: Sequence[Allocation], outputs: Sequence[Allocation], target: Target
) -> None:
    """An output's buffer first serves one intermediate of its size, which is finished with in time."""
    guests: dict[Extent, list[Allocation]] = defaultdict(list)
    for allocation in sorted(allocations, key=lambda x: x.last):
        guests[allocation.nbytes].append(allocation)
    for output in sorted(outputs, key=lambda x: x.first):
        alike = guests[output.nbytes]
        latest = bisect.bisect_left(alike, output.first, key=lambda x: x.last) - 1
        if latest >= 0 and not (target.gpu and alike[latest].users & ~output.after):
            alike.pop(latest).slot = output.slot


def share_arena(allocations: Sequence[Allocation], target: Target) -> Extent:
    """Gives an arena slot to each allocation, in order of first use, and says how large the arena is.

    An allocation takes the smallest hole that it fits, or else the end of the arena. While a GPU has bytes
    to spare, it takes no hole that would make its writer wait for an unrelated kernel.
    """
    spare = _SPARE_GPU_BYTES if target.gpu else 0
    end: Extent = 0
    holes: list[_Hole] = []
    busy: list[tuple[int, int, _Hole]] = []
    for number, allocation in enumerate(allocations):
        while busy and busy[0][0] < allocation.first:
            _release(heapq.heappop(busy)[2], holes)
        needed, unrelated = extents.ceil_div(allocation.nbytes, ALIGNMENT), ~allocation.after * (spare > 0)
        usable = [hole for hole in holes if not hole.users & unrelated]
        fitting = (hole for hole in usable if extents.at_most(needed, hole.size))
        last = next((hole for hole in usable if hole.start + hole.size == end), _Hole(end, 0, 0))
        hole = min(fitting, key=lambda hole: estimate(hole.size), default=last)
        holes[:] = [other for other in holes if other is not hole]
        if not extents.at_most(needed, hole.size):
            hole = hole._replace(size=extents.maximum(needed, hole.size))
            end, spare = hole.start + hole.size, spare - estimate(allocation.nbytes)
        elif needed != hole.size:
            holes.append(_Hole(hole.start + needed, hole.size - needed, hole.users))
            hole = hole._replace(size=needed)
        allocation.slot = Slot("arena", hole.start * ALIGNMENT)
        heapq.heappush(busy, (allocation.last, number, hole._replace(users=allocation.users)))
    return end * ALIGNMENT


def _release(freed: _Hole, holes: list[_Hole]) -> None:
    for hole in list(holes):
        for lower, upper in ((hole, freed), (freed, hole)):
            if lower.start + lower.size == upper.start:
                holes.remove(hole)
                freed = _Hole(lower.start, lower.size + upper.size, lower.users | upper.users)
                break
    holes.append(freed)
