"""What is asked of the matrix product family."""

from dataclasses import dataclass

from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.tensor.node import Type


@dataclass(frozen=True)
class MatrixProduct:
    """`out[b, i, j] = sum over l of a[b, i, l] * b[b, l, j]`, for `a` and `b` of `dtype` in any layout."""

    dtype: DType
    result_dtype: DType
    batch: Extent
    m: Extent
    n: Extent
    k: Extent
    tf32: bool = False

    @property
    def result(self) -> Type:
        return Type(self.result_dtype, (self.batch, self.m, self.n))
