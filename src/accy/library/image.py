"""Filters on the two neighbouring axes of an image."""

from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

FUNCTIONS = ("resize", "gaussian_blur")


@dataclass(frozen=True)
class Image(Query):
    """One of FUNCTIONS, on an array of shape `(batch, height, width, channels)`.

    `values` are the new height and width, or the standard deviations along them.
    """

    function: str
    dtype: DType
    batch: Extent
    height: Extent
    width: Extent
    channels: Extent
    values: tuple[Any, Any]
    antialias: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.batch, self.height, self.width, self.channels)),)

    @property
    def results(self) -> tuple[Type, ...]:
        size = self.values if self.function == "resize" else (self.height, self.width)
        return (Type(self.dtype, (self.batch, *size, self.channels)),)

    @property
    def is_valid(self) -> bool:
        return self.function in FUNCTIONS and len(self.values) == 2


def _pose(
    node: Node, x: Node, *, name: str, axes: Axes, values: tuple[Any, Any], antialias: bool = False, **_: Any
) -> Problem | None:
    if not axes or axes != (axes[0], axes[0] + 1):
        return None
    (height, width), channels = p.lengths(x, axes), extents.size(x.shape[axes[1] + 1 :])
    batch = extents.size(x.shape[: axes[0]])
    return Problem(Image(name, x.dtype, batch, height, width, channels, values, antialias), [x])


FAMILY = Family("image", Image, dict.fromkeys(FUNCTIONS, _pose))
