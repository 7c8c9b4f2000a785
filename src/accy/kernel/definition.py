"""Kernels written as decorated functions with typed parameters."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from accy.base import dtypes
from accy.base.errors import KernelError
from accy.base.location import Location
from accy.kernel import buffers, coverage, syntax
from accy.kernel.builder import Builder, error
from accy.kernel.frontend import inline
from accy.kernel.hardware import Target
from accy.kernel.ir import Constant, For, Kernel
from accy.kernel.schedules import Schedule
from accy.kernel.values import convert
from accy.kernel.verify import verify


class In(buffers.Buffer):
    """Annotates a buffer that the kernel only reads."""


class Out(buffers.Buffer):
    """Annotates a buffer that the kernel writes. It starts as zeros."""


SCALARS = (float, int, bool)


@dataclass(frozen=True, repr=False)
class Definition:
    """A family of kernels: one body, which each target, schedule and set of arguments specialises.

    A parameter annotated `In` or `Out` is a buffer, and one annotated `float`, `int` or `bool` is a run-time
    scalar. For those the methods take anything with a `dtype` and a `shape`, and they become the kernel's
    buffers, in order; a scalar may also be an `ir.Constant`. Any other parameter is a compile-time value.
    """

    function: Callable[..., None]
    schedule: Schedule
    candidates: tuple[Schedule, ...]
    target: str
    version: int
    checked: bool

    def __repr__(self) -> str:
        return f"<kernel {self.target}, version {self.version}>"

    def __hash__(self) -> int:
        return hash(self.function)

    def __call__(self, *arguments: Any) -> NoReturn:
        raise KernelError(f"run a kernel with accy.launch({self.target}, ...); mark a helper with k.inline")

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def roles(self) -> dict[str, Any]:
        """In, Out, one of SCALARS, or None for a compile-time value; by the parameter's name."""
        known = {role.__name__: role for role in (In, Out, *SCALARS)}

        def role(annotation: Any) -> Any:
            written = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
            return known.get(written) if written else annotation if annotation in known.values() else None

        return {name: role(parameter.annotation) for name, parameter in self.signature.parameters.items()}

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The roles of the parameters that a launch takes arguments for."""
        return tuple(role for role in self.roles.values() if role is not Out)

    def bind(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A launch's arguments in order, with defaults filled in."""
        parameters = [x for name, x in self.signature.parameters.items() if self.roles[name] is not Out]
        try:
            bound = self.signature.replace(parameters=parameters).bind(*args, **kwargs)
        except TypeError as problem:
            raise KernelError(
                f"{self.target} takes ({', '.join(x.name for x in parameters)}): {problem}"
            ) from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def scheduled(self, schedule: Schedule) -> Definition:
        if not isinstance(schedule, Schedule):
            raise KernelError(
                f"a schedule is a k.Schedule, such as k.thread_blocks(256), but got {schedule!r}"
            )
        return dataclasses.replace(self, schedule=schedule)

    def schedules(self, target: Target) -> tuple[Schedule, ...]:
        """What tuning may try, with the default first."""
        threads = (None, 128, 256, 512) if target.gpu else (self.schedule.threads,)
        usual = (
            dataclasses.replace(self.schedule, threads=n, unrolled=u) for n in threads for u in (None, 2, 4)
        )
        return tuple(dict.fromkeys([self.schedule, *(self.candidates or usual)]))

    def instantiate(self, target: Target, *arguments: Any, noted: bool = False) -> Kernel:
        """The verified kernel. If `noted`, its accesses say what `accy.kernel.checks` must check."""
        kernel = self._built(target, arguments, noted).kernel()
        verify(kernel, target)
        return kernel

    def overwrites(self, target: Target, *arguments: Any) -> list[bool]:
        """For each `Out`, whether the kernel is sure to write all of it, and to read none."""
        builder = self._built(target, arguments, notes_needs=True, outline=True)
        for level in (builder.outline or {}).values():
            for counter, count in level.items():
                builder.statements = [For(counter, count, tuple(builder.statements))]
        found = coverage.overwritten(builder.kernel())
        return [memory in found for memory in builder.buffers if memory.writable]

    def _built(
        self, target: Target, arguments: Sequence[Any], notes_needs: bool, outline: bool = False
    ) -> Builder:
        if len(arguments) != len(self.roles):
            raise KernelError(f"{self.target} takes {len(self.roles)} arguments, not {len(arguments)}")
        pairs, code = list(zip(self.roles.items(), arguments, strict=True)), self.function.__code__
        wide = any(role in (In, Out) and x.dtype == dtypes.float64 for (_, role), x in pairs)
        with Builder(self.target, target, self.schedule) as builder:
            builder.location = Location(code.co_filename, code.co_firstlineno)
            builder.by_user, builder.products = True, {}
            builder.float = dtypes.float64 if wide else dtypes.float32
            builder.notes_needs, builder.outline = notes_needs, {} if outline else None
            passed = {name: _passed(name, role, x) for (name, role), x in pairs}
            if inline(self.function)(**passed) is not None:
                raise error("a kernel returns nothing; write its results to a k.Out")
        if builder.has_domain and builder.unscheduled_write:
            message = (
                "a kernel with k.parallel, k.tiles or k.rows can write its results only inside that loop"
            )
            raise KernelError(message, builder.unscheduled_write)
        return builder


def _passed(name: str, role: Any, argument: Any) -> Any:
    if role is None:
        return argument
    if isinstance(argument, Constant):
        return convert(convert(argument.value, argument.dtype), role)
    buffer = buffers.parameter(argument.dtype, tuple(argument.shape), role is Out, name)
    return buffer if role in (In, Out) else convert(buffer[()], role)


def define(
    function: Callable[..., None] | None = None,
    *,
    schedule: Schedule | None = None,
    candidates: Iterable[Schedule] = (),
    target: str | None = None,
    version: int = 1,
    checked: bool = True,
) -> Any:
    """Decorates a kernel. `target` and `version` name it in Programs, in the catalog and in tuning tables.

    `schedule` maps its loops to the hardware, and tuning tries `candidates` too. Unless `checked`, real
    devices trust its indices.
    """

    def decorate(function: Callable[..., None]) -> Definition:
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        if not inspect.isfunction(function) or kinds - {
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            inspect.Parameter.KEYWORD_ONLY,
        }:
            raise KernelError(f"k.define takes a function with plain, named parameters, but got {function!r}")
        syntax.file_of(function.__code__)  # Now, before its file can change.
        found = Definition(
            function, Schedule(), tuple(candidates), target or function.__name__, version, checked
        )
        return found if schedule is None else found.scheduled(schedule)

    return decorate(function) if function else decorate
