"""Gives `Array` its operators and NumPy's methods, which are the array functions under other names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from accy.array.context import is_tracing
from accy.array.core import Array, traced
from accy.array.functions import (
    creation,
    dlpack,
    elementwise,
    indexing,
    manipulation,
    products,
    reductions,
    selection,
)
from accy.array.lengths import Length
from accy.base.errors import DTypeError

Function = Callable[..., Array]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_OPERANDS = (Array, float, int, np.ndarray, np.generic, Length, list, tuple, complex)

_ARITHMETIC: dict[str, tuple[Function, str | None]] = {
    "add": (elementwise.add, "add"),
    "sub": (elementwise.subtract, "subtract"),
    "mul": (elementwise.multiply, "multiply"),
    "truediv": (elementwise.divide, "divide"),
    "floordiv": (elementwise.floor_divide, "floor_divide"),
    "mod": (elementwise.remainder, "remainder"),
    "pow": (elementwise.pow, "pow"),
    "and": (elementwise.bitwise_and, "bitwise_and"),
    "or": (elementwise.bitwise_or, "bitwise_or"),
    "xor": (elementwise.bitwise_xor, "bitwise_xor"),
    "lshift": (elementwise.bitwise_left_shift, "left_shift"),
    "rshift": (elementwise.bitwise_right_shift, "right_shift"),
    "matmul": (products.matmul, None),
}
"""Each operator's function, and the row of the elementwise table that it applies to Python scalars."""


def _binary(function: Function, op: str | None = None, swapped: bool = False) -> Callable[[Array, Any], Any]:
    def method(self: Array, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if self._form.weak and op and is_tracing() and (other := traced(other))._form.weak:
            return elementwise.on_python_scalars(op, *((other, self) if swapped else (self, other)))
        return function(other, self) if swapped else function(self, other)

    return method


def _unary(function: Function, op: str) -> Function:
    def method(self: Array) -> Array:
        return elementwise.on_python_scalars(op, self) if self._form.weak and is_tracing() else function(self)

    return method


def _spreading(function: Function) -> Function:
    """Lets `x.reshape(2, 3)` stand for `x.reshape((2, 3))`."""

    def method(self: Array, *items: Any, **options: Any) -> Array:
        return function(self, *([items] if len(items) > 1 else items), **options)

    method.__doc__ = function.__doc__
    return method


def _reduction(function: Function) -> Function:
    """`numpy.sum(x)` and its kin call the method of the same name, with `out=None` and `dtype=None`."""

    @functools.wraps(function)
    def method(*args: Any, **options: Any) -> Array:
        if "out" in options:
            options = {name: x for name, x in options.items() if x is not None}
        return function(*args, **options)

    return method


def _refuse_assignment(self: Array, index: Any, value: Any) -> NoReturn:
    raise DTypeError("arrays are immutable: instead of `x[i] = v`, write `x = x.at[i].set(v)`")


def _namespace(self: Array, /, *, api_version: str | None = None) -> Any:
    if api_version not in (None, *API_VERSIONS):
        raise ValueError(f"accy follows the array API versions {API_VERSIONS}, but got {api_version!r}")
    return sys.modules["accy"]


def install() -> None:
    members: dict[str, Any] = {
        "__neg__": _unary(elementwise.negative, "negative"),
        "__abs__": _unary(elementwise.abs, "abs"),
        "__invert__": _unary(elementwise.bitwise_invert, "invert"),
        "__pos__": lambda self: self,
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": lambda self, ndigits=0: elementwise.round(self, ndigits),
        "__eq__": _binary(elementwise.equal),
        "__ne__": _binary(elementwise.not_equal),
        "__lt__": _binary(elementwise.less),
        "__le__": _binary(elementwise.less_equal),
        "__gt__": _binary(elementwise.greater),
        "__ge__": _binary(elementwise.greater_equal),
        "__hash__": None,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__getitem__": indexing.getitem,
        "__setitem__": _refuse_assignment,
        "__array_namespace__": _namespace,
        "__dlpack__": dlpack.to_dlpack,
        "__dlpack_device__": dlpack.dlpack_device,
        "at": property(indexing.At),
        "T": property(manipulation.permute_dims),
        "mT": property(manipulation.matrix_transpose),
        "reshape": _spreading(manipulation.reshape),
        "transpose": _spreading(manipulation.permute_dims),
        "flatten": manipulation.ravel,
        "named": manipulation.name_axes,
        "trace": products.trace_sum,
        "copy": creation.array,
        "view": elementwise.bitcast,
        "real": property(elementwise.positive),
        "imag": property(creation.zeros_like),
        "conj": elementwise.positive,
        "tobytes": lambda self: np.asarray(self).tobytes(),
    }
    for name, (function, op) in _ARITHMETIC.items():
        members |= {f"__{name}__": _binary(function, op), f"__r{name}__": _binary(function, op, swapped=True)}
    for module, names in (
        (creation, "astype to_device block_until_ready"),
        (elementwise, "clip round"),
        (manipulation, "ravel squeeze swapaxes repeat unnamed rename split_axis merge_axes"),
        (reductions, "argmax argmin cumsum cumprod"),
        (products, "dot diagonal"),
        (indexing, "take"),
        (selection, "argsort nonzero searchsorted"),
    ):
        members |= {name: getattr(module, name) for name in names.split()}
    for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all"):
        members[name] = _reduction(getattr(reductions, name))
    for name, member in members.items():
        setattr(Array, name, member)
