"""How an operand is described to Hopper's copy engine, which then fetches whole tiles of it."""

import math
from collections.abc import Sequence
from typing import Any

from accy import kernel as k
from accy.base import extents
from accy.kernel import matrix
from accy.kernel.ir import Address
from accy.library.family import Source, strides


def is_mappable(source: Source, outer: int, inner: int) -> bool:
    """Whether the copy engine can read it: its rows along `inner` are dense, aligned and steadily spaced."""
    start, steps = source.address((0,) * len(source.extents)), strides(source)
    if start is None or not all(step is not None and extents.at_most(0, step) for step in steps):
        return False
    spacings = (start.offset, *steps[:inner], *steps[inner + 1 :])
    unit = k.target().lanes(source.dtype.itemsize)
    if any(extents.multiple(spacing) % unit for spacing in spacings if spacing):
        return False
    # The engine counts in 32 bits. A longer axis, beside 64 elements on the others, fits on no Hopper card.
    least = math.prod(max(1, extents.bounds(length)[0]) for length in source.extents)
    if any(high >= 2**31 and least < 64 * max(1, low) for low, high in map(extents.bounds, source.extents)):
        return False
    return steps[inner] == 1 and steps[outer] != 0


class Mapped:
    """A Source in swizzled tiles of `rows` along `outer`. One warp makes this, and only it may use it."""

    def __init__(self, source: Source, outer: int, inner: int, rows: int, **options: Any) -> None:
        steps: Any = strides(source)
        self.axes = [*(axis for axis in range(len(steps)) if axis not in (outer, inner)), outer, inner]
        self.repeated = [steps[axis] == 0 for axis in self.axes]
        start = source.address((0,) * len(steps))
        assert start is not None
        shape, apart = self._ordered(source.extents, 1), [steps[axis] for axis in self.axes[:-1]]
        self.tiles = matrix.map_tiles(start, shape, apart, rows, **options)

    def _ordered(self, items: Sequence[Any], if_repeated: int) -> list[Any]:
        return [
            if_repeated if flag else items[axis] for axis, flag in zip(self.axes, self.repeated, strict=True)
        ]

    def copy(
        self, to: Address, gate: Address, corner: Sequence[k.Scalar], sharers: range = matrix.ALONE
    ) -> None:
        matrix.copy_tile(to, gate, self.tiles, self._ordered(corner, 0), sharers)
