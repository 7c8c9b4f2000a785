"""The kernels that tell a graph's conditional nodes which way to go."""

import functools

from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel.builder import current
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel


def _symbol(name: str) -> k.Scalar:
    return k.lift(extents.symbol(name, 0, 2**62))


def _set_condition(value: k.Value) -> None:
    current().effect("set_condition", _symbol("handle").operand, value.operand)


@functools.cache
def decide(target: Target) -> Kernel:
    """The condition is a stored bool, unless one of the first `checks` flags is set."""
    with k.Builder("decide", target) as builder:
        _decide()
    return builder.kernel()


@k.inline
def _decide() -> None:
    checks = _symbol("checks")
    condition = k.parameter(dtypes.bool_, ())
    flags = k.parameter(dtypes.int32, (k.index(checks),))
    failed = k.convert(0, dtypes.int32)
    for check in range(checks):
        failed |= flags[check]
    _set_condition(condition[()] & (failed == 0))


@functools.cache
def count(target: Target) -> Kernel:
    """Starts or advances the counters of `copies` consecutive iterations, and goes on below `limit`."""
    with k.Builder("count", target) as builder:
        _count()
    return builder.kernel()


@k.inline
def _count() -> None:
    copies = _symbol("copies")
    words = k.parameter(dtypes.int64, (k.index(copies),), writable=True)
    first = (words[0] >> 1) + copies if _symbol("onward") == 1 else 0
    for copy in range(copies):
        words[copy] = 2 * (first + copy)
    _set_condition(first < _symbol("limit"))
