"""What the kernels of this family are asked for."""

from dataclasses import dataclass

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Query
from accy.tensor.node import Type

SOLVERS = ("cho_solve", "solve", "solve_triangular")
FUNCTIONS = (*SOLVERS, "cholesky", "inv", "det", "slogdet")

LARGEST_WHOLE = 128
"""The order of the largest matrix that one block works on alone."""


def largest_in_registers(dtype: DType) -> int:
    """The same, if a row must fit the registers of a GPU thread."""
    return LARGEST_WHOLE if dtype.itemsize < 8 else 96


LONGEST_COLUMN = 1024
"""A larger triangle is cut in halves, so that the product between them has every core."""


@dataclass(frozen=True)
class Factor(Query):
    """One of FUNCTIONS. The SOLVERS have a second operand, with `columns` right-hand sides."""

    function: str
    dtype: DType
    batch: Extent
    order: Extent
    columns: Extent = 1
    lower: bool = False
    unit_diagonal: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        widths = (self.order, self.columns) if self.function in SOLVERS else (self.order,)
        return tuple(Type(self.dtype, (self.batch, self.order, n)) for n in widths)

    @property
    def results(self) -> tuple[Type, ...]:
        numbers = {"det": 1, "slogdet": 2}.get(self.function)
        return (Type(self.dtype, (self.batch,)),) * numbers if numbers else self.operands[-1:]

    @property
    def is_valid(self) -> bool:
        return self.function in FUNCTIONS


@dataclass(frozen=True)
class Whitening(Factor):
    """A step of a blocked Cholesky factorisation: a triangular solve with the factor of the first operand."""


@dataclass(frozen=True)
class Pivoting(Factor):
    """The LU factorisation of a matrix: L and U in one, the order of its rows, and its sign."""

    @property
    def results(self) -> tuple[Type, ...]:
        return *self.operands, Type(dtypes.int64, (self.batch, self.order)), Type(self.dtype, (self.batch,))


@dataclass(frozen=True)
class Elimination(Query):
    """A step of a blocked LU factorisation: partial pivoting in a panel of `columns` columns.

    The operands are the panel, the order of its rows, and how many of those have been pivots already. The
    results are the new order, its sign beside the old, and the panel's L and U, whose rows have not moved.
    """

    dtype: DType
    batch: Extent
    rows: Extent
    columns: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        order, _, panel = self.results
        return panel, order, Type(dtypes.int64, (self.batch,))

    @property
    def results(self) -> tuple[Type, ...]:
        shape = (self.batch, self.rows, self.columns)
        return Type(dtypes.int64, shape[:2]), Type(self.dtype, shape[:1]), Type(self.dtype, shape)
