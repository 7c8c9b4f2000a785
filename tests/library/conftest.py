import dataclasses

import numpy as np
import pytest

import accy
from accy.backends import get_device
from accy.base import extents
from accy.base.errors import DeviceError
from accy.compiler.pipeline import plan_program
from accy.tensor.node import Type
from accy.tensor.program import record


@pytest.fixture(scope="session", params=["simulator", "cpu", "cuda"])
def compile_op(request):
    """Compiles a function of one node for each kind of device in turn, as a function of one array.

    Its shape may hold symbols, which take their values from the array.
    """
    try:
        device = get_device(request.param)
    except DeviceError as error:
        pytest.skip(f"needs {request.param}: {error.args[0]}")
    # Planning for several cores, however many there are, brings in the schedules that split their work.
    target = dataclasses.replace(device.target, cores=max(8, device.target.cores))

    def compiled(function, dtype, shape):
        program = record(lambda x: [function(x)], [Type(dtype, shape)])
        executable, (result,) = device.load(plan_program(program, target)), program.results

        def call(x):
            lengths = dict(zip(shape, x.shape, strict=True))
            (found,) = executable([device.upload(x)], [lengths[symbol] for symbol in program.symbols])
            return device.download(
                found, result.dtype, tuple(extents.substitute(n, lengths) for n in result.shape)
            )

        return call

    return compiled


@pytest.fixture(scope="session", params=["simulator", "plain gpu", "cpu", "plain cpu", "cuda"])
def compiled(request):
    """Compiles a function of arrays for each kind of target in turn, as a function of NumPy arrays.

    It takes an example or a spec for each. A plain target has no subgroups, wide vectors or optional ops.
    """
    name = request.param
    try:
        device = get_device({"plain gpu": "simulator", "plain cpu": "cpu"}.get(name, name))
    except DeviceError as error:
        pytest.skip(f"needs {name}: {error.args[0]}")
    target = dataclasses.replace(device.target, cores=max(8, device.target.cores))
    if name.startswith("plain"):
        target = dataclasses.replace(
            target, subgroup=0, vector_bytes=16, vector_registers=16, features=frozenset()
        )

    def compile_for(function, *examples):
        recorded = accy.trace(function, *examples)._recorded
        program = recorded.program
        executable = device.load(plan_program(program, target))

        def call(*arrays):
            shapes = [(x.shape, array.shape) for x, array in zip(program.parameters, arrays, strict=False)]
            lengths = {n: value for pair in shapes for n, value in zip(*pair, strict=True)}
            given = [device.upload(np.asarray(x)) for x in (*arrays, *recorded.captured)]
            found = executable(given, [lengths[symbol] for symbol in program.symbols])
            return [
                device.download(y, x.dtype, tuple(extents.substitute(n, lengths) for n in x.shape))
                for y, x in zip(found, program.results, strict=True)
            ]

        return call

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


@pytest.fixture(scope="session", params=["simulator", "cpu", "cuda"])
def kernels(request):
    """The name of each device that runs kernels, in turn."""
    try:
        get_device(request.param)
    except DeviceError as error:
        pytest.skip(f"needs {request.param}: {error.args[0]}")
    return request.param
