"""The filters for one axis of an image: which old pixels make each new one, and with what weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.base.extents import Extent

GAUSSIAN_REACH = 4
"""In standard deviations, as in SciPy."""


@dataclass(frozen=True, eq=False)
class Filter:
    old: Extent
    new: Extent
    weights: np.ndarray
    """Of shape (taps,) for a centred window that slides along, with edges clamped; or else (taps, new)."""
    pixels: np.ndarray | None = None
    """Of shape (taps, new), unless the window slides. They rise along both axes."""

    @property
    def taps(self) -> int:
        return len(self.weights)

    @property
    def slides(self) -> bool:
        return self.pixels is None

    @property
    def is_identity(self) -> bool:
        return self.slides and self.taps == 1

    def reach(self, count: int) -> int:
        """The most old pixels that so many neighbouring new ones span."""
        if self.pixels is None:
            return count + self.taps - 1
        last = np.minimum(np.arange(self.pixels.shape[1]) + count, self.pixels.shape[1]) - 1
        return int((self.pixels[-1, last] - self.pixels[0]).max()) + 1

    def transposed(self) -> "Filter":
        """From the new pixels back to the old ones, as a gradient goes. The lengths must be ints."""
        old, new = np.arange(self.old), np.arange(self.new)
        if self.pixels is None:
            pixels = (new + np.arange(self.taps)[:, None] - self.taps // 2).clip(0, self.old - 1)
            return Filter(self.old, self.new, self.weights[:, None], pixels).transposed()
        first, stop = np.searchsorted(self.pixels[-1], old), np.searchsorted(self.pixels[0], old, "right")
        weights = np.zeros(((stop - first).max(), len(old)))
        np.add.at(weights, (new - first[self.pixels], self.pixels), self.weights)
        return Filter(
            self.new, self.old, weights, (first + np.arange(len(weights))[:, None]).clip(0, new[-1])
        )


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
    used = weights.any(axis=1)
    return Filter(old, new, weights[used] / weights.sum(axis=0), pixels[used].clip(0, old - 1))
