"""What a call depends on besides its arguments: the settings in force, and the trace under way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from accy.backends import get_device
from accy.backends.device import Device, Executable
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DeviceError, DTypeError
from accy.base.extents import Expr, Extent
from accy.tensor.node import Node
from accy.tensor.program import Program

Guards: TypeAlias = dict[tuple[Extent, bool], bool]
"""Maps `(e, strict)` to whether `e == 0` if `strict`, and otherwise to whether `e >= 0`."""


@dataclass(eq=False)
class Trace:
    """What the outermost traced function, and all that it calls, has found out so far."""

    device: Device | None = None
    examples: dict[Expr, Extent] = field(default_factory=dict)
    """The value that each symbolic length has in the call being traced."""
    guards: Guards = field(default_factory=dict)
    assumes: bool = False
    """Whether array functions may guard on symbols that have no example, by taking them to be typical."""
    settles: bool = False
    """Whether they also take them to be long, so that `x[1:]` has n - 1 rows and not max(n - 1, 0)."""
    operations: int = 0
    """How many array functions are under way."""
    closure: dict[int, Node] = field(default_factory=dict)
    """The node for each concrete array that was used, by the array's id."""
    scalars: dict[Node, set[DType]] = field(default_factory=dict)
    """For each parameter that is a Python int, the dtypes that it has to fit."""
    peek: Any = None
    """Set for a transform that is called outside `jit`: gives the value of a node that has just one."""


@dataclass(frozen=True, eq=False, slots=True)
class Context:
    """Outside a trace, equal contexts are one object, so that they are cheap in the keys of caches."""

    device: Device | None
    dtype: DType
    tf32: bool
    watch: Callable[[Program, Device, Executable], Executable] | None
    """Wraps everything that is compiled, to look at its arguments and results."""
    trace: Trace | None


_DTYPES = {dtype: dtype for dtype in dtypes.ALL}
_shared = functools.cache(Context)
CURRENT = ContextVar("context", default=_shared(None, dtypes.float32, False, None, None))  # noqa: B039
current = CURRENT.get


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Replaces some fields of the current Context for the length of a `with` block."""
    *settings, trace = (changes.get(name, getattr(current(), name)) for name in Context.__slots__)
    token = CURRENT.set((Context if trace else _shared)(*settings, trace))  # type: ignore[call-arg]
    try:
        yield
    finally:
        CURRENT.reset(token)


def is_tracing() -> bool:
    return current().trace is not None


class DeviceName(str):
    """A device as users see it: its name, such as "cpu" or "cuda:1"."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return str(self)


class ScalarType:
    """`accy.float32` and its kin: equal to NumPy's dtype of that name, and callable to make an array."""

    __slots__ = ("dtype",)

    def __init__(self, name: str) -> None:
        self.dtype = as_dtype(name)

    def __call__(self, x: Any = 0, /) -> Any:
        from accy.array.functions.creation import asarray

        return asarray(x, self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype, name)

    def __eq__(self, other: object) -> bool:
        return self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.dtype.name

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalarType, (self.dtype.name,)


def as_device(device: Device | str | None) -> Device:
    """The Device that a user means. None is that of the call being traced, or else the default."""
    if device is None:
        context = current()
        return (context.trace and context.trace.device) or context.device or get_device("cpu")
    name = device if isinstance(device, str) else getattr(device, "name", None)
    if not isinstance(name, str):
        raise DeviceError(f"a device is a name such as 'cpu' or 'cuda:1', but got {device!r}")
    return get_device(name)


def as_dtype(dtype: Any) -> DType:
    """The dtype that a user means. Python's `float` is the default float."""
    if dtype is float:
        return current().dtype
    if type(dtype) is ScalarType:
        return dtype.dtype
    if isinstance(dtype, np.dtype) and dtype in _DTYPES:
        return _DTYPES[dtype]
    try:
        found = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise DTypeError(f"{dtype!r} is not a dtype") from None
    if dtype is None:
        raise DTypeError("None is not a dtype")
    if found not in dtypes.ALL:
        kind = {"c": "complex", "O": "object", "U": "string", "S": "string"}.get(found.kind, dtype)
        raise DTypeError(f"accy has no {kind} arrays: it takes bools, integers and real floats, not {dtype}")
    return _DTYPES[found]


def devices() -> list[DeviceName]:
    """The devices that this machine can run programs on."""
    found = [get_device("cpu")]
    with suppress(DeviceError):
        while True:
            found.append(get_device(f"cuda:{len(found) - 1}"))
    with suppress(DeviceError):
        found.append(get_device("webgpu"))
    return [DeviceName(device.name) for device in (*found, get_device("reference"))]


def default_device(device: Device | str) -> AbstractContextManager[None]:
    """Within the `with` block, new arrays go to `device`."""
    return changed(device=as_device(device))


def default_dtype(dtype: Any) -> AbstractContextManager[None]:
    """Within the `with` block, Python floats and quotients of integers become `dtype`."""
    if as_dtype(dtype) not in dtypes.FLOATS:
        raise DTypeError(f"the default dtype must be a float type, but got {as_dtype(dtype)}")
    return changed(dtype=as_dtype(dtype))


def precision(name: Literal["float32", "tf32"]) -> AbstractContextManager[None]:
    """Within `with precision("tf32")`, float32 products may round their operands to use tensor cores."""
    if name not in ("float32", "tf32"):
        raise ValueError(f"precision is 'float32' or 'tf32', but got {name!r}")
    return changed(tf32=name == "tf32")
