"""The rules in docs/semantics.md. Data comes as an argument, as a constant, and tiled past a vector."""

import math

import numpy as np
import pytest
from numpy import inf, nan

import accy
from accy.base.errors import BoundsError, DonationError, DTypeError, RangeError

TILES = 37
LOWEST = -(2**31)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


@pytest.fixture(autouse=True)
def on_device(device):
    with accy.default_device(device):
        yield


@pytest.fixture(params=["argument", "constant", "tiled"])
def run(request):
    """Calls a function, and gives its result in NumPy. For "tiled" it is mapped over many copies."""

    def call(function, *data):
        if request.param == "argument":
            return np.asarray(function(*map(accy.asarray, data)))
        if request.param == "constant":
            return np.asarray(accy.jit(lambda: function(*map(accy.asarray, data)))())
        copies = [np.stack([x] * TILES, -1) for x in data]
        results = np.asarray(accy.jit(accy.vmap(function, -1, -1))(*copies))
        np.testing.assert_array_equal(results, np.stack([results[..., 0]] * TILES, -1))
        return results[..., -1]

    return call


def gradient(function):
    return accy.grad(lambda x: function(x).sum())


EXACT = {
    "negative indices count from the end": (lambda x, i: x[i], [f32(1, 2, 3), i32(-1, -3)], f32(3, 1)),
    "clip mode": (lambda x, i: x.at[i].get(mode="clip"), [f32(1, 2, 3), i32(9, -9, -1)], f32(3, 1, 3)),
    "fill mode": (lambda x, i: x.at[i].get(mode="fill"), [f32(1, 2, 3), i32(3, -4, 1)], f32(nan, nan, 2)),
    "drop mode": (lambda x, i: x.at[i].set(0, mode="drop"), [f32(1, 2, 3), i32(3, -4, 1)], f32(1, 0, 3)),
    "clipped writes": (lambda x, i: x.at[i].add(1, mode="clip"), [f32(1, 2, 3), i32(7, -7)], f32(2, 2, 4)),
    "the last write wins": (lambda v, i: accy.zeros(2).at[i].set(v), [f32(1, 2, 3), i32(1, 1, 1)], f32(0, 3)),
    "repeated adds": (lambda v, i: accy.zeros(2).at[i].add(v), [f32(1, 2, 3), i32(1, 1, 1)], f32(0, 6)),
    "repeated minima": (lambda v, i: accy.ones(2).at[i].min(v), [f32(2, -2, 0), i32(0, 0, 0)], f32(-2, 1)),
    "an untaken branch": (
        lambda x, i: accy.cond(i < 2, lambda: x[i], lambda: -x[0]),
        [f32(1, 2), np.int32(5)],
        np.float32(-1),
    ),
    "times zero": (lambda x: x * 0, [f32(inf, -2)], f32(nan, -0.0)),
    "plus zero": (lambda x: x + 0, [f32(-0.0)], f32(0)),
    "minus itself": (lambda x: x - x, [f32(inf, nan, 1)], f32(nan, nan, 0)),
    "a rounding stays": (lambda x: x.astype(accy.bfloat16).astype(accy.float32), [f32(257)], f32(256)),
    "no regrouping": (lambda x: (x + 1e8) - 1e8, [f32(1)], f32(0)),
    "full products": (lambda x: x @ x, [f32(1 + 2**-11)], np.float32(1 + 2**-10 + 2**-22)),
    "halves sum in float32": (accy.sum, [np.ones(4096, accy.bfloat16)], np.array(4096, accy.bfloat16)),
    "variance": (accy.var, [f32(1e4, 1e4 + 1, 1e4 + 2)], np.float32(2 / 3)),
    "a negative base": (accy.pow, [f32(-3, -2), f32(3, 0.5)], f32(-27, nan)),
    "a half power": (lambda x: x**0.5, [f32(-0.0, -inf, 9)], f32(0, inf, 3)),
    "exact division": (lambda x: x / 49, [f32(49, 147)], f32(1, 3)),
    "subnormals": (lambda x: x / 4, [f32(2.0**-126)], f32(2.0**-128)),
    "max of NaN": (accy.max, [f32(1, nan, 3)], np.float32(nan)),
    "minimum of NaN": (accy.minimum, [f32(nan, 1), f32(1, nan)], f32(nan, nan)),
    "argmax of NaN": (accy.argmax, [f32(inf, nan, nan)], np.int64(1)),
    "argmin of ties": (accy.argmin, [f32(1, 0, -0.0)], np.int64(1)),
    "NaN sorts last": (accy.argsort, [f32(-nan, 0, nan, -0.0, inf)], np.array([1, 3, 4, 0, 2])),
    "overflow wraps": (lambda x: x + 1, [i32(2**31 - 1)], i32(LOWEST)),
    "integer division": (accy.floor_divide, [i32(7, LOWEST, -7), i32(0, -1, 2)], i32(0, LOWEST, -4)),
    "integer remainder": (accy.remainder, [i32(7, LOWEST, -7), i32(0, -1, 2)], i32(0, 0, 1)),
    "infinite division": (accy.floor_divide, [f32(inf, 1), f32(2, -inf)], f32(inf, -0.0)),
    "long left shifts": (lambda x, n: x << n, [i32(1, -1), i32(32, 99)], i32(0, 0)),
    "long right shifts": (lambda x, n: x >> n, [i32(5, -5), i32(32, 99)], i32(0, -1)),
    "negative powers": (accy.pow, [i32(2, 1, -1, -1), i32(-1, -2, -3, -2)], i32(0, 1, -1, 1)),
    "large scalars compare": (
        lambda x: accy.stack([x < 300, x == 256, x > -1, x < 2**70, x >= 2**63]),
        [np.uint8([0])],
        np.array([[True], [False], [True], [True], [False]]),
    ),
    "signs compare": (accy.less, [np.int64([-1, 2**63 - 1]), np.uint64([0, 2**63])], np.array([True, True])),
    "floats saturate": (
        lambda x: x.astype(accy.int8),
        [f32(300, -inf, nan, -1.9)],
        np.int8([127, -128, 0, -1]),
    ),
    "logaddexp of infinities": (
        accy.logaddexp,
        [f32(-inf, inf, inf), f32(-inf, inf, -inf)],
        f32(-inf, inf, inf),
    ),
    "xlogy at zero": (accy.xlogy, [f32(0, 0, 0), f32(0, inf, nan)], f32(0, 0, nan)),
    "ties share the gradient": (gradient(accy.max), [f32(2, 1, 2)], f32(0.5, 0, 0.5)),
    "gradient of abs": (gradient(accy.abs), [f32(0, -1)], f32(0, -1)),
    "gradient of a norm": (gradient(accy.linalg.norm), [f32(0, 0)], f32(0, 0)),
    "gradient of power zero": (gradient(lambda x: x**0), [f32(0, 2)], f32(0, 0)),
    "gradient of logaddexp": (gradient(lambda x: accy.logaddexp(x, 0)), [f32(0)], f32(0.5)),
    "curvature of logaddexp": (gradient(gradient(lambda x: accy.logaddexp(x, 0))), [f32(0)], f32(0.25)),
    "gradient of prod": (gradient(accy.prod), [f32(2, 0, 3)], f32(0, 6, 0)),
    "gradient of filled reads": (
        gradient(lambda x: x.at[i32(5, 0)].get(mode="fill")),
        [f32(1, 2)],
        f32(1, 0),
    ),
    "singular": (
        accy.linalg.inv,
        [f32([[1, 2], [2, 4]], [[2, 0], [0, 4]])],
        f32([[nan] * 2] * 2, [[0.5, 0], [0, 0.25]]),
    ),
    "not definite": (
        accy.linalg.cholesky,
        [f32([[1, 2], [2, 1]], [[4, 0], [0, 9]])],
        f32([[nan] * 2] * 2, [[2, 0], [0, 3]]),
    ),
    "an empty product": (accy.matmul, [np.ones((2, 0), "f"), np.ones((0, 3), "f")], np.zeros((2, 3), "f")),
    "an empty mean": (accy.mean, [f32()], np.float32(nan)),
}


@pytest.mark.parametrize("case", EXACT)
def test_exact(case, run, device):
    if (case, device) == ("subnormals", "webgpu"):
        pytest.skip("WebGPU may have no subnormals")
    function, data, expected = EXACT[case]
    found = run(function, *data)
    np.testing.assert_array_equal(found, expected, strict=True)
    if expected.dtype == np.float32 and "gradient" not in case:
        assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[-i - 1],
        lambda x, i: x.at[i].set(0),
        lambda x, i: x[i.astype(accy.uint64) << 62],
        lambda x, i: accy.take_along_axis(x, i),
        lambda x, i: accy.dynamic_slice(x, [i[1] - 1], [2]),
        lambda x, i: accy.dynamic_update_slice(x, x[:2], [i[1] - 1]),
        lambda x, i: accy.segment_sum(x[:2], -i, num_segments=9),
    ],
)
def test_an_index_out_of_range_names_its_line(function, run):
    with pytest.raises(BoundsError, match=f"test_semantics.py:{function.__code__.co_firstlineno}$"):
        run(function, f32(1, 2, 3), i32(0, 3))


def test_sums_are_accurate():
    tenths = accy.full(10**6, 0.1)
    assert float(tenths.sum()) == pytest.approx(1e5, rel=1e-5)
    assert np.asarray(tenths.reshape(-1, 2).mean(0)) == pytest.approx(0.1, rel=1e-5)


def test_sine_of_a_large_angle(run):
    assert run(accy.sin, f32(1e10)) == pytest.approx(-0.48750603, rel=5e-7)


def test_results_repeat():
    x = accy.asarray(np.random.default_rng(0).normal(size=(300, 700)).astype(np.float32))
    assert len({float(x.sum()) for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n,
        lambda x, n: accy.full_like(x, n),
        lambda x, n: accy.where(x > 0, x, n),
        accy.jit(lambda x, n: x * n),
        lambda x, n: accy.jit(lambda x: x * n)(x),
        lambda x, n: accy.asarray([n], x.dtype),
    ],
)
def test_a_scalar_that_does_not_fit_raises(function):
    x = accy.ones(3, accy.uint8)
    assert function(x, 255).dtype == accy.uint8
    for value in (256, -1, 2**64):
        with pytest.raises(RangeError):
            function(x, value)


def test_a_computed_scalar_that_does_not_fit_raises():
    with pytest.raises(ValueError, match="does not fit int8"):
        accy.jit(lambda x, n: x + 2 * n)(accy.ones(3, accy.int8), 64).tolist()


def test_python_scalars_lose_no_precision():
    x = accy.ones((), accy.float64)
    assert float(x * 0.1) == float(x * np.float64(0.1)) == 0.1
    assert float(accy.jit(lambda x, a: x * (1 - a))(x, 0.1)) == 1 - 0.1
    assert int(accy.ones((), accy.uint64) * (2**64 - 1)) == 2**64 - 1
    assert float(x * 10**30) == 1e30


def test_numpy_input_that_is_read_only_unaligned_or_mapped(tmp_path):
    values = np.arange(40.0)
    (tmp_path / "data").write_bytes(b"\0" + values.tobytes())
    for source in (
        np.frombuffer(b"\0" + values.tobytes(), offset=1),
        np.memmap(tmp_path / "data", float, "r", offset=1),
        np.broadcast_to(values, (3, 40))[1],
        values.astype(">f8"),
    ):
        assert accy.negative(source).tolist() == accy.asarray(-source).tolist() == (-values).tolist()


@pytest.mark.parametrize(
    ("source", "word"),
    [
        (np.ma.masked_array([1.0]), "masked"),
        (np.array([None]), "object"),
        ([None], "object"),
        (np.array(["a"]), "string"),
        (np.array([1j]), "complex"),
        (1j, "complex"),
    ],
)
def test_other_kinds_of_input_are_refused(source, word):
    for function in (accy.asarray, accy.exp, lambda x: accy.ones(1) + x):
        with pytest.raises(DTypeError, match=word):
            function(source)


def test_more_than_two_billion_elements(device):
    if device == "reference":
        pytest.skip("NumPy would build every element")
    length = 2**31 + 5
    assert int(accy.jit(lambda n: (accy.arange(length) >= n).sum())(3)) == length - 3


def test_the_cache_tells_equal_values_apart():
    static = accy.jit(lambda x: accy.asarray(x), static_argnums=0)
    for function in (static, accy.jit(lambda x: x)):
        found = [function(x).item() for x in (1, 1.0, True, 0.0, -0.0)]
        assert list(map(repr, found)) == ["1", "1.0", "True", "0.0", "-0.0"]
    assert static.cache_info().misses == 5
    assert math.copysign(1, accy.ones(()) * 0.0) == 1 == -math.copysign(1, accy.ones(()) * -0.0)


def test_a_donated_array_raises_when_used_again():
    x, double = accy.ones(40), accy.jit(lambda x: 2 * x, donate_argnums=0)
    assert double(x).tolist() == [2] * 40
    for use in (np.asarray, accy.exp, double, lambda x: accy.jit(lambda: x + 1)()):
        with pytest.raises(DonationError):
            use(x)


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_an_array_may_be_donated_and_passed_again(donated):
    x = accy.arange(40.0)
    first, second = accy.jit(lambda a, b: (a.at[0].set(b[1]), b.at[1].set(a[0])), donate_argnums=donated)(
        x, x
    )
    assert (first[:2].tolist(), second[:2].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    "share", [np.asarray, lambda x: x.reshape(4, 10), lambda x: x.named("a"), accy.from_dlpack]
)
def test_donation_spares_memory_that_is_shared(share):
    x = accy.zeros(40)
    if x.device == "webgpu" and share is accy.from_dlpack:
        pytest.skip("WebGPU shares nothing through DLPack")
    other = share(x)
    assert accy.jit(lambda x: x.at[3].set(1), donate_argnums=0)(x).sum() == 1
    assert not np.asarray(other).any()
