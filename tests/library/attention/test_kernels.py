"""Every attention kernel, forward and backward, beside float64 NumPy."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import accy
from accy import nn
from accy.array import tracing
from accy.backends import get_device, simulator
from accy.backends.cuda.architecture import A100, H100
from accy.backends.plan import Launch, walk
from accy.base import extents
from accy.base.dtypes import bfloat16, float16, float32, float64
from accy.base.errors import DeviceError
from accy.compiler.pipeline import plan_program
from accy.library.attention import gpu

TOLERANCES = {bfloat16: 2e-2, float16: 3e-3, float32: 1e-5, float64: 1e-13}


class Case(NamedTuple):
    dtype: np.dtype
    batch: int
    heads: tuple[int, int]
    lengths: tuple[int, int]
    dims: tuple[int, int]
    options: str = ""
    """Any of causal, offset, bools, window, floats, rising, symbolic, and filler (by hand, with -2)."""

    def __str__(self):
        return " ".join(map(str, self))

    def arrays(self):
        rng, (queries, keys) = np.random.default_rng(0), self.lengths
        shapes = [(0, 0, 0), (1, 1, 0), (1, 1, 1), (0, 0, 1)]
        found = {
            name: rng.normal(size=(self.batch, self.heads[h], self.lengths[n], self.dims[d])).astype(
                self.dtype
            )
            for name, (h, n, d) in zip(("q", "k", "v", "cotangent"), shapes, strict=True)
        }
        if (
            "rising" in self.options
        ):  # Later keys score far higher, so the sums must be scaled again and again.
            found["k"] = (found["k"] * np.linspace(0, 8, keys)[:, None]).astype(self.dtype)
        if "bools" in self.options:  # The first query sees nothing.
            found["mask"] = (
                rng.random((self.batch, 1, queries, keys)) < 0.6 * (np.arange(queries) > 0)[:, None]
            )
        if "window" in self.options:  # Some tiles are wholly hidden, and some wholly visible.
            found["mask"] = abs(np.arange(keys) - 2 * np.arange(queries)[:, None] - 300) < 200
        if "floats" in self.options:
            found["mask"] = rng.normal(size=self.lengths).astype(self.dtype)
        if "offset" in self.options:
            found["offsets"] = np.linspace(keys - queries - 3, -2, self.batch).astype(int)
            for item, offset in enumerate(found["offsets"]):
                for name in "kv":
                    found[name][item, :, max(0, offset + queries) :] = np.nan
        return found

    def attend(self, arrays):
        def op(q, k, v):
            if "filler" in self.options:
                return nn.softmax(accy.where(arrays["mask"], q @ k.mT * self.dims[0] ** -0.5, -2)) @ v
            causal = "causal" in self.options or "offset" in self.options
            return nn.attention(
                q, k, v, mask=arrays.get("mask"), causal=causal, query_offset=arrays.get("offsets")
            )

        out, backward = accy.vjp(op, *map(arrays.get, "qkv"))
        return out, *backward(arrays["cotangent"])

    def meaning(self, q, k, v, cotangent, mask=None, offsets=None):
        group, scale = self.heads[0] // self.heads[1], self.dims[0] ** -0.5
        q, cotangent = q.astype(float), cotangent.astype(float)
        k, v = (np.nan_to_num(x.astype(float)).repeat(group, 1) for x in (k, v))
        scores, hidden = q @ k.mT * scale, -2 if "filler" in self.options else -np.inf
        if mask is not None:
            scores = np.where(mask, scores, hidden) if mask.dtype == bool else scores + mask.astype(float)
        if offsets is not None or "causal" in self.options:
            last = np.arange(self.lengths[0])[:, None] + (
                0 if offsets is None else offsets[:, None, None, None]
            )
            scores = np.where(np.arange(self.lengths[1]) <= last, scores, -np.inf)
        weights = np.exp(scores)
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        changes = cotangent @ v.mT
        slopes = weights * (changes - (weights * changes).sum(-1, keepdims=True)) * scale
        slopes *= mask if "filler" in self.options else 1
        of_k, of_v = (
            x.reshape(self.batch, -1, group, *x.shape[2:]).sum(2)
            for x in (slopes.mT @ q, weights.mT @ cotangent)
        )
        return weights @ v, slopes @ k, of_k, of_v


def available(name):
    try:
        return get_device(name)
    except DeviceError as error:
        pytest.skip(f"needs {name}: {error.args[0]}")


def check(case, device, target):
    """Gives the Plan."""
    arrays, values = case.arrays(), {}
    shapes = {name: x.shape for name, x in arrays.items()}
    if "symbolic" in case.options:
        values = {extents.symbol(f"n{n}", 2, 2**12 - 1): n for n in (case.batch, *case.lengths) if n > 1}
        symbols = {n: symbol for symbol, n in values.items()}
        shapes = {name: tuple(symbols.get(n, n) for n in shape) for name, shape in shapes.items()}
    forms = {name: tracing.Form.of(arrays[name].dtype, shape) for name, shape in shapes.items()}
    program = tracing.trace(case.attend, forms).program
    plan = plan_program(program, target)
    results = device.load(plan)(
        [device.upload(arrays[name]) for name in sorted(arrays)], [values[s] for s in program.symbols]
    )
    for result, expected in zip(results, case.meaning(**arrays), strict=True):
        found = device.download(result, case.dtype, expected.shape).astype(float)
        np.testing.assert_allclose(found, expected, atol=TOLERANCES[case.dtype] * abs(expected).max(), rtol=0)
    assert all("matmul" not in name and "product" not in name for name in kernel_names(plan))
    return plan


def kernel_names(plan):
    return [step.kernel.name for step in walk(plan.steps) if isinstance(step, Launch)]


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (Case(float32, 1, (1, 1), (700, 700), (64, 64), "causal"), {"cores": 3}),
        (Case(float32, 3, (4, 2), (37, 301), (17, 5), "offset bools"), {"cores": 8}),
        (Case(bfloat16, 1, (3, 1), (100, 50), (80, 256), "floats"), {"cores": 1}),
        (Case(float32, 1, (2, 1), (400, 900), (16, 8), "window"), {"cores": 3}),
        (Case(float16, 3, (2, 2), (150, 150), (32, 32), "causal symbolic"), {}),
        (
            Case(float32, 1, (1, 1), (20, 3000), (24, 24)),
            {"cores": 8, "vector_bytes": 32, "vector_registers": 16},
        ),
        (Case(float64, 3, (2, 2), (1, 300), (64, 33), "offset symbolic"), {}),
        (Case(float32, 1, (2, 1), (1, 3001), (40, 64), "offset floats"), {"cores": 4}),
    ],
    ids=str,
)
def test_on_a_cpu(case, changes):
    device = get_device("cpu")
    check(case, device, dataclasses.replace(device.target, **changes))


@pytest.fixture(params=["simulator", "cuda"])
def on_gpu(request, monkeypatch):
    """With two multiprocessors, a block that stays takes several sweeps."""
    device = available(request.param)

    def run(case, features, cores=2):
        target = dataclasses.replace(H100.target, cores=cores, features=features)
        if request.param == "simulator":
            monkeypatch.setattr(simulator, "GPU", target)
        elif not H100.target.features <= device.target.features:
            target = dataclasses.replace(
                device.target, cores=cores, features=features & device.target.features
            )
        return check(case, device, target)

    return run


@pytest.mark.parametrize(
    ("case", "features"),
    [
        (Case(float16, 2, (2, 1), (120, 250), (40, 96), "offset bools"), H100.target.features),
        (Case(bfloat16, 1, (1, 1), (128, 60), (256, 192), "floats"), H100.target.features),
        (Case(float16, 2, (2, 1), (37, 101), (17, 5), "offset bools"), H100.target.features),
        (Case(bfloat16, 1, (8, 1), (1, 520), (32, 32), "offset"), A100.target.features),
        (Case(float32, 2, (2, 1), (41, 70), (17, 40), "offset floats symbolic"), frozenset({"fma"})),
        (Case(float16, 1, (1, 1), (120, 40), (16, 16), "bools filler"), H100.target.features),
        (Case(float32, 3, (1, 1), (1, 70), (64, 64), "offset symbolic"), H100.target.features),
        (Case(float16, 1, (2, 1), (1, 50), (40, 33), "offset bools"), H100.target.features),
        (Case(float32, 1, (2, 1), (41, 70), (40, 67), "offset bools"), H100.target.features),
        (Case(float16, 1, (1, 1), (64, 400), (16, 16), "rising"), H100.target.features),
        (Case(float32, 2, (1, 1), (6, 6), (24, 24), "causal"), H100.target.features),
    ],
    ids=lambda x: str(x) if isinstance(x, Case) else f"{len(x)} features",
)
def test_on_a_gpu(on_gpu, case, features):
    on_gpu(case, features)


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Case(bfloat16, 1, (4, 1), (300, 100), (32, 32), "offset"), "key_and_value"),
        (Case(float32, 1, (1, 1), (20, 300), (16, 16)), "query"),
    ],
    ids=str,
)
def test_sweeps_too_few_to_fill_the_card_are_cut_into_parts(on_gpu, case, kernel):
    steps = on_gpu(case, H100.target.features, cores=12).steps
    assert next(step.kernel.blocks for step in steps if kernel in step.kernel.name) > 2


@pytest.mark.parametrize(
    "candidate",
    dict.fromkeys(c for each in gpu.CANDIDATES.values() for c in each),
    ids=lambda c: f"{c.engine.__name__} {c.tiling}",
)
def test_each_gpu_tiling(on_gpu, monkeypatch, request, thorough, candidate):
    wide = thorough or "cuda" in request.node.name
    if not wide and candidate.tiling.rows != 128:
        pytest.skip("needs --thorough")
    for kind, candidates in gpu.CANDIDATES.items():
        favoured = [dataclasses.replace(c, speed=10**6) if c == candidate else c for c in candidates]
        monkeypatch.setitem(gpu.CANDIDATES, kind, favoured)
    dtype = float32 if candidate.engine in (gpu.Scalars, gpu.Doubles) else bfloat16
    length, dim = (700, candidate.longest) if wide else (140, 16)
    on_gpu(Case(dtype, 1 + wide, (2, 1), (length, length), (dim, dim), "causal"), H100.target.features)


@pytest.mark.parametrize("architecture", [A100, H100], ids=lambda x: x.processor)
def test_the_gpu_kernels_assemble(assemble, architecture):
    case = Case(bfloat16, 4, (8, 8), (512, 512), (64, 64), "causal")
    program = tracing.trace(case.attend, case.arrays()).program
    for step in plan_program(program, architecture.target).steps:
        assemble(step.kernel, architecture)


def test_memory_grows_with_the_length_and_heads_are_merged_in_place():
    def loss(x):
        heads = x.reshape(len(x), 2, 32).transpose(1, 0, 2)[None]
        return nn.attention(heads, heads, heads, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)

    target, x = dataclasses.replace(get_device("cpu").target, cores=2), accy.spec(float32, (2**14, 64))
    assert kernel_names(plan_program(tracing.trace(loss, x).program, target)) == ["attention_forward"]
    gradient = tracing.trace(accy.grad(lambda x: loss(x).sum()), x).program
    assert plan_program(gradient, target).arena_bytes < 6 * x.type.nbytes


def test_a_batch_whose_hints_cancel():
    function = accy.jit(lambda x, y: nn.attention(*[x[len(y) :]] * 3), dynamic=True)
    for batch, skipped in [(5, 2), (7, 3)]:
        x = np.random.default_rng(0).normal(size=(batch, 1, 20, 4))
        wanted, *_ = Case(float64, batch - skipped, (1, 1), (20, 20), (4, 4)).meaning(*[x[skipped:]] * 4)
        np.testing.assert_allclose(function(x, np.zeros(skipped)), wanted, atol=1e-13)
