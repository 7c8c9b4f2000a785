"""Rewrites kernels for two limits of adapters: the buffers that one can bind, and the steps of its loops."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, For, Kernel, Memory, Op, While

SOFTWARE_STEPS = 65535
"""Mesa's software driver ends a thread's loops, silently, once they have taken this many steps in all."""


class Part(NamedTuple):
    """One of a kernel's original buffers, and where it lies in the one that is bound."""

    position: int
    start: Extent
    nbytes: Extent


def _bundles(buffers: Sequence[Memory], most: int) -> list[list[int]]:
    """Their positions, with the smallest of each type together until there are only `most` bundles."""
    bundles = {position: [position] for position in range(len(buffers))}
    firsts: dict[object, int] = {}
    for position in sorted(bundles, key=lambda position: extents.estimate(buffers[position].size)):
        first = firsts.setdefault((buffers[position].dtype, buffers[position].writable), position)
        if len(bundles) > most and first != position:
            bundles[first] += bundles.pop(position)
    return list(bundles.values())


def bundled(kernel: Kernel, most: int) -> tuple[Kernel, list[list[Part]]]:
    """The kernel with at most so many buffers if that can be, and the parts that each is made of."""
    buffers, parts, moved = [], [], dict[Memory, Address]()
    for bundle in _bundles(kernel.buffers, most):
        first = kernel.buffers[bundle[0]]
        itemsize, own = first.dtype.itemsize, []
        end: Extent = 0
        for position in bundle:  # Each stays aligned to 16 bytes.
            own.append(
                Part(position, end, 16 * extents.ceil_div(kernel.buffers[position].size * itemsize, 16))
            )
            end += own[-1].nbytes
        buffers.append(dataclasses.replace(first, size=end // itemsize))
        parts.append(own)
        moved |= {kernel.buffers[x.position]: Address(buffers[-1], x.start // itemsize) for x in own}

    def relocated(op: Op) -> list[Op]:
        match op.operands:
            case (Address(memory, offset), *rest) if memory in moved:
                bundle, start = moved[memory]
                return [dataclasses.replace(op, operands=(Address(bundle, start + offset), *rest))]
        return [op]

    if len(buffers) < len(kernel.buffers):
        kernel = dataclasses.replace(kernel, buffers=tuple(buffers), body=ir.with_ops(kernel.body, relocated))
    return kernel, parts


def has_loops(kernel: Kernel) -> bool:
    loops = (isinstance(x, While) or (isinstance(x, For) and not x.lanes) for x in ir.walk(kernel.body))
    return any(loops) or any(op.name == "atomic" for op in ir.ops(kernel.body))


def watched(kernel: Kernel, target: Target) -> Kernel:
    """The kernel with one more buffer, a flag that it sets if its loops have been cut short."""
    with k.Builder.resuming(kernel, target, "w") as builder:
        builder.statements += kernel.body
        _take_two_steps(k.parameter(dtypes.int32, (), writable=True))
    return builder.kernel()


@k.inline
def _take_two_steps(flag: k.Buffer) -> None:
    steps = k.convert(0, dtypes.int32)
    for _ in range(flag[()] + 2):  # The driver must not know how many there are.
        steps += 1
    if steps < 2:
        flag[()] = 1
