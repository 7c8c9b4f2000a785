"""Combines updates into the rows of a table, where many may go to one row."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.kernel.hardware import Target
from accy.library.accumulate import cpu, gpu, sliced
from accy.library.accumulate.updates import Updates
from accy.tensor import build
from accy.tensor.node import Node

Schedule: TypeAlias = cpu.Copies | gpu.Tables | sliced.Slices


def schedules(updates: Updates, dtype: DType, target: Target) -> Iterator[Schedule]:
    dtype = dtypes.widened(dtype)
    if not target.gpu:
        yield from cpu.schedules(updates, dtype, target)
    elif updates.combine:
        yield from gpu.copied(updates, dtype, target)
        yield from sliced.schedules(updates, dtype, target)
        yield from gpu.in_place(updates, dtype, target)


def accumulated(
    table: Node, amounts: Node, where: Sequence[Node], updates: Updates, schedule: Schedule, target: Target
) -> Node:
    """`table` with the updates in it. `where` is a key for each, and what else `updates.locate` reads."""
    dtype = table.dtype
    if updates.combine is not None:
        table, amounts = build.widen(table), build.widen(amounts)
    match schedule:
        case cpu.Copies():
            table = cpu.accumulated(table, [amounts, *where], updates, schedule, target)
        case gpu.Tables():
            table = gpu.accumulated(table, [amounts, *where], updates, schedule)
        case sliced.Slices():
            table = sliced.accumulated(table, [amounts, *where], updates, schedule)
    return build.convert(table, dtype)
