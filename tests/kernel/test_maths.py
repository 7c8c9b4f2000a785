"""Every maths function over its whole range, against NumPy in extended precision or SciPy."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.special

import accy
from accy import kernel as k
from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE
from accy.kernel.simulator import GPU, simulate

NAMES = [name for name, row in ELEMENTWISE.items() if not row.native and dtypes.float32 in row.dtypes]
EXACT = ("floor_divide", "remainder", "nextafter")
FLOATS = [np.float32, np.float64]


def in_double(function):
    return lambda x: function(x.astype(np.float64))


def lgamma(x):
    """With C's answers at -inf and at subnormals, where SciPy's differ."""
    usual = in_double(scipy.special.gammaln)(x)
    return np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), usual))


def digamma(x):
    """SciPy's own reflection loses digits just above the poles."""
    psi, fraction = in_double(scipy.special.digamma), x - np.round(x)
    return np.where((x < 0) & (fraction != 0), psi(1 - x) - np.pi / np.tan(np.pi * fraction), psi(x))


REFERENCES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": in_double(np.vectorize(math.erf)),
    "erfc": in_double(np.vectorize(math.erfc)),
    "erfinv": lambda x: np.copysign(in_double(scipy.special.erfinv)(x), x),
    "lgamma": lgamma,
    "digamma": digamma,
}


def samples(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 0.5, 1, 2, 3, 7.5, 8, 88.7, 89.4, 103.9, 709.7, 710.4, 745.1, 1e10, np.inf, np.nan]
    edges += [info.max, info.tiny, info.smallest_subnormal, 1 - info.epsneg, 1 + info.eps]
    edges = np.concatenate([edges, np.negative(edges)]).astype(dtype)
    spread = [
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-limit, limit, count) for limit in (1, 2, 8, 30, 110, 750, 7e4)),
        1 + rng.normal(size=count) * 10 ** rng.uniform(-16, 0, count),
        10 ** rng.uniform(-10, 12, count),
        np.arange(count) * (np.pi / 2),
    ]
    x = np.concatenate(spread).astype(dtype)
    if ELEMENTWISE[name].arity == 1:
        return [np.concatenate([edges, x])]
    reaching = (rng.uniform(-1.2, 1, x.size) * np.log(info.max) / np.log(abs(x))).astype(dtype)
    return [
        np.concatenate([edges.repeat(edges.size), x, abs(x)]),
        np.concatenate([np.tile(edges, edges.size), rng.permutation(x), reaching]),
    ]


def is_subnormal(x):
    return (x != 0) & (abs(x) < np.finfo(x.dtype).tiny)


def assert_accurate(name, operands, found, device=""):
    dtype = operands[0].dtype
    precise = operands if name in EXACT else [x.astype(np.longdouble) for x in operands]
    exact = (REFERENCES.get(name) or getattr(np, name))(*precise)
    rounded, allowed, floor = exact.astype(dtype), 0 if name in EXACT else 4, 0
    if dtype == np.float64 and name in ("erf", "erfc", "erfinv"):
        allowed = 6  # These references are float64 themselves, and a few ulp out.
    if dtype == np.float64 and name in ("lgamma", "digamma"):
        # Near a root, SciPy's error is small beside the terms that cancel.
        allowed, floor = 10, np.where(operands[0] < 0, 16, 1)
    ulp = np.spacing(np.clip(abs(rounded), floor, np.finfo(dtype).max * 0.9).astype(dtype))
    close = ((found == rounded) | (abs(found - exact) <= allowed * ulp)) & (
        np.signbit(found) == np.signbit(rounded)
    )
    if device == "webgpu" and dtype == np.float32:
        close |= np.any([is_subnormal(x) for x in (rounded, *operands)], axis=0)
        close |= name in ("remainder", "floor_divide") and abs(operands[1]) < 2.0**-100
    wrong = np.flatnonzero(~(close | np.isnan(found) & np.isnan(rounded)))[:5]
    assert not wrong.size, f"{name}{[x[wrong] for x in operands]} is {found[wrong]}, not {rounded[wrong]}"


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def compiled(device):
    if device == "reference":
        pytest.skip("the reference device uses NumPy's maths")
    return lambda function, *arrays: np.asarray(function(*(accy.asarray(x, device=device) for x in arrays)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NAMES)
def test_within_four_ulp(compiled, device, thorough, name, dtype):
    operands = samples(name, dtype, 200_000 if thorough else 2000)
    if name == "floor_divide":  # At infinities accy.floor_divide follows the array API, and not NumPy.
        operands = [x[np.isfinite(operands).all(0)] for x in operands]
    function = getattr(accy.nn if name == "softplus" else accy, name)
    assert_accurate(name, operands, compiled(function, *operands), device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NAMES)
def test_on_explicit_vectors_without_fused_multiply_add(name, dtype):
    @k.define
    def in_pairs(out: k.Out, x: k.In, y: k.In):
        for i in k.parallel(out.shape[0] // 2):
            out[2 * i] = k.apply(name, *[source.vector(2 * i, 2) for source in (x, y)[: len(operands)]])

    operands, target = samples(name, dtype, 400), dataclasses.replace(GPU, features=frozenset())
    arrays = [np.empty_like(operands[0]), operands[0], operands[-1]]
    simulate(in_pairs.instantiate(target, *arrays), arrays, target=target)
    assert_accurate(name, operands, arrays[0])


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5])
def test_known_exponents(run, hardware, exponent):
    @k.define
    def power(out: k.Out, x: k.In):
        for i in k.parallel(out.shape[0]):
            out[i] = x[i] ** exponent

    (x,) = samples("exp", np.float32, 200)
    assert_accurate("pow", [x, np.full_like(x, exponent)], run(power, np.empty_like(x), x), hardware.name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_a_float_can_hold_are_exact(compiled, device, dtype):
    base, exponent = (grid.ravel().astype(dtype) for grid in np.mgrid[-12:13, 0:7])
    np.testing.assert_array_equal(
        compiled(accy.pow, base, exponent), base.astype(int) ** exponent.astype(int)
    )
    whole = np.arange(11, dtype=dtype)
    np.testing.assert_array_equal(compiled(accy.log10, 10**whole), whole)
    halvings = (12 if device == "webgpu" else 14) * whole  # WebGPU may have no subnormals.
    np.testing.assert_array_equal(compiled(accy.log2, 0.5**halvings), -halvings)
    assert compiled(accy.exp, whole)[0] == compiled(accy.cos, whole)[0] == compiled(accy.erfc, whole)[0] == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturation_at_one_is_exact(compiled, name, dtype):
    found = compiled(getattr(accy, name), np.linspace(2, 30, 50_000, dtype=dtype))
    assert found.max() == found[-1] == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integer_rules(compiled, dtype):
    low, high = dtypes.limits(np.dtype(dtype))
    edges = [n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 5, 64, high - 1, high) if n >= low]
    pairs = [(a, b) for a in edges for b in edges]
    span = high - low + 1
    rules = {
        accy.floor_divide: lambda a, b: b and a // b,
        accy.remainder: lambda a, b: b and a % b,
        accy.pow: lambda a, b: pow(a, abs(b), span) if b >= 0 or abs(a) == 1 else 0,
    }
    for function, rule in rules.items():
        expected = [(rule(a, b) - low) % span + low for a, b in pairs]
        assert compiled(function, *np.array(pairs, dtype).T).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.int16, 15), (np.uint32, 32), (np.int64, 33), (np.int64, 51), (np.int64, 54)]
)
def test_integer_quotients_that_are_nearly_whole(compiled, dtype, bits):
    rng = np.random.default_rng(0)
    b = np.maximum(rng.integers(0, 2**bits, 2000, dtype) >> rng.integers(0, bits, 2000, dtype), 1)
    a = rng.integers(0, 2**bits, 2000, dtype) // b * b - rng.integers(0, 2, 2000, dtype)
    a[::2] = -a[::2]
    np.testing.assert_array_equal(compiled(accy.floor_divide, a, b), a // b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_quotients_that_are_nearly_whole(compiled, dtype):
    rng = np.random.default_rng(0)
    b = rng.normal(size=3000).astype(dtype)
    a = np.round(rng.normal(size=3000) * 2 ** rng.uniform(0, 18, 3000)).astype(dtype) * b
    a = np.where(a == 0, a, np.nextafter(a, a * rng.integers(3, size=3000).astype(dtype)))
    assert_accurate("floor_divide", [a, b], compiled(accy.floor_divide, a, b))


def test_cube_roots_of_cubes_are_exact(compiled):
    roots = np.arange(-256, 257, dtype=np.float32)
    np.testing.assert_array_equal(compiled(accy.cbrt, roots**3), roots)


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str))
def test_every_half_has_its_own_neighbour(compiled, device, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = x[~is_subnormal(x.astype("f"))] if device == "webgpu" else x
    y = np.roll(x, 12345)
    np.testing.assert_array_equal(compiled(accy.nextafter, x, y).astype("f"), np.nextafter(x, y).astype("f"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_two(device, dtype):
    whole = np.arange(-1100, 1100)
    x = np.concatenate(
        [whole, whole + np.random.default_rng(0).random(whole.size), [np.inf, -np.inf, np.nan]]
    )
    x = x.astype(dtype)
    with np.errstate(over="ignore"):
        expected = np.exp2(x.astype(float)).astype(dtype)
    found = np.asarray(accy.exp2(accy.asarray(x, device=device)))
    if device == "webgpu":
        found = np.where(is_subnormal(expected), expected, found)
    np.testing.assert_array_equal(found[: whole.size], expected[: whole.size])
    np.testing.assert_array_max_ulp(found[whole.size : -1], expected[whole.size : -1], 4)
    assert np.isnan(found[-1])
