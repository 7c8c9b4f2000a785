"""Nested containers of arrays. Dataclasses are registered under accy's own optree namespace."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import optree

from accy.base.errors import DTypeError, ShapeError

NAMESPACE = "accy"

T = TypeVar("T")
Structure: TypeAlias = optree.PyTreeSpec
IsLeaf: TypeAlias = Callable[[Any], bool] | None


class Fields(NamedTuple):
    data: tuple[str, ...]
    meta: tuple[str, ...]


registered: dict[type, Fields] = {}
"""The dataclasses that `register_dataclass` has been given."""


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, and the structure that holds them. None has no leaves."""
    return optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)


def children(tree: Any) -> tuple[list[Any], Structure]:
    """Like `flatten`, but only one level deep."""
    return flatten(tree, is_leaf=lambda x: x is not tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    if not isinstance(structure, Structure):
        raise DTypeError(
            f"unflatten takes the structure and then the leaves, but got a {type(structure).__name__}"
        )
    return structure.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`. Those of a dict come in the order of its sorted keys."""
    return flatten(tree, is_leaf)[0]


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree of `function(leaf, *the matching leaves of others)`."""
    found, structure = flatten(tree, is_leaf)
    return structure.unflatten(
        [function(*row) for row in zip(found, *_matching(structure, others), strict=True)]
    )


def map_with_path(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """Like `map`, but `function` first takes the tuple of keys and positions that leads to the leaf."""
    found, structure = flatten(tree, is_leaf)
    rows = zip(structure.paths(), found, *_matching(structure, others), strict=True)
    return structure.unflatten([function(*row) for row in rows])


def _matching(structure: Structure, trees: Sequence[Any]) -> Iterator[list[Any]]:
    for tree in trees:
        try:
            yield structure.flatten_up_to(tree)
        except ValueError:
            raise ShapeError(
                f"the trees need one structure, but got {sketch(structure)} and {sketch(flatten(tree)[1])}"
            ) from None


class _Star:
    def __repr__(self) -> str:
        return "*"


def sketch(structure: Structure) -> Any:
    """A tree of this structure, for messages: each leaf prints as a star."""
    return structure.unflatten([_Star()] * structure.num_leaves)


def spelled(path: Iterable[Any]) -> str:
    """A path as the subscripts that follow it."""
    return "".join(f"[{key!r}]" for key in path)


def labels(structure: Structure, whole: str) -> list[str]:
    """For messages, what to call each leaf of a tree that is called `whole`."""
    return [f"{whole} at {spelled(path)}" if path else whole for path in structure.paths()]


def register_dataclass(
    cls: type[T], data_fields: Sequence[str] | None = None, meta_fields: Sequence[str] | None = None
) -> type[T]:
    """Makes a dataclass a container of its data fields. Usable as a decorator.

    Meta fields are hashable values that are part of the structure, and so static under `jit`. By default
    they are the fields declared with `field(metadata={"static": True})`.
    """
    if not dataclasses.is_dataclass(cls):
        raise DTypeError(f"register_dataclass needs a dataclass, but got {cls!r}")
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    if meta_fields is None:
        static = [name for name, field in fields.items() if field.metadata.get("static")]
        meta_fields = static if data_fields is None else [name for name in fields if name not in data_fields]
    meta = tuple(meta_fields)
    data = tuple(name for name in fields if name not in meta) if data_fields is None else tuple(data_fields)
    if sorted(data + meta) != sorted(fields):
        raise DTypeError(f"{cls.__name__} has the fields {list(fields)}, but got {data} and {meta}")

    def take_apart(instance: Any) -> Any:
        return (
            [getattr(instance, name) for name in data],
            tuple(getattr(instance, name) for name in meta),
            data,
        )

    def put_together(fixed: Any, children: Any) -> Any:
        return cls(**dict(zip(data + meta, (*children, *fixed), strict=True)))

    kind: Any = cls
    optree.register_pytree_node(kind, take_apart, put_together, namespace=NAMESPACE)
    registered[cls] = Fields(data, meta)
    return cls
