"""The devices that programs run on, each behind the protocol in `accy.backends.device`."""

import importlib
import re
import threading

from accy.backends.device import Device
from accy.base.errors import DeviceError

# A backend is imported when first asked for. Each module has `open_device(ordinal)`.
_BACKENDS = {
    "cpu": "accy.backends.cpu.device",
    "cuda": "accy.backends.cuda.device",
    "reference": "accy.backends.reference",
    "simulator": "accy.backends.simulator",
    "webgpu": "accy.backends.webgpu.device",
}

_opened: dict[str, Device] = {}
_opening = threading.RLock()


def get_device(name: str) -> Device:
    """The one Device called `name`, such as "cpu" or "cuda:1"."""
    if name not in _opened:
        with _opening:
            _opened[name] = _opened.get(name) or _open(name)
    return _opened[name]


def empty_cache() -> None:
    """Gives back the memory that accy keeps for reuse, on every device. Arrays in use are untouched."""
    for device in {*_opened.values()}:
        device.empty_cache()


def _open(name: str) -> Device:
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name)
    if not match or match[1] not in _BACKENDS or (match[1] != "cuda" and int(match[2] or 0)):
        raise DeviceError(f"there is no device {name!r}; choose from {', '.join(map(repr, _BACKENDS))}")
    backend = importlib.import_module(_BACKENDS[match[1]])
    usual = backend.usual_ordinal() if match[1] == "cuda" else 0
    if match[2] and int(match[2]) == usual:
        return get_device(match[1])
    return backend.open_device(int(match[2] or usual))
