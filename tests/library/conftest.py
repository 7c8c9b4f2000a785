import dataclasses

import pytest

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
