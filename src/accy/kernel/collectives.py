"""Reductions and scans: over a subgroup's threads, over a block's, and over the iterations of a loop."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import REDUCTIONS, identity
from accy.kernel.buffers import SUBGROUP, Buffer, barrier, require_own_threads, shared, shuffle
from accy.kernel.builder import current, error, target
from accy.kernel.control import below, branch, lanes
from accy.kernel.ir import Address, Memory, Op, Register, dtype_of
from accy.kernel.schedules import team
from accy.kernel.values import Scalar, Value, apply, convert, natural_dtype, where

# Threads exchange values through shared memory in rounds of this many.
_RADIX = 8


def _join(combine: str) -> Any:
    if combine not in REDUCTIONS:
        raise error(f"a reduction or scan combines by one of {REDUCTIONS}, but got {combine!r}")
    return functools.partial(apply, combine)


def _typed(x: Scalar) -> Value:
    return convert(x, natural_dtype(x))


def _countable(x: Scalar, combine: str) -> Value:
    """A sum of bools must not pass through shared memory as one."""
    counts = combine == "add" and natural_dtype(x) == dtypes.bool_
    return convert(x, dtypes.int64) if counts else _typed(x)


def neutral(combine: str, dtype: DType) -> Value:
    """What changes no scan. For a sum of floats this is -0.0, as adding 0.0 would change a zero's sign."""
    return convert(-0.0 if combine == "add" and dtype in dtypes.FLOATS else identity(combine, dtype), dtype)


# Subgroups. All their threads must take part.


def lane() -> Scalar:
    """This thread's place in its subgroup."""
    require_own_threads()
    return team()[0] % SUBGROUP


def subgroup_reduce(x: Scalar, combine: str = "add") -> Value:
    """The total of `x` over the subgroup, in all its threads."""
    return _butterfly([_typed(x)], combine, 1, SUBGROUP)[0]


def _butterfly(totals: Sequence[Value], combine: str, stride: int, end: int) -> list[Value]:
    while stride < end:
        partner = convert(lane(), dtypes.int32) ^ stride
        totals = [_join(combine)(total, shuffle(total, partner)) for total in totals]
        stride *= 2
    return list(totals)


def subgroup_scan(x: Scalar, combine: str = "add") -> Value:
    """The total of `x` over the subgroup's threads up to this one, which is included."""
    total = _typed(x)
    for step in range(SUBGROUP.bit_length() - 1):
        earlier = shuffle(total, lane() - (1 << step))
        total = where(lane() >= 1 << step, _join(combine)(earlier, total), total)
    return total


def ballot(condition: Scalar) -> Value:
    """A uint32 whose bit `n` says whether `condition` holds in the subgroup's thread `n`."""
    require_own_threads()
    holds = convert(condition, dtypes.bool_)
    if "ballot" in target().features:
        return Value(current().value("ballot", dtypes.uint32, 1, holds.operand))
    return subgroup_reduce(convert(holds, dtypes.uint32) << convert(lane(), dtypes.uint32))


def peers(x: Scalar, bits: int) -> Value:
    """The ballot of the subgroup's threads whose integer `x` has the same low `bits` bits as this one's."""
    x = convert(x, dtypes.uint32)
    if "peers" in target().features:
        return Value(current().value("peers", dtypes.uint32, 1, x.operand, bits=bits))
    found = convert(2**SUBGROUP - 1, dtypes.uint32)
    for is_set in (x & 1 << bit != 0 for bit in range(bits)):
        votes = ballot(is_set)
        found &= where(is_set, votes, ~votes)
    return found


# Blocks. All their threads must take part.


def _board(shape: tuple[int, int], dtype: DType) -> Buffer:
    """Shared memory that no thread is still reading."""
    builder, key = current(), (shape, dtype)
    if key in builder.boards or builder.loops:
        barrier()
    if key not in builder.boards:
        builder.boards[key] = shared(shape, dtype)
    return builder.boards[key]


def exchange(totals: Sequence[Value], combine: str, members: int, stride: int = 1) -> list[Value]:
    """Each value's total over a team of `members` threads that lie `stride` apart; both are powers of two."""
    (thread, threads), end = team(), stride * members
    shuffled = 0 if threads % SUBGROUP else min(end, target().subgroup)
    with current().teamwork():
        totals, stride = _butterfly(totals, combine, stride, shuffled), max(stride, shuffled)
        if stride >= end:
            return totals
        board, left = _board((len(totals), threads), totals[0].dtype), end // stride

        def post(values: Sequence[Value]) -> None:
            for slot, value in enumerate(values):
                board[slot, thread] = value

        def gathered(first: Scalar, count: int, apart: int) -> list[Value]:
            found = ([board[slot, first + n * apart] for n in range(count)] for slot in range(len(totals)))
            return [functools.reduce(_join(combine), values) for values in found]

        post(totals)
        barrier()
        while left > _RADIX:  # The first few members take over from the rest, whose subgroups can idle.
            left //= _RADIX
            for own in below(thread % end, left * stride):
                post(gathered(thread // end * end + own, _RADIX, left * stride))
            barrier()
        return gathered(thread // end * end + thread % stride, left, stride)


def cluster_exchange(totals: Sequence[Value], combine: str, blocks: int, period: int) -> list[Value]:
    """Each value's total over a cluster of `blocks`, in each of which it repeats every `period` threads.

    It needs the feature "cluster_share", and must not be in a loop.
    """
    dtype = totals[0].dtype
    words = [convert(total, dtypes.int32 if dtype.itemsize < 4 else dtype).operand for total in totals]
    shared_out = tuple(Register(dtype_of(word)) for word in words for _ in range(blocks))
    attributes = {"cluster": blocks, "period": period}
    current().statements.append(Op("cluster_share", shared_out, tuple(words), attributes))
    found = [convert(Value(register), dtype) for register in shared_out]
    return [functools.reduce(_join(combine), found[n : n + blocks]) for n in range(0, len(found), blocks)]


def block_reduce(x: Scalar, combine: str = "add") -> Value:
    """The total of `x` over the block, in all its threads."""
    require_own_threads()
    threads = team()[1]
    if threads & (threads - 1):  # An exchange needs a power of two.
        return block_scan(x, combine)[1]
    return exchange([_countable(x, combine)], combine, threads)[0]


def block_scan(x: Scalar, combine: str = "add") -> tuple[Value, Value]:
    """The total of `x` over the threads before this one, and over the whole block.

    Subgroups scan by shuffles. Their totals are then scanned by doubling, in the two rows of a board in turn.
    """
    require_own_threads()
    (thread, threads), join, total = team(), _join(combine), _countable(x, combine)
    group = 1 if threads % SUBGROUP else target().subgroup or 1
    before = nothing = neutral(combine, total.dtype)
    with current().teamwork():
        if group > 1:
            total = subgroup_scan(total, combine)
            before, total = where(lane() > 0, shuffle(total, lane() - 1), nothing), shuffle(total, group - 1)
        groups, own = threads // group, thread // group
        if groups == 1:
            return before, total
        board, steps = _board((2, groups), total.dtype), (groups - 1).bit_length()

        def earlier(step: int, distance: int) -> Value:
            return branch(own >= distance, lambda: board[step % 2, own - distance], lambda: nothing)

        for step in range(steps + 1):
            board[step % 2, own] = total
            barrier()
            total = join(earlier(step, 1 << step), total) if step < steps else board[step % 2, groups - 1]
        return join(earlier(steps, 1), before), total


# Loops


def fold(accumulators: Buffer, combine: str, slots: int, left: int = 1) -> None:
    """Combines all the slots by halves: into the first, or into the first few that are `left`."""
    while slots > left:
        pairs, slots = slots // 2, slots - slots // 2
        for slot in lanes(pairs):
            accumulators[slot] = apply(combine, accumulators[slot], accumulators[slot + slots])


def reduce(items: Iterable[Scalar], combine: str = "add") -> Scalar:
    """The total of a generator's items. Its loops may be run-time ones, and shared out over the block.

    Each lane of each thread has an accumulator: of at least float32 for floats, and int64 for narrow sums.
    """
    builder, join, nested = current(), _join(combine), current().slot is not None
    known: list[Scalar] = []
    accumulators: dict[tuple[int, DType], Buffer] = {}
    with builder.collecting() as statements:
        for x in items:
            place, width = (0, 0) if nested or builder.slot is None else builder.slot
            dtype = _accumulating(combine, natural_dtype(x))
            if builder.statements is statements and not width:
                known.append(convert(x, dtype) if isinstance(x, Value) else x)
                continue
            if (width, dtype) not in accumulators:
                memory = Memory("private", dtype, max(width, 1))
                builder.accumulators.add(memory)
                accumulators[width, dtype] = Buffer(memory, (memory.size,))
            total = accumulators[width, dtype]
            total[place] = join(total[place], x)
    for total in accumulators.values():
        builder.effect("declare", Address(total.memory, 0))
        start = convert(identity(combine, total.dtype), total.dtype)
        builder.effect("store", total.address(0), start.operand, lanes=total.memory.size)
    builder.statements += statements
    partial: list[Scalar] = []
    for (width, _), total in accumulators.items():
        fold(total, combine, extents.bounds(total.memory.size)[1])
        (partial if width else known).append(total[0])
    if partial:
        with builder.within(scheduled=False):
            known.append(block_reduce(functools.reduce(join, partial), combine))
    return functools.reduce(join, known) if known else identity(combine, builder.float)


def _accumulating(combine: str, dtype: DType) -> DType:
    narrow = dtype in dtypes.BITS and dtype.itemsize < 8 and combine in ("add", "multiply")
    return dtypes.int64 if narrow else dtypes.widened(dtype)
