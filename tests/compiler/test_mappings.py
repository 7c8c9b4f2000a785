import dataclasses

import numpy as np
import pytest

import accy
from accy.backends import simulator
from accy.backends.cpu import emitter
from accy.compiler.mappings import cpu
from accy.library import indexing

# Lengths on either side of a vector, a tile, a segment and a split, with each pattern of reduced axes.
REDUCTIONS = [
    ((70, 9), 1),
    ((5, 64), 1),
    ((12_001, 10), 1),
    ((5, 40_001), 1),
    ((3, 1001), 1),
    ((2, 20_003), 1),
    ((300_001,), 0),
    ((13, 70), 0),
    ((700, 3), 0),
    ((3, 5001, 5), 1),
    ((300, 1100), 0),
    ((6, 50, 12), 1),
    ((5, 9, 7), 1),
    ((7, 33, 6), 1),
    ((3, 41, 4), 1),
    ((20, 7, 36), (0, 2)),
    ((9, 5, 6, 33), (0, 2)),
]


def normalised(xp, x, weights, axis):
    scaled = x * weights
    e = xp.exp(scaled - xp.max(scaled, axis=axis, keepdims=True))
    total = xp.sum(e, axis=axis, keepdims=True)
    return e / total, xp.log(total)


@pytest.mark.parametrize(("shape", "axis"), REDUCTIONS, ids=str)
def test_sweeps(compiled, shape, axis):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=shape).astype("f"), rng.normal(size=shape[-1]).astype("f")
    found = compiled(lambda x, weights: normalised(accy, x, weights, axis), x, weights)
    for got, expected in zip(found, normalised(np, x.astype(float), weights, axis), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1031, 3001), 1), ((3, 1029, 1001), (0, 2)), ((3_000_001,), 0)], ids=str
)
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
def test_long_rows_are_read_side_by_side(shape, axis, dtype, dynamic):
    x = np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)

    def function(x):
        return (x * x[::-1]).sum(axis, dtype="f8") + 1, x.min(axis)

    for got, expected in zip(accy.jit(function, dynamic=dynamic)(x), function(x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("shape", [(3, 5), (130, 70), (64, 1024), (20_001, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["i1", "f4", "i8"])
def test_layouts(compiled, shape, dtype):
    x = np.random.default_rng(0).integers(-60, 60, shape).astype(dtype)

    def function(x):
        return x.T + x[::-1, 0], x + x[1], x[:, ::2]

    for got, expected in zip(compiled(function, x), function(x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("shape", "axis"), [((40, 50_000), 1), ((50_000, 8), 0)], ids=str)
def test_long_sums_stay_accurate(compiled, shape, axis):
    found = compiled(lambda x: x.sum(axis), np.full(shape, 0.1, "f"))
    np.testing.assert_allclose(found, 50_000 * float(np.float32(0.1)), rtol=2e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "i4", "u4", "?"])
def test_first_extremes_down_columns(compiled, dtype):
    x = np.random.default_rng(0).choice([-np.inf, -2, -0.0, 0.0, 3, np.inf], (6, 200))
    x[3:5, ::9] = np.nan
    x = (
        x.astype(dtype)
        if dtype[0] == "f"
        else np.nan_to_num(x, posinf=2**31 - 1, neginf=-(2**31)).astype("i8").astype(dtype)
    )
    np.testing.assert_array_equal(
        compiled(lambda x: (x.argmax(0), x.argmin(0)), x), (x.argmax(0), x.argmin(0))
    )


@pytest.mark.parametrize("run", [2, 3, 4, 6])
def test_short_runs_share_their_work_across_lanes(compiled, run):
    def centred(xp, x):
        totals = x.sum(1)
        return (
            xp.stack([x[:, at] * totals + at for at in range(run)], axis=-1) - xp.arange(len(x))[:, None] % 5
        )

    x = np.random.default_rng(0).integers(99, size=(1001, run))
    np.testing.assert_array_equal(compiled(lambda x: centred(accy, x), x), centred(np, x))


@pytest.fixture
def clusters(monkeypatch):
    """Gives the simulator a Hopper's clusters, and its instructions for exp."""
    features = simulator.GPU.features | {"cluster_share", "exp2", "reciprocal"}
    target = dataclasses.replace(simulator.GPU, features=features)
    monkeypatch.setattr(simulator, "GPU", target)
    monkeypatch.setattr(simulator.SimulatorDevice, "target", target)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((3, 50_257), 1, "f4"), ((3, 20_000), 1, "f8"), ((1000, 1099), 0, "f4"), ((2, 40_003), 1, "i1")],
    ids=str,
)
def test_a_row_over_several_blocks(clusters, compiled, shape, axis, dtype):
    def function(x):
        gaps = x.max(axis, keepdims=True) - x
        return gaps - gaps.sum(axis, keepdims=True), (x == 7).any(axis)

    x = np.random.default_rng(0).integers(-40, 40, shape).astype(dtype)
    for got, expected in zip(compiled(function, x), function(x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "shape", [(9, 259), (5, 1023), (1001, 127), (3001, 50), (9001, 6), (35, 17)], ids=str
)
def test_rows_that_fill_no_whole_vectors(compiled, shape):
    def function(x, weights):
        return (x - x.max(1, keepdims=True)) * weights, x.min(1)

    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-20, 20, lengths).astype("f2") for lengths in (shape, shape[1]))
    found = compiled(function, x, weights)
    for got, expected in zip(found, function(x, weights), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_code_for_long_rows_serves_the_shortest(device):
    centred = accy.jit(lambda x: x - x.sum(1, keepdims=True), dynamic=True)
    for length in (1000, 1001, 1, 2, 3, 5, 9):
        x = np.random.default_rng(0).integers(99, size=(7, length), dtype="i4")
        np.testing.assert_array_equal(centred(accy.asarray(x, device=device)), x - x.sum(1, keepdims=True))


def test_a_cpu_streams_by_the_size_of_each_call(monkeypatch):
    monkeypatch.setattr(emitter, "UNCACHEABLE_BYTES", 4000)
    halved = accy.jit(lambda x: x / 2, dynamic=True)
    for length in (900, 1001, 999, 5003):
        x = np.arange(length, dtype="f")
        np.testing.assert_array_equal(halved(x), x / 2)


def test_a_cpu_streams_misaligned_rows(monkeypatch):
    for module in (cpu, emitter):
        monkeypatch.setattr(module, "UNCACHEABLE_BYTES", 1)
    for shape in ((19, 259), (3, 9001)):
        x = np.random.default_rng(0).integers(99, size=shape).astype("f")
        found = accy.jit(lambda x: x - x.sum(1, keepdims=True))(x)
        np.testing.assert_array_equal(found, x - x.sum(1, keepdims=True))


@pytest.mark.parametrize(("shape", "axis"), [((40, 10), 1), ((5, 1001), 1), ((30, 50), 0)], ids=str)
def test_a_sum_of_one_chosen_term(compiled, shape, axis):
    def function(xp, x, labels):
        gaps = x - x.max(axis, keepdims=True)
        chosen = xp.expand_dims(xp.arange(shape[axis]), axis=1 - axis) == labels
        total = xp.where(chosen, gaps, 0).sum(axis, keepdims=True) + gaps.sum(axis, keepdims=True)
        return x * total

    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, shape).astype("f")
    labels = np.expand_dims(rng.integers(-1, shape[axis], shape[1 - axis]), axis)
    labels.flat[:2] = -1, shape[axis]
    found = compiled(lambda *arrays: function(accy, *arrays), x, labels, donate_argnums=0)
    np.testing.assert_array_equal(found, function(np, x, labels))


@pytest.mark.parametrize("channels", [2, 3, 5, 7])
def test_channels_are_interleaved(compiled, channels):
    x = np.random.default_rng(0).integers(99, size=(2, channels, 101), dtype="i4")
    np.testing.assert_array_equal(compiled(lambda x: x.transpose(0, 2, 1), x), x.transpose(0, 2, 1))


@pytest.mark.parametrize("places", [(0, 9000), (9000, 2**20), (2**20 - 1, 2**20 + 4), (2**20 + 4,)], ids=str)
def test_first_extremes_of_a_long_row(device, places):
    x = np.zeros((2, 2**20 + 5), "f2")
    x[0, places], x[1, places], x[1, 1] = 1, np.nan, np.inf
    np.testing.assert_array_equal(accy.argmax(accy.asarray(x, device=device), axis=1), [places[0]] * 2)


@pytest.mark.parametrize("dtype", ["i1", "f2"])
@pytest.mark.parametrize("start", [1, 2, 3])
def test_narrow_elements_at_any_offset(compiled, dtype, start):
    x = np.random.default_rng(0).integers(99, size=start + 80_000).astype(dtype)
    np.testing.assert_array_equal(compiled(lambda x: -x[start:], x), -x[start:])


@pytest.mark.parametrize("width", [6, 64])
def test_rows_that_collide_are_added(compiled, monkeypatch, width):
    monkeypatch.setattr(indexing, "_MANY_UPDATES", 2**62)  # Leaves the scatter to the fuser.
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(500, size=1201), rng.integers(9, size=(1201, width)).astype("f")
    np.add.at(expected := np.zeros((500, width)), ids, rows)
    np.testing.assert_array_equal(
        compiled(lambda i, x: accy.zeros((500, width)).at[i].add(x), ids, rows), expected
    )


@pytest.mark.parametrize("shape", [(37, 41, 3), (150, 130, 2)], ids=str)
def test_images_with_their_channels_last(compiled, shape):
    def moved(xp, x):
        padded = xp.pad(x, ((2, 1), (1, 3), (0, 0)))
        return padded, xp.concatenate([x, 2 * x[:, 5:]], axis=1), x[:, ::-1] + xp.roll(x, 1, axis=1)

    x = np.random.default_rng(0).normal(size=shape).astype("f")
    for got, expected in zip(compiled(lambda x: moved(accy, x), x), moved(np, x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
@pytest.mark.parametrize("columns", [600, 602])
def test_many_reads_that_skip_elements(compiled, dtype, columns):
    x = np.random.default_rng(0).integers(0, 60, (600, columns)).astype(dtype)

    def function(x):
        return x[::2, ::2] + x[1::2, ::2] + x[::2, 1::2] + x[1::2, 1::2]

    np.testing.assert_array_equal(compiled(function, x), function(x))


@pytest.mark.parametrize(("shape", "index"), [((70, 130), (90,)), ((5, 6, 40), (3, 30))])
def test_columns_are_picked_and_updated_row_by_row(compiled, shape, index):
    rng = np.random.default_rng(0)
    x, columns = rng.integers(9, size=shape).astype("f"), rng.integers(shape[-1], size=index)
    picked, added, placed = x[..., columns] + 1, x.copy(), x.copy()
    np.add.at(added, (..., columns), picked)
    placed[..., columns] = picked

    def all_three(x, columns):
        picked = x[..., columns] + 1
        return picked, x.at[..., columns].add(picked), x.at[..., columns].set(picked)

    np.testing.assert_equal(compiled(all_three, x, columns), (picked, added, placed))


def test_picked_columns_are_not_transposed(planned):
    _, kernels = planned(lambda x, columns: 2 * x[:, columns], (512, 512), accy.spec(accy.int64, (512,)))
    assert {kernel.name for kernel in kernels} == {"map"}


def test_a_long_window_slides(compiled):
    x, taps = (np.random.default_rng(0).integers(-4, 5, n).astype("f") for n in (9001, 141))
    np.testing.assert_array_equal(compiled(accy.convolve, x, taps), np.convolve(x, taps))
    np.testing.assert_array_equal(accy.convolve(x[:142], taps, "valid"), np.convolve(x[:142], taps, "valid"))


@pytest.mark.parametrize("device", ["cuda", "webgpu"], indirect=True)
def test_light_threads_take_several_vectors(device):
    rows, columns = accy.arange(4099, device=device), accy.arange(4111, device=device)
    np.testing.assert_array_equal(
        accy.jit(accy.less)(rows[:, None], columns), ~np.tri(4099, 4111, dtype=bool)
    )
    assert accy.full((4099, 4111), 2, accy.int32, device=device).sum() == 2 * 4099 * 4111


@pytest.mark.parametrize("columns", [9, 17, 131, 4099])
def test_vectors_cross_the_ends_of_rows_of_any_length(device, columns):
    x = np.random.default_rng(0).integers(99, size=(40_000 // columns, columns)).astype("f")
    placed = accy.asarray(x, device=device)
    np.testing.assert_array_equal(placed - placed[0], x - x[0])
    np.testing.assert_array_equal(placed - placed[:, :1], x - x[:, :1])
    np.testing.assert_array_equal(accy.diff(accy.pad(placed, 1)), np.diff(np.pad(x, 1)))


def test_the_rest_of_a_split_sum_stores_no_mask(planned):
    plan, _ = planned(accy.nansum, (2**24 + 77,))
    assert plan.arena_bytes < 2**16
