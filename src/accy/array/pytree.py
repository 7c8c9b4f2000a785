"""Nested containers of arrays. Dataclasses are registered under accy's own optree namespace."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optree

NAMESPACE = "accy"

Structure: TypeAlias = optree.PyTreeSpec
IsLeaf: TypeAlias = Callable[[Any], bool] | None


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, and the structure that holds them. None has no leaves."""
    return optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return structure.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`. Those of a dict come in the order of its sorted keys."""
    return flatten(tree, is_leaf)[0]


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree of `function(leaf, *the matching leaves of others)`."""
    return optree.tree_map(function, tree, *others, is_leaf=is_leaf, namespace=NAMESPACE)


def map_with_path(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """Like `map`, but `function` first takes the tuple of keys and positions that leads to the leaf."""
    return optree.tree_map_with_path(function, tree, *others, is_leaf=is_leaf, namespace=NAMESPACE)
