"""Elementwise layers: activations, gated activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable

import accy
from accy import Array, random, sigmoid
from accy.array.core import wrap
from accy.array.defining import checked, float_op
from accy.array.functions.elementwise import compute
from accy.array.operation import operation
from accy.array.promotion import converted, inexact, widened
from accy.array.tracing import composite


@operation(names="aligned")
def relu(x: Array) -> Array:
    """max(x, 0). NaN passes through, and the gradient at 0 is 0."""
    return composite("relu", lambda x: accy.where(x <= 0, 0, x), x)


@operation(names="aligned")
def leaky_relu(x: Array, negative_slope: Array | float = 0.01) -> Array:
    """x where it is positive, and `negative_slope` × x elsewhere."""
    return accy.where(x > 0, x, negative_slope * x)


@operation(names="aligned")
def elu(x: Array, alpha: Array | float = 1.0) -> Array:
    """x where it is positive, and `alpha` × (exp(x) - 1) elsewhere."""
    return accy.where(x > 0, x, alpha * accy.expm1(accy.where(x > 0, 0, x)))


@operation(names="aligned")
def softplus(x: Array) -> Array:
    """log(1 + exp(x)), without overflow."""
    return float_op("softplus", lambda x: wrap(compute("softplus", x)), x)


@operation(names="aligned")
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x)), without underflow."""
    return float_op("log_sigmoid", lambda x: -softplus(-x), x)


@operation(names="aligned")
def silu(x: Array) -> Array:
    """x × sigmoid(x)."""
    return float_op("silu", lambda x: x * sigmoid(x), x)


@operation(names="aligned")
def gelu(x: Array, approximate: bool = False) -> Array:
    """x × Φ(x), where Φ is the normal distribution function, or if `approximate` its tanh form."""
    if isinstance(approximate, str):
        raise TypeError(f"gelu's approximate is True or False, but got {approximate!r}")

    def definition(x: Array) -> Array:
        if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel when u is negative.
            return x * sigmoid(x * (math.sqrt(8 / math.pi) + 0.044715 * math.sqrt(8 / math.pi) * (x * x)))
        return x * (0.5 + 0.5 * accy.erf(x * math.sqrt(0.5)))

    return float_op("gelu", definition, x, approximate=bool(approximate))


def _gated(name: str, activation: Callable[[Array], Array], gate: Array, value: Array) -> Array:
    return float_op(name, lambda gate, value: activation(gate) * value, gate, value)


@operation(names="aligned")
def geglu(gate: Array, value: Array) -> Array:
    """gelu(gate) × value."""
    return _gated("geglu", gelu, gate, value)


@operation(names="aligned")
def reglu(gate: Array, value: Array) -> Array:
    """relu(gate) × value."""
    return _gated("reglu", relu, gate, value)


@operation(names="aligned")
def swiglu(gate: Array, value: Array) -> Array:
    """silu(gate) × value."""
    return _gated("swiglu", silu, gate, value)


@operation(names="own")
def dropout(key: Array, x: Array, rate: Array | float) -> Array:
    """Zeroes each element with probability `rate`, and scales up the rest so that the mean stays."""
    keep = 1 - converted(rate, widened(x).dtype)
    keep = checked(keep, (keep >= 0) & (keep <= 1), "dropout's rate must lie in [0, 1]")
    kept = random.bernoulli(key, keep, dict(zip(x.names, x.shape, strict=True)) if x.names else x.shape)
    return accy.where(kept, x * (1 / accy.where(keep > 0, keep, 1)), 0).astype(inexact(x.dtype))
