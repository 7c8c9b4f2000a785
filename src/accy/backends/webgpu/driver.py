"""The `wgpu` package, and the opening of an adapter."""

from typing import Any

from accy.backends.webgpu.adapter import Adapter
from accy.base.errors import DeviceError

try:
    import wgpu
except ImportError:
    raise DeviceError("the webgpu device needs another package: pip install 'accy[webgpu]'") from None

_FEATURES = {"shader-int64", "shader-f64", "shader-float32-atomic", "shader-int64-atomic-all-ops"}


def start() -> tuple[Any, Adapter]:
    """A device on the most powerful adapter, with all that adapter's limits."""
    try:
        found = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        raise DeviceError(
            "the webgpu device needs a Vulkan, Metal or Direct3D 12 driver; "
            "without a GPU, Mesa's software one will do (mesa-vulkan-drivers on Debian)"
        ) from None
    info, limits, features = found.info, found.limits, frozenset(_FEATURES & found.features)
    if "shader-int64" not in features:
        raise DeviceError(
            f"the webgpu device needs int64, which {info['device']} lacks on {info['backend_type']}"
        )
    largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32)
    adapter = Adapter(
        name=info["device"],
        kind=info["adapter_type"],
        features=features,
        threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        blocks_across=limits["max-compute-workgroups-per-dimension"],
        buffers=min(
            limits["max-storage-buffers-per-shader-stage"], limits["max-bindings-per-bind-group"] - 1
        ),
        buffer_bytes=largest // 16 * 16,
        stores_components=info["backend_type"] == "Vulkan",
    )
    return found.request_device_sync(required_features=sorted(features), required_limits=limits), adapter
