"""Keys, and the raw bits that they stand for.

A key is an ordinary array, so it passes through every transform and into checkpoints. Its type tells its
algorithm: uint32[4] is Philox (two key words, then the counter's two high words), uint32[2] is Threefry and
uint64[1] is Squares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import accy
from accy import Array
from accy.array.context import as_dtype
from accy.array.core import wrap
from accy.array.lengths import Size
from accy.array.named import arranged, listed, with_names
from accy.array.operation import Sizes, operation
from accy.array.promotion import as_shape
from accy.array.tracing import composite
from accy.base.dtypes import INTEGERS, UNSIGNED, DType, uint32, uint64
from accy.base.errors import DTypeError, ShapeError
from accy.base.scramblers import halves, joined
from accy.random.generators import paired, philox, squares, threefry

# Each way to derive a key changes its parent differently, so that none repeats another or `bits`.
SEEDING, SPLITTING, FOLDING = 0x243F6A88, 0x85A308D3, 0x13198A2E


class Algorithm(NamedTuple):
    dtype: DType
    length: int
    block: Callable[[Array, Sequence[Array]], list[Array]]
    """The uint32 words for a uint64 counter, given a key as uint64s."""
    block_length: int


ALGORITHMS = {
    "philox": Algorithm(uint32, 4, lambda counter, key: philox(counter, key[1], key[0]), 4),
    "threefry": Algorithm(uint32, 2, lambda counter, key: threefry(counter, key[0]), 2),
    "squares": Algorithm(uint64, 1, lambda counter, key: [squares(counter, key[0])], 1),
}


def _algorithm_of(key: Array) -> str:
    for name, algorithm in ALGORITHMS.items():
        if key.dtype == algorithm.dtype and key.shape == (algorithm.length,):
            return name
    raise DTypeError(f"expected one key from accy.random.key, but got {listed([key])}; for several, use vmap")


def _elements(key: Array) -> Sequence[Array]:
    key = with_names(key, None)
    return [key[0]] if key.dtype == uint64 else paired(key)


def _as_uint64(name: str, x: Array) -> Array:
    if x._data.dtype not in INTEGERS or x.ndim:
        raise DTypeError(f"{name} takes one integer of at most 64 bits, but got {listed([x])}")
    return wrap(x._data).astype(uint64)  # No longer a Python int, so a negative one wraps.


def _derived(parent: Sequence[Array], way: int, counter: Array, algorithm: str) -> Array:
    """A key for each `counter`. Philox mixes them, whatever algorithm they are for."""
    stream = parent[1] if len(parent) == 2 else accy.zeros_like(parent[0])
    mixed = philox(counter, stream, parent[0] ^ way << 32)
    elements = [joined(*mixed[:2]) | 1] if algorithm == "squares" else mixed[: ALGORITHMS[algorithm].length]
    return accy.stack(elements, axis=-1)


def laid_out(shape: Sizes, fill: Callable[[Size], Array]) -> Array:
    """`fill(count)` as an array of `shape`. Named axes are filled in alphabetical order, whatever theirs."""
    if not isinstance(shape, dict):
        shape = as_shape(shape)
        if any(length < 0 for length in shape):
            raise ShapeError(f"a length cannot be negative, but got the shape {shape}")
        return fill(math.prod(shape)).reshape(shape)
    ordered = sorted(shape)
    values = with_names(laid_out([shape[name] for name in ordered], fill), ordered)
    return with_names(arranged(values, list(shape)), list(shape))


def words(key: Array, count: Size, width: int = 1) -> Sequence[Array]:
    """The key's first `count × width` words, dealt out in turn into `width` arrays."""
    name = _algorithm_of(key)
    algorithm = ALGORITHMS[name]

    def definition(key: Array) -> Array:
        blocks = (count * width + algorithm.block_length - 1) // algorithm.block_length
        stream = accy.stack(algorithm.block(accy.arange(blocks).astype(uint64), _elements(key)), axis=-1)
        return stream.reshape(blocks * algorithm.block_length)[: count * width].reshape(count, width)

    return accy.unstack(composite("random_words", definition, key, algorithm=name), axis=1)


def words_at(key: Array, place: Array, width: int) -> list[Array]:
    """`width` words of the key's stream that belong to one uint64 `place` alone."""
    algorithm = ALGORITHMS[_algorithm_of(key)]
    blocks = -(-width // algorithm.block_length)
    counters = (place * blocks + block for block in range(blocks))
    return [word for counter in counters for word in algorithm.block(counter, _elements(key))][:width]


@operation
def key(seed: Array | int, algorithm: str = "philox", *, device: Any = None) -> Array:
    """A key for `algorithm`, which is "philox", "threefry" or "squares", from a 64-bit `seed`."""
    if algorithm not in ALGORITHMS:
        raise ValueError(f"the algorithms are {', '.join(map(repr, ALGORITHMS))}, but got {algorithm!r}")
    seed = _as_uint64("random.key", seed)  # type: ignore[arg-type]
    if algorithm == "squares":
        return _derived([seed], SEEDING, accy.zeros_like(seed), algorithm)
    return accy.pad(accy.stack(halves(seed)), (0, ALGORITHMS[algorithm].length - 2))


@operation(names="own")
def split(key: Array, num: Sizes = 2) -> Array:
    """`num` independent keys, along the first axis. `num` may be a shape, or a dict that names the axes."""
    algorithm = _algorithm_of(key)
    counters = laid_out(num, accy.arange)
    keys = _derived(_elements(key), SPLITTING, with_names(counters, None).astype(uint64), algorithm)
    return with_names(keys, counters.names and (*counters.names, "key_word"))


@operation(names="own")
def fold_in(key: Array, data: Array | int) -> Array:
    """An independent key for each integer `data`, such as the number of a step."""
    algorithm = _algorithm_of(key)
    return _derived(_elements(key), FOLDING, _as_uint64("random.fold_in", data), algorithm)  # type: ignore[arg-type]


@operation(names="own")
def bits(key: Array, shape: Sizes = (), dtype: Any = uint32) -> Array:
    """Random unsigned integers. Each takes the next word of the key's stream, or two if it is 64 bits."""
    dtype = as_dtype(dtype)
    if dtype not in UNSIGNED:
        raise DTypeError(f"random.bits gives unsigned integers, not {dtype}")
    if dtype == uint64:
        return laid_out(shape, lambda count: joined(*words(key, count, 2)))
    return laid_out(shape, lambda count: words(key, count)[0].astype(dtype))
