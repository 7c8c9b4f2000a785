"""The CUDA driver, with its error codes turned into exceptions, and one card's context and stream."""

import threading
from typing import Any

from accy.base.errors import DeviceError

try:
    from cuda.bindings import driver as cuda
except ImportError:
    raise DeviceError("the cuda device needs another package: pip install 'accy[cuda]'") from None

# The first driver whose conditional graph nodes have an "else", as 1000 * major + 10 * minor.
_OLDEST_DRIVER = 12080


def checked(returned: tuple[Any, ...]) -> Any:
    """What a driver call gives besides its status, which must be success."""
    status = returned[0]
    if status:
        if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        raise DeviceError(f"{status.name}: {cuda.cuGetErrorString(status)[1].decode()}")
    return returned[-1] if len(returned) <= 2 else returned[1:]


def filled(struct: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        setattr(struct, name, value)
    return struct


def start() -> int:
    """Starts the driver, and gives its version."""
    needed = f"an NVIDIA GPU and a driver for CUDA {_dotted(_OLDEST_DRIVER)} or later"
    try:
        checked(cuda.cuInit(0))
    except DeviceError as error:
        raise DeviceError(f"the cuda device needs {needed}, but got {error.args[0]}") from None
    except RuntimeError:
        raise DeviceError(f"the cuda device needs {needed}; install it from nvidia.com/drivers") from None
    version: int = checked(cuda.cuDriverGetVersion())
    if version < _OLDEST_DRIVER:
        raise DeviceError(f"the cuda device needs {needed}; update this one, which is for {_dotted(version)}")
    return version


def is_pinned(address: int) -> bool:
    kind = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(checked(cuda.cuPointerGetAttributes(1, [kind], address))[0])


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class Context:
    """A card's primary context, which other libraries share, and the stream that all our work goes to.

    `with context:` gives the calling thread sole use of both, and afterwards puts back the context that
    was current, so another library's choice of card is left alone.
    """

    def __init__(self, ordinal: int) -> None:
        count = checked(cuda.cuDeviceGetCount())
        if ordinal >= count:
            raise DeviceError(f"there is no device 'cuda:{ordinal}': the driver sees {count} of them")
        self._card = checked(cuda.cuDeviceGet(ordinal))
        self.handle = checked(cuda.cuDevicePrimaryCtxRetain(self._card))
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.lock = threading.RLock()
        with self:
            # A blocking stream keeps its order with the default one, where PyTorch and CuPy work.
            self.stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_DEFAULT))

    def __enter__(self) -> None:
        checked(cuda.cuCtxPushCurrent(self.handle))
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()
        cuda.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cuda.cuDeviceGetAttribute(attribute, self._card)))

    def event(self, stream: Any) -> Any:
        """A new event, which happens once the work that is now in `stream` is done."""
        event = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(cuda.cuEventRecord(event, stream))
        return event
