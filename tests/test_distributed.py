"""The checks run in this process as a world of one, and as this file's main program on several ranks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy
from accy import distributed as d

EXAMPLES = Path(__file__).parents[1] / "examples"
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def everyones(*shape):
    return np.random.default_rng(0).normal(size=(d.size(), *shape)).astype(np.float32)


def meanings(n):
    """Each collective, and what it does to the stack of all the ranks' arrays."""
    first = np.arange(n)[:, None, None] == 0
    return [
        (d.all_reduce, lambda xs: xs.sum(0)[None].repeat(n, 0)),
        (lambda x: d.all_reduce(x, "mean"), lambda xs: xs.mean(0)[None].repeat(n, 0)),
        (lambda x: d.all_reduce(x, "max"), lambda xs: xs.max(0)[None].repeat(n, 0)),
        (lambda x: d.all_gather(x, -1), lambda xs: np.stack(xs, -1)[None].repeat(n, 0)),
        (lambda x: d.all_gather(x, 1, tiled=True), lambda xs: np.hstack(xs)[None].repeat(n, 0)),
        (lambda x: d.reduce_scatter(x, 1), lambda xs: np.stack(np.hsplit(xs.sum(0), n))),
        (lambda x: d.broadcast(x, n - 1), lambda xs: xs[-1:].repeat(n, 0)),
        (lambda x: d.shift(x, -1), lambda xs: np.roll(xs, -1, 0)),
        (lambda x: d.shift(x, periodic=False), lambda xs: np.where(first, 0, np.roll(xs, 1, 0))),
    ]


def check_values_and_gradients():
    xs, step, me = everyones(2, 3 * d.size()), 1e-6 * everyones(2, 3 * d.size())[::-1, ::-1], d.rank()
    for collective, meaning in meanings(d.size()):
        wanted = meaning(xs)
        weights = np.cos(np.arange(wanted.size, dtype=np.float32)).reshape(wanted.shape)

        def both(x, weights):
            value, backward = accy.vjp(collective, x)  # noqa: B023
            return value, *backward(weights)

        value, gradient = accy.jit(both)(accy.asarray(xs[me]), weights[me])
        assert_allclose(value, wanted[me], rtol=1e-5, atol=1e-6)
        change = np.sum((meaning(xs.astype(float) + step) - meaning(xs.astype(float))) * weights)
        assert_allclose(np.sum(np.asarray(d.all_gather(gradient)) * step), change, rtol=1e-3, atol=1e-11)


def check_trees_dtypes_and_names():
    n, me = d.size(), d.rank()
    tree = {
        "count": me + 1,
        "half": accy.full(3, 0.5, dtype=accy.bfloat16),
        "rest": [True, accy.zeros(0), None],
    }
    total = d.all_reduce(tree)
    assert (total["count"], total["rest"][0], total["half"].dtype) == (n * (n + 1) // 2, n, accy.bfloat16)
    assert_array_equal(total["half"].astype(float), [n / 2] * 3)
    assert [d.all_reduce(x, "mean") for x in (np.uint8(200), np.int64(2**62))] == [200, 2**62]
    assert np.isnan(d.all_reduce(np.nan if me == n - 1 else 1.0, "max"))
    x = accy.asarray(everyones(2, 3)[me]).named("a", "b")
    x = accy.permute_dims(x, ("b", "a")) if me % 2 else x
    assert_allclose(d.all_reduce(x).unnamed("a", "b"), everyones(2, 3).sum(0), rtol=1e-5, atol=1e-6)
    assert_array_equal(d.all_gather(x, "rank").unnamed("rank", "a", "b"), everyones(2, 3))
    assert str(accy.trace(d.all_reduce, [np.ones(n) for n in range(9)])).count("collective") == (n > 1)


def check_transforms():
    xs, me = everyones(4), d.rank()

    def passed_round(x):
        return accy.scan(lambda x, _: (2 * d.shift(x), None), x, length=3)[0]

    assert_allclose(accy.jit(passed_round)(xs[me]), 8 * xs[(me - 3) % d.size()])
    assert_allclose(accy.vmap(d.all_gather)(xs[me]), xs.T)
    only_the_first_cares = accy.grad(lambda x: [passed_round(x).sum(), 0 * x[0]][me > 0])
    assert_allclose(only_the_first_cares(xs[me]), [8 * (me == -3 % d.size())] * 4)


def check_all():
    check_values_and_gradients()
    check_trees_dtypes_and_names()
    check_transforms()


def launched(ranks, *arguments):
    if not MPIEXEC:
        pytest.skip("needs mpiexec")
    environment = {name: value for name, value in os.environ.items() if name != "ACCY_NUM_THREADS"}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def test_a_world_of_one():
    assert (d.rank(), d.size()) == (0, 1)
    check_all()


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="'median'"):
        d.all_reduce(1.0, "median")
    with pytest.raises(ValueError, match="from 0 to 0"):
        d.broadcast(1.0, root=1)
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        d.reduce_scatter(np.ones(4), 2)


def test_three_ranks(device):
    finished = launched(3, __file__, device)
    assert (finished.returncode, finished.stdout.count("checked")) == (0, 3), finished.stderr


@pytest.mark.parametrize("example", ["data_parallel.py", "split_wave.py"])
def test_the_examples_match_one_process(example):
    alone, *split = (
        np.array(re.findall(r"-?\d+\.\d+", launched(ranks, EXAMPLES / example).stdout), float)
        for ranks in (1, 2, 4)
    )
    assert alone.size >= 3
    assert_allclose(split, [alone, alone], rtol=5e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise KeyError('lost')", "KeyError: 'lost'"),
        ("sys.exit(0)", "rank 1 has ended"),
        ("d.all_reduce([1.0, 2.0])", "has a sum of 2 float32"),
        ("d.shift(1.0)", "has a shift(1) of 1 float32"),
    ],
)
def test_one_rank_cannot_leave_the_others_waiting(mishap, message):
    finished = launched(
        2, "-c", f"import sys, accy.distributed as d\nif d.rank(): {mishap}\nd.all_reduce(1.0)"
    )
    assert finished.returncode != 0
    assert message in finished.stderr


def test_ranks_share_out_the_cores():
    finished = launched(
        2, "-c", "from accy.backends import get_device; print(get_device('cpu').target.cores)"
    )
    assert sum(map(int, finished.stdout.split())) <= max(2, len(os.sched_getaffinity(0)))


if __name__ == "__main__":
    with accy.default_device(sys.argv[1]):
        check_all()
    print("checked")
