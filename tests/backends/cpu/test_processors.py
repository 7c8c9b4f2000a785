"""Code for processors other than this one: run where the host can, and otherwise only generated."""

import numpy as np
import pytest

import accy
from accy.backends.cpu.device import CpuDevice
from accy.backends.cpu.emitter import CpuEmitter
from accy.backends.cpu.processor import host_machine, target_of
from accy.backends.llvm.machine import Machine
from accy.backends.plan import Launch, walk
from accy.compiler import compile_program
from accy.compiler.pipeline import plan_program

X86 = {
    "baseline": ("x86-64", "+sse2"),
    "avx2": ("haswell", "+avx2,+fma,+f16c"),
    "avx512": ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
}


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


@pytest.mark.parametrize("level", X86)
def test_x86(level):
    host, (processor, features) = host_machine(), X86[level]
    if not set(features.split(",")) <= set(host.features.split(",")):
        pytest.skip(f"needs an x86 processor with {level}")
    device = CpuDevice(Machine(host.triple, processor, features), cores=2)
    results = compile_program(program(), device)([device.upload(x) for x in operands()], ())
    with np.errstate(all="ignore"):
        for storage, expected in zip(results, layer(np, *operands()), strict=True):
            np.testing.assert_allclose(
                device.download(storage, expected.dtype, expected.shape), expected, rtol=5e-5
            )


def test_square_roots_by_iteration_are_the_instruction_s():
    host, (processor, features) = host_machine(), X86["avx512"]
    if not set(features.split(",")) <= set(host.features.split(",")):
        pytest.skip("needs an x86 processor with avx512")
    device = CpuDevice(Machine(host.triple, processor, features), cores=2)
    x = np.random.default_rng(0).integers(2**32, size=2**18, dtype="u4").view("f4")
    x[:6] = 0, -0.0, np.inf, -np.inf, 1e-45, np.finfo("f4").max
    roots = accy.trace(accy.sqrt, accy.spec(x.dtype, x.shape))._recorded.program
    (storage,) = compile_program(roots, device)([device.upload(x)], ())
    found = device.download(storage, x.dtype, x.shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.sqrt(x))
    assert "slow_sqrt" in device.target.features and np.signbit(found[1])


def test_aarch64_code_is_vectorised():
    machine = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", assembly=True)
    target = target_of(machine, cores=4)
    kernels = [
        step.kernel for step in walk(plan_program(program(), target).steps) if isinstance(step, Launch)
    ]
    assembly = b"".join(machine.compile(CpuEmitter(target, machine.triple).module(k)[0]) for k in kernels)
    assert b"fmla\tv" in assembly and b"\tbl\t" not in assembly


def test_this_processor_rounds_to_bfloat16_at_every_boundary():
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    x = (np.arange(2**16, dtype="u4")[:, None] << 16 | lows).view("f4").ravel()
    found, numbers = np.asarray(accy.asarray(x, device="cpu").astype(accy.bfloat16)), ~np.isnan(x)
    np.testing.assert_array_equal(found[numbers].view("u2"), x[numbers].astype(accy.bfloat16).view("u2"))
    assert np.isnan(found[~numbers].astype("f4")).all()


def test_the_sign_of_a_narrowed_scalar_needs_no_library():
    found = accy.jit(lambda x: accy.tanh(x.astype(accy.float16)))(np.array(-0.5))
    assert float(found) == np.tanh(np.float16(-0.5))
