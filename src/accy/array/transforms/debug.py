"""Seeing inside compiled code: `debug_print` and `debug_nans`."""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from accy.array import context, pytree
from accy.array.core import Array, node_of
from accy.backends.device import Device, Executable, Storage
from accy.base import dtypes
from accy.base.errors import NaNError
from accy.base.extents import Expr
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.tensor.reference import Reference

_FIELD = "\0"


class _Field:
    """Stands in for an array within a container, and becomes an operand when its turn comes to be shown."""

    def __init__(self, x: Array, operands: list[Node]) -> None:
        self.x, self.operands = x, operands

    def __repr__(self) -> str:
        self.operands.append(node_of(self.x))
        return _FIELD


class _Template(string.Formatter):
    """Fills in the fields that are known now, and leaves one for each array, to fill in at run time."""

    def __init__(self) -> None:
        self.operands: list[Node] = []

    def parse(self, text: str) -> Any:
        return [(_escaped(literal), *field) for literal, *field in super().parse(text)]

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return value if isinstance(value, Array) else super().convert_field(value, conversion)

    def format_field(self, value: Any, specification: str) -> str:
        if not isinstance(value, Array):
            value = pytree.map(lambda x: _Field(x, self.operands) if isinstance(x, Array) else x, value)
            return _escaped(format(value, specification)).replace(_FIELD, "{}")
        format(np.zeros((1,) * value.ndim, value.dtype), specification)  # Fails now if it would at run time.
        self.operands.append(node_of(value))
        return f"{{:{specification}}}"


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def debug_print(text: str, *args: Any, **kwargs: Any) -> None:
    """Prints `text.format(*args, **kwargs)` each time that this line runs, in compiled code too.

    Under `vmap` it prints once for each element, if any of its arrays is mapped.
    """
    if not context.is_tracing():
        print(text.format(*args, **kwargs))
        return
    template = _Template()
    text = template.format(text, *args, **kwargs)
    p.print(*template.operands, text=text)


def debug_nans() -> AbstractContextManager[None]:
    """Within the `with` block, a result that holds a NaN raises an error that names the line which made it.

    An op of the backward pass has the line of the op that it is the derivative of.
    """
    return context.changed(watch=_watch_for_nans)


def _has_nan(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in dtypes.FLOATS and bool((x != x).any())


class _Blame(Reference):
    """Follows each NaN back to the op that made it, so that those which `where` discards get no blame."""

    def __init__(self, symbols: Mapping[Expr, int]) -> None:
        super().__init__(symbols)
        self.makers: dict[Node, Node | None] = {}
        self.latest: Node | None = None
        """The maker of a NaN among the results of the Program that ran last."""

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        for node, x in zip(program.parameters, arguments, strict=True):
            self.makers[node] = self.latest if _has_nan(x) else None
        results = super().run(program, arguments)
        self.latest = self._first(program.results) or self.latest
        return results

    def _first(self, nodes: Sequence[Node]) -> Node | None:
        return min(filter(None, map(self.makers.get, nodes)), key=lambda node: node.serial, default=None)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        inherited, several = self._first(node.operands), isinstance(node.types, tuple)
        outer, self.latest = self.latest, inherited
        value = super().evaluate(node, *operands)
        made = None if any(map(_has_nan, operands)) else node
        self.makers[node] = self.latest if several else (inherited or made) if _has_nan(value) else None
        self.latest = outer
        return value

    def collective(self, node: Node, x: np.ndarray, **_: Any) -> list[np.ndarray]:
        """The other ranks are not running the program again."""
        return [x]

    def print(self, node: Node, *operands: np.ndarray, text: str) -> list[np.ndarray]:
        return []


def _watch_for_nans(program: Program, device: Device, executable: Executable) -> Executable:
    def execute(storages: Sequence[Storage], values: Sequence[int]) -> list[Storage]:
        blame = _Blame(dict(zip(program.symbols, values, strict=True)))

        def read(storages: Sequence[Storage], nodes: Sequence[Node]) -> list[np.ndarray]:
            return [
                device.download(s, x.dtype, blame.known(x.shape))
                for s, x in zip(storages, nodes, strict=True)
            ]

        results = executable(storages, values)
        if not any(map(_has_nan, read(results, program.results))):
            return results
        arguments = read(storages, program.parameters)
        blame.run(program, arguments)
        if blame.latest:
            raise NaNError(f"{blame.latest.op} made a NaN in a {blame.latest.types}", blame.latest.location)
        cause = "an argument held one" if any(map(_has_nan, arguments)) else "rounding or overflow made it"
        raise NaNError(f"a result of this call holds a NaN: {cause}")

    return execute
