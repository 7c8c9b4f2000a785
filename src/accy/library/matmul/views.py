"""How the operands of a product seem to lie in memory, judged from the views that they are.

These are hints for choosing a kernel. Which values get a buffer is only decided later.
"""

from accy.base import extents
from accy.base.extents import Extent, Shape
from accy.tensor import primitives as p
from accy.tensor.node import Node


def last_stored(x: Node) -> int:
    """The axis along which neighbours are stored together."""
    if x.op == "transpose":
        return int(x.params["axes"].index(last_stored(x.operands[0])))
    if x.op == "broadcast" and x.operands[0].ndim:
        return int(x.params["axes"][last_stored(x.operands[0])])
    return last_stored(x.operands[0]) if x.op == "slice" else x.ndim - 1


def steps(x: Node) -> list[Extent] | None:
    """How far apart neighbours on each axis are, or None if that is not steady, as between windows."""
    if x.op not in p.VIEWS:
        return [extents.size(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    if x.op == "reverse" or (inner := steps(x.operands[0])) is None:
        return None
    if x.op == "transpose":
        return [inner[axis] for axis in x.params["axes"]]
    if x.op == "slice":
        return [apart * step for apart, step in zip(inner, x.params["step"], strict=True)]
    if x.op == "broadcast":
        kept = {
            axis: apart
            for axis, n, apart in zip(x.params["axes"], x.operands[0].shape, inner, strict=True)
            if n != 1
        }
        return [kept.get(axis, 0) for axis in range(x.ndim)]
    return _reshaped(x.operands[0].shape, inner, x.shape)


def _reshaped(old: Shape, apart: list[Extent], new: Shape) -> list[Extent] | None:
    """Axes that continue one another are joined into runs, and each new axis must be cut from one run."""
    runs: list[tuple[Extent, Extent]] = []
    for length, step in zip(old, apart, strict=True):
        if length != 1:
            runs.append((runs.pop()[0] * length if runs and runs[-1][1] == length * step else length, step))
    found: list[Extent] = []
    for length in reversed(new):
        total, step = runs.pop() if runs else (1, 0)
        if length == 0 or total // length * length != total:
            return None
        found.insert(0, step)
        runs += [(total // length, step * length)] * (total != length)
    return found
