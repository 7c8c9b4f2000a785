"""Products with sparse matrices. Their definition is a gather that fuses into the kernels of `ragged`."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query
from accy.tensor import build
from accy.tensor.node import Node, Type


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


def _pose(node: Node, offsets: Node, columns: Node, values: Node, x: Node, **_: Any) -> Problem:
    query = Sparse(x.dtype, offsets.shape[0] - 1, x.shape[0], values.shape[0], extents.size(x.shape[1:]))
    return Problem(query, [*(build.convert(index, dtypes.int64) for index in (offsets, columns)), values, x])


FAMILY = Family("sparse", Sparse, {"sparse_product": _pose})
