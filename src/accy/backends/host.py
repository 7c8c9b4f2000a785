"""Device memory held in NumPy arrays, for the devices that compute in NumPy."""

import ctypes
import math

import numpy as np

from accy.backends.device import Storage
from accy.base.dtypes import DType


class HostStorage:
    """Dense host memory at `address`, which `owner` keeps alive."""

    __slots__ = ("__weakref__", "address", "borrowed", "owner")

    def __init__(self, address: int, owner: object, borrowed: bool = False) -> None:
        self.address, self.owner, self.borrowed = address, owner, borrowed

    @classmethod
    def of(cls, array: np.ndarray) -> "HostStorage":
        """The memory of a dense array, with no copy."""
        return cls(array.ctypes.data, array)


def view(storage: Storage, dtype: DType, shape: tuple[int, ...], writable: bool = True) -> np.ndarray:
    """An array over host memory, which keeps `storage` alive."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(storage.address)
    memory.storage = storage  # type: ignore[attr-defined]
    buffer = memoryview(memory) if writable else memoryview(memory).toreadonly()
    return np.frombuffer(buffer, dtype).reshape(shape)


class HostMemory:
    """The part of the Device protocol that moves data."""

    def upload(self, array: np.ndarray) -> Storage:
        return HostStorage.of(np.array(array, order="C"))

    def borrow(self, address: int, owner: object) -> Storage:
        return HostStorage(address, owner, borrowed=True)

    def copy(self, address: int, size: int) -> Storage:
        return self.upload(view(HostStorage(address, None), np.dtype(np.uint8), (size,)))

    def download(self, storage: Storage, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
        return view(storage, dtype, shape, writable=False)

    def empty_cache(self) -> None:
        """NumPy keeps nothing."""

    def listing(self, kernel: object) -> dict[str, str]:
        return {}

    def synchronize(self) -> None:
        """Calls finish before they return."""
