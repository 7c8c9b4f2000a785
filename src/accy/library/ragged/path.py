"""The path of rows and markers, and where its chunks begin and end."""

from collections.abc import Callable
from dataclasses import dataclass

from accy import kernel as k
from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import identity
from accy.base.extents import Extent
from accy.kernel import Scalar, Value
from accy.library.family import Sink, Source
from accy.library.pieces import position_dtype


@dataclass(frozen=True)
class Path:
    combine: str
    dtype: DType
    """Of the totals."""
    rows: Extent
    segments: Extent
    chunk: int

    @property
    def chunks(self) -> Extent:
        return extents.ceil_div(self.rows + self.segments, self.chunk)

    @property
    def typical(self) -> int:
        return round(extents.estimate(self.rows) / max(extents.estimate(self.segments), 1))

    def nothing(self, lanes: int = 1) -> Value:
        one = k.convert(identity(self.combine, self.dtype), self.dtype)
        return k.pack([one] * lanes) if lanes > 1 else one

    def join(self, total: Scalar, term: Scalar) -> Value:
        return k.apply(self.combine, total, k.convert(term, self.dtype))

    @k.inline
    def joined(self, total: Value, term: Callable[[Scalar], Scalar], *bounds: Scalar) -> Value:
        """`total` with the terms of a range."""
        for i in range(*bounds):
            total = self.join(total, term(i))
        return total

    def row(self, offset: Scalar) -> Scalar:
        """Clamping keeps every access in range, even if the offsets are in no order."""
        return k.minimum(k.maximum(k.lift(k.index(offset)), 0), k.lift(self.rows))

    def start(self, offsets: Source, segment: Scalar) -> Scalar:
        return self.row(offsets[segment].astype(position_dtype(self.rows)))

    def edge(self, chunk: Scalar, segment: Scalar) -> Scalar:
        """The row at which `segment` would come to the start of `chunk`."""
        return self.row(chunk * self.chunk - segment)

    def begins_before(self, offsets: Source, chunk: Scalar, segment: Scalar) -> Scalar:
        return self.start(offsets, segment) + segment < chunk * self.chunk


class Cut:
    """The start of a chunk. `first` is the first segment that begins there or later, at the row `own`."""

    def __init__(self, path: Path, number: Scalar, offsets: Source, first: Scalar) -> None:
        self.number, self.first, self.own = number, first, path.start(offsets, first)
        start, stop = (k.minimum(path.edge(number + n, first - 1), self.own) for n in (0, 1))
        self.spill = start, k.where(first > 0, stop, start)

    def note(self, cuts: Sink) -> None:
        cuts[self.number, 0], cuts[self.number, 1] = self.first, self.own


class Chunk:
    """A chunk in which the segments `first:end` begin. It has their rows `start:stop`."""

    def __init__(self, path: Path, number: Scalar, cuts: Source) -> None:
        self.path, self.number = path, number
        self.first, self.end = (k.assume(cuts[number + n, 0], 0, path.segments) for n in (0, 1))
        self.start, whole = (k.assume(cuts[number + n, 1], 0, path.rows) for n in (0, 1))
        wanted = k.minimum(whole, path.edge(number + 1, self.end - 1)) - self.start
        self.count = k.assume(k.minimum(k.maximum(wanted, 0), path.chunk), 0, path.chunk)
        self.stop = self.start + self.count
        last = k.maximum(whole + self.end - 2, 0) // path.chunk
        self.later = number + 1, k.where(self.first < self.end, k.minimum(last + 1, k.lift(path.chunks)), 0)
        """The range of chunks whose spills belong to its last segment."""

    def place(self, offset: Value, base: Scalar) -> Value:
        """Where an offset is among its rows, if those are counted from `base`."""
        dtype = position_dtype(self.path.rows)
        offset, low, high, base = (k.convert(x, dtype) for x in (offset, self.start, self.stop, base))
        return (k.minimum(k.maximum(offset, low), high) - base).astype(dtypes.int32)
