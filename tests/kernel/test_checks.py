"""Bounds checks, the zeros that outputs start as, and the faults that the simulator reports to users."""

import dataclasses

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends import get_device
from accy.backends.cuda.architecture import H100
from accy.kernel import checks, ir, matrix

X = np.arange(100, dtype=np.float32)


@k.define
def past_the_end(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] = x[i + 1]  # axis 0 of x.* out of range


@k.define
def before_the_start(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[i - 1] = x[i]  # axis 0 of out.* out of range


@k.define
def far_away(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out.atomic("add", int(x[i]) << 40, 1)  # out of range


@k.define
def into_the_next_row(out: k.Out, x: k.In):
    out[0] = x.reshape(10, 10)[0, k.threads(1) + 10]  # axis 1 of x


@k.define
def reshaped_too_large(out: k.Out, x: k.In):
    for i in k.parallel(10**5):
        out.reshape(10**5)[i] = 1  # the position in out


@k.define
def a_vector_over_the_edge(out: k.Out, x: k.In):
    out[0] = x.vector(98, 4)  # axis 0 of x


@k.define
def a_broken_promise(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[k.assume(int(x[i]) * 10**9, 0, 99)] = 1  # an assumed index


@k.define
def a_search_with_no_end(out: k.Out, x: k.In):
    i = 0
    while x[i] >= 0:  # axis 0 of x
        i += 1
    out[0] = i


@k.define
def an_index_that_wraps(out: k.Out, x: k.In):
    for i in range(int(x[3])):
        out[min(i * (2**62 + 2**30), 5)] = 1  # axis 0 of out


@k.define
def a_step_of_zero(out: k.Out, x: k.In):
    for i in range(0, 5, int(x[0])):  # the step of a range
        out[i] = 1


@k.define
def a_misaligned_copy(out: k.Out, x: k.In):
    matrix.copy_async(k.shared(4, x.dtype).address(0), x.address(1), 4)  # misalignment


@pytest.mark.parametrize(
    "kernel",
    [
        past_the_end,
        before_the_start,
        far_away,
        into_the_next_row,
        reshaped_too_large,
        a_vector_over_the_edge,
        a_broken_promise,
        a_search_with_no_end,
        an_index_that_wraps,
        a_step_of_zero,
        a_misaligned_copy,
    ],
    ids=repr,
)
def test_a_bad_index_raises_at_its_line(launch, hardware, kernel, raises_at_comment):
    if hardware.name == "webgpu" and kernel is a_misaligned_copy:
        pytest.skip("WebGPU has no asynchronous copies")
    with raises_at_comment(kernel, IndexError):
        launch(kernel, X, X)


@k.define
def differences(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        if i > 0 and i + 1 < x.shape[0]:
            out[i] = x[i + 1] - x[i - 1]


@k.define
def returning_early(out: k.Out, x: k.In):
    i = k.blocks((out.shape[0] + 63) // 64) * 64 + k.threads(64)
    if i >= out.shape[0]:
        return
    out[i] = x[out.shape[0] - 1 - i]


@k.define
def guarded_by_hand(out: k.Out, x: k.In):
    i = k.blocks((out.shape[0] + 63) // 64) * 64 + k.threads(64)
    if i < out.shape[0]:
        if x[i] > 0:
            out[i] = x[i]
        else:
            out[i] = 0


@k.define
def by_tiles(out: k.Out, x: k.In):
    for part in k.tiles(x.shape[0]):
        for i in part:
            out[i] = x[i]


@k.define
def every_other(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0] // 2):
        out[2 * i] = x[i]


@k.define
def accumulating(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] += x[i]


@k.define
def only_some(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        if x[i] > 50:
            out[i] = x[i]


SAFE = {
    differences: np.r_[0, np.full(98, 2), 0],
    returning_early: X[::-1],
    guarded_by_hand: X,
    by_tiles: X,
    every_other: np.c_[X[:50], np.zeros(50)].ravel(),
    accumulating: X,
    only_some: X * (X > 50),
}


@pytest.mark.parametrize("kernel", SAFE, ids=repr)
def test_inactive_lanes_raise_nothing_and_unwritten_elements_are_zero(launch, kernel):
    launch(by_tiles, X, X + 1000)  # Leaves junk in the pool.
    np.testing.assert_array_equal(launch(kernel, X, X), SAFE[kernel])


@pytest.mark.parametrize("kernel", SAFE, ids=repr)
@pytest.mark.parametrize("length", [100, 1_000_003, "n"])
def test_what_is_proved_costs_nothing(kernel, length):
    x = accy.spec("float32", length)
    for target in (get_device("cpu").target, H100.target):
        built = checks.checked(kernel.instantiate(target, x, x, noted=True), target)
        assert "fail" not in {op.name for op in ir.ops(built.body)}
        if kernel is not returning_early:
            assert kernel.overwrites(target, x, x) == [kernel in (guarded_by_hand, by_tiles)]


def test_a_diagonal_is_not_taken_for_the_whole(launch):
    @k.define
    def diagonal(out: k.Out):
        for i in k.parallel(out.shape[0]):
            out[i, i] = 1

    np.testing.assert_array_equal(launch(diagonal, accy.spec("float32", (10, 10))), np.eye(10))


def test_opting_out_leaves_the_checks_to_the_simulator(raises_at_comment):
    trusted = dataclasses.replace(into_the_next_row, checked=False)
    assert accy.launch(trusted, X, X)[0] == 10
    with raises_at_comment(into_the_next_row, IndexError):
        accy.launch(trusted, X, accy.asarray(X, device="simulator"))


@k.define
def out_of_range(out: k.Out):
    b, t = k.blocks(2), k.threads(64)
    out[64 * b + t] = 1  # thread 36 of block 1 has 100 for the index on axis 0 of out, which is out of range


@k.define
def unwritten(out: k.Out):
    t, tile = k.threads(64), k.shared(64, out.dtype)
    if t != 7:
        tile[t] = 1
    k.barrier()
    out[t] = tile[63 - t]  # thread 56 of block 0 reads element 7 of a shared array, which nothing has written


@k.define
def racing(out: k.Out):
    t, tile = k.threads(64), k.shared(64, out.dtype)
    tile[t] = t
    out[t] = tile[63 - t]  # thread 0 of block 0 reads element 63 .* thread 63 of block 0 writes .* data race


@k.define
def divergent(out: k.Out):
    if k.threads(64) < 40:
        k.barrier()  # thread 40 of block 0 does not reach a barrier


@k.define
def racing_neighbours(out: k.Out):
    for i in k.parallel(10_000):
        out[min(i // 2, 99)] = i  # thread .* data race


@pytest.mark.parametrize("kernel", [out_of_range, unwritten, racing, divergent, racing_neighbours], ids=repr)
@pytest.mark.parametrize("where", ["simulator", "reference"])
def test_the_simulator_finds_a_planted_fault(kernel, where, raises_at_comment):
    with raises_at_comment(kernel), accy.default_device(where):
        accy.launch(kernel, X)


def test_a_divergent_barrier_keeps_its_guard_on_a_cpu():
    @k.define
    def guarded(out: k.Out):
        t = k.threads(1024)
        if t < 100:
            k.barrier()
            out[t] = t

    np.testing.assert_array_equal(accy.launch(guarded, X), X)


def test_local_arrays_cannot_overflow_the_stack():
    @k.define(schedule=k.Schedule(lanes=64))
    def greedy(out: k.Out):
        for i in k.parallel(10**5):
            own = k.local(8000, "float64")
            own[i % 8000] = 1

    with pytest.raises(accy.KernelError, match="local arrays"):
        accy.launch(greedy, X)


def test_the_simulator_prints_for_each_thread(capsys):
    @k.define
    def talking(out: k.Out, x: k.In):
        for i in k.parallel(out.shape[0]):
            if 40 < i < 43:
                print("x is", x[i], "at", i)

    accy.launch(talking, X, X)
    assert capsys.readouterr().out == ""
    accy.launch(talking, X, accy.asarray(X, device="simulator"))
    assert capsys.readouterr().out.splitlines() == [
        f"thread {i} of block 0: x is {i}.0 at {i}" for i in (41, 42)
    ]
