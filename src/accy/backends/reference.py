"""The "reference" device, which evaluates Programs in NumPy as they are, with no compiler in between."""

from collections.abc import Sequence
from typing import NoReturn

from accy.backends.device import Device, Executable, Storage
from accy.backends.host import HostMemory, view
from accy.base.errors import DeviceError
from accy.tensor.program import Program
from accy.tensor.reference import Reference


class ReferenceDevice(HostMemory):
    name = "reference"

    @property
    def target(self) -> NoReturn:
        raise DeviceError('the "reference" device runs no kernels; use "simulator" to run them in NumPy')

    def load(self, plan: object) -> NoReturn:
        raise DeviceError('the "reference" device runs Programs, not compiled plans')


def open_device(ordinal: int) -> Device:
    return ReferenceDevice()


def reference_executable(program: Program) -> Executable:
    def execute(storages: Sequence[Storage], values: Sequence[int]) -> list[Storage]:
        reference = Reference(dict(zip(program.symbols, values, strict=True)))
        arguments = [
            view(storage, x.dtype, reference.known(x.shape))
            for storage, x in zip(storages, program.parameters, strict=True)
        ]
        return [HostMemory().upload(result) for result in reference.run(program, arguments)]

    return execute
