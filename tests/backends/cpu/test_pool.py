import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy

PROGRAM = """
import os, numpy as np, accy
x = np.arange(3_000_000) % 7
total = accy.jit(lambda x: (x * x).sum())
assert all(total(x) == (x * x).sum() for _ in range(20))
if hasattr(os, "fork"):
    if not (child := os.fork()):
        os._exit(0 if total(x) == (x * x).sum() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(threads):
    environment = {**os.environ, "ACCY_NUM_THREADS": threads}
    return subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("threads", ["1", "13"])
def test_any_number_of_threads_and_fork(threads):
    finished = run(threads)
    assert finished.returncode == 0, finished.stderr


def test_a_bad_thread_count_is_named():
    assert "ACCY_NUM_THREADS must be a whole number" in run("many").stderr


def test_python_threads_call_at_once():
    function = accy.jit(lambda a, b: accy.nn.relu(a @ b) @ b)

    def agrees(seed):
        a, b = np.random.default_rng(seed).integers(-3, 4, (2, 200, 200)).astype("f")
        return all(np.array_equal(function(a, b), np.maximum(a @ b, 0) @ b) for _ in range(20))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(agrees, range(12)))
