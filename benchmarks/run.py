"""Runs cases: sets every library up, checks its results, then times the libraries in turn."""

import collections
import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.case import Lengths
from benchmarks.cases import CASES
from benchmarks.worker import Floor, Prepared, Worker, WorkerError

# Relative to an element's size plus the result's typical size. The float32 figure fails a TF32 product.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
# These never give a card's memory back, so their processes end after a large row.
HOARDERS, _LARGE_BYTES = ("jax", "torch.graphs"), 2**29
ROUNDS = 3  # Libraries take turns, so that a slow spell of the machine falls on them all.


@dataclass
class Row:
    """One case at one size. Each library has `seconds`, `first_call` and `memory`, or else an `error`."""

    case: str
    lengths: Lengths
    libraries: dict[str, dict[str, Any]]
    bytes: int = 0
    flops: int = 0


@dataclass(frozen=True)
class Settings:
    device: str
    seconds: float
    together: int
    timeout: float
    keep_caches: bool


class Crew:
    """The workers. A row borrows one for each of its libraries, and a new one starts if none is idle."""

    def __init__(self, settings: Settings, caches: str | None) -> None:
        self.settings, self.caches, self.floor = settings, caches, Floor()
        self.workers: list[Worker] = []
        self.idle: dict[str, list[Worker]] = collections.defaultdict(list)

    def borrow(self, library: str) -> Worker:
        with self.floor.lock:
            if not self.idle[library]:
                self.workers.append(
                    Worker(library, self.settings.device, self.caches, self.settings.timeout, self.floor)
                )
                return self.workers[-1]
            return self.idle[library].pop()

    def fill(self, row: Row) -> Row:
        team = {
            library: self.borrow(library)
            for library in dict.fromkeys([*row.libraries, CASES[row.case].answer])
        }
        self.prepare(row, team)
        with self.floor.taken():
            self.measure(row, team)
        for library, worker in team.items():
            with contextlib.suppress(WorkerError):
                worker.ask("release")
            if self.settings.device != "cpu" and library in HOARDERS and row.bytes > _LARGE_BYTES:
                worker.close()
            self.idle[library].append(worker)
        return row

    def prepare(self, row: Row, team: dict[str, Worker]) -> None:
        """Leaves in `row` the libraries that have this case, with an error for each that fails it."""
        case, answer = CASES[row.case], []

        def prepare_one(library: str) -> Prepared | WorkerError | None:
            try:
                if library == case.answer:
                    answer.append(team[library].ask("prepare", row.case, row.lengths, True))
                wanted = library in row.libraries
                return team[library].ask("prepare", row.case, row.lengths) if wanted else None
            except WorkerError as error:
                return error

        with _threads(len(team) if self.settings.together else 1) as threads:
            prepared = dict(zip(team, threads.map(prepare_one, team), strict=True))
        for library in list(row.libraries):
            match prepared[library]:
                case None:
                    del row.libraries[library]
                case WorkerError() as error:
                    row.libraries[library]["error"] = str(error)
                case _ if not answer:
                    row.libraries[library]["error"] = f"no answer to check against: {prepared[case.answer]}"
                case result if fault := mismatch(result, answer[0], case.tolerance or TOLERANCES[case.dtype]):
                    row.libraries[library]["error"] = fault
                case result:
                    row.libraries[library].update(
                        seconds=math.inf, first_call=result.first_call, memory=result.memory
                    )
                    row.bytes, row.flops = min(row.bytes or result.bytes, result.bytes), result.flops

    def measure(self, row: Row, team: dict[str, Worker]) -> None:
        for library in list(row.libraries) * ROUNDS:
            if "seconds" in (entry := row.libraries[library]):
                try:
                    seconds = team[library].ask("measure", self.settings.seconds / ROUNDS)
                    entry["seconds"] = min(entry["seconds"], seconds)
                except WorkerError as error:
                    row.libraries[library] = {"error": str(error)}

    def close(self) -> None:
        self.floor.is_open = False
        for worker in self.workers:
            worker.close()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that Ctrl-C leaves at once, rather than after its work."""
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def mismatch(result: Prepared, answer: Prepared, tolerance: float) -> str | None:
    """What is wrong with `result`, if anything is."""
    if result.shapes != answer.shapes:
        return f"wrong: gave shapes {result.shapes}, not {answer.shapes}"
    for got, wanted in zip(result.samples, answer.samples, strict=True):
        if wanted.dtype.kind == "f":
            finite = wanted[np.isfinite(wanted)]
            typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
            right = np.isclose(got.astype(np.float64), wanted, tolerance, tolerance * typical, equal_nan=True)
        else:
            right = got == wanted
        if not right.all():
            return f"wrong in {np.mean(~right):.2%} of elements: {got[~right][0]}, not {wanted[~right][0]}"
    return None


def run(rows: Sequence[Row], settings: Settings) -> Iterator[Row]:
    """Fills in each row, and yields it as soon as it is done."""
    with contextlib.ExitStack() as stack:
        caches = None if settings.keep_caches else stack.enter_context(tempfile.TemporaryDirectory())
        crew = stack.enter_context(contextlib.closing(Crew(settings, caches)))
        threads = stack.enter_context(_threads(settings.together or 1))
        for filled in as_completed([threads.submit(crew.fill, row) for row in rows]):
            yield filled.result()
