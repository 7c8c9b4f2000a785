"""Whole programs, written the plain way. Their explicit loops for Numba are in `benchmarks/loops.py`.

Random numbers are drawn beforehand, so that every library has the same answer.
"""

import functools
import importlib
import itertools

import numpy as np

from benchmarks.case import Work, case
from benchmarks.cases import decoding, training

# On a GPU these programs need fusion, so the eager libraries are left out. A graph for each step of a Python
# loop would have to copy its carry in and out.
FUSED = {"libraries_on_gpu": ("accy", "torch.graphs", "jax")}
STEPPED = {"libraries_on_gpu": ("accy", "torch.compile", "jax")}


def program(lib, name, function, *arrays, differentiates=False, count=None):
    if lib.family == "numba":
        loops = getattr(importlib.import_module("benchmarks.loops"), name)
        return Work(functools.partial(lib.jit(loops), *arrays, *([count] if count else [])))
    return None if differentiates and not lib.transforms else lib.work(*arrays, generic=function)


def grad(lib, function):
    """The gradient by the first argument. PyTorch's goes back through its compiled steps."""
    if not lib.stepwise:
        return lib.transforms.grad(function)
    return lambda x, *rest: lib.xp.autograd.grad(function(x.requires_grad_(), *rest), x)[0]


def largest(lib, x, axis):
    return x.amax(axis) if lib.family == "torch" else x.max(axis)


def log_softmax(lib, x):
    x = x - largest(lib, x, -1)[..., None]
    return x - lib.xp.log(lib.xp.exp(x).sum(-1))[..., None]


# Networks


def mlp(lib, *widths):
    """Some weights, and the cross-entropy loss of a network with them."""
    nn = lib.functional if lib.family == "torch" else lib.nn

    def loss(weights, x, targets):
        for w, b in weights[:-1]:
            x = nn.gelu(x @ w + b, approximate="tanh" if lib.family == "torch" else True)
        w, b = weights[-1]
        return -(nn.log_softmax(x @ w + b, -1) * targets).sum(-1).mean()

    shapes = itertools.pairwise(widths)
    return [(lib.normal(m, n, scale=m**-0.5), lib.normal(n, scale=0.1)) for m, n in shapes], loss


def examples(lib, batch, width, classes):
    return lib.normal(batch, width), lib.array(np.eye(classes)[lib.rng.integers(classes, size=batch)])


@case(small=(32, 64), large=(512, 1024), large_on_gpu=(4096, 2048), answer="torch")
def mlp_training(lib, batch, width):
    if not lib.transforms:
        return None
    (weights, loss), data = mlp(lib, width, width, width, width, 10), examples(lib, batch, width, 10)
    if lib.family != "accy":
        return Work(getattr(training, f"{lib.family}_training")(lib, loss, weights, *data))
    optimizer = lib.xp.optim.adamw(training.RATE, training.B1, training.B2, training.EPS, training.DECAY)

    def step(state, *data):
        value, gradients = lib.xp.value_and_grad(loss)(state[0], *data)
        return optimizer.step(gradients, state[1], state[0]), value

    return Work(lib.carrying(step, (weights, optimizer.init(weights)), *data))


@case(small=(32, 32), large=(256, 256), large_on_gpu=(1024, 512), answer="torch", **FUSED)
def per_example_gradients(lib, batch, width):
    """Each is clipped before they are added up, as in private training."""
    if not lib.transforms:
        return None
    xp, (weights, loss) = lib.xp, mlp(lib, width, width, width, 10)

    def clipped(weights, x, targets):
        each = lib.transforms.vmap(lambda x, y: grad(lib, loss)(weights, x, y))(x, targets)
        each = [g.reshape(batch, -1) for layer in each for g in layer]
        scale = 1 / xp.clip(xp.sqrt(sum((g * g).sum(1) for g in each)), 1, None)
        return tuple(scale @ g for g in each)

    return lib.work(weights, *examples(lib, batch, width, 10), generic=clipped)


@case(small=(1, 32), large=(1, 512), large_on_gpu=(8, 1024), answer="torch")
def gpt2_prefill(lib, batch, length):
    """The logits after a prompt, and its keys and values in the last layer."""
    if not lib.transforms:
        return None
    if lib.family == "torch":
        linear, norm, gelu, _ = decoding.torch_layers(lib, length)
        attend = functools.partial(lib.functional.scaled_dot_product_attention, is_causal=True)
    elif lib.family == "jax":
        linear, norm, gelu, _ = decoding.jax_layers(lib, length)

        def attend(*qkv):
            seen = lib.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in qkv), is_causal=True)
            return seen.swapaxes(1, 2)
    else:
        linear, norm = lambda x, w, b: x @ w + b, functools.partial(lib.nn.layer_norm, eps=decoding.EPS)
        gelu = functools.partial(lib.nn.gelu, approximate=True)
        attend = functools.partial(lib.nn.attention, causal=True)

    def prefill(weights, tokens):
        def apply(layer, name, x):
            return layer(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

        x = (weights["wte.weight"][tokens] + weights["wpe.weight"]).reshape(batch * length, -1)
        for h in (f"h.{layer}" for layer in range(decoding.LAYERS)):
            qkv = apply(linear, f"{h}.attn.c_attn", apply(norm, f"{h}.ln_1", x))
            q, k, v = (
                qkv.reshape(batch, length, 3, decoding.HEADS, -1)[:, :, i].swapaxes(1, 2) for i in range(3)
            )
            x = x + apply(linear, f"{h}.attn.c_proj", attend(q, k, v).swapaxes(1, 2).reshape(x.shape))
            x = x + apply(
                linear, f"{h}.mlp.c_proj", gelu(apply(linear, f"{h}.mlp.c_fc", apply(norm, f"{h}.ln_2", x)))
            )
        return k, v, apply(norm, "ln_f", x[length - 1 :: length]) @ weights["wte.weight"].T

    weights = decoding.random_weights(lib, length)
    return lib.work(weights, lib.integers(decoding.VOCABULARY, batch, length), generic=prefill)


@case(small=(32, 8, 32), large=(64, 32, 256), large_on_gpu=(128, 64, 512), answer="torch", **STEPPED)
def lstm_gradient(lib, steps, batch, width):
    if not lib.transforms:
        return None
    xp, sigmoid = lib.xp, lib.xp.sigmoid if lib.family == "torch" else lib.nn.sigmoid

    @lib.loop
    def run(carry, x, w, u):
        gates = x @ w + carry[0] @ u
        i, f, g, o = (gates[:, n * width : (n + 1) * width] for n in range(4))
        c = sigmoid(f) * carry[1] + sigmoid(i) * xp.tanh(g)
        h = sigmoid(o) * xp.tanh(c)
        return (h, c), h

    def loss(weights, xs):
        return (run((xp.zeros_like(xs[0]), xp.zeros_like(xs[0])), xs, *weights)[1] ** 2).mean()

    weights = lib.normal(2, width, 4 * width, scale=width**-0.5)
    return lib.work(weights, lib.normal(steps, batch, width), generic=grad(lib, loss))


# Physics


@case(small=(256, 100), large=(32768, 200), large_on_gpu=(2**20, 200), **STEPPED)
def lorenz(lib, systems, steps):
    def slope(s):
        x, y, z = s[:, 0], s[:, 1], s[:, 2]
        return lib.xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    @lib.loop
    def run(s, _, h=0.001):
        a = slope(s)
        b = slope(s + h / 2 * a)
        c = slope(s + h / 2 * b)
        return s + h / 6 * (a + 2 * b + 2 * c + slope(s + h * c)), None

    return program(lib, "lorenz", lambda s: run(s, steps)[0], lib.normal(systems, 3), count=steps)


@case(small=(216,), large=(4096,), large_on_gpu=(13824,), answer="torch", **FUSED)
def lennard_jones(lib, atoms):
    xp, side = lib.xp, int(np.ceil(atoms ** (1 / 3) - 1e-9))

    def energy(x):
        squares = ((x[:, None] - x[None]) ** 2).sum(-1)
        number = xp.arange(atoms, device=lib.device) if lib.family == "torch" else xp.arange(atoms)
        apart = number[:, None] != number
        sixth = 1 / xp.where(apart, squares, 1) ** 3
        return 2 * xp.where(apart, sixth * sixth - sixth, 0).sum()

    lattice = 1.2 * np.indices((side,) * 3).reshape(3, -1).T[:atoms]
    x = lib.array(np.ascontiguousarray(lattice + 0.05 * lib.rng.standard_normal((atoms, 3))))
    return program(lib, "lennard_jones", lambda x: -grad(lib, energy)(x), x, differentiates=True)


@case(small=(128, 100), large=(2048, 50), large_on_gpu=(4096, 100), **STEPPED)
def wave(lib, side, steps):
    @lib.loop
    def run(carry, _):
        u, before = carry
        middle = u[1:-1, 1:-1]
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        inside = 2 * middle - before[1:-1, 1:-1] + 0.2 * (around - 4 * middle)
        if lib.family in ("accy", "jax"):
            return (u.at[1:-1, 1:-1].set(inside), u), None
        before[1:-1, 1:-1] = inside
        return (before, u), None

    return program(
        lib, "wave", lambda u: run((u * 1, u * 1), steps)[0][0], lib.normal(side, side), count=steps
    )


# Statistics


@case(small=(2048, 32), large=(131072, 64), large_on_gpu=(2**21, 64), answer="torch", **STEPPED)
def option_greeks(lib, paths, steps):
    """An Asian call's price, and its derivatives by the spot price, the volatility and the rate."""
    xp = lib.xp

    @lib.loop
    def run(carry, noise, volatility, rate):
        spot = carry[0] * xp.exp((rate - volatility**2 / 2) / steps + volatility * steps**-0.5 * noise)
        return (spot, carry[1] + spot), None

    def price(market, noise):
        zeros = xp.zeros_like(noise[0])
        (_, total), _ = run((zeros + market[0], zeros), noise, market[1], market[2])
        return xp.exp(-market[2]) * xp.clip(total / steps - 1, 0, None).mean()

    def greeks(market, noise):
        if lib.family != "torch":
            return lib.transforms.value_and_grad(price)(market, noise)
        value = price(market.requires_grad_(), noise)
        return value, *xp.autograd.grad(value, market)

    arrays = lib.array(np.array([1, 0.2, 0.05])), lib.normal(steps, paths)
    return program(lib, "option_greeks", greeks, *arrays, differentiates=True)


@case(small=(2000, 4, 8), large=(200_000, 16, 16), large_on_gpu=(4_000_000, 16, 16), **FUSED)
def mixture_em(lib, points, dimensions, components):
    """One step, for Gaussians with diagonal covariances."""
    xp = lib.xp

    def step(x, weights, means, variances):
        distances = ((x[:, None] - means) ** 2 * (1 / variances)).sum(-1)
        shares = xp.exp(log_softmax(lib, xp.log(weights) - (distances + xp.log(variances).sum(-1)) / 2))
        counts = shares.sum(0)
        means = shares.T @ x / counts[:, None]
        return counts / points, means, shares.T @ (x * x) / counts[:, None] - means * means

    weights, variances = np.full(components, 1 / components), 1 + lib.rng.random((components, dimensions))
    arrays = lib.normal(points, dimensions), lib.array(weights), lib.normal(components, dimensions, scale=0.5)
    return program(lib, "mixture_em", step, *arrays, lib.array(variances))


@case(small=(64, 50), large=(8192, 100), large_on_gpu=(131072, 100), **STEPPED)
def kalman(lib, filters, steps):
    """Each tracks a position and a velocity in the plane."""

    @lib.loop
    def run(carry, seen, move, observe, drift, noise):
        x, cover = carry[0] @ move.T, move @ carry[1] @ move.T + drift
        gain = lib.xp.linalg.solve(observe @ cover @ observe.T + noise, observe @ cover).swapaxes(1, 2)
        x = x + (gain @ (seen - x @ observe.T)[:, :, None])[:, :, 0]
        return (x, cover - gain @ observe @ cover), x

    start = lib.normal(filters, 4), lib.array(np.eye(4) * (1 + lib.rng.random((filters, 1, 1))))
    model = map(
        lib.array, (np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.01 * np.eye(4), 0.1 * np.eye(2))
    )
    arrays = *start, lib.normal(steps, filters, 2), *model
    return program(lib, "kalman", lambda x, cover, *rest: run((x, cover), *rest)[1], *arrays)


@case(small=(64, 20), large=(8192, 20), large_on_gpu=(262144, 20), **STEPPED)
def hamiltonian_chains(lib, chains, draws):
    """The mean squares of a chain of ten coupled, anharmonic springs. Ten leapfrog steps make a draw."""
    xp = lib.xp

    def energy(q):
        return (q * q / 2 + q * q * q * q / 40).sum(-1) + ((q[:, 1:] - q[:, :-1]) ** 2).sum(-1) / 2

    def slope(q):
        if lib.transforms:
            return lib.transforms.grad(lambda q: energy(q).sum())(q)
        return q + q * q * q / 10 - xp.diff(xp.pad(xp.diff(q), ((0, 0), (1, 1))))

    @lib.loop
    def leapfrog(carry, _):
        q = carry[0] + 0.05 * carry[1]
        p = carry[1] - 0.1 * slope(q)
        return (q + 0.05 * p, p), None

    def draw(carry, noise):
        (q, squares), p, luck = carry, noise[:, :10], (noise[:, 10:] ** 2).sum(-1) / 2
        (moved, after), _ = leapfrog((q, p), 10)
        rise = energy(moved) - energy(q) + (after * after - p * p).sum(-1) / 2
        q = xp.where((rise < luck)[:, None], moved, q)
        return (q, squares + q * q), None

    run = lib.loop(draw, compiled=False)
    arrays = lib.normal(chains, 10), lib.normal(draws, chains, 12)
    return program(
        lib, "hamiltonian_chains", lambda q, noise: run((q, q * 0), noise)[0][1].mean(0) / draws, *arrays
    )


@case(
    small=(32, 30),
    large=(512, 30),
    large_on_gpu=(2048, 30),
    libraries=("accy", "numpy", "torch", "jax", "numba"),
    libraries_on_gpu=("accy", "numpy", "torch", "jax"),
)
def conjugate_gradients(lib, side, steps):
    """An implicit step of diffusion on a grid, as a CSR matrix."""
    from scipy import sparse

    line = sparse.diags_array([-1, 2.05, -1], offsets=(-1, 0, 1), shape=(side, side))
    matrix, b = sparse.kronsum(line, line, "csr").astype(np.float32), lib.normal(side * side)
    parts = data, indices, indptr = tuple(map(lib.array, (matrix.data, matrix.indices, matrix.indptr)))
    match lib.family:
        case "numba":
            return program(lib, "conjugate_gradients", None, *parts, b, count=steps)
        case "accy":
            a = lib.xp.sparse.from_scipy(matrix, device=lib.device)
        case "torch":
            a = lib.xp.sparse_csr_tensor(indptr, indices, data, matrix.shape)
        case "jax":
            a = importlib.import_module("jax.experimental.sparse").BCSR(parts, shape=matrix.shape)
        case _:
            sparse = sparse if lib.device == "cpu" else importlib.import_module("cupyx.scipy.sparse")
            a = sparse.csr_matrix(parts, matrix.shape)

    @lib.loop
    def run(carry, _, a):
        x, r, p, square = carry
        q = a @ p
        length = square / (p @ q)
        r = r - length * q
        return (x + length * p, r, r + (after := r @ r) / square * p, after), None

    return Work(functools.partial(lib.jit(lambda a, b: run((b * 0, b, b, b @ b), steps, a)[0][0]), a, b))
