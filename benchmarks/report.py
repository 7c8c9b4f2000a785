"""Turns measured rows into ratios, shares of the hardware limit, and a table."""

import statistics
from collections.abc import Sequence

from rich import box, filesize
from rich.table import Table

from benchmarks.cases import CASES
from benchmarks.libraries import LIBRARIES
from benchmarks.run import Row


def times(row: Row) -> dict[str, float]:
    return {library: entry["seconds"] for library, entry in row.libraries.items() if "seconds" in entry}


def ours(library: str) -> bool:
    return library.startswith("accy")


def fastest_peer(row: Row) -> str | None:
    peers = {
        library: seconds for library, seconds in times(row).items() if library != CASES[row.case].subject
    }
    return min(peers, key=peers.__getitem__, default=None)


def ratio(row: Row) -> float | None:
    """How many times faster accy is than the fastest peer."""
    own, peer = times(row).get(CASES[row.case].subject), fastest_peer(row)
    return times(row)[peer] / own if own and peer else None


def limits(rows: Sequence[Row]) -> dict[str, float]:
    """The best rates that any peer reached: bytes a second for "copy", and FLOP/s for each dtype."""
    rates: dict[str, float] = {}
    for row in rows:
        name, amount = ("copy", row.bytes) if row.case == "copy" else (CASES[row.case].dtype, row.flops)
        for library, seconds in times(row).items():
            if amount and not ours(library):
                rates[name] = max(rates.get(name, 0), amount / seconds)
    return rates


def share(row: Row, rates: dict[str, float]) -> float | None:
    """The least time that the copy rate and the FLOP peak allow, over accy's time."""
    own = times(row).get(CASES[row.case].subject)
    needs = [(row.bytes, rates.get("copy")), (row.flops, rates.get(CASES[row.case].dtype))]
    floors = [amount / rate for amount, rate in needs if rate]
    return max(floors) / own if own and floors else None


def memory(row: Row) -> str:
    """accy's peak, and how many times JAX's that is."""
    own, theirs = (row.libraries.get(library, {}).get("memory") for library in ("accy", "jax"))
    return f"{filesize.decimal(own)} ({own / theirs:.2f}×)" if own and theirs else ""


def duration(seconds: float) -> str:
    unit, scale = next(pair for pair in (("µs", 1e-6), ("ms", 1e-3), ("s", 1)) if seconds < 999.5 * pair[1])
    return f"{seconds / scale:.3g} {unit}"


def title(row: Row) -> str:
    return f"{row.case} {'x'.join(map(str, row.lengths))}"


def table(rows: Sequence[Row]) -> Table:
    rates = limits(rows)
    rows = [row for row in rows if CASES[row.case].group != "limits"]
    libraries = [library for library in LIBRARIES if any(library in row.libraries for row in rows)]
    notes = [
        f"copy {rate / 1e9:.3g} GB/s" if name == "copy" else f"{name} {rate / 1e12:.3g} TFLOP/s"
        for name, rate in rates.items()
    ]
    if ratios := [r for row in rows if (r := ratio(row))]:
        notes.append(f"geometric mean {statistics.geometric_mean(ratios):.2f}×")
    result = Table(
        title="Time of a call (and of the first call)", caption=" · ".join(notes), box=box.SIMPLE_HEAD
    )
    result.add_column("case", no_wrap=True)
    for heading in ("vs fastest peer", "of limit", "memory (vs JAX)", *libraries):
        result.add_column(heading, justify="right")
    for row in rows:
        speed, used = ratio(row), share(row, rates)
        cells = [_cell(row, library) for library in libraries]
        ratios_shown = f"{speed:.2f}×" if speed else "", f"{used:.0%}" if used else ""
        result.add_row(title(row), *ratios_shown, memory(row), *cells)
    return result


def _cell(row: Row, library: str) -> str:
    match row.libraries.get(library):
        case {"seconds": seconds, "first_call": first_call}:
            style = "bold green" if seconds == min(times(row).values()) else "none"
            return f"[{style}]{duration(seconds)}[/] [dim]({duration(first_call)})[/]"
        case {"error": error}:
            return f"[red]{'wrong' if error.startswith('wrong') else 'failed'}[/]"
    return ""
