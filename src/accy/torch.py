"""`wrap`: an accy function or kernel as a differentiable PyTorch op, which shares its tensors' memory.

Every wrapped function goes through one custom op, which finds it by a name. The backward pass is another
wrapped function, so derivatives of any order work.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

import accy
from accy.array import context, pytree, tracing
from accy.array.context import Context, as_device, as_dtype
from accy.array.core import Array, Form
from accy.array.keys import frozen
from accy.backends.device import Device, Storage
from accy.base import dtypes
from accy.base.errors import DeviceError, DTypeError, TracingError
from accy.transforms.flags import merge, pick, spread

__all__ = ["wrap"]

_UNSHARED = 2
"""What `sys.getrefcount` gives for a Storage that only one Array holds."""

_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class _Given(enum.Enum):
    """These stand for the run-time arguments among the static ones."""

    TENSOR = enum.auto()
    FLOAT = enum.auto()


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of tensors that runs `function`, compiled, where they live. It gives a tensor or a tuple.

    Python floats are run-time arguments, and each new value of any other costs a compile. A kernel is called
    as `accy.launch` calls it, with a `spec` or a tensor for its result first.
    """
    wrapped = _Wrapped(function)
    name = wrapped.name

    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        floats = [x for x in values if isinstance(x, float)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise TracingError("PyTorch's forward mode would skip a wrapped function; use accy.jvp inside it")
        results = _apply(_variant_name(name, tuple(kwargs), *map(_kind, values)), tensors, floats)
        return results[0] if len(results) == 1 else tuple(results)

    call._wrapped = wrapped  # type: ignore[attr-defined]  # It lives as long as `call`.
    call.__code__ = call.__code__.replace()  # torch.compile allows each code object only a few compiles.
    return functools.update_wrapper(call, function, updated=())


def _kind(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return _Given.TENSOR
    return _Given.FLOAT if isinstance(argument, float) else _fixed(argument)


def _fixed(static: Any) -> Any:
    """Under torch.compile an int that has changed is a symbol, until its value is asked for."""
    if type(static) in (tuple, torch.Size):
        return tuple(map(_fixed, static))
    return operator.index(static) if type(static) is int else static


@torch.compiler.assume_constant_result
def _variant_name(name: str, keywords: tuple[str, ...], *kinds: Any) -> str:
    """torch.compile tells its calls apart by their arguments alone, so it must close over nothing."""
    return _named[name].variant(keywords, kinds).name


def _registered(owner: Any) -> str:
    """A name that lasts as long as `owner`. PyTorch's disk cache must not meet it in another process."""
    name = uuid.uuid4().hex
    _named[name] = owner
    return name


class _Wrapped:
    """A user's function, which has a variant for each choice of static arguments and settings."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, accy.kernel.Definition):
            function = functools.partial(accy.launch, function)
        tracing.require_function(function, "wrap")
        self.function, self.name = function, _registered(self)
        self.variants: dict[Any, _Function] = {}

    def variant(self, keywords: tuple[str, ...], kinds: tuple[Any, ...]) -> _Function:
        settings = context.current()
        key = settings.dtype, settings.tf32, keywords, frozen(kinds)
        try:
            is_new = key not in self.variants
        except TypeError as error:
            raise DTypeError(f"a wrapped function takes tensors and hashable values: {error}") from None
        if is_new:
            self.variants.setdefault(
                key, _Function(functools.partial(self._applied, settings, keywords, kinds))
            )
        return self.variants[key]

    def _applied(
        self, settings: Context, keywords: Sequence[str], kinds: Sequence[Any], arrays: list, floats: list
    ) -> list[Array]:
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.leaves(kinds)):
            raise DTypeError(
                "a wrapped function takes each tensor as an argument of its own, not in a container"
            )
        remaining = {_Given.TENSOR: iter(arrays), _Given.FLOAT: iter(floats)}
        values = [next(remaining[x]) if isinstance(x, _Given) else x for x in kinds]
        count = len(values) - len(keywords)
        with context.changed(dtype=settings.dtype, tf32=settings.tf32):  # For the backward pass comes later.
            results = self.function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        results = list(results) if isinstance(results, tuple | list) else [results]
        if not all(isinstance(y, Array) for y in results):
            raise DTypeError(
                f"a wrapped function must return an array or a tuple of them, but got {results!r}"
            )
        return results


class _Function:
    """From a list of arrays and a list of floats to a list of arrays."""

    def __init__(self, flat: Callable[[list, list], list[Array]]) -> None:
        self.flat, self.jitted = flat, accy.jit(flat)
        self.name = _registered(self)
        self.pullback = functools.cache(self._pullback)

    def _pullback(self, wanted: tuple[bool, ...]) -> _Function:
        """From the arguments and the float results' cotangents to those of the `wanted` arguments."""

        def backward(arrays: list, floats: list) -> list[Array]:
            primals, cotangents = arrays[: len(wanted)], arrays[len(wanted) :]
            fixed = [x for x, moves in zip(primals, wanted, strict=True) if not moves]

            def smooth(moving: list) -> list[Array]:
                return [
                    y for y in self.flat(merge(wanted, moving, fixed), floats) if y.dtype in dtypes.FLOATS
                ]

            results, pull = accy.vjp(smooth, pick(primals, wanted))
            return pull(
                [x.named(*y.names) if y.names else x for x, y in zip(cotangents, results, strict=True)]
            )[0]

        return _Function(backward)


@functools.cache
def _dtype_of(dtype: torch.dtype) -> dtypes.DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    found = {x.device for x in tensors} or {torch.device("cpu")}
    if len(found) > 1 or next(iter(found)).type not in ("cpu", "cuda"):
        raise DeviceError(f"the tensors must all be on the CPU or on one CUDA card, but are on {found}")
    if any(x.layout != torch.strided for x in tensors):
        raise DTypeError("a wrapped function takes dense tensors; call to_dense() on a sparse one")
    return found.pop()


@torch.library.custom_op("accy::call", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _call(name: str, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[torch.Tensor]:
    place = _device_of(tensors)
    device: Any = as_device(str(place))
    arrays = [_shared(x, device) for x in tensors]
    stream = torch.cuda.current_stream(place).cuda_stream if device.target.gpu else 0
    if device.target.gpu and torch.cuda.is_current_stream_capturing():
        raise DeviceError("a wrapped function manages its own memory, so a CUDA graph cannot capture it")
    if stream:  # accy's stream keeps its order with the default one by itself.
        device.order_after(stream)
    with contextlib.nullcontext() if arrays else accy.default_device(device):
        results = _named[name].jitted(arrays, list(floats))
    if getattr(device, "unread", None):  # Nothing later would raise a failed check.
        device.synchronize()
    if stream:
        device.order_before(stream)
    return [_tensor(y, device, stream) for y in results]


def _shared(tensor: torch.Tensor, device: Device) -> Array:
    dense = tensor.resolve_neg().contiguous()
    dense = dense.clone() if dense.is_cuda and dense.data_ptr() % device.target.vector_bytes else dense
    form = Form.of(_dtype_of(dense.dtype), tuple(dense.shape), place=device)
    return Array(form, device.borrow(dense.data_ptr(), dense))


class _Lent:
    """A result that another stream may still be reading when PyTorch lets go of it."""

    borrowed = False

    def __init__(self, storage: Storage, wait: Callable[[], None]) -> None:
        self.address = storage.address
        weakref.finalize(self, lambda held: wait(), storage).atexit = False


def _tensor(y: Array, device: Any, stream: int) -> torch.Tensor:
    """PyTorch may write to a result, so one that is also an argument or another result is copied."""
    is_shared = y._data.borrowed or sys.getrefcount(y._data) > _UNSHARED
    if stream:
        y = Array(y._form, _Lent(y._data, functools.partial(device.order_after, stream)))
    tensor = torch.from_dlpack(y.__dlpack__(stream=-1 if device.target.gpu else None))
    return tensor.clone() if is_shared else tensor


@_call.register_fake
def _(name: str, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[torch.Tensor]:
    specs = [Form.of(_dtype_of(x.dtype), tuple(map(int, x.shape))) for x in tensors]
    forms = tracing.trace(_named[name].flat, specs, [0.0] * len(floats)).forms
    return [
        torch.empty(y.shape, dtype=getattr(torch, str(y.dtype)), device=_device_of(tensors)) for y in forms
    ]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    name, tensors, ctx.floats = inputs
    ctx.function, ctx.wanted = _named[name], tuple(x.requires_grad for x in tensors)
    ctx.smooth = [y.is_floating_point() for y in output]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    operands = [*ctx.saved_tensors, *pick(cotangents, ctx.smooth)]
    shares = _apply(ctx.function.pullback(ctx.wanted).name, operands, ctx.floats)
    return None, spread(ctx.wanted, shares), None if ctx.floats else []


_call.register_autograd(_backward, setup_context=_keep)


class _Recorded(torch.autograd.Function):
    """The op's own derivative again. Taken this way, it costs PyTorch a third of the time to record."""

    @staticmethod
    def forward(ctx: Any, name: str, floats: Sequence[float], *tensors: torch.Tensor) -> tuple[Any, ...]:
        results = _call(name, tensors, floats)
        _keep(ctx, (name, tensors, floats), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *_backward(ctx, cotangents)[1]


def _apply(name: str, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> Sequence[torch.Tensor]:
    if torch.compiler.is_compiling() or not (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    ):
        return _call(name, tensors, floats)
    return _Recorded.apply(name, floats, *tensors)
