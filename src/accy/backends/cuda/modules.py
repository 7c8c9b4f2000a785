"""Kernels assembled for one card and loaded onto it, each once."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from accy.backends.cache import cached
from accy.backends.cuda.architecture import Architecture
from accy.backends.cuda.blas import Product, Routine, product_of
from accy.backends.cuda.driver import Context, checked, cuda
from accy.backends.cuda.emitter import Module, emit
from accy.backends.emitted import code_of
from accy.kernel.ir import Kernel


@dataclass(frozen=True)
class Function:
    handle: Any
    threads: int
    shared_bytes: int
    scratch_bytes: int
    starts_early: bool
    can_queue: bool


class Modules:
    """Use it inside the context."""

    def __init__(self, context: Context, architecture: Architecture) -> None:
        self._context, self._architecture = context, architecture
        self._loaded: dict[Module | Product, Function | Routine] = {}
        self._steering: dict[Kernel, Function] = {}

    def emit(self, kernel: Kernel) -> Module | Product:
        return product_of(kernel) or emit(kernel, self._architecture)

    def load(self, kernels: Sequence[Kernel]) -> dict[Kernel, Function | Routine]:
        modules = {kernel: code_of(kernel, self.emit) for kernel in dict.fromkeys(kernels)}
        fresh = [module for module in dict.fromkeys(modules.values()) if module not in self._loaded]
        self._loaded |= {x: Routine(x) for x in fresh if isinstance(x, Product)}
        new = [x for x in fresh if isinstance(x, Module)]
        with ThreadPoolExecutor() as pool:  # Both LLVM and the driver work without the GIL.
            self._loaded.update(zip(new, pool.map(self._function, new), strict=True))
        return {kernel: self._loaded[module] for kernel, module in modules.items()}

    def steering(self, kernel: Kernel) -> Function:
        """These call into the driver, which supplies that function when it is given PTX."""
        if kernel not in self._steering:
            module = emit(kernel, self._architecture)
            self._steering[kernel] = _load(module, module.ptx() + b"\0")
        return self._steering[kernel]

    def _function(self, module: Module) -> Function:
        checked(cuda.cuCtxSetCurrent(self._context.handle))
        return _load(module, self._assemble(module.ptx()))

    def _assemble(self, ptx: bytes) -> bytes:
        """The linker ignores `setmaxnreg`, so a kernel that has it is assembled when it is loaded."""
        if b"setmaxnreg" in ptx:
            return ptx + b"\0"

        def link() -> bytes:
            state = checked(cuda.cuLinkCreate(0, [], []))
            try:
                kind = cuda.CUjitInputType.CU_JIT_INPUT_PTX
                checked(cuda.cuLinkAddData(state, kind, ptx + b"\0", len(ptx) + 1, b"kernel", 0, [], []))
                return ctypes.string_at(*checked(cuda.cuLinkComplete(state)))
            finally:
                cuda.cuLinkDestroy(state)

        return cached(f"{self._context.capability} {cuda.cuDriverGetVersion()[1]}\n{ptx.decode()}", link)


def _load(module: Module, image: bytes) -> Function:
    handle = checked(cuda.cuModuleGetFunction(checked(cuda.cuModuleLoadData(image)), module.name.encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cuda.cuFuncSetAttribute(handle, limit, module.shared_bytes))
    sizes = module.threads, module.shared_bytes, module.scratch_bytes
    return Function(handle, *sizes, module.architecture.starts_early, module.can_queue)
