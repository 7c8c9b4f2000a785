"""`tune`: races the candidate schedules of the kernels that a function uses, and keeps the clear winners.

Each kernel is raced alone, on the operands that the function really gives it. The reference evaluator
supplies those, and the results that every candidate must match.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from accy.array import context
from accy.array.dispatch import forget_compiled
from accy.backends.device import Device, Executable, Storage
from accy.base import dtypes
from accy.base.errors import AccyError, FileError, TracingError
from accy.compiler import compile_program
from accy.compiler.simplify import simplify
from accy.library import winners
from accy.library.catalog import Choice
from accy.library.claims import Claim, claim
from accy.library.family import Query
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node
from accy.tensor.program import Program, record, subprograms
from accy.tensor.reference import Reference
from accy.transforms.dependence import replay
from accy.transforms.rewrite import substituted

LEAST_GAIN = 1.04
"""A smaller one is not told from the luck of where buffers and code happen to lie."""

_ROUNDS = 9
_SAMPLE_SECONDS = 0.003

Run = Callable[[], object]


@dataclass(frozen=True)
class Trial:
    schedule: Any
    seconds: float | None
    """The median time of a call. None if the schedule was `rejected`."""
    rejected: str = ""


@dataclass(frozen=True)
class Tuned:
    """The outcome for one kernel and one query."""

    target: str
    query: Query
    trials: tuple[Trial, ...]
    """The default comes first."""
    winner: Trial | None
    """None if the default stays."""

    def __str__(self) -> str:
        lines = [f"{self.target} for {self.query}"]
        for trial in self.trials:
            mark = "*" if trial is (self.winner or self.trials[0]) else " "
            took = "rejected" if trial.seconds is None else f"{trial.seconds * 1e6:,.1f} us"
            lines.append(f"  {mark} {took:>14}  {trial.schedule}  {trial.rejected}".rstrip())
        return "\n".join(lines)


class Report(list[Tuned]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No kernel had schedules to choose from."


def tune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `function` once, and tunes every kernel that it runs, whether eagerly or under `jit`.

    A schedule is kept only if it matches the reference and beats the default by more than the noise. From
    then on, every process on this kind of device uses it for that kernel, dtype and class of size.
    """
    if not callable(function):
        raise TracingError(f"tune needs a function and its arguments, but got {function!r}")
    if context.is_tracing():
        raise TracingError("tune runs a function, so it cannot be called under jit, grad or vmap")
    tuner = _Tuner()
    try:
        with context.changed(watch=tuner.watch):
            function(*args, **kwargs)
    finally:
        forget_compiled()
    return tuner.report


class _Tuner:
    def __init__(self) -> None:
        self.report = Report()
        self.seen: set[Any] = set()

    def watch(self, program: Program, device: Device, executable: Executable) -> Executable:
        lengths_seen = set()

        def execute(storages: Sequence[Storage], lengths: Sequence[int]) -> list[Storage]:
            results = executable(storages, lengths)
            if tuple(lengths) not in lengths_seen:
                lengths_seen.add(tuple(lengths))
                fixed = substituted(program, dict(zip(program.symbols, lengths, strict=True)))
                with context.changed(device=device):
                    self.program(fixed, device, storages)
            return results

        return execute

    def program(self, program: Program, device: Device, storages: Sequence[Storage]) -> None:
        simple = simplify(program, device.target)
        claims = self.new_claims(simple, device)
        if not claims:
            return
        before, observer = compile_program(program, device), _Observer(claims)
        with contextlib.suppress(_AllSeen):
            observer.run(simple, _downloaded(storages, program.parameters, device))
        outcomes = [(case[0].choice, _raced(*case, device)) for case in observer.cases]
        for choice, tuned in outcomes:
            _keep(choice, device, tuned.winner)

        # Alone, a kernel has no neighbours to fuse with. What counts is the program.
        if any(tuned.winner for _, tuned in outcomes) and not program.ordered:
            after = compile_program(program, device)
            new, old = measure([functools.partial(run, storages, ()) for run in (after, before)], device)
            if beats(old, new):
                outcomes = [(choice, dataclasses.replace(tuned, winner=None)) for choice, tuned in outcomes]
                for choice, _ in outcomes:
                    _keep(choice, device, None)
        self.report += [tuned for _, tuned in outcomes]

    def new_claims(self, program: Program, device: Device) -> dict[Node, Claim]:
        """A node for each entry of the table that has not been raced yet, and has something to race."""
        claims: dict[Node, Claim] = {}
        for node in program.nodes:
            if (found := claim(node, device.target)) is None:
                for inner in subprograms(node):
                    claims |= self.new_claims(inner, device)
                continue
            key = winners.path_for(found.choice.descriptor, found.choice.query, device.target)
            if key not in self.seen and len(found.choice.candidates(device.target)) > 1:
                self.seen.add(key)
                claims[node] = found
        return claims


class _AllSeen(Exception):
    pass


class _Observer(Reference):
    """Notes the first inputs and results of each claimed node. An input is what an operand is a view of."""

    def __init__(self, claims: dict[Node, Claim]) -> None:
        super().__init__()
        self.pending = dict(claims)
        self.values: dict[Node, np.ndarray] = {}
        self.inputs = {_viewed(x) for node in claims for x in node.operands}
        self.cases: list[tuple[Claim, dict[Node, np.ndarray], list[np.ndarray]]] = []

    def evaluate(self, node: Node, *operands: Any) -> Any:
        self.values |= {
            x: value for x, value in zip(node.operands, operands, strict=True) if x in self.inputs
        }
        value = super().evaluate(node, *operands)
        if found := self.pending.pop(node, None):
            inputs = {x: self.values[x] for x in map(_viewed, node.operands)}
            self.cases.append((found, inputs, list(value) if isinstance(node.types, tuple) else [value]))
            if not self.pending:
                raise _AllSeen
        return value

    def print(self, node: Node, *operands: np.ndarray, text: str) -> list[np.ndarray]:
        return []


def _viewed(x: Node) -> Node:
    return _viewed(x.operands[0]) if x.op in p.VIEWS else x


def _downloaded(storages: Sequence[Storage], nodes: Sequence[Node], device: Device) -> list[np.ndarray]:
    pairs = zip(storages, nodes, strict=True)
    return [device.download(storage, x.dtype, x.shape) for storage, x in pairs]  # type: ignore[arg-type]


def _raced(found: Claim, inputs: dict[Node, np.ndarray], expected: list[np.ndarray], device: Device) -> Tuned:
    name, query = found.choice.descriptor.target, found.choice.query
    storages, candidates = list(map(device.upload, inputs.values())), found.choice.candidates(device.target)
    runs: dict[int, Run] = {}
    faults: dict[int, str] = {}
    for at, choice in enumerate(candidates):
        try:
            program = _alone(dataclasses.replace(found, choice=choice), list(inputs), device)
            run = functools.partial(compile_program(program, device), storages, ())
            results = _downloaded(run(), program.results, device)
        except AccyError as error:
            faults[at] = error.args[0]
            continue
        if all(_agrees(x, y, getattr(query, "tf32", False)) for x, y in zip(results, expected, strict=True)):
            runs[at] = run
        else:
            faults[at] = "its results differ from the reference"
            warnings.warn(f"{name} with {choice.schedule} gives wrong results for {query}", RuntimeWarning, 2)

    samples = dict(zip(runs, measure(list(runs.values()), device), strict=True))
    medians = {at: statistics.median(seconds) for at, seconds in samples.items()}
    trials = tuple(Trial(c.schedule, medians.get(at), faults.get(at, "")) for at, c in enumerate(candidates))
    best = min(medians, key=medians.__getitem__) if 0 in runs else 0
    # The best of many was also the luckiest, so it has to win again, one against one.
    wins = best and beats(samples[best], samples[0]) and beats(*measure([runs[best], runs[0]], device))
    return Tuned(name, query, trials, trials[best] if wins else None)


def _alone(found: Claim, inputs: list[Node], device: Device) -> Program:
    def call(*parameters: Node) -> list[Node]:
        operands = replay(list(found.node.operands), dict(zip(inputs, parameters, strict=True)))
        return inline(found.expansion(device.target), operands)

    return record(call, [x.type for x in inputs])


def _agrees(found: np.ndarray, expected: np.ndarray, tf32: bool) -> bool:
    """Floats may differ by what another order of summation explains."""
    if found.dtype not in dtypes.FLOATS:
        return np.array_equal(found, expected)
    roundings = 4 if found.dtype in dtypes.HALVES or tf32 else 512
    epsilon = float(ml_dtypes.finfo(dtypes.float16 if tf32 else found.dtype).eps)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    scale = np.max(abs(expected), initial=0, where=np.isfinite(expected))
    return np.allclose(found, expected, rtol=0, atol=roundings * epsilon * scale, equal_nan=True)


def measure(runs: Sequence[Run], device: Device) -> list[list[float]]:
    """Samples of the seconds that each run takes. They take turns, so that a disturbance hits them all."""

    def seconds(run: Run, calls: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        device.synchronize()
        return (time.perf_counter() - start) / calls

    counts = [max(1, round(_SAMPLE_SECONDS / seconds(run, 2))) for run in runs]
    rounds = [list(map(seconds, runs, counts)) for _ in range(_ROUNDS)]
    return [list(column) for column in zip(*rounds, strict=True)]


def beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Whether the medians differ by the least gain, and the middle halves of the samples do not overlap."""
    (_, median, slow), (fast, holders_median, _) = map(statistics.quantiles, (challenger, holder))
    return median * LEAST_GAIN < holders_median and slow < fast


def _keep(choice: Choice, device: Device, winner: Trial | None) -> None:
    try:
        winners.keep(choice.descriptor, choice.query, device.target, winner and winner.schedule)
    except OSError as error:
        raise FileError(
            f"cannot keep tuning results ({error}); set ACCY_CACHE_DIR to a writable folder"
        ) from None
