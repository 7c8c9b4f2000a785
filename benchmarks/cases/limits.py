"""The hardware's limits: the best rate that any peer's copy or product reaches in this run."""

from benchmarks.case import case

PRODUCT = {"small": (256,), "large": (2048,), "large_on_gpu": (8192,)}


@case(small=(2**20,), large=(2**25,), large_on_gpu=(2**27,), libraries=("numpy", "torch"))
def copy(lib, length):
    source = lib.array(lib.rng.random(length, "float32"))
    target = lib.xp.zeros_like(source)  # Made beforehand, so that no page faults are timed.

    def numpy(x):
        target[...] = x
        return target

    return lib.work(source, numpy=numpy, torch=target.copy_ if lib.family == "torch" else None)


@case("peak_float32", libraries=("numpy", "torch", "jax"), **PRODUCT)
@case("peak_bfloat16", libraries=("torch", "jax"), dtype="bfloat16", **PRODUCT | {"large": (1024,)})
def peak(lib, n):
    return lib.work(lib.normal(n, n), lib.normal(n, n), generic=lib.xp.matmul, flops=2 * n**3)
