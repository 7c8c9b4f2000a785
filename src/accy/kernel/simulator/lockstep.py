"""Interprets a Kernel for all the threads of some blocks at once.

Every value is a 2-D array, with a row for each thread and a column for each lane. Either axis has length 1
if nothing varies along it. Arithmetic runs in every thread, and only effects look at which are active.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from accy.base import dtypes, elementwise, extents
from accy.base.errors import KernelBoundsError, KernelError
from accy.base.extents import Atom, Expr, Extent
from accy.base.location import Location
from accy.kernel.hardware import Target
from accy.kernel.ir import (
    Address,
    Block,
    Constant,
    For,
    If,
    Kernel,
    Memory,
    Op,
    Operand,
    While,
    dtype_of,
    lanes_of,
)
from accy.kernel.simulator.arithmetic import MEANINGS
from accy.kernel.simulator.memory import Access, Cells, Fault, stamp

_INDEX_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "//": np.floor_divide,
    "%": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
}


class Lockstep:
    """An op is run by the method of its name, which takes the op and its operands and gives its results."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        buffers: Mapping[Memory, Cells],
        symbols: Mapping[Expr, int],
        blocks: range,
    ) -> None:
        self.kernel, self.target = kernel, target
        self.rows = np.arange(len(blocks) * kernel.threads)[:, None]
        self.slots, self.threads = np.divmod(self.rows, kernel.threads)
        self.blocks = self.slots + blocks.start
        self.epochs = np.zeros_like(self.rows)
        self.active = np.ones_like(self.rows, bool)
        self.location: Location | None = None
        self.values: dict[Any, np.ndarray] = {kernel.block: self.blocks, kernel.thread: self.threads}
        self.values.update((symbol, np.array([[value]])) for symbol, value in symbols.items())
        self.memories = dict(buffers)
        for memory in kernel.shared:
            self.memories[memory] = Cells.unwritten(len(blocks) * self.size(memory), memory.dtype, True)

    # Values

    def value(self, x: Operand) -> Any:
        if isinstance(x, Constant):
            return np.array([[x.value]], x.dtype)
        return x if isinstance(x, Address) else self.index(x) if isinstance(x, Expr) else self.values[x]

    def index(self, e: Extent) -> np.ndarray:
        terms: Iterator[Any] = (
            math.prod(map(self.atom, atoms), start=factor) for atoms, factor in extents.terms(e).items()
        )
        return sum(terms, np.zeros((1, 1), dtypes.int64))

    def atom(self, atom: Atom) -> np.ndarray:
        if atom.kind == "symbol":
            return self.values[atom.expr]
        return _INDEX_OPERATIONS[atom.kind](self.index(atom.a), self.index(atom.b))

    def size(self, memory: Memory) -> int:
        if memory.space == "global":
            return self.memories[memory].data.size
        return memory.size if isinstance(memory.size, int) else self.index(memory.size).item()

    def spread(self, x: np.ndarray, lanes: int = 1) -> np.ndarray:
        return np.broadcast_to(x, (len(self.rows), lanes))

    def who(self, row: int) -> str:
        return f"thread {self.threads[row, 0]} of block {self.blocks[row, 0]}"

    def fail(self, row: int, problem: str, error: type[KernelError] = KernelError) -> NoReturn:
        raise error(f"in the kernel {self.kernel.name}, {self.who(row)} {problem}", self.location)

    # Control flow

    def block(self, block: Block) -> None:
        outer = self.active
        for statement in block:
            match statement:
                case Op():
                    self.op(statement)
                case If(condition, then, otherwise):
                    for taken, arm in ((self.value(condition), then), (~self.value(condition), otherwise)):
                        self.active = outer
                        if arm and self.narrow(taken):
                            self.block(arm)
                case For(counter, count, body):
                    limit, step = self.index(count), 0
                    while self.narrow(step < limit):
                        self.values[counter] = np.array([[step]])
                        self.block(body)
                        step += 1
                case While(test, condition, body):
                    self.block(test)
                    while self.narrow(self.value(condition)):
                        self.block(body + test)
            self.active = outer

    def narrow(self, condition: np.ndarray) -> bool:
        """Leaves only the threads in which `condition` holds, and says whether there are any."""
        self.active = self.active & condition
        return bool(self.active.any())

    def op(self, op: Op) -> None:
        self.location = op.location or self.location
        operands = map(self.value, op.operands)
        if method := getattr(self, "report" if op.name == "fail" else op.name, None):
            results = method(op, *operands)
        elif op.name in MEANINGS:
            results = MEANINGS[op.name](*operands)
        else:
            results = elementwise.ELEMENTWISE[op.name].meaning(*operands)
        if op.results:
            self.values.update(zip(op.results, results if len(op.results) > 1 else [results], strict=True))

    # Arithmetic and lanes

    def fma(self, op: Op, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return MEANINGS["fma"](a, b, c) if "fma" in self.target.features else a * b + c

    def convert(self, op: Op, x: np.ndarray) -> np.ndarray:
        return dtypes.convert(x, dtype_of(op.results[0]))

    def bitcast(self, op: Op, x: np.ndarray) -> np.ndarray:
        return x.view(dtype_of(op.results[0]))

    def bind(self, op: Op, x: np.ndarray) -> np.ndarray:
        """The promise is checked for scalars only, as lanes that are masked off need not keep it."""
        x, (symbol,) = x.astype(dtypes.int64), op.results
        assert isinstance(symbol, Expr)
        low, high = next(extents.atoms(symbol)).range
        broken = self.active & ((x < low) | (x > high))
        if x.shape[1] == 1 and broken.any():
            row = int(broken.argmax())
            self.fail(
                row, f"has the index {self.spread(x)[row, 0]}, outside its promised range [{low}, {high}]"
            )
        return x

    def report(self, op: Op, *operands: np.ndarray) -> None:
        row = int(self.active.argmax())
        found, low, high = (self.spread(x)[row, 0] for x in operands)
        problem = (
            f"has {found} for {op.attributes['what']}, which is out of range: it must lie in [{low}, {high}]"
        )
        self.fail(row, problem, KernelBoundsError)

    def show(self, op: Op, *operands: np.ndarray) -> None:
        for row in self.active.nonzero()[0].tolist():
            found = (self.spread(x, x.shape[1])[row].squeeze() for x in operands)
            print(
                f"{self.who(row)}:",
                *(next(found) if part is None else part for part in op.attributes["parts"]),
            )

    def lane_ids(self, op: Op) -> np.ndarray:
        return np.arange(op.attributes["lanes"])[None]

    def pack(self, op: Op, *scalars: np.ndarray) -> np.ndarray:
        return np.hstack(np.broadcast_arrays(*scalars))

    def permute(self, op: Op, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        width = max(map(lanes_of, op.operands))
        return np.hstack([self.spread(a, width), self.spread(b, width)])[:, list(op.attributes["pattern"])]

    def reduce_lanes(self, op: Op, x: np.ndarray) -> np.ndarray:
        return x.max(axis=1, keepdims=True)

    def lane_bits(self, op: Op, mask: np.ndarray) -> np.ndarray:
        return (mask << np.arange(mask.shape[1], dtype=np.uint64)).sum(axis=1, keepdims=True)

    def compress(self, op: Op, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        x, mask = (self.spread(v, lanes_of(op.results[0])) for v in (x, mask))
        return np.take_along_axis(x, np.argsort(~mask, stable=True), 1)

    def lookup(self, op: Op, table: np.ndarray, places: np.ndarray) -> np.ndarray:
        lanes = lanes_of(op.results[0])
        return np.take_along_axis(self.spread(table, 2 * lanes), self.spread(places, lanes) % (2 * lanes), 1)

    # Memory

    @contextmanager
    def access(
        self, verb: str, memory: Memory, offsets: np.ndarray, taking_part: np.ndarray
    ) -> Iterator[tuple[Cells, Access]]:
        """The elements at `offsets` in the rows and lanes that take part, once they are known to exist."""
        size, rows = self.size(memory), taking_part.nonzero()[0]
        at = np.broadcast_to(offsets, taking_part.shape)[taking_part]
        try:
            outside = (at < 0) | (at >= size)
            if outside.any():
                raise Fault(f"which is out of range: there are {size} elements", int(outside.argmax()))
            copies = {"global": 0 * rows, "shared": self.slots[rows, 0], "private": rows}[memory.space]
            cells = self.memories[memory]
            stamps = stamp(self.blocks, self.epochs, self.threads)[rows, 0] if cells.contended else rows
            yield cells, Access(at + size * copies, stamps)
        except Fault as fault:
            element = f"element {at[fault.position]} of {memory.name or f'a {memory.space} array'}"
            self.fail(rows[fault.position], f"{verb} {element}, {fault.problem}")

    def offsets(self, op: Op, address: Address, lanes: int) -> np.ndarray:
        first = self.index(address.offset)
        return first if op.name in ("gather", "scatter") else first + np.arange(lanes)

    def declare(self, op: Op, address: Address) -> None:
        memory = address.memory
        self.memories[memory] = Cells.unwritten(len(self.rows) * self.size(memory), memory.dtype, False)

    def load(self, op: Op, address: Address, mask: Any = True, lanes: int = 0) -> np.ndarray:
        """A private vector may have unwritten lanes, which is how the vectorizer leaves inactive ones."""
        lanes, memory = lanes or lanes_of(op.results[0]), address.memory
        taking_part = self.spread(self.active & mask, lanes)
        result = np.zeros(taking_part.shape, memory.dtype)
        with self.access("reads", memory, self.offsets(op, address, lanes), taking_part) as (cells, access):
            partial = memory.space == "private" and lanes > 1
            result[taking_part] = cells.data[access.at] if partial else cells.read(access)
        return result

    def store(self, op: Op, address: Address, x: np.ndarray, mask: Any = True, lanes: int = 0) -> None:
        lanes = lanes or op.attributes["lanes"]
        taking_part, offsets = self.spread(self.active & mask, lanes), self.offsets(op, address, lanes)
        with self.access("writes", address.memory, offsets, taking_part) as (cells, access):
            cells.write(access, self.spread(x, lanes)[taking_part])

    gather, scatter = load, store

    def atomic(self, op: Op, address: Address, x: np.ndarray) -> np.ndarray:
        """In each turn, every element is updated by the next of the threads that want it."""
        result, values = np.zeros(self.active.shape, x.dtype), self.spread(x)[self.active]
        offsets = self.index(address.offset)
        with self.access("updates", address.memory, offsets, self.active) as (cells, access):
            old = cells.read(access, "updates")
        order = np.argsort(access.at, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(access.at[order], access.at[order])
        for turn in np.split(order[np.argsort(turns, kind="stable")], np.bincount(turns).cumsum()[:-1]):
            at = access.at[turn]
            old[turn] = cells.data[at]
            cells.data[at] = elementwise.evaluate(op.attributes["combine"], old[turn], values[turn])
        result[self.active] = old
        return result

    def peek(self, op: Op, address: Address) -> np.ndarray:
        dtype = address.memory.dtype
        unchanging = dataclasses.replace(op, attributes={"combine": "multiply"})
        return self.atomic(unchanging, address, np.ones((1, 1), dtype))

    def prefetch(self, op: Op, address: Address) -> None:
        pass

    # Threads that act together

    def converged(self, op: Op, group: int) -> None:
        """Checks that of each `group` neighbouring threads in a block, all or none have come to `op`."""
        absent = self.active != self.active[(self.rows - self.threads % group)[:, 0]]
        if absent.any():
            row = int(absent.argmax())
            row -= self.threads[row, 0] % group * self.active[row, 0]
            self.fail(row, f"does not reach a {op.name} that others wait at: the {op.name} is divergent")

    def barrier(self, op: Op) -> None:
        """Teams may have passed different numbers of their own barriers."""
        self.converged(op, self.kernel.threads)
        latest = self.epochs.reshape(-1, self.kernel.threads).max(1).repeat(self.kernel.threads)[:, None]
        self.epochs = np.where(self.active, latest + 1, self.epochs)

    def team_barrier(self, op: Op) -> None:
        self.converged(op, op.attributes["threads"])
        self.epochs = self.epochs + self.active

    def ballot(self, op: Op, holds: np.ndarray) -> np.ndarray:
        group = self.target.subgroup
        self.converged(op, group)
        bits = self.lane_bits(op, self.spread(holds).reshape(-1, group))
        return bits.astype(dtypes.uint32).repeat(group, axis=0)

    def peers(self, op: Op, x: np.ndarray) -> np.ndarray:
        group = self.target.subgroup
        self.converged(op, group)
        low = self.spread(x).reshape(-1, group, 1) & (1 << op.attributes["bits"]) - 1
        return self.lane_bits(op, (low == low.mT).reshape(-1, group)).astype(dtypes.uint32)

    def cluster_share(self, op: Op, *operands: np.ndarray) -> list[np.ndarray]:
        self.converged(op, self.kernel.threads)
        blocks, period = op.attributes["cluster"], op.attributes["period"]
        ranks = (self.slots - self.blocks % blocks + rank for rank in range(blocks))
        sources = [(slot * self.kernel.threads + self.threads % period)[:, 0] for slot in ranks]
        return [self.spread(x)[rows] for x in operands for rows in sources]

    def shuffle(self, op: Op, x: np.ndarray, source: np.ndarray) -> np.ndarray:
        group = self.target.subgroup
        if not group or self.kernel.threads % group:
            self.fail(0, f"shuffles, but its block of {self.kernel.threads} is not made of whole subgroups")
        self.converged(op, group)
        return self.spread(x)[(self.rows - self.rows % group + source % group)[:, 0]]
