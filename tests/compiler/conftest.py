import pytest

import accy
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Launch, walk
from accy.compiler.pipeline import plan_program
from accy.kernel.hardware import Target

TARGETS = {
    "cpu": Target(False, 8, 64, 2**20, vector_registers=32, features=frozenset({"fma"})),
    "gpu": H100.target,
}


@pytest.fixture(params=TARGETS)
def planned(request):
    """Plans a function of float32 arrays (or of specs) for each kind of target: the Plan and its kernels."""

    def plan(function, *shapes, donated=()):
        specs = [accy.spec(accy.float32, x) if isinstance(x, tuple) else x for x in shapes]
        found = plan_program(accy.trace(function, *specs)._recorded.program, TARGETS[request.param], donated)
        return found, [step.kernel for step in walk(found.steps) if isinstance(step, Launch)]

    return plan


@pytest.fixture(params=["cpu", "simulator", "cuda", "webgpu"])
def compiled(request, opened):
    """Runs a function under jit on each device that has a compiler, and gives NumPy arrays."""
    opened(request.param)

    def run(function, *arrays, **options):
        placed = [accy.asarray(x, device=request.param) for x in arrays]
        return accy.tree.map(lambda x: x.__array__(), accy.jit(function, **options)(*placed))

    return run
