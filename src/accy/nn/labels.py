"""Layers that take integer classes. One that is negative or too large raises IndexError."""

from __future__ import annotations

from typing import Any, Literal

import accy
from accy import Array
from accy.array.core import node_of, wrap
from accy.array.defining import checked
from accy.array.lengths import Size
from accy.array.named import listed, position, with_names
from accy.array.operation import Axis, operation
from accy.array.promotion import common_shape, inexact, one_axis, widened
from accy.array.tracing import composite
from accy.base import dtypes
from accy.base.errors import DTypeError, ShapeError
from accy.nn.probabilities import shifted_log_total
from accy.tensor import primitives as p


def _in_range(name: str, ids: Array, count: Size, excused: Array | bool = False) -> Array:
    if ids.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{name} needs integer classes, but got {listed([ids])}")
    ids = ids.astype(dtypes.int64)
    message = f"{name} got a class that is negative or not less than the number of classes"
    return checked(ids, (ids >= 0) & (ids < count) | excused, message, bounds=True)


def _matches(ids: Array, count: Size, axis: int) -> Array:
    """Stretches the length-1 `axis` of `ids` into a mask that is true at each id."""
    dtype = dtypes.int32 if count < 2**31 else dtypes.int64  # Twice as many fit a vector.
    classes = accy.arange(count).astype(dtype).reshape([count] + [1] * (ids.ndim - axis - 1))
    return ids.astype(dtype) == classes


@operation(names="own")
def embedding(table: Array, ids: Array, *, axis: Axis = 0) -> Array:
    """The rows of `table` at `ids`. The result has the axes of `ids`, then the table's other axes."""
    at = position(table, axis) if table.names else one_axis(table, axis)
    ids = _in_range("embedding", ids, table.shape[at])
    if table.names or ids.names:
        return table[{axis: ids}]
    return wrap(p.gather(node_of(table), node_of(ids), axes=(at,)))


@operation(names="own")
def one_hot(ids: Array, num_classes: Size, dtype: Any = float, *, axis: Axis = -1) -> Array:
    """1 at each id and 0 elsewhere, along a new `axis`: a position, or a name if `ids` has names."""
    names = (*(ids.names or ()), axis) if ids.names or isinstance(axis, str) else None
    at = ids.ndim if names else one_axis(ids, axis, extra=1)
    ids = _in_range("one_hot", with_names(ids, None), num_classes)
    return with_names(_matches(accy.expand_dims(ids, axis=at), num_classes, at).astype(dtype), names)


@operation
def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: Axis = -1,
    ignore_index: int | None = None,
    reduction: Literal["none", "mean", "sum"] = "none",
) -> Array:
    """-log(softmax(logits))[label] for each row along `axis`, in at least float32.

    A row whose label is `ignore_index` gives 0, and "mean" divides by the number of the others.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is 'none', 'mean' or 'sum', but got {reduction!r}")
    axis = one_axis(logits, axis)
    count, rows = logits.shape[axis], (*logits.shape[:axis], *logits.shape[axis + 1 :])
    if count == 0:
        raise ShapeError(f"cross_entropy needs at least one class, but got {listed([logits])}")
    if labels.shape == rows:
        labels = accy.expand_dims(labels, axis=axis)
    elif (
        labels.ndim != logits.ndim
        or labels.shape[axis] != 1
        or not common_shape([logits.shape, labels.shape])
    ):
        raise ShapeError(f"cross_entropy needs a label for each row, but got {listed([logits, labels])}")

    def definition(logits: Array, labels: Array) -> Array:
        # The label is picked by a comparison, not a gather, so that the gradient needs no scatter.
        shift, rest = shifted_log_total(logits := widened(logits), (axis,))
        picked = accy.where(_matches(labels, count, axis), logits - shift, 0)
        return rest - accy.sum(picked, axis=axis, keepdims=True)

    ignored = False if ignore_index is None else labels == ignore_index
    labels = _in_range("cross_entropy", labels, count, ignored)
    losses = composite("cross_entropy", definition, logits.astype(inexact(logits.dtype)), labels, axis=axis)
    if ignore_index is not None:
        losses = accy.where(ignored, 0, losses)
    if reduction == "none":
        return accy.squeeze(losses, axis=axis)
    if reduction == "sum":
        return accy.sum(losses)
    if ignore_index is None:
        return accy.mean(losses)
    kept = losses.size - accy.sum(accy.broadcast_to(ignored, losses.shape))
    return accy.sum(losses) / accy.maximum(kept, 1)
