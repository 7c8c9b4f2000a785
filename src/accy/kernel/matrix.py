"""Matrix instructions, and the asynchronous copies that feed them. Each needs a feature of the Target.

A *warp* is a subgroup of 32 threads, and a *warpgroup* is four warps in a row, starting at a multiple of
four. Their matrices are spread over the threads in *fragments*: of an 8 by 8 matrix of 16-bit elements or
of sums, thread `t` of the warp holds row `t // 4`, columns `2 * (t % 4)` and the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy.base import dtypes
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel.buffers import SUBGROUP, Buffer
from accy.kernel.builder import current, error, target
from accy.kernel.ir import Address, Operand
from accy.kernel.values import Scalar, Value, operand

WARP, WARPGROUP = SUBGROUP, 4 * SUBGROUP

EMULATED = ("copy_async", "warp_product")
"""The features that a CPU runs too, slowly: see `accy.kernel.emulation`."""

TILE_BYTES = 128
"""A swizzled tile has rows this long, and a multiple of 8 rows. Row `r` has its 16-byte piece `p` in place
`p ^ r % 8`, so that columns spread over the banks as well as rows do."""

TILE_WIDTH = TILE_BYTES // 2
"""The same in halves."""


def _require(feature: str) -> None:
    if feature not in target().features and (target().gpu or feature not in EMULATED):
        raise error(f"this needs the feature {feature!r}, which the target lacks")


def _effect(feature: str, name: str, *operands: Operand, **attributes: Any) -> None:
    _require(feature)
    current().effect(name, *operands, **attributes)


def await_kernels() -> None:
    """A kernel's buffers are ready when it starts, unless it says this, once and outside any branch or loop.

    Then it may start while those before it still run, and until here it leaves its buffers alone.
    """
    if "await_kernels" in target().features:
        current().effect("await_kernels")


# Feature "copy_async": each thread copies a few bytes from global to shared memory, past its registers.


def copy_async(to: Address, source: Address, count: int, present: Scalar = True) -> None:
    """Starts to copy `count` elements: 4, 8 or 16 aligned bytes. Unless `present`, it writes zeros."""
    _effect("copy_async", "copy_async", to, source, operand(present, dtypes.bool_), count=count)


def commit_copies() -> None:
    """Makes a group of the copies that this thread has started since the last group. It may be empty."""
    _effect("copy_async", "commit_copies")


def await_copies(pending: int) -> None:
    """Waits for all but this thread's latest `pending` groups. Other threads see them after a barrier."""
    _effect("copy_async", "await_copies", pending=pending)


# Feature "warp_product": a warp multiplies fragments. All its threads must take part.


def subgroup_barrier() -> None:
    """Waits until every thread of the warp is here; each then sees what the others wrote."""
    _effect("warp_product", "subgroup_barrier")


def load_fragments(row: Address, transposed: bool) -> Value:
    """Four 8 by 8 matrices of halves, two lanes each. Thread `8*i + r` gives row `r` of matrix `i`."""
    _require("warp_product")
    return Value(current().value("load_fragments", row.memory.dtype, 8, row, transposed=transposed))


def product_depth(dtype: DType) -> int:
    """The steps of k in one `warp_product`."""
    return 16 if dtype in dtypes.HALVES else 8


def warp_product(a: Value, b: Value, sums: Value) -> Value:
    """`sums + a @ b.T`, where `sums` is 16 by 8: its top fragment, then its bottom one.

    `a` has 16 rows and `b` has 8, each two fragments long; the fragments go down first, then across. One of
    float32 or float64 is 8 by 4, an element to a thread. Float32 operands are rounded to TF32.
    """
    _require("warp_product")
    return Value(current().value("warp_product", sums.dtype, 4, a.operand, b.operand, sums.operand))


# Feature "copy_tile": one thread has the copy engine fetch a whole tile, and a gate tells when it is there.


ALONE = range(1)


@dataclass(frozen=True)
class TileMap:
    handle: Value
    rows: int


def map_tiles(
    start: Address,
    shape: Sequence[Extent],
    strides: Sequence[Extent],
    rows: int,
    tf32: bool = False,
    warp: int | None = None,
) -> TileMap:
    """Describes a stack of matrices, to be copied in swizzled tiles of `rows` rows, maybe rounded to TF32.

    `strides` are those of all axes but the last; they and `start` are multiples of 16 bytes. The three or
    four lengths in `shape` are positive and below 2**31. One warp runs this, and only it may use the map.
    Or all do, on behalf of the one numbered `warp`, which may come before `await_kernels`.
    """
    _require("copy_tile")
    numbers = (operand(x, dtypes.int64) for x in (*shape, *strides))
    handle = current().value("map_tiles", dtypes.uint64, 1, start, *numbers, rows=rows, tf32=tf32, warp=warp)
    return TileMap(Value(handle), rows)


def open_gate(gate: Address, arrivals: int) -> None:
    """Makes a gate of a shared uint64. It ends a phase at every `arrivals` arrivals. A barrier follows."""
    _effect("copy_tile", "open_gate", gate, arrivals=arrivals)


def cluster_barrier(blocks: int) -> None:
    """A barrier for a *cluster*: so many blocks in a row, which run at once. It orders only gates."""
    _effect("copy_tile", "cluster_barrier", cluster=blocks)


def arrive(gate: Address, block: Scalar | None = None) -> None:
    """Counts one arrival at the gate of this block, or at that of a `block` of its cluster."""
    _effect("copy_tile", "arrive", gate, *([] if block is None else [operand(block, dtypes.int32)]))


def await_phase(gate: Address, phase: Scalar) -> None:
    """Waits for the end of a phase: the gate's current one, or the one before. The first is 0; -1 is over."""
    _effect("copy_tile", "await_phase", gate, operand(phase % 2, dtypes.int32))


def copy_tile(
    to: Address, gate: Address, tiles: TileMap, at: Sequence[Scalar], sharers: range = ALONE
) -> None:
    """Starts to copy the tile whose corner is `at`, with zeros beyond the edges; then arrives at `gate`.

    A cluster may be divided into sets of blocks that are spaced like the first, `sharers`. Each of a set
    starts a copy, all get all the tiles, and that makes one arrival in each.
    """
    corner = (operand(x, dtypes.int32) for x in at)
    _effect(
        "copy_tile",
        "copy_tile",
        to,
        gate,
        tiles.handle.operand,
        *corner,
        rows=tiles.rows,
        blocks=len(sharers),
        apart=sharers.step,
    )


# Feature "warpgroup_product": a warpgroup multiplies tiles straight from shared memory.


def warpgroup_product(
    sums: Buffer, a: Address, b: Address, keep: Scalar, k_major: tuple[bool, bool], depth: int | None = None
) -> None:
    """Starts `sums = a @ b.T`, or `+=` if `keep` holds, for 64 rows of `a` and all steps of k, or `depth`.

    A k-major operand is one swizzled tile. Halves may instead be transposed: square swizzled tiles, one after
    another. Float32 is cut off to TF32. `sums` is a local float32 array. In it each warp has 16 rows, as
    `warp_product` has them, for each 8 columns in turn, so that its size says how many rows `b` has.
    """
    depth = depth or TILE_BYTES // a.memory.dtype.itemsize
    operands = Address(sums.memory, 0), a, b, operand(keep, dtypes.bool_)
    _effect("warpgroup_product", "warpgroup_product", *operands, k_major=k_major, depth=depth)


def warpgroup_accumulate(sums: Buffer, a: Value, b: Address) -> None:
    """Starts `sums += a @ b`, where each warp has its 16 rows of `a` in registers, laid out like sums.

    `b` is swizzled tiles one after another, each with all its rows and the next TILE_WIDTH of its columns.
    """
    _effect("warpgroup_product", "warpgroup_accumulate", Address(sums.memory, 0), a.operand, b)


def publish_tiles() -> None:
    """Comes between a thread's own writes or copies to a tile, and the barrier before a product of it."""
    _effect("warpgroup_product", "publish_tiles")


def await_products(sums: Buffer, pending: int) -> None:
    """Waits for all but the latest `pending` products. Only when none is pending may `sums` be read."""
    _effect("warpgroup_product", "await_products", Address(sums.memory, 0), pending=pending)


def keep_registers(count: int, more: bool) -> None:
    """Gives up all but `count` registers a thread, or takes `more`, which another warpgroup gave up."""
    _effect("warpgroup_product", "keep_registers", count=count, more=more)


# Feature "vendor_product": the library of the card's maker does a whole product.

VENDOR_ROOM = 32 * 2**20
"""The bytes that it needs to work in."""


class Stack(NamedTuple):
    """Matrices that are `spacing` elements apart, and whose dense rows or columns are `pitch` apart."""

    shape: tuple[int, ...]
    spacing: int
    pitch: int
    by_columns: bool


def vendor_product(arrays: Sequence[Address], stacks: Sequence[Stack], tf32: bool) -> None:
    """`out = a @ b`, as a kernel's only statement. `arrays` are these three and the room, at fixed places."""
    _effect("vendor_product", "vendor_product", *arrays, stacks=tuple(stacks), tf32=tf32)
