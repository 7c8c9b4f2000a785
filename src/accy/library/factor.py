"""Factorisations and solves of batches of square matrices."""

from dataclasses import dataclass
from typing import Any

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, result_types
from accy.tensor import build
from accy.tensor.node import Node, Type

FUNCTIONS = ("cholesky", "cho_solve", "solve", "solve_triangular")


@dataclass(frozen=True)
class Factor(Query):
    """One of FUNCTIONS. All but "cholesky" have a second operand, with `columns` right-hand sides."""

    function: str
    dtype: DType
    batch: Extent
    order: Extent
    columns: Extent = 1
    lower: bool = False
    unit_diagonal: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        widths = (self.order,) if self.function == "cholesky" else (self.order, self.columns)
        return tuple(Type(self.dtype, (self.batch, self.order, n)) for n in widths)

    @property
    def results(self) -> tuple[Type, ...]:
        return self.operands[-1:]

    @property
    def is_valid(self) -> bool:
        return self.function in FUNCTIONS


def _pose(
    node: Node, a: Node, *b: Node, name: str, lower: bool = False, unit_diagonal: bool = False, **_: Any
) -> Problem:
    dtype, batch, columns = (
        result_types(node)[0].dtype,
        extents.size(a.shape[:-2]),
        b[0].shape[-1] if b else 1,
    )
    query = Factor(name, dtype, batch, a.shape[-1], columns, lower, unit_diagonal)
    return Problem(query, [build.convert(x, dtype) for x in (a, *b)])


FAMILY = Family("factor", Factor, dict.fromkeys(FUNCTIONS, _pose))
