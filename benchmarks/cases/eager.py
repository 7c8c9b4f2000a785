"""Every array function, called eagerly, beside NumPy's. The small size shows the cost of a call.

Where NumPy gives a view, it is timed making that view dense, as accy's result is.
"""

import functools
import inspect

from benchmarks.case import case

UNARY = """abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log log10 log1p
    log2 negative reciprocal round sign signbit sin sinh sqrt square tan tanh trunc
    deg2rad exp2 nan_to_num rad2deg ones_like zeros_like tril triu cumprod cumsum median sort"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
    maximum minimum multiply nextafter not_equal pow remainder subtract vecdot fmod isclose array_equal"""
ON_INTEGERS = """add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor floor_divide
    multiply remainder"""
REDUCTIONS = "argmax argmin count_nonzero max mean min prod std sum var"

# A function's parameters name its operands: floats x and y, bools m and n, and integers i and j, all
# matrices; a float `row`; and `rows`, which are indices of rows.
OTHERS = {
    "acosh": lambda xp, i: xp.acosh(i.astype("float32") + 1),
    "add_row": lambda xp, x, row: x + row,
    "add_scalar": lambda xp, x: x + 1.5,
    "all": lambda xp, m: xp.all(m, axis=0),
    "any": lambda xp, m: xp.any(m, axis=0),
    "arange": lambda xp, x: xp.arange(x.size),
    "argsort": lambda xp, x: xp.argsort(x, stable=True),
    "astype_float16": lambda xp, x: x.astype("float16"),
    "astype_int32": lambda xp, x: x.astype("int32"),
    "bincount": lambda xp, i: xp.bincount(i.reshape(-1)),
    "bitwise_invert": lambda xp, i: ~i,
    "broadcast_to": lambda xp, x, row: xp.broadcast_to(row, x.shape),
    "clip": lambda xp, x: xp.clip(x, 0.3, 0.6),
    "concat": lambda xp, x, y: xp.concatenate([x, y]),
    "concat_columns": lambda xp, x, y: xp.concatenate([x, y], axis=1),
    "diagonal": lambda xp, x: xp.diagonal(x),
    "diff": lambda xp, x: xp.diff(x),
    "einsum": lambda xp, x, y: xp.einsum("ij,ij->i", x, y),
    "eye": lambda xp, x: xp.eye(*x.shape, dtype=x.dtype),
    "flip": lambda xp, x: xp.flip(x),
    "full": lambda xp, x: xp.full(x.shape, 1.5, dtype=x.dtype),
    "histogram": lambda xp, x: xp.histogram(x, 64, (0, 1))[0],
    "index_mask": lambda xp, x, m: x[m],
    "index_pairs": lambda xp, x, i, j: x[i % len(x), j % x.shape[1]],
    "index_rows": lambda xp, x, rows: x[rows],
    "index_slice": lambda xp, x: x[1:, 1::2],
    "isin": lambda xp, i: xp.isin(i, xp.arange(0, 20, 3)),
    "kron": lambda xp, x: xp.kron(x, x[:2, :2]),
    "linspace": lambda xp, x: xp.linspace(0, 1, x.size, dtype=x.dtype),
    "logical_and": lambda xp, m, n: xp.logical_and(m, n),
    "logical_not": lambda xp, m: xp.logical_not(m),
    "logical_or": lambda xp, m, n: xp.logical_or(m, n),
    "logical_xor": lambda xp, m, n: xp.logical_xor(m, n),
    "matmul": lambda xp, x, y: x @ y.T,
    "matvec": lambda xp, x, row: x @ row,
    "meshgrid": lambda xp, row: xp.meshgrid(row, row),
    "nonzero": lambda xp, m: xp.nonzero(m),
    "norm": lambda xp, x: xp.linalg.norm(x),
    "outer": lambda xp, row: xp.outer(row, row),
    "pad": lambda xp, x: xp.pad(x, 3),
    "pad_edge": lambda xp, x: xp.pad(x, 3, mode="edge"),
    "pow_2": lambda xp, x: x**2,
    "repeat": lambda xp, x: xp.repeat(x, 2, axis=1),
    "reshape": lambda xp, x: x.reshape(-1),
    "roll": lambda xp, x: xp.roll(x, 3, axis=1),
    "searchsorted": lambda xp, x, i: xp.searchsorted(xp.arange(x.shape[1]), i),
    "stack": lambda xp, x, y: xp.stack([x, y], axis=-1),
    "take": lambda xp, x, rows: xp.take(x, rows, axis=0),
    "take_along_axis": lambda xp, x, i: xp.take_along_axis(x, i % x.shape[1], axis=1),
    "tile": lambda xp, x: xp.tile(x, (2, 2)),
    "transpose": lambda xp, x: x.T,
    "unique": lambda xp, i: xp.unique(i),
    "unique_counts": lambda xp, i: xp.unique(i, return_counts=True),
    "unravel_index": lambda xp, i: xp.unravel_index(i, (5, 6)),
    "where": lambda xp, m, x, y: xp.where(m, x, y),
}
# Functions that NumPy lacks, beside what its users would write.
PAIRS = {
    "at_add": (lambda xp, x, y, rows: x.at[rows].add(y), lambda lib, x, y, rows: added(lib.xp, x, rows, y)),
    "at_set": (lambda xp, x: x.at[1::2].set(0), lambda lib, x: assigned(x, slice(1, None, 2), 0)),
    "cumulative_max": (
        lambda xp, x: xp.cumulative_max(x, axis=1),
        lambda lib, x: lib.xp.maximum.accumulate(x, axis=1),
    ),
    "digamma": (lambda xp, x: xp.digamma(x), lambda lib, x: lib.special.digamma(x)),
    "erf": (lambda xp, x: xp.erf(x), lambda lib, x: lib.special.erf(x)),
    "erfc": (lambda xp, x: xp.erfc(x), lambda lib, x: lib.special.erfc(x)),
    "erfinv": (lambda xp, x: xp.erfinv(x), lambda lib, x: lib.special.erfinv(x)),
    "lgamma": (lambda xp, x: xp.lgamma(x), lambda lib, x: lib.special.gammaln(x)),
    "logsumexp": (lambda xp, x: xp.nn.logsumexp(x), lambda lib, x: lib.special.logsumexp(x, -1)),
    "rsqrt": (lambda xp, x: xp.rsqrt(x), lambda lib, x: 1 / lib.xp.sqrt(x)),
    "segment_sum": (
        lambda xp, x, i: xp.segment_sum(x.reshape(-1), i.reshape(-1), num_segments=30),
        lambda lib, x, i: lib.xp.bincount(i.reshape(-1), x.reshape(-1), 30),
    ),
    "sigmoid": (lambda xp, x: xp.sigmoid(x), lambda lib, x: lib.special.expit(x)),
    "softmax": (lambda xp, x: xp.nn.softmax(x), lambda lib, x: lib.special.softmax(x, -1)),
    "top_k": (lambda xp, x: xp.top_k(x, 4)[0], lambda lib, x: -lib.xp.sort(lib.xp.partition(-x, 3)[:, :4])),
    "xlogy": (lambda xp, x, y: xp.xlogy(x, y), lambda lib, x, y: lib.special.xlogy(x, y)),
}
VIEWS = {"broadcast_to", "diagonal", "flip", "index_slice", "transpose"}


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added(xp, x, index, values):
    x = x.copy()
    xp.add.at(x, index, values)
    return x


def operand(lib, name, shape):
    if name in ("x", "y", "row"):
        return lib.array(lib.rng.uniform(0.05, 0.95, shape[1] if name == "row" else shape))
    if name in ("m", "n"):
        return lib.array(lib.rng.random(shape) < 0.5)
    return lib.integers(shape[0], shape[0]) if name == "rows" else lib.array(lib.rng.integers(1, 30, shape))


def register(name, ours, theirs=None):
    """`ours` takes a namespace, then operands. NumPy runs it too, or `theirs`, which takes a Library."""
    operands = list(inspect.signature(ours).parameters)[1:]

    @case(f"eager_{name}", small=(8, 8), large=(2048, 2048), libraries=("accy.eager", "numpy"))
    def eager(lib, rows, columns):
        function = functools.partial(ours, lib.xp)
        numpy = functools.partial(theirs, lib) if theirs else function
        dense = (lambda *arrays: numpy(*arrays).copy()) if name in VIEWS else numpy
        return lib.work(
            *(operand(lib, each, (rows, columns)) for each in operands), accy=function, numpy=dense
        )


def register_by_name(name, form, suffix=""):
    register(name + suffix, functools.partial(form, name))


for name in UNARY.split():
    register_by_name(name, lambda name, xp, x: getattr(xp, name)(x))
for name in BINARY.split():
    register_by_name(name, lambda name, xp, x, y: getattr(xp, name)(x, y))
for name in ON_INTEGERS.split():
    register_by_name(name, lambda name, xp, i, j: getattr(xp, name)(i, j), "_int64")
for name in REDUCTIONS.split():
    register_by_name(name, lambda name, xp, x: getattr(xp, name)(x))
    register_by_name(name, lambda name, xp, x: getattr(xp, name)(x, axis=0), "_columns")
    register_by_name(name, lambda name, xp, x: getattr(xp, name)(x, axis=1), "_rows")
for name, function in OTHERS.items():
    register(name, function)
for name, functions in PAIRS.items():
    register(name, *functions)
