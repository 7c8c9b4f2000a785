"""The families, by the primitive or composite that each can stand in for."""

from collections.abc import Callable

from accy.library import argsort, cumulative, matmul
from accy.tensor.node import Node

Family = Callable[..., Node | list[Node] | None]
"""Called as `family(target, *operands, **params)`. It builds the op from `custom_call` nodes and ordinary
ones, or gives None to leave the op to the fuser."""

FAMILIES: dict[str, Family] = {
    "argsort": argsort.expand,
    "cumulative": cumulative.expand,
    "dot_general": matmul.expand,
}
