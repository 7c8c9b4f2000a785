import inspect
import re

import numpy as np
import pytest

import accy
from accy.backends.plan import Launch, Plan, Slot
from accy.base.errors import KernelError


@pytest.fixture(scope="session", params=["simulator", "cpu", "cuda", "webgpu"])
def hardware(request, opened):
    """Each kind of device that runs kernels, in turn."""
    return opened(request.param)


@pytest.fixture(scope="session")
def launch(hardware):
    """`accy.launch` under `jit` on each kind of device, from NumPy arguments to NumPy results."""

    def launch(kernel, out, *arrays, **constants):
        with accy.default_device(hardware):
            results = accy.jit(lambda *arrays: accy.launch(kernel, out, *arrays, **constants))(*arrays)
        return accy.tree.map(np.asarray, results)

    return launch


@pytest.fixture(scope="session")
def run(hardware):
    """Runs a kernel in place on each kind of device, and gives what its first buffer then holds."""
    device = hardware

    def run(definition, *arguments):
        kernel = definition.instantiate(device.target, *arguments)
        arrays = [np.asarray(x) for x in arguments if isinstance(x, np.ndarray | np.generic)]
        slots = tuple(Slot("argument", position) for position in range(len(arrays)))
        plan = Plan((), len(arrays), (), (), (), 0, (Launch(kernel, slots),), slots[:1])
        (result,) = device.load(plan)([device.upload(x) for x in arrays], [])
        return device.download(result, arrays[0].dtype, arrays[0].shape)

    return run


@pytest.fixture
def raises_at_comment():
    """Expects an error at the one line of a function that has a comment, which its message must match."""

    def raises(function, error=KernelError):
        function = getattr(function, "function", function)
        lines, first = inspect.getsourcelines(function)
        ((number, line),) = ((number, line) for number, line in enumerate(lines, first) if "#" in line)
        place = re.escape(f"{inspect.getfile(function)}:{number}")
        return pytest.raises(error, match=f"{line.partition('# ')[2].strip()}.*\n  at {place}$")

    return raises
