import gc

import numpy as np
import pytest

import accy
from accy.backends import prepared
from accy.backends.plan import Launch, walk
from accy.inspection.build import Build

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return accy.asarray(RNG.standard_normal(shape)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def plan_of(function, *args):
    return Build(function, args, {}).plan


def convolved(x, w):
    padded = np.pad(wide(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum(
        "nchwij,fcij->nfhw", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)), wide(w)
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance", "m", "n", "k"),
    [("float32", 1e-3, 131, 203, 701), ("float64", 1e-10, 140, 67, 65), ("bfloat16", 0.5, 9, 130, 701)],
)
def test_products_with_constant_weights(device, dtype, tolerance, m, n, k):
    if (device, dtype) == ("webgpu", "float64"):
        pytest.skip("WebGPU has no float64")
    with accy.default_device(device):
        w, scale = normal(n, k, dtype=dtype), normal(n, 1, dtype=dtype)
        function = accy.jit(lambda x: x @ (w * accy.sign(scale)).T)
        for _ in range(4):  # The last calls are native.
            x = normal(m, k, dtype=dtype)
            expected = wide(x) @ (wide(w) * np.sign(wide(scale))).T
            np.testing.assert_allclose(wide(function(x)), expected, atol=tolerance, rtol=0.01 * tolerance)


def test_convolutions_with_constant_filters(device):
    with accy.default_device(device):
        w, x = normal(70, 67, 3, 3), normal(2, 67, 7, 9)
        function = accy.jit(lambda x: accy.nn.conv(x, w, padding=1))
        for _ in range(4):
            np.testing.assert_allclose(function(x), convolved(x, w), atol=1e-3)
        assert device not in ("cpu", "cuda") or plan_of(function, x).preparations


def test_subnormal_weights_count():
    w, x = accy.full((64, 64), 2.0**-130, dtype="bfloat16"), accy.full((8, 64), 2.0**100, dtype="bfloat16")
    np.testing.assert_array_equal(wide(accy.jit(lambda x: x @ w)(x)), np.full((8, 64), 2.0**-24))


def test_all_lengths_share_one_copy_while_any_lives():
    gc.collect()
    before, w = len(prepared._shared), normal(100, 128)
    function = accy.jit(lambda x: x @ w)
    for m in (140, 200, 250):
        x = normal(m, 100)
        np.testing.assert_allclose(function(x), wide(x) @ wide(w), atol=1e-4)
    assert len(prepared._shared) == before + 1
    del function
    gc.collect()
    assert len(prepared._shared) == before


def test_borrowed_weights_may_change():
    values, x = np.ones((100, 128), np.float32), normal(140, 100)
    w = accy.from_dlpack(values)
    function = accy.jit(lambda x: x @ w)
    for _ in range(4):
        values += 1
        np.testing.assert_allclose(function(x), wide(x) @ values, atol=1e-3)


def test_arguments_and_quantised_weights_are_not_copied():
    x, w = normal(140, 100), normal(100, 128)
    small = w.astype("int8")
    assert len(plan_of(lambda x: x @ w, x).preparations) == 1
    assert not plan_of(lambda x, w: x @ w, x, w).preparations
    assert not plan_of(lambda x: x @ (small.astype("float32") * 0.5), x).preparations


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("counted", [False, True])
def test_invariants_are_packed_before_a_loop(closed, counted):
    x, w = normal(140, 96), 0.1 * normal(96, 96)

    def steps(x, w):
        if counted:
            return accy.fori_loop(0, 8, lambda _, x: accy.tanh(x @ w), x)
        return accy.while_loop(lambda s: s[0] < 8, lambda s: (s[0] + 1, accy.tanh(s[1] @ w)), (0, x))[1]

    function, args = ((lambda x: steps(x, w)), (x,)) if closed else (steps, (x, w))
    expected = wide(x)
    for _ in range(8):
        expected = np.tanh(expected @ wide(w))
    np.testing.assert_allclose(accy.jit(function)(*args), expected, atol=1e-4)
    plan = plan_of(function, *args)
    (loop,) = (step for step in plan.steps if not isinstance(step, Launch))
    words = 96 * 128
    inside = [x for step in walk(loop.body) for x in step.kernel.buffers if x.size in (words, 96 * 96)]
    assert inside and not any(x.writable for x in inside)
    assert len(plan.preparations) == closed


def test_a_loaded_program_prepares_its_constants(tmp_path):
    x, w = normal(140, 100), normal(100, 128)
    accy.trace(lambda x: x @ w, x).save(tmp_path / "layer")
    program, before = accy.load(tmp_path / "layer"), set(prepared._shared)
    for run in (program, program.compile()):
        np.testing.assert_allclose(run(x), wide(x) @ wide(w), atol=1e-4)
    assert len(set(prepared._shared) - before) == 1


def test_reports_show_the_prepared_code(device):
    if device == "reference":
        pytest.skip("it has no kernels")
    with accy.default_device(device):
        w, x = normal(64, 64, 3, 3), normal(1, 64, 8, 8)
        function = lambda x: accy.nn.conv(x, w, padding=1)  # noqa: E731
        assert accy.explain(function, x).memory["constants"] >= w.nbytes
        assert "conv" in str(accy.profile(function, x))
