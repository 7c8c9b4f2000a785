"""From a Program to something that runs."""

from collections.abc import Collection

from accy.backends.device import Device, Executable
from accy.backends.reference import ReferenceDevice, reference_executable
from accy.compiler.pipeline import plan_program
from accy.tensor.program import Program


def compile_program(program: Program, device: Device, donated: Collection[int] = ()) -> Executable:
    """`donated` are the positions of the parameters whose buffers the program may overwrite."""
    if isinstance(device, ReferenceDevice):
        return reference_executable(program)
    return device.load(plan_program(program, device.target, donated))
