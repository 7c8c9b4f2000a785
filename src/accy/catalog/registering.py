"""Adding a user's kernel to the catalog, and taking it out again."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from accy.array.dispatch import forget_compiled
from accy.base import dtypes
from accy.base.errors import DeviceError, DTypeError, KernelError, LengthNeededError, ShapeError
from accy.catalog.generated import traced
from accy.catalog.lookup import Entry, entry_of, family_for, find, is_well_formed, normalized
from accy.kernel.definition import Definition, Out
from accy.kernel.hardware import Target
from accy.library import claims, custom, registry
from accy.library.family import ANYWHERE, Descriptor, Query
from accy.library.registry import Registration
from accy.tensor.node import Node
from accy.tensor.program import record
from accy.transforms import rules


def register(
    query: Query | type[Query],
    kernel: Definition | Callable[..., Any],
    /,
    *,
    target: str | None = None,
    version: int | None = None,
    devices: str | Sequence[str] = ANYWHERE,
    **fields: Any,
) -> Entry:
    """Makes the compiler use `kernel` for one query, or for all of a type that have the given `fields`.

    `kernel` writes the query's `results` and reads its `operands`: it is a kernel of `accy.kernel`, or a
    function of arrays that may launch several. A parameter called `query` gets the query. Of the kernels
    that match, the one with the most fields is used, and among those the latest.
    """
    family = family_for(query if isinstance(query, type) else type(query))
    names = [field.name for field in dataclasses.fields(family.query) if field.compare]  # type: ignore[arg-type]
    if unknown := fields.keys() - names:
        raise DTypeError(f"{family.query.__name__} has the fields {', '.join(names)}, but got {min(unknown)}")
    given = {} if isinstance(query, type) else {name: getattr(query, name) for name in names}
    fields = normalized(given | fields)
    if "function" in fields and fields["function"] not in family.ops:
        raise DTypeError(
            f"{family.name} has the functions {', '.join(family.ops)}, but got {fields['function']!r}"
        )
    if given and not is_well_formed(family.query(**fields)):
        raise DTypeError(f"no op is ever posed as {query}, so a kernel for it would never run")
    devices = (devices,) if isinstance(devices, str) else tuple(devices)
    if not devices or not {*devices} <= {*ANYWHERE}:
        raise DeviceError(f"a kernel's devices are among {ANYWHERE}, but got {devices}")

    descriptor = _described(kernel, target, version)
    descriptor = dataclasses.replace(
        descriptor, devices=devices, dtypes={fields["dtype"]} if "dtype" in fields else dtypes.ALL
    )
    if (taken := find(descriptor.target)) and not taken.registered:
        raise KernelError(f"{descriptor.target!r} is a kernel of accy's own; give yours another `target`")
    entry = Registration(family, fields, descriptor, functools.partial(_needs_lengths, kernel))
    _replace_all([entry, *(other for other in registry.registered if not _is_renewed(other, entry))])
    return entry_of(family, descriptor)


def unregister(entry: Entry) -> None:
    """Takes out the registered kernels that have the name and version of `entry`."""
    name = entry.target, entry.version
    kept = [e for e in registry.registered if (e.descriptor.target, e.descriptor.version) != name]
    if len(kept) == len(registry.registered):
        raise KernelError(f"version {entry.version} of {entry.target!r} is not a registered kernel")
    _replace_all(kept)


def _replace_all(entries: Iterable[Registration]) -> None:
    registry.registered[:] = sorted(entries, key=lambda entry: -len(entry.fields))
    rules.keeps_whole[:] = [claims.may_be_registered] if registry.registered else []
    forget_compiled()


def _is_renewed(old: Registration, new: Registration) -> bool:
    """Whether they come from the same line of a notebook, run again."""
    a, b = (
        (e.family.name, repr(e.fields), e.descriptor.target, e.descriptor.version, e.descriptor.devices)
        for e in (old, new)
    )
    return a == b


def _described(kernel: Any, target: str | None, version: int | None) -> Descriptor:
    schedules: Callable[..., Iterable[Any]]
    if isinstance(kernel, Definition):
        target, version = target or kernel.target, kernel.version if version is None else version
        schedules, expand = (
            lambda _, hardware: kernel.schedules(hardware),
            functools.partial(_launched, kernel),
        )
    elif callable(kernel):
        target, version = target or getattr(kernel, "__name__", None), 1 if version is None else version
        schedules, expand = lambda *_: ["traced"], functools.partial(_called, kernel, target)
    else:
        raise DTypeError(f"register needs a query and then a kernel or a function, but got {kernel!r}")
    if not isinstance(target, str) or type(version) is not int or version < 0:
        raise DTypeError(f"a kernel needs a name and a whole version, but got {target=} and {version=}")
    return Descriptor(target, version, (), schedules, expand)


def _needs_lengths(kernel: Any, query: Query) -> bool:
    """A function may do anything with its arrays' lengths. A kernel says so if it needs one."""
    if not isinstance(kernel, Definition):
        return True
    try:
        record(functools.partial(_launched, kernel, query, kernel.schedule, None), query.operands)
    except LengthNeededError:
        return True
    return False


def _launched(
    kernel: Definition, query: Query, schedule: Any, _: Target | None, *operands: Node
) -> list[Node]:
    inputs = [name for name, role in kernel.roles.items() if role is not Out]
    arguments: list[Any] = list(operands)
    if "query" in inputs:
        arguments.insert(inputs.index("query"), query)
    if (len(inputs), len(kernel.roles) - len(inputs)) != (len(arguments), len(query.results)):
        raise KernelError(
            f"{kernel.target} is registered for {query}, so it must write ({_listed(query.results)}) "
            f"and read ({_listed(query.operands)}), but it takes ({_listed(kernel.roles)})"
        )
    fixed = dataclasses.replace(kernel.scheduled(schedule), candidates=(schedule,))
    return custom.call(fixed, query.results, *arguments)


def _called(function: Callable[..., Any], name: Any, query: Query, *arguments: Any) -> list[Node]:
    results = traced(function, query, *arguments)
    if tuple(x.type for x in results) != query.results:
        raise ShapeError(
            f"{name} is registered for {query}, so it must return ({_listed(query.results)}), "
            f"but gave ({_listed(x.type for x in results)})"
        )
    return results


def _listed(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))
