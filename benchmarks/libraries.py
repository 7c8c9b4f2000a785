"""How each library makes arrays, compiles a function and waits for its results.

A library is imported only when its class is instantiated, which happens in its own process.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import optree

from benchmarks.case import Work


class Library:
    """What a case is handed. `xp` is the library's NumPy-like namespace."""

    family: str
    """The keyword under which a case gives this library's own way to write it."""
    xp: Any
    prange: Any = range
    stepwise = False
    """Whether a loop's step is compiled in place of the whole function, which would unroll every step."""
    transforms: Any = None
    """Where its `grad` and `vmap` are."""

    def __init__(self, device: str, dtype: str, exact: bool) -> None:
        self.device = device
        self.dtype = np.dtype(dtype)
        self.exact = exact  # Inputs are rounded to `dtype` as usual, then widened to float64.
        self.rng = np.random.default_rng(0)

    def array(self, host: np.ndarray) -> Any:
        """`host` on the device, with floats in the case's dtype."""
        if host.dtype.kind == "f":
            host = host.astype(self.dtype, copy=False)
            host = host.astype(np.float64) if self.exact else host
        return self.upload(host)

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        draws = self.rng.standard_normal(shape, np.float32)
        draws *= scale
        return self.array(draws)

    def integers(self, below: int, *shape: int) -> Any:
        return self.array(np.asarray(self.rng.integers(below, size=shape)))

    def work(
        self, *arrays: Any, generic: Callable[..., Any] | None = None, flops: int = 0, **own: Any
    ) -> Work | None:
        """A call on `arrays` of the function named after this family, or else of the `generic` one."""
        function = own.get(self.family, None if self.family == "numba" else generic)
        reads = sum(x.nbytes for x in optree.tree_leaves(arrays))
        function = function and (function if self.stepwise else self.jit(function))
        return function and Work(functools.partial(function, *arrays), reads, flops)

    def carrying(self, step: Callable[..., Any], state: Any, *arguments: Any) -> Callable[[], Any]:
        """Repeats `state, result = step(state, *arguments)`, compiled, with the state donated."""
        step = self.jit(step, donate_argnums=0)

        def call() -> Any:
            nonlocal state
            state, result = step(state, *arguments)
            return result

        vars(call).update(func=step, args=(state, *arguments))  # As a partial has them, for `memory`.
        return call

    def loop(self, step: Callable[..., Any], compiled: bool = True) -> Callable[..., Any]:
        """Makes `scan(carry, xs, *fixed)` from `carry, y = step(carry, x, *fixed)`. `xs` may be a count."""
        if self.family in ("accy", "jax"):
            return functools.partial(_scan, getattr(self.transforms, "lax", self.xp).scan, step)
        step, self.stepwise = self.jit(step) if compiled else step, self.family == "torch"

        def scan(carry: Any, xs: Any, *fixed: Any) -> Any:
            ys = []
            for x in [None] * xs if isinstance(xs, int) else xs:
                carry, y = step(carry, x, *fixed)
                ys.append(y)
            return carry, None if y is None else self.xp.stack(ys)

        return scan

    def upload(self, host: np.ndarray) -> Any:
        return self.xp.asarray(host)

    def download(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return function

    def wait(self, results: Any) -> None:
        pass

    def release(self) -> None:
        """Gives back the memory that the library keeps for reuse."""

    def memory(self, call: Any) -> int | None:
        """The bytes of intermediates and fresh results that its compiler planned for the call just made."""
        return None


def _scan(scan: Callable[..., Any], step: Callable[..., Any], carry: Any, xs: Any, *fixed: Any) -> Any:
    xs, length = (None, xs) if isinstance(xs, int) else (xs, None)
    return scan(lambda carry, x: step(carry, x, *fixed), carry, xs, length=length)


class NumPy(Library):
    """NumPy and SciPy, or CuPy on a GPU."""

    family = "numpy"

    def __init__(self, device: str, dtype: str, exact: bool) -> None:
        super().__init__(device, dtype, exact)
        arrays, scipy = ("numpy", "scipy") if device == "cpu" else ("cupy", "cupyx.scipy")
        self.xp = importlib.import_module(arrays)
        self.special = importlib.import_module(f"{scipy}.special")

    def release(self) -> None:
        if self.device != "cpu":
            self.xp.get_default_memory_pool().free_all_blocks()

    def download(self, x: Any) -> np.ndarray:
        return np.asarray(x) if self.device == "cpu" else self.xp.asnumpy(x)

    def wait(self, results: Any) -> None:
        if self.device != "cpu":
            self.xp.cuda.runtime.deviceSynchronize()


class OpenCV(NumPy):
    family = "opencv"

    def __init__(self, device: str, dtype: str, exact: bool) -> None:
        super().__init__(device, dtype, exact)
        self.cv2 = importlib.import_module("cv2")


class Numba(Library):
    family = "numba"
    xp = np

    def __init__(self, device: str, dtype: str, exact: bool) -> None:
        super().__init__(device, dtype, exact)
        self.numba = importlib.import_module("numba")
        self.prange = self.numba.prange

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self.numba.njit(function, parallel=True, fastmath=True)


class Torch(Library):
    family = "torch"

    def __init__(self, device: str, dtype: str, exact: bool, mode: str | None = None) -> None:
        super().__init__(device, dtype, exact)
        self.mode = mode
        self.xp = importlib.import_module("torch")
        self.functional, self.transforms = self.xp.nn.functional, self.xp.func
        self.xp.backends.cudnn.allow_tf32 = self.xp.backends.cuda.matmul.allow_tf32 = False
        self.xp.backends.cudnn.benchmark = True
        if mode:
            self.xp.compiler.reset()

    def release(self) -> None:
        self.xp.cuda.empty_cache()

    def upload(self, host: np.ndarray) -> Any:
        if host.dtype == ml_dtypes.bfloat16:
            x = self.xp.tensor(host.view(np.int16), device=self.device).view(self.xp.bfloat16)
        else:
            x = self.xp.tensor(host, device=self.device)
        if self.mode == "reduce-overhead":  # Otherwise each replay of the graph would copy `x` first.
            self.xp._dynamo.mark_static_address(x)
        return x

    def download(self, x: Any) -> np.ndarray:
        x = x.detach().cpu()
        return (
            x.view(self.xp.int16).numpy().view(ml_dtypes.bfloat16)
            if x.dtype == self.xp.bfloat16
            else x.numpy()
        )

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self.xp.compile(function, mode=self.mode, dynamic=False) if self.mode else function

    def wait(self, results: Any) -> None:
        if self.device != "cpu":
            self.xp.cuda.synchronize()


class Triton(Torch):
    """Kernels written by hand, on PyTorch's arrays."""

    family = "triton"


class Jax(Library):
    family = "jax"

    def __init__(self, device: str, dtype: str, exact: bool) -> None:
        super().__init__(device, dtype, exact)
        os.environ.update(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        self.jax = importlib.import_module("jax")
        self.jax.config.update("jax_default_matmul_precision", "highest")
        self.jax.config.update("jax_enable_x64", self.dtype == np.float64)
        self.xp, self.nn, self.transforms = self.jax.numpy, self.jax.nn, self.jax

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return self.jax.jit(function, **options)

    def wait(self, results: Any) -> None:
        (results[-1] if isinstance(results, tuple | list) else results).block_until_ready()

    def memory(self, call: Any) -> int | None:
        if not hasattr(getattr(call, "func", None), "lower"):
            return None
        sizes = call.func.lower(*call.args, **getattr(call, "keywords", {})).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class Accy(Library):
    """`through` is a device of accy's own to use in place of the run's."""

    family = "accy"

    def __init__(self, device: str, dtype: str, exact: bool, mode: str = "static", through: str = "") -> None:
        super().__init__(device := through or device, dtype, exact)
        self.mode = mode
        self.xp = importlib.import_module("accy")
        self.nn, self.transforms = self.xp.nn, self.xp
        own = importlib.import_module("accy.backends").get_device(device)
        self.load = own.load = mock.Mock(wraps=functools.partial(type(own).load, own))

    def upload(self, host: np.ndarray) -> Any:
        return self.xp.asarray(host, device=self.device)

    def release(self) -> None:
        self.xp.empty_cache()

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        if self.mode == "eager":
            return function
        return self.xp.jit(function, dynamic=self.mode == "dynamic", **options)

    def wait(self, results: Any) -> None:
        if self.device != "cpu":
            self.xp.block_until_ready(results)

    def memory(self, call: Any) -> int | None:
        if self.mode != "static" or not self.load.called:
            return None
        (plan,) = self.load.call_args.args
        return None if plan.symbols else plan.arena_bytes + sum(plan.output_bytes)


LIBRARIES: dict[str, Callable[[str, str, bool], Library]] = {
    "accy": Accy,
    "accy.eager": functools.partial(Accy, mode="eager"),
    "accy.dynamic": functools.partial(Accy, mode="dynamic"),
    "accy.webgpu": functools.partial(Accy, through="webgpu"),
    "numpy": NumPy,
    "numpy.host": lambda device, dtype, exact: NumPy("cpu", dtype, exact),
    "numba": Numba,
    "opencv": OpenCV,
    "torch": Torch,
    "torch.compile": functools.partial(Torch, mode="default"),
    "torch.graphs": functools.partial(Torch, mode="reduce-overhead"),
    "jax": Jax,
    "triton": Triton,
}


def usual_libraries(device: str) -> tuple[str, ...]:
    return "accy", "numpy", "torch", "torch.compile", "jax", "numba" if device == "cpu" else "torch.graphs"
