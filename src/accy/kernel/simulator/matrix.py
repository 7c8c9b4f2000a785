"""The meaning of the ops in `accy.kernel.matrix`.

What is asynchronous does its harm as early, and its good as late, as it may: a copy spoils its destination
when it starts and delivers when it is awaited, and a product reads its tiles only when it is awaited.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accy.base import dtypes
from accy.kernel.ir import Address, Op
from accy.kernel.matrix import TILE_BYTES, TILE_WIDTH, WARP, WARPGROUP, product_depth
from accy.kernel.simulator.lockstep import Lockstep

Action = Callable[[], None]


@dataclass
class _Gate:
    needed: int
    arrivals: float = 0
    deliveries: list[Action] = field(default_factory=list)

    def has_ended(self, parity: int) -> bool:
        return self.arrivals // self.needed % 2 != parity


class MatrixLockstep(Lockstep):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.copies: list[list[Action]] = [[]]
        self.products: list[Action] = []
        self.maps: list[tuple[Address, list[np.ndarray], bool]] = []
        self.gates: dict[tuple[object, ...], _Gate] = {}
        self.backlog: defaultdict[int, deque[Callable[[], bool]]] = defaultdict(deque)
        """For each producer thread, what it will do once a gate lets it. Each says whether it is done."""

    def each(self, x: np.ndarray, every: int = 1) -> np.ndarray:
        """A scalar in each active thread, or in the first of `every` so many."""
        return self.spread(x)[self.active][::every]

    def positions(self, address: Address, block: Any = None) -> np.ndarray:
        """Where a shared address is among the blocks' copies: in its own, or in a `block` of its cluster."""
        slots = self.slots if block is None else self.slots - self.slots % self.kernel.cluster + block
        return self.index(address.offset) + self.size(address.memory) * slots

    def await_kernels(self, op: Op) -> None:
        """Simulated kernels run one after another."""

    # Copies by threads

    def copy_async(self, op: Op, to: Address, source: Address, present: np.ndarray) -> None:
        count = op.attributes["count"]
        if any((self.each(self.index(address.offset)) % count).any() for address in (to, source)):
            self.fail(int(self.active.argmax()), f"copies {count} elements that are not aligned")
        values, taking_part = self.load(op, source, present, count), self.spread(self.active, count)
        offsets = self.offsets(op, to, count)

        def write(arrived: bool) -> None:
            with self.access("writes", to.memory, offsets, taking_part) as (cells, access):
                cells.write(access, values[taking_part])
                assert cells.written is not None
                cells.written[access.at] *= arrived

        write(arrived=False)
        self.copies[-1].append(functools.partial(write, arrived=True))

    def commit_copies(self, op: Op) -> None:
        self.copies.append([])

    def await_copies(self, op: Op) -> None:
        while len(self.copies) > op.attributes["pending"] + 1:
            for deliver in self.copies.pop(0):
                deliver()

    # Products by warps

    def subgroup_barrier(self, op: Op) -> None:
        self.converged(op, WARP)
        self.epochs = self.epochs + self.active

    def load_fragments(self, op: Op, row: Address) -> np.ndarray:
        self.converged(op, WARP)
        matrices = self.load(op, row, lanes=8).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if op.attributes["transposed"] else matrices
        return matrices.reshape(-1, 4, WARP, 2).swapaxes(1, 2).reshape(-1, 8)

    def warp_product(self, op: Op, a: np.ndarray, b: np.ndarray, sums: np.ndarray) -> np.ndarray:
        self.converged(op, WARP)
        depth = product_depth(a.dtype)

        def whole(x: np.ndarray, down: int) -> np.ndarray:
            x = np.ascontiguousarray(self.spread(x, x.shape[1]))
            x = _as_tf32(x) if x.dtype == dtypes.float32 else x
            fragments = x.astype(sums.dtype).reshape(-1, 8, 4, 2, down, depth // 8)
            return fragments.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 8 * down, depth)

        return sums + _as_fragments(whole(a, 2) @ whole(b, 1).swapaxes(1, 2))

    # Copies by the copy engine

    def map_tiles(self, op: Op, start: Address, *numbers: np.ndarray) -> np.ndarray:
        self.converged(op, WARP)
        given = [self.spread(x) for x in (self.index(start.offset), *numbers)]
        self.maps.append((start, given, op.attributes["tf32"]))
        return np.array([[len(self.maps) - 1]], dtypes.uint64)

    def gate_keys(self, gate: Address, block: Any = None) -> list[tuple[object, ...]]:
        return [(gate.memory, at) for at in self.each(self.positions(gate, block))]

    def open_gate(self, op: Op, gate: Address) -> None:
        self.gates.update((key, _Gate(op.attributes["arrivals"])) for key in self.gate_keys(gate))

    def cluster_barrier(self, op: Op) -> None:
        self.barrier(op)

    def arrive(self, op: Op, gate: Address, block: np.ndarray | None = None) -> None:
        for key in self.gate_keys(gate, block):
            self.gates[key].arrivals += 1
        self.catch_up()

    def catch_up(self) -> None:
        for actions in self.backlog.values():
            while actions and actions[0]():
                actions.popleft()

    def await_phase(self, op: Op, gate: Address, parity: np.ndarray) -> None:
        """A thread that is alone in its block is a producer: it runs ahead, and its effects queue up."""
        rows, keys = self.each(self.rows), self.gate_keys(gate)
        alone = len(set(rows // self.kernel.threads)) == len(rows)
        waiting = dict(zip(zip(keys, self.each(parity), strict=True), rows, strict=True))
        for (key, wanted), row in waiting.items():
            state = self.gates[key]
            if alone:
                self.backlog[row].append(functools.partial(state.has_ended, wanted))
            elif not state.has_ended(wanted):
                self.fail(row, "waits for a phase that nothing ends")
            while not alone and state.deliveries:
                state.deliveries.pop()()
        self.catch_up()

    def copy_tile(self, op: Op, to: Address, gate: Address, handle: np.ndarray, *corner: np.ndarray) -> None:
        start, numbers, tf32 = self.maps[handle.item()]
        source, cells, rows = self.memories[start.memory], self.memories[to.memory], op.attributes["rows"]
        blocks, width = op.attributes["blocks"], TILE_BYTES // start.memory.dtype.itemsize

        def begin(row: int, state: _Gate, position: int, *at: int) -> bool:
            given: list[Any] = [x[row, 0] for x in numbers]
            first, *rest = given
            down, across = at[-2] + np.arange(rows)[:, None], at[-1] + np.arange(width)
            index: list[Any] = [*at[:-2], down, across]
            inside, offsets, tile = np.ones((rows, width), bool), first, position + _swizzled(rows, width)
            for i, length, stride in zip(index, rest, [*rest[len(at) :], 1], strict=False):
                inside, offsets = inside & (i >= 0) & (i < length), offsets + i * stride
            values = np.zeros(inside.shape, source.data.dtype)
            values[inside] = source.data[offsets[inside]]
            assert cells.written is not None
            cells.data[tile], cells.written[tile] = np.nan, cells.whole
            state.deliveries.append(lambda: cells.data.put(tile, _as_tf32(values) if tf32 else values))
            state.arrivals += 1 / blocks
            return True

        apart, rank = op.attributes["apart"], self.slots % self.kernel.cluster
        for block in (rank + (i - rank // apart % blocks) * apart for i in range(blocks)):
            keys, places = self.gate_keys(gate, block), map(self.each, (self.positions(to, block), *corner))
            for row, key, *place in zip(self.each(self.rows), keys, *places, strict=True):
                self.backlog[row].append(functools.partial(begin, row, self.gates[key], *place))
        self.catch_up()

    # Products by warpgroups

    def tiles(self, first: Address, count: int, rows: int) -> Callable[[], np.ndarray]:
        """Reads, when called, so many swizzled tiles side by side for each warpgroup."""
        at = self.each(self.positions(first), WARPGROUP)[:, None, None] + np.hstack(
            np.split(_swizzled(count * rows, TILE_BYTES // first.memory.dtype.itemsize), count)
        )
        return lambda: self.memories[first.memory].data[at].astype(dtypes.float32)

    def start_product(self, op: Op, sums: Address, product: Callable[[], np.ndarray], kept: Any) -> None:
        self.converged(op, WARPGROUP)
        count, totals = self.size(sums.memory), self.memories[sums.memory]
        at = self.each(self.rows)[:, None] * count + np.arange(count)

        def finish() -> None:
            found = _as_fragments(product().reshape(-1, 16, 2 * count))
            totals.data[at] = found + np.where(kept, totals.data[at], 0)
            assert totals.written is not None
            totals.written[at] = totals.whole

        self.products.append(finish)

    def warpgroup_product(self, op: Op, sums: Address, a: Address, b: Address, keep: np.ndarray) -> None:
        def by_step(tile: Address, length: int, k_major: bool) -> Callable[[], np.ndarray]:
            read = self.tiles(tile, *((1, length) if k_major else (length // TILE_WIDTH, TILE_WIDTH)))
            return lambda: _as_tf32(read().mT if k_major else read(), 0)[:, : op.attributes["depth"]]

        left, right = map(by_step, (a, b), (64, 2 * self.size(sums.memory)), op.attributes["k_major"])
        self.start_product(op, sums, lambda: left().mT @ right(), self.each(keep)[:, None])

    def warpgroup_accumulate(self, op: Op, sums: Address, a: np.ndarray, b: Address) -> None:
        columns, depth = 2 * self.size(sums.memory), 2 * a.shape[1]
        fragments = self.spread(a, depth // 2)[self.active[:, 0]].reshape(-1, 8, 4, depth // 8, 2, 2)
        left = fragments.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 64, depth).astype(dtypes.float32)
        right = self.tiles(b, -(-columns // TILE_WIDTH), depth)
        self.start_product(op, sums, lambda: left @ right()[..., :columns], True)

    def publish_tiles(self, op: Op) -> None:
        """Simulated products read the same memory as the threads do."""

    def await_products(self, op: Op, sums: Address) -> None:
        while len(self.products) > op.attributes["pending"]:
            self.products.pop(0)()

    def keep_registers(self, op: Op) -> None:
        self.converged(op, WARPGROUP)


def _as_fragments(matrices: np.ndarray) -> np.ndarray:
    """Each warp's 16 rows of sums, as a row of lanes for each thread."""
    warps, _, columns = matrices.shape
    return matrices.reshape(warps, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(-1, columns // 2)


def _as_tf32(x: np.ndarray, half: int = 0x1000) -> np.ndarray:
    """Rounded, or with no `half` of the last place added, cut off."""
    return ((x.view(dtypes.uint32) + half) & 0xFFFFE000).view(dtypes.float32)


def _swizzled(rows: int, width: int) -> np.ndarray:
    """Where each element of a swizzled tile is stored."""
    row = np.arange(rows)[:, None]
    return row * width + (np.arange(width) ^ row % 8 * (width // 8))
