"""Runs cases: sets every library up, checks its results, then times the libraries in turn."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.case import Lengths
from benchmarks.cases import CASES
from benchmarks.worker import Prepared, Worker, WorkerError

# Relative to an element's size plus the result's typical size. The float32 figure fails a TF32 product.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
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


@dataclass
class Team:
    """One worker for each library. A team holds one row at a time."""

    settings: Settings
    caches: str | None
    workers: dict[str, Worker] = field(default_factory=dict)

    def worker(self, library: str) -> Worker:
        return self.workers.setdefault(
            library, Worker(library, self.settings.device, self.caches, self.settings.timeout)
        )

    def prepare(self, row: Row) -> None:
        """Leaves in `row` the libraries that have this case, with an error for each that fails it."""
        case, answer = CASES[row.case], []

        def prepare_one(library: str) -> Prepared | WorkerError | None:
            try:
                if library == case.answer:
                    answer.append(self.worker(library).ask("prepare", row.case, row.lengths, True))
                wanted = library in row.libraries
                return self.worker(library).ask("prepare", row.case, row.lengths) if wanted else None
            except WorkerError as error:
                return error

        names = list(dict.fromkeys([*row.libraries, case.answer]))
        with _threads(len(names) if self.settings.together else 1) as threads:
            prepared = dict(zip(names, threads.map(prepare_one, names), strict=True))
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

    def measure(self, row: Row) -> None:
        for library in list(row.libraries) * ROUNDS:
            if "seconds" in (entry := row.libraries[library]):
                try:
                    seconds = self.worker(library).ask("measure", self.settings.seconds / ROUNDS)
                    entry["seconds"] = min(entry["seconds"], seconds)
                except WorkerError as error:
                    row.libraries[library] = {"error": str(error)}

    def close(self) -> None:
        for worker in self.workers.values():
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
    """Fills in each row and yields it. Nothing is being set up while anything is being timed."""
    with contextlib.ExitStack() as stack:
        caches = None if settings.keep_caches else stack.enter_context(tempfile.TemporaryDirectory())
        teams = [
            stack.enter_context(contextlib.closing(Team(settings, caches)))
            for _ in range(settings.together or 1)
        ]
        threads = stack.enter_context(_threads(len(teams)))
        for start in range(0, len(rows), len(teams)):
            batch = rows[start : start + len(teams)]
            list(threads.map(Team.prepare, teams, batch))
            for team, row in zip(teams, batch, strict=False):
                team.measure(row)
                yield row
