"""What is asked of the matrix product family."""

from dataclasses import dataclass, field

from accy.base.dtypes import DType, widened
from accy.base.extents import Extent
from accy.library.family import Query
from accy.tensor.node import Type


@dataclass(frozen=True)
class BatchedProduct(Query):
    """`out[b, i, j] = sum over l of a[b, i, l] * b[b, l, j]`, for `a` and `b` of `dtype` in any layout."""

    dtype: DType
    result_dtype: DType
    batch: Extent
    m: Extent
    n: Extent
    k: Extent
    tf32: bool = False
    transposed: tuple[bool, bool] = field(default=(False, False), compare=False)
    """A hint: whether each operand seems to be stored by columns."""
    steady: bool = field(default=True, compare=False, repr=False)
    """Another: whether neighbours along each axis of the operands seem to be evenly spaced."""
    interleaved: bool = field(default=False, compare=False, repr=False)
    """And whether they seem to be stored with the batch as their last axis."""

    @property
    def operands(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.batch, self.m, self.k)), Type(self.dtype, (self.batch, self.k, self.n))

    @property
    def results(self) -> tuple[Type, ...]:
        return (self.result,)

    @property
    def result(self) -> Type:
        return Type(self.result_dtype, (self.batch, self.m, self.n))

    @property
    def is_valid(self) -> bool:
        return self.result_dtype in (self.dtype, widened(self.dtype))
