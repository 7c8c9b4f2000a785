"""Counts the floating-point operations of a recurrent network and of its gradient, without running either."""

import math
from collections import Counter

import accy

BATCH, WIDTH, STEPS = 32, 256, 100


class Flops(accy.Interpreter):
    """A method per primitive. Each returns None, which leaves the op as it is."""

    def __init__(self):
        self.counts = Counter()

    def dot_general(self, op, a, b):
        terms = math.prod(a.shape[axis] for axis in op.params["contract"][0])
        self.counts["products"] += op.repeats * 2 * terms * math.prod(op.results[0].shape)

    def reduce(self, op, x):
        self.counts["reductions"] += op.repeats * x.size

    def add(self, op, x, *others):
        self.counts["elementwise"] += op.repeats * x.size

    subtract = multiply = divide = negative = tanh = add


def loss(weights, inputs):
    def step(state, x):
        return accy.tanh(state @ weights + x), None

    return accy.sum(accy.scan(step, accy.zeros((BATCH, WIDTH)), inputs)[0])


def main():
    examples = accy.spec(accy.float32, (WIDTH, WIDTH)), accy.spec(accy.float32, (STEPS, BATCH, WIDTH))
    for name, function in (("loss", loss), ("gradient", accy.grad(loss))):
        flops = Flops()
        accy.trace(function, *examples).interpret(flops)
        for kind, count in sorted(flops.counts.items()):
            print(f"{name:9}{kind:12}{count:>14,}")


if __name__ == "__main__":
    main()
