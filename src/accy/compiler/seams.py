"""Finds the places in an array that one counter cannot run across without dividing."""

from collections.abc import Callable, Iterable

from accy.base import extents
from accy.base.extents import Extent
from accy.compiler.simplify import POINTWISE
from accy.tensor.node import Node
from accy.transforms.dependence import upstream


class Seams:
    """There is a seam wherever something that an array is made from is not contiguous."""

    def __init__(self) -> None:
        self.found: dict[Node, frozenset[Extent]] = {}

    def runs(self, x: Node, unit: Extent = 1) -> list[Extent]:
        """For each kind of seam, the number of elements from one to the next, if that is several `unit`s."""
        for node in upstream([x], self.found):
            self.found[node] = frozenset(self.of(node))
        return [n for run in self.found[x] if (n := extents.exact_quotient(run, unit)) is not None and n != 1]

    def of(self, node: Node) -> Iterable[Extent]:
        def before(is_seam: Callable[[int], bool]) -> Iterable[Extent]:
            return (extents.size(node.shape[axis:]) for axis in range(1, node.ndim) if is_seam(axis))

        def around(*axes: int) -> Iterable[Extent]:
            return before(lambda axis: (axis in axes) != (axis - 1 in axes))

        def has_one(x: Node, axis: int) -> bool:
            return extents.size(x.shape[axis:]) in self.found[x]

        match node.op, node.operands, node.params:
            case op, operands, _ if op in POINTWISE or op == "reshape":
                return (run for x in operands for run in self.found[x])
            case "slice" | "pad" | "concatenate", operands, _:
                parts = operands[:1] if node.op == "pad" else operands
                return before(lambda a: any(x.shape[a] != node.shape[a] or has_one(x, a) for x in parts))
            case "transpose", [x], {"axes": axes}:
                return before(lambda a: axes[a] != axes[a - 1] + 1 or has_one(x, axes[a]))
            case "reduce", [x], {"axes": axes} if axes[0] == node.ndim:
                return self.runs(x, extents.size(x.shape[node.ndim :]))
            case "broadcast", [x], {"axes": axes}:
                return around(*(axis for axis, n in zip(axes, x.shape, strict=True) if n != 1))
            case "gather", [_, places, *_], _:
                return around(*range(places.ndim))
            case "reverse", _, {"axes": axes}:
                return around(*axes)
            case "iota", _, {"axis": axis}:
                return around(axis)
        return ()
