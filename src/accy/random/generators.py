"""Counter-based generators: keyed functions that scramble a counter.

Philox and Threefry are from "Parallel random numbers: as easy as 1, 2, 3" (SC 2011), and Squares is from
"Squares: a fast counter-based RNG" (arXiv 2004.06278).
"""

from __future__ import annotations

from collections.abc import Sequence

import accy
from accy import Array
from accy.array.named import listed
from accy.array.operation import operation
from accy.array.promotion import converted
from accy.base.dtypes import INTEGERS, DType, uint32, uint64
from accy.base.errors import DTypeError, ShapeError

PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
THREEFRY_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
THREEFRY_PARITY = 0x1BD11BDA


def halves(x: Array) -> list[Array]:
    """The low and the high word of a uint64."""
    return [x.astype(uint32), (x >> 32).astype(uint32)]


def joined(low: Array, high: Array) -> Array:
    return low.astype(uint64) | high.astype(uint64) << 32


def _rotated(x: Array, by: int) -> Array:
    return x << by | x >> (8 * x.itemsize - by)


def philox(counter: Sequence[Array], key: Sequence[Array], rounds: int = 10) -> list[Array]:
    """Four words from a counter of four and a key of two."""
    a, b, c, d = counter
    for _ in range(rounds):
        a_low, a_high = halves(a.astype(uint64) * PHILOX_MULTIPLIERS[0])
        c_low, c_high = halves(c.astype(uint64) * PHILOX_MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


def threefry(counter: Sequence[Array], key: Sequence[Array], rounds: int = 20) -> list[Array]:
    """Two words from a counter of two and a key of two."""
    schedule = [*key, key[0] ^ key[1] ^ THREEFRY_PARITY]
    a, b = counter[0] + key[0], counter[1] + key[1]
    for done in range(1, rounds + 1):
        a = a + b
        b = _rotated(b, THREEFRY_ROTATIONS[(done - 1) % 8]) ^ a
        if done % 4 == 0:
            turn = done // 4
            a, b = a + schedule[turn % 3], b + (schedule[(turn + 1) % 3] + turn)
    return [a, b]


def squares(counter: Array, key: Array) -> Array:
    """One word from a uint64 counter and key."""
    x = start = counter * key
    for addend in (start, start + key, start):
        x = _rotated(x * x + addend, 32)
    return halves(x * x + (start + key))[1]


def _unsigned(name: str, x: Array, dtype: DType) -> Array:
    if x.dtype not in INTEGERS:
        raise DTypeError(f"{name} takes integers, but got {listed([x])}")
    return converted(x, dtype)


def _words(name: str, x: Array, count: int) -> Sequence[Array]:
    if x.shape[-1:] != (count,):
        raise ShapeError(f"{name} needs {count} words on the last axis, but got {listed([x])}")
    return accy.unstack(_unsigned(name, x, uint32), axis=-1)


@operation
def philox4x32(counter: Array, key: Array, rounds: int = 10) -> Array:
    """Philox on uint32 words: 4 on the last axis of `counter` and of the result, and 2 on that of `key`."""
    words = philox(_words("philox4x32", counter, 4), _words("philox4x32", key, 2), rounds)
    return accy.stack(accy.broadcast_arrays(*words), axis=-1)


@operation
def threefry2x32(counter: Array, key: Array, rounds: int = 20) -> Array:
    """Threefry on uint32 words: 2 on the last axis of `counter`, `key` and the result."""
    words = threefry(_words("threefry2x32", counter, 2), _words("threefry2x32", key, 2), rounds)
    return accy.stack(words, axis=-1)


@operation(names="aligned")
def squares32(counter: Array, key: Array) -> Array:
    """Squares, from uint64 to uint32. It is only random if `key` is odd and well mixed."""
    return squares(_unsigned("squares32", counter, uint64), _unsigned("squares32", key, uint64))
