"""The linear recurrence that is the derivative of a running product."""

from accy.base import extents
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node
from accy.transforms import control
from accy.transforms.control import Nodes

# A long recurrence over rows too short to fill a device is cut into chunks, which run side by side.
_LONG, _SHORT_ROW, _CHUNK = 1024, 64, 64


def recurrence(factors: Node, terms: Node) -> Node:
    """`y[i] = y[i - 1] * factors[i] + terms[i]` down the first axis, starting from zero."""
    length, *row = terms.shape
    if extents.at_most(_LONG, length) and extents.at_most(extents.size(row), _SHORT_ROW):
        return _in_chunks(factors, terms)

    def step(carry: Nodes, given: Nodes) -> tuple[Nodes, Nodes]:
        y = carry[0] * given[0] + given[1]
        return [y], [y]

    return control.scan(step, [build.full(tuple(row), 0, terms.dtype)], [factors, terms], length)[1][0]


def _in_chunks(factors: Node, terms: Node) -> Node:
    """Each chunk starts from zero. Its true start comes from a shorter recurrence over their ends."""
    length, *row = terms.shape
    count = extents.ceil_div(length, _CHUNK)

    def chunked(x: Node) -> Node:
        padded = build.pad_axis(x, 0, 0, count * _CHUNK)
        return build.move_axis(build.reshape(padded, (count, _CHUNK, *row)), 1, 0)

    def ends(x: Node) -> Node:
        return build.reshape(build.slice_axis(x, 0, _CHUNK - 1, 1), (count, *row))

    products = p.cumulative(factors := chunked(factors), combine="multiply", axis=0)
    own = recurrence(factors, chunked(terms))
    carried = recurrence(*(build.slice_axis(ends(x), 0, 0, count - 1) for x in (products, own)))
    later = build.slice_axis(products, 1, 1, count - 1)
    y = own + build.pad_axis(later * build.broadcast(carried, later.shape), 1, 1, count)
    return build.slice_axis(build.reshape(build.move_axis(y, 0, 1), (count * _CHUNK, *row)), 0, 0, length)
