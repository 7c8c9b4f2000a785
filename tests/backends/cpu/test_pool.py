import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy.backends.cpu import pool
from accy.backends.llvm.machine import Machine

PROGRAM = """
import os, time, numpy as np, accy
x = np.arange(3_000_000) % 7
total = accy.jit(lambda x: (x * x).sum())
assert all(total(x) == (x * x).sum() for _ in range(20))
for size in range(2**19 - 1, 2**22, 2**18 + 1):  # The workers have fallen asleep.
    time.sleep(0.002)
    assert np.array_equal(accy.asarray(x.view("u1")[1:size]), x.view("u1")[1:size])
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


def test_arm_s_workers_pause_as_they_spin():
    machine = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", assembly=True)
    assert b"\tisb" in machine.compile(pool.module(machine.triple))


def test_a_bad_thread_count_is_named():
    assert "ACCY_NUM_THREADS must be a whole number" in run("many").stderr


def test_python_threads_call_at_once():
    function = accy.jit(lambda a, b: accy.nn.relu(a @ b) @ b)

    def agrees(seed):
        a, b = np.random.default_rng(seed).integers(-3, 4, (2, 200, 200)).astype("f")
        return all(np.array_equal(function(a, b), np.maximum(a @ b, 0) @ b) for _ in range(20))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(agrees, range(12)))
