"""Looking kernels up: all of them, one by name, or the best for a query."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import accy
from accy.array.context import as_device, as_dtype
from accy.array.core import Array, node_of, wrap
from accy.backends.device import Device
from accy.base import extents
from accy.base.errors import DTypeError, ShapeError
from accy.catalog.generated import GENERATED
from accy.library import catalog, registry
from accy.library.catalog import Choice
from accy.library.family import Descriptor, Family, Query


@dataclass(frozen=True)
class Entry:
    """A kernel of the catalog."""

    family: str
    target: str
    """Its name."""
    version: int
    dtypes: tuple[np.dtype, ...]
    devices: tuple[str, ...]
    """Among "cpu" and "gpu"."""
    registered: bool
    """Whether it is a user's."""


@dataclass(frozen=True)
class Selection(Entry):
    """An Entry that answers `query`. Call it on arrays of the types `query.operands`."""

    query: Query
    schedule: Any
    _choice: Choice = dataclasses.field(repr=False, compare=False)
    _device: Device = dataclasses.field(repr=False)

    @property
    def schedules(self) -> list[Any]:
        """The candidates that tuning tries, the default first."""
        return [choice.schedule for choice in self._choice.candidates(self._device.target)]

    def __call__(self, *operands: Any) -> Any:
        arrays = [accy.asarray(x, device=self._device) for x in operands]
        if tuple(x._form.type for x in arrays) != self.query.operands:
            wanted, given = (
                ", ".join(map(str, xs)) for xs in (self.query.operands, [x._form for x in arrays])
            )
            raise ShapeError(f"{self.target} takes ({wanted}) for {self.query}, but got ({given})")
        return self._compiled(*arrays)

    @functools.cached_property
    def _compiled(self) -> Any:
        def run(*arrays: Array) -> Any:
            nodes = self._choice.expand(self._device.target, list(map(node_of, arrays)))
            results = tuple(map(wrap, catalog.reshaped(nodes, self.query.results)))
            return results[0] if len(results) == 1 else results

        return accy.jit(run)


def entry_of(family: Family, descriptor: Descriptor) -> Entry:
    dtypes = tuple(
        sorted(descriptor.dtypes, key=lambda dtype: (dtype.name.rstrip("0123456789"), dtype.itemsize))
    )
    registered = any(entry.descriptor is descriptor for entry in registry.registered)
    return Entry(
        family.name, descriptor.target, descriptor.version, dtypes, tuple(descriptor.devices), registered
    )


def built_in(family: Family) -> list[Descriptor]:
    return [*family.descriptors, *filter(None, [GENERATED.get(family.query)])]


def entries() -> list[Entry]:
    """Every kernel, by family. Within a family they are in order of preference."""
    return [
        entry_of(family, descriptor)
        for family in catalog.FAMILIES
        for descriptor in [e.descriptor for e in registry.registered if e.family is family] + built_in(family)
    ]


def find(target: str, version: int | None = None) -> Entry | None:
    """The kernel with this name and version, by default its newest. None if there is none."""
    found = [entry for entry in entries() if entry.target == target and version in (None, entry.version)]
    return max(found, key=lambda entry: entry.version, default=None)


def select(
    query: Query, device: Device | str | None = None, *, target: str | None = None, version: int | None = None
) -> Selection | None:
    """The kernel that answers `query` on `device`, or None. `target` and `version` narrow the search."""
    family_for(type(query))
    query = dataclasses.replace(query, **normalized(query.fields))  # type: ignore[type-var]
    if not is_well_formed(query):
        return None
    device = as_device(device)
    posed = [(family_for(type(q)), q) for q in dict.fromkeys([query, query.general])]
    searches = [
        (e.family, q, [e.descriptor]) for e in registry.registered for _, q in posed if e.conditions(q) == []
    ]
    for family, asked, descriptors in searches + [(family, q, built_in(family)) for family, q in posed]:
        wanted = [d for d in descriptors if target in (None, d.target) and version in (None, d.version)]
        for choice in catalog.choices(asked, wanted, device.target):
            entry = vars(entry_of(family, choice.descriptor))
            return Selection(**entry, query=query, schedule=choice.schedule, _choice=choice, _device=device)
    return None


def family_for(kind: Any) -> Family:
    if family := next((family for family in catalog.FAMILIES if family.query is kind), None):
        return family
    names = ", ".join(family.query.__name__ for family in catalog.FAMILIES)
    raise DTypeError(f"expected a query of accy.catalog, but got {kind!r}; the queries are {names}")


def normalized(fields: dict[str, Any]) -> dict[str, Any]:
    """A query's fields as the compiler would give them, from any of the usual spellings."""

    def plain(value: Any) -> Any:
        if type(value) in (tuple, list):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value

    return {
        name: as_dtype(value) if name.endswith("dtype") and value is not None else plain(value)
        for name, value in fields.items()
    }


def is_well_formed(query: Query) -> bool:
    if not query.is_valid:
        return False
    lengths = [n for x in (*query.operands, *query.results) for n in x.shape]
    if not all(type(n) is int for n in lengths):
        raise DTypeError(f"the lengths of a query are integers, but got {query}")
    return all(extents.at_most(1, n) for n in lengths)
