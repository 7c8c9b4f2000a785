"""Sums of products. Each is a contraction of operands whose axes carry labels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from accy.array import named
from accy.array.context import current
from accy.array.core import Array, node_of, wrap
from accy.array.functions import manipulation
from accy.array.functions.creation import eye
from accy.array.functions.elementwise import where
from accy.array.lengths import Size, extent_of, is_one
from accy.array.operation import Axis, operation
from accy.array.promotion import common_shape, converted, many_axes, one_axis, result_type
from accy.array.tracing import composite
from accy.base import dtypes, extents
from accy.base.errors import ShapeError
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node

Labels = Sequence[Hashable]


class _Term(NamedTuple):
    node: Node
    labels: list[Hashable]

    def axes(self, labels: Labels) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))

    def summed_to(self, needed: Labels) -> _Term:
        spare = [label for label in self.labels if label not in needed]
        return _Term(
            build.reduce(self.node, "add", self.axes(spare)), [x for x in self.labels if x in needed]
        )


def _spans(length: Size, whole: Size) -> bool:
    return is_one(whole) if is_one(length) else length == whole


def _term(x: Array, labels: Labels, lengths: dict[Hashable, Size]) -> _Term:
    """An operand without its axes that only broadcast, and with the diagonal taken where a label repeats."""
    kept = [axis for axis, label in enumerate(labels) if _spans(x.shape[axis], lengths[label])]
    term = _Term(build.reshape(node_of(x), p.lengths(x._data, kept)), [labels[axis] for axis in kept])
    for label in dict.fromkeys(term.labels):
        axes = tuple(axis for axis, other in enumerate(term.labels) if other == label)
        if len(axes) > 1:
            index = node_of(manipulation.count_to(lengths[label]))
            others = [other for other in term.labels if other != label]
            term = _Term(p.gather(term.node, *[index] * len(axes), axes=axes), [label, *others])
    return term


def _pair(a: _Term, b: _Term, needed: Labels) -> _Term:
    a, b = a.summed_to([*needed, *b.labels]), b.summed_to([*needed, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    labels = batch + [label for label in a.labels + b.labels if label not in shared]
    node = p.dot_general(
        a.node,
        b.node,
        batch=(a.axes(batch), b.axes(batch)),
        contract=(a.axes(summed), b.axes(summed)),
        dtype=a.node.dtype,
        tf32=current().tf32 and a.node.dtype == dtypes.float32,
    )
    return _Term(node, labels)


def contraction(
    function: str,
    arrays: Sequence[Array],
    inputs: Sequence[Labels],
    output: Labels,
    order: Sequence[Sequence[int]] = ((0, 1),),
    summed_axes_stretch: bool = False,
) -> Array:
    """Multiplies traced operands and sums over the labels not in `output`, joining them in `order`."""
    lengths: dict[Hashable, Size] = {}
    for x, labels in zip(arrays, inputs, strict=True):
        for label, n in zip(labels, x.shape, strict=True):
            known = lengths.get(label, n)
            common = (
                common_shape([[known], [n]]) if summed_axes_stretch or label in output else [n] * (known == n)
            )
            if not common:
                raise ShapeError(
                    f"{function} needs the lengths {known} and {n} to match in {named.listed(arrays)}"
                )
            lengths[label] = common[0]
    dtype = result_type(*arrays)
    working = dtypes.int64 if dtype == dtypes.bool_ else dtype
    terms = [_term(converted(x, working), labels, lengths) for x, labels in zip(arrays, inputs, strict=True)]
    for step in order:
        joined, *others = [terms[position] for position in sorted(step)]
        terms = [term for position, term in enumerate(terms) if position not in step]
        while others:
            other = others.pop(0)
            joined = _pair(joined, other, [*output, *(x for term in terms + others for x in term.labels)])
        terms.append(joined)
    result = terms[0].summed_to(output)
    return converted(wrap(build.transpose(result.node, result.axes(output))), dtype)


def _from_the_end(count: int) -> list[Hashable]:
    return list(range(-count, 0))


@operation(tiled=True)
def matmul(x1: Array, x2: Array, /) -> Array:
    """`x1 @ x2`, over any leading axes. A vector is a row on the left, and a column on the right."""
    if not x1.ndim or not x2.ndim:
        raise ShapeError(f"matmul needs vectors or matrices, but got {named.listed([x1, x2])}")
    rows, columns = ["row"] * (x1.ndim > 1), ["column"] * (x2.ndim > 1)
    inputs = [*_from_the_end(x1.ndim - 2), *rows, "inner"], [*_from_the_end(x2.ndim - 2), "inner", *columns]
    return contraction(
        "matmul", [x1, x2], inputs, [*_from_the_end(max(x1.ndim, x2.ndim) - 2), *rows, *columns]
    )


@operation(tiled=True)
def tensordot(x1: Array, x2: Array, /, axes: int | Sequence[Any] = 2) -> Array:
    """Sums over the last `axes` axes of `x1` and the first of `x2`, or over the two listed groups of axes."""
    if len(axes) != 2 if isinstance(axes, Sequence) else axes < 0:
        raise ShapeError(f"tensordot needs a number of axes, or two groups of them, but got {axes}")
    left, right = axes if isinstance(axes, Sequence) else (list(range(-axes, 0)), list(range(axes)))
    left, right = many_axes(x1, left), many_axes(x2, right)
    if len(left) != len(right):
        raise ShapeError(f"tensordot needs as many axes of one operand as of the other, but got {axes}")
    first = list(range(x1.ndim))
    second = [left[right.index(axis)] if axis in right else x1.ndim + axis for axis in range(x2.ndim)]
    return contraction("tensordot", [x1, x2], [first, second], [a for a in first + second if a not in left])


@operation
def vecdot(x1: Array, x2: Array, /, *, axis: Axis = -1) -> Array:
    """The dot products of vectors along `axis`. The other axes broadcast."""
    inputs = [_from_the_end(x.ndim) for x in (x1, x2)]
    for x, labels in zip((x1, x2), inputs, strict=True):
        labels[:] = _from_the_end(x.ndim - 1)
        labels.insert(one_axis(x, axis), "inner")
    return contraction("vecdot", [x1, x2], inputs, _from_the_end(max(x1.ndim, x2.ndim) - 1))


@operation(tiled=True)
def dot(a: Array, b: Array, /) -> Array:
    """NumPy's `dot`: sums over the last axis of `a` and the second to last, or only, axis of `b`."""
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@operation(tiled=True)
def inner(a: Array, b: Array, /) -> Array:
    """Sums over the last axis of both operands."""
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@operation
def outer(x1: Array, x2: Array, /) -> Array:
    """The matrix of every element of `x1` times every element of `x2`."""
    return composite("outer", lambda a, b: a[:, None] * b, manipulation.ravel(x1), manipulation.ravel(x2))


@operation
def kron(a: Array, b: Array, /) -> Array:
    """The Kronecker product: a copy of `b` scaled by each element of `a`."""
    ndim = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (ndim - x.ndim) + x.shape for x in (a, b)), strict=True))
    blocks = a.reshape([n for m, _ in pairs for n in (m, 1)]) * b.reshape(
        [n for _, m in pairs for n in (1, m)]
    )
    return blocks.reshape([m * n for m, n in pairs])


def einsum(subscripts: str, /, *operands: Any, optimize: Any = "auto") -> Array:
    """Einstein summation, such as `einsum("bij,bjk->bik", a, b)`. Operands are joined in a cheap order."""
    if not isinstance(subscripts, str):
        from opt_einsum.parser import convert_interleaved_input

        subscripts, operands = convert_interleaved_input((subscripts, *operands))
    return _einsum(subscripts, operands, optimize if isinstance(optimize, str) else "auto")


@operation(tiled=True)
def _einsum(subscripts: str, operands: Sequence[Array], optimize: str) -> Array:
    import opt_einsum

    shapes = [tuple(map(extents.estimate, x._form.shape)) for x in operands]
    try:
        inputs, output, _ = opt_einsum.parser.parse_einsum_input((subscripts, *shapes), shapes=True)
        if [len(labels) for labels in inputs.split(",")] != [x.ndim for x in operands]:
            raise ValueError("each operand needs one subscript for each axis")
        if len(set(output)) != len(output):
            raise ValueError("a subscript of the result repeats")
        order: Any = [range(len(operands))]
        if len(operands) > 2:
            explicit = f"{inputs}->{output}"
            order, _ = opt_einsum.contract_path(explicit, *shapes, shapes=True, optimize=optimize)
    except (ValueError, LookupError) as error:
        raise ShapeError(f"einsum cannot apply {subscripts!r} to {named.listed(operands)}: {error}") from None
    labelled = [list(labels) for labels in inputs.split(",")]
    return contraction("einsum", operands, labelled, list(output), order, summed_axes_stretch=True)


def contract(a: Any, b: Any, /, *names: str) -> Array:
    """Multiplies two named arrays and sums over `names`. Their other shared axes are batch axes."""
    return _contract(a, b, names)


@operation(names="own", tiled=True)
def _contract(a: Array, b: Array, names: tuple[str, ...]) -> Array:
    output = [name for name in named.lengths_by_name([a, b]) if name not in names]
    for x in (a, b):
        many_axes(x, [named.position(x, name) for name in names])
    return named.with_names(contraction("contract", [a, b], [a.names or (), b.names or ()], output), output)


# Diagonals


@operation(names="refused")
def diagonal(x: Array, /, offset: int = 0, axis1: Axis = 0, axis2: Axis = 1) -> Array:
    """The elements on a diagonal of two axes, along a new last axis."""
    axes = many_axes(x, (axis1, axis2))
    starts = max(-offset, 0), max(offset, 0)
    room = [extent_of(x.shape[axis] - start) for axis, start in zip(axes, starts, strict=True)]
    index = p.iota(shape=(extents.maximum(0, extents.minimum(*room)),), axis=0)
    return wrap(
        build.move_axis(p.gather(node_of(x), index + starts[0], index + starts[1], axes=axes), 0, x.ndim - 2)
    )


@operation
def trace_sum(x: Array, /, offset: int = 0, axis1: Axis = 0, axis2: Axis = 1, dtype: Any = None) -> Array:
    """The sum of a diagonal."""
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype)


@operation
def diag(x: Array, /, k: int = 0) -> Array:
    """The matrix with the vector `x` on diagonal `k`, or that diagonal of the matrix `x`."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, but got {x._form}")
    if x.ndim == 2:
        return diagonal(x, k)
    columns = manipulation.pad(x, (max(k, 0), max(-k, 0)))
    return where(eye(columns.shape[0], k=k, dtype=bool), columns, converted(0, x.dtype))
