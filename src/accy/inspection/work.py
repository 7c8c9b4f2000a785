"""What each launch of a Plan does: its ops, its lines, and how many bytes and operations they come to."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from accy.backends.plan import Launch, Repeat, Step, bodies
from accy.base import extents
from accy.base.dtypes import DType
from accy.base.location import Location
from accy.inspection.build import Build, Origin
from accy.kernel import ir
from accy.kernel.ir import Address, For, Kernel, Memory, Op, While
from accy.tensor import primitives as p
from accy.tensor.program import Program, subprograms

_UNNAMED = p.VIEWS | {"constant", "projection", "extent", "materialize", "after", "iota", "check"}
"""The ops that say little about a kernel."""


@dataclass(frozen=True)
class Work:
    """One launch. Its figures are for all the `launches` in a call; a while_loop's body counts once."""

    name: str
    ops: dict[str, int]
    """How many of each op, or library op, it has a part in."""
    lines: tuple[Location, ...]
    """The line with the most arithmetic comes first."""
    choice: str
    """The catalog's kernel and schedule, unless the fuser made it."""
    launches: int
    bytes: int
    flops: int
    dtype: DType | None
    """That of most of its arithmetic."""


def work_of(build: Build) -> dict[Launch, Work]:
    launches = dict(_launches(build.plan.steps, 1))
    moved = {launch: count * _bytes(launch.kernel) for launch, count in launches.items()}
    choices = dict(_choices(build.stages["selected"]))
    shares: dict[Launch, dict[Origin, float]] = {launch: {} for launch in launches}
    for origin, own in _homes(build.origins, launches, choices).items():
        for launch in own:  # An op in several kernels is shared out by their bytes.
            shares[launch][origin] = origin.flops * (moved[launch] + 1) / sum(moved[x] + 1 for x in own)

    def work(launch: Launch, own: dict[Origin, float]) -> Work:
        named = [x for x in own if x.node.op not in _UNNAMED]
        lines = sorted(named or own, key=lambda origin: -own[origin])
        return Work(
            launch.kernel.name,
            Counter(x.name for x in dict.fromkeys(x.within or x for x in named)),
            tuple(dict.fromkeys(Location(*x) for x in lines)),
            next(filter(None, (choices.get((x, launch.kernel.name)) for x in launch.locations)), ""),
            launches[launch],
            moved[launch],
            round(sum(own.values())),
            lines[0].dtype if lines and own[lines[0]] else None,
        )

    return {launch: work(launch, own) for launch, own in shares.items()}


def _homes(
    origins: Sequence[Origin], launches: Iterable[Launch], chosen: Container[Any]
) -> dict[Origin, list[Launch]]:
    """The launches that do each op. One that no launch names has gone into its heir."""
    found: dict[Location, list[Launch]] = defaultdict(list)
    for launch in launches:
        for line in launch.locations:
            found[line].append(launch)
    for line, own in found.items():  # Others may only read a view of what the catalog's kernel wrote.
        found[line] = [x for x in own if (line, x.kernel.name) in chosen] or own

    def home(origin: Origin | None) -> list[Launch]:
        while origin and not found[origin]:
            origin = origin.heir
        return found[origin] if origin else []

    return {x: home(x) if x.flops else found[x] for x in origins}


def _launches(steps: Sequence[Step], count: int) -> Iterator[tuple[Launch, int]]:
    for step in steps:
        if isinstance(step, Launch):
            yield step, count
        for body in bodies(step).values():
            yield from _launches(
                body, count * (extents.estimate(step.count) if isinstance(step, Repeat) else 1)
            )


def _choices(program: Program) -> Iterator[tuple[tuple[Location, str], str]]:
    for node in program.nodes:
        if node.op == "custom_call":
            instance = node.params["instance"]
            yield (node.location, str(instance.target)), f"{instance.target}: {instance.schedule}"
        for body in subprograms(node):
            yield from _choices(body)


@functools.lru_cache(1024)
def _bytes(kernel: Kernel) -> int:
    """Each buffer counts once for reading and once for writing, or less if there are too few accesses."""
    accesses: Counter[tuple[Memory, bool]] = Counter()

    def count(block: ir.Block, times: int) -> None:
        for statement in block:
            match statement:
                case Op(name, results, operands, attributes) if name != "prefetch":
                    lanes = max(
                        [attributes.get("lanes", 1), attributes.get("count", 1), *map(ir.lanes_of, results)]
                    )
                    for x in operands:
                        if isinstance(x, Address) and x.memory.space == "global":
                            is_plain = name in ("load", "store", "atomic", "copy_async")
                            writes = name in ("store", "atomic") or (not is_plain and x.memory.writable)
                            accesses[x.memory, writes] += times * lanes if is_plain else extents.LONGEST
                case For(_, length, body):
                    count(body, times * max(1, extents.bounds(length)[1]))
                case _:
                    for inner in ir.blocks_of(statement):
                        count(inner, extents.LONGEST if isinstance(statement, While) else times)

    count(kernel.body, extents.estimate(kernel.blocks) * kernel.threads)
    return sum(
        min(n, extents.estimate(memory.size)) * memory.dtype.itemsize for (memory, _), n in accesses.items()
    )
