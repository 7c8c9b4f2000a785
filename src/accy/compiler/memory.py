"""The buffers of a plan, and the sharing of one arena among those that are never needed at once."""

from __future__ import annotations

import heapq
import itertools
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


class Place(NamedTuple):
    """Where a value is: so many elements into an allocation."""

    allocation: Allocation
    offset: Extent = 0


# A GPU runs small kernels side by side unless they share a buffer, so it is worth this much not to share.
_SPARE_GPU_BYTES = 16 * 2**20

# A region more than so many times too large is left free for an allocation that needs it.
_MOST_WASTE = 4


def share_arena(allocations: Sequence[Allocation], target: Target) -> Extent:
    """Gives an arena slot to each allocation, in order of first use, and says how large the arena is.

    An allocation takes over a free region of about its size: on a CPU the one freed last, which is still in
    cache, and on a GPU the one freed first.
    """
    spare = _SPARE_GPU_BYTES if target.gpu else 0
    sizes: list[Extent] = []
    regions, free = {}, []
    busy: list[tuple[int, int]] = []
    for allocation in allocations:
        while busy and busy[0][0] < allocation.first:
            free.append(heapq.heappop(busy)[1])
        needed = extents.ceil_div(allocation.nbytes, ALIGNMENT)
        spare -= estimate(allocation.nbytes)
        preferred = free if target.gpu else reversed(free)
        candidates = preferred if spare < 0 else ()
        region = next((region for region in candidates if _suits(sizes[region], needed)), len(sizes))
        if region == len(sizes):
            sizes.append(needed)
        else:
            free.remove(region)
            sizes[region] = extents.maximum(sizes[region], needed)
        regions[allocation] = region
        heapq.heappush(busy, (allocation.last, region))
    starts = [0, *itertools.accumulate(sizes)]
    for allocation, region in regions.items():
        allocation.slot = Slot("arena", starts[region] * ALIGNMENT)
    return starts[-1] * ALIGNMENT


def _suits(size: Extent, needed: Extent) -> bool:
    comparable = extents.at_most(needed, size) or extents.at_most(size, needed)
    return comparable and estimate(size) <= _MOST_WASTE * estimate(needed)
