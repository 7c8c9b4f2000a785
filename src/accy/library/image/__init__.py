"""Filters on the two neighbouring axes of an image."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Extent, estimate
from accy.kernel.hardware import Target
from accy.library.family import Descriptor, Family, Instance, Problem, Query
from accy.library.image import filters, gpu, picking, separable
from accy.library.image.separable import MOST_CHANNELS, Tiling
from accy.library.image.task import Task
from accy.library.windows import GPU_THREADS
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.primitives import Axes

FUNCTIONS = ("resize", "gaussian_blur")

# Rows enough for most of a band's lanes.
_FEWEST_ROWS = 4
# Up to so many taps, a shifted load for each costs less than two transposes.
_LONGEST_SLIDING = 11
# From so many old elements for each new pixel, of bytes or of floats, a CPU loads just those that it needs.
_WORTH_GATHERING = 8, 5
# A GPU does so once it shrinks by this much.
_WORTH_GATHERING_ON_A_GPU = 1.5
# The old pixels that one new one may be gathered from.
_MOST_GATHERED = 4


@dataclass(frozen=True)
class Image(Query):
    """One of FUNCTIONS, on an array of shape `(batch, height, width, channels)`.

    `values` are the new height and width, or the standard deviations along them.
    """

    function: str
    dtype: DType
    batch: Extent
    height: Extent
    width: Extent
    channels: Extent
    values: tuple[Any, Any]
    antialias: bool = False

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.batch, self.height, self.width, self.channels)),)

    @property
    def results(self) -> tuple[Type, ...]:
        size = self.values if self.function == "resize" else (self.height, self.width)
        return (Type(self.dtype, (self.batch, *size, self.channels)),)

    @property
    def is_valid(self) -> bool:
        return self.function in FUNCTIONS and len(self.values) == 2


@dataclass(frozen=True)
class TransposedImage(Image):
    """The gradient of a filter. For "resize", `values` are the height and width that it was resized from."""


@dataclass(frozen=True)
class Bands:
    kernel: str
    """The name of a function in `separable`."""
    rows: int
    elements: int
    """About how many of each row a block holds."""
    run: int
    lanes: int = 1


def _pose(
    node: Node,
    x: Node,
    *_tables: Node,
    name: str,
    axes: Axes,
    values: tuple[Any, ...],
    antialias: bool = False,
    transposed: bool = False,
    batched: tuple[Any, ...] = (),
    **_: Any,
) -> Problem | None:
    if len(axes) not in (1, 2) or axes[-1] != axes[0] + len(axes) - 1:
        return None
    first, stop = axes[0] + len(batched), axes[-1] + len(batched) + 1
    outer, inner = extents.size(x.shape[:first]), extents.size(x.shape[stop:])
    if len(axes) == 2:
        shape = outer, *x.shape[first:stop], inner
    elif extents.at_most(inner, MOST_CHANNELS):
        shape, values = (1, outer, x.shape[first], inner), (outer if name == "resize" else 0, *values)
    else:
        shape, values = (outer, x.shape[first], inner, 1), (*values, inner if name == "resize" else 0)
    kind = TransposedImage if transposed else Image
    return Problem(kind(name, x.dtype, *shape, values, antialias), [x])  # type: ignore[call-arg, arg-type]


def _task(query: Image) -> Task:
    assert isinstance(query.channels, int)
    down, across = (
        filters.for_axis(query.function, length, value, query.antialias, isinstance(query, TransposedImage))
        for length, value in zip((query.height, query.width), query.values, strict=True)
    )
    return Task(query.dtype, query.batch, down, across, query.channels)


def _schedules(query: Image, target: Target) -> Iterator[Any]:
    has_tables = query.function == "resize" or isinstance(query, TransposedImage)
    axes = zip((query.height, query.width), query.values, strict=True) if has_tables else ()
    tabulated = [length for length, value in axes if value != length or query.function != "resize"]
    if not all(isinstance(length, int) for length in (query.channels, *tabulated)):
        return
    task = _task(query)
    if target.gpu:
        yield from _on_gpu(task, target)
    else:
        if "lookup" in target.features and not task.across.slides and task.working == dtypes.float32:
            yield from map(picking.Picks, (4, 2, 8) if picking.Windows(task, target).fit else ())
        yield from (bands for bands in _on_cpu(task, target) if _serves(task, bands, target))


def _on_gpu(task: Task, target: Target) -> Iterator[Bands | gpu.Band]:
    across, run = task.across, 16 if task.down.slides else 8
    lanes = math.gcd(4, extents.multiple(across.old * task.channels)) if across.is_identity else 1
    direct = [Bands("gathering", rows, lanes * GPU_THREADS, min(rows, run), lanes) for rows in (16, 8, 4)]
    direct = [bands for bands in direct if _serves(task, bands, target)]
    if across.is_identity or estimate(across.old) > _WORTH_GATHERING_ON_A_GPU * estimate(across.new):
        yield from direct
    yield from () if across.is_identity else gpu.bands(task, target)
    yield from direct


def _on_cpu(task: Task, target: Target) -> Iterator[Bands]:
    across, lanes = task.across, target.lanes(task.working.itemsize)
    many = 2 if target.vector_registers > 16 else 1
    shape = (8, many * lanes) if task.down.slides else (1, 2 * many * lanes)
    # Only the widest vectors mask their loads cheaply.
    of_a_pixel = lanes if target.vector_bytes == 64 else min(lanes, task.channels)
    gathering = Bands("gathering", 16, 1024, *(shape if across.is_identity else (4, of_a_pixel)))
    passed_over = task.channels * estimate(across.old) / estimate(across.new)
    if across.is_identity or passed_over >= _WORTH_GATHERING[task.dtype.itemsize > 1]:
        yield gathering
    sliding = [Bands("sliding", 8, n, *shape) for n in (2048, 1024, 8192)]
    # Turning is fastest in the first-level cache, but a wider strip has less margin, and streams better.
    widths = (200, 1600) if not across.slides and task.dtype.itemsize == 1 else (1600, 200)
    turning = [Bands("turning", max(lanes, 8), n, *shape) for n in (*widths, 400, 6400)]
    if estimate(task.down.new) > estimate(task.down.old) and 2 * task.down.taps <= turning[0].rows:
        yield from (Bands("enlarging", turning[0].rows, n, *shape) for n in (200, 400, 1600))
    yield from sliding + turning if across.taps <= _LONGEST_SLIDING else turning + sliding
    yield gathering


def _tiling(task: Task, bands: Bands) -> Tiling:
    """Strips of equal width, whose old pixels and whose new ones are both within `bands.elements`."""
    across, room, unit = task.across, bands.elements // task.channels, max(bands.run, 8)
    ratio = estimate(across.old) / estimate(across.new)
    most = min(room, int((room - across.taps + 1) / ratio)) if bands.kernel != "gathering" else room
    most = max(unit, most // unit * unit)
    longest = extents.bounds(across.new)[1]
    pixels = unit * -(-longest // (unit * -(-longest // most)))
    rows = bands.rows
    if bands.kernel == "enlarging":  # As many new rows as so many old ones make.
        rows = bisect.bisect(range(1, estimate(task.down.new) + 1), rows, key=task.down.reach)
    return Tiling(rows, pixels, bands.run, bands.lanes)


def _serves(task: Task, bands: Bands, target: Target) -> bool:
    """A strip must be within the block's memory, and not mostly the margin that it shares with others."""
    if bands.kernel == "gathering" or task.across.is_identity:
        few_taps = task.across.is_identity or task.down.taps * task.across.taps <= _MOST_GATHERED
        return bands.kernel == "gathering" and few_taps
    if estimate(task.down.new) < _FEWEST_ROWS or (bands.kernel == "sliding" and not task.across.slides):
        return False
    pixels = _tiling(task, bands).pixels
    reach = min(task.across.reach(pixels), extents.bounds(task.across.old)[1])
    nbytes = (bands.rows + 1) * (reach + pixels) * task.channels * task.working.itemsize
    whole = extents.at_most(task.across.new, pixels)
    return nbytes <= target.shared_bytes // 2 and (whole or 3 * task.across.taps <= reach)


def _expand(query: Image, bands: Any, target: Target, x: Node) -> list[Node]:
    task = _task(query)
    down, across, run = task.down, task.across, getattr(bands, "run", 1)
    tables = [*down.tables(task.working), *across.tables(task.working)]
    reads = (down.reach(run) / run if down.slides else down.taps) * estimate(down.new) / estimate(down.old)
    body: Any = functools.partial(gpu.banded, task)
    if isinstance(bands, picking.Picks):
        windows = picking.Windows(task, target)
        body, tables[2:] = functools.partial(picking.picking, task, windows), windows.tables
    elif isinstance(bands, Bands):
        if bands.kernel == "enlarging":
            reads = 1
        elif bands.kernel == "gathering":
            reads *= across.taps * estimate(across.new) / estimate(across.old)
        body, bands = functools.partial(getattr(separable, bands.kernel), task), _tiling(task, bands)
    x = build.reshape(x, (query.batch, query.height, query.width * query.channels))
    result = Type(query.dtype, (query.batch, down.new, across.new * query.channels))
    instance = Instance(query.function, body, bands, (result,), (reads, *[1] * len(tables)))
    return build.results(p.custom_call(x, *(p.constant(value=table) for table in tables), instance=instance))


_EXAMPLE = Image("gaussian_blur", dtypes.uint8, 1, 1080, 1920, 3, (2.0, 2.0))
_BANDS = Descriptor("banded_filter", 2, dtypes.FLOATS | {dtypes.uint8}, _schedules, _expand, example=_EXAMPLE)
FAMILY = Family("image", Image, dict.fromkeys(FUNCTIONS, _pose), [_BANDS])
