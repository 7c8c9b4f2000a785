"""The code of the kernel tutorial and reference, run from the pages themselves."""

import inspect

import numpy as np
import pytest

import accy
from accy.backends import get_device
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Launch
from accy.compiler.pipeline import plan_program
from benchmarks import tutorial

KERNELS = tutorial.kernels()


def test_the_tutorial_runs(device, capsys):
    with accy.default_device(device):
        tutorial.run()
    printed = capsys.readouterr().out
    assert printed.count(" µs") == 4 and "out of range" in printed and "a data race" in printed


def test_the_reference_runs(device):
    with accy.default_device(device):
        assert "row_sums" in tutorial.run(tutorial.PAGE.with_name("kernels.md"))


@pytest.mark.parametrize("shape", [(1, 1), (130, 259), (64, 2048), (3, 40_001)], ids=str)
def test_the_kernels_at_other_sizes(device, shape):
    rng = np.random.default_rng(0)
    x, values = (
        rng.normal(size=shape).astype(np.float32),
        rng.integers(256, size=shape, dtype=np.uint8).ravel(),
    )
    weights = np.exp(x.astype(np.float64))
    with accy.default_device("simulator" if device == "reference" else device):
        np.testing.assert_allclose(KERNELS["axpy"](2.0, x.ravel(), x.ravel()), 3 * x.ravel(), rtol=1e-6)
        np.testing.assert_array_equal(KERNELS["transpose"](x), x.T)
        np.testing.assert_allclose(KERNELS["softmax"](x), weights / weights.sum(1, keepdims=True), rtol=1e-5)
        np.testing.assert_array_equal(KERNELS["histogram"](values, 256), np.bincount(values, minlength=256))


@pytest.mark.parametrize("shape", [(100, 301), (4096, 4096), (4001, 3999)], ids=str)
def test_only_the_histogram_is_checked_and_cleared(shape, assemble):
    matrix, vector = accy.spec("float32", shape), accy.spec("int32", shape[0] * shape[1])
    for function, x, extra in (
        (lambda x: KERNELS["axpy"](2.0, x, x), vector, 0),
        (KERNELS["transpose"], matrix, 0),
        (KERNELS["softmax"], matrix, 0),
        (lambda x: KERNELS["histogram"](x, 256), vector, 1),
    ):
        for target in (get_device("cpu").target, H100.target):
            plan = plan_program(accy.trace(function, x)._recorded.program, target)
            assert (len(plan.errors), len(plan.steps)) == (extra, 1 + extra)
        assert isinstance(plan.steps[-1], Launch) and assemble(plan.steps[-1].kernel, H100)


@pytest.mark.parametrize("name", ["axpy", "transpose", "softmax", "histogram"])
def test_a_kernel_and_its_launch_are_no_longer_than_tritons(name):
    parts = tutorial.PAGE.parents[1].joinpath("benchmarks", "triton_kernels.py").read_text().split("\n\n\n")
    theirs = [line for part in parts if f"def {name}" in part for line in part.splitlines()]
    functions = KERNELS[f"{name}_kernel"].function, KERNELS[name]
    ours = [line for function in functions for line in inspect.getsource(function).splitlines()]
    assert len([line for line in ours if "```" not in line]) <= len(theirs)
