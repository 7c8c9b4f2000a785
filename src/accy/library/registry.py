"""The kernels that users have registered."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accy.base.extents import Expr, Extent
from accy.library.family import Descriptor, Family, Query


@dataclass(frozen=True)
class Registration:
    """A user's kernel, for the queries of a family that have some `fields`. If it fixes all, it is static."""

    family: Family
    fields: Mapping[str, Any]
    descriptor: Descriptor
    needs_lengths: Callable[[Query], bool]
    """Whether it can only be built for a query once the symbols in that have values."""

    def conditions(self, query: Query) -> list[Extent] | None:
        """The symbolic extents that must all be 0 for it to serve `query`, or None if it never does."""
        if type(query) is not self.family.query:
            return None
        pairs, found = [(getattr(query, name), wanted) for name, wanted in self.fields.items()], []
        for value, wanted in pairs:
            if isinstance(value, tuple) and isinstance(wanted, tuple) and len(value) == len(wanted):
                pairs += zip(value, wanted, strict=True)
            elif isinstance(value, Expr) and isinstance(wanted, int):
                found.append(value - wanted)
            elif value is not wanted and (value is None or wanted is None or value != wanted):
                return None
        return found


registered: list[Registration] = []
"""In order of preference."""
