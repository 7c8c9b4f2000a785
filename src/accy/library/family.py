"""What a family gives the compiler, and the hooks through which its kernels read and write.

A family poses an op as a typed `Query`, and has a `Descriptor` for each way that it knows to answer one.
A family never sees buffers. It reads a `Source` and writes a `Sink`, and the fuser fills those with the
views and elementwise work on either side of it. A plain `k.Buffer` serves as either.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.base.extents import Extent, Shape
from accy.kernel import Scalar, Value
from accy.kernel.hardware import Target
from accy.kernel.ir import Address
from accy.tensor import build
from accy.tensor.node import Node, Type

ANYWHERE = ("cpu", "gpu")


class Query:
    """The base of the frozen dataclasses that say what a kernel must do. Lengths may be symbolic.

    A kernel for a query writes arrays of the types `results`, and reads arrays of the types `operands`.
    """

    dtype: DType

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.fields.items())})"

    @property
    def fields(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}  # type: ignore[arg-type]

    @property
    def is_valid(self) -> bool:
        """False if its fields describe no op. The compiler never poses such a query, but a user may."""
        return True

    @property
    def operands(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def results(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def general(self) -> Query:
        """The query of another family that this is a special case of, but for the shapes of its arrays."""
        return self


class Problem(NamedTuple):
    """An op, posed as a query. Operands and results are reshaped between the two forms as needed."""

    query: Query
    operands: Sequence[Node]
    finish: Callable[..., Sequence[Node]] = lambda *results: results
    """From the query's results to the op's, where that takes more than a reshape."""


@dataclass(frozen=True)
class Descriptor:
    """One algorithm of a family."""

    target: str
    """Its name in the catalog."""
    version: int
    """Raise it when the kernels change enough to outdate a tuning."""
    dtypes: Collection[DType]
    schedules: Callable[[Any, Target], Iterable[Any]]
    """The candidates for a query, with the default first; none if its constraints are not met.

    Only tuning reads past the first, so make it a generator. A winner is remembered by its `repr`, and serves
    similar sizes too: keep the query's lengths out of it.
    """
    expand: Callable[..., Sequence[Node]]
    """Called as `expand(query, schedule, target, *operands)`. It builds the results from `custom_call` nodes,
    and from ordinary ones where the fuser would do better."""
    devices: Collection[str] = ANYWHERE
    example: Query | None = None
    """A typical query, for which `accy catalog` lists the schedules."""


@dataclass(frozen=True)
class Family:
    name: str
    query: type[Query]
    ops: Mapping[str, Callable[..., Problem | None]]
    """How to pose each primitive or named composite, called as `pose(node, *operands, **node.params)`.

    Only a function with a parameter named `batched` is shown composites that have been through `vmap`.
    """
    descriptors: Sequence[Descriptor] = ()
    """In order of preference. Where none answers, a composite is inlined."""
    for_constants: Sequence[Descriptor] = ()
    """Preferred where the op's last operand does not change. What they `materialize` from it is made once."""


class Source(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def extents(self) -> Shape: ...

    def __getitem__(self, at: Any) -> Value:
        """The element at an index that is within `extents`."""

    def address(self, at: Any) -> Address | None:
        """Where that element is stored, or None if it is computed."""

    def prefetch(self, at: Any) -> None:
        """A hint, for an index that may be out of range."""


class Sink(Protocol):
    def __setitem__(self, at: Any, value: Scalar) -> None:
        """Gives one element of the result, which is converted to its dtype. Each is given exactly once."""

    def prefetch(self, at: Any) -> None:
        """A hint, for an index that may be out of range."""


@runtime_checkable
class Epilogue(Sink, Protocol):
    """A Sink that does more than store."""

    @property
    def cost(self) -> int:
        """The operations for each element."""

    @property
    def streams(self) -> Sequence[object]:
        """The arrays, such as a residual, of which it reads an element for each that it is given."""


class Unused:
    """The Sink of a result that nothing needs."""

    def __setitem__(self, at: Any, value: Scalar) -> None:
        """Nothing is stored."""

    def prefetch(self, at: Any) -> None:
        """There is nothing to fetch."""


@dataclass(frozen=True)
class Instance:
    """One kernel of a family, specialised for a query and a target."""

    target: str
    body: Callable[..., None]
    """Builds the kernel, grid included. It takes `schedule`, a Sink for each result, then the Sources."""
    schedule: Any
    results: tuple[Type, ...]
    reads: tuple[float, ...]
    """How often the kernel reads each element of each operand, and so repeats a prologue. Infinity asks
    for an operand that has addresses: only views are fused into it."""
    writes_rows: bool = False
    """Whether it is as fast wherever each run along the last axis of a result is stored."""
    buffers: int = 0
    """How many of the last results come as plain `k.Buffer`s, which the kernel may read and write at will.
    They exist even if nothing reads them afterwards, so they serve as scratch space too."""
    updated: int = 0
    """How many of the last buffers start as the first operands, in place if they can. Those have no Source,
    and no entry in `reads`."""

    def __str__(self) -> str:
        return f"{self.target}{self.schedule}"


def combines(combine: str | None, dtype: DType) -> bool:
    return combine in REDUCTIONS and dtype in ELEMENTWISE[combine].dtypes


def result_types(node: Node) -> tuple[Type, ...]:
    return node.types if isinstance(node.types, tuple) else (node.types,)


def with_every_batch_axis(operands: Sequence[Node], batched: Sequence[Sequence[bool]]) -> list[Node]:
    """The operands of a composite, each stretched over the leading axes that `vmap` gave to any of them."""
    gained = [[axis for axis, flags in enumerate(batched) if flags[at]] for at in range(len(operands))]
    found = {
        axis: n
        for x, axes in zip(operands, gained, strict=True)
        for axis, n in zip(axes, x.shape, strict=False)
    }
    batch = [found[axis] for axis in range(len(batched))]
    stretched = []
    for x, axes in zip(operands, gained, strict=True):
        shape = [*batch, *x.shape[len(axes) :]]
        stretched.append(build.broadcast(x, shape, [*axes, *range(len(batch), len(shape))]))
    return stretched


def strides(source: Source) -> tuple[Extent | None, ...]:
    """How many elements apart neighbours on each axis are stored; None where that is not steady."""
    index = [extents.symbol(f"%axis{axis}", 0, length - 1) for axis, length in enumerate(source.extents)]
    address = source.address(tuple(index))
    return tuple(extents.stride(address.offset, i) if address else None for i in index)
