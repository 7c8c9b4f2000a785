"""The table of elementwise operations, shared by Programs and Kernels.

A row says which dtypes an operation takes, what it means (in NumPy) and roughly what it costs. Backends
implement the native rows; each of the others is a function of the same name in `accy.kernel.maths`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.base import dtypes, scramblers, special
from accy.base.dtypes import ALL, BITS, FLOATS, HALVES, INTEGERS, NUMBERS, DType


@dataclass(frozen=True)
class Elementwise:
    arity: int
    dtypes: frozenset[DType]
    meaning: Callable[..., Any]
    cost: int = 1
    """About how many vector instructions it takes."""
    native: bool = True
    predicate: bool = False
    """Whether the result is a bool, whatever the operands are."""


def _maths(
    meaning: Callable[..., Any], cost: int, arity: int = 1, on: frozenset[DType] = FLOATS
) -> Elementwise:
    return Elementwise(arity, on, meaning, cost, native=False)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype in FLOATS:
        return np.power(x, y)
    inverse = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))


_PAIRS_OF_WORDS = frozenset({dtypes.uint64})

ELEMENTWISE = {
    "negative": Elementwise(1, NUMBERS, np.negative),
    "abs": Elementwise(1, NUMBERS, np.abs),
    "invert": Elementwise(1, BITS, np.invert),
    "floor": Elementwise(1, FLOATS, np.floor),
    "ceil": Elementwise(1, FLOATS, np.ceil),
    "trunc": Elementwise(1, FLOATS, np.trunc),
    "round": Elementwise(1, FLOATS, np.rint),
    "sqrt": Elementwise(1, FLOATS, np.sqrt, cost=8),
    "add": Elementwise(2, NUMBERS, np.add),
    "subtract": Elementwise(2, NUMBERS, np.subtract),
    "multiply": Elementwise(2, NUMBERS, np.multiply),
    "divide": Elementwise(2, FLOATS, np.divide, cost=6),
    "maximum": Elementwise(2, ALL, np.maximum),
    "minimum": Elementwise(2, ALL, np.minimum),
    "copysign": Elementwise(2, FLOATS, np.copysign),
    "bitwise_and": Elementwise(2, BITS, np.bitwise_and),
    "bitwise_or": Elementwise(2, BITS, np.bitwise_or),
    "bitwise_xor": Elementwise(2, BITS, np.bitwise_xor),
    "left_shift": Elementwise(2, INTEGERS, np.left_shift),
    "right_shift": Elementwise(2, INTEGERS, np.right_shift),
    "equal": Elementwise(2, ALL, np.equal, predicate=True),
    "not_equal": Elementwise(2, ALL, np.not_equal, predicate=True),
    "less": Elementwise(2, ALL, np.less, predicate=True),
    "less_equal": Elementwise(2, ALL, np.less_equal, predicate=True),
    "floor_divide": _maths(np.floor_divide, 30, arity=2, on=NUMBERS),
    "remainder": _maths(np.remainder, 30, arity=2, on=NUMBERS),
    "pow": _maths(_power, 60, arity=2, on=NUMBERS),
    "atan2": _maths(np.arctan2, 35, arity=2),
    "hypot": _maths(np.hypot, 20, arity=2),
    "nextafter": _maths(np.nextafter, 10, arity=2),
    "rsqrt": _maths(lambda x: 1 / np.sqrt(x), 14),
    "exp": _maths(np.exp, 14),
    "expm1": _maths(np.expm1, 20),
    "log": _maths(np.log, 22),
    "log1p": _maths(np.log1p, 28),
    "log2": _maths(np.log2, 22),
    "log10": _maths(np.log10, 22),
    "sigmoid": _maths(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), 22),
    "softplus": _maths(lambda x: np.logaddexp(x, 0), 32),
    "sin": _maths(np.sin, 25),
    "cos": _maths(np.cos, 25),
    "tan": _maths(np.tan, 32),
    "asin": _maths(np.arcsin, 25),
    "acos": _maths(np.arccos, 25),
    "atan": _maths(np.arctan, 25),
    "sinh": _maths(np.sinh, 30),
    "cosh": _maths(np.cosh, 25),
    "tanh": _maths(np.tanh, 22),
    "asinh": _maths(np.arcsinh, 45),
    "acosh": _maths(np.arccosh, 45),
    "atanh": _maths(np.arctanh, 35),
    "erf": _maths(np.vectorize(math.erf, otypes="d"), 25),
    "erfc": _maths(np.vectorize(math.erfc, otypes="d"), 40),
    "erfinv": _maths(np.vectorize(special.erfinv, otypes="d"), 50),
    "lgamma": _maths(np.vectorize(special.lgamma, otypes="d"), 100),
    "digamma": _maths(np.vectorize(special.digamma, otypes="d"), 100),
    # As single ops, these keep a program that draws random numbers short, and so within one kernel.
    "philox_low": _maths(scramblers.philox_low, 60, arity=3, on=_PAIRS_OF_WORDS),
    "philox_high": _maths(scramblers.philox_high, 60, arity=3, on=_PAIRS_OF_WORDS),
    "threefry": _maths(scramblers.threefry, 80, arity=2, on=_PAIRS_OF_WORDS),
}

REDUCTIONS = ("add", "multiply", "maximum", "minimum")
"""The operations that reductions, cumulative scans and scatters combine with."""


def identity(combine: str, dtype: DType) -> Any:
    """The value that a reduction by `combine` starts from."""
    low, high = dtypes.limits(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[combine]


def evaluate(name: str, *operands: Any) -> np.ndarray:
    """The reference result of an elementwise operation on NumPy operands of one dtype."""
    row = ELEMENTWISE[name]
    arrays = [np.asarray(x) for x in operands]
    dtype = arrays[0].dtype
    with np.errstate(all="ignore"):
        if dtype in FLOATS and not row.native and name not in ("nextafter", "floor_divide"):
            arrays = [x.astype(dtypes.float64) for x in arrays]
        elif dtype in HALVES and name != "nextafter":
            arrays = [x.astype(dtypes.float32) for x in arrays]
        return np.asarray(row.meaning(*arrays)).astype(dtypes.bool_ if row.predicate else dtype)
