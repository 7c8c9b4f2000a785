"""What an image kernel is asked to do, and the tables of its filters as it reads them."""

from collections.abc import Callable
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.library.family import Source
from accy.library.image.filters import Filter
from accy.library.windows import accumulate, clamped, nothing


@dataclass(frozen=True)
class Task:
    dtype: DType
    batch: Extent
    down: Filter
    across: Filter
    channels: int

    @property
    def working(self) -> DType:
        return dtypes.promote(self.dtype, dtypes.float32)

    def rounded(self, x: Value) -> Value:
        """Adding 2**23 rounds a mean of bytes to a whole number, and leaves that in the low bits."""
        return (x + 2.0**23).bitcast(dtypes.uint32).astype(dtypes.uint8) if self.dtype == dtypes.uint8 else x


@dataclass(frozen=True)
class Taps:
    """A Filter, with its tables as a kernel reads them."""

    filter: Filter
    weights: Source
    starts: Source

    def tap(self, new: Scalar, number: Scalar, inside: bool = False) -> tuple[Scalar, Scalar]:
        """The weight and the old pixel. Any `new` is harmless, unless its window is said to be `inside`."""
        if self.filter.slides:
            old = new + number - self.filter.taps // 2
            return self.weights[number], old if inside else clamped(old, self.filter.old)
        new = k.minimum(new, k.lift(self.filter.new) - 1)
        start = k.assume(self.starts[new], 0, k.lift(self.filter.old) - self.filter.taps)
        return self.weights[number, new], start + number

    def sums(
        self,
        first: Scalar,
        count: int,
        element: Callable[[Scalar], Scalar],
        inside: bool = False,
        lanes: int = 1,
    ) -> list[Scalar]:
        """So many neighbouring new pixels, from the old ones that `element` gives."""
        dtype = self.weights.dtype
        return accumulate(
            [k.pack([nothing(dtype)] * lanes) if lanes > 1 else nothing(dtype)] * count,
            self.filter.taps,
            lambda offset, number: self.tap(first + offset, number, inside),
            lambda pixel: k.convert(element(pixel), dtype),
        )
