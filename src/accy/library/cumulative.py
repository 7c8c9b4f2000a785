"""Inclusive scans along any axis, by reducing and then scanning.

When there are too few lines to occupy the device, each is cut into chunks. The chunks' totals are reduced and
scanned first, which gives every chunk its start, so that no block ever waits for another. Where GPU
blocks may wait, they tell each other their totals instead, and each element is read just once. So it is
where one block takes many short lines, or a strip of neighbouring ones.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent
from accy.kernel import Scalar, Value, collectives
from accy.kernel.buffers import SUBGROUP
from accy.kernel.hardware import Target
from accy.kernel.schedules import MOST_THREADS, power_of_two
from accy.library import lookback, pieces
from accy.library.family import Descriptor, Family, Instance, Problem, Query, Sink, Source, combines
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# A shorter line gets one lane or thread, even if its own elements are the neighbours in memory.
_CPU_LONG_LINE, _GPU_LONG_LINE = 8, 128
# Lines that a core advances together: a page of each row, with totals that stay in its first cache.
_CPU_COLUMNS, _CPU_LEAST_COLUMNS = 1024, 128
# A GPU thread scans an odd number of neighbours in shared memory, which keeps threads on different banks.
_GPU_THREADS, _GPU_ITEMS = 256, 7
# The loads that a thread with a line of its own has in flight.
_GPU_IN_FLIGHT = 16
# One block scans a strip of this length in the time that it takes to launch the kernels for chunks.
_GPU_SHORT_STRIP = 1024
# A longer line keeps a block of its own busy. Up to so many for each multiprocessor all have one at once.
_GPU_STAGED_LINE, _GPU_RESIDENT_LINES = 256, 32
# The bytes that a GPU moves at a time.
_GPU_SECTOR = 32


@dataclass(frozen=True)
class Scan(Query):
    """A scan along the middle axis of an array of shape `(outer, length, inner)`."""

    combine: str
    dtype: DType
    outer: Extent
    length: Extent
    inner: Extent

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.outer, self.length, self.inner)),)

    results = operands

    @property
    def working(self) -> DType:
        return dtypes.widened(self.dtype)

    def neutral(self) -> Value:
        return collectives.neutral(self.combine, self.working)

    def join(self, earlier: Scalar, later: Scalar) -> Value:
        return k.apply(self.combine, earlier, later)

    @property
    def is_valid(self) -> bool:
        return combines(self.combine, self.dtype)


@dataclass(frozen=True)
class Chunking:
    along: bool
    """Whether lanes or threads lie along a line, or each has a line of its own."""
    chunk: Extent
    chunks: Extent


@dataclass(frozen=True)
class Lines:
    along: bool
    chunk: int | None
    """How long the pieces are that a line is cut into, if it is."""


@dataclass(frozen=True)
class Tiles:
    threads: int
    items: int

    @property
    def size(self) -> int:
        return self.threads * self.items


def _pose(node: Node, x: Node, *, combine: str, axis: int) -> Problem:
    outer, length, inner = extents.size(x.shape[:axis]), x.shape[axis], extents.size(x.shape[axis + 1 :])
    return Problem(Scan(combine, x.dtype, outer, length, inner), [x])


def _cpu_width(query: Scan, target: Target) -> int:
    """The lines that a core advances together: fewer if that gives every core some."""
    each = extents.estimate(query.inner) * extents.estimate(query.outer) // target.cores
    width = min(max(power_of_two(each), _CPU_LEAST_COLUMNS), _CPU_COLUMNS)
    return max(1, min(width, extents.bounds(query.inner)[1]))


def _schedules(query: Scan, target: Target) -> Iterator[Lines]:
    outer, length, inner = map(extents.estimate, (query.outer, query.length, query.inner))
    along = query.inner == 1 and length >= (_GPU_LONG_LINE if target.gpu else _CPU_LONG_LINE)
    if not target.gpu:  # Reading everything twice pays only if most cores would otherwise be idle.
        busy, wanted = outer * -(-inner // _cpu_width(query, target)), target.cores // 2
        chunk = max(64, 2 * pieces.CPU_BLOCK // max(1, inner))
    elif along:
        busy, wanted, chunk = outer, 2 * target.cores, 2 * _GPU_THREADS * _GPU_ITEMS
    else:
        busy, wanted, chunk = outer * inner, _GPU_THREADS * target.cores, 64
    yield Lines(along, None if busy >= wanted or length <= 4 * chunk else chunk)
    yield from (Lines(along, size) for size in (None, chunk, 4 * chunk) if size is None or length > size)
    if query.inner == 1 and outer > 1:
        yield Lines(not along, None)


def _expand(query: Scan, lines: Lines, target: Target, x: Node) -> list[Node]:
    schedule, operands = Chunking(lines.along, query.length, 1), [x]
    if lines.chunk:
        before = extents.maximum(query.length - 1, 0) // lines.chunk
        schedule = Chunking(lines.along, lines.chunk, before + 1)
        leading = build.slice_axis(build.widen(x), 1, 0, before * lines.chunk)
        chunks = build.reshape(leading, (query.outer, before, lines.chunk, query.inner))
        operands.append(p.cumulative(build.reduce(chunks, query.combine, [2]), combine=query.combine, axis=1))
    bodies = (_gpu_across, _gpu_along) if target.gpu else (_cpu_across, _cpu_along)
    body = functools.partial(bodies[schedule.along], query)
    instance = Instance("cumulative", body, schedule, query.results, (1,) * len(operands))
    return build.results(p.custom_call(*operands, instance=instance))


def _single_pass_schedules(query: Scan, target: Target) -> Iterator[Tiles]:
    few_and_long = extents.estimate(query.outer) < 4 * target.cores and extents.estimate(query.length) > 2**13
    if "peek" in target.features and query.inner == 1 and few_and_long:
        large = extents.estimate(query.outer * query.length) >= 2**14 * target.cores
        if large:  # The more that a block has in flight, the less its wait for the others matters.
            yield Tiles(128, 31 if query.working.itemsize <= 4 else 15)
        yield from (Tiles(256, 7), Tiles(128, 15), Tiles(256, 15))


def _expand_single_pass(query: Scan, shape: Tiles, target: Target, x: Node) -> list[Node]:
    boards = lookback.blank_boards(query.outer, extents.ceil_div(query.length, shape.size), query.working)
    results = [*query.results, boards.type]
    return pieces.call(_gpu_single_pass, (query, shape), results, boards, x, buffers=1, updated=1)[:1]


def _staged_schedules(query: Scan, target: Target) -> Iterator[Tiles]:
    slab, itemsize = query.length * query.inner, query.dtype.itemsize
    narrow, usual = extents.at_most(query.inner * itemsize, _GPU_SECTOR - 1), extents.estimate(slab)
    many = extents.estimate(query.outer) > _GPU_RESIDENT_LINES * target.cores
    short = extents.at_most(slab, _GPU_STAGED_LINE if many else _GPU_LONG_LINE - 1)
    if narrow and short and usual * itemsize > _GPU_SECTOR // 2:
        more = usual >= _GPU_LONG_LINE and query.working.itemsize <= 4  # That makes up for a longer wait.
        yield Tiles(128, 16 if more else 8)


def _strip_schedules(query: Scan, target: Target) -> Iterator[Tiles]:
    """For lines too few to have a thread each, if they are short or make a strip for each multiprocessor."""
    outer, length, inner = map(extents.estimate, (query.outer, query.length, query.inner))
    strips = outer * -(-inner // SUBGROUP)
    enough = 4 * strips >= 3 * target.cores or length <= _GPU_SHORT_STRIP
    few = outer * inner < 2 * _GPU_THREADS * target.cores
    if 2 * inner > SUBGROUP and length >= _GPU_LONG_LINE and few and enough:
        items = _GPU_IN_FLIGHT * 4 // max(4, query.working.itemsize)
        most = min(
            power_of_two(length // items) * SUBGROUP, power_of_two(target.cores * MOST_THREADS // strips)
        )
        sizes = (MOST_THREADS, _GPU_THREADS) if target.subgroup else (_GPU_THREADS,)
        yield from (Tiles(min(most, threads), items) for threads in sizes)


def _span(query: Scan, schedule: Chunking, chunk: Scalar) -> tuple[Scalar, Scalar]:
    return k.piece(chunk, schedule.chunk, query.length)


@k.inline
def _start(query: Scan, totals: Source | None, row: Scalar, chunk: Scalar, column: Scalar) -> Value:
    return totals[row, chunk - 1, column] if totals is not None and chunk > 0 else query.neutral()


# GPU kernels


@k.inline
def _gpu_across(query: Scan, schedule: Chunking, out: Sink, x: Source, totals: Source | None = None) -> None:
    for row, chunk, column in k.parallel(query.outer, schedule.chunks, query.inner):
        (first, count), total = _span(query, schedule, chunk), _start(query, totals, row, chunk, column)
        turns, left = divmod(count, _GPU_IN_FLIGHT)
        for start in range(first, first + turns * _GPU_IN_FLIGHT, _GPU_IN_FLIGHT):
            for i, value in [(start + n, x[row, start + n, column]) for n in k.unrolled(_GPU_IN_FLIGHT)]:
                out[row, i, column] = total = query.join(total, value)
        for i in range(first + count - left, first + count):
            out[row, i, column] = total = query.join(total, x[row, i, column])


@k.inline
def _gpu_strips(plan: tuple[Scan, Tiles], out: Sink, x: Source) -> None:
    """A block goes down a strip of neighbouring lines. In each step its subgroups scan a run each."""
    (query, shape), groups = plan, plan[1].threads // SUBGROUP
    row, strip = k.blocks(query.outer, extents.ceil_div(query.inner, SUBGROUP))
    group, lane = k.threads(groups, SUBGROUP)
    length, inner, column = k.lift(query.length), k.lift(query.inner), strip * SUBGROUP + lane
    totals, carry = k.shared((2, groups, SUBGROUP), query.working), query.neutral()
    for step in range(k.lift(extents.ceil_div(query.length, groups * shape.items))):
        places = [(step * groups + group) * shape.items + item for item in k.unrolled(shape.items)]
        loaded = [
            k.convert(x[row, min(i, length - 1), min(column, inner - 1)], query.working) for i in places
        ]
        run = list(itertools.accumulate(loaded, query.join))
        totals[step % 2, group, lane] = run[-1]
        k.barrier()
        before = carry
        for other in k.unrolled(groups):
            carry = query.join(carry, totals[step % 2, other, lane])
            before = k.where(other < group, carry, before)
        for i, total in zip(places, run, strict=True):
            if (i < length) & (column < inner):
                out[row, i, column] = query.join(before, total)


@k.inline
def _gpu_staged(plan: tuple[Scan, Tiles], out: Sink, x: Source) -> None:
    """Short lines pass through shared memory, where threads can both move neighbours and each scan a line."""
    query, shape = plan
    slab, inner = extents.maximum(query.length * query.inner, 1), k.lift(extents.maximum(query.inner, 1))
    together = shape.size // slab
    pitch = k.lift(slab // 2 * 2 + 1)  # An odd pitch spreads slabs over the banks.
    first, count = k.piece(k.blocks(extents.ceil_div(query.outer, together)), together, query.outer)
    t, tile = k.threads(shape.threads), k.shared(2 * shape.size, query.working)
    present = count * k.lift(query.length * query.inner)
    if present > 0:
        places = [
            divmod(min(start + t, present - 1), k.lift(slab))
            for start in k.unrolled(0, shape.size, shape.threads)
        ]
        for (row, i), value in [((row, i), x[first + row, *divmod(i, inner)]) for row, i in places]:
            tile[row * pitch + i] = value
        k.barrier()
        for line in range(t, count * inner, shape.threads):
            (row, column), total = divmod(line, inner), query.neutral()
            for i in range(column, k.lift(slab), inner):
                tile[row * pitch + i] = total = query.join(total, tile[row * pitch + i])
        k.barrier()
        for n, (row, i) in enumerate(places):
            if n * shape.threads + t < present:
                out[first + row, *divmod(i, inner)] = tile[row * pitch + i]


@k.inline
def _gpu_along(query: Scan, schedule: Chunking, out: Sink, x: Source, totals: Source | None = None) -> None:
    typical = extents.estimate(schedule.chunk)
    shape = Tiles(min(_GPU_THREADS, SUBGROUP * -(-typical // (SUBGROUP * _GPU_ITEMS))), _GPU_ITEMS)
    (row, chunk), tile = k.blocks(query.outer, schedule.chunks), k.shared(shape.size, query.working)
    (first, count), carry = _span(query, schedule, chunk), _start(query, totals, row, chunk, 0)
    for done in range(0, count, shape.size):
        place = row, first + done, count - done
        whole = _scan_tile(query, shape, tile, x, *place)
        _write_tile(query, shape, tile, out, carry, *place)
        carry = query.join(carry, whole)


@k.inline
def _gpu_single_pass(plan: tuple[Scan, Tiles], out: Sink, boards: k.Buffer, x: Source) -> None:
    query, shape = plan
    tiles = extents.ceil_div(query.length, shape.size)
    (row, number), tile = k.blocks(query.outer, tiles), k.shared(shape.size, query.working)
    place, carry = (row, *k.piece(number, shape.size, query.length)), k.shared(1, query.working)
    whole = _scan_tile(query, shape, tile, x, *place)
    if k.threads(shape.threads) < SUBGROUP:
        carry[0] = lookback.total_before(pieces.part(boards, row), number, tiles, whole, query.combine)
    k.barrier()
    _write_tile(query, shape, tile, out, carry[0], *place)


def _scan_tile(
    query: Scan, shape: Tiles, tile: k.Buffer, x: Source, row: Scalar, first: Scalar, count: Scalar
) -> Value:
    """Gives its total. In shared memory, threads can both move neighbours and each scan a run."""
    t = k.threads(shape.threads)
    places = [start + t for start in range(0, shape.size, shape.threads)]
    loaded = [x[row, first + k.minimum(i, count - 1), 0] for i in places]
    for i, value in zip(places, loaded, strict=True):
        tile[i] = k.where(i < count, value, query.neutral())
    k.barrier()
    own = [t * shape.items + item for item in range(shape.items)]
    run = list(itertools.accumulate([tile[i] for i in own], query.join))
    before, whole = k.block_scan(run[-1], query.combine)
    for i, total in zip(own, run, strict=True):
        tile[i] = query.join(before, total)
    k.barrier()
    return whole


def _write_tile(
    query: Scan,
    shape: Tiles,
    tile: k.Buffer,
    out: Sink,
    carry: Value,
    row: Scalar,
    first: Scalar,
    count: Scalar,
) -> None:
    for start in range(0, shape.size, shape.threads):
        for i in k.below(start + k.threads(shape.threads), count):
            out[row, first + i, 0] = query.join(carry, tile[i])


# CPU kernels


@k.loop
def _cpu_rows(query: Scan, schedule: Chunking, width: Extent) -> Iterator[tuple[Scalar, ...]]:
    """Shares out `(row, chunk, strip of columns)`, with several rows to a block if they are small."""
    work, strips = schedule.chunk * extents.minimum(width, query.inner), extents.ceil_div(query.inner, width)
    for row, chunk, strip in pieces.cpu_rows(
        query.outer, extents.estimate(work) // 2, schedule.chunks, strips
    ):
        yield row, chunk, strip * width


@k.inline
def _cpu_across(query: Scan, schedule: Chunking, out: Sink, x: Source, totals: Source | None = None) -> None:
    width = _cpu_width(query, k.target())
    lanes = min(k.target().lanes(4), power_of_two(width))
    for row, chunk, left in _cpu_rows(query, schedule, width):
        running = k.local(-(-width // lanes) * lanes, query.working)
        (first, count), columns = _span(query, schedule, chunk), k.minimum(width, k.lift(query.inner) - left)
        for j in k.vectorized(columns, lanes):
            running[j] = _start(query, totals, row, chunk, left + j)
        for i in range(first, first + count):
            for j in k.vectorized(columns, lanes):
                if width < extents.estimate(query.inner):  # The processor would not foresee the next rows.
                    for array in (x, out):
                        array.prefetch((row, i + 1 + _CPU_COLUMNS // width, left + j))
                out[row, i, left + j] = running[j] = query.join(running[j], x[row, i, left + j])


@k.inline
def _cpu_along(query: Scan, schedule: Chunking, out: Sink, x: Source, totals: Source | None = None) -> None:
    """Each vector is scanned in its register, by doubling shifts. Only one op a vector waits for the last."""
    lanes = k.target().lanes(max(4, query.working.itemsize))
    neutral = k.pack([query.neutral()] * lanes)

    def advance(carry: Value, row: Scalar, first: Scalar, count: Scalar) -> Value:
        vector = k.vector_of(
            lambda lane: x[row, first + lane, 0], query.working, lanes, count, query.neutral()
        )
        for step in k.unrolled(lanes.bit_length() - 1):
            earlier = k.permute(neutral, vector, [lanes + lane - (1 << step) for lane in k.unrolled(lanes)])
            vector = query.join(earlier, vector)
        staged = k.local(lanes, query.working)
        staged[0] = query.join(carry, vector)
        for lane in k.lanes(lanes, count):
            out[row, first + lane, 0] = staged[lane]
        return query.join(carry, k.permute(vector, vector, [lanes - 1] * lanes))

    for row, chunk, _ in _cpu_rows(query, schedule, 1):
        (first, count), carry = _span(query, schedule, chunk), _start(query, totals, row, chunk, 0)
        for start, present in pieces.vectors(count, lanes):
            carry = advance(carry, row, first + start, present)


# The family


def _one_kernel(
    name: str, schedules: Callable[..., Iterator[Tiles]], body: Callable[..., None], *example: int
) -> Descriptor:
    def expand(query: Scan, shape: Tiles, target: Target, x: Node) -> list[Node]:
        return pieces.call(body, (query, shape), query.results, x)

    return Descriptor(name, 1, dtypes.ALL, schedules, expand, ["gpu"], Scan("add", dtypes.float32, *example))


_EXAMPLE = Scan("add", dtypes.float32, 1, 2**22, 1)
_CHUNKED = Descriptor("chunked_scan", 1, dtypes.ALL, _schedules, _expand, example=_EXAMPLE)
_SINGLE_PASS = Descriptor(
    "single_pass_scan", 1, dtypes.NUMBERS, _single_pass_schedules, _expand_single_pass, ["gpu"], _EXAMPLE
)
_STAGED = _one_kernel("staged_scan", _staged_schedules, _gpu_staged, 2**18, 17, 1)
_STRIPS = _one_kernel("strip_scan", _strip_schedules, _gpu_strips, 1, 2**12, 2**12)
FAMILY = Family("scan", Scan, {"cumulative": _pose}, [_SINGLE_PASS, _STAGED, _STRIPS, _CHUNKED])
