"""What a case is: a function from a library and some lengths to the work to time."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Lengths = tuple[int, ...]

CASES: dict[str, Case] = {}


@dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    """Gives an array or a tuple of arrays, on the device."""
    reads: int = 0
    """The bytes that a call cannot avoid reading. The bytes of its results are added to these."""
    flops: int = 0


@dataclass(frozen=True)
class Case:
    make: Callable[..., Work | None]
    small: Lengths
    large: Lengths
    large_on_gpu: Lengths | None = None
    dtype: str = "float32"
    """The type of the inputs, which also sets the tolerance and the FLOP peak."""
    answer: str = "numpy"
    """The library whose run in float64 every result is checked against."""
    checked: Callable[[Any], Any] = lambda result: result
    """What is compared of each result, where the libraries cannot agree on its elements."""
    tolerance: float | None = None
    """When not that of `dtype`."""
    libraries: tuple[str, ...] | None = None
    """The only libraries to time, when not the usual ones. The first is measured against the rest."""
    libraries_on_gpu: tuple[str, ...] | None = None

    @property
    def subject(self) -> str:
        return self.libraries[0] if self.libraries else "accy"

    @property
    def group(self) -> str:
        return self.make.__module__.rpartition(".")[2]

    def lengths(self, size: str, device: str, draws: random.Random) -> Lengths:
        """The lengths that `size` stands for: small, large, random, or lengths such as 100x300."""
        large = self.large if device == "cpu" else self.large_on_gpu or self.large
        match size:
            case "small":
                return self.small
            case "large":
                return large
            case "random":
                ranges = zip(self.small, large, strict=True)
                return tuple(round(math.exp(draws.uniform(math.log(a), math.log(b)))) for a, b in ranges)
        return tuple(map(int, size.split("x")))


def case(name: str = "", **fields: Any) -> Callable[[Callable[..., Work | None]], Callable[..., Work | None]]:
    """Registers the decorated function as a Case, by default under its own name."""

    def register(make: Callable[..., Work | None]) -> Callable[..., Work | None]:
        CASES[name or make.__name__] = Case(make, **fields)
        return make

    return register
