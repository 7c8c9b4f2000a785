"""Kernels written as decorated functions with typed parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accy.base.errors import KernelError
from accy.kernel import buffers
from accy.kernel.builder import Builder
from accy.kernel.frontend import inline
from accy.kernel.hardware import Target
from accy.kernel.ir import Kernel
from accy.kernel.schedules import Schedule


class In(buffers.Buffer):
    """Annotates a buffer that the kernel only reads."""


class Out(buffers.Buffer):
    """Annotates a buffer that the kernel writes."""


@dataclass(frozen=True)
class Definition:
    function: Callable[..., None]
    schedule: Schedule | None

    def instantiate(self, target: Target, *arguments: Any) -> Kernel:
        """The kernel for one target and one set of types.

        Parameters annotated `In` or `Out` take anything with a `dtype` and a `shape`, and become the
        kernel's buffers, in order. So do `float`, `int` and `bool`, which are run-time scalars and take a
        0-d type. Any other parameter is a compile-time value.
        """
        parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        if len(arguments) != len(parameters):
            raise KernelError(
                f"{self.function.__name__} takes {len(parameters)} arguments, not {len(arguments)}"
            )
        with Builder(self.function.__name__, target, self.schedule) as builder:
            inline(self.function)(*map(_passed, parameters, arguments))
        return builder.kernel()


def _passed(parameter: inspect.Parameter, argument: Any) -> Any:
    role = parameter.annotation
    if role not in (In, Out, float, int, bool):
        return argument
    buffer = buffers.parameter(argument.dtype, tuple(argument.shape), role is Out, parameter.name)
    return buffer if role in (In, Out) else buffer[()]


def define(function: Callable[..., None] | None = None, *, schedule: Schedule | None = None) -> Any:
    """Decorates a kernel. `schedule` maps its `parallel` loop to the hardware."""
    return Definition(function, schedule) if function else lambda function: Definition(function, schedule)
