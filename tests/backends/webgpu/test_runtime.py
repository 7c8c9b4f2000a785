"""Plans on a WebGPU queue, within its adapter's limits."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy.base.errors import BoundsError, DeviceError

rng = np.random.default_rng(0)


def test_a_grid_is_folded_into_rows(pretend):
    pretend(blocks_across=7)
    count = accy.jit(lambda x: x + 1, donate_argnums=0, dynamic=True)
    for length in (5, 7 * 1024, 23 * 256 + 1):
        np.testing.assert_array_equal(count(accy.arange(length)), np.arange(length) + 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_more_buffers_than_can_be_bound(pretend, dynamic):
    pretend(buffers=8)
    arrays = [rng.integers(9, size=37).astype(("int8", "float32")[n % 2]) for n in range(20)]

    def several(arrays, at):
        total = sum(x[at] for x in arrays)
        return [total + x for x in arrays[:9]]

    function, at = accy.jit(several, dynamic=dynamic), rng.permutation(37)
    np.testing.assert_array_equal(function(arrays, at), several(arrays, at))
    with pytest.raises(BoundsError):
        accy.block_until_ready(function(arrays, at + 1))


def test_a_failed_check_ends_a_loop_and_is_raised_once():
    walk = accy.jit(
        lambda x: accy.while_loop(lambda s: s[1].sum() != 0, lambda s: (s[0] + 1, x * x[s[0]]), (0, x))[0]
    )
    with pytest.raises(BoundsError):
        int(walk(accy.ones(5000)))
    assert walk(accy.ones(5000).at[3].set(0)) == 4


def test_loops_span_many_batches():
    x = rng.integers(9, size=(300, 70)).astype(np.int32)
    step = accy.jit(lambda x: accy.scan(lambda c, row: (accy.roll(c, 1) + row, c.max()), x[0], x))
    with accy.default_device("reference"):
        expected = step(x)
    for found, wanted in zip(step(x), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_long_loop_is_right_or_raises(webgpu):
    count = accy.jit(lambda x: accy.scan(lambda c, _: (c * 3 % 1000003, None), x, length=100_000)[0])
    if webgpu.cut_short:
        with pytest.raises(DeviceError, match="65,535 steps"):
            int(count(accy.asarray(1)))
    else:
        assert count(accy.asarray(1)) == pow(3, 100_000, 1000003)


def test_an_upload_waits_for_earlier_uses_of_its_buffer():
    doubled = [accy.asarray(np.full(999, n, np.int8)) * 2 for n in range(9)]
    assert [x.tolist() for x in doubled] == [[2 * n] * 999 for n in range(9)]


def test_memory_is_reused_and_donated():
    x, step = accy.zeros(123_456), accy.jit(lambda x: x + 1, donate_argnums=0)
    address = x._data.address
    assert step(x)._data.address == address
    assert accy.asarray(np.zeros(123_000, np.float32))._data.address == address


def test_an_array_larger_than_a_buffer():
    with pytest.raises(MemoryError, match="holds at most"):
        accy.zeros(2**33)
    assert accy.ones(3).sum() == 3


def test_idle_memory_is_given_back_before_running_out(webgpu, monkeypatch):
    queue, wgpu = webgpu.queue, sys.modules["wgpu"]
    create = queue._device.create_buffer
    queue._release_idle()
    room = sum(buffer.size for buffer in queue._buffers.values()) + 10 * 2**20

    def scarce(size, usage):
        if "STORAGE" in usage and size + sum(buffer.size for buffer in queue._buffers.values()) > room:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        return create(size=size, usage=usage)

    monkeypatch.setattr(queue._device, "create_buffer", scarce)
    assert accy.ones(2**21).sum() == 2**21
    kept = accy.ones(3 * 2**19)
    with pytest.raises(MemoryError, match="Not enough memory"):
        accy.ones(2**21)
    assert kept.sum() == 3 * 2**19


def test_threads_share_the_queue():
    def work(n):
        return [float((accy.asarray(np.full(50, n + turn, np.float32)) * 2).sum()) for turn in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[100 * (n + turn) for turn in range(10)] for n in range(4)]


def test_memory_is_copied_to_other_libraries_but_not_shared():
    x = accy.arange(5)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), range(5))
    np.testing.assert_array_equal(accy.from_dlpack(np.arange(5), device="webgpu") + x, range(0, 10, 2))
    with pytest.raises(BufferError, match="cannot share"):
        np.from_dlpack(x)
    with pytest.raises(ValueError, match="copy=False"):
        accy.asarray(np.arange(5), copy=False)


def test_the_device_is_listed():
    assert "webgpu" in accy.devices()
