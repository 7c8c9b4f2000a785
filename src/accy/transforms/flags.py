"""Splitting a sequence by a flag on each item, and joining it again."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

from accy.base import dtypes
from accy.tensor.node import Node

T = TypeVar("T")
Flags: TypeAlias = Sequence[bool]


def pick(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def drop(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if not flag]


def merge(flags: Flags, picked: Iterable[T], others: Iterable[T]) -> list[T]:
    """Undoes `pick` and `drop`."""
    sources = iter(others), iter(picked)
    return [next(sources[flag]) for flag in flags]


def spread(flags: Flags, picked: Iterable[T]) -> list[T | None]:
    """Undoes `pick`, with None for the items that it left out."""
    return merge(flags, picked, [None] * len(flags))


def present(items: Iterable[object]) -> list[bool]:
    return [item is not None for item in items]


def floats(nodes: Iterable[Node]) -> list[bool]:
    """Which nodes can have a derivative."""
    return [node.dtype in dtypes.FLOATS for node in nodes]
