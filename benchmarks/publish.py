"""Writes saved runs into the performance page: `python -m benchmarks.publish cpu.json gpu.json`."""

import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import typer
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.cases import CASES, USUAL_GROUPS
from benchmarks.run import Row

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = [(device, size) for device in ("cpu", "cuda") for size in ("small", "large")]
DEVICES = {"cpu": "CPU", "cuda": "H100"}
PEERS = {
    "numpy": "np",
    "numba": "nb",
    "opencv": "cv",
    "torch": "pt",
    "torch.compile": "ptc",
    "torch.graphs": "ptg",
    "jax": "jax",
}

Results = dict[tuple[str, str, str], Row]
"""The rows that have a speed-up, by their case, device and size."""


def read(paths: list[Path]) -> Results:
    found = {}
    for saved in (json.loads(path.read_text()) for path in paths):
        for row in (Row(**fields) for fields in saved["rows"]):
            for size in ("small", "large"):
                if report.ratio(row) and CASES[row.case].lengths(size, saved["device"], None) == tuple(
                    row.lengths
                ):
                    found[row.case, saved["device"], size] = row
    return found


def speed_ups(results: Results, group: str, device: str, size: str) -> list[float]:
    keys = ((name, device, size) for name, case in CASES.items() if case.group == group)
    return [report.ratio(results[key]) for key in keys if key in results]


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    ratio, lacks_a_peer = report.ratio(row), any("error" in entry for entry in row.libraries.values())
    figure = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}"
    figure = f"**{figure}**" if float(figure) < 1 else figure
    return f"{figure} {PEERS[report.fastest_peer(row)]}{'†' * lacks_a_peer}"


def tables(results: Results) -> Iterator[str]:
    for group in USUAL_GROUPS:
        yield f"\n| `{group}` | {' | '.join(f'{DEVICES[device]}, {size}' for device, size in COLUMNS)} |"
        yield "|---" * (1 + len(COLUMNS)) + "|"
        for name in (name for name, case in CASES.items() if case.group == group):
            yield f"| {name} | {' | '.join(cell(results.get((name, *column))) for column in COLUMNS)} |"


def chart(results: Results) -> Figure:
    """A dot for each row, and a bar at each geometric mean."""
    figure = Figure((9, 4.6), layout="constrained")
    for axes, device in zip(figure.subplots(1, 2, sharex=True, sharey=True), DEVICES, strict=True):
        for size, shift, colour in (("small", -0.17, "tab:orange"), ("large", 0.17, "tab:blue")):
            for line, group in enumerate(USUAL_GROUPS):
                if ratios := speed_ups(results, group, device, size):
                    label = None if line else size
                    axes.plot(ratios, [line + shift] * len(ratios), ".", c=colour, alpha=0.6, label=label)
                    axes.plot(statistics.geometric_mean(ratios), line + shift, "k|")
        axes.axvline(1, c="grey", linewidth=1)
        axes.set(title=DEVICES[device], xscale="log", xlabel="the fastest peer's time over accy's")
        axes.set_xticks([0.5, 1, 2, 4, 10, 30, 100], ["0.5", "1", "2", "4", "10", "30", "100"])
    axes.set_yticks(range(len(USUAL_GROUPS)), USUAL_GROUPS)
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    return figure


def main(runs: list[Path]) -> None:
    """Where two runs have the same row, the later one counts."""
    results, page = read(runs), DOCS / "performance.md"
    before, _, after = re.split(r"(?m)^<!-- /?tables -->\n", page.read_text())
    page.write_text("\n".join([f"{before}<!-- tables -->", *tables(results), f"\n<!-- /tables -->\n{after}"]))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "accy"}):
        chart(results).savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
