"""Random numbers from explicit keys. A draw depends only on the key and its place in the result."""

from accy.random.distributions import (
    bernoulli,
    categorical,
    exponential,
    gamma,
    normal,
    permutation,
    randint,
    truncated_normal,
    uniform,
)
from accy.random.generators import philox4x32, squares32, threefry2x32
from accy.random.keys import bits, fold_in, key, split

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "exponential",
    "fold_in",
    "gamma",
    "key",
    "normal",
    "permutation",
    "philox4x32",
    "randint",
    "split",
    "squares32",
    "threefry2x32",
    "truncated_normal",
    "uniform",
]
