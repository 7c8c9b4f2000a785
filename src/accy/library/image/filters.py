"""The filters for one axis of an image: which old pixels make each new one, and with what weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.base.extents import Extent, estimate

GAUSSIAN_REACH = 4
"""In standard deviations, as in SciPy."""


@dataclass(frozen=True, eq=False)
class Filter:
    old: Extent
    new: Extent
    weights: np.ndarray
    """Of shape (taps,) for a centred window that slides along, with edges clamped; or else (taps, new)."""
    starts: np.ndarray | None = None
    """Unless the window slides, the old pixel of each new one's first tap. They never fall."""

    @property
    def taps(self) -> int:
        return len(self.weights)

    @property
    def slides(self) -> bool:
        return self.starts is None

    @property
    def is_identity(self) -> bool:
        return self.slides and self.taps == 1

    @property
    def pixels(self) -> np.ndarray:
        """The old pixel of every tap, in the shape (taps, new). The lengths must be ints."""
        starts = np.arange(estimate(self.new)) - self.taps // 2 if self.starts is None else self.starts
        return (starts + np.arange(self.taps)[:, None]).clip(0, estimate(self.old) - 1)

    def tables(self, dtype: np.dtype) -> list[np.ndarray]:
        """The weights and the starts, for a kernel."""
        starts = np.zeros(1) if self.starts is None else self.starts
        return [self.weights.astype(dtype), starts.astype(np.int32 if starts.max() < 2**31 else np.int64)]

    def reach(self, count: int) -> int:
        """The most old pixels that so many neighbouring new ones span."""
        if self.starts is None:
            return count + self.taps - 1
        lasts = np.minimum(np.arange(len(self.starts)) + count, len(self.starts)) - 1
        return int((self.starts[lasts] - self.starts).max()) + self.taps

    def transposed(self) -> "Filter":
        """From the new pixels back to the old ones, as a gradient goes."""
        pixels, old = self.pixels, np.arange(estimate(self.old))
        first, stop = np.searchsorted(pixels[-1], old), np.searchsorted(pixels[0], old, "right")
        new, weights = np.arange(pixels.shape[1]), self.weights.reshape(self.taps, -1)
        return _tabulated(len(new), first, (stop - first).max(), new, pixels, weights)


def _tabulated(
    old: int, starts: np.ndarray, taps: int, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Filter:
    """The Filter that adds `weights` of `sources` to `targets`, with its windows kept within `old`."""
    table = np.zeros((min(taps, old), len(starts)))
    starts = starts.clip(0, old - len(table))
    np.add.at(table, (sources - starts[targets], targets), weights)
    return Filter(old, len(starts), table, starts)


def for_axis(function: str, length: Extent, value: Any, antialias: bool, transposed: bool) -> Filter:
    """`value` is the standard deviation of a blur, or the length that the axis comes to have."""
    if function == "gaussian_blur":
        found = _gaussian(length, value)
    else:
        found = _triangle(value, length, antialias) if transposed else _triangle(length, value, antialias)
    return found.transposed() if transposed and not found.is_identity else found


def _gaussian(length: Extent, deviation: float) -> Filter:
    radius = int(GAUSSIAN_REACH * deviation + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2) if radius else np.ones(1)
    return Filter(length, length, weights / weights.sum())


def _triangle(old: Extent, new: Extent, antialias: bool) -> Filter:
    """Linear interpolation between pixel centres at halves."""
    if old == new:
        return Filter(old, new, np.ones(1))
    assert isinstance(old, int) and isinstance(new, int)
    reach = max(old / new, 1) if antialias else 1
    centres = (np.arange(new) + 0.5) * (old / new) - 0.5
    pixels = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    weights = np.maximum(1 - abs(pixels - centres) / reach, 0) * ((pixels >= 0) & (pixels < old))
    pixels, weights = (table[weights.any(axis=1)] for table in (pixels, weights))
    sources = pixels.clip(0, old - 1)
    return _tabulated(old, pixels[0], len(pixels), sources, np.arange(new), weights / weights.sum(axis=0))
