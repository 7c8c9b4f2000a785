"""Runs any Kernel in NumPy, GPU schedules included, and reports what hardware would get silently wrong.

The threads of many blocks advance together, one op at a time, under a mask. An access out of range, a read of
unwritten memory, a data race or a barrier that not all threads reach raises KernelError at its source line.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from accy.base import extents
from accy.base.errors import KernelError
from accy.base.extents import Expr
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.simulator.matrix import MatrixLockstep
from accy.kernel.simulator.memory import Cells
from accy.kernel.verify import verify

GPU = Target(
    gpu=True,
    cores=4,
    vector_bytes=16,
    shared_bytes=163 * 1024,
    subgroup=32,
    features=frozenset({"fma", "ballot", "peek", "team_barrier"}),
    processor="simulator",
)
"""A small GPU with the limits and features of compute capability 8.0."""

DEBUGGER = dataclasses.replace(
    GPU,
    shared_bytes=227 * 1024,
    features=GPU.features | {"fail", "copy_async", "warp_product", "copy_tile", "warpgroup_product"},
)
"""What users' kernels are built for here: it has every feature, and stops at a failed bounds check."""

# How much is simulated at once: enough to hide Python's cost per op, and little enough to stay in memory.
_THREADS_AT_ONCE = 1 << 15
_ELEMENTS_AT_ONCE = 1 << 21


def simulate(
    kernel: ir.Kernel,
    arrays: Sequence[np.ndarray],
    symbols: Mapping[Expr, int] | None = None,
    target: Target = GPU,
    written: Sequence[np.ndarray | None] | None = None,
) -> None:
    """Verifies `kernel`, and runs it on a dense array for each of its buffers, which it changes in place.

    `written` may give, for each buffer, a bool for each byte that says whether it holds anything yet.
    """
    verify(kernel, target)
    symbols = symbols or {}
    blocks, *sizes = extents.evaluator([kernel.blocks, *(x.size for x in kernel.buffers)], list(symbols))(
        *symbols.values()
    )
    places = [(array.ctypes.data, array.dtype, array.size) for array in arrays]
    changing = {place for place, memory in zip(places, kernel.buffers, strict=True) if memory.writable}
    cells: dict[object, Cells] = {}
    for memory, size, array, place, flags in zip(
        kernel.buffers, sizes, arrays, places, written or [None] * len(arrays), strict=True
    ):
        if (array.dtype, array.size) != (memory.dtype, size) or not array.flags.c_contiguous:
            raise KernelError(
                f"{kernel.name} needs a dense {memory.dtype}[{size}] for {memory.name or 'a buffer'}, "
                f"but got {array.dtype}{list(array.shape)}"
            )
        if place not in cells:
            cells[place] = Cells(array.reshape(-1), flags, contended=place in changing)
    buffers = {memory: cells[place] for memory, place in zip(kernel.buffers, places, strict=True)}

    step = _blocks_at_once(kernel)
    with np.errstate(all="ignore"):
        for first in range(0, blocks, step):
            some = range(blocks)[first : first + step]
            MatrixLockstep(kernel, target, buffers, symbols, some).block(kernel.body)


def _blocks_at_once(kernel: ir.Kernel) -> int:
    private = extents.estimate(sum(memory.size for memory in ir.declared(kernel.body)))
    elements = private * kernel.threads + extents.estimate(sum(memory.size for memory in kernel.shared))
    most = max(1, min(_THREADS_AT_ONCE // kernel.threads, _ELEMENTS_AT_ONCE // max(1, elements)))
    return most + -most % kernel.cluster
