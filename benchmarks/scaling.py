"""Weak scaling over MPI: `python -m benchmarks.scaling 1 2 4 8` gives every rank the same work."""

import json
import os
import subprocess
import sys
import time
from typing import Annotated

import numpy as np
import typer

import accy
from accy import distributed
from examples import data_parallel, split_wave

ROWS, WIDTHS = 4096, (256, 512, 512, 16)  # Of each rank's batch, and of the layers.
STRIP, STEPS = (512, 1024), 40
CALLS = 12


def seconds(call) -> float:
    """The median of the calls, each as slow as its slowest rank."""
    times = []
    for _ in range(CALLS):
        distributed.all_reduce(0).item()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(distributed.all_reduce(np.array(times), "max")))


def measure() -> None:
    rng, layers = np.random.default_rng(distributed.rank()), data_parallel.initial(WIDTHS)
    state = [layers, data_parallel.OPTIMIZER.init(layers)]
    x, strip = (accy.asarray(rng.standard_normal(shape, np.float32)) for shape in ((ROWS, WIDTHS[0]), STRIP))
    labels = accy.asarray(rng.integers(WIDTHS[-1], size=ROWS))

    def train() -> None:
        *state[:], _ = data_parallel.step(*state, x, labels)

    times = {"training": seconds(train), "wave": seconds(lambda: split_wave.advance(strip, STEPS))}
    if distributed.rank() == 0:
        print(json.dumps(times))


def main(ranks: list[int], threads: Annotated[int, typer.Option(help="For each rank.")] = 1) -> None:
    """Efficiency is the time with the first number of ranks over the time with each."""
    first = None
    for count in ranks:
        command = [
            "mpiexec",
            "-n",
            str(count),
            sys.executable,
            "-c",
            "import benchmarks.scaling as s; s.measure()",
        ]
        output = subprocess.check_output(command, env={**os.environ, "ACCY_NUM_THREADS": str(threads)})
        times = json.loads(output)
        first = first or times
        print(
            f"{count} ranks:",
            *(f"{name} {t * 1e3:.2f} ms ({first[name] / t:.0%})" for name, t in times.items()),
        )


if __name__ == "__main__":
    typer.run(main)
