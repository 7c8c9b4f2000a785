"""Ops on whole rows: softmax, norms and cross-entropy. The fuser builds their kernels."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query
from accy.library.indexing import clamped
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

FUNCTIONS = ("softmax", "log_softmax", "rms_norm", "layer_norm")


@dataclass(frozen=True)
class RowNormalization(Query):
    """One of FUNCTIONS, on each row of a matrix. A norm's `weight` and `bias`, if it has them, come next."""

    function: str
    dtype: DType
    rows: Extent
    length: Extent
    eps: float | None = None
    """By default, the function's own default."""
    weight: bool = False
    bias: bool = False

    def __post_init__(self) -> None:
        if self.eps is None:
            object.__setattr__(self, "eps", {"rms_norm": 1e-6, "layer_norm": 1e-5}.get(self.function, 0.0))

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.results + (Type(self.dtype, (self.length,)),) * (self.weight + self.bias)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def is_valid(self) -> bool:
        allowed = {"rms_norm": not self.bias, "layer_norm": True}
        return self.function in FUNCTIONS and allowed.get(self.function, not (self.weight or self.bias))


@dataclass(frozen=True)
class CrossEntropy(Query):
    """The loss of each row, from a matrix of logits and a vector of labels, all of which are in range."""

    dtype: DType
    rows: Extent
    classes: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.rows, self.classes)), Type(dtypes.int64, (self.rows,))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(dtypes.widened(self.dtype), (self.rows,)),)


def _pose(
    node: Node,
    x: Node,
    *factors: Node,
    name: str,
    axes: Axes,
    eps: float = 0.0,
    biased: bool = False,
    **_: Any,
) -> Problem | None:
    order = [*p.other_axes(x.ndim, axes), *sorted(axes)]
    along = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    if x.dtype not in dtypes.FLOATS or any(factor.type != Type(x.dtype, along) for factor in factors):
        return None
    moved, rows = build.transpose(x, order), extents.size(p.lengths(x, p.other_axes(x.ndim, axes)))
    return Problem(
        RowNormalization(name, x.dtype, rows, extents.size(along), eps, len(factors) > biased, biased),
        [moved, *factors],
        lambda y: [build.transpose(build.reshape(y, moved.shape), [order.index(a) for a in range(x.ndim)])],
    )


def _pose_cross_entropy(node: Node, logits: Node, labels: Node, *, axis: int, **_: Any) -> Problem | None:
    if labels.shape != build.replaced(logits.shape, axis, 1):
        return None
    query = CrossEntropy(logits.dtype, labels.type.size, logits.shape[axis])
    return Problem(query, [build.move_axis(logits, axis, logits.ndim - 1), clamped(labels, query.classes)])


FAMILY = Family("row normalisation", RowNormalization, dict.fromkeys(FUNCTIONS, _pose))
CROSS_ENTROPY = Family("cross-entropy", CrossEntropy, {"cross_entropy": _pose_cross_entropy})
