"""Shared loops under every kind of schedule, against NumPy."""

import math

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.cuda.architecture import H100

rng = np.random.default_rng(0)

SCHEDULES = [
    k.Schedule(),
    k.thread_blocks(96).vectorize(4).unroll(2),
    k.thread_blocks(32).split(5, 24).vectorize(2),
    k.Schedule().split(2, 3, 64).vectorize(1),
]


@k.define
def numbered(out: k.Out, x: k.In):
    for at in k.parallel(*out.shape):
        out.atomic("add", at, x[at] + 1)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize("shape", [(1,), (2051,), (37, 44), (3, 7, 67), (4, 0)], ids=str)
def test_each_point_runs_once(launch, schedule, shape):
    x = rng.integers(100, size=shape, dtype=np.int32)
    np.testing.assert_array_equal(launch(numbered.scheduled(schedule), x, x), x + 1)


@pytest.mark.parametrize(("lanes", "unrolled"), [(1, 3), (2, 3), (8, 7)])
def test_a_sum_takes_every_lane_of_an_odd_number(launch, lanes, unrolled):
    @k.define(schedule=k.Schedule(lanes=lanes, unrolled=unrolled))
    def row_sums(out: k.Out, x: k.In):
        for i, row in k.rows(*x.shape):
            out[i] = sum(x[i, j] for j in row)

    x = rng.integers(100, size=(3, 300))
    np.testing.assert_array_equal(launch(row_sums, x[:, 0], x), x.sum(1))


def test_a_hash_of_a_counter_wraps(launch):
    def hashed(i):
        mixed = (i * 1103515245 + 12345) * 6364136223846793005
        return mixed % 7 + mixed // 2**33 + (mixed < 0) + math.prod([i] * 9) % 11

    @k.define
    def hashes(out: k.Out):
        for i in k.parallel(out.shape[0]):
            out[i] = hashed(i)

    np.testing.assert_array_equal(launch(hashes, np.arange(300)), hashed(np.arange(300)))


@k.define
def turned(out: k.Out, x: k.In):
    for i, j in k.parallel(*x.shape):
        out[j, i] = x[i, j] + i


@k.define
def turned_in_tiles(out: k.Out, x: k.In):
    for rows, columns in k.tiles(*x.shape):
        tile = k.staged(x, rows, columns)
        for j, i in k.together(columns, rows):
            out[j, i] = tile[i, j] + i


@pytest.mark.parametrize(
    "kernel", [turned, turned_in_tiles, turned_in_tiles.scheduled(SCHEDULES[1])], ids=repr
)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((150, 37), "float32"), ((64, 160), "int64"), ((33, 70), "uint8")]
)
def test_transposing_loads_and_stores(launch, kernel, shape, dtype):
    x = rng.integers(50, size=shape).astype(dtype)
    np.testing.assert_array_equal(launch(kernel, x.T, x), x.T + np.arange(shape[0]))


@k.define
def statistics(out: k.Out, calls: k.Out, x: k.In):
    for i, row in k.rows(*x.shape):
        out[i, 0] = sum(x[i, j] for j in row)
        out[i, 1] = max(x[i, j] for j in row) - min(x[i, j] for j in row)
        out[i, 2] = sum(1 for j in row if x[i, j] > 0)
        out[i, 3] = any(x[i, j] > 2 for j in row) + 2 * all(x[i, j] > -2 for j in row)
        out[i, 4] = sum(sum(x[i, j] * n for n in range(3)) for j in row)
        for _ in range(2):
            out[i, 5] += k.reduce((x[i, j] for j in k.together(1)), "multiply")
        calls.atomic("add", 0, calls.atomic("add", 1 + i, 1) + 1)


@pytest.mark.parametrize("schedule", SCHEDULES[:2], ids=repr)
@pytest.mark.parametrize("columns", [1, 45, 1000])
def test_a_block_totals_its_loops_and_writes_once(launch, schedule, columns):
    x = rng.normal(size=(3, columns))
    out, calls = launch(statistics.scheduled(schedule), (np.zeros((3, 6)), np.zeros(4, np.int32)), x)
    truths = (x > 2).any(1) + 2 * (x > -2).all(1)
    expected = [x.sum(1), np.ptp(x, 1), (x > 0).sum(1), truths, 3 * x.sum(1), 2 * x[:, 0]]
    np.testing.assert_allclose(out.T, expected, atol=1e-11)
    np.testing.assert_array_equal(calls, [3, 1, 1, 1])


@pytest.mark.parametrize("rows", [2, 125])
def test_a_block_sees_what_its_loops_wrote(launch, rows):
    @k.define
    def smoothed(out: k.Out, x: k.In):
        for i, row in k.rows(*x.shape):
            now, then = k.shared(x.shape[1], x.dtype), k.zeros(x.shape[1], x.dtype)
            for j in row:
                now[j] = x[i, j]
            for _ in range(3):
                for j in row:
                    then[j] += now[(j + 1) % x.shape[1]]
                for j in row:
                    now[j] = then[x.shape[1] - 1 - j]
            for j in row:
                out[i, j] = now[j]

    x = rng.integers(9, size=(rows, 300))
    now, then = x, 0
    for _ in range(3):
        then = then + np.roll(now, -1, 1)
        now = then[:, ::-1]
    np.testing.assert_array_equal(launch(smoothed, x, x), now)


def test_half_precision_totals_are_kept_in_float32(launch):
    @k.define
    def total(out: k.Out, x: k.In):
        for part in k.rows(x.shape[0]):
            out[()] = sum(x[i] for i in part)

    assert launch(total, np.float32(0), np.ones(70_000, np.float16)) == 70_000


@k.define
def sharing_a_total(out: k.Out):
    total = 0
    for i in k.parallel(8):
        total += i  # must be independent


@k.define
def sharing_an_array(out: k.Out):
    own = k.local(1, out.dtype)
    for i in k.parallel(8):
        own[0] = i  # must be independent


@k.define
def leaving_early(out: k.Out):
    for i in k.parallel(8):  # only by continue
        if i > 2:
            break


@k.define
def nesting_grids(out: k.Out):
    for _ in k.parallel(8):
        for j in k.parallel(8):  # one grid
            out[j] = 1


@k.define
def waiting_in_a_shared_loop(out: k.Out):
    for _ in k.parallel(8):
        k.barrier()  # cannot hold a barrier


@k.define
def stating_threads_too(out: k.Out):
    for _ in k.tiles(8):
        k.threads(8)  # cannot state its threads


@k.define
def writing_outside_the_loop(out: k.Out):
    for i in k.parallel(8):
        out[i] = 1
    out.atomic("add", 0, 1)  # only inside


@k.define
def sizing_the_grid_by_data(out: k.Out):
    for i in k.parallel(int(out[0])):  # not on data
        out[i] = 1


@pytest.mark.parametrize(
    "kernel",
    [
        sharing_a_total,
        sharing_an_array,
        leaving_early,
        nesting_grids,
        waiting_in_a_shared_loop,
        stating_threads_too,
        writing_outside_the_loop,
        sizing_the_grid_by_data,
    ],
    ids=repr,
)
def test_mistakes_are_named_at_their_line(kernel, raises_at_comment):
    with raises_at_comment(kernel):
        accy.launch(kernel, np.zeros(8))


@pytest.mark.parametrize("fields", [{"threads": 0}, {"threads": 2048}, {"lanes": 3}, {"tile": (4, -1)}])
def test_a_bad_schedule_is_refused(fields):
    with pytest.raises(accy.KernelError, match="a schedule's"):
        k.Schedule(**fields)


def test_a_gpu_moves_whole_vectors(assemble):
    x = accy.spec("float32", (4096, 4096))
    ptx = assemble(turned_in_tiles.instantiate(H100.target, x, x), H100)
    assert "ld.global.nc.v" in ptx and "st.global.v" in ptx
