"""Cross-correlation with a small array of weights."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from accy.array import lengths, named
from accy.array.core import Array, node_of, wrap
from accy.array.functions import manipulation
from accy.array.functions.creation import positions, zeros_like
from accy.array.lengths import Size
from accy.array.operation import operation
from accy.array.promotion import converted, result_type
from accy.array.tracing import composite
from accy.array.transforms.autodiff import vjp
from accy.array.transforms.custom import custom_vjp
from accy.base import dtypes
from accy.base.errors import ShapeError
from accy.tensor import primitives as p

_PADDING = {"zero": "constant", "edge": "edge", "wrap": "wrap"}
_MODES = (*_PADDING, "valid")
_MOST_UNROLLED = 27
"""More weights than this are summed in a loop, as the code for each costs compile time."""


@operation(names="own")
def stencil(x: Array, weights: Array, *, mode: str = "zero") -> Array:
    """Cross-correlates the last 1 to 3 axes of `x`, or those that `weights` names, with `weights`.

    Beyond its ends `x` is "zero", repeats its "edge" or will "wrap" around, and the centre of `n` weights is
    at `n // 2`. With "valid" the result has only the positions where all the weights lie within `x`.
    """
    if x.names and weights.names:
        order = [*(name for name in x.names if name not in weights.names), *weights.names]
        result = stencil(x.unnamed(*order), named.with_names(weights, None), mode=mode)
        return manipulation.permute_dims(named.with_names(result, order), x.names)
    if x.names or weights.names:
        named.lengths_by_name([x, weights])
    if not 1 <= weights.ndim <= min(3, x.ndim) or not weights.size or mode not in _MODES:
        raise ShapeError(
            f"stencil needs weights for the last 1 to 3 axes and a mode among {_MODES}, "
            f"but got {named.listed([x, weights])} and {mode!r}"
        )
    dtype, taps = result_type(x, weights), [int(n) for n in weights.shape]

    def op(x: Array, weights: Array) -> Array:
        return composite("stencil", functools.partial(_definition, mode), x, weights, mode=mode)

    def backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
        x, weights = operands
        (by_weights,) = vjp(functools.partial(_definition, mode, x), weights)[1](cotangent)
        return _transposed(x, manipulation.flip(weights), cotangent, mode), by_weights

    differentiable = custom_vjp(op)
    differentiable.defvjp(lambda *operands: (differentiable(*operands), operands), backward)
    return differentiable(converted(x, dtype), converted(weights, dtype).reshape(taps))


def _transposed(x: Array, flipped: Array, cotangent: Array, mode: str) -> Array:
    """The gradient for `x`, which is a stencil too: with the weights flipped, and the padding folded back."""
    taps = [int(n) for n in flipped.shape]
    if mode in ("zero", "wrap") and all(n % 2 for n in taps):
        return stencil(cotangent, flipped, mode=mode)
    if _is_empty(cotangent):
        return zeros_like(x)
    whole = manipulation.pad(cotangent, {axis: n - 1 for axis, n in enumerate(taps, -len(taps))})
    return vjp(lambda x: _padded(x, taps, mode), x)[1](stencil(whole, flipped, mode="valid"))[0]


def _is_empty(x: Array) -> bool:
    return any(n == 0 for n in x.shape)


def _padded(x: Array, taps: list[int], mode: str) -> Array:
    widths = {axis: (n // 2, (n - 1) // 2) for axis, n in enumerate(taps, -len(taps))}
    return x if mode == "valid" else manipulation.pad(x, widths, _PADDING[mode])


def _definition(mode: str, x: Array, weights: Array) -> Array:
    if mode != "valid" and _is_empty(x):
        return x
    dtype, taps = x.dtype, [int(n) for n in weights.shape]
    x, weights = (converted(array, dtypes.widened(dtype)) for array in (x, weights))
    x = _padded(x, taps, mode)
    shape = [
        lengths.greater(length - n + 1, 0) for length, n in zip(x.shape[-len(taps) :], taps, strict=True)
    ]
    correlate = _unrolled if math.prod(taps) <= _MOST_UNROLLED else _looped
    return converted(correlate(x, weights, shape), dtype)


def _unrolled(x: Array, weights: Array, shape: list[Size]) -> Array:
    terms = (
        weights[offsets] * x[(..., *(slice(at, at + n) for at, n in zip(offsets, shape, strict=True)))]
        for offsets in itertools.product(*map(range, weights.shape))
    )
    return functools.reduce(operator.add, terms)


def _looped(x: Array, weights: Array, shape: list[Size]) -> Array:
    rank, grid = weights.ndim, [*weights.shape, *shape]
    axes = tuple(range(x.ndim - rank, x.ndim))
    indices = [node_of(positions(grid, axis) + positions(grid, rank + axis)) for axis in range(rank)]
    windows = wrap(p.gather(node_of(x), *indices, axes=axes))
    sums = (windows * weights[(..., *[None] * x.ndim)]).sum(tuple(range(rank)), x.dtype)
    return manipulation.moveaxis(sums, tuple(range(rank)), axes)
