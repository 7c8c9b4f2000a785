"""The special cases of a batched product, for which users can register kernels with simpler operands."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library import matmul
from accy.library.family import Family, Problem, Query
from accy.library.matmul.query import BatchedProduct
from accy.tensor import build
from accy.tensor.node import Node, Type


@dataclass(frozen=True)
class MatrixProduct(Query):
    """An `m` by `k` matrix times a `k` by `n` one."""

    dtype: DType
    m: Extent
    n: Extent
    k: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.m, self.k)), Type(self.dtype, (self.k, self.n))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.m, self.n)),)

    @property
    def general(self) -> Query:
        return BatchedProduct(self.dtype, self.dtype, 1, self.m, self.n, self.k)


@dataclass(frozen=True)
class MatrixVector(Query):
    """An `m` by `k` matrix times a vector."""

    dtype: DType
    m: Extent
    k: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.m, self.k)), Type(self.dtype, (self.k,))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.m,)),)

    @property
    def general(self) -> Query:
        return BatchedProduct(self.dtype, self.dtype, 1, self.m, 1, self.k)


@dataclass(frozen=True)
class OuterProduct(Query):
    """Every element of one vector times every element of another."""

    dtype: DType
    m: Extent
    n: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.m,)), Type(self.dtype, (self.n,))

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.m, self.n)),)

    @property
    def general(self) -> Query:
        return BatchedProduct(self.dtype, self.dtype, 1, self.m, self.n, 1)


def _pose(kind: type[Query], node: Node, *operands: Node, **params: Any) -> Problem | None:
    a, b = matmul.pose(node, *operands, **params).operands
    (batch, m, k), n = a.shape, b.shape[2]
    if batch != 1 or node.dtype != a.dtype:
        return None
    if kind is MatrixProduct:
        return Problem(MatrixProduct(a.dtype, m, n, k), [a, b])
    if kind is OuterProduct:
        return Problem(OuterProduct(a.dtype, m, n), [a, b]) if k == 1 else None
    if n == 1:
        return Problem(MatrixVector(a.dtype, m, k), [a, b])
    return Problem(MatrixVector(a.dtype, n, k), [build.transpose(b, (0, 2, 1)), a]) if m == 1 else None


def _pose_outer(node: Node, a: Node, b: Node, **_: Any) -> Problem | None:
    return Problem(OuterProduct(a.dtype, a.shape[0], b.shape[0]), [a, b]) if a.dtype == b.dtype else None


MATRICES = Family("matrix product", MatrixProduct, {"dot_general": partial(_pose, MatrixProduct)})
VECTOR = Family("matrix-vector", MatrixVector, {"dot_general": partial(_pose, MatrixVector)})
OUTER = Family(
    "outer product", OuterProduct, {"dot_general": partial(_pose, OuterProduct), "outer": _pose_outer}
)
