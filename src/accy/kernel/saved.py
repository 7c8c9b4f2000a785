"""A user's Kernel as a JSON record, and back as a Definition that needs no Python source.

Nothing in a record is trusted. The ranges of counters and the sizes of buffers are worked out again, and
every access and assumption gets a need of its own, for `accy.kernel.checks`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from accy.base import dtypes, extents, records
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent, Shape
from accy.base.location import Location
from accy.base.records import Record, expect, read_count, read_item, write_extent
from accy.kernel import buffers, ir, schedules
from accy.kernel.builder import Builder
from accy.kernel.definition import Definition, In, Out
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, Constant, For, If, Memory, Need, Op, Operand, Register, While
from accy.kernel.schedules import Schedule
from accy.kernel.values import index

_FMA = frozenset({"fma"})
TARGETS = {
    "cpu": Target(False, 16, 64, 2**19, vector_registers=16, features=_FMA),
    "gpu": Target(True, 128, 16, 227 * 1024, features=_FMA),
}
"""A kernel is saved as it is scheduled for each of these, which ask for nothing that a device may lack."""

# The ops of the format, each with the types of its attributes.
_OPS: dict[str, dict[str, type]] = {
    **{name: {} for name, row in ELEMENTWISE.items() if row.native},
    **{name: {} for name in ("fma", "select", "convert", "bitcast", "quotient", "multiply_high", "bind")},
    **{name: {} for name in ("leading_zeros", "count_ones", "pack", "reduce_lanes", "lane_bits", "declare")},
    **{name: {} for name in ("load", "peek", "prefetch", "barrier", "shuffle", "ballot", "subgroup_barrier")},
    **{name: {} for name in ("commit_copies", "warp_product")},
    "store": {"lanes": int},
    "atomic": {"combine": str},
    "permute": {"pattern": list},
    "copy_async": {"count": int},
    "await_copies": {"pending": int},
    "load_fragments": {"transposed": bool},
}

_MOST_SHARED_BYTES = 2**24
_INT64 = dtypes.limits(dtypes.int64)


def write(definition: Definition, arguments: Sequence[Any], lines: dict[Location, int]) -> Record:
    """`arguments` are as for `Definition.instantiate`. Each symbolic length must be a plain symbol."""
    if isinstance(definition, Loaded):
        return {**definition.saved, "lines": [lines.setdefault(x, len(lines)) for x in definition.lines]}
    own: dict[Location, int] = {}
    pairs = zip(definition.roles.items(), arguments, strict=True)
    saved = {
        "name": definition.target,
        "version": definition.version,
        "parameters": [
            [name, str(x.dtype), [*map(write_extent, x.shape)], role is Out]
            for (name, role), x in pairs
            if role
        ],
    }
    for kind, target in TARGETS.items():
        kernel = definition.instantiate(target, *arguments, noted=True)
        saved[kind] = {
            "grid": [write_extent(x) for x in (kernel.block, kernel.blocks, kernel.thread, kernel.threads)],
            "shared": [[str(x.dtype), x.size] for x in kernel.shared],
            "body": _Writer(kernel, own).block(kernel.body),
        }
    return {**saved, "lines": [lines.setdefault(x, len(lines)) for x in own]}


class _Writer:
    """Registers and memories are numbered in the order in which they come to exist."""

    def __init__(self, kernel: ir.Kernel, lines: dict[Location, int]) -> None:
        self.name, self.lines = kernel.name, lines
        self.registers: dict[Register, int] = {}
        self.memories = {memory: number for number, memory in enumerate((*kernel.buffers, *kernel.shared))}

    def block(self, block: Block) -> Record:
        return [*map(self.statement, block)]

    def statement(self, statement: ir.Statement) -> Record:
        match statement:
            case If(condition, then, otherwise):
                return {
                    "if": self.operand(condition),
                    "then": self.block(then),
                    "else": self.block(otherwise),
                }
            case For(counter, count, body, lanes):
                return {
                    "for": str(counter),
                    "count": write_extent(count),
                    "lanes": lanes,
                    "do": self.block(body),
                }
            case While(test, condition, body):
                return {"test": self.block(test), "while": self.operand(condition), "do": self.block(body)}
            case Op("declare", _, (Address(memory),)):
                self.memories[memory] = len(self.memories)
                return {"declare": [str(memory.dtype), memory.size]}
        return self.op(statement)

    def op(self, op: Op) -> Record:
        if op.name not in _OPS:
            raise KernelError(
                f"{self.name} cannot be saved, as {op.name} cannot be checked on every device", op.location
            )
        needs = op.attributes.get("needs", ())
        return {
            "op": op.name,
            "operands": [*map(self.operand, op.operands)],
            "results": [*map(self.result, op.results)],
            "attributes": {name: op.attributes[name] for name in _OPS[op.name]},
            "needs": [[*map(write_extent, need[:3]), need.what] for need in needs],
            "line": op.location and self.lines.setdefault(op.location, len(self.lines)),
        }

    def result(self, x: Register | Expr) -> Record:
        if isinstance(x, Expr):
            (atom,) = extents.atoms(x)
            return [atom.text, write_extent(atom.a), write_extent(atom.b)]
        self.registers[x] = len(self.registers)
        return [str(x.dtype), x.lanes]

    def operand(self, x: Operand) -> Record:
        match x:
            case Register():
                return self.registers[x]
            case Constant(dtype, value):
                return {"dtype": str(dtype), "value": records.write_number(np.asarray(value, dtype).item())}
            case Address(memory, offset):
                return {"memory": self.memories[memory], "offset": write_extent(offset)}
        return {"extent": write_extent(x)}


def read(saved: Record, lines: list[Location]) -> Loaded:
    """Only instantiating it reads the bodies."""
    name, version = expect(saved["name"], str), expect(saved["version"], int)
    own = [read_item(lines, number) for number in saved["lines"]]
    return Loaded(lambda: None, Schedule(), (), name, version, True, saved, own)


@dataclass(frozen=True, eq=False, repr=False)
class Loaded(Definition):
    """A kernel from a file. Its parameters are all buffers, and its schedules are fixed."""

    saved: Record
    lines: list[Location]

    __eq__, __hash__ = object.__eq__, object.__hash__

    @cached_property
    def roles(self) -> dict[str, Any]:
        return {
            expect(name, str): Out if writable else In for name, _, _, writable in self.saved["parameters"]
        }

    def scheduled(self, schedule: Schedule) -> Definition:
        return self

    def schedules(self, target: Target) -> tuple[Schedule, ...]:
        return (self.schedule,)

    def overwrites(self, target: Target, *arguments: Any) -> list[bool]:
        return [False for role in self.roles.values() if role is Out]

    def _built(
        self, target: Target, arguments: Sequence[Any], notes_needs: bool, outline: bool = False
    ) -> Builder:
        with Builder(self.target, target) as builder:
            reader = _Reader(builder, self.lines)
            for (name, dtype, shape, writable), x in zip(self.saved["parameters"], arguments, strict=True):
                reader.parameter(
                    name, records.read_dtype(dtype), shape, bool(writable), x.dtype, tuple(x.shape)
                )
            reader.kernel(self.saved["gpu" if target.gpu else "cpu"])
        return builder


class _Reader:
    def __init__(self, builder: Builder, lines: list[Location]) -> None:
        self.builder, self.lines = builder, lines
        self.symbols: dict[str, Extent] = {}
        self.registers: list[Register] = []
        self.memories: list[Memory] = []

    def parameter(
        self, name: str, dtype: DType, lengths: Record, writable: bool, given: DType, shape: Shape
    ) -> None:
        for saved, length in zip(lengths, shape, strict=True):
            if type(saved) is str:
                self.symbols.setdefault(saved, length)
        if (dtype, tuple(map(self.extent, lengths))) != (given, shape):
            raise KernelError(
                f"{self.builder.name} was saved for a {name} of {dtype}{lengths}, not {given}{list(shape)}"
            )
        self.memories.append(buffers.parameter(dtype, shape, writable, name).memory)

    def kernel(self, saved: Record) -> None:
        block, blocks, thread, threads = saved["grid"]
        if not ir.cannot_wrap(count := self.extent(blocks)):
            raise ValueError(f"a grid of {count} blocks is too large")
        self.symbols[block] = index(schedules.blocks(count))
        self.symbols[thread] = index(schedules.threads(expect(threads, int)))
        for dtype, size in saved["shared"]:
            self.memories.append(buffers.shared(expect(size, int), records.read_dtype(dtype)).memory)
        read_count(sum(x.size * x.dtype.itemsize for x in self.builder.shared), 0, _MOST_SHARED_BYTES)
        self.builder.statements += self.block(saved["body"])

    def extent(self, saved: Record) -> Extent:
        return records.read_extent(saved, self.symbols)

    def limit(self, saved: Record) -> Extent:
        """An extent that bounds a symbol. If it may overflow, the bound is what the machine makes of it."""
        e = self.extent(saved)
        return e if ir.cannot_wrap(e) else self.builder.bind(expect(e, Expr), *_INT64)

    def block(self, saved: Record) -> Block:
        with self.builder.collecting() as statements:
            for statement in expect(saved, list):
                self.statement(statement)
        return tuple(statements)

    def statement(self, saved: Record) -> None:
        builder = self.builder
        match saved:
            case {"if": condition, "then": then, "else": otherwise}:
                builder.statements.append(
                    If(self.operand(condition), self.block(then), self.block(otherwise))
                )
            case {"for": name, "count": limit, "lanes": lanes, "do": body}:
                count, lanes = self.limit(limit), read_count(lanes, 0, buffers.MOST_LANES)
                self.symbols[name] = counter = builder.symbol(0, count - 1)
                builder.statements.append(For(counter, count, self.block(body), lanes))
            case {"test": test, "while": condition, "do": body}:
                builder.statements.append(While(self.block(test), self.operand(condition), self.block(body)))
            case {"declare": [dtype, size]}:
                self.memories.append(buffers.local(expect(size, int), records.read_dtype(dtype)).memory)
            case _:
                self.op(**saved)

    def op(
        self, op: str, operands: Record, results: Record, attributes: Record, needs: Record, line: Record
    ) -> None:
        self.builder.location = None if line is None else read_item(self.lines, line)
        given = tuple(map(self.operand, operands))
        stated = [Need._make([*map(self.extent, limits), expect(what, str)]) for *limits, what in needs]
        if op == "bind":
            (x,), ((name, low, high),) = given, results
            return self.bind(x, name, low, high, stated[0].what if stated else "an index")
        named: dict[str, Any] = {name: expect(attributes[name], kind) for name, kind in _OPS[op].items()}
        if op == "permute":
            named["pattern"] = tuple(expect(lane, int) for lane in named["pattern"])
        made = [
            Register(records.read_dtype(dtype), read_count(n, 1, buffers.MOST_LANES)) for dtype, n in results
        ]
        if op in ("load", "store", "atomic", "peek"):
            if len(given) != 1 + (op in ("store", "atomic")):
                raise ValueError(f"a {op} cannot have a mask")
            lanes = read_count(named["lanes"], 1, buffers.MOST_LANES) if op == "store" else made[0].lanes
            memory, offset = expect(given[0], Address)
            named["needs"] = (
                *stated,
                Need(offset, 0, memory.size - lanes, f"the position in {memory.name or 'an array'}"),
            )
        self.registers += made
        return self.builder.statements.append(Op(op, tuple(made), given, named, self.builder.location))

    def bind(self, x: Operand, name: str, low: Record, high: Record, what: str) -> None:
        """Names `x` within the range of its dtype, and then checks any narrower one."""
        first, last = self.limit(low), self.limit(high)
        least, greatest = dtypes.limits(ir.dtype_of(x))
        value: Extent = self.builder.bind(x, least, greatest)
        if (first, last) != (least, greatest):
            need = Need(value, first, last, what)
            value = self.builder.bind(
                ir.index_operand(value), first, extents.maximum(first, last), needs=(need,)
            )
        self.symbols[name] = value

    def operand(self, saved: Record) -> Operand:
        match saved:
            case {"dtype": name, "value": value}:
                dtype = records.read_dtype(name)
                return Constant(dtype, np.array(records.read_number(value), dtype).item())
            case {"memory": number, "offset": offset}:
                return Address(read_item(self.memories, number), self.extent(offset))
            case {"extent": tree}:
                return ir.index_operand(self.extent(tree))
        return read_item(self.registers, saved)
