"""Threads, processes, exhausted memory and long programs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import accy


def finished(script, tmp_path):
    (path := tmp_path / "script.py").write_text(script)
    run = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.split()


def test_eight_threads_call_and_compile_at_once(device):
    shared, together = accy.jit(lambda x: accy.tanh(x @ x.T).sum(0), dynamic=True), threading.Barrier(8)

    def work(number):
        own = accy.jit(accy.grad(lambda x: accy.sum(accy.sort(x) * x * number)))
        together.wait()
        for step in range(12):
            values = (
                np.random.default_rng(number).normal(size=(3 + (number + step) % 4, 5)).astype(np.float32)
            )
            x = accy.asarray(values, device=device)
            assert_allclose(shared(x), np.tanh(values @ values.T).sum(0), atol=1e-4)
            assert_allclose((x + number).max(1), values.max(1) + number, atol=1e-5)
            assert_allclose(own(accy.sort(x[0])), 2 * number * np.sort(values[0]), atol=1e-5)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


MULTIPROCESSING = """
import multiprocessing, warnings, accy
warnings.simplefilter("ignore", DeprecationWarning)  # Python itself warns of fork with threads.

def total(x, n):
    return accy.jit(lambda x: accy.sum(x * n + accy.arange(1_000_000) % 2))(x)

if __name__ == "__main__":
    x = accy.ones(1_000_000, dtype=accy.int64)
    total(x, 0)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(*pool.starmap(total, [(x, 1), (x, 2)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_multiprocessing_after_the_pool_has_started(tmp_path):
    assert finished(MULTIPROCESSING, tmp_path) == ["1500000", "2500000"] * 2


OUT_OF_MEMORY = """
import resource, accy
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

grow = accy.jit(lambda x: accy.sort(accy.tile(x, 2**40)).sum())
for attempt in (lambda: accy.zeros(2**45), lambda: grow(accy.ones(4))):
    try:
        attempt()
    except MemoryError:
        print(accy.ones(3).sum())
accy.ones(2**26)
before = resident()
accy.empty_cache()
print(before - resident() > 2**27)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_on_the_host(tmp_path):
    assert finished(OUT_OF_MEMORY, tmp_path) == ["3.0", "3.0", "True"]


SCATTERED_PAGES = """
import ctypes, mmap, numpy as np, accy
accy.ones(4) + 1
libc = ctypes.CDLL(None)
libc.mmap.restype, libc.mmap.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
libc.munmap.argtypes = [ctypes.c_size_t] * 2

def reserve(size):
    return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

vast = reserve(64 * 3 * 2**30)
for _ in range(2**16):  # Fills the gaps that would be used before those below.
    if reserve(mmap.PAGESIZE) < vast:
        break
for n in range(64):
    libc.munmap(vast + n * 3 * 2**30, mmap.PAGESIZE)
print(all(np.allclose(accy.jit(lambda x: accy.tanh(x * n))(np.ones(64)), np.tanh(n)) for n in range(8)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="maps memory by hand")
def test_code_loads_when_the_free_pages_are_far_apart(tmp_path):
    assert finished(SCATTERED_PAGES, tmp_path) == ["True"]


def test_a_long_program_compiles(thorough):
    steps = 34_000 if thorough else 1000

    def walk(x):
        for step in range(steps):
            x = accy.flip(x) + 1 if step % 2 else x[::-1] * 1 - 0.5
        return x.sum()

    value, gradient = accy.jit(accy.value_and_grad(walk))(np.zeros(4, np.float32))
    assert (value, gradient.tolist()) == (steps, [1] * 4)
