"""Softmax and its logarithms. Each takes out the maximum first, so that no exponential overflows."""

from __future__ import annotations

import functools
import math

import accy
from accy import Array
from accy.array.defining import float_op
from accy.array.operation import Axes, operation
from accy.array.promotion import many_axes


def _shift(x: Array, axes: tuple[int, ...]) -> Array:
    """The maximum, or 0 if that is infinite. No result depends on it, so it has no gradient."""
    if any(x.shape[axis] == 0 for axis in axes):
        return accy.sum(x, axis=axes, keepdims=True)
    top = accy.max(accy.stop_gradient(x), axis=axes, keepdims=True)
    return accy.where(abs(top) < math.inf, top, 0)


def normalized_exponentials(x: Array, axes: tuple[int, ...]) -> Array:
    """The definition of softmax."""

    @accy.custom_jvp
    def weights(x: Array) -> Array:
        exponentials = accy.exp(x - _shift(x, axes))
        total = accy.sum(exponentials, axis=axes, keepdims=True)
        return exponentials * (1 / total)

    @weights.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        y = weights(*primals)  # The backward pass needs only the result.
        return y, y * (tangents[0] - accy.sum(y * tangents[0], axis=axes, keepdims=True))

    return weights(x)


def shifted_log_total(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """`(shift, rest)`, whose sum is log(sum(exp(x))). Apart, they keep the digits of a small `rest`."""
    shift = _shift(x, axes)
    return shift, accy.log(accy.sum(accy.exp(x - shift), axis=axes, keepdims=True))


@operation
def softmax(x: Array, axis: Axes = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    axes = many_axes(x, axis)
    return float_op("softmax", functools.partial(normalized_exponentials, axes=axes), x, axes=axes)


@operation
def log_softmax(x: Array, axis: Axes = -1) -> Array:
    """log(softmax(x)), without underflow."""
    axes = many_axes(x, axis)

    def definition(x: Array) -> Array:
        shift, rest = shifted_log_total(x, axes)
        return x - shift - rest

    return float_op("log_softmax", definition, x, axes=axes)


@operation
def logsumexp(x: Array, axis: Axes = -1, *, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) along `axis`, without overflow."""
    axes = many_axes(x, axis)
    total = float_op("logsumexp", lambda x: accy.add(*shifted_log_total(x, axes)), x, axes=axes)
    return total if keepdims else accy.squeeze(total, axis=axes)
