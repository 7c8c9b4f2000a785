"""Activations, plain and gated. The fuser builds their kernels from the definitions."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, result_types
from accy.tensor import build
from accy.tensor.node import Node, Type

FUNCTIONS = ("relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "softplus", "log_sigmoid")
GATED = ("geglu", "reglu", "swiglu")


@dataclass(frozen=True)
class Activation(Query):
    """One of FUNCTIONS, on each element of a vector."""

    function: str
    dtype: DType
    size: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.size,)),)

    results = operands

    @property
    def is_valid(self) -> bool:
        return self.function in FUNCTIONS and self.dtype in dtypes.FLOATS


@dataclass(frozen=True)
class Fused(Query):
    """One of GATED: `activation(gate) * value`, for two vectors."""

    function: str
    dtype: DType
    size: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.results * 2

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.size,)),)

    @property
    def is_valid(self) -> bool:
        return self.function in GATED and self.dtype in dtypes.FLOATS


def _pose(node: Node, x: Node, *, name: str = "", approximate: bool = False, **_: Any) -> Problem | None:
    function = "gelu_tanh" if approximate else name or node.op
    return Problem(Activation(function, x.dtype, x.type.size), [x]) if x.dtype in dtypes.FLOATS else None


def _pose_gated(node: Node, gate: Node, value: Node, *, name: str, **_: Any) -> Problem | None:
    (result,) = result_types(node)
    if not gate.dtype == value.dtype == result.dtype:
        return None
    operands = [build.broadcast(x, result.shape) for x in (gate, value)]
    return Problem(Fused(name, result.dtype, result.size), operands)


FAMILY = Family("activation", Activation, dict.fromkeys(FUNCTIONS, _pose))
FUSED = Family("fused", Fused, dict.fromkeys(GATED, _pose_gated))
