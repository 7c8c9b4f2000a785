import numpy as np
import pytest
from scipy import ndimage, signal

import accy
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Launch, walk
from accy.compiler.pipeline import plan_program
from accy.kernel import ir

SCIPY_MODES = {"zero": "constant", "edge": "nearest", "wrap": "grid-wrap"}


def correlated(x, weights, mode):
    weights = weights.reshape((1,) * (x.ndim - weights.ndim) + weights.shape)
    if mode == "valid":
        return signal.correlate(x, weights, "valid", "direct")
    return ndimage.correlate(x, weights, mode=SCIPY_MODES[mode])


def drawn(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "taps", "mode"),
    [
        ((2, 37, 150), (3, 3), "zero"),
        ((9, 4200), (3, 4), "wrap"),
        ((35, 131), (2, 5), "wrap"),
        ((170, 600), (4, 7), "zero"),
        ((19, 70), (6, 7), "edge"),
        ((30, 9), (26, 2), "valid"),
        ((5, 3), (9, 8), "wrap"),
        ((4500,), (29,), "zero"),
        ((7, 33), (4,), "edge"),
        ((18, 17, 9), (3, 3, 3), "wrap"),
        ((4, 6, 21), (3, 3, 3), "edge"),
        ((2, 5, 6, 7), (4, 3, 3), "zero"),
    ],
)
def test_every_mode_and_rank(device, shape, taps, mode):
    x, weights = drawn(shape, taps)
    found = accy.jit(lambda x, weights: accy.stencil(x + 1, weights, mode=mode) - x.ravel()[0])(
        accy.asarray(x, device=device), weights
    )
    np.testing.assert_array_equal(found, correlated(x + 1, weights, mode) - x.flat[0])


@pytest.mark.parametrize(("dtype", "mode"), [(np.int16, "wrap"), (np.float16, "edge"), (np.float64, "valid")])
def test_lengths_that_are_known_only_at_run_time(device, dtype, mode):
    for shape in [(5, 40), (33, 6)]:
        x, weights = drawn(shape, (3, 4), dtype=dtype)
        found = accy.stencil(accy.asarray(x, device=device), weights, mode=mode)
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, correlated(x.astype(float), weights.astype(float), mode))


def test_a_nan_reaches_only_its_own_window(device):
    x = np.zeros((70, 3), np.float32)
    x[33, 1] = np.nan
    found = accy.stencil(accy.asarray(x, device=device), np.ones((27, 1), np.float32))
    np.testing.assert_array_equal(found, correlated(x, np.ones((27, 1)), "zero"))


def test_in_a_loop_that_reuses_its_carry(device):
    x, weights = drawn((40, 200), (3, 3), dtype=np.int32)

    def steps(x):
        return accy.fori_loop(0, 3, lambda _, x: x + accy.stencil(x, weights, mode="wrap") % 3, x)

    found = accy.jit(steps, donate_argnums=0)(accy.asarray(x, device=device))
    for _ in range(3):
        x = x + correlated(x, weights, "wrap") % 3
    np.testing.assert_array_equal(found, x)


def test_under_vmap(device):
    x, weights = drawn((3, 9, 11), (3, 3, 2))
    x_there = accy.asarray(x, device=device)
    shared = accy.vmap(lambda x: accy.stencil(x, weights[0]))(x_there)
    np.testing.assert_array_equal(shared, correlated(x, weights[0], "zero"))
    own = accy.vmap(accy.stencil)(x_there, weights)
    np.testing.assert_array_equal(own, [correlated(*pair, "zero") for pair in zip(x, weights, strict=True)])


@pytest.mark.parametrize("mode", ["zero", "edge", "wrap", "valid"])
@pytest.mark.parametrize("taps", [(3, 3), (6, 5)])
def test_derivatives_are_those_of_a_bilinear_function(mode, taps):
    x, dx, weights, dweights = drawn((2, 7, 9), (2, 7, 9), taps, taps, dtype=np.float64)
    parts = correlated(dx, weights, mode), correlated(x, dweights, mode)
    (cotangent,) = drawn(parts[0].shape, dtype=np.float64)

    def derivatives(*primals):
        def stencil(x, weights):
            return accy.stencil(x, weights, mode=mode)

        return accy.jvp(stencil, primals, (dx, dweights))[1], accy.vjp(stencil, *primals)[1](cotangent)

    tangent, gradients = accy.jit(derivatives)(x, weights)
    np.testing.assert_array_equal(tangent, sum(parts))
    for gradient, direction, part in zip(gradients, (dx, dweights), parts, strict=True):
        assert np.vdot(gradient, direction) == np.vdot(cotangent, part)


def test_the_code_does_not_grow_with_the_radius():
    def ops(taps):
        specs = (accy.spec(accy.float32, shape) for shape in ((500, 500), (taps, taps)))
        plan = plan_program(accy.trace(accy.stencil, *specs)._recorded.program, H100.target)
        (launch,) = (step for step in walk(plan.steps) if isinstance(step, Launch))
        return len(list(ir.ops(launch.kernel.body)))

    assert ops(61) <= ops(25)
