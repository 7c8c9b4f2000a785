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
from typing import Any, NamedTuple, Protocol, TypeAlias

from accy.array import context, tracing
from accy.array.call import Call, Run
from accy.array.context import Trace, as_device, current
from accy.array.core import Array, Form, common_device, moved
from accy.array.keys import ATOMS, Key, Signature
from accy.array.lengths import Retrace, size_of
from accy.array.matching import assembler
from accy.backends.device import Device
from accy.backends.host import HostMemory
from accy.base import dtypes, extents
from accy.base.extents import Expr, Extent
from accy.base.location import CALLER, Location, here, inheriting
from accy.tensor.program import Program, nested

CAPACITY = 4096
"""How many exact calls are remembered before starting afresh."""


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
        self.single = self.structure.is_leaf()
        self.narrowed = [
            (position, dtype)
            for position, x in enumerate(operands)
            for dtype in trace.scalars.get(x._data, ())
        ]
        self.donated = donated
        has_checks = any(node.op == "check" for part in nested(program) for node in part.nodes)
        self.location: Location | None = here() if has_checks else None
        """The line that the errors of this code name, if it can raise any."""
        self.executable = tracing.compile_for(program, self.device, frozenset(donated), self.closure)
        self.guards = trace.guards
        self.symbol_count = len(program.symbols)
        shapes = [n for form in self.results for n in form.shape]
        self.evaluate = extents.evaluator(
            [*(e for e, _ in self.guards), *program.symbols, *shapes], list(values)
        )

    @functools.cached_property
    def assemble(self) -> Callable[[Sequence[Array]], Any]:
        """The result from its leaves, for calls that are repeated."""
        return operator.itemgetter(0) if self.single else assembler(self.structure)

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
        operands = [_operand_form(signature) for signature in signatures if type(signature) is not int]
        return Call(self, symbols, operands, forms)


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


def _lengths_in(signature: Any) -> Sequence[int]:
    return [signature] if type(signature) is int else getattr(signature, "shape", ())


def _without_lengths(signature: Signature) -> Key:
    if isinstance(signature, Form):
        return signature.dtype, len(signature.shape), signature.names, signature.weak
    return "size" if type(signature) is int else signature


def _operand_form(signature: Any) -> Form:
    if isinstance(signature, Form):
        return signature
    dtype = {bool: dtypes.bool_, int: dtypes.int64, float: current().dtype}[signature]
    return Form.of(dtype, (), weak=signature is not bool)


Resolved: TypeAlias = tuple[Call, list[Any], Sequence[int]]
"""A Call, its operands, and where each of them comes among the arguments as they were written."""


class General(Protocol):
    """A function's way to handle any call."""

    @property
    def static(self) -> frozenset[int | str]:
        """The positions and names of the arguments in which Python scalars are not operands."""

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call within a trace."""

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolved:
        """What to run outside a trace."""


def _identical(found: list[Any], order: Sequence[int], operands: list[Any]) -> bool:
    return len(found) == len(operands) and all(map(operator.is_, map(found.__getitem__, order), operands))


def _reordering(run: Run, order: Sequence[int]) -> Run:
    if list(order) == sorted(order):
        return run
    pick = operator.itemgetter(*order)
    return lambda found: run(pick(found))


class Cache:
    """One function's compiled code. If it is `per_line`, its errors name the line of each call."""

    def __init__(self, generalise: Generalise, per_line: bool) -> None:
        self.calls: dict[Key, Call] = {}
        self.variants: dict[Key, list[Variant]] = {}
        self.generalise, self.per_line = generalise, per_line
        self.compiles = self.runs = 0
        self._outlined: dict[Key, Run] = {}
        _caches.add(self)

    def entry(self, function: Callable[..., Any], general: General) -> Callable[..., Any]:
        """The public function, which knows warm calls by their outlines and leaves others to `general`."""
        outlined, outline, by_line = self._outlined, None, False

        @functools.wraps(function, updated=())
        def entry(*args: Any, **kwargs: Any) -> Any:
            nonlocal outline, by_line
            self.runs += 1
            found: list[Any] = []
            key = outline and outline(args, kwargs, found)
            if run := outlined.get(key) or (by_line and key and outlined.get((key, here()))):
                return run(found)
            if current().trace:
                return general.traced(args, kwargs)
            call, operands, order = general.resolve(args, kwargs)
            if key and _identical(found, order, operands):
                if self.per_line and call.variant.location not in (None, CALLER):
                    key, by_line = (key, call.variant.location), True
                if run := call.settled():
                    if len(outlined) >= CAPACITY:
                        outlined.clear()
                    outlined[key] = _reordering(run, order)
            elif not outline and call.settled():
                from accy.array.shortcut import outliner

                outline = outliner(general.static, frozenset({*ATOMS, float}))
            return call.run(operands)

        return entry

    def forget_calls(self) -> None:
        self.calls.clear()
        self._outlined.clear()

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
        if line and isinstance(as_device(device), HostMemory):
            line = CALLER  # There a check raises before the call returns, so one code serves every line.
        lengths = [n for signature in signatures for n in _lengths_in(signature)]
        family = (current(), device, structure, *map(_without_lengths, signatures))
        pattern = tuple(self.generalise(family, lengths, signatures))
        values = {s: n // s.scale for s, n in zip(pattern, lengths, strict=True) if isinstance(s, Symbolic)}
        variants = self.variants.setdefault((family, pattern), [])
        fitting = (x for x in variants if not line or x.location in (None, line))
        call = next(filter(None, (x.specialise([*values.values()], signatures) for x in fitting)), None)
        if call is None:
            examples: dict[Expr, Extent] = {s.symbol: n for s, n in values.items()}
            with inheriting(line):
                variants.append(variant := Variant(function, signatures, pattern, examples, device, donated))
            self.compiles += 1
            call = variant.specialise([*values.values()], signatures)
        assert call is not None
        if len(self.calls) >= CAPACITY:
            self.forget_calls()
        self.calls[(key, line) if line not in (None, CALLER) and call.variant.location else key] = call
        return call


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def forget_compiled() -> None:
    """Drops the code of every function, for when the compiler would now choose other kernels."""
    for cache in list(_caches):
        cache.forget_calls()
        cache.variants.clear()
    tracing.executables.clear()
