"""Products with sparse matrices."""

from dataclasses import dataclass

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Query
from accy.tensor.node import Type


@dataclass(frozen=True)
class Sparse(Query):
    """A CSR matrix, as row offsets, column indices and values, times a dense one of `width` columns."""

    dtype: DType
    rows: Extent
    columns: Extent
    nonzeros: Extent
    width: Extent = 1

    @property
    def operands(self) -> tuple[Type, ...]:
        return (
            Type(dtypes.int64, (self.rows + 1,)),
            Type(dtypes.int64, (self.nonzeros,)),
            Type(self.dtype, (self.nonzeros,)),
            Type(self.dtype, (self.columns, self.width)),
        )

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.width)),)


FAMILY = Family("sparse", Sparse, {})
