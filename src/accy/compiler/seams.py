"""Finds the neighbouring axes of an array that one counter cannot run through without dividing."""

from collections.abc import Callable

from accy.compiler.simplify import POINTWISE
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.transforms.dependence import upstream

_KEEP_AXES = POINTWISE | {"slice", "pad", "reverse", "concatenate"}


class Seams:
    """An axis has a seam before it if something that the array is made from is not contiguous there."""

    def __init__(self) -> None:
        self.found: dict[Node, frozenset[int]] = {}

    def __call__(self, x: Node) -> frozenset[int]:
        for node in upstream([x], self.found):
            self.found[node] = self.of(node)
        return self.found[x]

    def of(self, node: Node) -> frozenset[int]:
        def where(is_seam: Callable[[int], bool]) -> frozenset[int]:
            inherited = (self.found[x] for x in node.operands if node.op in _KEEP_AXES)
            return frozenset(filter(is_seam, range(1, node.ndim))).union(*inherited)

        def around(*axes: int) -> frozenset[int]:
            return where(lambda axis: (axis in axes) != (axis - 1 in axes))

        def taken_from(x: Node, axes: tuple[int, ...]) -> frozenset[int]:
            return where(lambda axis: axes[axis] != axes[axis - 1] + 1 or axes[axis] in self.found[x])

        match node.op, node.operands, node.params:
            case "slice" | "pad" | "concatenate", [x, *_], _:
                return where(lambda axis: node.shape[axis] != x.shape[axis])
            case "transpose", [x], {"axes": axes}:
                return taken_from(x, axes)
            case "reduce", [x], {"axes": axes}:
                return taken_from(x, p.other_axes(x.ndim, axes))
            case "broadcast", [x], {"axes": axes}:
                return around(*(axis for axis, n in zip(axes, x.shape, strict=True) if n != 1))
            case "reverse", _, {"axes": axes}:
                return around(*axes)
            case "iota", _, {"axis": axis}:
                return around(axis)
        return around() if node.op in POINTWISE else frozenset()
