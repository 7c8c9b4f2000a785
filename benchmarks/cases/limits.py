"""The hardware's limits: the best rate that a vendor-tuned copy or product reaches in this run."""

from benchmarks.case import case

VENDORS = ("numpy", "torch")


@case(small=(2**20,), large=(2**25,), large_on_gpu=(2**27,), libraries=VENDORS)
def copy(lib, length):
    source = lib.array(lib.rng.random(length, "float32"))
    target = lib.xp.zeros_like(source)  # Made beforehand, so that no page faults are timed.

    def numpy(x):
        target[...] = x
        return target

    return lib.work(source, numpy=numpy, torch=target.copy_ if lib.family == "torch" else None)


def peak(lib, n):
    return lib.work(lib.normal(n, n), lib.normal(n, n), generic=lib.xp.matmul, flops=2 * n**3)


case("peak_float32", small=(256,), large=(2048,), large_on_gpu=(8192,), libraries=VENDORS)(peak)
case(
    "peak_bfloat16", small=(256,), large=(1024,), large_on_gpu=(8192,), libraries=("torch",), dtype="bfloat16"
)(peak)
