"""The command line of the benchmarks."""

import dataclasses
import fnmatch
import json
import os
import random
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from benchmarks import report
from benchmarks.cases import CASES, USUAL_GROUPS
from benchmarks.libraries import LIBRARIES, usual_libraries
from benchmarks.run import Row, Settings, run

CORES_PER_TEAM = 4  # About as many of a case's libraries are busy compiling at once.
# Threads that have just woken may share a core for a tenth of a second, which a turn on a CPU must outlast.
CPU_SECONDS, GPU_SECONDS = 0.6, 0.15


def select(patterns: list[str]) -> list[str]:
    chosen: list[str] = []
    for pattern in patterns:
        found = [name for name, case in CASES.items() if fnmatch.filter([name, case.group], pattern)]
        if not found:
            raise typer.BadParameter(f"no case or group matches {pattern!r}; see --list")
        chosen += found
    return list(dict.fromkeys(chosen))


def plan(names: list[str], sizes: list[str], libraries: list[str], device: str, seed: int) -> list[Row]:
    rows = []
    for name in names:
        case, draws = CASES[name], random.Random(f"{seed} {name}")
        own = case.libraries if device == "cpu" else case.libraries_on_gpu or case.libraries
        wanted = [n for n in own or usual_libraries(device) if n in libraries or not libraries]
        for size in sizes:
            if not re.fullmatch(r"small|large|random|\d+(x\d+)*", size):
                raise typer.BadParameter(f"a size is small, large, random or like 100x300, not {size!r}")
            if len(lengths := case.lengths(size, device, draws)) != len(case.small):
                raise typer.BadParameter(f"{name} takes {len(case.small)} lengths, not {size}")
            rows.append(Row(name, lengths, {library: {} for library in wanted}))
    return rows


def keep_fastest_peers(rows: list[Row], earlier: list[Row]) -> None:
    """A row that the earlier run lacks takes the peers that won at any size of its case."""
    winners = [(row, peer) for row in earlier if (peer := report.fastest_peer(row))]
    for row in rows:
        same_case = [(other.lengths, peer) for other, peer in winners if other.case == row.case]
        peers = [peer for lengths, peer in same_case if tuple(lengths) == row.lengths] or [
            x for _, x in same_case
        ]
        if peers:
            row.libraries = {name: {} for name in (CASES[row.case].subject, *peers)}


def main(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Names, groups or patterns like 'product*'.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    library: Annotated[list[str] | None, typer.Option("--library", "-l", help=", ".join(LIBRARIES))] = None,
    size: Annotated[
        list[str] | None, typer.Option("--size", "-s", help="small, large, random, or lengths like 100x300.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats the random sizes of an earlier run.")] = None,
    save: Annotated[Path | None, typer.Option("--json", help="Write the results here as they come.")] = None,
    against: Annotated[
        Path | None, typer.Option(exists=True, help="Time accy alone, beside the peers in this saved run.")
    ] = None,
    rivals: Annotated[
        Path | None,
        typer.Option(exists=True, help="Time only the peer that was fastest on each row of this saved run."),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="How long to time each library on each row.")] = None,
    together: Annotated[
        int,
        typer.Option(
            min=0, help="Rows set up at once, all libraries side by side. 0 gives clean first calls."
        ),
    ] = (os.cpu_count() or 1) // CORES_PER_TEAM,
    timeout: Annotated[float, typer.Option(help="Seconds after which a library's set-up fails.")] = 300,
    keep_caches: Annotated[
        bool, typer.Option(help="Use the libraries' disk caches, not empty ones.")
    ] = False,
    show: Annotated[bool, typer.Option("--list", help="List the cases.")] = False,
) -> None:
    """Times accy beside its peers, each in its own process, after checking every result."""
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 220
    if show:
        for name, case in CASES.items():
            console.print(f"{case.group:15}{name:36}{case.small}  {case.large}  {case.large_on_gpu or ''}")
        return
    if unknown := set(library or ()) - set(LIBRARIES):
        raise typer.BadParameter(f"there is no library {unknown.pop()!r}; choose from {', '.join(LIBRARIES)}")

    names = select(cases or USUAL_GROUPS)
    saved = json.loads(against.read_text()) if against else {"device": device, "seed": None, "rows": []}
    if saved["device"] != device:
        raise typer.BadParameter(f"{against} was measured on {saved['device']}, not on {device}")
    seed = next(s for s in (seed, saved["seed"], random.randrange(10**6)) if s is not None)
    earlier = {report.title(row): row for row in (Row(**fields) for fields in saved["rows"])}
    libraries = library or (list(filter(report.ours, LIBRARIES)) if against else [])
    rows = plan(names, size or ["small", "large"], libraries, device, seed)
    if rivals:
        keep_fastest_peers(rows, [Row(**fields) for fields in json.loads(rivals.read_text())["rows"]])
    done = [row for row in earlier.values() if CASES[row.case].group == "limits"]
    if not done:
        dtypes = {f"peak_{CASES[name].dtype}" for name in names}
        rows += plan(
            [name for name in ("copy", *sorted(dtypes)) if name in CASES], ["large"], [], device, seed
        )

    if seconds is None:
        seconds = CPU_SECONDS if device == "cpu" else GPU_SECONDS
    failed = False
    for row in run(rows, Settings(device, seconds, together, timeout, keep_caches)):
        for name, entry in row.libraries.items():
            if "error" in entry:
                console.print(f"{report.title(row)}: {name}: {entry['error']}", style="red", markup=False)
                failed |= report.ours(name)
        if before := earlier.get(report.title(row)):
            row.libraries = {n: e for n, e in before.libraries.items() if not report.ours(n)} | row.libraries
        timed = ", ".join(f"{name} {report.duration(t)}" for name, t in report.times(row).items())
        console.print(f"{report.title(row)}: {timed}", style="dim")
        done.append(row)
        if save:
            results = {"device": device, "seed": seed, "rows": [dataclasses.asdict(row) for row in done]}
            save.write_text(json.dumps(results, indent=1))
    order = {report.title(row): at for at, row in enumerate(rows)}
    console.print(report.table(sorted(done, key=lambda row: order.get(report.title(row), -1))))
    if "random" in (size or ()):
        console.print(f"The same sizes again: --seed {seed}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
