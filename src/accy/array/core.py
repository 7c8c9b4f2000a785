"""The Array class, and the passage of values between Python, devices and the nodes of a Program."""

from __future__ import annotations

import dataclasses
import math
import operator
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from accy.array.context import DeviceName, as_device, as_dtype, current
from accy.array.lengths import Length, Size, size_of
from accy.backends.device import Device, Storage
from accy.backends.host import HostMemory
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import (
    AccyError,
    DeviceError,
    DonationError,
    DTypeError,
    RangeError,
    ShapeError,
    TracingError,
)
from accy.base.extents import Shape
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

Names: TypeAlias = tuple[str, ...] | None
Place: TypeAlias = Device | Literal["host", "traced", "donated"]

LARGEST_CONSTANT = 4096
"""NumPy data with more elements than this is passed to compiled code instead of being written into it."""

_C_TYPES: dict[DType, Any] = {
    dtype: np.ctypeslib.as_ctypes_type(dtype) for dtype in dtypes.ALL - dtypes.HALVES
}

_PLAIN_NUMPY = frozenset({np.ndarray, *(dtype.type for dtype in dtypes.ALL)} - {np.float64})
"""The types that carry their own dtype. NumPy's float64 scalar counts as a Python float."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Form:
    """All there is to know about an array but its elements. Equal Forms are one object: use `Form.of`.

    A weak array stands for a Python scalar. It is held in 64 bits until it meets a dtype to take on.
    """

    dtype: DType
    shape: Shape
    names: Names
    weak: bool
    place: Place

    @staticmethod
    def of(
        dtype: DType, shape: Shape, names: Names = None, weak: bool = False, place: Place = "traced"
    ) -> Form:
        key = (dtype, shape, names or None, weak, place)
        return _forms.get(key) or _forms.setdefault(key, Form(*key))

    def but(self, **changes: Any) -> Form:
        fields: Iterator[Any] = map(changes.get, Form.__match_args__, _fields_of(self))
        return Form.of(*fields)

    @property
    def type(self) -> Type:
        """The type that the elements are held in."""
        return Type(dtypes.float64 if self.weak and self.dtype in dtypes.FLOATS else self.dtype, self.shape)

    def __repr__(self) -> str:
        labels = [f"{name}=" for name in self.names] if self.names else [""] * len(self.shape)
        return f"{self.dtype}[{', '.join(f'{a}{n}' for a, n in zip(labels, self.shape, strict=True))}]"


_fields_of = operator.attrgetter(*Form.__match_args__)
_forms: weakref.WeakValueDictionary[tuple[Any, ...], Form] = weakref.WeakValueDictionary()


class Array:
    """An immutable, dense array: either bytes on a device, or a node of the Program being traced.

    Make one with `accy.asarray`. `accy.array.methods` adds the operators and NumPy's methods.
    """

    __slots__ = ("__weakref__", "_data", "_form")
    __array_priority__ = 100  # NumPy arrays on the left defer to this class's operators.

    def __init__(self, form: Form, data: Storage | Node | None) -> None:
        self._form = form
        self._data: Any = data

    @property
    def dtype(self) -> DType:
        return self._form.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        form = self._form
        return tuple(map(size_of, form.shape)) if form.place == "traced" else form.shape

    @property
    def ndim(self) -> int:
        return len(self._form.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize

    @property
    def names(self) -> Names:
        """The name of each axis, or None if they are positional."""
        return self._form.names

    @property
    def device(self) -> DeviceName:
        place = self._form.place
        return DeviceName((as_device(None) if isinstance(place, str) else place).name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_numpy(self, "a NumPy array"), dtype, copy=copy)

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        return self._scalar("a Python scalar")

    def tolist(self) -> Any:
        return to_numpy(self, "a list").tolist()

    def _scalar(self, wanted: str) -> Any:
        form = self._form
        if not form.shape and isinstance(form.place, HostMemory) and (kind := _C_TYPES.get(form.dtype)):
            storage = self._data  # Held while it is read. A NumPy view would cost more than a small op.
            return kind.from_address(storage.address).value
        values = to_numpy(self, wanted)
        if values.size != 1:
            raise ShapeError(f"only an array of one element converts to {wanted}, but got {self._form}")
        return values.item()

    def __bool__(self) -> bool:
        return bool(self._scalar("a bool"))

    def __int__(self) -> int:
        return int(self._scalar("an int"))

    def __float__(self) -> float:
        return float(self._scalar("a float"))

    def __complex__(self) -> complex:
        return complex(float(self))

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.ndim:
            raise DTypeError(f"only an integer scalar converts to a length or position, but got {self._form}")
        return int(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError(f"{self._form} has no axis to measure or iterate over")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        form = self._form
        if isinstance(form.place, str):
            return f"Array({form.place} {form})"
        values = np.array2string(to_numpy(self), separator=", ", prefix="Array(")
        values += "" if self.size else f", shape={form.shape}"
        names = f", names={form.names}" if form.names else ""
        return f"Array({values}, dtype={form.dtype}{names}, device={form.place.name!r})"

    def __str__(self) -> str:
        return repr(self) if isinstance(self._form.place, str) or self.names else str(to_numpy(self))

    def __format__(self, specification: str) -> str:
        return format(self._scalar("text"), specification) if specification else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_numpy, (to_numpy(self, "bytes"), self.device.name, self.names)

    def __copy__(self, memo: Any = None) -> Array:
        """Memory is copied when one of the two is donated, or at once if another library may write to it."""
        borrowed = self._form.place != "traced" and device_of(self) and self._data.borrowed
        return copied(self) if borrowed else Array(self._form, self._data)

    __deepcopy__ = __copy__

    if TYPE_CHECKING:

        def _operator(self, other: Any = None, /) -> Array: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = _operator
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = _operator
        __neg__ = __abs__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _operator
        __eq__ = __ne__ = _operator  # type: ignore[assignment]

        def __getattr__(self, name: str) -> Any: ...


# Concrete values


def to_host(x: Any, dtype: DType | None = None) -> np.ndarray:
    """Anything that NumPy can read as an array, with accy's default dtypes and native byte order."""
    if type(x) in _PLAIN_NUMPY and dtype is None and x.dtype in dtypes.ALL:
        return np.asarray(x)
    kinds = {type(x), *map(type, x if isinstance(x, list | tuple) else ())}
    if any(kind.__name__ in ("MaskedArray", "MaskedConstant") for kind in kinds):
        raise DTypeError("accy has no masked arrays: pass `x.filled(value)`, and the mask on its own")
    try:
        values = np.asarray(x)
    except ValueError as error:
        raise ShapeError(f"cannot make an array of this {type(x).__name__}: {error}") from None
    except AccyError:
        raise
    except (TypeError, RuntimeError) as error:  # From another library's array.
        raise DTypeError(
            f"NumPy cannot read this {type(x).__name__}; try accy.from_dlpack: {error}"
        ) from None
    if _is_python(x):
        if values.dtype.kind in "iuO" or (dtype in dtypes.INTEGERS and values.dtype.kind == "f"):
            values = _python_integers(x, values, dtype)
        elif values.dtype.kind == "f":
            dtype = dtype or current().dtype
    if values.dtype not in dtypes.ALL:
        values = values.astype(as_dtype(values.dtype))
    return values if dtype is None or dtype == values.dtype else dtypes.convert(values, dtype)


def _is_python(x: Any) -> bool:
    """Whether `x` is a Python scalar or nested lists of them, which have no dtype of their own."""
    if isinstance(x, list | tuple):
        return all(map(_is_python, x)) if set(map(type, x)) - {int, float, bool} else True
    return isinstance(x, int | float | range)


def python_floats(x: Any) -> np.ndarray | None:
    """A list of Python floats in full precision. As an operand it takes the float type of the others."""
    is_floats = isinstance(x, list | tuple) and _is_python(x) and to_host(x).dtype in dtypes.FLOATS
    return np.array(x, dtypes.float64) if is_floats else None


def holds_arrays(x: Any) -> bool:
    """Whether `x` is a list or tuple with Arrays or Lengths in it, at any depth."""
    if not isinstance(x, list | tuple):
        return False
    kinds = set(map(type, x))
    return bool(kinds & {Array, Length} or (kinds & {list, tuple} and any(map(holds_arrays, x))))


def _python_integers(x: Any, values: np.ndarray, dtype: DType | None) -> np.ndarray:
    """Reads Python data exactly where NumPy would round large ints or give up on them."""
    if dtype is not None and dtype not in dtypes.INTEGERS:
        return values.astype(dtypes.float64) if values.dtype.kind == "O" else values
    if values.dtype.kind in "fO":
        exact = np.asarray(x, object)
        if not all(isinstance(item, int) for item in exact.flat):
            return values.astype(dtypes.float64)
        values = exact
    dtype = dtype or dtypes.int64
    for extreme in (values.min(), values.max()) if values.size else ():
        require_fit(int(extreme), dtype)
    return values.astype(dtype, copy=False)


def require_fit(value: int, dtype: DType) -> None:
    bits = 8 * dtype.itemsize - (dtype.kind == "i")
    if value >> bits != 0 and (dtype.kind == "u" or value >> bits != -1):
        raise RangeError(f"the Python integer {value} does not fit {dtype}")


def from_numpy(values: np.ndarray, device: Device | str | None = None, names: Names = None) -> Array:
    """A concrete copy of `values`, which has one of accy's dtypes."""
    device = as_device(device)
    return Array(Form.of(values.dtype, values.shape, names, place=device), device.upload(values))


_ADVICE = {
    "a NumPy array": "Use accy's functions in place of NumPy's, and accy.asarray on data that it indexes",
    "a float": "Use accy's functions in place of those in math",
    "an int": "To slice at it use accy.dynamic_slice, and to index a list make that an array",
    "text": "To show it use accy.debug_print",
    "a bool": "Use accy.cond, accy.where or accy.while_loop to branch or loop, and & or | to combine tests",
}


def to_numpy(x: Array, wanted: str = "a value") -> np.ndarray:
    """The elements of a concrete array, read-only."""
    form = x._form
    if form.place == "traced":
        peek = getattr(current().trace, "peek", None)
        if (
            peek
            and (values := peek(x._data, wanted == "a bool" or form.dtype not in dtypes.FLOATS)) is not None
        ):
            return values
        if not current().trace:
            device_of(x)
        raise TracingError(
            f"Python needs {wanted}, but this {form} is traced and has no value yet. "
            f"{_ADVICE.get(wanted, 'Return it, and read it afterwards')}; "
            "to fix an argument at compile time, name it in jit's static_argnums"
        )
    return device_of(x).download(x._data, form.dtype, form.shape)  # type: ignore[arg-type]


def device_of(x: Array) -> Device:
    """Where a concrete array is. Raises for one that has no elements to use."""
    place = x._form.place
    if place == "donated":
        raise DonationError(
            f"this {x._form} was donated to a jitted function; use what that returned instead"
        )
    if isinstance(place, str):
        raise TracingError(
            f"a traced {x._form} was used after the function that it was traced in had returned; "
            "return it from that function instead of storing it"
        )
    return place


def moved(x: Array, device: Device) -> Array:
    return x if device_of(x) is device else from_numpy(to_numpy(x), device, x.names)


def copied(x: Array) -> Array:
    """A concrete array with memory of its own."""
    return Array(x._form, device_of(x).copy(x._data.address, x.nbytes))


def common_device(values: list[Any]) -> Device | None:
    """The one device that the Arrays among `values` are on, if there are any."""
    found = {device_of(x): x for x in values if isinstance(x, Array)}
    if len(found) > 1:
        listed = " and ".join(f"{x._form} on {device.name}" for device, x in found.items())
        raise DeviceError(f"arrays in one call must be on one device, but got {listed}; use to_device")
    return next(iter(found), None)


# Traced values


def wrap(node: Node, like: Form | None = None) -> Array:
    """The traced array that `node` stands for, with the names and weakness of `like`."""
    if like is None:
        return Array(Form.of(node.dtype, node.shape), node)
    return Array(Form.of(like.dtype if like.weak else node.dtype, node.shape, like.names, like.weak), node)


def weak(node: Node) -> Array:
    """A node that stands for a Python scalar. Bools need no weakness: every dtype wins over them."""
    if node.dtype == dtypes.bool_:
        return wrap(node)
    dtype = current().dtype if node.dtype in dtypes.FLOATS else dtypes.int64
    return Array(Form.of(dtype, node.shape, weak=True), node)


def traced(x: Any) -> Array:
    """Any operand as a traced array. A concrete array becomes a value that the traced function captures."""
    if isinstance(x, Array):
        return x if x._form.place == "traced" else wrap(_closed_over(x), x._form)
    if isinstance(x, Length):
        return weak(p.extent(value=x.extent))
    if type(x) is int:  # One that is too large for int64 can still meet a uint64 or a float.
        held = dtypes.int64 if -(2**63) <= x < 2**63 else dtypes.uint64 if 0 < x < 2**64 else dtypes.float64
        return Array(Form.of(dtypes.int64, (), weak=True), build.full((), x, held))
    if isinstance(x, float):
        return weak(build.full((), x, dtypes.float64))
    values = to_host(x)
    if values.size > LARGEST_CONSTANT:
        return traced(from_numpy(values))
    return wrap(p.constant(value=values.copy()))


def _closed_over(x: Array) -> Node:
    device_of(x)
    trace = current().trace
    closure = trace.closure if trace else {}
    if id(x) not in closure:
        closure[id(x)] = node = Node("parameter", (), {"array": x}, x._form.type)
        node.serial = len(closure) - 2**62  # Older than any recording, so that each of them captures it.
    return closure[id(x)]


def form_of(x: Any) -> Form:
    """The Form that an operand has once it is traced."""
    if isinstance(x, Form):
        return x
    if isinstance(x, Array):
        return x._form.but(place="traced")
    if isinstance(x, Length | float) or type(x) is int:
        return traced(x)._form
    values = to_host(x)
    return Form.of(values.dtype, values.shape)


def node_of(x: Any, dtype: DType | None = None) -> Node:
    """The node for an operand, converted to `dtype`. A weak one otherwise takes its default dtype."""
    x = traced(x)
    node, dtype = x._data, dtype or x.dtype
    if not x._form.weak or node.dtype == dtype == x._form.type.dtype:
        return build.convert(node, dtype)
    narrows = x.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS
    if node.op == "constant":
        if narrows:
            require_fit(int(node.params["value"]), dtype)
        return p.constant(value=dtypes.convert(node.params["value"], dtype))
    return build.convert(_fitting(node, dtype) if narrows else node, dtype)


def _fitting(node: Node, dtype: DType) -> Node:
    """Sees to it that a traced Python int which does not fit `dtype` raises: before the call, if it can."""
    trace = current().trace
    if trace and node in trace.scalars:
        trace.scalars[node].add(dtype)
        return node
    low, high = dtypes.limits(dtype)
    holds = (node >= low) & (node <= min(high, 2**63 - 1))
    return p.check(node, holds, message=f"a Python integer does not fit {dtype}", bounds=False)


def held_node(x: Any) -> Node:
    """The node for an operand, of the type `form_of(x).type`: a weak one keeps all its precision."""
    x = traced(x)
    return node_of(x, x._form.type.dtype)
