"""Loops that share a domain out among blocks, as the kernel's Schedule says.

`tiles` and `rows` give each block a part. Their body is what the *block* does, once, and within it a loop
over a Span is shared out again: see `accy.kernel.sharing`. `parallel` is both levels in one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from accy.base import extents
from accy.base.extents import Shape, ceil_div, estimate
from accy.kernel import buffers, ir, sharing
from accy.kernel.builder import current, error, target
from accy.kernel.control import loop, serial, when
from accy.kernel.ir import Address, Op, Register, Statement
from accy.kernel.schedules import BLOCK_WORK, MOST_THREADS, coordinates, power_of_two, schedule, team
from accy.kernel.sharing import Body, Point, Span, plain, within
from accy.kernel.values import Scalar, index, lift

# The points of a CPU block whose body has not been probed, at a guess of eight operations each.
_CPU_POINTS = BLOCK_WORK // 8
# A GPU starts blocks more slowly than it streams this many points.
_GPU_POINTS = 1024
_THREADS = 256
# The side of a square whose rows and columns both stay in a core's cache.
_CPU_SIDE = 128


@functools.partial(loop, independent=True)
def parallel(*shape: Scalar) -> Iterator[Any]:
    """Independent iterations over a domain, which the kernel's schedule maps to the hardware."""
    lengths = _domain(shape)
    with current().within(scheduled=True):
        body = yield from sharing.probe(list(map(sharing.span_of, lengths)))
    if target().gpu and not schedule().tile and current().outline is None:
        yield from map(plain, _flattened(lengths, body))
        return
    points = max(power_of_two(BLOCK_WORK // max(4, body.cost)), target().lanes(body.itemsize))
    height = max(1, points // max(1, estimate(lengths[-1])))
    usual = (_CPU_SIDE, _CPU_SIDE) if body.transposes else (height, points)
    for spans in _each_tile(lengths, _tile(lengths, *usual), _THREADS):
        yield from map(plain, sharing.shared_out(spans, body))


def _flattened(shape: Shape, body: Body) -> Iterator[Point]:
    """On a GPU the points make one line, so that a short last axis leaves no thread idle."""
    count, threads = extents.size(shape), schedule().threads or _THREADS
    width = sharing.thread_width(extents.multiple(shape[-1]) if len(shape) > 1 else 0, body)
    width = width if schedule().lanes or estimate(count) > 2 * target().cores * threads else 1
    for (span,) in _each_tile((count,), (threads * width * (schedule().unrolled or 1),), threads):
        for (at,) in sharing.over_threads([dataclasses.replace(span, unit=width)], body):
            yield _place(within(at, count), shape) if len(shape) > 1 else (at,)


@functools.partial(loop, independent=True)
def tiles(*shape: Scalar) -> Iterator[Any]:
    """Cuts a domain into the schedule's tiles, and gives each block a Span along every axis."""
    lengths = _domain(shape)
    for spans in _block_wide(lengths, _tile(lengths, *_usual_tile(lengths))):
        yield plain(tuple(spans))


def _usual_tile(shape: Shape) -> tuple[int, ...]:
    """As large as leaves every core several, since what a block does once is often dear."""
    each = power_of_two(estimate(extents.size(shape)) // target().cores)
    if not target().gpu:
        return (_CPU_SIDE, _CPU_SIDE) if len(shape) > 1 else (min(max(_CPU_POINTS, each // 8), 2**20),)
    if len(shape) > 1:
        return (32, 32) if each < 2**15 else (64, 64) if each < 2**17 else (128, 64)
    return (min(max(2**12, each // 2), 2**16),)


@functools.partial(loop, independent=True)
def rows(*shape: Scalar) -> Iterator[Any]:
    """Gives each block an index on every axis but the last, and the whole of that as a Span."""
    lengths = _domain(shape)
    for *outer, last in _block_wide(lengths, (*[1] * (len(lengths) - 1), lengths[-1])):
        yield plain((*(span.start for span in outer), last))


def _domain(shape: Sequence[Scalar]) -> Shape:
    builder = current()
    if builder.grid or builder.loops:
        raise error(
            "a kernel has one grid, so one k.parallel, k.tiles or k.rows, outside all loops and without "
            "k.blocks or k.threads; give it every axis, as in k.parallel(m, n)"
        )
    if not shape:
        raise error("a loop needs at least one axis")
    builder.has_domain = True
    return tuple(extents.maximum(index(length), 0) for length in shape)


def _tile(shape: Shape, *usual: int) -> Shape:
    """The schedule's tile, or else the usual one, with a length for every axis."""
    given = (schedule().tile or usual)[-len(shape) :]
    return (1,) * (len(shape) - len(given)) + given


def _place(number: Scalar, shape: Shape) -> Point:
    return tuple(map(within, map(lift, extents.unflatten(index(number), shape)), shape))


def _each_tile(shape: Shape, tile: Shape, threads: int, in_turn: int = 1) -> Iterator[list[Span]]:
    """States the grid, in which a block takes `in_turn` tiles."""
    counts = tuple(1 if size == n else ceil_div(n, size) for n, size in zip(shape, tile, strict=True))
    units = [extents.multiple(n) if len(shape) > 1 else 0 for n in shape]
    if target().gpu:
        coordinates("thread", (schedule().threads or threads,))
    if current().outline is not None:
        places = iter([coordinates("block", counts)])
    else:
        total = extents.size(counts)
        first = coordinates("block", (ceil_div(total, in_turn),))[0] * in_turn
        turns = serial(extents.minimum(in_turn, total - index(first)))
        places = (_place(within(first + turn, total), counts) for turn in turns)
    for place in places:
        with current().within(scheduled=True):
            yield [
                Span(at * lift(size), size, n, math.gcd(unit, extents.multiple(size)))
                for at, size, n, unit in zip(place, tile, shape, units, strict=True)
            ]


def _block_wide(shape: Shape, tile: Shape) -> Iterator[list[Span]]:
    points, in_turn = max(1, estimate(extents.size(tile))), 1
    if not target().gpu:
        threads, in_turn = 1, max(1, _CPU_POINTS // points)
    elif estimate(extents.size(shape)) < 8 * target().cores * MOST_THREADS:  # Too little to fill the card.
        threads = min(power_of_two(points // 4), MOST_THREADS if points > 4 * _GPU_POINTS else _THREADS)
    else:
        large = extents.at_most(64 * _THREADS, extents.size(tile)) or extents.size(tile[:-1]) != 1
        threads = min(power_of_two(points // 16), 2 * _THREADS if large else _THREADS)
        in_turn = max(1, _GPU_POINTS // points)
    for spans in _each_tile(shape, tile, max(buffers.SUBGROUP, threads), in_turn):
        with current().collecting() as statements:
            yield spans
        if team()[1] > 1 and current().outline is None:
            statements = list(_led(statements))
            for end in (0, -1) if in_turn == 1 else ():  # Nothing comes before the tile, or after it.
                if statements and _is_barrier(statements[end]):
                    del statements[end]
        current().statements += statements


def _is_barrier(statement: Statement) -> bool:
    return isinstance(statement, Op) and statement.name == "barrier"


def _led(block: Sequence[Statement]) -> ir.Block:
    """Leaves to the first thread whatever the block writes outside its shared loops, as that happens once."""
    builder = current()
    with builder.collecting() as statements:
        for statement in block:
            match statement:
                case Op("barrier") if statements and _is_barrier(statements[-1]):
                    pass
                case _ if statement in builder.teamwork_done:
                    statements.append(statement)
                case Op("store" | "atomic", results, (Address(memory), *_)) if memory.space != "private":
                    cells = {
                        Register(memory.dtype): buffers.shared(1, memory.dtype).address(0) for _ in results
                    }
                    buffers.barrier()
                    for _ in when(team()[0] == 0):
                        builder.statements.append(dataclasses.replace(statement, results=tuple(cells)))
                        for result, cell in cells.items():
                            builder.effect("store", cell, result, lanes=1)
                    buffers.barrier()
                    statements += [Op("load", results, (cell,)) for cell in cells.values()]
                case _:
                    statements.append(ir.with_blocks(statement, _led))
    return tuple(statements)
