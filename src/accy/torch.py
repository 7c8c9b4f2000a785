"""`wrap`: an accy function or kernel as a differentiable PyTorch op, which shares its tensors' memory.

Every wrapped function goes through one custom op, which finds it by a name. The backward pass is another
wrapped function, so derivatives of any order work.
"""

from __future__ import annotations

import functools
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

import accy
from accy.array import pytree, tracing
from accy.array.context import as_device, as_dtype
from accy.array.core import Array, Form
from accy.array.dispatch import frozen
from accy.backends.device import Device, Storage
from accy.base import dtypes
from accy.base.errors import DeviceError, DTypeError
from accy.transforms.flags import merge, pick, spread

__all__ = ["wrap"]

_UNSHARED = 2
"""What `sys.getrefcount` gives for a Storage that only one Array holds."""

_TENSOR, _FLOAT = "<a tensor>", "<a float>"
"""These stand for the run-time arguments among the static ones."""

_functions: weakref.WeakValueDictionary[str, _Function] = weakref.WeakValueDictionary()


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of tensors that runs `function`, compiled, where they live. It gives a tensor or a tuple.

    Python floats are run-time arguments, and each new value of any other costs a compile. A kernel is called
    as `accy.launch` calls it, with a `spec` or a tensor for its result first.
    """
    target = (
        functools.partial(accy.launch, function) if isinstance(function, accy.kernel.Definition) else function
    )
    tracing.require_function(target, "wrap")
    variants: dict[Any, _Function] = {}

    @torch.compiler.assume_constant_result
    def name_for(keywords: tuple[str, ...], *given: Any) -> str:
        key = frozen((keywords, given))
        if key not in variants:
            variants[key] = _Function(functools.partial(_applied, target, keywords, given))
        return variants[key].name

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        kinds = [
            _TENSOR if isinstance(x, torch.Tensor) else _FLOAT if isinstance(x, float) else x for x in values
        ]
        tensors, floats = ([x for x in values if isinstance(x, kind)] for kind in (torch.Tensor, float))
        results = _call(name_for(tuple(kwargs), *kinds), tensors, floats)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def _applied(
    function: Any, keywords: Sequence[str], given: Sequence[Any], arrays: list, floats: list
) -> list[Array]:
    remaining = {_TENSOR: iter(arrays), _FLOAT: iter(floats)}
    values = [next(remaining[x]) if isinstance(x, str) and x in remaining else x for x in given]
    if any(isinstance(leaf, torch.Tensor) for leaf in pytree.leaves(given)):
        raise DTypeError("a wrapped function takes each tensor as an argument of its own, not in a container")
    count = len(values) - len(keywords)
    results = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
    results = list(results) if isinstance(results, tuple | list) else [results]
    if not all(isinstance(y, Array) for y in results):
        raise DTypeError(f"a wrapped function must return an array or a tuple of them, but got {results!r}")
    return results


class _Function:
    """From a list of arrays and a list of floats to a list of arrays."""

    def __init__(self, flat: Callable[[list, list], list[Array]]) -> None:
        self.flat, self.jitted = flat, accy.jit(flat)
        self.name = uuid.uuid4().hex  # PyTorch's disk cache must not take it for another process's function.
        self.pullback = functools.cache(self._pullback)
        _functions[self.name] = self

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


def _dtype_of(tensor: torch.Tensor) -> dtypes.DType:
    return as_dtype(str(tensor.dtype).removeprefix("torch."))


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    found = {x.device for x in tensors} or {torch.device("cpu")}
    if len(found) > 1 or next(iter(found)).type not in ("cpu", "cuda"):
        raise DeviceError(f"the tensors must all be on the CPU or on one CUDA card, but are on {found}")
    return found.pop()


@torch.library.custom_op("accy::call", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _call(name: str, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> list[torch.Tensor]:
    place = _device_of(tensors)
    device: Any = as_device(str(place))
    arrays = [_shared(x, device) for x in tensors]
    stream = torch.cuda.current_stream(place).cuda_stream if place.type == "cuda" else 0
    if place.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise DeviceError("a wrapped function manages its own memory, so a CUDA graph cannot capture it")
    if stream:  # accy's stream keeps its order with the default one by itself.
        device.order_after(stream)
    with accy.default_device(device):
        results = _functions[name].jitted(arrays, list(floats))
    if getattr(device, "unread", None):  # Nothing later would raise a failed check.
        device.synchronize()
    if stream:
        device.order_before(stream)
    return [_tensor(y, device, stream) for y in results]


def _shared(tensor: torch.Tensor, device: Device) -> Array:
    dense = tensor.resolve_neg().contiguous()
    dense = dense.clone() if dense.is_cuda and dense.data_ptr() % device.target.vector_bytes else dense
    form = Form.of(_dtype_of(dense), tuple(dense.shape), place=device)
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
    specs = [Form.of(_dtype_of(x), tuple(map(int, x.shape))) for x in tensors]
    forms = tracing.trace(_functions[name].flat, specs, [0.0] * len(floats)).forms
    return [
        torch.empty(y.shape, dtype=getattr(torch, str(y.dtype)), device=_device_of(tensors)) for y in forms
    ]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    name, tensors, ctx.floats = inputs
    ctx.function, ctx.wanted = _functions[name], tuple(x.requires_grad for x in tensors)
    ctx.smooth = [y.is_floating_point() for y in output]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    operands = [*ctx.saved_tensors, *pick(cotangents, ctx.smooth)]
    shares = _call(ctx.function.pullback(ctx.wanted).name, operands, ctx.floats)
    return None, spread(ctx.wanted, shares), None if ctx.floats else []


_call.register_autograd(_backward, setup_context=_keep)
