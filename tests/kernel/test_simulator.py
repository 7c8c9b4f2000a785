"""Planted faults are reported with their thread and line, and sound kernels give NumPy's answers."""

from fractions import Fraction

import numpy as np
import pytest

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import float32, int32
from accy.base.errors import KernelError
from accy.kernel.hardware import Target
from accy.kernel.simulator import GPU, simulate
from accy.kernel.simulator.arithmetic import MEANINGS
from accy.kernel.vectorize import vectorize
from accy.tensor.node import Type


def simulated(function, *arrays):
    simulate(k.define(function).instantiate(GPU, *arrays), arrays)
    return arrays[0]


def reads_past_the_end(out: k.Out, x: k.In):
    i = k.blocks(2) * 32 + k.threads(32)
    out[i] = x[i + 1]  # thread 31 of block 1 reads element 64 of x, which is out of range


def writes_before_shared_memory(out: k.Out, x: k.In):
    tile, _ = k.shared(32, float32), k.blocks(2)
    tile[k.threads(32) - 1] = 0  # thread 0 of block 0 writes element -1 .* out of range


def reads_unwritten_shared_memory(out: k.Out, x: k.In):
    tile, t = k.shared(32, float32), k.threads(32)
    if t != 7:
        tile[t] = x[t]
    k.barrier()
    out[t] = tile[31 - t]  # thread 24 of block 0 reads element 7 .* nothing has written


def reads_an_unwritten_local_array(out: k.Out, x: k.In):
    pair = k.local(2, float32)
    pair[0] = x[0]
    out[0] = pair[1]  # reads element 1 of a private array, which nothing has written


def forgets_a_barrier(out: k.Out, x: k.In):
    tile, t = k.shared(32, float32), k.threads(32)
    tile[t] = x[t]
    out[t] = tile[31 - t]  # thread 0 of block 0 reads element 31 .* thread 31 of block 0 writes .* race


def overwrites_what_is_being_read(out: k.Out, x: k.In):
    tile, t = k.shared(32, float32), k.threads(32)
    for half in range(2):
        tile[t] = x[32 * half + t]  # thread 0 of block 0 writes .* thread 31 of block 0 reads .* race
        k.barrier()
        out[32 * half + t] = tile[31 - t]


def overwrites_what_all_have_read(out: k.Out, x: k.In):
    t = k.threads(32)
    first = out[0]
    if t == 31:
        out[0] = first + 1  # thread 31 of block 0 writes .* thread 0 of block 0 reads .* race


def writes_one_element_from_two_threads(out: k.Out, x: k.In):
    t = k.threads(32)
    out[t // 2] = x[t]  # thread 0 of block 0 writes element 0 of out, which thread 1 .* race


def trusts_a_barrier_between_blocks(out: k.Out, x: k.In):
    b = k.blocks(2)
    out[b] = x[b]
    k.barrier()
    out[2 + b] = out[1 - b]  # of block 0 reads element 1 of out, which thread 0 of block 1 writes .* race


def reads_beside_atomics(out: k.Out, x: k.In):
    t = k.threads(32)
    out.atomic("add", 0, x[t])
    out[1 + t] = out[0]  # which thread 31 of block 0 updates .* race


def diverges_at_a_barrier(out: k.Out, x: k.In):
    if k.blocks(2) * 32 + k.threads(32) < 50:
        k.barrier()  # thread 18 of block 1 does not reach a barrier .* divergent


def diverges_at_a_shuffle(out: k.Out, x: k.In):
    t = k.threads(64)
    if t > 32:
        out[t] = k.shuffle(x[t], 1)  # thread 32 of block 0 does not reach a shuffle .* divergent


@pytest.mark.parametrize(
    "function",
    [
        reads_past_the_end,
        writes_before_shared_memory,
        reads_unwritten_shared_memory,
        reads_an_unwritten_local_array,
        forgets_a_barrier,
        overwrites_what_is_being_read,
        overwrites_what_all_have_read,
        writes_one_element_from_two_threads,
        trusts_a_barrier_between_blocks,
        reads_beside_atomics,
        diverges_at_a_barrier,
        diverges_at_a_shuffle,
    ],
)
def test_a_fault_is_reported_at_its_line(function, raises_at_comment):
    with raises_at_comment(function):
        simulated(function, np.zeros(64, float32), np.arange(64, dtype=float32))


def test_a_race_through_two_names_for_one_buffer():
    def shifted(out: k.Out, x: k.In):
        t = k.threads(8)
        out[t] = x[(t + 1) % 8]

    x = np.arange(8)
    with pytest.raises(KernelError, match="data race"):
        simulated(shifted, x, x)


def test_threads_may_set_one_flag_together():
    def any_negative(out: k.Out, x: k.In):
        for i in k.parallel(x.shape[0]):
            if x[i] < 0:
                out[0] = 1

    assert simulated(any_negative, np.zeros(1, int32), np.arange(-600, 600)) == 1


def test_a_barrier_that_only_some_blocks_reach():
    def reversed_odd_rows(out: k.Out, x: k.In):
        row, t, tile = k.blocks(5), k.threads(8), k.shared(8, x.dtype)
        tile[t] = x[row, t]
        if row % 2 == 1:
            k.barrier()
            out[row, t] = tile[7 - t]
        else:
            out[row, t] = tile[t]

    x = np.arange(40).reshape(5, 8)
    expected = np.where(np.arange(5)[:, None] % 2, x[:, ::-1], x)
    np.testing.assert_array_equal(simulated(reversed_odd_rows, np.zeros_like(x), x), expected)


def test_shuffles_stay_within_a_subgroup():
    def subgroup_sums(out: k.Out, x: k.In):
        i = k.blocks(2) * 64 + k.threads(64)
        total = x[i]
        for distance in (1, 2, 4, 8, 16):
            total += k.shuffle(total, i % 32 ^ distance)
        out[i] = total

    x = np.arange(128, dtype=int32)
    expected = x.reshape(4, 32).sum(1).repeat(32)
    np.testing.assert_array_equal(simulated(subgroup_sums, np.zeros_like(x), x), expected)


def test_atomics_hand_out_each_ticket_once():
    def tickets(out: k.Out, counters: k.Out):
        for i in k.parallel(out.shape[0]):
            out[i] = counters.atomic("add", i % 3, 1)

    found = simulated(tickets, np.zeros(600, int32), np.zeros(3, int32))
    np.testing.assert_array_equal(np.sort(found.reshape(200, 3), 0).T, [range(200)] * 3)


@pytest.mark.parametrize("length", [0, 5, 37])
def test_vectorized_code_with_a_symbolic_length(length):
    @k.define
    def halved_until_odd(out: k.Out, x: k.In):
        for i in k.parallel(out.shape[0]):
            n = x[x.shape[0] - 1 - i]
            while n % 2 == 0:
                n //= 2
            out[i] = n

    n, cpu = extents.symbol("n"), Target(False, 2, 32, 1 << 16)
    x, out = np.arange(1, length + 1, dtype=int32), np.zeros(length, int32)
    kernel = halved_until_odd.instantiate(cpu, Type(int32, (n,)), Type(int32, (n,)))
    simulate(vectorize(kernel), [out, x], {n: length}, cpu)
    np.testing.assert_array_equal(out, (x // (x & -x))[::-1])


def test_a_buffer_of_the_wrong_type_is_refused():
    kernel = k.define(reads_past_the_end).instantiate(GPU, np.zeros(64), np.zeros(65))
    with pytest.raises(KernelError, match=r"needs a dense float64\[65\] for x, but got float64\[64\]"):
        simulate(kernel, [np.zeros(64), np.zeros(64)])


def test_float64_fma_gives_the_error_of_a_product():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200)) * 10.0 ** rng.integers(-100, 100, (2, 200))
    expected = [float(Fraction(x) * Fraction(y) - Fraction(x * y)) for x, y in zip(a, b, strict=True)]
    assert MEANINGS["fma"](a, b, -(a * b)).tolist() == expected
