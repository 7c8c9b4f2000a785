"""Every GPU product kernel, in the simulator and on a card. Small integers make the sums exact."""

import dataclasses
import math

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.cuda.architecture import A100, H100
from accy.backends.plan import Launch, Plan, Slot
from accy.base import dtypes, extents
from accy.base.dtypes import bfloat16, float16, float32, float64, int8, int64
from accy.compiler.pipeline import plan_program
from accy.kernel.hardware import Target
from accy.kernel.simulator import simulate
from accy.library.matmul import gpu, gpu_choice
from accy.library.matmul.query import BatchedProduct

PORTABLE = Target(gpu=True, cores=2, vector_bytes=16, shared_bytes=48 * 1024)
LAYOUTS = ["nn", "tt", "nt", "tn"]
RAGGED, ODD = (2, 136, 264, 200), (1, 37, 41, 67)
WARPGROUPS = [
    gpu.WarpgroupTiling(128, 256, 64, 4),
    gpu.WarpgroupTiling(128, 192, 64, 4, blocks=(2, 1)),
    gpu.WarpgroupTiling(192, 64, 64, 2, blocks=(2, 2)),
    gpu.WarpgroupTiling(64, 64, 64, 8, blocks=(2, 1), parts=2),
    gpu.WarpgroupTiling(128, 256, 64, 4, flipped=True),
]


class View:
    """An operand that is stored plainly (n), transposed (t), once for the batch (b), or is computed (c)."""

    def __init__(self, layout, dtype, shape):
        self.layout, self.dtype, self.extents = layout, dtype, shape
        self.buffer = k.parameter(dtype, self.stored(shape, 1))

    def stored(self, at, batch=0):
        return {"t": (at[0], at[2], at[1]), "b": (batch, *at[1:])}.get(self.layout, tuple(at))

    def address(self, at):
        return None if self.layout == "c" else self.buffer.address(self.stored(at))

    def __getitem__(self, at):
        return self.buffer[self.stored(at)]


def build(query, target, layouts="nn", tiling=None):
    instance = gpu.instance(
        query, target, tiling or next(x for x in gpu.ranked(query, target) if x.parts == 1)
    )
    with k.Builder("product", target) as builder:
        out = k.parameter(instance.results[0].dtype, instance.results[0].shape, writable=True)
        a = View(layouts[0], query.dtype, (query.batch, query.m, query.k))
        b = View(layouts[1], query.dtype, (query.batch, query.k, query.n))
        instance.body(instance.schedule, out, a, b)
    return builder.kernel()


@pytest.fixture(params=["simulator", "cuda"])
def check(request):
    """Compares one kernel with NumPy. With two multiprocessors, each persistent block takes several tiles."""
    card = request.getfixturevalue("card") if request.param == "cuda" else None

    def run(kernel, target, out, operands, values):
        if not card:
            simulate(kernel, [out, *operands], values, target)
            return out
        launch = Launch(kernel, tuple(Slot("argument", i) for i in range(3)))
        executable = card.load(Plan(tuple(values), 3, (), (), (), 0, (launch,), (Slot("argument", 0),)))
        (result,) = executable([card.upload(x) for x in (out, *operands)], list(values.values()))
        return card.download(result, out.dtype, out.shape)

    def compare(query, layouts, tiling=None, target=H100.target, values=None):
        target, values = (
            dataclasses.replace(target, cores=max(2, math.prod(getattr(tiling, "blocks", ())))),
            values or {},
        )
        if card and not target.features <= card.target.features:
            target = dataclasses.replace(card.target, cores=2)
            if tiling and (
                isinstance(tiling, gpu.WarpgroupTiling | gpu.SwizzledTiling)
                or not tiling.fits(query.dtype, target)
            ):
                pytest.skip("needs a Hopper card")
        batch, m, n, depth = (extents.substitute(e, values) for e in (query.batch, query.m, query.n, query.k))
        rng = np.random.default_rng(0)
        a, b = (
            rng.integers(-3, 4, (1 if layout == "b" else batch, *shape)).astype(float)
            for layout, shape in zip(layouts, ((m, depth), (depth, n)), strict=True)
        )
        stored = [
            (x.swapaxes(1, 2) if layout == "t" else x).astype(query.dtype, order="C")
            for layout, x in zip(layouts, (a, b), strict=True)
        ]
        kernel, parts = build(query, target, layouts, tiling), tiling.parts if tiling else 1
        out = np.full((batch, parts, m, n), 77, kernel.buffers[0].dtype)
        found = run(kernel, target, out, stored, values).astype(float).sum(axis=1)
        np.testing.assert_array_equal(found, (a @ b).astype(int).astype(out.dtype).astype(float))

    return compare


def tilings():
    groups = (
        (gpu_choice.SCALAR, float32),
        (gpu_choice.WARP[2], bfloat16),
        (gpu_choice.WARP[8], float64),
        (gpu_choice.WARP_DOUBLES, float32),
        (gpu_choice.SWIZZLED, bfloat16),
    )
    return [
        pytest.param(c.tiling, dtype, id=f"{c.tiling}-{dtype}")
        for candidates, dtype in groups
        for c in candidates
    ] + [pytest.param(tiling, bfloat16, id=str(tiling)) for tiling in WARPGROUPS]


@pytest.mark.parametrize(("tiling", "dtype"), tilings())
def test_each_tiling_in_each_layout(check, thorough, tiling, dtype):
    shape = RAGGED if thorough or tiling.rows * tiling.columns > 128**2 else (2, 72, 40, 136)
    for layouts in LAYOUTS if thorough else LAYOUTS[:2]:
        check(BatchedProduct(dtype, dtype, *shape), layouts, tiling)


@pytest.mark.parametrize(
    ("dtype", "result", "tf32"),
    [(x, x, False) for x in (float32, float64, float16, int8, int64)]
    + [(bfloat16, float32, False), (float32, float32, True)],
)
def test_each_dtype_with_odd_and_even_lengths(check, dtype, result, tf32):
    for shape, layouts in ((ODD, "nt"), ((3, 34, 18, 70), "tn"), ((1, 16, 32, 48), "cc")):
        check(BatchedProduct(dtype, result, *shape, tf32=tf32), layouts)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_target_with_no_optional_ops(check, dtype):
    check(BatchedProduct(dtype, dtype, *ODD), "nn", target=PORTABLE)
    check(BatchedProduct(dtype, dtype, 2, 40, 48, 104), "tc", target=PORTABLE)


@pytest.mark.parametrize(
    ("layouts", "shape"), [("nb", RAGGED), ("bt", RAGGED), ("nn", ODD), ("cn", (1, 64, 64, 64))]
)
def test_what_the_copy_engine_can_and_cannot_read(check, layouts, shape):
    check(BatchedProduct(float16, float32, *shape), layouts, WARPGROUPS[0])


@pytest.mark.parametrize(("dtype", "unit", "least"), [(float32, 1, 0), (bfloat16, 1, 0), (bfloat16, 16, 1)])
def test_lengths_known_only_at_run_time(check, dtype, unit, least):
    symbols = [extents.symbol(name, least, 2**20, 4096 // unit) for name in "mnk"]
    query = BatchedProduct(dtype, dtype, 1, *(unit * s for s in symbols))
    for lengths in (5, 19, 7), (3, 2, least):
        check(query, "nn", values=dict(zip(symbols, lengths, strict=True)))


@pytest.mark.parametrize("tiling", WARPGROUPS[::3], ids=str)
@pytest.mark.parametrize("layouts", ["nt", "tn"])
def test_tf32_by_warpgroups_if_both_operands_run_along_k(check, tiling, layouts):
    query = BatchedProduct(float32, float32, 1, 136, 72, 100, tf32=True)
    check(query, layouts, dataclasses.replace(tiling, depth=32))


@pytest.mark.parametrize("dtype", [float32, float64, bfloat16])
def test_parts_of_k_that_are_uneven_or_empty(check, dtype):
    query = BatchedProduct(dtype, dtypes.widened(dtype), 2, 40, 24, 264)
    for parts, layouts in (2, "nn"), (4, "tc"):
        check(query, layouts, dataclasses.replace(next(gpu.ranked(query, H100.target)), parts=parts))


@pytest.mark.parametrize(("dtype", "layouts"), [(float32, "nn"), (float32, "tt"), (float64, "nn")])
def test_float64_warps_fed_by_the_copy_engine(check, dtype, layouts):
    tiling = gpu.WarpgroupTiling(64, 96, 128 // dtype.itemsize, 3, doubles=(4, 2))
    check(BatchedProduct(dtype, dtype, 1, 136, 104, 100), layouts, tiling)


@pytest.mark.parametrize(("layouts", "flipped"), [("tt", False), ("nn", True)])
def test_tiles_of_any_width_along_an_operand_that_runs_along_k(check, layouts, flipped):
    tiling = gpu.WarpgroupTiling(128, 80, 64, 4, blocks=(2, 1), flipped=flipped)
    check(BatchedProduct(float16, float16, 2, 88, 104, 72), layouts, tiling)


def test_many_rows_come_in_bands(check):
    check(BatchedProduct(bfloat16, bfloat16, 1, 2048 + 200, 264, 64), "nt", WARPGROUPS[1])


@pytest.mark.parametrize(
    ("architecture", "dtype", "tf32", "instructions"),
    [
        (A100, float32, False, ["cp.async.cg", "fma.rn.f32"]),
        (A100, float32, True, ["tf32.tf32"]),
        (A100, float64, False, ["m8n8k4"]),
        (H100, float64, False, ["m16n8k8"]),
        (A100, bfloat16, False, ["ldmatrix", "bf16.bf16"]),
        (H100, float16, False, ["cp.async.bulk.tensor", "wgmma.mma_async"]),
    ],
)
def test_large_products_assemble_to_the_right_instructions(assemble, architecture, dtype, tf32, instructions):
    kernel = build(BatchedProduct(dtype, dtype, 1, 4096, 4096, 4096, tf32), architecture.target)
    ptx = assemble(kernel, architecture)
    assert [name for name in instructions if name not in ptx] == []
    assert ".local" not in ptx
    assert "st.global.v" in ptx


@pytest.mark.parametrize("features", [frozenset(), A100.target.features], ids=["portable", "sm_86"])
def test_every_candidate_fits_a_small_shared_memory(features):
    target = dataclasses.replace(A100.target, shared_bytes=(99 if features else 48) * 1024, features=features)
    for dtype in (float16, float32, float64, int64):
        query = BatchedProduct(dtype, dtype, 1, 256, 256, 1024, dtype == float32)
        tilings = [x for x in gpu.ranked(query, target) if x.parts == 1]
        assert tilings
        for tiling in tilings:
            shared = build(query, target, "nt" if tiling.rows % 128 else "tn", tiling).shared
            assert sum(memory.size * memory.dtype.itemsize for memory in shared) <= target.shared_bytes


def test_only_long_products_with_few_tiles_are_split():
    assert next(gpu.ranked(BatchedProduct(float32, float32, 1, 128, 128, 16384), H100.target)).parts >= 8
    assert next(gpu.ranked(BatchedProduct(float32, float32, 1, 4096, 4096, 4096), H100.target)).parts == 1


@pytest.fixture(params=["simulator", "cuda"])
def gpu_device(request):
    if request.param == "cuda":
        request.getfixturevalue("card")
    return request.param


@pytest.mark.parametrize(
    ("dtype", "shape", "transposed"),
    [
        (bfloat16, (523, 67, 25), False),
        (float16, (27, 67, 517), True),
        (bfloat16, (136, 72, 256), False),
        (float32, (3001, 24, 40), True),
    ],
)
def test_rearranged_operands_and_an_epilogue_with_a_residual(gpu_device, dtype, shape, transposed):
    (m, depth, n), rng = shape, np.random.default_rng(0)
    a, b, residual = (rng.integers(-1, 2, size) for size in ((m, depth), (depth, n), (m, n)))
    layer = accy.jit(lambda a, b, residual: a @ (b.T if transposed else b) + residual)
    found = layer(*(accy.asarray(x, dtype, gpu_device) for x in (a, b.T if transposed else b, residual)))
    np.testing.assert_array_equal(np.asarray(found).astype(int), a @ b + residual)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_convolutions_as_products(gpu_device, dtype):
    def network(x, first, second, third):
        x = accy.nn.max_pool(accy.nn.conv(x, first, stride=2, padding=1), 3, 1, 1)
        return accy.nn.relu(accy.nn.conv(accy.nn.conv(x, third, padding=1, groups=16), second, padding=1) + x)

    rng = np.random.default_rng(0)
    shapes = (2, 3, 17, 20), (16, 3, 3, 3), (16, 16, 3, 3), (16, 1, 3, 3)
    arrays = [rng.integers(-1, 2, shape) for shape in shapes]
    found, expected = (
        accy.jit(network)(*(accy.asarray(x, dtype, device) for x in arrays)) for device in (gpu_device, "cpu")
    )
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (float64, (3, 3, 3)),
        (float64, (4, 7, 2)),
        (float64, (16, 16, 16)),
        (float32, (7, 9, 5)),
        (float16, (6, 5, 13)),
    ],
)
def test_tiny_matrices(gpu_device, dtype, shape):
    (m, depth, n), rng, batch = shape, np.random.default_rng(0), 1103 if gpu_device == "cuda" else 71
    a, b, bias = (rng.integers(-3, 4, size) for size in ((batch, m, depth), (batch, n, depth), n))
    found = accy.jit(lambda a, b, bias: abs(a) @ b.mT + bias)(
        *(accy.asarray(x, dtype, gpu_device) for x in (a, b, bias))
    )
    np.testing.assert_array_equal(np.asarray(found), abs(a) @ b.mT + bias)


def test_only_the_ends_of_a_network_are_transposed():
    def network(x, w, bias):
        for _ in range(3):
            x = accy.nn.relu(accy.nn.conv(accy.nn.max_pool(accy.nn.conv(x, w), 2), w, bias))
        return x

    specs = (accy.spec(bfloat16, shape) for shape in ((32, 64, 64, 64), (64, 64, 1, 1), (64,)))
    plan = plan_program(accy.trace(network, *specs)._recorded.program, H100.target)
    assert sum(isinstance(step, Launch) for step in plan.steps) <= 1 + 3 * 3 + 1


@pytest.mark.parametrize("shape", [(200, 1000, 333), (136, 4104, 72), (1001, 40, 520)])
def test_eager_products_of_a_size_that_gets_finer_classes_on_cuda(card, shape):
    (m, depth, n), rng = shape, np.random.default_rng(0)
    for shorter in (0, 8):
        a, b = rng.integers(-1, 2, (m - shorter, depth - shorter)), rng.integers(-1, 2, (depth - shorter, n))
        found = accy.asarray(a, float16, "cuda") @ accy.asarray(b, float16, "cuda")
        np.testing.assert_array_equal(np.asarray(found), a @ b)


@pytest.mark.parametrize("compiled", ["plain gpu", "cuda", "webgpu"], indirect=True)
def test_a_symbolic_depth_of_zero(compiled):
    function = compiled(accy.matmul, accy.spec(float32, ("m", "k")), accy.spec(float32, ("k", "n")))
    np.testing.assert_array_equal(
        function(np.ones((33, 0), "f"), np.ones((0, 17), "f"))[0], np.zeros((33, 17))
    )
