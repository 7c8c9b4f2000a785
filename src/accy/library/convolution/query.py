"""What is asked of the convolution and pooling families."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.library.family import Query
from accy.tensor.node import Type
from accy.tensor.windows import Window, places


@dataclass(frozen=True)
class Convolution(Query):
    """`nn.conv` without a bias. Each of the `groups` takes `channels` channels to `filters` channels."""

    dtype: DType
    batch: Extent
    channels: Extent
    filters: Extent
    lengths: Shape
    windows: tuple[Window, ...]
    groups: Extent = 1
    tf32: bool = False
    channels_last: bool = field(default=False, repr=False)
    """A hint: whether it is a layer among others, between which a GPU keeps the channels last."""

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def is_pointwise(self) -> bool:
        return set(self.windows) == {Window(1)}

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.filters == 1

    @property
    def operands(self) -> tuple[Type, ...]:
        images = (self.batch, self.groups * self.channels, *self.lengths)
        weights = (self.groups * self.filters, self.channels, *(window.size for window in self.windows))
        return Type(self.dtype, images), Type(self.dtype, weights)

    @property
    def results(self) -> tuple[Type, ...]:
        images = (self.batch, self.groups * self.filters, *places(self.lengths, self.windows))
        return (Type(self.dtype, images),)

    @property
    def is_valid(self) -> bool:
        return _are_valid(self.lengths, self.windows)


@dataclass(frozen=True)
class Gradient(Query):
    """That of one of a convolution's operands, from the other and the gradient of its result."""

    dtype: DType
    convolution: Convolution
    of: ClassVar[int]

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.convolution.operands[1 - self.of], *self.convolution.results

    @property
    def results(self) -> tuple[Type, ...]:
        return (self.convolution.operands[self.of],)

    @property
    def is_valid(self) -> bool:
        inner = self.convolution
        return isinstance(inner, Convolution) and inner.dtype == self.dtype and inner.is_valid


class InputGradient(Gradient):
    """The gradient of a strided convolution's input, from its filters and the gradient of its result."""

    of = 0


class FilterGradient(Gradient):
    """The gradient of a convolution's filters, from its input and the gradient of its result."""

    of = 1


@dataclass(frozen=True)
class Pool(Query):
    """`nn.max_pool` or `nn.avg_pool`, as `function` names it."""

    dtype: DType
    function: str
    batch: Extent
    channels: Extent
    lengths: Shape
    windows: tuple[Window, ...]

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.batch, self.channels, *self.lengths)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.batch, self.channels, *places(self.lengths, self.windows))),)

    @property
    def is_valid(self) -> bool:
        return self.function in ("max_pool", "avg_pool") and _are_valid(self.lengths, self.windows)


def _are_valid(lengths: Shape, windows: tuple[Window, ...]) -> bool:
    return 0 < len(lengths) == len(windows) and all(
        isinstance(w, Window) and min(w.size, w.stride, w.dilation) > 0 <= min(w.before, w.after)
        for w in windows
    )
