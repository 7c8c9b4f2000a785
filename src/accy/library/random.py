"""The streams of random words from which every distribution draws. The fuser builds their kernels."""

from dataclasses import dataclass
from typing import Any

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.library.family import Family, Problem, Query, result_types
from accy.tensor.node import Node, Type

KEYS = {
    "philox": Type(dtypes.uint32, (4,)),
    "threefry": Type(dtypes.uint32, (2,)),
    "squares": Type(dtypes.uint64, (1,)),
}


@dataclass(frozen=True)
class Random(Query):
    """The first `count` words of a key's stream."""

    algorithm: str
    count: Extent
    dtype: DType = dtypes.uint32

    @property
    def operands(self) -> tuple[Type, ...]:
        return (KEYS[self.algorithm],)

    @property
    def results(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.count,)),)

    @property
    def is_valid(self) -> bool:
        return self.algorithm in KEYS


def _pose(node: Node, key: Node, *, algorithm: str, **_: Any) -> Problem:
    return Problem(Random(algorithm, result_types(node)[0].size), [key])


FAMILY = Family("random", Random, {"random_words": _pose})
