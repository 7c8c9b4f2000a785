"""Rewrites kernels for two limits of adapters: the buffers that one can bind, and the steps of its loops."""

import dataclasses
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


def bundled(kernel: Kernel, most: int) -> tuple[Kernel, list[list[Part]]]:
    """The kernel with its smallest buffers of each type joined until it has `most`, and the parts of each."""
    bundles = [[position] for position in range(len(kernel.buffers))]
    excess, firsts = len(bundles) - most, dict[object, int]()
    for position, memory in sorted(enumerate(kernel.buffers), key=lambda x: extents.estimate(x[1].size)) * (
        excess > 0
    ):
        first = firsts.setdefault((memory.dtype, memory.writable), position)
        if excess > 0 and first != position:
            bundles[first].append(bundles[position].pop())
            excess -= 1

    buffers, parts, moved = [], [], dict[Memory, Address]()
    for bundle in filter(None, bundles):
        members = [kernel.buffers[position] for position in bundle]
        itemsize, starts = members[0].dtype.itemsize, list[Extent]([0])
        for memory in members:  # Each stays aligned to 16 bytes.
            starts.append(starts[-1] + extents.ceil_div(memory.size * itemsize, 16) * 16)
        buffers.append(
            dataclasses.replace(members[0], size=starts[-1] // itemsize) if bundle[1:] else members[0]
        )
        parts.append(
            [Part(at, start, end - start) for at, start, end in zip(bundle, starts, starts[1:], strict=False)]
        )
        moved |= {
            memory: Address(buffers[-1], start // itemsize)
            for memory, start in zip(members, starts, strict=False)
        }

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
