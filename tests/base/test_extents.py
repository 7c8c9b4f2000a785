"""Random expressions, computed both as extents and as Python integers at random points."""

import operator
import random

import numpy as np
import pytest

from accy.base import extents

POINTS = 24

OPERATIONS = [
    *[(operator.add, operator.add)] * 3,
    (operator.sub, operator.sub),
    *[(operator.mul, operator.mul)] * 2,
    (extents.minimum, min),
    (extents.maximum, max),
]
DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
]


class World:
    """Some symbols, whose ranges may depend on one another, and points that lie within those ranges."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.points = [{} for _ in range(POINTS)]
        self.known = []
        for name in "nmijk":
            self.add_symbol(name)
        self.symbols = [e for e, _ in self.known]

    def add_symbol(self, name):
        low = self.random.choice([0, 0, 0, 1, -3])
        span, spans = self.pick() if self.random.random() < 0.5 else self.constant()
        if min(spans) < 0:
            span, spans = self.constant()
        symbol = extents.symbol(name, low, low + span)
        least = self.random.choice([0, 1])  # So that a divisor's range may hold 0 though its values don't.
        values = [
            low + self.random.choice([min(least, top), top, self.random.randint(min(least, top), top)])
            for top in spans
        ]
        for point, value in zip(self.points, values, strict=True):
            point[symbol] = value
        self.known.append((symbol, values))

    def constant(self):
        value = self.random.choice([1, 2, 3, 4, 4, 6, 8, 12, 16])
        return value, [value] * POINTS

    def pick(self):
        return (
            self.random.choice(self.known) if self.known and self.random.random() < 0.7 else self.constant()
        )

    def grow(self):
        """One more expression, with its value at every point. A divisor is positive, or constant."""
        (a, xs), (b, ys) = self.pick(), self.pick()
        divides = self.random.random() < 0.4 and (min(ys) > 0 or (isinstance(b, int) and b != 0))
        symbolic, concrete = self.random.choice(DIVISIONS if divides else OPERATIONS)
        found = symbolic(a, b), list(map(concrete, xs, ys))
        if len(str(found[0])) < 120:
            self.known.append(found)
        return found

    def values(self, e):
        evaluate = extents.evaluator([e], self.symbols)
        return [evaluate(*point.values())[0] for point in self.points]


@pytest.fixture
def worlds(thorough):
    return map(World, range(4000 if thorough else 120))


def test_simplification_keeps_values_and_bounds_hold(worlds):
    for world in worlds:
        for _ in range(30):
            e, values = world.grow()
            low, high = extents.bounds(e)
            assert world.values(e) == values, e
            assert extents.substitute(e, world.points[0]) == values[0], e
            assert low <= min(values) and max(values) <= high, e
            assert all(value % extents.multiple(e) == 0 for value in values if e != 0), e


def test_what_is_proved_is_true(worlds):
    proved = 0
    for world in worlds:
        for _ in range(25):
            (a, xs), (b, ys) = world.grow(), world.pick()
            # The nearest claims that are false: these must never be proved.
            gaps = list(map(operator.sub, xs, ys))
            assert not extents.at_most(a, b + max(gaps) - 1), (a, b)
            assert not extents.at_most(b + min(gaps) + 1, a), (a, b)
            proved += extents.at_most(a, b)
            if (quotient := extents.exact_quotient(a, b)) is not None:
                assert list(map(operator.mul, world.values(quotient), ys)) == xs, (a, b)
    assert proved > 100


def test_strides_and_partial_substitution(worlds):
    for world in worlds:
        last = world.symbols[-1]
        for _ in range(20):
            e, values = world.grow()
            point = world.points[0]
            assert world.values(extents.substitute(e, {last: point[last]}))[0] == values[0], e
            if (stride := extents.stride(e, last)) is not None:
                assert not extents.depends(e - stride * last, last), e


def test_positions_and_indices_are_inverse(worlds):
    for world in worlds:
        shape = [world.random.choice([1, 2, 6, *world.symbols[:2]]) for _ in range(3)]
        position = extents.symbol("position", 0, extents.size(shape) - 1)
        if all(extents.at_most(0, length) for length in shape):
            index = extents.unflatten(position, shape)
            for point in world.points[:4]:
                lengths = [extents.substitute(length, point) for length in shape]
                if size := extents.size(lengths):
                    at = {**point, position: world.random.randrange(size)}
                    coordinates = [extents.substitute(x, at) for x in index]
                    assert all(0 <= x < length for x, length in zip(coordinates, lengths, strict=True))
                    assert extents.flatten(coordinates, lengths) == at[position]
                    assert extents.substitute(extents.flatten(index, shape), at) == at[position]


def test_the_simplifications_that_kernels_rely_on():
    n = extents.symbol("n")
    i, j = extents.symbol("i", 0, n - 1), extents.symbol("j", 0, 3)
    assert ((4 * i + j) // 4, (4 * i + j) % 4) == (i, j)
    assert (j * n + i) // n == j
    assert extents.flatten(extents.unflatten(i, (n, 3, 5)), (n, 3, 5)) == i
    assert extents.at_most(4 * extents.symbol("v", 0, n // 4 - 1) + j, n - 1)
    assert extents.minimum(i, n) == i


def test_chains_of_reshapes_and_transposes(thorough):
    """The index arithmetic of views, where digits are split and joined again."""
    n = extents.symbol("n", 1)
    for seed in range(2000 if thorough else 100):
        rng = random.Random(seed)
        factors = [2, 2, 3, 4, rng.choice([5, n]), rng.choice([1, n + 1])]
        position = extents.symbol("position", 0, extents.size(factors) - 1)
        points = [{n: length} for length in (1, 2, 7, 7)]
        for point in points:
            point[position] = rng.randrange(extents.substitute(extents.size(factors), point))
        e, values = position, [point[position] for point in points]
        for _ in range(3):
            rng.shuffle(factors)
            first, second = sorted(rng.sample(range(7), 2))
            shape = [
                extents.size(part) for part in (factors[:first], factors[first:second], factors[second:])
            ]
            order = rng.sample(range(3), 3)
            index = extents.unflatten(e, shape)
            e = extents.flatten([index[axis] for axis in order], [shape[axis] for axis in order])
            for at, point in enumerate(points):
                lengths = np.array([extents.substitute(length, point) for length in shape])
                index = np.array(np.unravel_index(values[at], lengths))
                values[at] = np.ravel_multi_index(index[order], lengths[order])
                assert extents.substitute(e, point) == values[at], e


def test_no_divisor_passes_64_bits():
    size = extents.symbol("a") * extents.symbol("b")
    assert (size // 2**64, size % 2**64, size // 2**40 // 2**40) == (0, size, 0)
    assert extents.bounds(size // 2**62)[1] > 0
