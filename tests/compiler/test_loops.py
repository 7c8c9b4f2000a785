import numpy as np
import pytest

import accy
from accy.backends.plan import Launch, Repeat, While, walk
from accy.base.errors import CheckError

RNG = np.random.default_rng(0)


def oscillators(state, forces):
    def step(s, force):
        x, v = s[:, 0], s[:, 1]
        return accy.stack([x + 0.1 * v, v - 0.1 * accy.sin(x) + force], -1), x

    return accy.scan(step, state, forces, reverse=True)


def sensitivity(rates, start):
    def final(rates):
        return accy.fori_loop(0, 20, lambda i, x: x + 0.05 * (rates[0] * x - rates[1] * x * x), start).sum()

    return accy.grad(final)(rates)


def halvings(x):
    def one(x):
        return accy.while_loop(lambda c: abs(c[0]) > 0.01, lambda c: (c[0] / 2, c[1] + 1), (x, 0))

    return accy.vmap(accy.vmap(one))(x)


def filters(matrices, readings):
    def one(a, zs):
        def step(x, z):
            x = accy.linalg.solve(a @ a.T + accy.eye(3), x + z)
            return accy.cond(x[0] > 0, lambda: -x, lambda: accy.cumsum(x)).at[1].add(1), accy.argsort(x)

        return accy.scan(step, zs[0], zs)

    return accy.vmap(one)(matrices, readings)


def nested(x):
    def outer(x, _):
        x = accy.fori_loop(0, 3, lambda i, x: accy.tanh(x + i * x[:, ::-1]), x)
        return x, x.sum(-1)

    return accy.scan(outer, x, length=4)


def scalar(table):
    return accy.fori_loop(0, 30, lambda i, total: total / 2 + table[i], 0.0)


def lookups(table, turn, x):
    def step(x, _):
        inside = abs(x[0]) < 0.5
        place = (100 * x[0] + 50).astype(accy.int64)
        return accy.cond(inside, lambda: turn @ x + table[place], lambda: x / 2), None

    return accy.vmap(lambda x: accy.scan(step, x, length=5)[0])(x)


def bounded_halvings(x):
    return accy.vmap(
        lambda x: accy.while_loop(lambda x: abs(x) > 0.01, lambda x: x / 2, x, max_steps=10**12)
    )(x)


RESIDENT = {
    lookups: [(100,), (2, 2), (80, 2)],
    oscillators: [(70, 2), (9, 70)],
    sensitivity: [(2,), (100,)],
    halvings: [(20, 30)],
    filters: [(90, 3, 3), (90, 12, 3)],
    nested: [(75, 12)],
    scalar: [(30,)],
}


def wave(u):
    def step(c, _):
        u, before = c
        inner = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return (u.at[1:-1, 1:-1].set(inner / 2 - before[1:-1, 1:-1]), u), None

    return accy.scan(step, (u, u), length=7)[0]


def recurrent(w, u, xs):
    def loss(w, u):
        return accy.scan(lambda h, x: (accy.tanh((x @ w + h @ u) / 8),) * 2, xs[0], xs)[1].sum()

    return accy.grad(loss, (0, 1))(w, u)


def centred(x):
    return accy.fori_loop(0, 4, lambda _, x: x - x.mean() + accy.roll(x, 1), x)


def until_all_are_small(x):
    return accy.while_loop(lambda x: (abs(x) > 0.01).any(), lambda x: x / 2, x)


def gated(w, h, c):
    def step(carry, _):
        h, c = carry
        gate, value = accy.split(h @ w, 2, axis=1)
        return (accy.tanh(gate * value), c / 2), (h, c, c / 2)

    return accy.scan(step, (h, c), length=5)


COUPLED = {
    gated: [(80, 160), (20, 80), (20, 80)],
    wave: [(70, 80)],
    recurrent: [(80, 80), (80, 80), (6, 5, 80)],
    centred: [(100,)],
    until_all_are_small: [(100,)],
}


@pytest.fixture
def untiled(monkeypatch):
    monkeypatch.setattr("accy.compiler.loops.tiled", lambda *_: None)


def loops(plan):
    return [step for step in walk(plan.steps) if isinstance(step, Repeat | While)]


@pytest.mark.parametrize("function", RESIDENT | COUPLED, ids=lambda function: function.__name__)
def test_results(compiled, function):
    arrays = [0.5 * RNG.normal(size=shape) for shape in (RESIDENT | COUPLED)[function]]
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, *arrays), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("function", RESIDENT, ids=lambda function: function.__name__)
def test_independent_places_need_no_loop_of_launches(planned, function):
    assert not loops(planned(function, *RESIDENT[function])[0])


def test_a_stencil_step_is_one_kernel_and_no_copies(planned, untiled):
    (two_steps,) = loops(planned(wave, (512, 512))[0])
    assert (two_steps.count, len(two_steps.body)) == (3, 2)


def test_only_the_product_that_each_step_waits_for_stays_inside(planned):
    for loop in loops(planned(recurrent, (256, 256), (256, 256), (50, 64, 256))[0]):
        assert (
            sum(isinstance(step, Launch) and step.kernel.name not in ("map", "reduce") for step in loop.body)
            == 1
        )


def test_invariants_are_computed_once(planned):
    def function(x, y):
        return accy.fori_loop(0, 9, lambda _, x: x - (x * accy.exp(y.sum(0))).mean(), x)

    (loop,) = loops(planned(function, (10**7,), (50, 10**7))[0])
    assert all(memory.size <= 10**7 for step in loop.body for memory in step.kernel.buffers)


@pytest.mark.parametrize("inside", [False, True])
def test_a_large_cheap_invariant_is_not_stored(planned, compiled, monkeypatch, inside):
    def function(x, y):
        def costs():
            return ((x[:, None] - y) ** 2).sum(-1)

        def step(_, g, outside=costs()):  # noqa: B008
            return ((costs() if inside else outside) - (outside - g).min(1)[:, None]).min(0) / 2

        return accy.fori_loop(0, 3, step, y[:, 0])

    assert planned(function, (9000, 2), (8000, 2))[0].arena_bytes < 9000 * 8000 // 2
    monkeypatch.setattr("accy.compiler.loops.is_cached", lambda *_: False)
    arrays = RNG.normal(size=(90, 2)), RNG.normal(size=(80, 2))
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    np.testing.assert_allclose(compiled(function, *arrays), expected)


def test_a_check_inside_a_resident_loop_raises_only_if_it_fails(compiled):
    def function(table, steps):
        return accy.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] + table[c[0]]), (0, 0.0))[1]

    assert compiled(function, np.arange(20.0), np.int64(20)) == 190
    with pytest.raises(IndexError, match=r"test_loops\.py"):
        compiled(function, np.arange(20.0), np.int64(2**60))


def test_a_bounded_loop_stops_when_it_is_done(compiled):
    def coupled(x, most=10**12):
        return accy.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x, max_steps=most)

    x = np.arange(100.0)
    np.testing.assert_array_equal(compiled(coupled, x), x / 2**13)
    np.testing.assert_array_equal(compiled(lambda x: coupled(x, 13), x), x / 2**13)
    with pytest.raises(CheckError, match="max_steps"):
        compiled(lambda x: coupled(x, 12), x)
    np.testing.assert_array_equal(
        compiled(bounded_halvings, np.tile([0.0, 1, 3], 30))[:3], [0, 2**-7, 3 / 512]
    )


def test_a_branch_updates_a_carry_in_place(planned, compiled):
    def function(x):
        def step(i, x):
            return accy.cond(x[i] > 0, lambda: x.at[i + 1].add(1), lambda: x)

        return accy.fori_loop(0, 3, step, x)

    plan, _ = planned(function, (10**6,), donated=(0,))
    assert plan.arena_bytes < 10**4
    np.testing.assert_array_equal(compiled(function, 1 - np.arange(200.0))[:5], [1, 1, 0, -2, -3])


def test_a_stack_is_stored_once(planned):
    def function(xs):
        _, stacks = accy.scan(lambda c, x: (y := x + c.mean(), (x, y, y)), xs[0], xs)
        return sum(stack.max() for stack in stacks)

    assert planned(function, (100, 1000))[0].arena_bytes < 1.1 * 4 * 100 * 1000


def test_a_gradient_does_not_stack_the_exponentials_of_its_inputs(planned):
    def final(rate, noise):
        return accy.scan(lambda x, z: (x * accy.exp(rate + z), None), noise[0], noise)[0].sum()

    assert planned(accy.grad(final), (), (50, 1000))[0].arena_bytes < 1.2 * 4 * 50 * 1000


def test_a_resident_loop_writes_its_results_where_they_belong(planned):
    def path(s):
        return accy.scan(lambda s, _: (s[:, ::-1] / 2, s), s, length=9)[1]

    assert len(planned(path, (100, 2))[1]) == 1


def test_rolls_of_a_stencil_step_are_not_stored(planned, untiled):
    def step(_, u):
        return accy.tanh(sum(accy.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)))

    (two_steps,) = loops(planned(lambda u: accy.fori_loop(0, 8, step, u), (2048, 2048))[0])
    assert len(two_steps.body) == 2


def test_copies_and_small_updates_share_a_kernel(planned):
    for loop in loops(planned(gated, *COUPLED[gated])[0]):
        assert len(loop.body) == 2


def test_a_large_result_of_short_axes_is_not_written_out(planned):
    assert loops(planned(lambda x: accy.scan(lambda c, _: (c + 1, x), 0.0, length=2), (10, 54, 43))[0])


@pytest.mark.parametrize("steps", [1024, 5])
def test_operands_that_a_cpu_copies_for_its_lanes(steps):
    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=(70, 9, 8)).astype("f") / 9, rng.normal(size=(70, steps)).astype("f")

    def last(w, row):
        return accy.scan(lambda x, r: (accy.tanh((w @ x)[1:] + r), None), accy.zeros(8), row)[0]

    expected = np.zeros((70, 8))
    for r in rows.T:
        expected = np.tanh(np.einsum("bij,bj->bi", weights, expected)[:, 1:] + r[:, None])
    np.testing.assert_allclose(accy.jit(accy.vmap(last))(weights, rows), expected, atol=1e-5)


def test_an_update_of_one_row_is_not_tried_at_every_row(planned):
    def gradient(x):
        return accy.grad(lambda x: accy.fori_loop(0, 3000, lambda i, s: accy.tanh(s + x[i]), x[0]).sum())(x)

    _, kernels = planned(gradient, (3000, 64))
    assert [kernel.name for kernel in kernels].count("loop") == 1


def test_a_loop_over_no_flags(compiled):
    def function(flags, x):
        return accy.scan(lambda flags, _: (x > 0, None), flags, None, length=3)[0]

    assert compiled(function, np.ones((0, 2), bool), np.ones((0, 2), "f")).shape == (0, 2)


@pytest.mark.parametrize("count", [0, 3])
def test_a_batch_that_may_be_empty_keeps_the_other_carries(count):
    def function(x):
        def step(state, _):
            x, total, steps = state
            return (x * 2, total + x.sum(), steps + 1), None

        counted = accy.while_loop(
            lambda state: state[1] < 5, lambda state: (state[0] + 1, state[1] + 2), (x, 0)
        )
        return accy.scan(step, (x, accy.asarray(7.0), 0), None, length=4)[0][1:], counted[1]

    program = accy.trace(function, accy.spec(accy.float32, ("n",)))
    (total, steps), counted = program(np.ones(count, "f"))
    assert (total, steps, counted) == (7 + 15 * count, 4, 6)
