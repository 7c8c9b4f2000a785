"""Does a reduction in two steps where one would leave cores idle, or would read its operand once more."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from accy.base import dtypes, extents
from accy.base.elementwise import identity
from accy.base.extents import Extent, Shape, ceil_div, estimate
from accy.compiler.indexing import MOST_CHANNELS, SHORT_RUN
from accy.compiler.seams import Seams
from accy.kernel.hardware import STREAMS, Target
from accy.kernel.schedules import power_of_two
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.primitives import Axes
from accy.tensor.program import Program

# A second step pays once it leaves blocks with so many elements each. It may as well have more, smaller ones.
_WORTH_A_STEP, _WORTH_A_BLOCK = 2**15, 2**13

# Parts start at multiples of `_ALIGNED`, which suits any vector. A GPU thread's has at most `_VECTOR` lanes.
_ALIGNED, _VECTOR = 64, 8

# Rows shorter than this do not fill a vector.
_NARROW = 16

# The total of each run between seams is stored if there are at most so many, or if a run is so long.
_MOST_RUNS, _LONG_RUN = 2**16, 256

# From this many elements on, a GPU or a CPU core no longer finds them in its cache.
_UNCACHED_ON_GPU, _UNCACHED_ON_CPU = 6 * 2**20, 2**19

# Neighbouring results for one block: a GPU's sector, or enough to stream from memory on a GPU and on a CPU.
_SECTOR, _STREAMED_TOGETHER, _CPU_TOGETHER = 8, 128, 4096

# A split aims at so many blocks for each core, but leaves each part at least `_SHORTEST` long.
_CPU_BLOCKS, _GPU_BLOCKS, _SHORTEST = 4, 8, 16

# Between two sweeps, the registers of a usual GPU block hold so many elements, and those of the largest so
# many. A strip of columns that is held has at least `_HELD_TOGETHER`. A CPU core's cache holds the last.
_HELD_BY_BLOCK, _MOST_HELD, _HELD_TOGETHER, _HELD_BY_CORE = 2**13, 2**15, 32, 2**16

# A band's row and totals must stay at hand. So many columns fill a multiprocessor's registers, and each takes
# up to so many bytes of a core's cache.
_LONGEST_BANDED, _BANDED_BYTES = 2**13, 32

# With fewer rows in a band, storing its totals would cost much of what it saves. With more, rounding errors
# would add up.
_LOWEST_BAND, _HIGHEST_BAND = 12, 128


def band_height(rows: Extent, length: Extent, target: Target) -> int:
    """How many rows at a time a kernel that reduces them should total by columns too, or 0."""
    longest = _LONGEST_BANDED if target.gpu else target.shared_bytes // _BANDED_BYTES
    suits = estimate(length) >= _ALIGNED and extents.bounds(length)[1] <= longest
    if not suits or _is_cached(rows * length, target):
        return 0
    teams = target.cores * (longest // power_of_two(estimate(length)) if target.gpu else _CPU_BLOCKS)
    height = -(-estimate(rows) // teams)
    waves = -(-height // _HIGHEST_BAND)
    return max(_LOWEST_BAND, -(-height // waves))


def _is_cached(size: Extent, target: Target) -> bool:
    return estimate(size) < (_UNCACHED_ON_GPU if target.gpu else _UNCACHED_ON_CPU)


def _has_misaligned_rows(shape: Shape, target: Target) -> bool:
    """A GPU reads such rows in whole vectors only if each is reduced by itself."""
    misaligned = extents.multiple(shape[-1]) % _VECTOR != 0 and estimate(shape[-1]) >= _NARROW
    return target.gpu and misaligned and not _is_cached(extents.size(shape), target)


@dataclass(frozen=True)
class _Cut:
    """Of the `reduced` axes of `shape`, `axis` is cut into `count` parts of `length`, and a rest."""

    shape: Shape
    reduced: Axes
    axis: int
    count: Extent
    length: Extent
    rest: Extent

    @property
    def within(self) -> Axes:
        """The axes that the first step reduces."""
        return tuple(axis + (axis >= self.axis) for axis in self.reduced)

    @property
    def across(self) -> int:
        """The axis that the second step reduces."""
        return self.axis - self.reduced.index(self.axis)

    def parts(self, x: Node) -> Node:
        body = build.slice_axis(build.reshape(x, self.shape), self.axis, 0, self.count * self.length)
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        return build.reshape(body, (*before, self.count, self.length, *after))

    def partial(self, x: Node, combine: str) -> Node:
        return build.reduce(self.parts(x), combine, self.within)

    def spread(self, partial: Node, parts: Node) -> Node:
        """Each part's value at all its places."""
        return build.broadcast(partial, parts.shape, p.other_axes(parts.ndim, self.within))

    def in_each_part(self, steady: Node) -> Node:
        """The value in each part of a broadcast that does not vary along the reduced axes."""
        kept = [n for axis, n in enumerate(self.shape) if axis not in self.reduced]
        shape = [*kept[: self.across], self.count, *kept[self.across :]]
        one_each = build.reshape(steady.operands[0], kept)
        return build.broadcast(one_each, shape, p.other_axes(len(shape), (self.across,)))

    def total(self, partial: Node, x: Node, combine: str) -> Node:
        """The rest of `x` skips the first step, which so needs no masks."""
        whole = self.count * self.length
        rest = build.slice_axis(build.reshape(x, self.shape), self.axis, whole, self.rest)
        rest = build.reduce(rest, combine, [axis for axis in self.reduced if axis != self.axis])
        return build.reduce(p.concatenate(partial, rest, axis=self.across), combine, [self.across])


class Splitter:
    """It goes by what else the programs that it has been shown do with arrays of the same shape."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.swept: set[Shape] = set()
        """The count and length of the rows of each reduction over the last axes."""
        self.stretched: set[tuple[Extent, Shape]] = set()
        """The size of each array that is broadcast, and to which shape."""
        self.seen: set[tuple[Node, str, Axes]] = set()
        self.seams = Seams()

    def survey(self, program: Program) -> None:
        for node in program.nodes:
            if node.op == "reduce" and node.params["axes"][0] == node.ndim:
                self.swept.add((node.type.size, extents.size(node.operands[0].shape[node.ndim :])))
            elif node.op == "broadcast":
                self.stretched.add((node.operands[0].type.size, node.shape))

    def reduce(self, x: Node, combine: str, axes: Axes) -> Node:
        """`reduce(x, combine, axes)`, in one step or several."""
        self.seen.add((x, combine, axes))
        total = self.in_steps(x, combine, axes)
        return p.reduce(x, combine=combine, axes=axes) if total is None else build.convert(total, x.dtype)

    def in_steps(self, x: Node, combine: str, axes: Axes) -> Node | None:
        (shape, inner), wide, target = _merged(x.shape, axes), build.widen(x), self.target
        axis = max(inner, key=lambda axis: estimate(shape[axis]))
        length, row = shape[axis], extents.size(shape[inner[-1] + 1 :])
        revisited = (extents.size(p.lengths(x, p.other_axes(x.ndim, axes))), x.shape) in self.stretched
        is_narrow = 1 < estimate(row) < _NARROW and (target.gpu or row not in range(MOST_CHANNELS + 1))
        if inner == (0,) and (length, row) in self.swept and (height := band_height(length, row, target)):
            return self.reduce(_bands(build.reshape(wide, shape), combine, height), combine, inner)
        if not target.gpu and (side := _side_to_cut(x, axes)):
            lines = (build.slice_axis(wide, side, i, 1) for i in range(estimate(x.shape[side])))
            return p.concatenate(*(self.reduce(y, combine, axes) for y in lines), axis=side - len(axes))
        parts = _parts(shape, inner, axis, revisited, target)
        is_cut_finely = len(inner) == 1 and estimate(row) < _NARROW and parts is not None
        if is_cut_finely and not target.gpu and (run := self.run_to_keep(x, length, row)) is not None:
            return self.by_runs(x, combine, axes, run, revisited)
        if len(inner) == 1 and is_narrow and estimate(length) >= _SHORTEST * _ALIGNED:
            # Narrow rows are laid end to end, `_ALIGNED` at a time, and reduced as long ones first.
            cut = _Cut(shape, inner, axis, length // _ALIGNED, _ALIGNED, length % _ALIGNED)
            return cut.total(self.reduce(cut.parts(wide), combine, inner), wide, combine)
        if len(inner) > 1 and row == 1 and not revisited and _has_misaligned_rows(shape, target):
            return self.reduce(build.reduce(wide, combine, axes[-1:]), combine, axes[:-1])
        return self.through(_Cut(shape, inner, axis, *parts), x, combine, axes) if parts else None

    def run_to_keep(self, x: Node, length: Extent, row: Extent) -> Extent | None:
        """Of `length` terms, how many lie between the seams at which parts should begin, if there are any."""
        runs = [n for n in self.seams.runs(x, row) if extents.exact_quotient(length, n) not in (None, 1)]
        written_out = [run for run in runs if run in range(SHORT_RUN + 1)]
        return max(written_out or runs, key=lambda run: (estimate(run), str(run)), default=None)

    def by_runs(self, x: Node, combine: str, axes: Axes, run: Extent, revisited: bool) -> Node | None:
        """Keeps each `run` of terms whole. A part that began inside one would divide to find each term."""
        first, count = axes[0], extents.exact_quotient(extents.size(p.lengths(x, axes)), run)
        assert count is not None
        shape = (*x.shape[:first], count, run, *x.shape[axes[-1] + 1 :])
        if estimate(count) <= _MOST_RUNS or estimate(run) >= _LONG_RUN or run in range(SHORT_RUN + 1):
            totals = self.reduce(build.reshape(build.widen(x), shape), combine, (first + 1,))
            return self.reduce(totals, combine, (first,))
        parts = _parts(shape, inner := (first, first + 1), first, revisited, self.target)
        return self.through(_Cut(shape, inner, first, *parts), x, combine, axes) if parts else None

    def through(self, cut: _Cut, x: Node, combine: str, axes: Axes) -> Node:
        wide, by_parts = build.widen(x), self.by_parts(x, axes) if combine == "add" else None
        partial = by_parts(cut, *x.operands[0].operands) if by_parts else cut.partial(wide, combine)
        return cut.total(partial, wide, combine)

    def by_parts(self, x: Node, axes: Axes) -> Callable[[_Cut, Node, Node], Node] | None:
        """If `x` is exp(a - c) after the maximum of `a`, or (a - c)² after its sum: how parts can sum it."""
        squares = x.op == "multiply" and x.operands[0] is x.operands[1]
        if not (squares or x.op == "exp") or x.operands[0].op != "subtract" or x.dtype in dtypes.HALVES:
            return None
        a, c = x.operands[0].operands
        if x.dtype not in dtypes.FLOATS or c.op != "broadcast" or {*c.params["axes"]} & {*axes}:
            return None
        if c.operands[0].type.size != extents.size(p.lengths(x, p.other_axes(x.ndim, axes))):
            return None
        if (a, "add" if squares else "maximum", axes) not in self.seen:
            return None
        return _squares_by_parts if squares else _exponentials_by_parts


def _side_to_cut(x: Node, axes: Axes) -> int | None:
    """If `x` is many narrow outer products, their shorter axis. Lanes can take their lines, but not them."""
    down, across = x.ndim - 2, x.ndim - 1
    if axes[-1] != down - 1 or x.shape[across] not in range(_NARROW) or 1 in x.shape[down:]:
        return None
    spread = (y.params["axes"] for y in x.operands if y.op == "broadcast")
    is_outer = any(axes[-1] in kept and (down in kept) != (across in kept) for kept in spread)
    is_long = estimate(extents.size(p.lengths(x, axes))) >= _ALIGNED
    short = [side for side in (down, across) if x.shape[side] in range(1, MOST_CHANNELS + 1)]
    return (
        min(short, key=lambda side: estimate(x.shape[side]), default=None) if is_outer and is_long else None
    )


def _merged(shape: Shape, axes: Axes) -> tuple[Shape, Axes]:
    """The same with the reduced axes as one, if they are neighbours."""
    first, end = axes[0], axes[-1] + 1
    if len(axes) != end - first:
        return shape, axes
    return (*shape[:first], extents.size(shape[first:end]), *shape[end:]), (first,)


def _bands(x: Node, combine: str, height: int) -> Node:
    """The totals of each band of rows. The last is padded, so that one kernel can serve them all."""
    count = ceil_div(x.shape[0], height)
    padded = build.pad_axis(x, 0, 0, count * height, identity(combine, x.dtype))
    return build.reduce(build.reshape(padded, (count, height, *x.shape[1:])), combine, [1])


def _exponentials_by_parts(cut: _Cut, a: Node, c: Node) -> Node:
    """Each part's sum of exp(a - c), from that of exp(a - its own maximum), which need not wait for `c`."""
    parts, top = cut.parts(a), cut.partial(a, "maximum")
    finite = build.elementwise("less", build.elementwise("abs", top), identity("minimum", a.dtype))
    exponentials = build.elementwise("exp", parts - cut.spread(build.where(finite, top, 0), parts))
    return build.reduce(exponentials, "add", cut.within) * build.elementwise("exp", top - cut.in_each_part(c))


def _squares_by_parts(cut: _Cut, a: Node, c: Node) -> Node:
    """Each part's sum of (a - c)², from the deviations from its own mean, which need not wait for `c`."""
    parts = cut.parts(a)
    total = build.reduce(parts, "add", cut.within)
    count = build.full_like(total, extents.size(p.lengths(parts, cut.within)))
    mean = total / build.elementwise("maximum", count, 1)
    deviations, gap = parts - cut.spread(mean, parts), mean - cut.in_each_part(c)
    squares, excess = (build.reduce(x, "add", cut.within) for x in (deviations * deviations, deviations))
    return squares + gap * (2 * excess + count * gap)


def _parts(shape: Shape, axes: Axes, axis: int, revisited: bool, target: Target) -> Shape | None:
    """The count, length and rest of the parts of `axis`, if any. A `revisited` array is swept again."""
    row, terms = estimate(extents.size(shape[axes[-1] + 1 :])), extents.size([shape[a] for a in axes])
    length, cached = shape[axis], _is_cached(extents.size(shape), target)
    unit = 1 if row > 1 or axis != axes[-1] else _VECTOR if target.gpu else _ALIGNED
    if revisited and not cached:
        strip = estimate(terms) * min(row, _HELD_TOGETHER if target.gpu else _CPU_TOGETHER)
        # A strip of columns is slow in the largest blocks.
        held = _MOST_HELD * target.cluster // min(row, 2)
        if not target.gpu:  # Columns gain from parts only once they outgrow the shared cache.
            held = 2 * (_HELD_BY_CORE if row == 1 else _UNCACHED_ON_CPU)
        if strip > held:
            each = estimate(length) * (_HELD_BY_BLOCK if target.gpu else _HELD_BY_CORE) // strip
            each = _divisor_near(length, max(1, each // unit), unit) * unit
            return length // each, each, length % each
        if target.gpu:
            return None
    results = estimate(extents.size([n for a, n in enumerate(shape) if a not in axes]))
    # A block takes neighbouring results `together`. With `enough` blocks, the machine is busy as it is.
    cores, fewest = target.cores, 3 if target.gpu else 1
    enough: float = 2 * cores if cores > 1 else 1
    if not target.gpu:
        together = _CPU_TOGETHER
    elif row > 1 and not cached:
        together = _STREAMED_TOGETHER
    else:  # A cluster can do what so few parts would.
        together, enough, fewest = _SECTOR, cores / 2 / target.cluster, max(fewest, target.cluster)
    together = max(1, min(row, together))
    blocks = max(1, -(-results // together))
    wanted = 1 if blocks >= enough else (_GPU_BLOCKS if target.gpu else _CPU_BLOCKS) * cores // blocks
    if wanted > 1 and row == 1 and not target.gpu and not _is_cached(extents.size(shape) // 4, target):
        wanted *= STREAMS  # A block reads so many parts side by side.
    most = extents.minimum(wanted, length // max(_SHORTEST, unit))
    if extents.at_most(extents.minimum(most, terms * together // _WORTH_A_STEP), fewest):
        return None
    count = extents.maximum(extents.minimum(most, terms * together // _WORTH_A_BLOCK), 1)
    count = _divisor_near(length, count, unit) if isinstance(count, int) else count
    return count, length // (count * unit) * unit, length % (count * unit)


def _divisor_near(length: Extent, most: int, unit: int) -> int:
    """`most`, or a somewhat smaller number that leaves no rest of `length`, taken `unit` at a time."""
    return next((n for n in range(most, most // 2, -1) if length % (n * unit) == 0), most)
