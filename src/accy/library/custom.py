"""Kernels that users define, as ops: what a `custom_call` to one means, and how it is built for a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from accy.base import extents
from accy.base.dtypes import DType
from accy.base.errors import KernelError, ShapeError
from accy.base.extents import Expr, Extent
from accy.base.location import Location
from accy.base.records import Record, expect, read_dtype
from accy.kernel import checks, ir, saved
from accy.kernel.definition import SCALARS, Definition, In, Out
from accy.kernel.hardware import Target
from accy.kernel.ir import Address, Constant, Kernel, Op
from accy.kernel.schedules import Schedule
from accy.kernel.simulator import DEBUGGER, GPU, simulate
from accy.library.family import result_types
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.transforms.flags import drop

Batches: TypeAlias = Sequence[tuple[Extent, Sequence[bool]]]
"""For each leading axis that `vmap` has added, outermost first: its length, and which operands have it."""


@dataclass(frozen=True, eq=False)
class UserCall:
    """The `instance` of a custom_call. It means `kernel`; `definition` only builds faster code for that.

    The node's `lengths` are the values of `symbols`, and its `shapes` those of the results.
    """

    target: str
    version: int
    kernel: Kernel
    symbols: tuple[Expr, ...]
    dtypes: tuple[DType, ...]
    definition: Definition
    constants: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.target}.v{self.version}"

    def evaluate(
        self,
        operands: Sequence[np.ndarray],
        shapes: Sequence[tuple[int, ...]],
        lengths: Sequence[int],
        batches: Batches,
    ) -> list[np.ndarray]:
        """The results, from the simulator."""
        results = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, self.dtypes, strict=True)]
        for lane in np.ndindex(*results[0].shape[: len(batches)]):
            own = (
                np.ascontiguousarray(x[tuple(i for i, (_, has) in zip(lane, batches, strict=True) if has[n])])
                for n, x in enumerate(operands)
            )
            outputs = (result[*lane, ...] for result in results)
            arrays = [next(outputs if memory.writable else own) for memory in self.kernel.buffers]
            simulate(self.kernel, arrays, dict(zip(self.symbols, lengths, strict=True)), DEBUGGER)
        return results


def call(definition: Definition, results: Sequence[Type], *arguments: Any) -> list[Node]:
    """`arguments` are for all but the `Out` parameters: nodes, and Python values for compile-time ones."""
    roles = {name: role for name, role in definition.roles.items() if role is not Out}
    outputs = len(definition.roles) - len(roles)
    if not outputs:
        raise KernelError(f"{definition.target} has no result; annotate a parameter with k.Out")
    if (len(results), len(arguments)) != (outputs, len(roles)):
        raise KernelError(
            f"{definition.target} has {outputs} k.Out parameters and {len(roles)} others, "
            f"but got {len(results)} specs and {len(arguments)} arguments"
        )
    given = list(zip(roles.items(), arguments, strict=True))
    for (name, role), x in given:
        if role in SCALARS and x.ndim:
            raise ShapeError(f"{definition.target} takes a scalar for {name}, but got {x.type}")
    operands, constants = (
        [x for (_, role), x in given if (role is None) == static] for static in (False, True)
    )
    return build.results(_node(definition, results, operands, constants, ()))


def _node(
    definition: Definition,
    results: Sequence[Type],
    operands: Sequence[Node],
    constants: Sequence[Any],
    batches: Batches,
) -> Node:
    outputs, inputs = _unbatched(results, operands, batches)
    types = _in_order(definition, outputs, inputs, constants)
    kernel = checks.checked(definition.instantiate(DEBUGGER, *types, noted=True), DEBUGGER)
    symbols = tuple(extents.symbols(*(n for x in (*outputs, *inputs) for n in x.shape)))
    dtypes, shapes = tuple(x.dtype for x in results), tuple(x.shape for x in results)
    instance = UserCall(
        definition.target, definition.version, kernel, symbols, dtypes, definition, tuple(constants)
    )
    return p.custom_call(*operands, instance=instance, shapes=shapes, lengths=symbols, batches=batches)


def _unbatched(
    results: Sequence[Type], operands: Sequence[Node], batches: Batches
) -> tuple[list[Type], list[Type]]:
    """The types that the kernel sees."""
    return (
        [Type(x.dtype, x.shape[len(batches) :]) for x in results],
        [Type(x.dtype, x.shape[sum(has[n] for _, has in batches) :]) for n, x in enumerate(operands)],
    )


def write(node: Node, lines: dict[Location, int]) -> Record:
    """The kernel of a custom_call, built for a symbol in the place of each length that is not fixed."""
    call, names = node.params["instance"], dict[Extent, Expr]()

    def named(n: Extent) -> Extent:
        if isinstance(n, int):
            return n
        return names.setdefault(n, extents.symbol(f"n{len(names)}", max(0, extents.bounds(n)[0])))

    sides = _unbatched(result_types(node), node.operands, node.params["batches"])
    outputs, inputs = ([Type(x.dtype, tuple(map(named, x.shape))) for x in side] for side in sides)
    return saved.write(call.definition, _in_order(call.definition, outputs, inputs, call.constants), lines)


def read(record: Record, lines: list[Location], operands: Sequence[Node], shapes: Any, batches: Any) -> Node:
    """The inverse of `write`, for a record that may be wrong in any way."""
    definition = saved.read(record, lines)
    dtypes = [read_dtype(dtype) for _, dtype, _, writable in record["parameters"] if writable]
    results = [Type(*pair) for pair in zip(dtypes, shapes, strict=True)]
    having = [[size for size, has in batches if expect(has[n], bool)] for n in range(len(operands))]
    having += [[size for size, _ in batches]] * len(results)
    leading = zip([*(x.shape for x in operands), *shapes], having, strict=True)
    is_batched = all(list(shape[: len(axes)]) == axes for shape, axes in leading)
    if not (results and is_batched and len(operands) == len(definition.inputs)):
        raise ShapeError(f"{definition.target} does not fit its operands")
    for x in results:
        p.require_shape(definition.target, x.shape)
    definition.instantiate(
        saved.TARGETS["cpu"], *_in_order(definition, *_unbatched(results, operands, batches), ())
    )
    return _node(definition, results, operands, (), batches)


def _in_order(
    definition: Definition, results: Sequence[Any], operands: Sequence[Any], constants: Sequence[Any]
) -> list[Any]:
    remaining = {Out: iter(results), None: iter(constants), In: iter(operands)}
    return [next(remaining.get(role, remaining[In])) for role in definition.roles.values()]


def expand(target: Target, node: Node, *operands: Node, schedule: Schedule | None = None) -> list[Node]:
    """Builds the kernel for a target. It starts from zeros in each result that it may not write all of."""
    instance, batches, results = node.params["instance"], node.params["batches"], node.types
    assert isinstance(results, tuple)
    definition = instance.definition.scheduled(schedule) if schedule else instance.definition
    target = DEBUGGER if target is GPU else target
    roles = [role for role in definition.inputs if role is not None]
    known = [role in SCALARS and x.op == "constant" for role, x in zip(roles, node.operands, strict=True)]
    outputs, inputs = _unbatched(results, node.operands, batches)
    given = [
        Constant(x.dtype, x.params["value"].item()) if fixed else type_
        for x, type_, fixed in zip(node.operands, inputs, known, strict=True)
    ]
    types = _in_order(definition, outputs, given, instance.constants)
    noted = definition.checked or target is DEBUGGER
    kernel = definition.instantiate(target, *types, noted=noted)
    for depth, (size, has) in enumerate(reversed(batches)):
        mapped = iter(drop(has, known))
        kernel = _batched(kernel, size, [x.writable or next(mapped) for x in kernel.buffers], depth)
    kernel = checks.checked(kernel, target) if noted else kernel
    kernel, failures = (kernel, ()) if target is DEBUGGER else checks.flagged(kernel)
    cleared = tuple(not whole for whole in definition.overwrites(target, *types))
    zeros = [build.full(x.shape, 0, x.dtype) for x, clear in zip(results, cleared, strict=True) if clear]
    return build.results(
        p.run_kernel(
            *drop(operands, known), *zeros, kernel=kernel, results=results, cleared=cleared, failures=failures
        )
    )


def _batched(kernel: Kernel, size: Extent, has: Sequence[bool], depth: int) -> Kernel:
    """Repeats the grid `size` times. Each repeat has its own part of the buffers that have the new axis."""
    block = extents.symbol(f"%batch{depth}", 0, size * kernel.blocks - 1)
    lane, own = extents.unflatten(block, (size, kernel.blocks))
    wider = {
        x: dataclasses.replace(x, size=size * x.size)
        for x, flag in zip(kernel.buffers, has, strict=True)
        if flag
    }

    def moved(x: ir.Operand) -> ir.Operand:
        if isinstance(x, Address) and x.memory in wider:
            return Address(wider[x.memory], lane * x.memory.size + x.offset)
        return x

    def with_operands_moved(op: Op) -> list[Op]:
        return [dataclasses.replace(op, operands=tuple(map(moved, op.operands)))]

    body = ir.with_ops(kernel.body, with_operands_moved)
    return dataclasses.replace(
        kernel,
        buffers=tuple(wider.get(x, x) for x in kernel.buffers),
        blocks=size * kernel.blocks,
        block=block,
        body=(Op("bind", (kernel.block,), (ir.index_operand(own),)), *body),
    )
