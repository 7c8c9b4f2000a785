"""The first few elements of each sorted row, found by way of shorter sorts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.elementwise import identity
from accy.base.extents import Extent
from accy.kernel.hardware import Target
from accy.kernel.schedules import power_of_two
from accy.library.family import Query
from accy.library.pieces import position_dtype
from accy.library.sorting import keys, merging, selection
from accy.library.sorting.merging import merge_sort
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# A row this short is simply sorted. A shorter group is slow to reduce.
_SORTED_WHOLE, _LEAST_GROUP = 64, 8

# Up to this product of the length and the elements for each that is wanted, a CPU picks from the whole row.
_PICKED = 1 << 21

# From this product of length and count, the short problems are worth a round of their own.
_TWO_ROUNDS = 1 << 21


@dataclass(frozen=True)
class TopK(Query):
    """The first `count` values of each row as Sort would order it, and their positions."""

    dtype: DType
    rows: Extent
    length: Extent
    count: Extent
    largest: bool = True

    @property
    def operands(self) -> tuple[Type, ...]:
        return (Type(self.dtype, (self.rows, self.length)),)

    @property
    def results(self) -> tuple[Type, ...]:
        return Type(self.dtype, (self.rows, self.count)), Type(dtypes.int64, (self.rows, self.count))

    @property
    def is_valid(self) -> bool:
        return not extents.at_most(self.length + 1, self.count)


@dataclass(frozen=True)
class Grouping:
    sizes: tuple[int, ...]
    """How many neighbours make a group, in each round."""


def groupings(query: TopK, target: Target) -> Iterator[Grouping]:
    ratio = extents.estimate(query.length) // max(1, extents.estimate(query.count))
    picks = selection.pays(query.rows, query.length, query.count, target)
    if picks and (ratio < 2 * _LEAST_GROUP or ratio * extents.estimate(query.length) < _PICKED):
        yield Grouping(())
    if extents.estimate(query.length) > _SORTED_WHOLE and ratio >= 2 * _LEAST_GROUP:
        large = extents.estimate(query.length) * extents.estimate(query.count) >= _TWO_ROUNDS
        rounds = 2 if large and ratio >= 4 * _LEAST_GROUP**2 else 1
        # This gives the short problems about one length.
        size = max(_LEAST_GROUP, power_of_two(round(ratio ** (1 / (rounds + 1)) / 2**0.5)))
        for factor in (size, 2 * size, size // 2):
            yield Grouping(tuple(factor**n for n in range(rounds, 0, -1)))


def by_groups(query: TopK, schedule: Grouping, target: Target, x: Node) -> list[Node]:
    positions = _first(x, query.count, query.largest, schedule.sizes, target)
    return [_taken(x, positions), positions]


def _first(x: Node, count: Extent, largest: bool, sizes: Sequence[int], target: Target) -> Node:
    """The positions of the first `count` elements of each sorted row.

    They all lie in the `count` groups whose own best elements come first. So one pass at the speed of a
    reduction leaves two short problems, whatever the data: to find those groups, and then to search them.
    """
    if not sizes and selection.pays(x.shape[0], x.shape[1], count, target):
        picked = selection.least(keys.encoded(x, largest), count, target)
        return _taken(picked, p.argsort(_taken(x, picked), axis=1, descending=largest))
    if not sizes:
        return build.slice_axis(p.argsort(x, axis=1, descending=largest), 1, 0, count)
    (rows, length), (size, *finer) = x.shape, sizes
    kept = extents.minimum(count, extents.ceil_div(length, size))
    best = _first(_best_of_groups(x, size, largest), kept, largest, (), target)
    best = build.convert(best, position_dtype(length))
    best = merge_sort([best], next(merging.schedules(rows, kept, best.dtype.itemsize, 1, target)), target)
    starts, shape = build.convert(best, dtypes.int64) * size, (rows, kept, size)
    places = build.broadcast(starts, shape, (0, 1)) + p.iota(shape=shape, axis=2)
    found = keys.encoded(_taken(x, places), largest)
    candidates = build.where(places < length, found, dtypes.limits(found.dtype)[1])
    within = _first(build.reshape(candidates, (rows, kept * size)), count, False, finer, target)
    return _taken(starts, within // size) + within % size


def _best_of_groups(x: Node, size: int, largest: bool) -> Node:
    """A float's minimum would be any NaN, so there it is the least key."""
    x = x if largest else keys.encoded(x, descending=False)
    (rows, length), combine = x.shape, "maximum" if largest else "minimum"
    groups = extents.ceil_div(length, size)
    padded = build.pad_axis(x, 1, 0, groups * size, identity(combine, x.dtype))
    return build.reduce(build.reshape(padded, (rows, groups, size)), combine, [2])


def _taken(x: Node, positions: Node) -> Node:
    return p.gather(x, p.iota(shape=positions.shape, axis=0), positions, axes=(0, 1))
