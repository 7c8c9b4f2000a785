"""Chooses how lanes reach memory.

In order of preference: one plain vector; a short window that is then permuted; a few runs that are
transposed in registers; and last a gather, a scatter, or one lane at a time.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from accy.base import dtypes, extents
from accy.base.errors import KernelError
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.control import SHARED_VARIABLE
from accy.kernel.hardware import CACHE_LINE
from accy.kernel.ir import Address, Memory, Op, Operand, Register
from accy.kernel.schedules import power_of_two
from accy.kernel.vectorize.code import VectorCode

# Loading this many vectors and permuting them is still cheaper than one gather; fewer for few lanes.
_WINDOW_VECTORS, _NARROW_WINDOW = 8, 4

# Interleaving shorter runs than this saves nothing.
_SHORTEST_RUN = 8

Runs: TypeAlias = Sequence[tuple[Extent, Sequence[int]]]
"""Offsets, each with the lanes that take the consecutive elements from there on."""


def access(code: VectorCode, op: Op) -> None:
    """Adds a load or a store whose operands have been rewritten."""
    address, value = op.address, op.operands[1:]
    memory, offset = address
    first = extents.substitute(offset, {code.lane: 0})
    stride = None if code.varies(first) else extents.stride(offset, code.lane)
    mask = [] if code.mask is None else [code.mask]
    if stride == 1 and code.declared_under.get(memory) is code.mask:
        mask = []
    attributes = {**op.attributes, "lanes": code.width} if value else op.attributes
    # An array that is only `kept` in private memory is no variable: lanes may take turns at one element.
    if stride == 0 and memory.space == "private" and "kept" not in op.attributes:
        raise KernelError(SHARED_VARIABLE, op.location)
    if stride == 1:
        operands = Address(memory, first), *value, *mask
        code.statements.append(code.widen(op, operands=operands, attributes=attributes))
    elif not value and (window := _window(code, address, first)):
        _load_window(code, op, memory, *window)
    elif stride is None and not mask and (runs := _runs(code, address, first)):
        if value:
            x = value[0]
            if isinstance(x, Expr) and code.varies(x):
                x = code.vector("add", dtypes.int64, x, ir.index_operand(0))
            _store_runs(code, op, memory, runs, x)
        else:
            assert isinstance(op.results[0], Register)
            code.vectors[op.results[0]] = _load_runs(code, memory, runs)
    elif stride is not None and memory.space != "global":
        code.lane_by_lane(op)
    else:
        name, operands = "scatter" if value else "gather", (*op.operands, *mask)
        code.statements.append(code.widen(op, name=name, operands=operands, attributes=attributes))


def _start_of_row(code: VectorCode, address: Address) -> Address | None:
    """The first lane's address, if the others follow it."""
    first = extents.substitute(address.offset, {code.lane: 0})
    in_a_row = not code.varies(first) and extents.stride(address.offset, code.lane) == 1
    return Address(address.memory, first) if in_a_row else None


def atomic(code: VectorCode, op: Op) -> None:
    """Adds an atomic that the target can do on a whole vector, if that is aligned."""
    start = _start_of_row(code, op.address)
    if (
        start
        and code.mask is None
        and code.width in (2, 4)
        and extents.multiple(start.offset) % code.width == 0
    ):
        code.statements.append(code.widen(op, operands=(start, op.operands[1])))
    else:
        code.lane_by_lane(op)


def prefetch(code: VectorCode, op: Op) -> None:
    """One hint for each cache line if the lanes are neighbours, and otherwise none."""
    if start := _start_of_row(code, op.address):
        memory, first = start
        for lane in range(0, code.width, CACHE_LINE // memory.dtype.itemsize):
            code.statements.append(dataclasses.replace(op, operands=(Address(memory, first + lane),)))


def _window(code: VectorCode, address: Address, first: Extent) -> tuple[Extent, tuple[int, ...]] | None:
    """If the lanes read a fixed pattern out of a few vectors of memory: its start, and the pattern."""
    spread = address.offset - first
    if code.varies(first) or extents.symbols(spread) != [code.lane]:
        return None
    evaluate = extents.evaluator([spread], [code.lane])
    steps = [evaluate(lane)[0] for lane in range(code.width)]
    start, length = first + min(steps), max(steps) - min(steps) + 1
    inside = extents.at_most(0, start) and extents.at_most(start + length, address.memory.size)
    if length > min(_WINDOW_VECTORS, max(_NARROW_WINDOW, code.width // 2)) * code.width or not (
        inside or code.mask is None
    ):
        return None
    return start, tuple(step - min(steps) for step in steps)


def _load_window(code: VectorCode, op: Op, memory: Memory, start: Extent, pattern: tuple[int, ...]) -> None:
    """A CPU loads it as two parts. Given one, LLVM would compute on all its lanes, and only then permute."""
    length = max(pattern) + 1
    part = power_of_two(length) // 2 if code.on_cpu and length > code.width >= _SHORTEST_RUN else length
    low = high = code.vector("load", memory.dtype, Address(memory, start), lanes=part)
    if part < length:
        high = code.vector("load", memory.dtype, Address(memory, start + length - part), lanes=part)
        pattern = tuple(n if n < part else n + 2 * part - length for n in pattern)
    size = math.gcd(*(len(list(group)) for _, group in itertools.groupby(pattern)))
    pattern = pattern[::size] if size < code.width else pattern
    changes = {"name": "permute", "operands": (low, high), "attributes": {"pattern": pattern}}
    code.statements.append(code.widen(op, len(pattern), **changes))


def _runs(code: VectorCode, address: Address, first: Extent) -> Runs | None:
    """If the lanes are a square, or a few columns, whose rows or columns are consecutive in memory."""
    side = math.isqrt(code.width)
    widths = [side] if side >= 4 and side * side == code.width and not side & (side - 1) else []
    widths += [
        n for n in range(2, _WINDOW_VECTORS) if code.width % n == 0 and code.width >= _SHORTEST_RUN * n
    ]
    for width in () if code.varies(first) else widths:
        lengths = code.width // width, width
        row, column = (extents.symbol(f"{code.lane}.{n}", 0, lengths[n] - 1) for n in range(2))
        offset = extents.substitute(address.offset, {code.lane: width * row + column})
        if extents.stride(offset, row) == 1:
            starts = (extents.substitute(offset, {row: 0, column: n}) for n in range(width))
            return [(start, range(n, code.width, width)) for n, start in enumerate(starts)]
        if extents.stride(offset, column) == 1 and width * width == code.width:
            starts = (extents.substitute(offset, {row: n, column: 0}) for n in range(side))
            return [(start, range(n * side, (n + 1) * side)) for n, start in enumerate(starts)]
    return None


def _load_runs(code: VectorCode, memory: Memory, runs: Runs) -> Register:
    """Joins them by halves, each time in the order of the lanes: the usual steps of a transposition."""
    if len(runs) == 1:
        return code.vector("load", memory.dtype, Address(memory, runs[0][0]), lanes=len(runs[0][1]))
    a, b = runs[: (len(runs) + 1) // 2], runs[len(runs) // 2 :]  # Of an odd number, both take the middle one.
    joined = _lanes_in(a) + _lanes_in(b)
    return _permuted(code, _load_runs(code, memory, a), _load_runs(code, memory, b), joined, _lanes_in(runs))


def _store_runs(code: VectorCode, op: Op, memory: Memory, runs: Runs, x: Operand) -> None:
    if len(runs) == 1:
        operands = Address(memory, runs[0][0]), x
        code.statements.append(Op("store", (), operands, {"lanes": len(runs[0][1])}, op.location))
        return
    for half in (runs[: len(runs) // 2], runs[len(runs) // 2 :]):
        part = _permuted(code, x, x, _lanes_in(runs), _lanes_in(half)) if code.varies(x) else x
        _store_runs(code, op, memory, half, part)


def _permuted(
    code: VectorCode, a: Operand, b: Operand, held: Sequence[int], wanted: Sequence[int]
) -> Register:
    places = {lane: place for place, lane in enumerate(held)}
    pattern = tuple(places[lane] for lane in wanted)
    return code.vector("permute", ir.dtype_of(a), a, b, lanes=len(wanted), pattern=pattern)


def _lanes_in(runs: Runs) -> list[int]:
    return sorted(lane for _, lanes in runs for lane in lanes)
