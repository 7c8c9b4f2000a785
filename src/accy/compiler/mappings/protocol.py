"""What lowering asks of a mapping, and the pieces that mappings share.

A thread takes a tile of rows. It sweeps its share of their terms, a segment at a time, into `slots`
accumulators; `combine` turns those into one value for each of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from accy import kernel as k
from accy.base.dtypes import DType
from accy.base.extents import Extent, ceil_div
from accy.kernel import Scalar
from accy.kernel.builder import current
from accy.kernel.ir import index_operand

SEGMENT_STEPS = 64
"""A float sum moves to a wider total after this many additions, which bounds its rounding error."""


class Point(NamedTuple):
    row: Scalar
    own_row: Scalar
    """Which of the thread's rows that is."""
    term: Scalar = 0
    slot: Scalar = 0
    cell: Scalar = 0
    """Where a value that a later sweep needs is kept."""


class Mapping(Protocol):
    threads: int
    own_rows: int
    slots: int
    segmented: bool
    unrolled: bool
    """Whether a sweep is written out, so that its cells are registers."""
    ahead: int
    """If set, what lies so many runs of the last axis further on is worth fetching early."""
    stacked: int
    """If set, a segment is one of so many rows. Their accumulators are set aside, and combined at once."""
    staged_rows: int
    """If set, each block has so many rows, and its arrays should pass through shared memory."""

    def tiles(self) -> Iterator[Any]: ...

    def rows(self, tile: Any) -> Iterator[Point]: ...

    def is_leader(self) -> Scalar:
        """Whether, of the threads that share a row, this is the one that stores its results."""

    def segments(self, tile: Any) -> Iterator[Any]: ...

    def sweep(self, tile: Any, segment: Any) -> Iterator[Point]: ...

    def each_slot(self) -> Iterator[Scalar]: ...

    def combine(self, accumulators: Sequence[k.Buffer], combine: str) -> None: ...

    def cells(self, dtype: DType) -> k.Buffer | None:
        """Room for a value at every point of a sweep, if that is cheap."""


@runtime_checkable
class Banded(Mapping, Protocol):
    """A mapping whose tiles are single rows, and can be those of a band."""

    def first_row(self) -> Scalar: ...


def peeled(row: Scalar, length: Extent, width: int) -> tuple[Extent, Callable[[Scalar], Scalar]]:
    """How many terms of a row come before memory is aligned to `width`, and the term at a step from there."""
    start = k.index(row) * length

    def term(step: Scalar) -> Scalar:
        # As a symbol, the term comes back whole from a position. The vectorizer sees through it.
        found = width * ceil_div(start, width) - start + k.index(step)
        return k.lift(current().bind(index_operand(found), 0, length - 1))

    return -start % width, term


def joined(outer: Scalar, inner: Scalar, axis: tuple[Extent, Extent]) -> Scalar:
    """A position on an axis, in a form from which indexing can take its two parts back."""
    outers, inners = map(k.lift, axis)
    return k.assume(outer, 0, outers - 1) * inners + k.assume(inner, 0, inners - 1)
