"""Kernels with threads, shared memory and barriers give one answer on every device."""

import numpy as np
import pytest

from accy import kernel as k
from accy.backends import get_device
from accy.base.dtypes import float32, int32
from accy.base.errors import KernelError
from accy.kernel.serialize import serialize
from accy.kernel.simulator import simulate


@k.define
def tiled_transpose(out: k.Out, x: k.In):
    rows, columns = x.shape
    (down, across), (i, j) = k.blocks(-(-rows // 16), -(-columns // 16)), k.threads(16, 16)
    tile = k.shared((16, 17), x.dtype)
    if 16 * down + i < rows and 16 * across + j < columns:
        tile[i, j] = x[16 * down + i, 16 * across + j]
    k.barrier()
    if 16 * across + i < columns and 16 * down + j < rows:
        out[16 * across + i, 16 * down + j] = tile[j, i]


@k.define
def centred_rows(out: k.Out, x: k.In):
    """A register and a variable live across barriers, and a variable steers the loop around them."""
    row, t = k.blocks(x.shape[0]), k.threads(x.shape[1])
    sums, mine = k.shared(x.shape[1], x.dtype), 2 * x[row, t]
    sums[t] = mine
    k.barrier()
    left = x.shape[1]
    while left > 1:
        half = (left + 1) // 2
        if t + half < left:
            sums[t] += sums[t + half]
        k.barrier()
        left = half
    out[row, t] = mine - sums[0]


@k.define
def tiled_product(out: k.Out, a: k.In, b: k.In):
    (down, across), (i, j) = k.blocks(out.shape[0] // 8, out.shape[1] // 8), k.threads(8, 8)
    left, right, total = k.shared((8, 8), a.dtype), k.shared((8, 8), a.dtype), 0.0
    for step in range(0, a.shape[1], 8):
        left[i, j], right[i, j] = a[8 * down + i, step + j], b[step + i, 8 * across + j]
        k.barrier()
        for inner in range(8):
            total += left[i, inner] * right[inner, j]
        k.barrier()
    out[8 * down + i, 8 * across + j] = total


@k.define
def rolled_rows(out: k.Out, x: k.In, turns: k.In):
    """The data says how often a block meets its barriers, and each thread holds a vector."""
    row, t = k.blocks(x.shape[0]), k.threads(x.shape[1] // 4)
    ring, four = k.shared(x.shape[1], x.dtype), x.vector((row, 4 * t), 4)
    if turns[row] != 2:
        for _ in range(turns[row] + 1):
            ring[(4 * t + 4) % x.shape[1]] = four
            k.barrier()
            four = ring.vector(4 * t, 4)
            k.barrier()
    out[row, 4 * t] = four


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(float32)


def cases():
    x, a, b, turns = numbers(4, 24), numbers(16, 24), numbers(24, 8), np.array([3, -1, 2, 0], int32)
    rolled = [np.roll(row, 0 if n == 2 else 4 * (n + 1)) for row, n in zip(x, turns, strict=True)]
    yield tiled_transpose, [numbers(37, 21)], numbers(37, 21).T.copy()
    for rows in (numbers(3, 64), numbers(3, 37), numbers(2, 1)):
        yield centred_rows, [rows], 2 * (rows - rows.sum(1, keepdims=True))
    yield tiled_product, [a, b], a @ b
    yield rolled_rows, [x, turns], np.array(rolled)


each_case = pytest.mark.parametrize(("definition", "inputs", "expected"), list(cases()))


@each_case
def test_every_device_agrees_with_numpy(run, definition, inputs, expected):
    np.testing.assert_array_equal(run(definition, np.zeros_like(expected), *inputs), expected)


@each_case
def test_the_serial_kernel_is_sound(definition, inputs, expected):
    target, out = get_device("cpu").target, np.zeros_like(expected)
    kernel = serialize(definition.instantiate(target, out, *inputs), lanes=8)
    simulate(kernel, [out, *inputs], target=target)
    assert kernel.threads == 1
    np.testing.assert_array_equal(out, expected)


def test_a_shuffle_needs_whole_subgroups():
    @k.define
    def swapped(out: k.Out):
        t = k.threads(20)
        out[t] = k.shuffle(out[t], t ^ 1)

    with pytest.raises(KernelError, match="whole subgroups"):
        swapped.instantiate(get_device("cpu").target, np.zeros(32))
