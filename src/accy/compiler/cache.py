"""Whole Plans on disk, so that a Program which any process has compiled is not lowered again.

The key is the Program, the device, the tuning table and accy's own source. Users' lines are left out of it,
and put back when a Plan is read. Entries are pickled: the folder is private, and holds machine code anyway.
"""

import functools
import hashlib
import io
import json
import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from accy.backends import cache
from accy.backends.emitted import Emits, Emitted
from accy.backends.plan import Plan
from accy.base.extents import Atom, Expr
from accy.base.location import Location
from accy.kernel.ir import Kernel
from accy.library import registry, winners
from accy.tensor.program import Program
from accy.tensor.saved import UnsavableError, Writer
from accy.transforms.rules import Rule


def cached_plan(
    program: Program, device: Emits, positions: Sequence[Collection[int]], make: Callable[[], Plan]
) -> Plan:
    """What `make` gives, with each kernel emitted. Users' Python cannot be a key, so that is never cached.

    `positions` are the sets of parameters that `make` treats specially.
    """
    if registry.registered or program.ordered:
        return make()
    writer = _KeyWriter()
    try:
        writer.program(program)
    except UnsavableError:
        return make()
    parts = (
        _source(),
        device.dialect,
        {**vars(device.target), "features": sorted(device.target.features)},
        sorted(map(repr, winners.every())),
        [*map(sorted, positions)],
        [(name, symbol.a, symbol.b, symbol.hint) for name, symbol in writer.symbols.items()],
        [(x.dtype, x.shape, hashlib.sha256(x.tobytes()).hexdigest()) for x in writer.arrays],
    )

    def pickled() -> bytes:
        _Pickler(file := io.BytesIO(), device, writer.lines).dump(make())
        return file.getvalue()

    entry = cache.cached(repr(parts) + json.dumps(writer.programs), pickled)
    return _Unpickler(io.BytesIO(entry), list(writer.lines)).load()


@functools.cache
def _source() -> str:
    digest = hashlib.sha256(sys.modules["accy"].__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _KeyWriter(Writer):
    def value(self, value: Any) -> Any:
        """Derivative rules have no part in compiling."""
        return "rule" if isinstance(value, Rule) else super().value(value)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: Emits, lines: dict[Location, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._device, self._lines = device, lines

    def persistent_id(self, x: Any) -> int | None:
        return self._lines.get(x) if type(x) is Location else None

    def reducer_override(self, x: Any) -> Any:
        match x:
            case Kernel():
                return object.__new__, (Emitted,), Emitted.fields(x, self._device.emit(x))
            case Expr():
                return Expr, (x.terms,)
            case Atom():
                return _interned, (x.kind, x.a, x.b, x.text if x.kind == "symbol" else "", x.hint)
        return NotImplemented


def _interned(*fields: Any) -> Atom:
    ((atom,),) = Atom.make(*fields).terms
    return atom


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, lines: list[Location]) -> None:
        super().__init__(file)
        self._lines = lines

    def persistent_load(self, number: int) -> Location:
        return self._lines[number]
