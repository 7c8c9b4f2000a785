"""A device's buffers and its one queue, into which commands go in batches.

Commands run in order, so a buffer may be handed out again the moment that it is dropped. Everything here is
used under the device's lock.
"""

import gc
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from accy.backends.pool import Block, Pool
from accy.backends.webgpu.adapter import Adapter
from accy.backends.webgpu.driver import wgpu
from accy.backends.webgpu.emitter import word_bytes

BINDING_ALIGNMENT = 256
"""Every adapter can bind a buffer from a multiple of this many bytes on."""

# A submission costs the host several launches' time, and stalls the GPU. So a batch goes once it has many
# launches, or moves many bytes: more for each batch that is ahead of it, since an idle GPU should start soon.
_BATCH_LAUNCHES, _BATCH_BYTES = 64, 2**28
_WORDS_BYTES = _SMALL_BYTES = 2**16
# The host waits after so many batches, since each holds memory until it has run.
_MOST_BATCHES = 256
_MOST_BIND_GROUPS = 8192
# WebGPU does not tell how much memory there is, and it may be the host's.
_MOST_IDLE_BYTES = 2**31


class Region(NamedTuple):
    """A buffer from an offset on. Its address is only a number that stands for it."""

    address: int
    offset: int = 0


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Queue:
    def __init__(self, device: Any, adapter: Adapter) -> None:
        self._device, self._adapter = device, adapter
        self._buffers: dict[int, Any] = {}
        self._addresses = itertools.count(1)
        self._arrays, self._scratch = (Pool(self._create, self._buffers.__delitem__) for _ in range(2))
        self._groups: dict[object, Any] = {}
        self._uniforms = device.create_buffer(size=_WORDS_BYTES, usage="UNIFORM|COPY_DST")
        self._spare: list[Any] = []
        """The staging buffer of small reads, unless one is using it or was interrupted."""
        self._encoder: Any = None
        self._pass: Any = None
        self._words = bytearray()
        self._bytes = self._batches = 0

    # Memory

    def allocate(self, size: int, scratch: bool = False) -> Block:
        """Scratch has its own pool, so that each call of a program gets the same buffers and bind groups."""
        if size > (most := self._adapter.buffer_bytes):
            raise MemoryError(
                f"cannot allocate {size:,} bytes: a buffer on {self._adapter.name} holds at most {most:,}"
            )
        pool = self._scratch if scratch else self._arrays
        try:
            return pool.allocate(size)
        except MemoryError:
            self.empty_cache()
        return pool.allocate(size)

    def empty_cache(self) -> None:
        gc.collect()
        self._release_idle()
        self.wait()

    def _create(self, size: int) -> int:
        if self._arrays.idle_bytes + self._scratch.idle_bytes > _MOST_IDLE_BYTES:
            self._release_idle()
        address, size = next(self._addresses), min(size, self._adapter.buffer_bytes)
        self._buffers[address] = self._buffer(size, "STORAGE|COPY_SRC|COPY_DST")
        return address

    def _buffer(self, size: int, usage: str) -> Any:
        try:
            return self._device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes on the GPU: {error.message}") from None

    def _release_idle(self) -> None:
        self._groups.clear()
        self._arrays.empty()
        self._scratch.empty()

    # Commands

    def write(self, address: int, array: np.ndarray) -> None:
        """WebGPU moves whole words, and does so ahead of the commands that have not been submitted."""
        if self._encoder is not None or array.nbytes > _SMALL_BYTES:  # Earlier writes hold memory until then.
            self.submit()
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        whole, buffer = data.size // 4 * 4, self._buffers[address]
        if whole:
            self._device.queue.write_buffer(buffer, 0, data[:whole])
        if whole < data.size:
            self._device.queue.write_buffer(buffer, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def read(self, requests: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """The first bytes at each address, once all the work so far is done."""
        starts = [0, *itertools.accumulate(size + -size % 16 for _, size in requests)]
        total = max(starts[-1], 4)
        small, room = total <= _SMALL_BYTES, max(total, _SMALL_BYTES)
        staging = self._spare.pop() if small and self._spare else self._buffer(room, "MAP_READ|COPY_DST")
        encoder = self._commands()
        for (address, size), start in zip(requests, starts, strict=False):
            encoder.copy_buffer_to_buffer(self._buffers[address], 0, staging, start, size + -size % 4)
        self.submit()
        staging.map_sync("READ_NOSYNC", 0, total)
        data = np.array(staging.read_mapped(0, total, copy=False), np.uint8)
        staging.unmap()
        if small:
            self._spare.append(staging)
        self._batches = 0
        return [data[start : start + size] for (_, size), start in zip(requests, starts, strict=False)]

    def wait(self) -> None:
        self.read([])

    def copy(self, source: Region, to: Region, size: int) -> None:
        ends = (x for address, offset in (source, to) for x in (self._buffers[address], offset))
        self._commands().copy_buffer_to_buffer(*ends, size + -size % 4)

    def clear(self, address: int) -> None:
        self._commands().clear_buffer(self._buffers[address])

    def launch(
        self, pipeline: Pipeline, regions: tuple[Region, ...], blocks: int, symbols: Sequence[int], moves: int
    ) -> None:
        """`moves` is about how many bytes the kernel reads and writes."""
        key = pipeline.layout, word_bytes(len(symbols)), regions
        group = self._groups.get(key) or self._bind(*key)
        if self._pass is None:
            self._pass = self._commands().begin_compute_pass()
        start, rows = len(self._words), -(-blocks // self._adapter.blocks_across)
        words = struct.pack(f"{2 + len(symbols)}q", 0, blocks, *symbols)
        self._words += words + bytes(-len(words) % BINDING_ALIGNMENT)
        self._pass.set_pipeline(pipeline.handle)
        self._pass.set_bind_group(0, group, (start,))
        self._pass.dispatch_workgroups(-(-blocks // rows), rows)
        self._bytes += moves
        is_long = len(self._words) >= _BATCH_LAUNCHES * BINDING_ALIGNMENT
        if is_long or self._bytes >= _BATCH_BYTES << self._batches:
            self.submit()
            if self._batches >= _MOST_BATCHES:
                self.wait()

    def _bind(self, layout: Any, size: int, regions: tuple[Region, ...]) -> Any:
        if len(self._groups) >= _MOST_BIND_GROUPS:
            self._groups.clear()
        resources = [{"buffer": self._uniforms, "size": size}]
        resources += ({"buffer": self._buffers[address], "offset": offset} for address, offset in regions)
        entries = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
        group = self._device.create_bind_group(layout=layout, entries=entries)
        return self._groups.setdefault((layout, size, regions), group)

    def _commands(self) -> Any:
        """The batch's encoder, outside any pass."""
        if self._pass is not None:
            ending, self._pass = self._pass, None
            ending.end()
        if self._encoder is None:
            self._encoder = self._device.create_command_encoder()
        return self._encoder

    def submit(self) -> None:
        encoder, words = self._commands(), self._words
        self._encoder, self._words, self._bytes = None, bytearray(), 0
        if words:
            self._device.queue.write_buffer(self._uniforms, 0, words)
        self._device.queue.submit([encoder.finish()])
        self._batches += 1
