"""From a Program to something that runs."""

import gc
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from accy.backends import prepared
from accy.backends.device import Device, Executable, Storage
from accy.backends.emitted import Emits
from accy.backends.plan import Plan
from accy.backends.reference import ReferenceDevice, reference_executable
from accy.compiler.cache import cached_plan
from accy.tensor.program import Program


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many objects that last until it ends, and looking among them for cycles is wasted."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def compile_program(
    program: Program, device: Device, donated: Collection[int] = (), constants: Mapping[int, Storage] = {}
) -> Executable:
    """`donated` are the positions of the parameters whose buffers the program may overwrite.

    `constants` are the arguments, by position, that every call will give and that nobody can change.
    """
    if isinstance(device, ReferenceDevice):
        return reference_executable(program)

    def plan() -> Plan:
        from accy.compiler.pipeline import plan_program  # A warm start never needs the compiler.

        return plan_program(program, device.target, donated, constants=constants.keys())

    if isinstance(device, Emits) and not os.environ.get("ACCY_DEBUG"):
        return prepared.load(cached_plan(program, device, (donated, constants), plan), device, constants)
    return prepared.load(plan(), device, constants)
