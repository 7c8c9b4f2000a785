"""The one kind of node that Programs are made of, and the types of its values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, Shape
from accy.base.location import here

next_serial = itertools.count().__next__


@dataclass(frozen=True, slots=True)
class Type:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Extent:
        return extents.size(self.shape)

    @property
    def nbytes(self) -> Extent:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _operator(name: str, swapped: bool = False) -> Callable[..., Node]:
    def method(*operands: Any) -> Node:
        from accy.tensor.build import elementwise

        return elementwise(name, *(operands[::-1] if swapped else operands))

    return method


class Node:
    """A primitive applied to earlier nodes. Immutable; build one through `accy.tensor.primitives`.

    A node stands for its value, and has arithmetic operators. `==` alone keeps its usual meaning, identity.
    An op with several results has a tuple of `types`, and `projection` nodes pick them out.
    """

    __slots__ = ("location", "op", "operands", "params", "serial", "types")
    __array_ufunc__ = None  # NumPy scalars on the left defer to the operators below.

    def __init__(
        self, op: str, operands: tuple[Node, ...], params: Mapping[str, Any], types: Type | tuple[Type, ...]
    ) -> None:
        self.op = op
        self.operands = operands
        self.params = params
        self.types = types
        self.location = here()
        self.serial = next_serial()  # Order of creation, which is also a valid order of evaluation.

    @property
    def type(self) -> Type:
        assert isinstance(self.types, Type), f"{self.op} has several results"
        return self.types

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.types}>"

    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__, __pow__ = _operator("floor_divide"), _operator("remainder"), _operator("pow")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
