"""WGSL compiled for one device, each text once. The driver keeps its own cache on disk."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from accy.backends.webgpu.adapter import Adapter
from accy.backends.webgpu.driver import wgpu
from accy.backends.webgpu.emitter import emit
from accy.backends.webgpu.queue import Pipeline
from accy.base.errors import DeviceError
from accy.kernel.ir import Kernel


class Pipelines:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._compiled: dict[str, Pipeline] = {}

    def load(self, kernels: Sequence[Kernel], adapter: Adapter) -> list[Pipeline]:
        texts, new = [], {}
        with ThreadPoolExecutor() as pool:  # The driver compiles without the GIL, while we emit the next.
            for kernel in kernels:
                texts.append(text := emit(kernel, adapter))
                if text not in self._compiled and text not in new:
                    new[text] = pool.submit(
                        self._compile, text, [memory.writable for memory in kernel.buffers]
                    )
        try:
            self._compiled |= {text: future.result() for text, future in new.items()}
        except wgpu.GPUError as error:
            raise DeviceError(f"{adapter.name} could not compile a kernel: {error.message}") from None
        return [self._compiled[text] for text in texts]

    def _compile(self, text: str, writable: Sequence[bool]) -> Pipeline:
        device = self._device
        buffers: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        buffers += ({"type": "storage" if writes else "read-only-storage"} for writes in writable)
        stage = wgpu.ShaderStage.COMPUTE
        entries = [{"binding": n, "visibility": stage, "buffer": buffer} for n, buffer in enumerate(buffers)]
        layout = device.create_bind_group_layout(entries=entries)
        handle = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(code=text)},
        )
        return Pipeline(handle, layout)
