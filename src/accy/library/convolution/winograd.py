"""Winograd's F(2x2, 3x3), which convolves with 16 multiplications for every 36.

Each *square* of 2x2 results comes from 4x4 inputs. Inputs and filters are transformed into 16 *terms*, each
term is summed over the channels as a matrix product, and the sums are transformed back. The filters' gradient
is the same read backwards. The transforms only add and halve, so the error is about that of the plain sum.

They also subtract, and would make NaN of an infinity. So what is not finite is summed again, plainly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from accy.base.extents import Extent, ceil_div
from accy.kernel import Value
from accy.library.convolution.query import Convolution

TERMS, TAPS = 16, 9

T = TypeVar("T")


class Transform(NamedTuple):
    side: int
    along_line: Callable[..., Sequence[Any]]

    def __call__(self, at: Callable[[int, int], T]) -> list[T]:
        """Transforms the columns and then the rows of `at(i, j)`, and lists the result by rows."""
        columns = [self.along_line(*(at(i, j) for i in range(self.side))) for j in range(self.side)]
        return [x for row in zip(*columns, strict=True) for x in self.along_line(*row)]


FROM_INPUTS = Transform(4, lambda a, b, c, d: (a - c, b + c, c - b, b - d))
FROM_WEIGHTS = Transform(3, lambda a, b, c: (a, (a + c + b) * 0.5, (a + c - b) * 0.5, c))
TO_RESULTS = Transform(4, lambda a, b, c, d: (a + b + c, b - c - d))
FROM_RESULTS = Transform(2, lambda a, b: (a, a + b, a - b, -b))
TO_WEIGHTS = Transform(4, lambda a, b, c, d: (a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d))


def applies(query: Convolution) -> bool:
    return [(w.size, w.stride, w.dilation) for w in query.windows] == [(3, 1, 1)] * 2


def squares(images: Extent, height: Extent, width: Extent) -> list[Extent]:
    """How many cover so many results, along each axis."""
    return [images, ceil_div(height, 2), ceil_div(width, 2)]


def poison(results: Sequence[Value]) -> Value:
    """Zero in the lanes where all are finite, and NaN in the others."""
    return sum((x * 0.0 for x in results[1:]), results[0] * 0.0)
