"""Everyday NumPy and JAX programs, written once for any namespace, give NumPy's numbers."""

import numpy as np
import pytest

import accy


def put(x, index, values):
    """`x[index] = values`, the one thing that a port has to change."""
    if isinstance(x, accy.Array):
        return x.at[index].set(values)
    x = x.copy()
    x[index] = values
    return x


def k_means(xp, points):
    centres = points[:3].copy()
    for _ in range(4):
        labels = xp.argmin(xp.linalg.norm(points[:, xp.newaxis] - centres, axis=2), axis=1)
        members = labels == xp.arange(len(centres))[:, None]
        centres = xp.array([xp.mean(points, axis=0, where=member[:, None]) for member in members])
    return centres, labels


def heat(xp, noise):
    x, dx = xp.linspace(0, 1, len(noise), retstep=True)
    u = xp.outer(xp.sin(xp.pi * x), xp.exp(-(x**2))) + noise[:, :1]
    for _ in range(3):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + xp.roll(u, 1, axis=1)[1:-1, 1:-1] + u[1:-1, 2:]
        u = put(put(u, np.s_[1:-1, 1:-1], 0.2 * around + 0.2 * u[1:-1, 1:-1]), np.s_[:, [0, -1]], 0)
    return u, xp.hypot(*xp.gradient(u, dx)).max(), xp.trapezoid(xp.trapezoid(u, x), dx=dx)


def recurrent(xp, inputs):
    w = xp.cos(xp.arange(7 * 4, dtype=xp.float64)).reshape(7, -1) / xp.sqrt(7.0)
    state, outputs = xp.zeros(4), []
    for x in inputs[:5]:
        state = xp.tanh(xp.dot(xp.hstack((x, state)), w))
        outputs.append(xp.exp(state - state.max()) / xp.sum(xp.exp(state - state.max())))
    return -xp.log(xp.vstack(outputs)[range(5), [0, 3, 1, 1, 2]]).mean()


def metropolis(xp, draws):
    def energy(x):
        return 0.5 * x @ xp.array([[2.0, 0.3], [0.3, 1.0]]) @ x

    x, chain = xp.zeros(2), []
    for draw in draws[:10]:
        proposal = x + draw[:2] * [0.7, 0.1]
        x = xp.where(xp.log(xp.abs(draw[2]) % 1) < energy(x) - energy(proposal), proposal, x)
        chain.append(x)
    return xp.cov(xp.array(chain).T), xp.percentile(chain, [5, 95], axis=0), xp.std(chain, ddof=1)


def ray_marcher(xp, spheres):
    u, v = xp.meshgrid(*[xp.linspace(-1, 1, 6)] * 2)
    rays = xp.dstack([u, v, xp.ones_like(u)])
    rays /= xp.linalg.norm(rays, axis=-1, keepdims=True)
    depth = xp.zeros(u.shape)
    for _ in range(4):
        gaps = xp.linalg.norm((rays * depth[..., None])[..., None, :] - spheres - [0, 0, 4], axis=-1) - 0.5
        depth += xp.clip(gaps.min(-1), a_min=0, a_max=None)
    shade = xp.interp(depth, [0, 3, 9], [1.0, 0.6, 0.1]) * xp.cross(rays, [0, 1.0, 0])[..., 2] ** 2
    return xp.uint8(255 * shade)


def least_squares(xp, data):
    design, target = xp.column_stack([xp.ones(len(data)), data[:, :2]]), data[:, 2]
    w = m = s = xp.zeros(3)
    for step in range(1, 5):
        slope = design.T @ (design @ w - target) / target.size
        m, s = 0.9 * m + 0.1 * slope, 0.999 * s + 0.001 * slope**2
        w = w - 0.1 * m / (1 - 0.9**step) / (xp.sqrt(s / (1 - 0.999**step)) + 1e-8)
    return w, xp.linalg.solve(design.T.dot(design) + 0.1 * xp.identity(3), design.T.dot(target))


@pytest.mark.parametrize("program", [k_means, heat, recurrent, metropolis, ray_marcher, least_squares])
def test_a_port_gives_the_same_numbers(program, device):
    data = np.random.default_rng(0).normal(size=(12, 3))
    expected = accy.tree.leaves(program(np, data))
    compiled = accy.jit(lambda x: program(accy, x))
    with accy.default_dtype(accy.float64), accy.default_device(device):
        for run in (compiled, compiled.__wrapped__)[: 1 + (device == "reference")]:
            for x, y in zip(accy.tree.leaves(run(accy.asarray(data))), expected, strict=True):
                assert x.dtype == y.dtype
                np.testing.assert_allclose(x, y, rtol=1e-10, atol=1e-12)
