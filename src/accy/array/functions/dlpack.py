"""Sharing memory with other libraries through DLPack.

NumPy makes and consumes the capsules, and so looks after their lifetimes. It knows neither bfloat16 nor
device memory, so a capsule is labelled as host memory of a plain dtype while it passes through NumPy, which
never reads the elements.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from accy.array.context import as_device, as_dtype
from accy.array.core import Array, Form, copied, device_of, from_numpy, moved
from accy.backends.device import Device
from accy.base import dtypes
from accy.base.errors import DeviceError, DTypeError, ShapeError

_CPU, _CUDA, _PINNED, _MANAGED, _WEBGPU = 1, 2, 3, 13, 15
_UNSIGNED, _BFLOAT = 1, 4
_LEGACY_STREAM = 1
_CUDA_ALIGNMENT = 16
_VERSIONED_HEADER = 32
"""The bytes before the DLTensor in a DLManagedTensorVersioned: version, context, deleter and flags."""


class _Tensor(ctypes.Structure):
    """The leading fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _Tensor:
    name = _get_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError(f"expected an unused DLPack capsule, but got one called {name}")
    return _Tensor.from_address(_get_pointer(capsule, name) + _VERSIONED_HEADER * name.endswith(b"versioned"))


def _location(device: Device) -> tuple[int, int]:
    if device.name == "webgpu":
        return _WEBGPU, 0
    return (_CUDA, device.ordinal) if device.name.startswith("cuda") else (_CPU, 0)  # type: ignore[attr-defined]


def dlpack_device(x: Array) -> tuple[int, int]:
    """DLPack's type and number for the device of `x`."""
    return _location(device_of(x))


def to_dlpack(
    x: Array,
    /,
    *,
    stream: Any = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: bool | None = None,
) -> Any:
    """A capsule that shares the memory of `x`. On CUDA, `stream` waits until `x` is computed."""
    if dl_device is not None and tuple(dl_device) != dlpack_device(x):
        if copy is False or dl_device[0] != _CPU:
            raise BufferError(f"cannot share {x._form} on {x.device.name} with the DLPack device {dl_device}")
        x, copy = moved(x, as_device("cpu")), None
    device = device_of(x)
    if _location(device)[0] == _WEBGPU:
        raise BufferError(f"WebGPU cannot share {x._form}; ask for a copy on the CPU")
    if copy:
        x = copied(x)
    if _location(device)[0] == _CUDA and stream != -1:
        device.order_before(stream or _LEGACY_STREAM)  # type: ignore[attr-defined]
    interface = {
        "version": 3,
        "shape": x.shape,
        "typestr": (dtypes.uint16 if x.dtype == dtypes.bfloat16 else x.dtype).str,
        "data": (x._data.address, max_version is not None and max_version[0] >= 1 and not copy),
    }
    view = np.asarray(SimpleNamespace(__array_interface__=interface, storage=x._data))
    capsule = view.__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = _location(device)
    tensor.code = _BFLOAT if x.dtype == dtypes.bfloat16 else tensor.code
    return capsule


def is_off_host(x: Any) -> bool:
    """Whether `x` is another library's array that NumPy cannot read: on a GPU, or PyTorch's bfloat16."""
    if isinstance(x, Array | np.ndarray) or not hasattr(x, "__dlpack_device__"):
        return False
    return x.__dlpack_device__()[0] == _CUDA or str(x.dtype) == "torch.bfloat16"


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of `x` if that is dense and row-major, and otherwise a copy."""
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(
            f"from_dlpack needs an object with a __dlpack__ method, but got a {type(x).__name__}"
        )
    kind, ordinal = x.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise DeviceError(f"accy takes DLPack memory on the host or on CUDA, but got the device type {kind}")
    on_host = kind in (_CPU, _PINNED)
    source = device_of(x) if isinstance(x, Array) else as_device("cpu" if on_host else f"cuda:{ordinal}")
    view = _view_of(x, None if on_host else source.stream)  # type: ignore[attr-defined]
    target = source if device is None else as_device(device)
    dense = _location(target) == _location(source) and view.flags.c_contiguous
    if dense and not copy and view.ctypes.data % (view.itemsize if on_host else _CUDA_ALIGNMENT) == 0:
        return _sharing(view, target)
    if copy is False:
        raise BufferError(
            f"copy=False, but this {view.dtype}{list(view.shape)} cannot be shared with {target.name}"
        )
    if dense and not on_host:
        storage = target.copy(view.ctypes.data, view.nbytes)
        return Array(Form.of(view.dtype, view.shape, place=target), storage)
    return from_numpy(view if on_host else _downloaded(view, source), target)


def _view_of(x: Any, stream: int | None) -> np.ndarray:
    """A NumPy array with the address, shape and strides of `x`, which keeps `x` alive."""
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The protocol's way to tell a producer from before version 1.
        capsule = x.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    device_type, code = tensor.device_type, tensor.code
    tensor.device_type, tensor.code = _CPU, _UNSIGNED if code == _BFLOAT else code
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    finally:
        tensor.device_type, tensor.code = device_type, code
    return view.view(dtypes.bfloat16 if code == _BFLOAT else as_dtype(view.dtype))


def _sharing(view: np.ndarray, device: Device) -> Array:
    return Array(Form.of(view.dtype, view.shape, place=device), device.borrow(view.ctypes.data, view))


def _downloaded(view: np.ndarray, device: Device) -> np.ndarray:
    """The elements of a strided view of device memory."""
    if not view.size:
        return np.empty(view.shape, view.dtype)
    low, high = np.lib.array_utils.byte_bounds(view)
    span = device.download(device.borrow(low, view), dtypes.uint8, (high - low,))
    return np.ndarray(view.shape, view.dtype, span, view.ctypes.data - low, view.strides)


def borrowed(source: Any, values: np.ndarray, device: Device) -> Array:
    """An array over the memory of `values`, which NumPy read from `source` and must not have copied."""
    shared = not isinstance(source, int | float | list | tuple) and (
        not values.size or np.may_share_memory(values, np.asarray(source))
    )
    if not (shared and values.flags.c_contiguous and values.flags.aligned and _location(device)[0] == _CPU):
        raise ShapeError(
            f"copy=False, but {device.name} shares only dense, aligned, row-major host memory of the right "
            f"dtype, which this {type(source).__name__} is not"
        )
    return _sharing(values, device)
