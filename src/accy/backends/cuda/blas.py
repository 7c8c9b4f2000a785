"""A kernel that is nothing but a `vendor_product`, as a call of cuBLASLt."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from accy.backends.cuda.driver import checked, cuda
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import DeviceError
from accy.kernel import ir
from accy.kernel.matrix import VENDOR_ROOM, Stack

_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # As cudaDataType.
_ROOM_ALIGNMENT = 256


@dataclass(frozen=True)
class Product:
    """What stands for a Module. The arrays are the result, `a`, `b` and the room to work in."""

    places: tuple[tuple[int, int], ...]
    """Each array's buffer, and its offset in bytes."""
    dtypes: tuple[DType, ...]
    stacks: tuple[Stack, ...]
    tf32: bool


def product_of(kernel: ir.Kernel) -> Product | None:
    match kernel.body:
        case (ir.Op("vendor_product", _, arrays, attributes),):
            places: Any = ((kernel.buffers.index(m), at * m.dtype.itemsize) for m, at in cast(Any, arrays))
            return Product(tuple(places), tuple(map(ir.dtype_of, arrays)), **attributes)
    return None


class Routine:
    """What stands for a Function. Make and use it inside the context."""

    def __init__(self, product: Product) -> None:
        try:
            from nvmath.bindings import cublas, cublasLt

            self._library, self._handle = cublasLt, self._kept(cublasLt.create(), cublasLt.destroy)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"cuBLASLt cannot be loaded ({error}): pip install 'accy[cuda]'") from None
        total = dtypes.widened(product.dtypes[1])
        kind = "64F" if total == dtypes.float64 else "32F_FAST_TF32" if product.tf32 else "32F"
        method = cublasLt.matmul_desc_create(cublas.ComputeType[f"COMPUTE_{kind}"], _TYPES[total])
        self._method, self._places = self._kept(method, cublasLt.matmul_desc_destroy), product.places
        self._layouts = list(map(self._layout, product.stacks, product.dtypes))
        # The library's matrices are stored by columns, so it is asked for the transpose: `b.T @ a.T`.
        for name, stack in zip(("TRANSB", "TRANSA"), product.stacks[1:], strict=True):
            flag = ctypes.c_int32(stack.by_columns)
            attribute = cublasLt.MatmulDescAttribute[name]
            cublasLt.matmul_desc_set_attribute(method, attribute, ctypes.addressof(flag), ctypes.sizeof(flag))
        self._scales = [(ctypes.c_double if total == dtypes.float64 else ctypes.c_float)(x) for x in (1, 0)]
        stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._recorder = self._kept(stream, cuda.cuStreamDestroy)

    def _kept(self, handle: Any, destroy: Any) -> Any:
        weakref.finalize(self, destroy, handle).atexit = False
        return handle

    def _layout(self, stack: Stack, dtype: DType) -> Any:
        library, (batch, *sides) = self._library, stack.shape
        inner, outer = sides if stack.by_columns else sides[::-1]
        layout = library.matrix_layout_create(_TYPES[dtype], inner, outer, stack.pitch)
        for name, x in (
            ("BATCH_COUNT", ctypes.c_int32(batch)),
            ("STRIDED_BATCH_OFFSET", ctypes.c_int64(stack.spacing)),
        ):
            attribute = library.MatrixLayoutAttribute[name]
            library.matrix_layout_set_attribute(layout, attribute, ctypes.addressof(x), ctypes.sizeof(x))
        return self._kept(layout, library.matrix_layout_destroy)

    def launch(self, buffers: Sequence[int], stream: Any) -> None:
        *arrays, room = (buffers[number] + offset for number, offset in self._places)
        (out, a, b), (one, zero) = (
            zip(arrays, self._layouts, strict=True),
            map(ctypes.addressof, self._scales),
        )
        room, size = room + -room % _ROOM_ALIGNMENT, VENDOR_ROOM - _ROOM_ALIGNMENT
        try:
            self._library.matmul(
                self._handle, self._method, one, *b, *a, zero, *out, *out, 0, room, size, int(stream)
            )
        except self._library.cuBLASLtError as error:
            raise DeviceError(f"cuBLASLt failed with {error}") from None

    @contextlib.contextmanager
    def recorded(self, buffers: Sequence[int]) -> Iterator[Any]:
        """A graph that does what `launch` does."""
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(cuda.cuStreamBeginCapture(self._recorder, mode))
        try:
            self.launch(buffers, self._recorder)
        finally:
            graph = checked(cuda.cuStreamEndCapture(self._recorder))
        try:
            yield graph
        finally:
            cuda.cuGraphDestroy(graph)
