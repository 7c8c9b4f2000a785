"""`launch`, which calls a kernel of `accy.kernel` on arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from accy.array import named
from accy.array.context import current
from accy.array.core import Array, Form, form_of, held_node, node_of, traced, wrap
from accy.array.dispatch import Cache
from accy.array.keys import Signature, frozen, operand_leaf
from accy.array.lengths import Length, extent_of, size_of
from accy.array.operation import length_classes
from accy.array.tracing import require_operand
from accy.base import dtypes
from accy.base.errors import DTypeError, KernelError, LengthNeededError

if TYPE_CHECKING:
    from accy.kernel import Definition

_cache = Cache(length_classes, per_line=False)


def launch(kernel: Definition, out: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `kernel` where its arguments live, eagerly or inside any transform, and returns what it writes.

    `out` describes its `k.Out` parameters: a `spec` or an array to take after, or a tuple of them. The other
    parameters take `args` and `kwargs`. Each new value of a compile-time one costs a compile.
    """
    roles = getattr(kernel, "inputs", None)
    if roles is None:
        raise KernelError(f"launch needs a kernel that was decorated with k.define, but got {kernel!r}")
    if kwargs or len(args) != len(roles):
        args = kernel.bind(*args, **kwargs)
    several, context = isinstance(out, tuple | list), current()
    forms = tuple(map(_described, out)) if several else (_described(out),)
    if context.trace is not None:
        return _traced(kernel, forms, several, args)

    operands, signatures, constants = [], [], []
    for role, x in zip(roles, args, strict=True):
        if role is None:
            constants.append(frozen(x))
            continue
        x, signature = (x, x._form) if type(x) is Array else operand_leaf(x)
        operands.append(x)
        signatures.append(signature)
    key = (context, kernel, several, forms, *signatures, *constants)
    try:
        call = _cache.calls.get(key)
    except TypeError as error:
        raise DTypeError(
            f"{kernel.target} got an unhashable compile-time argument; annotate an array with k.In: {error}"
        ) from None
    if call is None:

        def body(leaves: list[Any]) -> Any:
            remaining = iter(leaves)
            arguments = [x if role is None else next(remaining) for role, x in zip(roles, args, strict=True)]
            results = [x.but(shape=tuple(extent_of(next(remaining)) for _ in x.shape)) for x in forms]
            return _traced(kernel, results, several, arguments)

        lengths: list[Signature] = [n for form in forms for n in form.shape]  # type: ignore[misc]
        structure = (kernel, several, *((x.dtype, len(x.shape), x.names) for x in forms), *constants)
        call = _cache.find(key, structure, signatures + lengths, operands, body)
    return call.run(operands)


def _described(out: Any) -> Form:
    if type(out) is Array:
        return out._form
    if not isinstance(out, Form) and not hasattr(out, "shape"):
        raise DTypeError(
            f"launch needs accy.spec(dtype, shape), or an array, for each result; but got {out!r}"
        )
    return form_of(out)


def _traced(kernel: Definition, forms: Sequence[Form], several: bool, args: Sequence[Any]) -> Any:
    from accy.kernel import In
    from accy.library import custom

    def argument(role: Any, x: Any) -> Any:
        if role is None and isinstance(x, Array):
            raise DTypeError(
                f"{kernel.target} got an array for a compile-time parameter; annotate it with k.In"
            )
        if role is None:
            return operator.index(x) if isinstance(x, Length) else x
        require_operand(x, f"a run-time argument of {kernel.target}")
        if getattr(x, "names", None):
            raise named.refusal(kernel.target, [x])
        if role is int and traced(x).dtype in dtypes.FLOATS:
            raise DTypeError(f"{kernel.target} takes an int, but got {form_of(x)}")
        return node_of(x) if role is In else held_node(x)

    types = [form.but(weak=False).type for form in forms]
    try:
        nodes = custom.call(kernel, types, *map(argument, kernel.inputs, args))
    except LengthNeededError as needed:
        operator.index(size_of(needed.length))  # Where it can, this traces again with that length fixed.
        raise
    results = tuple(wrap(node, form.but(weak=False)) for node, form in zip(nodes, forms, strict=True))
    return results if several else results[0]
