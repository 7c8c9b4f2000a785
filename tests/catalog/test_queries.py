"""Every type of query: what it means, that the catalog's kernel does that, and that a user's is picked."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import accy
from accy import catalog as c
from accy import float32 as f32
from accy import nn
from accy.library.catalog import FAMILIES

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def scattered(ufunc):
    def meaning(table, indices, updates):
        table = table.copy()
        ufunc.at(table, indices[indices >= 0], updates[indices >= 0])
        return table

    return meaning


def attended(q, k, v, scale, offset):
    scores = q @ np.repeat(k, 2, axis=1).swapaxes(2, 3) * scale
    visible = np.arange(k.shape[2]) <= offset[:, None, None, None] + np.arange(q.shape[2])[:, None]
    return scipy.special.softmax(np.where(visible, scores, -np.inf), axis=-1) @ np.repeat(v, 2, axis=1)


def layer_normed(x, weight, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias


def philox_words(key):
    counters = np.array([[block, 0, *key[2:]] for block in range(2)], np.uint32)
    return np.asarray(accy.random.philox4x32(counters, key[:2])).reshape(8)


class Case(NamedTuple):
    query: c.Query
    operands: tuple
    meaning: Callable
    """In NumPy, on the query's operands."""
    op: Callable
    """A call in accy that the compiler poses as this query."""
    arguments: tuple = ()
    """Those of `op`, if they are not the operands."""


ids, x = np.array([3, 0, 3, 1]), normal(4, 6)
CASES = [
    Case(c.Activation("silu", f32, 24), (x.ravel(),), lambda x: x / (1 + np.exp(-x)), nn.silu, (x,)),
    Case(c.Activation("relu", f32, 24), (x.ravel(),), lambda x: np.maximum(x, 0), nn.relu, (x,)),
    Case(c.Activation("tanh", f32, 24), (x.ravel(),), np.tanh, accy.tanh, (x,)),
    Case(
        c.Fused("reglu", f32, 24),
        (normal(24), normal(24)),
        lambda g, v: np.maximum(g, 0) * v,
        nn.reglu,
        (x, normal(6)),
    ),
    Case(
        c.Attention(f32, 1, 2, 1, 3, 5, 4, 6, causal=True),
        (normal(1, 2, 3, 4), normal(1, 1, 5, 4), normal(1, 1, 5, 6), np.float32(0.5), np.array([2])),
        attended,
        lambda q, k, v: nn.attention(q, k, v, causal=True, query_offset=2),
        (normal(2, 3, 4), normal(1, 5, 4), normal(1, 5, 6)),
    ),
    Case(c.MatrixProduct(f32, 4, 5, 6), (x, normal(6, 5)), np.matmul, accy.matmul),
    Case(c.BatchedProduct(f32, f32, 2, 4, 5, 6), (normal(2, 4, 6), normal(2, 6, 5)), np.matmul, accy.matmul),
    Case(c.MatrixVector(f32, 4, 6), (x, normal(6)), np.matmul, accy.matmul, (normal(6), normal(6, 4))),
    Case(c.OuterProduct(f32, 4, 6), (normal(4), normal(6)), np.outer, accy.outer),
    Case(c.Layout(f32, (4, 6), (1, 0)), (x,), np.transpose, lambda x: accy.permute_dims(x, (1, 0))),
    Case(
        c.Reduction("maximum", f32, 2, 6, 3),
        (normal(2, 6, 3),),
        lambda x: x.max(1),
        lambda x: accy.max(x, axis=(1, 2)),
        (normal(2, 3, 2, 3),),
    ),
    Case(
        c.RowNormalization("softmax", f32, 6, 4),
        (normal(6, 4),),
        lambda x: scipy.special.softmax(x, axis=1),
        lambda x: nn.softmax(x, axis=0),
        (normal(4, 2, 3),),
    ),
    Case(
        c.RowNormalization("layer_norm", f32, 4, 6, weight=True, bias=True),
        (x, normal(6), normal(6)),
        layer_normed,
        nn.layer_norm,
    ),
    Case(
        c.RowNormalization("rms_norm", f32, 4, 6),
        (x,),
        lambda x: x / np.sqrt((x * x).mean(1, keepdims=True)),
        nn.rms_norm,
    ),
    Case(
        c.CrossEntropy(f32, 4, 6),
        (x, ids),
        lambda x, i: -scipy.special.log_softmax(x, axis=1)[range(4), i],
        lambda x, i: nn.cross_entropy(x, i, ignore_index=-100),
        (x, np.array([5, -100, 0, 2])),
    ),
    Case(c.Gather(f32, 6, 4, 4), (normal(6, 4), ids), lambda x, i: x[i], lambda x, i: x[:, i], (x, ids - 1)),
    Case(
        c.Scatter(f32, 6, 4, 4, "maximum"),
        (normal(6, 4), ids - 1, normal(4, 4)),
        scattered(np.maximum),
        lambda x, i, u: x.at[:, i].max(u, mode="drop"),
        (x, ids * 2, normal(4, 4)),
    ),
    Case(
        c.ScatterAdd(f32, 4, 6, 4), (x, ids, normal(4, 6)), scattered(np.add), lambda x, i, u: x.at[i].add(u)
    ),
    Case(
        c.Scan("add", f32, 1, 4, 6),
        (x[None],),
        lambda x: x.cumsum(1),
        lambda x: accy.cumulative_sum(x, axis=0),
        (x,),
    ),
    Case(c.Sort(f32, 6, 4), (normal(6, 4),), np.argsort, lambda x: accy.argsort(x, axis=0), (x,)),
    Case(
        c.TopK(f32, 2, 300, 3, largest=False),
        (normal(2, 300),),
        lambda x: (np.sort(x)[:, :3], np.argsort(x)[:, :3]),
        lambda x: accy.top_k(x, 3, largest=False)[0],
    ),
    Case(
        c.Filter(f32, 4, 6, 3),
        (x, ids == 3, np.float32(7)),
        lambda x, mask, fill: (np.vstack([x[mask], np.full((1, 6), fill)]), np.int64(2)),
        lambda x, mask: accy.compact(x, mask, size=3)[0],
        (x, ids == 3),
    ),
    Case(
        c.Histogram(f32, 24, 3, f32),
        (x.ravel(), np.float32([-1, 0, 0.5, 2]), normal(24)),
        lambda x, edges, weights: np.histogram(x, edges, weights=weights)[0],
        lambda weights, x: accy.histogram(x, np.float32([-1, 0, 0.5, 2]), weights=weights)[0],
        (normal(4, 6), x),
    ),
    Case(
        c.Segmented("add", f32, 4, 6, 5),
        (x, ids),
        lambda x, i: scattered(np.add)(np.zeros((5, 6), f32), i, x),
        lambda x, i: accy.segment_sum(x, i, num_segments=5),
    ),
    Case(
        c.Segmented("add", f32, 4, 6, 2, ragged=True),
        (x, np.array([0, 1, 4])),
        lambda x, offsets: np.add.reduceat(x, offsets[:-1]),
        lambda x, at: accy.segment_sum(x, offsets=at),
    ),
    Case(
        c.Random("philox", 8),
        (np.uint32([1, 2, 3, 4]),),
        philox_words,
        lambda key: accy.random.bits(key, (2, 4)),
    ),
    Case(
        c.Sparse(f32, 2, 4, 3, 6),
        (np.array([0, 1, 3]), np.array([2, 0, 1]), f32([1, 2, 3]), x),
        lambda *operands: f32([[0, 0, 1, 0], [2, 3, 0, 0]]) @ x,
        lambda x: accy.sparse.CSR(f32([1, 2, 3]), [2, 0, 1], [0, 1, 3], (2, 4)).to_device(x.device) @ x,
        (x,),
    ),
    Case(
        c.Factor("solve", f32, 2, 3, 4),
        (normal(2, 3, 3) + 4 * np.eye(3, dtype=f32), normal(2, 3, 4)),
        np.linalg.solve,
        accy.linalg.solve,
    ),
    Case(
        c.Spatial(f32, (4, 6), 1, 5),
        (x[..., None], abs(normal(5, 2))),
        lambda grid, at: scipy.ndimage.map_coordinates(grid[..., 0], at.T, order=1, mode="nearest")[:, None],
        accy.spatial.sample_grid,
        (x, abs(normal(5, 2))),
    ),
    Case(
        c.Image("gaussian_blur", f32, 1, 4, 6, 1, (0.5, 0.5)),
        (x[None, ..., None],),
        lambda x: scipy.ndimage.gaussian_filter(x, (0, 0.5, 0.5, 0), mode="nearest"),
        lambda x: accy.image.gaussian_blur(x, 0.5),
        (x,),
    ),
    Case(
        c.Convolution(f32, 2, 1, 1, (6,), (c.Window(3, before=1, after=1),)),
        (x[:2, None], normal(1, 1, 3)),
        lambda x, weights: scipy.ndimage.correlate1d(x, weights[0, 0], mode="constant"),
        lambda x, weights: nn.conv(x, weights, padding=1),
    ),
    Case(
        c.Pool(f32, "avg_pool", 1, 4, (6,), (c.Window(2, stride=2),)),
        (x[None],),
        lambda x: x.reshape(1, 4, 3, 2).mean(-1),
        lambda x: nn.avg_pool(x, 2),
    ),
    Case(
        c.Stencil(f32, 4, (6,), (3,)),
        (x, normal(3)),
        lambda x, weights: scipy.ndimage.correlate1d(x, weights, mode="constant"),
        accy.stencil,
    ),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.query).__name__)


def close(found, expected):
    for a, b in zip(accy.tree.leaves(found), accy.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-4, atol=1e-5)


def test_the_cases_cover_every_family_that_has_an_op():
    # These are parts of an op, and have tests in their families.
    steps = {c.Elimination, c.FilterGradient, c.InputGradient, c.Neighbors}
    assert {type(case.query) for case in CASES} | steps == {family.query for family in FAMILIES if family.ops}
    assert all(getattr(c, family.query.__name__) is family.query for family in FAMILIES)


@every_case
def test_the_selected_kernel_does_what_the_query_says(case, compiling):
    close(c.select(case.query, compiling)(*case.operands), case.meaning(*case.operands))


def registered_plus_one(case, device, query):
    """Registers a kernel that adds 1 to the first result, which shows wherever it has run."""
    built_in = c.select(case.query, device)

    def plus_one(*operands, query):
        first, *rest = accy.tree.leaves(c.select(query, device, target=built_in.target)(*operands))
        return first + 1, *rest

    c.register(query, plus_one)


@every_case
def test_a_static_entry_runs_eagerly_and_under_jit_even_if_code_was_cached(case, compiling):
    arguments = [accy.asarray(x, device=compiling) for x in case.arguments or case.operands]
    jitted = accy.jit(case.op)
    expected = np.asarray(case.op(*arguments))
    close(jitted(*arguments), expected)
    registered_plus_one(case, compiling, case.query)
    expected = expected + 1 if not isinstance(case.query, c.CrossEntropy) else expected + (expected != 0)
    close(case.op(*arguments), expected)
    close(jitted(*arguments), expected)


@every_case
def test_a_registered_kernel_runs_under_vmap_and_grad(case, compiling):
    first, *rest = (accy.asarray(x, device=compiling) for x in case.arguments or case.operands)

    def both(first):
        def op(first):
            return case.op(first, *rest)

        mapped = accy.vmap(op)(accy.stack([first, first]))
        if first.dtype != f32 or mapped.dtype != f32:
            return mapped, op(first)
        value, backward = accy.vjp(op, first)
        return mapped, value, backward(accy.ones_like(value))

    before = accy.jit(both)(first)
    registered_plus_one(case, compiling, type(case.query))
    mapped, value, *gradient = accy.jit(both)(first)
    kept = np.asarray(before[1]) != 0 if isinstance(case.query, c.CrossEntropy) else True
    close(value, before[1] + kept)
    if not isinstance(case.query, c.MatrixVector):  # Many of those are one matrix product.
        close(mapped, before[0] + kept)
    if not {
        "solve",
        "dot_general",
        "conv",
        "cumulative",
        "transpose",
        "reduce",
        "scatter",
        "tanh",
        "stencil",
    } & {*ops_of(case.query)}:
        close(gradient, before[2:])  # Elsewhere the backward pass has the same op, or reads its result.


def ops_of(query):
    return next(family.ops for family in FAMILIES if family.query is type(query))
