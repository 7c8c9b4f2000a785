"""What the definitions of library ops have in common. Call these while tracing."""

from collections.abc import Callable
from typing import Any

from accy.array import pytree
from accy.array.core import Array, node_of, wrap
from accy.array.promotion import converted, inexact, result_type, stretched
from accy.array.tracing import composite
from accy.base import dtypes
from accy.tensor import primitives as p


def float_op(
    name: str, definition: Callable[..., Array], *operands: Array | None, **attributes: Any
) -> Array:
    """A composite that computes `definition` in at least float32, and rounds once to the operands' dtype."""
    dtype = inexact(result_type(*pytree.leaves(operands)))

    def rounded(*operands: Array | None) -> Array:
        wide = pytree.map(lambda x: converted(x, dtypes.widened(dtype)), operands)
        return converted(definition(*wide), dtype)

    return composite(name, rounded, *operands, **attributes)


def materialized(x: Array) -> Array:
    """`x`, computed once and stored in the order of its axes."""
    return wrap(p.materialize(node_of(x)))


def checked(x: Array, holds: Array, message: str, bounds: bool = False) -> Array:
    """`x`, of which using an element where `holds` is false raises `message`: an IndexError if `bounds`."""
    node = p.check(node_of(x), stretched(holds, x.shape), message=message, bounds=bounds)
    return wrap(node, x._form.but(weak=False))
