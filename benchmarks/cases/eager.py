"""Every array function, called eagerly, beside NumPy's. The small size shows the cost of a call.

Where NumPy gives a view, it is timed making that view dense, as accy's result is.
"""

import functools
import inspect

from benchmarks.case import case

UNARY = """abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log log10 log1p
    log2 negative reciprocal round sign signbit sin sinh sqrt square tan tanh trunc
    ones_like zeros_like tril triu cumsum argsort sort"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
    maximum minimum multiply nextafter not_equal pow remainder subtract vecdot"""
SPECIAL = {"erf": "erf", "erfc": "erfc", "erfinv": "erfinv", "lgamma": "gammaln", "digamma": "digamma"}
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
    "astype_float16": lambda xp, x: x.astype("float16"),
    "astype_int32": lambda xp, x: x.astype("int32"),
    "bincount": lambda xp, i: xp.bincount(i.reshape(-1)),
    "bitwise_invert": lambda xp, i: ~i,
    "broadcast_to": lambda xp, x, row: xp.broadcast_to(row, x.shape),
    "clip": lambda xp, x: xp.clip(x, 0.3, 0.6),
    "concat": lambda xp, x, y: xp.concatenate([x, y]),
    "concat_columns": lambda xp, x, y: xp.concatenate([x, y], axis=1),
    "diff": lambda xp, x: xp.diff(x),
    "einsum": lambda xp, x, y: xp.einsum("ij,ij->i", x, y),
    "eye": lambda xp, x: xp.eye(*x.shape, dtype=x.dtype),
    "flip": lambda xp, x: xp.flip(x),
    "full": lambda xp, x: xp.full(x.shape, 1.5, dtype=x.dtype),
    "index_mask": lambda xp, x, m: x[m],
    "index_pairs": lambda xp, x, i, j: x[i % len(x), j % x.shape[1]],
    "index_rows": lambda xp, x, rows: x[rows],
    "index_slice": lambda xp, x: x[1:, 1::2],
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
    "roll": lambda xp, x: xp.roll(x, 3, axis=1),
    "searchsorted": lambda xp, x, i: xp.searchsorted(xp.arange(x.shape[1]), i),
    "stack": lambda xp, x, y: xp.stack([x, y], axis=-1),
    "take": lambda xp, x, rows: xp.take(x, rows, axis=0),
    "take_along_axis": lambda xp, x, i: xp.take_along_axis(x, i % x.shape[1], axis=1),
    "tile": lambda xp, x: xp.tile(x, (2, 2)),
    "transpose": lambda xp, x: x.T,
    "unique": lambda xp, i: xp.unique(i),
    "where": lambda xp, m, x, y: xp.where(m, x, y),
}
VIEWS = {"broadcast_to", "flip", "index_slice", "transpose"}


def operand(lib, name, shape):
    if name in ("x", "y", "row"):
        return lib.array(lib.rng.uniform(0.05, 0.95, shape[1] if name == "row" else shape))
    if name in ("m", "n"):
        return lib.array(lib.rng.random(shape) < 0.5)
    return lib.integers(shape[0], shape[0]) if name == "rows" else lib.array(lib.rng.integers(1, 30, shape))


def register(name, choose, operands):
    """`choose(lib)` gives the function to call on the named operands."""

    @case(f"eager_{name}", small=(8, 8), large=(2048, 2048), libraries=("accy.eager", "numpy"))
    def eager(lib, rows, columns):
        function = choose(lib)
        dense = {"numpy": lambda *arrays: function(*arrays).copy()} if name in VIEWS else {}
        return lib.work(
            *(operand(lib, each, (rows, columns)) for each in operands), generic=function, **dense
        )


def by_name(name, **options):
    return lambda lib: functools.partial(getattr(lib.xp, name), **options)


for name in UNARY.split():
    register(name, by_name(name, **{"stable": True} if name == "argsort" else {}), "x")
for name in BINARY.split():
    register(name, by_name(name), "xy")
for name in ON_INTEGERS.split():
    register(f"{name}_int64", by_name(name), "ij")
for name in REDUCTIONS.split():
    for suffix, axis in {"": None, "_rows": 1, "_columns": 0}.items():
        register(name + suffix, by_name(name, axis=axis), "x")
for name, scipy_name in SPECIAL.items():
    register(
        name,
        lambda lib, names=(name, scipy_name): (
            getattr(lib.xp, names[0]) if lib.family == "accy" else getattr(lib.special, names[1])
        ),
        "x",
    )
for name, function in OTHERS.items():
    operands = list(inspect.signature(function).parameters)[1:]
    register(name, lambda lib, function=function: functools.partial(function, lib.xp), operands)
