"""Joins stages into groups, each of which becomes one kernel.

A group runs over *kept* positions, and for each of them over *reduced* ones. Its stages are *wide* (one
value for each pair), or *narrow* (one for each kept position), or reductions from the one to the other.
Two groups can join if each reads of the other only what the same thread has just computed. A family's
kernel is a group of narrow stages: they are its epilogue. A value needs a buffer only if it leaves its group.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accy.base import extents
from accy.base.extents import Extent, Shape, estimate
from accy.compiler import indexing
from accy.compiler.splitting import band_height
from accy.compiler.stages import CONTROL, Read, Stage, find_stages, underlying
from accy.compiler.updates import updated_operands
from accy.kernel.hardware import Target
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.tensor.program import Program, is_ordered

# These bound a kernel's code, its buffers and its accumulators, and the search for a cycle.
_MOST_NODES = 400
_MOST_READS = 96
_MOST_REDUCTIONS = 8
_MOST_VISITS = 256

# A group tries to join only the latest few that read its arrays, or have its space, so fusing stays linear.
_SIBLINGS_TRIED, _PEERS_TRIED = 3, 2

# Over so few elements, a kernel takes about as long to launch as to run.
_SMALL_ON_CPU, _SMALL_ON_GPU = 2**13, 2**20


class Space(NamedTuple):
    """The axes of a group's wide stages, with neighbours of one kind merged, and which are reduced."""

    shape: Shape
    reduced: tuple[bool, ...]
    band: int = 0
    """If set, some stages *tally*: they reduce the columns of each band of so many rows."""

    @classmethod
    def of(cls, shape: Shape, axes: Iterable[int] = ()) -> Space:
        marked = [(axis in axes, n) for axis, n in enumerate(shape) if n != 1]
        grouped = itertools.groupby(marked, lambda x: x[0])
        runs = [(kind, extents.size([n for _, n in run])) for kind, run in grouped]
        return cls(tuple(n for _, n in runs), tuple(kind for kind, _ in runs))

    def part(self, items: Sequence[Extent], reduced: bool) -> Shape:
        return tuple(item for item, kind in zip(items, self.reduced, strict=True) if kind == reduced)

    @property
    def rows(self) -> Extent:
        return extents.size(self.part(self.shape, False))

    @property
    def terms(self) -> Extent:
        return extents.size(self.part(self.shape, True))

    def position(self, row: Extent, term: Extent) -> Extent:
        """The wide position of a kept position and a reduced one."""
        kept = iter(indexing.unflatten(row, self.part(self.shape, False)))
        reduced = iter(indexing.unflatten(term, self.part(self.shape, True)))
        return indexing.flatten(tuple(next(reduced if kind else kept) for kind in self.reduced), self.shape)

    def row(self, position: Extent) -> Extent:
        kept = self.part(indexing.unflatten(position, self.shape), False)
        return indexing.flatten(kept, self.part(self.shape, False))

    def tallies(self, stage: Stage) -> bool:
        return bool(self.band) and stage.reduces and _space(stage) != self._replace(band=0)

    def follows(self, stage: Stage, read: Read) -> bool:
        """Whether the stage reads just the element at its own position. A last band may be padded."""
        whole = read.node.type.size == extents.size(self.shape)
        return read.position == stage.position and whole if self.tallies(stage) else stage.is_aligned(read)

    def is_wide(self, stage: Stage) -> bool:
        """Whether the stage runs over reduced positions too, as a reduction does."""
        if not any(self.reduced) or stage.node.op == "custom_call":
            return False
        return extents.size(stage.domain) != self.rows


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    space: Space | None
    """None if nothing can join it."""
    outputs: list[Node] = field(default_factory=list)
    """The values that it must store."""
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)
    rank: int = 0
    """Greater than that of every group before it."""

    @property
    def call(self) -> Node | None:
        return next((stage.node for stage in self.stages if stage.node.op == "custom_call"), None)

    @property
    def inputs(self) -> list[Node]:
        own = {stage.node for stage in self.stages}
        read = (x for stage in self.stages for x, _ in stage.reads)
        return list(dict.fromkeys(x for x in read if producer(x) not in own))


def producer(value: Node) -> Node:
    return value.operands[0] if value.op == "projection" else value


def fuse(program: Program, target: Target) -> list[Group]:
    """The groups, in an order in which they can run."""
    fuser = _Fuser(target)
    for stage in find_stages(program, target):
        fuser.add(stage)
    fuser.share_launches(_SMALL_ON_GPU if target.gpu else _SMALL_ON_CPU)
    groups = _in_order(set(fuser.groups.values()))
    leaving = {x for group in groups for x in group.inputs} | set(map(underlying, program.results))
    for value in sorted(leaving, key=lambda value: value.serial):
        if group := fuser.groups.get(producer(value)):
            group.outputs.append(value)
    for group in groups:
        if call := group.call:
            stored = {x.params["index"] for x in group.outputs if producer(x) is call}
            group.outputs += [p.projection(call, index=n) for n in plain_buffers(call) if n not in stored]
    return groups


def plain_buffers(call: Node) -> range:
    """The positions of the results that a family's kernel takes as buffers."""
    instance = call.params["instance"]
    return range(len(instance.results) - instance.buffers, len(instance.results))


def _space(stage: Stage) -> Space | None:
    node = stage.node
    if node.op == "custom_call":
        assert isinstance(node.types, tuple)
        sinks = len(node.types) - node.params["instance"].buffers
        return Space.of(node.types[0].shape) if sinks == 1 else None
    if node.op in CONTROL or node.op == "scatter":
        return None
    return Space.of(stage.domain, node.params["axes"] if stage.reduces else ())


class _Fuser:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.groups: dict[Node, Group] = {}
        self.stages: dict[Node, Stage] = {}
        self.readers: dict[Hashable, list[Node]] = {}
        self.last_ordered: list[Node] = []
        self.plain_readers: dict[Node, list[Node]] = {}
        self.updaters: dict[Node, Node] = {}

    def add(self, stage: Stage) -> None:
        node = stage.node
        group = self.groups[node] = Group([stage], _space(stage))
        self.stages[node] = stage
        values = sorted({x for x, _ in stage.reads}, key=lambda x: (-estimate(x.type.nbytes), -x.serial))
        sources = [producer(x) for x in values if producer(x) in self.groups]
        for source in sources + (self.last_ordered if is_ordered(node) else []):
            _order(self.groups[source], group)
        _rank_from(group)
        self.read_before_updating(node, values)
        if is_ordered(node):
            self.last_ordered = [node]
        if group.space is None or node.op == "custom_call":
            return
        for source in sources:
            self.join(self.groups[source], self.groups[node])
        # Stages that sweep the same array can share the pass, and scalars can share a launch.
        shared: list[Hashable] = [read.node for read in stage.reads if read.position == stage.position]
        for key in shared if group.space.shape else [()]:
            siblings = self.readers.setdefault(key, [])
            for sibling in siblings[-_SIBLINGS_TRIED:]:
                if not self.groups[sibling].call and not self.groups[node].call:
                    self.join(self.groups[sibling], self.groups[node])
            siblings.append(node)

    def read_before_updating(self, node: Node, values: Sequence[Node]) -> None:
        """Whatever reads an array goes before its update if it can, so that the update needs no copy."""
        updated = list(map(underlying, updated_operands(node)))
        pairs = [(reader, node) for x in updated for reader in self.plain_readers.pop(x, ())]
        pairs += [(node, self.updaters[x]) for x in values if x in self.updaters and x not in updated]
        for reader, updater in ((self.groups[a], self.groups[b]) for a, b in pairs):
            if updater is not reader and updater not in reader.before and not _has_detour(updater, reader):
                _order(reader, updater)
                _rank_from(updater)
        self.updaters |= dict.fromkeys(updated, node)
        for x in (x for x in values if x not in updated):
            self.plain_readers.setdefault(x, []).append(node)

    def share_launches(self, most: int) -> None:
        """Joins small groups that have only their space in common. It comes last, so as to hinder nothing."""
        latest: dict[Space, list[Node]] = {}
        for group in _in_order(set(self.groups.values())):
            if group.space and not group.call and extents.at_most(extents.size(group.space.shape), most):
                node, peers = group.stages[0].node, latest.setdefault(group.space, [])
                for peer in peers[-_PEERS_TRIED:]:
                    self.join(self.groups[peer], self.groups[node])
                peers.append(node)

    def join(self, a: Group, b: Group) -> None:
        space = None if a is b else _common_space(a, b, self.target)
        stages = sorted(a.stages + b.stages, key=lambda stage: stage.node.serial) if space else []
        if space is None or not _is_small(stages) or _has_detour(a, b) or _has_detour(b, a):
            return
        tallies = {stage.node for stage in stages if space.tallies(stage)}
        if tallies and any(x in tallies for stage in stages for x, _ in stage.reads):
            return
        for reader, source in ((a, b), (b, a)):
            for stage in reader.stages if source in reader.before else ():
                reads = (read for read in stage.reads if self.groups.get(producer(read.node)) is source)
                if not all(self.is_at_hand(read, stage, space) for read in reads):
                    return
        a.stages, a.space = stages, space
        for stage in b.stages:
            self.groups[stage.node] = a
        for earlier in b.before:
            earlier.after = earlier.after - {b} | {a}
        for later in b.after:
            later.before = later.before - {b} | {a}
        a.before, a.after = (a.before | b.before) - {a, b}, (a.after | b.after) - {a, b}
        _rank_from(a)

    def is_at_hand(self, read: Read, stage: Stage, space: Space) -> bool:
        source = self.stages[producer(read.node)]
        if source.node.op == "custom_call" and read.node.params["index"]:
            return False
        if space.is_wide(stage) and (source.reduces or not space.is_wide(source)):
            return read.position == space.row(stage.position)
        return space.follows(stage, read)


def _order(earlier: Group, later: Group) -> None:
    earlier.after.add(later)
    later.before.add(earlier)


def _rank_from(first: Group) -> None:
    """Ranks a group whose predecessors have changed, and raises the ranks after it to match."""
    first.rank = 1 + max((earlier.rank for earlier in first.before), default=0)
    pending = [first]
    while pending:
        group = pending.pop()
        for later in group.after:
            if later.rank <= group.rank:
                later.rank = group.rank + 1
                pending.append(later)


def _common_space(a: Group, b: Group, target: Target) -> Space | None:
    if a.space is None or b.space is None or (a.call and b.call):
        return None
    narrow, wide = sorted((a.space, b.space), key=lambda space: any(space.reduced))
    if any(narrow.reduced) and narrow != wide:
        return _with_bands(narrow, wide, target) or _with_bands(wide, narrow, target)
    if any(narrow.reduced) or not any(wide.reduced):
        return wide if narrow == wide else None
    fits = narrow.rows in (wide.rows, extents.size(wide.shape))
    return wide if fits and not (a.call or b.call) else None


def _with_bands(rows: Space, other: Space, target: Target) -> Space | None:
    """`rows` with a band, if `other` is that already, or reduces the columns of such bands."""
    height = band_height(rows.rows, rows.terms, target) if rows.reduced == (False, True) else 0
    if not height:
        return None
    banded, (count, length) = rows._replace(band=height), rows.shape
    bands = Space((extents.ceil_div(count, height), height, length), (False, True, False))
    return banded if other in (banded, bands) else None


def _is_small(stages: Sequence[Stage]) -> bool:
    return (
        sum(len(stage.inlined) for stage in stages) <= _MOST_NODES
        and len({x for stage in stages for x, _ in stage.reads}) + len(stages) <= _MOST_READS
        and sum(stage.reduces for stage in stages) <= _MOST_REDUCTIONS
    )


def _has_detour(first: Group, last: Group) -> bool:
    """Whether some other group may have to run after `first` and before `last`."""
    pending = [group for group in last.before if group.rank > first.rank]
    seen = set(pending)
    while pending:
        group = pending.pop()
        if first in group.before or len(seen) > _MOST_VISITS:
            return True
        fresh = [earlier for earlier in group.before if earlier.rank > first.rank and earlier not in seen]
        seen.update(fresh)
        pending += fresh
    return False


def _in_order(groups: set[Group]) -> list[Group]:
    """Keeps to the order of the source as far as the dependencies allow."""
    waiting = {group: len(group.before) for group in groups}
    ready = sorted((group.stages[0].node.serial, group) for group in groups if not group.before)
    ordered = []
    while ready:
        ordered.append(heapq.heappop(ready)[1])
        for later in ordered[-1].after:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (later.stages[0].node.serial, later))
    return ordered
