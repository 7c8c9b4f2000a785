import numpy as np
import pytest

import accy
from accy import random
from accy.base.errors import DTypeError, ShapeError

ONES = 0xFFFFFFFF
ALGORITHMS = ["philox", "threefry", "squares"]


def test_philox_known_answers(device):
    counters = accy.asarray([[0] * 4, [ONES] * 4], dtype=accy.uint32, device=device)
    assert random.philox4x32(counters, counters[:, :2]).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
    ]


def test_threefry_known_answers(device):
    words = accy.asarray([[0, 0], [ONES, ONES]], dtype=accy.uint32, device=device)
    assert random.threefry2x32(words, words).tolist() == [[0x6B200159, 0x99BA4EFE], [0x1CB996FC, 0xBB002BE7]]


def test_squares_known_answers(device):
    counters = accy.asarray([0, 1, 0x100000005], dtype=accy.uint64, device=device)
    assert random.squares32(counters, 0x9E32E1CBC5F1374B).tolist() == [0xA23697A9, 0xB92BAA51, 0xFDC7FB27]


def test_philox_bits_are_its_blocks_in_order(device):
    counters = np.uint32([[block, 0, 0, 0] for block in range(4)])
    blocks = random.philox4x32(accy.asarray(counters, device="reference"), np.uint32([7, 1]))
    drawn = random.bits(random.key(2**32 + 7, device=device), (3, 5))
    np.testing.assert_array_equal(drawn, np.asarray(blocks).ravel()[:15].reshape(3, 5))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_device_draws_the_same(device, algorithm):
    def draw(seed):
        key = random.fold_in(random.split(random.key(seed, algorithm))[1], 3)
        return random.bits(key, 37, accy.uint64), random.uniform(key, 37), random.randint(key, 37, -5, 10**12)

    with accy.default_device("reference"):
        expected = draw(-1)
    for result, wanted in zip(accy.jit(draw)(accy.asarray(-1, device=device)), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_related_keys_give_unrelated_streams(algorithm):
    with accy.default_device("reference"):
        first, second = (random.key(seed, algorithm) for seed in (0, 1))
        keys = [first, second, *random.split(first), *random.split(second), random.fold_in(first, 0)]
        streams = np.array([random.bits(key, 4000) for key in keys])
    assert abs(np.corrcoef(streams) - np.eye(len(keys))).max() < 0.06
    assert abs(np.unpackbits(streams.view(np.uint8)).reshape(-1, 32).mean(0) - 0.5).max() < 0.012
    assert not np.isin(np.array(keys[2:]).view(np.uint32), streams[:2]).any()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_neighbouring_seeds_and_steps_never_meet(algorithm):
    def first_draws(seed):
        key = random.key(seed, algorithm)
        keys = [key, *random.split(key), random.fold_in(key, 0), random.fold_in(key, 1)]
        return accy.stack([random.bits(each, 2, accy.uint64) for each in keys]).ravel()

    draws = np.asarray(accy.jit(accy.vmap(first_draws))(accy.arange(4000)))
    assert np.unique(draws).size == draws.size
    beside_the_next_seed = np.hstack([draws[:-1], draws[1:]]).astype(float)
    assert abs(np.corrcoef(beside_the_next_seed.T) - np.eye(20)).max() < 0.07


@pytest.mark.parametrize(("shape", "axis"), [((70_001,), 0), ((9, 200), 1), ((9, 201), 1), ((9, 200), 0)])
def test_a_fused_sum_sees_each_word_in_its_place(device, shape, axis):
    def weighted(key):
        return (random.bits(key, shape) * accy.arange(shape[-1]).astype(accy.uint32)).sum(axis)

    words = np.asarray(random.bits(random.key(3, device="reference"), shape))
    expected = (words * np.arange(shape[-1], dtype=np.uint32)).sum(axis)
    np.testing.assert_array_equal(accy.jit(weighted)(random.key(3, device=device)), expected)


def test_keys_under_vmap_and_with_names():
    with accy.default_device("reference"):
        key = random.key(0)
        expected = [random.uniform(each, 3).tolist() for each in random.split(key, 4)]
        assert accy.vmap(lambda key: random.uniform(key, 3))(random.split(key, 4)).tolist() == expected
        mapped = accy.vmap(lambda key: random.uniform(key, {"x": 3}), in_axes="run")(
            random.split(key, {"run": 4})
        )
        assert mapped.unnamed("run", "x").tolist() == expected
        ab, ba = random.normal(key, {"a": 2, "b": 3}), random.normal(key, {"b": 3, "a": 2})
        assert ba.names == ("b", "a")
        assert ab.unnamed("a", "b").tolist() == ba.unnamed("a", "b").tolist()


def test_a_seed_is_any_64_bits():
    with accy.default_device("reference"):
        for seed in (2**64 - 1, -1, np.uint64(2**64 - 1)):
            assert random.key(seed, "threefry").tolist() == [ONES, ONES]


def test_mistakes():
    with accy.default_device("reference"):
        with pytest.raises(DTypeError, match="at most 64 bits"):
            random.key(2**64)
        with pytest.raises(ShapeError, match="negative"):
            random.normal(random.key(0), (-2, -3))
        with pytest.raises(DTypeError, match=r"one key .* uint32\[3, 4\]"):
            random.normal(random.split(random.key(0), 3))
        with pytest.raises(DTypeError, match=r"accy\.random\.key"):
            random.normal(0, (3,))
        with pytest.raises(DTypeError, match="one integer"):
            random.key(0.5)
        with pytest.raises(ValueError, match="'philox', 'threefry', 'squares'"):
            random.key(0, "mersenne")
        with pytest.raises(ShapeError, match="4 words"):
            random.philox4x32(np.zeros(3, np.uint32), np.zeros(2, np.uint32))
