"""Seeded random Programs, with arguments for them."""

import random
from dataclasses import dataclass

import numpy as np

from accy.base import dtypes, extents
from accy.base.dtypes import FLOATS, INTEGERS, bool_, float32, float64, int32, int64
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.interpreter import inline
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record_open
from accy.transforms import control, reverse, rules
from accy.transforms.batching import batch
from accy.transforms.flags import floats, pick
from accy.transforms.jvp import jvp

SHORT = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17)
LONG = (31, 32, 33, 64, 67, 100, 128, 257, 1000, 1024, 4099, 70001)
COMMON = ("add", "subtract", "multiply", "maximum", "minimum", "negative", "less", "tanh")
EVERY_DTYPE = sorted(dtypes.ALL, key=str)


@dataclass
class Case:
    program: Program
    arguments: list
    symbols: dict
    donated: frozenset = frozenset()


def random_case(seed, *, smooth=False, largest=300_000):
    """A `smooth` Program has no floats but float64, stays finite, and suits reverse mode."""
    generator = Generator(seed, smooth, largest)
    program, _ = record_open(generator.results, [])
    rng = np.random.default_rng(seed)
    arguments = [random_array(rng, x.dtype, generator.known(x.shape), not smooth) for x in program.parameters]
    donated = [at for at in range(len(arguments)) if rng.random() < 0.5] * (seed % 3 == 0)
    return Case(program, arguments, generator.symbols, frozenset(donated))


def random_array(rng, dtype, shape, extremes=False):
    if dtype == bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in FLOATS:
        values, rare = rng.normal(size=shape), [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan]
    else:
        values, rare = rng.integers(-9 * (dtype.kind == "i"), 20, shape), dtypes.limits(dtype)
    values = np.asarray(values).astype(dtype)
    if extremes and rng.random() < 0.15:
        return np.where(rng.random(shape) < 0.1, rng.choice(np.array(rare, dtype), shape), values)
    return values


class Generator:
    """Grows a pool of values. Each step makes one more, mostly from the latest."""

    def __init__(self, seed, smooth, largest):
        self.random = random.Random(seed)
        self.smooth, self.largest, self.reversible = smooth, largest, smooth
        self.choice, self.randint = self.random.choice, self.random.randint
        self.pool, self.symbols, self.depth, self.inputs = [], {}, 0, 0
        self.dtypes = (
            [float64] * 4 + [int64] if smooth else [float32] * 2 + self.random.sample(EVERY_DTYPE, 2)
        )
        lengths = [
            self.choice(SHORT),
            self.choice(SHORT),
            self.choice(SHORT + LONG),
            self.choice(SHORT + LONG),
        ]
        lengths[0] *= not self.chance(0.06)
        dynamic = self.chance(0.3)
        self.lengths = [self.symbol(n) if dynamic and self.chance(0.6) else n for n in lengths]

    # Choices

    def chance(self, probability):
        return self.random.random() < probability

    def symbol(self, value):
        low, hint = self.choice([0, min(value, 1), min(value, 2)]), self.choice([None, value])
        symbol = extents.symbol(f"n{len(self.symbols)}", low, hint=hint)
        self.symbols[symbol] = value
        return symbol

    def known(self, shape):
        return tuple(extents.substitute(n, self.symbols) for n in shape)

    def fits(self, shape):
        return len(shape) <= 5 and extents.size([max(n, 1) for n in self.known(shape)]) <= self.largest

    def shape(self, around=(), ranks=(0, 1, 1, 2, 2, 2, 3)):
        shape = tuple(self.choice(self.lengths) for _ in range(self.choice(ranks)))
        while shape and not self.fits(shape + tuple(around)):
            shape = shape[1:]
        return shape

    def short_length(self, *shapes):
        short = [
            n for n in self.lengths if self.known([n])[0] <= 17 and all(self.fits((n, *s)) for s in shapes)
        ]
        return self.choice([*short, *short, 1, 2])

    def axes(self, x, least=0):
        return tuple(sorted(self.random.sample(range(x.ndim), self.randint(least, x.ndim))))

    def dtype(self, allowed=dtypes.ALL):
        choices = [dtype for dtype in self.dtypes if dtype in allowed]
        return self.choice(choices or [dtype for dtype in (float32, int32, *allowed) if dtype in allowed][:1])

    # Operands

    def fresh(self, dtype, shape):
        """A new parameter. It is older than any recording, so every one of them captures it."""
        node = Node("parameter", (), {}, Type(dtype, tuple(shape)))
        self.inputs += 1
        node.serial = self.inputs - 2**40
        self.pool.insert(0, node)
        return node

    def value(self, allowed=dtypes.ALL, ndim=0):
        candidates = [x for x in self.pool if x.ndim >= ndim]
        if not candidates or self.chance(0.1):
            return self.fresh(self.dtype(allowed), self.shape(ranks=(ndim, 2, 2, 3)) or (3,) * ndim)
        x = self.choice(candidates[-2:] if self.chance(0.6) else candidates)
        return x if x.dtype in allowed else build.convert(x, self.dtype(allowed))

    def like(self, dtype, shape):
        """A value of just this type, made from one in the pool if possible."""
        shape = tuple(shape)
        same = [x for x in self.pool if x.shape == shape]
        if same and self.chance(0.6):
            x = self.choice(same[-2:] if self.chance(0.5) else same)
        elif self.chance(0.1):
            return build.full(shape, self.choice([0, 1, 2, 3]), dtype)
        elif self.pool and self.chance(0.6):
            x = self.adapted(self.value(), shape)
        else:
            return self.fresh(dtype, shape)
        return x > 0 if dtype == bool_ != x.dtype else build.convert(x, dtype)

    def adapted(self, x, shape):
        """Lines up the axes that have the right lengths, reduces the others, and broadcasts."""
        places = {}
        for axis in self.random.sample(range(x.ndim), x.ndim):
            if free := [at for at, n in enumerate(shape) if n == x.shape[axis] and at not in places]:
                places[self.choice(free)] = axis
        x = build.transpose(
            x, [places[at] for at in sorted(places)] + [*p.other_axes(x.ndim, [*places.values()])]
        )
        return build.broadcast(self.reduced(x, range(len(places), x.ndim)), shape, sorted(places))

    def combine(self, dtype):
        names = [name for name in REDUCTIONS if dtype in ELEMENTWISE[name].dtypes]
        return self.choice(names + ["add"] * 3 * ("add" in names))

    def combined(self, x, count):
        """A way to combine `count` elements of `x` that stays in range, and the operand for it."""
        combine = self.combine(x.dtype)
        if self.smooth and not count:
            return "add" if x.dtype != bool_ else combine, x
        if combine == "multiply" and x.dtype in FLOATS and count > 4:
            return combine, 1 + build.elementwise("tanh", x) / count
        return combine, x

    def reduced(self, x, axes):
        combine, x = self.combined(x, extents.size(self.known(p.lengths(x, axes))))
        return build.reduce(x, combine, axes)

    def indices(self, x, axes):
        shape = self.shape(p.lengths(x, p.other_axes(x.ndim, axes)), ranks=(0, 1, 1, 2))

        def index(length):
            if shape and self.chance(0.3):
                counter = p.iota(shape=shape, axis=self.randint(0, len(shape) - 1))
                return counter if self.chance(0.5) else counter + self.like(int64, ()) % 3
            i = self.like(self.dtype(INTEGERS - {dtypes.uint64}), shape)
            return i if self.chance(0.3) else build.convert(i, int64) * 37 % length

        return [index(n) for n in p.lengths(x, axes)]

    # Steps

    def elementwise(self):
        op = self.choice(COMMON if self.chance(0.65) else sorted(ELEMENTWISE))
        row = ELEMENTWISE[op]
        x = self.value(row.dtypes)
        operands = [x, self.like(x.dtype, x.shape), x][: row.arity]
        if x.dtype in FLOATS and op not in COMMON and (self.smooth or self.chance(0.8)):
            middle = 1.5 if op == "acosh" else 0.55
            operands = [middle + 0.4 * build.elementwise("tanh", v + at) for at, v in enumerate(operands)]
        return p.apply(op, *self.random.sample(operands, row.arity))

    def select(self):
        x = self.value()
        return p.select(self.like(bool_, x.shape), *self.random.sample([x, self.like(x.dtype, x.shape)], 2))

    def convert(self):
        x = self.value()
        same_width = [d for d in EVERY_DTYPE if d.itemsize == x.dtype.itemsize and d in INTEGERS]
        if x.dtype in INTEGERS and self.chance(0.2):
            return p.bitcast(x, dtype=self.choice(same_width))
        return p.convert(x, dtype=self.dtype())

    def source(self):
        shape = self.shape()
        if shape and self.chance(0.5):
            return p.iota(shape=shape, axis=self.randint(0, len(shape) - 1))
        if symbols := extents.symbols(*shape):
            return build.full(shape, symbols[0], self.dtype(dtypes.NUMBERS))
        return p.constant(value=random_array(np.random.default_rng(self.randint(0, 99)), self.dtype(), shape))

    def unchanged(self):
        x = self.value()
        holds = p.iota(shape=x.shape, axis=0) >= 0 if x.ndim else build.full((), True, bool_)
        holds |= self.like(bool_, x.shape)
        return p.after(x, self.value()) if self.chance(0.5) else p.check(x, holds, message="no", bounds=False)

    def broadcast(self):
        x = self.value()
        at, length = self.randint(0, x.ndim), self.choice(self.lengths)
        shape = [self.choice(self.lengths) if n == 1 else n for n in x.shape]
        shape.insert(at, length)
        return build.broadcast(x, shape, p.other_axes(len(shape), [at])) if self.fits(shape) else x

    def reshape(self):
        x = self.value(ndim=1)
        at = self.randint(0, x.ndim - 1)
        before, n, after = x.shape[:at], x.shape[at], x.shape[at + 1 :]
        shapes = [(*before, 1, n, *after), (*before, extents.size((n, *after))), x.shape[::-1]]
        shapes += [(*before, k, n // k, *after) for k in (2, 3, 4, 8) if n % k == 0]
        return p.reshape(x, shape=self.choice([shape for shape in shapes if len(shape) <= 5]))

    def transpose(self):
        x = self.value(ndim=2)
        return p.transpose(x, axes=tuple(self.random.sample(range(x.ndim), x.ndim)))

    def reverse(self):
        x = self.value(ndim=1)
        return p.reverse(x, axes=self.axes(x, 1))

    def slice(self):
        def span(n):
            if self.chance(0.4):
                return 0, n, 1
            start, step = self.choice([0, extents.minimum(n // 2, 1), n // 3]), self.choice([1, 1, 1, 2, 3])
            return start, extents.ceil_div(n - start - self.choice([0, n // 4]), step), step

        x = self.value(ndim=1)
        start, shape, step = zip(*map(span, x.shape), strict=True)
        return p.slice(x, start=start, shape=shape, step=step)

    def pad(self):
        x = self.value(ndim=1)
        start, step = (tuple(self.choice(among) for _ in x.shape) for among in ([0, 0, 1, 3], [1, 1, 1, 2]))
        shape = tuple(
            a + n * by + self.choice([0, 0, 1, 2]) for a, n, by in zip(start, x.shape, step, strict=True)
        )
        return (
            p.pad(x, self.like(x.dtype, ()), start=start, shape=shape, step=step) if self.fits(shape) else x
        )

    def shift(self):
        """The same type from other positions: what must not be done in place."""
        x = self.value(ndim=1)
        axis = self.randint(0, x.ndim - 1)
        n = x.shape[axis]
        return build.slice_axis(build.pad_axis(x, axis, 1, n + 2), axis, self.choice([0, 2]), n)

    def concatenate(self):
        x = self.value(ndim=1)
        axis = self.randint(0, x.ndim - 1)
        lengths = [
            self.choice([x.shape[axis], 1, *self.lengths])
            for _ in range(self.randint(1, 40 if self.chance(0.05) else 3))
        ]
        if not self.fits(build.replaced(x.shape, axis, sum(lengths) + x.shape[axis])):
            return x
        parts = [x, *(self.like(x.dtype, build.replaced(x.shape, axis, n)) for n in lengths)]
        return p.concatenate(*self.random.sample(parts, len(parts)), axis=axis)

    def gather(self):
        x = self.value(ndim=1)
        axes = tuple(self.random.sample(range(x.ndim), self.randint(1, x.ndim)))
        return p.gather(x, *self.indices(x, axes), axes=axes)

    def scatter(self):
        x = self.value(ndim=1)
        axes = tuple(self.random.sample(range(x.ndim), self.randint(1, x.ndim)))
        index, unique = self.indices(x, axes), self.chance(0.25)
        if unique and index[0].ndim:
            index[0] = build.reshape(p.iota(shape=(index[0].type.size,), axis=0), index[0].shape) * 2 - 1
        combine = self.choice([None, self.combine(x.dtype)])
        if combine == "multiply" and x.dtype in FLOATS and not unique:
            combine = "add"
        updates = self.like(x.dtype, p.gather(x, *index, axes=axes).shape)
        if self.chance(0.3):
            updates = p.gather(x, *(i + 1 for i in index), axes=axes)
        updated = p.scatter(x, updates, *index, axes=axes, combine=combine, unique=unique)
        if self.chance(0.7):
            return updated
        varying = sorted(axes[: self.randint(0, 1)])
        flags = build.broadcast(self.like(dtypes.bool_, p.lengths(x, varying)), x.shape, varying)
        return p.select(flags, *self.random.sample([updated, x], 2))

    def reduce(self):
        x = self.value(ndim=1)
        return self.reduced(x, self.axes(x, 1))

    def normalise(self):
        """A reduction that is broadcast back, as in a softmax or the gradient of a maximum."""
        x = self.value(dtypes.NUMBERS, ndim=1)
        axes = (x.ndim - 1,) if self.chance(0.6) else self.axes(x, 1)
        total = build.broadcast(self.reduced(x, axes), x.shape, p.other_axes(x.ndim, axes))
        return p.apply(self.choice(["subtract", "subtract", "less"]), x, total)

    def cumulative(self):
        x = self.value(ndim=1)
        axis = self.randint(0, x.ndim - 1)
        combine, x = self.combined(x, self.known(x.shape)[axis])
        if combine == "multiply" and self.known(x.shape)[axis] > 300:  # Its derivative is a loop.
            combine = "add"
        return p.cumulative(x, combine=combine, axis=axis)

    def argsort(self):
        x = self.value(ndim=1)
        return p.argsort(x, axis=self.randint(0, x.ndim - 1), descending=self.chance(0.5))

    def product(self):
        a = self.value(dtypes.NUMBERS, ndim=1)
        order = self.random.sample(range(a.ndim), a.ndim)
        count = self.choice([0, 1, 1, 1, 1, min(2, a.ndim)])
        summed, shared = order[:count], order[count:][: self.choice([0, 0, 1, 2])]
        paired = p.lengths(a, shared + summed)
        largest = max(paired, p.lengths(a, order[count:]), key=lambda shape: extents.size(self.known(shape)))
        lengths = paired + self.shape(largest, ranks=(0, 1, 1, 1, 2))
        places = self.random.sample(range(len(lengths)), len(lengths))
        b = self.like(a.dtype, [lengths[places.index(at)] for at in range(len(lengths))])
        return p.dot_general(
            a,
            b,
            batch=(tuple(shared), tuple(places[: len(shared)])),
            contract=(tuple(summed), tuple(places[len(shared) : len(paired)])),
            dtype=self.choice([a.dtype, dtypes.widened(a.dtype)]),
            tf32=False,
        )

    # Steps with bodies

    def body(self, parameters, like=(), extra=0):
        """A few steps in a scope of their own. Gives values with the types of `like`, then `extra` more."""
        outer, self.pool = self.pool, [*self.pool, *parameters]
        self.depth += 1
        self.grow(self.randint(1, 4))
        results = [self.like(x.dtype, x.shape) for x in like] + [self.value() for _ in range(extra)]
        self.pool, self.depth = outer, self.depth - 1
        return results

    def some(self, least=1):
        return [self.value() for _ in range(self.randint(least, 3))]

    def tamed(self, carry):
        return [build.elementwise("tanh", x) if x.dtype in FLOATS and self.chance(0.7) else x for x in carry]

    def scan(self):
        init, length = self.some(0), self.short_length()
        xs = [self.like(self.dtype(), (length, *self.shape([length]))) for _ in range(self.randint(0, 2))]

        def step(carry, x):
            results = self.body([*x, *carry], carry, self.randint(0, 2))
            return self.tamed(results[: len(carry)]), [
                y for y in results[len(carry) :] if self.fits((length, *y.shape))
            ]

        final, ys = control.scan(step, init, xs, length, self.chance(0.3))
        return [*final, *ys]

    def while_loop(self):
        if self.reversible:
            return self.scan()
        init = [self.like(int32, ()) % 4, *self.some()]

        def body(carry):
            return [carry[0] - 1, *self.tamed(self.body(carry, carry[1:]))]

        return control.while_loop(lambda carry: carry[0] > 0, body, init)

    def cond(self):
        like = self.some()
        return control.cond(self.like(bool_, ()), lambda: self.body([], like), lambda: self.body([], like))

    def function(self):
        return record_open(lambda: self.body([], extra=self.randint(1, 2)), [])

    def composite(self):
        program, operands = self.function()
        if self.chance(0.5):
            return rules.checkpoint(program, operands)
        return build.results(p.composite(*operands, name="random", definition=program))

    def vmap(self):
        program, operands = self.function()
        size = self.short_length(*(x.shape for x in (*operands, *program.nodes) if isinstance(x.types, Type)))
        flags = [self.chance(0.6) for _ in operands]
        operands = [
            self.like(x.dtype, (size, *x.shape)) if flag else x
            for x, flag in zip(operands, flags, strict=True)
        ]
        return inline(batch(program, size, flags), operands)

    def derivative(self):
        backward = self.chance(0.7)
        outer, self.reversible = self.reversible, self.reversible or backward
        program, operands = self.function()
        self.reversible = outer
        moving, wanted = [flag and self.chance(0.8) for flag in floats(operands)], floats(program.results)
        if not backward:
            tangents = [self.like(x.dtype, x.shape) for x in pick(operands, moving)]
            return inline(jvp(program, moving, wanted), operands + tangents)
        first, second = reverse.vjp(program, moving, wanted)
        values, cotangents = (
            inline(first, operands),
            [self.like(y.dtype, y.shape) for y in pick(program.results, wanted)],
        )
        return values[: len(wanted)] + inline(second, values[len(wanted) :] + cotangents)

    def grow(self, steps):
        plain = [self.elementwise] * 9 + [
            self.reduce,
            self.normalise,
            self.product,
            self.transpose,
            self.slice,
        ] * 2
        plain += [
            self.select,
            self.convert,
            self.source,
            self.broadcast,
            self.reshape,
            self.reverse,
            self.pad,
        ]
        plain += [self.shift, self.concatenate, self.gather, self.scatter, self.cumulative]
        plain += [self.choice([self.argsort, self.unchanged, self.gather, self.scatter])]
        nested = [
            self.scan,
            self.scan,
            self.while_loop,
            self.cond,
            self.composite,
            self.vmap,
            *[self.derivative] * 2,
        ]
        for _ in range(steps):
            made = self.choice(nested if self.chance(0.15 * (self.depth < 3)) else plain)()
            self.pool += [made] if isinstance(made, Node) else made

    def results(self):
        self.value()
        self.grow(self.randint(2, 80 if self.chance(0.05) else 14))
        return [*self.pool[-self.randint(1, 2) :], *self.some(0)]
