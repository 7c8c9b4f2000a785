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

Cells = dict[tuple[str, str, str], str]
"""The text for each case, device and size."""


def published(tables: str) -> Cells:
    lines = (line.strip("|").split("|") for line in tables.splitlines() if line.startswith("| "))
    return {
        (name.strip(), *column): text.strip()
        for name, *texts in lines
        for column, text in zip(COLUMNS, texts, strict=True)
    }


def measured(path: Path) -> Cells:
    saved = json.loads(path.read_text())
    return {
        (row.case, saved["device"], size): cell(row)
        for row in (Row(**fields) for fields in saved["rows"])
        for size in ("small", "large")
        if report.ratio(row) and CASES[row.case].lengths(size, saved["device"], None) == tuple(row.lengths)
    }


def cell(row: Row) -> str:
    ratio, lacks_a_peer = report.ratio(row), any("error" in entry for entry in row.libraries.values())
    figure = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}"
    figure = f"**{figure}**" if float(figure) < 1 else figure
    return f"{figure} {PEERS[report.fastest_peer(row)]}{'†' * lacks_a_peer}"


def members(group: str) -> list[str]:
    return [name for name, case in CASES.items() if case.group == group]


def speed_ups(cells: Cells, group: str, device: str, size: str) -> list[float]:
    texts = (cells.get((name, device, size)) for name in members(group))
    return [float(text.split()[0].strip("*")) for text in texts if text]


def tables(cells: Cells) -> Iterator[str]:
    for group in USUAL_GROUPS:
        yield f"\n| `{group}` | {' | '.join(f'{DEVICES[device]}, {size}' for device, size in COLUMNS)} |"
        yield "|---" * (1 + len(COLUMNS)) + "|"
        for name in members(group):
            yield f"| {name} | {' | '.join(cells.get((name, *column), '') for column in COLUMNS)} |"


def chart(cells: Cells) -> Figure:
    """A dot for each row, and a bar at each geometric mean."""
    figure = Figure((9, 4.6), layout="constrained")
    for axes, device in zip(figure.subplots(1, 2, sharex=True, sharey=True), DEVICES, strict=True):
        for size, shift, colour in (("small", -0.17, "tab:orange"), ("large", 0.17, "tab:blue")):
            for line, group in enumerate(USUAL_GROUPS):
                if ratios := speed_ups(cells, group, device, size):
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
    """A row that no run has keeps its figure. Where two have it, the later one counts."""
    page = DOCS / "performance.md"
    before, old, after = re.split(r"(?m)^<!-- /?tables -->\n", page.read_text())
    cells = published(old)
    for run in runs:
        cells |= measured(run)
    page.write_text("\n".join([f"{before}<!-- tables -->", *tables(cells), f"\n<!-- /tables -->\n{after}"]))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "accy"}):
        chart(cells).savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
