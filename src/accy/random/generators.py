"""Counter-based generators: keyed functions that scramble a counter.

Counters and keys are uint64s. Philox and Threefry are written in `accy.base.scramblers`. Squares is from
"Squares: a fast counter-based RNG" (arXiv 2004.06278).
"""

from __future__ import annotations

import accy
from accy import Array
from accy.array.core import node_of, wrap
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import converted
from accy.base import scramblers
from accy.base.dtypes import INTEGERS, DType, uint32, uint64
from accy.base.errors import DTypeError, ShapeError
from accy.base.scramblers import halves, joined, rotated
from accy.tensor import primitives as p


def _scrambled(op: str, *operands: Array) -> Array:
    return wrap(p.apply(op, *map(node_of, accy.broadcast_arrays(*operands))))


def philox(counter: Array, stream: Array, key: Array) -> list[Array]:
    """Four words. `counter` and `stream` are the low and the high half of Philox's own counter."""
    pairs = (_scrambled(op, counter, stream, key) for op in ("philox_low", "philox_high"))
    return [word for pair in pairs for word in halves(pair)]


def threefry(counter: Array, key: Array) -> list[Array]:
    """Two words."""
    return halves(_scrambled("threefry", counter, key))


def squares(counter: Array, key: Array) -> Array:
    """One word."""
    x = start = counter * key
    for addend in (start, start + key, start):
        x = rotated(x * x + addend, 32)
    return halves(x * x + (start + key))[1]


def _unsigned(name: str, x: Array, dtype: DType) -> Array:
    if x.dtype not in INTEGERS:
        raise DTypeError(f"{name} takes integers, but got {listed([x])}")
    return converted(x, dtype)


def paired(words: Array) -> list[Array]:
    """The words on the last axis, joined two by two."""
    return [joined(words[..., at], words[..., at + 1]) for at in range(0, words.shape[-1], 2)]


def _pairs(name: str, x: Array, count: int) -> list[Array]:
    if x.shape[-1:] != (count,):
        raise ShapeError(f"{name} needs {count} words on the last axis, but got {listed([x])}")
    return paired(_unsigned(name, x, uint32))


@operation
def philox4x32(counter: Array, key: Array, rounds: int = 10) -> Array:
    """Philox on uint32 words: 4 on the last axis of `counter` and of the result, and 2 on that of `key`."""
    (low, high), (secret,) = _pairs("philox4x32", counter, 4), _pairs("philox4x32", key, 2)
    words = [word for pair in scramblers.philox(low, high, secret, rounds) for word in halves(pair)]
    return accy.stack(accy.broadcast_arrays(*words), axis=-1)


@operation
def threefry2x32(counter: Array, key: Array, rounds: int = 20) -> Array:
    """Threefry on uint32 words: 2 on the last axis of `counter`, `key` and the result."""
    (number,), (secret,) = _pairs("threefry2x32", counter, 2), _pairs("threefry2x32", key, 2)
    return accy.stack(halves(scramblers.threefry(number, secret, rounds)), axis=-1)


@operation(names="aligned")
def squares32(counter: Array, key: Array) -> Array:
    """Squares, from uint64 to uint32. It is only random if `key` is odd and well mixed."""
    return squares(_unsigned("squares32", counter, uint64), _unsigned("squares32", key, uint64))
