"""Trains a classifier with each batch split over the ranks: `mpiexec -n 4 python examples/data_parallel.py`.

The losses are those of one process on the whole batch, to rounding.
"""

import itertools

import numpy as np

import accy
from accy import distributed

BATCH, WIDTHS, STEPS = 512, (2, 64, 64, 3), 100
OPTIMIZER = accy.optim.adamw(1e-2)


def initial(widths):
    rng = np.random.default_rng(0)
    return [
        (accy.asarray(rng.normal(0, fan_in**-0.5, (fan_in, width)), accy.float32), accy.zeros(width))
        for fan_in, width in itertools.pairwise(widths)
    ]


def spirals(rng):
    """A batch of points on three arms, and the arm of each."""
    arms, radii = rng.integers(3, size=BATCH), rng.random(BATCH)
    angles = 2 * np.pi / 3 * arms + 4 * radii + rng.normal(0, 0.15, BATCH)
    return np.float32([radii * np.cos(angles), radii * np.sin(angles)]).T, arms


def loss(layers, x, labels):
    for weights, bias in layers[:-1]:
        x = accy.nn.gelu(x @ weights + bias)
    return accy.nn.cross_entropy(x @ layers[-1][0] + layers[-1][1], labels, reduction="mean")


@accy.jit(donate_argnums=(0, 1))
def step(layers, state, x, labels):
    """The loss and all the gradients travel in one message."""
    value, gradients = distributed.all_reduce(accy.value_and_grad(loss)(layers, x, labels), "mean")
    return *OPTIMIZER.step(gradients, state, layers), value


def main():
    layers, rng = initial(WIDTHS), np.random.default_rng(1)
    state = OPTIMIZER.init(layers)
    for number in range(STEPS + 1):
        share = (np.split(x, distributed.size())[distributed.rank()] for x in spirals(rng))
        layers, state, value = step(layers, state, *share)
        if distributed.rank() == 0 and number % 20 == 0:
            print(f"step {number}: loss {value:.5f}")


if __name__ == "__main__":
    main()
