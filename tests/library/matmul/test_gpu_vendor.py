"""cuBLASLt in place of our own product: alone, in graphs and loops, and where it cannot read an operand."""

import dataclasses

import numpy as np
import pytest

import accy
from accy.backends.cuda.architecture import H100
from accy.base.dtypes import bfloat16, float16, float32, float64, int32
from accy.compiler.pipeline import plan_program
from accy.kernel import ir
from accy.library import winners
from accy.library.matmul import gpu
from accy.library.matmul.query import BatchedProduct

WITH_LIBRARY = dataclasses.replace(H100.target, features=H100.target.features | {"vendor_product"})


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.setattr(winners, "find", lambda *_: repr(gpu.CublasLt()))


@pytest.fixture
def with_library(card):
    if "vendor_product" not in card.target.features:
        pytest.skip("needs nvmath-python")


@pytest.fixture
def on_card(with_library, chosen):
    rng = np.random.default_rng(0)

    def draw(dtype, *shapes):
        values = [rng.integers(-1, 2, shape) for shape in shapes]
        return values, [accy.asarray(x, dtype, "cuda") for x in values]

    return draw


def test_it_is_offered_for_floats_if_it_is_there_and_is_never_the_default():
    def offered(dtype, target):
        return list(gpu.schedules(BatchedProduct(dtype, dtype, 1, 512, 512, 512), target))

    assert gpu.CublasLt() in offered(bfloat16, WITH_LIBRARY)[1:]
    assert gpu.CublasLt() not in offered(bfloat16, H100.target) + offered(int32, WITH_LIBRARY)


@pytest.mark.parametrize(
    ("function", "by_library"), [(lambda a: a[:, 8:].T @ a, True), (lambda a: a[:, ::2].T @ a, False)]
)
def test_it_reads_views_that_have_dense_rows_or_columns(chosen, function, by_library):
    program = accy.trace(function, accy.spec(float32, (64, 96)))._recorded.program
    (step,) = plan_program(program, WITH_LIBRARY).steps
    assert any(op.name == "vendor_product" for op in ir.ops(step.kernel.body)) == by_library


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64])
def test_each_layout_on_cuda(on_card, dtype):
    values, arrays = on_card(dtype, (3, 72, 40), (3, 56, 40), (41, 72))
    for function in (lambda a, b, c: a @ b.mT, lambda a, b, c: a.mT @ c[1:].T @ c[1:] @ a):
        found, exact = np.asarray(accy.jit(function)(*arrays)).astype(float), function(*values)
        np.testing.assert_allclose(found, exact, atol=abs(exact).max() / 64)


def test_tuning_races_it_on_cuda(with_library, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path))
    a = accy.asarray(np.random.default_rng(0).normal(size=(128, 128)), bfloat16, "cuda")
    (tuned,) = accy.tune(accy.jit(accy.matmul), a, a)
    assert gpu.CublasLt() in [trial.schedule for trial in tuned.trials]
    assert not any(trial.rejected for trial in tuned.trials)


@pytest.mark.parametrize("turns", [2, 200])
def test_in_the_loop_of_a_cuda_graph_whose_arguments_move(on_card, turns):
    def step(x, w):
        return (x @ w + 1) % 3 - 1

    function = accy.jit(lambda x, w: accy.fori_loop(0, turns, lambda _, x: step(x, w), x) @ w)
    for (x, w), arrays in [on_card(float32, (136, 200), (200, 200)) for _ in range(3)]:
        for _ in range(turns):
            x = step(x, w)
        np.testing.assert_array_equal(np.asarray(function(*arrays)), x @ w)
