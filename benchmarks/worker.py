"""A process that holds one library and times its cases.

Between requests the process is stopped, so that its spinning threads take nothing from the one being timed.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.case import Lengths
from benchmarks.cases import CASES
from benchmarks.libraries import LIBRARIES

CACHE_VARIABLES = ("ACCY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR")
CALLS_BEFORE_CHECK = 3  # By then graphs replay, and a training step's loss depends on its updates.
SAMPLES = 2**14
BATCH_SECONDS = 0.01


class WorkerError(Exception):
    """The library raised, crashed or ran out of time."""


@dataclass(frozen=True)
class Prepared:
    first_call: float
    bytes: int
    flops: int
    shapes: list[tuple[int, ...]]
    samples: list[np.ndarray]
    memory: int | None = None


def sample(x: np.ndarray) -> np.ndarray:
    """The elements that are checked: both ends, where tails go wrong, and a fixed draw from between."""
    flat = x.reshape(-1)
    if flat.size <= 3 * SAMPLES:
        return flat.copy()
    between = np.random.default_rng(0).integers(flat.size, size=SAMPLES)
    return np.concatenate([flat[:SAMPLES], flat[between], flat[-SAMPLES:]])


class Bench:
    """The requests that a worker serves, one method each. It holds one case at a time."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.library: Any = None

    def prepare(self, name: str, lengths: Lengths, exact: bool = False) -> Prepared | None:
        self.release()
        case = CASES[name]
        self.library = library = LIBRARIES[self.name](self.device, case.dtype, exact)
        self.work = work = case.make(library, *lengths)
        if work is None:
            return None
        first_call = self._batch(1)
        memory = library.memory(work.call)
        for _ in range(CALLS_BEFORE_CHECK - 2):
            self._batch(1)
        results = work.call()
        arrays = [library.download(x) for x in (results if isinstance(results, tuple | list) else [results])]
        moved = work.reads + sum(x.nbytes for x in arrays)
        return Prepared(
            first_call,
            moved,
            work.flops,
            [x.shape for x in arrays],
            [sample(case.checked(x)) for x in arrays],
            memory,
        )

    def release(self) -> None:
        """A card is shared with the other workers."""
        self.work = None
        gc.collect()
        if self.library:
            self.library.release()

    def measure(self, seconds: float) -> float:
        """The time of a call in the fastest of the batches that fit in about `seconds`."""
        deadline, calls = time.perf_counter() + seconds, 1
        while (best := self._batch(calls)) < BATCH_SECONDS:
            calls *= 2
        while time.perf_counter() < deadline:
            best = min(best, self._batch(calls))
        return best / calls

    def _batch(self, calls: int) -> float:
        """A GPU is waited for once a batch. Calls on a CPU are not allowed to overlap."""
        call, wait, each = self.work.call, self.library.wait, self.device == "cpu"
        start = time.perf_counter()
        for _ in range(calls - 1):
            wait(call()) if each else call()
        wait(call())
        return time.perf_counter() - start


def serve(pipe: Connection, library: str, device: str, caches: str | None) -> None:
    os.setpgid(0, 0)  # The compilers that a library starts are stopped and ended along with it.
    multiprocessing.set_start_method("fork", force=True)  # Its locks leave nothing behind when killed.
    if caches:
        os.environ.update({name: os.path.join(caches, str(os.getpid()), name) for name in CACHE_VARIABLES})
    bench = Bench(library, device)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                reply = getattr(bench, method)(*arguments)
            except Exception as error:
                missing = isinstance(error, ModuleNotFoundError)
                reply = WorkerError(str(error) if missing else traceback.format_exc())
            pipe.send(reply)


class Floor:
    """The workers that are at work. Whoever is timed has the floor, and they are all stopped meanwhile."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.busy: set[Worker] = set()
        self.is_open = True

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self.lock:
            others = list(self.busy)
            for worker in others:
                worker.signal(signal.SIGSTOP)
            try:
                yield
            finally:
                for worker in others:
                    worker.signal(signal.SIGCONT)


class Worker:
    """The parent's end. The process starts with the first request, and again after a crash."""

    def __init__(self, library: str, device: str, caches: str | None, timeout: float, floor: Floor) -> None:
        self.arguments = library, device, caches
        self.timeout, self.floor = timeout, floor
        self.process: Any = None

    def ask(self, method: str, *arguments: Any) -> Any:
        with self.floor.lock:
            if not self.floor.is_open:  # A process that started now would never be ended.
                raise WorkerError("the run has ended")
            if self.process is None:
                context = multiprocessing.get_context("spawn")
                self.pipe, theirs = context.Pipe()
                self.process = context.Process(target=serve, args=(theirs, *self.arguments))
                self.process.start()
                theirs.close()
            self.floor.busy.add(self)
            self.signal(signal.SIGCONT)
        try:
            self.pipe.send((method, arguments))
            if not self.pipe.poll(self.timeout):
                self.close()
                raise WorkerError(f"no answer in {self.timeout:g} s")
            reply = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"crashed with exit code {self.close()}") from None
        finally:
            with self.floor.lock:
                self.floor.busy.remove(self)
                self.signal(signal.SIGSTOP)
        if isinstance(reply, WorkerError):
            raise reply
        return reply

    def close(self) -> int | None:
        """Ends the process and gives its exit code."""
        self.signal(signal.SIGKILL)
        process, self.process = self.process, None
        if process:
            process.join()
        return process and process.exitcode

    def signal(self, number: int) -> None:
        """A process that has only just started has no group of its own yet."""
        for send in (os.kill, os.killpg) if (process := self.process) else ():
            with contextlib.suppress(ProcessLookupError):
                send(process.pid, number)
