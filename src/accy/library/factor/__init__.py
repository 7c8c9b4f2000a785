"""Factorisations and solves of batches of square matrices.

On a CPU a small matrix gets a lane, and a middling one a core. On a GPU either gets a team of threads.
A CPU factorises a large one in `tiled` or in `strips`. Otherwise `accy.linalg` cuts it into middling blocks,
with products between them.
"""

from collections.abc import Sequence
from typing import Any

from accy.base import dtypes, extents
from accy.library.factor import gpu, panels, small, strips, tiled, triangular
from accy.library.factor.gpu import column
from accy.library.factor.query import FUNCTIONS, Elimination, Factor, Pivoting, Whitening
from accy.library.family import Descriptor, Family, Problem, Query, result_types, with_every_batch_axis
from accy.tensor import build
from accy.tensor.node import Node

__all__ = ["ELIMINATION", "FAMILY", "Elimination", "Factor"]


def _pose(
    node: Node,
    *operands: Node,
    name: str,
    lower: bool = False,
    unit_diagonal: bool = False,
    batched: Sequence[Sequence[bool]] = (),
    **_: Any,
) -> Problem | None:
    a, *b = with_every_batch_axis(operands, batched)
    if a is not operands[0] and not extents.at_most(a.shape[-1], small.LARGEST_REPEATED):
        return None
    dtype, columns = result_types(node)[0].dtype, b[0].shape[-1] if b else 1
    query = Factor(name, dtype, extents.size(a.shape[:-2]), a.shape[-1], columns, lower, unit_diagonal)
    return Problem(query, [build.convert(x, dtype) for x in (a, *b)])


def _pose_whitening(node: Node, *operands: Node, batched: Sequence[Sequence[bool]] = (), **_: Any) -> Problem:
    a, b = with_every_batch_axis(operands, batched)
    *batch, n, columns = b.shape
    return Problem(Whitening("solve_triangular", a.dtype, extents.size(batch), n, columns, True), [a, b])


def _pose_pivoting(node: Node, a: Node, *, batched: Sequence[Sequence[bool]] = (), **_: Any) -> Problem:
    return Problem(Pivoting("det", a.dtype, extents.size(a.shape[:-2]), a.shape[-1]), [a])


def _pose_panel(node: Node, *operands: Node, batched: Sequence[Sequence[bool]] = (), **_: Any) -> Problem:
    panel, order, start = with_every_batch_axis(operands, batched)
    query = Elimination(panel.dtype, extents.size(panel.shape[:-2]), *panel.shape[-2:])
    return Problem(query, [panel, order, start])


def _descriptor(name: str, schedules: Any, expand: Any, device: str, example: Query) -> Descriptor:
    return Descriptor(name, 2, dtypes.FLOATS, schedules, expand, [device], example)


_SMALL, _MIDDLING = Factor("solve", dtypes.float32, 2**16, 4), Factor("solve", dtypes.float32, 2**14, 24)
_BLOCK, _LARGE = Factor("cholesky", dtypes.float32, 1, 96), Factor("cholesky", dtypes.float32, 1, 2048)
_PIVOTING = Pivoting("det", dtypes.float32, 1, 2048)
_COLUMN = Factor("solve_triangular", dtypes.float32, 1, 512)
_COLUMNS = Factor("solve_triangular", dtypes.float32, 1, 96, 512)
FAMILY = Family(
    "factor",
    Factor,
    dict.fromkeys(FUNCTIONS, _pose) | {"whiten": _pose_whitening, "lu": _pose_pivoting},
    [
        _descriptor("small_matrices", small.schedules, small.expand, "cpu", _SMALL),
        _descriptor("rows_in_registers", gpu.schedules, gpu.expand, "gpu", _MIDDLING),
        _descriptor("long_column", column.schedules, column.expand, "gpu", _COLUMN),
        _descriptor("block_cholesky", panels.cholesky_schedules, panels.cholesky, "cpu", _BLOCK),
        _descriptor("tiled_cholesky", tiled.schedules, tiled.expand, "cpu", _LARGE),
        _descriptor("lu_in_strips", strips.schedules, strips.expand, "cpu", _PIVOTING),
        _descriptor("substitution", triangular.schedules, triangular.expand, "cpu", _COLUMNS),
    ],
)

_PANEL = Elimination(dtypes.float32, 1, 1024, 32)
ELIMINATION = Family(
    "elimination",
    Elimination,
    {"eliminate": _pose_panel},
    [
        _descriptor("block_lu", panels.lu_schedules, panels.lu, "cpu", _PANEL),
        _descriptor("panel_in_registers", gpu.panel_schedules, gpu.panel, "gpu", _PANEL),
    ],
)
