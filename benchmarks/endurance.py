"""Long runs: `python -m benchmarks.endurance calls compiles length` shows memory and time as they go on."""

import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import accy

STAGES = 5


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def repeated(name: str, count: int, once) -> None:
    sizes = []
    for number in range(1, count + 1):
        once(number)
        if number % (count // STAGES) == 0:
            sizes.append(f"{megabytes():.1f}")
    print(f"{count:,} {name}: {', '.join(sizes)} MB resident")


def calls() -> None:
    """Jitted and eager, with trees, scalars and NumPy arguments."""
    step, x, ones = accy.jit(lambda tree, rate: {"x": tree["x"] * rate}), accy.ones(8), np.ones(8, np.float32)
    repeated("calls", 10**6, lambda n: accy.add(step({"x": x}, 1 / n)["x"], ones)[n % 8].item())


def compiles() -> None:
    """Each has a shape and constants of its own."""
    warnings.simplefilter("ignore")
    repeated(
        "compiles", 5000, lambda n: accy.jit(lambda x: (x * n + 0.5).sum(0))(np.ones((3, n), np.float32))
    )


def length() -> None:
    """An unrolled loop of products, norms and updates."""

    def program(x, steps):
        for step in range(steps):
            y = accy.tanh(x @ x) * 0.5 + x
            y = (y - y.mean(axis=1, keepdims=True)) / accy.sqrt((y * y).sum() + 1)
            x = y.at[step % 8].add(accy.maximum(y[0], 0))
        return x

    x = accy.eye(16)
    each = len(str(accy.trace(lambda x: program(x, 100), x)).splitlines()) / 100
    for ops in (100, 1000, 10_000, 100_000):
        start = time.perf_counter()
        accy.jit(program, static_argnums=1)(x, round(ops / each)).block_until_ready()
        print(f"{ops:,} ops: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"calls": calls, "compiles": compiles, "length": length}[name]()
