"""What a target lacks, made of shared memory and barriers: subgroups, asynchronous copies, warp products."""

from collections.abc import Callable
from typing import Any

from accy.base import dtypes
from accy.kernel import ir
from accy.kernel.buffers import SUBGROUP, Buffer, barrier, shared
from accy.kernel.builder import Builder, current
from accy.kernel.control import branch
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Block, Kernel, Op
from accy.kernel.schedules import team
from accy.kernel.values import Scalar, Value, convert, fma, pack


def emulate(kernel: Kernel, target: Target) -> Kernel:
    def replaced(op: Op) -> Block:
        if op.name not in _EMULATIONS:
            return (op,)
        builder.location = op.location
        with builder.collecting() as statements:
            operands = (x if isinstance(x, Address) else Value(x) for x in op.operands)
            result = _EMULATIONS[op.name](*operands, **op.attributes)
            if op.results:
                builder.define(op.results[0], result.operand)
        return tuple(statements)

    if not any(op.name in _EMULATIONS for op in ir.ops(kernel.body)):
        return kernel
    with Builder.resuming(kernel, target, "e") as builder:
        builder.statements += ir.with_ops(kernel.body, replaced)
    return builder.kernel()


def _posted(x: Value) -> Callable[[Scalar, int], Value]:
    """A function that gives a lane of `x` as any thread of the subgroup has it."""
    thread, threads = team()
    boards, key = current().boards, (x.lanes, x.dtype)
    board = boards[key] = boards.get(key) or shared((threads, x.lanes), x.dtype)
    board[thread, 0] = x
    barrier()
    return lambda source, lane: board[thread // SUBGROUP * SUBGROUP + source, lane]


def _collected(result: Value) -> Value:
    """No thread may post again before all have read."""
    barrier()
    return result


def _elements(address: Address, count: int) -> Buffer:
    return Buffer(address.memory, (count,), address.offset)


def _shuffle(x: Value, source: Value) -> Value:
    return _collected(_posted(x)(source & (SUBGROUP - 1), 0))


def _ballot(holds: Value) -> Value:
    votes = _posted(holds.astype(dtypes.uint32))
    return _collected(convert(sum(votes(source, 0) << source for source in range(SUBGROUP)), dtypes.uint32))


def _copy_async(to: Address, source: Address, present: Value, count: int) -> None:
    zeros = pack([convert(0, to.memory.dtype)] * count)
    _elements(to, count)[0] = branch(
        present, lambda: _elements(source, count).vector(0, count), lambda: zeros
    )


def _load_fragments(row: Address, transposed: bool) -> Value:
    rows, (down, pair) = _posted(_elements(row, 8).vector(0, 8)), divmod(team()[0] % SUBGROUP, 4)
    places = [
        (matrix, (down, 2 * pair + n)[:: -1 if transposed else 1]) for matrix in range(4) for n in range(2)
    ]
    return _collected(pack([rows(8 * matrix + i, j) for matrix, (i, j) in places]))


def _warp_product(a: Value, b: Value, sums: Value) -> Value:
    """`accy.kernel.matrix` gives the layout of the fragments."""
    if a.dtype == dtypes.float32:  # Rounded to TF32.
        a, b = (((x.bitcast(dtypes.uint32) + 0x1000) & 0xFFFFE000).bitcast(dtypes.float32) for x in (a, b))
    left, right, each = _posted(a.astype(sums.dtype)), _posted(b.astype(sums.dtype)), b.lanes // 2
    row, pair = divmod(team()[0] % SUBGROUP, 4)
    totals = []
    for down, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        totals.append(sums[2 * down + column])
        for step in range(8 * each):
            across, holder, n = step // (4 * each), step // each % 4, step % each
            x = left(4 * row + holder, (2 * across + down) * each + n)
            totals[-1] = fma(x, right(4 * (2 * pair + column) + holder, across * each + n), totals[-1])
    return _collected(pack(totals))


_EMULATIONS: dict[str, Callable[..., Any]] = {
    "shuffle": _shuffle,
    "ballot": _ballot,
    "subgroup_barrier": barrier,
    "copy_async": _copy_async,
    "commit_copies": lambda: None,
    "await_copies": lambda pending: None,
    "load_fragments": _load_fragments,
    "warp_product": _warp_product,
}
