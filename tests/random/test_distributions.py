import numpy as np
import pytest
from scipy import special, stats

import accy
from accy import random
from accy.base.errors import CheckError, DTypeError, ShapeError

COUNT = 5000
UNLIKELY = 1e-3

CONTINUOUS = {
    "uniform": (lambda key: random.uniform(key, COUNT), stats.uniform()),
    "uniform_range": (lambda key: random.uniform(key, COUNT, accy.float64, -2, 3), stats.uniform(-2, 5)),
    "normal": (lambda key: random.normal(key, COUNT), stats.norm()),
    "exponential": (lambda key: random.exponential(key, COUNT), stats.expon()),
    "gamma_small": (lambda key: random.gamma(key, 0.3, COUNT), stats.gamma(0.3)),
    "gamma": (lambda key: random.gamma(key, 2.5, COUNT), stats.gamma(2.5)),
    "gamma_double": (lambda key: random.gamma(key, 0.9, COUNT, accy.float64), stats.gamma(0.9)),
    "gamma_large": (lambda key: random.gamma(key, 1e6, COUNT), stats.gamma(1e6)),
    "truncated": (lambda key: random.truncated_normal(key, -1.0, 2.0, COUNT), stats.truncnorm(-1, 2)),
    "truncated_tail": (
        lambda key: random.truncated_normal(key, 6.0, np.inf, COUNT),
        stats.truncnorm(6, np.inf),
    ),
}


@pytest.fixture
def key(device):
    return random.key(1, device=device)


@pytest.fixture
def plain_key():
    return random.key(1, device="reference")


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(key, name):
    draw, distribution = CONTINUOUS[name]
    assert stats.kstest(np.asarray(draw(key), float), distribution.cdf).pvalue > UNLIKELY


def test_discrete(key):
    def fits(draws, probabilities):
        return (
            stats.chisquare(np.bincount(np.asarray(draws)), COUNT * np.array(probabilities)).pvalue > UNLIKELY
        )

    assert fits(random.bernoulli(key, 0.2, COUNT), [0.8, 0.2])
    assert fits(random.randint(key, COUNT, 0, 7), [1 / 7] * 7)
    logits = np.float32([1, 0, 2, -np.inf])
    assert fits(random.categorical(key, logits, shape=COUNT), special.softmax(logits[:3].astype(float)))


@pytest.mark.parametrize("dtype", [accy.bfloat16, accy.float16])
def test_half_uniforms_stay_below_one(plain_key, dtype):
    draws = random.uniform(plain_key, 20_000, dtype)
    assert draws.dtype == dtype
    assert (float(draws.min()), float(draws.max())) == (0, 1 - float(accy.finfo(dtype).eps) / 2)


@pytest.mark.parametrize(("low", "high", "dtype"), [(-(2**63), 2**62, accy.int64), (0, 256, accy.uint8)])
def test_randint_scales_a_fraction_exactly(plain_key, low, high, dtype):
    pairs = np.asarray(random.bits(plain_key, (50, 2), accy.uint64)).tolist()
    expected = [low + ((upper << 64 | lower) * (high - low) >> 128) for upper, lower in pairs]
    assert random.randint(plain_key, 50, low, high, dtype).tolist() == expected


def test_permutation(key):
    order = np.asarray(random.permutation(key, 100))
    assert sorted(order) == list(range(100))
    assert abs(stats.spearmanr(order, range(100)).statistic) < 0.3
    x = np.arange(200).reshape(2, 100)
    np.testing.assert_array_equal(random.permutation(key, x, axis=1), x[:, order])


def test_a_draw_does_not_depend_on_how_many_follow(plain_key):
    for draw in (
        random.normal,
        lambda key, n: random.gamma(key, 1.0, n),
        lambda key, n: random.randint(key, n, 0, 9),
    ):
        assert draw(plain_key, 7).tolist() == draw(plain_key, 300)[:7].tolist()


@pytest.mark.parametrize("algorithm", ["threefry", "squares"])
def test_gamma_from_short_blocks(algorithm):
    draws = np.asarray(random.gamma(random.key(1, algorithm), 0.7, COUNT), float)
    assert stats.kstest(draws, stats.gamma(0.7).cdf).pvalue > UNLIKELY
    assert stats.pearsonr(draws[1:], draws[:-1]).pvalue > UNLIKELY


def test_gamma_by_names(plain_key):
    a = np.float32([[1, 50, 900], [0.5, 7, 20]])
    plain = random.gamma(plain_key, a[..., None], (2, 3, 4))
    named = random.gamma(
        plain_key, accy.asarray(a.T, device="reference").named("b", "a"), {"c": 4, "a": 2, "b": 3}
    )
    assert named.unnamed("a", "b", "c").tolist() == plain.tolist()


def test_parameters_give_the_shape(plain_key):
    assert np.isnan(np.asarray(random.gamma(plain_key, np.array([1, 0, -1, np.nan, np.inf])))).tolist() == [
        0,
        1,
        1,
        1,
        1,
    ]
    assert random.bernoulli(plain_key, np.array([0.0, 1.0])).tolist() == [False, True]
    certain = accy.asarray(np.where(np.eye(3)[:, [2, 0]], 0, -np.inf), device="reference")
    assert random.categorical(plain_key, certain, axis=0).tolist() == [2, 0]
    assert random.categorical(plain_key, certain.named("word", "row"), "word").unnamed("row").tolist() == [
        2,
        0,
    ]
    assert random.normal(plain_key, (0, 3)).shape == (0, 3)


def test_mistakes(plain_key):
    with pytest.raises(DTypeError, match="gives floats"):
        random.normal(plain_key, 3, accy.int32)
    with pytest.raises(ShapeError, match="do not fit the shape"):
        random.bernoulli(plain_key, np.ones((2, 3)), (3,))
    for low, high in ((3, 3), (0, 257), (-1, 5)):
        with pytest.raises(CheckError, match="minval < maxval, within uint8"):
            np.asarray(random.randint(plain_key, 3, low, high, accy.uint8))
    with pytest.raises(CheckError, match="lower <= upper"):
        np.asarray(random.truncated_normal(plain_key, 2.0, 1.0))
