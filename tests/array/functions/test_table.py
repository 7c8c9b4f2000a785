"""One table of array functions drives the checks of values, dtypes, layouts, gradients, vmap and bad input.

The reference device runs every check. Compiled devices run a share of the costlier ones, or all of them
with --thorough.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.special

import accy
from accy.base.errors import AccyError

FLOATS = (accy.float64, accy.float16, accy.bfloat16)
INTEGERS = (accy.int8, accy.int32, accy.int64, accy.uint8, accy.uint64)
NUMBERS = FLOATS + INTEGERS
EVERY = (*NUMBERS, accy.bool)
TOLERANCE = {accy.float64: 1e-11, accy.float32: 2e-5, accy.float16: 1e-2, accy.bfloat16: 6e-2}

M, V, T = (5, 19), (19,), (3, 4, 19)


@dataclasses.dataclass
class Row:
    """`call(xp, *arrays)` is the sample for accy, and its reference in NumPy unless `meaning` is given."""

    name: str
    call: Callable
    shapes: list
    meaning: Callable | None = None
    dtypes: tuple = FLOATS
    """Those to try besides float32; or, with `floats=False`, instead."""
    within: tuple = (-2.0, 2.0)
    floats: bool = True
    bad: tuple = ()
    """Lists of shapes that the sample must refuse."""

    def arrays(self, dtype=None, seed=0, batch=()):
        dtype = dtype or (accy.float32 if self.floats else self.dtypes[0])
        rng = np.random.default_rng(seed)
        if dtype in TOLERANCE:
            return [rng.uniform(*self.within, batch + shape).astype(dtype) for shape in self.shapes]
        low, high = (0, 2) if dtype == accy.bool else (-6 if dtype.kind == "i" else 0, 7)
        return [rng.integers(low, high, batch + shape).astype(dtype) for shape in self.shapes]

    def expected(self, *arrays):
        arrays = [x.astype(float) if x.dtype in TOLERANCE else x for x in arrays]
        with np.errstate(all="ignore"):
            return self.meaning(*arrays) if self.meaning else self.call(np, *arrays)


def each(make, names, *arguments, **options):
    return [make(name, *arguments, **options) for name in names.split()]


def same(name, shapes, **options):
    return Row(name, lambda xp, *arrays: getattr(xp, name)(*arrays), shapes, **options)


def binary(name, **options):
    return same(name, [M, V], bad=([M, (5,)],), **options)


def written(x, index, values, ufunc=None):
    x = x.copy()
    ufunc.at(x, index, values) if ufunc else x.__setitem__(index, values)
    return x


def indexing(name, index, shape=T):
    picked = np.empty(shape)[index].shape
    return [
        Row(f"get {name}", lambda xp, x: x[index], [shape], dtypes=(accy.bool,)),
        Row(
            f"set {name}",
            lambda xp, x, v: x.at[index].set(v),
            [shape, picked],
            lambda x, v: written(x, index, v),
            (),
        ),
        Row(
            f"add {name}",
            lambda xp, x, v: x.at[index].add(v),
            [shape, picked[-1:]],
            lambda x, v: written(x, index, np.broadcast_to(v, picked), np.add),
            (accy.int32,),
        ),
    ]


def definite(a):
    return a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)


def dominant(xp, a):
    return xp.flip(a + 9 * np.eye(a.shape[-1], dtype=a.dtype), axis=-1)


def linear(name, call, shapes, meaning=None, **options):
    return Row(name, call, shapes, meaning, (accy.float64,), (-1, 1), **options)


def correlated(x, w, mode):
    return scipy.ndimage.correlate(x, w.reshape((1,) * (x.ndim - w.ndim) + w.shape), mode=mode)


def compacted(x):
    kept = x[x > 0]
    return np.pad(kept, (0, x.size - kept.size), constant_values=7), np.int64(kept.size)


IDS, OFFSETS, MASK = np.array([3, 0, 3, 1, 3]), np.array([1, 1, 3, 5]), np.arange(12).reshape(3, 4) % 3 == 0
POSITIVE, UNIT = (0.2, 3.0), (-0.9, 0.9)

TABLE = [
    *each(same, "exp expm1 exp2 sin cos atan sinh cosh tanh asinh deg2rad rad2deg", [M]),
    *each(same, "sqrt log log1p log2 log10 reciprocal", [M], within=POSITIVE),
    *each(same, "tan asin acos atanh", [M], within=UNIT),
    same("acosh", [M], within=(1.2, 4)),
    *each(same, "negative positive abs square sign floor ceil trunc round", [M], dtypes=NUMBERS),
    *each(same, "isnan isinf isfinite signbit logical_not", [M], dtypes=NUMBERS),
    same("erf", [M], meaning=scipy.special.erf),
    same("erfc", [M], meaning=scipy.special.erfc),
    same("erfinv", [M], meaning=scipy.special.erfinv, within=UNIT),
    same("lgamma", [M], meaning=scipy.special.gammaln, within=POSITIVE),
    same("digamma", [M], meaning=scipy.special.digamma, within=POSITIVE),
    same("sigmoid", [M], meaning=scipy.special.expit),
    same("rsqrt", [M], meaning=lambda x: x**-0.5, within=POSITIVE),
    same("bitwise_invert", [M], dtypes=(*INTEGERS, accy.bool), floats=False),
    *each(binary, "add multiply maximum minimum logical_and logical_or logical_xor", dtypes=EVERY),
    *each(binary, "equal not_equal less less_equal greater greater_equal", dtypes=EVERY),
    *each(binary, "subtract floor_divide remainder fmod", dtypes=NUMBERS),
    *each(binary, "atan2 hypot copysign logaddexp isclose"),
    *(binary(name, within=POSITIVE) for name in ("divide", "pow")),
    *(binary(f"bitwise_{name}", dtypes=INTEGERS, floats=False) for name in ("and", "or", "xor")),
    *(
        binary(f"bitwise_{name}_shift", dtypes=(accy.uint8, accy.uint64), floats=False)
        for name in ("left", "right")
    ),
    binary("xlogy", meaning=scipy.special.xlogy, within=POSITIVE),
    *(Row(f"power {n}", lambda xp, x, n=n: x**n, [M], within=POSITIVE) for n in (-1, 0, 0.5, 1, 3, 4, 2.5)),
    Row("scalars", lambda xp, x: (2 - x) * 3 + 1, [M], dtypes=NUMBERS),
    Row("round to places", lambda xp, x: xp.round(x, 1), [M], dtypes=(accy.float64,)),
    Row("where", lambda xp, x, y: xp.where(x > y, x, y), [M, V], dtypes=EVERY),
    Row("clip", lambda xp, x: xp.clip(x, 0, 1), [M], dtypes=NUMBERS),
    # Reductions
    *(
        Row(
            f"{name} {axis}",
            lambda xp, x, name=name, axis=axis: getattr(xp, name)(x, axis=axis),
            [T],
            dtypes=dtypes,
        )
        for name, dtypes in [
            ("sum", EVERY),
            ("max", EVERY),
            ("mean", FLOATS),
            ("var", FLOATS),
            ("argmax", EVERY),
        ]
        for axis in (None, 0, -1)
    ),
    *(
        Row(
            name,
            lambda xp, x, name=name: getattr(xp, name)(x, axis=1, keepdims=True),
            [T],
            dtypes=EVERY,
            bad=([V],),
        )
        for name in ["min", "argmin", "any", "all", "count_nonzero", "prod"]
    ),
    Row("std", lambda xp, x: xp.std(x, axis=(0, 2), correction=1), [T]),
    Row("median", lambda xp, x: xp.median(x, axis=1), [T]),
    Row(
        "cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), [T], dtypes=EVERY
    ),
    Row("cumulative_prod", lambda xp, x: xp.cumulative_prod(x, axis=0), [T], dtypes=NUMBERS),
    Row(
        "cumulative_max",
        lambda xp, x: xp.cumulative_max(x, axis=1),
        [M],
        lambda x: np.maximum.accumulate(x, 1),
        NUMBERS,
    ),
    same("cumsum", [M], dtypes=INTEGERS),
    Row("diff", lambda xp, x, y: xp.diff(x, n=2, axis=0, append=y), [M, M], dtypes=EVERY, bad=([M, (5, 3)],)),
    # Shapes
    Row("reshape", lambda xp, x: xp.reshape(x, (-1, 6)), [T], dtypes=EVERY, bad=([M],)),
    Row("permute_dims", lambda xp, x: xp.permute_dims(x, (2, 0, 1)), [T], dtypes=EVERY, bad=([M],)),
    Row("moveaxis", lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), [T]),
    same("matrix_transpose", [T], bad=([V],)),
    Row(
        "expand and squeeze",
        lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=(0, -1)), axis=1),
        [(1, 7)],
        bad=([M],),
    ),
    Row("broadcast_to", lambda xp, x: xp.broadcast_to(x, T), [(4, 1)], bad=([M],)),
    same("broadcast_arrays", [(4, 1), V]),
    Row("flip", lambda xp, x: xp.flip(x, axis=(0, 2)), [T], dtypes=EVERY),
    Row(
        "concat",
        lambda xp, x, y: xp.concat([x, y, x], axis=1),
        [M, (5, 2)],
        dtypes=EVERY,
        bad=([M, (4, 2)], [M, V]),
    ),
    Row("stack", lambda xp, x, y: xp.stack([x, y], axis=-1), [M, M], bad=([M, V],)),
    Row("vstack", lambda xp, x, y: xp.vstack([x, y]), [M, V]),
    Row("hstack", lambda xp, x, y: xp.hstack([x, y]), [V, V]),
    Row("split evenly", lambda xp, x: xp.split(x, 2, axis=1), [T], bad=([M],)),
    Row("split at", lambda xp, x: xp.split(x, [3, -4, 30], axis=-1), [T]),
    same("unstack", [T]),
    Row("roll", lambda xp, x: xp.roll(x, (7, -23), axis=(0, 1)), [M]),
    Row("roll flat", lambda xp, x: xp.roll(x, 3), [M]),
    Row("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), [M]),
    Row("repeat", lambda xp, x: xp.repeat(x, 3, axis=1), [M]),
    Row("repeat each", lambda xp, x: xp.repeat(x, IDS, axis=0), [M], bad=([T],)),
    Row("pad", lambda xp, x: xp.pad(x, ((1, 0), (2, 3)), constant_values=4), [M], dtypes=NUMBERS, bad=([T],)),
    *(
        Row(f"pad {mode}", lambda xp, x, mode=mode: xp.pad(x, ((11, 2), (0, 3)), mode=mode), [M], dtypes=())
        for mode in ("edge", "wrap", "reflect", "symmetric")
    ),
    Row("tril", lambda xp, x: xp.tril(x, k=-1), [T], dtypes=EVERY),
    Row("triu", lambda xp, x: xp.triu(x, k=2), [T]),
    Row("diagonal", lambda xp, x: xp.diagonal(x, 1, 0, 2), [T]),
    Row("diag", lambda xp, x: xp.diag(x, -2), [V], bad=([T],)),
    same("meshgrid", [(3,), V]),
    # Indexing
    *indexing("ints", (1, -2)),
    *indexing("slices", (slice(1, None), None, ..., slice(None, 2, -3))),
    *indexing("nothing", (slice(2, 1),)),
    *indexing("array", (slice(None), [[3, 0], [-2, 1]])),
    *indexing("arrays apart", (np.array([2, 0]), slice(1, 3), np.array([[4], [-1], [7]], np.int8))),
    *indexing("int and array apart", (0, slice(None), [1, 5])),
    *indexing("mask", (MASK, slice(0, 9))),
    Row(
        "repeated add",
        lambda xp, x, v: x.at[IDS].add(v),
        [M, M],
        lambda x, v: written(x, IDS, v, np.add),
        NUMBERS,
    ),
    Row(
        "repeated set",
        lambda xp, x, v: x.at[IDS].set(v),
        [M, M],
        lambda x, v: written(x, IDS, v),
        EVERY,
        bad=([M, T],),
    ),
    Row(
        "repeated max",
        lambda xp, x, v: x.at[IDS].max(v),
        [M, M],
        lambda x, v: written(x, IDS, v, np.maximum),
        NUMBERS,
    ),
    Row(
        "masked set", lambda xp, x, v: x.at[x > 0].set(v), [M, ()], lambda x, v: written(x, x > 0, v), NUMBERS
    ),
    Row("take", lambda xp, x: xp.take(x, IDS, axis=1), [T]),
    Row("take_along_axis", lambda xp, x: xp.take_along_axis(x, -IDS[:, None], axis=1), [M], bad=([T],)),
    Row(
        "dynamic_slice",
        lambda xp, x: xp.dynamic_slice(x, (0, np.int32(1), -9), (3, 2, 9)),
        [T],
        lambda x: x[:, 1:3, 10:],
        bad=([M],),
    ),
    Row(
        "dynamic_update_slice",
        lambda xp, x, v: xp.dynamic_update_slice(x, v, np.array([1, 0, 6])),
        [T, (2, 4, 9)],
        lambda x, v: written(x, np.s_[1:, :, 6:15], v),
        bad=([T, (2, 5, 9)],),
    ),
    # Products
    *(
        Row(
            f"matmul {a} {b}",
            lambda xp, x, y: x @ y,
            [a, b],
            dtypes=EVERY,
            within=UNIT,
            bad=([a, (1, 2)], [a, ()]),
        )
        for a, b in [(M, (19, 7)), (V, V), (T, V), (V, (2, 19, 3)), ((2, 1, 4, 19), (3, 19, 2))]
    ),
    Row("vecdot", lambda xp, x, y: xp.vecdot(x, y), [T, (4, 19)], within=UNIT, bad=([T, (4, 1)],)),
    Row(
        "tensordot", lambda xp, x, y: xp.tensordot(x, y, axes=((2, 0), (0, 1))), [T, (19, 3, 2)], within=UNIT
    ),
    *(same(name, [M, V], within=UNIT) for name in ("dot", "inner", "outer", "kron")),
    *(
        Row(
            text,
            lambda xp, *arrays, text=text: xp.einsum(text, *arrays),
            shapes,
            within=UNIT,
            bad=([(), *shapes[1:]],),
        )
        for text, shapes in {
            "bij,bkj->kbi": [T, T],
            "ii": [(4, 4)],
            "iij->ji": [(3, 3, 5)],
            "...j,j": [T, V],
            "ab,bc,cd,d->a": [(2, 9), (9, 8), (8, 7), (7,)],
            "ij,ij,k->ik": [M, (1, 19), (2,)],
        }.items()
    ),
    # NumPy's shorthands
    *each(same, "cbrt sinc atleast_2d fliplr flipud rot90 cov corrcoef gradient trapezoid ptp", [M]),
    *each(binary, "fmax fmin heaviside"),
    *each(same, "append polyval", [(3,), M], within=UNIT),
    *(
        Row(name, lambda xp, *arrays, name=name: getattr(xp, name)(arrays), [V, V])
        for name in ("column_stack", "dstack")
    ),
    Row("array_split", lambda xp, x: xp.array_split(x, 4, 1), [M]),
    Row("select", lambda xp, x, y: xp.select([x > 1, y > 0], [x, y], 3), [M, V], bad=([M, (5,)],)),
    Row("apply_along_axis", lambda xp, x: xp.apply_along_axis(lambda v: xp.outer(v, v[:2]), 1, x), [T]),
    Row("indices", lambda xp, x: x[tuple(xp.indices((2, 3)))], [M]),
    Row("ix_", lambda xp, x: x[xp.ix_(IDS, OFFSETS)], [M]),
    Row(
        "triangles",
        lambda xp, x: [x[xp.triu_indices(5, 1)], x[xp.tril_indices(4)], x[xp.diag_indices(3)]],
        [M],
    ),
    Row("tri", lambda xp, x: xp.tri(5, 19, 2, x.dtype) * x, [M]),
    Row("trace", lambda xp, x: xp.trace(x, 1, axis1=1, axis2=2), [T]),
    Row("take wrapped", lambda xp, x: xp.take(x, IDS * 9 - 25, axis=0, mode="wrap"), [M]),
    Row("lists of arrays", lambda xp, x, y: xp.max([x, y], axis=0) + xp.sum([[x[0], 1]]), [V, V]),
    Row(
        "NumPy axes and widths",
        lambda xp, x: xp.pad(xp.transpose(x, np.array([1, 0])), np.eye(2, dtype=int)),
        [M],
    ),
    Row("sum where", lambda xp, x, y: xp.sum(x, 1, where=y > 0), [M, V]),
    Row("mean where", lambda xp, x, y: xp.mean(x, 1, where=y > 0), [M, V]),
    Row("max where", lambda xp, x, y: xp.max(x, 0, where=y > 0, initial=-1), [M, V]),
    Row("average", lambda xp, x, w: xp.average(x, 0, w), [M, (5,)], within=POSITIVE, bad=([M, V],)),
    Row("quantile", lambda xp, x: xp.quantile(x, [0, 0.3, 1], (0, 2)), [T]),
    Row("percentile", lambda xp, x: xp.percentile(x, 95, keepdims=True), [M]),
    Row("cov of columns", lambda xp, x, y: xp.cov(x, y, rowvar=False, bias=True), [M, (5,)], bad=([T, T],)),
    *(
        Row(name, lambda xp, x, name=name: getattr(xp, name)(xp.where(MASK.T, np.nan, x), axis=1), [(4, 3)])
        for name in ("nansum", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin")
    ),
    Row(
        "interp",
        lambda xp, x, y: xp.interp(x, np.linspace(-1, 1, 19, dtype="f2") ** 3, y, right=7),
        [M, V],
        dtypes=(accy.float64,),
        bad=([M, M],),
    ),
    *(
        Row(
            f"digitize {step}",
            lambda xp, x, step=step: xp.digitize(x, np.arange(-2, 3)[::step], step > 0),
            [M],
            dtypes=(accy.int8,),
        )
        for step in (1, -1)
    ),
    Row("gradient at points", lambda xp, x: xp.gradient(x, np.arange(5) ** 2, 0.5), [M], bad=([(1, 3)],)),
    Row("trapezoid at points", lambda xp, x, y: xp.trapezoid(y, x, axis=0), [(5,), M], within=UNIT),
    *(
        Row(
            f"{name} {mode}",
            lambda xp, x, y, name=name, mode=mode: [
                getattr(xp, name)(*pair, mode) for pair in ((x, y), (y, x))
            ],
            [V, (4,)],
            within=UNIT,
            bad=([M, V],),
        )
        for name, mode in [
            ("convolve", "full"),
            ("convolve", "same"),
            ("correlate", "same"),
            ("correlate", "valid"),
        ]
    ),
    # Sorting, searching and grouping
    Row("sort", lambda xp, x: xp.sort(x, axis=1), [T], dtypes=EVERY),
    Row("argsort", lambda xp, x: xp.argsort(x, stable=True), [M], dtypes=EVERY),
    Row(
        "top_k",
        lambda xp, x: xp.top_k(x, 6),
        [M],
        lambda x: (-np.sort(-x)[:, :6], np.argsort(-x, stable=True)[:, :6]),
        bad=([(5,)],),
    ),
    *(
        Row(
            f"searchsorted {side}",
            lambda xp, x, y, side=side: xp.searchsorted(xp.sort(x), y, side=side),
            [V, M],
            dtypes=NUMBERS,
        )
        for side in ("left", "right")
    ),
    same("isin", [M, (4,)], dtypes=INTEGERS, floats=False),
    Row("compact", lambda xp, x: xp.compact(x, x > 0, fill_value=7), [M], compacted, NUMBERS),
    Row(
        "segment_sum",
        lambda xp, x: xp.segment_sum(x, IDS, num_segments=6),
        [M],
        lambda x: written(np.zeros((6, 19), x.dtype), IDS, x, np.add),
        NUMBERS,
        bad=([T],),
    ),
    Row(
        "segment_sum by offsets",
        lambda xp, x: xp.segment_sum(x, offsets=OFFSETS),
        [(6, 3)],
        lambda x: np.stack([0 * x[0], x[1] + x[2], x[3] + x[4]]),
    ),
    Row(
        "segment_max",
        lambda xp, x: xp.segment_max(x, offsets=OFFSETS[1:]),
        [M],
        lambda x: np.maximum.reduceat(x, [1, 3]),
        NUMBERS,
    ),
    Row("bincount", lambda xp, w: xp.bincount(IDS, w, length=5), [(5,)], lambda w: np.bincount(IDS, w, 5)),
    Row(
        "histogram",
        lambda xp, x, w: xp.histogram(x, 7, (-1, 1.5), weights=w)[0],
        [M, M],
        dtypes=(accy.float64,),
        bad=([M, V],),
    ),
    *(
        Row(
            f"stencil {mode} {taps}",
            lambda xp, x, w, mode=mode: xp.stencil(x, w, mode=mode),
            [T, taps],
            lambda x, w, theirs=theirs: correlated(x, w, theirs),
            within=UNIT,
            bad=([V, M],),
        )
        for mode, theirs, taps in [
            ("zero", "constant", (3, 3)),
            ("edge", "nearest", (4,)),
            ("wrap", "wrap", (3, 1, 2)),
            ("zero", "constant", (9, 15)),
        ]
    ),
    Row("stencil valid", lambda xp, x, w: xp.stencil(x, w, mode="valid"), [V, (4,)], np.correlate),
    # Linear algebra
    *(
        row
        for shape in [(2, 3, 3), (7, 7)]
        for row in [
            linear(f"cholesky {shape}", lambda xp, a: xp.linalg.cholesky(definite(a)), [shape]),
            linear(f"inv {shape}", lambda xp, a: xp.linalg.inv(dominant(xp, a)), [shape]),
            linear(f"det {shape}", lambda xp, a: xp.linalg.det(a), [shape], bad=([M], [V])),
            linear(f"slogdet {shape}", lambda xp, a: tuple(xp.linalg.slogdet(dominant(xp, a))), [shape]),
            linear(
                f"solve {shape}",
                lambda xp, a, b: xp.linalg.solve(dominant(xp, a), b),
                [shape, shape[-1:]],
                bad=([shape, M],),
            ),
        ]
    ),
    linear(
        "cho_solve",
        lambda xp, a, b: xp.linalg.cho_solve(xp.linalg.cholesky(definite(a)), b),
        [(5, 5), (2, 5, 3)],
        lambda a, b: np.linalg.solve(definite(a), b),
    ),
    *(
        linear(
            f"solve_triangular {lower}",
            lambda xp, a, b, lower=lower: xp.linalg.solve_triangular(
                a + 4 * np.eye(5, dtype=a.dtype), b, lower=lower
            ),
            [(5, 5), M],
            lambda a, b, lower=lower: scipy.linalg.solve_triangular(a + 4 * np.eye(5), b, lower=lower),
        )
        for lower in (False, True)
    ),
    linear("matrix_power", lambda xp, a: xp.linalg.matrix_power(a, 5), [(2, 3, 3)]),
    Row("cross", lambda xp, a, b: xp.linalg.cross(a, b), [(5, 3), (3,)], bad=([M, V],)),
    Row("trace", lambda xp, a: xp.linalg.trace(a, offset=1), [T], dtypes=NUMBERS),
    *(
        Row(f"vector_norm {n}", lambda xp, x, n=n: xp.linalg.vector_norm(x, axis=1, ord=n), [T])
        for n in (0, 1, 2, 3, -np.inf)
    ),
    *(Row(f"norm {n}", lambda xp, x, n=n: xp.linalg.norm(x, n, (2, 0)), [T]) for n in ("fro", 1, -np.inf)),
]


def rows(keep=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in TABLE if keep(row)], ids=lambda row: row.name)


def assert_matches(found, expected, dtype):
    """Floats keep the operands' dtype, and all else has NumPy's."""
    found, expected = accy.tree.leaves(found), accy.tree.leaves(expected)
    assert len(found) == len(expected)
    for x, y in zip(found, map(np.asarray, expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, dtype if y.dtype.kind == "f" else y.dtype)
        if y.dtype.kind == "f":
            np.testing.assert_allclose(np.asarray(x, float), y, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
        else:
            np.testing.assert_array_equal(x, y)


def on_device(row, arrays, device):
    with accy.default_device(device):
        return row.call(accy, *map(accy.asarray, arrays))


def sampled(keep, one_in):
    """Like `rows`, but without --thorough a compiled device takes one row in `one_in`."""
    return lambda test: pytest.mark.one_in(one_in)(rows(keep)(test))


@rows()
def test_value(row, device):
    arrays = row.arrays()
    assert_matches(on_device(row, arrays, device), row.expected(*arrays), arrays[0].dtype)


@sampled(lambda row: row.dtypes, one_in=24)
def test_dtypes(row, device):
    for dtype in row.dtypes:
        arrays = row.arrays(dtype)
        assert_matches(on_device(row, arrays, device), row.expected(*arrays), dtype)


@sampled(lambda row: True, one_in=12)
def test_numpy_arguments_in_any_layout(row, device):
    arrays = row.arrays()
    swapped = [x.astype(x.dtype.newbyteorder()) for x in arrays]
    awkward = [np.flip(np.stack([np.flip(x).T] * 2, -1, dtype=x.dtype)[..., 0]).T for x in swapped]
    with accy.default_device(device):
        found = accy.jit(lambda *operands: row.call(accy, *operands))(*awkward)
    assert_matches(found, row.expected(*arrays), arrays[0].dtype)


@sampled(lambda row: row.floats, one_in=8)
def test_gradient(row, device):
    arrays = row.arrays(accy.float64)

    def total(results, xp):
        floats = [x for x in accy.tree.leaves(results) if x.dtype.kind == "f"]
        return sum((xp.sum(x * np.cos(np.arange(x.size)).reshape(x.shape)) for x in floats), 0.0)

    gradient = accy.jit(accy.grad(lambda operands: total(row.call(accy, *operands), accy)))
    for at, found in enumerate(gradient([accy.asarray(x, device=device) for x in arrays])):
        step = 1e-7 * np.random.default_rng(1).normal(size=found.shape)
        up, down = (
            total(row.expected(*arrays[:at], arrays[at] + h, *arrays[at + 1 :]), np) for h in (step, -step)
        )
        assert np.sum(np.asarray(found) * step) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-12)


@sampled(lambda row: True, one_in=8)
def test_vmap(row, device):
    arrays = row.arrays(batch=(2,))
    mapped = accy.jit(accy.vmap(lambda *operands: row.call(accy, *operands), in_axes=-1))
    found = mapped(*(accy.asarray(np.moveaxis(x, 0, -1), device=device) for x in arrays))
    single = [accy.tree.leaves(row.expected(*(x[at, ...] for x in arrays))) for at in range(2)]
    assert_matches(found, [np.stack(parts) for parts in zip(*single, strict=True)], arrays[0].dtype)


def with_length(row, n):
    """The row for arrays that have `n` in place of the first length of M."""
    return dataclasses.replace(
        row, shapes=[tuple(n if m == M[0] else m for m in shape) for shape in row.shapes]
    )


def outcome(function, *arrays):
    try:
        return accy.tree.map(np.asarray, function(*arrays))
    except AccyError:
        return None


@sampled(lambda row: M in row.shapes, one_in=24)
def test_symbolic_lengths(row, device):
    """Code for any length agrees with code for one length. A Program may refuse a length, or a symbol."""
    function, dtype = functools.partial(row.call, accy), row.arrays()[0].dtype
    dynamic = accy.jit(function, dynamic=True)
    try:
        program = accy.trace(function, *(accy.spec(dtype, shape) for shape in with_length(row, "n").shapes))
    except AccyError:
        program = None
    for n in (6, 19, 1, 0):
        arrays = with_length(row, n).arrays()
        with accy.default_device("reference"):
            expected = outcome(accy.jit(function), *arrays)
        with accy.default_device(device):
            found, general = outcome(dynamic, *arrays), program and outcome(program, *arrays)
        if expected is None:
            assert found is None and general is None
        else:
            assert_matches(found, expected, dtype)
            assert_matches(expected if general is None else general, expected, dtype)


@rows(lambda row: row.bad)
def test_bad_shapes(row):
    for shapes in row.bad:
        with (
            accy.default_device("reference"),
            pytest.raises(AccyError, match=r"(?s)float32\[.*test_table.py:\d+"),
        ):
            row.call(accy, *(accy.ones(shape) for shape in shapes))
