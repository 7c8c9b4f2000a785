"""Code compiled once for every batch size, with `dynamic=True`, beside code compiled for one."""

import functools

from benchmarks.case import Work, case
from benchmarks.cases.dense import normalize

OTHER_BATCHES = 200

FUNCTIONS = {
    "elementwise": lambda xp, x, w: xp.tanh(x) * w[0] + x,
    "layer_norm": lambda xp, x, w: normalize(xp, x, w[0], w[1]),
    "column_means": lambda xp, x, w: (x * x).mean(axis=0),
    "mlp": lambda xp, x, w: xp.maximum(x @ w, 0) @ w.T,
}


def register(name, function):
    sizes = {"small": (300, 64), "large": (16387, 512), "large_on_gpu": (131075, 512)}

    @case(f"dynamic_{name}", libraries=("accy.dynamic", "accy"), **sizes)
    def any_batch(lib, batch, width):
        compiled = lib.jit(functools.partial(function, lib.xp))
        x, w = lib.normal(batch, width), lib.normal(width, width, scale=width**-0.5)
        if lib.family == "accy" and lib.mode == "dynamic":
            for other in [*range(2, 2 + OTHER_BATCHES), batch]:
                compiled(x[:other], w)
            assert compiled.cache_info().misses <= 2, compiled.cache_info()
        return Work(functools.partial(compiled, x, w), x.nbytes)


for name, function in FUNCTIONS.items():
    register(name, function)
