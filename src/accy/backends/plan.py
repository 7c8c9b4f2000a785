"""What the compiler hands a backend: kernel launches in order, and where their buffers live."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from accy.base.errors import AccyError
from accy.base.extents import Expr, Extent, substitute
from accy.base.location import Location
from accy.kernel.ir import Kernel
from accy.tensor.node import Type

ALIGNMENT = 64
"""Slots in the arena start at multiples of this many bytes."""


class Slot(NamedTuple):
    """Where a buffer is: which argument, fresh output, constant or flag; or its byte offset in the arena.

    A flag is an int32 that starts as 0 and is set by a failed check.
    """

    kind: Literal["argument", "output", "constant", "flag", "arena"]
    at: Extent


@dataclass(frozen=True, eq=False)
class Launch:
    """The kernel's `symbols` are the plan's own, and the counters of the enclosing Repeats."""

    kernel: Kernel
    buffers: tuple[Slot, ...]
    locations: tuple[Location, ...] = ()


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body` with `counter` at 0, 1, ... `count - 1`."""

    counter: Expr
    count: Extent
    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class While:
    """Runs `test`, and then `body` and `test` again for as long as the bool at `condition` holds."""

    test: tuple[Step, ...]
    condition: Slot
    body: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Slot
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class HostCall:
    """Calls Python with the contents of some buffers, as NumPy arrays that are valid during the call."""

    function: Callable[..., None]
    buffers: tuple[Slot, ...]
    types: tuple[Type, ...]
    updates: bool = False
    """Whether it changes the arrays, and with them the buffers."""

    def on_copies(self, read: Callable[..., np.ndarray], write: Callable[[Slot, np.ndarray], None]) -> None:
        """For a device whose memory the host cannot see. `read` takes a slot, a dtype and a shape."""
        arrays = [
            np.array(read(slot, x.dtype, x.shape)) for slot, x in zip(self.buffers, self.types, strict=True)
        ]
        self.function(*arrays)
        for slot, array in zip(self.buffers, arrays, strict=True):
            if self.updates and array.size:
                write(slot, array)


Step: TypeAlias = Launch | Repeat | While | Branch | HostCall


class Preparation(NamedTuple):
    """How to make an array from the constant arguments at `positions`. Equal `text` means equal work."""

    text: str
    plan: Plan
    positions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    symbols: tuple[Expr, ...]
    arguments: int
    output_bytes: tuple[Extent, ...]
    constants: tuple[np.ndarray, ...]
    errors: tuple[Callable[[], AccyError], ...]
    """What to raise for each flag. The first that is set wins, and While loops stop once any is."""
    arena_bytes: Extent
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]
    """Each is an argument or an output."""
    preparations: tuple[Preparation, ...] = ()
    """One for each of the last arguments, which callers do not give."""

    def entry(self, slot: Slot) -> int:
        """The number of a buffer that each call gives anew: the arguments come first, then the outputs."""
        assert isinstance(slot.at, int)
        return slot.at + (self.arguments if slot.kind == "output" else 0)


def bodies(step: Step) -> dict[str, tuple[Step, ...]]:
    """The fields of a step that hold other steps."""
    return {
        name: steps for name, steps in vars(step).items() if name in ("test", "body", "if_true", "if_false")
    }


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, nested ones included."""
    for step in steps:
        yield step
        for body in bodies(step).values():
            yield from walk(body)


def in_order(
    steps: Sequence[Step], values: dict[Expr, int], holds: Callable[[Slot], bool], failed: Callable[[], bool]
) -> Iterator[Launch | HostCall]:
    """The work that a host has to do, one step after another. The loops' counters are kept among `values`."""

    def through(steps: Sequence[Step]) -> Iterator[Launch | HostCall]:
        for step in steps:
            match step:
                case Repeat(counter, count, body):
                    for iteration in range(known(count, values)):
                        values[counter] = iteration
                        yield from through(body)
                case While(test, condition, body):
                    yield from through(test)
                    while holds(condition) and not failed():
                        yield from through(body + test)
                case Branch(condition, if_true, if_false):
                    yield from through(if_true if holds(condition) else if_false)
                case _:
                    yield step

    return through(steps)


def known(e: Extent, values: Mapping[Expr, Extent]) -> int:
    value = substitute(e, values)
    assert isinstance(value, int), f"{e} must be known before the launch"
    return value
