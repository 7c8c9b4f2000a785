"""Code for processors other than this one: run where the host can, and otherwise only generated."""

import re

import numpy as np
import pytest

import accy
from accy.backends.cpu.emitter import CpuEmitter
from accy.backends.cpu.processor import target_of
from accy.backends.llvm.machine import Machine
from accy.backends.plan import Launch, walk
from accy.compiler import compile_program
from accy.compiler.pipeline import plan_program
from tests.random_programs.processors import LEVELS, guarded_device


def layer(xp, x, w, halves):
    scores = xp.tanh(x @ w.T) * 3
    e = xp.exp(scores - scores.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True), xp.round(x.T), (halves.astype("f4") * 1.001).astype("f2")


def operands():
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=(37, 70)).astype("f"),
        rng.normal(size=(53, 70)).astype("f"),
        np.arange(2**16).astype("u2").view("f2"),
    )


def program():
    specs = [accy.spec(x.dtype, x.shape) for x in operands()]
    return accy.trace(lambda *arrays: layer(accy, *arrays), *specs)._recorded.program


def run(level, function, *arrays):
    if not (device := guarded_device(level)):
        pytest.skip(f"needs an x86 processor with {level}")
    program = accy.trace(function, *arrays)._recorded.program
    storages = compile_program(program, device)([device.upload(x) for x in arrays], ())
    return [device.download(x, y.dtype, y.shape) for x, y in zip(storages, program.results, strict=True)]


@pytest.mark.parametrize("level", LEVELS)
def test_x86(level):
    results = run(level, lambda *arrays: layer(accy, *arrays), *operands())
    with np.errstate(all="ignore"):
        for found, expected in zip(results, layer(np, *operands()), strict=True):
            np.testing.assert_allclose(found, expected, rtol=5e-5)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", ["i2", "i4", "i8"])
def test_lanes_leave_a_loop_one_by_one(level, dtype):
    def step(state):
        n, steps, was_odd = state
        is_odd = n % 2 == 1
        return accy.where(is_odd, 3 * n + 1, n // 2), steps + 1, was_odd ^ (is_odd & (steps > 1))

    def walk(n, while_loop=accy.while_loop):
        return while_loop(lambda state: (state[0] > 1) & (state[1] < 30), step, (n, n * 0, n < 0))

    def plain_loop(test, body, state):
        return plain_loop(test, body, body(state)) if test(state) else state

    x = np.arange(75).astype(dtype)
    expected = np.array([[int(y) for y in walk(n, plain_loop)] for n in accy.asarray(x)])
    np.testing.assert_array_equal(run(level, accy.vmap(walk), x), expected.T)


@pytest.mark.parametrize("level", [*LEVELS, "wide"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
def test_masked_lanes_stay_untouched(level, dtype):
    def edges(xp, x):
        return xp.roll(x, 3, 1), xp.pad(x[:, ::-1], 2), xp.concat([x, x[:, :9]], axis=1), (x > 98).any(1)

    x = np.random.default_rng(0).integers(100, size=(40, 105)).astype(dtype)
    for found, expected in zip(run(level, lambda x: edges(accy, x), x), edges(np, x), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("level", [*LEVELS, "wide"])
@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
def test_lanes_are_compressed(level, dtype):
    x = np.random.default_rng(0).integers(-100, 100, 3001).astype(dtype)
    kept, count, _, places = run(level, lambda x: (*accy.compact(x, x > 0), *accy.top_k(x, 300)), x)
    np.testing.assert_array_equal(kept[:count], x[x > 0])
    np.testing.assert_array_equal(places, np.argsort(-x, stable=True)[:300])


@pytest.mark.parametrize("level", LEVELS)
def test_lanes_are_looked_up(level):
    x = np.random.default_rng(0).random((20, 144), "f4")
    (found,) = run(level, lambda x: accy.image.resize(x, (10, 72), axes=(0, 1), antialias=False), x)
    np.testing.assert_allclose(found, x.reshape(10, 2, 72, 2).mean((1, 3)), rtol=1e-6)


def test_square_roots_by_iteration_are_the_instruction_s():
    x = np.random.default_rng(0).integers(2**32, size=2**18, dtype="u4").view("f4")
    x[:6] = 0, -0.0, np.inf, -np.inf, 1e-45, np.finfo("f4").max
    (found,) = run("avx512", accy.sqrt, x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.sqrt(x))
    assert "slow_sqrt" in guarded_device("avx512").target.features and np.signbit(found[1])


@pytest.mark.parametrize(
    ("triple", "processor", "features", "multiply_add"),
    [("aarch64", "neoverse-n1", "+neon", rb"fmla\tv"), ("x86_64", *LEVELS["avx512"], rb"vfmadd\w+\t%zmm")],
)
def test_code_is_vectorised_and_calls_nothing(triple, processor, features, multiply_add):
    machine = Machine(f"{triple}-unknown-linux-gnu", processor, features, assembly=True)
    target = target_of(machine, cores=4)
    kernels = [
        step.kernel for step in walk(plan_program(program(), target).steps) if isinstance(step, Launch)
    ]
    assembly = b"".join(machine.compile(CpuEmitter(target, machine.triple).module(k)[0]) for k in kernels)
    assert re.search(multiply_add, assembly) and not re.search(rb"\t(bl|callq)\t", assembly)


def test_this_processor_rounds_to_bfloat16_at_every_boundary():
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    x = (np.arange(2**16, dtype="u4")[:, None] << 16 | lows).view("f4").ravel()
    found, numbers = np.asarray(accy.asarray(x, device="cpu").astype(accy.bfloat16)), ~np.isnan(x)
    np.testing.assert_array_equal(found[numbers].view("u2"), x[numbers].astype(accy.bfloat16).view("u2"))
    assert np.isnan(found[~numbers].astype("f4")).all()


def test_the_sign_of_a_narrowed_scalar_needs_no_library():
    found = accy.jit(lambda x: accy.tanh(x.astype(accy.float16)))(np.array(-0.5))
    assert float(found) == np.tanh(np.float16(-0.5))
