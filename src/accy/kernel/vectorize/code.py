"""Vector code under construction: which values vary between lanes, and the mask that they run under."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from accy.base import dtypes, extents
from accy.base.dtypes import DType
from accy.base.extents import Expr, Extent
from accy.kernel import ir
from accy.kernel.ir import Address, Block, If, Memory, Op, Operand, Register, Statement


class VectorCode:
    """The statements so far for one `lanes` loop, whose counter is `lane`."""

    def __init__(self, lane: Expr, width: int, on_cpu: bool) -> None:
        self.lane, self.width, self.on_cpu = lane, width, on_cpu
        self.statements: list[Statement] = []
        self.mask: Operand | None = None
        self.vectors: dict[Register, Register] = {}
        self.widened: dict[Memory, Memory] = {}
        self.declared_under: dict[Memory, Operand | None] = {}
        """The mask of the only lanes that ever read each widened memory. Under it, accesses need none."""
        self.varying_symbols = set(extents.atoms(lane))
        self.definitions: dict[Expr, Extent] = {}
        self.lanes_of_groups: dict[Expr, int] = {}
        """For each symbol that numbers groups of neighbouring lanes, how many groups there are."""

    def vector(
        self, name: str, dtype: DType, *operands: Operand, lanes: int = 0, **attributes: Any
    ) -> Register:
        result = Register(dtype, lanes or self.width)
        self.statements.append(Op(name, (result,), operands, attributes))
        return result

    def nested(self, build: Callable[[], None], mask: Operand | None) -> Block:
        outer = self.statements, self.mask
        self.statements, self.mask = [], mask
        build()
        inner = tuple(self.statements)
        self.statements, self.mask = outer
        return inner

    def within_mask(self, condition: Operand) -> Operand:
        if self.mask is None:
            return condition
        return self.vector("select", dtypes.bool_, self.mask, condition, ir.FALSE)

    def any(self, mask: Operand) -> Register:
        return self.vector("reduce_lanes", dtypes.bool_, mask, lanes=1)

    def masked(self, condition: Operand, build: Callable[[], None]) -> None:
        mask = self.within_mask(condition)
        self.statements.append(If(self.any(mask), self.nested(build, mask)))

    def rewritten(self, x: Operand) -> Operand:
        if isinstance(x, Address):
            offset = extents.substitute(x.offset, self.definitions) if self.definitions else x.offset
            if x.memory in self.widened:
                return Address(self.widened[x.memory], offset * self.width + self.lane)
            return Address(x.memory, offset)
        return self.spread(self.vectors.get(x, x), self.width) if isinstance(x, Register) else x

    def varies(self, x: Operand | Extent) -> bool:
        if isinstance(x, Address):
            x = x.offset
        if isinstance(x, Expr):
            varying = self.varying_symbols
            return any(atom in varying or not varying.isdisjoint(atom.symbols) for atom in extents.atoms(x))
        return isinstance(x, Register) and x.lanes > 1

    def result(self, scalar: Register, lanes: int = 0) -> Register:
        return self.vectors.setdefault(scalar, Register(scalar.dtype, lanes or self.width))

    def widen(self, op: Op, lanes: int = 0, **changes: Any) -> Op:
        results = tuple(self.result(x, lanes) for x in op.results if isinstance(x, Register))
        return dataclasses.replace(op, results=results, **changes)

    # Groups of lanes

    def spread(self, x: Register, lanes: int) -> Register:
        """A value that has a lane for each group, with each repeated to fill `lanes`."""
        if x.lanes in (1, lanes):
            return x
        pattern = tuple(lane * x.lanes // lanes for lane in range(lanes))
        return self.vector("permute", x.dtype, x, x, lanes=lanes, pattern=pattern)

    def by_groups(self, e: Extent, lanes: int) -> Extent | None:
        """`e` in terms of the number of a lane's group, if with `lanes` equal groups that is all it needs."""
        size = self.width // lanes
        group = extents.symbol(f"{self.lane}.of{lanes}", 0, lanes - 1)
        member = extents.symbol(f"{self.lane}.member", 0, size - 1)
        e = extents.substitute(extents.substitute(e, self.definitions), {self.lane: size * group + member})
        if extents.depends(e, member) or self.varies(e):
            return None
        self.lanes_of_groups[group] = lanes
        return e

    def lanes_needed(self, x: Operand) -> int:
        if isinstance(x, Register):
            return self.vectors.get(x, x).lanes
        if not isinstance(x, Expr) or not self.varies(x):
            return 1
        atoms = extents.atoms(extents.substitute(x, self.definitions))
        sizes = [atom.b for atom in atoms if atom.kind == "//" and isinstance(atom.b, int)]
        counts = (self.width // size for size in sizes if size < self.width and self.width % size == 0)
        return next((lanes for lanes in counts if self.by_groups(x, lanes) is not None), self.width)

    def narrowly(self, op: Op) -> bool:
        """Adds a varying op in as few lanes as its operands allow, if that is not all of them."""
        lanes = math.lcm(*map(self.lanes_needed, op.operands))
        if lanes in (1, self.width):
            return False
        operands: list[Operand] = []
        for x in op.operands:
            if isinstance(x, Expr) and self.varies(x):
                x = ir.index_operand(self.by_groups(x, lanes) or 0)
            operands.append(self.spread(self.vectors.get(x, x), lanes) if isinstance(x, Register) else x)
        self.statements.append(self.widen(op, lanes, operands=tuple(operands)))
        return True

    # One lane at a time

    def lane_by_lane(self, op: Op) -> None:
        """Runs an op that has no vector form once for each active lane, in order."""
        spills = [Memory("private", ir.dtype_of(x), self.width) for x in op.results]
        self.statements += [Op("declare", (), (Address(memory, 0),)) for memory in spills]
        for lane in range(self.width):
            results = tuple(Register(memory.dtype) for memory in spills)
            operands = tuple(self.in_lane(x, lane) for x in op.operands)
            body = [dataclasses.replace(op, results=results, operands=operands)]
            body += [
                Op("store", (), (Address(m, lane), x), {"lanes": 1})
                for m, x in zip(spills, results, strict=True)
            ]
            self.statements += body if self.mask is None else [If(self.in_lane(self.mask, lane), tuple(body))]
        for memory, result in zip(spills, op.results, strict=True):
            assert isinstance(result, Register)
            self.statements.append(Op("load", (self.result(result),), (Address(memory, 0),)))

    def in_lane(self, x: Operand, lane: int) -> Operand:
        if not self.varies(x):
            return x
        if isinstance(x, Register):
            return self.vector("permute", x.dtype, x, x, lanes=1, pattern=(lane,))
        whole = x.offset if isinstance(x, Address) else x
        assert isinstance(whole, Expr)
        part = extents.substitute(whole, {self.lane: lane})
        if self.varies(part):
            part = extents.symbol(f"{self.lane}.{len(self.vectors)}.{lane}", *extents.bounds(whole))
            vector = self.result(Register(dtypes.int64))
            self.statements.append(Op("add", (vector,), (whole, ir.index_operand(0))))
            self.statements.append(Op("bind", (part,), (self.in_lane(vector, lane),)))
        return Address(x.memory, part) if isinstance(x, Address) else ir.index_operand(part)
