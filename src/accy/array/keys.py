"""What the caches of compiled code know about an argument: an operand's Signature, or a static value."""

from typing import Any, TypeAlias

import numpy as np

from accy.array.context import DeviceName, ScalarType, current
from accy.array.core import Form, python_floats, to_host
from accy.base import dtypes

Key: TypeAlias = Any
"""Anything hashable."""
Signature: TypeAlias = Form | type | int
"""What matters about a leaf: an array's Form, a Python scalar's type, or a size's value."""

ATOMS: frozenset[type] = frozenset(
    {int, bool, str, type, type(None), type(...), DeviceName, ScalarType, *map(type, dtypes.ALL)}
)
"""The types whose values are keys as they are."""


def operand_leaf(x: Any) -> tuple[Any, Signature]:
    """An operand that is not an Array, made ready for `Call.run`, and its Signature."""
    if isinstance(x, float):
        return x, float
    if type(x) is bool or (type(x) is int and -(2**63) <= x < 2**63):
        return x, type(x)
    if (values := python_floats(x)) is not None:
        return values, Form.of(current().dtype, values.shape, weak=True, place="host")
    values = to_host(x)
    return values, Form.of(values.dtype, values.shape, place="host")


def frozen(value: Any) -> Key:
    """A key for a static value, which tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    kind = type(value)
    if kind in ATOMS:
        return kind, value
    if isinstance(value, (tuple, list)):
        return kind, *map(frozen, value)
    if isinstance(value, float | np.floating):
        return kind, float(value).hex()
    if kind is dict:
        return kind, *value, *map(frozen, value.values())
    if kind is frozenset:
        return kind, frozenset(map(frozen, value))
    if hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.eq:
        return kind, *(
            frozen(getattr(value, name)) for name, f in kind.__dataclass_fields__.items() if f.compare
        )
    return kind, value
