"""Times each launch where it stands in its Plan, and measures the limits of a device."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import accy
from accy.array import context
from accy.array.core import Array, Form, copied, form_of, from_numpy, moved, to_host
from accy.backends import prepared
from accy.backends.device import Device, Stopwatch
from accy.backends.plan import HostCall, Launch, Step, bodies
from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.errors import TracingError
from accy.inspection.build import Build

_SECONDS = 0.2
_MOST_RUNS = 25
"""Each measurement repeats for about so long, or so often."""
_EMPTY_LAPS = 9


class Lap(NamedTuple):
    launch: Launch
    seconds: float


class Timing(NamedTuple):
    seconds: float
    """Of a whole call, with nothing watching."""
    laps: list[Lap]
    """The launches of one call, in order."""


class _HostStopwatch:
    def __init__(self, device: Device) -> None:
        self._wait = device.synchronize

    def start(self) -> None:
        self._wait()
        self._began = time.perf_counter()

    def stop(self) -> float:
        self._wait()
        return time.perf_counter() - self._began


def timed(build: Build) -> Timing:
    device = build.device
    watch: Stopwatch = getattr(device, "stopwatch", None) or _HostStopwatch(device)
    laps: list[tuple[Launch | None, float]] = []

    def lap(launch: Launch | None) -> list[Step]:
        stop = HostCall(lambda: laps.append((launch, watch.stop())), (), ())
        return [HostCall(watch.start, (), ()), *filter(None, [launch]), stop]

    def watched(steps: Sequence[Step]) -> tuple[Step, ...]:
        def replaced(step: Step) -> list[Step]:
            inner = {name: watched(body) for name, body in bodies(step).items()}
            return lap(step) if isinstance(step, Launch) else [dataclasses.replace(step, **inner)]  # type: ignore[arg-type]

        return tuple(new for step in steps for new in replaced(step))

    arguments = [_concrete(x, device) for x in build.arguments]
    empty_laps = [step for _ in range(_EMPTY_LAPS) for step in lap(None)]
    plain = prepared.load(build.plan, device, build.constants)
    with_laps = dataclasses.replace(build.plan, steps=(*empty_laps, *watched(build.plan.steps)))
    stepped = prepared.load(with_laps, device, build.constants)

    def storages() -> list:
        return [(copied(x) if at in build.donated else x)._data for at, x in enumerate(arguments)]

    def run_stepped() -> list[Lap]:
        laps.clear()
        stepped(storages(), ())
        device.synchronize()
        overhead = min(seconds for _, seconds in laps[:_EMPTY_LAPS])
        return [Lap(launch, max(0, seconds - overhead)) for launch, seconds in laps if launch]

    whole = _best(lambda given: plain(given, ()), device, storages)
    runs = _repeated(run_stepped)
    if len({len(run) for run in runs}) > 1:  # Rounding has changed how long a loop runs.
        return Timing(whole, runs[-1])
    return Timing(
        whole,
        [Lap(same[0].launch, statistics.median(x.seconds for x in same)) for same in zip(*runs, strict=True)],
    )


def _concrete(x: object, device: Device) -> Array:
    if isinstance(x, Form):
        raise TracingError(f"profile runs the function, so it needs arrays, but got the spec {x}")
    return moved(x, device) if isinstance(x, Array) else from_numpy(to_host(x, form_of(x).type.dtype), device)


def _repeated(run: Callable[[], object]) -> list:
    """The results of some runs, after one that warms up."""
    run()
    end, results = time.perf_counter() + _SECONDS, [run()]
    while len(results) < _MOST_RUNS and time.perf_counter() < end:
        results.append(run())
    return results


def _best(call: Callable[[list], object], device: Device, arguments: Callable[[], list]) -> float:
    def seconds() -> float:
        given, watch = arguments(), _HostStopwatch(device)
        watch.start()
        call(given)
        return watch.stop()

    return min(_repeated(seconds))


def _rate(function: Callable[..., Array], shape: tuple[int, ...], dtype: DType, device: Device) -> float:
    """Calls a second, on random data: a GPU is quicker on zeros."""
    with context.changed(device=device, tf32=False, watch=None):
        x, jitted = accy.random.uniform(accy.random.key(0), shape).astype(dtype), accy.jit(function)
        calls = 8 if device.target.gpu else 1  # Enough to hide the wait.

        def run(_: list) -> None:
            for _call in range(calls):
                jitted(x)

        return calls / _best(run, device, list)


@functools.cache
def copy_rate(device: Device) -> float:
    """Bytes read and written in a second, on arrays that no cache holds."""
    length = 2**26 if device.name.startswith("cuda") else 2**25 - 64
    return 8 * length * _rate(accy.negative, (length,), dtypes.float32, device)


@functools.cache
def peak_rate(device: Device, dtype: DType) -> float:
    """Operations a second in a large product."""
    side = 4096 if device.name.startswith("cuda") else 1024 if device.target.cores < 8 else 2048
    return 2 * side**3 * _rate(lambda x: x @ x, (side, side), dtype, device)
