"""The families, and the choice among their kernels for a query."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy.kernel.hardware import Target
from accy.library import (
    activation,
    attention,
    convolution,
    cumulative,
    factor,
    filter,
    histogram,
    image,
    indexing,
    layout,
    matmul,
    random,
    reduction,
    rows,
    segmented,
    sorting,
    sparse,
    spatial,
    stencil,
    winners,
)
from accy.library.family import Descriptor, Family, Query
from accy.library.matmul import special
from accy.tensor import build
from accy.tensor.node import Node, Type

FAMILIES: tuple[Family, ...] = (
    activation.FAMILY,
    activation.FUSED,
    attention.FAMILY,
    special.MATRICES,
    matmul.FAMILY,
    special.VECTOR,
    special.OUTER,
    convolution.FAMILY,
    convolution.INPUT_GRADIENT,
    convolution.FILTER_GRADIENT,
    convolution.POOL,
    layout.FAMILY,
    reduction.FAMILY,
    rows.FAMILY,
    rows.CROSS_ENTROPY,
    indexing.GATHER,
    indexing.SCATTER,
    indexing.SCATTER_ADD,
    cumulative.FAMILY,
    sorting.SORT,
    sorting.TOP_K,
    filter.FAMILY,
    histogram.FAMILY,
    segmented.FAMILY,
    random.FAMILY,
    sparse.FAMILY,
    factor.FAMILY,
    factor.ELIMINATION,
    spatial.FAMILY,
    spatial.NEIGHBORS,
    image.FAMILY,
    stencil.FAMILY,
)


@dataclass(frozen=True)
class Choice:
    """The answer to a query."""

    query: Query
    descriptor: Descriptor
    schedule: Any

    def candidates(self, target: Target) -> list["Choice"]:
        """The same with each distinct schedule, the default first."""
        schedules = {repr(s): s for s in self.descriptor.schedules(self.query, target)}
        return [dataclasses.replace(self, schedule=schedule) for schedule in schedules.values()]

    def expand(self, target: Target, operands: Sequence[Node]) -> list[Node]:
        operands = reshaped(operands, self.query.operands)
        return list(self.descriptor.expand(self.query, self.schedule, target, *operands))


def reshaped(nodes: Sequence[Node], types: Sequence[Type]) -> list[Node]:
    return [build.reshape(x, type_.shape) for x, type_ in zip(nodes, types, strict=True)]


def choices(query: Query, descriptors: Collection[Descriptor], target: Target) -> Iterator[Choice]:
    """Those of `descriptors` that answer `query`."""
    if any(0 in x.shape for x in (*query.operands, *query.results)):
        return
    for descriptor in descriptors:
        if query.dtype not in descriptor.dtypes or ("gpu" if target.gpu else "cpu") not in descriptor.devices:
            continue
        if choice := tuned(query, descriptor, target):
            yield choice


def tuned(query: Query, descriptor: Descriptor, target: Target) -> Choice | None:
    """`descriptor` with its winning schedule, or else its default. None if it has no schedule for `query`."""
    schedules = iter(descriptor.schedules(query, target))
    if (default := next(schedules, None)) is None:
        return None
    name = winners.find(descriptor, query, target)
    winner = next((s for s in schedules if repr(s) == name), default) if name else default
    return Choice(query, descriptor, winner)
