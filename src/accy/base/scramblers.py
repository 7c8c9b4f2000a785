"""Philox and Threefry, from "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).

They use only operators, so they serve NumPy arrays, accy arrays and kernel values alike. Every operand and
result is a uint64 that holds two words, with the first in its low half.
"""

from typing import Any

from accy.base.dtypes import DType, uint32, uint64

PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
THREEFRY_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
THREEFRY_PARITY = 0x1BD11BDA

_LOW = 0xFFFFFFFF


def halves(x: Any) -> list[Any]:
    """The low and the high word of a uint64."""
    return [x.astype(uint32), (x >> 32).astype(uint32)]


def joined(low: Any, high: Any) -> Any:
    return low.astype(uint64) & _LOW | high.astype(uint64) << 32


def rotated(x: Any, by: int) -> Any:
    return x << by | x >> (8 * x.dtype.itemsize - by)


def philox(low: Any, high: Any, key: Any, rounds: int = 10, word: DType = uint64) -> tuple[Any, Any]:
    """Four words from a counter of four. Meanwhile each is held in a `word`.

    In a uint64 it lies below whatever is left there: that is where a vector unit's widening multiplication
    reads it, so a round needs no shuffle.
    """
    a, b, c, d, *keys = (x.astype(word) for pair in (low, high, key) for x in (pair, pair >> 32))
    for _ in range(rounds):
        first, second = (
            (x.astype(uint64) & _LOW) * m for x, m in zip((a, c), PHILOX_MULTIPLIERS, strict=True)
        )
        a, c = (second >> 32).astype(word) ^ b ^ keys[0], (first >> 32).astype(word) ^ d ^ keys[1]
        b, d = second.astype(word), first.astype(word)
        keys = [x + step for x, step in zip(keys, PHILOX_KEY_STEPS, strict=True)]
    return joined(a, b), joined(c, d)


def philox_low(low: Any, high: Any, key: Any) -> Any:
    return philox(low, high, key)[0]


def philox_high(low: Any, high: Any, key: Any) -> Any:
    return philox(low, high, key)[1]


def threefry(counter: Any, key: Any, rounds: int = 20) -> Any:
    """Two words from a counter of two."""
    (a, b), keys = halves(counter), halves(key)
    keys.append(keys[0] ^ keys[1] ^ THREEFRY_PARITY)
    a, b = a + keys[0], b + keys[1]
    for done in range(1, rounds + 1):
        a = a + b
        b = rotated(b, THREEFRY_ROTATIONS[(done - 1) % 8]) ^ a
        if done % 4 == 0:
            turn = done // 4
            a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return joined(a, b)
