"""Runs a loop of small kernels as one kernel on one block, with a barrier where each launch was.

On a GPU a barrier takes a tenth of the time of a launch, and the arrays that the loop works on can stay in
shared memory. The block's threads form teams, and each team does the work of a block of the original kernel.
On a CPU the loop becomes plain code, with its scalars in registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from accy import kernel as k
from accy.backends.plan import Branch, HostCall, Launch, Repeat, Step, While, walk
from accy.base import dtypes, extents
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Expr
from accy.compiler.memory import Allocation
from accy.kernel import control, ir
from accy.kernel.builder import current
from accy.kernel.collectives import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Kernel, Memory, Op
from accy.kernel.schedules import MOST_THREADS, power_of_two
from accy.kernel.values import emit

# One multiprocessor does about so many operations in the time of a launch. The turn of a conditional node
# takes as long as several launches, and each pass of a block over a kernel's code waits for its own loads.
_LAUNCH_WORK, _TURN_LAUNCHES, _PASS_WORK = 250_000, 4, 40_000

# A thread's part in a product on the tensor cores takes as long as so many operations.
_PRODUCT_WORK = 64

# What a loop whose length depends on data is taken to run for.
_ASSUMED_STEPS = 8

# On a CPU, the call of a kernel is slight beside more operations than this, most of which are in vectors.
_CALL_WORK = 2000

# A CPU keeps arrays of up to so many bytes in registers, or on its stack.
_KEPT_BYTES = 64

_MOST_LAUNCHES = 48
_MOST_TEAMS = 8  # Of those that need a barrier of their own.

# A thread with a private array of this many bytes needs more registers than a full block leaves it.
_MANY_PRIVATE_BYTES = 128

# The ops with effects that mean the same for a team as for a block, whatever the other blocks do.
_EFFECTS = frozenset(
    {"declare", "load", "store", "gather", "scatter", "atomic", "prefetch", "barrier", "subgroup_barrier"}
    | {"shuffle", "ballot", "peers", "copy_async", "commit_copies", "await_copies"}
    | {"load_fragments", "warp_product"}
)


def join_loops(
    steps: Sequence[Step], results: Sequence[Allocation], flags: Sequence[Allocation], target: Target
) -> tuple[Step, ...]:
    """`steps` have Allocations where their Slots will be."""
    if target.gpu and "team_barrier" not in target.features:
        return tuple(steps)
    uses = Counter([*results, *_allocations(steps)])
    filled: set[Allocation] = set()

    def joined(step: Any, counters: frozenset[Expr]) -> Step:
        if isinstance(step, Repeat | While) and _is_small(step, target):
            own = Counter(_allocations([step]))
            temporary = {x for x in own if own[x] == uses[x] and x.slot is None}
            whole = {x for x in own if x in filled or (x.slot and x.slot.kind != "output")}
            step = _Joined(step, flags, target).launch(temporary, whole)
        inside = counters | {step.counter} if isinstance(step, Repeat) else counters
        bodies = {name: tuple(joined(x, inside) for x in getattr(step, name)) for name in _bodies(step)}
        finished = (x for x in _launches([step]) if counters.isdisjoint(x.kernel.symbols))
        filled.update(x for launch in finished for x in launch.buffers)
        return dataclasses.replace(step, **bodies)

    return tuple(joined(step, frozenset()) for step in steps)


def _bodies(step: Step) -> list[str]:
    return [name for name in ("test", "body", "if_true", "if_false") if hasattr(step, name)]


def _launches(steps: Sequence[Step]) -> Iterator[Any]:
    return (step for step in walk(steps) if isinstance(step, Launch))


def _allocations(steps: Sequence[Step]) -> Iterator[Any]:
    for step in walk(steps):
        yield from [step.condition] if isinstance(step, While | Branch) else getattr(step, "buffers", ())


# Whether it pays


def _has_barrier(kernel: Kernel) -> bool:
    return any(op.name == "barrier" for op in ir.ops(kernel.body))


def _can_join(kernel: Kernel) -> bool:
    is_fixed = all(isinstance(n, int) for n in (kernel.blocks, *(x.size for x in kernel.buffers)))
    in_subgroups = kernel.threads % SUBGROUP == 0 or not _has_barrier(kernel)
    is_plain = all(ir.OPS[op.name].pure or op.name in _EFFECTS for op in ir.ops(kernel.body))
    return is_fixed and in_subgroups and is_plain


def _operations(block: ir.Block, likely: int) -> int:
    """Of one thread, if loops take the `likely` number of steps wherever they can."""
    total = 0
    for statement in block:
        inner = [_operations(part, likely) for part in ir.blocks_of(statement)]
        if isinstance(statement, Op):
            total += ELEMENTWISE[statement.name].cost if statement.name in ELEMENTWISE else 1
            total += _PRODUCT_WORK * (statement.name == "warp_product")
        elif isinstance(statement, ir.For):
            low, high = extents.bounds(statement.count)
            total += sum(inner) * min(high, max(low, likely))
        else:
            total += max(inner) * (likely if isinstance(statement, ir.While) else 1)
    return total


def _saving(steps: Sequence[Step]) -> int:
    """In operations, from running them on one block."""
    total = 0
    for step in steps:
        inner = sum(_saving(getattr(step, name)) for name in _bodies(step))
        if isinstance(step, Launch):
            blocks, threads = extents.estimate(step.kernel.blocks), step.kernel.threads
            largest = max((extents.estimate(x.size) for x in step.kernel.buffers), default=0)
            likely = max(_ASSUMED_STEPS, largest // (blocks * threads))
            extra = (blocks - 1) * threads * _operations(step.kernel.body, likely)
            total += _LAUNCH_WORK - extra - _PASS_WORK * (1 + blocks * threads // MOST_THREADS)
        elif isinstance(step, Repeat):
            total += inner * extents.estimate(step.count)
        else:
            total += (inner + _TURN_LAUNCHES * _LAUNCH_WORK) * (
                _ASSUMED_STEPS if isinstance(step, While) else 1
            )
    return total


def _is_small(loop: Step, target: Target) -> bool:
    launches = list(_launches([loop]))
    is_native = not any(isinstance(step, HostCall) for step in walk([loop]))
    fits = 0 < len(launches) <= _MOST_LAUNCHES and all(_can_join(x.kernel) for x in launches)
    if not (is_native and fits):
        return False
    return _saving([loop]) > 2 * _LAUNCH_WORK if target.gpu else _is_mostly_calls(launches)


def _is_mostly_calls(launches: Sequence[Launch]) -> bool:
    kernels = [launch.kernel for launch in launches]
    is_serial = all(x.blocks == x.threads == 1 and not _has_barrier(x) for x in kernels)
    return is_serial and sum(_operations(x.body, _ASSUMED_STEPS) for x in kernels) <= _CALL_WORK * len(
        kernels
    )


# The kernel


def _addresses(kernel: Kernel, *names: str) -> Iterator[Address]:
    return (
        x for op in ir.ops(kernel.body) if op.name in names for x in op.operands if isinstance(x, Address)
    )


def _nbytes(memories: Sequence[Memory]) -> int:
    return sum(16 * -(-extents.estimate(x.size) * x.dtype.itemsize // 16) for x in memories)


class _Joined:
    def __init__(self, loop: Step, flags: Sequence[Allocation], target: Target) -> None:
        self.loop, self.target, self.launches = loop, target, list(_launches([loop]))
        self.kernels = list(dict.fromkeys(launch.kernel for launch in self.launches))
        self.flags = flags if any(isinstance(step, While) for step in walk([loop])) else ()
        declared = (x.memory for kernel in self.kernels for x in _addresses(kernel, "declare"))
        most = MOST_THREADS // (4 if any(_nbytes([x]) >= _MANY_PRIVATE_BYTES for x in declared) else 1)
        wanted = min(most, power_of_two(max(x.blocks * x.threads for x in self.kernels)))
        self.threads = max(wanted, *(power_of_two(x.threads) for x in self.kernels))
        self.memories: dict[Any, Memory] = {}
        """Where the loop finds each allocation, and the teams' copies of each kernel's shared memory."""

    def teams(self, kernel: Kernel) -> int:
        teams = min(extents.estimate(kernel.blocks), self.threads // kernel.threads)
        room = self.target.shared_bytes // (2 * len(self.kernels) * max(1, _nbytes(kernel.shared)))
        return max(1, min(teams, _MOST_TEAMS, room)) if kernel.shared or _has_barrier(kernel) else teams

    def launch(self, temporary: set[Allocation], whole: set[Allocation]) -> Step:
        """The allocations that hold nothing outside the loop, or all their elements, may be kept at hand."""
        views: dict[Any, list[Memory]] = {x: [Memory("global", dtypes.int32, 1, False)] for x in self.flags}
        for step in walk([self.loop]):
            if isinstance(step, While | Branch):
                views.setdefault(step.condition, []).append(Memory("global", dtypes.bool_, 1, False))
            for x, memory in (
                zip(step.buffers, step.kernel.buffers, strict=True) if isinstance(step, Launch) else ()
            ):
                views.setdefault(x, []).append(memory)
        scratch = {x: self.teams(kernel) for kernel in self.kernels for x in kernel.shared}
        room = self.target.shared_bytes - sum(teams * _nbytes([x]) for x, teams in scratch.items())
        if room < 0 or any(len({x.dtype for x in found}) > 1 for found in views.values()):
            return self.loop
        in_bulk = {x.memory for kernel in self.kernels for x in _addresses(kernel, "copy_async")}
        room = min(room, self.target.shared_bytes // 2)  # The rest is its cache.

        builder = k.Builder("joined", self.target)
        builder.grid = {"block": (1, extents.symbol("%only", 0, 0))}
        builder.grid["thread"] = (self.threads, extents.symbol("%member", 0, self.threads - 1))
        with builder, builder.within(_prefix="j"):
            for x, teams in scratch.items():
                self.memories[x] = k.shared(teams * _nbytes([x]) // x.dtype.itemsize, x.dtype).memory
            passed, copies = [], []
            for x, found in sorted(views.items(), key=lambda item: extents.estimate(item[0].nbytes)):
                dtype, writable = found[0].dtype, any(memory.writable for memory in found)
                size = max(extents.estimate(memory.size) for memory in found)
                room -= _nbytes([Memory("shared", dtype, size)])
                is_kept = room >= 0 and (x in temporary or x in whole) and in_bulk.isdisjoint(found)
                is_kept &= self.target.gpu or size * dtype.itemsize <= _KEPT_BYTES
                arrays = [(k.shared if self.target.gpu else k.local)(size, dtype)] if is_kept else []
                if not is_kept or x not in temporary:
                    arrays.append(k.parameter(dtype, (size,), writable))
                    passed.append(x)
                self.memories[x] = arrays[0].memory
                copies += [arrays] if len(arrays) == 2 else []
            self.copy(copies)
            self.run([self.loop])
            self.copy([(outer, inner) for inner, outer in copies if outer.memory.writable])
        end = max((x.last for x in temporary), default=0)
        for allocation in temporary.intersection(passed):  # The buffers of one kernel must not overlap.
            allocation.last = end
        locations = dict.fromkeys(location for launch in self.launches for location in launch.locations)
        return Launch(builder.kernel(), tuple(passed), tuple(locations))

    def wait(self) -> None:
        if self.target.gpu:
            k.barrier()

    def copy(self, pairs: Sequence[Sequence[k.Buffer]]) -> None:
        for destination, source in pairs:
            for i in k.serial(k.threads(self.threads), source.size, self.threads):
                destination[i] = source[i]
        self.wait()

    def read(self, allocation: Any) -> k.Value:
        return k.Buffer(self.memories[allocation], ())[()]

    def holds(self, condition: Any, flags: Sequence[Allocation] = ()) -> k.Value:
        """All threads have read it before any can write it again."""
        holds = functools.reduce(lambda holds, x: holds & (self.read(x) == 0), flags, self.read(condition))
        self.wait()
        return holds

    def goes_on(self, condition: Any, test: Sequence[Step]) -> k.Value:
        self.run(test)
        holds = self.holds(condition, self.flags)
        return holds & ~emit("interrupted", dtypes.bool_) if "interrupted" in self.target.features else holds

    def run(self, steps: Sequence[Step]) -> None:
        builder = current()
        for step in steps:
            match step:
                case Launch(kernel, buffers):
                    self.inline(kernel, buffers)
                    self.wait()
                case Repeat(counter, count, body):
                    with builder.collecting() as statements:
                        self.run(body)
                    builder.statements.append(ir.For(counter, count, tuple(statements)))
                case While(test, condition, body):
                    goes_on = functools.partial(self.goes_on, condition, test)
                    control.repeat_while(goes_on, functools.partial(self.run, body))
                case Branch(condition, if_true, if_false):
                    arms = (functools.partial(self.run, arm) for arm in (if_true, if_false))
                    k.branch(self.holds(condition), *arms)

    def inline(self, kernel: Kernel, buffers: Sequence[Any]) -> None:
        builder, teams, blocks = current(), self.teams(kernel), extents.estimate(kernel.blocks)
        team, member = divmod(k.threads(self.threads), kernel.threads)
        places = {x: Address(self.memories[at], 0) for x, at in zip(kernel.buffers, buffers, strict=True)}
        for x in kernel.shared:
            places[x] = Address(self.memories[x], k.index(team) * (_nbytes([x]) // x.dtype.itemsize))
        wait = [Op("team_barrier", (), (), {"threads": kernel.threads})] * _has_barrier(kernel)

        def moved(x: ir.Operand) -> ir.Operand:
            place = places.get(x.memory) if isinstance(x, Address) else None
            return Address(place.memory, place.offset + x.offset) if place else x  # type: ignore[union-attr]

        def changed(op: Op) -> list[Op]:
            if op.name == "barrier":
                return wait
            new = dataclasses.replace(op, operands=tuple(map(moved, op.operands)))
            if op.name == "store" and op.address.memory.space != new.address.memory.space == "private":
                return [dataclasses.replace(new, attributes={**op.attributes, "kept": True})]
            return [new]

        for turn in k.serial(-(-blocks // teams)):
            with builder.collecting() as statements:
                for symbol, value in ((kernel.block, turn * teams + team), (kernel.thread, member)):
                    statements.append(Op("bind", (symbol,), (ir.index_operand(k.index(value)),)))
                statements += [*ir.with_ops(kernel.body, changed), *wait * (blocks > teams)]
            is_needed = k.convert(
                (k.lift(team) < teams) & (k.lift(turn * teams + team) < blocks), dtypes.bool_
            )
            builder.statements.append(ir.If(is_needed.operand, tuple(statements)))
