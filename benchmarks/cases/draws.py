"""Random draws. Each library has generators of its own, so only the moments of a result are checked."""

import numpy as np

from benchmarks.case import case

DRAWS = {
    "small": (2**14,),
    "large": (2**24,),
    "large_on_gpu": (2**26,),
    "checked": lambda x: np.array([x.mean(dtype=np.float64) + 1, x.std(dtype=np.float64)]),
    "tolerance": 0.03,
}


def drawing(lib, draw, then=lambda x: x):
    """`draw(source)` gives an array from this library's own key or generator, and `then` uses it."""
    if lib.family == "numba":
        return None
    if lib.family in ("accy", "jax"):
        key = lib.xp.random.key(0, device=lib.device) if lib.family == "accy" else lib.jax.random.PRNGKey(0)
        return lib.work(key, generic=lambda key: then(draw(key)))
    source = lib.xp.random.default_rng(0) if lib.family == "numpy" else None
    return lib.work(generic=lambda: then(draw(source)))


def normals(lib, count):
    return {
        "numpy": lambda generator: generator.standard_normal(count, np.float32),
        "torch": lambda _: lib.xp.randn(count, device=lib.device),
    }.get(lib.family, lambda key: lib.transforms.random.normal(key, (count,)))


@case(**DRAWS)
def normal_draws(lib, count):
    return drawing(lib, normals(lib, count))


@case(**DRAWS)
def uniform_draws(lib, count):
    draw = {
        "numpy": lambda generator: generator.random(count, np.float32),
        "torch": lambda _: lib.xp.rand(count, device=lib.device),
    }.get(lib.family, lambda key: lib.transforms.random.uniform(key, (count,)))
    return drawing(lib, draw)


@case(**DRAWS)
def monte_carlo_mean(lib, count):
    return drawing(lib, normals(lib, count), lambda x: lib.xp.exp(0.2 * x).mean())
