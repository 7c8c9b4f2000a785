"""Linear algebra on the last two axes of an array, batched over the others."""

from accy.array.functions.manipulation import matrix_transpose
from accy.array.functions.products import matmul, outer, tensordot, vecdot
from accy.linalg.factorisations import (
    cho_solve,
    cholesky,
    det,
    inv,
    matrix_power,
    slogdet,
    solve,
    solve_triangular,
)
from accy.linalg.norms import cross, diagonal, matrix_norm, norm, trace, vector_norm

__all__ = [
    "cho_solve",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_transpose",
    "norm",
    "outer",
    "slogdet",
    "solve",
    "solve_triangular",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
