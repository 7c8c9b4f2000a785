"""Sparse matrices, and their products with dense vectors and matrices.

A matrix is a pytree. Its index arrays are checked when it is built: at once, or under `jit` when it is used.
"""

from __future__ import annotations

import dataclasses
import operator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Self, dataclass_transform

import numpy as np

import accy
from accy import Array
from accy.array import pytree
from accy.array.context import is_tracing
from accy.array.core import common_device, node_of, wrap
from accy.array.defining import checked
from accy.array.functions.manipulation import along, runs
from accy.array.functions.segments import between_offsets
from accy.array.lengths import Size, index_dtype
from accy.array.named import listed
from accy.array.operation import Sizes, operation
from accy.array.promotion import converted, result_type
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DTypeError, ShapeError
from accy.tensor import primitives as p

__all__ = ["COO", "CSR", "ELL", "SELL", "Matrix", "from_scipy"]

SLICE_ROWS = 16
"""The rows in a slice that `from_scipy` makes: a cache line of float32. More would add padding."""
_PADDED = 1.05
"""Slices are made lower while a few long rows would pad the matrix to more than this times its size."""

_STATIC = {"static": True}


class Matrix:
    """What the formats share. Entries may come in any order, and those at one place add up."""

    data: Array
    shape: tuple[int, int]
    _checked: bool
    """Set once a matrix is built, so that a transform can rebuild it around leaves of its own."""

    ndim = 2
    __array_ufunc__ = None  # NumPy arrays on the left defer to the operators below.
    _ranks: ClassVar[dict[str, int]]
    """The number of axes of each array."""

    def __post_init__(self) -> None:
        if self._checked:
            return
        name, given = type(self).__name__, [getattr(self, array) for array in self._ranks]
        if np.ndim(self.shape) != 1 or len(self.shape) != 2 or min(self.shape) < 0:
            raise ShapeError(f"the shape of a {name} matrix is two lengths, but got {self.shape!r}")
        self._set(shape=tuple(map(operator.index, self.shape)), _checked=True)
        device = None if is_tracing() else common_device(given)
        arrays = [accy.asarray(x, device=device) for x in given]
        for (array, rank), x in zip(self._ranks.items(), arrays, strict=True):
            if x.ndim != rank or x.names:
                raise ShapeError(f"`{array}` of a {name} matrix needs {rank} unnamed axes, but got {x._form}")
            if array != "data" and x.size and x.dtype not in dtypes.INTEGERS:
                raise DTypeError(f"`{array}` of a {name} matrix must be integers, but got {x._form}")
            self._set(**{array: x})
        self._check()
        accy.block_until_ready(None if is_tracing() else self)

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _check(self) -> None:
        """Checks the index arrays, and narrows them to 32 bits where they fit."""
        raise NotImplementedError

    def _product(self, x: Array) -> Array:
        raise NotImplementedError

    def to_coo(self) -> COO:
        """The same entries, with their coordinates. Padding is given the column -1, and stays absent."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def device(self) -> Any:
        return self.data.device

    @property
    def T(self) -> COO:
        entries = self.to_coo()
        return COO(entries.data, entries.col, entries.row, self.shape[::-1], _checked=True)

    def with_data(self, data: Any) -> Self:
        """The same pattern with other values. Differentiate with respect to these."""
        data = accy.asarray(data, device=None if isinstance(data, Array) or is_tracing() else self.device)
        if data.shape != self.data.shape:
            raise ShapeError(f"the new values must have the old shape, but got {listed([data, self.data])}")
        return dataclasses.replace(self, data=data)  # type: ignore[type-var]

    def to_device(self, device: Any) -> Self:
        return pytree.map(lambda x: x.to_device(device), self)

    def to_dense(self) -> Array:
        entries = self.to_coo()
        return _dense(entries.data, entries.row, entries.col, *self.shape)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`, or a `coo_array` for COO."""
        import scipy.sparse  # type: ignore[import-untyped]

        entries = self.to_coo()
        data, row, col = map(np.asarray, (entries.data, entries.row, entries.col))
        present, dtype = (row >= 0) & (col >= 0), dtypes.widened(self.dtype)
        matrix = scipy.sparse.coo_array(
            (data[present].astype(dtype), (row[present], col[present])), self.shape
        )
        return matrix if isinstance(self, COO) else matrix.tocsr()

    def __matmul__(self, x: Any) -> Array:
        return NotImplemented if isinstance(x, Matrix) else self._product(x)

    def __rmatmul__(self, x: Any) -> Array:
        x = x if isinstance(x, Array) else np.asarray(x)
        if x.ndim not in (1, 2) or x.shape[-1] != self.shape[0]:
            raise ShapeError(
                f"a sparse matrix of {self.shape[0]} rows is multiplied by a vector or matrix of as many "
                f"columns, but got the shape {x.shape}"
            )
        return (self.T @ x.T).T

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise DTypeError(f"a {type(self).__name__} matrix is not an array: use `a @ x`, or `a.to_dense()`")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, data={getattr(self.data, '_form', self.data)})"


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def _format(cls: Any) -> Any:
    return pytree.register_dataclass(dataclass(frozen=True, eq=False, repr=False)(cls))


@_format
class CSR(Matrix):
    """Row `i` has the values `data[indptr[i]:indptr[i + 1]]`, in the columns at those places of `indices`."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int] = field(metadata=_STATIC)
    _checked: bool = field(default=False, kw_only=True, metadata=_STATIC)

    _ranks = {"data": 1, "indices": 1, "indptr": 1}  # noqa: RUF012

    def _check(self) -> None:
        rows, columns = self.shape
        indices = _positions(self.indices, self.data.shape, 0, columns, "column index")
        self._set(indices=indices, indptr=_offsets(self.indptr, rows, self.data.size))

    def _product(self, x: Array) -> Array:
        return _csr_product(self.data, self.indices, self.indptr, x, self.shape[1])

    def to_coo(self) -> COO:
        return COO(self.data, _owners(self.indptr, self.data.size), self.indices, self.shape, _checked=True)


@_format
class COO(Matrix):
    """The value `data[i]` is at `(row[i], col[i])`."""

    data: Array
    row: Array
    col: Array
    shape: tuple[int, int] = field(metadata=_STATIC)
    _checked: bool = field(default=False, kw_only=True, metadata=_STATIC)

    _ranks = {"data": 1, "row": 1, "col": 1}  # noqa: RUF012

    def _check(self) -> None:
        self._set(row=_positions(self.row, self.data.shape, 0, self.shape[0], "row index"))
        self._set(col=_positions(self.col, self.data.shape, 0, self.shape[1], "column index"))

    def _product(self, x: Array) -> Array:
        return _coo_product(self.data, self.row, self.col, x, *self.shape)

    def to_coo(self) -> COO:
        return self


@_format
class ELL(Matrix):
    """Row `i` has the values `data[:, i]` in the columns `indices[:, i]`. The column -1 pads a short row."""

    data: Array
    indices: Array
    shape: tuple[int, int] = field(metadata=_STATIC)
    _checked: bool = field(default=False, kw_only=True, metadata=_STATIC)

    _ranks = {"data": 2, "indices": 2}  # noqa: RUF012

    def _check(self) -> None:
        if self.data.shape[1] != self.shape[0]:
            raise ShapeError(f"an ELL matrix of {self.shape[0]} rows cannot hold {self.data._form}")
        self._set(indices=_positions(self.indices, self.data.shape, -1, self.shape[1], "column index"))

    def _product(self, x: Array) -> Array:
        return _ell_product(self.data, self.indices, x, self.shape[1])

    def to_coo(self) -> COO:
        row = accy.tile(accy.arange(self.shape[0], device=self.device), self.data.shape[:1])
        return COO(self.data.ravel(), row, self.indices.ravel(), self.shape, _checked=True)


@_format
class SELL(Matrix):
    """Sliced ELL: each slice of `h` rows is padded only to its longest, and has them side by side.

    Slice `s` is `data[indptr[s]:indptr[s + 1]]`, of `h` columns. Row `i` is column `places[i] % h` of slice
    `places[i] // h`, so rows of like length can share a slice. `indices` is like `data`, with -1 as padding.
    """

    data: Array
    indices: Array
    indptr: Array
    places: Array
    shape: tuple[int, int] = field(metadata=_STATIC)
    _checked: bool = field(default=False, kw_only=True, metadata=_STATIC)

    _ranks = {"data": 2, "indices": 2, "indptr": 1, "places": 1}  # noqa: RUF012

    def _check(self) -> None:
        (rows, columns), (slots, height) = self.shape, self.data.shape
        if not height:
            raise ShapeError(f"the slices of a SELL matrix need at least one row, but got {self.data._form}")
        self._set(indices=_positions(self.indices, self.data.shape, -1, columns, "column index"))
        self._set(indptr=_offsets(self.indptr, -(-rows // height), slots))
        self._set(places=_distinct(_positions(self.places, (rows,), 0, rows, "row's place")))

    def _product(self, x: Array) -> Array:
        return _sell_product(self.data, self.indices, self.indptr, self.places, x, self.shape[1])

    def to_coo(self) -> COO:
        row = _sell_rows(self.indptr, self.places, *self.data.shape)
        return COO(self.data.ravel(), row, self.indices.ravel(), self.shape, _checked=True)


def from_scipy(matrix: Any, *, format: str = "csr", device: Any = None) -> Matrix:
    """A SciPy sparse matrix or array as "csr", "coo", "ell" or "sell"."""
    if format not in _CONVERSIONS:
        raise ShapeError(f"the format of a sparse matrix is one of {[*_CONVERSIONS]}, but got {format!r}")
    if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
        raise DTypeError(
            f"from_scipy needs a SciPy sparse matrix of two axes, but got {type(matrix).__name__}"
        )
    if format == "coo":
        matrix = matrix.tocoo()
        arrays = matrix.data, matrix.row, matrix.col
    else:
        matrix = matrix.tocsr()
        arrays = matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz], matrix.indptr
    kind: Any = COO if format == "coo" else CSR
    return _CONVERSIONS[format](kind(*(accy.asarray(x, device=device) for x in arrays), matrix.shape))


def _padded(a: CSR, shape: tuple[int, int], place: Any) -> list[Array]:
    """The values and columns, with each at `place(its row, its number in that row)` among padding."""
    indptr = np.asarray(a.indptr)
    row = np.repeat(np.arange(a.shape[0]), np.diff(indptr))
    at = place(row, np.arange(len(row)) - indptr[row])
    data, indices = np.zeros(shape, a.dtype), np.full(shape, -1, a.indices.dtype)
    data[at], indices[at] = np.asarray(a.data), np.asarray(a.indices)
    return [accy.asarray(x, device=a.device) for x in (data, indices)]


def _to_ell(a: CSR) -> ELL:
    longest = np.diff(np.asarray(a.indptr)).max(initial=0)
    data, indices = _padded(a, (longest, a.shape[0]), lambda row, n: (n, row))
    return ELL(data, indices, a.shape)


def _to_sell(a: CSR) -> SELL:
    lengths = np.diff(np.asarray(a.indptr))
    order, height = np.argsort(-lengths, kind="stable"), SLICE_ROWS
    while height > 1 and height * lengths[order[::height]].sum() > _PADDED * a.data.size:
        height //= 2
    places, indptr = np.argsort(order), np.cumsum([0, *lengths[order[::height]]])
    slices, lanes = np.divmod(places, height)
    data, indices = _padded(a, (indptr[-1], height), lambda row, n: (indptr[slices[row]] + n, lanes[row]))
    return SELL(data, indices, indptr, places, a.shape)  # type: ignore[arg-type]


_CONVERSIONS: dict[str, Any] = {"csr": lambda a: a, "coo": lambda a: a, "ell": _to_ell, "sell": _to_sell}


# Index arrays


@operation
def _positions(x: Array, shape: Sizes, low: int, length: Size, what: str) -> Array:
    if x.shape != shape:
        raise ShapeError(f"a sparse matrix needs a {what} array of shape {shape}, but got {x._form}")
    x = converted(x, dtypes.int64)
    x = checked(x, (x >= low) & (x < length), f"a {what} of a sparse matrix is out of range", bounds=True)
    return converted(x, dtypes.int32 if length < 2**31 else dtypes.int64)


@operation
def _offsets(x: Array, rows: Size, entries: Size) -> Array:
    if x.size != rows + 1:
        raise ShapeError(f"`indptr` needs {rows + 1} offsets, but got {x._form}")
    x = converted(x, dtypes.int64)
    ascending = (accy.concat([x[1:], x[-1:]]) >= x) & (x[0] == 0) & (x[-1] == entries)
    x = checked(x, ascending, "`indptr` must ascend from 0 to the number of values")
    return converted(x, index_dtype(entries))


@operation
def _distinct(places: Array) -> Array:
    return checked(places, accy.bincount(places, length=places.size) == 1, "two rows have the same place")


@operation
def _owners(indptr: Array, entries: Size) -> Array:
    """The row of each entry."""
    return converted(runs(indptr[1:], entries), index_dtype(indptr.size))


@operation
def _sell_rows(indptr: Array, places: Array, slots: Size, height: Size) -> Array:
    rows = accy.full((indptr.size - 1) * height, -1).at[places].set(accy.arange(places.size))
    return along(rows.reshape(indptr.size - 1, height), 0, _owners(indptr, slots)).ravel()


# Products


def _summed(dtype: DType) -> DType:
    """What entries are added up in. A sum of bools says whether any holds."""
    return dtypes.int64 if dtype == dtypes.bool_ else dtypes.widened(dtype)


def _scattered(terms: Array, lengths: tuple[Size, ...], *indices: Array) -> Array:
    """Sums of `terms` at `indices` on the leading axes. Those at a negative index are left out."""
    nodes = map(node_of, (accy.zeros((*lengths, *terms.shape[1:]), terms.dtype), terms, *indices))
    return wrap(p.scatter(*nodes, axes=tuple(range(len(indices))), combine="add", unique=False))


@operation
def _dense(data: Array, row: Array, col: Array, rows: Size, columns: Size) -> Array:
    return converted(_scattered(converted(data, _summed(data.dtype)), (rows, columns), row, col), data.dtype)


def _operands(data: Array, x: Array, columns: Size) -> tuple[Array, Array]:
    """In the dtype of their product."""
    if x.ndim not in (1, 2) or x.shape[0] != columns:
        raise ShapeError(
            f"a sparse matrix of {columns} columns multiplies a vector or matrix of as many rows, "
            f"but got {x._form}"
        )
    dtype = result_type(data, x)
    return converted(data, dtype), converted(x, dtype)


def _terms(data: Array, indices: Array, x: Array, padded: bool = True) -> Array:
    """Each value times its row of `x`, in at least float32. Padding gives 0, even beside an infinity."""
    each, dtype = (..., *(None,) * (x.ndim - 1)), _summed(x.dtype)
    unsigned = indices.dtype == dtypes.int32 and x.ndim == 1 and not padded  # It has one end to clamp.
    places = accy.bitcast(indices, dtypes.uint32) if unsigned else indices
    factors = [data[each], wrap(p.gather(node_of(x), node_of(places), axes=(0,)))]
    a, b = (converted(accy.where(indices[each] >= 0, y, 0) if padded else y, dtype) for y in factors)
    return a * b


def _row_sums(terms: Array, indptr: Array, dtype: DType) -> Array:
    """Saying that the sum is linear keeps it one op when it is differentiated."""
    total = accy.custom_jvp(lambda terms: between_offsets(terms, indptr, "add"))
    total.defjvps(lambda change, *_: total(change))
    return converted(total(terms), dtype)


@operation
def _csr_product(data: Array, indices: Array, indptr: Array, x: Array, columns: Size) -> Array:
    def definition(indptr: Array, indices: Array, data: Array, x: Array) -> Array:
        return _row_sums(_terms(data, indices, x, padded=False), indptr, x.dtype)

    return composite("sparse_product", definition, indptr, indices, *_operands(data, x, columns))


@operation
def _coo_product(data: Array, row: Array, col: Array, x: Array, rows: Size, columns: Size) -> Array:
    data, x = _operands(data, x, columns)
    return converted(_scattered(_terms(data, col, x), (rows,), row), x.dtype)


@operation
def _ell_product(data: Array, indices: Array, x: Array, columns: Size) -> Array:
    data, x = _operands(data, x, columns)
    return converted(_terms(data, indices, x).sum(0), x.dtype)


@operation
def _sell_product(
    data: Array, indices: Array, indptr: Array, places: Array, x: Array, columns: Size
) -> Array:
    data, x = _operands(data, x, columns)
    slices = _row_sums(_terms(data, indices, x), indptr, x.dtype)
    return along(slices.reshape((slices.shape[0] * slices.shape[1], *x.shape[1:])), 0, places)
