"""The tuning table: the schedules that beat their defaults, by device, kernel and class of size.

Each winner is a small file of its own, put in place by a rename, so processes that tune at the same time lose
nothing. A winner only names one of the kernel's own candidates: no table can make a result wrong.
"""

import dataclasses
import functools
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accy.backends import cache
from accy.base import extents
from accy.base.extents import Expr, Extent
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Descriptor, Query

FORMAT = 1


@dataclass(frozen=True)
class Winner:
    device: str
    kernel: str
    query: str
    """All but its lengths."""
    sizes: list[int]
    """For each length, the power of two that it rounds up to."""
    version: int
    schedule: str
    format: int = FORMAT


def folder() -> Path:
    return cache.folder().with_name("tuning")


def find(descriptor: Descriptor, query: Query, target: Target) -> str | None:
    """The `repr` of the best schedule known. Code for a range of lengths takes the nearest within it."""
    table = _read(folder())
    if not table.winners:
        return None
    wanted, ranges = _winner(descriptor, query, target, ""), [extents.bounds(n) for n in _lengths(query)]
    found = [
        winner
        for winner in table.winners.get((wanted.device, wanted.kernel, wanted.query), ())
        if len(winner.sizes) == len(ranges)
        and all(low <= n <= power_of_two(high) for n, (low, high) in zip(winner.sizes, ranges, strict=True))
    ]
    if any(winner.version != descriptor.version for winner in found):
        table.complain(f"they were measured with another version of {descriptor.target}")

    def distance(winner: Winner) -> float:
        return sum(max(a, b) / min(a, b) for a, b in zip(winner.sizes, wanted.sizes, strict=True))

    current = [winner for winner in found if winner.version == descriptor.version]
    return min(current, key=distance).schedule if current else None


def path_for(descriptor: Descriptor, query: Query, target: Target) -> Path:
    winner = _winner(descriptor, query, target, "")
    key = repr((winner.device, winner.kernel, winner.query, winner.sizes))
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def keep(descriptor: Descriptor, query: Query, target: Target, schedule: Any) -> None:
    """Records a winner, or with None forgets it. Entries that cannot be read are cleared out too."""
    winner = _winner(descriptor, query, target, repr(schedule))
    path = path_for(descriptor, query, target)
    for damaged in _read(folder()).damaged:
        damaged.unlink(missing_ok=True)
    if schedule is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(dataclasses.asdict(winner), file, indent=2)
        os.replace(file.name, path)
    _read.cache_clear()


def every() -> list[Winner]:
    return [winner for group in _read(folder()).winners.values() for winner in group]


@dataclass
class _Table:
    winners: dict[tuple[str, str, str], list[Winner]]
    damaged: list[Path]
    warned: bool = False

    def complain(self, reason: str) -> None:
        if not self.warned:
            self.warned = True
            message = f"accy ignores tuning results in {folder()}: {reason}. Tune again, or delete them."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _read(directory: Path) -> _Table:
    table = _Table({}, [])
    for path in sorted(directory.glob("*.json")):
        try:
            winner = _checked(Winner(**json.loads(path.read_bytes())))
        except FileNotFoundError:  # Another process has just withdrawn it.
            continue
        except (OSError, ValueError, TypeError, RecursionError):
            table.damaged.append(path)
        else:
            table.winners.setdefault((winner.device, winner.kernel, winner.query), []).append(winner)
    if table.damaged:
        table.complain(f"{table.damaged[0].name} is damaged, or from another version of accy")
    return table


def _checked(winner: Winner) -> Winner:
    texts = winner.device, winner.kernel, winner.query, winner.schedule
    counts = winner.version + 1, *winner.sizes
    if (
        winner.format != FORMAT
        or {*map(type, texts)} != {str}
        or any(type(n) is not int or n < 1 for n in counts)
    ):
        raise ValueError(winner)
    return winner


def _winner(descriptor: Descriptor, query: Query, target: Target, schedule: str) -> Winner:
    rest = ", ".join(f"{name}={value}" for name, value, is_length in _fields(query) if not is_length)
    return Winner(
        f"{target.processor} with {target.cores} cores",
        descriptor.target,
        f"{type(query).__name__}({rest})",
        [power_of_two(extents.estimate(n)) for n in _lengths(query)],
        descriptor.version,
        schedule,
    )


def _fields(query: Query) -> Iterator[tuple[str, Any, bool]]:
    for name, value in query.fields.items():
        items = value if isinstance(value, tuple) else (value,)
        yield name, value, name != "axes" and all(type(n) in (int, Expr) for n in items)


def _lengths(query: Query) -> list[Extent]:
    values = (value for _, value, is_length in _fields(query) if is_length)
    return [n for value in values for n in (value if isinstance(value, tuple) else (value,))]
