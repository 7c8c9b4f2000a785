"""A plain product by the library of the card's maker. It fuses with nothing, so only tuning picks it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accy import kernel as k
from accy.base import dtypes
from accy.kernel import matrix
from accy.kernel.hardware import Target
from accy.library.family import Source, strides
from accy.library.matmul.query import BatchedProduct
from accy.tensor.node import Type

ROOM = Type(dtypes.uint8, (matrix.VENDOR_ROOM,))


@dataclass(frozen=True)
class CublasLt:
    """The schedule that stands for it."""


def serves(query: BatchedProduct, target: Target) -> bool:
    fixed = all(isinstance(length, int) for length in (query.batch, query.m, query.n, query.k))
    return "vendor_product" in target.features and query.dtype in dtypes.FLOATS and fixed


def product(
    tf32: bool,
    otherwise: Callable[[k.Buffer, Source, Source], None],
    schedule: CublasLt,
    out: k.Buffer,
    room: k.Buffer,
    a: Source,
    b: Source,
) -> None:
    """Operands that the library cannot read are multiplied `otherwise`."""
    stacks: list[Any] = [_stack(x) for x in (out, a, b)]
    if None in stacks:
        return otherwise(out, a, b)
    starts: list[Any] = [x.address((0, 0, 0)) for x in (out, a, b)]
    return matrix.vendor_product([*starts, room.address(0)], stacks, tf32)


def _stack(x: Source) -> matrix.Stack | None:
    start = x.address((0, 0, 0))
    numbers: list[Any] = [start and start.offset, *strides(x), *x.extents]
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        return None
    _, spacing, down, across, *shape = numbers
    if across == 1 and down >= shape[2]:
        return matrix.Stack(tuple(shape), spacing, down, by_columns=False)
    if down == 1 and across >= shape[1]:
        return matrix.Stack(tuple(shape), spacing, across, by_columns=True)
    return None
