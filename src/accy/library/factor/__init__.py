"""Factorisations and solves of batches of square matrices.

A small matrix gets a lane or a thread, and a middling one a block. `accy.linalg` cuts a large one into
middling blocks, with products between them.
"""

from collections.abc import Sequence
from typing import Any

from accy.base import dtypes, extents
from accy.library.factor import panels, small, triangular
from accy.library.factor.query import FUNCTIONS, Elimination, Factor
from accy.library.family import Descriptor, Family, Problem, result_types, with_every_batch_axis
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


def _pose_panel(node: Node, *operands: Node, batched: Sequence[Sequence[bool]] = (), **_: Any) -> Problem:
    panel, order, start = with_every_batch_axis(operands, batched)
    query = Elimination(panel.dtype, extents.size(panel.shape[:-2]), *panel.shape[-2:])
    return Problem(query, [panel, order, start])


def _descriptor(name: str, schedules: Any, expand: Any, example: Factor | Elimination) -> Descriptor:
    return Descriptor(name, 1, dtypes.FLOATS, schedules, expand, example=example)


FAMILY = Family(
    "factor",
    Factor,
    dict.fromkeys(FUNCTIONS, _pose),
    [
        _descriptor(
            "small_matrices", small.schedules, small.expand, Factor("solve", dtypes.float32, 2**16, 4)
        ),
        _descriptor(
            "block_cholesky",
            panels.cholesky_schedules,
            panels.cholesky,
            Factor("cholesky", dtypes.float32, 1, 96),
        ),
        _descriptor(
            "substitution",
            triangular.schedules,
            triangular.expand,
            Factor("solve_triangular", dtypes.float32, 1, 96, 512),
        ),
    ],
)

ELIMINATION = Family(
    "elimination",
    Elimination,
    {"eliminate": _pose_panel},
    [_descriptor("block_lu", panels.lu_schedules, panels.lu, Elimination(dtypes.float32, 1, 1024, 32))],
)
