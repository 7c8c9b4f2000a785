import numpy as np
import pytest

import accy
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Launch
from accy.compiler.pipeline import plan_program

RNG = np.random.default_rng(0)


def best_paths(best, emitted, moves):
    def step(best, seen):
        scores = best[:, :, None] + moves
        return scores.max(1) + seen, scores.argmax(1)

    return accy.scan(step, best, emitted)


def power_method(x, a):
    def step(state):
        y = (a * a) @ state[0]
        y = y / accy.linalg.norm(y)
        return y, abs(y - state[0]).max()

    return accy.while_loop(lambda state: state[1] > 1e-6, step, (x, x[0] * 0 + 1))[0]


def rows_in_teams(x):
    def step(x, _):
        x = x - x.mean(1, keepdims=True)
        return x[::-1] / 2 + abs(x).max(0), x.sum()

    return accy.scan(step, x, length=6)


def branching(x):
    def outer(i, x):
        x = accy.fori_loop(0, 5, lambda j, x: x.at[j + i].add(x.mean()), x)
        return accy.cond(x.sum() > 0, lambda: x - x.max(), lambda: x[::-1] - x.min())

    return accy.fori_loop(0, 4, outer, x)


def chasing(x):
    """Its kernels take indices from data, under the same names."""

    def step(i, x):
        at = (x.sum() * 37).astype("int64") % 8
        return accy.tanh(x.at[:, i % 8].add(x[i, at]))

    return accy.fori_loop(0, 9, step, x)


JOINED = {
    best_paths: [(4, 16), (20, 4, 16), (16, 16)],
    power_method: [(70,), (70, 70)],
    rows_in_teams: [(3, 300)],
    branching: [(200,)],
}


def test_kernels_keep_their_own_indices(compiled):
    x = RNG.normal(size=(17, 8))
    np.testing.assert_allclose(compiled(chasing, x), chasing(accy.asarray(x, device="reference")))


def steps_on_a_gpu(function, *shapes):
    traced = accy.trace(function, *(accy.spec(accy.float64, shape) for shape in shapes))
    steps = plan_program(traced._recorded.program, H100.target).steps
    return [step.kernel.name if isinstance(step, Launch) else "loop" for step in steps]


@pytest.mark.parametrize("function", JOINED, ids=lambda function: function.__name__)
def test_results(compiled, function):
    arrays = [RNG.normal(size=shape) for shape in JOINED[function]]
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, *arrays), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("function", JOINED, ids=lambda function: function.__name__)
def test_a_small_loop_is_one_kernel(function):
    steps = steps_on_a_gpu(function, *JOINED[function])
    assert steps.count("joined") == 1 and "loop" not in steps


def test_a_loop_that_needs_many_multiprocessors_keeps_its_launches():
    assert "joined" not in steps_on_a_gpu(rows_in_teams, (300, 3000))


def test_a_failed_check_ends_a_joined_loop(compiled):
    def function(x):
        def step(state):
            i, x = state
            return i + 1, x - x.mean() + x[i]

        return accy.while_loop(lambda state: state[0] >= 0, step, (0, x))[1]

    assert "joined" in steps_on_a_gpu(function, (100,))
    with pytest.raises(IndexError, match=r"test_joining\.py"):
        compiled(function, np.zeros(100))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("width", [1, 3])
def test_a_scatter_that_drops_all_its_updates_but_one(width, dtype):
    def run(x, rows, column):
        def step(x, _):
            x = x.at[rows, column].add(accy.arange(100).astype(dtype), mode="drop", unique_indices=True)
            return 2 * x, x

        return accy.scan(step, x, length=3)[1]

    found = accy.jit(run)(np.zeros((1, width), dtype), np.arange(100)[::-1], np.array(0))
    assert found[:, 0].tolist() == [[total] + [0] * (width - 1) for total in (99, 297, 693)]
