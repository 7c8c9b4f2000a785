"""What threads do together, on a GPU's subgroups and in the CPU's emulation of them."""

import dataclasses

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.base.errors import KernelError
from accy.kernel import matrix
from accy.kernel.simulator import GPU, simulate

rng = np.random.default_rng(0)


@k.define
def subgroups(out: k.Out, x: k.In):
    b, t = k.blocks(x.shape[0]), k.threads(x.shape[1])
    own = x[b, t]
    out[0, b, t] = k.shuffle(own, k.lane() + 3)
    out[1, b, t] = k.subgroup_reduce(own, "maximum")
    out[2, b, t] = k.subgroup_scan(own)
    out[3, b, t] = k.ballot(own > 0)
    for _ in range(t // 32):
        own = k.subgroup_reduce(own)
    if t < 32:
        own = k.shuffle(own, 5)
    out[4, b, t] = own


def test_subgroups_even_where_they_part_ways(launch):
    x = rng.integers(-9, 9, size=(2, 3, 32))
    out = launch(subgroups, np.zeros((5, 2, 96), int), x.reshape(2, 96)).reshape(5, 2, 3, 32)
    parted = np.stack([x[:, 0, 5], x[:, 1].sum(1), 32 * x[:, 2].sum(1)], 1)
    votes = ((x > 0) << np.arange(32)).sum(2)
    expected = np.roll(x, -3, 2), x.max(2)[..., None], x.cumsum(2), votes[..., None], parted[..., None]
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


@k.define
def blockwide(out: k.Out, x: k.In):
    t = k.threads(x.shape[1])
    for row in range(x.shape[0]):
        out[0, row, t] = k.block_reduce(x[row, t], "minimum")
        out[1, row, t], out[2, row, t] = k.block_scan(x[row, t])


@pytest.mark.parametrize("threads", [1, 8, 32, 50, 96, 512])
def test_blocks_of_any_size(launch, threads):
    x = rng.integers(-99, 99, size=(2, threads)).astype(np.float32)
    expected = x.min(1, keepdims=True), x.cumsum(1) - x, x.sum(1, keepdims=True)
    np.testing.assert_array_equal(launch(blockwide, np.stack([x] * 3), x), np.broadcast_arrays(*expected))


def test_bools_are_counted_by_blocks_and_joined_by_atomics(launch):
    @k.define
    def counted(out: k.Out, any_: k.Out):
        t = k.threads(512)
        out[0, t], out[1, t] = k.block_reduce(t % 2 == 1), k.block_scan(t % 2 == 1)[0]
        any_.atomic("add", t % 2, t % 2 == 1)

    counts, any_ = launch(counted, (np.zeros((2, 512), int), np.zeros(2, bool)))
    np.testing.assert_array_equal(counts, [np.full(512, 256), np.arange(512) // 2])
    assert any_.view("u1").tolist() == [0, 1]


@k.define
def tensor_cores(out: k.Out, a: k.In, b: k.In):
    t = k.threads(32)
    left, right = k.shared((16, 16), a.dtype), k.shared((16, 16), b.dtype)
    for tile, source in ((left, a), (right, b)):
        matrix.copy_async(tile.address((t // 2, t % 2 * 8)), source.address((t // 2, t % 2 * 8)), 8)
    matrix.commit_copies()
    matrix.await_copies(0)
    matrix.subgroup_barrier()
    x = matrix.load_fragments(left.address((t % 16, t // 16 * 8)), transposed=False)
    y = matrix.load_fragments(right.address((t % 16, t // 16 * 8)), transposed=True)
    for half in k.unrolled(2):
        columns = k.permute(y, y, [4 * half + lane for lane in range(4)])
        sums = matrix.warp_product(x, columns, k.pack([0.0] * 4))
        for lane in k.unrolled(4):
            out[lane // 2 * 8 + t // 4, 8 * half + t % 4 * 2 + lane % 2] = sums[lane]


def test_asynchronous_copies_and_matrix_instructions(launch, hardware):
    if hardware.name == "webgpu":
        pytest.skip("WebGPU has neither")
    a, b = rng.integers(-4, 5, size=(2, 16, 16)).astype(np.float16)
    np.testing.assert_array_equal(launch(tensor_cores, accy.spec("float32", (16, 16)), a, b), a @ b)


def test_vectors_wide_multiplies_and_bits(launch):
    @k.define
    def bits(out: k.Out, x: k.In):
        t = k.threads(4)
        words = x.vector(4 * t, 4)
        out[4 * t] = k.multiply_high(words, words) ^ k.count_ones(words) << k.leading_zeros(words)

    x = rng.integers(2**20, 2**32, size=16, dtype=np.uint32)
    expected = [n * n >> 32 ^ n.bit_count() << 32 - n.bit_length() for n in x.tolist()]
    np.testing.assert_array_equal(launch(bits, x, x), expected)


@k.define
def alike(out: k.Out, x: k.In):
    t = k.threads(x.shape[0])
    out[t] = k.peers(x[t], 3)


def test_peers(launch):
    x = rng.integers(-99, 99, size=(2, 32))
    expected = ((x[..., None] % 8 == x[:, None] % 8) << np.arange(32)).sum(2).ravel()
    np.testing.assert_array_equal(launch(alike, np.zeros(64, int), x.ravel()), expected)
    target, out = dataclasses.replace(GPU, features=frozenset({"peers"})), np.zeros(64, int)
    simulate(alike.instantiate(target, out, x.ravel()), [out, x.ravel()], target=target)
    np.testing.assert_array_equal(out, expected)


@k.define
def looked_up(out: k.Out, x: k.In, places: k.In):
    out[0] = k.lookup(x.vector(0, 32), places.vector(0, 16))


def test_lookup():
    arrays = np.zeros(16, np.float32), np.arange(32, dtype=np.float32), np.arange(16, dtype=np.int32) * 7
    target = dataclasses.replace(GPU, vector_bytes=64, features=frozenset({"lookup"}))
    simulate(looked_up.instantiate(target, *arrays), arrays, target=target)
    np.testing.assert_array_equal(arrays[0], arrays[2] % 32)
    with pytest.raises(KernelError, match="cannot look up"):
        looked_up.instantiate(GPU, *arrays)


@k.define
def positives(out: k.Out, x: k.In):
    values = x.vector(0, 8)
    out[0] = k.compress(values, values > 0)
    out[8] = k.lane_bits(values > 0)


def test_compress_and_lane_bits():
    x, out = np.array([3, -1, 0, 7, 2, -5, -6, 1]), np.zeros(9, int)
    target = dataclasses.replace(GPU, features=frozenset({"compress"}))
    simulate(positives.instantiate(target, out, x), [out, x], target=target)
    assert [*out[:4], out[8]] == [3, 7, 2, 1, 0b10011001]
    with pytest.raises(KernelError, match="cannot compress"):
        positives.instantiate(GPU, out, x)
