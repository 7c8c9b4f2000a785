"""The derivatives of the elementwise primitives.

A row has a function for each operand. It takes that operand's tangent `t`, the result `y` and the operands,
and gives that operand's share of the result's tangent, or None for zero. A share is linear in `t` and touches
it as little as it can, since those are the ops that reverse mode runs backwards.
"""

import math
from collections.abc import Callable
from functools import partial

from accy.tensor import build
from accy.tensor.build import elementwise, where
from accy.tensor.node import Node

exp, log, sin, cos, sinh, cosh, rsqrt, hypot, equal, copysign = (
    partial(elementwise, op)
    for op in ("exp", "log", "sin", "cos", "sinh", "cosh", "rsqrt", "hypot", "equal", "copysign")
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)

# The Bernoulli numbers B(2), B(4), ...: the asymptotic series of trigamma, good to float64 from 10 upwards.
_TRIGAMMA_SERIES = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_TRIGAMMA_SHIFT = 10


def _zero(*_: Node) -> None:
    return None


def _same(t: Node, *_: Node) -> Node:
    return t


def _nonzero(x: Node) -> Node:
    return where(equal(x, 0), 1, x)


def _contested(t: Node, loser: Node, winner: Node) -> Node:
    """Nothing where `loser < winner`, and half of `t` in a tie."""
    return where(loser < winner, 0, t * where(equal(loser, winner), 0.5, build.full_like(t, 1)))


def _quotient_by_divisor(t: Node, y: Node, a: Node, b: Node) -> Node:
    """A reciprocal needs no second division."""
    return -t * y * y if build.scalar_value(a) == 1 else -t / b * y


def _power_by_base(t: Node, y: Node, x: Node, n: Node) -> Node | None:
    known = build.scalar_value(n)
    if known is None:
        return t * (n * x ** where(equal(n, 0) & equal(x, 0), 0, n - 1))
    power = float(known)
    return None if power == 0 else t if power == 1 else t * (power * (x if power == 2 else x ** (power - 1)))


def _over_square(x: Node, length: Node) -> Node:
    return x / _nonzero(length) / _nonzero(length)


def _trigamma(x: Node) -> Node:
    dtype, x = x.dtype, build.widen(x)
    reflected = x < 0
    z = where(reflected, 1 - x, x)
    far = 1 / (z + _TRIGAMMA_SHIFT)
    series = build.full_like(x, 0)
    for coefficient in reversed(_TRIGAMMA_SERIES):
        series = (series + coefficient) * (far * far)
    total = far * (1 + 0.5 * far + series)
    for step in reversed(range(_TRIGAMMA_SHIFT)):
        total += 1 / ((z + step) * (z + step))
    pole = math.pi / sin(math.pi * where(reflected, x - elementwise("round", x), 0.5))
    return build.convert(where(reflected, pole * pole - total, total), dtype)


DERIVATIVES: dict[str, tuple[Callable[..., Node | None], ...]] = {
    "negative": (lambda t, y, x: -t,),
    "abs": (lambda t, y, x: where(equal(x, 0), 0, t * copysign(1, x)),),
    "floor": (_zero,),
    "ceil": (_zero,),
    "trunc": (_zero,),
    "round": (_zero,),
    "sqrt": (lambda t, y, x: t * (0.5 / y),),
    "add": (_same, _same),
    "subtract": (_same, lambda t, y, a, b: -t),
    "multiply": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "divide": (lambda t, y, a, b: t / b, _quotient_by_divisor),
    "maximum": (lambda t, y, a, b: _contested(t, a, b), lambda t, y, a, b: _contested(t, b, a)),
    "minimum": (lambda t, y, a, b: _contested(t, b, a), lambda t, y, a, b: _contested(t, a, b)),
    "copysign": (lambda t, y, a, b: t * (copysign(1, a) * copysign(1, b)), _zero),
    "floor_divide": (_zero, _zero),
    "remainder": (_same, lambda t, y, a, b: t * -(a // b)),
    "pow": (_power_by_base, lambda t, y, a, b: t * (y * log(_nonzero(a)))),
    "atan2": (
        lambda t, y, a, b: t * _over_square(b, hypot(a, b)),
        lambda t, y, a, b: t * _over_square(-a, hypot(a, b)),
    ),
    "hypot": (lambda t, y, a, b: t * (a / _nonzero(y)), lambda t, y, a, b: t * (b / _nonzero(y))),
    "nextafter": (_same, _zero),
    "rsqrt": (lambda t, y, x: t * (-0.5 * y * y * y),),
    "exp": (lambda t, y, x: t * y,),
    "expm1": (lambda t, y, x: t * (y + 1),),
    "log": (lambda t, y, x: t / x,),
    "log1p": (lambda t, y, x: t / (x + 1),),
    "log2": (lambda t, y, x: t / (x * math.log(2)),),
    "log10": (lambda t, y, x: t / (x * math.log(10)),),
    "softplus": (lambda t, y, x: t * elementwise("sigmoid", x),),
    "sigmoid": (lambda t, y, x: t * (y * (1 - y)),),
    "sin": (lambda t, y, x: t * cos(x),),
    "cos": (lambda t, y, x: t * -sin(x),),
    "tan": (lambda t, y, x: t * (1 + y * y),),
    "asin": (lambda t, y, x: t * rsqrt((1 - x) * (1 + x)),),
    "acos": (lambda t, y, x: t * -rsqrt((1 - x) * (1 + x)),),
    "atan": (lambda t, y, x: t / (1 + x * x),),
    "sinh": (lambda t, y, x: t * cosh(x),),
    "cosh": (lambda t, y, x: t * sinh(x),),
    "tanh": (lambda t, y, x: t * (1 - y * y),),
    "asinh": (lambda t, y, x: t / hypot(x, 1),),
    "acosh": (lambda t, y, x: t * (rsqrt(x - 1) * rsqrt(x + 1)),),
    "atanh": (lambda t, y, x: t / ((1 - x) * (1 + x)),),
    "erf": (lambda t, y, x: t * (_ERF_SLOPE * exp(-(x * x))),),
    "erfc": (lambda t, y, x: t * (-_ERF_SLOPE * exp(-(x * x))),),
    "erfinv": (lambda t, y, x: t * (exp(y * y) * (1 / _ERF_SLOPE)),),
    "lgamma": (lambda t, y, x: t * elementwise("digamma", x),),
    "digamma": (lambda t, y, x: t * _trigamma(x),),
}
