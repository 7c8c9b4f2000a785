"""The two-level cache behind `jit` and eager calls.

A call is a hashable structure and a list of leaves. The first level maps the exact Forms of the leaves to
a `Call`, which has nothing left to work out. The second holds compiled `Variant`s, each of which serves
all the lengths that pass its guards.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from sys import getrefcount
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from accy.array import context, tracing
from accy.array.context import Trace, as_device, current
from accy.array.core import Array, Form, common_device, moved, require_fit, to_host
from accy.array.lengths import Retrace, size_of
from accy.backends.device import Device, Executable, Storage
from accy.backends.host import HostMemory
from accy.base import dtypes, extents
from accy.base.extents import Expr, Extent
from accy.base.location import Location, here
from accy.tensor.program import Program, subprograms

CAPACITY = 4096
"""How many exact calls, or Python scalars on a device, are remembered before starting afresh."""

_LEAST_LENT = 2**16
"""Copying fewer bytes than this is quicker than finding their address."""

Key: TypeAlias = Any
"""Anything hashable."""
Signature: TypeAlias = Form | type | int
"""What matters about a leaf: an array's Form, a Python scalar's type, or a size's value."""


class Symbolic(NamedTuple):
    """A length that is `scale` times the call's symbol number `index`, which lies in [low, high]."""

    index: int  # type: ignore[assignment]
    scale: int
    low: int
    high: int
    hint: int

    @property
    def symbol(self) -> Expr:
        return extents.symbol(f"n{self.index}", self.low, self.high, self.hint)


Generalise: TypeAlias = Callable[[Key, list[int], Sequence[Signature]], Sequence[int | Symbolic]]
"""Chooses which of a call's lengths become symbols. It also gets a key for the rest, and the Signatures."""


def operand_leaf(x: Any) -> tuple[Any, Signature]:
    """An operand that is not an Array, made ready for `Call.run`, and its Signature."""
    if isinstance(x, float):
        return x, float
    if type(x) is bool or (type(x) is int and -(2**63) <= x < 2**63):
        return x, type(x)
    values = to_host(x)
    return values, Form.of(values.dtype, values.shape, place="host")


_scalars: dict[tuple[Any, ...], Storage] = {}


def _is_lent(nbytes: Any, device: Device) -> bool:
    """Whether a NumPy argument is worth reading where it lies, for the length of the call."""
    return nbytes >= _LEAST_LENT and isinstance(device, HostMemory)


def _upload(x: Any, device: Device) -> Storage:
    if isinstance(x, np.ndarray):
        lends = _is_lent(x.nbytes, device) and x.flags.c_contiguous and x.flags.aligned
        return device.borrow(x.ctypes.data, x) if lends else device.upload(x)
    key = (x or repr(x), type(x), device)  # The two zeros are equal, but their text differs.
    storage = _scalars.get(key)
    if storage is None:
        if len(_scalars) >= CAPACITY:
            _scalars.clear()
        storage = _scalars[key] = device.upload(np.asarray(x))
    return storage


@dataclass(frozen=True, slots=True)
class Call:
    """A Variant with its lengths filled in."""

    executable: Executable
    symbols: tuple[int, ...]
    forms: tuple[Form, ...]
    single: Form | None
    """The Form of the result, if that is one array and the executable needs only the arguments' Storages."""
    donated: tuple[tuple[int, Form], ...]
    """The position of each donated leaf, and the Form that it is left with."""
    lent: tuple[int, ...]
    """The positions of the NumPy arguments that are not copied."""
    variant: Variant

    def run(self, leaves: Sequence[Any]) -> Any:
        """Runs on the leaves that are operands."""
        variant = self.variant
        for position, dtype in variant.narrowed:
            require_fit(leaves[position], dtype)
        storages = [x._data if type(x) is Array else _upload(x, variant.device) for x in leaves]
        for position, gone in self.donated:
            if type(x := leaves[position]) is Array:
                x._form, x._data = gone, None
            if getrefcount(storages[position]) > _UNSHARED or storages[position].borrowed:
                storages[position] = variant.device.copy(storages[position].address, gone.type.nbytes)  # type: ignore[arg-type]
        results = self.executable(storages + variant.closure, self.symbols)
        for position in self.lent:  # A result must not show later writes to a NumPy argument.
            for at, result in enumerate(results):
                if result is storages[position]:
                    results[at] = variant.device.copy(result.address, leaves[position].nbytes)
        if self.single:
            return Array(self.single, results[0])
        return variant.structure.unflatten(map(Array, self.forms, results))


_UNSHARED = 2
"""What `sys.getrefcount` gives for an item that only its list holds."""


class Variant:
    """A function, traced and compiled for some pattern of lengths."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        signatures: Sequence[Signature],
        pattern: Sequence[int | Symbolic],
        values: dict[Expr, Extent],
        device: Device | None,
        donated: Sequence[int],
    ) -> None:
        lengths = [n.scale * n.symbol if isinstance(n, Symbolic) else n for n in pattern]
        recorded, trace, operands = _trace(function, signatures, lengths, values, device)
        program = recorded.program
        self.device = as_device(device or current().device or common_device(recorded.captured[:1]))
        self.closure = [moved(x, self.device)._data for x in recorded.captured]
        self.structure, self.results = recorded.structure, recorded.forms
        self.narrowed = [
            (position, dtype)
            for position, x in enumerate(operands)
            for dtype in trace.scalars.get(x._data, ())
        ]
        self.donated = donated
        self.location: Location | None = here() if _has_checks(program) or current().watch else None
        self.executable = tracing.compile_for(program, self.device, frozenset(donated))
        self.guards = trace.guards
        self.symbol_count = len(program.symbols)
        shapes = [n for form in self.results for n in form.shape]
        self.evaluate = extents.evaluator(
            [*(e for e, _ in self.guards), *program.symbols, *shapes], list(values)
        )

    def specialise(self, values: Sequence[int], signatures: Sequence[Signature]) -> Call | None:
        """The Call for these values of the symbols, unless a guard fails."""
        numbers = iter(self.evaluate(*values))
        for ((_, strict), outcome), number in zip(self.guards.items(), numbers, strict=False):
            if (number == 0 if strict else number >= 0) != outcome:
                return None
        symbols = tuple(next(numbers) for _ in range(self.symbol_count))
        forms = tuple(
            Form.of(form.dtype, tuple(next(numbers) for _ in form.shape), form.names, place=self.device)
            for form in self.results
        )
        plain = self.structure.is_leaf() and not (self.closure or self.donated or self.narrowed)
        operands = [_operand_form(signature) for signature in signatures if type(signature) is not int]
        donated = tuple((at, operands[at].but(place="donated")) for at in self.donated)
        on_host = ((at, x.type.nbytes) for at, x in enumerate(operands) if x.place == "host")
        lent = tuple(at for at, nbytes in on_host if _is_lent(nbytes, self.device))
        return Call(self.executable, symbols, forms, forms[0] if plain else None, donated, lent, self)


def _trace(
    function: Callable[[list[Any]], Any],
    signatures: Sequence[Signature],
    lengths: list[Extent],
    values: dict[Expr, Extent],
    device: Device | None,
) -> tuple[tracing.Traced, Trace, list[Array]]:
    """Traces `function`, again and again with fewer symbols for as long as it turns out to need that."""
    general = lengths
    while True:
        trace = Trace(device, values)
        trace.guards.update({(a - b, True): True for a, b in zip(general, lengths, strict=True) if a != b})
        try:
            with context.changed(trace=trace):
                return _trace_once(function, _with_lengths(signatures, lengths), trace)
        except Retrace as retrace:
            replacements = retrace.replacements
        except Exception:
            # Fixed lengths may work where symbols do not. If the error stays, it then shows real shapes.
            if not extents.symbols(*lengths):
                raise
            replacements = values
        lengths = [extents.substitute(n, replacements) for n in lengths]


def _trace_once(
    function: Callable[[list[Any]], Any], leaves: list[Any], trace: Trace
) -> tuple[tracing.Traced, Trace, list[Array]]:
    operands: list[Array] = []

    def flat(*parameters: Array) -> Any:
        operands.extend(parameters)
        trace.scalars.update({x._data: set() for x in parameters if x._form.weak})
        remaining = iter(parameters)
        return function([next(remaining) if isinstance(leaf, Form) else leaf for leaf in leaves])

    recorded = tracing.trace(flat, *(leaf for leaf in leaves if isinstance(leaf, Form)))
    if any(size_of(e) < 0 for e in tracing.requirements(recorded.program)):
        raise Retrace(trace.examples)  # With fixed lengths, the op that made the shape says what is wrong.
    if trace.examples and _needs_fixed_lengths(recorded.program):
        raise Retrace(trace.examples)
    return recorded, trace, operands


def _needs_fixed_lengths(program: Program) -> bool:
    """Whether a kernel is registered for just these lengths. If not, guards keep the code from those."""
    from accy.library.claims import static_conditions

    found = static_conditions(program) if program.symbols else ()
    return any(all(size_of(e) == 0 for e in conditions) for conditions in found)


def _with_lengths(signatures: Sequence[Signature], lengths: Sequence[Extent]) -> list[Any]:
    """The traced Form of each operand, and the value of each size."""
    remaining = iter(lengths)

    def leaf(signature: Signature) -> Any:
        if isinstance(signature, int):
            return size_of(next(remaining))
        form = _operand_form(signature)
        return form.but(shape=tuple(next(remaining) for _ in form.shape), place="traced")

    return [leaf(signature) for signature in signatures]


def _operand_form(signature: Any) -> Form:
    if isinstance(signature, Form):
        return signature
    dtype = {bool: dtypes.bool_, int: dtypes.int64, float: current().dtype}[signature]
    return Form.of(dtype, (), weak=signature is not bool)


def _has_checks(program: Program) -> bool:
    return any(node.op == "check" or any(map(_has_checks, subprograms(node))) for node in program.nodes)


class Cache:
    """One function's compiled code. If it is `per_line`, code that can raise is not shared between lines."""

    def __init__(self, generalise: Generalise, per_line: bool) -> None:
        self.calls: dict[Key, Call] = {}
        self.variants: dict[Key, list[Variant]] = {}
        self.generalise, self.per_line = generalise, per_line
        self.compiles = self.runs = 0
        self._recipes: dict[Key, Any] = {}
        self._tried: set[Key] = set()
        self._shortcut: Callable[[tuple[Any, ...]], Any] = lambda args: None
        _caches.add(self)

    def entry(self, function: Callable[..., Any], general: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        """The public function. It runs known calls on positional Arrays, and passes others to `general`.

        `general(args, kwargs)` is to key such calls by the Context and then each argument's Form.
        """
        calls = self.calls

        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            self.runs += 1
            if kwargs:
                return general(args, kwargs)
            if (result := self._shortcut(args)) is not None:
                return result
            key: list[Any] = [current()]
            for x in args:
                if type(x) is not Array:
                    return general(args, kwargs)
                key.append(x._form)
            if (found := calls.get(known := tuple(key))) is None:
                return general(args, kwargs)
            if known not in self._tried:
                self._add_shortcut(known, found)
            return found.run(args)

        return call

    def _add_shortcut(self, key: tuple[Any, ...], call: Call) -> None:
        self._tried.add(key)
        variant, prepare = call.variant, getattr(call.executable, "native", None)
        if call.donated or not prepare or not (native := prepare(call.symbols)):
            return
        from accy.array import shortcut

        finish = operator.itemgetter(0) if call.single else variant.structure.unflatten
        if recipe := shortcut.recipe(native, len(key) - 1, variant.closure, call.forms, finish):
            if not self._recipes:
                self._shortcut = shortcut.runner(self._recipes)
            self._recipes[key] = recipe

    def forget_calls(self) -> None:
        for known in (self.calls, self._recipes, self._tried):
            known.clear()

    def clear(self) -> None:
        self.forget_calls()
        self.variants.clear()
        self.compiles = self.runs = 0

    def find(
        self,
        key: Key,
        structure: Key,
        signatures: Sequence[Signature],
        operands: list[Any],
        function: Callable[[list[Any]], Any],
        donated: Sequence[int] = (),
        device: Device | None = None,
    ) -> Call:
        """The Call for a `key` that is not in `calls`. `function` takes the list of traced leaves."""
        line = here() if self.per_line else None
        if call := self.calls.get((key, line)):
            return call
        device = common_device(operands) or device
        lengths: list[Any] = [
            n for s in signatures if not isinstance(s, type) for n in getattr(s, "shape", (s,))
        ]
        kinds = [
            (s.dtype, len(s.shape), s.names) if isinstance(s, Form) else type(s) is int or s
            for s in signatures
        ]
        family = (current(), device, structure, *kinds)
        pattern = tuple(self.generalise(family, lengths, signatures))
        values = {s: n // s.scale for s, n in zip(pattern, lengths, strict=True) if isinstance(s, Symbolic)}
        variants = self.variants.setdefault((family, pattern), [])
        for variant in variants:
            if (not line or variant.location in (None, line)) and (
                call := variant.specialise([*values.values()], signatures)
            ):
                break
        else:
            examples: dict[Expr, Extent] = {s.symbol: n for s, n in values.items()}
            variants.append(Variant(function, signatures, pattern, examples, device, donated))
            self.compiles += 1
            call = variants[-1].specialise([*values.values()], signatures)
        assert call is not None
        if len(self.calls) >= CAPACITY:
            self.forget_calls()
        self.calls[(key, line) if line and call.variant.location else key] = call
        return call


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def forget_compiled() -> None:
    """Drops the code of every function, for when the compiler would now choose other kernels."""
    for cache in list(_caches):
        cache.forget_calls()
        cache.variants.clear()
    tracing.executables.clear()


_ATOMS = frozenset({int, bool, str, type, type(None), type(...)})


def frozen(value: Any) -> Key:
    """A key for a static value, which tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    kind = type(value)
    if kind in _ATOMS or isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, (tuple, list)):
        return kind, *map(frozen, value)
    if isinstance(value, float | np.floating):
        return kind, float(value).hex()
    if kind is dict:
        return kind, *value, *map(frozen, value.values())
    if kind is frozenset:
        return kind, frozenset(map(frozen, value))
    if hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.eq:
        return kind, *(
            frozen(getattr(value, name)) for name, f in kind.__dataclass_fields__.items() if f.compare
        )
    return kind, value
