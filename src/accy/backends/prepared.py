"""Runs a Plan whose last arguments are prepared from constants. Plans that need the same share one copy."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accy.backends.device import Device, Executable, NativeCall, Storage
from accy.backends.plan import Plan


@dataclass(frozen=True, eq=False)
class _Prepared:
    storage: Storage
    sources: list[Storage]
    """Held so that no other Storage can take their identities."""


_shared: weakref.WeakValueDictionary[Any, _Prepared] = weakref.WeakValueDictionary()


def load(plan: Plan, device: Device, constants: Mapping[int, Storage]) -> Executable:
    """`constants` are the arguments, by position, that every call will give."""
    loaded, prepared = functools.cache(device.load), []
    for text, own_plan, positions in plan.preparations:
        sources = [constants[at] for at in positions]
        if not (found := _shared.get(key := (text, *map(id, sources)))):
            found = _shared[key] = _Prepared(loaded(own_plan)(sources, ())[0], sources)
        prepared.append(found)
    return _WithPrepared(device.load(plan), prepared) if prepared else device.load(plan)


@dataclass(frozen=True)
class _WithPrepared:
    executable: Executable
    prepared: list[_Prepared]

    def __call__(self, arguments: Sequence[Storage], lengths: Sequence[int]) -> list[Storage]:
        return self.executable([*arguments, *(x.storage for x in self.prepared)], lengths)

    def native(self, lengths: Sequence[int]) -> NativeCall | None:
        call = hasattr(self.executable, "native") and self.executable.native(lengths)
        held = (itertools.repeat(x.storage).__next__ for x in self.prepared)
        return call._replace(allocators=(*held, *call.allocators)) if call else None
