import math
from unittest import mock

import numpy as np
import pytest

import accy
from accy.compiler import stencils

RNG = np.random.default_rng(0)


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def wave(u, speed):
    def step(c, _):
        u, before = c
        inner = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + speed[1:-1, 1:-1] ** 2 * laplacian(u) / 9
        return (u.at[1:-1, 1:-1].set(inner), u), None

    return accy.scan(step, (u, u / 2), length=11)[0]


def life(seeds):
    def step(_, cells):
        around = sum(accy.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
        return ((around == 3) | (around == 4) & (cells == 1)).astype(accy.uint8)

    return accy.fori_loop(0, 9, step, (seeds > 0).astype(accy.uint8))


def heated_plate(u):
    def step(i, u):
        u = u.at[1:-1, 1:-1].add(laplacian(u) / 5)
        u = u.at[2:-1, 0].set(u[2:-1, 1]).at[5:9, 10:30].multiply(0.5)
        return u.at[0].set(u[1]).at[:, -1].set(1).at[20, 7].add(i % 3)

    return accy.fori_loop(0, 7, step, u)


def staggered_line(e, h, pulses):
    def step(fields, pulse):
        e, h = fields
        h = h + accy.diff(accy.pad(e, (0, 1))) / 2
        return (e + (h - accy.roll(h, 1)) / 2 + pulse, h), None

    return accy.scan(step, (e, h), pulses, reverse=True)[0]


def mixing_channels(x, mix):
    return accy.fori_loop(
        0, 5, lambda _, x: accy.tanh(accy.pad(x, ((0, 0), (2, 0), (0, 0)), "wrap")[:, :-2] @ mix + x), x
    )


def volume(u):
    return accy.fori_loop(
        0, 4, lambda _, u: sum(accy.roll(u, s, a) for s in (-1, 1) for a in range(3)) / 6, u
    )


def runge_kutta(u):
    def slope(u):
        ahead, behind = accy.roll(u, 1, 1), accy.roll(u, -1, 0)
        return accy.tanh(ahead + behind - 2 * u) - u * (ahead - behind) / 8

    def step(_, u):
        a = slope(u)
        b = slope(u + a / 20)
        return u + (a + 4 * b + slope(u + (2 * b - a) / 10)) / 60

    return accy.fori_loop(0, 5, step, u)


def collide_and_stream(f, walls):
    def step(_, f):
        relaxed = accy.exp(-(f * f)) + f.mean(-1, keepdims=True) / 2
        f = accy.where(walls[..., None] > 1, f[..., np.array([1, 0, 3, 2])], relaxed)
        return accy.stack([accy.roll(f[..., q], (-1) ** q, q // 2) for q in range(4)], -1)

    return accy.fori_loop(0, 7, step, f)


STENCILS = {
    runge_kutta: [(50, 70)],
    collide_and_stream: [(30, 45, 4), (30, 45)],
    wave: [(70, 150), (70, 150)],
    life: [(45, 100)],
    heated_plate: [(40, 33)],
    staggered_line: [(3001,), (3001,), (13,)],
    mixing_channels: [(20, 50, 2), (2, 2)],
    volume: [(14, 15, 37)],
}


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(stencils, "_stepwise_time", lambda *_: math.inf)


def is_tiled(planned, function, *shapes):
    return any(kernel.name == "tiled_steps" for kernel in planned(function, *shapes)[1])


@pytest.mark.parametrize("function", STENCILS, ids=lambda function: function.__name__)
def test_results(compiled, always, function):
    arrays = [RNG.normal(size=shape) for shape in STENCILS[function]]
    expected = accy.jit(function)(*(accy.asarray(x, device="reference") for x in arrays))
    for got, wanted in zip(*map(accy.tree.leaves, (compiled(function, *arrays), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("function", STENCILS, ids=lambda function: function.__name__)
def test_stencils_are_recognised(planned, always, function):
    assert is_tiled(planned, function, *STENCILS[function])


@pytest.mark.parametrize("far", [lambda u: u.T, lambda u: u[::-1], lambda u: u[0], lambda u: u.mean()])
def test_a_step_that_reads_far_away_is_not_tiled(planned, always, far):
    def function(u):
        return accy.fori_loop(0, 8, lambda _, u: accy.roll(u, 1, 0) + far(u), u)

    assert not is_tiled(planned, function, (100, 100))


@pytest.mark.parametrize(("function", "phases"), [(runge_kutta, 3), (collide_and_stream, 2), (wave, 1)])
def test_neighbours_share_only_dear_work(planned, always, monkeypatch, function, phases):
    kernel = mock.Mock(wraps=stencils.kernel)
    monkeypatch.setattr(stencils, "kernel", kernel)
    planned(function, *STENCILS[function])
    assert len(kernel.call_args.args[0].step.phases) == phases


def test_a_changing_number_of_steps_and_half_floats(always):
    def function(u, pulses):
        return accy.scan(lambda u, pulse: (accy.maximum(accy.roll(u, 1) - 1, pulse), None), u, pulses)[0]

    jitted, u = accy.jit(function, dynamic=True), (np.arange(500) % 200).astype(np.float16)
    for steps in (5, 9, 0, 1, 150):
        pulses, expected = np.arange(steps, dtype=np.float16) % 7, u
        for pulse in pulses:
            expected = np.maximum(np.roll(expected, 1) - 1, pulse)
        np.testing.assert_array_equal(jitted(accy.asarray(u, device="cpu"), pulses), expected)


def test_a_grid_beyond_the_caches_is_tiled(planned):
    assert is_tiled(planned, wave, (4096, 4096), (4096, 4096))
