"""The families, by the primitive or composite that each can stand in for."""

from collections.abc import Callable

from accy.library import argsort, cumulative, matmul
from accy.tensor.node import Node

Family = Callable[..., Node]
"""Called as `family(target, *operands, **params)`. It builds the op from `custom_call` nodes, and from
ordinary ones where the fuser would do better."""

FAMILIES: dict[str, Family] = {
    "argsort": argsort.expand,
    "cumulative": cumulative.expand,
    "dot_general": matmul.expand,
}
