import shutil
import subprocess
import zlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import accy
from accy.backends import get_device
from accy.base.errors import DeviceError

WEBGPU_SHARES = {"random_programs": 1, "cli": 0, "examples": 0}
"""The folders where it is not one test in five."""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the wide sweeps too")


def pytest_generate_tests(metafunc):
    """A set's order differs between processes, and workers that collect different orders end the run."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        assert not isinstance(mark.args[1], set | frozenset), f"sort the values of {mark.args[0]}"


def pytest_collection_modifyitems(config, items):
    """A software driver is slow, so only a share of the tests runs on WebGPU unless they are asked for."""

    def runs(item):
        if not hasattr(item, "callspec") or "webgpu" not in map(str, item.callspec.params.values()):
            return True
        one_in = WEBGPU_SHARES.get(item.path.parent.name, 5)
        return one_in and zlib.crc32(item.name.encode()) % one_in == 0

    if not config.getoption("--thorough") and "webgpu" not in config.getoption("keyword"):
        items[:] = filter(runs, items)


@pytest.fixture(scope="session", autouse=True)
def fresh_plans():
    """Tests patch the compiler, so their plans are pickled as usual but never come from the disk."""
    with mock.patch("accy.compiler.cache.cache", SimpleNamespace(cached=lambda key, build: build())):
        yield


@pytest.fixture(autouse=True)
def same_draws(request):
    """A module's generator starts afresh, so that a test's data do not depend on which tests ran before."""
    for value in vars(request.module).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = np.random.PCG64(0).state


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session")
def opened():
    """Gives the Device of a name. One that this machine lacks is skipped, with the reason."""

    def open_or_skip(name):
        try:
            return get_device(name)
        except DeviceError as error:
            pytest.skip(f"needs {name}: {error.args[0]}")

    return open_or_skip


@pytest.fixture(scope="session", params=["reference", "cpu", "cuda", "webgpu"])
def device(request, opened):
    """The name of each device in turn."""
    return opened(request.param).name


@pytest.fixture
def matches(device):
    """Checks a function of random float32 arrays of the given shapes against its `meaning` in NumPy.

    The value is compared in float64, and each operand's gradient with a central difference.
    """

    def check(function, meaning, *shapes, tolerance=1e-5):
        rng = np.random.default_rng(0)
        arrays = [rng.normal(size=shape).astype(np.float32).astype(float) for shape in shapes]
        expected = meaning(*arrays)
        cotangent = rng.normal(size=expected.shape).astype(np.float32)

        def both(*operands):
            value, backward = accy.vjp(function, *operands)
            return value, backward(cotangent)

        value, gradients = accy.jit(both)(*(accy.asarray(x, accy.float32, device) for x in arrays))
        assert (value.shape, value.dtype) == (expected.shape, accy.float32)
        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-5)
        for at, gradient in enumerate(gradients):
            step = 1e-6 * rng.normal(size=gradient.shape)
            up, down = (meaning(*arrays[:at], arrays[at] + way, *arrays[at + 1 :]) for way in (step, -step))
            terms = np.asarray(gradient) * step
            assert np.sum((up - down) / 2 * cotangent) == pytest.approx(
                terms.sum(), abs=tolerance * abs(terms).sum()
            )

    return check


@pytest.fixture(scope="session")
def card(opened):
    """The cuda Device."""
    return opened("cuda")


@pytest.fixture
def assemble(tmp_path):
    """Gives a Kernel's PTX for an architecture. Where there is a `ptxas`, that must accept it."""
    from accy.backends.cuda.emitter import emit

    def check(kernel, architecture):
        ptx = emit(kernel, architecture).ptx().decode()
        assert f".target {architecture.processor}" in ptx
        if ptxas := shutil.which("ptxas"):
            command = [
                ptxas,
                "-arch",
                architecture.processor,
                "-o",
                tmp_path / "cubin",
                tmp_path / "kernel.ptx",
            ]
            (tmp_path / "kernel.ptx").write_text(ptx)
            finished = subprocess.run(command, capture_output=True, text=True)
            assert (finished.returncode, finished.stderr) == (0, "")
        return ptx

    return check
