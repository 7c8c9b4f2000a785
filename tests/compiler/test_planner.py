import numpy as np
import pytest

import accy
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Slot
from accy.compiler.memory import Allocation, share_arena
from accy.kernel.hardware import Target

POSITION = accy.spec(accy.int64, ())


def update(cache, row, at):
    return accy.dynamic_update_slice(cache, row, (at, 0))


def test_a_donated_array_is_updated_in_place(planned):
    plan, kernels = planned(update, (1024, 64), (1, 64), POSITION, donated={0})
    assert (plan.results, len(kernels)) == ((Slot("argument", 0),), 1)
    assert planned(lambda x, y: x - y, (64,), (64,), donated={0})[0].results == (Slot("argument", 0),)


def test_other_arguments_are_copied_first(planned):
    plan, kernels = planned(update, (1024, 64), (1, 64), POSITION)
    assert (plan.results, len(kernels)) == ((Slot("output", 0),), 2)


def test_a_carry_is_updated_in_place(planned):
    def function(x, w):
        return accy.fori_loop(0, 100, lambda i, x: x.at[i].set(x.sum(0) * w), x)

    plan, kernels = planned(function, (100, 512), (512,), donated={0})
    assert plan.results == (Slot("argument", 0),) and "scatter" in [kernel.name for kernel in kernels]
    assert not any(
        x.writable and x.size == 100 * 512 for k in kernels if k.name != "scatter" for x in k.buffers
    )


def test_a_carry_is_updated_in_place_by_the_last_sweep(planned, compiled):
    def function(x):
        def step(_, x):
            return (x - x.mean(-1, keepdims=True)) / abs(x).max(-1, keepdims=True) + 1

        return accy.fori_loop(0, 5, step, x)

    assert planned(function, (5000, 300), donated={0})[0].arena_bytes == 0
    x = expected = np.arange(600.0).reshape(2, 300) ** 2
    for _ in range(5):
        expected = (expected - expected.mean(-1, keepdims=True)) / abs(expected).max(-1, keepdims=True) + 1
    np.testing.assert_allclose(compiled(function, x), expected)


def test_intermediates_share_the_arena(planned):
    def network(x, w):
        for _ in range(8):
            x = x @ w
        return x

    assert planned(network, (2**15, 256), (256, 256))[0].arena_bytes <= 2 * 2**15 * 256 * 4


def test_neighbouring_holes_serve_a_larger_array():
    small = [Allocation(640, first=0, last=1), Allocation(1280, first=1, last=2)]
    large = Allocation(1920, first=3, last=4)
    assert share_arena([*small, large], Target(False, 8, 64, 2**20)) == 1920
    assert [x.slot.at for x in (*small, large)] == [0, 640, 0]


def test_a_gpu_shares_small_buffers_only_among_kernels_that_wait_for_each_other():
    def arena_bytes(after):
        return share_arena([Allocation(64, 0, 1, users=0b11), Allocation(64, 2, 3, after=after)], H100.target)

    assert (arena_bytes(after=0b11), arena_bytes(after=0b01)) == (64, 128)


def test_an_update_waits_for_the_other_readers_of_a_donated_array(planned):
    def step(w, x, dy):
        return w - x.T @ dy, dy @ w.T

    assert planned(step, (256, 256), (64, 256), (64, 256), donated={0})[0].results[0] == Slot("argument", 0)


def test_carries_that_trade_places(compiled):
    a, b = np.arange(40.0), np.ones(40)
    found = compiled(lambda a, b: accy.fori_loop(0, 5, lambda _, c: (c[1][::-1], c[0]), (a, b)), a, b)
    for _ in range(5):
        a, b = b[::-1], a
    np.testing.assert_array_equal(found, (a, b))


def test_a_carry_that_reads_its_neighbours_is_not_overwritten(compiled):
    x = np.arange(3000.0)
    found = compiled(lambda x: accy.fori_loop(0, 3, lambda _, c: c + accy.roll(c, 1), x), x)
    for _ in range(3):
        x = x + np.roll(x, 1)
    np.testing.assert_array_equal(found, x)


def test_an_array_is_still_readable_after_it_is_updated(compiled):
    def function(x):
        changed = x.at[3].set(-1)
        return changed, x + changed[::-1]

    x = np.arange(8.0)
    changed = np.where(x == 3, -1, x)
    np.testing.assert_array_equal(compiled(function, x, donate_argnums=0), (changed, x + changed[::-1]))


def swapped(x, i, j):
    return x.at[i].set(x[j]).at[j].set(x[i])


def crossed(x, i, j):
    return x.at[i].add(x[j] * accy.tanh(x[i] @ x[j])).at[j - 1].add(-x[i].max())


def chosen(x, i, j):
    return accy.where(i > j, x, swapped(x, i, j))


def counted(x, i, j):
    """Each row runs its own loop."""

    def fill(row, stop):
        return accy.while_loop(
            lambda s: s[1] < stop, lambda s: (s[0].at[s[1] % 5].add(1), s[1] + 1), (row, 0)
        )[0]

    return accy.vmap(fill)(x, (accy.arange(len(x)) + i) % 7)


def driven(x, i, j):
    return (x / 2).at[i, 0].add(1)


@pytest.mark.parametrize("step", [swapped, crossed, chosen, counted, driven])
def test_an_update_that_reads_its_own_array_copies_nothing(planned, compiled, step):
    def loop(x, pairs):
        return accy.scan(lambda x, pair: (step(x, *pair), None), x, pairs)[0]

    plan, _ = planned(loop, (5000, 64), accy.spec(accy.int64, (20, 2)), donated=[0])
    assert plan.arena_bytes < 5000 * 64
    rng = np.random.default_rng(0)
    x, pairs = rng.normal(size=(30, 5)).astype("f"), rng.integers(30, size=(20, 2))
    expected = accy.jit(loop)(*(accy.asarray(array, device="reference") for array in (x, pairs)))
    np.testing.assert_allclose(compiled(loop, x, pairs), expected, rtol=1e-4, atol=1e-5)
