"""What `explain` and `profile` give: rows for programs to read, and tables for terminals and notebooks."""

from __future__ import annotations

import io
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from accy.backends.plan import Launch
from accy.base import extents
from accy.base.errors import IndexingError, TracingError
from accy.base.location import Location
from accy.inspection.build import Build
from accy.inspection.timing import Timing, copy_rate, peak_rate
from accy.inspection.work import Work, work_of

_MOST_ROWS = 60
_MOST_NAMES = 8
_NOTEBOOK_COLUMNS = 130
_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "µ": 1e-6, "n": 1e-9, "p": 1e-12}


def _scaled(number: float, unit: str) -> str:
    """Three digits, with the largest prefix that they reach once rounded."""
    prefix = next((prefix for prefix, scale in _PREFIXES.items() if number >= 0.9995 * scale), "")
    return f"{number / _PREFIXES[prefix]:.3g} {prefix}{unit}".rstrip()


def _some(names: Sequence[str], separator: str, most: int) -> str:
    return separator.join([*names[:most], *[f"+{len(names) - most} more"] * (len(names) > most)])


def _cells(number: int, work: Work) -> list[str]:
    ops = _some([f"{name} ×{n}" if n > 1 else name for name, n in work.ops.items()], ", ", _MOST_NAMES)
    name = f"{number} {work.name}" + f" ×{work.launches}" * (work.launches != 1)
    lines = _some([f"{os.path.basename(file)}:{line}" for file, line in work.lines], ", ", 3)
    return [f"{name}: {ops or 'copy'}\n  {lines}".rstrip(), _scaled(work.bytes, "B"), _scaled(work.flops, "")]


class _Report:
    """`kernels` has a row for each launch, in the order of the program."""

    def __init__(self, build: Build) -> None:
        self._build, self._work = build, work_of(build)

    def floor(self, work: Work) -> tuple[float, str]:
        """The least seconds that the device allows a row, and whether "memory" or "arithmetic" sets them."""
        device = self._build.device
        arithmetic = work.flops / peak_rate(device, work.dtype) if work.dtype else 0
        return max((work.bytes / copy_rate(device), "memory"), (arithmetic, "arithmetic"))

    def _table(self, title: str, extra: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
        table = Table(
            title=Text(f"{self._build.name} on {self._build.device.name}: {title}"),
            box=box.SIMPLE_HEAD,
            title_justify="left",
            caption_justify="left",
            pad_edge=False,
            collapse_padding=True,
        )
        table.add_column("kernel, ops and lines", overflow="fold")
        for heading in ("bytes", "FLOPs", *extra):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in rows[:_MOST_ROWS]:
            table.add_row(*map(Text, row))
        if len(rows) > _MOST_ROWS:
            table.caption = f"and {len(rows) - _MOST_ROWS} more, which `.kernels` has"
        return table

    def __rich__(self) -> Group:
        raise NotImplementedError

    def _console(self, columns: int) -> Console:
        console = Console(file=io.StringIO(), width=columns, record=True, force_jupyter=False)
        console.print(self.__rich__())
        return console

    def __repr__(self) -> str:
        text = self._console(shutil.get_terminal_size((_NOTEBOOK_COLUMNS, 0)).columns).export_text()
        return "\n".join(map(str.rstrip, text.splitlines()))

    def _repr_html_(self) -> str:
        return self._console(_NOTEBOOK_COLUMNS).export_html(
            inline_styles=True, code_format="<pre>{code}</pre>"
        )


class Explanation(_Report):
    @property
    def kernels(self) -> list[Work]:
        return list(self._work.values())

    @cached_property
    def memory(self) -> dict[str, int]:
        """The bytes that a call holds at once, by what they are for."""
        plan, given = self._build.plan, self._build.program.parameter_types
        sizes = {
            "arguments": sum(x.nbytes for x in given),
            "constants": sum(x.nbytes for x in plan.constants)
            + sum(sum(x.plan.output_bytes) for x in plan.preparations),
            "intermediates": plan.arena_bytes,
            "results": sum(plan.output_bytes),
        }
        return {name: extents.estimate(size) for name, size in sizes.items()}

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    def stage(self, name: str, kernel: int | None = None) -> str:
        """The text of a stage: "traced", "simplified", "selected", "kernels", or one of the backend's own.

        Those are "llvm" and "assembly" on a CPU, "llvm" and "ptx" on CUDA, and "wgsl".
        `kernel` picks one row's.
        """
        if name in self._build.stages:
            return str(self._build.stages[name])
        launches = list(self._work)
        if kernel is not None:
            if not -len(launches) <= kernel < len(launches):
                raise IndexingError(f"there is no kernel {kernel} among the {len(launches)} of this function")
            launches = [launches[kernel]]
        texts = []
        for each in dict.fromkeys(launch.kernel for launch in launches):
            listing = {"kernels": str(each)} | ({} if name == "kernels" else self._build.device.listing(each))
            if name not in listing:
                raise TracingError(
                    f"there is no stage {name!r}; choose from {[*self._build.stages, *listing]}"
                )
            texts.append(listing[name])
        return "\n\n".join(texts)

    def __rich__(self) -> Group:
        rows, chosen = [], defaultdict(list)
        for number, work in enumerate(self.kernels):
            seconds, bound = self.floor(work)
            rows.append([*_cells(number, work), _scaled(seconds, "s"), bound])
            chosen[work.choice].append(str(number))
        title = "1 kernel" if len(rows) == 1 else f"{len(rows)} kernels"
        parts = ", ".join(f"{_scaled(size, 'B')} of {name}" for name, size in self.memory.items() if size)
        notes = [
            f"kernel {_some(numbers, ', ', 4)} is {choice}" for choice, numbers in chosen.items() if choice
        ]
        notes.append(f"peak memory {_scaled(self.peak_bytes, 'B')}: {parts}")
        return Group(self._table(title, ("at best", "bound by"), rows), *map(Text, notes))


@dataclass(frozen=True)
class Timed(Work):
    seconds: float


class Profile(_Report):
    def __init__(self, build: Build, timing: Timing) -> None:
        super().__init__(build)
        self.seconds, self._laps = timing
        """Of a whole call. It can be less than its kernels' sum, as they overlap or share a cache."""

    @cached_property
    def kernels(self) -> list[Timed]:
        """A kernel in a while_loop or a branch counts as often as it ran."""
        counts = Counter(launch for launch, _ in self._laps)
        seconds: dict[Launch, float] = defaultdict(float)
        for launch, taken in self._laps:
            seconds[launch] += taken

        def row(work: Work, count: int, taken: float) -> Timed:
            scaled = {name: vars(work)[name] * count // max(1, work.launches) for name in ("bytes", "flops")}
            return Timed(**{**vars(work), **scaled, "launches": count}, seconds=taken)

        return [row(work, counts[launch], seconds[launch]) for launch, work in self._work.items()]

    @property
    def lines(self) -> dict[Location, float]:
        """The seconds of each source line, the slowest first. A kernel counts for the first of its lines."""
        totals: dict[Location, float] = defaultdict(float)
        for row in self.kernels:
            for line in row.lines[:1]:
                totals[line] += row.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes one call's launches, end to end, as a JSON trace that ui.perfetto.dev opens."""
        events, clock = [], 0.0
        for launch, seconds in self._laps:
            work = self._work[launch]
            details = {
                "lines": ", ".join(map(str, work.lines)),
                "ops": ", ".join(work.ops),
                "choice": work.choice,
            }
            events.append(
                {
                    "name": work.name,
                    "ph": "X",
                    "ts": clock,
                    "dur": 1e6 * seconds,
                    "pid": 1,
                    "tid": 1,
                    "args": details,
                }
            )
            clock += 1e6 * seconds
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def __rich__(self) -> Group:
        total, rows = sum(row.seconds for row in self.kernels), []
        for number, row in sorted(enumerate(self.kernels), key=lambda pair: -pair[1].seconds):
            floor, bound = self.floor(row)
            used = (
                [f"{row.seconds / total:.0%}", f"{floor / row.seconds:.0%} of {bound}"] if row.seconds else []
            )
            rows.append([*_cells(number, row), _scaled(row.seconds, "s"), *used])
        title = f"{_scaled(self.seconds, 's')} a call"
        return Group(self._table(title, ("time", "share", "of the limit"), rows))
