"""Run-time branches and loops, for plain Python and for the decorated front end alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from accy.base import dtypes, extents
from accy.base.extents import Extent
from accy.kernel import buffers
from accy.kernel.builder import current, error
from accy.kernel.ir import OPS, For, If, Op, Statement, While
from accy.kernel.values import (
    Scalar,
    Value,
    assume,
    convert,
    held_in,
    index,
    lift,
    minimum,
    natural_dtype,
    operand,
    where,
)

# Branches with this few pure ops between them are both computed: a select is cheaper than the jump.
_SPECULATED_OPS = 8

SHARED_VARIABLE = (
    "iterations that run in parallel must be independent, but these share a variable; "
    "total them with sum(... for i in k.together(n)), or with an atomic"
)


class Unset:
    """Stands for a value that one arm of a branch does not produce, and that nothing reads after it."""


class Conflict:
    """What comes out of a branch whose arms gave different compile-time objects."""


def is_number(x: object) -> bool:
    return isinstance(x, Value | bool | int | float | np.generic)


def branch(condition: Scalar, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
    """Runs one of two functions, and gives its result: numbers, or tuples of them, or None."""
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    if condition.lanes > 1:
        raise error("cannot branch on a vector; choose lane by lane with k.where")
    builder, condition = current(), convert(condition, dtypes.bool_)
    with builder.collecting() as first:
        if_true = then()
    with builder.collecting() as second:
        if_false = otherwise()

    both = first + second
    speculated = len(both) <= _SPECULATED_OPS and all(map(_is_harmless, both))
    variables: list[buffers.Buffer] = []

    def through_variable(a: Any, b: Any) -> Value:
        present = [x for x in (a, b) if x is not Unset]
        variables.append(buffers.local(max(getattr(x, "lanes", 1) for x in present), natural_dtype(*present)))
        for block, x in ((first, a), (second, b)):
            with builder.collecting(block):
                assign(variables[-1], 0 if x is Unset else x)
        with builder.collecting(reads):
            return read(variables[-1])

    def by_select(a: Any, b: Any) -> Scalar:
        return b if a is Unset else a if b is Unset else where(condition, a, b)

    if speculated:
        builder.statements += both
        return _merge(if_true, if_false, by_select)
    reads: list[Statement] = []
    merged = _merge(if_true, if_false, through_variable)
    builder.statements += [If(condition.operand, tuple(first), tuple(second)), *reads]
    return merged


def _is_harmless(statement: Statement) -> bool:
    return isinstance(statement, Op) and OPS[statement.name].lanewise


def _merge(a: Any, b: Any, join: Callable[[Any, Any], Any]) -> Any:
    if a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)):
        return a
    present = [x for x in (a, b) if x is not Unset]
    if all(map(is_number, present)):
        return join(a, b)
    if all(type(x) in (tuple, list) and len(x) == len(present[0]) for x in present):
        arms = ([Unset] * len(present[0]) if x is Unset else x for x in (a, b))
        return type(present[0])(_merge(x, y, join) for x, y in zip(*arms, strict=True))
    return present[0] if len(present) == 1 else Conflict


def assign(variable: buffers.Buffer, x: Scalar) -> None:
    """Sets a private array that stands for one scalar or vector."""
    builder, value = current(), held_in(x, variable.dtype).operand
    builder.effect("store", variable.address(0), value, lanes=variable.memory.size)


def read(variable: buffers.Buffer) -> Value:
    assert isinstance(variable.memory.size, int)
    return variable.vector(0, variable.memory.size)


def repeat_while(test: Callable[[], Scalar], body: Callable[[], None]) -> None:
    builder = current()
    with builder.within(loops=builder.loops + 1):
        with builder.collecting() as testing:
            condition = operand(test(), dtypes.bool_)
        with builder.collecting() as statements:
            body()
    builder.statements.append(While(tuple(testing), condition, tuple(statements)))


def cut_short(statement: Statement, going_on: Callable[[], Scalar]) -> None:
    """Adds a statement; if it is a counted loop, as one that also ends once `going_on` fails."""
    builder = current()
    if not isinstance(statement, For) or statement.lanes:
        builder.statements.append(statement)
        return
    narrow = max(map(abs, extents.bounds(statement.count))) < 2**31
    counter = buffers.local(1, dtypes.int32 if narrow else dtypes.int64)
    counter[0] = 0

    def body() -> None:
        step = counter[0]
        counter[0] = step + 1
        builder.statements += [Op("bind", (statement.counter,), (step.operand,)), *statement.body]

    repeat_while(lambda: (counter[0] < convert(statement.count, counter.dtype)) & going_on(), body)


class Loop:
    """A run-time loop. Iterating over it runs the Python body once for each copy that the kernel gets."""

    def __init__(self, copies: Callable[[], Iterator[Any]], independent: bool = False) -> None:
        self._copies, self.independent = copies, independent

    def __iter__(self) -> Iterator[Any]:
        return self._copies()


def loop(generator: Callable[..., Iterator[Any]], independent: bool = False) -> Callable[..., Loop]:
    """Makes a loop form of a generator that opens a block, yields the index, and closes the block."""
    return functools.wraps(generator)(
        lambda *args, **kwargs: Loop(lambda: generator(*args, **kwargs), independent)
    )


@contextmanager
def _guarded(condition: Value) -> Iterator[None]:
    builder = current()
    with builder.collecting() as statements:
        yield
    builder.statements.append(If(operand(condition, dtypes.bool_), tuple(statements)))


@loop
def when(condition: Scalar) -> Iterator[None]:
    """Runs its body once if `condition` holds. This is `if` for generators and undecorated code."""
    if isinstance(condition, Value):
        with _guarded(condition):
            yield
    elif condition:
        yield


@loop
def below(i: Scalar, limit: Scalar) -> Iterator[Scalar]:
    """Runs its body once if the index `i >= 0` is below `limit`, and knows that inside."""
    for _ in when(lift(index(i)) < lift(index(limit))):
        yield assume(i, 0, limit - 1)


def _counted(count: Scalar, lanes: int) -> Iterator[Scalar]:
    builder, count = current(), index(count)
    if count == 1:
        yield 0
    elif not extents.at_most(count, 0):
        counter = builder.symbol(0, count - 1 if not lanes else extents.minimum(count, lanes) - 1)
        with builder.collecting() as statements, builder.within(loops=builder.loops + 1):
            yield Value(counter)
        builder.statements.append(For(counter, count, tuple(statements), lanes))


def piece(number: Scalar, size: Extent, total: Extent) -> tuple[Scalar, Scalar]:
    """Where piece `number` starts, and its length, when `total` is cut into pieces of `size`."""
    if extents.at_most(total, size):
        return 0, lift(total)
    start = number * lift(size)
    return start, minimum(lift(size), lift(total) - start)


def trip_count(start: Scalar, stop: Scalar, step: Scalar) -> extents.Extent:
    first, last, stride = index(start), index(stop), index(step)
    if isinstance(stride, int) and stride <= 0:
        if stride == 0:
            raise error("the step of a range must not be 0")
        first, last, stride = last, first, -stride
    return extents.ceil_div(last - first, stride)


@loop
def serial(start: Scalar, stop: Scalar = None, step: Scalar = 1) -> Iterator[Scalar]:
    """What `range` means in a kernel. A step that is known only at run time must be positive."""
    start, stop = (0, start) if stop is None else (lift(index(start)), stop)
    step = lift(index(step))
    if isinstance(step, Value) and current().notes_needs:
        step = assume(step, 1, max(1, extents.bounds(index(step))[1]), "the step of a range")
    for counter in _counted(trip_count(start, stop, step), 0):
        yield start + step * counter


class Range(Loop):
    """Python's `range`, as a decorated function has it."""

    def __init__(self, *bounds: Scalar) -> None:
        super().__init__(lambda: iter(serial(*bounds)))
        self.bounds = bounds

    def __reversed__(self) -> Range:
        start, stop, step = (*(0, *self.bounds)[len(self.bounds) > 1 :], 1)[:3]
        start, step = lift(index(start)), lift(index(step))
        return Range(start + step * lift(trip_count(start, stop, step) - 1), start - step, -step)


unrolled = range
"""A loop that is written out at compile time, so that its index is a Python int."""


@loop
def lanes(width: int, count: Scalar = None) -> Iterator[Scalar]:
    """`count` independent iterations, at most `width`, run at once as the lanes of vectors."""
    if type(width) is not int or not 1 <= width <= buffers.MOST_LANES:
        raise error(f"a loop has 1 to {buffers.MOST_LANES} lanes, known at compile time, but got {width!r}")
    yield from _counted(width if count is None else count, width if width > 1 else 0)


def vector_of(
    element: Callable[[Scalar], Scalar],
    dtype: dtypes.DType,
    width: int,
    count: Scalar = None,
    filler: Scalar = 0,
) -> Value:
    """A vector with `element(lane)` in its first `count` lanes, and `filler` in the rest."""
    register = buffers.local(width, dtype)
    assign(register, filler)
    for lane in lanes(width, count):
        register[lane] = element(lane)
    return read(register)


@loop
def strips(count: Scalar, width: int) -> Iterator[tuple[Scalar, Scalar]]:
    """`count` independent iterations, `width` at a time and then a masked tail; each with its lane."""
    whole, left = divmod(lift(index(count)), width)
    for vector in serial(whole):
        for lane in lanes(width):
            yield width * vector + lane, lane
    narrowest = 1 << (extents.bounds(index(left))[1] - 1).bit_length()
    for lane in lanes(min(width, narrowest), left):
        yield width * whole + lane, lane


@loop
def vectorized(count: Scalar, width: int) -> Iterator[Scalar]:
    """`range(count)`, for independent iterations that run `width` at a time."""
    yield from (i for i, _ in strips(count, width))


@loop
def chunk(number: Scalar, count: Scalar, width: int) -> Iterator[Scalar]:
    """The iterations of `range(count)` that fall into its vector `number`, of `width` lanes."""
    whole, left = divmod(lift(index(count)), width)
    for vector in below(number, whole):
        for lane in lanes(width):
            yield width * vector + lane
    if index(left) != 0:
        for _ in when(number == whole):
            for lane in lanes(width, left):
                yield width * whole + lane
