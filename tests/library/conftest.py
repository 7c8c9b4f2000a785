import dataclasses

import numpy as np
import pytest

import accy
from accy.base import extents
from accy.compiler.pipeline import plan_program
from accy.tensor.node import Type
from accy.tensor.program import record


def loaded(program, device, **changes):
    """A function of NumPy arrays, from whose shapes the program's symbols take their values."""
    # Planning for several cores, however many there are, brings in the schedules that split their work.
    target = dataclasses.replace(device.target, cores=max(8, device.target.cores), **changes)
    executable = device.load(plan_program(program, target))

    def call(*arrays):
        pairs = zip(program.parameters, arrays, strict=True)
        lengths = {n: value for x, array in pairs for n, value in zip(x.shape, array.shape, strict=True)}
        found = executable(list(map(device.upload, arrays)), [lengths[symbol] for symbol in program.symbols])
        return [
            device.download(y, x.dtype, tuple(extents.substitute(n, lengths) for n in x.shape))
            for y, x in zip(found, program.results, strict=True)
        ]

    return call


@pytest.fixture(scope="session", params=["simulator", "cpu", "cuda", "webgpu"])
def compile_op(request, opened):
    """Compiles a function of one node for each kind of device in turn, as a function of one array."""
    device = opened(request.param)

    def compiled(function, dtype, shape):
        call = loaded(record(lambda x: [function(x)], [Type(dtype, shape)]), device)
        return lambda x: call(x)[0]

    return compiled


@pytest.fixture(scope="session", params=["simulator", "plain gpu", "cpu", "plain cpu", "cuda", "webgpu"])
def compiled(request, opened):
    """Compiles a function of arrays for each kind of target in turn, from an example or a spec for each.

    A plain target has no subgroups, wide vectors or optional ops.
    """
    device = opened({"plain gpu": "simulator", "plain cpu": "cpu"}.get(request.param, request.param))
    plain = {"subgroup": 0, "vector_bytes": 16, "vector_registers": 16, "features": frozenset()}

    def compile_for(function, *examples):
        recorded = accy.trace(function, *examples)._recorded
        call = loaded(recorded.program, device, **plain if "plain" in request.param else {})
        return lambda *arrays: call(*map(np.asarray, (*arrays, *recorded.captured)))

    return compile_for


@pytest.fixture
def agrees(compiled):
    """Checks that a compiled function gives just the expected arrays, signs of zeros and NaNs included."""

    def check(function, arrays, *expected, specs=None):
        for found, wanted in zip(compiled(function, *specs or arrays)(*arrays), expected, strict=True):
            wanted = np.asarray(wanted)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (found, wanted)))

    return check


@pytest.fixture(scope="session", params=["simulator", "cpu", "cuda", "webgpu"])
def kernels(request, opened):
    """The name of each device that runs kernels, in turn."""
    opened(request.param)
    return request.param
