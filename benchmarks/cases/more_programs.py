"""Programs of other kinds than those in `programs.py`."""

import numpy as np

from benchmarks.case import case
from benchmarks.cases.programs import STEPPED, largest, program


@case(small=(256, 4), large=(4096, 4), large_on_gpu=(16384, 4), **STEPPED)
def gravity(lib, bodies, steps):
    @lib.loop
    def run(carry, _, masses):
        apart = carry[0][None] - carry[0][:, None]
        squares = (apart * apart).sum(-1) + 0.01
        v = carry[1] + 0.01 * (apart * (masses / (squares * lib.xp.sqrt(squares)))[..., None]).sum(1)
        return (carry[0] + 0.01 * v, v), None

    arrays = lib.normal(bodies, 3), lib.array(lib.rng.random(bodies) / bodies)
    return program(
        lib, "gravity", lambda x, masses: run((x, x * 0), steps, masses)[0][1], *arrays, count=steps
    )


@case(small=(2000, 8, 8), large=(100_000, 16, 64), large_on_gpu=(1_000_000, 16, 64), **STEPPED)
def k_means(lib, points, dimensions, clusters):
    """Five of Lloyd's steps."""

    @lib.loop
    def run(centres, _, x, numbers):
        nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        members = (nearest[:, None] == numbers) * lib.xp.ones_like(x[:, :1])
        return members.T @ x / members.sum(0)[:, None], None

    centres = 10 * lib.rng.standard_normal((clusters, dimensions))
    x = centres[np.arange(points) % clusters] + lib.rng.standard_normal((points, dimensions))
    arrays = map(lib.array, (x[:clusters], x, np.arange(clusters)))
    return program(lib, "k_means", lambda centres, *rest: run(centres, 5, *rest)[0], *arrays)


@case(small=(64, 16), large=(512, 16), large_on_gpu=(2048, 16), **STEPPED)
def ray_marching(lib, side, balls):
    """How far each ray gets in 24 steps, among balls that melt into each other inside a round room."""
    xp = lib.xp

    @lib.loop
    def run(depth, _, rays, centres):
        at = depth[..., None] * rays
        gaps = xp.sqrt(((at[..., None, :] - centres) ** 2).sum(-1)) - 0.5
        return depth + 0.1 / (1 / (6 - depth) + (1 / (gaps * gaps + 0.5)).sum(-1)), None

    rays = np.stack([*np.meshgrid(*[np.linspace(-1, 1, side)] * 2), np.ones((side, side))], -1)
    arrays = lib.array(rays / np.linalg.norm(rays, axis=-1, keepdims=True)), lib.normal(balls, 3, scale=2)
    return program(lib, "ray_marching", lambda rays, c: run(rays[..., 0] * 0, 24, rays, c)[0], *arrays)


@case(small=(100, 4, 16), large=(200, 256, 64), large_on_gpu=(200, 4096, 64), **STEPPED)
def viterbi(lib, steps, batch, states):
    """The score of the best path that ends in each state."""

    @lib.loop
    def run(best, emitted, moves):
        return largest(lib, best[:, :, None] + moves, 1) + emitted, None

    arrays = lib.normal(batch, states), lib.normal(steps, batch, states), lib.normal(states, states)
    return program(lib, "viterbi", lambda *arrays: run(*arrays)[0], *arrays)


@case(small=(128, 50), large=(2048, 20), large_on_gpu=(8192, 20), **STEPPED)
def life(lib, side, steps):
    @lib.loop
    def run(cells, _):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        around = sum(lib.xp.roll(cells, shift, (0, 1)) for shift in shifts)
        return (around == 3) * lib.xp.ones_like(cells) | (around == 2) * cells, None

    cells = lib.array(lib.rng.integers(2, size=(side, side), dtype=np.uint8))
    return program(lib, "life", lambda cells: run(cells, steps)[0], cells, count=steps)


@case(small=(128, 20), large=(2048, 10), large_on_gpu=(8192, 10), **STEPPED)
def sinkhorn(lib, points, steps):
    """The potential of the transport between two clouds of points, in the log domain."""
    xp = lib.xp

    def soft_minimum(costs, axis):
        top = largest(lib, -costs, axis)
        return -top - xp.log(xp.exp(-costs - (top[:, None] if axis else top)).mean(axis))

    @lib.loop
    def run(g, _, costs):
        return soft_minimum(costs - soft_minimum(costs - g, 1)[:, None], 0), None

    def potential(x, y):
        return run(y[:, 0] * 0, steps, ((x[:, None] - y) ** 2).sum(-1))[0]

    return program(lib, "sinkhorn", potential, lib.normal(points, 2), lib.normal(points, 2), count=steps)
