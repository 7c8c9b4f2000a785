"""The kernel language, in which generated, library and user kernels are all written.

    from accy import kernel as k

    @k.define(schedule=k.thread_blocks(256))
    def axpy(out: k.Out, a: float, x: k.In, y: k.In):
        for i in k.parallel(out.shape[0]):
            out[i] = a * x[i] + y[i]

Every operation of `accy.base.elementwise` is a function here too: `k.exp`, `k.sqrt`, `k.floor` and so on.
"""

import functools
from collections.abc import Callable
from typing import Any

from accy.base.elementwise import ELEMENTWISE
from accy.kernel.buffers import Buffer, barrier, keep_resident, local, parameter, prefetch, shared, shuffle
from accy.kernel.builder import Builder, target
from accy.kernel.collectives import (
    ballot,
    block_reduce,
    block_scan,
    lane,
    peers,
    reduce,
    subgroup_reduce,
    subgroup_scan,
)
from accy.kernel.control import (
    below,
    branch,
    chunk,
    lanes,
    loop,
    piece,
    serial,
    strips,
    unrolled,
    vector_of,
    vectorized,
    when,
)
from accy.kernel.definition import Definition, In, Out, define
from accy.kernel.frontend import inline
from accy.kernel.schedules import Schedule, blocks, thread_blocks, threads
from accy.kernel.sharing import Span, staged, together, zeros
from accy.kernel.tiling import parallel, rows, tiles
from accy.kernel.values import (
    Scalar,
    Value,
    apply,
    assume,
    compress,
    convert,
    count_ones,
    filled,
    fma,
    index,
    lane_bits,
    leading_zeros,
    lift,
    logical_not,
    lookup,
    maximum,
    minimum,
    multiply_high,
    pack,
    permute,
    quotient,
    where,
)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in ELEMENTWISE:
        raise AttributeError(f"the kernel language has no {name!r}")
    return functools.partial(apply, name)
